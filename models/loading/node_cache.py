"""The folders in which a node keeps what it has derived from checkpoints, or fetched of them."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import constants

from shoal.configs import private_files
from shoal.configs.errors import StartupError


def cache_folders(kind: str) -> Iterator[Path]:
    """Yields the cache folders that nobody else can write to. The second serves where Hugging Face's is read-only."""
    name = f"shoal-{kind}-{os.getuid()}"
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


def checkpoint_cache() -> Path:
    """Returns the folder for converted and remote checkpoints. Raises StartupError if there can be none."""
    for folder in cache_folders("checkpoints"):
        if os.access(folder, os.W_OK):
            return folder
    raise StartupError(f"cannot keep the model's files in {constants.HF_ASSETS_CACHE}; set HF_HOME to another folder")


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Holds a lock file against the node's other processes, and against this one's other threads."""
    with private_files.open_file(path, "ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
