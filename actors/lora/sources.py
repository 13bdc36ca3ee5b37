"""Reads a LoRA adapter in PEFT's format from a folder, from the Hugging Face hub, or from a trainer's upload."""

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

PeftCheckpoint = tuple[dict[str, Any], dict[str, TensorHeader]]  # PEFT's config, and the tensors' headers by name

_HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[\w./-]+))?")
_PEFT_FILES = (PEFT_CONFIG_FILE, PEFT_WEIGHTS_FILE)


def read_lora_source(source: str, allowed: Iterable[str] | None) -> PeftCheckpoint:
    """Reads the adapter at `source`, which is a folder or a hub name of the form `owner/name[@revision]`.

    A folder that a client names must lie under one of the `allowed` folders. Pass None for a source from the
    operator's config, which may be anywhere.
    """
    hub_name = _HUB_NAME.fullmatch(source)
    if hub_name and not os.path.isdir(source):
        return _read_folder(_download(hub_name["repo"], hub_name["revision"]), source)

    folder = Path(source)
    if allowed is not None:
        check_path_allowed(folder, allowed)
    if not os.path.isdir(folder):
        raise StartupError(f"there is no folder {quote_for_error(source)} on {socket.gethostname()}")
    if allowed is not None:
        for file_name in _PEFT_FILES:  # either may be a symbolic link to somewhere else
            check_path_allowed(folder / file_name, allowed)
    return _read_folder(folder, source)


def read_uploaded_lora(path: Path) -> PeftCheckpoint:
    """Reads an adapter that was uploaded as one safetensors file, with PEFT's config in the file's metadata."""
    tensors, metadata = read_safetensors_header(path, "the body")
    try:
        config = json.loads(metadata[PEFT_CONFIG_FILE])
    except (KeyError, ValueError, RecursionError):
        config = None
    if not isinstance(config, dict):
        raise StartupError(f"the body's metadata must have PEFT's config as JSON, under the key {PEFT_CONFIG_FILE}")
    return config, tensors


def _read_folder(folder: Path, source: str) -> PeftCheckpoint:
    """Reads PEFT's two files from a folder. Errors call the folder `source`, as the user did."""
    for file_name in _PEFT_FILES:
        if not (folder / file_name).is_file():
            message = f"{quote_for_error(source)} has no {file_name}"
            if file_name == PEFT_WEIGHTS_FILE and (folder / "adapter_model.bin").exists():
                message += "; adapter_model.bin is a pickle, which is never loaded, so save it again with PEFT"
            raise StartupError(message)
    config = read_json(folder / PEFT_CONFIG_FILE)
    weights_path = folder / PEFT_WEIGHTS_FILE
    tensors, _ = read_safetensors_header(weights_path, str(weights_path))
    return config, tensors


def _download(repo: str, revision: str | None) -> Path:
    """Downloads an adapter and returns its folder.

    The hub is asked even if the adapter is cached, because a name is often loaded again to get its new content.
    """
    try:
        return Path(huggingface_hub.snapshot_download(repo, revision=revision, allow_patterns=list(_PEFT_FILES)))
    except Exception as error:  # the hub's client passes on whatever its transport raises
        cause = first_line(error)
        raise StartupError(f"{repo!r} is no folder, and fetching it from Hugging Face failed: {cause}") from None
