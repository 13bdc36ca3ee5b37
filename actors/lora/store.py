"""One model's adapters in the fleet's store: a file for each content, and `adapters.json` with the names."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from shoal.actors.lora.sources import PeftCheckpoint
from shoal.actors.protocol.lora_messages import LoraEntry
from shoal.actors.storage.files import INBOX_PREFIX, FileOrigin, StoreLocation, UploadedFile
from shoal.actors.storage.json_files import StateFile, StateFolder, fsync_files, read_state_file
from shoal.configs import private_files
from shoal.configs.errors import FleetError, StartupError, reraise_as, wrap_os_errors
from shoal.models.config import ModelConfig
from shoal.models.loading.headers import read_safetensors_header
from shoal.models.lora.file import adapter_file_name, num_adapter_params, open_adapter, write_adapter
from shoal.models.lora.peft import convert_adapter

FORMAT_VERSION = 1

_DRAFT = "draft-"
_INDEX = "adapters.json"
_HASHED_BYTES = 4 << 30  # of adapters, at start-up. The replicas check each as they read it


@dataclass(frozen=True)
class LoraIndex:
    version: int = FORMAT_VERSION
    entries: dict[str, LoraEntry] = field(default_factory=dict)
    configured: dict[str, tuple[str, bool]] = field(default_factory=dict)  # the last config's sources and pins
    bound: dict[str, tuple[str, ...]] = field(default_factory=dict)  # and the tenants that it bound adapters to


class StagedLora(NamedTuple):
    id: str
    path: Path


def list_runtime_adapters(folder: Path) -> list[str]:
    """Returns the adapters in a folder that no config would bring back. Raises StartupError if that cannot be told."""
    index = read_state_file(folder / _INDEX, LoraIndex, FORMAT_VERSION, _giving_up(folder))
    if not index and any(folder.glob(adapter_file_name("*"))):
        raise StartupError(f"{folder / _INDEX} is missing; restore it, or {_giving_up(folder)}")
    return [name for name, entry in (index or LoraIndex()).entries.items() if not entry.configured]


def _giving_up(folder: Path) -> str:
    return f"remove {folder} to give up the model's adapters"


class LoraStore:
    """A method that cannot do its work raises FleetError."""

    def __init__(
        self, folder: Path, owner: str, durable: bool, state_folder: StateFolder | None = None, resume: bool = True
    ) -> None:
        """With `resume`, it goes by the copy of its index that an earlier process of this controller made."""
        self.folder, self._durable = folder, durable
        self._converting = asyncio.Semaphore(2)  # each takes several times its adapter's size in memory
        self._depot = FileOrigin(folder, owner)
        for path in (*folder.glob(f"{_DRAFT}*"), *folder.glob(f"{INBOX_PREFIX}*")):
            private_files.remove_quietly(path)
        self._file = StateFile[LoraIndex](folder / _INDEX, state_folder)
        self.index = self._file.load(LoraIndex, FORMAT_VERSION, resume, _giving_up(folder)) or LoraIndex()
        self._file.save_deferred(self.index)

    async def listen(self, host: str) -> StoreLocation:
        with contextlib.suppress(OSError):  # `restore` tries again, and reports the cause
            self._depot.write_marker()
        return await self._depot.serve(host)

    def close(self) -> None:
        """Gives back its port."""
        self._depot.close()

    def repair_files(self) -> None:
        """Writes again those of its own files that are lost or behind."""
        self._file.repair()
        with wrap_os_errors(f"cannot keep the fleet's adapters in {self.folder}"):
            self._depot.write_marker()

    def lost_adapters(self) -> list[str]:
        """Returns the names of the adapters whose files have gone."""
        stored = self.stored_ids()
        return [name for name, entry in self.index.entries.items() if entry.id not in stored]

    def verify_files(self) -> None:
        """Raises StartupError if an adapter that an earlier cluster was sent has a damaged file. It blocks."""
        room = _HASHED_BYTES
        sent = {entry.id: name for name, entry in self.index.entries.items() if not entry.configured}
        for adapter in sorted(sent, key=num_adapter_params):
            path = self.folder / adapter_file_name(adapter)
            room -= 4 * num_adapter_params(adapter)
            try:
                if room > 0:
                    open_adapter(path, adapter)
                else:
                    read_safetensors_header(path, str(path))
            except StartupError:
                raise StartupError(
                    f"{path}, the file of the adapter {sent[adapter]!r}, is missing or damaged; restore it, take that "
                    f"adapter out of {self._file.path}, or {_giving_up(self.folder)}"
                ) from None

    def stored_ids(self) -> set[str]:
        return {path.stem for path in self.folder.glob(adapter_file_name("*"))}

    @contextlib.asynccontextmanager
    async def receive_upload(self, upload: UploadedFile) -> AsyncIterator[Path]:
        try:
            with self._storing():
                await self._depot.fetch(upload.name, (upload.address,) if upload.address else ())
            yield self.folder / upload.name
        finally:
            for path in self.folder.glob(f"{upload.name}*"):
                private_files.remove_quietly(path)

    @contextlib.asynccontextmanager
    async def stage(
        self, read: Callable[[], PeftCheckpoint], card: ModelConfig, check_size: Callable[[int], None]
    ) -> AsyncIterator[StagedLora]:
        """Its file is removed again unless it is given to `keep`."""
        path = self.folder / f"{_DRAFT}{secrets.token_hex(8)}"

        def write(saved: PeftCheckpoint) -> StagedLora:
            factors = convert_adapter(*saved, card, check_size)
            private_files.make_folder(self.folder)
            adapter = write_adapter(factors, path)
            if self._durable:
                fsync_files([path])
            return StagedLora(adapter, path)

        try:
            with self._storing():
                saved = await asyncio.to_thread(read)
                async with self._converting:
                    draft = await asyncio.to_thread(write, saved)
            yield draft
        finally:
            private_files.remove_quietly(path)

    def targets_experts(self, adapter: str, drafts: Iterable[StagedLora]) -> bool:
        path = next((draft.path for draft in drafts if draft.id == adapter), self.folder / adapter_file_name(adapter))
        with reraise_as(FleetError):
            return any(len(header.shape) > 2 for header in read_safetensors_header(path, str(path))[0].values())

    def commit(self, draft: StagedLora) -> None:
        with self._storing():
            kept = draft.path.rename(self.folder / adapter_file_name(draft.id))
            if self._durable:
                fsync_files([kept])

    def remove(self, adapter: str) -> None:
        private_files.remove_quietly(self.folder / adapter_file_name(adapter))

    def save(self, index: LoraIndex) -> None:
        """Makes a change once it is on the disk."""
        if index != self.index:
            self._file.save(index)
            self.index = index

    def roll_back(self, index: LoraIndex) -> None:
        """Goes back to an earlier index, whether or not the disk takes it now."""
        self._file.save_best_effort(index)
        self.index = index

    def _storing(self) -> contextlib.AbstractContextManager[None]:
        return wrap_os_errors(f"the adapter could not be read or stored in {self.folder}")
