"""A fleet as the one who launches it sees it: progress, the URL, notices, and the drain."""

import http.client
import logging
import time
import uuid
from collections.abc import Callable

import ray
from ray.exceptions import GetTimeoutError, RayError

from shoal.actors.protocol.control import RoutingTable
from shoal.cluster.application import FleetApplication, detached_fleet_name, get_or_create_controller
from shoal.cluster.startup_failures import StartupFailureDetector, summarize_traceback
from shoal.cluster.supervisor import SupervisorClient
from shoal.configs.errors import StartupError
from shoal.configs.settings import Settings

_POLL_SECONDS = 0.2
_CHECK_SECONDS = 2  # between checks that both controllers are still there
_ON_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class ForegroundLauncher:
    """The first signal begins the drain, and the second cuts it short."""

    def __init__(self, settings: Settings, say: Callable[[str], None], supervisor: SupervisorClient) -> None:
        self._settings = settings
        self._say = say
        self._supervisor = supervisor
        self._signals = supervisor.signals
        supervisor.report(graceful=bool(settings.ray_address))  # on the embedded cluster, nothing is left to remove
        self._host = _ON_LOOPBACK.get(settings.host, settings.host)
        name = detached_fleet_name(settings.port) if settings.detach else f"shoal-{uuid.uuid4().hex[:8]}"
        running = FleetApplication.find(name)
        self._app = running or FleetApplication(
            name, get_or_create_controller(name, settings.state_dir, settings.detach)
        )
        self._stays = running is not None
        self._roster = RoutingTable("", {}, {}, {}, False, {}, (), ())
        if running:  # what happened before is no news
            known: ray.ObjectRef[RoutingTable] = running.controller.get_routing_table.remote(None)
            self._roster = ray.get(known)
        self._ready: bool = False
        self._failures = StartupFailureDetector(updating=self._stays)
        self._checked = time.monotonic()

    def run(self, began: float) -> None:
        logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
        leave_cluster = self._supervisor.before_exit
        if self._settings.ray_address and not self._stays:
            self._supervisor.before_exit = self._app.kill
        try:
            self._apply()
            while not (self._signals or self._ready):
                self._follow_and_check()
                if reason := self._app.gateway_failure():
                    self._follow()  # a gateway may have given its own reason
                    raise StartupError(f"Ray Serve could not start the gateways: {summarize_traceback(reason)}")
                self._ready = self._all_replicas_ready() and self._app.are_gateways_listening() and self._answers()
            if self._ready:
                self._supervisor.report(graceful=True)
                host = f"[{self._host}]" if ":" in self._host else self._host
                self._say(f"ready in {time.monotonic() - began:.1f} s at http://{host}:{self._settings.port}/v1")
                self._stays = self._settings.detach
            if self._stays:
                self._supervisor.before_exit = leave_cluster
            if self._ready and not self._stays:
                while not self._signals:
                    self._follow_and_check()
                self._drain()
        except RayError:
            self._app.check_serve()  # these name the cause, if it is theirs
            self._app.check_controller()
            raise
        finally:
            if self._settings.ray_address and not self._stays:
                self._app.remove(self._supervisor.report)
                self._supervisor.before_exit = leave_cluster

    def _apply(self) -> None:
        """Gateways are replaced after the replicas: one that is stopping cannot hold its calls while a model loads."""
        self._app.start(self._settings)
        try:
            self._next_roster: ray.ObjectRef[RoutingTable] = self._app.controller.get_routing_table.remote(None)
            self._take(ray.get(self._next_roster))
            while self._stays and self._roster.is_rolling_out and not self._signals:
                self._follow_and_check()
        finally:
            self._app.update_gateways(self._settings)

    def _drain(self) -> None:
        self._say(f"draining for up to {self._settings.shutdown_timeout:g} s; signal again to stop at once")
        self._app.drain()
        while len(self._signals) < 2 and not self._app.is_drained():
            self._follow()

    def _follow_and_check(self) -> None:
        self._follow()
        if time.monotonic() - self._checked > _CHECK_SECONDS:
            self._app.check_serve()
            self._app.check_controller()
            self._checked = time.monotonic()

    def _follow(self) -> None:
        """Waits a moment for news."""
        self._supervisor.report()
        try:
            self._take(ray.get(self._next_roster, timeout=_POLL_SECONDS))
        except GetTimeoutError:
            pass
        except RayError:  # the controller is restarting
            time.sleep(_POLL_SECONDS)
            self._take(self._roster)

    def _take(self, roster: RoutingTable) -> None:
        news = [notice for notice in roster.events if notice not in self._roster.events]
        for number, notice in enumerate(news, 1):
            if not self._ready and (cause := self._failures.on_event(notice, news[number:])):
                raise StartupError(cause)
            self._say(notice.text)
        self._roster, self._next_roster = roster, self._app.controller.get_routing_table.remote(roster.version)

    def _all_replicas_ready(self) -> bool:
        """As many as the config asks for. A saved size may be larger, and need not fit."""
        roster = self._roster
        return not roster.is_rolling_out and all(
            sum(report.is_prefill == prefills for report in roster.ready_replicas[model.name].values())
            >= min(model.initial_replicas(prefills), sizes[model.name])
            for model in self._settings.models
            for prefills, sizes in ((False, roster.target_replicas), (True, roster.target_prefill_replicas))
        )

    def _answers(self) -> bool:
        connection = http.client.HTTPConnection(self._host, self._settings.port, timeout=2)
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200 or 0 in self._roster.target_replicas.values()
        except (OSError, http.client.HTTPException):
            return False
        finally:
            connection.close()
