"""A simulated gateway and its replicas: who waits, who goes where by the real router, and when each step ends."""

import heapq
import itertools
import math
import random
from collections import defaultdict, deque
from dataclasses import dataclass

from shoal.actors.policies import routing
from shoal.actors.policies.routing import Shortlist
from shoal.configs.settings import ModelSettings
from shoal.ops.simulate.cost import ReplicaModel
from shoal.ops.simulate.replica import Replica
from shoal.ops.simulate.tally import Tally
from shoal.ops.simulate.traffic import Call, Traffic


@dataclass(frozen=True)
class Site:
    per_node: int  # replicas
    node_capacity: float  # how many of them can step at full speed at once
    start_seconds: float


class Fleet:
    def __init__(
        self, model: ReplicaModel, settings: ModelSettings, site: Site, traffic: Traffic, tally: Tally
    ) -> None:
        self.model, self._settings, self._site, self._traffic, self._tally = model, settings, site, traffic, tally
        self.replicas: dict[str, Replica] = {}
        self.nodes = defaultdict[int, list[Replica]](list)
        self.unanswered: dict[Call, None] = {}  # oldest first
        self.slowness = 1.0
        # For the autoscaler.
        self.calls = self.queued_tokens = self.kv_tokens = self.decoding = 0
        self.token_rate = 0.0
        self.waits: list[float] = []  # for first tokens, until it takes them
        self._queue, self._lanes = deque[Call](), Shortlist[Replica](traffic.seed)
        self._ends: list[tuple[float, int, Replica]] = []  # a heap; an entry is void if its stride has changed since
        self._numbers, self._turns, self._chance = itertools.count(), itertools.count(), random.Random(traffic.seed)

    @property
    def ready(self) -> int:
        return len(self._lanes.lanes)

    def add(self) -> Replica:
        """On the first node with room."""
        node = next(node for node in itertools.count() if len(self.nodes.get(node, ())) < self._site.per_node)
        replica = Replica(str(next(self._numbers)), node, self.model, self._traffic.prefix_tokens)
        self.replicas[replica.name] = replica
        self.nodes[node].append(replica)
        return replica

    def review(self, now: float) -> None:
        """For when replicas have become ready, or are to stop. One that stops first finishes its calls."""
        for replica in [one for one in self.replicas.values() if one.stopping and not one.sequences]:
            self._remove(replica)
        self._lanes.set_lanes([one for one in self.replicas.values() if one.ready and not one.stopping])
        self.admit(now)

    def arrive(self, call: Call) -> None:
        if self.calls >= self._settings.max_queued_requests:
            self._tally.refuse()
            return
        self.calls, self.queued_tokens = self.calls + 1, self.queued_tokens + call.prompt_tokens
        self.unanswered[call] = None
        self._queue.append(call)
        self.admit(call.arrived)

    def admit(self, now: float) -> None:
        seats, rows = routing.seats_for(self.model.max_num_seqs), self.model.max_num_batched_tokens
        while self._queue:
            call = self._queue[0]
            lanes = [lane for lane in self._lanes.draw([call.prefix]) if lane.sequences < seats]
            if all(routing.has_work_enough((c.uncached for c in lane.prompts if not c.made), rows) for lane in lanes):
                return
            offers = [lane.offer(number, call, now) for number, lane in enumerate(lanes)]
            lane = lanes[routing.ROUTERS[self._settings.routing](offers).lane]
            lane.last_used = next(self._turns)
            self._lanes.learn(lane, lane.take(self._queue.popleft()))
            self.queued_tokens -= call.prompt_tokens - call.uncached
            if not lane.stride:
                self._plan(lane, now)
                self._disturb_neighbours(lane, now)
            elif lane.cut(now):
                self._expect(lane)

    def run_until(self, moment: float) -> None:
        while self._ends and self._ends[0][0] <= moment:
            now, _, replica = heapq.heappop(self._ends)
            if replica.stride and replica.ends == now:
                self._finish(replica, now)

    def _finish(self, replica: Replica, now: float) -> None:
        self._count_work(replica, -1)
        answered, finished = replica.finish()
        for call in answered:
            del self.unanswered[call]
            self.waits.append(now - call.arrived)
            self.queued_tokens -= call.uncached
        for call in finished:
            self.calls -= 1
            self._tally.finish(call, now)
        if replica.sequences:
            self._plan(replica, now)
        else:
            self._disturb_neighbours(replica, now)
            if replica.stopping:
                self._remove(replica)
        if self._queue:
            self._lanes.learn(replica, {})
            self.admit(now)

    def _plan(self, replica: Replica, now: float) -> None:
        busy = sum(one.sequences > 0 for one in self.nodes[replica.node]) if self._is_crowded else 1
        replica.plan(now, self.slowness * max(1, busy / self._site.node_capacity))
        replica.vary(self._chance)
        self._count_work(replica, 1)
        self._expect(replica)

    @property
    def _is_crowded(self) -> bool:
        return self._site.node_capacity < self._site.per_node

    def _disturb_neighbours(self, replica: Replica, now: float) -> None:
        for other in self.nodes[replica.node] if self._is_crowded else ():
            if other is not replica and other.stride and other.cut(now):
                self._expect(other)

    def _expect(self, replica: Replica) -> None:
        heapq.heappush(self._ends, (replica.ends, next(self._turns), replica))

    def _count_work(self, replica: Replica, sign: int) -> None:
        self.kv_tokens += sign * replica.held
        self.decoding += sign * len(replica.decoding)
        self.token_rate += sign * len(replica.decoding) / (replica.step_seconds or math.inf)

    def _remove(self, replica: Replica) -> None:
        del self.replicas[replica.name]
        self._lanes.learn(replica, dict.fromkeys(replica.prefixes, False))
        self.nodes[replica.node].remove(replica)
        if not self.nodes[replica.node]:
            del self.nodes[replica.node]
