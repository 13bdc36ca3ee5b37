"""Loads the KV pages that an engine's requests would otherwise compute, from another replica and from the store.

This is the leader's part. Each rank keeps its share of a page, so a hit ends at the first page that any rank lacks or
finds damaged. The store is asked as a request arrives, and prefetches while the request waits for room. Requests that
need the same pages wait for one load and take no room. A preempted request loads its pages again. Copies from another
replica have the same time limits as loads from the store.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from shoal.actors.policies.kv_loading import (
    MAX_LOOKUP_SECONDS,
    load_timeout_seconds,
    lookup_timeout_seconds,
    num_pages_to_load,
)
from shoal.actors.protocol import engine_messages
from shoal.actors.replica.kv.messages import PinPages, StoreContains, StoreLoad, StoreLookup, StorePrefetch
from shoal.actors.replica.kv.offloader import KVOffloader
from shoal.actors.replica.kv.page_server import KVPageServer
from shoal.actors.replica.kv.peer_fetcher import PeerKVFetcher
from shoal.engine.background_tasks import BackgroundTasks
from shoal.engine.cache.hybrid import HybridCache, hybrid_key, longest_resumable_prefix
from shoal.engine.cache.keys import page_keys
from shoal.engine.cache.loads import KVLoadRequest
from shoal.engine.cache.manager import KVCacheManager
from shoal.engine.engine import Engine
from shoal.engine.loop import EngineLoop
from shoal.engine.request import Request
from shoal.engine.sequence_parts import ExternalMatch

_PREFETCH_DELAY_SECONDS = 0.02  # a request that has waited this long for room has its pages prefetched


@dataclass(eq=False, kw_only=True)
class _LoaderMatch(ExternalMatch):
    """An `ExternalMatch`, with where its pages are to come from."""

    num_stored_pages: int = 0  # leading pages, up to the last that is worth loading from the store
    kv_source: engine_messages.KVSource | None  # another engine that has the prefix cached
    on_fetched: Callable[[int], object]  # called with the bytes that came from that engine
    load_started: bool = False


class KVLoader:
    """Looks up arriving requests' prefixes, and carries out the loads that the engine's `KVLoadTracker` starts."""

    def __init__(
        self,
        engine_loop: EngineLoop,
        page_server: KVPageServer,
        peer_fetcher: PeerKVFetcher,
        offloader: KVOffloader | None,
    ) -> None:
        self._engine_loop = engine_loop
        self._page_server = page_server
        self._peer_fetcher = peer_fetcher
        self._offloader = offloader
        self._tasks = BackgroundTasks()

    async def attach(self) -> None:
        """Makes the engine start its loads through this loader."""
        call_soon = asyncio.get_running_loop().call_soon_threadsafe

        def start_load(load: KVLoadRequest) -> None:
            call_soon(lambda: self._tasks.start(self._load(load)))

        def attach(engine: Engine) -> Engine:
            engine.kv_loads.start_load = start_load
            return engine

        # The engine belongs to its own thread, so this class only reads from it.
        self._engine = await asyncio.wrap_future(self._engine_loop.call_with_engine(attach))

    def match_requests(
        self,
        requests: list[Request],
        source: engine_messages.KVSource | None = None,
        on_fetched: Callable[[int], object] = lambda _: 0,
    ) -> dict[str, ExternalMatch]:
        """Returns what can be loaded for each request, by id. The store is asked while the engine finishes its step.

        `source` is an engine that has the first request's prompt cached, and `on_fetched` is called with the bytes that
        come from it.
        """
        matches: dict[str, ExternalMatch] = {}
        by_tokens: dict[tuple[int, ...], _LoaderMatch] = {}  # requests with the same tokens share a match
        for request in requests:
            kv_source = source if request.prompt is requests[0].prompt else None
            if not (self._offloader or kv_source):
                continue
            tokens = (id(request.prompt), *request.output)
            if tokens not in by_tokens:
                num_pages = kv_source.num_pages if kv_source else 0
                match = _LoaderMatch(bool(self._offloader), num_pages, kv_source=kv_source, on_fetched=on_fetched)
                by_tokens[tokens] = match
                if self._offloader:
                    self._start_lookup(match, request)
            matches[request.id] = by_tokens[tokens]
        return matches

    def _start_lookup(self, match: _LoaderMatch, request: Request) -> None:
        """Starts to look the request up in the store. The request waits for that, unless it is all cached here."""
        runner = self._engine.runner
        cache = self._engine.cache
        if keys := page_keys(runner.model_hash, request, cache.page_size):
            num_cached = next((index for index, key in enumerate(keys) if not cache.lookup(key)), len(keys))
            match.is_resolved = cache.num_resumable_pages(keys, num_cached) == len(keys)
            self._tasks.start(self._resolve(match, keys, num_cached))

    async def _resolve(self, match: _LoaderMatch, keys: list[bytes], num_cached: int) -> None:
        """Completes the match from the store's reply, and prefetches its pages if their load does not start soon."""
        try:
            match.num_stored_pages = await self._look_up(keys, num_cached)
            match.num_pages = max(match.num_pages, match.num_stored_pages)
        finally:
            match.is_resolved = True
            self._engine_loop.wake()
        if match.num_stored_pages > num_cached:
            await asyncio.sleep(_PREFETCH_DELAY_SECONDS)
            if not match.load_started:
                await self._page_server.run_on_workers(StorePrefetch(keys[num_cached : match.num_stored_pages]))

    async def _look_up(self, keys: list[bytes], num_cached: int) -> int:
        """Returns how many leading pages need no computing, counting those that are worth loading from the store."""
        compute_seconds = self._engine.kv_loads.compute_seconds_per_page
        num_uncached = len(keys) - self._engine.cache.num_resumable_pages(keys, num_cached)
        # If every page is cached, no request is waiting for the reply.
        timeout = lookup_timeout_seconds(num_uncached, compute_seconds) if num_uncached else MAX_LOOKUP_SECONDS
        replies = await self._page_server.run_on_workers(StoreLookup(keys, num_cached, timeout))
        if None in replies or not self._offloader:
            return num_cached
        unsaved = sorted({index for _, lacking in replies for index in lacking})
        self._offloader.on_cache_events((keys[index], True) for index in unsaved)
        costs = [max(page) for page in zip(*(rank_costs for rank_costs, _ in replies), strict=False)]
        count = num_cached + num_pages_to_load(costs, compute_seconds)
        hybrid = self._engine.cache.hybrid
        return await self._look_up_hybrid(hybrid, keys[:count], timeout) if hybrid else count

    async def _look_up_hybrid(self, hybrid: HybridCache, keys: list[bytes], seconds: float) -> int:
        """Returns the longest prefix of `keys`, in pages, whose hybrid pages are cached here or stored by every
        rank.
        """
        hybrid_keys = [hybrid_key(key) for key in keys]
        replies = await self._page_server.run_on_workers(StoreContains(hybrid_keys, seconds))
        if None in replies or not self._offloader:
            return 0
        stored = dict(zip(hybrid_keys, map(all, zip(*replies, strict=True)), strict=True))
        self._offloader.on_cache_events(
            (key, True)
            for key in hybrid.resume_keys(keys, hybrid.num_resumable_pages(keys, len(keys)))
            if not stored[key]
        )
        return longest_resumable_prefix(
            lambda index: stored[hybrid_keys[index]] or hybrid.lookup(hybrid_keys[index]),
            len(hybrid_keys),
            hybrid.num_resume_pages,
        )

    async def _load(self, load: KVLoadRequest) -> None:
        """Fills a load's pages, first from another engine and then from the store, and always reports back."""
        match = load.external_match
        num_filled = 0
        assert isinstance(match, _LoaderMatch)
        match.load_started = True
        try:
            if load.needs_lookup:
                num_stored = await self._look_up(load.keys, load.first_page_index)
                source = None
            else:
                num_stored = match.num_stored_pages
                source = match.kv_source
            if source and source.num_pages > max(num_stored, load.first_page_index) and load.pages:
                num_filled = await self._fetch_from_peer(load, match, source)
            if keys := load.keys[load.first_page_index + num_filled : num_stored]:
                num_filled += await self._load_from_store(keys, load.pages[num_filled : num_filled + len(keys)])
            if hybrid := self._engine.cache.hybrid:
                await self._load_hybrid(hybrid, load.keys[: load.first_page_index + num_filled], match, source)
        except OSError:
            pass  # the pool has gone to sleep
        finally:
            self._engine_loop.call_with_engine(lambda engine: engine.kv_loads.finish_load(load, num_filled))

    async def _fetch_from_peer(self, load: KVLoadRequest, match: _LoaderMatch, source: engine_messages.KVSource) -> int:
        """Copies the load's pages from another engine, and returns how many leading ones it filled."""
        compute_seconds = self._engine.kv_loads.compute_seconds_per_page
        num_filled, num_bytes = await self._peer_fetcher.fill_pages(
            PinPages(load.keys, source.engine.model_hash),
            load.pages,
            source.engine,
            lookup_timeout_seconds(len(load.pages), compute_seconds),
            load_timeout_seconds(len(load.pages), compute_seconds),
        )
        match.on_fetched(num_bytes)
        return num_filled

    async def _load_hybrid(
        self, hybrid: HybridCache, keys: list[bytes], match: _LoaderMatch, source: engine_messages.KVSource | None
    ) -> None:
        """Loads the hybrid pages that it takes to resume as late as possible in a prefix whose other pages are here."""
        num_uncached = len(keys) - hybrid.num_resumable_pages(keys, len(keys))
        compute_seconds = self._engine.kv_loads.compute_seconds_per_page
        lookup_timeout = lookup_timeout_seconds(num_uncached, compute_seconds)
        if source:
            pin = PinPages(keys, source.engine.model_hash)
            load_timeout = load_timeout_seconds(num_uncached, compute_seconds)
            num_bytes = await self._peer_fetcher.fetch_hybrid_pages(
                pin, keys, source.engine, lookup_timeout, load_timeout
            )
            match.on_fetched(num_bytes)
        if not self._offloader:
            return
        num_resumable = await self._look_up_hybrid(hybrid, keys, lookup_timeout)

        def reserve(_: KVCacheManager) -> tuple[list[int], list[bytes], list[int]]:
            """Pins the needed pages that are cached, and allocates pages for the missing keys."""
            if num_resumable <= hybrid.num_resumable_pages(keys, len(keys)):
                return [], [], []
            needed = hybrid.resume_keys(keys, num_resumable)
            missing = [key for key in needed if not hybrid.lookup(key)]
            pinned = [page for key in needed for page in hybrid.pin_prefix([key])]
            return pinned, missing, hybrid.allocate_for_transfer(len(missing))

        pinned, missing, blank = await asyncio.wrap_future(self._engine_loop.call_with_cache(reserve))
        filled: list[tuple[bytes, int]] = []
        try:
            if blank:
                num_filled = await self._load_from_store(missing, blank, num_uncached / len(blank))
                filled = list(zip(missing[:num_filled], blank, strict=False))
        finally:
            self._engine_loop.call_with_cache(lambda _: hybrid.unpin(pinned + blank, filled))

    async def _load_from_store(self, keys: list[bytes], pages: list[int], pages_saved_each: float = 1) -> int:
        """Has every rank fill the pages from its store, and returns how many leading ones all of them filled.

        Each page saves the computing of `pages_saved_each` pages, which sets the time limit.
        """
        # The pages' last owners must have finished writing to them, on every rank.
        await asyncio.to_thread(self._engine.runner.kv_memory.synchronize)
        seconds = self._engine.kv_loads.compute_seconds_per_page
        counts = await self._page_server.run_on_workers(StoreLoad(keys, pages, seconds and seconds * pages_saved_each))
        count: int = min(rank_count or 0 for rank_count in counts)
        if self._offloader:
            self._offloader.on_pages_loaded(keys[:count])
        return count
