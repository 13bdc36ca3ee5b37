"""When to try again, which replicas lag, and when a group has hung."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from shoal.engine.request import Work

LONGEST_BACKOFF = 60
LAG = 3  # times slower than its peers
LEAST_STEPS = 5  # that a pace must rest on
PEERS = 9  # that a replica is compared with, at most


def backoff(failures: int) -> float:
    """Seconds before the next start, after that many failures in a row: 0, 1, 2, 4 and so on."""
    return 0 if failures <= 1 else min(2.0 ** min(failures - 2, 16), LONGEST_BACKOFF)


class Stall(NamedTuple):
    """How long a group has had work and made no headway, in ticks of its supervisor."""

    headway: object = None  # as last seen
    ticks: int = 0
    rewriting: bool = False

    def after_tick(self, headway: object, awake: bool, rewriting: bool) -> "Stall":
        """Gives the stall one tick later.

        A rewrite of the weights is allowed longer than a step, so the count begins anew when one ends. The ranks are
        polled apart from the ticks, and their last answers may still be from within the rewrite.
        """
        stalled = awake and headway == self.headway and rewriting == self.rewriting
        return Stall(headway, self.ticks + 1 if stalled else 0, rewriting)


class Pace(NamedTuple):
    replica: str
    kind: str  # only replicas of one kind are compared
    nodes: frozenset[str]
    work: Work  # lately


def laggards(paces: Sequence[Pace]) -> list[str]:
    """Those whose steps take far longer than on other nodes, even with full allowance for heavier steps."""
    kinds, found = defaultdict[str, list[Pace]](list), []
    for pace in paces:
        if pace.work.steps >= LEAST_STEPS:
            kinds[pace.kind].append(pace)
    for alike in kinds.values():
        stride = max(1, len(alike) // PEERS)
        spread = [pace for first in range(stride) for pace in alike[first::stride]]  # neighbours may share a fault
        for pace in alike:
            peers = list(itertools.islice((peer for peer in spread if not peer.nodes & pace.nodes), PEERS))
            if peers and statistics.median(_slowdown(pace.work, peer.work) for peer in peers) > LAG:
                found.append(pace.replica)
    return found


def _slowdown(own: Work, peer: Work) -> float:
    """A step that is k times as heavy takes at most k times as long."""
    heavier = max(own.steps / peer.steps, own.rows / peer.rows, own.pages / peer.pages)
    return own.seconds / (peer.seconds * heavier)
