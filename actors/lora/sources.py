"""Where adapters come from: a folder, the hub, or a file that a trainer has sent."""

import json
import os
import re
import socket
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import huggingface_hub

from shoal.actors.weights.checkpoint_folders import check_path_allowed
from shoal.api.errors import quote_for_error
from shoal.configs.errors import StartupError, first_line
from shoal.models.loading.headers import TensorHeader, read_safetensors_header
from shoal.models.loading.hub import read_json
from shoal.models.lora.peft import PEFT_CONFIG_FILE, PEFT_WEIGHTS_FILE

PeftCheckpoint = tuple[dict[str, Any], dict[str, TensorHeader]]  # PEFT's config, and its tensors

_ON_THE_HUB = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([\w./-]+))?")


def read_lora_source(source: str, allowed: Iterable[str] | None) -> PeftCheckpoint:
    """A client's folder must be under one of those `allowed`. For the operator's own config that is None."""

    def check(path: Path) -> Path:
        return path if allowed is None else check_path_allowed(path, allowed)

    if (name := _ON_THE_HUB.fullmatch(source)) and not os.path.isdir(source):
        return _read_folder(_download(name[1], name[2]), source)
    if not os.path.isdir(folder := check(Path(source))):
        raise StartupError(f"there is no folder {quote_for_error(source)} on {socket.gethostname()}")
    for file in (PEFT_CONFIG_FILE, PEFT_WEIGHTS_FILE):
        check(folder / file)
    return _read_folder(folder, source)


def read_uploaded_lora(path: Path) -> PeftCheckpoint:
    tensors, metadata = read_safetensors_header(path, "the body")
    try:
        config = json.loads(metadata[PEFT_CONFIG_FILE])
    except (KeyError, ValueError, RecursionError):
        config = None
    if not isinstance(config, dict):
        raise StartupError(f"the body's metadata must have PEFT's config as JSON, under the key {PEFT_CONFIG_FILE}")
    return config, tensors


def _read_folder(folder: Path, source: str) -> PeftCheckpoint:
    for file in (PEFT_CONFIG_FILE, PEFT_WEIGHTS_FILE):
        if not (folder / file).is_file():
            pickled = file == PEFT_WEIGHTS_FILE and (folder / "adapter_model.bin").exists()
            why = "; adapter_model.bin is a pickle, which is never loaded, so save it again with PEFT" * pickled
            raise StartupError(f"{quote_for_error(source)} has no {file}{why}")
    return read_json(folder / PEFT_CONFIG_FILE), read_safetensors_header(
        folder / PEFT_WEIGHTS_FILE, str(folder / PEFT_WEIGHTS_FILE)
    )[0]


def _download(name: str, revision: str | None) -> Path:
    """The hub is asked each time, since a name is often loaded again for its new content."""
    try:
        return Path(
            huggingface_hub.snapshot_download(
                name, revision=revision, allow_patterns=[PEFT_CONFIG_FILE, PEFT_WEIGHTS_FILE]
            )
        )
    except Exception as error:  # the hub's client passes on whatever its transport raises
        cause = first_line(error)
        raise StartupError(f"{name!r} is no folder, and fetching it from Hugging Face failed: {cause}") from None
