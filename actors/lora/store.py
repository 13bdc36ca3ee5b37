"""Keeps one model's LoRA adapters on the controller's disk, where its replicas read or fetch them.

Each adapter is one float32 safetensors file that is named for its content, and `adapters.json` maps names to those
files. Both have format version 1. Start-up checks that each file is whole, and checks the hashes of the first 4 GiB. A
replica checks the hash of every file that it reads.
"""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from shoal.actors.lora.sources import PeftCheckpoint
from shoal.actors.protocol.connection import Address
from shoal.actors.protocol.lora_messages import LoraEntry
from shoal.actors.storage.files import INBOX_PREFIX, FileHolder, UploadedFile
from shoal.actors.storage.json_files import StateFolder, fsync_files, read_state_file
from shoal.actors.storage.model_store import ModelStore
from shoal.configs import private_files
from shoal.configs.errors import FleetError, StartupError, reraise_as, wrap_os_errors
from shoal.models.config import ModelConfig
from shoal.models.loading.headers import read_safetensors_header
from shoal.models.lora.file import adapter_file_name, num_adapter_params, open_adapter, write_adapter
from shoal.models.lora.peft import convert_adapter

FORMAT_VERSION = 1

_STAGED_PREFIX = "draft-"  # begins the file name of an adapter that is not committed yet
_INDEX_FILE = "adapters.json"
_MAX_HASHED_BYTES = 4 << 30  # how much of the adapters' content start-up verifies
_STORED_BYTES_PER_PARAM = 4


@dataclass(frozen=True)
class LoraIndex:
    """The content of `adapters.json`. The names of the fields are the saved keys."""

    version: int = FORMAT_VERSION
    entries: dict[str, LoraEntry] = field(default_factory=dict)  # by the adapter's name
    # The source of each adapter that the last config named, and whether the config pinned it.
    configured: dict[str, tuple[str, bool]] = field(default_factory=dict)
    # The tenants that the last config bound each adapter to.
    bound: dict[str, tuple[str, ...]] = field(default_factory=dict)


class StagedLora(NamedTuple):
    """An adapter that has been converted and written to a temporary file, but is not in the store yet."""

    id: str
    path: Path


def list_runtime_adapters(folder: Path) -> list[str]:
    """Returns the names of the adapters in a store's folder that were loaded at run time, so that no config has them.

    Raises StartupError if the index is missing or damaged.
    """
    remedy = _discard_adapters_hint(folder)
    index = read_state_file(folder / _INDEX_FILE, LoraIndex, FORMAT_VERSION, remedy)
    if index:
        return [name for name, entry in index.entries.items() if not entry.configured]
    if any(folder.glob(adapter_file_name("*"))):
        raise StartupError(f"{folder / _INDEX_FILE} is missing; restore it, or {remedy}")
    return []


def _discard_adapters_hint(folder: Path) -> str:
    """Returns what an error tells an operator whose stored adapters cannot be used."""
    return f"remove {folder} to give up the model's adapters"


class LoraStore(ModelStore[LoraIndex]):
    """Stores one model's adapter files and their index. A method that cannot do its work raises FleetError."""

    def __init__(
        self, folder: Path, owner: str, durable: bool, state_folder: StateFolder | None = None, resume: bool = True
    ) -> None:
        """Opens the store, and removes the unfinished files that an earlier process left.

        A `durable` store flushes each file to the disk before the index names it. With `resume`, the index is read from
        the backup that an earlier process of this controller made.
        """
        super().__init__(folder, owner, _INDEX_FILE, state_folder, contents="adapters")
        self._files = FileHolder(folder)
        self._durable = durable
        self._conversions = asyncio.Semaphore(2)  # each takes several times its adapter's size in memory
        for path in (*folder.glob(f"{_STAGED_PREFIX}*"), *folder.glob(f"{INBOX_PREFIX}*")):
            private_files.remove_quietly(path)
        saved = self._state_file.load(LoraIndex, FORMAT_VERSION, resume, _discard_adapters_hint(folder))
        self.index = saved or LoraIndex()
        self._state_file.save_deferred(self.index)

    async def _serve_files(self, host: str) -> Address:
        return await self._files.listen(host)

    def close(self) -> None:
        """Stops serving the store's files."""
        self._files.close()

    def stored_ids(self) -> set[str]:
        """Returns the ids of the adapters whose files are in the folder."""
        return {path.stem for path in self.folder.glob(adapter_file_name("*"))}

    def lost_adapters(self) -> list[str]:
        """Returns the names of the adapters whose files have gone."""
        stored_ids = self.stored_ids()
        return [name for name, entry in self.index.entries.items() if entry.id not in stored_ids]

    def verify_files(self) -> None:
        """Raises StartupError if an adapter that an earlier cluster loaded at run time has a missing or damaged file.

        It blocks. The smallest adapters have their hashes checked, and the rest only their headers.
        """
        hash_budget_bytes = _MAX_HASHED_BYTES
        names_by_id = {entry.id: name for name, entry in self.index.entries.items() if not entry.configured}
        for adapter_id in sorted(names_by_id, key=num_adapter_params):
            path = self._path_of(adapter_id)
            hash_budget_bytes -= _STORED_BYTES_PER_PARAM * num_adapter_params(adapter_id)
            try:
                if hash_budget_bytes > 0:
                    open_adapter(path, adapter_id)
                else:
                    read_safetensors_header(path, str(path))
            except StartupError:
                raise StartupError(
                    f"{path}, the file of the adapter {names_by_id[adapter_id]!r}, is missing or damaged; restore it, "
                    f"take that adapter out of {self._state_file.path}, or {_discard_adapters_hint(self.folder)}"
                ) from None

    @contextlib.asynccontextmanager
    async def receive_upload(self, upload: UploadedFile) -> AsyncIterator[Path]:
        """Brings an uploaded file into the store's folder, yields its path, and then removes it."""
        try:
            with self._wrap_os_errors():
                await self._files.fetch(upload.name, (upload.address,))
            yield self.folder / upload.name
        finally:
            for path in self.folder.glob(f"{upload.name}*"):
                private_files.remove_quietly(path)

    @contextlib.asynccontextmanager
    async def stage(
        self, read: Callable[[], PeftCheckpoint], model_config: ModelConfig, check_size: Callable[[int], None]
    ) -> AsyncIterator[StagedLora]:
        """Converts the adapter that `read` returns to the store's format, and yields it in a temporary file.

        The file is removed on exit, unless it has been passed to `commit`.
        """
        path = self.folder / f"{_STAGED_PREFIX}{secrets.token_hex(8)}"

        def convert_and_write(checkpoint: PeftCheckpoint) -> StagedLora:
            peft_config, tensors = checkpoint
            factors = convert_adapter(peft_config, tensors, model_config, check_size)
            private_files.make_folder(self.folder)
            adapter_id = write_adapter(factors, path)
            if self._durable:
                fsync_files([path])
            return StagedLora(adapter_id, path)

        try:
            with self._wrap_os_errors():
                checkpoint = await asyncio.to_thread(read)
                async with self._conversions:
                    staged = await asyncio.to_thread(convert_and_write, checkpoint)
            yield staged
        finally:
            private_files.remove_quietly(path)

    def targets_experts(self, adapter_id: str, staged_loras: Iterable[StagedLora]) -> bool:
        """Returns whether an adapter, which is stored or among `staged_loras`, adapts a MoE layer's experts."""
        path = next((staged.path for staged in staged_loras if staged.id == adapter_id), self._path_of(adapter_id))
        with reraise_as(FleetError):
            headers, _ = read_safetensors_header(path, str(path))
        return any(len(header.shape) > 2 for header in headers.values())

    def commit(self, staged: StagedLora) -> None:
        """Gives a staged adapter's file its permanent name. The index is changed separately, by `save`."""
        with self._wrap_os_errors():
            path = staged.path.rename(self._path_of(staged.id))
            if self._durable:
                fsync_files([path])

    def remove(self, adapter_id: str) -> None:
        """Deletes an adapter's file."""
        private_files.remove_quietly(self._path_of(adapter_id))

    def save(self, index: LoraIndex) -> None:
        """Writes a new index to the disk, and only then makes it the current one."""
        if index != self.index:
            self._state_file.save(index)
            self.index = index

    def roll_back(self, index: LoraIndex) -> None:
        """Goes back to an earlier index, even if it cannot be written to the disk now."""
        self._state_file.save_best_effort(index)
        self.index = index

    def _path_of(self, adapter_id: str) -> Path:
        return self.folder / adapter_file_name(adapter_id)

    def _wrap_os_errors(self) -> contextlib.AbstractContextManager[None]:
        return wrap_os_errors(f"the adapter could not be read or stored in {self.folder}")
