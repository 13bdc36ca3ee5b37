"""The control routes."""

from dataclasses import asdict
from statistics import fmean
from typing import Any

from pydantic import Field, StrictInt
from starlette.requests import Request
from starlette.responses import Response

from shoal.actors.balancer import ExpertStatus
from shoal.actors.gateway.fleet import Fleet
from shoal.actors.gateway.http import BodyReader, json_response
from shoal.actors.messages import Report
from shoal.actors.policies.placement import imbalance
from shoal.api.errors import ApiError
from shoal.api.parsing import validate
from shoal.api.schemas import ForModel
from shoal.configs.settings import MAX_REPLICAS

WEIGHT_VERSION = "default"  # the label of the weights that a fleet starts with


class ScaleBody(ForModel):
    replicas: StrictInt | None = Field(None, ge=0, le=MAX_REPLICAS)
    tensor_parallel_size: StrictInt | None = None


class AdminRoutes:
    def __init__(self, fleet: Fleet, bodies: BodyReader) -> None:
        self._fleet, self._bodies = fleet, bodies

    async def status(self, request: Request) -> Response:
        sizes, reports, experts = await self._fleet.ask_controller("reports")
        models = [
            {
                "name": name,
                "weight_version": WEIGHT_VERSION,
                "adapters": [],
                "desired_replicas": size,
                "shortage": await self._fleet.ask_controller("shortage", name),
                "replicas": [_describe(report, experts.get(report.id)) for report in reports if report.model == name],
            }
            for name, size in sizes.items()
        ]
        return json_response({"models": models})

    async def scale(self, request: Request) -> Response:
        body = await self._bodies.read(request, lambda content: validate(ScaleBody, content))
        model = self._fleet.model(body.model)
        name, parts = model.frontend.name, model.layout.parts
        if body.tensor_parallel_size not in (None, parts):
            raise ApiError(f"tensor_parallel_size is {parts}, and cannot change while the fleet runs")
        if body.replicas is not None:
            await self._fleet.ask_controller("scale", name, body.replicas)
        return await self.status(request)

    async def rebalance(self, request: Request) -> Response:
        body = await self._bodies.read(request, lambda content: validate(ForModel, content))
        model = self._fleet.model(body.model)
        if model.layout.expert_ranks == 1:
            raise ApiError("there is nothing to rebalance: that needs --enable-expert-parallel, on two or more ranks")
        outcomes = await self._fleet.ask_controller("rebalance", model.frontend.name, seconds=None)
        if not outcomes:
            raise ApiError("the model has no ready replica", 503)
        return json_response(
            {
                "moved": sum(outcome.moved for outcome in outcomes),
                "imbalance_before": fmean(outcome.imbalance_before for outcome in outcomes),
                "imbalance_after": fmean(outcome.imbalance_after for outcome in outcomes),
            }
        )


def _describe(report: Report, experts: ExpertStatus | None) -> dict[str, Any]:
    return {
        "id": report.id,
        "state": report.state,
        "role": "both",
        "nodes": list({rank.node_id: rank.node for rank in report.ranks}.values()),
        "pids": [rank.pid for rank in report.ranks],
        "ranks": [asdict(rank) for rank in report.ranks],
        "weight_version": WEIGHT_VERSION,
        "numerics": report.numerics,
        "running": report.stats.running,
        "waiting": report.stats.waiting,
        "kv_usage": report.stats.kv_usage,
        "experts": _describe_experts(experts) if experts else None,
    }


def _describe_experts(experts: ExpertStatus) -> dict[str, Any]:
    report, load = experts.report, experts.load
    return {
        "imbalance": imbalance(load, report.placement),
        "moved": report.moved,
        "longest_pause_seconds": report.longest_pause,
        "load": load.round().astype(int).tolist(),
        "placement": report.placement.tolist(),
    }
