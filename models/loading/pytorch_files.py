"""Converts `pytorch_model.bin` and its shards to safetensors, once on each node, so that they load like any others.

`pytorch_export.py` does the work in a child process, since the gateways and the controller do not import torch.
"""

import hashlib
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from shoal.configs import private_files
from shoal.configs.errors import StartupError
from shoal.models.loading.node_cache import checkpoint_cache, locked

_SOURCE_LINK = "source"  # in an entry of the cache, it points to the file that was converted


def is_pytorch_file(path: Path) -> bool:
    """Returns whether a weight file is one of `torch.save`'s, as its name says."""
    return path.suffix in (".bin", ".pt", ".pth")


def as_safetensors(paths: Sequence[Path]) -> list[Path]:
    """Returns the weight files with each of torch's replaced by its conversion. Raises StartupError."""
    try:
        conversions = {path: _conversion_path(path) for path in paths if is_pytorch_file(path)}
        if not all(conversion.exists() for conversion in conversions.values()):
            with locked(checkpoint_cache() / "converted.lock"):
                _remove_orphans()
                _convert({path: conversion for path, conversion in conversions.items() if not conversion.exists()})
    except OSError as error:
        raise StartupError(f"cannot convert {paths[0]} to safetensors: {error}") from None
    return [conversions.get(path, path) for path in paths]


def _conversion_path(path: Path) -> Path:
    """Returns where the conversion of a file's present content belongs."""
    status = path.stat()
    entry = hashlib.sha256(bytes(path.resolve())).hexdigest()[:32]
    stamp = f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"
    return checkpoint_cache() / "converted" / entry / f"{stamp}.safetensors"


def _remove_orphans() -> None:
    """Removes the conversions of files that no longer exist."""
    for entry in (checkpoint_cache() / "converted").glob("*"):
        if not (entry / _SOURCE_LINK).exists():
            shutil.rmtree(entry, ignore_errors=True)


def _convert(conversions: dict[Path, Path]) -> None:
    """Converts each file to its path in the cache, in place of any conversion of its earlier content."""
    arguments: list[Path] = []
    for path, conversion in conversions.items():
        shutil.rmtree(conversion.parent, ignore_errors=True)
        private_files.make_folder(conversion.parent)
        (conversion.parent / _SOURCE_LINK).symlink_to(path.resolve())
        arguments += [path, conversion]
    if not arguments:  # another process has converted them meanwhile
        return
    command = [sys.executable, "-P", "-m", "shoal.models.loading.pytorch_export", *map(str, arguments)]
    child = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if child.returncode:
        lines = child.stderr.strip().splitlines()
        raise StartupError(lines[-1] if lines else f"converting {arguments[0]} ended with status {child.returncode}")
