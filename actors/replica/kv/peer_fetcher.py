"""Copies KV pages from another replica, rank to rank, while both go on stepping. This is the leader's part.

A full page never changes and is known by its key, so it can be copied at leisure. The source's leader pins the pages,
each rank here pulls its share of them, and then this leader indexes them. To the request that follows, they are an
ordinary cache hit. Between GPUs, the copy goes through host memory and TCP, unless `--kv-transport mooncake` carries
it.

KV that was kept across a change of weights has no keys. It is copied as a snapshot, by request id, and waits for the
request that resumes from it.

No method may be cancelled. Any failure only leaves the pages missing.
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

_PIN_TIMEOUT_SECONDS = 30  # the time limit for a reply that must wait for the source's step to end


class PeerKVFetcher:
    """Fetches cached prefixes and KV snapshots from other engines into this one's cache."""

    def __init__(self, engine_loop: EngineLoop, runner: ModelRunner, page_server: KVPageServer) -> None:
        self._engine_loop = engine_loop
        self._runner = runner
        self._page_server = page_server

    async def fetch_prefix(self, request: Request, moved_request: Request, source: EngineInfo) -> tuple[int, int]:
        """Copies the cached pages of `request` on the source, as those of `moved_request`, which it will be here.

        Returns the number of leading pages that now need no computing, and the bytes copied.
        """
        model_hash = self._runner.model_hash
        page_size = self._runner.backend.page_size
        keys = page_keys(model_hash, moved_request, page_size)
        is_usable = source.model_hash in (model_hash, moved_request.prefilled_by)

        def reserve(engine: Engine) -> tuple[list[int], list[int], bytes]:
            cached = engine.cache.pin_prefix(keys)
            num_missing = len(keys) - len(cached) if is_usable and engine.runner.model_hash == model_hash else 0
            compat_hash = b"" if source.model_hash == model_hash else engine.runner.kv_compat_hash
            return cached, engine.cache.allocate_for_transfer(num_missing), compat_hash

        cached, blank, compat_hash = await asyncio.wrap_future(self._engine_loop.call_with_engine(reserve))
        source_keys = page_keys(source.model_hash, request, page_size)[: len(cached) + len(blank)]
        # The hybrid pages come first, before the source has moved on from them. The last token must run here.
        num_tokens = len(moved_request.prompt) + len(moved_request.output)
        num_useful = min(len(source_keys), (num_tokens - 1) // page_size) if is_usable else 0
        hybrid_pin = PinPages(source_keys[:num_useful], source.model_hash, compat_hash)
        hybrid_bytes = await self.fetch_hybrid_pages(hybrid_pin, keys[:num_useful], source)
        num_filled = 0
        num_bytes = 0
        if blank:
            pin = PinPages(source_keys, source.model_hash, compat_hash)
            num_filled, num_bytes = await self.fill_pages(pin, blank, source)

        def finish(cache: KVCacheManager) -> int:
            cache.unpin(cached + blank, zip(keys[len(cached) :], blank[:num_filled], strict=False))
            return cache.num_resumable_pages(keys, len(cached) + num_filled)

        num_resumable = await asyncio.wrap_future(self._engine_loop.call_with_cache(finish))
        return num_resumable, num_bytes + hybrid_bytes

    async def fill_pages(
        self,
        pin: PinPages,
        pages: list[int],
        source: EngineInfo,
        pin_timeout: float = _PIN_TIMEOUT_SECONDS,
        copy_timeout: float | None = None,
    ) -> tuple[int, int]:
        """Fills `pages`, which are for the pin's last keys. Returns how many leading ones it filled, and their bytes.

        The source has `pin_timeout` seconds to reply, and `copy_timeout` for the copy.
        """
        connecting = connection.connect(source.kv_endpoints[0].address, list[int])
        with contextlib.suppress(OSError), await asyncio.wait_for(connecting, pin_timeout) as source_leader:
            source_leader.send(pin)
            pinned = await source_leader.receive(pin_timeout)
            source_pages = pinned[len(pin.keys) - len(pages) :]
            if source_pages:
                pull = PullPages(
                    source.kv_endpoints,
                    source_pages,
                    pages[: len(source_pages)],
                    shareable=True,
                    timeout_seconds=copy_timeout,
                )
                return len(source_pages), await self._copy(source_leader, pull)
        return 0, 0

    async def fetch_hybrid_pages(
        self,
        pin: PinPages,
        keys: list[bytes],
        source: EngineInfo,
        pin_timeout: float = _PIN_TIMEOUT_SECONDS,
        copy_timeout: float | None = None,
    ) -> int:
        """Copies and caches the hybrid pages that it takes to resume as late as possible, and returns their bytes.

        `keys` are this engine's keys for the pin's. The timeouts are as in `fill_pages`.
        """
        if not self._runner.kv_memory.spec.num_resume_pages:
            return 0
        hybrid = await asyncio.wrap_future(self._engine_loop.call_with_cache(lambda cache: cache.hybrid))
        assert hybrid
        num_resumable_here = hybrid.num_resumable_pages(keys, len(keys))
        if num_resumable_here == len(keys):
            return 0
        blank = list[int]()
        filled_keys = list[bytes]()
        num_bytes = 0
        connecting = connection.connect(source.kv_endpoints[0].address, list[int])
        with contextlib.suppress(OSError), await asyncio.wait_for(connecting, pin_timeout) as source_leader:
            source_leader.send(PinHybridPages(pin.keys, pin.model_hash, pin.kv_compat_hash, num_resumable_here))
            num_resumable, *source_pages = await source_leader.receive(pin_timeout)
            allocation = self._engine_loop.call_with_cache(lambda _: hybrid.allocate_for_transfer(len(source_pages)))
            blank = await asyncio.wrap_future(allocation)
            if blank:
                num_bytes = await self._copy(
                    source_leader, PullPages(source.kv_endpoints, source_pages, blank, True, copy_timeout, hybrid=True)
                )
                filled_keys = hybrid.resume_keys(keys, num_resumable)
        self._engine_loop.call_with_cache(lambda _: hybrid.unpin(blank, zip(filled_keys, blank, strict=False)))
        return num_bytes

    async def fetch_snapshot(self, request_id: str, source: EngineInfo) -> int:
        """Copies a request's KV snapshot, and returns its bytes, or 0 if there is none or the copy failed.

        The snapshot then waits for the request that resumes from it, or for `discard_snapshot`.
        """
        model_hash = self._runner.model_hash
        snapshot = KVSnapshot(0, [], [])

        def reserve(engine: Engine) -> KVSnapshot:
            if engine.runner.model_hash != model_hash:
                return KVSnapshot(num_computed_tokens, [], [])
            allocators = engine.cache.allocators
            pages = allocators[0].allocate_for_transfer(num_pages)
            hybrid_pages = allocators[-1].allocate_for_transfer(len(source_hybrid_pages))
            return KVSnapshot(num_computed_tokens, pages, hybrid_pages)

        address = source.kv_endpoints[0].address
        with contextlib.suppress(OSError), await connection.connect(address, list[int]) as source_leader:
            source_leader.send(PinKVSnapshot(request_id, model_hash))
            num_computed_tokens, num_pages, *source_pages = await source_leader.receive(_PIN_TIMEOUT_SECONDS)
            source_hybrid_pages = source_pages[num_pages:]
            snapshot = await asyncio.wrap_future(self._engine_loop.call_with_engine(reserve))
            if source_pages and len(snapshot.pages + snapshot.hybrid_pages) == len(source_pages):
                pull = PullPages(source.kv_endpoints, source_pages[:num_pages], snapshot.pages)
                num_bytes = await self._copy(source_leader, pull)
                if source_hybrid_pages:
                    pull = PullPages(source.kv_endpoints, source_hybrid_pages, snapshot.hybrid_pages, hybrid=True)
                    num_bytes += await self._copy(source_leader, pull)
                self.discard_snapshot(request_id)
                self._engine_loop.call_with_engine(
                    lambda engine: engine.received_snapshots.update({request_id: snapshot})
                )
                return num_bytes
        self._engine_loop.call_with_cache(lambda cache: cache.unpin_snapshot(snapshot))
        return 0

    def discard_snapshot(self, request_id: str) -> None:
        """Frees the snapshot that was copied for a request, unless a request has resumed from it."""

        def discard(engine: Engine) -> None:
            if snapshot := engine.received_snapshots.pop(request_id, None):
                engine.cache.unpin_snapshot(snapshot)

        self._engine_loop.call_with_engine(discard)

    async def _copy(self, source_leader: connection.Connection[list[int], PinPages], pull: PullPages) -> int:
        """Has every rank pull pages that this connection has pinned, and returns their bytes. Raises OSError."""
        await asyncio.to_thread(self._runner.kv_memory.synchronize)
        sizes = await self._page_server.run_on_workers(pull)
        if None in sizes:
            raise ConnectionError("a rank did not get its pages")
        # A reply to an empty pin proves that the connection, and so its pins, lasted throughout the copy.
        source_leader.send(PinPages([]))
        await source_leader.receive(pull.timeout_seconds or connection.REPLY_TIMEOUT_SECONDS)
        return sum(sizes)
