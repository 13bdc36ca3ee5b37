"""A fleet as one Serve application, for `serve deploy` and KubeRay. Its traffic comes through Serve's proxy."""

import asyncio
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import ray
from ray import serve

from shoal.actors.gateway.deployment import GatewayDeployment
from shoal.actors.protocol.control import RoutingTable
from shoal.actors.protocol.controller_client import AnyActorHandle
from shoal.cluster.application import FleetApplication, apply_settings, gateway_options, get_or_create_controller
from shoal.cluster.exposure import open_proxy_warning
from shoal.cluster.preflight import check_models
from shoal.configs.errors import StartupError
from shoal.configs.file import pop_format_version
from shoal.configs.settings import Settings, build_settings, settings_from_environment

_SERVES_OWN = ("host", "port", "grpc_port", "ray_address", "detach")


def build_app(args: Mapping[str, Any]) -> serve.Application:
    """`args` has the keys of a config file."""
    values = pop_format_version(dict(args), "`args`")
    if given := [key for key in values if str(key).replace("-", "_") in _SERVES_OWN]:
        raise StartupError(
            f"{given[0]} is not for `serve deploy`, where Serve's proxy listens; see its http_options and grpc_options"
        )
    # Such a cluster usually grows, and the proxy is not on loopback.
    defaults = {} if {"wait-for-nodes", "wait_for_nodes"} & values.keys() else {"wait_for_nodes": True}
    settings = build_settings(values, settings_from_environment() | defaults | {"ray_address": "auto"})
    if warning := open_proxy_warning(settings):
        logging.getLogger("shoal").warning(warning)
    deployment = serve.deployment(
        ProxiedGateway,
        name="Gateway",
        num_replicas=settings.gateways,
        ray_actor_options={"num_cpus": 0},
        **gateway_options(settings),
    )
    return deployment.bind(replace(settings, host="0.0.0.0"))


class ProxiedGateway(GatewayDeployment):
    """With no launcher to do so, it makes the controller and gives it the config."""

    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        fleet = serve.get_replica_context().app_name
        await super().__init__(*await asyncio.to_thread(_join, fleet, settings))


def _join(fleet: str, settings: Settings) -> tuple[Settings, AnyActorHandle]:
    """Every gateway does this, also one that starts months later, when a model's branch has moved on."""
    if running := FleetApplication.find(fleet):
        roster: ray.ObjectRef[RoutingTable] = running.controller.get_routing_table.remote(None)
        commits = {(model.name, model.model): model.revision for model in ray.get(roster).models.values()}
        models = (replace(m, revision=m.revision or commits.get((m.name, m.model))) for m in settings.models)
        settings = replace(settings, models=tuple(models))
    settings = check_models(settings, logging.getLogger("shoal").info)
    controller = get_or_create_controller(fleet, settings.state_dir, detached=True)
    apply_settings(controller, settings, once=True)
    if not running and (warning := open_proxy_warning(settings)):
        controller.emit_event.remote(warning)  # so that `shoal status` shows it
    return settings, controller
