"""The routes that clients and monitors call."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.requests import Request
from starlette.responses import Response

from shoal.actors.gateway.call import Call
from shoal.actors.gateway.fleet import Fleet, Model
from shoal.actors.gateway.generation import Generation
from shoal.actors.gateway.http import BodyReader, Handler, json_response
from shoal.api.errors import ApiError
from shoal.api.frontend import Frontend
from shoal.api.replies import Reply

T = TypeVar("T")
Step = Callable[[Frontend, dict[str, Any]], T]


class ClientRoutes:
    def __init__(self, fleet: Fleet, bodies: BodyReader) -> None:
        self._fleet, self._bodies = fleet, bodies
        self._started = int(time.time())

    def running(self, prepare: Step[Reply]) -> Handler:
        """For a route that runs the model."""

        async def handle(request: Request) -> Response:
            call = Call(self._fleet, await self._prepare(request, prepare), request.state.visit)
            return Generation(call, self._fleet.event_pump)

        return handle

    async def tokenize(self, request: Request) -> Response:
        return json_response(await self._prepare(request, Frontend.tokenize))

    async def detokenize(self, request: Request) -> Response:
        return json_response(await self._prepare(request, Frontend.detokenize))

    async def models(self, request: Request) -> Response:
        models = self._fleet.models
        adapters = [self._describe(model, name) for model in models.values() for name in model.adapters.entries]
        return json_response({"object": "list", "data": [*map(self._describe, models.values(), models), *adapters]})

    async def model(self, request: Request) -> Response:
        name = request.path_params["name"]
        return json_response(self._describe(self._fleet.serving(name), name))

    async def health(self, request: Request) -> Response:
        if not all(model.can_answer for model in self._fleet.models.values()):
            raise ApiError("a model has no ready replica", 503)
        return json_response({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        return Response(await self._fleet.render_metrics(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def _prepare(self, request: Request, step: Step[T]) -> T:
        return await self._bodies.read(request, lambda content: step(self._fleet.frontend_for(content), content))

    def _describe(self, model: Model, name: str) -> dict[str, Any]:
        base, context = model.frontend.name, model.frontend.card.context
        card = {"id": base, "object": "model", "created": self._started, "owned_by": "shoal", "max_model_len": context}
        if name != base and (entry := model.adapters.find(name)):
            card |= {"id": name, "created": entry.created, "parent": base, "adapter_id": entry.id}
        return card
