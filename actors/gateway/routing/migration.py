"""Migrates the streams of a draining replica to other engines, together with their KV pages.

Each stream keeps running on its source engine while its pages are copied. It is then aborted there and submitted to the
destination engine, which has only the last few tokens to compute. So a stream of any length pauses for about two
steps.
"""

import asyncio
import contextlib
import math
import time

from shoal.actors.gateway.routing.engine_client import EngineClient
from shoal.actors.gateway.routing.router import Router
from shoal.actors.gateway.routing.stream import RequestStream

# Few streams migrate at once, so that their last tokens add little to any one step.
MAX_CONCURRENT_MIGRATIONS = 4
# After this long, a stream migrates even to an engine that has no capacity for it.
CAPACITY_WAIT_SECONDS = 30
# How long to wait while no engine is available, before the remaining streams are requeued. It is not zero, because the
# controller may announce the replacement replica only after the drain has begun.
NO_DESTINATION_WAIT_SECONDS = 5
# After this long, the remaining streams are requeued and recomputed.
MIGRATION_TIMEOUT_SECONDS = 90
_POLL_SECONDS = 0.05


async def migrate_streams(router: Router, sources: list[EngineClient]) -> None:
    """Migrates every stream off the source engines. The caller must requeue any that are left when this returns."""
    remaining = iter([(source, stream) for source in sources for stream in source.streams])
    start_time = time.monotonic()
    no_engine_since = math.inf

    def has_waited_too_long_for_engine() -> bool:
        nonlocal no_engine_since
        no_engine_since = math.inf if router.available_engines() else min(no_engine_since, time.monotonic())
        return time.monotonic() - no_engine_since > NO_DESTINATION_WAIT_SECONDS

    async def migrate_remaining() -> None:
        for source, stream in remaining:
            while stream in source.streams and not (has_waited_too_long_for_engine() or router.holds_all_dispatch):
                ignore_capacity = time.monotonic() - start_time > CAPACITY_WAIT_SECONDS
                await _try_migration(router, source, stream, ignore_capacity)

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(MIGRATION_TIMEOUT_SECONDS):
            await asyncio.gather(*(migrate_remaining() for _ in range(MAX_CONCURRENT_MIGRATIONS)))


async def _try_migration(router: Router, source: EngineClient, stream: RequestStream, ignore_capacity: bool) -> None:
    """Tries once to migrate a stream. If no engine can take it, this waits briefly instead."""
    selector = router.selector
    candidates = selector.eligible_engines(stream) if ignore_capacity else selector.engines_with_capacity(stream)
    if not candidates:
        await asyncio.sleep(_POLL_SECONDS)
        return
    destination, _ = selector.choose(stream, candidates, router.settings.routing)
    release_capacity = destination.reserve_capacity(stream)
    try:
        prepared = await destination.prefetch_kv(stream, source)
    finally:
        release_capacity()
    router.meter.record_kv_transfer(prepared.fetched_bytes if prepared else 0)
    if prepared and stream in source.streams and router.engines.is_available(destination):
        router.dispatch(stream, destination, destination.num_uncached_tokens(stream))
        router.meter.record_moved("migrated", len(stream.unfinished))
