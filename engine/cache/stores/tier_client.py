"""One tier in a store: its calls run on threads of its own, against the clock, and never raise.

A tier that fails a read, or takes too long over one, is *down*. Nothing waits for it then, and it is tried in the
background until it answers. One that fails a write is still read.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias, TypeVar

from shoal.engine.cache.stores.format import PageData, decode_page, encode_page
from shoal.engine.cache.stores.tier import StorageTier

RETRY_SECONDS = 1.0
MEASUREMENT_TTL_SECONDS = 60  # after which a speed must be measured again

_READERS = 4
_WRITE_PATIENCE = 15  # times the timeout: no request waits for a write, which may have to evict first

TierMetrics: TypeAlias = dict[tuple[str, str, str], float]  # by quantity, tier and operation
T = TypeVar("T")


class TierClient:
    def __init__(self, tier: StorageTier, page_bytes: int, item_bytes: int) -> None:
        self.tier, self.is_up = tier, False
        self._page_bytes, self._planes = page_bytes, item_bytes * tier.url.compress
        self._counts: defaultdict[tuple[str, str], float] = defaultdict(float)
        self._lines = {
            writes: (asyncio.Semaphore(threads), ThreadPoolExecutor(threads, f"kv-{tier.url.name}"))
            for writes, threads in ((False, _READERS), (True, 1))
        }
        self._recovery: asyncio.Task[None] | None = None
        self._write_failed = self._measured = float("-inf")
        self._page_seconds = 0.0

    @property
    def load_seconds_per_page(self) -> float:
        """Of a load of the main pool's, or 0 if none is recent."""
        return self._page_seconds if time.monotonic() - self._measured < MEASUREMENT_TTL_SECONDS else 0.0

    def add_metric(self, quantity: str, amount: float, operation: str = "") -> None:
        self._counts[quantity, operation] += amount

    def metrics(self) -> TierMetrics:
        counts = {("queries", ""): 0.0, ("hits", ""): 0.0, **self._counts, ("down", ""): float(not self.is_up)}
        return {(quantity, self.tier.url.name, operation): value for (quantity, operation), value in counts.items()}

    async def open(self) -> None:
        self.is_up = True
        await self._run("open", self._probe)

    def close(self) -> None:
        self.is_up = False
        if self._recovery:
            self._recovery.cancel()
        for _, threads in self._lines.values():
            threads.shutdown(wait=False, cancel_futures=True)

    async def has(self, keys: list[bytes]) -> list[bool]:
        return await self._run("look_up", lambda: self.tier.has(keys)) or [False] * len(keys)

    async def prefetch(self, keys: list[bytes]) -> None:
        await self._run("prefetch", lambda: self.tier.prefetch(keys))

    async def get(self, keys: list[bytes], page_bytes: int) -> dict[bytes, PageData]:
        def read() -> tuple[dict[bytes, PageData | None], int]:
            began = time.monotonic()
            found = {key: value for key, value in zip(keys, self.tier.get(keys), strict=True) if value is not None}
            pages = {key: decode_page(key, value, page_bytes) for key, value in found.items()}
            # On this thread, so that one which is too slow to be waited for counts too.
            if pages and page_bytes == self._page_bytes:
                fresh = (time.monotonic() - began) / len(pages)
                self._page_seconds = 0.75 * (self.load_seconds_per_page or fresh) + 0.25 * fresh
                self._measured = time.monotonic()
            return pages, sum(map(len, found.values()))

        pages, size = await self._run("load", read) or ({}, 0)
        self.add_metric("bytes", size, "load")
        if spoiled := [key for key, page in pages.items() if page is None]:  # or it would never be saved again
            self.add_metric("errors", len(spoiled), "verify")
            await self._run("drop", lambda: self.tier.delete(spoiled), harmless=True)
        return {key: page for key, page in pages.items() if page is not None}

    async def put(self, pages: dict[bytes, PageData]) -> None:
        def write() -> int:
            lacking = [key for key, there in zip(pages, self.tier.has(list(pages)), strict=True) if not there]
            if values := {key: encode_page(key, pages[key], self._planes) for key in lacking}:
                self.tier.put(values)
            return sum(map(len, values.values()))

        if time.monotonic() - self._write_failed > RETRY_SECONDS:
            self.add_metric("bytes", await self._run("save", write, harmless=True) or 0, "save")

    async def _run(self, operation: str, work: Callable[[], T], harmless: bool = False) -> T | None:
        """The failure of a `harmless` one does not take the tier down. One that has begun is seen through, even if
        its caller gives up."""
        turns = self._lines[operation == "save"][0]
        await turns.acquire()  # waiting for a thread is not the tier's time
        call = asyncio.create_task(self._call(operation, work, harmless))
        call.add_done_callback(lambda _: turns.release())
        return await asyncio.shield(call)

    async def _call(self, operation: str, work: Callable[[], T], harmless: bool) -> T | None:
        began = time.monotonic()
        if not self.is_up:
            return None
        try:
            return await self._timed(work, operation == "save")
        except Exception as error:
            self.add_metric("errors", 1, operation)
            self._fail(str(error) or f"no answer within {time.monotonic() - began:.2g} s", harmless)
            return None
        finally:
            self.add_metric("calls", 1, operation)
            self.add_metric("seconds", time.monotonic() - began, operation)

    async def _timed(self, work: Callable[[], T], writes: bool = False) -> T:
        async with asyncio.timeout(self.tier.url.timeout * (_WRITE_PATIENCE if writes else 1)):
            return await asyncio.wrap_future(self._lines[writes][1].submit(work))

    def _fail(self, cause: str, harmless: bool) -> None:
        if harmless:
            if time.monotonic() - self._write_failed > MEASUREMENT_TTL_SECONDS:
                self.tier.warn(f"could not be written to: {cause}")
            self._write_failed = time.monotonic()
        elif self.is_up:
            self.is_up, self._recovery = False, asyncio.create_task(self._recover())
            self.tier.warn(f"is down, and its pages will be recomputed: {cause}")

    async def _recover(self) -> None:
        while not self.is_up:
            await asyncio.sleep(RETRY_SECONDS)
            try:
                await self._timed(self._probe)
            except Exception:
                self.add_metric("errors", 1, "open")
            else:
                self.is_up = True
                self.tier.warn("is up again")

    def _probe(self) -> None:
        self.tier.open()
        self.tier.has([bytes(32)])
