"""Puts a fleet on Ray and takes it off: the controller's actor, and the gateways as a Serve application.

The controller then deploys the replicas. It removes them, and ends itself, once the gateways' application has gone.
"""

import contextlib
import ipaddress
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import psutil
import ray
from ray import serve
from ray.exceptions import RayActorError, RayError, RayTaskError

from shoal.actors import ray_internals
from shoal.actors.controller.actor import Controller
from shoal.actors.controller.colocation import TrainerDevice
from shoal.actors.controller.serve import extra_gateways_app_name
from shoal.actors.gateway.deployment import ListeningGateway
from shoal.actors.protocol.controller_api import ControllerClient
from shoal.actors.protocol.controller_client import unwrap_task_error
from shoal.actors.protocol.hub_token import find_hub_token
from shoal.actors.protocol.remote_methods import FLEET_NAMESPACE, find_actor, kill_actor
from shoal.actors.replica import heap
from shoal.actors.storage.conversation_actor import kill_conversation_actor
from shoal.configs.errors import FleetError, ShoalError, StartupError
from shoal.configs.settings import Settings

GRPC_SERVICER = "shoal.api.rpc.messages.add_to_server"

_GATEWAY_RECOVERY_SECONDS = 60  # for Serve to replace a gateway that died while it was being deployed


def detached_fleet_name(port: int) -> str:
    """Returns the name by which a later `shoal serve` or `shoal stop` finds a detached fleet."""
    return f"shoal-{port}"


def get_or_create_controller(
    fleet: str, state_dir: str | None, detached: bool, trainer_devices: tuple[TrainerDevice, ...] = ()
) -> ControllerClient:
    """Returns a fleet's controller, and starts it if there is none. It runs on Ray's head, where its state is.

    With `trainer_devices`, the fleet's ranks run on those.
    """
    actor_class: Any = ray.remote(Controller)
    controller: ControllerClient = actor_class.options(
        name=fleet,
        namespace=FLEET_NAMESPACE,
        get_if_exists=True,
        lifetime="detached" if detached else None,
        num_cpus=0,
        resources=ray_internals.HEAD_NODE_RESOURCES,
        runtime_env=heap.SINGLE_ARENA_RUNTIME_ENV,  # added to the application's. Replicas and ranks inherit both
        scheduling_strategy="DEFAULT",  # a trainer's placement group may capture its actors
        max_restarts=-1,
        max_concurrency=1 << 20,  # each replica and gateway keeps a call waiting
    ).remote(fleet, state_dir, trainer_devices)
    return controller


def apply_settings(controller: ControllerClient, settings: Settings, once: bool = False) -> None:
    """Has the controller apply a config, as `ControllerClient.apply` describes. Raises StartupError."""
    try:
        ray.get(controller.apply.remote(settings, once))
    except RayTaskError as error:
        cause = unwrap_task_error(error)
        # Whatever keeps a config from being taken is a StartupError to the programs that build a fleet.
        raise (StartupError(str(cause)) if isinstance(cause, ShoalError) else cause) from None


def gateway_options(settings: Settings) -> dict[str, Any]:
    """Returns the Serve deployment options that every kind of gateway has."""
    return {
        "health_check_period_s": 0.5,  # Serve notices a dead one after this, or a second after its last report
        "graceful_shutdown_timeout_s": settings.shutdown_timeout + 5,
        "max_ongoing_requests": 1 << 20,  # the gateway has its own queue
        **ray_internals.surge_option(),  # with new settings, the new ones listen before the old ones stop
    }


class FleetApplication:
    """A launcher's handle on one fleet, with which it starts, watches, drains and removes the fleet."""

    def __init__(self, name: str, controller: ControllerClient) -> None:
        self._name = name
        self.controller = controller
        self._has_proxy = False  # whether this fleet started Serve's proxy, for gRPC
        self._unhealthy_since: float | None = None

    @classmethod
    def find(cls, name: str) -> Self | None:
        """Returns the running fleet of that name, or None."""
        controller = find_actor(name)
        return None if controller is None else cls(name, controller)

    def start(self, settings: Settings) -> None:
        """Starts Serve and applies the config. It returns before the new or replaced replicas are ready."""
        _start_serve(settings)
        self._has_proxy = bool(settings.grpc_port)
        if token := find_hub_token(settings):
            ray.get(self.controller.set_hub_token.remote(token))
        apply_settings(self.controller, settings)

    def update_gateways(self, settings: Settings) -> None:
        """Starts the gateways, or replaces them if their settings have changed."""
        if self.is_drained() or _gateway_settings(self._deployed_settings()) != _gateway_settings(settings):
            self._deploy_gateways(settings)

    def gateway_failure(self) -> str | None:
        """Returns why Serve has given up on the gateways, or None if it has not."""
        failed = [app for app in self._gateway_apps().values() if app.status == "DEPLOY_FAILED"]
        if not failed:
            self._unhealthy_since = None
            return None
        deployments = failed[0].deployments.values()
        if any(deployment.status_trigger == "HEALTH_CHECK_FAILED" for deployment in deployments):
            self._unhealthy_since = self._unhealthy_since or time.monotonic()
            if time.monotonic() - self._unhealthy_since < _GATEWAY_RECOVERY_SECONDS:
                return None
        return "\n".join([failed[0].message, *(deployment.message for deployment in deployments)])

    def are_gateways_listening(self) -> bool:
        """Returns whether all gateways have the latest settings. Serve says so only once the old ones have ended."""
        gateways = self._gateway_apps()
        return bool(gateways) and all(app.status == "RUNNING" for app in gateways.values())

    def check_serve(self) -> None:
        """Raises FleetError if Serve's controller has ended for good. One that is restarting keeps its name."""
        if not _has_serve_controller():
            raise FleetError("Ray Serve's controller was killed or shut down")

    def check_controller(self) -> None:
        """Raises FleetError if the fleet's controller has ended for good."""
        if find_actor(self._name) is None:
            raise FleetError("the fleet's controller has ended: it was killed, or the fleet was deleted from Ray Serve")

    def drain(self) -> None:
        """Stops the gateways, which first finish their requests."""
        for name in self._gateway_apps():
            ray_internals.begin_deleting_app(name)

    def is_drained(self) -> bool:
        """Returns whether the gateways have gone. Raises FleetError if that is because Serve has ended."""
        if self._gateway_apps():
            return False
        self.check_serve()
        return True

    def remove(self, on_wait: Callable[[], object] = lambda: None) -> None:
        """Removes the fleet, and leaves a shared cluster as it was found. It calls `on_wait` while replicas stop."""
        self.drain()
        with contextlib.suppress(RayError):  # it may have seen the gateways go, and ended itself
            closing = self.controller.close.remote()  # which may have weights to copy
            while not ray.wait([closing], timeout=0.1)[0]:
                on_wait()
            ray.get(closing)
        self._kill_named_actors()
        for name in self._app_names():  # a controller that was killed has left its replicas
            ray_internals.begin_deleting_app(name)
        while self._app_names():
            on_wait()
            time.sleep(0.1)
        if not _has_serve_controller():
            self.kill()
            return
        status = _serve_status()
        if not (status.applications or (status.proxies and not self._has_proxy)):
            serve.shutdown()

    def kill(self) -> None:
        """Ends the fleet's processes at once, for when `remove` cannot. It waits for nothing but Ray's GCS."""
        self._kill_local_gateways()
        self._kill_named_actors()
        actors_by_app = {app: names for app, names in ray_internals.replica_actors_by_app().items() if self._owns(app)}
        # If Serve is still there, it must not start them again.
        ray_internals.try_deleting_apps({self._name, *actors_by_app}, timeout_seconds=1)
        for names in actors_by_app.values():
            for name in names:
                ray_internals.kill_replica_actor(name)
        for app, groups in ray_internals.placement_groups_by_app().items():
            if self._owns(app):
                for group in groups:
                    ray_internals.kill_placement_group(group)

    def _kill_named_actors(self) -> None:
        kill_actor(self.controller)
        kill_conversation_actor(ray_internals.actor_id(self.controller))

    def _owns(self, app: str) -> bool:
        return app.partition(".")[0] == self._name

    def _kill_local_gateways(self) -> None:
        """Kills this node's gateways. One can outlive its raylet and keep its port, and Ray then cannot end it."""
        title_prefix = ray_internals.replica_process_title_prefix(self._name)
        for process in psutil.process_iter(["cmdline"]):
            command = process.info["cmdline"]
            if command and command[0].startswith(title_prefix):
                with contextlib.suppress(psutil.Error):
                    process.kill()

    def _deployed_settings(self) -> Settings:
        """Returns what Serve starts gateways with. A gateway cannot be asked: it may be frozen, or on its way out."""
        settings: Settings = ray_internals.deployment_init_args(self._name, "Gateway")[0]
        return settings

    def _app_names(self) -> list[str]:
        return [name for name in _serve_status().applications if self._owns(name)]

    def _gateway_apps(self) -> dict[str, serve.schema.ApplicationStatusOverview]:
        apps = _serve_status().applications
        return {name: apps[name] for name in (self._name, extra_gateways_app_name(self._name)) if name in apps}

    def _deploy_gateways(self, settings: Settings) -> None:
        """Deploys the first gateway on this node. The others may run on any node if --host is a wildcard address."""
        on_this_node = {"label_selector": {"ray.io/node-id": ray.get_runtime_context().get_node_id()}}
        num_spread = settings.gateways - 1 if _is_wildcard(settings.host) else 0
        targets = []
        for name, count, placement in (
            (self._name, settings.gateways - num_spread, on_this_node),
            (extra_gateways_app_name(self._name), num_spread, {}),
        ):
            if count:
                deployment = serve.deployment(
                    ListeningGateway,
                    name="Gateway",
                    num_replicas=count,
                    ray_actor_options={"num_cpus": 0, **placement},
                    graceful_shutdown_wait_loop_s=0.01,  # how often Serve checks for open calls from its proxy
                    **gateway_options(settings),
                )
                route = f"/{name}" if settings.grpc_port and name == self._name else None  # the proxy needs one
                targets.append(serve.RunTarget(deployment.bind(settings, self.controller), name, route))
            elif name in self._gateway_apps():
                ray_internals.begin_deleting_app(name)
        serve.run_many(targets, wait_for_ingress_deployment_creation=False, wait_for_applications_running=False)


def _has_serve_controller() -> bool:
    return find_actor(ray_internals.SERVE_CONTROLLER_NAME, ray_internals.SERVE_NAMESPACE) is not None


def _serve_status() -> serve.schema.ServeStatus:
    """Returns Serve's status, which is empty if its controller has ended for good."""
    while _has_serve_controller():
        with contextlib.suppress(RayActorError):  # it is restarting, or has just been killed
            return serve.status()
        time.sleep(0.1)
    return serve.schema.ServeStatus()


def _start_serve(settings: Settings) -> None:
    """Starts Serve, with a proxy only for gRPC. Serve takes the proxy's options only when it first starts."""
    if not settings.grpc_port:
        try:
            serve.start(proxy_location="Disabled")
        except ValueError:  # its controller's name is taken: another fleet has started it at the same moment
            serve.start(proxy_location="Disabled")
        return
    grpc = {"port": settings.grpc_port, "grpc_servicer_functions": [GRPC_SERVICER]}
    serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": 0}, grpc_options=grpc)
    running_options = ray_internals.serve_grpc_options()
    servicers = running_options.get("grpc_servicer_functions", ())
    if running_options.get("port") != settings.grpc_port or GRPC_SERVICER not in servicers:
        raise StartupError(
            f"Serve already runs on this cluster without these grpc_options, so shut it down first: {grpc}"
        )


def _gateway_settings(settings: Settings) -> object:
    """Returns the part of the settings that gateways cannot take from the controller while they run."""
    model_names = [model.name for model in settings.models]
    return replace(settings, models=(), ray_address=None, wait_for_nodes=False), model_names


def _is_wildcard(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_unspecified
    except ValueError:
        return False
