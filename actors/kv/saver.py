"""Has a lane's ranks store its pages, in the background. This is the leader's part.

No page is held for that. Each is copied, and the copy is used only if the page has not changed hands meanwhile. So a
slow store loses pages, and never delays a request.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Iterable

from shoal.actors.kv.messages import Copy, Save
from shoal.actors.kv.pages import PageServer
from shoal.engine.annex import in_annex
from shoal.engine.cache import PageCache
from shoal.engine.index import Spot
from shoal.engine.loop import EngineLoop

ENDANGERED = 0.25  # of the pool, that write-back keeps either blank or stored
PARTING_SECONDS = 10  # that a replica which is stopping goes on storing

_BATCH_BYTES = 128 << 20
_REST_SECONDS = 0.1  # between small batches, each of which takes the engine's thread a little time


class Saver:
    def __init__(self, engine: EngineLoop, pages: PageServer, page_bytes: list[int], write_back: bool) -> None:
        self._engine, self._pages, self._write_back = engine, pages, write_back
        # Of each pool's pages. The leader may have no layer in one, where other ranks have.
        self._sizes = [size or max(page_bytes) for size in page_bytes]
        self._unsaved: dict[bytes, None] = {}  # in the cache, the oldest first
        self._restored: set[bytes] = set()  # from the store, and about to be cached
        self._stirred, self._turn = asyncio.Event(), asyncio.Lock()
        self._task = asyncio.create_task(self._run())

    def note(self, changes: Iterable[tuple[bytes, bool]]) -> None:
        """From the cache's journal. It is called after each step, even with none."""
        for key, present in changes:
            if present and key not in self._restored:
                self._unsaved[key] = None
            else:
                self._unsaved.pop(key, None)
                self._restored.discard(key)
        if self._unsaved:
            self._stirred.set()

    def note_restored(self, keys: list[bytes]) -> None:
        """A key that then does not reach the cache is forgotten in time. It can cost one save."""
        self._restored = {*itertools.islice(self._restored, 1 << 16), *keys}

    async def finish(self) -> None:
        """Stores all that is cached."""
        self._write_back = False
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.shield(self._drain()), PARTING_SECONDS)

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

        def choose(cache: PageCache) -> tuple[PageCache, dict[bytes, Spot | None]]:
            endangered = (key for pool in cache.pools for key in pool.endangered(ENDANGERED) if key in self._unsaved)
            return cache, {key: _find(cache, key) for key in (self._batch(endangered) if self._write_back else oldest)}

        cache, chosen = await asyncio.wrap_future(self._engine.with_cache(choose))
        for key in chosen:
            self._unsaved.pop(key, None)
        for annex in (False, True):
            if spots := {key: spot for key, spot in chosen.items() if spot and in_annex(key) == annex}:
                await self._pages.ask_team(Copy(list(spots), [spot.page for spot in spots.values()]))
                await self._pages.ask_team(Save([key for key, spot in spots.items() if _find(cache, key) == spot]))
        return sum(self._sizes[in_annex(key)] for key in chosen) >= _BATCH_BYTES

    def _batch(self, keys: Iterable[bytes]) -> list[bytes]:
        batch, size = [], 0
        for key in keys:
            batch.append(key)
            if (size := size + self._sizes[in_annex(key)]) >= _BATCH_BYTES:
                break
        return batch


def _find(cache: PageCache, key: bytes) -> Spot | None:
    return cache.pools[in_annex(key)].find(key)
