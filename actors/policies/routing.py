"""Which lane takes a call."""

import itertools
import random
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

# A token to compute delays the call itself, and then everyone behind it.
UNCACHED_COST = 4
# A running sequence slows a newcomer about as much as this many prompt tokens would.
SEQUENCE_COST = 48
# Bringing an adapter delays the call, and pushes out another that its own calls would have found.
ADAPTER_COST = 8 * SEQUENCE_COST
# However much it has cached, a lane is passed over once it is this far ahead of the least loaded.
MAX_IMBALANCE_RATIO, IMBALANCE_SLACK_SEQUENCES = 1.5, 8
# So is one whose running sequences hold this share of its KV pool: the call would wait there, or be preempted.
MAX_KV_USAGE = 0.9
# In steps' worth of tokens that a lane may owe: enough that no step goes short, and no more, since what a lane
# has taken can no longer be reordered or shed. After a failover it is less, so that its own streams keep pace.
MAX_PENDING_PREFILL_STEPS, MAX_PENDING_RECOMPUTE_STEPS = 3.0, 0.5
# Up to this many lanes, a call is offered to all. Beyond it, to a few by chance and those that have its prefix.
MAX_ENGINES_WITHOUT_SAMPLING, NUM_SAMPLED_ENGINES = 16, 8
MAX_TRACKED_HOLDERS = 3  # that are remembered, of a page or an adapter

T = TypeVar("T", bound=Hashable)


class RouteCandidate(NamedTuple):
    engine_index: int
    num_sequences: int  # from all the gateways
    pending_tokens: int  # prompt tokens that it has taken and not yet computed
    uncached_tokens: int  # tokens that this call would add to those
    last_used: int  # rises with each call that a gateway places
    lacks_adapter: bool = False
    kv_usage: float = 0.0


class CandidateSampler(Generic[T]):
    """The lanes that a call is offered to, so that routing it costs no more in a larger fleet."""

    def __init__(self, seed: int | None = None) -> None:
        self.engines: list[T] = []
        self._members: set[T] = set()
        self._holders: dict[Hashable, tuple[T, ...]] = {}  # the last to have got each page or adapter
        self._latest: T | None = None
        self._random = random.Random(seed)

    def set_engines(self, lanes: list[T]) -> None:
        self.engines, self._members = lanes, set(lanes)

    def apply_cache_changes(
        self, lane: T, changes: Mapping[int, bool] | Mapping[str, bool] | Mapping[Hashable, bool]
    ) -> None:
        """The last lane to be heard from is always drawn: if calls are waiting, it is the one that may have room."""
        self._latest = lane
        for key, present in changes.items():
            others = [other for other in self._holders.pop(key, ()) if other != lane]
            if holders := (lane, *others[: MAX_TRACKED_HOLDERS - 1]) if present else tuple(others):
                self._holders[key] = holders

    def sample(self, keys: Sequence[int], adapter: str = "") -> list[T]:
        """`keys` are of the call's pages, in order."""
        if len(self.engines) <= MAX_ENGINES_WITHOUT_SAMPLING:
            return self.engines
        last = self._random.randrange(len(self.engines))
        drawn = [self.engines[last - back] for back in range(NUM_SAMPLED_ENGINES)]
        held = (self._holders.get(key, ()) for key in reversed(keys))
        cached = next((holders for holders in held if not self._members.isdisjoint(holders)), ())
        for lane in (*cached, *self._holders.get(adapter, ()), self._latest):
            if lane is not None and lane in self._members and lane not in drawn:
                drawn.append(lane)
        return drawn


def has_enough_prefill_work(pending_tokens: Iterable[int], max_num_batched_tokens: int) -> bool:
    """Of a lane that owes those prompt tokens, oldest first. The first call may be nearly done."""
    return sum(itertools.islice(pending_tokens, 1, None)) >= MAX_PENDING_PREFILL_STEPS * max_num_batched_tokens


def admission_limit(sequences: int) -> int:
    """Of a lane that runs that many in a step. A few more wait there, so that no step runs with a seat empty."""
    return sequences * 9 // 8


def route_cache_aware(candidates: Sequence[RouteCandidate]) -> RouteCandidate:
    """Ties take turns, so that new conversations spread over all the caches."""
    candidates = [c for c in candidates if c.kv_usage <= MAX_KV_USAGE] or candidates
    limit = MAX_IMBALANCE_RATIO * min(c.num_sequences for c in candidates) + IMBALANCE_SLACK_SEQUENCES

    def cost(c: RouteCandidate) -> tuple[bool, int, int]:
        own = UNCACHED_COST * c.uncached_tokens + ADAPTER_COST * c.lacks_adapter
        return c.num_sequences > limit, own + c.pending_tokens + SEQUENCE_COST * c.num_sequences, c.last_used

    return min(candidates, key=cost)


def route_round_robin(candidates: Sequence[RouteCandidate]) -> RouteCandidate:
    return min(candidates, key=lambda c: c.last_used)


ROUTING_POLICIES: dict[str, Callable[[Sequence[RouteCandidate]], RouteCandidate]] = {
    "cache": route_cache_aware,
    "round-robin": route_round_robin,
}
