"""Builds a fleet as one Serve application, for `serve deploy` and KubeRay. It is behind Serve's proxy."""

import asyncio
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import ray
from ray import serve

from shoal.actors.gateway.deployment import GatewayDeployment
from shoal.actors.protocol.controller_api import ControllerClient
from shoal.cluster.application import FleetApplication, apply_settings, gateway_options, get_or_create_controller
from shoal.cluster.exposure import open_proxy_warning
from shoal.cluster.preflight import check_models
from shoal.configs.errors import StartupError
from shoal.configs.file import pop_format_version
from shoal.configs.settings import Settings, build_settings, settings_from_environment

_SETTINGS_OF_SERVE = ("host", "port", "grpc_port", "ray_address", "detach")


def build_app(args: Mapping[str, Any]) -> serve.Application:
    """Returns the Serve application of a fleet. `args` has the keys of a config file."""
    values = pop_format_version(dict(args), "`args`")
    if given := [key for key in values if str(key).replace("-", "_") in _SETTINGS_OF_SERVE]:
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
    """A gateway behind Serve's proxy. Since there is no launcher, it starts the controller and applies the config."""

    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        fleet = serve.get_replica_context().app_name
        await super().__init__(*await asyncio.to_thread(_join_fleet, fleet, settings))


def _join_fleet(fleet: str, settings: Settings) -> tuple[Settings, ControllerClient]:
    """Starts or finds the controller, and applies the config unless the controller has it already.

    A gateway may start months after the others, when a model's branch has moved on, so it keeps the running commits.
    """
    if running := FleetApplication.find(fleet):
        routing_table = ray.get(running.controller.get_routing_table.remote(None))
        commits = {(model.name, model.model): model.revision for model in routing_table.models.values()}
        models = (
            replace(model, revision=model.revision or commits.get((model.name, model.model)))
            for model in settings.models
        )
        settings = replace(settings, models=tuple(models))
    settings = check_models(settings, logging.getLogger("shoal").info)
    controller = get_or_create_controller(fleet, settings.state_dir, detached=True)
    apply_settings(controller, settings, once=True)
    warning = open_proxy_warning(settings)
    if warning and not running:
        controller.emit_event.remote(warning)  # so that `shoal status` shows it
    return settings, controller
