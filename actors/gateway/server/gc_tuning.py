"""Keeps Python's garbage collector and the gateway's threads from halting its event loop."""

import asyncio
import gc
import sys
import threading
import time

from ray._private.gc_collect_manager import PythonGCThread

from shoal.actors.gateway.server.resources import GatewayResources
from shoal.actors.replica.heap import start_malloc_trim_thread

_YOUNG_OBJECTS = 20_000
_NEVER = 1 << 30
_SWITCH_SECONDS = 0.001  # the loop waits this long for the GIL, at each of its callbacks, while a thread works
_QUIET_CALLS = 256
_QUIET_BYTES = 64 << 20
_DUE_SECONDS = 10
_OVERDUE_SECONDS = 600


def tune_interpreter() -> None:
    """Is called when start-up is over. What exists by then lives on, so no collection needs to search it."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS, 2, _NEVER)
    sys.setswitchinterval(_SWITCH_SECONDS)
    start_malloc_trim_thread()
    # Ray would run a full collection whenever its object store fills, however busy the gateway is.
    for thread in threading.enumerate():
        if isinstance(thread, PythonGCThread):
            thread.stop()


async def collect_garbage_when_idle(resources: GatewayResources) -> None:
    """Runs the full collections. Each searches all that the open calls hold, so it waits for a time with few."""
    collected = time.monotonic()
    while True:
        await asyncio.sleep(_DUE_SECONDS)
        quiet = resources.num_open_calls <= _QUIET_CALLS and resources.memory_budget.used_bytes <= _QUIET_BYTES
        overdue = time.monotonic() - collected > _OVERDUE_SECONDS
        if quiet or overdue:
            gc.collect()
            collected = time.monotonic()
