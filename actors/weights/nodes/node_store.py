"""The part of a model's weight store that handles bytes. There is one on Ray's head and one on each replica's node.

It receives and checks an update's buckets, writes manifests, and serves its files to other nodes. It decides nothing:
the controller's `WeightStore` knows the versions, and tells it what to stage, copy and remove.
"""

import asyncio
import contextlib
import functools
import mmap
import os
import shutil
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from shoal.actors.protocol.connection import Address
from shoal.actors.storage import checkpoint_transfer
from shoal.actors.storage.files import (
    FetchRoute,
    FileHolder,
    UploadedFile,
    remove_abandoned_uploads,
    renew_lease,
)
from shoal.actors.storage.json_files import fsync_files
from shoal.actors.weights.checkpoint_folders import copy_file
from shoal.actors.weights.nodes.slices import SliceServer
from shoal.actors.weights.nodes.upload_server import UploadEndpoint, UploadServer
from shoal.actors.weights.staging import StagedUpdate, TensorHeaders, staging_budget_bytes
from shoal.configs import private_files
from shoal.configs.engine import EngineConfig
from shoal.configs.errors import FleetError, ShoalError, wrap_os_errors
from shoal.models.config import ModelConfig, read_model_config, resolve_dtype
from shoal.models.loading.headers import MappedFiles
from shoal.models.loading.hub import flat_name, metadata_files
from shoal.models.loading.manifest import layout_files
from shoal.models.loading.remote.mirror import whole_weight_files
from shoal.models.loading.remote.partial_file import PartialFile

T = TypeVar("T")


class NodeAddresses(NamedTuple):
    """Where a node store serves whole files, and slices of tensors."""

    files: Address
    slices: Address


class CheckpointCopy(NamedTuple):
    """What a node store has copied of the start-up checkpoint."""

    metadata_files: tuple[str, ...]
    manifest: str | None  # None if the weights were not copied


@dataclass(frozen=True)
class UpdateSpec:
    """All that a node needs in order to stage its part of an update."""

    stamp: str  # begins the name of each of the update's files
    model_config: ModelConfig
    dtype: str  # in which the workers hold their weights
    current_tensors: TensorHeaders  # which deltas apply to


class NodeStore:
    """One node's folder of a model's weight files. A method raises RefusedError for bad input, or else FleetError."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.route: FetchRoute = ()  # the model's other node stores, from which it fetches the files that it lacks
        self._files = FileHolder(folder)
        self._slices = SliceServer(folder)
        self._uploads: UploadServer | None = None
        self._updates: dict[str, StagedUpdate] = {}  # by stamp
        self._threads = ThreadPoolExecutor(4)  # not the default pool, so that a long copy holds up nothing else

    async def listen(self, host: str) -> NodeAddresses:
        """Starts serving other nodes."""
        self._host = host
        return NodeAddresses(await self._files.listen(host), await self._slices.listen(host))

    def close(self) -> None:
        """Stops serving, and releases the threads."""
        self._files.close()
        self._slices.close()
        if self._uploads:
            self._uploads.close()
        self._threads.shutdown(wait=False)

    async def run_in_thread(self, work: Callable[..., T], *arguments: object) -> T:
        """Runs blocking work on one of the store's threads, and turns an OSError into a FleetError."""
        with wrap_os_errors(f"the fleet's store in {self.folder} failed"):
            return await asyncio.wrap_future(self._threads.submit(work, *arguments))

    # Files

    async def list_files(self) -> set[str]:
        """Returns the names in the folder. The controller asks every few seconds, for as long as it needs them."""
        renew_lease(self.folder)
        with contextlib.suppress(FileNotFoundError):
            return set(os.listdir(self.folder))
        return set()

    async def fetch(self, names: Iterable[str]) -> None:
        """Copies in those of the named files that this node lacks."""
        with wrap_os_errors(f"the weights could not be copied to {self.folder}"):
            for name in names:
                await self._files.fetch(name, self.route)

    async def flush(self, names: Iterable[str]) -> None:
        """Returns once the named files are on the disk."""
        await self.run_in_thread(fsync_files, [self.folder / name for name in names])

    async def prune(self, to_keep: frozenset[str], horizon: str, spare_bytes: int) -> None:
        """Removes outdated files, as `FileCache.prune` does, and uploads that nobody has taken."""

        def remove_files() -> None:
            with contextlib.suppress(OSError):  # the next collection tries again
                self._files.prune(to_keep, horizon, spare_bytes)
            remove_abandoned_uploads(self.folder)

        await self.run_in_thread(remove_files)

    async def read(self, work: Callable[[MappedFiles], T]) -> T:
        """Returns the result of `work`, which may read any tensor of the store through its argument."""
        return await self.run_in_thread(work, _FetchingFiles(self, asyncio.get_running_loop()))

    # The start-up checkpoint

    async def copy_metadata_files(self, checkpoint: Path) -> tuple[str, ...]:
        """Copies in a checkpoint's files other than its weights, and returns their names."""
        sources = {flat_name(path.relative_to(checkpoint).as_posix()): path for path in metadata_files(checkpoint)}
        for name, source in sources.items():
            try:
                await self.run_in_thread(copy_file, source, self.folder / name)
            except ShoalError:
                private_files.remove_quietly(self.folder / name)
                raise
        return tuple(sources)

    async def copy_checkpoint(
        self, stamp: str, config: EngineConfig, sources: list[checkpoint_transfer.FileSource]
    ) -> CheckpointCopy:
        """Copies in the metadata files, and also the weights if they are known to be those that the replicas serve."""
        download_folder = self.folder / "relayed"
        try:
            fetched_config, _ = await checkpoint_transfer.fetch_checkpoint(config, sources, download_folder)
            model_config = await self.run_in_thread(read_model_config, fetched_config)
            metadata = await self.copy_metadata_files(model_config.folder)
            # If replicas run but none could supply the checkpoint, the local files may not be what they loaded.
            if sources and fetched_config is config:
                return CheckpointCopy(metadata, None)
            update = StagedUpdate(self.folder, model_config, resolve_dtype(config, model_config.spec), {}, stamp)
            for source in await self.run_in_thread(whole_weight_files, model_config.folder):
                await self._copy_into(update, source, trusted=True)
            return CheckpointCopy(metadata, await self.run_in_thread(functools.partial(update.seal, {}, original=True)))
        finally:
            await self.run_in_thread(lambda: shutil.rmtree(download_folder, ignore_errors=True))

    # Staging an update. Each `add_` method returns the files in which the update has whole tensors on this node.

    async def open_update(self, spec: UpdateSpec) -> None:
        """Begins this node's part of an update."""
        open_files = functools.partial(_FetchingFiles, self, asyncio.get_running_loop())
        current_tensors = self._in_this_folder(spec.current_tensors)
        self._updates[spec.stamp] = await self.run_in_thread(
            StagedUpdate, self.folder, spec.model_config, spec.dtype, current_tensors, spec.stamp, open_files
        )

    async def close_update(self, stamp: str) -> None:
        """Ends this node's part of an update. Its files stay until they are pruned."""
        self._updates.pop(stamp, None)
        if self._uploads:
            self._uploads.revoke(stamp)

    async def accept_uploads(self, stamp: str) -> UploadEndpoint:
        """Returns where a trainer can send an update's buckets, until the update is closed."""
        update = self._update(stamp)
        self._uploads = self._uploads or UploadServer(self._host)
        return self._uploads.grant(stamp, update.new_path, staging_budget_bytes(update.model_config))

    async def add_received(self, stamp: str, name: str) -> list[str]:
        """Adds a bucket that the trainer has sent to this node's `UploadServer`."""
        update = self._update(stamp)
        assert self._uploads
        return await self._add_file(update, self._uploads.take(stamp, name), "the body")

    async def add_upload(self, stamp: str, upload: UploadedFile, origin: str) -> list[str]:
        """Adds a bucket that a gateway or a broadcast receiver holds. `origin` is what errors call it."""
        update = self._update(stamp)
        path = update.new_path()
        with wrap_os_errors(f"{origin} did not reach the fleet's store"):
            try:
                Path(upload.folder, upload.name).rename(path)
            except OSError:  # it is on another node, or another disk
                await self._files.fetch(upload.name, (upload.address,), path.name)
        return await self._add_file(update, path, origin)

    async def add_copy(self, stamp: str, source: Path) -> list[str]:
        """Adds a copy of one of this node's files."""
        return await self._copy_into(self._update(stamp), source)

    async def finished_tensors(self, stamp: str) -> TensorHeaders:
        """Returns the tensors that an update has on this node, once all its buckets have come."""
        return self._finished_update(stamp).finished_tensors()

    async def seal(self, stamp: str, base: TensorHeaders, elsewhere: TensorHeaders, replaces_all: bool) -> str:
        """Writes an update's manifest, and returns its name. `elsewhere` has its tensors that are on other nodes."""
        update = self._finished_update(stamp)
        update.replaces_all = replaces_all
        update.add_tensors(self._in_this_folder(elsewhere))
        await self.fetch(layout_files(base, update.model_config.quant_plan.quant_forms))
        return await self.run_in_thread(update.seal, self._in_this_folder(base))

    def _update(self, stamp: str) -> StagedUpdate:
        if stamp not in self._updates:
            raise FleetError("a node has lost its part of the update")
        return self._updates[stamp]

    def _finished_update(self, stamp: str) -> StagedUpdate:
        if self._uploads:
            self._uploads.check_all_taken(stamp)
        return self._update(stamp)

    async def _copy_into(self, update: StagedUpdate, source: Path, trusted: bool = False) -> list[str]:
        path = update.new_path()
        await self.run_in_thread(copy_file, source, path)
        return await self._add_file(update, path, str(source), trusted)

    async def _add_file(self, update: StagedUpdate, path: Path, origin: str, trusted: bool = False) -> list[str]:
        await self.run_in_thread(update.add_file, path, origin, trusted)
        return list(update.files)

    def _in_this_folder(self, tensors: TensorHeaders) -> TensorHeaders:
        """Returns headers that were read on another node, with the paths that their files have on this one."""
        paths = {file: self.folder / file.name for file in {header.file for header in tensors.values()}}
        return {name: replace(header, file=paths[header.file]) for name, header in tensors.items()}


class _FetchingFiles(MappedFiles):
    """Maps the store's files, and first fetches any that this node lacks. Use it off the event loop."""

    def __init__(self, store: NodeStore, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__()
        self._store = store
        self._loop = loop

    def _open(self, path: Path) -> tuple[mmap.mmap, PartialFile | None]:
        if path not in self._files and not path.exists():
            asyncio.run_coroutine_threadsafe(self._store.fetch([path.name]), self._loop).result()
            path = self._store.folder / path.name
        return super()._open(path)
