"""Passing a model's files from a running replica to a new one.

A new replica then needs neither the hub nor shared storage, and has the very weights that the others serve,
even if the checkpoint has since been deleted or replaced. A node copies them once, for all its ranks.
"""

import asyncio
import fcntl
import functools
import hashlib
import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from shoal.actors.protocol import connection
from shoal.actors.storage.files import LOCAL_DISK_ERRNOS
from shoal.configs import private_files
from shoal.configs.engine import EngineConfig
from shoal.configs.errors import make_fleet_error
from shoal.models.loading.hub import model_files


class CheckpointFile(NamedTuple):
    name: str
    size_bytes: int
    mtime_ns: int  # in nanoseconds


@dataclass(frozen=True)
class FileSource:
    address: connection.Address
    folder: str
    files: tuple[CheckpointFile, ...]


async def serve_checkpoint(folder: Path, host: str) -> FileSource:
    """The files stay open for as long as the process lives."""
    handles = {str(path.relative_to(folder)): os.open(path, os.O_RDONLY) for path in model_files(folder)}
    files = {name: _describe(name, os.fstat(handle)) for name, handle in handles.items()}

    def is_intact(name: str) -> bool:
        return _describe(name, os.fstat(handles[name])) == files[name]

    async def serve(peer: connection.Connection[str, bytes]) -> None:
        async for name in peer:
            await peer.send_file(handles[name], files[name].size_bytes, functools.partial(is_intact, name))

    _, address = await connection.listen(host, str, serve)
    return FileSource(address, str(folder), tuple(files.values()))


async def fetch_checkpoint(
    config: EngineConfig, donors: list[FileSource], store: Path
) -> tuple[EngineConfig, str | None]:
    """The config to load from, and the host that the files came from. If no donor helps, it is the config given."""
    for donor in donors:
        if all(_has(Path(donor.folder), file, dated=not config.revision) for file in donor.files):
            return replace(config, model=donor.folder, revision=None), None
        folder = store / hashlib.sha256(repr((config.model, donor.files)).encode()).hexdigest()[:24]
        try:
            await _copy(donor, folder)
            return replace(config, model=str(folder), revision=None), donor.address.host
        except OSError as error:
            if error.errno in LOCAL_DISK_ERRNOS:  # the checkpoint here may hold other weights than the donors serve
                raise make_fleet_error(f"cannot copy the model's files to {store}: {error.strerror}") from None
    return config, None


async def _copy(donor: FileSource, folder: Path) -> None:
    partial = folder.with_suffix(".partial")
    with private_files.open_file(folder.with_suffix(".lock")) as lock:
        await asyncio.to_thread(fcntl.flock, lock, fcntl.LOCK_EX)
        if folder.exists():
            return
        try:
            with await connection.connect(donor.address, bytes) as source:
                for file in donor.files:
                    await _receive(source, file, partial / file.name)
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


async def _receive(source: connection.Connection[bytes, str], file: CheckpointFile, path: Path) -> None:
    source.send(file.name)
    with private_files.open_file(path) as target:
        await source.receive_file(target, file.size_bytes)
    os.utime(path, ns=(file.mtime_ns, file.mtime_ns))


def _has(folder: Path, file: CheckpointFile, dated: bool) -> bool:
    """A hub snapshot's folder is named for its commit, so there the date says nothing."""
    try:
        found = _describe(file.name, (folder / file.name).stat())
    except OSError:
        return False
    return found == file if dated else found.size_bytes == file.size_bytes


def _describe(name: str, status: os.stat_result) -> CheckpointFile:
    return CheckpointFile(name, status.st_size, status.st_mtime_ns)
