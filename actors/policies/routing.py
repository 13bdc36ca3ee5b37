"""Decides which engine takes a request, and how much work an engine may be given.

Each engine tells every gateway which pages enter and leave its cache, and what the other gateways have sent it. The
`cache` policy sends a request where it costs least, in units of one pending prompt token.
"""

import itertools
import random
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

# An uncached token delays the request itself, and then every request behind it.
UNCACHED_COST = 4
# A running sequence slows a newcomer about as much as this many prompt tokens would.
SEQUENCE_COST = 48
# Loading an adapter delays the request, and evicts another adapter that later requests would have used.
ADAPTER_COST = 8 * SEQUENCE_COST
# Whatever it has cached, an engine is skipped if it has over RATIO times the least loaded one's sequences, plus SLACK.
MAX_IMBALANCE_RATIO = 1.5
IMBALANCE_SLACK_SEQUENCES = 8
# An engine is also skipped if running sequences hold more than this fraction of its KV cache, since the request would
# wait or be preempted there.
MAX_KV_USAGE = 0.9
# The prompt tokens that may be pending on an engine, in full steps. This is just enough to keep every step full, since
# requests that have been dispatched can no longer be reordered or shed.
MAX_PENDING_PREFILL_STEPS = 3.0
# The limit on pending tokens for a stream that is recomputed after a failover, also in full steps. It is lower, so that
# recomputation does not slow the engine's other streams much.
MAX_PENDING_RECOMPUTE_STEPS = 0.5
# A pool with more engines than this is sampled; see `CandidateSampler`.
MAX_ENGINES_WITHOUT_SAMPLING = 16
NUM_SAMPLED_ENGINES = 8
MAX_TRACKED_HOLDERS = 3  # engines remembered for each page or adapter

T = TypeVar("T", bound=Hashable)


class RouteCandidate(NamedTuple):
    """A snapshot of one engine, as a place for one request."""

    engine_index: int
    num_sequences: int  # from all the gateways
    pending_tokens: int  # prompt tokens that the engine has been sent and has not yet computed
    # The request's tokens that the engine has not cached, and would have to compute.
    uncached_tokens: int
    last_used: int  # higher if this gateway chose the engine more recently
    lacks_adapter: bool = False
    kv_usage: float = 0.0


class CandidateSampler(Generic[T]):
    """Picks the engines of one pool that a request is offered to, so that routing costs no more in a larger fleet.

    In a large pool these are eight engines from a random position, the last three to gain the request's prefix, the
    last three to gain its adapter, and the engine that reported most recently.
    """

    def __init__(self, seed: int | None = None) -> None:
        self.engines: list[T] = []
        self._engine_set: set[T] = set()
        self._holders: dict[Hashable, tuple[T, ...]] = {}  # by page key or adapter, newest first
        self._last_reporter: T | None = None
        self._random = random.Random(seed)

    def set_engines(self, engines: list[T]) -> None:
        """Replaces the engines that may be sampled."""
        self.engines = engines
        self._engine_set = set(engines)

    def apply_cache_changes(
        self, engine: T, changes: Mapping[int, bool] | Mapping[str, bool] | Mapping[Hashable, bool]
    ) -> None:
        """Records the page keys or adapters that an engine has gained (True) or lost (False).

        The engine is also included in every sample until another engine reports. A report follows a step, so this is
        the engine most likely to have just freed room for a waiting request.
        """
        self._last_reporter = engine
        for key, present in changes.items():
            others = [other for other in self._holders.pop(key, ()) if other != engine]
            holders = (engine, *others[: MAX_TRACKED_HOLDERS - 1]) if present else tuple(others)
            if holders:
                self._holders[key] = holders

    def sample(self, keys: Sequence[int], adapter: str = "") -> list[T]:
        """Returns the engines to consider for a request that has these page keys, in order, and this adapter."""
        if len(self.engines) <= MAX_ENGINES_WITHOUT_SAMPLING:
            return self.engines
        last = self._random.randrange(len(self.engines))
        sampled = [self.engines[last - offset] for offset in range(NUM_SAMPLED_ENGINES)]
        holders_by_page = (self._holders.get(key, ()) for key in reversed(keys))
        prefix_holders = next((holders for holders in holders_by_page if not self._engine_set.isdisjoint(holders)), ())
        for engine in (*prefix_holders, *self._holders.get(adapter, ()), self._last_reporter):
            if engine is not None and engine in self._engine_set and engine not in sampled:
                sampled.append(engine)
        return sampled


def has_enough_prefill_work(pending_tokens: Iterable[int], max_num_batched_tokens: int) -> bool:
    """Returns whether an engine has enough prompt tokens pending that it should be sent no more.

    `pending_tokens` has one count for each stream, oldest first. The oldest is ignored, since it may be nearly done.
    """
    return sum(itertools.islice(pending_tokens, 1, None)) >= MAX_PENDING_PREFILL_STEPS * max_num_batched_tokens


def admission_limit(max_num_seqs: int) -> int:
    """Returns how many sequences may be sent to an engine that runs `max_num_seqs` in a step.

    An eighth more wait on the engine, so that a finished sequence is replaced in the next step.
    """
    return max_num_seqs * 9 // 8


def route_cache_aware(candidates: Sequence[RouteCandidate]) -> RouteCandidate:
    """Returns the cheapest candidate that is not overloaded.

    A tie goes to the least recently used, so that new conversations spread over all the caches.
    """
    candidates = [candidate for candidate in candidates if candidate.kv_usage <= MAX_KV_USAGE] or candidates
    fewest_sequences = min(candidate.num_sequences for candidate in candidates)
    max_sequences = MAX_IMBALANCE_RATIO * fewest_sequences + IMBALANCE_SLACK_SEQUENCES

    def sort_key(candidate: RouteCandidate) -> tuple[bool, int, int]:
        cost = UNCACHED_COST * candidate.uncached_tokens
        cost += candidate.pending_tokens + SEQUENCE_COST * candidate.num_sequences
        if candidate.lacks_adapter:
            cost += ADAPTER_COST
        return candidate.num_sequences > max_sequences, cost, candidate.last_used

    return min(candidates, key=sort_key)


def route_round_robin(candidates: Sequence[RouteCandidate]) -> RouteCandidate:
    """Returns the least recently used candidate."""
    return min(candidates, key=lambda candidate: candidate.last_used)


ROUTING_POLICIES: dict[str, Callable[[Sequence[RouteCandidate]], RouteCandidate]] = {
    "cache": route_cache_aware,
    "round-robin": route_round_robin,
}
