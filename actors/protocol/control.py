"""The messages between the controller and the fleet's replicas, gateways and launcher."""

import os
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Literal, Self

import numpy as np
import ray
from numpy.typing import NDArray

from shoal.actors.protocol.connection import Address
from shoal.actors.protocol.engine_messages import EngineInfo
from shoal.actors.protocol.lora_messages import LoraStats
from shoal.actors.protocol.profiling import ProfileRequest, ProfileStatus
from shoal.actors.storage.checkpoint_transfer import FileSource
from shoal.configs.settings import ModelSettings
from shoal.engine.cache.stores.tier_client import TierMetrics
from shoal.engine.request import EngineStats
from shoal.models.shard import ExpertPlacement

HEARTBEAT_SECONDS = 0.4
GATEWAY_TIMEOUT_TICKS = 8  # heartbeats of silence, after which the controller no longer waits for a gateway
LOADING_TIMEOUT_SECONDS = 300  # a rank that is importing or loading may hold its GIL for long

ReplicaLifecycle = Literal["starting", "ready", "draining"]
HostPosition = tuple[int, int]  # a rank's index among the ranks on its node, and their number
TrainerReply = dict[str, Any]  # the JSON body of the reply to a trainer's call


@dataclass(frozen=True)
class RankInfo:
    """Where one rank's process runs, and how many bytes of weights it holds."""

    node: str  # the node's address
    node_id: str  # Ray's id for the node
    pid: int
    weight_bytes: int = 0

    @classmethod
    def for_this_process(cls) -> Self:
        """Returns the node and pid of the calling process."""
        return cls(ray.util.get_node_ip_address(), ray.get_runtime_context().get_node_id(), os.getpid())


@dataclass(frozen=True)
class Heartbeat:
    """A replica's heartbeat. Each is complete, so a restarted controller needs no earlier one."""

    id: str
    model: str
    ranks: tuple[RankInfo, ...]
    state: ReplicaLifecycle = "starting"
    engines: tuple[EngineInfo, ...] = ()
    file_source: FileSource | None = None
    weights_from: str | None = None  # the node of the replica that the weights were copied from
    file_caches: tuple[tuple[str, Address], ...] = ()  # the id and address of each node that caches the store's files
    visible_devices: str = ""  # CUDA_VISIBLE_DEVICES of the first rank
    numerics: str | None = None
    why_not_deterministic: str | None = None  # set if a request's output bits depend on its batch
    stats: EngineStats = field(default_factory=EngineStats)
    adapters: LoraStats = field(default_factory=LoraStats)
    is_prefill: bool = False  # whether it belongs to the prefill pool
    kv_store_stats: TierMetrics = field(default_factory=dict)  # summed over its ranks
    profile: ProfileStatus | None = None


@dataclass(frozen=True)
class ExpertLoadReport:
    """The expert load that an MoE replica sends with its heartbeat. Its 2-D arrays have a row per MoE layer."""

    placement: ExpertPlacement
    rank_hosts: NDArray[np.int32]  # a number for each rank's node
    token_counts: NDArray[np.int64]  # tokens for each expert, since the replica started
    num_moved: int
    longest_pause_seconds: float  # the longest that a change of placement has held up a step


@dataclass(frozen=True)
class ExpertLoadStatus:
    """A replica's latest expert load report, with the recent load that the controller has derived."""

    report: ExpertLoadReport
    load: NDArray[np.float64]  # [MoE layers, experts]: recent tokens, as the balancer weighs them


@dataclass(frozen=True)
class HeartbeatReply:
    """The answer to a heartbeat: what the replica should converge on."""

    host_positions: list[HostPosition]  # one for each rank
    placement: ExpertPlacement | None
    file_sources: list[FileSource]  # replicas from which one that is starting may copy the checkpoint
    profile: ProfileRequest | None = None


@dataclass(frozen=True)
class ModelDemand:
    """The load that one gateway has for one model, from which the autoscaler sizes the model."""

    num_calls: int = 0
    num_sequences: int = 0  # the calls' unfinished choices
    num_queued_sequences: int = 0  # sequences that wait in the gateway
    num_queued_tokens: int = 0  # in the prompts that have not yielded a token yet
    longest_wait_seconds: float = 0.0  # the longest that such a prompt has waited
    ttft: tuple[float, int] = (0.0, 0)  # total seconds and number of samples, since the last heartbeat
    tpot: tuple[float, int] = (0.0, 0)
    prefill: "ModelDemand | None" = None  # the prefill pool's load, whose tokens and waits are not counted above
    num_awaiting_first_token: int = 0  # calls that have had no token


MetricSamples = dict[tuple[str, str, tuple[tuple[str, str], ...]], float]  # by metric, sample and labels


@dataclass(frozen=True)
class GatewayHeartbeat:
    """A gateway's heartbeat, with its load and what it has observed since the last one."""

    id: str
    demands: dict[str, ModelDemand]  # by model
    tenant_tokens: dict[str, int]  # each tenant's tokens, since the last heartbeat
    nan_replicas: list[str]  # replicas that gave NaN where another did not
    metric_samples: MetricSamples | None  # the gateway's metrics, in some heartbeats only


@dataclass(frozen=True)
class PeerLoad:
    """The reply to a gateway's heartbeat: the load at all the other gateways."""

    num_gateways: int
    num_sequences: dict[str, int]  # by model
    tenant_tokens: dict[str, int]  # by tenant, since this gateway's last heartbeat


@dataclass(frozen=True)
class FleetMetricsSnapshot:
    """What a gateway needs from the controller to answer /metrics."""

    gateway_samples: MetricSamples  # summed over the gateways
    engine_counters: dict[str, list[int]]  # by model
    num_queued_sequences: dict[str, int]  # each model's requests that wait in the gateways
    heartbeats: list[Heartbeat]
    experts: dict[str, ExpertLoadStatus]  # by replica


@dataclass(frozen=True)
class RebalanceResult:
    """The outcome of rebalancing one replica's experts."""

    moved: int  # the number of experts that changed their place
    imbalance_before: float
    imbalance_after: float


class EventKind(Enum):
    """What an event reports. The launcher decides from this whether start-up has failed."""

    INFO = auto()
    FAILURE = auto()  # the text gives the whole cause
    ROLLED_BACK = auto()  # a change to a model's settings failed, and was undone; the text gives the cause
    DEPLOY_FAILED = auto()  # Serve could not start a replica; the text is Serve's, and names no model
    DIED_WHILE_DEPLOYING = auto()  # like DEPLOY_FAILED, but Serve knows only that the process died
    REPLICA_ACTIVITY = auto()  # a replica is starting, importing, loading or draining
    REPLICA_READY = auto()
    REPLICA_DIED = auto()  # a replica's process ended without giving a reason
    REPLICA_LOST = auto()  # a replica crashed or fell silent


@dataclass(frozen=True)
class EventInfo:
    """An event's facts as fields, so that no program needs to read its text."""

    kind: EventKind
    model: str = ""  # empty unless the event is about one replica, or is a rollback
    replica: str = ""
    activity: str = ""  # what the replica is doing, such as "loading the model"

    @property
    def is_failure(self) -> bool:
        """Whether the event ends start-up if it comes before the fleet is ready."""
        failures = (EventKind.FAILURE, EventKind.ROLLED_BACK, EventKind.DEPLOY_FAILED, EventKind.DIED_WHILE_DEPLOYING)
        return self.kind in failures


PLAIN_EVENT = EventInfo(EventKind.INFO)
FAILURE_EVENT = EventInfo(EventKind.FAILURE)


@dataclass(frozen=True)
class FleetEvent:
    """A line for the operator, which the launcher prints and /admin/status lists."""

    number: int
    text: str
    info: EventInfo
    time: float  # seconds since the epoch


@dataclass(frozen=True)
class RoutingTable:
    """The fleet's models, ready replicas and recent events, which gateways and the launcher watch."""

    version: str
    models: dict[str, ModelSettings]  # as replicas now start with them
    target_replicas: dict[str, int]  # the desired replica count of each model
    target_prefill_replicas: dict[str, int]  # the desired size of each model's prefill pool
    is_rolling_out: bool  # some model's replicas are being replaced for new settings
    ready_replicas: dict[str, dict[str, Heartbeat]]  # by model, then replica
    dead_replicas: tuple[str, ...]  # replicas lately given up for dead, whose sockets may never close
    events: tuple[FleetEvent, ...]
