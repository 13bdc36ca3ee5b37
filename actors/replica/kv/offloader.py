"""Saves an engine's KV pages to its stores in the background. This is the leader's part, which directs the ranks.

With `--kv-store-write through`, each full page of a prompt or an output is saved. With `back`, pages are saved as they
near eviction.

No page is pinned for this. Each is copied, and the copy is used only if the page was not reused meanwhile. So a slow
store loses pages, and never delays a request.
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

WRITE_BACK_FRACTION = 0.25  # write-back keeps this share of the pool either blank or saved
SHUTDOWN_FLUSH_SECONDS = 10  # how long a replica that is stopping goes on saving

_BATCH_BYTES = 128 << 20
_PAUSE_SECONDS = 0.1  # the pause between small batches, each of which takes the engine's thread a little time


class KVOffloader:
    """Follows the prefix cache's events, and has every rank save the pages that are not yet stored."""

    def __init__(
        self, engine_loop: EngineLoop, page_server: KVPageServer, page_bytes: list[int], write_back: bool
    ) -> None:
        self._engine_loop = engine_loop
        self._page_server = page_server
        self._write_back = write_back
        # The size of a page in each pool. The leader may have no layer in a pool in which other ranks have some.
        self._page_bytes = [size or max(page_bytes) for size in page_bytes]
        self._unsaved: dict[bytes, None] = {}  # cached keys that are not stored, the oldest first
        self._loaded: set[bytes] = set()  # keys that came from the store, and are about to be cached
        self._has_unsaved = asyncio.Event()
        self._save_lock = asyncio.Lock()
        self._task = asyncio.create_task(self._run())

    def on_cache_events(self, changes: Iterable[tuple[bytes, bool]]) -> None:
        """Records the keys that entered (True) or left the cache. It is called after each step, even with none."""
        for key, is_cached in changes:
            if is_cached and key not in self._loaded:
                self._unsaved[key] = None
            else:
                self._unsaved.pop(key, None)
                self._loaded.discard(key)
        if self._unsaved:
            self._has_unsaved.set()

    def on_pages_loaded(self, keys: list[bytes]) -> None:
        """Records that these pages came from the store, so that they are not saved again.

        The record is bounded, since a key may never reach the cache. Forgetting one costs at most one needless save.
        """
        self._loaded = {*itertools.islice(self._loaded, 1 << 16), *keys}

    async def flush(self) -> None:
        """Saves all that is cached, for at most `SHUTDOWN_FLUSH_SECONDS`."""
        self._write_back = False
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.shield(self._drain()), SHUTDOWN_FLUSH_SECONDS)

    def stop(self) -> None:
        self._task.cancel()

    async def _run(self) -> None:
        while await self._has_unsaved.wait():
            self._has_unsaved.clear()
            await self._drain()
            await asyncio.sleep(_PAUSE_SECONDS)

    async def _drain(self) -> None:
        async with self._save_lock:
            while self._unsaved and await self._save_batch():
                pass

    async def _save_batch(self) -> bool:
        """Saves one batch of pages, and returns whether it was full, so that more may be waiting."""
        oldest = self._first_batch(self._unsaved)

        def choose(cache: KVCacheManager) -> tuple[KVCacheManager, dict[bytes, PageVersion | None]]:
            keys = oldest
            if self._write_back:
                keys = self._first_batch(
                    key
                    for allocator in cache.allocators
                    for key in allocator.next_keys_to_evict(WRITE_BACK_FRACTION)
                    if key in self._unsaved
                )
            return cache, {key: _lookup(cache, key) for key in keys}

        cache, chosen = await asyncio.wrap_future(self._engine_loop.call_with_cache(choose))
        for key in chosen:
            self._unsaved.pop(key, None)
        for is_hybrid in (False, True):
            versions = {key: version for key, version in chosen.items() if version and is_hybrid_key(key) == is_hybrid}
            if not versions:
                continue
            pages = [version.page for version in versions.values()]
            await self._page_server.run_on_workers(StoreStage(list(versions), pages))
            unchanged = [key for key, version in versions.items() if _lookup(cache, key) == version]
            await self._page_server.run_on_workers(StoreSave(unchanged))
        return sum(self._page_bytes[is_hybrid_key(key)] for key in chosen) >= _BATCH_BYTES

    def _first_batch(self, keys: Iterable[bytes]) -> list[bytes]:
        """Returns the leading keys whose pages fill one batch."""
        batch = []
        size = 0
        for key in keys:
            batch.append(key)
            size += self._page_bytes[is_hybrid_key(key)]
            if size >= _BATCH_BYTES:
                break
        return batch


def _lookup(cache: KVCacheManager, key: bytes) -> PageVersion | None:
    return cache.allocators[is_hybrid_key(key)].lookup(key)
