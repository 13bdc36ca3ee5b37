"""Keeps folders of immutable files, and copies files between nodes. Weights, adapters and checkpoints all use it.

A `FileServer` serves files by name to whoever has its address's secret, and `download_file` is its client. A file gets
its name only once it is whole.

A node that lacks one of a store's files asks its parent in a binary tree, which asks its parent in turn. At the root
are the nodes that hold the store's files. So a holder sends each file twice however large the fleet is, and an update's
files travel on all the tree's levels at once.
"""

import abc
import asyncio
import contextlib
import errno
import fcntl
import os
import secrets
import shutil
import time
from collections.abc import AsyncIterator, Callable, Container, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from shoal.actors.protocol import connection
from shoal.configs import private_files
from shoal.engine.cache.stores.folder import try_lock

INBOX_PREFIX = "inbox-"  # begins the name of an uploaded file that the controller has not taken yet
LOCAL_DISK_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)  # a fetch that fails with these is the receiver's fault

_SPARE_PREFIX = "spare-"  # begins the name of an outdated file that is kept to be overwritten
_SIDECAR_SEPARATOR = "~"  # follows a file's name in the names of its lock and of its unfinished copies
_LEASE_FILE = "lease"
_LEASE_SECONDS = 300
_ABANDONED_UPLOAD_SECONDS = 3600  # an upload that has been untouched for this long is removed
_STAMP_LENGTH = 16
_LOCK_POLL_SECONDS = 0.01

FetchRoute = tuple[connection.Address, ...]  # the file servers to try, nearest first


@dataclass(frozen=True)
class StoreLocation:
    """Where a model's weight store or LoRA store can be reached, both as a folder and over the network."""

    address: connection.Address
    folder: str
    marker: str  # the name of a file in the folder; a node that sees it has the very same folder

    @property
    def is_local(self) -> bool:
        """Says whether this node can read the store's folder directly."""
        return os.path.exists(os.path.join(self.folder, self.marker))

    def cache_folder_under(self, scratch_folder: Path) -> Path:
        """Returns the folder for copies of the store's files, on a node that cannot read the store's folder."""
        return scratch_folder / f"{Path(self.folder).name}-{self.marker}"


@dataclass(frozen=True)
class UploadedFile:
    """A file from a trainer that is waiting for the controller to take it."""

    name: str
    folder: str  # where it is on its own node
    address: connection.Address  # the file server that has it


# Sending a file to another node


class _FileRequest(msgspec.Struct):
    """Asks a file server for one file.

    The server replies with None from time to time while it fetches the file itself, then with the file's size, and
    then with its bytes.
    """

    name: str
    route: FetchRoute  # where the server may fetch the file if it lacks it


_FileReply = int | None


class ServedFile(NamedTuple):
    """An open file that a server is about to send."""

    descriptor: int
    size_bytes: int
    is_intact: Callable[[], bool] = lambda: True  # checked after each read; the transfer is cut off if it is false


class FileServer(abc.ABC):
    """Sends files to other nodes by name. A subclass says which names exist and how to open them."""

    def __init__(self) -> None:
        self._server: asyncio.Server | None = None

    async def listen(self, host: str) -> connection.Address:
        """Starts serving on a free port, and returns the address with the secret that clients must present."""
        self._server, address = await connection.listen(host, _FileRequest, self._serve)
        return address

    def close(self) -> None:
        """Stops listening."""
        if self._server:
            self._server.close()

    @abc.abstractmethod
    async def _provide(self, name: str, route: FetchRoute) -> None:
        """Makes sure that this server has a file, which a relay fetches along `route`. Raises OSError if not."""

    @abc.abstractmethod
    def _open(self, name: str) -> contextlib.AbstractContextManager[ServedFile]:
        """Opens a file for which `_provide` has succeeded."""

    async def _serve(self, client: connection.Connection[_FileRequest, _FileReply]) -> None:
        """Answers one client's requests. An OSError closes the connection, which is how the client learns of it."""
        async for request in client:
            fetching = asyncio.ensure_future(self._provide(request.name, request.route))
            while True:
                await asyncio.wait([fetching], timeout=connection.REPLY_TIMEOUT_SECONDS / 4)
                if fetching.done():
                    break
                client.send(None)  # keeps the client from timing out
            fetching.result()
            with self._open(request.name) as file:
                client.send(file.size_bytes)
                await client.send_file(file.descriptor, file.size_bytes, file.is_intact)


async def download_file(
    address: connection.Address,
    name: str,
    path: Path,
    route: FetchRoute = (),
    reply_timeout_seconds: float | None = None,
) -> None:
    """Copies a file from a `FileServer` to `path`, readable by its owner alone. `route` is passed on to the server.

    Raises OSError if the whole file does not arrive, and then leaves nothing behind.
    """
    timeout_seconds = reply_timeout_seconds or connection.REPLY_TIMEOUT_SECONDS

    def download() -> None:
        partial_path = _sidecar_path(path, secrets.token_hex(4))
        try:
            with connection.BlockingConnection(address) as server:
                server.send(_FileRequest(name, route))
                size_bytes = None
                while size_bytes is None:
                    size_bytes = server.receive(_FileReply, timeout_seconds)
                with create_file(partial_path, size_bytes) as file:
                    server.receive_file(file, size_bytes)
            partial_path.rename(path)
        finally:
            private_files.remove_quietly(partial_path)

    # The thread is its own, since a download may wait for a relay that needs a thread of the loop's pool to send.
    thread = ThreadPoolExecutor(1, "shoal-download")
    downloading = thread.submit(download)
    thread.shutdown(wait=False)
    await asyncio.wrap_future(downloading)


def find_fetch_route(node: str, relays: Mapping[str, connection.Address], holders: FetchRoute) -> FetchRoute:
    """Returns a node's ancestors in the tree of `relays`, nearest first, and then the `holders` at its root.

    A parent always sorts before its child, so nodes that know of different relays never wait for each other in a cycle.
    """
    nodes = sorted({node, *relays})
    route = []
    # The tree is a binary heap, with the holders at position 0 and nodes[i] at position i + 1.
    parent_position = nodes.index(node) // 2
    while parent_position:
        route.append(relays[nodes[parent_position - 1]])
        parent_position = (parent_position - 1) // 2
    return (*route, *holders)


def _sidecar_path(path: Path, suffix: str) -> Path:
    return path.with_name(f"{path.name}{_SIDECAR_SEPARATOR}{suffix}")


# Folders of immutable files


def new_stamp() -> str:
    """Returns a prefix for the names of one update's files. Later stamps sort after earlier ones."""
    return f"{time.time_ns():0{_STAMP_LENGTH}x}"


def create_file(path: Path, size_bytes: int) -> BinaryIO:
    """Opens a new file for writing, to which the caller must write exactly `size_bytes`.

    If it can, it overwrites a spare file, which takes a third of the time because the pages exist already. It never
    takes a larger spare, since that would have to shrink while a late reader may still have it mapped.
    """
    private_files.make_folder(path.parent)
    fitting = [spare for spare in _list_spares(path.parent) if size_bytes / 2 < spare.size_bytes <= size_bytes]
    for spare in sorted(fitting, key=lambda spare: -spare.size_bytes):
        with contextlib.suppress(FileNotFoundError):  # another process has taken it
            return spare.path.rename(path).open("r+b")
    return private_files.open_file(path)


class _SpareFile(NamedTuple):
    """An outdated file that `create_file` may overwrite. Its name is `spare-<old name>-<size in bytes>`."""

    path: Path
    size_bytes: int


def _list_spares(folder: Path) -> list[_SpareFile]:
    """Returns a folder's spare files, the newest first."""
    names = sorted((name for name in os.listdir(folder) if name.startswith(_SPARE_PREFIX)), reverse=True)
    return [_SpareFile(folder / name, int(name.rpartition("-")[2])) for name in names]


class FileCache(FileServer):
    """A folder of immutable files, which fetches those that it lacks and relays them to other nodes.

    Several processes may share one folder.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        with contextlib.suppress(OSError):  # the first write tries again, and reports the cause
            private_files.make_folder(folder)

    async def fetch(self, name: str, route: FetchRoute, local_name: str | None = None) -> None:
        """Copies a file from the first server on `route` that can send it, unless the folder has it already.

        One process copies while any others wait. Raises OSError if no server has the file.
        """
        path = self.folder / (local_name or name)
        if path.exists():
            return
        failure: OSError = FileNotFoundError(f"no node has {name}")
        with private_files.open_file(_sidecar_path(path, "lock")) as lock:
            while not try_lock(lock.fileno()):
                await asyncio.sleep(_LOCK_POLL_SECONDS)
            for hop, address in enumerate(route):
                if path.exists():
                    break
                try:
                    await download_file(address, name, path, route[hop + 1 :])
                except OSError as error:
                    if error.errno in LOCAL_DISK_ERRNOS:  # no other server would do better
                        raise
                    failure = error
        if not path.exists():
            raise failure

    def prune(self, to_keep: Container[str], horizon: str, spare_bytes: int = 0) -> None:
        """Removes the files whose stamp is older than `horizon`, unless their name or stamp is in `to_keep`.

        Up to `spare_bytes` of the removed safetensors files stay as spares, for `create_file` to overwrite.
        """
        for name in os.listdir(self.folder):
            stamp = name.partition("-")[0]
            main_name = name.partition(_SIDECAR_SEPARATOR)[0]
            is_old = len(stamp) == _STAMP_LENGTH and stamp < horizon
            if is_old and stamp not in to_keep and main_name not in to_keep:
                path = self.folder / name
                if spare_bytes:
                    with contextlib.suppress(OSError):  # on a full disk, even a new name may be refused
                        path.rename(self.folder / f"{_SPARE_PREFIX}{name}-{path.stat().st_size}")
                private_files.remove_quietly(path)
        for spare in _list_spares(self.folder):
            if spare.size_bytes > spare_bytes or ".safetensors-" not in spare.path.name:
                private_files.remove_quietly(spare.path)
            else:
                spare_bytes -= spare.size_bytes

    async def _provide(self, name: str, route: FetchRoute) -> None:
        await self.fetch(name, route)

    @contextlib.contextmanager
    def _open(self, name: str) -> Iterator[ServedFile]:
        with (self.folder / name).open("rb") as file:
            yield ServedFile(file.fileno(), os.fstat(file.fileno()).st_size)


class FileHolder(FileCache):
    """A store's own folder on some node, at the root of the tree. It fetches files for itself, and never relays."""

    async def _provide(self, name: str, route: FetchRoute) -> None:
        (self.folder / name).stat()


def claim_file_cache(folder: Path) -> FileCache:
    """Returns a node's cache for one store, and protects its folder for as long as this process lives.

    The folders beside it that no living process has claimed are removed, unless they have a lease.
    """
    private_files.make_folder(folder.parent)
    private_files.restrict_folder_to_owner(folder.parent)
    claim_descriptor = os.open(f"{folder}{_SIDECAR_SEPARATOR}", os.O_CREAT | os.O_RDWR, 0o600)
    fcntl.flock(claim_descriptor, fcntl.LOCK_SH)  # never closed, so the lock lasts until the process ends
    for claim_path in folder.parent.glob(f"*{_SIDECAR_SEPARATOR}"):
        with claim_path.open("r+") as claim:
            other = Path(str(claim_path).removesuffix(_SIDECAR_SEPARATOR))
            if try_lock(claim.fileno()) and not _has_lease(other):
                shutil.rmtree(other, ignore_errors=True)
    return FileCache(folder)


def renew_lease(folder: Path) -> None:
    """Protects a folder that may hold the only copy of some files, for long enough to restart the controller."""
    with contextlib.suppress(OSError):
        (folder / _LEASE_FILE).touch(0o600)


def _has_lease(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        return time.time() - (folder / _LEASE_FILE).stat().st_mtime < _LEASE_SECONDS
    return False


def remove_abandoned_uploads(folder: Path) -> None:
    """Removes the uploads that a process has left behind when it was killed."""
    for path in folder.glob(f"{INBOX_PREFIX}*"):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_UPLOAD_SECONDS:
                path.unlink()


class UploadInbox:
    """Holds the files that a gateway or a broadcast receiver gets from trainers, until the controller takes them."""

    def __init__(self, folder: Path, host: str) -> None:
        """Files are written to `folder` and served on `host` only if this node cannot reach the store's folder."""
        self._folder = folder
        self._host = host
        self._address: connection.Address | None = None

    @contextlib.asynccontextmanager
    async def new_file(self, store: StoreLocation) -> AsyncIterator[tuple[Path, UploadedFile]]:
        """Yields a path to write an upload to, and its description for the controller. The file is removed on exit."""
        name = INBOX_PREFIX + secrets.token_hex(8)
        if store.is_local:
            path = Path(store.folder, name)
            upload = UploadedFile(name, store.folder, store.address)
        else:
            if not self._address:
                self._address = await FileHolder(self._folder).listen(self._host)
            remove_abandoned_uploads(self._folder)
            path = self._folder / name
            upload = UploadedFile(name, str(self._folder), self._address)
        try:
            yield path, upload
        finally:
            await asyncio.to_thread(private_files.remove_quietly, path)
