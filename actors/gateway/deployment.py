"""The gateway as a Serve deployment.

It listens for itself instead of standing behind Serve's proxy, which would cost more CPU for each
streamed chunk than all the rest of the path from engine to client.
"""

import asyncio
import math

import uvicorn

from shoal.actors.controller import Handle, reporting_failure
from shoal.actors.gateway.app import build_app
from shoal.actors.gateway.fleet import Fleet
from shoal.actors.gateway.http import bind
from shoal.configs.settings import Settings

_KEEP_ALIVE_SECONDS = 75  # longer than clients and load balancers keep an idle connection


class Gateway:
    async def __init__(self, settings: Settings, controller: Handle) -> None:  # type: ignore[misc]
        async with reporting_failure(controller):
            fleet = Fleet(settings, controller)
            listener = bind(settings.host, settings.port)
        config = uvicorn.Config(
            build_app(settings, fleet),
            http="httptools",
            ws="none",
            lifespan="off",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=math.ceil(settings.shutdown_timeout),
        )
        self._server = uvicorn.Server(config)
        self._following = asyncio.create_task(fleet.follow_roster())
        self._serving = asyncio.create_task(self._server.serve([listener]))

    async def check_health(self) -> None:
        for task in (self._following, self._serving):
            if task.done():
                raise RuntimeError("the gateway has stopped working") from task.exception()

    async def __del__(self) -> None:
        """Stops listening, and lets the open requests finish."""
        self._server.should_exit = True
        await self._serving
