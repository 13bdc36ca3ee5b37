"""A replica: a group of ranks, as a Serve deployment. Serve keeps its process; its traffic comes by link."""

import asyncio
import logging
import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import ray

from shoal.actors.contact import Handle, Listener, tell
from shoal.actors.messages import HEARTBEAT_SECONDS, Orders, RankReport, Report
from shoal.configs.errors import ShoalError, first_line
from shoal.configs.settings import ModelSettings

if TYPE_CHECKING:
    from shoal.actors.rank_group import RankGroup


class Replica:
    async def __init__(  # type: ignore[misc]
        self, name: str, prefills: bool, settings: ModelSettings, options: dict[str, Any], controller: Handle
    ) -> None:
        """`options` are Ray's, for one rank."""
        self._controller, self._known = controller, False
        self._report = Report(name, settings.name, (RankReport.here(),), prefills=prefills)
        self._group: RankGroup | None = None
        await self._await_orders()
        self._heart = asyncio.create_task(self._keep_beating())
        regime = await (listener := Listener(controller, settings.name, "conductor.replicas", name)).next()
        while regime.stance.asleep and options["num_gpus"]:  # a trainer has the memory that it would load into
            regime = await listener.next()
        try:
            # Imported here, so that the process that builds the deployment need not load torch.
            from shoal.actors import rank_group

            group = rank_group.RankGroup(settings, options, lambda text: controller.notify.remote(f"warning: {text}"))
            await group.locate()
            self._group, self._profile = group, group.new_profile(name)
            orders = await self._await_orders()
            await self._import_processors(group, settings)
            started = await group.start(orders.donors, regime)
            await group.page_adapters(Listener(controller, settings.name, "registry.replicas", name))
            await group.obey(listener, regime)
        except Exception as error:
            logging.getLogger("shoal").exception("replica %s could not start", name)
            cause = str(error) if isinstance(error, ShoalError) else _summary(error)
            await tell(controller, "could_not_start", name, f"{settings.name}: {cause}")
            raise
        self._report = replace(
            self._report,
            state="ready",
            lanes=group.lanes(started),
            donor=group.donor,
            weights_from=next(filter(None, (rank.weights_from for rank in started)), None),
            relays=tuple(
                (rank.node_id, own.relay) for rank, own in zip(group.ranks, started, strict=True) if own.relay
            ),
            visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES", ""),
            numerics=started[0].numerics,
            why_not_deterministic=started[0].why_not_deterministic,
        )
        self._watchdog = asyncio.create_task(self._watch(group))
        await self._beat()

    async def __del__(self) -> None:
        """Serve's only notice that this replica is to stop."""
        if self._group and self._report.state == "ready":
            self._report = replace(self._report, state="draining")
            await asyncio.gather(self._group.leave(), self._beat())
            self._watchdog.cancel()
            self._group.tear_down()
            await tell(self._controller, "leave", self._report.id)

    async def _import_processors(self, group: "RankGroup", settings: ModelSettings) -> None:
        """Announces each, since an import that ends the process leaves no other trace of the cause."""
        subject = f"{settings.name}: replica {self._report.id}"
        for name, source in settings.processor_sources.items():
            await tell(
                self._controller, "notify", f"{subject} is importing the logits processor {name!r} from {source}"
            )
            await group.import_processor(name, source)
        if settings.processor_sources:
            await tell(self._controller, "notify", f"{subject} is loading the model")

    async def _watch(self, group: "RankGroup") -> None:
        reason = await asyncio.shield(group.fault)
        group.tear_down()
        await tell(self._controller, "crashed", self._report.id, reason)
        os._exit(1)

    async def _await_orders(self) -> Orders:
        """A process that the controller does not want waits here until it is ended."""
        while not (orders := await self._beat()):
            await asyncio.sleep(HEARTBEAT_SECONDS)
        return orders

    async def _keep_beating(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            await self._beat()

    async def _beat(self) -> Orders | None:
        group, report = self._group, self._report
        if group:
            report = replace(
                report,
                ranks=group.ranks,
                stats=group.stats(),
                adapters=group.pager.report(),
                stores=group.stores(),
                profile=self._profile.report,
            )
        actor = None if self._known else ray.get_runtime_context().current_actor
        orders: Orders | None = await tell(self._controller, "heartbeat", report, actor, group and group.experts())
        self._known = orders is not None
        if group and orders:
            group.places = orders.places
            self._profile.converge(orders.profile)
            if orders.placement is not None and self._report.state == "ready":
                group.move_experts(orders.placement)
        return orders


def _summary(error: Exception) -> str:
    """Returns one line for an unforeseen error, whose traceback is in the log."""
    cause: Exception = getattr(error, "cause", error)  # Ray wraps what another rank raised
    return f"{type(cause).__name__}: {first_line(cause)}"
