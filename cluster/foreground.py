"""A running fleet as its operator sees it: progress, the URL, notices, and the drain."""

import http.client
import logging
import time
from collections.abc import Callable

import ray
from ray.exceptions import GetTimeoutError, RayError

from shoal.actors.messages import Roster
from shoal.cluster.application import Application
from shoal.configs.engine import StartupError
from shoal.configs.settings import Settings

_POLL_SECONDS = 0.2
_ON_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Foreground:
    """`signals` grows as they arrive. The first begins the drain, and the second cuts it short."""

    def __init__(self, settings: Settings, say: Callable[[str], None], signals: list[int]) -> None:
        self._settings, self._say, self._signals = settings, say, signals
        self._host = _ON_LOOPBACK.get(settings.host, settings.host)
        self._app = Application(settings, say)
        self._roster = Roster("", {}, {}, (), ())
        self._next_roster: ray.ObjectRef[Roster] = self._app.controller.roster.remote(None)
        self._ready: bool = False

    def run(self, began: float) -> None:
        logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
        try:
            self._app.start()
            while not (self._signals or self._ready):
                self._follow()
                if reason := self._app.failure():
                    raise RuntimeError(f"Ray Serve could not start the fleet: {reason}")
                self._ready = self._all_replicas_ready() and self._answers()
            if self._ready:
                host = f"[{self._host}]" if ":" in self._host else self._host
                self._say(f"ready in {time.monotonic() - began:.1f} s at http://{host}:{self._settings.port}/v1")
                while not self._signals:
                    self._follow()
                self._drain()
        finally:
            if self._settings.ray_address:
                self._app.remove()

    def _drain(self) -> None:
        self._say(f"draining for up to {self._settings.shutdown_timeout:g} s; signal again to stop at once")
        self._app.drain()
        while len(self._signals) < 2 and not self._app.drained():
            self._follow()

    def _follow(self) -> None:
        """Waits a moment for news, and passes it on."""
        try:
            roster = ray.get(self._next_roster, timeout=_POLL_SECONDS)
        except GetTimeoutError:
            return
        except RayError:  # the controller is restarting
            time.sleep(_POLL_SECONDS)
            roster = self._roster
        for notice in roster.notices:
            if notice not in self._roster.notices:
                if notice.failure and not self._ready:
                    raise StartupError(notice.text)
                self._say(notice.text)
        self._roster, self._next_roster = roster, self._app.controller.roster.remote(roster.version)

    def _all_replicas_ready(self) -> bool:
        roster = self._roster
        return bool(roster.sizes) and all(len(roster.ready[name]) >= size for name, size in roster.sizes.items())

    def _answers(self) -> bool:
        connection = http.client.HTTPConnection(self._host, self._settings.port, timeout=2)
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False
        finally:
            connection.close()
