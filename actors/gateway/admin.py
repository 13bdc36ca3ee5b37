"""The control routes."""

from typing import Any

from pydantic import Field, StrictInt
from starlette.requests import Request
from starlette.responses import Response

from shoal.actors.gateway.fleet import Fleet
from shoal.actors.gateway.http import BodyReader, json_response
from shoal.actors.messages import Report
from shoal.api.parsing import validate
from shoal.api.schemas import ForModel
from shoal.configs.settings import MAX_REPLICAS

WEIGHT_VERSION = "default"  # the label of the weights that a fleet starts with


class ScaleBody(ForModel):
    replicas: StrictInt | None = Field(None, ge=0, le=MAX_REPLICAS)
    tensor_parallel_size: StrictInt = Field(1, ge=1, le=1)  # a replica is one process


class AdminRoutes:
    def __init__(self, fleet: Fleet, bodies: BodyReader) -> None:
        self._fleet, self._bodies = fleet, bodies

    async def status(self, request: Request) -> Response:
        sizes, reports = await self._fleet.ask_controller("reports")
        models = [
            {
                "name": name,
                "weight_version": WEIGHT_VERSION,
                "adapters": [],
                "desired_replicas": size,
                "shortage": await self._fleet.ask_controller("shortage", name),
                "replicas": [_describe(report) for report in reports if report.model == name],
            }
            for name, size in sizes.items()
        ]
        return json_response({"models": models})

    async def scale(self, request: Request) -> Response:
        body = await self._bodies.read(request, lambda content: validate(ScaleBody, content))
        name = self._fleet.model(body.model).frontend.name
        if body.replicas is not None:
            await self._fleet.ask_controller("scale", name, body.replicas)
        return await self.status(request)


def _describe(report: Report) -> dict[str, Any]:
    return {
        "id": report.id,
        "state": report.state,
        "role": "both",
        "nodes": [report.node],
        "pids": report.pids,
        "weight_version": WEIGHT_VERSION,
        "numerics": report.numerics,
        "running": report.stats.running,
        "waiting": report.stats.waiting,
        "kv_usage": report.stats.kv_usage,
    }
