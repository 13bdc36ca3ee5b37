"""Has transformers load a tokenizer, and writes down all that it decided, so that no other process needs transformers.

As a program, it exports the folder that its argument names to its standard output, without importing torch.
"""

import json
import sys
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

TEMPLATE_NAMES = ("default", "tool_use")  # the ones that transformers chooses between


def export(folder: Path) -> bytes:
    """Returns a line of JSON with the tokenizer's settings, and then its whole pipeline as a tokenizer.json."""
    tokenizer = _load(folder)
    backend = tokenizer.backend_tokenizer
    # A file saved after training often has these on, and transformers turns them off for each plain call.
    backend.no_truncation()
    backend.no_padding()
    templates = tokenizer.chat_template or {}
    if isinstance(templates, str):
        templates = {"default": templates}
    settings = {
        "special_tokens": tokenizer.special_tokens_map,
        "templates": templates,
        "splits_special_tokens": bool(tokenizer.split_special_tokens),
        "cleans_spaces": _cleans_spaces(tokenizer),
        "control_tokens": _control_tokens(tokenizer, templates),
    }
    return f"{json.dumps(settings)}\n{backend.to_str()}".encode()


def _load(folder: Path) -> Any:
    """Loads the tokenizer with transformers' own class for it, or else as tokenizer.json describes it."""
    import transformers  # here, since it is slow to load

    options: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
    if not (folder / "tokenizer.json").exists():
        return _load_from_vocabulary(folder, options)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **options)
    except Exception:  # it needs the checkpoint's own code, or its class cannot be built from tokenizer.json
        tokenizer = None
    if isinstance(tokenizer, transformers.PreTrainedTokenizerFast) and not _has_wrong_class(tokenizer, folder):
        return tokenizer
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder, **options)


def _load_from_vocabulary(folder: Path, options: dict[str, Any]) -> Any:
    """Loads a tokenizer from a bare vocabulary, such as vocab.txt, for which only its class knows the pipeline."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **options)
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerFast):
        raise ValueError(f"{type(tokenizer).__name__} runs only in Python; add a tokenizer.json")
    # A class that finds none of its own files is built with its special tokens alone.
    if set(tokenizer.get_vocab()) <= {*tokenizer.get_added_vocab(), *tokenizer.all_special_tokens, "▁"}:
        raise ValueError(f"{type(tokenizer).__name__} does not read that file; add a tokenizer.json")
    return tokenizer


def _has_wrong_class(tokenizer: Any, folder: Path) -> bool:
    """Returns whether transformers inferred a class that cannot spell text with this vocabulary.

    Where no config names a class, it goes by the model's type, and puts the vocabulary into that type's pipeline.
    """
    configs = [folder / "tokenizer_config.json", folder / "config.json"]
    if any(json.loads(path.read_bytes()).get("tokenizer_class") for path in configs if path.exists()):
        return False
    saved = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return _kind(saved) != _kind(tokenizer.backend_tokenizer)


def _kind(backend: Tokenizer) -> tuple[str, bool]:
    """Returns a tokenizer's algorithm, and whether its vocabulary is of bytes."""
    pre_tokenizer = backend.pre_tokenizer.__getstate__() if backend.pre_tokenizer else b""  # its JSON
    return type(backend.model).__name__, b'"ByteLevel"' in pre_tokenizer


def _cleans_spaces(tokenizer: Any) -> bool:
    """Returns whether decoding removes the spaces before punctuation."""
    is_bpe = type(tokenizer.backend_tokenizer.model).__name__ == "BPE"
    insists = tokenizer.init_kwargs.get("clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output")
    return bool(tokenizer.clean_up_tokenization_spaces and (insists or not is_bpe))


def _control_tokens(tokenizer: Any, templates: dict[str, str]) -> dict[str, list[str]]:
    """Returns, for each template, the tokens that are only text where a message has them."""
    if not hasattr(tokenizer, "sanitize_control_tokens") and tokenizer.init_kwargs.get("sanitize_control_tokens"):
        raise ValueError("it sets sanitize_control_tokens, which needs a newer transformers")
    if not getattr(tokenizer, "sanitize_control_tokens", False):
        return {}
    return {name: list(tokenizer._get_control_tokens(templates.get(name, ""))) for name in TEMPLATE_NAMES}


def main() -> None:
    """Writes the export of the folder `sys.argv[1]` to standard output."""
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers then loads in under half the time
    output = sys.stdout.buffer
    sys.stdout = sys.stderr
    try:
        output.write(export(Path(sys.argv[1])))
    except Exception as error:  # tokenizers raises the bare class
        sys.exit(" ".join(f"{type(error).__name__}: {error}".split()))
    output.flush()


if __name__ == "__main__":
    main()
