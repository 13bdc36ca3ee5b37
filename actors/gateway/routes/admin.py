"""The operator's routes under /admin, which the controller carries out."""

from statistics import fmean
from typing import Annotated, Any

from pydantic import Field, StrictInt
from starlette.requests import Request
from starlette.responses import Response

from shoal.actors.gateway.fleet import FleetView, controller_result
from shoal.actors.gateway.server.http import BodyReader, json_response
from shoal.api.errors import ApiError
from shoal.api.protocol.openai import ModelScopedBody, StrictSchema
from shoal.api.serialization.validation import validate_body
from shoal.configs.layout import MAX_RANKS, read_parallel_layout
from shoal.configs.settings import MAX_REPLICAS

_PLANNING_SECONDS = 60  # the controller reads the model's headers again

ReplicaCount = Annotated[StrictInt, Field(ge=0, le=MAX_REPLICAS)]


class ScaleBody(ModelScopedBody):
    """The body of /admin/scale. A field that is left out keeps its value."""

    replicas: ReplicaCount | None = None
    min_replicas: ReplicaCount | None = None
    max_replicas: ReplicaCount | None = None
    tensor_parallel_size: StrictInt | None = Field(None, ge=1, le=MAX_RANKS)
    prefill_replicas: ReplicaCount | None = None
    min_prefill_replicas: ReplicaCount | None = None
    max_prefill_replicas: ReplicaCount | None = None


class ConfigureBody(ModelScopedBody):
    """The body of /admin/configure, whose settings have the keys of a config file."""

    settings: dict[str, Any]


class NodeBody(StrictSchema):
    """The body of /admin/drain and /admin/undrain, with a node's address or id."""

    node: str = Field(max_length=256)


class AdminRoutes:
    """The handlers of the /admin routes. Each one that changes settings or nodes replies with the fleet's status."""

    def __init__(self, fleet: FleetView, body_reader: BodyReader) -> None:
        self._fleet = fleet
        self._body_reader = body_reader

    async def status(self, request: Request) -> Response:
        """Returns the fleet's models, replicas, nodes and recent events."""
        return json_response(await controller_result(self._fleet.controller.status.remote()))

    async def scale(self, request: Request) -> Response:
        """Changes a model's number of replicas, its autoscaling limits or its tensor-parallel size."""
        body = await self._body_reader.read(request, lambda content: validate_body(ScaleBody, content))
        return await self._update_model(request, body.model, body.model_dump(exclude={"model"}, exclude_none=True))

    async def configure(self, request: Request) -> Response:
        """Changes any of a model's settings that can change while the fleet runs."""
        body = await self._body_reader.read(request, lambda content: validate_body(ConfigureBody, content))
        values = {key.replace("-", "_"): value for key, value in body.settings.items()}
        validate_body(ScaleBody, {key: values.get(key) for key in ("replicas", "prefill_replicas")})
        return await self._update_model(request, body.model, body.settings)

    async def drain(self, request: Request) -> Response:
        """Moves the replicas off a node, and keeps new ones away."""
        return await self._set_drained(request, True)

    async def undrain(self, request: Request) -> Response:
        """Lets a drained or quarantined node take replicas again."""
        return await self._set_drained(request, False)

    async def rebalance(self, request: Request) -> Response:
        """Rebalances a model's experts now, and returns the mean imbalance before and after."""
        body = await self._body_reader.read(request, lambda content: validate_body(ModelScopedBody, content))
        model = self._fleet.get_model(body.model)
        if read_parallel_layout(model.router.settings).ep_size == 1:
            raise ApiError("there is nothing to rebalance: that needs --enable-expert-parallel, on two or more ranks")
        results = await controller_result(self._fleet.controller.rebalance.remote(model.name), timeout_seconds=None)
        if not results:
            raise ApiError("the model has no ready replica", 503)
        return json_response(
            {
                "moved": sum(result.moved for result in results),
                "imbalance_before": fmean(result.imbalance_before for result in results),
                "imbalance_after": fmean(result.imbalance_after for result in results),
            }
        )

    async def _update_model(self, request: Request, model: str | None, values: dict[str, Any]) -> Response:
        name = self._fleet.get_model(model).name
        await controller_result(
            self._fleet.controller.update_model.remote(name, values), timeout_seconds=_PLANNING_SECONDS
        )
        return await self.status(request)

    async def _set_drained(self, request: Request, drained: bool) -> Response:
        body = await self._body_reader.read(request, lambda content: validate_body(NodeBody, content))
        await controller_result(self._fleet.controller.drain.remote(body.node, drained))
        return await self.status(request)
