"""Finds a model's folder, on disk or on the Hugging Face hub, and lists the files that Shoal reads in it."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from shoal.configs.errors import StartupError, first_line

SAFETENSORS_INDEX_FILE = "model.safetensors.index.json"
MODULES_FILE = "modules.json"  # sentence-transformers'
PYTORCH_WEIGHTS_FILE = "pytorch_model.bin"  # read only for an EAGLE head
MODELOPT_CONFIG_FILE = "hf_quant_config.json"

# What transformers reads to load a tokenizer. A model's config takes part in choosing the tokenizer's class.
_TOKENIZER_FILES = [
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
]
_NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
_VERSIONED_TOKENIZERS = "tokenizer.[0-9]*.json"  # which `fast_tokenizer_files` names
_METADATA_FILES = [
    *_TOKENIZER_FILES,
    "generation_config.json",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    MODULES_FILE,
    MODELOPT_CONFIG_FILE,
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
]
# Not every *.safetensors: some repositories hold a second copy of the weights under another name.
_DOWNLOAD_PATTERNS = [
    *_METADATA_FILES,
    "model*.safetensors",
    SAFETENSORS_INDEX_FILE,
    "[0-9]_*/config.json",
    "[0-9]_Dense/model.safetensors",
]
_DOWNLOAD_PATTERNS += [_NAMED_TEMPLATES, _VERSIONED_TOKENIZERS]


def locate_draft_model(name: str) -> Path:
    """Returns the folder of a draft model or head. A head has no tokenizer, and may have no safetensors."""
    with contextlib.suppress(errors.HFValidationError):
        config = None
        if not Path(name).expanduser().exists():
            config = huggingface_hub.try_to_load_from_cache(name, "config.json")
        if isinstance(config, str) and _is_complete_head(Path(config).parent):
            return Path(config).parent
    folder = locate_model(name)
    is_head = read_json(folder / "config.json").get("num_hidden_layers") == 1
    if is_head and not _is_complete_head(folder):
        return locate_model(name, files=["config.json", PYTORCH_WEIGHTS_FILE])
    return folder


def locate_model(model: str, revision: str | None = None, files: list[str] = _DOWNLOAD_PATTERNS) -> Path:
    """Returns the folder of a model that is given by its path or its name on the hub, downloading it if need be.

    A complete copy in the Hugging Face cache is used as it is, without asking the hub.
    """
    folder = Path(model).expanduser()
    if folder.is_dir():
        if revision:
            raise StartupError(f"--revision is for hub models, and {model} is a folder")
        return folder.resolve()
    if folder.exists():
        raise StartupError(f"{model} is a file; give the folder that holds config.json and the safetensors")
    try:
        config = huggingface_hub.try_to_load_from_cache(model, "config.json", revision=revision)
        if isinstance(config, str) and files is _DOWNLOAD_PATTERNS and _is_complete(Path(config).parent):
            return _with_named_templates(model, Path(config).parent)
        return Path(huggingface_hub.snapshot_download(model, revision=revision, allow_patterns=files))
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
    """Returns the paths at which a folder's safetensors should be. They may not exist."""
    if (folder / "model.safetensors").exists() or not (folder / SAFETENSORS_INDEX_FILE).exists():
        return [folder / "model.safetensors"]
    shards = read_json(folder / SAFETENSORS_INDEX_FILE).get("weight_map")
    if not isinstance(shards, dict):
        raise StartupError(f"{folder / SAFETENSORS_INDEX_FILE} has no weight_map")
    return [folder / name for name in sorted(set(map(str, shards.values())))]


def model_files(folder: Path) -> list[Path]:
    """Returns all the files that Shoal reads in a folder."""
    return [
        path
        for path in [*metadata_files(folder), folder / SAFETENSORS_INDEX_FILE, *weight_files(folder)]
        if path.exists()
    ]


def metadata_files(folder: Path) -> list[Path]:
    """Returns the files that Shoal reads in a folder, except for the model's weights and their index."""
    paths = [*(folder / name for name in _METADATA_FILES), *tokenizer_files(folder).values(), *_module_files(folder)]
    return [path for path in dict.fromkeys(paths) if path.exists()]


def tokenizer_files(folder: Path) -> dict[str, Path]:
    """Returns the files that make up the tokenizer, by the names that they have in a checkpoint."""
    paths = {name: folder / name for name in _TOKENIZER_FILES}
    for pattern in (_VERSIONED_TOKENIZERS, _NAMED_TEMPLATES):
        paths |= {path.relative_to(folder).as_posix(): path for path in sorted(folder.glob(pattern))}
    paths |= {path.name.replace("--", "/", 1): path for path in sorted(folder.glob(flat_name(_NAMED_TEMPLATES)))}
    return {name: path for name, path in paths.items() if path.exists()}


def flat_name(name: str) -> str:
    """Returns the name that a file has in a fleet's store, which has no subfolders."""
    return name.replace("/", "--")


def find_file(folder: Path, name: str) -> Path:
    """Returns the path of a file in a subfolder, or of its flat copy if the folder has one."""
    flat = folder / flat_name(name)
    return flat if flat.exists() else folder / name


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
    files = {"Pooling": ["config.json"], "Dense": ["config.json", "model.safetensors"]}
    return [
        find_file(folder, f"{subfolder}/{name}")
        for kind, subfolder in read_modules(folder)
        for name in files.get(kind, ())
    ]


def _is_complete_head(folder: Path) -> bool:
    """Returns whether the folder holds a one-layer draft head with all its weights."""
    has_weights = (folder / PYTORCH_WEIGHTS_FILE).exists() or all(path.exists() for path in weight_files(folder))
    return has_weights and read_json(folder / "config.json").get("num_hidden_layers") == 1


def _with_named_templates(model: str, snapshot: Path) -> Path:
    """Fetches the named templates that the cache's listing of this commit has, and that the snapshot lacks."""
    try:
        listing = huggingface_hub.get_cached_repo_tree(model, revision=snapshot.name)
    except errors.CachedRepoTreeNotFoundError:
        return snapshot
    for file in listing:
        if Path(file.path).match(_NAMED_TEMPLATES) and not (snapshot / file.path).exists():
            huggingface_hub.hf_hub_download(model, file.path, revision=snapshot.name)
    return snapshot


def _is_complete(folder: Path) -> bool:
    """Returns whether a cached snapshot has every file that serving needs."""
    needed = [folder / "tokenizer.json", folder / "tokenizer_config.json", *weight_files(folder)]
    needed += _module_files(folder)
    config = read_json(folder / "config.json")
    if "vision_config" in config and not (folder / "processor_config.json").exists():
        needed.append(folder / "preprocessor_config.json")
    if not re.search("For|LMHead", str(config.get("architectures"))):  # it has no head
        needed.append(folder / MODULES_FILE)  # which transformers does not fetch
    return all(path.exists() for path in needed)
