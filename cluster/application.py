"""What a launcher puts on Ray: the controller, and the gateways as a Serve application. The controller then
deploys the replicas, and removes them and itself once the gateways' application has gone."""

import concurrent.futures
import contextlib
import ipaddress
import re
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import psutil
import ray
from ray import serve
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.serve._private.constants import SERVE_CONTROLLER_NAME, SERVE_NAMESPACE
from ray.serve.context import _get_global_client
from ray.util.placement_group import PlacementGroup

from shoal.actors.controller.actor import Controller
from shoal.actors.controller.serve import extra_gateways_app_name
from shoal.actors.gateway.deployment import ListeningGateway
from shoal.actors.protocol.controller_client import HEAD_NODE_RESOURCES, AnyActorHandle, unwrap_task_error
from shoal.actors.replica import heap
from shoal.configs.errors import FleetError, ShoalError, StartupError
from shoal.configs.settings import Settings

NAMESPACE = "shoal"
GRPC_SERVICER = "shoal.api.rpc.messages.add_to_server"

_RECOVERY_SECONDS = 60  # that Serve gets to replace a gateway that died while the gateways were being deployed


def detached_fleet_name(port: int) -> str:
    return f"shoal-{port}"


def get_or_create_controller(fleet: str, state_dir: str | None, detached: bool) -> AnyActorHandle:
    """The fleet's, which is made if there is none. It stays on Ray's head, where its state is."""
    actors: Any = ray.remote(Controller)
    controller: AnyActorHandle = actors.options(
        name=fleet,
        namespace=NAMESPACE,
        get_if_exists=True,
        lifetime="detached" if detached else None,
        num_cpus=0,
        resources=HEAD_NODE_RESOURCES,
        runtime_env=heap.SINGLE_ARENA_RUNTIME_ENV,  # added to the application's. Replicas and ranks inherit both
        max_restarts=-1,
        max_concurrency=1 << 20,  # each replica and gateway keeps a call waiting
    ).remote(fleet, state_dir)
    return controller


def apply_settings(controller: AnyActorHandle, settings: Settings, once: bool = False) -> None:
    try:
        ray.get(controller.apply.remote(settings, once))
    except RayTaskError as error:
        cause = unwrap_task_error(error)
        # Whatever keeps a config from being taken is a StartupError to the programs that build a fleet.
        raise (StartupError(str(cause)) if isinstance(cause, ShoalError) else cause) from None


def gateway_options(settings: Settings) -> dict[str, Any]:
    return {
        "health_check_period_s": 0.5,  # Serve notices a dead one after this, or a second after its last report
        "graceful_shutdown_timeout_s": settings.shutdown_timeout + 5,
        "max_ongoing_requests": 1 << 20,  # the gateway has its own queue
        "max_surge_percent": 100,  # with new settings, the new ones listen before the old ones stop
    }


class FleetApplication:
    def __init__(self, name: str, controller: AnyActorHandle) -> None:
        self._name, self.controller = name, controller
        self._has_proxy = False  # of its own
        self._unhealthy_since: float | None = None

    @classmethod
    def find(cls, name: str) -> Self | None:
        try:
            return cls(name, ray.get_actor(name, NAMESPACE))
        except ValueError:
            return None

    def start(self, settings: Settings) -> None:
        """Returns before the replicas are ready. In a running fleet, it replaces those that the settings change."""
        _start_serve(settings)
        self._has_proxy = bool(settings.grpc_port)
        apply_settings(self.controller, settings)

    def update_gateways(self, settings: Settings) -> None:
        """Starts them, or replaces them if the settings call for it."""
        if self.is_drained() or _for_gateways(self._deployed_settings()) != _for_gateways(settings):
            self._deploy_gateways(settings)

    def gateway_failure(self) -> str | None:
        """Why Serve has given up on the gateways, if it has."""
        failed = [app for app in self._gateways().values() if app.status == "DEPLOY_FAILED"]
        if not failed:
            self._unhealthy_since = None
            return None
        deployments = failed[0].deployments.values()
        if any(deployment.status_trigger == "HEALTH_CHECK_FAILED" for deployment in deployments):
            self._unhealthy_since = self._unhealthy_since or time.monotonic()
            if time.monotonic() - self._unhealthy_since < _RECOVERY_SECONDS:
                return None
        return "\n".join([failed[0].message, *(deployment.message for deployment in deployments)])

    def are_gateways_listening(self) -> bool:
        """Whether all gateways have the settings last deployed. Serve says so only once the old ones have ended."""
        gateways = self._gateways()
        return bool(gateways) and all(app.status == "RUNNING" for app in gateways.values())

    def check_serve(self) -> None:
        """Raises FleetError if Serve's controller has ended for good. One that is restarting keeps its name."""
        if not _has_actor(SERVE_CONTROLLER_NAME, SERVE_NAMESPACE):
            raise FleetError("Ray Serve's controller was killed or shut down")

    def check_controller(self) -> None:
        """Raises FleetError if the fleet's controller has ended for good."""
        if not _has_actor(self._name, NAMESPACE):
            raise FleetError("the fleet's controller has ended: it was killed, or the fleet was deleted from Ray Serve")

    def drain(self) -> None:
        """Stops the gateways, which first finish their requests."""
        for name in self._gateways():
            serve.delete(name, _blocking=False)

    def is_drained(self) -> bool:
        if self._gateways():
            return False
        self.check_serve()
        return True

    def remove(self, waiting: Callable[[], object] = lambda: None) -> None:
        """Leaves a shared cluster as it was found. `waiting` is called now and then, while replicas stop."""
        self.drain()
        with contextlib.suppress(RayError):  # it may have seen the gateways go, and ended itself
            ray.get(self.controller.close.remote())
        ray.kill(self.controller)
        for name in self._applications():  # a controller that was killed has left its replicas
            serve.delete(name, _blocking=False)
        while self._applications():
            waiting()
            time.sleep(0.1)
        if not _has_actor(SERVE_CONTROLLER_NAME, SERVE_NAMESPACE):
            self.kill()
            return
        status = _serve_status()
        if not (status.applications or (status.proxies and not self._has_proxy)):
            serve.shutdown()

    def kill(self) -> None:
        """Ends the fleet's processes at once, for when `remove` cannot. It waits for nothing but Ray's GCS."""
        self._kill_local_gateways()
        ray.kill(self.controller)
        own = re.compile(rf"::({re.escape(self._name)}(\.[^#]+)?)#")  # Serve's names hold their application's
        actors = [actor["name"] for actor in ray.util.list_named_actors(all_namespaces=True)]
        with contextlib.suppress(ValueError):  # if Serve is still there, it must not start them again
            apps = {self._name, *(match[1] for match in map(own.search, actors) if match)}
            serve_controller: Any = ray.get_actor(SERVE_CONTROLLER_NAME, SERVE_NAMESPACE)
            deleted = serve_controller.delete_apps.remote(list(apps))
            concurrent.futures.wait([deleted.future()], timeout=1)
        for name in filter(own.search, actors):
            with contextlib.suppress(ValueError):
                ray.kill(ray.get_actor(name, SERVE_NAMESPACE))
        for group in ray.util.placement_group_table().values():
            if group["state"] != "REMOVED" and own.search(group["name"]):
                ray.util.remove_placement_group(
                    PlacementGroup(ray.PlacementGroupID.from_hex(group["placement_group_id"]))
                )

    def _kill_local_gateways(self) -> None:
        """A gateway can outlive its raylet, and keep its port. Ray then has no way to end it."""
        for process in psutil.process_iter(["cmdline"]):
            if (process.info["cmdline"] or [""])[0].startswith(f"ray::ServeReplica:{self._name}:"):
                with contextlib.suppress(psutil.Error):
                    process.kill()

    def _deployed_settings(self) -> Settings:
        """Returns what Serve starts gateways with. A gateway cannot be asked: it may be frozen, or on its way out."""
        client: Any = _get_global_client()
        deployment, _ = client.get_deployment_info("Gateway", self._name)
        settings: Settings = deployment.replica_config.init_args[0]
        return settings

    def _applications(self) -> list[str]:
        return [name for name in _serve_status().applications if name.partition(".")[0] == self._name]

    def _gateways(self) -> dict[str, serve.schema.ApplicationStatusOverview]:
        apps = _serve_status().applications
        return {name: apps[name] for name in (self._name, extra_gateways_app_name(self._name)) if name in apps}

    def _deploy_gateways(self, settings: Settings) -> None:
        """The first is on this node, where --host was meant. The others can be elsewhere only if that names none."""
        here = {"label_selector": {"ray.io/node-id": ray.get_runtime_context().get_node_id()}}
        spread = settings.gateways - 1 if _is_wildcard(settings.host) else 0
        targets = []
        for name, count, where in (
            (self._name, settings.gateways - spread, here),
            (extra_gateways_app_name(self._name), spread, {}),
        ):
            if count:
                deployment = serve.deployment(
                    ListeningGateway,
                    name="Gateway",
                    num_replicas=count,
                    ray_actor_options={"num_cpus": 0, **where},
                    graceful_shutdown_wait_loop_s=0.01,  # between its looks at the calls that its proxy has sent
                    **gateway_options(settings),
                )
                route = f"/{name}" if settings.grpc_port and name == self._name else None  # the proxy needs one
                targets.append(serve.RunTarget(deployment.bind(settings, self.controller), name, route))
            elif name in self._gateways():
                serve.delete(name, _blocking=False)
        serve.run_many(targets, wait_for_ingress_deployment_creation=False, wait_for_applications_running=False)


def _has_actor(name: str, namespace: str) -> bool:
    try:
        ray.get_actor(name, namespace)
    except ValueError:
        return False
    return True


def _serve_status() -> serve.schema.ServeStatus:
    """Returns Serve's status, which is empty if its controller has ended for good."""
    while _has_actor(SERVE_CONTROLLER_NAME, SERVE_NAMESPACE):
        with contextlib.suppress(RayActorError):  # it is restarting, or has just been killed
            return serve.status()
        time.sleep(0.1)
    return serve.schema.ServeStatus()


def _start_serve(settings: Settings) -> None:
    """Serve takes its proxy's options only when it first starts on a cluster."""
    if not settings.grpc_port:
        serve.start(proxy_location="Disabled")
        return
    grpc = {"port": settings.grpc_port, "grpc_servicer_functions": [GRPC_SERVICER]}
    serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": 0}, grpc_options=grpc)
    client: Any = _get_global_client()
    running = client.get_serve_details().get("grpc_options") or {}
    if running.get("port") != settings.grpc_port or GRPC_SERVICER not in running.get("grpc_servicer_functions", ()):
        raise StartupError(
            f"Serve already runs on this cluster without these grpc_options, so shut it down first: {grpc}"
        )


def _for_gateways(settings: Settings) -> object:
    """What they cannot take from the controller as they run."""
    return replace(settings, models=(), ray_address=None, wait_for_nodes=False), [m.name for m in settings.models]


def _is_wildcard(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_unspecified
    except ValueError:
        return False
