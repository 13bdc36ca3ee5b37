"""What a gateway's calls share, over HTTP and gRPC alike, and what each of them holds of it."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from shoal.actors.gateway.server.memory_budget import MemoryBudget, MemoryReservation
from shoal.actors.gateway.server.time_slicer import TimeSlicer
from shoal.actors.gateway.telemetry.context import CLIENT_CLOSED_REQUEST
from shoal.api import memory_quota
from shoal.api.errors import ApiError
from shoal.api.serialization.validation import BodyScan, scan_body
from shoal.configs.settings import Settings

INLINE_BYTES = 32 << 10  # a larger body is worked on in a thread, so that streams keep flowing

_LARGE_BYTES = 1 << 20
_CALL_BYTES = 48 << 10  # of memory, for the connection, the tasks and the records of any call
_WAITING_THREADS = 64  # of one pool, that may wait for memory
_STEP_BYTES = 1 << 20  # a thread asks the loop for memory in steps of at least this

T = TypeVar("T")


class PreprocessingPool:
    """A pool in which `count` threads work at once. Calls wait for it on the loop, where they can be cancelled."""

    def __init__(self, count: int, name: str) -> None:
        self.executor = ThreadPoolExecutor(count + _WAITING_THREADS, thread_name_prefix=name)
        self.work_slots = asyncio.Semaphore(count)
        # A call has a thread before it asks for a place. Otherwise calls with no thread could hold all the places.
        self.free_threads = asyncio.Semaphore(count + _WAITING_THREADS)


class GatewayResources:
    def __init__(self, settings: Settings) -> None:
        self.time_slicer = TimeSlicer()
        # Bodies have a budget of their own until they are prepared. So those that arrive slowly or stall never keep
        # memory from one that has arrived.
        self.body_budget = MemoryBudget(settings.gateway_memory_bytes // 4)
        self.memory_budget = MemoryBudget(settings.gateway_memory_bytes - self.body_budget.capacity_bytes)
        # Each kind of work has its own threads, so that a queue of one delays no other.
        self._large = PreprocessingPool(2, "large-body")
        self._medium = PreprocessingPool(2, "medium-body")
        self._small = PreprocessingPool(4, "small-body")
        self._images = PreprocessingPool(8, "images")
        self._surveyor = ThreadPoolExecutor(1, thread_name_prefix="survey")  # each busy thread slows the loop
        self.num_open_calls = 0

    async def scan_body(self, body: bytes | bytearray) -> BodyScan:
        if len(body) > _LARGE_BYTES:
            return await asyncio.wrap_future(self._surveyor.submit(scan_body, body))
        await self.time_slicer.wait_for_turn()
        return scan_body(body)

    def thread_pool_for(self, size: int, has_images: bool) -> PreprocessingPool:
        if has_images:
            return self._images
        if size > _LARGE_BYTES:
            return self._large
        return self._medium if size > INLINE_BYTES else self._small

    @contextlib.contextmanager
    def open_call(self) -> Iterator["CallResources"]:
        call = CallResources(self)
        self.num_open_calls += 1
        try:
            yield call
        finally:
            self.num_open_calls -= 1
            call.close()


class CallResources:
    """One call's memory and time, from its arrival to the end of its reply."""

    __slots__ = (
        "_thread",
        "arrival_time",
        "body_reservation",
        "gateway",
        "memory_reservation",
        "time_slicer",
        "timeout_seconds",
    )

    def __init__(self, gateway: GatewayResources) -> None:
        self.gateway = gateway
        self.time_slicer = gateway.time_slicer
        self.arrival_time = time.monotonic()
        self.timeout_seconds: float | None = None  # seconds from then
        self.body_reservation = MemoryReservation(gateway.body_budget)
        self.memory_reservation = MemoryReservation(gateway.memory_budget)
        self._thread: asyncio.Future[Any] | None = None  # its work in a thread, until that has ended

    def set_timeout(self, given: object) -> None:
        """Takes a body's `timeout` before it is validated. The schema refuses one that is passed over here."""
        if isinstance(given, int | float) and 0 < given <= 1e9:
            self.timeout_seconds = given

    @property
    def seconds_left(self) -> float | None:
        return self.timeout_seconds and self.arrival_time + self.timeout_seconds - time.monotonic()

    def deadline_error(self) -> ApiError:
        message = f"the call did not finish within its timeout of {self.timeout_seconds:g} s"
        return ApiError(message, 504, code="deadline_exceeded")

    async def run_with_deadline(self, work: Awaitable[T], leaving: Callable[[], Awaitable[object]] | None = None) -> T:
        """Awaits the work, but cancels it and raises ApiError at the deadline, or when `leaving` returns."""
        working = asyncio.ensure_future(work)
        tasks: list[asyncio.Future[Any]] = [working, *([asyncio.ensure_future(leaving())] if leaving else [])]
        try:
            done, _ = await asyncio.wait(tasks, timeout=self.seconds_left, return_when=asyncio.FIRST_COMPLETED)
            if working in done:
                return working.result()
            raise ApiError("the client has left", CLIENT_CLOSED_REQUEST) if done else self.deadline_error()
        finally:
            for task in tasks:
                task.cancel()

    async def run_inline(self, work: Callable[[], T], memory: int) -> T:
        """Runs short work on the loop. `memory` is what the call holds beside what the work asks for."""
        tally = _InlineAllowance(max(self.memory_reservation.size_bytes, _CALL_BYTES) + memory)
        growing = self.memory_reservation.grow_to(tally.kept)
        await (self.run_with_deadline(growing) if self.timeout_seconds else growing)
        await self.time_slicer.wait_for_turn()
        with memory_quota.use_quota(tally):
            result = work()
        self.memory_reservation.resize(tally.kept)
        return result

    async def run_in_thread(self, threads: PreprocessingPool, work: Callable[[], T], memory: int) -> T:
        """Runs the work in a thread. If this is cancelled, the work ends when it next asks for memory."""
        asker = _ThreadAllowance(
            self.memory_reservation, threads, max(self.memory_reservation.size_bytes, _CALL_BYTES) + memory
        )
        await threads.free_threads.acquire()
        try:
            await asker.begin()
        except BaseException:
            asker.leave_place()
            threads.free_threads.release()
            raise

        def run() -> T:
            with memory_quota.use_quota(asker):
                return work()

        def end(thread: asyncio.Future[T]) -> None:
            thread.exception()  # nobody else may be left to take it
            asker.leave_place()
            threads.free_threads.release()
            self.memory_reservation.resize(asker.kept)
            self._thread = None

        self._thread = thread = asyncio.wrap_future(threads.executor.submit(run))
        thread.add_done_callback(end)
        try:
            return await asyncio.shield(thread)
        finally:
            asker.abandon()

    def close(self) -> None:
        """Gives back the call's memory, once no thread uses it."""
        if self._thread:
            self._thread.add_done_callback(lambda _: self.close())
        else:
            self.body_reservation.resize(0)
            self.memory_reservation.resize(0)


class _InlineAllowance:
    """The allowance of work on the loop, which cannot wait and needs little."""

    def __init__(self, kept: int) -> None:
        self.kept = kept

    def reserve(self, kept: int, working: int) -> None:
        self.kept += kept


class _ThreadAllowance:
    """The allowance of work in a thread. While that waits for memory, another call has its place in the pool."""

    def __init__(self, share: MemoryReservation, threads: PreprocessingPool, kept: int) -> None:
        self.kept = kept
        self._share = share
        self._places = threads.work_slots
        self._has_place = False
        self._loop = asyncio.get_running_loop()
        self._abandoned = False
        self._growing: asyncio.Task[Any] | None = None  # for the thread, which waits until it has ended

    def reserve(self, kept: int, working: int) -> None:
        self.kept += kept
        needed = self.kept + working
        if needed > self._share.size_bytes and not self._abandoned:
            asyncio.run_coroutine_threadsafe(self._grow_for_thread(needed + _STEP_BYTES), self._loop).result()
        if self._abandoned:
            raise ApiError("nobody waits for the call any more", CLIENT_CLOSED_REQUEST)

    async def begin(self) -> None:
        await self._take_place()
        await self._grow(self.kept)

    async def _grow_for_thread(self, size: int) -> None:
        if not self._abandoned:
            self._growing = asyncio.current_task()
            with contextlib.suppress(asyncio.CancelledError):
                await self._grow(size)

    async def _grow(self, size: int) -> None:
        if not self._share.budget.can_grant(self._share, size):
            self.leave_place()
        await self._share.grow_to(size)
        await self._take_place()

    async def _take_place(self) -> None:
        if not self._has_place:
            await self._places.acquire()
            self._has_place = True

    def leave_place(self) -> None:
        if self._has_place:
            self._has_place = False
            self._places.release()

    def abandon(self) -> None:
        self._abandoned = True
        if self._growing:
            self._growing.cancel()
