"""Finds a model's folder, on disk or on the Hugging Face hub, and lists the files that Shoal reads in it."""

import contextlib
import glob
import json
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from shoal.configs.errors import StartupError, first_line
from shoal.models.loading.hub_releases import cached_file_names

SAFETENSORS_INDEX_FILE = "model.safetensors.index.json"
MODULES_FILE = "modules.json"  # sentence-transformers'
SAFETENSORS_FILE = "model.safetensors"
PYTORCH_WEIGHTS_FILE = "pytorch_model.bin"
PYTORCH_INDEX_FILE = "pytorch_model.bin.index.json"
MODELOPT_CONFIG_FILE = "hf_quant_config.json"

# The files that hold or list a model's weights. As in transformers, the first that a checkpoint has is used.
_WEIGHT_ENTRY_FILES = (SAFETENSORS_FILE, SAFETENSORS_INDEX_FILE, PYTORCH_WEIGHTS_FILE, PYTORCH_INDEX_FILE)
INDEX_FILES = (SAFETENSORS_INDEX_FILE, PYTORCH_INDEX_FILE)
_GGUF_REMEDY = (
    "and GGUF is not supported. Serve the safetensors that it was made from, which its model card names as base_model, "
    "with --quantization to make them as small; or convert it with transformers' "
    "`AutoModelForCausalLM.from_pretrained(FOLDER, gguf_file=NAME).save_pretrained(NEW_FOLDER)`"
)

# What transformers reads to load a tokenizer. A model's config takes part in choosing the tokenizer's class.
_TOKENIZER_FILES = [
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
]
# The files that can hold a vocabulary. The others are read only where there is no tokenizer.json.
VOCABULARY_FILES = (
    "tokenizer.json",
    "tekken.json",
    "tiktoken.model",
    "tokenizer.model",
    "sentencepiece.bpe.model",
    "vocab.json",
    "vocab.txt",
)
_MERGES_FILE = "merges.txt"  # it goes with vocab.json
_DEFAULT_TEMPLATES = ("chat_template.jinja", "chat_template.json")
_NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
_VERSIONED_TOKENIZERS = "tokenizer.[0-9]*.json"  # which `fast_tokenizer_files` names
_METADATA_FILES = [
    *_TOKENIZER_FILES,
    "generation_config.json",
    "chat_template.json",
    "tekken.json",  # its version decides the prompts of a model with no template
    "preprocessor_config.json",
    "processor_config.json",
    MODULES_FILE,
    MODELOPT_CONFIG_FILE,
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
]
# All that is fetched of a remote checkpoint before its weights. The index then says which files hold those.
METADATA_PATTERNS = [
    *_METADATA_FILES,
    *VOCABULARY_FILES,
    _MERGES_FILE,
    *INDEX_FILES,
    _NAMED_TEMPLATES,
    _VERSIONED_TOKENIZERS,
    "[0-9]_*/config.json",
]


def find_complete_head(name: str) -> Path | None:
    """Returns a draft head's complete copy in the Hugging Face cache, or None. A head has no tokenizer."""
    snapshot = None if Path(name).expanduser().exists() else find_snapshot(name, None)
    return snapshot if snapshot and _is_complete_head(snapshot) else None


def find_snapshot(model: str, revision: str | None) -> Path | None:
    """Returns a hub model's folder in the Hugging Face cache, which may be incomplete, or None if it has none."""
    try:
        config = huggingface_hub.try_to_load_from_cache(model, "config.json", revision=revision)
    except errors.HFValidationError:
        return None
    return Path(config).parent if isinstance(config, str) else None


def download_model(model: str, revision: str | None = None) -> Path:
    """Returns the folder of a model that is given by its path or its name on the hub, with all its weights.

    A complete copy in the Hugging Face cache is used as it is. `locate_checkpoint` leaves the weights where they are.
    """
    if folder := find_complete_model(model, revision):
        return folder
    snapshot, names = download_metadata(model, revision)
    download_files(model, snapshot, weight_file_names(snapshot, names))
    return snapshot


def find_complete_model(model: str, revision: str | None) -> Path | None:
    """Returns the folder that `model` names, or its complete copy in the Hugging Face cache, or else None."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        if revision:
            raise StartupError(f"--revision is for hub models, and {model} is a folder")
        refuse_gguf(model, [path.name for path in folder.glob("*")])
        return folder.resolve()
    # The second form is llama.cpp's, as in `owner/model-GGUF:Q4_K_M`.
    if re.search(r"\.gguf$|gguf:\w+$", model, re.IGNORECASE):
        raise StartupError(f"{model} is a GGUF file, {_GGUF_REMEDY}")
    if folder.exists():
        raise StartupError(f"{model} is a file; give the folder that holds config.json and the safetensors")
    with hub_errors(model, revision):
        snapshot = find_snapshot(model, revision)
        return _with_templates(model, snapshot) if snapshot and _is_complete(snapshot) else None


def download_metadata(model: str, revision: str | None) -> tuple[Path, set[str]]:
    """Downloads all of a hub model but its weights. Returns the snapshot, and the names of the commit's files."""
    with hub_errors(model, revision):
        snapshot = Path(huggingface_hub.snapshot_download(model, revision=revision, allow_patterns=METADATA_PATTERNS))
        names = cached_file_names(model, snapshot.name) or _list_file_names(model, snapshot)
    refuse_gguf(model, names)
    download_files(model, snapshot, module_weight_names(snapshot, names))
    return snapshot, names


def download_files(model: str, snapshot: Path, names: Iterable[str]) -> None:
    """Downloads those of the files that a snapshot in the Hugging Face cache lacks, several at a time."""
    if patterns := [glob.escape(name) for name in names if not (snapshot / name).exists()]:
        with hub_errors(model, snapshot.name):
            huggingface_hub.snapshot_download(model, revision=snapshot.name, allow_patterns=patterns)


@contextlib.contextmanager
def hub_errors(model: str, revision: str | None) -> Iterator[None]:
    """Turns what the hub's client raises into a StartupError that says what to do."""
    try:
        yield
    except StartupError:
        raise
    except errors.HFValidationError:
        raise StartupError(f"there is no folder {model!r}, and that is no Hugging Face model name") from None
    except errors.GatedRepoError:
        raise StartupError(f"{model} is gated; accept its terms on Hugging Face and set HF_TOKEN") from None
    except errors.RevisionNotFoundError:
        raise StartupError(f"{model} has no revision {revision!r}") from None
    except errors.RepositoryNotFoundError:
        raise StartupError(f"{model!r} is no folder, and no model that Hugging Face shows to you") from None
    except Exception as error:  # the hub's client passes on whatever its transport raises
        cause = first_line(error)
        raise StartupError(f"{model!r} is no folder, and fetching it from Hugging Face failed: {cause}") from None


def refuse_gguf(model: str, names: Collection[str]) -> None:
    """Raises StartupError if a checkpoint with these files has its weights only as GGUF."""
    gguf_names = sorted(name for name in names if name.lower().endswith(".gguf"))
    if gguf_names and not any(name in names for name in _WEIGHT_ENTRY_FILES):
        raise StartupError(f"{model} has only GGUF weights, such as {gguf_names[0]}, {_GGUF_REMEDY}")


def read_json(path: Path, *, required: bool = True) -> dict[str, Any]:
    """Returns the JSON object in a file, or {} for a missing file that is not `required`. Raises StartupError."""
    try:
        content = json.loads(path.read_bytes())  # from bytes, so a byte order mark is understood
    except FileNotFoundError:
        if required:
            raise StartupError(f"{path.parent} has no {path.name}") from None
        return {}
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content


def weight_files(folder: Path) -> list[Path]:
    """Returns the paths at which a folder's weight files should be. They may not exist."""
    present = [name for name in _WEIGHT_ENTRY_FILES if (folder / name).exists()]
    return [folder / name for name in weight_file_names(folder, present)]


def weight_file_names(folder: Path, names: Collection[str]) -> list[str]:
    """Returns the names of the weight files of a checkpoint that has the files `names`. Its index is in `folder`."""
    entry = next((name for name in _WEIGHT_ENTRY_FILES if name in names), SAFETENSORS_FILE)
    if entry not in INDEX_FILES:
        return [entry]
    shards = read_json(folder / entry).get("weight_map")
    if not isinstance(shards, dict):
        raise StartupError(f"{folder / entry} has no weight_map")
    return sorted(set(map(str, shards.values())))


def module_weight_names(folder: Path, names: Collection[str]) -> list[str]:
    """Returns which of a checkpoint's files `names` hold the weights of its sentence-transformers modules."""
    found = []
    for kind, subfolder in read_modules(folder):
        candidates = (f"{subfolder}/{SAFETENSORS_FILE}", f"{subfolder}/{PYTORCH_WEIGHTS_FILE}")
        if kind == "Dense":
            found += [name for name in candidates if name in names][:1]
    return found


def model_files(folder: Path) -> list[Path]:
    """Returns all the files that Shoal reads in a folder."""
    indexes = [folder / name for name in INDEX_FILES]
    return [path for path in [*metadata_files(folder), *indexes, *weight_files(folder)] if path.exists()]


def metadata_files(folder: Path) -> list[Path]:
    """Returns the files that Shoal reads in a folder, except for the model's weights and their index."""
    paths = [*(folder / name for name in _METADATA_FILES), *tokenizer_files(folder).values(), *_module_files(folder)]
    return [path for path in dict.fromkeys(paths) if path.exists()]


def tokenizer_files(folder: Path) -> dict[str, Path]:
    """Returns the files that make up the tokenizer, by the names that they have in a checkpoint."""
    paths = {name: folder / name for name in _TOKENIZER_FILES}
    if not paths["tokenizer.json"].exists():
        paths |= {name: folder / name for name in (*VOCABULARY_FILES, _MERGES_FILE)}
    for pattern in (_VERSIONED_TOKENIZERS, _NAMED_TEMPLATES):
        paths |= {path.relative_to(folder).as_posix(): path for path in sorted(folder.glob(pattern))}
    paths |= {path.name.replace("--", "/", 1): path for path in sorted(folder.glob(flat_name(_NAMED_TEMPLATES)))}
    return {name: path for name, path in paths.items() if path.exists()}


def flat_name(name: str) -> str:
    """Returns the name that a file has in a fleet's store, which has no subfolders."""
    return name.replace("/", "--")


def find_file(folder: Path, name: str) -> Path:
    """Returns the path of a file in a subfolder, or of its flat copy. Safetensors may be there as torch's file."""
    spellings = (name, name.replace(SAFETENSORS_FILE, PYTORCH_WEIGHTS_FILE))
    paths = (folder / form for spelling in spellings for form in (flat_name(spelling), spelling))
    return next((path for path in paths if path.exists()), folder / name)


def read_modules(folder: Path) -> list[tuple[str, str]]:
    """Returns the class name and the subfolder of each sentence-transformers module, or [] without modules.json."""
    try:
        entries = json.loads((folder / MODULES_FILE).read_bytes())
        modules = [(entry["type"].rpartition(".")[2], entry["path"]) for entry in entries]
        if not all(re.fullmatch(r"(\w[\w.-]*)?", subfolder) for _, subfolder in modules):
            raise ValueError("a path is no plain subfolder")
    except FileNotFoundError:
        return []
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise StartupError(
            f"{folder / MODULES_FILE} is no list of modules, each with a type and a path: {error}"
        ) from None
    return modules


def _module_files(folder: Path) -> list[Path]:
    """Returns the files that the sentence-transformers modules need."""
    files = {"Pooling": ["config.json"], "LogitScore": ["config.json"], "Dense": ["config.json", "model.safetensors"]}
    return [
        find_file(folder, f"{subfolder}/{name}")
        for kind, subfolder in read_modules(folder)
        for name in files.get(kind, ())
    ]


def _is_complete_head(folder: Path) -> bool:
    """Returns whether the folder holds a one-layer draft head with all its weights."""
    has_weights = all(path.exists() for path in weight_files(folder))
    return has_weights and read_json(folder / "config.json").get("num_hidden_layers") == 1


def _with_templates(model: str, snapshot: Path) -> Path:
    """Fetches the chat templates that the cache's listing of this commit has, and that the snapshot lacks."""
    for name in cached_file_names(model, snapshot.name) or ():
        is_template = name in _DEFAULT_TEMPLATES or Path(name).match(_NAMED_TEMPLATES)
        if is_template and not (snapshot / name).exists():
            huggingface_hub.hf_hub_download(model, name, revision=snapshot.name)
    return snapshot


def _list_file_names(model: str, snapshot: Path) -> set[str]:
    """Asks the hub for the names of a commit's files. If it is out of reach, returns those that the snapshot has."""
    try:
        return set(huggingface_hub.HfApi().list_repo_files(model, revision=snapshot.name))
    except Exception:  # the hub's client passes on whatever its transport raises
        return {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")}


def _is_complete(folder: Path) -> bool:
    """Returns whether a cached snapshot has every file that serving needs."""
    if not any((folder / name).exists() for name in VOCABULARY_FILES):
        return False
    needed = [*weight_files(folder), *_module_files(folder)]
    if not (folder / "tekken.json").exists():  # which is its own config
        needed.append(folder / "tokenizer_config.json")
    config = read_json(folder / "config.json")
    if "vision_config" in config and not (folder / "processor_config.json").exists():
        needed.append(folder / "preprocessor_config.json")
    if not re.search("For|LMHead", str(config.get("architectures"))):  # it has no head
        needed.append(folder / MODULES_FILE)  # which transformers does not fetch
    return all(path.exists() for path in needed)
