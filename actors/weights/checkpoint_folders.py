"""Checkpoint folders that clients name."""

import dataclasses
import functools
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from shoal.actors.storage.files import create_file
from shoal.api.errors import quote_for_error
from shoal.configs.errors import RefusedError
from shoal.models.config import ModelConfig
from shoal.models.families import read_spec
from shoal.models.families.moe import with_stored_expert_layout
from shoal.models.loading.headers import FLOAT_TYPES, read_headers
from shoal.models.loading.hub import SAFETENSORS_INDEX_FILE, read_json, weight_files
from shoal.models.loading.names import LM_HEAD_WEIGHT, list_weight_targets
from shoal.models.spec import HFConfig

_OF_THE_SAVE = re.compile(r"transformers_version|(torch_)?dtype|use_cache|_name_or_path|.*_token_id|.*drop(out)?")
_FREE_TO_DIFFER: tuple[str, ...] = (
    "dtype",
    "has_tied_embeddings",
    "max_positions",
    "rope",
    "sliding_window_rope",
    "num_mtp_layers",
    "pooler",
    "prefix",
)
_FREE_TO_DIFFER += ("vision", "names")  # which follow from other files
_PIECE = 2 << 20


def check_path_allowed(path: Path, allowed: Iterable[str]) -> Path:
    if not any(Path(os.path.realpath(path)).is_relative_to(os.path.realpath(root)) for root in allowed):
        raise RefusedError(
            f"{quote_for_error(str(path))} is not under a folder that the server was given with --allow-path"
        )
    return path


def list_checkpoint_files(card: ModelConfig, folder: str, allowed: Iterable[str]) -> list[Path]:
    """The weight files of a whole checkpoint of that model. Nothing is read before it is known to be allowed."""
    check = functools.partial(check_path_allowed, allowed=allowed)
    if not os.path.isdir(path := check(Path(folder))):
        raise RefusedError(f"Ray's head, where the fleet's store is, has no folder {quote_for_error(folder)}")
    check(path / SAFETENSORS_INDEX_FILE)
    files = [check(file) for file in weight_files(path)]
    if check(path / "config.json").exists():
        check_same_model(card, path)
    if odd := [file for file in files if file.exists() and not file.is_file()]:
        raise RefusedError(f"{odd[0]} is no regular file")
    targets, headers = list_weight_targets(card), read_headers(path)
    if coded := [name for name, header in headers.items() if header.dtype not in FLOAT_TYPES]:
        raise RefusedError(
            f"{coded[0]} in {path} has type {headers[coded[0]].dtype}; an update must be unquantized, "
            "and a quantized fleet quantizes it itself"
        )
    given = {part for name in headers.keys() & targets.keys() for part in targets[name].parts}
    if missing := card.required_tensors - given - ({LM_HEAD_WEIGHT} if card.tie_word_embeddings else set()):
        raise RefusedError(f"{path} lacks {len(missing)} of the model's tensors, such as {min(missing)}")
    return files


def check_same_model(card: ModelConfig, folder: Path) -> None:
    """Only the weights can change."""
    if differing := _differences(card, read_json(folder / "config.json")):
        raise RefusedError(
            f"{folder / 'config.json'} describes another model than the fleet's: its {differing[0]} differs"
        )


def _differences(card: ModelConfig, config: HFConfig) -> list[str]:
    """Of a hosted model's settings, and of the rotary ones, those count that both configs state."""
    if card.spec.num_transformers_params:
        common = (own := read_json(card.folder / "config.json")).keys() & config.keys()
        return sorted(key for key in common if own[key] != config[key] and not _OF_THE_SAVE.fullmatch(key))
    if not (theirs := read_spec(config)):
        return ["model_type"]
    ours, theirs = (
        card.spec,
        with_stored_expert_layout(dataclasses.replace(theirs, prefix=card.spec.prefix), card.headers),
    )
    fields = [field.name for field in dataclasses.fields(ours) if field.name not in _FREE_TO_DIFFER]
    differing = [name for name in fields if getattr(ours, name) != getattr(theirs, name)]
    for own, other in zip(ours.ropes, theirs.ropes, strict=False):
        rotary = own.keys() & other.keys() - {"original_max_position_embeddings"}
        differing += sorted(key for key in rotary if own[key] != other[key])
    return differing


def copy_file(source: Path, target: Path) -> None:
    before = source.stat()
    with source.open("rb") as original, create_file(target, before.st_size) as copy:
        shutil.copyfileobj(original, copy, _PIECE)
    if ((after := source.stat()).st_size, after.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
        raise RefusedError(f"{source} changed while it was being read")
