"""What the controller is told, and what it tells."""

import os
from dataclasses import dataclass, field
from typing import Literal, Self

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
LOADING_TIMEOUT_SECONDS = 300  # seconds; a rank that is importing or loading may hold its GIL for long

ReplicaLifecycle = Literal["starting", "ready", "draining"]
HostPosition = tuple[int, int]  # as for `Backend.share_host`


@dataclass(frozen=True)
class RankInfo:
    node: str  # its address
    node_id: str  # Ray's
    pid: int
    weight_bytes: int = 0

    @classmethod
    def for_this_process(cls) -> Self:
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
    weights_from: str | None = None  # the node of the replica that they were copied from
    file_caches: tuple[tuple[str, Address], ...] = ()  # its nodes that keep copies of the store's files
    visible_devices: str = ""  # to its first rank
    numerics: str | None = None
    why_not_deterministic: str | None = None  # if a request's bits depend on its batch
    stats: EngineStats = field(default_factory=EngineStats)
    adapters: LoraStats = field(default_factory=LoraStats)
    is_prefill: bool = False  # it is of the prefill pool
    kv_store_stats: TierMetrics = field(default_factory=dict)  # summed over its ranks
    profile: ProfileStatus | None = None


@dataclass(frozen=True)
class ExpertLoadReport:
    """Comes with the heartbeat of a mixture's replica. Each array has a row for each sparse layer."""

    placement: ExpertPlacement
    rank_hosts: NDArray[np.int32]  # a number for each rank's node
    token_counts: NDArray[np.int64]  # tokens for each expert, since the replica started
    num_moved: int
    longest_pause_seconds: float  # seconds that a flip has held up a step


@dataclass(frozen=True)
class ExpertLoadStatus:
    report: ExpertLoadReport
    load: NDArray[np.float64]  # as the controller's balancer reckons it


@dataclass(frozen=True)
class HeartbeatReply:
    """The answer to a heartbeat: what the replica should converge on."""

    host_positions: list[HostPosition]  # of each rank, among those on its node
    placement: ExpertPlacement | None
    file_sources: list[FileSource]  # for a replica that is starting
    profile: ProfileRequest | None = None


@dataclass(frozen=True)
class ModelDemand:
    """One gateway's calls to one model."""

    num_calls: int = 0
    num_sequences: int = 0  # the calls' unfinished choices
    num_queued_sequences: int = 0  # those of them that wait in the gateway
    num_queued_tokens: int = 0  # of prompts that have not yielded a token yet
    longest_wait_seconds: float = 0.0  # among those
    ttft: tuple[float, int] = (0.0, 0)  # seconds and their count, since the last report
    tpot: tuple[float, int] = (0.0, 0)
    prefill: "ModelDemand | None" = None  # of calls for the prefill pool, whose tokens and waits are not counted above
    num_awaiting_first_token: int = 0  # calls that have had no token


MetricSamples = dict[tuple[str, str, tuple[tuple[str, str], ...]], float]  # by metric, sample and labels


@dataclass(frozen=True)
class GatewayHeartbeat:
    id: str
    demands: dict[str, ModelDemand]  # by model
    tenant_tokens: dict[str, int]  # each tenant's tokens, since the last report
    nan_replicas: list[str]  # replicas that gave NaN where another did not
    metric_samples: MetricSamples | None  # its metrics, from time to time


@dataclass(frozen=True)
class PeerLoad:
    """The answer to a gateway's report: what the other gateways have."""

    num_gateways: int
    num_sequences: dict[str, int]  # by model
    tenant_tokens: dict[str, int]  # by tenant, since this gateway's last report


@dataclass(frozen=True)
class FleetMetricsSnapshot:
    """What a gateway needs from the controller to answer /metrics."""

    gateway_samples: MetricSamples  # summed
    engine_counters: dict[str, list[int]]  # by model
    num_queued_sequences: dict[str, int]  # each model's requests that wait in the gateways
    heartbeats: list[Heartbeat]
    experts: dict[str, ExpertLoadStatus]  # by replica


@dataclass(frozen=True)
class FleetEvent:
    """A line for the operator. A failure that comes before the fleet is ready ends start-up."""

    number: int
    text: str
    is_failure: bool
    time: float = 0.0  # since the epoch


@dataclass(frozen=True)
class RoutingTable:
    """What the controller's watchers act on."""

    version: str
    models: dict[str, ModelSettings]  # as replicas now start with them
    target_replicas: dict[str, int]  # the desired replica count of each model
    target_prefill_replicas: dict[str, int]  # and of its prefill pool
    is_rolling_out: bool  # some model's replicas are being replaced for new settings
    ready_replicas: dict[str, dict[str, Heartbeat]]  # by model, then replica
    dead_replicas: tuple[str, ...]  # replicas lately given up for dead, whose sockets may never close
    events: tuple[FleetEvent, ...]
