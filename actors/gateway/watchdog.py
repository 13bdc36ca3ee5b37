"""A small process that kills its gateway if that freezes, so that Serve starts another.

Serve's own health check takes over a minute to give up on a frozen process, which keeps its port all that time. The
watchdog is on the gateway's own node, so neither the network nor a slow controller can make it kill a healthy gateway.
It counts its own ticks, so a pause of the whole machine kills nothing either.
"""

import asyncio
import contextlib
import os
import select
import sys
from asyncio.subprocess import PIPE

import psutil

TICK_SECONDS = 0.25
FROZEN_SECONDS = 6  # how long the event loop may be silent while the process is idle
BUSY_SECONDS = 60  # how long it may be silent while the process uses CPU, as on an overloaded host
_IDLE_SHARE = 0.02  # the share of one core below which a process is idle; Ray's background threads use less


def is_hung(silent_seconds: float, cpu_seconds: float) -> bool:
    """Returns whether a gateway has hung, from how long it has been silent and the CPU time that it used meanwhile."""
    idle = cpu_seconds < _IDLE_SHARE * silent_seconds
    return silent_seconds >= (FROZEN_SECONDS if idle else BUSY_SECONDS)


async def run_watchdog() -> None:
    """Runs a watchdog over this process, and shows it that the running event loop is alive."""
    command = (sys.executable, "-P", "-m", __name__, str(os.getpid()))
    while True:
        watchdog = await asyncio.create_subprocess_exec(*command, stdin=PIPE)
        assert watchdog.stdin
        with contextlib.closing(watchdog.stdin):
            while not watchdog.stdin.is_closing():
                watchdog.stdin.write(b".")
                await asyncio.sleep(TICK_SECONDS)
        await watchdog.wait()
        await asyncio.sleep(1)


def _watch(gateway: psutil.Process) -> None:
    """Reads the gateway's beats from stdin, and kills it if it hangs. Returns then, or when the pipe closes."""
    silent_seconds = 0.0
    cpu_at_last_beat = _cpu_seconds(gateway)
    while not is_hung(silent_seconds, _cpu_seconds(gateway) - cpu_at_last_beat):
        readable, _, _ = select.select([sys.stdin], [], [], TICK_SECONDS)
        if not readable:
            silent_seconds += TICK_SECONDS
        elif os.read(sys.stdin.fileno(), 4096):
            silent_seconds = 0.0
            cpu_at_last_beat = _cpu_seconds(gateway)
        else:
            return
    gateway.kill()
    print(f"the gateway's event loop was silent for {silent_seconds:g} s, so it has been killed", file=sys.stderr)


def _cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


if __name__ == "__main__":
    with contextlib.suppress(psutil.NoSuchProcess):
        _watch(psutil.Process(int(sys.argv[1])))
