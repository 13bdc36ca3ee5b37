"""Checkpoints whose vocabulary or chat template is not in the usual files, or does not fit the embedding table."""

import base64
import io
import json
import shutil

import pytest
import sentencepiece
import tiktoken
import transformers
from tokenizers import Tokenizer, pre_tokenizers

from shoal.api.errors import ApiError
from shoal.api.frontend import Frontend
from shoal.api.parsers.formats import TOOL_CALL_FORMATS
from shoal.api.protocol.openai import ChatBody
from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.configs.settings import build_model_settings
from shoal.engine.sampling.grammar import GrammarCompiler
from shoal.models.config import read_model_config
from shoal.models.loading.hub import download_model, flat_name, metadata_files
from shoal.models.tokenizer import read_tokenizer
from tests.models.loading.test_tokenizers import cache, frontend_of  # noqa: F401
from tests.support.models.checkpoints import EOS, edit_json
from tests.support.services.hub import REPOSITORY, running_hub

pytestmark = pytest.mark.usefixtures("cache")

# Whether "oW" and "a中" are merged depends on how a text is cut into words.
PIECES = [b"oW", b"a\xe4", b"he", b"ll", b"hell", b"lo", b"hello", b" t", b"12", b"34", b"\xe4\xb8", "中".encode()]
RANKS = {piece: rank for rank, piece in enumerate([*(bytes([byte]) for byte in range(256)), *PIECES])}
TEXTS = ["hello the hellllo", "1234 it's\n\n  é😀", "helloWorld a中"]
TEMPLATE = "{{ tools_ts_str or tools | tojson }}{{ messages[0].content }}"
WEATHER = {"type": "function", "function": {"name": "sky", "parameters": {"type": "object"}}}
CALL = {"id": "a1b2c3d4e", "function": {"name": "sky", "arguments": '{"at": "Bonn", "days": 2}'}}
HISTORY = [
    {"role": "system", "content": "S"},
    {"role": "user", "content": "U"},
    {"role": "assistant", "reasoning_content": "R", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": CALL["id"], "content": "T"},
]


def without_tokenizer(folder):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    return folder


def save_tiktoken(folder, name="tiktoken.model", **config):
    (folder / name).write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(piece), rank) for piece, rank in RANKS.items()))
    added = {270: {"content": "[EOS]", "special": True}, 272: {"content": "<think>", "special": False}}
    config |= {"added_tokens_decoder": added, "eos_token": "[EOS]", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def save_kimi(folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    save_tiktoken(folder, tokenizer_class="TikTokenTokenizer", auto_map={"AutoTokenizer": ["own.Own", None]})


def save_tekken(folder, version="v13", lists_specials=True):
    config = {"pattern": r" ?\w+|\s+|[^\w\s]+", "version": version, "default_num_special_tokens": 24}
    config["default_vocab_size"] = 24 + len(RANKS) - 1  # the last piece is padding
    vocabulary = [{"rank": rank, "token_bytes": base64.b64encode(piece).decode()} for piece, rank in RANKS.items()]
    tekken = {"config": config, "vocab": vocabulary}
    if lists_specials:
        names = ["<unk>", "<s>", "</s>", "[INST]", "<pad>", "[ARGS]"]
        tekken["special_tokens"] = [{"rank": rank, "token_str": name} for rank, name in enumerate(names)]
    (folder / "tekken.json").write_text(json.dumps(tekken))
    return config


def save_sentencepiece(folder):
    model = io.BytesIO()
    options = {"model_type": "bpe", "vocab_size": 290, "byte_fallback": True, "minloglevel": 2, "num_threads": 1}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(TEXTS), model_writer=model, **options)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))


def save_merges(folder):
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "he", "ll", "<|endoftext|>"]
    (folder / "vocab.json").write_text(json.dumps({word: number for number, word in enumerate(words)}))
    (folder / "merges.txt").write_text("#version: 0.2\nh e\nl l\n")
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GPT2Tokenizer"}))


def save_word_list(folder):
    (folder / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nhello\nthe\n##world\n")
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "BertTokenizer"}))


def prompt_of(folder, messages, **fields):
    return frontend_of(folder).render_chat(ChatBody(messages=messages, **fields))


@pytest.mark.parametrize("place", ["added", "vocabulary", "short"])
def test_a_schema_is_enforced_though_the_tokenizer_and_the_table_differ_in_length(tiny_copy, place):
    rows = json.loads((tiny_copy / "config.json").read_text())["vocab_size"]
    tokenizer = Tokenizer.from_file(str(tiny_copy / "tokenizer.json"))
    if place != "short":
        tokenizer.add_special_tokens([f"<{number}>" for number in range(rows - tokenizer.get_vocab_size())])
    if place == "added":
        tokenizer.add_special_tokens(["<pad>", "<tool_call>"])
    saved = json.loads(tokenizer.to_str())
    if place == "vocabulary":
        saved["model"]["vocab"] |= {token["content"]: token["id"] for token in saved["added_tokens"]} | {"ye": rows}
        saved["model"]["merges"] = [["y", "e"]]
    (tiny_copy / "tokenizer.json").write_text(json.dumps(saved))
    frontend = frontend_of(tiny_copy)
    config = frontend.model_config
    assert (config.tokenizer.get_vocab_size() > rows) == (place != "short")
    compiler = GrammarCompiler(config.tokenizer.to_str(), config.vocab_size, config.eos_token_ids)
    body = {"messages": [{"role": "user", "content": "a"}]}
    (choice,) = frontend.prepare_chat(body | {"guided_json": {"const": {"yes": 1}}}).choices.values()
    assert compiler.compile(choice.request.grammar).consume_tokens([*b'{"yes":1}', EOS])
    options = frontend.parser_config.build_parse_options(
        ChatBody(**body, tools=[WEATHER], tool_choice="required"), "", False
    )
    call = TOOL_CALL_FORMATS["hermes"].write([("sky", {})])
    assert compiler.compile(frontend.parser_config.build_grammar(options, None)).consume_tokens([*call.encode(), EOS])
    if place == "added":
        with pytest.raises(ApiError):
            frontend.prepare_completion({"prompt": "<pad>"})


@pytest.mark.parametrize("name", ["tiktoken.model", "tokenizer.model"])
def test_a_tiktoken_file_gives_the_ids_of_transformers(tiny_copy, monkeypatch, name):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    save_tiktoken(without_tokenizer(tiny_copy), name)
    reference = transformers.TokenizersBackend.from_pretrained(tiny_copy)
    loaded = read_tokenizer(tiny_copy)
    for text in [*TEXTS, "a[EOS]<think>"]:
        assert loaded.backend.encode(text).ids == reference(text)["input_ids"]
    assert RANKS[b"oW"] in loaded.backend.encode(TEXTS[2]).ids


def test_kimi_cuts_words_and_declares_tools_in_its_own_way_without_its_code(tiny_copy):
    save_kimi(without_tokenizer(tiny_copy))
    frontend = frontend_of(tiny_copy)
    whole_words = tiktoken.Encoding("words", pat_str=".+", mergeable_ranks=RANKS, special_tokens={})
    expected = [token for word in ("hello", "World", " a", "中") for token in whole_words.encode(word)]
    assert frontend.tokenize({"prompt": TEXTS[2] + "<think>[EOS]"})["tokens"] == [*expected, 272, 270]
    assert 270 in frontend.vocabulary.special_token_ids and 272 not in frontend.vocabulary.special_token_ids
    assert not (tiny_copy / "ran").exists()

    days = {"type": "array", "items": {"enum": [1, "all"]}, "maxItems": 2, "description": "Which"}
    parameters = {"properties": {"days": days, "at": {"type": "integer", "default": 0}}, "required": ["days"]}
    tool = {"function": {"parameters": parameters, "name": "sky", "description": "Looks"}}
    assert prompt_of(tiny_copy, HISTORY[1:2], tools=[tool]) == (
        "# Tools\n\n## functions\nnamespace functions {\n// Looks\ntype sky = (_: {\n  // Which\n  // maxItems: 2\n"
        '  days: Array<1 | "all">,\n  // Default: 0\n  at?: number\n}) => any;\n}\nU'
    )
    parameters["properties"]["at"] = {"$ref": "elsewhere"}
    assert prompt_of(tiny_copy, HISTORY[1:2], tools=[tool]).startswith('[{"function": {"description": "Looks", "name"')


@pytest.mark.parametrize("lists_specials", [True, False])
def test_a_tekken_file_gives_the_ids_of_tiktoken_after_its_special_tokens(tiny_copy, lists_specials):
    config = save_tekken(without_tokenizer(tiny_copy), lists_specials=lists_specials)
    ranks = dict(list(RANKS.items())[:-1])
    reference = tiktoken.Encoding("tekken", pat_str=config["pattern"], mergeable_ranks=ranks, special_tokens={})
    frontend = frontend_of(tiny_copy)
    for text in TEXTS:
        tokens = frontend.tokenize({"prompt": f"[INST]{text}"})["tokens"]
        assert tokens == [1, 3, *(token + 24 for token in reference.encode(text))]
        assert frontend.vocabulary.decode(tokens) == f"<s>[INST]{text}"
    assert 2 in frontend.model_config.eos_token_ids


@pytest.mark.parametrize("save", [save_sentencepiece, save_merges, save_word_list])
def test_a_bare_vocabulary_gives_the_ids_of_transformers(tiny_copy, save):
    save(without_tokenizer(tiny_copy))
    reference = transformers.AutoTokenizer.from_pretrained(tiny_copy)
    loaded = read_tokenizer(tiny_copy)
    assert [loaded.backend.encode(text).ids for text in TEXTS] == reference(TEXTS)["input_ids"]
    assert "he" in loaded.backend.decode(loaded.backend.encode("the").ids)


def test_a_vocabulary_that_cannot_be_read_is_refused_by_name(tiny_copy):
    save_tiktoken(without_tokenizer(tiny_copy), auto_map={"AutoTokenizer": ["own.Own", None]})
    with pytest.raises(StartupError, match=r"tiktoken\.model.*own code"):
        read_tokenizer(tiny_copy)
    save_tiktoken(tiny_copy)
    (tiny_copy / "tiktoken.model").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(StartupError, match=r"tiktoken\.model"):
        read_tokenizer(tiny_copy)
    (tiny_copy / "tiktoken.model").unlink()
    save_word_list(tiny_copy)
    edit_json(tiny_copy / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    with pytest.raises(StartupError, match=r"vocab\.txt"):
        read_tokenizer(tiny_copy)


@pytest.mark.parametrize("name", ["chat_template.json", "processor_config.json"])
@pytest.mark.parametrize("saved", ["own", {"default": "own"}, [{"name": "default", "template": "own"}]], ids=type)
def test_a_template_may_be_only_in_a_file_of_the_processor(tiny_copy, name, saved):
    edit_json(tiny_copy / "tokenizer_config.json", chat_template=None)
    (tiny_copy / name).write_text(json.dumps({"chat_template": saved}).replace("own", "own {{ messages[0].content }}"))
    assert prompt_of(tiny_copy, HISTORY[1:2]) == "own U"


@pytest.mark.parametrize(
    ("model_type", "block", "result"),
    [
        ("deepseek_v32", "function_calls", "\n\n<function_results>\n<result>T</result>\n</function_results>\n\n"),
        ("deepseek_v4", "tool_calls", "<｜User｜><tool_result>T</tool_result><｜Assistant｜>"),
    ],
    ids=["v32", "v4"],
)
def test_deepseek_has_a_template_though_none_is_published(tiny_copy, model_type, block, result):
    edit_json(tiny_copy / "tokenizer_config.json", chat_template=None)
    model_config = read_model_config(EngineConfig(model=str(tiny_copy)))
    edit_json(tiny_copy / "config.json", model_type=model_type)  # a template does not depend on the weights
    frontend = Frontend(build_model_settings({"model": str(tiny_copy)}), model_config)
    assert frontend.parser_config.tool_call_format is TOOL_CALL_FORMATS[model_type]
    plain = frontend.render_chat(ChatBody(messages=HISTORY[:2]))
    assert plain == "<｜begin▁of▁sentence｜>S<｜User｜>U<｜Assistant｜></think>"
    text = frontend.render_chat(ChatBody(messages=HISTORY, tools=[WEATHER], reasoning_effort="high"))
    instructions, turns = text.split("<｜User｜>", 1)
    assert instructions.startswith("<｜begin▁of▁sentence｜>S\n\n## Tools\n\n")
    assert f"\n{json.dumps(WEATHER['function'])}\n" in instructions
    assert turns == (
        f'U<｜Assistant｜><think>R</think>\n\n<｜DSML｜{block}>\n<｜DSML｜invoke name="sky">\n'
        '<｜DSML｜parameter name="at" string="true">Bonn</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="days" string="false">2</｜DSML｜parameter>\n'
        f"</｜DSML｜invoke>\n</｜DSML｜{block}><｜end▁of▁sentence｜>{result}<think>"
    )
    edit_json(tiny_copy / "config.json", model_type="llama")
    assert not frontend_of(tiny_copy).has_chat_template


@pytest.mark.parametrize(
    ("version", "parser", "turns"),
    [
        ("v7", "mistral", '[TOOL_CALLS][{"name": "sky", "arguments": *, "id": "#"}]</s>[TOOL_RESULTS]#[TOOL_CONTENT]'),
        ("v11", "mistral_args", "[TOOL_CALLS]sky[CALL_ID]#[ARGS]*</s>[TOOL_RESULTS]#[TOOL_CONTENT]"),
        ("v13", "mistral_args", "[THINK]R[/THINK][TOOL_CALLS]sky[ARGS]*</s>[TOOL_RESULTS]"),
    ],
    ids=["v7", "v11", "v13"],
)
def test_mistral_has_the_template_of_its_tekken_version(tiny_copy, version, parser, turns):
    save_tekken(without_tokenizer(tiny_copy), version)
    frontend = frontend_of(tiny_copy)
    assert frontend.parser_config.tool_call_format is TOOL_CALL_FORMATS[parser]
    turns = turns.replace("#", CALL["id"]).replace("*", CALL["function"]["arguments"])
    assert frontend.render_chat(ChatBody(messages=HISTORY, tools=[WEATHER])) == (
        f"<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][AVAILABLE_TOOLS]{json.dumps([WEATHER])}[/AVAILABLE_TOOLS][INST]U[/INST]"
        f"{turns}T[/TOOL_RESULTS]"
    )


@pytest.mark.parametrize("save", [save_kimi, save_tekken, save_sentencepiece, save_merges])
def test_these_files_come_from_the_hub_and_reach_a_fleets_store(tiny_copy, tmp_path, monkeypatch, save):
    save(without_tokenizer(tiny_copy))
    if save is not save_tekken:
        (tiny_copy / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    body = {"messages": HISTORY[1:2]}
    with running_hub(tiny_copy, tmp_path / "home", monkeypatch) as hub:
        snapshot = download_model(REPOSITORY)
        assert "own.py" not in hub.bytes_sent
        (snapshot / "chat_template.json").unlink(missing_ok=True)  # as when only transformers filled the cache
        assert download_model(REPOSITORY) == snapshot
    stored = tmp_path / "store"
    stored.mkdir()
    for path in [*metadata_files(snapshot), snapshot / "model.safetensors"]:
        shutil.copy(path, stored / flat_name(path.name))
    assert frontend_of(stored).tokenize(body) == frontend_of(tiny_copy).tokenize(body)
