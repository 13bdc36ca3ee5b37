"""How many replicas a model should have."""

import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from shoal.configs.settings import ModelSettings

TARGET_UTILIZATION = 0.8  # of its seats, or of its KV pool, is what a replica is meant to fill
SCALE_DOWN_UTILIZATION = 0.7  # a replica goes only if the rest would be under this share of the targets for room
SCALE_UP_DELAY_SECONDS = 1.0  # that a need must last, unless there is no replica at all
LATENCY_WINDOW_SECONDS = 4  # that latencies are averaged over
MAX_SCALE_DOWN_DELAY_FACTOR = 8  # times the scale-down delay, after repeated mistakes


@dataclass(frozen=True)
class AutoscalingMetrics:
    num_calls: int  # unfinished, whether placed or not
    num_sequences: int
    num_queued_tokens: int  # of prompts that have not yielded a token yet
    kv_used: float  # in replicas' pools
    kv_tokens: int | None  # in one replica's pool, if that is known
    ttft: float  # recent means, in seconds
    tpot: float
    num_ready_replicas: int


@dataclass(frozen=True)
class AutoscalingTargets:
    max_num_seqs: int  # of one replica
    queued_tokens: int
    ttft: float
    tpot: float


def autoscaling_targets(model: ModelSettings, on_host: bool) -> AutoscalingTargets:
    queued = model.target_queued_tokens or (2048 if on_host else 16384)
    return AutoscalingTargets(
        model.max_num_seqs * model.data_parallel_size, queued, model.target_ttft, model.target_tpot
    )


def estimate_ttft(waited: float, answered: int, waiting: int, longest: float) -> float:
    """From the waits that ended in the last `LATENCY_SECONDS`, and those that have not: or a stalled queue would look
    like no queue. By Little's law, a few that are stuck count for little in a fleet that answers many."""
    unfinished = min(longest / 2, waiting * LATENCY_WINDOW_SECONDS / answered if answered else math.inf)
    return max(waited / (answered or 1), unfinished)


class ReplicaEstimate(NamedTuple):
    """In replicas."""

    minimum: float  # with fewer, a target is missed
    with_headroom: float  # with this many, none is close to it
    limiting_metric: str = ""  # that asks for most


def estimate_replicas(
    load: AutoscalingMetrics, targets: AutoscalingTargets, num_replicas: int, max_replicas: int
) -> ReplicaEstimate:
    """By the measure that asks for most."""
    room, measure = max(
        (load.num_sequences / (TARGET_UTILIZATION * targets.max_num_seqs), "sequences"),
        (load.num_queued_tokens / targets.queued_tokens, "waiting prompt tokens"),
        (
            (load.kv_used + (load.num_queued_tokens / load.kv_tokens if load.kv_tokens else 0)) / TARGET_UTILIZATION,
            "KV pages",
        ),
    )
    # At worst, latency is in proportion to a replica's load, so it needs no margin. It is a rough guide: it at most
    # doubles the fleet, and only once the last addition has had its effect.
    lateness, late = max((load.ttft / targets.ttft, "first tokens"), (load.tpot / targets.tpot, "later tokens"))
    speed = min(
        load.num_ready_replicas * lateness,
        2 * load.num_ready_replicas if load.num_ready_replicas >= num_replicas else num_replicas,
    )
    max_replicas = min(max_replicas, load.num_calls)  # a call stays on one replica
    return ReplicaEstimate(
        min(max(room, speed), max_replicas),
        min(max(room / SCALE_DOWN_UTILIZATION, speed), max_replicas),
        measure if room >= speed else f"waits for {late}",
    )


class Autoscaler:
    """Rises to the least that the last second needed, and falls to the most that the whole delay did."""

    def __init__(self, now: float) -> None:
        self._recent: deque[tuple[float, float]] = deque()
        self._peaks: deque[tuple[float, float]] = deque()  # falling, so the first is the greatest
        self._since, self._fell, self._caution = now, -math.inf, 1

    def restart_scale_down_delay(self, now: float) -> None:
        """The delay begins again."""
        self._since = now

    def decide(self, size: int, needed: ReplicaEstimate, delay: float, now: float) -> int:
        self._recent.append((now, needed.minimum))
        while len(self._recent) > 1 and self._recent[1][0] <= now - SCALE_UP_DELAY_SECONDS:
            self._recent.popleft()
        wait = max(delay * self._caution, 2 * SCALE_UP_DELAY_SECONDS)
        while self._peaks and self._peaks[-1][1] <= needed.with_headroom:
            self._peaks.pop()
        self._peaks.append((now, needed.with_headroom))
        while self._peaks[0][0] < now - wait:
            self._peaks.popleft()

        lasting = min(value for _, value in self._recent) if self._recent[0][0] <= now - SCALE_UP_DELAY_SECONDS else 0
        if (more := math.ceil(lasting if size else needed.minimum)) > size:
            if now - self._fell < wait:  # the last fall was a mistake
                self._caution = min(2 * self._caution, MAX_SCALE_DOWN_DELAY_FACTOR)
            self._fell = -math.inf
            return more
        fewer = math.ceil(self._peaks[0][1])
        if fewer >= size or now - self._since < wait:
            return size
        if self._fell > -math.inf or not self._peaks[0][1]:  # the last fall held, or the load has gone
            self._caution = 1
        self._fell = now if self._peaks[0][1] else -math.inf
        return fewer
