"""When to try again, which replicas lag, and when a group has hung."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from shoal.engine.request import StepCounters

MAX_BACKOFF_SECONDS = 60
STRAGGLER_SLOWDOWN = 3  # times slower than its peers
MIN_COMPARED_STEPS = 5  # that a pace must rest on
MAX_COMPARED_PEERS = 9  # that a replica is compared with, at most


def restart_backoff_seconds(failures: int) -> float:
    """Seconds before the next start, after that many failures in a row: 0, 1, 2, 4 and so on."""
    return 0 if failures <= 1 else min(2.0 ** min(failures - 2, 16), MAX_BACKOFF_SECONDS)


class StallState(NamedTuple):
    """How long a group has had work and made no headway, in ticks of its supervisor."""

    progress: object = None  # as last seen
    ticks: int = 0
    is_updating_weights: bool = False

    def after_tick(self, progress: object, awake: bool, is_updating_weights: bool) -> "StallState":
        """Gives the stall one tick later.

        A rewrite of the weights is allowed longer than a step, so the count begins anew when one ends. The ranks are
        polled apart from the ticks, and their last answers may still be from within the rewrite.
        """
        stalled = awake and progress == self.progress and is_updating_weights == self.is_updating_weights
        return StallState(progress, self.ticks + 1 if stalled else 0, is_updating_weights)


class ReplicaSpeed(NamedTuple):
    replica_id: str
    comparison_group: str  # only replicas of one kind are compared
    nodes: frozenset[str]
    work: StepCounters  # lately


def find_stragglers(paces: Sequence[ReplicaSpeed]) -> list[str]:
    """Those whose steps take far longer than on other nodes, even with full allowance for heavier steps."""
    kinds, found = defaultdict[str, list[ReplicaSpeed]](list), []
    for pace in paces:
        if pace.work.steps >= MIN_COMPARED_STEPS:
            kinds[pace.comparison_group].append(pace)
    for alike in kinds.values():
        stride = max(1, len(alike) // MAX_COMPARED_PEERS)
        spread = [pace for first in range(stride) for pace in alike[first::stride]]  # neighbours may share a fault
        for pace in alike:
            peers = list(itertools.islice((peer for peer in spread if not peer.nodes & pace.nodes), MAX_COMPARED_PEERS))
            if peers and statistics.median(_slowdown(pace.work, peer.work) for peer in peers) > STRAGGLER_SLOWDOWN:
                found.append(pace.replica_id)
    return found


def _slowdown(own: StepCounters, peer: StepCounters) -> float:
    """A step that is k times as heavy takes at most k times as long."""
    heavier = max(own.steps / peer.steps, own.rows / peer.rows, own.pages / peer.pages)
    return own.seconds / (peer.seconds * heavier)
