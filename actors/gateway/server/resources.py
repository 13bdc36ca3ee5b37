"""The memory, threads and event-loop time that a gateway's calls share, over HTTP and gRPC alike."""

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

INLINE_BYTES = 32 << 10  # a larger body is preprocessed in a thread, so that streams keep flowing

_LARGE_BYTES = 1 << 20
_CALL_BYTES = 48 << 10  # the memory that any call needs for its connection, tasks and records
_WAITING_THREADS = 64  # extra threads in each pool, for work that is waiting for memory
_STEP_BYTES = 1 << 20  # a thread grows its reservation by at least this much at a time

T = TypeVar("T")


class PreprocessingPool:
    """A thread pool in which `count` threads work at once. Calls queue on the event loop, so they can be cancelled."""

    def __init__(self, count: int, name: str) -> None:
        self.executor = ThreadPoolExecutor(count + _WAITING_THREADS, thread_name_prefix=name)
        self.work_slots = asyncio.Semaphore(count)
        # A call takes a thread before a work slot. Otherwise calls with no thread could hold all the slots.
        self.free_threads = asyncio.Semaphore(count + _WAITING_THREADS)


class GatewayResources:
    """One gateway's memory budgets, preprocessing pools and time slicer."""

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
        self._scanner = ThreadPoolExecutor(1, thread_name_prefix="survey")  # each busy thread slows the loop
        self.num_open_calls = 0

    async def scan_body(self, body: bytes | bytearray) -> BodyScan:
        """Scans a body without parsing it, for its timeout, images and memory needs. A large body uses a thread."""
        if len(body) > _LARGE_BYTES:
            return await asyncio.wrap_future(self._scanner.submit(scan_body, body))
        await self.time_slicer.wait_for_turn()
        return scan_body(body)

    def thread_pool_for(self, size: int, has_images: bool) -> PreprocessingPool:
        """Returns the pool that preprocesses a body of `size` bytes."""
        if has_images:
            return self._images
        if size > _LARGE_BYTES:
            return self._large
        return self._medium if size > INLINE_BYTES else self._small

    @contextlib.contextmanager
    def open_call(self) -> Iterator["CallResources"]:
        """Provides a new call's resources, and releases them on exit."""
        call = CallResources(self)
        self.num_open_calls += 1
        try:
            yield call
        finally:
            self.num_open_calls -= 1
            call.close()


class CallResources:
    """Holds one call's memory reservations and deadline, from its arrival to the end of its reply."""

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
        self.timeout_seconds: float | None = None  # counted from `arrival_time`
        self.body_reservation = MemoryReservation(gateway.body_budget)
        self.memory_reservation = MemoryReservation(gateway.memory_budget)
        self._thread: asyncio.Future[Any] | None = None  # the call's work in a thread, while it runs

    def set_timeout(self, value: object) -> None:
        """Sets the timeout from a body's unvalidated `timeout` field. An invalid value is left for the schema to
        refuse.
        """
        if isinstance(value, int | float) and 0 < value <= 1e9:
            self.timeout_seconds = value

    @property
    def seconds_left(self) -> float | None:
        """The time until the call's deadline, or None if it has no timeout."""
        if not self.timeout_seconds:
            return None
        return self.arrival_time + self.timeout_seconds - time.monotonic()

    def deadline_error(self) -> ApiError:
        """Returns the 504 for a call that has passed its deadline."""
        message = f"the call did not finish within its timeout of {self.timeout_seconds:g} s"
        return ApiError(message, 504, code="deadline_exceeded")

    async def run_with_deadline(
        self, work: Awaitable[T], wait_for_disconnect: Callable[[], Awaitable[object]] | None = None
    ) -> T:
        """Awaits the work. Cancels it and raises ApiError at the deadline, or when `wait_for_disconnect` returns."""
        working = asyncio.ensure_future(work)
        tasks: list[asyncio.Future[Any]] = [working]
        if wait_for_disconnect:
            tasks.append(asyncio.ensure_future(wait_for_disconnect()))
        try:
            done, _ = await asyncio.wait(tasks, timeout=self.seconds_left, return_when=asyncio.FIRST_COMPLETED)
            if working in done:
                return working.result()
            if done:
                raise ApiError("the client has left", CLIENT_CLOSED_REQUEST)
            raise self.deadline_error()
        finally:
            for task in tasks:
                task.cancel()

    async def run_inline(self, work: Callable[[], T], memory: int) -> T:
        """Runs short work on the event loop. `memory` is the bytes to reserve besides what the work itself reserves."""
        quota = _InlineQuota(max(self.memory_reservation.size_bytes, _CALL_BYTES) + memory)
        growing = self.memory_reservation.grow_to(quota.kept)
        await (self.run_with_deadline(growing) if self.timeout_seconds else growing)
        await self.time_slicer.wait_for_turn()
        with memory_quota.use_quota(quota):
            result = work()
        self.memory_reservation.resize(quota.kept)
        return result

    async def run_in_thread(self, pool: PreprocessingPool, work: Callable[[], T], memory: int) -> T:
        """Runs work in a thread. `memory` is the bytes to reserve besides what the work itself reserves.

        If this is cancelled, the work ends when it next reserves memory.
        """
        initial_bytes = max(self.memory_reservation.size_bytes, _CALL_BYTES) + memory
        quota = _ThreadQuota(self.memory_reservation, pool, initial_bytes)
        await pool.free_threads.acquire()
        try:
            await quota.begin()
        except BaseException:
            quota.release_slot()
            pool.free_threads.release()
            raise

        def run() -> T:
            with memory_quota.use_quota(quota):
                return work()

        def on_thread_done(thread: asyncio.Future[T]) -> None:
            thread.exception()  # marks any exception as retrieved, since the caller may have been cancelled
            quota.release_slot()
            pool.free_threads.release()
            self.memory_reservation.resize(quota.kept)
            self._thread = None

        thread = asyncio.wrap_future(pool.executor.submit(run))
        self._thread = thread
        thread.add_done_callback(on_thread_done)
        try:
            return await asyncio.shield(thread)
        finally:
            quota.abandon()

    def close(self) -> None:
        """Releases the call's memory, as soon as no thread is using it."""
        if self._thread:
            self._thread.add_done_callback(lambda _: self.close())
        else:
            self.body_reservation.resize(0)
            self.memory_reservation.resize(0)


class _InlineQuota:
    """The memory quota of work on the event loop. That work needs little and cannot wait, so it is only counted."""

    def __init__(self, kept: int) -> None:
        self.kept = kept

    def reserve(self, kept: int, working: int) -> None:
        """Counts `kept` bytes that outlive the work. Temporary `working` bytes are ignored."""
        self.kept += kept


class _ThreadQuota:
    """The memory quota of work in a thread. While the work waits for memory, another call may use its work slot."""

    def __init__(self, reservation: MemoryReservation, pool: PreprocessingPool, kept: int) -> None:
        self.kept = kept
        self._reservation = reservation
        self._work_slots = pool.work_slots
        self._has_slot = False
        self._loop = asyncio.get_running_loop()
        self._abandoned = False
        self._growing: asyncio.Task[Any] | None = None  # the task that the blocked thread is waiting for

    def reserve(self, kept: int, working: int) -> None:
        """Blocks the thread until there is room for `kept` more lasting bytes and `working` temporary bytes."""
        self.kept += kept
        needed = self.kept + working
        if needed > self._reservation.size_bytes and not self._abandoned:
            asyncio.run_coroutine_threadsafe(self._grow_for_thread(needed + _STEP_BYTES), self._loop).result()
        if self._abandoned:
            raise ApiError("nobody waits for the call any more", CLIENT_CLOSED_REQUEST)

    async def begin(self) -> None:
        """Waits for a work slot and the initial memory, before the thread starts."""
        await self._acquire_slot()
        await self._grow(self.kept)

    async def _grow_for_thread(self, size: int) -> None:
        if not self._abandoned:
            self._growing = asyncio.current_task()
            with contextlib.suppress(asyncio.CancelledError):
                await self._grow(size)

    async def _grow(self, size: int) -> None:
        """Grows the reservation to `size` bytes, and gives up the work slot for as long as it has to wait."""
        if not self._reservation.budget.can_grant(self._reservation, size):
            self.release_slot()
        await self._reservation.grow_to(size)
        await self._acquire_slot()

    async def _acquire_slot(self) -> None:
        if not self._has_slot:
            await self._work_slots.acquire()
            self._has_slot = True

    def release_slot(self) -> None:
        """Releases the work slot, if it is held."""
        if self._has_slot:
            self._has_slot = False
            self._work_slots.release()

    def abandon(self) -> None:
        """Makes the thread's current or next `reserve` raise, because nobody needs its result."""
        self._abandoned = True
        if self._growing:
            self._growing.cancel()
