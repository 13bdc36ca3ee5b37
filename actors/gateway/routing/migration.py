"""Moving the streams off a replica that is leaving, with their KV pages.

Each stream runs on where it is while its pages are copied. Then it is aborted there and submitted to the new lane,
which has only its last few tokens to compute. So it pauses for about two steps, however long it is.
"""

import asyncio
import math
import time

from shoal.actors.gateway.routing.engine_client import EngineClient
from shoal.actors.gateway.routing.router import Router
from shoal.actors.gateway.routing.stream import RequestStream

MAX_CONCURRENT_MIGRATIONS = 4  # few, so that their last tokens add little to any one step
CAPACITY_WAIT_SECONDS = 30  # that a stream runs on while no other lane has a seat for it
NO_TARGET_WAIT_SECONDS = (
    5  # with no other lane open: word of a successor, by way of the controller, may come after the leave
)
MIGRATION_TIMEOUT_SECONDS = 90  # after which the rest are taken back, to be recomputed
_POLL_SECONDS = 0.05


async def migrate_streams(dispatcher: Router, lanes: list[EngineClient]) -> None:
    """Returns when the lanes are empty, or the rest must be taken back."""
    todo = iter([(lane, stream) for lane in lanes for stream in lane.streams])
    began, alone_since = time.monotonic(), math.inf

    def is_alone() -> bool:
        nonlocal alone_since
        alone_since = math.inf if dispatcher.available_engines() else min(alone_since, time.monotonic())
        return time.monotonic() - alone_since > NO_TARGET_WAIT_SECONDS

    async def move_some() -> None:
        for source, stream in todo:
            while stream in source.streams and not (is_alone() or dispatcher.is_fully_paused):
                await _move(dispatcher, source, stream, crowd=time.monotonic() - began > CAPACITY_WAIT_SECONDS)

    try:
        async with asyncio.timeout(MIGRATION_TIMEOUT_SECONDS):
            await asyncio.gather(*(move_some() for _ in range(MAX_CONCURRENT_MIGRATIONS)))
    except TimeoutError:
        pass


async def _move(dispatcher: Router, source: EngineClient, stream: RequestStream, crowd: bool) -> None:
    """One attempt."""
    if not (lanes := dispatcher.eligible_engines(stream) if crowd else dispatcher.engines_with_capacity(stream)):
        await asyncio.sleep(_POLL_SECONDS)
        return
    target, _ = dispatcher.choose_engine(stream, lanes)
    release = target.reserve_capacity(stream)
    try:
        prepared = await target.prefetch_kv(stream, source)
    finally:
        release()
    dispatcher.meter.record_kv_transfer(prepared.fetched_bytes if prepared else 0)
    if prepared and stream in source.streams and dispatcher.engines.is_available(target):
        dispatcher.dispatch(stream, target, target.num_uncached_tokens(stream))
        dispatcher.meter.record_moved("migrated", len(stream.unfinished))
