"""One model's adapters in the fleet's store: a file for each content, and `adapters.json` with the names."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from shoal.actors.adapters.catalog import Entry
from shoal.actors.adapters.sources import Saved
from shoal.actors.saving import read_saved, sync, write_saved
from shoal.actors.weights.depot import INBOX, Home, Source, Upload
from shoal.configs.errors import StartupError
from shoal.models.adapter_file import file_name, write_adapter
from shoal.models.card import ModelCard
from shoal.models.headers import read_file
from shoal.models.peft_format import convert_adapter

FORMAT_VERSION = 1

_DRAFT = "draft-"


@dataclass(frozen=True)
class Index:
    version: int = FORMAT_VERSION
    entries: dict[str, Entry] = field(default_factory=dict)
    configured: dict[str, tuple[str, bool]] = field(default_factory=dict)  # the last config's sources and pins


class Draft(NamedTuple):
    id: str
    path: Path


class Library:
    """A method that cannot do its work raises StartupError."""

    def __init__(self, folder: Path, owner: str, durable: bool) -> None:
        self.folder, self._durable = folder, durable
        self._converting = asyncio.Semaphore(2)  # each takes several times its adapter's size in memory
        with self._storing():
            self._depot = Home(folder, owner)
            for path in (*folder.glob(f"{_DRAFT}*"), *folder.glob(f"{INBOX}*")):
                path.unlink()
        self.index = read_saved(folder / "adapters.json", Index, FORMAT_VERSION) or Index()

    async def listen(self, host: str) -> Source:
        return await self._depot.offer(host)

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
                path.unlink(missing_ok=True)

    @contextlib.asynccontextmanager
    async def draft(
        self, read: Callable[[], Saved], card: ModelCard, check_size: Callable[[int], None]
    ) -> AsyncIterator[Draft]:
        """Its file is removed again unless it is given to `keep`."""
        path = self.folder / f"{_DRAFT}{secrets.token_hex(8)}"

        def write(saved: Saved) -> Draft:
            adapter = write_adapter(convert_adapter(*saved, card, check_size), path)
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
            path.unlink(missing_ok=True)

    def changes_experts(self, adapter: str, drafts: Iterable[Draft]) -> bool:
        path = next((draft.path for draft in drafts if draft.id == adapter), self.folder / file_name(adapter))
        return any(len(header.shape) > 2 for header in read_file(path, str(path))[0].values())

    def keep(self, draft: Draft) -> None:
        with self._storing():
            kept = draft.path.rename(self.folder / file_name(draft.id))
            if self._durable:
                sync([kept])

    def remove(self, adapter: str) -> None:
        (self.folder / file_name(adapter)).unlink(missing_ok=True)

    def save(self, entries: dict[str, Entry], configured: dict[str, tuple[str, bool]] | None = None) -> None:
        new = replace(
            self.index, entries=entries, configured=self.index.configured if configured is None else configured
        )
        if new != self.index:
            write_saved(self.folder / "adapters.json", new)
            self.index = new

    @contextlib.contextmanager
    def _storing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StartupError(f"the adapter could not be read or stored: {error}") from None
