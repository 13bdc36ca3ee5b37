"""A tier in a folder, which any number of processes and machines may share.

Each value is a file, written as a draft and then renamed. Nothing is synced, since a torn page fails its checksum.
A writer takes its room before it writes: under a lock, it adds to a ledger and makes its drafts at their full
length. The ledger can only overstate. When it reaches the cap, the writer counts afresh and evicts by time of use.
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

_OURS = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{16}\.draft)?")  # no other file is ever removed
_LEDGER, _LEDGER_VERSION = struct.Struct("<QQ"), 1  # its version, and the bytes taken
_BLOCK, _ENTRY, _BASE = 4096, 256, 4 * 4096  # what a file system takes for data, for a name, and for the folders
_SWEEP_TO = 0.9  # of the cap


def make_store_folder(location: str) -> Path:
    """Only for its owner, if it is new: pages give away the prompts that they came from."""
    folder = Path(location).expanduser() / SUBFOLDER
    private_files.make_folder(folder)
    return folder


class FolderTier(StorageTier):
    def open(self) -> None:
        self._folder = make_store_folder(self.url.location)
        self._mode = self._folder.stat().st_mode & 0o666  # files are shared only if the operator has shared the folder

    def has(self, keys: list[bytes]) -> list[bool]:
        return [_touch(self._path(key)) for key in reversed(keys)][::-1]  # a prefix's end goes before its start

    def get(self, keys: list[bytes]) -> list[bytes | None]:
        self.prefetch(keys)  # so that the disk has all of them to do at once
        return [_read(self._path(key)) for key in keys]

    def prefetch(self, keys: list[bytes]) -> None:
        for key in keys:
            with contextlib.suppress(FileNotFoundError), open(self._path(key), "rb", buffering=0) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)

    def put(self, values: dict[bytes, bytes]) -> None:
        lot: dict[bytes, bytes] = {}
        for number, (key, value) in enumerate(values.items(), 1):
            lot[key] = value
            if number == len(values) or len(lot) * _cost(len(value)) > self.url.size * (1 - _SWEEP_TO) / 2:
                self._put(lot)
                lot = {}

    def delete(self, keys: list[bytes]) -> None:
        for key in keys:
            _remove(self._path(key))

    def _put(self, values: dict[bytes, bytes]) -> None:
        mark = secrets.token_hex(8)
        drafts = {key: f"{self._path(key)}.{mark}.draft" for key in values}
        try:
            self._take_room({drafts[key]: len(value) for key, value in values.items()})
            for key, value in values.items():
                with contextlib.suppress(FileNotFoundError):  # it was evicted even as a draft
                    with open(drafts[key], "r+b") as file:
                        file.write(value)
                    os.replace(drafts[key], self._path(key))
        except OSError as error:
            for draft in drafts.values():
                _remove(draft)
            if error.errno in (errno.ENOSPC, errno.EDQUOT):  # so that new pages can still replace old ones
                with self._locked():
                    self._sweep(None)
            raise

    def _take_room(self, drafts: dict[str, int]) -> None:
        cap, wanted = self.url.size, sum(map(_cost, drafts.values()))
        with self._locked() as ledger:
            version, used = _LEDGER.unpack(os.pread(ledger, _LEDGER.size, 0).ljust(_LEDGER.size, b"\0"))
            if version != _LEDGER_VERSION or used + wanted > cap:
                used = self._sweep(int(_SWEEP_TO * cap) - wanted)
            os.pwrite(ledger, _LEDGER.pack(_LEDGER_VERSION, used + wanted), 0)
            for draft, size in drafts.items():
                with open(draft, "xb", buffering=0, opener=functools.partial(os.open, mode=self._mode)) as file:
                    file.truncate(size)

    def _sweep(self, most: int | None) -> int:
        """Down to that many bytes, or else by a share. Gives what is left."""
        files: dict[int, tuple[int, int, str]] = {}  # by inode, since a draft may be met again under its final name
        for _ in range(2):  # or be missed under both, by one listing
            seen = {path for _, _, path in files.values()}
            for entry in os.scandir(self._folder):
                if entry.path not in seen and _OURS.fullmatch(entry.name):
                    with contextlib.suppress(FileNotFoundError):
                        facts = entry.stat()
                        files[facts.st_ino] = facts.st_mtime_ns, _cost(facts.st_size), entry.path
        used = _BASE + sum(cost for _, cost, _ in files.values())
        most = int(_SWEEP_TO * used) if most is None else most
        for _, cost, path in sorted(files.values()):
            if used <= most:
                break
            used -= cost * _remove(path)
        return used

    @contextlib.contextmanager
    def _locked(self) -> Iterator[int]:
        """Gives the ledger. A frozen writer must not hold up the others for ever."""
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


def _cost(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK + _ENTRY


def try_lock(handle: int) -> bool:
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _touch(path: str) -> bool:
    try:
        os.utime(path)
    except FileNotFoundError:
        return False
    except OSError:  # it may be ours to read alone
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
