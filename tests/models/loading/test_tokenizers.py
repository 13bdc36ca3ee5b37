"""Ids and prompts are transformers' own, however the tokenizer was saved."""

import json
import random
import shutil
import subprocess
import sys

import pytest
import transformers
from huggingface_hub import constants
from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from shoal.api.frontend import Frontend
from shoal.api.protocol.openai import Conversation
from shoal.configs.engine import EngineConfig
from shoal.configs.settings import build_model_settings
from shoal.models.config import read_model_config
from shoal.models.loading.hub import download_model, flat_name, metadata_files
from tests.support.models.checkpoints import edit_json

LETTERS = "abehlotwé.,!?'"
EXTRAS = ["<pad>", "<extra>", "<tool>", "<|end|>", "<img>", "lowe"]
PIECES = [*EXTRAS, "<s>", "</s>", "hello", "Hello", "the", " ", " ", "  ", "\n", "é", "e\u0301", " .", "世", "12"]
CLASSES = {
    "bytes": [
        "PreTrainedTokenizerFast",
        "TokenizersBackend",
        "GPT2Tokenizer",
        "Qwen2Tokenizer",
        "LlamaTokenizer",
        None,
    ],
    "pieces": ["PreTrainedTokenizerFast", "LlamaTokenizer", "LlamaTokenizerFast", "GemmaTokenizer", None],
    "words": ["PreTrainedTokenizerFast", "BertTokenizer", "BertTokenizerFast"],
}
OPTIONS = ["add_bos_token", "add_eos_token", "add_prefix_space", "legacy", "split_special_tokens", "do_lower_case"]
OPTIONS += ["clean_up_tokenization_spaces", "strip_accents", "sanitize_control_tokens"]
TOOLS = [
    {"type": "function", "function": {"name": "tea", "description": "hot <tool>", "parameters": {"type": "object"}}},
    {"function": {"strict": True, "name": "owl"}, "type": "function"},
]


def new_backend(kind):
    """Returns a small tokenizer of the kind that GPT-2, Llama 2 or BERT has."""
    specials = ["<unk>", "<s>", "</s>"]
    if kind == "words":
        words = [*specials, "[UNK]", "[CLS]", "[SEP]", "hello", "Hello", "the", *LETTERS, *(f"##{c}" for c in LETTERS)]
        backend = Tokenizer(models.WordPiece({word: i for i, word in enumerate(words)}, unk_token="[UNK]"))
        backend.normalizer = normalizers.BertNormalizer()
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        backend.decoder = decoders.WordPiece(cleanup=False)
    elif kind == "bytes":
        merges = [("h", "e"), ("l", "l"), ("Ġ", "t"), ("Ġ", "Ġ"), ("1", "2")]
        words = [*specials, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
        backend = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, merges))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
    else:
        merges = [("h", "e"), ("l", "l"), ("▁", "t"), ("▁", "▁")]
        words = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *LETTERS, *map("".join, merges)]
        backend = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, merges, byte_fallback=True))
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.add_special_tokens(specials)
    return backend


def new_template(rng, name):
    content = rng.choice(["m.content", "m.content | trim"])
    return (
        f"{name} {{{{ bos_token }}}}{{{{ pad_token }}}}{{{{ image_token }}}}{{{{ extra_special_tokens }}}}\n"
        "{% if tools %}{{ tools | tojson(false, 1) }}{% endif %}\n"
        "{% for d in documents or [] %}{{ d.text }}{% endfor %}{% set n = 1 %}\n"
        "{% for m in messages %}\n"
        f"  {{% generation %}}{{% set n = 2 %}}<tool>{{{{ m.role }}}}{{{{ m.thinking }}}} {{{{ {content} }}}}"
        "{% endgeneration %}{{ eos_token }}{{ n }}\n"
        "{% endfor %}{% if add_generation_prompt %}<|end|>{% endif %}"
    )


def save_with_transformers(rng, folder, kind):
    """Saves a tokenizer as a trainer does, having added tokens and templates to it."""
    backend = new_backend(kind)
    if rng.random() < 0.5:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    named = {"extra_special_tokens": {"image_token": "<img>"}} if rng.random() < 0.4 else {}
    tokenizer = transformers.TokenizersBackend(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>", **named
    )
    if rng.random() < 0.5:
        tokenizer.add_special_tokens({"pad_token": "<pad>"})
        tokenizer(["a", "hello"], padding="max_length", truncation=True, max_length=4)  # these are saved too
    if rng.random() < 0.5:
        tokenizer.add_special_tokens({"extra_special_tokens": ["<extra>"]})
    if rng.random() < 0.5:
        tokenizer.add_tokens([AddedToken("<tool>", lstrip=rng.random() < 0.5, rstrip=rng.random() < 0.5), "lowe"])
    names = rng.choice([["default"], ["default", "tool_use"], ["default", "rag", "tool_use"]])
    templates = {name: new_template(rng, name) for name in names}
    tokenizer.chat_template = templates if len(names) > 1 else templates["default"]
    tokenizer.save_pretrained(folder, save_jinja_files=rng.random() < 0.5)


def edit_as_others_do(rng, folder, kind):
    """Adds what transformers 4 wrote, and what people change by hand."""
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config["tokenizer_class"] = rng.choice(CLASSES[kind])
    if config["tokenizer_class"] is None:
        del config["tokenizer_class"]
        edit_json(folder / "config.json", model_type="qwen2" if kind == "bytes" else "llama")
    config |= {option: rng.random() < 0.6 for option in OPTIONS if rng.random() < 0.3}
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    free = Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab_size()
    flags = {"lstrip": False, "rstrip": rng.random() < 0.5, "normalized": False, "single_word": False}
    if rng.random() < 0.4:
        config["added_tokens_decoder"] = {token.pop("id"): token for token in added}
        config["added_tokens_decoder"][free] = {"content": "<|end|>", "special": rng.random() < 0.5} | flags
    if rng.random() < 0.3:
        (folder / "added_tokens.json").write_text(json.dumps({"<|end|>": free}))
    if rng.random() < 0.4:
        tokens = {"eos_token": {"content": "<|end|>"} | flags, "pad_token": "<pad>"}
        (folder / "special_tokens_map.json").write_text(json.dumps(tokens | {"additional_special_tokens": ["<extra>"]}))
    if rng.random() < 0.3:
        config["additional_special_tokens"] = ["<tool>", "<extra>"]
    if rng.random() < 0.3:
        config["pad_token"] = rng.choice(["<pad>", None, {"__type": "AddedToken", "content": "<pad>"} | flags])
    if rng.random() < 0.3:
        both = {name: new_template(rng, f"old {name}") for name in ("default", "tool_use")}
        listed = [{"name": name, "template": source} for name, source in both.items()]
        config["chat_template"] = rng.choice([both, listed, both["default"]])
    if rng.random() < 0.2:
        (folder / "chat_template.json").write_text(json.dumps({"chat_template": new_template(rng, "processor")}))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def new_text(rng):
    return "a" + "".join(rng.choices(PIECES, k=rng.randint(1, 8)))


def new_chat(rng):
    reasoning = {rng.choice(["reasoning", "reasoning_content", "thinking"]): "hot"} if rng.random() < 0.3 else {}
    messages = [{"role": role, "content": new_text(rng)} for role in ("system", "user", "assistant")]
    messages[-1] |= reasoning
    fields = rng.choice([{"add_generation_prompt": rng.random() < 0.5}, {"continue_final_message": True}])
    if rng.random() < 0.5:
        fields["tools"] = TOOLS
    if rng.random() < 0.3:
        fields["documents"] = [{"title": "t", "text": new_text(rng)}]
    return messages, fields, {"bos_token": "the"} if rng.random() < 0.2 else {}


def frontend_of(folder):
    settings = build_model_settings({"model": str(folder)})
    return Frontend(settings, read_model_config(settings))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Gives the folder under which tokenizers are cached, in this process and in its children."""
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return tmp_path / "assets"


@pytest.mark.parametrize("seed", range(120))
def test_ids_and_prompts_are_those_of_transformers(tiny_copy, tmp_path, cache, seed):
    rng = random.Random(seed)
    kind = rng.choice(list(CLASSES))
    save_with_transformers(rng, tiny_copy, kind)
    if seed % 4:
        edit_as_others_do(rng, tiny_copy, kind)
    reference = transformers.AutoTokenizer.from_pretrained(tiny_copy)
    stored = tmp_path / "store"  # the flat copy that a fleet keeps
    stored.mkdir()
    for path in [*metadata_files(tiny_copy), tiny_copy / "model.safetensors"]:
        shutil.copy(path, stored / flat_name(path.relative_to(tiny_copy).as_posix()))

    for frontend in (frontend_of(tiny_copy), frontend_of(stored)):  # the second comes from the cache
        assert frontend.model_config.tokenizer.get_vocab() == reference.get_vocab()
        assert frontend.model_config.special_tokens == reference.special_tokens_map
        for _ in range(6):
            text = new_text(rng)
            special = rng.random() < 0.5
            ids = reference(text, add_special_tokens=special)["input_ids"]
            assert frontend.tokenize({"prompt": text, "add_special_tokens": special})["tokens"] == ids
            assert frontend.vocabulary.decode(ids) == reference.decode(ids)
            messages, fields, options = new_chat(rng)
            ids = reference.apply_chat_template(messages, **fields, **options)["input_ids"]
            chat = Conversation(messages=messages, chat_template_kwargs=options, **fields)
            assert frontend.build_chat_prompt(chat)[0].tokens == ids


def test_the_cache_is_private_follows_the_files_and_is_only_a_cache(tiny_copy, cache):
    def eos():
        return read_model_config(EngineConfig(model=str(tiny_copy))).special_tokens["eos_token"]

    assert eos() == "</s>"
    (folder,) = cache.iterdir()
    (entry,) = folder.iterdir()
    assert (folder.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)
    entry.write_bytes(entry.read_bytes()[:-100])
    assert eos() == "</s>"
    entry.write_bytes(entry.read_bytes().replace(b'"eos_token": "</s>"', b'"eos_token": "planted"'))
    assert eos() == "planted"
    folder.chmod(0o777)
    assert eos() == "</s>"
    shutil.rmtree(cache)
    cache.write_text("no folder")
    edit_json(tiny_copy / "tokenizer_config.json", eos_token="<s>")
    assert eos() == "<s>"


def test_a_process_without_transformers_gets_its_ids_and_runs_no_code_of_the_checkpoint(tiny_copy, cache):
    (tiny_copy / "own.py").write_text(f"open({str(tiny_copy / 'ran')!r}, 'w')")
    custom = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    edit_json(tiny_copy / "tokenizer_config.json", pad_token="<pad>", **custom)
    program = (
        "import sys; from shoal.configs.engine import EngineConfig; from shoal.models.config import read_model_config;"
        "print(read_model_config(EngineConfig(model=sys.argv[1])).tokenizer.encode('<pad>').ids,"
        "{'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tiny_copy], text=True) == "[256, 258] set()\n"
    assert not (tiny_copy / "ran").exists()


def test_a_tokenizer_that_names_no_class_keeps_its_own_kind(tiny_copy):
    """transformers would put these bytes into Llama 2's pipeline, which loses the spaces."""
    (tiny_copy / "tokenizer_config.json").unlink()
    assert bytes(frontend_of(tiny_copy).tokenize({"prompt": "a b", "add_special_tokens": False})["tokens"]) == b"a b"


def test_a_model_that_sees_has_the_template_of_its_processor(seeded, tmp_path):
    folder = shutil.copytree(seeded("smolvlm")[0], tmp_path / "model")
    source = "{{ messages[0].content[0].text }}"
    (folder / "chat_template.jinja").write_text("tokenizer " + source)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "processor " + source}))
    assert transformers.ProcessorMixin.get_processor_dict(folder)[0]["chat_template"] == "processor " + source
    assert (
        bytes(frontend_of(folder).tokenize({"messages": [{"role": "user", "content": "a"}]})["tokens"])
        == b"processor a"
    )


def test_a_cached_snapshot_gets_the_named_templates_that_it_lacks(tiny_folder, tmp_path, monkeypatch):
    commit = "c" * 40
    name = "additional_chat_templates/tool_use.jinja"
    repository = tmp_path / "models--some--model"
    snapshot = shutil.copytree(tiny_folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    write_tree_cache(str(repository), commit, {name: TreeCacheEntry(size=1, blob_id="b" * 40)})
    fetched = []
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *what, revision: fetched.append((*what, revision)))
    assert download_model("some/model") == snapshot
    assert fetched == [("some/model", name, commit)]
