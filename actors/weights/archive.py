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

from shoal.actors import relay
from shoal.actors.saving import SavedFile, StateFolder, sync
from shoal.actors.weights.depot import INBOX, Home, Source, Upload, new_stamp
from shoal.actors.weights.folders import check_same_model, copy_file, list_allowed
from shoal.actors.weights.staging import Staging, Tensors
from shoal.actors.weights.stored import FILE, FORMAT_VERSION, Saved, Version, find_damage, giving_up
from shoal.configs import private
from shoal.configs.engine import EngineConfig
from shoal.configs.errors import FleetError, ShoalError, StartupError, raised_as, storing
from shoal.models.card import ModelCard, held_dtype, read_card
from shoal.models.hub import describing_files, flat_name, weight_files
from shoal.models.manifest import Manifest, read_manifest

_INBOX_SECONDS = 3600  # untouched, after which its writer is taken for dead

T = TypeVar("T")
C = TypeVar("C", bound=EngineConfig)


class Archive:
    """A method that cannot do its work raises FleetError, and one that refuses what it is given RefusedError."""

    def __init__(
        self, folder: Path, owner: str, durable: bool, home: StateFolder | None = None, resume: bool = True
    ) -> None:
        """A `durable` one has its files on the disk before it names them. Only with `resume` does it go on with
        the owner's pause, sleep and copy of the checkpoint."""
        self.folder, self._durable = folder, durable
        self._threads = ThreadPoolExecutor(4)  # its own, so that a long copy holds up nothing else
        self._manifests: dict[str, Manifest] = {}
        self._damage: dict[str, str] = {}  # what is wrong with each version that cannot be read, by its manifest
        self._describing: tuple[str, ...] = ()
        self._open: set[Staging] = set()
        self._card: ModelCard | None = None
        self._adopting = asyncio.Lock()
        self._depot = Home(folder, owner)
        self._file = SavedFile[Saved](folder / FILE, home)
        saved = self._file.load(Saved, FORMAT_VERSION, resume, giving_up(folder)) or Saved()
        if saved.owner != owner or not resume:  # it goes on from pushed weights, and otherwise from its checkpoint
            saved = Saved(current=saved.current if saved.previous else Version(), previous=saved.previous, owner=owner)
        self.saved = saved
        self._file.defer(saved)
        self.audit()

    @property
    def lost(self) -> str | None:
        """What is wrong with the store's files of the current version, if anything is."""
        return self._damage.get(self.saved.current.manifest or "")

    async def listen(self, host: str) -> Source:
        with contextlib.suppress(OSError):  # `restore` tries again, and reports the cause
            self._depot.mark()
        return await self._depot.offer(host)

    def shut(self) -> None:
        """Gives back its port and its threads."""
        self._depot.close()
        self._threads.shutdown(wait=False)

    def save(self, **changes: Any) -> None:
        """Makes a change once it is on the disk."""
        if (new := replace(self.saved, **changes)) != self.saved:
            self._file.save(new)
            self.saved = new

    def note(self, **changes: Any) -> None:
        """Makes a change whether or not the disk takes it. It is for what holds only while the cluster lasts."""
        self.saved = replace(self.saved, **changes)
        self._file.note(self.saved)

    def restore(self) -> None:
        """Writes again those of its own files that are lost or behind."""
        self._file.restore()
        with storing(f"cannot keep the fleet's weights in {self.folder}"):
            self._depot.mark()

    def audit(self) -> None:
        """Finds which versions have lost files. A lost copy of the start-up checkpoint is just made again."""
        saved = self.saved
        names = [version.manifest for version in (saved.current, saved.previous) if version and version.manifest]
        self._damage = {name: damage for name in names if (damage := self._find_damage(name))}
        if self.lost and not saved.previous:
            self._card = None
            self.note(current=Version(saved.current.label))

    def usable(self, version: Version | None) -> bool:
        """Returns whether the store has all of a version."""
        return bool(version and version.manifest and version.manifest not in self._damage)

    async def run(self, work: Callable[..., T], *arguments: object) -> T:
        with storing(f"the fleet's store in {self.folder} failed"):
            return await asyncio.wrap_future(self._threads.submit(work, *arguments))

    def locate(self, config: C) -> C:
        """The config that loads the current version, or the checkpoint's if the store has none."""
        current = self.saved.current
        return replace(config, model=str(self.folder), revision=current.manifest) if self.usable(current) else config

    def check(self, config: EngineConfig) -> None:
        """Raises StartupError unless the weights of an earlier cluster are whole, and fit today's checkpoint."""
        if self.lost:
            raise StartupError(f"{self.lost}; restore it, or {giving_up(self.folder)}")
        if self.saved.current.manifest:
            given = read_card(config)
            try:
                stored = read_card(self.locate(config))
                check_same_model(stored, given.folder)
                if stored.plan.forms != given.plan.forms:
                    raise StartupError(f"{given.folder} is not quantized as the fleet's first checkpoint was")
            except ShoalError as error:
                raise StartupError(f"{error}; {giving_up(self.folder)}") from None

    def describing(self) -> tuple[str, ...]:
        return self._describing

    def tensors(self, version: Version) -> Tensors:
        return self.manifest(version.manifest).tensors if version.manifest and self.usable(version) else {}

    def manifest(self, name: str) -> Manifest:
        if name not in self._manifests:
            with raised_as(FleetError):
                self._manifests[name] = read_manifest(self.folder / name)
        return self._manifests[name]

    async def adopt(self, config: EngineConfig, donors: list[relay.Donor]) -> ModelCard:
        """Copies the start-up checkpoint in, once. If it has been written over since the replicas read it, the
        store stays without: the first update must then be whole, and cannot be rolled back."""
        async with self._adopting:
            self.audit()
            with raised_as(FleetError, only=StartupError):
                if self.lost and not self._is_described():
                    await self._describe(await self.run(read_card, config))
                if self._card is None and not self.saved.current.manifest:
                    try:
                        found, _ = await relay.obtain(config, donors, self.folder / "relayed")
                        card = await self.run(read_card, found)
                        await self._copy_in(found, card, intact=found is not config or not donors)
                    finally:
                        await self.run(shutil.rmtree, self.folder / "relayed", True)
                self._card = self._card or await self.run(read_card, self.locate(config))
            return self._card

    def open(self, config: EngineConfig, card: ModelCard) -> Staging:
        """Its files stay until it is closed."""
        self._open.add(
            staging := Staging(self.folder, card, held_dtype(config, card), self.tensors(self.saved.current))
        )
        return staging

    def close(self, staging: Staging) -> None:
        self._open.discard(staging)

    async def take(self, staging: Staging, upload: Upload, origin: str) -> None:
        path = staging.new_path()
        with storing(f"{origin} did not reach the fleet's store"):
            if upload.address:
                await self._depot.fetch(upload.name, (upload.address,), path.name)
            else:
                (self.folder / upload.name).rename(path)
        await self.run(staging.admit, path, origin)

    async def take_folder(
        self, staging: Staging, card: ModelCard, folder: str, allowed: Iterable[str], progress: Callable[[], object]
    ) -> None:
        staging.whole = True
        for source in await self.run(list_allowed, card, folder, allowed):
            await self._take_copy(staging, source)
            progress()

    async def seal(self, staging: Staging, base: Tensors, original: bool = False) -> str:
        name = await self.run(staging.seal, base, original)
        files = (await self.run(self.manifest, name)).files
        if self._durable:
            await self.run(sync, [self.folder / file for file in (name, *files, *self._describing)])
        return name

    def staged(self) -> tuple[str, ...]:
        return tuple(name for staging in self._open for name in staging.files)

    def kept(self, in_use: Iterable[str | None]) -> frozenset[str]:
        """Names and stamps, as for `Depot.prune`. `in_use` are manifests that replicas may still be reading."""
        saved = self.saved
        names = {version.manifest for version in (saved.current, saved.previous) if version and version.manifest}
        names |= {name for name in in_use if name and name in self._manifests}
        stamps = {staging.stamp for staging in self._open}
        for name in [name for name in self._manifests.keys() - names if name.partition("-")[0] not in stamps]:
            del self._manifests[name]
        return frozenset(names.union(stamps, *(self.manifest(name).files for name in names - self._damage.keys())))

    def horizon(self) -> str:
        """Returns the stamp before which files that are not kept may go. None may while a lost version could return."""
        return "" if self.lost else new_stamp()

    def collect(self, kept: frozenset[str], spare: bool = True) -> Future[None]:
        """Removes files in the background. With `spare`, a version's worth stay to be written over."""
        one_version = sum(header.size for header in self.tensors(self.saved.current).values()) if spare else 0

        def remove(horizon: str) -> None:
            with contextlib.suppress(OSError):  # the next collection tries again
                self._depot.prune(kept, horizon, spare_bytes=one_version * 21 // 20)  # with room for the headers
                for path in self.folder.glob(f"{INBOX}*"):
                    if time.time() - path.stat().st_mtime > _INBOX_SECONDS:
                        path.unlink()

        return self._threads.submit(remove, self.horizon())

    def _find_damage(self, name: str) -> str | None:
        if not (self.folder / name).exists():
            return f"{self.folder / name} is missing"
        try:
            self._describing = self._describing or tuple(path.name for path in describing_files(self.folder))
            damage = find_damage(self.manifest(name))
        except ShoalError as error:
            return str(error)
        missing = [file for file in ("config.json", *self._describing) if not (self.folder / file).exists()]
        return damage or (f"{self.folder / missing[0]} is missing" if missing else None)

    def _is_described(self) -> bool:
        return bool(self._describing) and all((self.folder / name).exists() for name in self._describing)

    async def _take_copy(self, staging: Staging, source: Path, trusted: bool = False) -> None:
        await self.run(copy_file, source, path := staging.new_path())
        await self.run(staging.admit, path, str(source), trusted)

    async def _describe(self, card: ModelCard) -> None:
        """Copies in the files beside the weights, in place of any that an earlier checkpoint left."""
        sources = {flat_name(path.relative_to(card.folder).as_posix()): path for path in describing_files(card.folder)}
        with contextlib.suppress(StartupError):
            for path in describing_files(self.folder):
                private.discard(path)
        self._describing = ()
        for name, source in sources.items():
            try:
                await self.run(copy_file, source, self.folder / name)
            except ShoalError:
                private.discard(self.folder / name)
                raise
        self._describing = tuple(sources)

    async def _copy_in(self, config: EngineConfig, card: ModelCard, intact: bool) -> None:
        await self._describe(card)
        if intact:
            staging = self.open(config, card)
            try:
                for source in weight_files(card.folder):
                    await self._take_copy(staging, source, trusted=True)
                self.save(current=Version(self.saved.current.label, await self.seal(staging, {}, original=True)))
            except ShoalError:
                self.close(staging)
                await asyncio.wrap_future(self.collect(self.kept(()), spare=False))
                raise
            finally:
                self.close(staging)
        self._card = card
