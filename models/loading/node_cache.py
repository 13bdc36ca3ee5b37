"""The folders in which a node keeps what it has derived from checkpoints, or fetched of them."""

import contextlib
import fcntl
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import constants

from shoal.configs import private_files
from shoal.configs.errors import StartupError

_NETWORK_FILE_SYSTEMS = re.compile(r"nfs\d*|cifs|smb\d*|lustre|gpfs|ceph|beegfs|wekafs|panfs|fuse\.(?!overlay).*")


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
    """Returns the folder for converted and remote checkpoints. Raises StartupError if there can be none.

    It is never on a network file system, where a node that has mapped a file may not see what another then fills in.
    """
    for folder in cache_folders("checkpoints"):
        if os.access(folder, os.W_OK) and not _NETWORK_FILE_SYSTEMS.fullmatch(_file_system_of(folder)):
            return folder
    raise StartupError(
        f"cannot keep the model's files in {constants.HF_ASSETS_CACHE}; set HF_ASSETS_CACHE to a folder on a local disk"
    )


def _file_system_of(folder: Path) -> str:
    """Returns the type of the file system that holds a folder, such as "ext4"."""
    import psutil  # here, so that the CUDA path runs without it

    types = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    real = folder.resolve()
    return next((types[path] for path in (real, *real.parents) if path in types), "")


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Holds a lock file against the node's other processes, and against this one's other threads."""
    with private_files.open_file(path, "ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
