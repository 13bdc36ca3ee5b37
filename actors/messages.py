"""What the controller is told, and what it tells."""

import os
from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np
import ray
from numpy.typing import NDArray

from shoal.actors.adapters.catalog import AdapterReport
from shoal.actors.link import Address
from shoal.actors.profiling import ProfileOrder, ProfileReport
from shoal.actors.relay import Donor
from shoal.actors.wire import LaneInfo
from shoal.configs.settings import ModelSettings
from shoal.engine.request import Stats
from shoal.engine.stores.level import Readings
from shoal.models.shard import Placement

HEARTBEAT_SECONDS = 0.4
GATEWAY_GONE_TICKS = 8  # heartbeats of silence, after which the controller no longer waits for a gateway
LOADING_SILENCE = 300  # seconds; a rank that is importing or loading may hold its GIL for long

State = Literal["starting", "ready", "draining"]
Place = tuple[int, int]  # as for `Backend.share_host`


@dataclass(frozen=True)
class RankReport:
    node: str  # its address
    node_id: str  # Ray's
    pid: int
    weight_bytes: int = 0

    @classmethod
    def here(cls) -> Self:
        return cls(ray.util.get_node_ip_address(), ray.get_runtime_context().get_node_id(), os.getpid())


@dataclass(frozen=True)
class Report:
    """A replica's heartbeat. Each is complete, so a restarted controller needs no earlier one."""

    id: str
    model: str
    ranks: tuple[RankReport, ...]
    state: State = "starting"
    lanes: tuple[LaneInfo, ...] = ()
    donor: Donor | None = None
    weights_from: str | None = None  # the node of the replica that they were copied from
    relays: tuple[tuple[str, Address], ...] = ()  # its nodes that keep copies of the store's files
    visible_devices: str = ""  # to its first rank
    numerics: str | None = None
    why_not_deterministic: str | None = None  # if a request's bits depend on its batch
    stats: Stats = field(default_factory=Stats)
    adapters: AdapterReport = field(default_factory=AdapterReport)
    prefills: bool = False  # it is of the prefill pool
    stores: Readings = field(default_factory=dict)  # summed over its ranks
    profile: ProfileReport | None = None


@dataclass(frozen=True)
class ExpertReport:
    """Comes with the heartbeat of a mixture's replica. Each array has a row for each sparse layer."""

    placement: Placement
    hosts: NDArray[np.int32]  # a number for each rank's node
    counts: NDArray[np.int64]  # tokens for each expert, since the replica started
    moved: int
    longest_pause: float  # seconds that a flip has held up a step


@dataclass(frozen=True)
class ExpertStatus:
    report: ExpertReport
    load: NDArray[np.float64]  # as the controller's balancer reckons it


@dataclass(frozen=True)
class Orders:
    """The answer to a heartbeat: what the replica should converge on."""

    places: list[Place]  # of each rank, among those on its node
    placement: Placement | None
    donors: list[Donor]  # for a replica that is starting
    profile: ProfileOrder | None = None


@dataclass(frozen=True)
class Demand:
    """One gateway's calls to one model."""

    calls: int = 0
    sequences: int = 0  # the calls' unfinished choices
    held: int = 0  # those of them that wait in the gateway
    queued_tokens: int = 0  # of prompts that have not yielded a token yet
    longest_wait: float = 0.0  # among those
    ttft: tuple[float, int] = (0.0, 0)  # seconds and their count, since the last report
    tpot: tuple[float, int] = (0.0, 0)
    prefill: "Demand | None" = None  # of calls for the prefill pool, whose tokens and waits are not counted above
    unanswered: int = 0  # calls that have had no token


Counts = dict[tuple[str, str, tuple[tuple[str, str], ...]], float]  # by metric, sample and labels


@dataclass(frozen=True)
class GatewayReport:
    id: str
    demands: dict[str, Demand]  # by model
    spent: dict[str, int]  # each tenant's tokens, since the last report
    suspects: list[str]  # replicas that gave NaN where another did not
    counts: Counts | None  # its metrics, from time to time


@dataclass(frozen=True)
class Elsewhere:
    """The answer to a gateway's report: what the other gateways have."""

    gateways: int
    sequences: dict[str, int]  # by model
    spent: dict[str, int]  # by tenant, since this gateway's last report


@dataclass(frozen=True)
class FleetReadings:
    """What a gateway needs from the controller to answer /metrics."""

    of_gateways: Counts  # summed
    of_engines: dict[str, list[int]]  # by model
    held: dict[str, int]  # each model's requests that wait in the gateways
    reports: list[Report]
    experts: dict[str, ExpertStatus]  # by replica


@dataclass(frozen=True)
class Notice:
    """A line for the operator. A failure that comes before the fleet is ready ends start-up."""

    number: int
    text: str
    failure: bool
    time: float = 0.0  # since the epoch


@dataclass(frozen=True)
class Roster:
    """What the controller's watchers act on."""

    version: str
    models: dict[str, ModelSettings]  # as replicas now start with them
    sizes: dict[str, int]  # the desired replica count of each model
    prefill_sizes: dict[str, int]  # and of its prefill pool
    changing: bool  # some model's replicas are being replaced for new settings
    ready: dict[str, dict[str, Report]]  # by model, then replica
    expelled: tuple[str, ...]  # replicas lately given up for dead, whose sockets may never close
    notices: tuple[Notice, ...]
