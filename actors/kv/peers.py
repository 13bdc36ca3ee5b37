"""Copying KV pages from another replica, rank to rank, while both go on stepping. This is the leader's part.

A full page never changes and is known by its key, so it can be copied at leisure. The source's leader pins
the pages, each rank here pulls its own share of them, and then our leader puts them in its index. To the
request that follows, they are an ordinary cache hit.

KV that was kept across a change of weights has no keys. It is asked for by its request, and waits for that one's heir.

No method is to be cancelled. Whatever goes wrong, the pages are only missing.
"""

import asyncio
import contextlib

from shoal.actors import link
from shoal.actors.kv.messages import Pin, PinAnnex, PinInexact, Pull
from shoal.actors.kv.pages import PageServer
from shoal.actors.wire import LaneInfo
from shoal.engine.cache import Estate, PageCache
from shoal.engine.engine import Engine
from shoal.engine.keys import page_keys
from shoal.engine.loop import EngineLoop
from shoal.engine.request import Request
from shoal.engine.runner import Runner

_STEP_SECONDS = 30  # for an answer that must wait for the source's step


class Peers:
    def __init__(self, engine: EngineLoop, runner: Runner, pages: PageServer) -> None:
        self._engine, self._runner, self._pages = engine, runner, pages

    async def fetch(self, request: Request, coming: Request, source: LaneInfo) -> tuple[int, int]:
        """The pages of a request there, for the one that it will be here. Gives the leading pages that need no
        computing now, and the bytes that came."""
        own, size = self._runner.model_hash, self._runner.ops.page_size
        keys, usable = page_keys(own, coming, size), source.model_hash in (own, coming.prefilled_by)

        def make_room(engine: Engine) -> tuple[list[int], list[int], bytes]:
            held = engine.cache.pin(keys)
            wanted = len(keys) - len(held) if usable and engine.runner.model_hash == own else 0
            return held, engine.cache.borrow(wanted), b"" if source.model_hash == own else engine.runner.kin

        held, blank, kin = await asyncio.wrap_future(self._engine.with_engine(make_room))
        theirs = page_keys(source.model_hash, request, size)[: len(held) + len(blank)]
        # The annex comes first, before the source has moved on from it. The last row must run here.
        useful = min(len(theirs), (len(coming.prompt) + len(coming.output) - 1) // size) * usable
        annexed = await self.fetch_annex(Pin(theirs[:useful], source.model_hash, kin), keys[:useful], source)
        count, fetched = await self.fill(Pin(theirs, source.model_hash, kin), blank, source) if blank else (0, 0)

        def finish(cache: PageCache) -> int:
            cache.give_back(held + blank, zip(keys[len(held) :], blank[:count], strict=False))
            return cache.resumable(keys, len(held) + count)

        return await asyncio.wrap_future(self._engine.with_cache(finish)), fetched + annexed

    async def fill(
        self, pin: Pin, pages: list[int], source: LaneInfo, wait: float = _STEP_SECONDS, seconds: float | None = None
    ) -> tuple[int, int]:
        """Those pages, which are for the last keys. Gives how many leading ones are now filled, and their bytes.
        The source has `wait` to answer, and `seconds` for the copy."""
        connecting = link.connect(source.ports[0].address, list[int])
        with contextlib.suppress(OSError), await asyncio.wait_for(connecting, wait) as lender:
            lender.send(pin)
            if theirs := (await lender.receive(wait))[len(pin.keys) - len(pages) :]:
                pull = Pull(source.ports, theirs, pages[: len(theirs)], keyed=True, seconds=seconds)
                return len(theirs), await self._copy(lender, pull)
        return 0, 0

    async def fetch_annex(
        self, pin: Pin, keys: list[bytes], source: LaneInfo, wait: float = _STEP_SECONDS, seconds: float | None = None
    ) -> int:
        """As `fill`, for what it takes to resume as late as can be among those keys, which are ours for the pin's."""
        if not self._runner.kv.appetite.reach:
            return 0
        annex = await asyncio.wrap_future(self._engine.with_cache(lambda cache: cache.annex))
        assert annex
        if (after := annex.resumable(keys, len(keys))) == len(keys):
            return 0
        blank, filled, size = list[int](), list[bytes](), 0
        connecting = link.connect(source.ports[0].address, list[int])
        with contextlib.suppress(OSError), await asyncio.wait_for(connecting, wait) as lender:
            lender.send(PinAnnex(pin.keys, pin.model_hash, pin.kin, after))
            count, *theirs = await lender.receive(wait)
            if blank := await asyncio.wrap_future(self._engine.with_cache(lambda _: annex.borrow(len(theirs)))):
                size = await self._copy(lender, Pull(source.ports, theirs, blank, True, seconds, annex=True))
                filled = annex.keys_at(keys, count)
        self._engine.with_cache(lambda _: annex.give_back(blank, zip(filled, blank, strict=False)))
        return size

    async def fetch_inexact(self, request: str, source: LaneInfo) -> int:
        """Gives the bytes that came, which then wait for the request's heir, or for `discard`."""
        own, estate = self._runner.model_hash, Estate(0, [], [])

        def make_room(engine: Engine) -> Estate:
            current, pools = engine.runner.model_hash == own, engine.cache.pools
            return Estate(computed, pools[0].borrow(count * current), pools[-1].borrow(len(annexed) * current))

        with contextlib.suppress(OSError), await link.connect(source.ports[0].address, list[int]) as lender:
            lender.send(PinInexact(request, own))
            computed, count, *theirs = await lender.receive(_STEP_SECONDS)
            annexed = theirs[count:]
            estate = await asyncio.wrap_future(self._engine.with_engine(make_room))
            if theirs and len(estate.pages + estate.annex) == len(theirs):
                size = await self._copy(lender, Pull(source.ports, theirs[:count], estate.pages))
                if annexed:
                    size += await self._copy(lender, Pull(source.ports, annexed, estate.annex, annex=True))
                self.discard(request)
                self._engine.with_engine(lambda engine: engine.brought.update({request: estate}))
                return size
        self._engine.with_cache(lambda cache: cache.give_back_estate(estate))
        return 0

    def discard(self, request: str) -> None:
        def discard(engine: Engine) -> None:
            if estate := engine.brought.pop(request, None):
                engine.cache.give_back_estate(estate)

        self._engine.with_engine(discard)

    async def _copy(self, lender: link.Link[list[int], Pin], pull: Pull) -> int:
        """Of pages that are pinned by that link. Gives their bytes, or raises OSError."""
        await asyncio.to_thread(self._runner.kv.wait)
        sizes = await self._pages.ask_team(pull)
        if None in sizes:
            raise ConnectionError("a rank did not get its pages")
        lender.send(Pin([]))
        await lender.receive(pull.seconds or link.PATIENCE_SECONDS)  # so the pins held throughout
        return sum(sizes)
