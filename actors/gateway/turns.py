"""Sharing the event loop, so that a burst of calls or a large reply does not halt the streams that are running."""

import asyncio
import heapq
import itertools
import time

SLICE_SECONDS = 0.005  # of work between two looks at the sockets

_WOKEN_AT_ONCE = 32


class Turns:
    """Lets tasks go on until a slice of time is used up. The others wait, in order, for the loop's later turns."""

    def __init__(self) -> None:
        self._slice_ends: float | None = None  # None until a task has gone on in this turn
        self._waiting: list[tuple[bool, int, asyncio.Future[None]]] = []  # a heap
        self._tickets = itertools.count()

    async def take(self, urgent: bool = False) -> None:
        """Is awaited before a step of work. An `urgent` one is short, and goes before the others that wait."""
        if not self._waiting and self._has_time():
            return
        ticket = next(self._tickets)
        while True:
            woken = asyncio.get_running_loop().create_future()
            heapq.heappush(self._waiting, (not urgent, ticket, woken))
            self._has_time()  # this sees to it that there is a next turn
            await woken
            if self._has_time():
                return

    def _has_time(self) -> bool:
        now = time.monotonic()
        if self._slice_ends is None:
            self._slice_ends = now + SLICE_SECONDS
            asyncio.get_running_loop().call_soon(self._next_turn)
        return now < self._slice_ends

    def _next_turn(self) -> None:
        self._slice_ends = None
        for _ in range(min(_WOKEN_AT_ONCE, len(self._waiting))):
            woken = heapq.heappop(self._waiting)[2]
            if not woken.done():
                woken.set_result(None)
        if self._waiting:  # those that were woken may all be cancelled before they run
            asyncio.get_running_loop().call_soon(self._has_time)
