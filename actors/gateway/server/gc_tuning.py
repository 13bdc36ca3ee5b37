"""Keeps Python's garbage collector and the gateway's threads from halting its event loop."""

import asyncio
import gc
import sys
import time

from shoal.actors import ray_internals
from shoal.actors.gateway.server.resources import GatewayResources
from shoal.actors.replica.heap import start_malloc_trim_thread

_YOUNG_OBJECTS = 20_000
_NEVER = 1 << 30
_SWITCH_SECONDS = 0.001  # the loop waits this long for the GIL, at each of its callbacks, while a thread works
_IDLE_MAX_CALLS = 256
_IDLE_MAX_BYTES = 64 << 20
_CHECK_INTERVAL_SECONDS = 10
_OVERDUE_SECONDS = 600


def tune_interpreter() -> None:
    """Turns automatic full collections off. Call it after start-up: it freezes every object that exists by then."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS, 2, _NEVER)
    sys.setswitchinterval(_SWITCH_SECONDS)
    start_malloc_trim_thread()
    # Ray would run a full collection whenever its object store fills, however busy the gateway is.
    ray_internals.stop_gc_thread()


async def collect_garbage_when_idle(resources: GatewayResources) -> None:
    """Runs the full collections. Each searches all that the open calls hold, so it waits for a time with few."""
    last_collection = time.monotonic()
    while True:
        await asyncio.sleep(_CHECK_INTERVAL_SECONDS)
        is_idle = resources.num_open_calls <= _IDLE_MAX_CALLS and resources.memory_budget.used_bytes <= _IDLE_MAX_BYTES
        overdue = time.monotonic() - last_collection > _OVERDUE_SECONDS
        if is_idle or overdue:
            gc.collect()
            last_collection = time.monotonic()
