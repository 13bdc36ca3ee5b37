"""A fleet as the one who launches it sees it: progress, the URL, notices, and the drain."""

import http.client
import logging
import time
import uuid
from collections.abc import Callable

import ray
from ray.exceptions import GetTimeoutError, RayError

from shoal.actors.messages import Roster
from shoal.cluster.application import Application, detached_name, open_controller
from shoal.configs.errors import StartupError
from shoal.configs.settings import Settings

_POLL_SECONDS = 0.2
_ON_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Foreground:
    """`signals` grows as they arrive. The first begins the drain, and the second cuts it short."""

    def __init__(self, settings: Settings, say: Callable[[str], None], signals: list[int]) -> None:
        self._settings, self._say, self._signals = settings, say, signals
        self._host = _ON_LOOPBACK.get(settings.host, settings.host)
        name = detached_name(settings.port) if settings.detach else f"shoal-{uuid.uuid4().hex[:8]}"
        running = Application.find(name)
        self._app = running or Application(name, open_controller(name, settings.state_dir, settings.detach))
        self._stays = running is not None
        self._roster = Roster("", {}, {}, {}, False, {}, (), ())
        if running:  # what happened before is no news
            known: ray.ObjectRef[Roster] = running.controller.roster.remote(None)
            self._roster = ray.get(known)
        self._ready: bool = False

    def run(self, began: float) -> None:
        logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
        try:
            self._apply()
            while not (self._signals or self._ready):
                self._follow()
                if reason := self._app.failure():
                    raise RuntimeError(f"Ray Serve could not start the fleet: {reason}")
                self._ready = self._all_replicas_ready() and self._app.listening() and self._answers()
            if self._ready:
                host = f"[{self._host}]" if ":" in self._host else self._host
                self._say(f"ready in {time.monotonic() - began:.1f} s at http://{host}:{self._settings.port}/v1")
                self._stays = self._settings.detach
            if self._ready and not self._stays:
                while not self._signals:
                    self._follow()
                self._drain()
        finally:
            if self._settings.ray_address and not self._stays:
                self._app.remove()

    def _apply(self) -> None:
        """Gateways are replaced after the replicas: one that is stopping cannot hold its calls while a model loads."""
        self._app.start(self._settings)
        try:
            self._next_roster: ray.ObjectRef[Roster] = self._app.controller.roster.remote(None)
            self._take(ray.get(self._next_roster))
            while self._stays and self._roster.changing and not self._signals:
                self._follow()
        finally:
            self._app.update_gateways(self._settings)

    def _drain(self) -> None:
        self._say(f"draining for up to {self._settings.shutdown_timeout:g} s; signal again to stop at once")
        self._app.drain()
        while len(self._signals) < 2 and not self._app.drained():
            self._follow()

    def _follow(self) -> None:
        """Waits a moment for news."""
        try:
            self._take(ray.get(self._next_roster, timeout=_POLL_SECONDS))
        except GetTimeoutError:
            pass
        except RayError:  # the controller is restarting
            time.sleep(_POLL_SECONDS)
            self._take(self._roster)

    def _take(self, roster: Roster) -> None:
        for notice in roster.notices:
            if notice not in self._roster.notices:
                if notice.failure and not self._ready:
                    raise StartupError(notice.text)
                self._say(notice.text)
        self._roster, self._next_roster = roster, self._app.controller.roster.remote(roster.version)

    def _all_replicas_ready(self) -> bool:
        """As many as the config asks for. A saved size may be larger, and need not fit."""
        roster = self._roster
        return not roster.changing and all(
            sum(report.prefills == prefills for report in roster.ready[model.name].values())
            >= min(model.first_size(prefills), sizes[model.name])
            for model in self._settings.models
            for prefills, sizes in ((False, roster.sizes), (True, roster.prefill_sizes))
        )

    def _answers(self) -> bool:
        connection = http.client.HTTPConnection(self._host, self._settings.port, timeout=2)
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200 or 0 in self._roster.sizes.values()
        except (OSError, http.client.HTTPException):
            return False
        finally:
            connection.close()
