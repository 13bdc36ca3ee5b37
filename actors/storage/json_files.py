"""The controller's JSON files. Each has a format version, and is replaced whole at every change.

Each also has a backup that lasts as long as the cluster. A restarted controller reads the backup, so it needs nothing
from a disk that is full or has lost the file.
"""

import contextlib
import fcntl
import os
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, Generic, Protocol, TypeVar

import msgspec

from shoal.configs import private_files
from shoal.configs.errors import FleetError, StartupError, wrap_os_errors

LOCK_FILE = "lock"

_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_DAMAGED = (-1,)  # a stamp that matches no file, so that `repair` rewrites it

T = TypeVar("T")


class _VersionHeader(msgspec.Struct):
    """The one field that a file of any format version has."""

    version: int


class BackupStore(Protocol):
    """A place for the files' backups, which outlives the controller's process."""

    def get(self, key: str, /) -> bytes | None: ...

    def __setitem__(self, key: str, data: bytes, /) -> None: ...


class StateFolder:
    """The folder that one controller at a time keeps its files in."""

    def __init__(self, path: Path, backups: BackupStore) -> None:
        self.path = path
        self.backups = backups
        self.rewritten_files: set[Path] = set()  # files that were found lost or damaged, until the operator is told
        self._lock: BinaryIO | None = None

    def acquire(self) -> None:
        """Makes and locks the folder, unless this process still holds it. Raises FleetError."""
        with contextlib.suppress(OSError):
            if self._lock and os.path.samestat(os.fstat(self._lock.fileno()), (self.path / LOCK_FILE).stat()):
                return
        self.release()
        with wrap_os_errors(f"cannot keep the fleet's state in {self.path}"), contextlib.ExitStack() as stack:
            lock = stack.enter_context(private_files.open_file(self.path / LOCK_FILE, "ab"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FleetError(f"another fleet is using --state-dir {self.path}") from None
            self._lock = lock
            stack.pop_all()

    def release(self) -> None:
        """Lets another fleet have the folder."""
        if self._lock:
            self._lock.close()
        self._lock = None


class StateFile(Generic[T]):
    """One file and its backup. `redact` gives the form of a value that may be written to the disk."""

    def __init__(
        self, path: Path, state_folder: StateFolder | None, redact: Callable[[T], T] = lambda value: value
    ) -> None:
        self.path = path
        self._state_folder = state_folder
        self._redact = redact
        self._backup: bytes | None = None
        self._content: bytes | None = None  # what the file should hold
        self._is_outdated = False  # whether the file holds an older value
        self._stamp: tuple[int, ...] | None = None  # the file's stamp when this process last read or wrote it

    def load(self, kind: type[T], version: int, resume: bool, remedy: str) -> T | None:
        """Returns the saved value, or None if there is none. With `resume`, it prefers the backup to the file.

        `remedy` tells the operator what to do if the file is damaged.
        """
        backup = self._state_folder.backups.get(str(self.path)) if self._state_folder and resume else None
        value = msgspec.json.decode(backup, type=kind) if backup else read_state_file(self.path, kind, version, remedy)
        if value is not None:
            self._remember(value)
            try:
                data = self.path.read_bytes()
                msgspec.json.decode(data.removeprefix(_BYTE_ORDER_MARK), type=kind)
                self._is_outdated = data != self._content
                self._stamp = _stamp(self.path)
            except (OSError, msgspec.MsgspecError, UnicodeError):
                self._stamp = _DAMAGED
        return value

    def save(self, value: T) -> None:
        """Writes a value before it takes effect. Raises FleetError, and then nothing has changed."""
        self._write(_encode(self._redact(value)))
        self._is_outdated = True  # in case the backup cannot be made
        self._remember(value)
        self._is_outdated = False

    def save_best_effort(self, value: T) -> None:
        """Records a value that takes effect even if it cannot be written. In that case, `repair` tries again."""
        if _encode(value) != self._backup:
            self.save_deferred(value)
            with contextlib.suppress(FleetError):
                self.repair()

    def save_deferred(self, value: T) -> None:
        """Records a value in the backup, and leaves the file to `repair`."""
        if _encode(value) != self._backup:
            self._remember(value)
            self._is_outdated = True

    def repair(self) -> None:
        """Writes the file again if it is outdated, lost or changed by another process. Raises FleetError."""
        if self._content and (self._is_outdated or _stamp(self.path) != self._stamp):
            self._write(self._content)
            self._is_outdated = False

    def _remember(self, value: T) -> None:
        backup = _encode(value)
        if self._state_folder:
            self._state_folder.backups[str(self.path)] = backup
        self._backup = backup
        self._content = _encode(self._redact(value))

    def _write(self, data: bytes) -> None:
        lost = self._stamp not in (None, _stamp(self.path))
        if self._state_folder:
            self._state_folder.acquire()
        _replace_file(self.path, data)
        self._stamp = _stamp(self.path)
        if lost and self._state_folder:
            self._state_folder.rewritten_files.add(self.path)


def read_state_file(path: Path, kind: type[T], expected_version: int, remedy: str) -> T | None:
    """Reads a file at start-up, or gives None if there is none. `remedy` says what to do if it is damaged."""
    try:
        data = path.read_bytes().removeprefix(_BYTE_ORDER_MARK)
        version = msgspec.json.decode(data, type=_VersionHeader).version
        if version == expected_version:
            return msgspec.json.decode(data, type=kind)
    except FileNotFoundError:
        return None
    except (OSError, msgspec.MsgspecError, UnicodeError) as error:
        raise StartupError(f"cannot read {path} ({error}); restore it, or {remedy}") from None
    raise StartupError(f"{path} has format version {version}; this release reads version {expected_version}")


def fsync_files(paths: list[Path]) -> None:
    """Flushes the files to the disk, with the first one's folder."""
    for path in [*paths, paths[0].parent]:
        handle = os.open(path, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def _encode(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def _stamp(path: Path) -> tuple[int, ...]:
    """Returns what changes when a file is written or replaced. It is empty if there is no file."""
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _replace_file(path: Path, data: bytes) -> None:
    temporary = path.with_suffix(".draft")
    try:
        with wrap_os_errors(f"cannot write {path}"):
            with private_files.open_file(temporary) as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
    except FleetError:
        private_files.remove_quietly(temporary)
        raise
    with contextlib.suppress(OSError):  # the file has been replaced, so the change stands
        fsync_files([path])
