"""The routes that run a model or its tokenizer."""

from collections.abc import Callable
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response

from shoal.actors.gateway.call import InferenceCall
from shoal.actors.gateway.fleet import FleetView
from shoal.actors.gateway.server.chunked_response import ChunkedJsonResponse
from shoal.actors.gateway.server.generation_response import GenerationResponse
from shoal.actors.gateway.server.http import BodyReader, RouteHandler, get_call_resources
from shoal.api.frontend import Frontend
from shoal.api.outputs.replies import Reply

T = TypeVar("T")
PrepareFunction = Callable[[Frontend, dict[str, Any]], T]


class InferenceRoutes:
    """The handlers of the routes that need no stored conversation."""

    def __init__(self, fleet: FleetView, body_reader: BodyReader) -> None:
        self._fleet = fleet
        self._body_reader = body_reader

    def make_handler(self, prepare: PrepareFunction[Reply]) -> RouteHandler:
        """Returns the handler of a route that runs the model. `prepare` tokenizes a body, and makes its reply."""

        async def handle(request: Request) -> Response:
            reply = await self._prepare(request, prepare, timed=True)
            call = InferenceCall(self._fleet, reply, request.state.context, get_call_resources(request.scope))
            return GenerationResponse(call, self._fleet.sse_writer)

        return handle

    async def tokenize(self, request: Request) -> Response:
        """Returns the token ids of a prompt or a chat."""
        ignored_options: list[str] = []
        request.state.context.ignored_options = ignored_options
        return ChunkedJsonResponse(
            await self._prepare(request, lambda frontend, content: frontend.tokenize(content, ignored_options))
        )

    async def detokenize(self, request: Request) -> Response:
        """Returns the text of token ids."""
        return ChunkedJsonResponse(await self._prepare(request, Frontend.detokenize))

    async def _prepare(self, request: Request, step: PrepareFunction[T], timed: bool = False) -> T:
        """Reads the body, and runs `step` on it with the frontend of the model that it names.

        If `timed`, the body's `timeout` field becomes the call's timeout.
        """

        def work(content: dict[str, Any]) -> T:
            return step(self._fleet.frontend_for(content, request.state.context.tenant), content)

        return await self._body_reader.read(request, work, timed=timed)
