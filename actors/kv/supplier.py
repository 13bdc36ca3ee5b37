"""Brings the pages that a lane's requests would otherwise compute, from a donor and from the store. This is the
leader's part: the ranks have a page only if each has its share of it."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from shoal.actors import wire
from shoal.actors.kv.messages import Has, LookUp, Pin, Prefetch, Restore
from shoal.actors.kv.pages import PageServer
from shoal.actors.kv.peers import Peers
from shoal.actors.kv.saver import Saver
from shoal.actors.policies.fetching import ANSWER_SECONDS, answer_seconds, load_seconds, pages_to_fetch
from shoal.engine.annex import Annex, annex_key, last_resumable
from shoal.engine.cache import PageCache
from shoal.engine.engine import Engine
from shoal.engine.keys import page_keys
from shoal.engine.loop import EngineLoop
from shoal.engine.request import Request
from shoal.engine.sequence import Claim
from shoal.engine.supply import Load
from shoal.engine.tasks import Tasks

_WAITING_SECONDS = 0.02  # after which a request that has no room yet has its pages prefetched


@dataclass(eq=False, kw_only=True)
class _Claim(Claim):
    stored: int = 0  # leading pages, up to the last that is worth loading from the store
    donor: wire.Donor | None
    fetched: Callable[[int], object]
    begun: bool = False


class Supplier:
    def __init__(self, loop: EngineLoop, pages: PageServer, peers: Peers, saver: Saver | None) -> None:
        self._loop, self._pages, self._peers, self._saver = loop, pages, peers, saver
        self._tasks = Tasks()

    async def attach(self) -> None:
        soon = asyncio.get_running_loop().call_soon_threadsafe

        def bring(load: Load) -> None:
            soon(lambda: self._tasks.start(self._bring(load)))

        def attach(engine: Engine) -> Engine:
            engine.supply.bring = bring
            return engine

        self._engine = await asyncio.wrap_future(self._loop.with_engine(attach))  # only to be read, from here

    def claim(
        self, requests: list[Request], donor: wire.Donor | None = None, fetched: Callable[[int], object] = lambda _: 0
    ) -> dict[str, Claim]:
        """By request. The store is asked while the engine finishes its step. `fetched` is told of the donor's bytes."""
        claims: dict[str, Claim] = {}
        alike: dict[tuple[int, ...], _Claim] = {}
        for request in requests:
            own_donor = donor if request.prompt is requests[0].prompt else None
            if not (self._saver or own_donor):
                continue
            if (tokens := (id(request.prompt), *request.output)) not in alike:
                pages = own_donor.pages if own_donor else 0
                alike[tokens] = _Claim(bool(self._saver), pages, donor=own_donor, fetched=fetched)
                if self._saver:
                    self._look_for(alike[tokens], request)
            claims[request.id] = alike[tokens]
        return claims

    def _look_for(self, claim: _Claim, request: Request) -> None:
        runner, cache = self._engine.runner, self._engine.cache
        if keys := page_keys(runner.model_hash, request, cache.page_size):
            held = next((number for number, key in enumerate(keys) if not cache.find(key)), len(keys))
            claim.settled = cache.resumable(keys, held) == len(keys)
            self._tasks.start(self._settle(claim, keys, held))

    async def _settle(self, claim: _Claim, keys: list[bytes], held: int) -> None:
        try:
            claim.stored = await self._look_up(keys, held)
            claim.pages = max(claim.pages, claim.stored)
        finally:
            claim.settled = True
            self._loop.wake()
        if claim.stored > held:
            await asyncio.sleep(_WAITING_SECONDS)
            if not claim.begun:
                await self._pages.ask_team(Prefetch(keys[held : claim.stored]))

    async def _look_up(self, keys: list[bytes], held: int) -> int:
        """The leading pages that need no computing, if the store gives what it has."""
        compute, unspared = self._engine.supply.page_seconds, len(keys) - self._engine.cache.resumable(keys, held)
        seconds = answer_seconds(unspared, compute) if unspared else ANSWER_SECONDS  # nobody waits
        answers = await self._pages.ask_team(LookUp(keys, held, seconds))
        if None in answers or not self._saver:
            return held
        self._saver.note((keys[number], True) for number in sorted({n for _, lacking in answers for n in lacking}))
        costs = [max(page) for page in zip(*(own for own, _ in answers), strict=False)]
        count = held + pages_to_fetch(costs, compute)
        annex = self._engine.cache.annex
        return await self._look_up_annex(annex, keys[:count], seconds) if annex else count

    async def _look_up_annex(self, annex: Annex, keys: list[bytes], seconds: float) -> int:
        own = [annex_key(key) for key in keys]
        answers = await self._pages.ask_team(Has(own, seconds))
        if None in answers or not self._saver:
            return 0
        stored = dict(zip(own, map(all, zip(*answers, strict=True)), strict=True))
        self._saver.note(
            (key, True) for key in annex.keys_at(keys, annex.resumable(keys, len(keys))) if not stored[key]
        )
        return last_resumable(lambda number: stored[own[number]] or annex.find(own[number]), len(own), annex.reach)

    async def _bring(self, load: Load) -> None:
        claim, count = load.claim, 0
        assert isinstance(claim, _Claim)
        claim.begun = True
        try:
            stored = await self._look_up(load.keys, load.first) if load.resumes else claim.stored
            donor = None if load.resumes else claim.donor
            if donor and donor.pages > max(stored, load.first) and load.pages:
                count = await self._borrow(load, claim, donor)
            if keys := load.keys[load.first + count : stored]:
                count += await self._restore(keys, load.pages[count : count + len(keys)])
            if annex := self._engine.cache.annex:
                await self._bring_annex(annex, load.keys[: load.first + count], claim, donor)
        except OSError:
            pass  # the pool has gone to sleep
        finally:
            self._loop.with_engine(lambda engine: engine.supply.finish(load, count))

    async def _borrow(self, load: Load, claim: _Claim, donor: wire.Donor) -> int:
        work = len(load.pages), self._engine.supply.page_seconds
        pin = Pin(load.keys, donor.lane.model_hash)
        count, size = await self._peers.fill(pin, load.pages, donor.lane, answer_seconds(*work), load_seconds(*work))
        claim.fetched(size)
        return count

    async def _bring_annex(self, annex: Annex, keys: list[bytes], claim: _Claim, donor: wire.Donor | None) -> None:
        """For a prefix whose main pages are here."""
        work = len(keys) - annex.resumable(keys, len(keys)), self._engine.supply.page_seconds
        if donor:
            pin, limits = Pin(keys, donor.lane.model_hash), (answer_seconds(*work), load_seconds(*work))
            claim.fetched(await self._peers.fetch_annex(pin, keys, donor.lane, *limits))
        if not self._saver:
            return
        count = await self._look_up_annex(annex, keys, answer_seconds(*work))

        def make_room(_: PageCache) -> tuple[list[int], list[bytes], list[int]]:
            wanted = annex.keys_at(keys, count) if count > annex.resumable(keys, len(keys)) else []
            lacking = [key for key in wanted if not annex.find(key)]
            return [page for key in wanted for page in annex.pin([key])], lacking, annex.borrow(len(lacking))

        held, lacking, blank = await asyncio.wrap_future(self._loop.with_cache(make_room))
        filled = 0
        try:
            filled = await self._restore(lacking, blank, work[0] / len(blank)) if blank else 0
        finally:
            self._loop.with_cache(lambda _: annex.give_back(held + blank, zip(lacking[:filled], blank, strict=False)))

    async def _restore(self, keys: list[bytes], pages: list[int], spares: float = 1) -> int:
        """Each `spares` the computing of that many."""
        await asyncio.to_thread(self._engine.runner.kv.wait)  # for the pages' last owners, on every rank
        seconds = self._engine.supply.page_seconds
        counts = await self._pages.ask_team(Restore(keys, pages, seconds and seconds * spares))
        count: int = min(own or 0 for own in counts)
        if self._saver:
            self._saver.note_restored(keys[:count])
        return count
