"""Holds one worker's LoRA adapters at three levels.

An adapter is a file on the worker's node, then a packed block in host memory, and then the content of a device slot.
"""

import asyncio
import contextlib
import time
from collections import OrderedDict
from pathlib import Path

from shoal.actors.protocol.lora_messages import LoraCatalog
from shoal.actors.replica.engine_server import EngineServer
from shoal.actors.storage.files import LOCAL_DISK_ERRNOS, FileCache, claim_file_cache
from shoal.configs.engine import EngineConfig
from shoal.configs.errors import FleetError, ShoalError, make_fleet_error
from shoal.engine.lora import LoraSlotUsage
from shoal.models.lora.bank import PackedLora
from shoal.models.lora.file import adapter_file_name, num_adapter_params, open_adapter

_FETCH_TIMEOUT_SECONDS = 20  # long enough for a controller to restart
_FETCH_RETRY_SECONDS = 0.5
# How long a node keeps a file that is not in the catalog. Another replica on the node may have a newer catalog.
_UNKNOWN_FILE_SECONDS = 60
_LOAD_ERRORS = (ShoalError, MemoryError, OSError, RuntimeError)  # torch raises RuntimeError when memory is full


class WorkerLoraCache:
    """A worker's side of LoRA paging. It implements `LoraWorker`, which documents the public methods."""

    def __init__(self, config: EngineConfig, server: EngineServer, scratch_folder: Path) -> None:
        """Creates the cache. The store's files are copied to `scratch_folder` if this node cannot read them."""
        self._server = server
        self._runner = server.engine_loop.started.result()
        self._scratch_folder = scratch_folder
        self._max_in_host_memory = 2 * config.max_loras if config.max_cpu_loras is None else config.max_cpu_loras
        self._packed = OrderedDict[str, PackedLora]()  # the adapters in host memory, the least recently used first
        self._adapter_in_slot: dict[int, str] = {}
        self._file_cache: FileCache | None = None  # None while the store's folder is read directly
        self._prefetch_task: asyncio.Task[None] | None = None

        self._demand_changed = asyncio.Event()
        event_loop = asyncio.get_running_loop()
        server.engine_loop.lora_slots.on_change = lambda: event_loop.call_soon_threadsafe(self._demand_changed.set)

    async def get_lora_budget(self) -> tuple[int, int]:
        return self._runner.lora_budget_bytes, self._runner.backend.dtype.itemsize

    async def apply_lora_catalog(self, catalog: LoraCatalog) -> FleetError | None:
        self._catalog = catalog
        self._folder = Path(catalog.store.folder)
        try:
            if not catalog.store.is_local:
                self._folder = catalog.store.cache_folder_under(self._scratch_folder)
                if not self._file_cache:
                    self._file_cache = await asyncio.to_thread(claim_file_cache, self._folder)
                if not self._prefetch_task or self._prefetch_task.done():
                    self._prefetch_task = asyncio.create_task(self._prune_and_prefetch(self._file_cache))
            for adapter_id in catalog.incoming:
                await self._load_to_host(adapter_id)
        except _LOAD_ERRORS as error:
            return make_fleet_error(_describe_error(error), error)
        finally:
            self._trim_host_memory()
        return None

    async def set_lora_slot(self, slot: int, adapter_id: str | None) -> str | None:
        try:
            packed = await self._load_to_host(adapter_id) if adapter_id else None
            await asyncio.to_thread(self._runner.model.lora_bank.set_slot, slot, packed)
        except _LOAD_ERRORS as error:
            return _describe_error(error)
        evicted_id = self._adapter_in_slot.pop(slot, "")
        if evicted_id in self._packed:
            self._packed.move_to_end(evicted_id)
        if adapter_id:
            self._adapter_in_slot[slot] = adapter_id
        self._trim_host_memory()
        return None

    async def wait_for_lora_demand(self) -> None:
        await self._demand_changed.wait()
        self._demand_changed.clear()

    async def publish_lora_slots(self, slots: dict[str, int]) -> LoraSlotUsage:
        return self._server.publish_lora_slots(slots)

    async def fail_lora_requests(self, adapter_id: str, reason: str) -> None:
        request_ids = self._server.engine_loop.lora_slots.reject_waiting(adapter_id)
        self._server.fail_requests(request_ids, f"the adapter could not be loaded: {reason}")

    async def _load_to_host(self, adapter_id: str) -> PackedLora:
        """Returns an adapter from host memory, reading its file if need be, and marks it the most recently used."""
        packed = self._packed.pop(adapter_id, None)
        if not packed:
            self._runner.check_lora_size(num_adapter_params(adapter_id))
            if self._file_cache:
                await self._fetch_file(self._file_cache, adapter_id)
            path = self._folder / adapter_file_name(adapter_id)
            try:
                headers = await asyncio.to_thread(open_adapter, path, adapter_id)
            except ShoalError:
                if self._file_cache:  # the damaged file is only a copy, so the next attempt can fetch it again
                    path.unlink(missing_ok=True)
                raise
            packed = await asyncio.to_thread(self._runner.model.lora_bank.pack, headers)
        self._packed[adapter_id] = packed
        return packed

    async def _fetch_file(self, file_cache: FileCache, adapter_id: str) -> None:
        """Copies an adapter's file from the store to this node, retrying for a while if the store does not answer."""
        start_time = time.monotonic()
        while True:
            try:
                await file_cache.fetch(adapter_file_name(adapter_id), (self._catalog.store.address,))
                return
            except OSError as error:
                if error.errno in LOCAL_DISK_ERRNOS or time.monotonic() - start_time > _FETCH_TIMEOUT_SECONDS:
                    raise make_fleet_error(
                        f"a node could not fetch the adapter: {str(error) or 'no answer'}", error
                    ) from None
            await asyncio.sleep(_FETCH_RETRY_SECONDS)

    def _trim_host_memory(self) -> None:
        """Drops idle adapters, those that are in no slot, from host memory.

        All that have left the catalog go, and then the least recently used while there are too many. The idle adapters
        may together take as many bytes as the device has for adapters.
        """
        in_slots = set(self._adapter_in_slot.values())
        live_ids = self._catalog.live_ids
        idle_ids = [adapter_id for adapter_id in self._packed if adapter_id not in in_slots]
        idle_bytes = sum(self._packed[adapter_id].block.nbytes for adapter_id in idle_ids)
        for adapter_id in sorted(idle_ids, key=lambda adapter_id: adapter_id in live_ids):
            over_limit = len(self._packed) > self._max_in_host_memory or idle_bytes > self._runner.lora_budget_bytes
            if over_limit or adapter_id not in live_ids:
                idle_bytes -= self._packed.pop(adapter_id).block.nbytes

    async def _prune_and_prefetch(self, file_cache: FileCache) -> None:
        """Removes outdated files from this node, and fetches all the catalog's so that requests need no controller.

        It starts again if the catalog has changed meanwhile.
        """
        while True:
            catalog = self._catalog
            with contextlib.suppress(OSError):
                await asyncio.to_thread(_prune_files, file_cache.folder, catalog.live_ids | catalog.retired)
                for adapter_id in catalog.live_ids:
                    await file_cache.fetch(adapter_file_name(adapter_id), (catalog.store.address,))
            if catalog is self._catalog:
                return


def _describe_error(error: Exception) -> str:
    return str(error) or "there is too little memory"  # a MemoryError has no message


def _prune_files(folder: Path, ids_to_keep: set[str]) -> None:
    """Removes the files of all other adapters, except those that were written recently."""
    for path in folder.iterdir():
        adapter_id = path.name.partition(".")[0]
        with contextlib.suppress(FileNotFoundError):
            if adapter_id not in ids_to_keep and time.time() - path.stat().st_mtime > _UNKNOWN_FILE_SECONDS:
                path.unlink()
