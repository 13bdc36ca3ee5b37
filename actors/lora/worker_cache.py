"""One rank's adapters: as files on its node, packed in host memory, and in the slots of its device."""

import asyncio
import contextlib
import time
from collections import OrderedDict
from pathlib import Path
from typing import Any

from shoal.actors.protocol.lora_messages import LoraCatalog
from shoal.actors.replica.engine_server import EngineServer
from shoal.actors.storage.files import LOCAL_DISK_ERRNOS, FileCache, claim_file_cache
from shoal.configs.engine import EngineConfig
from shoal.configs.errors import ShoalError, make_fleet_error
from shoal.engine.lora import LoraSlotUsage
from shoal.models.lora.bank import PackedLora
from shoal.models.lora.file import adapter_file_name, num_adapter_params, open_adapter

_FETCH_SECONDS = 20  # long enough for a controller to restart
_UNKNOWN_SECONDS = 60  # that a node keeps a file which another replica there may know more of
_FAILURES = (ShoalError, MemoryError, OSError, RuntimeError)  # the last is torch's, when memory is full


class WorkerLoraCache:
    """A method that can fail gives the reason, or None."""

    def __init__(self, config: EngineConfig, server: EngineServer, scratch: Path) -> None:
        """`scratch` is for the node's copies, if it cannot see the store."""
        self._server, self._scratch, self._runner = server, scratch, server.engine_loop.started.result()
        self._most = 2 * config.max_loras if config.max_cpu_loras is None else config.max_cpu_loras
        self._packed = OrderedDict[str, PackedLora]()  # the least recently used first
        self._seated: dict[int, str] = {}
        self._depot: FileCache | None = None
        self._tending: asyncio.Task[None] | None = None
        self._news, loop = asyncio.Event(), asyncio.get_running_loop()
        server.engine_loop.lora_slots.on_change = lambda: loop.call_soon_threadsafe(self._news.set)

    async def call(self, method: str, *arguments: object) -> Any:
        return await getattr(self, method)(*arguments)

    async def memory_budget(self) -> tuple[int, int]:
        """The bytes for adapters, and those of one number."""
        return self._runner.lora_budget_bytes, self._runner.backend.dtype.itemsize

    async def apply_catalog(self, catalog: LoraCatalog) -> str | None:
        self._catalog, self._folder = catalog, Path(catalog.store.folder)
        try:
            if not catalog.store.is_local:
                self._folder = catalog.store.cache_folder_under(self._scratch)
                self._depot = self._depot or await asyncio.to_thread(claim_file_cache, self._folder)
                if not self._tending or self._tending.done():
                    self._tending = asyncio.create_task(self._tend(self._depot))
            for adapter in catalog.incoming:
                await self._read(adapter)
        except _FAILURES as error:
            return _explain(error)
        finally:
            self._trim()
        return None

    async def set_slot(self, slot: int, adapter: str | None) -> str | None:
        try:
            packed = await self._read(adapter) if adapter else None
            await asyncio.to_thread(self._runner.model.lora_bank.set_slot, slot, packed)
        except _FAILURES as error:
            return _explain(error)
        if (before := self._seated.pop(slot, "")) in self._packed:
            self._packed.move_to_end(before)
        self._seated |= {slot: adapter} if adapter else {}
        self._trim()
        return None

    # For a lane's leader

    async def wait_for_demand_change(self) -> None:
        """Returns when its needs may have changed."""
        await self._news.wait()
        self._news.clear()

    async def publish_slots(self, slots: dict[str, int]) -> LoraSlotUsage:
        return self._server.publish_lora_slots(slots)

    async def fail_requests(self, adapter: str, why: str) -> None:
        self._server.fail_requests(
            self._server.engine_loop.lora_slots.reject_waiting(adapter), f"the adapter could not be loaded: {why}"
        )

    async def _read(self, adapter: str) -> PackedLora:
        if not (packed := self._packed.pop(adapter, None)):
            self._runner.check_lora_size(num_adapter_params(adapter))
            await self._fetch(adapter)
            path = self._folder / adapter_file_name(adapter)
            try:
                headers = await asyncio.to_thread(open_adapter, path, adapter)
            except ShoalError:
                if self._depot:  # a copy, which can be fetched again
                    path.unlink(missing_ok=True)
                raise
            packed = await asyncio.to_thread(self._runner.model.lora_bank.pack, headers)
        self._packed[adapter] = packed
        return packed

    async def _fetch(self, adapter: str) -> None:
        began = time.monotonic()
        while self._depot:
            try:
                return await self._depot.fetch(adapter_file_name(adapter), (self._catalog.store.address,))
            except OSError as error:
                if error.errno in LOCAL_DISK_ERRNOS or time.monotonic() - began > _FETCH_SECONDS:
                    raise make_fleet_error(f"a node could not fetch the adapter: {str(error) or 'no answer'}") from None
            await asyncio.sleep(0.5)
        return None

    def _trim(self) -> None:
        """Those that are in no slot may take as many bytes again as the device has for adapters."""
        seated, live = set(self._seated.values()), self._catalog.live_ids
        idle = [adapter for adapter in self._packed if adapter not in seated]
        size = sum(self._packed[adapter].block.nbytes for adapter in idle)
        for adapter in sorted(idle, key=live.__contains__):
            if adapter not in live or len(self._packed) > self._most or size > self._runner.lora_budget_bytes:
                size -= self._packed.pop(adapter).block.nbytes

    async def _tend(self, depot: FileCache) -> None:
        """Fetches all the files ahead, so that requests do not need the controller; and clears away."""
        done = None
        while (catalog := self._catalog) is not done:
            with contextlib.suppress(OSError):
                await asyncio.to_thread(_prune, depot.folder, catalog.live_ids | catalog.retired)
                for adapter in catalog.live_ids:
                    await depot.fetch(adapter_file_name(adapter), (catalog.store.address,))
            done = catalog


def _explain(error: Exception) -> str:
    return str(error) or "there is too little memory"


def _prune(folder: Path, kept: set[str]) -> None:
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):
            if path.name.partition(".")[0] not in kept and time.time() - path.stat().st_mtime > _UNKNOWN_SECONDS:
                path.unlink()
