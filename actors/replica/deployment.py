"""A replica: a group of ranks, as a Serve deployment. Serve keeps its process; its traffic comes by link."""

import asyncio
import logging
import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import ray

from shoal.actors.protocol.control import HEARTBEAT_SECONDS, Heartbeat, HeartbeatReply, RankInfo
from shoal.actors.protocol.controller_client import AnyActorHandle, LongPollClient, try_call_controller
from shoal.configs.errors import ShoalError, first_line
from shoal.configs.settings import ModelSettings

if TYPE_CHECKING:
    from shoal.actors.replica.worker_group import WorkerGroup


class Replica:
    async def __init__(  # type: ignore[misc]
        self, name: str, prefills: bool, settings: ModelSettings, options: dict[str, Any], controller: AnyActorHandle
    ) -> None:
        """`options` are Ray's, for one rank."""
        self._controller, self._known = controller, False
        self._report = Heartbeat(name, settings.name, (RankInfo.for_this_process(),), is_prefill=prefills)
        self._group: WorkerGroup | None = None
        await self._await_orders()
        self._heart = asyncio.create_task(self._keep_beating())
        regime = await (
            listener := LongPollClient(controller, settings.name, "coordinator.replicas", name)
        ).next_value()
        while regime.engine_state.asleep and options["num_gpus"]:  # a trainer has the memory that it would load into
            regime = await listener.next_value()
        try:
            # Imported here, so that the process that builds the deployment need not load torch.
            from shoal.actors.replica import worker_group

            group = worker_group.WorkerGroup(
                settings, options, lambda text: controller.emit_event.remote(f"warning: {text}")
            )
            await group.locate_workers()
            self._group, self._profile = group, group.new_profiler(name)
            orders = await self._await_orders()
            await self._import_processors(group, settings)
            started = await group.start(orders.file_sources, regime)
            await group.start_lora_manager(LongPollClient(controller, settings.name, "registry.replicas", name))
            await group.follow_targets(listener, regime)
        except Exception as error:
            logging.getLogger("shoal").exception("replica %s could not start", name)
            cause = str(error) if isinstance(error, ShoalError) else _summary(error)
            await try_call_controller(controller, "on_replica_start_failed", name, f"{settings.name}: {cause}")
            raise
        self._report = replace(
            self._report,
            state="ready",
            engines=group.engine_infos(started),
            file_source=group.file_source,
            weights_from=next(filter(None, (rank.weights_from for rank in started)), None),
            file_caches=tuple(
                (rank.node_id, own.file_cache_address)
                for rank, own in zip(group.ranks, started, strict=True)
                if own.file_cache_address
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
            await asyncio.gather(self._group.drain(), self._beat())
            self._watchdog.cancel()
            self._group.shutdown()
            await try_call_controller(self._controller, "on_replica_stopped", self._report.id)

    async def _import_processors(self, group: "WorkerGroup", settings: ModelSettings) -> None:
        """Announces each, since an import that ends the process leaves no other trace of the cause."""
        subject = f"{settings.name}: replica {self._report.id}"
        for name, source in settings.processor_sources.items():
            await try_call_controller(
                self._controller, "emit_event", f"{subject} is importing the logits processor {name!r} from {source}"
            )
            await group.import_processor(name, source)
        if settings.processor_sources:
            await try_call_controller(self._controller, "emit_event", f"{subject} is loading the model")

    async def _watch(self, group: "WorkerGroup") -> None:
        reason = await asyncio.shield(group.failure)
        group.shutdown()
        await try_call_controller(self._controller, "on_replica_crashed", self._report.id, reason)
        os._exit(1)

    async def _await_orders(self) -> HeartbeatReply:
        """A process that the controller does not want waits here until it is ended."""
        while not (orders := await self._beat()):
            await asyncio.sleep(HEARTBEAT_SECONDS)
        return orders

    async def _keep_beating(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            await self._beat()

    async def _beat(self) -> HeartbeatReply | None:
        group, report = self._group, self._report
        if group:
            report = replace(
                report,
                ranks=group.ranks,
                stats=group.stats(),
                adapters=group.lora_manager.stats(),
                kv_store_stats=group.kv_store_stats(),
                profile=self._profile.report,
            )
        actor = None if self._known else ray.get_runtime_context().current_actor
        orders: HeartbeatReply | None = await try_call_controller(
            self._controller, "on_heartbeat", report, actor, group and group.expert_stats()
        )
        self._known = orders is not None
        if group and orders:
            group.places = orders.host_positions
            self._profile.apply(orders.profile)
            if orders.placement is not None and self._report.state == "ready":
                group.move_experts(orders.placement)
        return orders


def _summary(error: Exception) -> str:
    """Returns one line for an unforeseen error, whose traceback is in the log."""
    cause: Exception = getattr(error, "cause", error)  # Ray wraps what another rank raised
    return f"{type(cause).__name__}: {first_line(cause)}"
