"""Decides how many replicas a model should have.

`estimate_replicas` turns the current load into a number of replicas, and `Autoscaler` smooths that over time.
"""

import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from shoal.configs.settings import ModelSettings

TARGET_UTILIZATION = 0.8  # the share of `max_num_seqs`, or of its KV pool, that a replica should use
SCALE_DOWN_UTILIZATION = 0.7  # a replica stops only if the rest would stay under this share of the capacity targets
SCALE_UP_DELAY_SECONDS = 1.0  # how long a need must last, unless there is no replica at all
LATENCY_WINDOW_SECONDS = 4  # latencies are averaged over this period
MAX_SCALE_DOWN_DELAY_FACTOR = 8  # the most that premature scale-downs can multiply the delay by


@dataclass(frozen=True)
class AutoscalingMetrics:
    """The load on one pool of a model's replicas, over all gateways."""

    num_calls: int  # unfinished, whether dispatched or not
    num_sequences: int
    num_queued_tokens: int  # tokens of prompts that have produced no output yet
    kv_used: float  # KV cache in use, in units of one replica's pool
    kv_tokens: int | None  # the capacity of one replica's KV pool, if that is known
    ttft: float  # recent means, in seconds
    tpot: float
    num_ready_replicas: int


@dataclass(frozen=True)
class AutoscalingTargets:
    """The load that one replica should carry, and the latencies in seconds that the fleet should meet."""

    max_num_seqs: int
    queued_tokens: int
    ttft: float
    tpot: float


def autoscaling_targets(model: ModelSettings, on_host: bool) -> AutoscalingTargets:
    """Returns a model's targets. `on_host` says that it runs on CPUs, which lowers the default for queued tokens."""
    queued = model.target_queued_tokens or (2048 if on_host else 16384)
    return AutoscalingTargets(
        model.max_num_seqs * model.data_parallel_size, queued, model.target_ttft, model.target_tpot
    )


def estimate_ttft(total_wait_seconds: float, num_answered: int, num_waiting: int, longest_wait_seconds: float) -> float:
    """Estimates the mean time to first token, in seconds.

    The first two arguments describe the waits that ended in the last `LATENCY_WINDOW_SECONDS`. The others describe
    requests that are still waiting, without which a stalled queue would look like no queue. By Little's law, a few
    stuck requests count for little in a fleet that answers many.
    """
    by_littles_law = num_waiting * LATENCY_WINDOW_SECONDS / num_answered if num_answered else math.inf
    unfinished_wait = min(longest_wait_seconds / 2, by_littles_law)
    finished_wait = total_wait_seconds / (num_answered or 1)
    return max(finished_wait, unfinished_wait)


class ReplicaEstimate(NamedTuple):
    """How many replicas a load needs, before rounding."""

    minimum: float  # with fewer, a target is missed
    with_headroom: float  # with this many, none is close to it
    limiting_metric: str = ""  # the metric that needs the most replicas


def estimate_replicas(
    load: AutoscalingMetrics, targets: AutoscalingTargets, num_replicas: int, max_replicas: int
) -> ReplicaEstimate:
    """Returns the replicas that the most demanding metric needs. KV use includes the prompts that are still queued."""
    queued_kv = load.num_queued_tokens / load.kv_tokens if load.kv_tokens else 0
    for_capacity, capacity_metric = max(
        (load.num_sequences / (TARGET_UTILIZATION * targets.max_num_seqs), "sequences"),
        (load.num_queued_tokens / targets.queued_tokens, "waiting prompt tokens"),
        ((load.kv_used + queued_kv) / TARGET_UTILIZATION, "KV pages"),
    )
    # At worst, latency is proportional to a replica's load, so it needs no headroom. It is only a rough guide, so it at
    # most doubles the fleet, and only once every replica that was added before is ready.
    latency_ratio, latency_metric = max(
        (load.ttft / targets.ttft, "first tokens"),
        (load.tpot / targets.tpot, "later tokens"),
    )
    growth_limit = 2 * load.num_ready_replicas if load.num_ready_replicas >= num_replicas else num_replicas
    for_latency = min(load.num_ready_replicas * latency_ratio, growth_limit)
    max_replicas = min(max_replicas, load.num_calls)  # a call stays on one replica
    return ReplicaEstimate(
        minimum=min(max(for_capacity, for_latency), max_replicas),
        with_headroom=min(max(for_capacity / SCALE_DOWN_UTILIZATION, for_latency), max_replicas),
        limiting_metric=capacity_metric if for_capacity >= for_latency else f"waits for {latency_metric}",
    )


class Autoscaler:
    """Turns a series of estimates into a replica count that rises quickly and falls slowly.

    The count rises to the lowest estimate of the last second, and falls to the highest estimate of the scale-down
    delay. If a scale-down has to be undone within the delay, the delay doubles.
    """

    def __init__(self, now: float) -> None:
        self._recent: deque[tuple[float, float]] = deque()  # (time, minimum), over the scale-up delay
        self._peaks: deque[tuple[float, float]] = deque()  # (time, with_headroom), falling, so the first is the highest
        self._delay_start_time = now
        self._scale_down_time = -math.inf  # the last scale-down, while it may still prove premature
        self._delay_factor = 1

    def restart_scale_down_delay(self, now: float) -> None:
        """Prevents any scale-down until a whole delay has passed from now."""
        self._delay_start_time = now

    def decide(self, size: int, needed: ReplicaEstimate, delay: float, now: float) -> int:
        """Returns the new replica count, given the current `size` and the scale-down `delay` in seconds."""
        window = max(delay * self._delay_factor, 2 * SCALE_UP_DELAY_SECONDS)
        sustained_need = self._update_sustained_need(needed.minimum, now)
        peak_need = self._update_peak_need(needed.with_headroom, window, now)

        larger_size = math.ceil(sustained_need if size else needed.minimum)
        if larger_size > size:
            if now - self._scale_down_time < window:  # the last scale-down was premature
                self._delay_factor = min(2 * self._delay_factor, MAX_SCALE_DOWN_DELAY_FACTOR)
            self._scale_down_time = -math.inf
            return larger_size

        smaller_size = math.ceil(peak_need)
        if smaller_size >= size or now - self._delay_start_time < window:
            return size
        if self._scale_down_time > -math.inf or not peak_need:  # the last scale-down held, or the load has gone
            self._delay_factor = 1
        self._scale_down_time = now if peak_need else -math.inf
        return smaller_size

    def _update_sustained_need(self, need: float, now: float) -> float:
        """Adds an estimate. Returns the lowest one over the scale-up delay, or 0 if the history is shorter."""
        cutoff = now - SCALE_UP_DELAY_SECONDS
        self._recent.append((now, need))
        while len(self._recent) > 1 and self._recent[1][0] <= cutoff:
            self._recent.popleft()
        if self._recent[0][0] > cutoff:
            return 0
        return min(value for _, value in self._recent)

    def _update_peak_need(self, need: float, window: float, now: float) -> float:
        """Adds an estimate, and returns the highest one of the last `window` seconds."""
        while self._peaks and self._peaks[-1][1] <= need:
            self._peaks.pop()
        self._peaks.append((now, need))
        while self._peaks[0][0] < now - window:
            self._peaks.popleft()
        return self._peaks[0][1]
