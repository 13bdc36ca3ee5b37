"""What a launcher puts on Ray: the controller, and the gateways as a Serve application. The controller then
deploys the replicas, and removes them and itself once the gateways' application has gone."""

import contextlib
import ipaddress
import time
from dataclasses import replace
from typing import Any, Self

import ray
from ray import serve
from ray.exceptions import RayError, RayTaskError
from ray.serve.context import _get_global_client

from shoal.actors import heap
from shoal.actors.contact import ON_THE_HEAD, Handle, unwrapped
from shoal.actors.controller.actor import Controller
from shoal.actors.controller.deployer import more_gateways
from shoal.actors.gateway.deployment import ListeningGateway
from shoal.configs.errors import StartupError
from shoal.configs.settings import Settings

NAMESPACE = "shoal"
SERVICER = "shoal.api.rpc.messages.add_to_server"


def detached_name(port: int) -> str:
    return f"shoal-{port}"


def open_controller(fleet: str, state_dir: str | None, detached: bool) -> Handle:
    """The fleet's, which is made if there is none. It stays on Ray's head, where its state is."""
    actors: Any = ray.remote(Controller)
    controller: Handle = actors.options(
        name=fleet,
        namespace=NAMESPACE,
        get_if_exists=True,
        lifetime="detached" if detached else None,
        num_cpus=0,
        resources=ON_THE_HEAD,
        runtime_env=heap.ONE_HEAP,  # added to the application's. Replicas and ranks inherit both
        max_restarts=-1,
        max_concurrency=1 << 20,  # each replica and gateway keeps a call waiting
    ).remote(fleet, state_dir)
    return controller


def configure(controller: Handle, settings: Settings, once: bool = False) -> None:
    try:
        ray.get(controller.apply.remote(settings, once))
    except RayTaskError as error:
        raise unwrapped(error) from None


def gateway_options(settings: Settings) -> dict[str, Any]:
    return {
        "health_check_period_s": 1,  # how soon Serve replaces a dead one
        "graceful_shutdown_timeout_s": settings.shutdown_timeout + 5,
        "max_ongoing_requests": 1 << 20,  # the gateway has its own queue
        "max_surge_percent": 100,  # with new settings, the new ones listen before the old ones stop
    }


class Application:
    def __init__(self, name: str, controller: Handle) -> None:
        self._name, self.controller = name, controller
        self._has_proxy = False  # of its own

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
        configure(self.controller, settings)

    def update_gateways(self, settings: Settings) -> None:
        """Starts them, or replaces them if the settings call for it."""
        if self.drained() or _for_gateways(
            serve.get_app_handle(self._name).settings.remote().result()
        ) != _for_gateways(settings):
            self._deploy_gateways(settings)

    def failure(self) -> str | None:
        """Why Serve has given up on the gateways, if it has."""
        failed = [app for app in self._gateways().values() if app.status == "DEPLOY_FAILED"]
        return "\n".join([failed[0].message, *(d.message for d in failed[0].deployments.values())]) if failed else None

    def listening(self) -> bool:
        return all(app.status == "RUNNING" for app in self._gateways().values())

    def drain(self) -> None:
        """Stops the gateways, which first finish their requests."""
        for name in self._gateways():
            serve.delete(name, _blocking=False)

    def drained(self) -> bool:
        return not self._gateways()

    def remove(self) -> None:
        """Leaves a shared cluster as it was found."""
        self.drain()
        with contextlib.suppress(RayError):  # it may have seen the gateways go, and ended itself
            ray.get(self.controller.close.remote())
        ray.kill(self.controller)
        while any(name.partition(".")[0] == self._name for name in serve.status().applications):
            time.sleep(0.1)
        status = serve.status()
        if not (status.applications or (status.proxies and not self._has_proxy)):
            serve.shutdown()

    def _gateways(self) -> dict[str, serve.schema.ApplicationStatusOverview]:
        apps = serve.status().applications
        return {name: apps[name] for name in (self._name, more_gateways(self._name)) if name in apps}

    def _deploy_gateways(self, settings: Settings) -> None:
        """The first is on this node, where --host was meant. The others can be elsewhere only if that names none."""
        here = {"label_selector": {"ray.io/node-id": ray.get_runtime_context().get_node_id()}}
        spread = settings.gateways - 1 if _is_wildcard(settings.host) else 0
        targets = []
        for name, count, where in (
            (self._name, settings.gateways - spread, here),
            (more_gateways(self._name), spread, {}),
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


def _start_serve(settings: Settings) -> None:
    """Serve takes its proxy's options only when it first starts on a cluster."""
    if not settings.grpc_port:
        serve.start(proxy_location="Disabled")
        return
    grpc = {"port": settings.grpc_port, "grpc_servicer_functions": [SERVICER]}
    serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": 0}, grpc_options=grpc)
    client: Any = _get_global_client()
    running = client.get_serve_details().get("grpc_options") or {}
    if running.get("port") != settings.grpc_port or SERVICER not in running.get("grpc_servicer_functions", ()):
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
