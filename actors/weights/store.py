"""The controller's record of one model's weight versions, and of where their files are.

The store's folder, on Ray's head, holds one manifest `*.weights.json` for each version, `state.json`, and copies of the
model's metadata files, such as its config and tokenizer. Both kinds of JSON have format version 1, except that a
quantized checkpoint's manifests have version 2 or 3. The safetensors files that a manifest names are in that folder, or
in the `NodeStore`s of the replicas' nodes (`nodes/`), or both.

A node keeps the current version, the previous one, the one that is arriving, and up to one version's worth of spare
files to overwrite. The head also keeps the last version that it has whole.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from msgspec import structs

from shoal.actors.policies.weight_placement import HEAD, StagingPlan
from shoal.actors.protocol.connection import Address
from shoal.actors.storage import checkpoint_transfer
from shoal.actors.storage.files import new_stamp
from shoal.actors.storage.json_files import StateFolder
from shoal.actors.storage.model_store import ModelStore
from shoal.actors.weights.checkpoint_folders import check_same_model, list_checkpoint_files
from shoal.actors.weights.nodes.node_store import NodeStore, UpdateSpec
from shoal.actors.weights.nodes.staging_area import StagingArea
from shoal.actors.weights.nodes.table import NodeStoreTable
from shoal.actors.weights.saved_state import (
    FORMAT_VERSION,
    STATE_FILE,
    WeightStoreState,
    WeightVersion,
    discard_weights_hint,
    find_damage,
)
from shoal.actors.weights.staging import TensorHeaders
from shoal.configs import private_files
from shoal.configs.engine import EngineConfig
from shoal.configs.errors import FleetError, ShoalError, StartupError, reraise_as
from shoal.models.config import ModelConfig, read_model_config, resolve_dtype
from shoal.models.loading.headers import MappedFiles
from shoal.models.loading.hub import metadata_files
from shoal.models.loading.manifest import WeightManifest, layout_files, read_manifest
from shoal.models.loading.normalization import rename_tensors
from shoal.models.quantization.tensors import CheckpointQuant

T = TypeVar("T")
ConfigT = TypeVar("ConfigT", bound=EngineConfig)


class WeightStore(ModelStore[WeightStoreState]):
    """Stores the versions of one model's weights, and the updates that are being staged.

    A method that cannot do its work raises FleetError, and one that refuses its input raises RefusedError.
    """

    def __init__(
        self, folder: Path, owner: str, durable: bool, state_folder: StateFolder | None = None, resume: bool = True
    ) -> None:
        """Opens the store. A `durable` store flushes a version's files to the disk before its state names them.

        Pushed weights always carry over from an earlier process. A pause, sleep and the copy of the start-up checkpoint
        carry over only with `resume`, and only from the same `owner`.
        """
        super().__init__(folder, owner, STATE_FILE, state_folder, contents="weights")
        self.has_state_dir = durable
        self._head = NodeStore(folder)
        self._manifests: dict[str, WeightManifest] = {}  # those that have been read, by file name
        self._damage: dict[str, str] = {}  # what is wrong with each unreadable version, by its manifest's name
        self._metadata_files: tuple[str, ...] = ()
        self._open_updates: set[StagingArea] = set()
        self._importing: dict[str, str] = {}  # the node that is copying the start-up checkpoint, by the copy's stamp
        self._being_copied: list[str | None] = []  # the manifests that are `protected`
        self._model_config: ModelConfig | None = None
        self._import_lock = asyncio.Lock()

        saved = self._state_file.load(WeightStoreState, FORMAT_VERSION, resume, discard_weights_hint(folder))
        state = saved or WeightStoreState()
        self.lost_label: str | None = None  # a version that ended with an earlier cluster, before it was durable
        if state.owner != owner or not resume:
            self.lost_label = state.current.label if state.last_durable else None
            state = state.for_new_owner(owner)
        self.state = state
        self.nodes = NodeStoreTable(self._head, state.node_ids, lambda: self.location)
        self._state_file.save_deferred(state)
        self.scan_for_damage()

    async def _serve_files(self, host: str) -> Address:
        return (await self.nodes.listen(host)).files

    def close_store(self) -> None:
        """Stops serving the store's files on every node."""
        self.nodes.close()

    async def run_in_thread(self, work: Callable[..., T], *arguments: object) -> T:
        """Runs blocking work on one of the store's threads, and turns an OSError into a FleetError."""
        return await self._head.run_in_thread(work, *arguments)

    async def read_tensors(self, version: WeightVersion, work: Callable[[MappedFiles], T]) -> T:
        """Returns the result of `work`, which reads a version's tensors. It runs on a node that has them."""
        return await self.nodes.call(self.nodes.best_holder(self.files_off_the_head(version)), NodeStore.read, work)

    # The saved state and its versions

    def save(self, **changes: Any) -> None:
        """Changes fields of the state. The change takes effect only once it is on the disk."""
        new_state = structs.replace(self.state, **changes)
        if new_state != self.state:
            self._state_file.save(new_state)
            self.state = new_state

    def save_best_effort(self, **changes: Any) -> None:
        """Changes fields of the state even if the disk fails. Use it for what matters only while the cluster lasts."""
        self.state = structs.replace(self.state, **changes)
        self._state_file.save_best_effort(self.state)

    def save_current(self, label: str, manifest_name: str, is_durable: bool) -> None:
        """Makes a sealed manifest the current version. `is_durable` is whether it was sealed in the store's folder."""
        previous = self.state.current
        # If the outgoing version has lost files, it is saved without its manifest, so that a rollback to it is refused.
        if self.current_damage:
            previous = WeightVersion(previous.label)
        last_durable = None
        if not is_durable:
            last_durable = self.state.last_durable or (previous if self.state.previous else WeightVersion())
        self.save(
            current=WeightVersion(label, manifest_name),
            previous=previous,
            last_durable=last_durable,
            node_ids=self.nodes.node_ids(),
        )

    def save_node_ids(self) -> None:
        """Saves which nodes hold files, for a controller that restarts."""
        if set(self.nodes.node_ids()) != set(self.state.node_ids):
            self.save_best_effort(node_ids=self.nodes.node_ids())

    def saved_versions(self) -> list[WeightVersion]:
        """Returns the current version and the previous one, where they have a manifest."""
        return [version for version in (self.state.current, self.state.previous) if version and version.manifest]

    def rollback_version(self) -> WeightVersion | None:
        """Returns the previous version, or the last durable one if both later ones have been lost with their nodes."""
        if self.current_damage and not self.is_usable(self.state.previous) and self.is_usable(self.state.last_durable):
            return self.state.last_durable
        return self.state.previous

    def config_for_current(self, config: ConfigT) -> ConfigT:
        """Returns a config that loads the current version, or `config` itself if the store lacks that version."""
        current = self.state.current
        if not self.is_usable(current):
            return config
        return replace(config, model=str(self.folder), revision=current.manifest)

    def metadata_files(self) -> tuple[str, ...]:
        """Returns the names of the model's files in the store that are not weights, such as its config."""
        return self._metadata_files

    def tensors(self, version: WeightVersion) -> TensorHeaders:
        """Returns the headers of a version's tensors, or none if the store lacks that version."""
        if not (version.manifest and self.is_usable(version)):
            return {}
        tensors = self.manifest(version.manifest).tensors
        # An older Shoal, which ran this model through transformers, wrote manifests without applying these renames.
        renames = self._model_config.spec.names.renames if self._model_config else ()
        return rename_tensors(tensors, renames) if renames else tensors

    def manifest(self, name: str) -> WeightManifest:
        """Returns the manifest with that file name, which is read from the disk only once."""
        if name not in self._manifests:
            with reraise_as(FleetError):
                self._manifests[name] = read_manifest(self.folder / name)
        return self._manifests[name]

    def _saved_manifest_names(self) -> list[str]:
        """Returns the manifests of the current, previous and last durable versions, where they have one."""
        versions = (self.state.current, self.state.previous, self.state.last_durable)
        return [version.manifest for version in versions if version and version.manifest]

    # Durability

    def files_off_the_head(self, version: WeightVersion) -> list[str]:
        """Returns those of a version's files that are not in the store's folder."""
        names = self.manifest(version.manifest).files if version.manifest else ()
        return sorted(name for name in names if not (self.folder / name).exists())

    async def check_not_lost(self, manifest_name: str) -> None:
        """Raises FleetError unless the head and the nodes that answer have all of a manifest's files between them."""
        if await self.nodes.find_missing(self.files_off_the_head(WeightVersion(manifest=manifest_name))):
            raise FleetError("a node that held the new weights was lost")

    async def mark_durable(self, version: WeightVersion) -> None:
        """Records that all a version's files have been copied into the store's folder."""
        assert version.manifest
        await self._flush(version.manifest)
        last_durable = self.state.last_durable
        was_pushed = bool(self.manifest(version.manifest).weights_hash)
        if version.manifest == self.state.current.manifest:
            self.save(last_durable=None)
        elif last_durable and was_pushed and version.manifest > (last_durable.manifest or ""):  # names sort by time
            self.save(last_durable=version)

    @contextlib.contextmanager
    def protected(self, version: WeightVersion) -> Iterator[None]:
        """Protects a version's files from garbage collection, even if later updates replace it."""
        self._being_copied.append(version.manifest)
        try:
            yield
        finally:
            self._being_copied.remove(version.manifest)

    async def _flush(self, manifest_name: str) -> None:
        """In a durable store, flushes a manifest and those of its files that are in the store's folder."""
        if self.has_state_dir:
            present = [name for name in self.manifest(manifest_name).files if (self.folder / name).exists()]
            await self._head.flush([manifest_name, *present, *self._metadata_files])

    # Damage

    @property
    def current_damage(self) -> str | None:
        """Returns what the last scan found wrong with the current version's files, or None."""
        return self._damage.get(self.state.current.manifest or "")

    def is_usable(self, version: WeightVersion | None) -> bool:
        """Returns whether the store has all of a version's files."""
        return bool(version and version.manifest and version.manifest not in self._damage)

    def scan_for_damage(self) -> None:
        """Records which versions have lost files.

        A damaged copy of the start-up checkpoint is forgotten, so that `import_checkpoint` makes it again.
        """
        damage_by_manifest = {name: self._find_damage(name) for name in self._saved_manifest_names()}
        self._damage = {name: damage for name, damage in damage_by_manifest.items() if damage}
        # With no previous version, nothing has been pushed, so the current one is the start-up copy.
        if self.current_damage and not self.state.previous:
            self._model_config = None
            self.save_best_effort(current=WeightVersion(self.state.current.label))

    def verify_against_checkpoint(self, config: EngineConfig) -> None:
        """Raises StartupError unless an earlier cluster's weights are whole, and fit the configured checkpoint."""
        if self.current_damage:
            raise StartupError(f"{self.current_damage}; restore it, or {discard_weights_hint(self.folder)}")
        if not self.state.current.manifest:
            return
        configured = read_model_config(config)
        try:
            stored = read_model_config(self.config_for_current(config))
            check_same_model(stored, configured.folder)
            if _forms_without_hints(stored) != _forms_without_hints(configured):
                raise StartupError(f"{configured.folder} is not quantized as the fleet's first checkpoint was")
        except ShoalError as error:
            raise StartupError(f"{error}; {discard_weights_hint(self.folder)}") from None

    def _find_damage(self, manifest_name: str) -> str | None:
        """Returns a message if a version's manifest, weight files or metadata files are missing or cut short."""
        if not (self.folder / manifest_name).exists():
            return f"{self.folder / manifest_name} is missing"
        try:
            if not self._metadata_files:
                self._metadata_files = tuple(path.name for path in metadata_files(self.folder))
            if damage := find_damage(self.manifest(manifest_name), self.nodes.may_hold):
                return damage
        except ShoalError as error:
            return str(error)
        for name in ("config.json", *self._metadata_files):
            if not (self.folder / name).exists():
                return f"{self.folder / name} is missing"
        return None

    # The copy of the start-up checkpoint

    async def import_checkpoint(
        self, config: EngineConfig, sources: list[checkpoint_transfer.FileSource], node_id: str = HEAD
    ) -> ModelConfig:
        """Copies the start-up checkpoint to a node if the store has no version yet, and returns the model's config.

        `sources` are the running replicas. If the checkpoint has been overwritten since they read it, the store gets no
        weights: the first update must then be whole, and cannot be rolled back.
        """
        async with self._import_lock:
            await self.nodes.reconnect()
            self.scan_for_damage()
            with reraise_as(FleetError, only=StartupError):
                if self.current_damage and not self._has_metadata_files():
                    checkpoint = (await self.run_in_thread(read_model_config, config)).folder
                    self._remove_metadata_files()
                    self._metadata_files = await self._head.copy_metadata_files(checkpoint)
                if self._model_config is None and not self.state.current.manifest:
                    await self._copy_checkpoint(config, sources, node_id)
                if self._model_config is None:
                    self._model_config = await self.run_in_thread(read_model_config, self.config_for_current(config))
            return self._model_config

    async def _copy_checkpoint(
        self, config: EngineConfig, sources: list[checkpoint_transfer.FileSource], node_id: str
    ) -> None:
        """Has a node copy the checkpoint, and makes that the current version. On failure it removes what was copied."""
        stamp = new_stamp()
        self._importing[stamp] = node_id
        self.nodes.add([node_id])
        self._remove_metadata_files()
        try:
            copy = await self.nodes.call(node_id, NodeStore.copy_checkpoint, stamp, config, sources)
            await self.nodes.update_listing(node_id)
            await self.nodes.call(HEAD, NodeStore.fetch, copy.metadata_files)
            self._metadata_files = copy.metadata_files
            if copy.manifest:
                await self._take_manifest(copy.manifest)
                current = WeightVersion(self.state.current.label, copy.manifest)
                self.save(current=current, node_ids=self.nodes.node_ids())
        except ShoalError:
            del self._importing[stamp]  # first, since garbage collection keeps the files of a copy that is under way
            await asyncio.wait(self.collect_garbage(self.files_to_keep(()), reuse_files=False))
            raise
        finally:
            self._importing.pop(stamp, None)

    def _has_metadata_files(self) -> bool:
        return bool(self._metadata_files) and all((self.folder / name).exists() for name in self._metadata_files)

    def _remove_metadata_files(self) -> None:
        """Removes the files other than weights that an earlier checkpoint has left."""
        with contextlib.suppress(StartupError):
            for path in metadata_files(self.folder):
                private_files.remove_quietly(path)
        self._metadata_files = ()

    # Staging an update

    def open_staging(
        self, config: EngineConfig, model_config: ModelConfig, plan: StagingPlan | None = None
    ) -> StagingArea:
        """Begins an update, by default on the head. Garbage collection spares its files until `close_staging`."""
        dtype = resolve_dtype(config, model_config.spec)
        spec = UpdateSpec(new_stamp(), model_config, dtype, self.tensors(self.state.current))
        update = StagingArea(self.nodes, plan or StagingPlan(), spec)
        self._open_updates.add(update)
        return update

    def close_staging(self, update: StagingArea) -> None:
        """Ends an update. Its files become garbage, unless a saved version uses them."""
        self._open_updates.discard(update)
        update.close()

    async def add_folder(
        self,
        update: StagingArea,
        model_config: ModelConfig,
        folder: str,
        allowed: Iterable[str],
        on_progress: Callable[[], object],
    ) -> None:
        """Copies a whole checkpoint under the `allowed` folders into an update. Calls `on_progress` after each file."""
        update.replaces_all = True
        for source in await self.run_in_thread(list_checkpoint_files, model_config, folder, allowed):
            await update.add_copy(source)
            on_progress()

    async def seal(self, update: StagingArea, base: TensorHeaders) -> str:
        """Writes the manifest of `base` with an update on top, and returns its name. It is not made current."""
        manifest_name = await update.seal(base)
        await self._take_manifest(manifest_name)
        return manifest_name

    def staged_files(self) -> tuple[str, ...]:
        """Returns the files that the open updates have so far, which nodes may prefetch."""
        return tuple(name for update in self._open_updates for name in update.files)

    def staging_nodes(self) -> set[str]:
        """Returns the nodes on which an update or the start-up checkpoint is being staged."""
        return {*self._importing.values(), *(node for update in self._open_updates for node in update.plan.nodes)}

    async def _take_manifest(self, name: str) -> None:
        """Brings a new manifest into the store's folder, with the few files that are read with a model's config."""
        await self.nodes.call(HEAD, NodeStore.fetch, [name])
        manifest = await self.run_in_thread(self.manifest, name)
        await self.nodes.call(HEAD, NodeStore.fetch, layout_files(manifest.tensors, manifest.quant_forms))
        await self._flush(name)

    # Garbage collection

    def files_to_keep(self, manifests_in_use: Iterable[str | None]) -> frozenset[str]:
        """Returns the file names and stamps that `FileCache.prune` must keep, and forgets all other manifests.

        They cover the current and previous versions, those that are being staged or copied, and `manifests_in_use`,
        which replicas may still be reading.
        """
        manifest_names = {version.manifest for version in self.saved_versions() if version.manifest}
        in_use = (*manifests_in_use, *self._being_copied)
        manifest_names |= {name for name in in_use if name and name in self._manifests}
        open_stamps = {*self._importing, *(update.stamp for update in self._open_updates)}
        for name in self._manifests.keys() - manifest_names - set(self._saved_manifest_names()):
            if name.partition("-")[0] not in open_stamps:
                del self._manifests[name]

        to_keep = manifest_names | open_stamps
        for name in manifest_names - self._damage.keys():
            to_keep.update(self.manifest(name).files)
        return frozenset(to_keep)

    def prune_horizon(self) -> str:
        """Returns the stamp before which files that are not kept may be removed.

        While the current version is damaged, nothing may be removed, because the operator might yet restore it.

        A stamp begins the name of each file, and sorts by time. No file sorts before "", so that result keeps all.
        """
        return "" if self.current_damage else new_stamp()

    def spare_bytes(self) -> int:
        """Returns how many bytes of outdated files a node should keep, for the next update to overwrite."""
        current = self.state.current
        if not (current.manifest and self.is_usable(current)):
            return 0
        return sum(self.manifest(current.manifest).min_file_bytes.values()) * 21 // 20

    def collect_garbage(self, to_keep: frozenset[str], reuse_files: bool = True) -> list[asyncio.Task[None]]:
        """Removes outdated files in the background, and returns the task that does so on each node.

        With `reuse_files`, one version's worth stay to be overwritten.
        """
        spare_bytes = self.spare_bytes() if reuse_files else 0
        horizon = self.prune_horizon()
        last_durable = self.state.last_durable
        if last_durable and last_durable.manifest and self.is_usable(last_durable):
            to_keep |= {last_durable.manifest, *self.manifest(last_durable.manifest).files}
        return [
            self.nodes.call_in_background(node_id, NodeStore.prune, to_keep, horizon, spare_bytes)
            for node_id in (HEAD, *self.nodes.node_ids())
        ]


def _forms_without_hints(model_config: ModelConfig) -> dict[str, CheckpointQuant]:
    """Returns how a model's matrices were published, in the terms that every version of a manifest has."""
    return {name: form.without_hints() for name, form in model_config.quant_plan.quant_forms.items()}
