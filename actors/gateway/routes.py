"""The routes that run a model or its tokenizer."""

from collections.abc import Callable
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response

from shoal.actors.gateway.call import Call
from shoal.actors.gateway.fleet import Fleet
from shoal.actors.gateway.generation import Generation
from shoal.actors.gateway.http import BodyReader, Handler, resources_of
from shoal.actors.gateway.sending import LargeJson
from shoal.api.frontend import Frontend
from shoal.api.replies import Reply

T = TypeVar("T")
Step = Callable[[Frontend, dict[str, Any]], T]


class ClientRoutes:
    def __init__(self, fleet: Fleet, bodies: BodyReader) -> None:
        self._fleet, self._bodies = fleet, bodies

    def running(self, prepare: Step[Reply]) -> Handler:
        """For a route that runs the model."""

        async def handle(request: Request) -> Response:
            reply = await self._prepare(request, prepare, timed=True)
            call = Call(self._fleet, reply, request.state.visit, resources_of(request.scope))
            return Generation(call, self._fleet.event_pump)

        return handle

    async def tokenize(self, request: Request) -> Response:
        unread: list[str] = []
        request.state.visit.unread = unread
        return LargeJson(await self._prepare(request, lambda frontend, content: frontend.tokenize(content, unread)))

    async def detokenize(self, request: Request) -> Response:
        return LargeJson(await self._prepare(request, Frontend.detokenize))

    async def _prepare(self, request: Request, step: Step[T], timed: bool = False) -> T:
        def work(content: dict[str, Any]) -> T:
            return step(self._fleet.frontend_for(content, request.state.visit.tenant), content)

        return await self._bodies.read(request, work, timed=timed)
