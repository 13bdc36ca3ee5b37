"""The foreground of `shoal serve`: it prints the fleet's progress, URL and events, and drains it on a signal."""

import logging
import time
import uuid
from collections.abc import Callable

import httpx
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
_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class ForegroundLauncher:
    """Starts or updates a fleet, and follows it. The first signal begins the drain, and the second cuts it short."""

    def __init__(self, settings: Settings, print_line: Callable[[str], None], supervisor: SupervisorClient) -> None:
        self._settings = settings
        self._print_line = print_line
        self._supervisor = supervisor
        self._signals = supervisor.signals
        supervisor.report(graceful=bool(settings.ray_address))  # on the embedded cluster, nothing is left to remove
        self._host = _LOOPBACK_OF_WILDCARD.get(settings.host, settings.host)
        name = detached_fleet_name(settings.port) if settings.detach else f"shoal-{uuid.uuid4().hex[:8]}"
        running = FleetApplication.find(name)
        self._app = running or FleetApplication(
            name, get_or_create_controller(name, settings.state_dir, settings.detach)
        )
        self._leave_running = running is not None
        self._routing_table = RoutingTable("", {}, {}, {}, False, {}, (), ())
        if running:  # its earlier events are not printed
            self._routing_table = ray.get(running.controller.get_routing_table.remote(None))
        self._ready: bool = False
        self._failures = StartupFailureDetector(updating=self._leave_running)
        self._last_check_time = time.monotonic()

    def run(self, start_time: float) -> None:
        """Brings the fleet up. Unless it is detached, it then serves until a signal, and drains and removes it."""
        logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
        leave_cluster = self._supervisor.before_exit
        if self._settings.ray_address and not self._leave_running:
            self._supervisor.before_exit = self._app.kill
        try:
            self._apply()
            self._wait_until_ready()
            if self._ready:
                self._supervisor.report(graceful=True)
                host = f"[{self._host}]" if ":" in self._host else self._host
                self._print_line(
                    f"ready in {time.monotonic() - start_time:.1f} s at http://{host}:{self._settings.port}/v1"
                )
                self._leave_running = self._settings.detach
            if self._leave_running:
                self._supervisor.before_exit = leave_cluster
            if self._ready and not self._leave_running:
                while not self._signals:
                    self._poll_and_check()
                self._drain()
        except RayError:
            self._app.check_serve()  # each raises a clearer error if its actor is the cause
            self._app.check_controller()
            raise
        finally:
            if self._settings.ray_address and not self._leave_running:
                self._app.remove(self._supervisor.report)
                self._supervisor.before_exit = leave_cluster

    def _apply(self) -> None:
        """Applies the config. Gateways are replaced last: a stopping one cannot hold calls while a model loads."""
        self._app.start(self._settings)
        try:
            self._next_routing_table: ray.ObjectRef[RoutingTable] = self._app.controller.get_routing_table.remote(None)
            self._on_routing_table(ray.get(self._next_routing_table))
            while self._leave_running and self._routing_table.is_rolling_out and not self._signals:
                self._poll_and_check()
        finally:
            self._app.update_gateways(self._settings)

    def _wait_until_ready(self) -> None:
        """Prints events until the fleet is ready or a signal comes. Raises StartupError if start-up fails."""
        while not (self._signals or self._ready):
            self._poll_and_check()
            if reason := self._app.gateway_failure():
                self._poll_events()  # a gateway may have given its own reason
                raise StartupError(f"Ray Serve could not start the gateways: {summarize_traceback(reason)}")
            self._ready = self._all_replicas_ready() and self._app.are_gateways_listening() and self._is_healthy()

    def _drain(self) -> None:
        self._print_line(f"draining for up to {self._settings.shutdown_timeout:g} s; signal again to stop at once")
        self._app.drain()
        while len(self._signals) < 2 and not self._app.is_drained():
            self._poll_events()

    def _poll_and_check(self) -> None:
        self._poll_events()
        if time.monotonic() - self._last_check_time > _CHECK_SECONDS:
            self._app.check_serve()
            self._app.check_controller()
            self._last_check_time = time.monotonic()

    def _poll_events(self) -> None:
        """Waits a moment for a new routing table, and shows the supervisor that this process is not blocked."""
        self._supervisor.report()
        try:
            self._on_routing_table(ray.get(self._next_routing_table, timeout=_POLL_SECONDS))
        except GetTimeoutError:
            pass
        except RayError:  # the controller is restarting
            time.sleep(_POLL_SECONDS)
            self._on_routing_table(self._routing_table)

    def _on_routing_table(self, routing_table: RoutingTable) -> None:
        """Prints a routing table's new events, and asks for the next one. Raises StartupError for a failed start."""
        for event in routing_table.events:
            if event in self._routing_table.events:
                continue
            cause = None if self._ready else self._failures.on_event(event)
            if cause:
                raise StartupError(cause)
            self._print_line(event.text)
        self._routing_table = routing_table
        self._next_routing_table = self._app.controller.get_routing_table.remote(routing_table.version)

    def _all_replicas_ready(self) -> bool:
        """Returns whether each pool has as many ready replicas as the config asks for.

        It does not wait for a larger size that an earlier cluster saved, since that may not fit this one.
        """
        table = self._routing_table
        if table.is_rolling_out:
            return False
        for model in self._settings.models:
            ready = table.ready_replicas[model.name].values()
            for is_prefill, sizes in ((False, table.target_replicas), (True, table.target_prefill_replicas)):
                num_ready = sum(heartbeat.is_prefill == is_prefill for heartbeat in ready)
                if num_ready < min(model.initial_replicas(is_prefill), sizes[model.name]):
                    return False
        return True

    def _is_healthy(self) -> bool:
        """Returns whether /health succeeds, or at least answers while a model is scaled to zero."""
        url = httpx.URL(scheme="http", host=self._host, port=self._settings.port, path="/health")
        try:
            reply = httpx.get(url, timeout=2, trust_env=False, verify=False)  # plain HTTP needs no certificates loaded
        except httpx.HTTPError:
            return False
        return reply.status_code == 200 or 0 in self._routing_table.target_replicas.values()
