"""One model's part of the fleet's store: its current and previous weights, and what trainers have made of it."""

import asyncio
import contextlib
import shutil
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from shoal.actors.storage import checkpoint_transfer
from shoal.actors.storage.files import INBOX_PREFIX, FileOrigin, StoreLocation, UploadedFile, new_stamp
from shoal.actors.storage.json_files import StateFile, StateFolder, fsync_files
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
from shoal.models.loading.hub import flat_name, metadata_files, weight_files
from shoal.models.loading.manifest import WeightManifest, read_manifest

_INBOX_SECONDS = 3600  # untouched, after which its writer is taken for dead

T = TypeVar("T")
C = TypeVar("C", bound=EngineConfig)


class WeightStore:
    """A method that cannot do its work raises FleetError, and one that refuses what it is given RefusedError."""

    def __init__(
        self, folder: Path, owner: str, durable: bool, state_folder: StateFolder | None = None, resume: bool = True
    ) -> None:
        """A `durable` one has its files on the disk before it names them. Only with `resume` does it go on with
        the owner's pause, sleep and copy of the checkpoint."""
        self.folder, self._durable = folder, durable
        self._threads = ThreadPoolExecutor(4)  # its own, so that a long copy holds up nothing else
        self._manifests: dict[str, WeightManifest] = {}
        self._damage: dict[str, str] = {}  # what is wrong with each version that cannot be read, by its manifest
        self._describing: tuple[str, ...] = ()
        self._open: set[StagedUpdate] = set()
        self._card: ModelConfig | None = None
        self._adopting = asyncio.Lock()
        self._depot = FileOrigin(folder, owner)
        self._file = StateFile[WeightStoreState](folder / STATE_FILE, state_folder)
        saved = (
            self._file.load(WeightStoreState, FORMAT_VERSION, resume, discard_weights_hint(folder))
            or WeightStoreState()
        )
        if saved.owner != owner or not resume:  # it goes on from pushed weights, and otherwise from its checkpoint
            saved = WeightStoreState(
                current=saved.current if saved.previous else WeightVersion(), previous=saved.previous, owner=owner
            )
        self.state = saved
        self._file.save_deferred(saved)
        self.scan_for_damage()

    @property
    def current_damage(self) -> str | None:
        """What is wrong with the store's files of the current version, if anything is."""
        return self._damage.get(self.state.current.manifest or "")

    async def listen(self, host: str) -> StoreLocation:
        with contextlib.suppress(OSError):  # `restore` tries again, and reports the cause
            self._depot.write_marker()
        return await self._depot.serve(host)

    def close_store(self) -> None:
        """Gives back its port and its threads."""
        self._depot.close()
        self._threads.shutdown(wait=False)

    def save(self, **changes: Any) -> None:
        """Makes a change once it is on the disk."""
        if (new := replace(self.state, **changes)) != self.state:
            self._file.save(new)
            self.state = new

    def save_best_effort(self, **changes: Any) -> None:
        """Makes a change whether or not the disk takes it. It is for what holds only while the cluster lasts."""
        self.state = replace(self.state, **changes)
        self._file.save_best_effort(self.state)

    def repair_files(self) -> None:
        """Writes again those of its own files that are lost or behind."""
        self._file.repair()
        with wrap_os_errors(f"cannot keep the fleet's weights in {self.folder}"):
            self._depot.write_marker()

    def scan_for_damage(self) -> None:
        """Finds which versions have lost files. A lost copy of the start-up checkpoint is just made again."""
        saved = self.state
        names = [version.manifest for version in (saved.current, saved.previous) if version and version.manifest]
        self._damage = {name: damage for name in names if (damage := self._find_damage(name))}
        if self.current_damage and not saved.previous:
            self._card = None
            self.save_best_effort(current=WeightVersion(saved.current.label))

    def is_usable(self, version: WeightVersion | None) -> bool:
        """Returns whether the store has all of a version."""
        return bool(version and version.manifest and version.manifest not in self._damage)

    async def run_in_thread(self, work: Callable[..., T], *arguments: object) -> T:
        with wrap_os_errors(f"the fleet's store in {self.folder} failed"):
            return await asyncio.wrap_future(self._threads.submit(work, *arguments))

    def config_for_current(self, config: C) -> C:
        """The config that loads the current version, or the checkpoint's if the store has none."""
        current = self.state.current
        return replace(config, model=str(self.folder), revision=current.manifest) if self.is_usable(current) else config

    def verify_against_checkpoint(self, config: EngineConfig) -> None:
        """Raises StartupError unless the weights of an earlier cluster are whole, and fit today's checkpoint."""
        if self.current_damage:
            raise StartupError(f"{self.current_damage}; restore it, or {discard_weights_hint(self.folder)}")
        if self.state.current.manifest:
            given = read_model_config(config)
            try:
                stored = read_model_config(self.config_for_current(config))
                check_same_model(stored, given.folder)
                if stored.quant_plan.quant_forms != given.quant_plan.quant_forms:
                    raise StartupError(f"{given.folder} is not quantized as the fleet's first checkpoint was")
            except ShoalError as error:
                raise StartupError(f"{error}; {discard_weights_hint(self.folder)}") from None

    def metadata_files(self) -> tuple[str, ...]:
        return self._describing

    def tensors(self, version: WeightVersion) -> TensorHeaders:
        return self.manifest(version.manifest).tensors if version.manifest and self.is_usable(version) else {}

    def manifest(self, name: str) -> WeightManifest:
        if name not in self._manifests:
            with reraise_as(FleetError):
                self._manifests[name] = read_manifest(self.folder / name)
        return self._manifests[name]

    async def import_checkpoint(
        self, config: EngineConfig, donors: list[checkpoint_transfer.FileSource]
    ) -> ModelConfig:
        """Copies the start-up checkpoint in, once. If it has been written over since the replicas read it, the
        store stays without: the first update must then be whole, and cannot be rolled back."""
        async with self._adopting:
            self.scan_for_damage()
            with reraise_as(FleetError, only=StartupError):
                if self.current_damage and not self._is_described():
                    await self._describe(await self.run_in_thread(read_model_config, config))
                if self._card is None and not self.state.current.manifest:
                    try:
                        found, _ = await checkpoint_transfer.fetch_checkpoint(config, donors, self.folder / "relayed")
                        card = await self.run_in_thread(read_model_config, found)
                        await self._copy_in(found, card, intact=found is not config or not donors)
                    finally:
                        await self.run_in_thread(shutil.rmtree, self.folder / "relayed", True)
                self._card = self._card or await self.run_in_thread(read_model_config, self.config_for_current(config))
            return self._card

    def open_staging(self, config: EngineConfig, card: ModelConfig) -> StagedUpdate:
        """Its files stay until it is closed."""
        self._open.add(
            staging := StagedUpdate(self.folder, card, resolve_dtype(config, card), self.tensors(self.state.current))
        )
        return staging

    def close_staging(self, staging: StagedUpdate) -> None:
        self._open.discard(staging)

    async def add_upload(self, staging: StagedUpdate, upload: UploadedFile, origin: str) -> None:
        path = staging.new_path()
        with wrap_os_errors(f"{origin} did not reach the fleet's store"):
            if upload.address:
                await self._depot.fetch(upload.name, (upload.address,), path.name)
            else:
                (self.folder / upload.name).rename(path)
        await self.run_in_thread(staging.add_file, path, origin)

    async def add_folder(
        self,
        staging: StagedUpdate,
        card: ModelConfig,
        folder: str,
        allowed: Iterable[str],
        progress: Callable[[], object],
    ) -> None:
        staging.replaces_all = True
        for source in await self.run_in_thread(list_checkpoint_files, card, folder, allowed):
            await self._take_copy(staging, source)
            progress()

    async def seal(self, staging: StagedUpdate, base: TensorHeaders, original: bool = False) -> str:
        name = await self.run_in_thread(staging.seal, base, original)
        files = (await self.run_in_thread(self.manifest, name)).files
        if self._durable:
            await self.run_in_thread(fsync_files, [self.folder / file for file in (name, *files, *self._describing)])
        return name

    def staged_files(self) -> tuple[str, ...]:
        return tuple(name for staging in self._open for name in staging.files)

    def files_to_keep(self, in_use: Iterable[str | None]) -> frozenset[str]:
        """Names and stamps, as for `Depot.prune`. `in_use` are manifests that replicas may still be reading."""
        saved = self.state
        names = {version.manifest for version in (saved.current, saved.previous) if version and version.manifest}
        names |= {name for name in in_use if name and name in self._manifests}
        stamps = {staging.stamp for staging in self._open}
        for name in [name for name in self._manifests.keys() - names if name.partition("-")[0] not in stamps]:
            del self._manifests[name]
        return frozenset(names.union(stamps, *(self.manifest(name).files for name in names - self._damage.keys())))

    def prune_horizon(self) -> str:
        """Returns the stamp before which files that are not kept may go. None may while a lost version could return."""
        return "" if self.current_damage else new_stamp()

    def collect_garbage(self, kept: frozenset[str], spare: bool = True) -> Future[None]:
        """Removes files in the background. With `spare`, a version's worth stay to be written over."""
        one_version = sum(header.nbytes for header in self.tensors(self.state.current).values()) if spare else 0

        def remove(horizon: str) -> None:
            with contextlib.suppress(OSError):  # the next collection tries again
                self._depot.prune(kept, horizon, spare_bytes=one_version * 21 // 20)  # with room for the headers
                for path in self.folder.glob(f"{INBOX_PREFIX}*"):
                    if time.time() - path.stat().st_mtime > _INBOX_SECONDS:
                        path.unlink()

        return self._threads.submit(remove, self.prune_horizon())

    def _find_damage(self, name: str) -> str | None:
        if not (self.folder / name).exists():
            return f"{self.folder / name} is missing"
        try:
            self._describing = self._describing or tuple(path.name for path in metadata_files(self.folder))
            damage = find_damage(self.manifest(name))
        except ShoalError as error:
            return str(error)
        missing = [file for file in ("config.json", *self._describing) if not (self.folder / file).exists()]
        return damage or (f"{self.folder / missing[0]} is missing" if missing else None)

    def _is_described(self) -> bool:
        return bool(self._describing) and all((self.folder / name).exists() for name in self._describing)

    async def _take_copy(self, staging: StagedUpdate, source: Path, trusted: bool = False) -> None:
        await self.run_in_thread(copy_file, source, path := staging.new_path())
        await self.run_in_thread(staging.add_file, path, str(source), trusted)

    async def _describe(self, card: ModelConfig) -> None:
        """Copies in the files beside the weights, in place of any that an earlier checkpoint left."""
        sources = {flat_name(path.relative_to(card.folder).as_posix()): path for path in metadata_files(card.folder)}
        with contextlib.suppress(StartupError):
            for path in metadata_files(self.folder):
                private_files.remove_quietly(path)
        self._describing = ()
        for name, source in sources.items():
            try:
                await self.run_in_thread(copy_file, source, self.folder / name)
            except ShoalError:
                private_files.remove_quietly(self.folder / name)
                raise
        self._describing = tuple(sources)

    async def _copy_in(self, config: EngineConfig, card: ModelConfig, intact: bool) -> None:
        await self._describe(card)
        if intact:
            staging = self.open_staging(config, card)
            try:
                for source in weight_files(card.folder):
                    await self._take_copy(staging, source, trusted=True)
                self.save(current=WeightVersion(self.state.current.label, await self.seal(staging, {}, original=True)))
            except ShoalError:
                self.close_staging(staging)
                await asyncio.wrap_future(self.collect_garbage(self.files_to_keep(()), spare=False))
                raise
            finally:
                self.close_staging(staging)
        self._card = card
