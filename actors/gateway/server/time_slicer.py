"""Shares the event loop among calls, so that a burst of calls or a large reply does not stall running streams."""

import asyncio
import heapq
import itertools
import time

SLICE_SECONDS = 0.005  # how long tasks may work before the event loop polls its sockets again

_WOKEN_AT_ONCE = 16  # tasks woken from each queue in one turn

_WaitQueue = list[tuple[int, asyncio.Future[None]]]  # a heap of waiting tasks, in order of arrival


class TimeSlicer:
    """Lets tasks run until a time slice is used up. The rest wait, in order, for later turns of the event loop."""

    def __init__(self) -> None:
        self._slice_ends: float | None = None  # None until a task has run in this turn
        self._urgent: _WaitQueue = []
        self._normal: _WaitQueue = []
        self._queues = [self._urgent, self._normal]
        self._tickets = itertools.count()

    async def wait_for_turn(self, urgent: bool = False) -> None:
        """Waits until the caller may do one step of work. Short steps are `urgent`, and have a queue of their own."""
        queue = self._urgent if urgent else self._normal
        if not queue and self._has_time():
            return
        ticket = next(self._tickets)
        while True:
            woken = asyncio.get_running_loop().create_future()
            heapq.heappush(queue, (ticket, woken))
            self._has_time()  # makes sure that a next turn is scheduled
            await woken
            if self._has_time():
                return

    def _has_time(self) -> bool:
        """Returns whether this turn's slice has time left. A turn's first call also schedules the next turn."""
        now = time.monotonic()
        if self._slice_ends is None:
            self._slice_ends = now + SLICE_SECONDS
            asyncio.get_running_loop().call_soon(self._next_turn)
        return now < self._slice_ends

    def _next_turn(self) -> None:
        """Ends the slice, and wakes the oldest tasks of the two queues alternately."""
        self._slice_ends = None
        self._queues.reverse()  # the queues take turns to go first, since one task may use up the slice
        for queue in self._queues * _WOKEN_AT_ONCE:
            if queue:
                _, woken = heapq.heappop(queue)
                if not woken.done():
                    woken.set_result(None)
        if self._urgent or self._normal:  # those that were woken may all be cancelled before they run
            asyncio.get_running_loop().call_soon(self._has_time)
