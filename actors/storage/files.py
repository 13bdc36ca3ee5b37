"""Folders of files that never change, and copying those between nodes.

A node that lacks a file asks its parent in a binary tree, which asks its own. So the store sends each file
twice however large the fleet is, and the files of an update are on all the tree's levels at once.
"""

import asyncio
import contextlib
import errno
import fcntl
import os
import secrets
import shutil
import time
from collections.abc import AsyncIterator, Container, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from shoal.actors.protocol import connection
from shoal.configs import private_files
from shoal.engine.cache.stores.folder import try_lock

INBOX_PREFIX = "inbox-"  # begins the name of a file that the controller has not taken yet
LOCAL_DISK_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)  # failures of a fetch that are the receiving node's own

_SPARE = "spare-"
_BESIDE = "~"  # follows a file's name in those of its lock and of its unfinished copies
_STAMP_LENGTH = 16

FetchRoute = tuple[connection.Address, ...]  # the depots to try, nearest first


@dataclass(frozen=True)
class StoreLocation:
    """Where a model's store is."""

    address: connection.Address
    folder: str
    marker: str  # a file in it, by which a node knows that it has the very same folder

    @property
    def is_local(self) -> bool:
        return os.path.exists(os.path.join(self.folder, self.marker))

    def cache_folder_under(self, scratch: Path) -> Path:
        """The folder for its files, on a node where it is not."""
        return scratch / f"{Path(self.folder).name}-{self.marker}"


@dataclass(frozen=True)
class UploadedFile:
    name: str
    address: connection.Address | None  # of the depot that has it, unless it is in the store's folder


class _FileRequest(msgspec.Struct):
    """Answered by None while the file is on its way there, then by its size and its bytes."""

    name: str
    route: FetchRoute


def new_stamp() -> str:
    """Begins the names of one update's files, and rises with time."""
    return f"{time.time_ns():0{_STAMP_LENGTH}x}"


def find_fetch_route(node: str, relays: Mapping[str, connection.Address], store: StoreLocation) -> FetchRoute:
    """A parent always sorts before its child, so nodes that know of different relays never wait in a ring."""
    nodes, route = sorted({node, *relays}), []
    place = nodes.index(node) + 1
    while place := (place - 1) // 2:
        route.append(relays[nodes[place - 1]])
    return (*route, store.address)


def create_file(path: Path, size: int) -> BinaryIO:
    """For a new file that will have just that size. If it can, it writes over a spare one, which takes a third of
    the time since the pages are there. It takes none that would have to shrink under a reader that is late."""
    private_files.make_folder(path.parent)
    fitting = [spare for spare in _list_spares(path.parent) if size / 2 < spare.size <= size]
    for spare in sorted(fitting, key=lambda spare: -spare.size):
        with contextlib.suppress(FileNotFoundError):  # another process has taken it
            return spare.path.rename(path).open("r+b")
    return private_files.open_file(path)


class _SpareFile(NamedTuple):
    path: Path
    size: int


def _list_spares(folder: Path) -> list[_SpareFile]:
    """The newest first."""
    names = sorted((name for name in os.listdir(folder) if name.startswith(_SPARE)), reverse=True)
    return [_SpareFile(folder / name, int(name.rpartition("-")[2])) for name in names]


class FileCache:
    """Several processes may share one folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._server: asyncio.Server | None = None
        with contextlib.suppress(OSError):  # the first write tries again, and reports the cause
            private_files.make_folder(folder)

    async def listen(self, host: str) -> connection.Address:
        self._server, address = await connection.listen(host, _FileRequest, self._serve)
        return address

    def close(self) -> None:
        """Stops listening."""
        if self._server:
            self._server.close()

    async def fetch(self, name: str, route: FetchRoute, local_name: str | None = None) -> None:
        """Raises OSError if no depot on the route has it."""
        path = self.folder / (local_name or name)
        if path.exists():
            return
        with private_files.open_file(path.with_name(f"{path.name}{_BESIDE}lock")) as lock:
            while not try_lock(lock.fileno()):
                await asyncio.sleep(0.01)
            failure: OSError = FileNotFoundError(f"no node has {name}")
            for nth, address in enumerate(route):
                if not path.exists():
                    try:
                        await _copy(address, _FileRequest(name, route[nth + 1 :]), path)
                    except OSError as error:
                        if error.errno in LOCAL_DISK_ERRNOS:  # no other depot would do better
                            raise
                        failure = error
        if not path.exists():
            raise failure

    def prune(self, kept: Container[str], horizon: str, spare_bytes: int = 0) -> None:
        """Removes the files that were stamped before the horizon, unless their name or their stamp is kept. Up
        to that many bytes of them stay as spares."""
        for name in os.listdir(self.folder):
            stamp = name.partition("-")[0]
            owner = name.partition(_BESIDE)[0]
            if len(stamp) == _STAMP_LENGTH and stamp < horizon and stamp not in kept and owner not in kept:
                path = self.folder / name
                with contextlib.suppress(OSError):  # on a full disk, even a new name may be refused
                    if spare_bytes:
                        path.rename(self.folder / f"{_SPARE}{name}-{path.stat().st_size}")
                private_files.remove_quietly(path)
        for spare in _list_spares(self.folder):
            if spare.size > spare_bytes or ".safetensors-" not in spare.path.name:
                private_files.remove_quietly(spare.path)
            else:
                spare_bytes -= spare.size

    async def _serve(self, peer: connection.Connection[_FileRequest, int | bytes | None]) -> None:
        async for want in peer:
            fetching = asyncio.ensure_future(self.fetch(want.name, want.route))
            while not (await asyncio.wait([fetching], timeout=connection.REPLY_TIMEOUT_SECONDS / 4))[0]:
                peer.send(None)
            fetching.result()
            with (self.folder / want.name).open("rb") as file:
                peer.send(size := os.fstat(file.fileno()).st_size)
                await peer.send_file(file.fileno(), size)


class FileOrigin(FileCache):
    """The store's own, which one controller has at a time."""

    def __init__(self, folder: Path, owner: str) -> None:
        super().__init__(folder)
        self._mark = folder / f"{owner}.owner"

    def write_marker(self) -> None:
        """Makes the folder and its mark, if either is missing. Raises OSError."""
        if not self._mark.exists():
            private_files.open_file(self._mark).close()
            for other in {*self.folder.glob("*.owner")} - {self._mark}:
                private_files.remove_quietly(other)

    async def serve(self, host: str) -> StoreLocation:
        return StoreLocation(await self.listen(host), str(self.folder), self._mark.name)


def claim_file_cache(folder: Path) -> FileCache:
    """A node's folder for one model, for as long as this process lives. Those beside it that no process has
    claimed are removed."""
    private_files.make_folder(folder.parent)
    private_files.restrict_folder_to_owner(folder.parent)
    fcntl.flock(os.open(f"{folder}{_BESIDE}", os.O_CREAT | os.O_RDWR, 0o600), fcntl.LOCK_SH)
    for mark in folder.parent.glob(f"*{_BESIDE}"):
        with mark.open("r+") as lock:
            if try_lock(lock.fileno()):
                shutil.rmtree(str(mark).removesuffix(_BESIDE), ignore_errors=True)
    return FileCache(folder)


class UploadInbox:
    """Where a process that hears from trainers leaves their files for the controller."""

    def __init__(self, folder: Path, host: str) -> None:
        """The folder is for when the store's is out of reach."""
        self._folder, self._host = folder, host
        self._address: connection.Address | None = None

    @contextlib.asynccontextmanager
    async def new_file(self, store: StoreLocation) -> AsyncIterator[tuple[Path, UploadedFile]]:
        name = INBOX_PREFIX + secrets.token_hex(8)
        if store.is_local:
            path, upload = Path(store.folder, name), UploadedFile(name, None)
        else:
            self._address = self._address or await FileCache(self._folder).listen(self._host)
            path, upload = self._folder / name, UploadedFile(name, self._address)
        try:
            yield path, upload
        finally:
            await asyncio.to_thread(private_files.remove_quietly, path)


async def _copy(address: connection.Address, want: _FileRequest, path: Path) -> None:
    partial = path.with_name(f"{path.name}{_BESIDE}{secrets.token_hex(4)}")
    try:
        with await connection.connect(address, int | bytes | None) as source, private_files.open_file(partial) as file:
            source.send(want)
            while (size := await source.receive(connection.REPLY_TIMEOUT_SECONDS)) is None:
                pass
            await source.receive_file(file, size)
        partial.rename(path)
    finally:
        private_files.remove_quietly(partial)
