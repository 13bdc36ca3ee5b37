"""Brings the pages that a lane's requests would otherwise compute, from a donor and from the store. This is the
leader's part: the ranks have a page only if each has its share of it."""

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
from shoal.engine.sequence import ExternalMatch

_WAITING_SECONDS = 0.02  # after which a request that has no room yet has its pages prefetched


@dataclass(eq=False, kw_only=True)
class _LoaderMatch(ExternalMatch):
    num_stored_pages: int = 0  # leading pages, up to the last that is worth loading from the store
    kv_source: engine_messages.KVSource | None
    on_fetched: Callable[[int], object]
    load_started: bool = False


class KVLoader:
    def __init__(self, loop: EngineLoop, pages: KVPageServer, peers: PeerKVFetcher, saver: KVOffloader | None) -> None:
        self._loop, self._pages, self._peers, self._saver = loop, pages, peers, saver
        self._tasks = BackgroundTasks()

    async def attach(self) -> None:
        soon = asyncio.get_running_loop().call_soon_threadsafe

        def bring(load: KVLoadRequest) -> None:
            soon(lambda: self._tasks.start(self._bring(load)))

        def attach(engine: Engine) -> Engine:
            engine.kv_loads.start_load = bring
            return engine

        self._engine = await asyncio.wrap_future(self._loop.call_with_engine(attach))  # only to be read, from here

    def match_requests(
        self,
        requests: list[Request],
        donor: engine_messages.KVSource | None = None,
        fetched: Callable[[int], object] = lambda _: 0,
    ) -> dict[str, ExternalMatch]:
        """By request. The store is asked while the engine finishes its step. `fetched` is told of the donor's bytes."""
        claims: dict[str, ExternalMatch] = {}
        alike: dict[tuple[int, ...], _LoaderMatch] = {}
        for request in requests:
            own_donor = donor if request.prompt is requests[0].prompt else None
            if not (self._saver or own_donor):
                continue
            if (tokens := (id(request.prompt), *request.output)) not in alike:
                pages = own_donor.num_pages if own_donor else 0
                alike[tokens] = _LoaderMatch(bool(self._saver), pages, kv_source=own_donor, on_fetched=fetched)
                if self._saver:
                    self._look_for(alike[tokens], request)
            claims[request.id] = alike[tokens]
        return claims

    def _look_for(self, claim: _LoaderMatch, request: Request) -> None:
        runner, cache = self._engine.runner, self._engine.cache
        if keys := page_keys(runner.model_hash, request, cache.page_size):
            held = next((number for number, key in enumerate(keys) if not cache.lookup(key)), len(keys))
            claim.is_resolved = cache.num_resumable_pages(keys, held) == len(keys)
            self._tasks.start(self._settle(claim, keys, held))

    async def _settle(self, claim: _LoaderMatch, keys: list[bytes], held: int) -> None:
        try:
            claim.num_stored_pages = await self._look_up(keys, held)
            claim.num_pages = max(claim.num_pages, claim.num_stored_pages)
        finally:
            claim.is_resolved = True
            self._loop.wake()
        if claim.num_stored_pages > held:
            await asyncio.sleep(_WAITING_SECONDS)
            if not claim.load_started:
                await self._pages.run_on_workers(StorePrefetch(keys[held : claim.num_stored_pages]))

    async def _look_up(self, keys: list[bytes], held: int) -> int:
        """The leading pages that need no computing, if the store gives what it has."""
        compute, unspared = (
            self._engine.kv_loads.compute_seconds_per_page,
            len(keys) - self._engine.cache.num_resumable_pages(keys, held),
        )
        seconds = lookup_timeout_seconds(unspared, compute) if unspared else MAX_LOOKUP_SECONDS  # nobody waits
        answers = await self._pages.run_on_workers(StoreLookup(keys, held, seconds))
        if None in answers or not self._saver:
            return held
        self._saver.on_cache_events(
            (keys[number], True) for number in sorted({n for _, lacking in answers for n in lacking})
        )
        costs = [max(page) for page in zip(*(own for own, _ in answers), strict=False)]
        count = held + num_pages_to_load(costs, compute)
        annex = self._engine.cache.hybrid
        return await self._look_up_annex(annex, keys[:count], seconds) if annex else count

    async def _look_up_annex(self, annex: HybridCache, keys: list[bytes], seconds: float) -> int:
        own = [hybrid_key(key) for key in keys]
        answers = await self._pages.run_on_workers(StoreContains(own, seconds))
        if None in answers or not self._saver:
            return 0
        stored = dict(zip(own, map(all, zip(*answers, strict=True)), strict=True))
        self._saver.on_cache_events(
            (key, True)
            for key in annex.resume_keys(keys, annex.num_resumable_pages(keys, len(keys)))
            if not stored[key]
        )
        return longest_resumable_prefix(
            lambda number: stored[own[number]] or annex.lookup(own[number]), len(own), annex.num_resume_pages
        )

    async def _bring(self, load: KVLoadRequest) -> None:
        claim, count = load.external_match, 0
        assert isinstance(claim, _LoaderMatch)
        claim.load_started = True
        try:
            stored = (
                await self._look_up(load.keys, load.first_page_index) if load.needs_lookup else claim.num_stored_pages
            )
            donor = None if load.needs_lookup else claim.kv_source
            if donor and donor.num_pages > max(stored, load.first_page_index) and load.pages:
                count = await self._borrow(load, claim, donor)
            if keys := load.keys[load.first_page_index + count : stored]:
                count += await self._restore(keys, load.pages[count : count + len(keys)])
            if annex := self._engine.cache.hybrid:
                await self._bring_annex(annex, load.keys[: load.first_page_index + count], claim, donor)
        except OSError:
            pass  # the pool has gone to sleep
        finally:
            self._loop.call_with_engine(lambda engine: engine.kv_loads.finish_load(load, count))

    async def _borrow(self, load: KVLoadRequest, claim: _LoaderMatch, donor: engine_messages.KVSource) -> int:
        work = len(load.pages), self._engine.kv_loads.compute_seconds_per_page
        pin = PinPages(load.keys, donor.engine.model_hash)
        count, size = await self._peers.fill_pages(
            pin, load.pages, donor.engine, lookup_timeout_seconds(*work), load_timeout_seconds(*work)
        )
        claim.on_fetched(size)
        return count

    async def _bring_annex(
        self, annex: HybridCache, keys: list[bytes], claim: _LoaderMatch, donor: engine_messages.KVSource | None
    ) -> None:
        """For a prefix whose main pages are here."""
        work = len(keys) - annex.num_resumable_pages(keys, len(keys)), self._engine.kv_loads.compute_seconds_per_page
        if donor:
            pin, limits = (
                PinPages(keys, donor.engine.model_hash),
                (lookup_timeout_seconds(*work), load_timeout_seconds(*work)),
            )
            claim.on_fetched(await self._peers.fetch_hybrid_pages(pin, keys, donor.engine, *limits))
        if not self._saver:
            return
        count = await self._look_up_annex(annex, keys, lookup_timeout_seconds(*work))

        def make_room(_: KVCacheManager) -> tuple[list[int], list[bytes], list[int]]:
            wanted = annex.resume_keys(keys, count) if count > annex.num_resumable_pages(keys, len(keys)) else []
            lacking = [key for key in wanted if not annex.lookup(key)]
            return (
                [page for key in wanted for page in annex.pin_prefix([key])],
                lacking,
                annex.allocate_for_transfer(len(lacking)),
            )

        held, lacking, blank = await asyncio.wrap_future(self._loop.call_with_cache(make_room))
        filled = 0
        try:
            filled = await self._restore(lacking, blank, work[0] / len(blank)) if blank else 0
        finally:
            self._loop.call_with_cache(lambda _: annex.unpin(held + blank, zip(lacking[:filled], blank, strict=False)))

    async def _restore(self, keys: list[bytes], pages: list[int], spares: float = 1) -> int:
        """Each `spares` the computing of that many."""
        await asyncio.to_thread(self._engine.runner.kv_memory.synchronize)  # for the pages' last owners, on every rank
        seconds = self._engine.kv_loads.compute_seconds_per_page
        counts = await self._pages.run_on_workers(StoreLoad(keys, pages, seconds and seconds * spares))
        count: int = min(own or 0 for own in counts)
        if self._saver:
            self._saver.on_pages_loaded(keys[:count])
        return count
