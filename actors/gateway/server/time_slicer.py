"""Sharing the event loop, so that a burst of calls or a large reply does not halt the streams that are running."""

import asyncio
import heapq
import itertools
import time

SLICE_SECONDS = 0.005  # of work between two looks at the sockets

_WOKEN_AT_ONCE = 16  # of each line

_Line = list[tuple[int, asyncio.Future[None]]]  # a heap, by ticket


class TimeSlicer:
    """Lets tasks go on until a slice of time is used up. The others wait, in order, for the loop's later turns."""

    def __init__(self) -> None:
        self._slice_ends: float | None = None  # None until a task has gone on in this turn
        self._urgent: _Line = []
        self._others: _Line = []
        self._lines = [self._urgent, self._others]
        self._tickets = itertools.count()

    async def wait_for_turn(self, urgent: bool = False) -> None:
        """Is awaited before a step of work. An `urgent` one is short, and has a line of its own."""
        line = self._urgent if urgent else self._others
        if not line and self._has_time():
            return
        ticket = next(self._tickets)
        while True:
            woken = asyncio.get_running_loop().create_future()
            heapq.heappush(line, (ticket, woken))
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
        self._lines.reverse()  # the first task that is woken may use up the slice
        for line in self._lines * _WOKEN_AT_ONCE:
            if line:
                _, woken = heapq.heappop(line)
                if not woken.done():
                    woken.set_result(None)
        if self._urgent or self._others:  # those that were woken may all be cancelled before they run
            asyncio.get_running_loop().call_soon(self._has_time)
