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

from shoal.actors import link
from shoal.actors.weights.depot import OF_THE_DISK
from shoal.configs import private
from shoal.configs.engine import EngineConfig
from shoal.configs.errors import fleet_error
from shoal.models.hub import model_files


class File(NamedTuple):
    name: str
    size: int
    modified: int  # in nanoseconds


@dataclass(frozen=True)
class Donor:
    address: link.Address
    folder: str
    files: tuple[File, ...]


async def offer(folder: Path, host: str) -> Donor:
    """The files stay open for as long as the process lives."""
    handles = {str(path.relative_to(folder)): os.open(path, os.O_RDONLY) for path in model_files(folder)}
    files = {name: _describe(name, os.fstat(handle)) for name, handle in handles.items()}

    def is_intact(name: str) -> bool:
        return _describe(name, os.fstat(handles[name])) == files[name]

    async def serve(peer: link.Link[str, bytes]) -> None:
        async for name in peer:
            await peer.send_file(handles[name], files[name].size, functools.partial(is_intact, name))

    _, address = await link.listen(host, str, serve)
    return Donor(address, str(folder), tuple(files.values()))


async def obtain(config: EngineConfig, donors: list[Donor], store: Path) -> tuple[EngineConfig, str | None]:
    """The config to load from, and the host that the files came from. If no donor helps, it is the config given."""
    for donor in donors:
        if all(_has(Path(donor.folder), file, dated=not config.revision) for file in donor.files):
            return replace(config, model=donor.folder, revision=None), None
        folder = store / hashlib.sha256(repr((config.model, donor.files)).encode()).hexdigest()[:24]
        try:
            await _copy(donor, folder)
            return replace(config, model=str(folder), revision=None), donor.address.host
        except OSError as error:
            if error.errno in OF_THE_DISK:  # the checkpoint here may hold other weights than the donors serve
                raise fleet_error(f"cannot copy the model's files to {store}: {error.strerror}") from None
    return config, None


async def _copy(donor: Donor, folder: Path) -> None:
    partial = folder.with_suffix(".partial")
    with private.open_file(folder.with_suffix(".lock")) as lock:
        await asyncio.to_thread(fcntl.flock, lock, fcntl.LOCK_EX)
        if folder.exists():
            return
        try:
            with await link.connect(donor.address, bytes) as source:
                for file in donor.files:
                    await _receive(source, file, partial / file.name)
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


async def _receive(source: link.Link[bytes, str], file: File, path: Path) -> None:
    source.send(file.name)
    with private.open_file(path) as target:
        await source.receive_file(target, file.size)
    os.utime(path, ns=(file.modified, file.modified))


def _has(folder: Path, file: File, dated: bool) -> bool:
    """A hub snapshot's folder is named for its commit, so there the date says nothing."""
    try:
        found = _describe(file.name, (folder / file.name).stat())
    except OSError:
        return False
    return found == file if dated else found.size == file.size


def _describe(name: str, status: os.stat_result) -> File:
    return File(name, status.st_size, status.st_mtime_ns)
