"""Runs the work of `shoal serve` or `shoal stop` in a child process, the driver, and watches over it.

When a part of Ray dies, a call into Ray may block for ever, or Ray may end the calling process. So only the driver
calls Ray. The process that the user started takes the signals, watches Ray's daemons and reports the outcome.
"""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from shoal.cluster.daemons import DaemonMonitor, RayDaemon
from shoal.configs.errors import ShoalError, StartupError, first_line

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_POLL_SECONDS = 0.2
_SILENCE_SECONDS = 10  # how long a driver may be blocked in one call, once a signal has come
_HURRIED_SECONDS = 20  # how long it has in all, from the second signal
_LEAVING_SECONDS = 5  # how long it has for `before_exit`


@dataclass(frozen=True)
class DriverState:
    """What the driver last told its supervisor."""

    logs: Path | None = None  # Ray's, once it has started
    daemons: tuple[RayDaemon, ...] = ()  # of a joined cluster
    graceful: bool = False  # it has something to drain or remove, so a signal does not end it at once
    finished: bool = False
    error: str | None = None


class SupervisorClient:
    """The supervisor, as the driver sees it. `signals` grows as the supervisor receives them."""

    def __init__(self, connection: Connection) -> None:
        self.signals: list[int] = []
        self.state = DriverState()
        self.before_exit: Callable[[], object] = lambda: None  # runs on another thread, wherever the work is blocked
        self._connection = connection
        threading.Thread(target=self._listen, name="supervisor", daemon=True).start()

    def report(self, **changes: Any) -> None:
        """Changes fields of the state. With none, it only shows that the driver is not blocked."""
        self.state = replace(self.state, **changes)
        with contextlib.suppress(OSError):  # the supervisor is gone, which the other thread acts on
            self._connection.send(self.state)

    def redirect_ray_output(self) -> None:
        """Sends what Ray prints in this process, such as a dead raylet's last lines, to a file beside Ray's logs."""
        assert self.state.logs
        with contextlib.suppress(OSError):
            path = self.state.logs / f"shoal-launcher-{os.getpid()}.log"
            log = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")  # for our own lines
            sys.stdout = os.fdopen(log, "w", buffering=1, errors="backslashreplace")
            os.dup2(log, 2)

    def _listen(self) -> None:
        """Takes signals until the supervisor ends the driver, or is itself ended."""
        with contextlib.suppress(EOFError, OSError):
            while number := self._connection.recv():
                self.signals.append(number)
        threading.Timer(_LEAVING_SECONDS, os._exit, [1]).start()  # the supervisor itself may have been killed
        try:
            self.before_exit()
        except Exception:
            os.write(2, traceback.format_exc().encode())
        finally:
            os._exit(0)


def leave_signals_to_supervisor() -> None:
    """Makes the driver ignore the signals that a terminal also sends to the supervisor. Its children obey them."""
    for number in _obeyed_signals():
        signal.signal(number, lambda *_: None)


def supervise(work: Callable[[SupervisorClient], None]) -> bool:
    """Does the work in a driver, and returns whether a signal came meanwhile.

    Raises StartupError, with the cause and the place of the logs, if the work failed or the cluster was lost.
    """
    signals: list[int] = []
    for number in _obeyed_signals():
        signal.signal(number, lambda number, _: signals.append(number))
    supervisor_end, driver_end = multiprocessing.Pipe()
    driver = multiprocessing.get_context("fork").Process(target=_drive, args=(work, driver_end, supervisor_end))
    driver.start()
    driver_end.close()
    try:
        state = _watch(driver, supervisor_end, signals)
        with contextlib.suppress(OSError):
            supervisor_end.send(None)
        driver.join(_LEAVING_SECONDS)
    finally:
        driver.kill()
        driver.join()
    if state.error:
        raise StartupError(f"{state.error}; Ray's logs are kept in {state.logs}" if state.logs else state.error)
    return bool(signals)


def _obeyed_signals() -> list[signal.Signals]:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in _SIGNALS if not (under_nohup and number == signal.SIGHUP)]


def _watch(driver: multiprocessing.process.BaseProcess, connection: Connection, signals: list[int]) -> DriverState:
    """Returns the driver's last state, with the error that ended it if there was one."""
    state = DriverState()
    monitor = DaemonMonitor(psutil.Process(driver.pid))
    signalled: list[float] = []  # when each signal was passed on
    last_report_time = time.monotonic()
    while True:
        try:
            if connection.poll(_POLL_SECONDS):
                state = connection.recv()
                last_report_time = time.monotonic()
            for number in signals[len(signalled) :]:
                signalled.append(time.monotonic())
                connection.send(number)
        except (EOFError, OSError):
            driver.join(_LEAVING_SECONDS)
            died = f"the process that drives Ray died, with status {driver.exitcode}"
            if driver.exitcode == -signal.SIGKILL:  # Ray did not kill it, so a lost daemon is an effect, not the cause
                return replace(state, error=died)
            return replace(state, error=monitor.find_lost_daemon(state.daemons, patient=False) or died)
        if state.finished:
            if not state.error:
                return state
            return replace(state, error=monitor.find_lost_daemon(state.daemons, patient=False) or state.error)
        if loss := monitor.find_lost_daemon(state.daemons):
            return replace(state, error=loss)
        if signalled and not state.graceful:
            return state
        if signalled and _is_overdue(last_report_time, signalled):
            return replace(state, error="Ray did not answer in time, so the fleet was not shut down in order")


def _is_overdue(last_report_time: float, signalled: list[float]) -> bool:
    now = time.monotonic()
    if now - max(last_report_time, signalled[0]) > _SILENCE_SECONDS:
        return True
    return len(signalled) > 1 and now - signalled[1] > _HURRIED_SECONDS


def _drive(work: Callable[[SupervisorClient], None], connection: Connection, other_end: Connection) -> None:
    other_end.close()
    leave_signals_to_supervisor()
    supervisor = SupervisorClient(connection)
    cause = None
    try:
        work(supervisor)
    except ShoalError as error:
        cause = str(error)
    except Exception as error:
        os.write(2, traceback.format_exc().encode())  # to the driver's log, once it has one
        cause = f"{type(error).__name__}: {first_line(error)}"
    sys.stderr.flush()
    supervisor.report(finished=True, error=cause)
    threading.Event().wait()  # an embedded cluster would die with this process, and be taken for the cause
