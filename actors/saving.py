"""JSON files with a format version, each replaced whole at every change."""

import os
from pathlib import Path
from typing import TypeVar

import msgspec

from shoal.configs.errors import StartupError

T = TypeVar("T")


class _Header(msgspec.Struct):
    version: int


def read_saved(path: Path, kind: type[T], readable: int) -> T | None:
    try:
        data = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
        version = msgspec.json.decode(data, type=_Header).version
        if version == readable:
            return msgspec.json.decode(data, type=kind)
    except FileNotFoundError:
        return None
    except (OSError, msgspec.MsgspecError) as error:
        raise StartupError(f"cannot read {path} ({error}); remove it to start from the config") from None
    raise StartupError(f"{path} has format version {version}; this release reads version {readable}")


def sync(paths: list[Path]) -> None:
    """To the disk, with the first one's folder."""
    for path in [*paths, paths[0].parent]:
        os.fsync(handle := os.open(path, os.O_RDONLY))
        os.close(handle)


def write_saved(path: Path, state: object) -> None:
    draft = path.with_suffix(".draft")
    try:
        with draft.open("wb") as file:
            file.write(msgspec.json.format(msgspec.json.encode(state)) + b"\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error.strerror}") from None
