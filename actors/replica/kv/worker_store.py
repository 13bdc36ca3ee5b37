"""Moves one rank's share of each KV page between its pool and its store."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable

from shoal.actors.policies.kv_loading import load_timeout_seconds
from shoal.actors.replica.kv.messages import (
    StoreCommand,
    StoreContains,
    StoreLoad,
    StoreLookup,
    StorePrefetch,
    StoreStage,
)
from shoal.configs.stores import KVStoreUrl
from shoal.engine.cache.hybrid import is_hybrid_key
from shoal.engine.cache.stores.format import PageData
from shoal.engine.cache.stores.store import TieredKVStore
from shoal.engine.worker.runner import ModelRunner

_READ_AHEAD_BATCHES = 3  # batches that are being read from the store while one is written to the pool


class WorkerKVStore:
    """Carries out the leader's store commands on one rank."""

    def __init__(self, urls: list[KVStoreUrl], runner: ModelRunner, host: str, warn: Callable[[str], None]) -> None:
        self._pools = runner.kv_memory.pools
        shard = runner.model.shard
        shard_id = repr((shard.layers, shard.kv_page_heads)).encode()
        page_bytes = [pool.page_bytes for pool in runner.kv_memory.pools]
        self.store = TieredKVStore(urls, shard_id, page_bytes, runner.backend.dtype.itemsize, host, warn)
        self._staged_pages: dict[bytes, PageData | None] = {}
        self._prefetches: dict[bytes, asyncio.Task[None]] = {}  # by their last keys
        self._prefetch_lock = asyncio.Lock()  # prefetches run one at a time, to leave threads for the loads

    async def execute(self, command: StoreCommand) -> object:
        """Runs a command and returns its reply. Raises OSError if the pool is asleep or the time runs out."""
        if isinstance(command, StoreLookup):
            return await asyncio.wait_for(
                self.store.look_up(command.keys, command.num_cached_pages), command.timeout_seconds
            )
        if isinstance(command, StoreContains):
            return await asyncio.wait_for(self.store.has(command.keys), command.timeout_seconds)
        if isinstance(command, StoreLoad):
            return await self._load(command)
        if isinstance(command, StorePrefetch):
            if command.keys[-1] not in self._prefetches:
                self._prefetches[command.keys[-1]] = task = asyncio.create_task(self._prefetch(command.keys))
                task.add_done_callback(lambda _: self._prefetches.pop(command.keys[-1]))
        elif isinstance(command, StoreStage):
            self._staged_pages = {}  # frees the previous copies first, and leaves none if the read fails
            self._staged_pages = dict(
                zip(command.keys, await asyncio.to_thread(self._read_pages, command), strict=True)
            )
        else:
            await self._save_staged(command.keys)
        return None

    async def _save_staged(self, keys: list[bytes]) -> None:
        """Stores the staged pages with those keys, and discards all the staged pages.

        A page that is not finite is left out. It may be this machine's fault, and would spoil its prefix for all.
        """
        pages = {}
        for key in keys:
            page = self._staged_pages.get(key)
            if page is not None:
                pages[key] = page
        self._staged_pages = {}
        await self.store.save(list(pages), list(pages.values()))

    def _read_pages(self, command: StoreStage) -> list[memoryview | None]:
        pool = self._pools[is_hybrid_key(command.keys[0])]
        pool.synchronize()
        return pool.read_pages(command.pages)

    async def _prefetch(self, keys: list[bytes]) -> None:
        async with self._prefetch_lock:
            await self.store.prefetch(keys)

    async def _load(self, command: StoreLoad) -> int:
        """Fills the command's pages from the store until its time runs out, and returns how many it filled.

        Only verified pages reach the pool, and only from here, so a tier's thread that timed out cannot write to it
        later.
        """
        if overtaken := self._prefetches.get(command.keys[-1]):
            overtaken.cancel()
        pool = self._pools[is_hybrid_key(command.keys[0])]
        batch_size = self.store.pages_per_batch(command.keys)
        start_time = asyncio.get_running_loop().time()
        num_filled = 0
        starts = range(0, len(command.keys), batch_size)
        upcoming = (asyncio.create_task(self.store.load(command.keys[start : start + batch_size])) for start in starts)
        loads = deque(itertools.islice(upcoming, _READ_AHEAD_BATCHES))
        try:
            for stop in (min(start + batch_size, len(command.keys)) for start in starts):
                async with asyncio.timeout_at(start_time + load_timeout_seconds(stop, command.compute_seconds)):
                    data = await loads.popleft()
                loads.extend(itertools.islice(upcoming, 1))
                if data:
                    await asyncio.to_thread(pool.write_pages, command.pages[num_filled : num_filled + len(data)], data)
                num_filled += len(data)
                if num_filled < stop:
                    break
        except TimeoutError:
            pass  # what has come is still of use
        finally:
            for load in loads:
                load.cancel()
        await asyncio.to_thread(pool.synchronize)
        return num_filled
