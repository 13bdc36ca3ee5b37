"""A replica: one engine, as a Serve deployment. Serve decides when it lives; its traffic comes by link."""

import asyncio
import contextlib
import os
import traceback
from dataclasses import replace
from typing import TYPE_CHECKING

import ray
from ray import serve
from ray.exceptions import RayError

from shoal.actors.controller import Handle, reporting_failure
from shoal.actors.messages import HEARTBEAT_SECONDS, Report
from shoal.configs.settings import ModelSettings

if TYPE_CHECKING:
    from shoal.engine.engine import Engine
    from shoal.engine.loop import EngineLoop


class Replica:
    async def __init__(self, settings: ModelSettings, controller: Handle) -> None:  # type: ignore[misc]
        self._controller = controller
        node = ray.util.get_node_ip_address()
        self._report = Report(serve.get_replica_context().replica_id.unique_id, settings.name, node, (os.getpid(),))
        self._place: tuple[int, int] | None = None
        self._loop: EngineLoop | None = None
        await self._beat()
        async with reporting_failure(controller):
            # Imported here, so that the process that builds the deployment need not load torch.
            from shoal.actors.engine_server import EngineServer

            await self._beat()  # by now, those that started with this one have shown up too
            self._server = EngineServer(settings, self._place or (0, 1))
            self._loop, self._place = self._server.engine, None
            self._heart = asyncio.create_task(self._keep_beating())
            address = await self._server.listen(node)
        self._report = replace(
            self._report, state="ready", address=address, numerics=self._server.engine.started.result()
        )
        self._watchdog = asyncio.create_task(self._watch_engine())
        await self._beat()

    async def __del__(self) -> None:
        """Serve's only notice that it has chosen this replica to stop."""
        self._report = replace(self._report, state="draining")
        handover = asyncio.create_task(self._server.leave())
        await self._beat()
        await handover
        await self._controller.leave.remote(self._report.id, "has stopped")

    async def _watch_engine(self) -> None:
        try:
            await asyncio.wrap_future(self._server.engine.ended)
        except Exception:
            self._server.crash()
            with contextlib.suppress(RayError):
                await self._controller.leave.remote(self._report.id, f"crashed:\n{traceback.format_exc()}")
            os._exit(1)  # Serve replaces a dead process sooner than a sick one

    async def _keep_beating(self) -> None:
        while True:
            await self._beat()
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def _beat(self) -> None:
        report = replace(self._report, stats=self._loop.stats) if self._loop else self._report
        actor = None if self._place else ray.get_runtime_context().current_actor
        try:
            place = await self._controller.heartbeat.remote(report, actor)
        except RayError:
            return  # the controller is restarting, and requests do not need it
        if self._loop and place and place != self._place:
            self._loop.call(lambda engine: self._share_host(engine, *place))
        self._place = place

    def _share_host(self, engine: "Engine", index: int, count: int) -> None:
        warning = engine.ops.share_host(index, count)
        if warning and index == count - 1:
            self._controller.notify.remote(f"warning: on {self._report.node}, {warning}")
