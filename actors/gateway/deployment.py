"""The gateway as a Serve deployment.

By default it listens for itself, since Serve's proxy costs more CPU for each streamed chunk than all the rest of
the path from engine to client.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

import ray
from ray.serve.grpc_util import RayServegRPCContext
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from shoal.actors.contact import Handle, explain, session_folder, tell, watch
from shoal.actors.gateway import interpreter
from shoal.actors.gateway.app import build_app
from shoal.actors.gateway.fleet import Fleet, find_card
from shoal.actors.gateway.http import bind
from shoal.actors.gateway.listener import HttpServer
from shoal.actors.gateway.resources import GatewayResources
from shoal.actors.gateway.rpc import Rpc
from shoal.actors.gateway.watchdog import keep_watchdog
from shoal.actors.weights.depot import Inbox
from shoal.api.errors import ApiError
from shoal.configs.settings import Settings


class Gateway:
    """Behind Serve's proxy."""

    async def __init__(self, settings: Settings, controller: Handle) -> None:  # type: ignore[misc]
        roster = await anext(watch(controller))
        self._settings = settings
        models = [roster.models[model.name] for model in settings.models]
        cards = {model: await find_card(model, controller, session_folder() / "cards") for model in models}
        self._fleet = fleet = Fleet(settings, cards, controller)
        await fleet.join()
        resources = GatewayResources(settings)
        inbox = Inbox(session_folder() / "inbox", ray.util.get_node_ip_address())
        self._app = build_app(settings, fleet, inbox, resources)
        self._rpc = Rpc(settings, fleet, resources)
        interpreter.tune()
        chores = (fleet.run(), keep_watchdog(), interpreter.collect_when_quiet(resources))
        self._tasks = [asyncio.create_task(chore) for chore in chores]

    async def __call__(self, request: Request) -> Response:
        app = self._app

        class Routed(Response):
            async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
                await app(scope, request.receive, send)

        return Routed()

    async def Generate(self, request: bytes, grpc_context: RayServegRPCContext) -> AsyncIterator[Any]:
        async with contextlib.aclosing(self._rpc.generate(request, grpc_context)) as responses:
            async for response in responses:
                yield response

    async def Embed(self, request: bytes, grpc_context: RayServegRPCContext) -> Any:
        return await self._rpc.embed(request, grpc_context)

    async def Abort(self, request: bytes, grpc_context: RayServegRPCContext) -> Any:
        return await self._rpc.abort(request, grpc_context)

    async def Health(self, request: bytes, grpc_context: RayServegRPCContext) -> Any:
        return await self._rpc.health(grpc_context)

    async def settings(self) -> Settings:
        return self._settings

    async def check_health(self) -> None:
        for task in self._tasks:
            if task.done():
                raise RuntimeError("the gateway has stopped working") from task.exception()

    async def __del__(self) -> None:
        for witness in reversed(self._fleet.witnesses):
            await asyncio.to_thread(witness.close)


class ListeningGateway(Gateway):
    async def __init__(self, settings: Settings, controller: Handle) -> None:  # type: ignore[misc]
        try:
            await super().__init__(settings, controller)
            listener = bind(settings.host, settings.port, shared=settings.detach or settings.gateways > 1)
        except Exception as error:
            await tell(controller, "notify", explain(error), True)
            raise
        self._server = HttpServer(self._app, listener, settings)
        self._tasks.append(asyncio.create_task(self._server.serve()))

    async def __call__(self, request: Request) -> Response:
        """Serve's HTTP proxy runs beside its gRPC one, but is not meant to be used."""
        return Response(status_code=404)

    async def __del__(self) -> None:
        """Stops listening, and lets the open requests finish."""
        self._server.should_exit = self._fleet.closing = True
        asyncio.get_running_loop().call_later(self._settings.shutdown_timeout, self._cut_calls)
        await self._tasks[-1]
        await super().__del__()

    def _cut_calls(self) -> None:
        message = f"the gateway is stopping, and the call outlasted its {self._settings.shutdown_timeout:g} s to finish"
        for model in self._fleet.models.values():
            for stream in model.dispatcher.streams():
                model.dispatcher.fail(stream, ApiError(message, 503))
