"""A replica: a group of ranks, as a Serve deployment. Serve decides when it lives; its traffic comes by link."""

import asyncio
import contextlib
import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import ray
from ray import serve
from ray.exceptions import RayError

from shoal.actors.controller import Handle, reporting_failure
from shoal.actors.messages import HEARTBEAT_SECONDS, Orders, RankReport, Report
from shoal.configs.settings import ModelSettings

if TYPE_CHECKING:
    from shoal.actors.rank_group import RankGroup

_LAST_WORD_SECONDS = 2


class Replica:
    async def __init__(self, settings: ModelSettings, options: dict[str, Any], controller: Handle) -> None:  # type: ignore[misc]
        """`options` are Ray's, for one rank."""
        self._controller, self._known = controller, False
        self._report = Report(serve.get_replica_context().replica_id.unique_id, settings.name, (RankReport.here(),))
        self._group: RankGroup | None = None
        await self._beat()
        async with reporting_failure(controller):
            # Imported here, so that the process that builds the deployment need not load torch.
            from shoal.actors import rank_group

            group = rank_group.RankGroup(settings, options, lambda text: controller.notify.remote(f"warning: {text}"))
            await group.locate()
            self._group = group
            await self._beat()
            self._heart = asyncio.create_task(self._keep_beating())
            started = await group.start()
        addresses = tuple(rank.address for rank in started if rank.address)
        self._report = replace(self._report, state="ready", addresses=addresses, numerics=started[0].numerics)
        self._watchdog = asyncio.create_task(self._watch(group))
        await self._beat()

    async def __del__(self) -> None:
        """Serve's only notice that it has chosen this replica to stop."""
        if self._group and self._report.state == "ready":
            self._report = replace(self._report, state="draining")
            handover = asyncio.create_task(self._group.leave())
            await self._beat()
            await handover
            await self._controller.leave.remote(self._report.id, "has stopped")

    async def _watch(self, group: "RankGroup") -> None:
        reason = await group.fault
        group.tear_down()
        with contextlib.suppress(RayError, TimeoutError):
            async with asyncio.timeout(_LAST_WORD_SECONDS):
                await self._controller.leave.remote(self._report.id, f"crashed: {reason}")
        os._exit(1)  # Serve replaces a dead process sooner than a sick one

    async def _keep_beating(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            await self._beat()

    async def _beat(self) -> None:
        group, report = self._group, self._report
        if group:
            report = replace(report, ranks=group.ranks, stats=group.stats())
        actor = None if self._known else ray.get_runtime_context().current_actor
        try:
            orders: Orders | None = await self._controller.heartbeat.remote(report, actor, group and group.experts())
        except RayError:
            return  # the controller is restarting, and requests do not need it
        self._known = orders is not None
        if group and orders:
            group.places = orders.places
            if orders.placement is not None and self._report.state == "ready":
                group.move_experts(orders.placement)
