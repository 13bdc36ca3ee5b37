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

from shoal.actors.gateway.app import build_app
from shoal.actors.gateway.fleet import FleetView, load_model_config
from shoal.actors.gateway.routes.grpc import GrpcHandlers
from shoal.actors.gateway.server import gc_tuning
from shoal.actors.gateway.server.http import bind_listener
from shoal.actors.gateway.server.http_server import HttpServer
from shoal.actors.gateway.server.resources import GatewayResources
from shoal.actors.gateway.watchdog import run_watchdog
from shoal.actors.protocol.controller_client import (
    AnyActorHandle,
    describe_startup_error,
    session_folder,
    try_call_controller,
    watch_routing_table,
)
from shoal.actors.storage.files import UploadInbox
from shoal.api.errors import ApiError
from shoal.configs.settings import Settings


class GatewayDeployment:
    """Behind Serve's proxy."""

    async def __init__(self, settings: Settings, controller: AnyActorHandle) -> None:  # type: ignore[misc]
        roster = await anext(watch_routing_table(controller))
        self._settings = settings
        models = [roster.models[model.name] for model in settings.models]
        cards = {model: await load_model_config(model, controller, session_folder() / "cards") for model in models}
        self._fleet = fleet = FleetView(settings, cards, controller)
        await fleet.join()
        resources = GatewayResources(settings)
        inbox = UploadInbox(session_folder() / "inbox", ray.util.get_node_ip_address())
        self._app = build_app(settings, fleet, inbox, resources)
        self._rpc = GrpcHandlers(settings, fleet, resources)
        gc_tuning.tune_interpreter()
        chores = (fleet.run(), run_watchdog(), gc_tuning.collect_garbage_when_idle(resources))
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
        for witness in reversed(self._fleet.observers):
            await asyncio.to_thread(witness.close)


class ListeningGateway(GatewayDeployment):
    async def __init__(self, settings: Settings, controller: AnyActorHandle) -> None:  # type: ignore[misc]
        try:
            await super().__init__(settings, controller)
            listener = bind_listener(settings.host, settings.port, reuse_port=settings.detach or settings.gateways > 1)
        except Exception as error:
            await try_call_controller(controller, "emit_event", describe_startup_error(error), True)
            raise
        self._server = HttpServer(self._app, listener, settings)
        self._tasks.append(asyncio.create_task(self._server.serve()))

    async def __call__(self, request: Request) -> Response:
        """Serve's HTTP proxy runs beside its gRPC one, but is not meant to be used."""
        return Response(status_code=404)

    async def __del__(self) -> None:
        """Stops listening, and lets the open requests finish."""
        self._server.should_exit = self._fleet.is_closing = True
        asyncio.get_running_loop().call_later(self._settings.shutdown_timeout, self._cut_calls)
        await self._tasks[-1]
        await super().__del__()

    def _cut_calls(self) -> None:
        message = f"the gateway is stopping, and the call outlasted its {self._settings.shutdown_timeout:g} s to finish"
        for model in self._fleet.models.values():
            for stream in model.router.streams():
                model.router.fail(stream, ApiError(message, 503))
