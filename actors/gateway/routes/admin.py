"""The control routes."""

from statistics import fmean
from typing import Annotated, Any

from pydantic import Field, StrictInt
from starlette.requests import Request
from starlette.responses import Response

from shoal.actors.gateway.fleet import FleetView
from shoal.actors.gateway.server.http import BodyReader, json_response
from shoal.api.errors import ApiError
from shoal.api.protocol.openai import ModelScopedBody, StrictSchema
from shoal.api.serialization.validation import validate_body
from shoal.configs.layout import MAX_RANKS, read_parallel_layout
from shoal.configs.settings import MAX_REPLICAS

_PLANNING_SECONDS = 60  # the controller reads the model's headers again

ReplicaCount = Annotated[StrictInt, Field(ge=0, le=MAX_REPLICAS)]


class ScaleBody(ModelScopedBody):
    replicas: ReplicaCount | None = None
    min_replicas: ReplicaCount | None = None
    max_replicas: ReplicaCount | None = None
    tensor_parallel_size: StrictInt | None = Field(None, ge=1, le=MAX_RANKS)
    prefill_replicas: ReplicaCount | None = None
    min_prefill_replicas: ReplicaCount | None = None
    max_prefill_replicas: ReplicaCount | None = None


class ConfigureBody(ModelScopedBody):
    settings: dict[str, Any]


class NodeBody(StrictSchema):
    node: str = Field(max_length=256)


class AdminRoutes:
    def __init__(self, fleet: FleetView, bodies: BodyReader) -> None:
        self._fleet, self._bodies = fleet, bodies

    async def status(self, request: Request) -> Response:
        return json_response(await self._fleet.call_controller("status"))

    async def scale(self, request: Request) -> Response:
        body = await self._bodies.read(request, lambda content: validate_body(ScaleBody, content))
        return await self._change(request, body.model, body.model_dump(exclude={"model"}, exclude_none=True))

    async def configure(self, request: Request) -> Response:
        body = await self._bodies.read(request, lambda content: validate_body(ConfigureBody, content))
        given = {key.replace("-", "_"): value for key, value in body.settings.items()}
        validate_body(ScaleBody, {key: given.get(key) for key in ("replicas", "prefill_replicas")})
        return await self._change(request, body.model, body.settings)

    async def drain(self, request: Request) -> Response:
        return await self._set_drained(request, True)

    async def undrain(self, request: Request) -> Response:
        return await self._set_drained(request, False)

    async def rebalance(self, request: Request) -> Response:
        body = await self._bodies.read(request, lambda content: validate_body(ModelScopedBody, content))
        model = self._fleet.get_model(body.model)
        if read_parallel_layout(model.router.settings).ep_size == 1:
            raise ApiError("there is nothing to rebalance: that needs --enable-expert-parallel, on two or more ranks")
        outcomes = await self._fleet.call_controller("rebalance", model.frontend.model_name, timeout_seconds=None)
        if not outcomes:
            raise ApiError("the model has no ready replica", 503)
        return json_response(
            {
                "moved": sum(outcome.moved for outcome in outcomes),
                "imbalance_before": fmean(outcome.imbalance_before for outcome in outcomes),
                "imbalance_after": fmean(outcome.imbalance_after for outcome in outcomes),
            }
        )

    async def _change(self, request: Request, model: str | None, values: dict[str, Any]) -> Response:
        name = self._fleet.get_model(model).frontend.model_name
        await self._fleet.call_controller("update_model", name, values, timeout_seconds=_PLANNING_SECONDS)
        return await self.status(request)

    async def _set_drained(self, request: Request, drained: bool) -> Response:
        body = await self._bodies.read(request, lambda content: validate_body(NodeBody, content))
        await self._fleet.call_controller("drain", body.node, drained)
        return await self.status(request)
