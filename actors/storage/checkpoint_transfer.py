"""Copies a model's checkpoint from a running replica to a new one, over the file transfer of `files.py`.

A new replica then needs neither the hub nor shared storage. It also gets the very weights that the others serve, even
if the checkpoint has since been deleted or replaced. A node copies the files once, for all its workers.

Where a replica has fetched only its own slices of a remote file, it passes on the file's address and version instead.
"""

import asyncio
import contextlib
import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from shoal.actors.protocol import connection
from shoal.actors.storage.files import LOCAL_DISK_ERRNOS, FetchRoute, FileServer, ServedFile, download_file
from shoal.configs import private_files
from shoal.configs.engine import EngineConfig
from shoal.configs.errors import make_fleet_error
from shoal.models.loading.remote.mirror import checkpoint_files


class CheckpointFile(NamedTuple):
    """Identifies one file of a checkpoint well enough to notice that it has changed."""

    name: str  # the path relative to the checkpoint's folder
    size_bytes: int
    mtime_ns: int


@dataclass(frozen=True)
class FileSource:
    """A running replica's offer of the checkpoint that it loaded."""

    address: connection.Address
    folder: str  # where the replica read the checkpoint
    files: tuple[CheckpointFile, ...]


class _CheckpointServer(FileServer):
    """Serves the files of one checkpoint, and no others.

    The files stay open for as long as the process lives, so they can be sent even after they have been deleted or
    replaced. One that has been overwritten in place is never sent whole.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__()
        paths = checkpoint_files(folder)
        self._descriptors = {str(path.relative_to(folder)): os.open(path, os.O_RDONLY) for path in paths}
        self.files = {name: self._describe_now(name) for name in self._descriptors}

    async def _provide(self, name: str, route: FetchRoute) -> None:
        if name not in self.files:
            raise FileNotFoundError(f"the checkpoint has no {name}")

    @contextlib.contextmanager
    def _open(self, name: str) -> Iterator[ServedFile]:
        file = self.files[name]
        yield ServedFile(self._descriptors[name], file.size_bytes, is_intact=lambda: self._describe_now(name) == file)

    def _describe_now(self, name: str) -> CheckpointFile:
        return _describe(name, os.fstat(self._descriptors[name]))


async def serve_checkpoint(folder: Path, host: str) -> FileSource:
    """Serves a checkpoint's files for as long as this process lives, and returns how to fetch them."""
    server = _CheckpointServer(folder)
    return FileSource(await server.listen(host), str(folder), tuple(server.files.values()))


async def fetch_checkpoint(
    config: EngineConfig, sources: list[FileSource], cache_folder: Path
) -> tuple[EngineConfig, str | None]:
    """Gets the checkpoint of the first source that can provide it, copying it under `cache_folder` if need be.

    Returns the config that loads it, and the host that it was copied from, which is None if this node had it already.
    If no source can provide it, the config is the very object that was given.
    """
    for source in sources:
        # A hub snapshot's folder is named for its commit, so there the modification times mean nothing.
        if all(_has_file(Path(source.folder), file, check_mtime=not config.revision) for file in source.files):
            return replace(config, model=source.folder, revision=None), None
        folder = cache_folder / hashlib.sha256(repr((config.model, source.files)).encode()).hexdigest()[:24]
        try:
            await _download_checkpoint(source, folder)
            return replace(config, model=str(folder), revision=None), source.address.host
        except OSError as error:
            # With a full disk it must not fall back on this node's checkpoint, which may hold other weights.
            if error.errno in LOCAL_DISK_ERRNOS:
                raise make_fleet_error(
                    f"cannot copy the model's files to {cache_folder}: {error.strerror}", error
                ) from None
    return config, None


async def _download_checkpoint(source: FileSource, folder: Path) -> None:
    """Copies all of a source's files to `folder`, which appears only once it is whole. One process copies at a time."""
    partial_folder = folder.with_suffix(".partial")
    with private_files.open_file(folder.with_suffix(".lock")) as lock:
        await asyncio.to_thread(fcntl.flock, lock, fcntl.LOCK_EX)
        if folder.exists():
            return
        try:
            for file in source.files:
                path = partial_folder / file.name
                # The source is busy serving requests, so it gets as long for its first reply as for any chunk.
                await download_file(
                    source.address, file.name, path, reply_timeout_seconds=connection.FILE_CHUNK_TIMEOUT_SECONDS
                )
                os.utime(path, ns=(file.mtime_ns, file.mtime_ns))
            partial_folder.rename(folder)
        finally:
            shutil.rmtree(partial_folder, ignore_errors=True)


def _has_file(folder: Path, file: CheckpointFile, check_mtime: bool) -> bool:
    """Returns whether a folder has a file of that name and size, and with `check_mtime` of that modification time."""
    try:
        found = _describe(file.name, (folder / file.name).stat())
    except OSError:
        return False
    return found == file if check_mtime else found.size_bytes == file.size_bytes


def _describe(name: str, status: os.stat_result) -> CheckpointFile:
    return CheckpointFile(name, status.st_size, status.st_mtime_ns)
