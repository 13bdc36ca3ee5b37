"""Copying KV pages from another replica, rank to rank, while both go on stepping. This is the leader's part.

A full page never changes and is known by its key, so it can be copied at leisure. The source's leader pins
the pages, each rank here pulls its own share of them, and then our leader puts them in its index. To the
request that follows, they are an ordinary cache hit.

KV that was kept across a change of weights has no keys. It is asked for by its request, and waits for that one's heir.

No method is to be cancelled. Whatever goes wrong, the pages are only missing.
"""

import asyncio
import contextlib

from shoal.actors.protocol import connection
from shoal.actors.protocol.engine_messages import EngineInfo
from shoal.actors.replica.kv.messages import PinHybridPages, PinKVSnapshot, PinPages, PullPages
from shoal.actors.replica.kv.page_server import KVPageServer
from shoal.engine.cache.keys import page_keys
from shoal.engine.cache.manager import KVCacheManager, KVSnapshot
from shoal.engine.engine import Engine
from shoal.engine.loop import EngineLoop
from shoal.engine.request import Request
from shoal.engine.worker.runner import ModelRunner

_STEP_SECONDS = 30  # for an answer that must wait for the source's step


class PeerKVFetcher:
    def __init__(self, engine: EngineLoop, runner: ModelRunner, pages: KVPageServer) -> None:
        self._engine, self._runner, self._pages = engine, runner, pages

    async def fetch_prefix(self, request: Request, coming: Request, source: EngineInfo) -> tuple[int, int]:
        """The pages of a request there, for the one that it will be here. Gives the leading pages that need no
        computing now, and the bytes that came."""
        own, size = self._runner.model_hash, self._runner.backend.page_size
        keys, usable = page_keys(own, coming, size), source.model_hash in (own, coming.prefilled_by)

        def make_room(engine: Engine) -> tuple[list[int], list[int], bytes]:
            held = engine.cache.pin_prefix(keys)
            wanted = len(keys) - len(held) if usable and engine.runner.model_hash == own else 0
            return (
                held,
                engine.cache.allocate_for_transfer(wanted),
                b"" if source.model_hash == own else engine.runner.kv_compat_hash,
            )

        held, blank, kin = await asyncio.wrap_future(self._engine.call_with_engine(make_room))
        theirs = page_keys(source.model_hash, request, size)[: len(held) + len(blank)]
        # The annex comes first, before the source has moved on from it. The last row must run here.
        useful = min(len(theirs), (len(coming.prompt) + len(coming.output) - 1) // size) * usable
        annexed = await self.fetch_hybrid_pages(
            PinPages(theirs[:useful], source.model_hash, kin), keys[:useful], source
        )
        count, fetched = (
            await self.fill_pages(PinPages(theirs, source.model_hash, kin), blank, source) if blank else (0, 0)
        )

        def finish(cache: KVCacheManager) -> int:
            cache.unpin(held + blank, zip(keys[len(held) :], blank[:count], strict=False))
            return cache.num_resumable_pages(keys, len(held) + count)

        return await asyncio.wrap_future(self._engine.call_with_cache(finish)), fetched + annexed

    async def fill_pages(
        self,
        pin: PinPages,
        pages: list[int],
        source: EngineInfo,
        wait: float = _STEP_SECONDS,
        seconds: float | None = None,
    ) -> tuple[int, int]:
        """Those pages, which are for the last keys. Gives how many leading ones are now filled, and their bytes.
        The source has `wait` to answer, and `seconds` for the copy."""
        connecting = connection.connect(source.kv_endpoints[0].address, list[int])
        with contextlib.suppress(OSError), await asyncio.wait_for(connecting, wait) as lender:
            lender.send(pin)
            if theirs := (await lender.receive(wait))[len(pin.keys) - len(pages) :]:
                pull = PullPages(
                    source.kv_endpoints, theirs, pages[: len(theirs)], shareable=True, timeout_seconds=seconds
                )
                return len(theirs), await self._copy(lender, pull)
        return 0, 0

    async def fetch_hybrid_pages(
        self,
        pin: PinPages,
        keys: list[bytes],
        source: EngineInfo,
        wait: float = _STEP_SECONDS,
        seconds: float | None = None,
    ) -> int:
        """As `fill`, for what it takes to resume as late as can be among those keys, which are ours for the pin's."""
        if not self._runner.kv_memory.spec.num_resume_pages:
            return 0
        annex = await asyncio.wrap_future(self._engine.call_with_cache(lambda cache: cache.hybrid))
        assert annex
        if (after := annex.num_resumable_pages(keys, len(keys))) == len(keys):
            return 0
        blank, filled, size = list[int](), list[bytes](), 0
        connecting = connection.connect(source.kv_endpoints[0].address, list[int])
        with contextlib.suppress(OSError), await asyncio.wait_for(connecting, wait) as lender:
            lender.send(PinHybridPages(pin.keys, pin.model_hash, pin.kv_compat_hash, after))
            count, *theirs = await lender.receive(wait)
            if blank := await asyncio.wrap_future(
                self._engine.call_with_cache(lambda _: annex.allocate_for_transfer(len(theirs)))
            ):
                size = await self._copy(
                    lender, PullPages(source.kv_endpoints, theirs, blank, True, seconds, hybrid=True)
                )
                filled = annex.resume_keys(keys, count)
        self._engine.call_with_cache(lambda _: annex.unpin(blank, zip(filled, blank, strict=False)))
        return size

    async def fetch_snapshot(self, request: str, source: EngineInfo) -> int:
        """Gives the bytes that came, which then wait for the request's heir, or for `discard`."""
        own, estate = self._runner.model_hash, KVSnapshot(0, [], [])

        def make_room(engine: Engine) -> KVSnapshot:
            current, pools = engine.runner.model_hash == own, engine.cache.allocators
            return KVSnapshot(
                computed,
                pools[0].allocate_for_transfer(count * current),
                pools[-1].allocate_for_transfer(len(annexed) * current),
            )

        with (
            contextlib.suppress(OSError),
            await connection.connect(source.kv_endpoints[0].address, list[int]) as lender,
        ):
            lender.send(PinKVSnapshot(request, own))
            computed, count, *theirs = await lender.receive(_STEP_SECONDS)
            annexed = theirs[count:]
            estate = await asyncio.wrap_future(self._engine.call_with_engine(make_room))
            if theirs and len(estate.pages + estate.hybrid_pages) == len(theirs):
                size = await self._copy(lender, PullPages(source.kv_endpoints, theirs[:count], estate.pages))
                if annexed:
                    size += await self._copy(
                        lender, PullPages(source.kv_endpoints, annexed, estate.hybrid_pages, hybrid=True)
                    )
                self.discard_snapshot(request)
                self._engine.call_with_engine(lambda engine: engine.received_snapshots.update({request: estate}))
                return size
        self._engine.call_with_cache(lambda cache: cache.unpin_snapshot(estate))
        return 0

    def discard_snapshot(self, request: str) -> None:
        def discard(engine: Engine) -> None:
            if estate := engine.received_snapshots.pop(request, None):
                engine.cache.unpin_snapshot(estate)

        self._engine.call_with_engine(discard)

    async def _copy(self, lender: connection.Connection[list[int], PinPages], pull: PullPages) -> int:
        """Of pages that are pinned by that link. Gives their bytes, or raises OSError."""
        await asyncio.to_thread(self._runner.kv_memory.synchronize)
        sizes = await self._pages.run_on_workers(pull)
        if None in sizes:
            raise ConnectionError("a rank did not get its pages")
        lender.send(PinPages([]))
        await lender.receive(pull.timeout_seconds or connection.REPLY_TIMEOUT_SECONDS)  # so the pins held throughout
        return sum(sizes)
