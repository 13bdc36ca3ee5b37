"""Has a lane's ranks store its pages, in the background. This is the leader's part.

No page is held for that. Each is copied, and the copy is used only if the page has not changed hands meanwhile. So a
slow store loses pages, and never delays a request.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Iterable

from shoal.actors.replica.kv.messages import StoreSave, StoreStage
from shoal.actors.replica.kv.page_server import KVPageServer
from shoal.engine.cache.allocator import PageVersion
from shoal.engine.cache.hybrid import is_hybrid_key
from shoal.engine.cache.manager import KVCacheManager
from shoal.engine.loop import EngineLoop

WRITE_BACK_FRACTION = 0.25  # of the pool, that write-back keeps either blank or stored
SHUTDOWN_FLUSH_SECONDS = 10  # that a replica which is stopping goes on storing

_BATCH_BYTES = 128 << 20
_REST_SECONDS = 0.1  # between small batches, each of which takes the engine's thread a little time


class KVOffloader:
    def __init__(self, engine: EngineLoop, pages: KVPageServer, page_bytes: list[int], write_back: bool) -> None:
        self._engine, self._pages, self._write_back = engine, pages, write_back
        # Of each pool's pages. The leader may have no layer in one, where other ranks have.
        self._sizes = [size or max(page_bytes) for size in page_bytes]
        self._unsaved: dict[bytes, None] = {}  # in the cache, the oldest first
        self._restored: set[bytes] = set()  # from the store, and about to be cached
        self._stirred, self._turn = asyncio.Event(), asyncio.Lock()
        self._task = asyncio.create_task(self._run())

    def on_cache_events(self, changes: Iterable[tuple[bytes, bool]]) -> None:
        """From the cache's journal. It is called after each step, even with none."""
        for key, present in changes:
            if present and key not in self._restored:
                self._unsaved[key] = None
            else:
                self._unsaved.pop(key, None)
                self._restored.discard(key)
        if self._unsaved:
            self._stirred.set()

    def on_pages_loaded(self, keys: list[bytes]) -> None:
        """A key that then does not reach the cache is forgotten in time. It can cost one save."""
        self._restored = {*itertools.islice(self._restored, 1 << 16), *keys}

    async def flush(self) -> None:
        """Stores all that is cached."""
        self._write_back = False
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.shield(self._drain()), SHUTDOWN_FLUSH_SECONDS)

    def stop(self) -> None:
        self._task.cancel()

    async def _run(self) -> None:
        while await self._stirred.wait():
            self._stirred.clear()
            await self._drain()
            await asyncio.sleep(_REST_SECONDS)

    async def _drain(self) -> None:
        async with self._turn:
            while self._unsaved and await self._save_batch():
                pass

    async def _save_batch(self) -> bool:
        """Whether it was a full one."""
        oldest = self._batch(self._unsaved)

        def choose(cache: KVCacheManager) -> tuple[KVCacheManager, dict[bytes, PageVersion | None]]:
            endangered = (
                key
                for pool in cache.allocators
                for key in pool.next_keys_to_evict(WRITE_BACK_FRACTION)
                if key in self._unsaved
            )
            return cache, {key: _find(cache, key) for key in (self._batch(endangered) if self._write_back else oldest)}

        cache, chosen = await asyncio.wrap_future(self._engine.call_with_cache(choose))
        for key in chosen:
            self._unsaved.pop(key, None)
        for annex in (False, True):
            if spots := {key: spot for key, spot in chosen.items() if spot and is_hybrid_key(key) == annex}:
                await self._pages.run_on_workers(StoreStage(list(spots), [spot.page for spot in spots.values()]))
                await self._pages.run_on_workers(
                    StoreSave([key for key, spot in spots.items() if _find(cache, key) == spot])
                )
        return sum(self._sizes[is_hybrid_key(key)] for key in chosen) >= _BATCH_BYTES

    def _batch(self, keys: Iterable[bytes]) -> list[bytes]:
        batch, size = [], 0
        for key in keys:
            batch.append(key)
            if (size := size + self._sizes[is_hybrid_key(key)]) >= _BATCH_BYTES:
                break
        return batch


def _find(cache: KVCacheManager, key: bytes) -> PageVersion | None:
    return cache.allocators[is_hybrid_key(key)].lookup(key)
