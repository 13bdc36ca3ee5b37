"""Decides when to restart a failed replica, which replicas are stragglers, and whether a worker group is stalled."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from shoal.engine.request import StepCounters

MAX_BACKOFF_SECONDS = 60
STRAGGLER_SLOWDOWN = 3  # a replica that is this many times slower than its peers is a straggler
MIN_COMPARED_STEPS = 5  # a replica with fewer recent steps is not compared
MAX_COMPARED_PEERS = 9  # the most peers that one replica is compared with


def restart_backoff_seconds(failures: int) -> float:
    """Returns the seconds to wait after that many failures in a row: 0, 1, 2, 4 and so on, up to a minute."""
    return 0 if failures <= 1 else min(2.0 ** min(failures - 2, 16), MAX_BACKOFF_SECONDS)


class StallState(NamedTuple):
    """Counts the supervisor's ticks for which a worker group has had work and made no progress.

    On the CPU, any kernel's progress counts. On CUDA, progress is a finished step or a kernel being compiled. One hung
    thread soon stops the whole group's progress.
    """

    progress: object = None  # the group's progress marker at the last tick
    ticks: int = 0
    is_updating_weights: bool = False

    def after_tick(self, progress: object, awake: bool, is_updating_weights: bool) -> "StallState":
        """Returns the state one tick later.

        A weight update may take longer than a step, so the count restarts when one begins or ends. The workers are
        polled independently of the ticks, and their last answers may date from during the update.
        """
        stalled = awake and progress == self.progress and is_updating_weights == self.is_updating_weights
        return StallState(progress, self.ticks + 1 if stalled else 0, is_updating_weights)


class ReplicaSpeed(NamedTuple):
    """One replica's recent step counters, with what is needed to choose its peers."""

    replica_id: str
    comparison_group: str  # only replicas of the same group are compared
    nodes: frozenset[str]
    work: StepCounters  # recent steps only


def find_stragglers(speeds: Sequence[ReplicaSpeed]) -> list[str]:
    """Returns the ids of replicas whose steps take far longer than on other nodes, allowing for heavier steps."""
    groups = defaultdict[str, list[ReplicaSpeed]](list)
    stragglers = []
    for speed in speeds:
        if speed.work.steps >= MIN_COMPARED_STEPS:
            groups[speed.comparison_group].append(speed)
    for group in groups.values():
        stride = max(1, len(group) // MAX_COMPARED_PEERS)
        # Peers are taken from across the whole list, since neighbours in it may share a fault.
        spread = [speed for first in range(stride) for speed in group[first::stride]]
        for speed in group:
            on_other_nodes = (peer for peer in spread if not peer.nodes & speed.nodes)
            peers = list(itertools.islice(on_other_nodes, MAX_COMPARED_PEERS))
            if peers and statistics.median(_slowdown(speed.work, peer.work) for peer in peers) > STRAGGLER_SLOWDOWN:
                stragglers.append(speed.replica_id)
    return stragglers


def _slowdown(work: StepCounters, peer: StepCounters) -> float:
    """Returns how many times slower a replica is than a peer, assuming that k times the work takes k times as long."""
    work_ratio = max(work.steps / peer.steps, work.rows / peer.rows, work.pages / peer.pages)
    return work.seconds / (peer.seconds * work_ratio)
