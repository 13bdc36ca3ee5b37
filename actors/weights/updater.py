"""One worker's part in a weight update: it gets the files onto its node, verifies them, and writes them in place.

Sleep, pauses and cache flushes take the same path. For each new target, the worker calls `prepare` while steps go on.
If the plan needs a pause, it then calls `rewrite` (if the plan needs that too), `resume` and `finish`.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from shoal.actors.protocol.connection import Address
from shoal.actors.protocol.weight_messages import EngineState, ReplicaTarget
from shoal.actors.storage.files import FileCache, claim_file_cache, find_fetch_route
from shoal.actors.weights.nodes.slices import RemoteSlices
from shoal.actors.weights.saved_state import discard_weights_hint
from shoal.api.protocol.weight_buckets import matches_checksum
from shoal.configs.engine import EngineConfig
from shoal.configs.errors import DiskFullError, FleetError, ShoalError, make_fleet_error, wrap_os_errors
from shoal.engine.engine import Engine
from shoal.engine.worker.runner import ModelRunner
from shoal.models.decoder import Decoder
from shoal.models.layers.loadable import reads_for_reload
from shoal.models.loading.checkpoint import Checkpoint
from shoal.models.loading.headers import FLOAT_TYPES, MappedFiles, is_index_table
from shoal.models.loading.manifest import WeightManifest, layout_files, read_manifest
from shoal.models.loading.normalization import rename, rename_tensors
from shoal.models.quantization.schemes import merge_quantized_headers
from shoal.models.quantization.tensors import stored_tensor_names

_NUM_DOWNLOADS = 2  # so that one file is being received while another is being written

_TensorIdentity = tuple[str, str]  # a tensor's dtype and checksum


class UpdatePlan(NamedTuple):
    """Says what it will take to apply a target that a worker has prepared."""

    error: FleetError | None  # why the target's `next_manifest` could not be prepared, if it could not
    needs_pause: bool  # the engines must stop for a moment
    needs_rewrite: bool  # during that pause, every worker must load weights, or release or restore memory


@dataclass
class _OpenedVersion:
    """A version of the weights whose files are on this node, or whose slices for this rank are in memory."""

    manifest: WeightManifest
    files: MappedFiles = field(default_factory=MappedFiles)
    verified: set[str] = field(default_factory=set)  # the names of the tensors whose checksums have been checked


class WeightUpdater:
    """Brings one worker's weights and engine state to the controller's target."""

    def __init__(self, node_id: str, scratch_folder: Path) -> None:
        """Creates the updater. The store's files are copied to `scratch_folder` if this node cannot read them."""
        self.engine_state = EngineState()  # the state that is in effect
        self.file_cache_address: Address | None = None  # where other nodes can fetch this node's copies
        self._next_state = self.engine_state
        self._node_id = node_id
        self._scratch_folder = scratch_folder
        self._file_cache: FileCache | None = None  # None if the store's folder is read directly
        self._loaded_tensors: dict[str, _TensorIdentity] = {}  # the tensors in memory, as far as they are known
        self._opened: dict[str, _OpenedVersion] = {}  # by the manifest's name
        self._reload: Callable[[], None] | None = None  # writes the prepared weights into the model
        self._prefetch_task: asyncio.Task[None] | None = None

    async def start(
        self, config: EngineConfig, target: ReplicaTarget, host: str, spans_nodes: bool = False
    ) -> EngineConfig | None:
        """Gets the current version onto this node, and returns the config that loads it.

        Returns None if the store has no version yet, so that the checkpoint must be loaded. If the replica
        `spans_nodes`, this worker takes only its own slices of later versions, and relays no files.
        """
        self._spans_nodes = spans_nodes
        self._folder = Path(target.store.folder)
        if not target.store.is_local:
            cache_folder = target.store.cache_folder_under(self._scratch_folder)
            with wrap_os_errors("a node cannot keep a copy of the weights"):
                self._file_cache = await asyncio.to_thread(claim_file_cache, cache_folder)
            self._folder = self._file_cache.folder
            if not spans_nodes:
                self.file_cache_address = await self._file_cache.listen(host)

        manifest_name = target.engine_state.manifest
        if not manifest_name:
            return None
        try:
            await self._open_version(manifest_name, target, None)
            await self._fetch_files(target.metadata_files, target)
        except DiskFullError:
            raise
        except ShoalError as error:
            remedy = f"push whole weights, or stop the fleet and {discard_weights_hint(Path(target.store.folder))}"
            raise FleetError(f"version {target.engine_state.version} cannot be loaded: {error}; {remedy}") from None
        # If this version is replaced while it loads, its files may be overwritten, so what was loaded is not certain.
        # `_loaded_tensors` therefore stays empty, and the next update writes every tensor.
        self.engine_state = EngineState(manifest=manifest_name)
        return replace(config, model=str(self._folder), revision=manifest_name)

    async def prepare(self, runner: ModelRunner, target: ReplicaTarget) -> UpdatePlan:
        """Does all the work for a target that can be done while steps go on, and returns what is left.

        Raises ShoalError if this worker cannot reach the target's engine state. A failure to prepare the target's next
        version is only reported in the plan.
        """
        old = self.engine_state
        new = target.engine_state
        self._next_state = new
        self._reload = None
        weights_are_outdated = new.manifest != old.manifest or "weights" in old.asleep
        if new.manifest and weights_are_outdated and "weights" not in new.asleep:
            self._reload = await self._prepare_reload(runner, new.manifest, target)

        error = None
        if target.next_manifest:
            try:
                await self._open_version(target.next_manifest, target, runner)
            except ShoalError as failure:
                error = make_fleet_error(str(failure), failure)
        self._opened = {name: version for name, version in self._opened.items() if name == target.next_manifest}

        self._latest_target = target
        if self._file_cache and (not self._prefetch_task or self._prefetch_task.done()):
            self._prefetch_task = asyncio.create_task(self._prune_and_prefetch(self._file_cache))

        # If there is nothing to load, and at most the manifest's name and `keep_kv` differ, no pause is needed.
        if not self._reload and replace(old, manifest=new.manifest, keep_kv=new.keep_kv) == new:
            self.engine_state = new
        needs_rewrite = self._reload is not None or new.asleep != old.asleep
        return UpdatePlan(error, needs_pause=self.engine_state != new, needs_rewrite=needs_rewrite)

    def rewrite(self, runner: ModelRunner) -> None:
        """Releases or restores memory, and writes the prepared weights. It runs as a staged change, between steps."""
        runner.set_asleep(self._next_state.asleep)
        if "weights" in self._next_state.asleep:
            self._loaded_tensors = {}
        if self._reload:
            self._reload()

    def resume(self, engine: Engine) -> None:
        """Drops outdated KV, and gives the engine its new version and pause state.

        It runs on the engine's thread of a leader, after every rank has run `rewrite`.
        """
        old = self.engine_state
        new = self._next_state
        if self._reload or new.asleep != old.asleep:
            engine.invalidate_kv_cache(keep=new.keep_kv and not (old.asleep or new.asleep))
        elif new.num_flushes != old.num_flushes:
            engine.cache.flush(engine.runner.model_hash)
        engine.weight_version = new.version
        engine.paused = new.paused or bool(new.asleep)

    def finish(self) -> None:
        """Records the new state and unmaps its files. Unmapping is slow, so this runs off the engine's thread."""
        self.engine_state = self._next_state
        self._reload = None  # this drops the last reference to the version's `MappedFiles`

    async def _prepare_reload(
        self, runner: ModelRunner, manifest_name: str, target: ReplicaTarget
    ) -> Callable[[], None] | None:
        """Returns a function that writes a version's changed tensors into the model.

        Returns None if the version is only the store's copy of the checkpoint that this worker has loaded.
        """
        if "weights" not in self.engine_state.asleep and manifest_name not in self._opened:
            await self._fetch_files([manifest_name], target)
            manifest = read_manifest(self._folder / manifest_name)
            # Only the store's copy of the start-up checkpoint has no weights hash. This worker has those weights in
            # memory already, so it only records their checksums.
            if not manifest.weights_hash:
                self._loaded_tensors = _identify_tensors(manifest)
                return None

        version = await self._open_version(manifest_name, target, runner)
        quantization_config = runner.model_config.quantization_config
        renames = runner.model_config.spec.names.renames  # which an older Shoal's manifest has not applied
        stored = await asyncio.to_thread(rename_tensors, version.manifest.tensors, renames)
        tensors = await asyncio.to_thread(merge_quantized_headers, quantization_config, stored)
        changed = {rename(name, renames) for name in self._changed_tensors(version.manifest)}
        # A quantized weight is stored as several tensors, and is stale if any of them has changed.
        stale = {name for name, header in tensors.items() if not changed.isdisjoint(stored_tensor_names(name, header))}
        write_weights = runner.prepare_reload(Checkpoint(tensors, files=version.files), stale)

        def reload() -> None:
            write_weights()
            self._loaded_tensors = _identify_tensors(version.manifest)
            # Waking may reload the copy of the start-up checkpoint. Its manifest has no weights hash, so the hash that
            # was computed at start-up is kept.
            if version.manifest.weights_hash:
                runner.set_weights_hash(bytes.fromhex(version.manifest.weights_hash))

        return reload

    def _changed_tensors(self, manifest: WeightManifest) -> set[str]:
        """Returns the names of a version's tensors that are not known to be loaded already."""
        identities = _identify_tensors(manifest)
        return {name for name, identity in identities.items() if self._loaded_tensors.get(name) != identity}

    async def _open_version(
        self, manifest_name: str, target: ReplicaTarget, runner: ModelRunner | None
    ) -> _OpenedVersion:
        """Fetches a version's files or this rank's slices, and verifies the tensors that differ from the loaded ones.

        `runner` is None before the model is loaded. Verifying a tensor also maps its pages, so the engine's thread will
        not have to wait for that.
        """
        decoder = runner.model if runner and isinstance(runner.model, Decoder) else None
        if manifest_name not in self._opened:
            await self._fetch_files([manifest_name], target)
            manifest = await asyncio.to_thread(read_manifest, self._folder / manifest_name)
            if self._spans_nodes and decoder and not _has_quantized_tensors(manifest):
                await self._fetch_files(layout_files(manifest.tensors, manifest.quant_forms), target)
                self._opened[manifest_name] = _OpenedVersion(manifest, RemoteSlices(target.slice_servers))
            else:
                await self._fetch_files(sorted(manifest.files), target)
                self._opened[manifest_name] = _OpenedVersion(manifest)
        version = self._opened[manifest_name]
        changed = self._changed_tensors(version.manifest)
        if isinstance(version.files, RemoteSlices):
            assert decoder
            await asyncio.to_thread(_fetch_slices, version.files, version.manifest, decoder, changed)
            changed = {name for name in changed if version.manifest.tensors[name].file.exists()}
        if unverified := changed - version.verified:
            await asyncio.to_thread(_verify_tensors, version, unverified)
        return version

    async def _fetch_files(self, names: Iterable[str], target: ReplicaTarget) -> None:
        """Copies to this node those of the store's files that it lacks."""
        if self._file_cache:
            file_cache = self._file_cache
            route = find_fetch_route(self._node_id, target.file_caches, (*target.holders, target.store.address))
        elif target.holders:  # this node reads the store's own folder, which lacks what was staged on other nodes
            file_cache = FileCache(self._folder)
            route = target.holders
        else:
            return
        remaining = iter(names)

        async def fetch_remaining() -> None:
            for name in remaining:
                await file_cache.fetch(name, route)

        with wrap_os_errors("a node could not fetch the weights"):
            await asyncio.gather(*(fetch_remaining() for _ in range(_NUM_DOWNLOADS)))

    async def _prune_and_prefetch(self, file_cache: FileCache) -> None:
        """Removes outdated files from this node and fetches an open update's, and repeats if the target has changed."""
        while True:
            target = self._latest_target
            with contextlib.suppress(OSError):
                await asyncio.to_thread(
                    file_cache.prune, target.files_to_keep, target.prune_horizon, target.spare_bytes
                )
            if not self._spans_nodes:
                with contextlib.suppress(ShoalError):  # the update may have been dropped
                    await self._fetch_files(target.staged_files, target)
            if target is self._latest_target:
                return


def _identify_tensors(manifest: WeightManifest) -> dict[str, _TensorIdentity]:
    return {name: (header.dtype, header.checksum) for name, header in manifest.tensors.items()}


def _has_quantized_tensors(manifest: WeightManifest) -> bool:
    types = ((name, header.dtype) for name, header in manifest.tensors.items())
    return any(dtype not in FLOAT_TYPES and not is_index_table(name, dtype) for name, dtype in types)


def _fetch_slices(slices: RemoteSlices, manifest: WeightManifest, decoder: Decoder, changed: set[str]) -> None:
    """Fetches what a rank will read when it reloads the `changed` tensors."""
    renames = decoder.shard.spec.names.renames
    tensors = rename_tensors(manifest.tensors, renames)
    reads = reads_for_reload(decoder.loadable_modules(), {rename(name, renames) for name in changed})
    slices.prefetch((tensors[name], [part.span for part in parts]) for name, parts in reads if name in tensors)


def _verify_tensors(version: _OpenedVersion, names: set[str]) -> None:
    """Checks the named tensors against their checksums. Raises FleetError if one is damaged or cannot be read."""
    for name in sorted(names):
        header = version.manifest.tensors[name]
        try:
            if not matches_checksum(header, version.files):
                raise FleetError(f"{name} in {header.file} is damaged")
        except (OSError, TypeError, ValueError) as error:  # numpy raises the last two for a file that is too short
            raise FleetError(f"{name} in {header.file} cannot be read: {error}") from None
    version.verified |= names
