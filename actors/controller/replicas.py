"""The replicas that there are, from the moment that one is asked for until its application has gone."""

import random
from collections import deque
from dataclasses import dataclass, field

from shoal.actors.controller.eplb import ExpertLoadBalancer
from shoal.actors.controller.serve import ReplicaID
from shoal.actors.policies.health import ReplicaSpeed
from shoal.actors.policies.rollout import RolloutPhase
from shoal.actors.protocol.control import Heartbeat, HostPosition
from shoal.actors.protocol.controller_client import AnyActorHandle
from shoal.actors.protocol.profiling import ProfileRequest
from shoal.actors.storage.checkpoint_transfer import FileSource
from shoal.engine.request import StepCounters

_PACE_REPORTS = 25  # that a pace is taken over


@dataclass(eq=False)
class ReplicaState:
    replica_id: ReplicaID
    requested_at: float
    excluded_nodes: frozenset[str] | None  # the nodes that it was kept off; None if an earlier controller asked for it
    heartbeat: Heartbeat | None = None  # None before its first heartbeat, and after its end
    actor: AnyActorHandle | None = None
    balancer: ExpertLoadBalancer | None = None
    profile: ProfileRequest | None = None
    is_placed: bool = False
    has_served: bool = False  # it has been ready
    serving_since: float | None = None
    unschedulable_since: float | None = None
    silent_ticks: int = 0  # of the controller's own, so that a pause here condemns nobody
    straggling_since: float | None = None
    is_evicted: bool = False  # Serve has started a second process for it, as when Ray drains its node
    is_stopping: bool = False
    stopped_gracefully: bool | None = None  # whether gracefully, once Serve has been told
    work_history: deque[StepCounters] = field(default_factory=lambda: deque(maxlen=_PACE_REPORTS))

    @property
    def is_serving(self) -> bool:
        return self.heartbeat is not None and self.heartbeat.state != "starting"

    @property
    def is_ready(self) -> bool:
        return self.heartbeat is not None and self.heartbeat.state == "ready"

    @property
    def node_ids(self) -> frozenset[str]:
        return frozenset(rank.node_id for rank in self.heartbeat.ranks) if self.heartbeat else frozenset()

    @property
    def num_requests(self) -> int:
        return self.heartbeat.stats.running + self.heartbeat.stats.waiting if self.heartbeat else 0

    def phase(self, now: float, patience: float) -> RolloutPhase:
        if self.is_stopping or self.is_serving:
            return "stopping" if self.is_stopping else "ready"
        return (
            "crowded"
            if self.unschedulable_since is not None and now - self.unschedulable_since > patience
            else "starting"
        )

    def recent_speed(self) -> ReplicaSpeed:
        assert self.heartbeat
        kind = f"{self.replica_id.revision}/{self.replica_id.is_prefill}/{self.heartbeat.numerics}"
        return ReplicaSpeed(
            self.replica_id.id, kind, self.node_ids, self.work_history[-1].plus(self.work_history[0], -1)
        )


class ReplicaTable(dict[str, ReplicaState]):
    """By id. A heartbeat costs no more when there are many."""

    def __init__(self) -> None:
        self._ranks_on: dict[str, dict[str, int]] = {}  # by machine, how many each replica has there
        self._donors: dict[str, list[FileSource]] = {}  # by model, until some replica changes

    def set_heartbeat(self, member: ReplicaState, report: Heartbeat | None) -> None:
        before, member.heartbeat, name = member.heartbeat, report, member.replica_id.id
        if (before and before.file_source) != (report and report.file_source):
            self._donors.pop(member.replica_id.model_tag, None)
        old, new = ([rank.node for rank in own.ranks] if own else [] for own in (before, report))
        for node in {*old, *new} if old != new else ():
            (here := self._ranks_on.setdefault(node, {}))[name] = new.count(node)
            if not here[name]:
                del here[name]
            if not here:
                del self._ranks_on[node]

    def for_model(self, model_tag: str, is_prefill: bool | None = None) -> list[ReplicaState]:
        """Of one pool, or of both."""
        return [
            m
            for m in self.values()
            if m.replica_id.model_tag == model_tag and is_prefill in (None, m.replica_id.is_prefill)
        ]

    def heartbeats(self) -> list[Heartbeat]:
        return [member.heartbeat for member in self.values() if member.heartbeat]

    def host_positions(self, report: Heartbeat) -> list[HostPosition]:
        """Each of its ranks' place among all those on the same machine."""
        nodes, places = [rank.node for rank in report.ranks], []
        for number, node in enumerate(nodes):
            counts = list((here := self._ranks_on[node]).values())
            places.append((sum(counts[: list(here).index(report.id)]) + nodes[:number].count(node), sum(counts)))
        return places

    def sample_file_sources(self, member: ReplicaState) -> list[FileSource]:
        """A few, and not always the same, so that many new replicas do not all ask one."""
        if (model := member.replica_id.model_tag) not in self._donors:
            self._donors[model] = [
                m.heartbeat.file_source for m in self.for_model(model) if m.heartbeat and m.heartbeat.file_source
            ]
        return random.sample(self._donors[model], min(3, len(self._donors[model])))
