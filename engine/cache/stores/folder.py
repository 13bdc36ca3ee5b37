"""A KV store tier in a folder, which any number of processes and machines may share.

Each value is a file, written under a temporary `.draft` name and then renamed. Nothing is synced, since a torn page
fails its checksum. A writer reserves its space before it writes: under a lock, it adds to a ledger and creates its
temporary files at their full length. The ledger can only overstate the space in use. When it reaches the cap, the
writer counts the files afresh and evicts the least recently used.
"""

import contextlib
import errno
import fcntl
import functools
import os
import re
import secrets
import struct
import time
from collections.abc import Iterator
from pathlib import Path

from shoal.configs import private_files
from shoal.engine.cache.stores.tier import StorageTier

SUBFOLDER = "shoal-kv"

_PAGE_FILE_NAME = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{16}\.draft)?")  # no other file is ever removed
_LEDGER = struct.Struct("<QQ")  # the ledger's version, and the bytes in use
_LEDGER_VERSION = 1
_BLOCK_BYTES = 4096  # the unit in which a file system allocates data
_ENTRY_BYTES = 256  # what it takes for a file's name
_FOLDER_BYTES = 4 * 4096  # what it takes for the folders
_EVICT_TO_FRACTION = 0.9  # eviction frees space down to this share of the cap


def make_store_folder(location: str) -> Path:
    """Returns the store's folder. A new one is private to its owner, since pages give away their prompts."""
    folder = Path(location).expanduser() / SUBFOLDER
    private_files.make_folder(folder)
    return folder


class FolderTier(StorageTier):
    """Keeps each value in a file that is named for its key. A file's modification time is its last use."""

    def open(self) -> None:
        self._folder = make_store_folder(self.url.location)
        self._mode = self._folder.stat().st_mode & 0o666  # files are shared only if the operator has shared the folder

    def has(self, keys: list[bytes]) -> list[bool]:
        # They are touched in reverse, so that a prefix's end is evicted before its start.
        return [_touch(self._path(key)) for key in reversed(keys)][::-1]

    def get(self, keys: list[bytes]) -> list[bytes | None]:
        self.prefetch(keys)  # so that the disk has all of them to do at once
        return [_read(self._path(key)) for key in keys]

    def prefetch(self, keys: list[bytes]) -> None:
        for key in keys:
            with contextlib.suppress(FileNotFoundError), open(self._path(key), "rb", buffering=0) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)

    def put(self, values: dict[bytes, bytes]) -> None:
        batch: dict[bytes, bytes] = {}
        for number, (key, value) in enumerate(values.items(), 1):
            batch[key] = value
            if (
                number == len(values)
                or len(batch) * _disk_bytes(len(value)) > self.url.size * (1 - _EVICT_TO_FRACTION) / 2
            ):
                self._put_batch(batch)
                batch = {}

    def delete(self, keys: list[bytes]) -> None:
        for key in keys:
            _remove(self._path(key))

    def _put_batch(self, values: dict[bytes, bytes]) -> None:
        nonce = secrets.token_hex(8)
        temp_files = {key: f"{self._path(key)}.{nonce}.draft" for key in values}
        try:
            self._reserve_space({temp_files[key]: len(value) for key, value in values.items()})
            for key, value in values.items():
                with contextlib.suppress(FileNotFoundError):  # another writer evicted the temporary file
                    with open(temp_files[key], "r+b") as file:
                        file.write(value)
                    os.replace(temp_files[key], self._path(key))
        except OSError as error:
            for temp_file in temp_files.values():
                _remove(temp_file)
            if error.errno in (errno.ENOSPC, errno.EDQUOT):  # so that new pages can still replace old ones
                with self._locked():
                    self._evict(None)
            raise

    def _reserve_space(self, temp_files: dict[str, int]) -> None:
        """Charges the files to the ledger, evicting if need be, and creates them. It takes their sizes by path."""
        cap = self.url.size
        wanted = sum(map(_disk_bytes, temp_files.values()))
        with self._locked() as ledger:
            version, used = _LEDGER.unpack(os.pread(ledger, _LEDGER.size, 0).ljust(_LEDGER.size, b"\0"))
            if version != _LEDGER_VERSION or used + wanted > cap:
                used = self._evict(int(_EVICT_TO_FRACTION * cap) - wanted)
            os.pwrite(ledger, _LEDGER.pack(_LEDGER_VERSION, used + wanted), 0)
            for temp_file, size in temp_files.items():
                with open(temp_file, "xb", buffering=0, opener=functools.partial(os.open, mode=self._mode)) as file:
                    file.truncate(size)

    def _evict(self, max_bytes: int | None) -> int:
        """Evicts down to `max_bytes`, or with None by a fixed share of what is there. Returns the bytes left in use."""
        files: dict[int, tuple[int, int, str]] = {}  # by inode, since a file may be seen again after its rename
        for _ in range(2):  # one listing may miss a file that is being renamed, under both its names
            seen = {path for _, _, path in files.values()}
            for entry in os.scandir(self._folder):
                if entry.path not in seen and _PAGE_FILE_NAME.fullmatch(entry.name):
                    with contextlib.suppress(FileNotFoundError):
                        stat = entry.stat()
                        files[stat.st_ino] = stat.st_mtime_ns, _disk_bytes(stat.st_size), entry.path
        used = _FOLDER_BYTES + sum(cost for _, cost, _ in files.values())
        max_bytes = int(_EVICT_TO_FRACTION * used) if max_bytes is None else max_bytes
        for _, cost, path in sorted(files.values()):
            if used <= max_bytes:
                break
            if _remove(path):
                used -= cost
        return used

    @contextlib.contextmanager
    def _locked(self) -> Iterator[int]:
        """Locks the ledger and yields its descriptor. It times out, so that a frozen writer cannot block the rest."""
        ledger = os.open(make_store_folder(self.url.location) / "ledger", os.O_RDWR | os.O_CREAT, self._mode)
        deadline = time.monotonic() + 5 * self.url.timeout
        try:
            while not try_lock(ledger):
                if time.monotonic() > deadline:
                    raise TimeoutError("another writer holds the folder's lock")
                time.sleep(0.002)
            yield ledger
        finally:
            os.close(ledger)

    def _path(self, key: bytes) -> str:
        return f"{self._folder}/{key.hex()}"


def _disk_bytes(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES + _ENTRY_BYTES


def try_lock(handle: int) -> bool:
    """Takes an exclusive lock on an open file without waiting, and returns whether it got it."""
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _touch(path: str) -> bool:
    """Marks a file as just used, and returns whether it exists."""
    try:
        os.utime(path)
    except FileNotFoundError:
        return False
    except OSError:  # this process may have only the right to read it
        return os.path.exists(path)
    return True


def _read(path: str) -> bytes | None:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):  # the second is NFS's word for a file just evicted
            return None
        raise


def _remove(path: str) -> bool:
    try:
        os.unlink(path)
    except FileNotFoundError:
        return False
    return True
