"""The foreground of `shoal serve`: it prints the fleet's progress, URL and events, and drains it on a signal."""

import logging
import time
import uuid
from collections.abc import Callable

from ray.exceptions import RayError

from shoal.cluster.application import FleetApplication, detached_fleet_name, get_or_create_controller
from shoal.cluster.startup import FleetFollower
from shoal.cluster.supervisor import SupervisorClient
from shoal.configs.settings import Settings


class ForegroundLauncher:
    """Starts or updates a fleet, and follows it. The first signal begins the drain, and the second cuts it short."""

    def __init__(self, settings: Settings, print_line: Callable[[str], None], supervisor: SupervisorClient) -> None:
        self._settings = settings
        self._print_line = print_line
        self._supervisor = supervisor
        self._signals = supervisor.signals
        supervisor.report(graceful=bool(settings.ray_address))  # on the embedded cluster, nothing is left to remove
        name = detached_fleet_name(settings.port) if settings.detach else f"shoal-{uuid.uuid4().hex[:8]}"
        running = FleetApplication.find(name)
        self._app = running or FleetApplication(
            name, get_or_create_controller(name, settings.state_dir, settings.detach)
        )
        self._leave_running = running is not None
        self._follower = FleetFollower(
            self._app, settings, print_line, self._leave_running, lambda: bool(self._signals), supervisor.report
        )

    def run(self, start_time: float) -> None:
        """Brings the fleet up. Unless it is detached, it then serves until a signal, and drains and removes it."""
        logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
        leave_cluster = self._supervisor.before_exit
        if self._settings.ray_address and not self._leave_running:
            self._supervisor.before_exit = self._app.kill
        try:
            self._follower.apply()
            self._follower.wait_until_ready()
            if self._follower.is_ready:
                self._supervisor.report(graceful=True)
                self._print_line(f"ready in {time.monotonic() - start_time:.1f} s at {self._follower.url}/v1")
                self._leave_running = self._settings.detach
            if self._leave_running:
                self._supervisor.before_exit = leave_cluster
            if self._follower.is_ready and not self._leave_running:
                while not self._signals:
                    self._follower.poll_and_check()
                self._drain()
        except RayError:
            self._app.check_serve()  # each raises a clearer error if its actor is the cause
            self._app.check_controller()
            raise
        finally:
            if self._settings.ray_address and not self._leave_running:
                self._app.remove(self._supervisor.report)
                self._supervisor.before_exit = leave_cluster

    def _drain(self) -> None:
        self._print_line(f"draining for up to {self._settings.shutdown_timeout:g} s; signal again to stop at once")
        self._app.drain()
        while len(self._signals) < 2 and not self._app.is_drained():
            self._follower.poll_events()
