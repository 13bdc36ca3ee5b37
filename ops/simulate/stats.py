"""Collects the statistics of a simulated run.

A day has too many requests to keep, so their latencies go into histograms.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from shoal.ops.capacity.stage import LatencySLO
from shoal.ops.simulate.traffic import SimulatedRequest

_BUCKETS_PER_E_FOLD = 200  # so each bucket is 0.5% wide


class LatencyHistogram(Counter[int]):
    """Counts of latencies, in buckets on a logarithmic scale."""

    def record(self, seconds: float) -> None:
        self[round(_BUCKETS_PER_E_FOLD * math.log(seconds + 1e-9))] += 1

    def quantile(self, share: float) -> float | None:
        """Returns the latency in seconds that `share` of the samples are within, or None if there are none."""
        remaining = share * self.total()
        for bucket in sorted(self):
            remaining -= self[bucket]
            if remaining <= 0:
                return math.exp(bucket / _BUCKETS_PER_E_FOLD)
        return None


class TimelinePoint(NamedTuple):
    """The state of the run at one simulated time."""

    seconds: float
    calls: int  # requests that have finished or been refused so far
    missed: int  # how many of those missed the latency target
    replicas: int


@dataclass
class SimulationStats:
    """The running totals of one simulation. `calls` counts both finished and refused requests."""

    target: LatencySLO
    calls: int = 0
    refused: int = 0
    num_within_slo: int = 0
    prompt_tokens: int = 0
    computed_tokens: int = 0  # prompt tokens that were not cached
    output_tokens: int = 0
    replica_seconds: float = 0.0
    node_seconds: float = 0.0
    peak_replicas: int = 0
    starts: int = 0
    first_end: float = math.inf
    last_end: float = 0.0
    latencies: dict[str, LatencyHistogram] = field(
        default_factory=lambda: {name: LatencyHistogram() for name in ("ttft", "tpot", "latency")}
    )
    timeline: list[TimelinePoint] = field(default_factory=list)

    def record_refusal(self) -> None:
        self.calls += 1
        self.refused += 1

    def record_finish(self, request: SimulatedRequest, now: float) -> None:
        ttft = request.first_token_time - request.arrival_time
        tpot = (now - request.first_token_time) / max(1, request.output_tokens - 1)
        self.calls += 1
        self.first_end = min(self.first_end, now)
        self.last_end = now
        if ttft <= self.target.ttft and tpot <= self.target.tpot:
            self.num_within_slo += 1
        self.prompt_tokens += request.prompt_tokens
        self.computed_tokens += request.uncached_tokens
        self.output_tokens += request.output_tokens
        self.latencies["ttft"].record(ttft)
        self.latencies["tpot"].record(tpot)
        self.latencies["latency"].record(now - request.arrival_time)
