"""A simulated gateway and its replicas: who waits, who goes where by the real router, and when each step ends."""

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
    per_node: int  # replicas
    node_capacity: float  # how many of them can step at full speed at once
    start_seconds: float


class SimulatedFleet:
    def __init__(
        self,
        model: ReplicaCostModel,
        settings: ModelSettings,
        site: SimulatedNodeConfig,
        traffic: TrafficPattern,
        tally: SimulationStats,
    ) -> None:
        self.model, self._settings, self._site, self._traffic, self._tally = model, settings, site, traffic, tally
        self.replicas: dict[str, SimulatedReplica] = {}
        self.nodes = defaultdict[int, list[SimulatedReplica]](list)
        self.awaiting_first_token: dict[SimulatedRequest, None] = {}  # oldest first
        self.slowdown = 1.0
        # For the autoscaler.
        self.num_requests = self.queued_tokens = self.kv_tokens = self.num_decoding = 0
        self.token_rate = 0.0
        self.recent_ttfts: list[float] = []  # for first tokens, until it takes them
        self._queue, self._lanes = deque[SimulatedRequest](), CandidateSampler[SimulatedReplica](traffic.seed)
        self._ends: list[
            tuple[float, int, SimulatedReplica]
        ] = []  # a heap; an entry is void if its stride has changed since
        self._numbers, self._turns, self._chance = itertools.count(), itertools.count(), random.Random(traffic.seed)

    @property
    def num_ready(self) -> int:
        return len(self._lanes.engines)

    def add_replica(self) -> SimulatedReplica:
        """On the first node with room."""
        node = next(node for node in itertools.count() if len(self.nodes.get(node, ())) < self._site.per_node)
        replica = SimulatedReplica(str(next(self._numbers)), node, self.model, self._traffic.prefix_tokens)
        self.replicas[replica.name] = replica
        self.nodes[node].append(replica)
        return replica

    def refresh_replicas(self, now: float) -> None:
        """For when replicas have become ready, or are to stop. One that stops first finishes its calls."""
        for replica in [one for one in self.replicas.values() if one.stopping and not one.num_sequences]:
            self._remove(replica)
        self._lanes.set_engines([one for one in self.replicas.values() if one.ready and not one.stopping])
        self.admit(now)

    def arrive(self, call: SimulatedRequest) -> None:
        if self.num_requests >= self._settings.max_queued_requests:
            self._tally.record_refusal()
            return
        self.num_requests, self.queued_tokens = self.num_requests + 1, self.queued_tokens + call.prompt_tokens
        self.awaiting_first_token[call] = None
        self._queue.append(call)
        self.admit(call.arrival_time)

    def admit(self, now: float) -> None:
        seats, rows = routing.admission_limit(self.model.max_num_seqs), self.model.max_num_batched_tokens
        while self._queue:
            call = self._queue[0]
            lanes = [lane for lane in self._lanes.sample([call.prefix]) if lane.num_sequences < seats]
            if all(
                routing.has_enough_prefill_work(
                    (c.uncached_tokens for c in lane.prompts if not c.generated_tokens), rows
                )
                for lane in lanes
            ):
                return
            offers = [lane.routing_candidate(number, call, now) for number, lane in enumerate(lanes)]
            lane = lanes[routing.ROUTING_POLICIES[self._settings.routing](offers).engine_index]
            lane.last_used = next(self._turns)
            self._lanes.apply_cache_changes(lane, lane.add_request(self._queue.popleft()))
            self.queued_tokens -= call.prompt_tokens - call.uncached_tokens
            if not lane.stride_steps:
                self._plan(lane, now)
                self._disturb_neighbours(lane, now)
            elif lane.truncate_stride(now):
                self._expect(lane)

    def run_until(self, moment: float) -> None:
        while self._ends and self._ends[0][0] <= moment:
            now, _, replica = heapq.heappop(self._ends)
            if replica.stride_steps and replica.stride_end_time == now:
                self._finish(replica, now)

    def _finish(self, replica: SimulatedReplica, now: float) -> None:
        self._count_work(replica, -1)
        answered, finished = replica.finish_stride()
        for call in answered:
            del self.awaiting_first_token[call]
            self.recent_ttfts.append(now - call.arrival_time)
            self.queued_tokens -= call.uncached_tokens
        for call in finished:
            self.num_requests -= 1
            self._tally.record_finish(call, now)
        if replica.num_sequences:
            self._plan(replica, now)
        else:
            self._disturb_neighbours(replica, now)
            if replica.stopping:
                self._remove(replica)
        if self._queue:
            self._lanes.apply_cache_changes(replica, {})
            self.admit(now)

    def _plan(self, replica: SimulatedReplica, now: float) -> None:
        busy = sum(one.num_sequences > 0 for one in self.nodes[replica.node]) if self._is_crowded else 1
        replica.start_stride(now, self.slowdown * max(1, busy / self._site.node_capacity))
        replica.add_jitter(self._chance)
        self._count_work(replica, 1)
        self._expect(replica)

    @property
    def _is_crowded(self) -> bool:
        return self._site.node_capacity < self._site.per_node

    def _disturb_neighbours(self, replica: SimulatedReplica, now: float) -> None:
        for other in self.nodes[replica.node] if self._is_crowded else ():
            if other is not replica and other.stride_steps and other.truncate_stride(now):
                self._expect(other)

    def _expect(self, replica: SimulatedReplica) -> None:
        heapq.heappush(self._ends, (replica.stride_end_time, next(self._turns), replica))

    def _count_work(self, replica: SimulatedReplica, sign: int) -> None:
        self.kv_tokens += sign * replica.kv_tokens_used
        self.num_decoding += sign * len(replica.decoding)
        self.token_rate += sign * len(replica.decoding) / (replica.step_seconds or math.inf)

    def _remove(self, replica: SimulatedReplica) -> None:
        del self.replicas[replica.name]
        self._lanes.apply_cache_changes(replica, dict.fromkeys(replica.prefixes, False))
        self.nodes[replica.node].remove(replica)
        if not self.nodes[replica.node]:
            del self.nodes[replica.node]
