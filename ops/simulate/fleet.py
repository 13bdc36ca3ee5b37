"""Simulates a gateway and its replicas: the request queue, routing by the real policies, and when steps end.

Replicas advance in strides, which are runs of steps with the same batch (see replica.py).
"""

import heapq
import itertools
import math
import random
from collections import defaultdict, deque
from dataclasses import dataclass

from shoal.actors.policies import routing
from shoal.actors.policies.routing import CandidateSampler
from shoal.configs.settings import ModelSettings
from shoal.ops.simulate.cost_model import ReplicaCostModel
from shoal.ops.simulate.replica import SimulatedReplica
from shoal.ops.simulate.stats import SimulationStats
from shoal.ops.simulate.traffic import SimulatedRequest, TrafficPattern


@dataclass(frozen=True)
class SimulatedNodeConfig:
    """How many replicas fit on a node, how they share it, and how long one takes to start."""

    per_node: int  # replicas
    node_capacity: float  # how many of them can step at full speed at once
    start_seconds: float


class SimulatedFleet:
    """A discrete-event simulation of one gateway and its replicas. Times are simulated seconds."""

    def __init__(
        self,
        model: ReplicaCostModel,
        settings: ModelSettings,
        node_config: SimulatedNodeConfig,
        traffic: TrafficPattern,
        stats: SimulationStats,
    ) -> None:
        self.model = model
        self._settings = settings
        self._node_config = node_config
        self._traffic = traffic
        self._stats = stats
        self.replicas: dict[str, SimulatedReplica] = {}
        self.nodes = defaultdict[int, list[SimulatedReplica]](list)
        self.awaiting_first_token: dict[SimulatedRequest, None] = {}  # oldest first
        self.slowdown = 1.0  # the factor on step times from uneven expert load
        # These totals are what the autoscaler reads.
        self.num_requests = 0
        self.queued_tokens = 0
        self.kv_tokens = 0
        self.num_decoding = 0
        self.token_rate = 0.0
        self.recent_ttfts: list[float] = []  # cleared by the controller at each tick
        self._queue = deque[SimulatedRequest]()
        self._sampler = CandidateSampler[SimulatedReplica](traffic.seed)
        # A heap of (end time, tie-breaker, replica). An entry is stale if the replica's stride has changed since.
        self._stride_ends: list[tuple[float, int, SimulatedReplica]] = []
        self._replica_ids = itertools.count()
        self._event_order = itertools.count()
        self._rng = random.Random(traffic.seed)

    @property
    def num_ready(self) -> int:
        return len(self._sampler.engines)

    def add_replica(self) -> SimulatedReplica:
        """Adds a replica, not yet ready, on the first node that has room."""
        node = next(node for node in itertools.count() if len(self.nodes.get(node, ())) < self._node_config.per_node)
        replica = SimulatedReplica(str(next(self._replica_ids)), node, self.model, self._traffic.prefix_tokens)
        self.replicas[replica.name] = replica
        self.nodes[node].append(replica)
        return replica

    def refresh_replicas(self, now: float) -> None:
        """Updates routing after replicas became ready or began to stop.

        A stopping replica first finishes its requests.
        """
        for replica in list(self.replicas.values()):
            if replica.stopping and not replica.num_sequences:
                self._remove(replica)
        routable = [replica for replica in self.replicas.values() if replica.ready and not replica.stopping]
        self._sampler.set_engines(routable)
        self.admit(now)

    def arrive(self, request: SimulatedRequest) -> None:
        """Queues a new request, or refuses it if the fleet already has --max-queued-requests."""
        if self.num_requests >= self._settings.max_queued_requests:
            self._stats.record_refusal()
            return
        self.num_requests += 1
        self.queued_tokens += request.prompt_tokens
        self.awaiting_first_token[request] = None
        self._queue.append(request)
        self.admit(request.arrival_time)

    def admit(self, now: float) -> None:
        """Routes queued requests, oldest first, until no sampled replica can take more."""
        max_sequences = routing.admission_limit(self.model.max_num_seqs)
        while self._queue:
            request = self._queue[0]
            sampled = self._sampler.sample([request.prefix])
            with_room = [replica for replica in sampled if replica.num_sequences < max_sequences]
            if all(replica.has_enough_prefill_work() for replica in with_room):
                return
            candidates = [replica.routing_candidate(index, request, now) for index, replica in enumerate(with_room)]
            replica = with_room[routing.ROUTING_POLICIES[self._settings.routing](candidates).engine_index]
            replica.last_used = next(self._event_order)
            self._sampler.apply_cache_changes(replica, replica.add_request(self._queue.popleft()))
            self.queued_tokens -= request.prompt_tokens - request.uncached_tokens
            if not replica.stride_steps:
                self._start_stride(replica, now)
                self._truncate_neighbour_strides(replica, now)
            elif replica.truncate_stride(now):
                self._schedule_stride_end(replica)

    def run_until(self, end_time: float) -> None:
        """Finishes, in order, every stride that ends by `end_time`."""
        while self._stride_ends and self._stride_ends[0][0] <= end_time:
            now, _, replica = heapq.heappop(self._stride_ends)
            if replica.stride_steps and replica.stride_end_time == now:
                self._finish_stride(replica, now)

    def _finish_stride(self, replica: SimulatedReplica, now: float) -> None:
        self._update_load_totals(replica, -1)
        got_first_token, finished = replica.finish_stride()
        for request in got_first_token:
            del self.awaiting_first_token[request]
            self.recent_ttfts.append(now - request.arrival_time)
            self.queued_tokens -= request.uncached_tokens
        for request in finished:
            self.num_requests -= 1
            self._stats.record_finish(request, now)
        if replica.num_sequences:
            self._start_stride(replica, now)
        else:
            self._truncate_neighbour_strides(replica, now)
            if replica.stopping:
                self._remove(replica)
        if self._queue:
            self._sampler.apply_cache_changes(replica, {})
            self.admit(now)

    def _start_stride(self, replica: SimulatedReplica, now: float) -> None:
        busy = sum(other.num_sequences > 0 for other in self.nodes[replica.node]) if self._has_node_contention else 1
        replica.start_stride(now, self.slowdown * max(1, busy / self._node_config.node_capacity))
        replica.add_jitter(self._rng)
        self._update_load_totals(replica, 1)
        self._schedule_stride_end(replica)

    @property
    def _has_node_contention(self) -> bool:
        return self._node_config.node_capacity < self._node_config.per_node

    def _truncate_neighbour_strides(self, replica: SimulatedReplica, now: float) -> None:
        """Ends the other strides on the replica's node early, since their speed changes when it turns busy or idle."""
        if not self._has_node_contention:
            return
        for other in self.nodes[replica.node]:
            if other is not replica and other.stride_steps and other.truncate_stride(now):
                self._schedule_stride_end(other)

    def _schedule_stride_end(self, replica: SimulatedReplica) -> None:
        heapq.heappush(self._stride_ends, (replica.stride_end_time, next(self._event_order), replica))

    def _update_load_totals(self, replica: SimulatedReplica, sign: int) -> None:
        """Adds the replica's load to the fleet's totals if `sign` is 1, or takes it out if `sign` is -1."""
        self.kv_tokens += sign * replica.kv_tokens_used
        self.num_decoding += sign * len(replica.decoding)
        self.token_rate += sign * len(replica.decoding) / (replica.step_seconds or math.inf)

    def _remove(self, replica: SimulatedReplica) -> None:
        del self.replicas[replica.name]
        self._sampler.apply_cache_changes(replica, dict.fromkeys(replica.prefixes, False))
        self.nodes[replica.node].remove(replica)
        if not self.nodes[replica.node]:
            del self.nodes[replica.node]
