"""What a gateway's calls share, over HTTP and gRPC alike, and what each of them holds of it."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from shoal.actors.gateway.budget import Budget, Share
from shoal.actors.gateway.turns import Turns
from shoal.actors.gateway.visit import HUNG_UP
from shoal.api import allowance
from shoal.api.errors import ApiError
from shoal.api.parsing import Survey, survey
from shoal.configs.settings import Settings

INLINE_BYTES = 32 << 10  # a larger body is worked on in a thread, so that streams keep flowing

_LARGE_BYTES = 1 << 20
_CALL_BYTES = 48 << 10  # of memory, for the connection, the tasks and the records of any call
_WAITING_THREADS = 64  # of one pool, that may wait for memory
_STEP_BYTES = 1 << 20  # a thread asks the loop for memory in steps of at least this

T = TypeVar("T")


class Threads:
    """A pool in which `count` threads work at once. Calls wait for it on the loop, where they can be cancelled."""

    def __init__(self, count: int, name: str) -> None:
        self.executor = ThreadPoolExecutor(count + _WAITING_THREADS, thread_name_prefix=name)
        self.places = asyncio.Semaphore(count)
        # A call has a thread before it asks for a place. Otherwise calls with no thread could hold all the places.
        self.free_threads = asyncio.Semaphore(count + _WAITING_THREADS)


class GatewayResources:
    def __init__(self, settings: Settings) -> None:
        self.turns = Turns()
        # Bodies have a budget of their own until they are prepared. So those that arrive slowly or stall never keep
        # memory from one that has arrived.
        self.bodies = Budget(settings.gateway_memory_bytes // 4)
        self.memory = Budget(settings.gateway_memory_bytes - self.bodies.size)
        # Each kind of work has its own threads, so that a queue of one delays no other.
        self._large = Threads(2, "large-body")
        self._medium = Threads(2, "medium-body")
        self._small = Threads(4, "small-body")
        self._images = Threads(8, "images")
        self._surveyor = ThreadPoolExecutor(1, thread_name_prefix="survey")  # each busy thread slows the loop
        self.open_calls = 0

    async def survey(self, body: bytes | bytearray) -> Survey:
        if len(body) > _LARGE_BYTES:
            return await asyncio.wrap_future(self._surveyor.submit(survey, body))
        await self.turns.take()
        return survey(body)

    def threads_for(self, size: int, has_images: bool) -> Threads:
        if has_images:
            return self._images
        if size > _LARGE_BYTES:
            return self._large
        return self._medium if size > INLINE_BYTES else self._small

    @contextlib.contextmanager
    def call(self) -> Iterator["CallResources"]:
        call = CallResources(self)
        self.open_calls += 1
        try:
            yield call
        finally:
            self.open_calls -= 1
            call.close()


class CallResources:
    """One call's memory and time, from its arrival to the end of its reply."""

    __slots__ = ("_thread", "arrived", "body", "gateway", "memory", "timeout", "turns")

    def __init__(self, gateway: GatewayResources) -> None:
        self.gateway = gateway
        self.turns = gateway.turns
        self.arrived = time.monotonic()
        self.timeout: float | None = None  # seconds from then
        self.body = Share(gateway.bodies)
        self.memory = Share(gateway.memory)
        self._thread: asyncio.Future[Any] | None = None  # its work in a thread, until that has ended

    def set_timeout(self, given: object) -> None:
        """Takes a body's `timeout` before it is validated. The schema refuses one that is passed over here."""
        if isinstance(given, int | float) and 0 < given <= 1e9:
            self.timeout = given

    @property
    def seconds_left(self) -> float | None:
        return self.timeout and self.arrived + self.timeout - time.monotonic()

    def late(self) -> ApiError:
        message = f"the call did not finish within its timeout of {self.timeout:g} s"
        return ApiError(message, 504, code="deadline_exceeded")

    async def in_time(self, work: Awaitable[T], leaving: Callable[[], Awaitable[object]] | None = None) -> T:
        """Awaits the work, but cancels it and raises ApiError at the deadline, or when `leaving` returns."""
        working = asyncio.ensure_future(work)
        tasks: list[asyncio.Future[Any]] = [working, *([asyncio.ensure_future(leaving())] if leaving else [])]
        try:
            done, _ = await asyncio.wait(tasks, timeout=self.seconds_left, return_when=asyncio.FIRST_COMPLETED)
            if working in done:
                return working.result()
            raise ApiError("the client has left", HUNG_UP) if done else self.late()
        finally:
            for task in tasks:
                task.cancel()

    async def prepare_here(self, work: Callable[[], T], memory: int) -> T:
        """Runs short work on the loop. `memory` is what the call holds beside what the work asks for."""
        tally = _Tally(max(self.memory.size, _CALL_BYTES) + memory)
        growing = self.memory.grow_to(tally.kept)
        await (self.in_time(growing) if self.timeout else growing)
        await self.turns.take()
        with allowance.within(tally):
            result = work()
        self.memory.resize(tally.kept)
        return result

    async def prepare_in(self, threads: Threads, work: Callable[[], T], memory: int) -> T:
        """Runs the work in a thread. If this is cancelled, the work ends when it next asks for memory."""
        asker = _ThreadAllowance(self.memory, threads, max(self.memory.size, _CALL_BYTES) + memory)
        await threads.free_threads.acquire()
        try:
            await asker.begin()
        except BaseException:
            asker.leave_place()
            threads.free_threads.release()
            raise

        def run() -> T:
            with allowance.within(asker):
                return work()

        def end(thread: asyncio.Future[T]) -> None:
            thread.exception()  # nobody else may be left to take it
            asker.leave_place()
            threads.free_threads.release()
            self.memory.resize(asker.kept)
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
            self.body.resize(0)
            self.memory.resize(0)


class _Tally:
    """The allowance of work on the loop, which cannot wait and needs little."""

    def __init__(self, kept: int) -> None:
        self.kept = kept

    def take(self, kept: int, working: int) -> None:
        self.kept += kept


class _ThreadAllowance:
    """The allowance of work in a thread. While that waits for memory, another call has its place in the pool."""

    def __init__(self, share: Share, threads: Threads, kept: int) -> None:
        self.kept = kept
        self._share = share
        self._places = threads.places
        self._has_place = False
        self._loop = asyncio.get_running_loop()
        self._abandoned = False
        self._growing: asyncio.Task[Any] | None = None  # for the thread, which waits until it has ended

    def take(self, kept: int, working: int) -> None:
        self.kept += kept
        needed = self.kept + working
        if needed > self._share.size and not self._abandoned:
            asyncio.run_coroutine_threadsafe(self._grow_for_thread(needed + _STEP_BYTES), self._loop).result()
        if self._abandoned:
            raise ApiError("nobody waits for the call any more", HUNG_UP)

    async def begin(self) -> None:
        await self._take_place()
        await self._grow(self.kept)

    async def _grow_for_thread(self, size: int) -> None:
        if not self._abandoned:
            self._growing = asyncio.current_task()
            with contextlib.suppress(asyncio.CancelledError):
                await self._grow(size)

    async def _grow(self, size: int) -> None:
        if not self._share.budget.fits(self._share, size):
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
