"""`shoal.colocate`, which starts a fleet on the devices that a trainer holds in its own Ray cluster."""

import atexit
import contextlib
import logging
import secrets
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import ray
from ray.util.placement_group import PlacementGroup

from shoal.actors.controller.colocation import TrainerDevice
from shoal.actors.controller.resources import count_ranks
from shoal.actors.controller.serve import list_nodes
from shoal.actors.protocol.remote_methods import kill_actor
from shoal.client.sync_client import Client
from shoal.cluster.application import FleetApplication, get_or_create_controller
from shoal.cluster.preflight import preflight
from shoal.cluster.startup import FleetFollower
from shoal.cluster.trainer_devices import devices_of_actors, devices_of_bundles
from shoal.cluster.trainer_sentinel import start_trainer_sentinel
from shoal.configs.errors import FleetError, StartupError
from shoal.configs.layout import read_parallel_layout
from shoal.configs.settings import Settings, build_settings, settings_from_environment
from shoal.kernels.devices import find_device, resolve_device_name

_SETTINGS_OF_THE_TRAINER = ("ray_address", "detach", "wait_for_nodes", "models")


class ColocatedFleet:
    """A fleet that runs on a trainer's devices. It stops with `stop`, or at the end of a `with` block."""

    def __init__(self, app: FleetApplication, sentinel: object, url: str, settings: Settings) -> None:
        self.url = url
        self.api_key = settings.api_key
        self.admin_key = settings.admin_key
        self.client = Client(url, api_key=self.api_key, admin_key=self.admin_key)
        self._app: FleetApplication | None = app
        self._sentinel = sentinel
        atexit.register(self.stop)  # this also keeps the sentinel alive if the caller keeps only the URL

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Lets open requests finish, and returns once the ranks have ended. The trainer's actors and bundles stay."""
        app = self._app
        self._app = None
        atexit.unregister(self.stop)
        if app is None or not ray.is_initialized():  # after `ray.shutdown`, the fleet removes itself
            return
        self.client.close()
        try:
            app.drain()
            with contextlib.suppress(FleetError):  # Serve has been shut down
                while not app.is_drained():
                    time.sleep(0.1)
        finally:
            app.remove()
            kill_actor(self._sentinel)


def colocate(
    model: str,
    placement_group: PlacementGroup | None = None,
    bundles: Sequence[int] | None = None,
    *,
    actors: Sequence[Any] | None = None,
    **settings: Any,
) -> ColocatedFleet:
    """Starts a fleet in the Ray cluster of this process, and returns once it is ready. Raises StartupError.

    One rank runs on the device of each of the `bundles` (by default all) of `placement_group`, or of each of `actors`.
    `settings` are the flags of `shoal serve`. By default there are as many replicas as the devices hold.

    The fleet also stops when this process ends, or when the placement group is removed.
    """
    if not ray.is_initialized():
        raise StartupError("a colocated fleet runs in the trainer's Ray cluster; call ray.init() first")
    if placement_group and actors is None:
        devices = devices_of_bundles(
            placement_group, range(placement_group.bundle_count) if bundles is None else bundles
        )
    elif actors and placement_group is None and bundles is None:
        devices = devices_of_actors(actors)
    else:
        raise StartupError("give either a placement group, with or without its bundles, or the trainer's actors")

    log = logging.getLogger("shoal").info
    with preflight(_build_settings(model, settings, devices), log) as checked:
        name = f"shoal-{secrets.token_hex(4)}"
        sentinel = start_trainer_sentinel(name, placement_group)
        # The controller is detached, so that it can remove the fleet after the trainer has died.
        controller = get_or_create_controller(name, checked.state_dir, detached=True, trainer_devices=devices)
        app = FleetApplication(name, controller)
        follower = FleetFollower(app, checked, log)
        try:
            follower.apply()
            follower.wait_until_ready()
        except BaseException:
            app.remove()
            kill_actor(sentinel)
            raise
    return ColocatedFleet(app, sentinel, follower.url, checked)


def _build_settings(model: str, given: dict[str, Any], devices: tuple[TrainerDevice, ...]) -> Settings:
    """Returns the settings of a fleet on these devices. Raises StartupError if it does not fit them."""
    if refused := [key for key in _SETTINGS_OF_THE_TRAINER if key in given]:
        raise StartupError(f"{refused[0]} is not for a colocated fleet, which is one model on the trainer's devices")
    values: dict[str, Any] = {"model": model, "port": 0, "ray_address": "auto"} | settings_from_environment() | given
    if "host" not in given and len(list_nodes()) > 1:
        # The trainer's actors on other nodes must reach the fleet, and nobody else should.
        values["host"] = ray.util.get_node_ip_address()
        if not values.get("trust_network"):
            values = {"api_key": secrets.token_hex(16), "admin_key": secrets.token_hex(16)} | values
    settings = build_settings(values, {})

    (served,) = settings.models
    has_gpus = all(device.gpu_id for device in devices)
    served = replace(served, device=resolve_device_name(served, has_gpus))
    resource = find_device(served.device).ray_resource
    if resource not in (None, "GPU"):
        raise StartupError(f"device {served.device!r} needs Ray's {resource}, and only GPUs can be shared")
    if resource and not (has_gpus and len(set(devices)) == len(devices)):
        raise StartupError(f"device {served.device!r} needs a GPU of its own in each bundle or actor")
    if "replicas" not in given:
        num_free = len(devices) - served.initial_replicas(True) * read_parallel_layout(served.for_pool(True)).world_size
        served = replace(served, replicas=max(1, num_free // read_parallel_layout(served).world_size))
    if count_ranks(served) > len(devices):
        raise StartupError(f"the fleet has {count_ranks(served)} ranks, and only {len(devices)} bundles or actors")
    return replace(settings, models=(served,))
