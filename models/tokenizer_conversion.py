"""Writes a tokenizer.json for a checkpoint whose vocabulary is a list of ranked byte strings.

Those are tiktoken's file, as Kimi has it, and Mistral's tekken.json. Their own libraries merge the pair of pieces whose
concatenation has the lowest rank, and so does a BPE model whose merges are every split of each token, in rank order.
"""

import base64
import json
import re
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

Json = dict[str, Any]

KIMI_TOKENIZER_CLASS = "TikTokenTokenizer"

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_OTHER_WORDS = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # digits, signs and white space
# A tiktoken file does not say how a text is cut into words. This is Llama 3's way, which transformers assumes too.
_DEFAULT_PATTERN = rf"{_CONTRACTION}|{_BEFORE_WORD}\p{{L}}+|{_OTHER_WORDS}"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_KIMI_PATTERN = (
    rf"[\p{{Han}}]+|{_BEFORE_WORD}{_UPPER}*{_LOWER}+{_CONTRACTION}?"
    rf"|{_BEFORE_WORD}{_UPPER}+{_LOWER}*{_CONTRACTION}?|{_OTHER_WORDS}"
)
_TIKTOKEN_LINE = re.compile(rb"[A-Za-z0-9+/]+=* \d+\r?\n")

# The first ids of a tekken.json that does not list its special tokens, as those up to version 7 may not.
_TEKKEN_SPECIAL_TOKENS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] "
    "[IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)
_TEKKEN_ROLES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}


def byte_alphabet() -> dict[str, int]:
    """Returns the byte that each character of byte-level BPE stands for.

    A visible byte is written as itself, and the others, in order, from U+0100 up.
    """
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    hidden = sorted(set(range(256)) - set(visible))
    return {chr(byte): byte for byte in visible} | {chr(256 + i): byte for i, byte in enumerate(hidden)}


def convert_ranked_vocabulary(files: dict[str, bytes]) -> dict[str, bytes]:
    """Returns a tokenizer's files, by name, with a tokenizer.json in place of a tiktoken or tekken file.

    Other files come back as they are. Raises ValueError, LookupError or TypeError for a damaged one.
    """
    name = next((name for name in ("tekken.json", "tiktoken.model", "tokenizer.model") if name in files), None)
    if "tokenizer.json" in files or name is None:
        return files
    if name == "tokenizer.model" and not _TIKTOKEN_LINE.match(files[name]):  # then it is SentencePiece's
        return files
    config = json.loads(files.get("tokenizer_config.json", b"{}"))
    if name == "tekken.json":
        tokenizer = _convert_tekken(json.loads(files[name]))
        config = _TEKKEN_ROLES | config
    else:
        model_type = json.loads(files.get("config.json", b"{}")).get("model_type")
        tokenizer = _convert_tiktoken(files[name], config, str(model_type))
    config = {key: value for key, value in config.items() if key != "auto_map"}
    converted = {
        "tokenizer.json": tokenizer.to_str().encode(),
        "tokenizer_config.json": json.dumps(config | {"tokenizer_class": "TokenizersBackend"}).encode(),
    }
    # With config.json, transformers could choose its family's class, which builds a pipeline of its own.
    return {key: content for key, content in files.items() if key not in (name, "config.json")} | converted


def _convert_tiktoken(content: bytes, config: Json, model_type: str) -> Tokenizer:
    """Converts a file with a token in base64 and its rank on each line. The tokenizer's config has the added tokens."""
    if config.get("tokenizer_class") == KIMI_TOKENIZER_CLASS or model_type.startswith("kimi"):
        pattern = _KIMI_PATTERN
    elif config.get("auto_map"):
        raise ValueError(
            "only the checkpoint's own code, which is never run, says how this tiktoken vocabulary splits words; "
            "add a tokenizer.json"
        )
    else:
        pattern = _DEFAULT_PATTERN
    lines = (line.split() for line in content.splitlines() if line)
    ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
    tokenizer = _build_tokenizer(ranks, pattern, leading_tokens=[])

    listed = {int(token_id): entry for token_id, entry in (config.get("added_tokens_decoder") or {}).items()}
    added = []
    for token_id in range(len(ranks), max(listed, default=0) + 1):  # added tokens take the next ids, so gaps are filled
        entry = listed.get(token_id, {"content": f"<|reserved_token_{token_id}|>"})
        added.append(AddedToken(entry["content"], normalized=False, special=entry.get("special", True)))
    tokenizer.add_tokens(added)
    extras = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    if isinstance(extras, list):
        tokenizer.add_special_tokens([token for token in extras if isinstance(token, str)])
    return tokenizer


def _convert_tekken(tekken: Json) -> Tokenizer:
    """Converts a tekken.json, in which the special tokens take the first ids, and the vocabulary is padded."""
    config = tekken["config"]
    entries = sorted(tekken.get("special_tokens") or [], key=lambda entry: entry["rank"])
    specials = [entry["token_str"] for entry in entries] or _TEKKEN_SPECIAL_TOKENS.split()
    num_specials = config.get("default_num_special_tokens", len(specials))
    specials += [f"<SPECIAL_{token_id}>" for token_id in range(len(specials), num_specials)]
    vocabulary = tekken["vocab"]
    if config.get("default_vocab_size"):
        vocabulary = vocabulary[: config["default_vocab_size"] - len(specials)]
    ranks = {base64.b64decode(entry["token_bytes"]): rank for rank, entry in enumerate(vocabulary)}
    tokenizer = _build_tokenizer(ranks, config["pattern"], leading_tokens=specials)
    tokenizer.add_special_tokens(specials)
    if "<s>" in specials:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<s> $A", pair="<s> $A <s>:1 $B:1", special_tokens=[("<s>", specials.index("<s>"))]
        )
    return tokenizer


def _build_tokenizer(ranks: dict[bytes, int], pattern: str, leading_tokens: list[str]) -> Tokenizer:
    """Returns a byte-level BPE tokenizer. A token's id is its rank, plus the number of `leading_tokens`."""
    if not ranks:
        raise ValueError("the vocabulary is empty")
    characters = {byte: character for character, byte in byte_alphabet().items()}
    spelled = {token.decode("latin-1").translate(characters): rank for token, rank in ranks.items()}
    merges = []
    for token, rank in spelled.items():
        for cut in range(1, len(token)):
            left = token[:cut]
            right = token[cut:]
            if left in spelled and right in spelled:
                merges.append((rank, spelled[left], left, right))
    vocabulary = {token: rank + len(leading_tokens) for token, rank in spelled.items()}
    vocabulary |= {token: token_id for token_id, token in enumerate(leading_tokens)}
    pairs = [(left, right) for _, _, left, right in sorted(merges)]
    tokenizer = Tokenizer(models.BPE(vocabulary, pairs, ignore_merges=True))
    words = pre_tokenizers.Split(Regex(pattern), behavior="isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
