"""A replica as a Serve deployment. Serve manages its process, but requests reach its engines over their own sockets."""

import asyncio
import logging
import os
from dataclasses import replace
from typing import TYPE_CHECKING

import ray

from shoal.actors.protocol.control import HEARTBEAT_SECONDS, EventInfo, EventKind, Heartbeat, HeartbeatReply, RankInfo
from shoal.actors.protocol.controller_api import ControllerClient
from shoal.actors.protocol.controller_client import LongPollClient, result_or_none
from shoal.actors.protocol.hub_token import fetch_hub_token
from shoal.actors.protocol.weight_messages import ReplicaTarget
from shoal.actors.replica.placement import ReplicaPlacement
from shoal.configs.errors import FleetError, ShoalError, first_line
from shoal.configs.settings import ModelSettings
from shoal.models.loading.progress import forward_progress

if TYPE_CHECKING:
    from shoal.actors.replica.worker_group import WorkerGroup


class Replica:
    """Starts a `WorkerGroup`, sends its heartbeats to the controller, and drains it when Serve deletes the replica."""

    async def __init__(  # type: ignore[misc]
        self,
        name: str,
        is_prefill: bool,
        settings: ModelSettings,
        placement: ReplicaPlacement,
        controller: ControllerClient,
    ) -> None:
        """Loads the model, and returns once the replica is ready."""
        os.environ.update(placement.environment(0))
        self._controller = controller
        # Whether the controller has this actor's handle. Until it has, each heartbeat carries the handle.
        self._controller_has_handle = False
        self._heartbeat = Heartbeat(name, settings.name, (RankInfo.for_this_process(),), is_prefill=is_prefill)
        self._group: WorkerGroup | None = None
        await self._wait_until_wanted()
        self._heartbeat_task = asyncio.create_task(self._heartbeat_loop())
        targets = LongPollClient[ReplicaTarget, FleetError](controller.poll_replica_target, settings.name, name)
        target = await targets.next_value()
        # While the model is asleep, a trainer may be using the GPU's memory, so loading waits until the model wakes.
        while target.engine_state.asleep and placement.uses_gpus:
            target = await targets.next_value()
        try:
            group = await self._start_workers(settings, placement, targets, target)
        except Exception as error:
            logging.getLogger("shoal").exception("replica %s could not start", name)
            cause = str(error) if isinstance(error, ShoalError) else _summarize_error(error)
            await result_or_none(controller.on_replica_start_failed.remote(name, f"{settings.name}: {cause}"))
            raise
        self._watchdog = asyncio.create_task(self._exit_on_failure(group))
        await self._send_heartbeat()

    async def _start_workers(
        self,
        settings: ModelSettings,
        placement: ReplicaPlacement,
        targets: LongPollClient[ReplicaTarget, FleetError],
        target: ReplicaTarget,
    ) -> "WorkerGroup":
        """Starts the ranks with the target's weights and the model's adapters, and marks the replica as ready."""
        # Imported here, so that the process that builds the deployment need not load torch.
        from shoal.actors.replica import worker_group

        name = self._heartbeat.id
        controller = self._controller
        group = worker_group.WorkerGroup(
            settings, placement, lambda text: controller.emit_event.remote(f"warning: {text}")
        )
        await group.locate_workers()
        self._group = group
        self._profiler = group.new_profiler(name)
        reply = await self._wait_until_wanted()
        await self._import_processors(group, settings)
        await group.use_hub_token(await fetch_hub_token(controller))
        with forward_progress(lambda line: controller.emit_event.remote(f"{settings.name}: replica {name}: {line}")):
            workers = await group.start(reply.file_sources, target)
        await group.start_lora_manager(LongPollClient(controller.poll_replica_catalog, settings.name, name))
        await group.follow_targets(targets, target)
        self._heartbeat = replace(
            self._heartbeat,
            state="ready",
            engines=group.engine_infos(workers),
            file_source=group.file_source,
            weights_from=next((worker.weights_from for worker in workers if worker.weights_from), None),
            file_caches=tuple(
                (rank.node_id, worker.file_cache_address)
                for rank, worker in zip(group.ranks, workers, strict=True)
                if worker.file_cache_address
            ),
            visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES", ""),
            numerics=workers[0].numerics,
            why_not_deterministic=workers[0].why_not_deterministic,
        )
        return group

    async def __del__(self) -> None:
        """Drains and stops the ranks. This call is the only way in which Serve says that the replica must stop."""
        if self._group and self._heartbeat.state == "ready":
            self._heartbeat = replace(self._heartbeat, state="draining")
            await asyncio.gather(self._group.drain(), self._send_heartbeat())
            self._watchdog.cancel()
            self._group.shutdown()
            await result_or_none(self._controller.on_replica_stopped.remote(self._heartbeat.id))

    async def _import_processors(self, group: "WorkerGroup", settings: ModelSettings) -> None:
        """Imports each logits processor, after telling the controller which one it is about to import.

        If an import ends the process, that announcement is the only sign of the cause.
        """
        for name, source in settings.processor_sources.items():
            await self._announce_activity(f"importing the logits processor {name!r} from {source}")
            await group.import_processor(name, source)
        if settings.processor_sources:
            await self._announce_activity("loading the model")

    async def _announce_activity(self, activity: str) -> None:
        info = EventInfo(EventKind.REPLICA_ACTIVITY, self._heartbeat.model, self._heartbeat.id, activity)
        text = f"{info.model}: replica {info.replica} is {activity}"
        await result_or_none(self._controller.emit_event.remote(text, info))

    async def _exit_on_failure(self, group: "WorkerGroup") -> None:
        """Waits until a rank fails, tells the controller why, and ends this process."""
        reason = await asyncio.shield(group.failure)
        group.shutdown()
        await result_or_none(self._controller.on_replica_crashed.remote(self._heartbeat.id, reason))
        os._exit(1)

    async def _wait_until_wanted(self) -> HeartbeatReply:
        """Sends heartbeats until the controller replies, and returns the reply.

        The controller withholds its reply from a replica that should start later, and from a replica that it no longer
        wants. An unwanted replica waits here until its process is ended.
        """
        while True:
            if reply := await self._send_heartbeat():
                return reply
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def _heartbeat_loop(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            await self._send_heartbeat()

    async def _send_heartbeat(self) -> HeartbeatReply | None:
        """Sends one heartbeat, and applies and returns the controller's reply, if there is one."""
        group = self._group
        heartbeat = self._heartbeat
        if group:
            heartbeat = replace(
                heartbeat,
                ranks=group.ranks,
                stats=group.stats(),
                adapters=group.lora_manager.stats(),
                kv_store_stats=group.kv_store_stats(),
                profile=self._profiler.report,
            )
        actor = None if self._controller_has_handle else ray.get_runtime_context().current_actor
        experts = group.expert_stats() if group else None
        reply = await result_or_none(self._controller.on_heartbeat.remote(heartbeat, actor, experts))
        self._controller_has_handle = reply is not None
        if group and reply:
            group.host_positions = reply.host_positions
            self._profiler.apply(reply.profile)
            if reply.placement is not None and self._heartbeat.state == "ready":
                group.move_experts(reply.placement)
        return reply


def _summarize_error(error: Exception) -> str:
    """Returns one line for an unforeseen error, whose traceback is in the log."""
    cause: Exception = getattr(error, "cause", error)  # Ray wraps what another rank raised
    return f"{type(cause).__name__}: {first_line(cause)}"
