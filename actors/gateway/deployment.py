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
from shoal.actors.protocol.control import FAILURE_EVENT
from shoal.actors.protocol.controller_api import ControllerClient
from shoal.actors.protocol.controller_client import (
    describe_startup_error,
    result_or_none,
    session_folder,
    watch_routing_table,
)
from shoal.actors.protocol.hub_token import fetch_hub_token, use_hub_token
from shoal.actors.storage.files import UploadInbox
from shoal.api.errors import ApiError
from shoal.api.rpc.messages import PendingMessage
from shoal.configs.settings import Settings


class GatewayDeployment:
    """A gateway that takes its HTTP and gRPC calls from Serve's proxy. The capitalized methods are gRPC's."""

    async def __init__(self, settings: Settings, controller: ControllerClient) -> None:  # type: ignore[misc]
        routing_table = await anext(watch_routing_table(controller))
        use_hub_token(await fetch_hub_token(controller))
        self._settings = settings
        models = [routing_table.models[model.name] for model in settings.models]
        model_configs = {
            model: await load_model_config(model, controller, session_folder() / "cards") for model in models
        }
        fleet = FleetView(settings, model_configs, controller)
        self._fleet = fleet
        await fleet.join()
        resources = GatewayResources(settings)
        inbox = UploadInbox(session_folder() / "inbox", ray.util.get_node_ip_address())
        self._app = build_app(settings, fleet, inbox, resources)
        self._grpc = GrpcHandlers(settings, fleet, resources)
        gc_tuning.tune_interpreter()
        loops = (fleet.run(), run_watchdog(), gc_tuning.collect_garbage_when_idle(resources))
        self._tasks = [asyncio.create_task(loop) for loop in loops]

    async def __call__(self, request: Request) -> Response:
        """Returns a response that hands the proxy's request to the gateway's own ASGI application."""
        app = self._app

        class Routed(Response):
            """A response that the gateway's ASGI application writes."""

            async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
                await app(scope, request.receive, send)

        return Routed()

    async def Generate(self, request: bytes, grpc_context: RayServegRPCContext) -> AsyncIterator[Any]:
        async with contextlib.aclosing(self._grpc.generate(request, grpc_context)) as responses:
            async for response in responses:
                yield response

    async def Embed(self, request: bytes, grpc_context: RayServegRPCContext) -> Any:
        return await self._grpc.embed(request, grpc_context)

    async def Abort(self, request: bytes, grpc_context: RayServegRPCContext) -> Any:
        return await self._grpc.abort(request, grpc_context)

    async def Health(self, request: bytes, grpc_context: RayServegRPCContext) -> Any:
        return await self._grpc.health(grpc_context)

    async def CheckMessage(self, request: PendingMessage, grpc_context: RayServegRPCContext) -> Any:
        return self._grpc.check_message(request, grpc_context)

    async def settings(self) -> Settings:
        """Returns the settings that this gateway was started with."""
        return self._settings

    async def check_health(self) -> None:
        """Raises if a background loop has ended, so that Serve replaces the gateway."""
        for task in self._tasks:
            if task.done():
                raise RuntimeError("the gateway has stopped working") from task.exception()

    async def __del__(self) -> None:
        for observer in reversed(self._fleet.observers):
            await asyncio.to_thread(observer.close)


class ListeningGateway(GatewayDeployment):
    """A gateway that listens on its own HTTP port."""

    async def __init__(self, settings: Settings, controller: ControllerClient) -> None:  # type: ignore[misc]
        try:
            await super().__init__(settings, controller)
            listener = bind_listener(settings.host, settings.port, reuse_port=settings.detach or settings.gateways > 1)
        except Exception as error:
            await result_or_none(controller.emit_event.remote(describe_startup_error(error), FAILURE_EVENT))
            raise
        self._server = HttpServer(self._app, listener, settings)
        self._tasks.append(asyncio.create_task(self._server.serve()))

    async def __call__(self, request: Request) -> Response:
        """Answers 404 to Serve's HTTP proxy, which runs beside its gRPC proxy but is not meant to be used."""
        return Response(status_code=404)

    async def __del__(self) -> None:
        """Stops listening, and lets the open requests finish."""
        self._server.should_exit = True
        self._fleet.is_closing = True
        asyncio.get_running_loop().call_later(self._settings.shutdown_timeout, self._fail_open_calls)
        await self._tasks[-1]  # the HTTP server
        await super().__del__()

    def _fail_open_calls(self) -> None:
        message = f"the gateway is stopping, and the call outlasted its {self._settings.shutdown_timeout:g} s to finish"
        for model in self._fleet.models.values():
            for stream in model.router.streams():
                model.router.fail(stream, ApiError(message, 503))
