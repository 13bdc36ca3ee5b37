"""Where adapters come from: a folder, the hub, or a file that a trainer has sent."""

import json
import os
import re
import socket
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import huggingface_hub

from shoal.actors.weights.folders import check_allowed
from shoal.api.errors import quoted
from shoal.configs.errors import StartupError, first_line
from shoal.models.headers import Header, read_file
from shoal.models.hub import read_json
from shoal.models.peft_format import CONFIG, WEIGHTS

Saved = tuple[dict[str, Any], dict[str, Header]]  # PEFT's config, and its tensors

_ON_THE_HUB = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([\w./-]+))?")


def read_source(source: str, allowed: Iterable[str] | None) -> Saved:
    """A client's folder must be under one of those `allowed`. For the operator's own config that is None."""

    def check(path: Path) -> Path:
        return path if allowed is None else check_allowed(path, allowed)

    if (name := _ON_THE_HUB.fullmatch(source)) and not os.path.isdir(source):
        return _read_folder(_download(name[1], name[2]), source)
    if not os.path.isdir(folder := check(Path(source))):
        raise StartupError(f"there is no folder {quoted(source)} on {socket.gethostname()}")
    for file in (CONFIG, WEIGHTS):
        check(folder / file)
    return _read_folder(folder, source)


def read_pushed(path: Path) -> Saved:
    tensors, metadata = read_file(path, "the body")
    try:
        config = json.loads(metadata[CONFIG])
    except (KeyError, ValueError, RecursionError):
        config = None
    if not isinstance(config, dict):
        raise StartupError(f"the body's metadata must have PEFT's config as JSON, under the key {CONFIG}")
    return config, tensors


def _read_folder(folder: Path, source: str) -> Saved:
    for file in (CONFIG, WEIGHTS):
        if not (folder / file).is_file():
            pickled = file == WEIGHTS and (folder / "adapter_model.bin").exists()
            why = "; adapter_model.bin is a pickle, which is never loaded, so save it again with PEFT" * pickled
            raise StartupError(f"{quoted(source)} has no {file}{why}")
    return read_json(folder / CONFIG), read_file(folder / WEIGHTS, str(folder / WEIGHTS))[0]


def _download(name: str, revision: str | None) -> Path:
    """The hub is asked each time, since a name is often loaded again for its new content."""
    try:
        return Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=[CONFIG, WEIGHTS]))
    except Exception as error:  # the hub's client passes on whatever its transport raises
        cause = first_line(error)
        raise StartupError(f"{name!r} is no folder, and fetching it from Hugging Face failed: {cause}") from None
