"""The controller's actor, which takes the calls of replicas, gateways and the operator. No request passes through it.

It hands each call to one of its parts:

- `FleetManager` applies configs and the operator's changes, and keeps the state folder.
- `Reconciler` decides which replicas to start and stop, and `ControlLoops` has Ray Serve carry that out.
- `RoutingTablePublisher` gives the routing table and the events to those who watch them.
- Each model's `ModelControl` changes its weights and adapters.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import ray

from shoal.actors import ray_internals
from shoal.actors.controller import profiles, status
from shoal.actors.controller.colocation import TrainerDevice, create_deployer
from shoal.actors.controller.eplb import ExpertLoadBalancer
from shoal.actors.controller.fleet_manager import FleetManager
from shoal.actors.controller.loops import ControlLoops
from shoal.actors.controller.model_control import ModelControl, ModelControlTable
from shoal.actors.controller.publisher import RoutingTablePublisher
from shoal.actors.controller.reconciler import Reconciler
from shoal.actors.controller.replicas import ReplicaState
from shoal.actors.controller.state.files import ControllerFiles
from shoal.actors.controller.state.ray_kv import RayKVBackupStore
from shoal.actors.controller.state.store import FleetState
from shoal.actors.controller.target_state import short_hash
from shoal.actors.protocol.control import (
    HEARTBEAT_SECONDS,
    PLAIN_EVENT,
    EventInfo,
    EventKind,
    ExpertLoadReport,
    FleetMetricsSnapshot,
    GatewayHeartbeat,
    Heartbeat,
    HeartbeatReply,
    MetricSamples,
    PeerLoad,
    RebalanceResult,
    RoutingTable,
    TrainerReply,
)
from shoal.actors.protocol.controller_api import ControllerClient
from shoal.actors.protocol.controller_client import session_folder
from shoal.actors.protocol.hub_token import use_hub_token
from shoal.actors.protocol.lora_messages import LoraCatalog
from shoal.actors.protocol.profiling import ProfileRequest
from shoal.actors.protocol.remote_methods import remote_method
from shoal.actors.protocol.weight_messages import GatewayRequestCounts, GatewayTarget, ReplicaTarget
from shoal.actors.replica import heap
from shoal.actors.storage.conversation_actor import ConversationStoreLocator
from shoal.actors.storage.files import UploadedFile
from shoal.actors.weights.transactions import WeightTransactions
from shoal.api.protocol.lora import LoraLoadOptions
from shoal.api.protocol.training import (
    BeginUpdateBody,
    FleetPauseMode,
    InitUpdateGroupBody,
    UpdateFromDiskBody,
    UpdateFromDistributedBody,
    UpdateFromNodeBody,
    UpdateOptions,
)
from shoal.configs.errors import FleetError, RefusedError, ShoalError, StartupError, reraise_as, wrap_os_errors
from shoal.configs.settings import Settings
from shoal.engine.request import MemoryTag
from shoal.models.shard import ExpertPlacement

_HUB_TOKEN_KEY = "hub-token"  # among the backups, where it has no file
_REFUSAL_DELIVERY_SECONDS = 2  # the time allowed for a first config's refusal to reach the launcher


class Controller(ControllerClient):
    """The one actor that controls a fleet. `ControllerClient` documents its methods."""

    def __init__(self, fleet: str, state_dir: str | None, trainer_devices: tuple[TrainerDevice, ...] = ()) -> None:
        heap.start_malloc_trim_thread()
        context = ray.get_runtime_context()
        controller_id = context.get_actor_id() or ""
        is_restart: bool = context.was_current_actor_reconstructed
        is_durable = state_dir is not None
        folder = Path(state_dir) if state_dir else session_folder() / controller_id
        self._backups = RayKVBackupStore(controller_id)
        use_hub_token(self._saved_hub_token())

        self._reconciler = Reconciler(FleetState(), self._emit_event)
        self._publisher = RoutingTablePublisher(self._reconciler)
        self._conversation_store = ConversationStoreLocator(fleet, controller_id, folder, is_durable)
        self._manager = FleetManager(
            controller_id,
            state_dir,
            ControllerFiles(folder, is_durable, self._backups),
            self._conversation_store,
            self._reconciler,
            ModelControlTable(controller_id, ray.util.get_node_ip_address(), is_durable, self._emit_event),
            self._publisher,
            start_loops=lambda: self._loops.start(),
        )
        deployer = create_deployer(fleet, context.current_actor, trainer_devices)
        self._loops: ControlLoops = ControlLoops(self._manager, deployer, is_restart, _exit_actor)
        if is_restart:
            self._manager.resume()

    # From the launcher and the operator

    @remote_method
    async def apply(self, settings: Settings, once: bool) -> None:
        try:
            await self._manager.apply_config(settings, once)
        finally:
            asyncio.get_running_loop().call_later(_REFUSAL_DELIVERY_SECONDS, self._exit_if_unconfigured)

    @remote_method
    async def set_hub_token(self, token: str) -> None:
        self._backups[_HUB_TOKEN_KEY] = token.encode()
        use_hub_token(token)

    @remote_method
    async def get_hub_token(self) -> str:
        return self._saved_hub_token()

    def _saved_hub_token(self) -> str:
        return (self._backups.get(_HUB_TOKEN_KEY) or b"").decode()

    @remote_method
    async def update_model(self, model: str, values: Mapping[str, Any]) -> None:
        await self._manager.update_model(model, values)

    @remote_method
    async def drain(self, node: str, drained: bool) -> None:
        await self._manager.set_node_drained(node, drained)

    @remote_method
    async def rebalance(self, model: str) -> list[RebalanceResult]:
        await asyncio.sleep(2.5 * HEARTBEAT_SECONDS)  # for the counts of the steps that have just run
        balancers = [replica.expert_balancer for replica in self._replicas_of(model) if replica.expert_balancer]
        results = await asyncio.gather(*(balancer.rebalance(force=True) for balancer in balancers))
        return [result for result in results if result]

    @remote_method
    async def start_profile(self, model: str, request: ProfileRequest, replica_id: str | None) -> list[str]:
        return await profiles.start_profile(self._replicas_of(model), request, replica_id)

    @remote_method
    async def stop_profile(self, model: str) -> list[dict[str, object]]:
        return await profiles.stop_profile(self._replicas_of(model))

    @remote_method
    async def status(self) -> dict[str, Any]:
        reconciler = self._reconciler
        lacks_replicas = any(status.num_unplaced_replicas(reconciler, name) for name in reconciler.state.models)
        free = await asyncio.to_thread(ray_internals.free_resources_by_node) if lacks_replicas else {}
        controls = await self._manager.open_model_controls()
        return status.describe_fleet(reconciler, controls, free, self._publisher.events)

    @remote_method
    async def close(self) -> None:
        await self._loops.shut_down()

    @remote_method
    async def emit_event(self, text: str, info: EventInfo = PLAIN_EVENT) -> None:
        self._emit_event(text, info)

    @remote_method
    async def get_routing_table(self, known_version: str | None) -> RoutingTable:
        self._loops.start()
        return await self._publisher.get_routing_table(known_version)

    # From replicas

    @remote_method
    async def on_heartbeat(
        self, heartbeat: Heartbeat, actor: object, experts: ExpertLoadReport | None
    ) -> HeartbeatReply | None:
        self._loops.start()
        replica = self._reconciler.replicas.get(heartbeat.id)
        if not replica or heartbeat.id in self._publisher.dead_replicas or not (actor or replica.actor):
            return None
        previous = replica.heartbeat
        # Serve has started a second process for this replica, so the replica is marked to be replaced.
        if previous and not _is_same_process(previous, heartbeat):
            replica.is_evicted = True
            return None
        if replica.is_stopping and not (previous or heartbeat.state == "draining"):
            return None
        is_new = not previous and heartbeat.state == "starting"
        if is_new and self._reconciler.should_delay_start(heartbeat, time.monotonic()):
            replica.silent_ticks = 0
            return None
        if heartbeat.state == "ready" and not (replica.is_ready_or_draining or self._is_up_to_date(heartbeat)):
            # The replica missed a change while it loaded. It counts as starting, and so gets no traffic, until it has
            # applied that change.
            heartbeat = replace(heartbeat, state="starting")

        replica.actor = actor or replica.actor
        reply = self._reconciler.on_heartbeat(replica, heartbeat, time.monotonic())
        if previous is None or previous.state != heartbeat.state:
            self._emit_state_change(heartbeat)
        if experts:
            reply = replace(reply, placement=self._observe_experts(replica, heartbeat, experts))
        return reply

    @remote_method
    async def on_replica_stopped(self, replica_id: str) -> None:
        if replica := self._reconciler.replicas.get(replica_id):
            self._reconciler.take_out_of_service(replica, "has stopped")

    @remote_method
    async def on_replica_crashed(self, replica_id: str, reason: str) -> None:
        if replica := self._reconciler.replicas.get(replica_id):
            self._reconciler.on_replica_lost(replica, f"crashed: {reason}", time.monotonic())

    @remote_method
    async def on_replica_start_failed(self, replica_id: str, cause: str) -> None:
        if replica := self._reconciler.replicas.get(replica_id):
            self._reconciler.on_start_failed(replica, cause, time.monotonic())

    # From gateways

    @remote_method
    async def on_gateway_heartbeat(self, heartbeat: GatewayHeartbeat) -> PeerLoad:
        reconciler = self._reconciler
        now = time.monotonic()
        for replica_id in heartbeat.nan_replicas:
            if replica := reconciler.replicas.get(replica_id):
                reconciler.on_nan_output(replica, now)
        for name, demand in heartbeat.demands.items():
            target = reconciler.state.models.get(name)
            if target and demand.num_queued_sequences and not target.num_replicas:  # it must scale up from zero
                self._publisher.reconcile_requested.set()
        return reconciler.gateway_load.on_heartbeat(heartbeat, now)

    @remote_method
    async def get_metrics(self, gateway_id: str, samples: MetricSamples) -> FleetMetricsSnapshot:
        return status.collect_metrics(self._reconciler, gateway_id, samples)

    @remote_method
    async def get_conversation_store(self) -> ConversationStoreLocator:
        return self._conversation_store

    # Long polls, for `LongPollClient`. The arguments after `model` are those of `LongPollHost.poll`.

    @remote_method
    async def poll_replica_target(
        self, model: str, subscriber_id: str, applied_serial: int | None, answer: FleetError | None
    ) -> tuple[int, ReplicaTarget]:
        control = await self._manager.get_model_control(model)
        self._loops.start()
        await control.coordinator.weight_store.nodes.reconnect()  # a target must say where its files are
        control.coordinator.publish_if_files_moved()
        return await control.coordinator.replicas.poll(subscriber_id, applied_serial, answer)

    @remote_method
    async def poll_gateway_target(
        self, model: str, subscriber_id: str, applied_serial: int | None, answer: GatewayRequestCounts | None
    ) -> tuple[int, GatewayTarget]:
        control = await self._manager.get_model_control(model)
        return await control.coordinator.gateways.poll(subscriber_id, applied_serial, answer)

    @remote_method
    async def poll_replica_catalog(
        self, model: str, subscriber_id: str, applied_serial: int | None, answer: FleetError | None
    ) -> tuple[int, LoraCatalog]:
        control = await self._manager.get_model_control(model)
        return await control.registry.replicas.poll(subscriber_id, applied_serial, answer)

    @remote_method
    async def poll_gateway_catalog(
        self, model: str, subscriber_id: str, applied_serial: int | None, answer: set[str] | None
    ) -> tuple[int, LoraCatalog]:
        control = await self._manager.get_model_control(model)
        return await control.registry.gateways.poll(subscriber_id, applied_serial, answer)

    # Weight updates, from trainers by way of gateways. Each call renews the trainer's lease.

    @remote_method
    async def begin_update(self, model: str, body: BeginUpdateBody) -> TrainerReply:
        async with self._trainer_call(model) as transactions:
            return await transactions.begin(body)

    @remote_method
    async def end_update(self, model: str, options: UpdateOptions) -> TrainerReply:
        async with self._trainer_call(model) as transactions:
            return await transactions.end(options)

    @remote_method
    async def cancel_update(self, model: str, options: UpdateOptions) -> TrainerReply:
        async with self._trainer_call(model) as transactions:
            return await transactions.cancel(options)

    @remote_method
    async def stage_upload(self, model: str, options: UpdateOptions, gateway_id: str, ticket: str) -> TrainerReply:
        async with self._trainer_call(model) as transactions:
            return await transactions.stage_upload(options, gateway_id, ticket)

    @remote_method
    async def deliver_upload(self, model: str, ticket: str, upload: UploadedFile | ShoalError) -> None:
        async with self._trainer_call(model) as transactions:
            await transactions.deliver_upload(ticket, upload)

    @remote_method
    async def reject_bucket(self, model: str, options: UpdateOptions, reason: str) -> None:
        async with self._trainer_call(model) as transactions:
            await transactions.reject_bucket(options, reason)

    @remote_method
    async def update_from_broadcast(self, model: str, body: UpdateFromDistributedBody) -> TrainerReply:
        async with self._trainer_call(model) as transactions:
            return await transactions.update_from_broadcast(body)

    @remote_method
    async def update_from_node(self, model: str, body: UpdateFromNodeBody) -> TrainerReply:
        async with self._trainer_call(model) as transactions:
            return await transactions.update_from_node(body)

    @remote_method
    async def update_from_disk(
        self, model: str, body: UpdateFromDiskBody, allowed_folders: tuple[str, ...]
    ) -> TrainerReply:
        async with self._trainer_call(model) as transactions:
            return await transactions.update_from_disk(body, allowed_folders)

    @remote_method
    async def roll_back_weights(self, model: str, options: UpdateOptions) -> TrainerReply:
        async with self._trainer_call(model) as transactions:
            return await transactions.roll_back(options)

    @remote_method
    async def open_update_group(self, model: str, body: InitUpdateGroupBody) -> TrainerReply:
        async with self._trainer_call(model) as transactions:
            return await transactions.open_group(body)

    @remote_method
    async def close_update_group(self, model: str, name: str) -> TrainerReply:
        async with self._trainer_call(model) as transactions:
            return await transactions.close_group(name)

    @remote_method
    async def pause_generation(self, model: str, mode: FleetPauseMode) -> TrainerReply:
        async with self._trainer_call(model) as transactions:
            return await transactions.pause(mode)

    @remote_method
    async def continue_generation(self, model: str) -> TrainerReply:
        async with self._trainer_call(model) as transactions:
            return await transactions.resume()

    # Other control of a model and its adapters

    @remote_method
    async def set_version_label(self, model: str, label: str, abort_requests: bool) -> None:
        async with self._control_call(model) as control:
            await control.coordinator.set_version_label(label, abort_requests)

    @remote_method
    async def make_weights_durable(self, model: str) -> str:
        async with self._control_call(model) as control:
            return (await control.copier.make_durable()).label

    @remote_method
    async def set_asleep(self, model: str, tags: Collection[MemoryTag], asleep: bool) -> None:
        async with self._control_call(model) as control:
            await control.coordinator.set_asleep(tags, asleep)

    @remote_method
    async def flush_cache(self, model: str) -> None:
        async with self._control_call(model) as control:
            await control.coordinator.flush_cache()

    @remote_method
    async def abort_requests(self, model: str, scope: Literal["all", "named"], rid: str) -> None:
        async with self._control_call(model) as control:
            await control.coordinator.abort(scope, rid)

    @remote_method
    async def count_requests(self, model: str) -> GatewayRequestCounts:
        async with self._control_call(model) as control:
            return await control.coordinator.count_requests()

    @remote_method
    async def check_weights(self, model: str, action: str) -> TrainerReply:
        async with self._control_call(model) as control:
            return await control.inspector.check(action)

    @remote_method
    async def peek_weights(self, model: str, name: str, num_rows: int) -> Any:
        async with self._control_call(model) as control:
            return await control.inspector.peek(name, num_rows)

    @remote_method
    async def load_adapter(
        self, model: str, options: LoraLoadOptions, source: str, allowed_folders: tuple[str, ...]
    ) -> str:
        async with self._control_call(model) as control:
            return await control.registry.load(options, source, allowed_folders)

    @remote_method
    async def load_uploaded_adapter(self, model: str, options: LoraLoadOptions, upload: UploadedFile) -> str:
        async with self._control_call(model) as control:
            return await control.registry.load_uploaded(options, upload)

    @remote_method
    async def unload_adapter(self, model: str, name: str) -> None:
        async with self._control_call(model) as control:
            await control.registry.unload(name)

    # Helpers

    @contextlib.asynccontextmanager
    async def _control_call(self, model: str) -> AsyncIterator[ModelControl]:
        """Yields a model's control once every replica and gateway is known, and classifies the block's errors."""
        await self._manager.wait_for_roll_call()
        control = await self._manager.get_model_control(model)
        # The readers of checkpoints and adapters raise StartupError for a bad file. Here the caller supplied that file,
        # so the error becomes a refusal.
        with reraise_as(RefusedError, only=StartupError), wrap_os_errors("the fleet's store failed"):
            yield control

    @contextlib.asynccontextmanager
    async def _trainer_call(self, model: str) -> AsyncIterator[WeightTransactions]:
        """Yields a model's weight transactions as `_control_call` would, and renews the trainer's lease."""
        async with self._control_call(model) as control:
            with control.transactions.renewing_lease():
                yield control.transactions

    def _replicas_of(self, model: str) -> list[ReplicaState]:
        return self._reconciler.replicas.for_model(short_hash(model))

    def _is_up_to_date(self, heartbeat: Heartbeat) -> bool:
        """Returns whether a replica has applied every weight change that the controller has waited for."""
        if control := self._manager.model_controls.get(heartbeat.model):
            return control.coordinator.replicas.is_up_to_date(heartbeat.id)
        return heartbeat.model not in self._reconciler.state.models

    def _observe_experts(
        self, replica: ReplicaState, heartbeat: Heartbeat, experts: ExpertLoadReport
    ) -> ExpertPlacement | None:
        """Gives a replica's expert load to its balancer, and returns the placement that it should move to, if any."""

        async def emit_event(text: str) -> None:
            self._emit_event(f"{heartbeat.model}: replica {heartbeat.id} {text}")

        if not replica.expert_balancer:
            replica.expert_balancer = ExpertLoadBalancer(experts, False, emit_event)
        target = self._reconciler.state.models.get(heartbeat.model)
        replica.expert_balancer.automatic = target is not None and target.settings.rebalance == "auto"
        replica.expert_balancer.observe(experts)
        return replica.expert_balancer.target

    def _emit_state_change(self, heartbeat: Heartbeat) -> None:
        kind = EventKind.REPLICA_READY if heartbeat.state == "ready" else EventKind.REPLICA_ACTIVITY
        activity = status.describe_replica_state(heartbeat)
        info = EventInfo(kind, heartbeat.model, heartbeat.id, activity)
        self._emit_event(f"{heartbeat.model}: replica {heartbeat.id} is {activity}", info)

    def _emit_event(self, text: str, info: EventInfo = PLAIN_EVENT) -> None:
        self._publisher.emit_event(text, info)

    def _exit_if_unconfigured(self) -> None:
        """Ends the actor if its first config was refused, and no other config is being applied."""
        if not (self._reconciler.state.owner or self._manager.change_lock.locked()):
            _exit_actor()


def _is_same_process(previous: Heartbeat, heartbeat: Heartbeat) -> bool:
    """Returns whether two heartbeats come from one process. Serve may have started a second one for a replica."""
    first_rank = previous.ranks[0]
    return first_rank == replace(heartbeat.ranks[0], weight_bytes=first_rank.weight_bytes)


def _exit_actor() -> None:
    ray.kill(ray.get_runtime_context().current_actor)
