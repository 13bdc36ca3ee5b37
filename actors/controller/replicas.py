"""Tracks each replica, from the moment that it is requested until its Serve application has gone."""

import random
from collections import deque
from dataclasses import dataclass, field
from typing import Literal

from shoal.actors.controller.eplb import ExpertLoadBalancer
from shoal.actors.controller.serve import ReplicaID
from shoal.actors.policies.health import ReplicaSpeed
from shoal.actors.policies.rollout import RolloutPhase
from shoal.actors.protocol.control import Heartbeat, HostPosition
from shoal.actors.protocol.profiling import ProfileRequest
from shoal.actors.storage.checkpoint_transfer import FileSource
from shoal.engine.request import StepCounters

_SPEED_WINDOW_HEARTBEATS = 25


@dataclass(eq=False)
class ReplicaState:
    """All that the controller knows of one replica. Times are in seconds on the monotonic clock."""

    replica_id: ReplicaID
    requested_at: float
    excluded_nodes: frozenset[str] | None  # the nodes that it was kept off; None if an earlier controller asked for it
    heartbeat: Heartbeat | None = None  # None before its first heartbeat, and after its end
    actor: object = None  # its Ray actor's handle
    expert_balancer: ExpertLoadBalancer | None = None
    profile: ProfileRequest | None = None
    is_placed: bool = False
    has_served: bool = False  # it has been ready
    serving_since: float | None = None
    unschedulable_since: float | None = None
    silent_ticks: int = 0  # in the controller's ticks, so that its own pause kills no replica
    straggling_since: float | None = None
    is_evicted: bool = False  # Serve has started a second process for it, as when Ray drains its node
    is_stopping: bool = False
    stop_requested: Literal["drain", "kill"] | None = None  # what Serve was last told to do with it
    work_history: deque[StepCounters] = field(default_factory=lambda: deque(maxlen=_SPEED_WINDOW_HEARTBEATS))

    @property
    def is_ready_or_draining(self) -> bool:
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

    def phase(self, now: float, scheduling_timeout: float) -> RolloutPhase:
        """Returns its phase for the rollout policy. It is "crowded" once it has waited too long for room."""
        if self.is_stopping:
            return "stopping"
        if self.is_ready_or_draining:
            return "ready"
        if self.unschedulable_since is not None and now - self.unschedulable_since > scheduling_timeout:
            return "crowded"
        return "starting"

    def recent_speed(self) -> ReplicaSpeed:
        """Returns the work that it has done over its recent heartbeats, for finding stragglers."""
        assert self.heartbeat
        kind = f"{self.replica_id.revision}/{self.replica_id.is_prefill}/{self.heartbeat.numerics}"
        recent_work = self.work_history[-1].plus(self.work_history[0], -1)
        return ReplicaSpeed(self.replica_id.id, kind, self.node_ids, recent_work)


class ReplicaTable(dict[str, ReplicaState]):
    """The replicas by id, with indexes that keep a heartbeat cheap when there are many."""

    def __init__(self) -> None:
        self._ranks_by_node: dict[str, dict[str, int]] = {}  # the number of ranks, by node and then by replica
        self._file_sources: dict[str, list[FileSource]] = {}  # by model, until some replica changes

    def set_heartbeat(self, replica: ReplicaState, heartbeat: Heartbeat | None) -> None:
        """Sets or clears a replica's heartbeat, and updates the indexes of nodes and file sources."""
        previous = replica.heartbeat
        replica.heartbeat = heartbeat
        if (previous and previous.file_source) != (heartbeat and heartbeat.file_source):
            self._file_sources.pop(replica.replica_id.model_tag, None)
        old_nodes = [rank.node for rank in previous.ranks] if previous else []
        new_nodes = [rank.node for rank in heartbeat.ranks] if heartbeat else []
        if old_nodes == new_nodes:
            return
        for node in {*old_nodes, *new_nodes}:
            ranks_here = self._ranks_by_node.setdefault(node, {})
            if node in new_nodes:
                ranks_here[replica.replica_id.id] = new_nodes.count(node)
            else:
                ranks_here.pop(replica.replica_id.id, None)
            if not ranks_here:
                del self._ranks_by_node[node]

    def for_model(self, model_tag: str, is_prefill: bool | None = None) -> list[ReplicaState]:
        """Returns a model's replicas in one pool, or in both if `is_prefill` is None."""
        return [
            replica
            for replica in self.values()
            if replica.replica_id.model_tag == model_tag and is_prefill in (None, replica.replica_id.is_prefill)
        ]

    def heartbeats(self) -> list[Heartbeat]:
        return [replica.heartbeat for replica in self.values() if replica.heartbeat]

    def host_positions(self, heartbeat: Heartbeat) -> list[HostPosition]:
        """Returns each rank's index among all ranks on its node, and the number of ranks there."""
        nodes = [rank.node for rank in heartbeat.ranks]
        positions = []
        for number, node in enumerate(nodes):
            ranks_here = self._ranks_by_node[node]
            counts = list(ranks_here.values())
            replica_index = list(ranks_here).index(heartbeat.id)
            index_on_node = sum(counts[:replica_index]) + nodes[:number].count(node)
            positions.append((index_on_node, sum(counts)))
        return positions

    def sample_file_sources(self, replica: ReplicaState) -> list[FileSource]:
        """Returns up to three replicas to copy the checkpoint from, at random so that the load spreads."""
        model = replica.replica_id.model_tag
        if model not in self._file_sources:
            self._file_sources[model] = [
                peer.heartbeat.file_source
                for peer in self.for_model(model)
                if peer.heartbeat and peer.heartbeat.file_source
            ]
        return random.sample(self._file_sources[model], min(3, len(self._file_sources[model])))
