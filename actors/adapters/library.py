"""One model's adapters in the fleet's store: a file for each content, and `adapters.json` with the names."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from shoal.actors.adapters.catalog import Entry
from shoal.actors.adapters.sources import Saved
from shoal.actors.saving import SavedFile, StateFolder, read_saved, sync
from shoal.actors.weights.depot import INBOX, Home, Source, Upload
from shoal.configs import private
from shoal.configs.errors import FleetError, StartupError, raised_as, storing
from shoal.models.adapter_file import count_numbers, file_name, open_adapter, write_adapter
from shoal.models.card import ModelCard
from shoal.models.headers import read_file
from shoal.models.peft_format import convert_adapter

FORMAT_VERSION = 1

_DRAFT = "draft-"
_INDEX = "adapters.json"
_HASHED_BYTES = 4 << 30  # of adapters, at start-up. The replicas check each as they read it


@dataclass(frozen=True)
class Index:
    version: int = FORMAT_VERSION
    entries: dict[str, Entry] = field(default_factory=dict)
    configured: dict[str, tuple[str, bool]] = field(default_factory=dict)  # the last config's sources and pins
    bound: dict[str, tuple[str, ...]] = field(default_factory=dict)  # and the tenants that it bound adapters to


class Draft(NamedTuple):
    id: str
    path: Path


def loaded_by_routes(folder: Path) -> list[str]:
    """Returns the adapters in a folder that no config would bring back. Raises StartupError if that cannot be told."""
    index = read_saved(folder / _INDEX, Index, FORMAT_VERSION, _giving_up(folder))
    if not index and any(folder.glob(file_name("*"))):
        raise StartupError(f"{folder / _INDEX} is missing; restore it, or {_giving_up(folder)}")
    return [name for name, entry in (index or Index()).entries.items() if not entry.configured]


def _giving_up(folder: Path) -> str:
    return f"remove {folder} to give up the model's adapters"


class Library:
    """A method that cannot do its work raises FleetError."""

    def __init__(
        self, folder: Path, owner: str, durable: bool, home: StateFolder | None = None, resume: bool = True
    ) -> None:
        """With `resume`, it goes by the copy of its index that an earlier process of this controller made."""
        self.folder, self._durable = folder, durable
        self._converting = asyncio.Semaphore(2)  # each takes several times its adapter's size in memory
        self._depot = Home(folder, owner)
        for path in (*folder.glob(f"{_DRAFT}*"), *folder.glob(f"{INBOX}*")):
            private.discard(path)
        self._file = SavedFile[Index](folder / _INDEX, home)
        self.index = self._file.load(Index, FORMAT_VERSION, resume, _giving_up(folder)) or Index()
        self._file.defer(self.index)

    async def listen(self, host: str) -> Source:
        with contextlib.suppress(OSError):  # `restore` tries again, and reports the cause
            self._depot.mark()
        return await self._depot.offer(host)

    def shut(self) -> None:
        """Gives back its port."""
        self._depot.close()

    def restore(self) -> None:
        """Writes again those of its own files that are lost or behind."""
        self._file.restore()
        with storing(f"cannot keep the fleet's adapters in {self.folder}"):
            self._depot.mark()

    def lost(self) -> list[str]:
        """Returns the names of the adapters whose files have gone."""
        stored = self.stored()
        return [name for name, entry in self.index.entries.items() if entry.id not in stored]

    def check(self) -> None:
        """Raises StartupError if an adapter that an earlier cluster was sent has a damaged file. It blocks."""
        room = _HASHED_BYTES
        sent = {entry.id: name for name, entry in self.index.entries.items() if not entry.configured}
        for adapter in sorted(sent, key=count_numbers):
            path = self.folder / file_name(adapter)
            room -= 4 * count_numbers(adapter)
            try:
                if room > 0:
                    open_adapter(path, adapter)
                else:
                    read_file(path, str(path))
            except StartupError:
                raise StartupError(
                    f"{path}, the file of the adapter {sent[adapter]!r}, is missing or damaged; restore it, take that "
                    f"adapter out of {self._file.path}, or {_giving_up(self.folder)}"
                ) from None

    def stored(self) -> set[str]:
        return {path.stem for path in self.folder.glob(file_name("*"))}

    @contextlib.asynccontextmanager
    async def received(self, upload: Upload) -> AsyncIterator[Path]:
        try:
            with self._storing():
                await self._depot.fetch(upload.name, (upload.address,) if upload.address else ())
            yield self.folder / upload.name
        finally:
            for path in self.folder.glob(f"{upload.name}*"):
                private.discard(path)

    @contextlib.asynccontextmanager
    async def draft(
        self, read: Callable[[], Saved], card: ModelCard, check_size: Callable[[int], None]
    ) -> AsyncIterator[Draft]:
        """Its file is removed again unless it is given to `keep`."""
        path = self.folder / f"{_DRAFT}{secrets.token_hex(8)}"

        def write(saved: Saved) -> Draft:
            factors = convert_adapter(*saved, card, check_size)
            private.make_folder(self.folder)
            adapter = write_adapter(factors, path)
            if self._durable:
                sync([path])
            return Draft(adapter, path)

        try:
            with self._storing():
                saved = await asyncio.to_thread(read)
                async with self._converting:
                    draft = await asyncio.to_thread(write, saved)
            yield draft
        finally:
            private.discard(path)

    def changes_experts(self, adapter: str, drafts: Iterable[Draft]) -> bool:
        path = next((draft.path for draft in drafts if draft.id == adapter), self.folder / file_name(adapter))
        with raised_as(FleetError):
            return any(len(header.shape) > 2 for header in read_file(path, str(path))[0].values())

    def keep(self, draft: Draft) -> None:
        with self._storing():
            kept = draft.path.rename(self.folder / file_name(draft.id))
            if self._durable:
                sync([kept])

    def remove(self, adapter: str) -> None:
        private.discard(self.folder / file_name(adapter))

    def save(self, index: Index) -> None:
        """Makes a change once it is on the disk."""
        if index != self.index:
            self._file.save(index)
            self.index = index

    def undo(self, index: Index) -> None:
        """Goes back to an earlier index, whether or not the disk takes it now."""
        self._file.note(index)
        self.index = index

    def _storing(self) -> contextlib.AbstractContextManager[None]:
        return storing(f"the adapter could not be read or stored in {self.folder}")
