"""Notices the loss of a Ray daemon that a fleet cannot outlive, without calling Ray."""

import contextlib
import socket
import time
from typing import NamedTuple

import psutil

_NAMES = {"raylet": "Ray's raylet", "gcs_server": "Ray's GCS"}  # by the name of the process
_PROBE_SECONDS = 1
_REFUSED_SECONDS = 5  # how long a joined cluster's daemon may refuse connections
_UNREACHABLE_SECONDS = 30  # how long it may give no answer at all; Ray itself waits about as long


class RayDaemon(NamedTuple):
    """A daemon of a joined cluster, and where it listens."""

    name: str
    host: str
    port: int


class DaemonMonitor:
    """Watches the embedded cluster's daemons as children of the driver, and a joined cluster's by their ports."""

    def __init__(self, driver: psutil.Process) -> None:
        self._driver = driver
        self._children: dict[str, psutil.Process] = {}
        self._failing_since: dict[RayDaemon, float] = {}
        self._probed = float("-inf")

    def find_lost_daemon(self, joined: tuple[RayDaemon, ...], patient: bool = True) -> str | None:
        """Returns which daemon has been lost, if one has. Unless it is `patient`, one failed connection is enough."""
        if not joined:
            return self._dead_child()
        if patient and time.monotonic() - self._probed < _PROBE_SECONDS:
            return None
        losses = [self._probe(daemon, patient) for daemon in joined]
        self._probed = time.monotonic()
        return next(filter(None, losses), None)

    def _dead_child(self) -> str | None:
        if len(self._children) < len(_NAMES):
            with contextlib.suppress(psutil.NoSuchProcess):
                self._children |= {child.name(): child for child in self._driver.children() if child.name() in _NAMES}
        for name, child in self._children.items():
            if _has_ended(child):
                return f"{_NAMES[name]} died"
        return None

    def _probe(self, daemon: RayDaemon, patient: bool) -> str | None:
        try:
            socket.create_connection((daemon.host, daemon.port), _PROBE_SECONDS).close()
        except OSError as error:
            failing = time.monotonic() - self._failing_since.setdefault(daemon, time.monotonic())
            limit = _REFUSED_SECONDS if isinstance(error, ConnectionRefusedError) else _UNREACHABLE_SECONDS
            if failing > limit or not patient:
                return f"lost {daemon.name} at {daemon.host}:{daemon.port}: {error.strerror or error}"
        else:
            self._failing_since.pop(daemon, None)
        return None


def _has_ended(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
