"""A fleet's parts on Ray: the controller, one Serve application for each model, and one for the gateway.

Serve owns the replicas' lifetime and nothing else. It learns how many to keep from the controller,
picks its own victims, and each victim hands its requests over as it stops.
"""

import asyncio
import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ray
from ray import serve
from ray.serve.config import AutoscalingContext

from shoal.actors.controller import Controller, Handle, watch
from shoal.actors.gateway.deployment import Gateway
from shoal.actors.replica import Replica
from shoal.cluster.resources import actor_options, reserve
from shoal.configs.layout import read_layout
from shoal.configs.settings import MAX_REPLICAS, ModelSettings, Settings

NAMESPACE = "shoal"

_LIFETIME_ONLY: dict[str, Any] = {
    "health_check_period_s": 1,  # how soon Serve replaces a dead process
    "graceful_shutdown_wait_loop_s": 0.01,  # Serve's own handles carry no request to wait for
}


class FollowController:
    """A Serve autoscaling policy that wants whatever size the controller does."""

    def __init__(self, controller: str, model: str) -> None:
        self._controller, self._model = controller, model
        self._size: int | None = None
        self._following: asyncio.Future[None] | None = None

    def __call__(self, context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
        self._following = self._following or asyncio.ensure_future(self._follow())
        return context.target_num_replicas if self._size is None else self._size, {}

    async def _follow(self) -> None:
        async for roster in watch(ray.get_actor(self._controller, NAMESPACE)):
            self._size = roster.sizes[self._model]


class Application:
    def __init__(self, settings: Settings, say: Callable[[str], None]) -> None:
        self._plans = reserve(settings, say)
        self._settings = replace(settings, models=tuple(model for model, _ in self._plans))
        self._name = f"shoal-{uuid.uuid4().hex[:8]}"
        actor: Any = ray.remote(Controller).options(name=self._name, namespace=NAMESPACE, num_cpus=0, max_restarts=-1)
        self.controller: Handle = actor.remote(self._plans)

    def start(self) -> None:
        """Returns before the replicas are ready."""
        serve.start(proxy_location="Disabled")
        apps = {f"{self._name}-model-{i}": self._replicas(*plan) for i, plan in enumerate(self._plans)}
        apps[f"{self._name}-gateway"] = self._gateway()
        targets = [serve.RunTarget(app, name=name, route_prefix=None) for name, app in apps.items()]
        serve.run_many(targets, wait_for_ingress_deployment_creation=False, wait_for_applications_running=False)

    def failure(self) -> str | None:
        """Why Serve has given up on a part, if it has."""
        apps = serve.status().applications.items()
        failed = [app for name, app in apps if name.startswith(self._name) and app.status == "DEPLOY_FAILED"]
        return "\n".join([failed[0].message, *(d.message for d in failed[0].deployments.values())]) if failed else None

    def drain(self) -> None:
        """Stops the gateway, which first finishes its requests."""
        serve.delete(f"{self._name}-gateway", _blocking=False)

    def drained(self) -> bool:
        return f"{self._name}-gateway" not in serve.status().applications

    def remove(self) -> None:
        """Leaves a shared cluster as it was found."""
        status = serve.status()
        own = [name for name in status.applications if name.startswith(self._name)]
        if len(own) == len(status.applications) and not status.proxies:
            serve.shutdown()
        else:
            for name in own:
                serve.delete(name)
        ray.kill(self.controller)

    def _replicas(self, model: ModelSettings, needs: dict[str, float]) -> serve.Application:
        options, ranks = actor_options(needs), read_layout(model).size
        group: dict[str, Any] = {"placement_group_bundles": [needs] * ranks, "placement_group_strategy": "PACK"}
        deployment = serve.deployment(
            Replica,
            ray_actor_options=options,
            **(group if ranks > 1 else {}),
            autoscaling_config={
                "min_replicas": 0,
                "initial_replicas": model.replicas,
                "max_replicas": MAX_REPLICAS,
                "upscale_delay_s": 0,
                "downscale_delay_s": 0,
                "policy": {
                    "policy_function": FollowController,
                    "policy_kwargs": {"controller": self._name, "model": model.name},
                },
            },
            **_LIFETIME_ONLY,
        )
        return deployment.bind(model, options, self.controller)

    def _gateway(self) -> serve.Application:
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}  # where --host and --port were meant
        deployment = serve.deployment(
            Gateway,
            ray_actor_options={"num_cpus": 0, "label_selector": here},
            graceful_shutdown_timeout_s=self._settings.shutdown_timeout + 5,
            **_LIFETIME_ONLY,
        )
        return deployment.bind(self._settings, self.controller)
