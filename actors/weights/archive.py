"""One model's part of the fleet's store: its current and previous weights, and what trainers have made of it."""

import asyncio
import shutil
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from shoal.actors import relay
from shoal.actors.saving import read_saved, sync, write_saved
from shoal.actors.weights.depot import INBOX, Home, Source, Upload, new_stamp
from shoal.actors.weights.folders import check_same_model, copy_file, list_allowed
from shoal.actors.weights.staging import Staging, Tensors
from shoal.api.training import PauseMode
from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.engine.request import FIRST_VERSION, Part
from shoal.models.card import ModelCard, held_dtype, read_card
from shoal.models.hub import describing_files, flat_name, weight_files
from shoal.models.manifest import Manifest, read_manifest

FORMAT_VERSION = 1

_INBOX_SECONDS = 3600  # untouched, after which its writer is taken for dead

T = TypeVar("T")
C = TypeVar("C", bound=EngineConfig)


@dataclass(frozen=True)
class Version:
    label: str = FIRST_VERSION
    manifest: str | None = None  # None for the start-up checkpoint, while the store has no copy of it


@dataclass(frozen=True)
class Saved:
    version: int = FORMAT_VERSION
    current: Version = Version()
    previous: Version | None = None
    # These hold only for the controller that wrote them:
    owner: str = ""
    paused: PauseMode | None = None
    asleep: frozenset[Part] = frozenset()
    staging: str | None = None  # the label of the update that is open, or "" for one with none


class Archive:
    """A method that cannot do its work raises StartupError."""

    def __init__(self, folder: Path, owner: str, durable: bool) -> None:
        """A `durable` one has its files on the disk before it names them."""
        self.folder, self._durable = folder, durable
        self._threads = ThreadPoolExecutor(4)  # its own, so that a long copy holds up nothing else
        self._manifests: dict[str, Manifest] = {}
        self._open: set[Staging] = set()
        self._card: ModelCard | None = None
        self._adopting = asyncio.Lock()
        try:
            self._depot = Home(folder, owner)
        except OSError as error:
            raise StartupError(f"cannot keep the fleet's weights in {folder}: {error.strerror}") from None
        self.saved = saved = read_saved(folder / "state.json", Saved, FORMAT_VERSION) or Saved()
        if saved.owner != owner:  # a new cluster goes on from pushed weights, and otherwise from its checkpoint
            self.saved = Saved(
                current=saved.current if saved.previous else Version(), previous=saved.previous, owner=owner
            )

    async def listen(self, host: str) -> Source:
        return await self._depot.offer(host)

    def save(self, **changes: Any) -> None:
        if (new := replace(self.saved, **changes)) != self.saved:
            write_saved(self.folder / "state.json", new)
            self.saved = new

    async def run(self, work: Callable[..., T], *arguments: object) -> T:
        try:
            return await asyncio.wrap_future(self._threads.submit(work, *arguments))
        except OSError as error:
            raise StartupError(f"the fleet's store failed: {error}") from None

    def locate(self, config: C) -> C:
        """The config that loads the current version."""
        manifest = self.saved.current.manifest
        return replace(config, model=str(self.folder), revision=manifest) if manifest else config

    def check(self, config: EngineConfig) -> None:
        """That the weights of an earlier cluster are for the model that its checkpoint now is."""
        if self.saved.current.manifest:
            stored, given = read_card(self.locate(config)), read_card(config)
            try:
                check_same_model(stored, given.folder)
                if stored.plan.forms != given.plan.forms:
                    raise StartupError(f"{given.folder} is not quantized as the fleet's first checkpoint was")
            except StartupError as error:
                raise StartupError(f"{error}; remove {self.folder} to give up the weights that were pushed") from None

    def describing(self) -> tuple[str, ...]:
        return tuple(path.name for path in describing_files(self.folder))

    def tensors(self, version: Version) -> Tensors:
        return self.manifest(version.manifest).tensors if version.manifest else {}

    def manifest(self, name: str) -> Manifest:
        if name not in self._manifests:
            self._manifests[name] = read_manifest(self.folder / name)
        return self._manifests[name]

    async def adopt(self, config: EngineConfig, donors: list[relay.Donor]) -> ModelCard:
        """Copies the start-up checkpoint in, once. If it has been written over since the replicas read it, the
        store stays without: the first update must then be whole, and cannot be rolled back."""
        async with self._adopting:
            if self._card is None and not self.saved.current.manifest:
                found, _ = await relay.obtain(config, donors, self.folder / "relayed")
                try:
                    await self._copy_in(
                        found, await self.run(read_card, found), intact=found is not config or not donors
                    )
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
        try:
            if upload.address:
                await self._depot.fetch(upload.name, (upload.address,), path.name)
            else:
                (self.folder / upload.name).rename(path)
        except OSError as error:
            raise StartupError(f"{origin} did not reach the fleet's store: {error}") from None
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
            await self.run(sync, [self.folder / file for file in (name, *files)] + describing_files(self.folder))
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
        return frozenset(names.union(stamps, *(self.manifest(name).files for name in names)))

    def collect(self, kept: frozenset[str]) -> None:
        """In the background."""
        one_version = sum(header.size for header in self.tensors(self.saved.current).values())

        def remove(horizon: str) -> None:
            self._depot.prune(kept, horizon, spare_bytes=one_version * 21 // 20)  # with room for the headers
            for path in self.folder.glob(f"{INBOX}*"):
                if time.time() - path.stat().st_mtime > _INBOX_SECONDS:
                    path.unlink()

        self._threads.submit(remove, new_stamp())

    async def _take_copy(self, staging: Staging, source: Path, trusted: bool = False) -> None:
        await self.run(copy_file, source, path := staging.new_path())
        await self.run(staging.admit, path, str(source), trusted)

    async def _copy_in(self, config: EngineConfig, card: ModelCard, intact: bool) -> None:
        for source in describing_files(card.folder):
            await self.run(copy_file, source, self.folder / flat_name(source.relative_to(card.folder).as_posix()))
        if intact:
            staging = self.open(config, card)
            try:
                for source in weight_files(card.folder):
                    await self._take_copy(staging, source, trusted=True)
                self.save(current=Version(self.saved.current.label, await self.seal(staging, {}, original=True)))
            finally:
                self.close(staging)
        self._card = card
