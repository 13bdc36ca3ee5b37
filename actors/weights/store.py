"""Keeps one model's weights on the controller's disk, where its replicas read or fetch them.

The folder holds safetensors files, one manifest `*.weights.json` for each version, `state.json`, and copies of the
model's metadata files, such as its config and tokenizer. Both kinds of JSON have format version 1, except that a
quantized checkpoint's manifests have version 2 or 3.

The store keeps the current version, the previous one, the one that is arriving, and up to one version's worth of spare
files to overwrite.
"""

import asyncio
import contextlib
import shutil
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from msgspec import structs

from shoal.actors.storage import checkpoint_transfer
from shoal.actors.storage.files import INBOX_PREFIX, UploadedFile, new_stamp
from shoal.actors.storage.json_files import StateFolder, fsync_files
from shoal.actors.storage.model_store import ModelStore
from shoal.actors.weights.checkpoint_folders import check_same_model, copy_file, list_checkpoint_files
from shoal.actors.weights.saved_state import (
    FORMAT_VERSION,
    STATE_FILE,
    WeightStoreState,
    WeightVersion,
    discard_weights_hint,
    find_damage,
)
from shoal.actors.weights.staging import StagedUpdate, TensorHeaders
from shoal.configs import private_files
from shoal.configs.engine import EngineConfig
from shoal.configs.errors import FleetError, ShoalError, StartupError, reraise_as, wrap_os_errors
from shoal.models.config import ModelConfig, read_model_config, resolve_dtype
from shoal.models.loading.hub import flat_name, metadata_files
from shoal.models.loading.manifest import WeightManifest, read_manifest
from shoal.models.loading.normalization import rename_tensors
from shoal.models.loading.remote.mirror import whole_weight_files
from shoal.models.quantization.tensors import CheckpointQuant

_ABANDONED_UPLOAD_SECONDS = 3600  # an upload that has been untouched for this long is removed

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
        self._durable = durable
        self._threads = ThreadPoolExecutor(4)  # not the default pool, so that a long copy holds up nothing else
        self._manifests: dict[str, WeightManifest] = {}  # those that have been read, by file name
        self._damage: dict[str, str] = {}  # what is wrong with each unreadable version, by its manifest's name
        self._metadata_files: tuple[str, ...] = ()
        self._open_updates: set[StagedUpdate] = set()
        self._model_config: ModelConfig | None = None
        self._import_lock = asyncio.Lock()

        saved = self._state_file.load(WeightStoreState, FORMAT_VERSION, resume, discard_weights_hint(folder))
        state = saved or WeightStoreState()
        if state.owner != owner or not resume:
            was_pushed = state.previous is not None
            current = state.current if was_pushed else WeightVersion()
            state = WeightStoreState(current=current, previous=state.previous, owner=owner)
        self.state = state
        self._state_file.save_deferred(state)
        self.scan_for_damage()

    def close_store(self) -> None:
        """Stops serving the store's files, and releases its threads."""
        super().close()
        self._threads.shutdown(wait=False)

    async def run_in_thread(self, work: Callable[..., T], *arguments: object) -> T:
        """Runs blocking work on one of the store's threads, and turns an OSError into a FleetError."""
        with wrap_os_errors(f"the fleet's store in {self.folder} failed"):
            return await asyncio.wrap_future(self._threads.submit(work, *arguments))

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
        """Returns the manifests of the current and previous versions, where they have one."""
        versions = (self.state.current, self.state.previous)
        return [version.manifest for version in versions if version and version.manifest]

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
            if damage := find_damage(self.manifest(manifest_name)):
                return damage
        except ShoalError as error:
            return str(error)
        for name in ("config.json", *self._metadata_files):
            if not (self.folder / name).exists():
                return f"{self.folder / name} is missing"
        return None

    # The copy of the start-up checkpoint

    async def import_checkpoint(
        self, config: EngineConfig, sources: list[checkpoint_transfer.FileSource]
    ) -> ModelConfig:
        """Copies the start-up checkpoint into the store if that has no version yet, and returns the model's config.

        `sources` are the running replicas. If the checkpoint has been overwritten since they read it, the store gets no
        weights: the first update must then be whole, and cannot be rolled back.
        """
        async with self._import_lock:
            self.scan_for_damage()
            with reraise_as(FleetError, only=StartupError):
                if self.current_damage and not self._has_metadata_files():
                    await self._copy_metadata_files(await self.run_in_thread(read_model_config, config))
                if self._model_config is None and not self.state.current.manifest:
                    await self._copy_checkpoint(config, sources)
                if self._model_config is None:
                    self._model_config = await self.run_in_thread(read_model_config, self.config_for_current(config))
            return self._model_config

    async def _copy_checkpoint(self, config: EngineConfig, sources: list[checkpoint_transfer.FileSource]) -> None:
        """Copies in the metadata files, and also the weights if they are known to be those that the replicas serve."""
        download_folder = self.folder / "relayed"
        try:
            fetched_config, _ = await checkpoint_transfer.fetch_checkpoint(config, sources, download_folder)
            model_config = await self.run_in_thread(read_model_config, fetched_config)
            await self._copy_metadata_files(model_config)
            came_from_a_replica = fetched_config is not config
            # If replicas run but none could supply the checkpoint, the local files may not be what they loaded.
            if came_from_a_replica or not sources:
                await self._copy_startup_weights(fetched_config, model_config)
            self._model_config = model_config
        finally:
            await self.run_in_thread(lambda: shutil.rmtree(download_folder, ignore_errors=True))

    async def _copy_startup_weights(self, config: EngineConfig, model_config: ModelConfig) -> None:
        """Copies in the checkpoint's weights as the current version. On failure it removes what it has copied."""
        update = self.open_staging(config, model_config)
        try:
            for source in await self.run_in_thread(whole_weight_files, model_config.folder):
                await self._copy_into_update(update, source, trusted=True)
            label = self.state.current.label
            manifest_name = await self.seal(update, {}, original=True)
            self.save(current=WeightVersion(label, manifest_name))
        except ShoalError:
            # The update is closed first, since garbage collection keeps the files of open updates.
            self.close_staging(update)
            await asyncio.wrap_future(self.collect_garbage(self.files_to_keep(()), reuse_files=False))
            raise
        finally:
            self.close_staging(update)

    def _has_metadata_files(self) -> bool:
        return bool(self._metadata_files) and all((self.folder / name).exists() for name in self._metadata_files)

    async def _copy_metadata_files(self, model_config: ModelConfig) -> None:
        """Copies in a checkpoint's files other than its weights, in place of any that an earlier checkpoint left."""
        checkpoint = model_config.folder
        sources = {flat_name(path.relative_to(checkpoint).as_posix()): path for path in metadata_files(checkpoint)}
        with contextlib.suppress(StartupError):
            for path in metadata_files(self.folder):
                private_files.remove_quietly(path)
        self._metadata_files = ()
        for name, source in sources.items():
            try:
                await self.run_in_thread(copy_file, source, self.folder / name)
            except ShoalError:
                private_files.remove_quietly(self.folder / name)
                raise
        self._metadata_files = tuple(sources)

    # Staging an update

    def open_staging(self, config: EngineConfig, model_config: ModelConfig) -> StagedUpdate:
        """Begins an update. Its files are safe from garbage collection until `close_staging`."""
        dtype = resolve_dtype(config, model_config.spec)
        update = StagedUpdate(self.folder, model_config, dtype, self.tensors(self.state.current))
        self._open_updates.add(update)
        return update

    def close_staging(self, update: StagedUpdate) -> None:
        """Ends an update. Its files become garbage, unless a saved version uses them."""
        self._open_updates.discard(update)

    async def add_upload(self, update: StagedUpdate, upload: UploadedFile, origin: str) -> None:
        """Moves an uploaded bucket into the store, and adds it to an update. `origin` is what errors call it."""
        path = update.new_path()
        with wrap_os_errors(f"{origin} did not reach the fleet's store"):
            # An upload with no address is in the store's folder already. Any other is fetched from its node.
            if upload.address:
                await self._origin.fetch(upload.name, (upload.address,), path.name)
            else:
                (self.folder / upload.name).rename(path)
        await self.run_in_thread(update.add_file, path, origin)

    async def add_folder(
        self,
        update: StagedUpdate,
        model_config: ModelConfig,
        folder: str,
        allowed: Iterable[str],
        on_progress: Callable[[], object],
    ) -> None:
        """Copies a whole checkpoint under the `allowed` folders into an update. Calls `on_progress` after each file."""
        update.replaces_all = True
        for source in await self.run_in_thread(list_checkpoint_files, model_config, folder, allowed):
            await self._copy_into_update(update, source)
            on_progress()

    async def seal(self, update: StagedUpdate, base: TensorHeaders, original: bool = False) -> str:
        """Writes an update's manifest, as `StagedUpdate.seal` does, and returns its name. It is not made current."""
        manifest_name = await self.run_in_thread(update.seal, base, original)
        manifest = await self.run_in_thread(self.manifest, manifest_name)
        if self._durable:
            names = (manifest_name, *manifest.files, *self._metadata_files)
            await self.run_in_thread(fsync_files, [self.folder / name for name in names])
        return manifest_name

    def staged_files(self) -> tuple[str, ...]:
        """Returns the files that the open updates have so far, which nodes may prefetch."""
        return tuple(name for update in self._open_updates for name in update.files)

    async def _copy_into_update(self, update: StagedUpdate, source: Path, trusted: bool = False) -> None:
        path = update.new_path()
        await self.run_in_thread(copy_file, source, path)
        await self.run_in_thread(update.add_file, path, str(source), trusted)

    # Garbage collection

    def files_to_keep(self, manifests_in_use: Iterable[str | None]) -> frozenset[str]:
        """Returns the file names and stamps that `FileCache.prune` must keep, and forgets all other manifests.

        They cover the saved versions, the open updates, and `manifests_in_use`, which replicas may still be reading.
        """
        manifest_names = set(self._saved_manifest_names())
        manifest_names |= {name for name in manifests_in_use if name and name in self._manifests}
        open_stamps = {update.stamp for update in self._open_updates}
        for name in self._manifests.keys() - manifest_names:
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

    def collect_garbage(self, to_keep: frozenset[str], reuse_files: bool = True) -> Future[None]:
        """Removes outdated files in the background. With `reuse_files`, one version's worth stay to be overwritten."""
        spare_bytes = 0
        if reuse_files:
            version_bytes = sum(header.nbytes for header in self.tensors(self.state.current).values())
            spare_bytes = version_bytes * 21 // 20  # with room for the files' headers

        def remove_files(horizon: str) -> None:
            with contextlib.suppress(OSError):  # the next collection tries again
                self._origin.prune(to_keep, horizon, spare_bytes)
                for path in self.folder.glob(f"{INBOX_PREFIX}*"):
                    if time.time() - path.stat().st_mtime > _ABANDONED_UPLOAD_SECONDS:
                        path.unlink()

        return self._threads.submit(remove_files, self.prune_horizon())


def _forms_without_hints(model_config: ModelConfig) -> dict[str, CheckpointQuant]:
    """Returns how a model's matrices were published, in the terms that every version of a manifest has."""
    return {name: form.without_hints() for name, form in model_config.quant_plan.quant_forms.items()}
