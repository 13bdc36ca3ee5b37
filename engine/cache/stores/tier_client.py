"""Calls one tier of a KV store on threads of its own, with timeouts, so that no call blocks or raises.

A tier that fails a read, or takes too long over one, is *down*. Nothing waits for it then, and it is retried in the
background until it answers. A tier that fails a write is still read.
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
MEASUREMENT_TTL_SECONDS = 60  # how long a measured load speed is trusted

_NUM_READ_THREADS = 4
# A write may take this many times the timeout: no request waits for it, and it may have to evict first.
_WRITE_TIMEOUT_FACTOR = 15

TierMetrics: TypeAlias = dict[tuple[str, str, str], float]  # by quantity, tier and operation
T = TypeVar("T")


class TierClient:
    """The asynchronous side of one tier. It encodes and verifies pages, and keeps the tier's health and metrics."""

    def __init__(self, tier: StorageTier, page_bytes: int, item_bytes: int) -> None:
        self.tier = tier
        self.is_up = False
        self._page_bytes = page_bytes
        self._planes = item_bytes if tier.url.compress else 0
        self._counts: defaultdict[tuple[str, str], float] = defaultdict(float)
        # A semaphore and a thread pool for writes (True), and another pair for all other calls (False).
        self._executors = {
            writes: (asyncio.Semaphore(threads), ThreadPoolExecutor(threads, f"kv-{tier.url.name}"))
            for writes, threads in ((False, _NUM_READ_THREADS), (True, 1))
        }
        self._recovery: asyncio.Task[None] | None = None
        self._write_failed_at = self._measured_at = float("-inf")
        self._page_seconds = 0.0

    @property
    def load_seconds_per_page(self) -> float:
        """The time that loading one full-attention page takes, or 0 if there is no recent measurement."""
        return self._page_seconds if time.monotonic() - self._measured_at < MEASUREMENT_TTL_SECONDS else 0.0

    def add_metric(self, quantity: str, amount: float, operation: str = "") -> None:
        """Adds to one of the tier's counters."""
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
        for _, threads in self._executors.values():
            threads.shutdown(wait=False, cancel_futures=True)

    async def has(self, keys: list[bytes]) -> list[bool]:
        """Returns whether each key is stored. A tier that is down has none."""
        return await self._run("look_up", lambda: self.tier.has(keys)) or [False] * len(keys)

    async def prefetch(self, keys: list[bytes]) -> None:
        await self._run("prefetch", lambda: self.tier.prefetch(keys))

    async def get(self, keys: list[bytes], page_bytes: int) -> dict[bytes, PageData]:
        """Returns the data of the pages that are stored and intact. It deletes the corrupt ones."""

        def read() -> tuple[dict[bytes, PageData | None], int]:
            start_time = time.monotonic()
            found = {key: value for key, value in zip(keys, self.tier.get(keys), strict=True) if value is not None}
            pages = {key: decode_page(key, value, page_bytes) for key, value in found.items()}
            # The time is recorded on this thread, so that a read which the caller gave up on counts too.
            if pages and page_bytes == self._page_bytes:
                seconds_per_page = (time.monotonic() - start_time) / len(pages)
                self._page_seconds = 0.75 * (self.load_seconds_per_page or seconds_per_page) + 0.25 * seconds_per_page
                self._measured_at = time.monotonic()
            return pages, sum(map(len, found.values()))

        pages, size = await self._run("load", read) or ({}, 0)
        self.add_metric("bytes", size, "load")
        corrupt_keys = [key for key, page in pages.items() if page is None]
        if corrupt_keys:  # unless they are deleted, they would never be saved again
            self.add_metric("errors", len(corrupt_keys), "verify")
            await self._run("drop", lambda: self.tier.delete(corrupt_keys), is_write=True)
        return {key: page for key, page in pages.items() if page is not None}

    async def put(self, pages: dict[bytes, PageData]) -> None:
        """Stores the pages that the tier lacks. It does nothing for a moment after a write has failed."""

        def write() -> int:
            lacking = [key for key, is_stored in zip(pages, self.tier.has(list(pages)), strict=True) if not is_stored]
            if values := {key: encode_page(key, pages[key], self._planes) for key in lacking}:
                self.tier.put(values)
            return sum(map(len, values.values()))

        if time.monotonic() - self._write_failed_at > RETRY_SECONDS:
            self.add_metric("bytes", await self._run("save", write, is_write=True) or 0, "save")

    async def _run(self, operation: str, work: Callable[[], T], is_write: bool = False) -> T | None:
        """Runs `work` on one of the tier's threads, and returns its result, or None if it failed or the tier is down.

        A failed write does not take the tier down. A call that has begun runs on even if its caller is cancelled.
        """
        semaphore = self._executors[operation == "save"][0]
        await semaphore.acquire()  # the wait for a thread does not count towards the timeout
        call = asyncio.create_task(self._call(operation, work, is_write))
        call.add_done_callback(lambda _: semaphore.release())
        return await asyncio.shield(call)

    async def _call(self, operation: str, work: Callable[[], T], is_write: bool) -> T | None:
        start_time = time.monotonic()
        if not self.is_up:
            return None
        try:
            return await self._run_with_timeout(work, operation == "save")
        except Exception as error:
            self.add_metric("errors", 1, operation)
            self._fail(str(error) or f"no answer within {time.monotonic() - start_time:.2g} s", is_write)
            return None
        finally:
            self.add_metric("calls", 1, operation)
            self.add_metric("seconds", time.monotonic() - start_time, operation)

    async def _run_with_timeout(self, work: Callable[[], T], writes: bool = False) -> T:
        async with asyncio.timeout(self.tier.url.timeout * (_WRITE_TIMEOUT_FACTOR if writes else 1)):
            return await asyncio.wrap_future(self._executors[writes][1].submit(work))

    def _fail(self, cause: str, is_write: bool) -> None:
        if is_write:
            if time.monotonic() - self._write_failed_at > MEASUREMENT_TTL_SECONDS:
                self.tier.warn(f"could not be written to: {cause}")
            self._write_failed_at = time.monotonic()
        elif self.is_up:
            self.is_up = False
            self._recovery = asyncio.create_task(self._recover())
            self.tier.warn(f"is down, and its pages will be recomputed: {cause}")

    async def _recover(self) -> None:
        while not self.is_up:
            await asyncio.sleep(RETRY_SECONDS)
            try:
                await self._run_with_timeout(self._probe)
            except Exception:
                self.add_metric("errors", 1, "open")
            else:
                self.is_up = True
                self.tier.warn("is up again")

    def _probe(self) -> None:
        self.tier.open()
        self.tier.has([bytes(32)])
