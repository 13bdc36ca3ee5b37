"""Every call that the launcher, the gateways and the replicas can make to the controller.

`controller/actor.py` implements them. Callers import only this interface, since the controller imports the replica's
deployment and much else that they do not need.
"""

from collections.abc import Collection, Mapping
from typing import Any, Literal, Protocol

from shoal.actors.protocol.control import (
    PLAIN_EVENT,
    EventInfo,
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
from shoal.actors.protocol.lora_messages import LoraCatalog
from shoal.actors.protocol.profiling import ProfileRequest
from shoal.actors.protocol.remote_methods import remote_method
from shoal.actors.protocol.weight_messages import GatewayRequestCounts, GatewayTarget, ReplicaTarget
from shoal.actors.storage.conversation_actor import ConversationStoreLocator
from shoal.actors.storage.files import UploadedFile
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
from shoal.configs.errors import FleetError, ShoalError
from shoal.configs.settings import Settings
from shoal.engine.request import MemoryTag


class ControllerClient(Protocol):
    """The type of the controller's actor handle. A call is written `await controller.status.remote()`.

    A method raises RefusedError if it refuses what it is asked, and FleetError if it fails.
    """

    # From the launcher and the operator

    @remote_method
    async def apply(self, settings: Settings, once: bool) -> None:
        """Applies the fleet's first config, or a new one to a running fleet. Raises StartupError if it cannot.

        With `once`, the config that was applied last is not applied again, even if it has been rolled back since. A
        controller ends if its first config is refused.
        """

    @remote_method
    async def set_hub_token(self, token: str) -> None:
        """Keeps a Hugging Face token for the fleet's processes, in memory only."""

    @remote_method
    async def get_hub_token(self) -> str:
        """Returns the token that `set_hub_token` was last given, or ""."""

    @remote_method
    async def update_model(self, model: str, values: Mapping[str, Any]) -> None:
        """Changes a model's settings or its number of replicas. A value of None restores the default."""

    @remote_method
    async def drain(self, node: str, drained: bool) -> None:
        """Drains a node, which is given by address or id, or opens it again. Opening it also lifts a quarantine."""

    @remote_method
    async def rebalance(self, model: str) -> list[RebalanceResult]:
        """Rebalances a model's experts, and returns the result for each replica that was there throughout."""

    @remote_method
    async def start_profile(self, model: str, request: ProfileRequest, replica_id: str | None) -> list[str]:
        """Starts a profile on one replica, or with None on all that are ready. Returns their ids."""

    @remote_method
    async def stop_profile(self, model: str) -> list[dict[str, object]]:
        """Stops a model's profile, and returns a description of each file that was written."""

    @remote_method
    async def status(self) -> dict[str, Any]:
        """Returns the body of /admin/status."""

    @remote_method
    async def close(self) -> None:
        """Removes the replicas and the conversation store's actor, and starts no more replicas."""

    @remote_method
    async def emit_event(self, text: str, info: EventInfo = PLAIN_EVENT) -> None:
        """Adds a line to the events that the operator sees."""

    @remote_method
    async def get_routing_table(self, known_version: str | None) -> RoutingTable:
        """Returns the routing table. If the caller has the current version, it first waits a while for a change."""

    # From replicas

    @remote_method
    async def on_heartbeat(
        self, heartbeat: Heartbeat, actor: object, experts: ExpertLoadReport | None
    ) -> HeartbeatReply | None:
        """Records a replica's heartbeat, and returns what the replica should converge on.

        A reply of None asks for the replica's actor handle in the next heartbeat, and tells a replica that is
        starting to wait.
        """

    @remote_method
    async def on_replica_stopped(self, replica_id: str) -> None:
        """Records that a replica has drained and stopped."""

    @remote_method
    async def on_replica_crashed(self, replica_id: str, reason: str) -> None:
        """Records that one of a replica's ranks has failed."""

    @remote_method
    async def on_replica_start_failed(self, replica_id: str, cause: str) -> None:
        """Records that a replica could not load its model."""

    # From gateways

    @remote_method
    async def on_gateway_heartbeat(self, heartbeat: GatewayHeartbeat) -> PeerLoad:
        """Records a gateway's heartbeat, and returns the load at the other gateways."""

    @remote_method
    async def get_metrics(self, gateway_id: str, samples: MetricSamples) -> FleetMetricsSnapshot:
        """Records a gateway's metrics, and returns those of the whole fleet."""

    @remote_method
    async def get_conversation_store(self) -> ConversationStoreLocator:
        """Returns what a gateway needs to reach the conversation store without the controller."""

    # Long polls, for `LongPollClient`. The arguments after `model` are those of `LongPollHost.poll`.

    @remote_method
    async def poll_replica_target(
        self, model: str, subscriber_id: str, applied_serial: int | None, answer: FleetError | None
    ) -> tuple[int, ReplicaTarget]:
        """Returns a replica's next weights and engine state. It answers with why it could not prepare them, or None."""

    @remote_method
    async def poll_gateway_target(
        self, model: str, subscriber_id: str, applied_serial: int | None, answer: GatewayRequestCounts | None
    ) -> tuple[int, GatewayTarget]:
        """Returns a gateway's next weight version, pause state and aborts. It answers with its request counts."""

    @remote_method
    async def poll_replica_catalog(
        self, model: str, subscriber_id: str, applied_serial: int | None, answer: FleetError | None
    ) -> tuple[int, LoraCatalog]:
        """Returns a replica's next adapter catalog. It answers with why it could not read a new adapter, or None."""

    @remote_method
    async def poll_gateway_catalog(
        self, model: str, subscriber_id: str, applied_serial: int | None, answer: set[str] | None
    ) -> tuple[int, LoraCatalog]:
        """Returns a gateway's next adapter catalog. It answers with the ids of the adapters that its calls use."""

    # Weight updates, from trainers by way of gateways. Each call renews the trainer's lease.

    @remote_method
    async def begin_update(self, model: str, body: BeginUpdateBody) -> TrainerReply:
        """Opens a weight update."""

    @remote_method
    async def end_update(self, model: str, options: UpdateOptions) -> TrainerReply:
        """Commits the open weight update on every replica."""

    @remote_method
    async def cancel_update(self, model: str, options: UpdateOptions) -> TrainerReply:
        """Drops a weight update."""

    @remote_method
    async def stage_upload(self, model: str, options: UpdateOptions, gateway_id: str, ticket: str) -> TrainerReply:
        """Announces a bucket that a gateway is receiving, and returns once `deliver_upload` has delivered it."""

    @remote_method
    async def deliver_upload(self, model: str, ticket: str, upload: UploadedFile | ShoalError) -> None:
        """Delivers an announced bucket, or the reason why there is none."""

    @remote_method
    async def reject_bucket(self, model: str, options: UpdateOptions, reason: str) -> None:
        """Drops the update of a bucket whose call could not be understood."""

    @remote_method
    async def update_from_broadcast(self, model: str, body: UpdateFromDistributedBody) -> TrainerReply:
        """Receives a bucket that a trainer broadcasts to its process group."""

    @remote_method
    async def update_from_node(self, model: str, body: UpdateFromNodeBody) -> TrainerReply:
        """Stages a bucket that a trainer has sent straight to a node."""

    @remote_method
    async def update_from_disk(
        self, model: str, body: UpdateFromDiskBody, allowed_folders: tuple[str, ...]
    ) -> TrainerReply:
        """Commits the weights in a folder on Ray's head."""

    @remote_method
    async def roll_back_weights(self, model: str, options: UpdateOptions) -> TrainerReply:
        """Returns the model to its previous weights."""

    @remote_method
    async def open_update_group(self, model: str, body: InitUpdateGroupBody) -> TrainerReply:
        """Joins a trainer's process group."""

    @remote_method
    async def close_update_group(self, model: str, name: str) -> TrainerReply:
        """Leaves a trainer's process group."""

    @remote_method
    async def pause_generation(self, model: str, mode: FleetPauseMode) -> TrainerReply:
        """Pauses a model at every gateway and replica."""

    @remote_method
    async def continue_generation(self, model: str) -> TrainerReply:
        """Ends a pause, and commits the buckets that came during it."""

    # Other control of a model and its adapters

    @remote_method
    async def set_version_label(self, model: str, label: str, abort_requests: bool) -> None:
        """Gives the current weights another version label."""

    @remote_method
    async def make_weights_durable(self, model: str) -> str:
        """Returns the current version's label, once that version is whole in the store's own folder."""

    @remote_method
    async def set_asleep(self, model: str, tags: Collection[MemoryTag], asleep: bool) -> None:
        """Has every replica release, or take again, the memory of its weights or its KV cache."""

    @remote_method
    async def flush_cache(self, model: str) -> None:
        """Empties the prefix cache of every replica."""

    @remote_method
    async def abort_requests(self, model: str, scope: Literal["all", "named"], rid: str) -> None:
        """Aborts all of a model's requests, or those that `rid` names, at every gateway."""

    @remote_method
    async def count_requests(self, model: str) -> GatewayRequestCounts:
        """Returns the number of a model's unfinished requests, summed over the gateways."""

    @remote_method
    async def check_weights(self, model: str, action: str) -> TrainerReply:
        """Carries out an action of /weights_checker."""

    @remote_method
    async def peek_weights(self, model: str, name: str, num_rows: int) -> Any:
        """Returns the first rows of a weight tensor, as nested lists."""

    @remote_method
    async def load_adapter(
        self, model: str, options: LoraLoadOptions, source: str, allowed_folders: tuple[str, ...]
    ) -> str:
        """Loads an adapter from a folder on Ray's head or from the hub, and returns its id."""

    @remote_method
    async def load_uploaded_adapter(self, model: str, options: LoraLoadOptions, upload: UploadedFile) -> str:
        """Loads an adapter that a gateway has received, and returns its id."""

    @remote_method
    async def unload_adapter(self, model: str, name: str) -> None:
        """Unloads an adapter. Requests that already use it finish with it."""
