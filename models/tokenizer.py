"""A model's tokenizer and chat templates, as transformers loads them.

transformers takes a second to import, and brings torch with it. So it is asked once for each set of files, and what it
answers is cached under a hash of those files and of the libraries' versions. The last `MAX_CACHED` answers are kept.
"""

import codecs
import contextlib
import functools
import hashlib
import importlib.metadata
import inspect
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants
from tokenizers import Tokenizer

from shoal.configs.errors import StartupError, first_line
from shoal.models import tokenizer_conversion, tokenizer_export
from shoal.models.loading.hub import VOCABULARY_FILES, read_json, tokenizer_files

MAX_CACHED = 64  # tokenizers


@dataclass(frozen=True)
class LoadedTokenizer:
    """A tokenizer, with the settings and chat templates that transformers found for it."""

    backend: Tokenizer
    special_tokens: dict[str, str]  # by the names that templates know, such as bos_token
    templates: dict[str, str]  # by name; a lone one is "default"
    cleans_spaces: bool  # decoding removes the spaces before punctuation
    control_tokens: dict[str, list[str]]  # by template: the tokens that are only text where a message has them


def has_tokenizer(folder: Path) -> bool:
    """Returns whether a folder has a vocabulary in any form that `read_tokenizer` takes."""
    return any((folder / name).exists() for name in VOCABULARY_FILES)


def read_tokenizer(folder: Path) -> LoadedTokenizer:
    """Returns a folder's tokenizer, from the cache if it is there. Raises StartupError if it cannot be loaded."""
    paths = tokenizer_files(folder)
    vocabulary = next((paths[name] for name in VOCABULARY_FILES if name in paths), None)
    if not vocabulary:
        raise StartupError(f"{folder} has no tokenizer.json; transformers' tokenizer.save_pretrained writes one")
    files = {name: _read(path) for name, path in paths.items()}
    key = _cache_key(files)
    for cache in _cache_folders():
        with contextlib.suppress(Exception):  # an absent or damaged entry is a miss; tokenizers raises the bare class
            return _parse((cache / key).read_bytes())

    for name, path in paths.items():
        if name.endswith(".json"):
            read_json(path)  # transformers would not say which file is damaged
    try:
        exported = _export(tokenizer_conversion.convert_ranked_vocabulary(files))
        loaded = _parse(exported)
    except Exception as error:
        cause = first_line(error)
        release = importlib.metadata.version("transformers")
        remedy = f"{release} is installed; the files may need a newer one"
        raise StartupError(f"transformers cannot load {vocabulary} with its config: {cause} ({remedy})") from None
    _save(key, exported)
    return loaded


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error}") from None


def _parse(exported: bytes) -> LoadedTokenizer:
    """Parses the output of `tokenizer_export.export`."""
    line, _, pipeline = exported.partition(b"\n")
    settings = json.loads(line)
    backend = Tokenizer.from_buffer(pipeline)
    backend.encode_special_tokens = settings.pop("splits_special_tokens")
    return LoadedTokenizer(backend, **settings)


def _export(files: dict[str, bytes]) -> bytes:
    """Has transformers export a copy of the files, so that it sees what was hashed and nothing else.

    It runs in a child process, unless this one has imported transformers already.
    """
    with tempfile.TemporaryDirectory(prefix="shoal-tokenizer-") as copy:
        for name, content in files.items():
            path = Path(copy, name)
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(content)
        if "transformers" in sys.modules:
            return tokenizer_export.export(Path(copy))
        command = [sys.executable, "-P", tokenizer_export.__file__, copy]
        child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if child.returncode < 0:
        raise RuntimeError(f"its process was ended by signal {-child.returncode}")
    if child.returncode:
        raise RuntimeError(child.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    return child.stdout


def _cache_key(files: dict[str, bytes]) -> str:
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    return hashlib.sha256(json.dumps([_exporter_identity(), digests], sort_keys=True).encode()).hexdigest()


@functools.cache
def _exporter_identity() -> list[str]:
    """Returns all that decides an export, apart from the files."""
    try:
        versions = [importlib.metadata.version(name) for name in ("transformers", "tokenizers")]
    except importlib.metadata.PackageNotFoundError as error:
        raise StartupError(f"{error.name} is not installed; install Shoal again, with its dependencies") from None
    modules = (tokenizer_conversion, tokenizer_export)
    return [*versions, *(inspect.getsource(module) for module in modules)]


def _cache_folders() -> Iterator[Path]:
    """Yields the cache folders that nobody else can write to. The second serves where Hugging Face's is read-only."""
    name = f"shoal-tokenizers-{os.getuid()}"
    for parent in (constants.HF_ASSETS_CACHE, tempfile.gettempdir()):
        folder = Path(parent, name)
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            folder.mkdir(0o700, exist_ok=True)
            status = folder.lstat()
        except OSError:
            continue
        if status.st_uid == os.getuid() and not status.st_mode & 0o077:
            yield folder


def _save(key: str, exported: bytes) -> None:
    """Writes an entry to the first cache that takes it, and drops the oldest. A failure only costs time."""
    for cache in _cache_folders():
        with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=cache) as scratch:
            partial = Path(scratch, key)
            partial.touch(mode=0o600)
            partial.write_bytes(exported)
            partial.replace(cache / key)
            entries = sorted(filter(Path.is_file, cache.iterdir()), key=os.path.getmtime)
            for old in entries[:-MAX_CACHED]:
                old.unlink(missing_ok=True)
            return
