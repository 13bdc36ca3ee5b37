"""Files and folders that only their owner can read, whatever the umask."""

import contextlib
import os
import stat
from pathlib import Path
from typing import BinaryIO, cast

_GROUP_AND_OTHER_BITS = stat.S_IRWXG | stat.S_IRWXO


def make_folder(folder: Path) -> None:
    """Makes the folder and any parents that are missing. Those that exist keep their mode."""
    if not folder.is_dir():
        if not folder.parent.exists():
            make_folder(folder.parent)
        folder.mkdir(0o700, exist_ok=True)


def open_file(path: Path, mode: str = "wb") -> BinaryIO:
    """Opens a file for writing, and makes its folder if that is missing."""
    make_folder(path.parent)
    return cast(BinaryIO, open(path, mode, opener=lambda name, flags: os.open(name, flags, 0o600)))


def restrict_to_owner(path: Path) -> None:
    """Closes an existing file or folder to other users. A link, and what another user owns, stay as they are."""
    with contextlib.suppress(OSError):
        status = path.lstat()
        if (
            status.st_mode & _GROUP_AND_OTHER_BITS
            and status.st_uid == os.geteuid()
            and not stat.S_ISLNK(status.st_mode)
        ):
            path.chmod(stat.S_IMODE(status.st_mode) & ~_GROUP_AND_OTHER_BITS)


def restrict_folder_to_owner(folder: Path) -> None:
    """Closes a folder and the files in it to other users."""
    for path in (folder, *folder.glob("*")):
        restrict_to_owner(path)


def remove_quietly(path: Path) -> None:
    """Removes a file if it can. A failure to clear up must not hide the outcome of the work."""
    with contextlib.suppress(OSError):
        path.unlink()
