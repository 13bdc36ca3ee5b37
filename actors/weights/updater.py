"""One rank's part in a change of weights: has the files on its node, checks them, and writes them in place."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from shoal.actors.protocol.connection import Address
from shoal.actors.protocol.weight_messages import EngineState, ReplicaTarget
from shoal.actors.storage.files import FileCache, claim_file_cache, find_fetch_route
from shoal.actors.weights.saved_state import discard_weights_hint
from shoal.api.protocol.weight_buckets import compute_checksum
from shoal.configs.engine import EngineConfig
from shoal.configs.errors import DiskFullError, FleetError, ShoalError, wrap_os_errors
from shoal.engine.engine import Engine
from shoal.engine.worker.runner import ModelRunner
from shoal.models.loading.checkpoint import Checkpoint
from shoal.models.loading.headers import MappedFiles
from shoal.models.loading.manifest import WeightManifest, read_manifest
from shoal.models.quantization.schemes import merge_quantized_headers
from shoal.models.quantization.tensors import stored_tensor_names


class UpdatePlan(NamedTuple):
    error: str | None  # with what is coming
    needs_pause: bool  # the engines must stop for a moment
    needs_rewrite: bool  # and a change must be made on every rank


@dataclass
class _OpenedVersion:
    manifest: WeightManifest
    files: MappedFiles = field(default_factory=MappedFiles)
    checked: set[str] = field(default_factory=set)


class WeightUpdater:
    def __init__(self, node: str, scratch: Path) -> None:
        """`scratch` is for the node's copies, if it cannot see the store."""
        self.engine_state = self._wanted = EngineState()
        self.file_cache_address: Address | None = None
        self._node, self._scratch = node, scratch
        self._depot: FileCache | None = None
        self._held: dict[str, tuple[str, str]] = {}  # each tensor's type and checksum, as far as they are known
        self._opened: dict[str, _OpenedVersion] = {}
        self._refill: Callable[[], None] | None = None
        self._tending: asyncio.Task[None] | None = None

    async def start(self, config: EngineConfig, regime: ReplicaTarget, host: str) -> EngineConfig | None:
        """The config that loads the current version, if the store has it."""
        self._folder = Path(regime.store.folder)
        if not regime.store.is_local:
            with wrap_os_errors("a node cannot keep a copy of the weights"):
                self._depot = await asyncio.to_thread(claim_file_cache, regime.store.cache_folder_under(self._scratch))
            self._folder, self.file_cache_address = self._depot.folder, await self._depot.listen(host)
        if not (name := regime.engine_state.manifest):
            return None
        try:
            await self._open(name, regime)
            await self._fetch(regime.metadata_files, regime)
        except DiskFullError:
            raise
        except ShoalError as error:
            remedy = f"push whole weights, or stop the fleet and {discard_weights_hint(Path(regime.store.folder))}"
            raise FleetError(f"version {regime.engine_state.version} cannot be loaded: {error}; {remedy}") from None
        # What it holds stays unknown: should this version be outdated while it loads, its files may be reused.
        self.engine_state = EngineState(manifest=name)
        return replace(config, model=str(self._folder), revision=name)

    async def prepare(self, runner: ModelRunner, regime: ReplicaTarget) -> UpdatePlan:
        """While steps go on. Raises ShoalError if the rank cannot take the regime's stance."""
        self._wanted = new = regime.engine_state
        old, error, self._refill = self.engine_state, None, None
        if new.manifest and "weights" not in new.asleep and (new.manifest != old.manifest or "weights" in old.asleep):
            self._refill = await self._plan(runner, new.manifest, regime)
        if regime.next_manifest:
            try:
                await self._open(regime.next_manifest, regime)
            except ShoalError as refusal:
                error = str(refusal)
        self._opened = {name: opened for name, opened in self._opened.items() if name == regime.next_manifest}
        self._latest = regime
        if self._depot and not (self._tending and not self._tending.done()):
            self._tending = asyncio.create_task(self._tend(self._depot))
        if not self._refill and replace(old, manifest=new.manifest, keep_kv=new.keep_kv) == new:
            self.engine_state = new
        return UpdatePlan(error, self.engine_state != new, self._refill is not None or new.asleep != old.asleep)

    def rewrite(self, runner: ModelRunner) -> None:
        """As a staged change."""
        runner.set_asleep(self._wanted.asleep)
        if "weights" in self._wanted.asleep:
            self._held = {}
        if self._refill:
            self._refill()

    def resume(self, engine: Engine) -> None:
        """On a leader's thread, once every rank has made that change."""
        old, new = self.engine_state, self._wanted
        if self._refill or new.asleep != old.asleep:
            engine.invalidate_kv_cache(keep=new.keep_kv and not (old.asleep or new.asleep))
        elif new.num_flushes != old.num_flushes:
            engine.cache.flush(engine.runner.model_hash)
        engine.weight_version, engine.paused = new.version, new.paused or bool(new.asleep)

    def finish(self) -> None:
        """Off the engine's thread, since unmapping the files takes a while."""
        self.engine_state, self._refill = self._wanted, None

    async def _plan(self, runner: ModelRunner, name: str, regime: ReplicaTarget) -> Callable[[], None] | None:
        if "weights" not in self.engine_state.asleep and name not in self._opened:
            await self._fetch([name], regime)
            if not (manifest := read_manifest(self._folder / name)).weights_hash:
                self._held = _identify(manifest)
                return None  # it is the store's copy of what this rank started with
        opened = await self._open(name, regime)
        tensors, changed = (
            await asyncio.to_thread(
                merge_quantized_headers, runner.model_config.quantization_config, opened.manifest.tensors
            ),
            self._changed(opened.manifest),
        )
        stale = {own for own, header in tensors.items() if not changed.isdisjoint(stored_tensor_names(own, header))}
        refill = runner.prepare_reload(Checkpoint(tensors, files=opened.files), stale)

        def refill_and_rename() -> None:
            refill()
            self._held = _identify(opened.manifest)
            if opened.manifest.weights_hash:
                runner.set_weights_hash(bytes.fromhex(opened.manifest.weights_hash))

        return refill_and_rename

    def _changed(self, manifest: WeightManifest) -> set[str]:
        return {name for name, identity in _identify(manifest).items() if self._held.get(name) != identity}

    async def _open(self, name: str, regime: ReplicaTarget) -> _OpenedVersion:
        """Checking the tensors also maps their pages, so that the engine's thread will not wait for that."""
        if name not in self._opened:
            await self._fetch([name], regime)
            manifest = await asyncio.to_thread(read_manifest, self._folder / name)
            await self._fetch(sorted(manifest.files), regime)
            self._opened[name] = _OpenedVersion(manifest)
        opened = self._opened[name]
        if unchecked := self._changed(opened.manifest) - opened.checked:
            await asyncio.to_thread(_check, opened, unchecked)
        return opened

    async def _fetch(self, names: Iterable[str], regime: ReplicaTarget) -> None:
        route = find_fetch_route(self._node, regime.file_caches, regime.store)
        with wrap_os_errors("a node could not fetch the weights"):
            for name in names:
                if self._depot:
                    await self._depot.fetch(name, route)

    async def _tend(self, depot: FileCache) -> None:
        """Fetches ahead, and clears away."""
        done = None
        while (regime := self._latest) is not done:
            with contextlib.suppress(OSError):
                await asyncio.to_thread(depot.prune, regime.files_to_keep, regime.prune_horizon)
            with contextlib.suppress(ShoalError):  # the update may have been dropped
                await self._fetch(regime.staged_files, regime)
            done = regime


def _identify(manifest: WeightManifest) -> dict[str, tuple[str, str]]:
    return {name: (header.dtype, header.checksum) for name, header in manifest.tensors.items()}


def _check(opened: _OpenedVersion, names: set[str]) -> None:
    for name in sorted(names):
        header = opened.manifest.tensors[name]
        try:
            if compute_checksum(opened.files.raw_bits(header)) != header.checksum:
                raise FleetError(f"{name} in {header.file} is damaged")
        except (OSError, TypeError, ValueError) as error:  # numpy's are for a file that is too short
            raise FleetError(f"{name} in {header.file} cannot be read: {error}") from None
    opened.checked |= names
