"""One rank's part of each page, between its pool and its store."""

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

_AHEAD = 3  # runs that are being read while one is written to the pool


class WorkerKVStore:
    def __init__(self, urls: list[KVStoreUrl], runner: ModelRunner, host: str, warn: Callable[[str], None]) -> None:
        self._pools, shard = runner.kv_memory.pools, runner.model.shard
        share = repr((shard.layers, shard.kv_heads)).encode()
        sizes = [pool.page_bytes for pool in runner.kv_memory.pools]
        self.store = TieredKVStore(urls, share, sizes, runner.backend.dtype.itemsize, host, warn)
        self._copies: dict[bytes, PageData | None] = {}
        self._prefetches: dict[bytes, asyncio.Task[None]] = {}  # by their last keys
        self._one_prefetch = asyncio.Lock()  # so that they leave threads for the loads

    async def execute(self, order: StoreCommand) -> object:
        """Raises OSError if the pool is asleep, or the time is up."""
        if isinstance(order, StoreLookup):
            return await asyncio.wait_for(self.store.look_up(order.keys, order.num_cached_pages), order.timeout_seconds)
        if isinstance(order, StoreContains):
            return await asyncio.wait_for(self.store.has(order.keys), order.timeout_seconds)
        if isinstance(order, StoreLoad):
            return await self._restore(order)
        if isinstance(order, StorePrefetch):
            if order.keys[-1] not in self._prefetches:
                self._prefetches[order.keys[-1]] = task = asyncio.create_task(self._prefetch(order.keys))
                task.add_done_callback(lambda _: self._prefetches.pop(order.keys[-1]))
        elif isinstance(order, StoreStage):
            self._copies = {}
            self._copies = dict(zip(order.keys, await asyncio.to_thread(self._copy, order), strict=True))
        else:
            # One that is not finite may be this machine's fault, and would spoil its prefix for the whole fleet.
            sound, self._copies = {key: page for key in order.keys if (page := self._copies.get(key)) is not None}, {}
            await self.store.save(list(sound), list(sound.values()))
        return None

    def _copy(self, order: StoreStage) -> list[memoryview | None]:
        (pool := self._pools[is_hybrid_key(order.keys[0])]).synchronize()
        return pool.read_pages(order.pages)

    async def _prefetch(self, keys: list[bytes]) -> None:
        async with self._one_prefetch:
            await self.store.prefetch(keys)

    async def _restore(self, order: StoreLoad) -> int:
        """Only pages that have been verified reach the pool, and only from here: a tier's thread that is given up
        on cannot write to it later."""
        if overtaken := self._prefetches.get(order.keys[-1]):
            overtaken.cancel()
        pool = self._pools[is_hybrid_key(order.keys[0])]
        size, began, filled = self.store.pages_per_batch(order.keys), asyncio.get_running_loop().time(), 0
        starts = range(0, len(order.keys), size)
        later = (asyncio.create_task(self.store.load(order.keys[start : start + size])) for start in starts)
        loads = deque(itertools.islice(later, _AHEAD))
        try:
            for stop in (min(start + size, len(order.keys)) for start in starts):
                async with asyncio.timeout_at(began + load_timeout_seconds(stop, order.compute_seconds)):
                    data = await loads.popleft()
                loads.extend(itertools.islice(later, 1))
                if data:
                    await asyncio.to_thread(pool.write_pages, order.pages[filled : filled + len(data)], data)
                if (filled := filled + len(data)) < stop:
                    break
        except TimeoutError:
            pass  # what has come is still of use
        finally:
            for load in loads:
                load.cancel()
        await asyncio.to_thread(pool.synchronize)
        return filled
