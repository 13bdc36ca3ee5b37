"""Moving the streams off a replica that is leaving, with their KV pages.

Each stream runs on where it is while its pages are copied. Then it is aborted there and submitted to the new lane,
which has only its last few tokens to compute. So it pauses for about two steps, however long it is.
"""

import asyncio
import math
import time

from shoal.actors.gateway.dispatch import Dispatcher
from shoal.actors.gateway.lane import Lane
from shoal.actors.gateway.stream import Stream

AT_ONCE = 4  # few, so that their last tokens add little to any one step
SEAT_SECONDS = 30  # that a stream runs on while no other lane has a seat for it
ALONE_SECONDS = 5  # with no other lane open: word of a successor, by way of the controller, may come after the leave
LIMIT_SECONDS = 90  # after which the rest are taken back, to be recomputed
_POLL_SECONDS = 0.05


async def hand_over(dispatcher: Dispatcher, lanes: list[Lane]) -> None:
    """Returns when the lanes are empty, or the rest must be taken back."""
    todo = iter([(lane, stream) for lane in lanes for stream in lane.streams])
    began, alone_since = time.monotonic(), math.inf

    def is_alone() -> bool:
        nonlocal alone_since
        alone_since = math.inf if dispatcher.open_lanes() else min(alone_since, time.monotonic())
        return time.monotonic() - alone_since > ALONE_SECONDS

    async def move_some() -> None:
        for source, stream in todo:
            while stream in source.streams and not (is_alone() or dispatcher.stopped):
                await _move(dispatcher, source, stream, crowd=time.monotonic() - began > SEAT_SECONDS)

    try:
        async with asyncio.timeout(LIMIT_SECONDS):
            await asyncio.gather(*(move_some() for _ in range(AT_ONCE)))
    except TimeoutError:
        pass


async def _move(dispatcher: Dispatcher, source: Lane, stream: Stream, crowd: bool) -> None:
    """One attempt."""
    if not (lanes := dispatcher.suitable(stream) if crowd else dispatcher.with_seats(stream)):
        await asyncio.sleep(_POLL_SECONDS)
        return
    target, _ = dispatcher.choose(stream, lanes)
    release = target.expect(stream)
    try:
        prepared = await target.prepare(stream, source)
    finally:
        release()
    dispatcher.meter.transferred(prepared.fetched if prepared else 0)
    if prepared and stream in source.streams and dispatcher.lanes.is_open(target):
        dispatcher.place(stream, target, target.uncached(stream))
        dispatcher.meter.moved("migrated", len(stream.unfinished))
