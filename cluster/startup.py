"""Follows a fleet from its launcher: applies the config, prints the fleet's events, and says when it is ready."""

import time
from collections.abc import Callable

import httpx
import ray
from ray.exceptions import GetTimeoutError, RayError

from shoal.actors.protocol.control import RoutingTable
from shoal.cluster.application import FleetApplication
from shoal.cluster.startup_failures import StartupFailureDetector, summarize_traceback
from shoal.configs.errors import StartupError
from shoal.configs.settings import Settings

_POLL_SECONDS = 0.2
_CHECK_SECONDS = 2  # between checks that both controllers are still there
_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class FleetFollower:
    """Starts or updates a fleet, and follows its events. Each wait ends early once `is_interrupted` says so."""

    def __init__(
        self,
        app: FleetApplication,
        settings: Settings,
        print_line: Callable[[str], None],
        is_update: bool = False,
        is_interrupted: Callable[[], bool] = lambda: False,
        on_poll: Callable[[], object] = lambda: None,
    ) -> None:
        """`is_update` says that the fleet runs already. `on_poll` is called several times a second during a wait."""
        self._app = app
        self._settings = settings
        self._print_line = print_line
        self._is_update = is_update
        self._is_interrupted = is_interrupted
        self._on_poll = on_poll
        host = _LOOPBACK_OF_WILDCARD.get(settings.host, settings.host)
        self.url = f"http://[{host}]:{settings.port}" if ":" in host else f"http://{host}:{settings.port}"
        self._routing_table = RoutingTable("", {}, {}, {}, False, {}, (), ())
        if is_update:  # its earlier events are not printed
            self._routing_table = ray.get(app.controller.get_routing_table.remote(None))
        self.is_ready: bool = False
        self._failures = StartupFailureDetector(updating=is_update)
        self._last_check_time = time.monotonic()

    def apply(self) -> None:
        """Applies the config. Gateways are replaced last: a stopping one cannot hold calls while a model loads."""
        self._app.start(self._settings)
        try:
            self._next_routing_table: ray.ObjectRef[RoutingTable] = self._app.controller.get_routing_table.remote(None)
            self._on_routing_table(ray.get(self._next_routing_table))
            while self._is_update and self._routing_table.is_rolling_out and not self._is_interrupted():
                self.poll_and_check()
        finally:
            self._app.update_gateways(self._settings)

    def wait_until_ready(self) -> None:
        """Prints events until the fleet is ready. Raises StartupError if start-up fails."""
        while not (self._is_interrupted() or self.is_ready):
            self.poll_and_check()
            if reason := self._app.gateway_failure():
                self.poll_events()  # a gateway may have given its own reason
                raise StartupError(f"Ray Serve could not start the gateways: {summarize_traceback(reason)}")
            self.is_ready = self._all_replicas_ready() and self._app.are_gateways_listening() and self._is_healthy()

    def poll_and_check(self) -> None:
        """Calls `poll_events`. Raises FleetError if the fleet's controller or Serve's has ended."""
        self.poll_events()
        if time.monotonic() - self._last_check_time > _CHECK_SECONDS:
            self._app.check_serve()
            self._app.check_controller()
            self._last_check_time = time.monotonic()

    def poll_events(self) -> None:
        """Waits a moment for a new routing table, and prints its events."""
        self._on_poll()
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
            cause = None if self.is_ready else self._failures.on_event(event)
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
        url = f"{self.url}/health"
        try:
            reply = httpx.get(url, timeout=2, trust_env=False, verify=False)  # plain HTTP needs no certificates loaded
        except httpx.HTTPError:
            return False
        return reply.status_code == 200 or 0 in self._routing_table.target_replicas.values()
