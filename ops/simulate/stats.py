"""What came of a simulated run. A day has too many calls to keep, so their times go into fine buckets."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from shoal.ops.capacity.stage import LatencySLO
from shoal.ops.simulate.traffic import SimulatedRequest

_PER_E = 200  # buckets in which a time grows e-fold


class LatencyHistogram(Counter[int]):
    def record(self, seconds: float) -> None:
        self[round(_PER_E * math.log(seconds + 1e-9))] += 1

    def quantile(self, share: float) -> float | None:
        left = share * self.total()
        for bucket in sorted(self):
            if (left := left - self[bucket]) <= 0:
                return math.exp(bucket / _PER_E)
        return None


class TimelinePoint(NamedTuple):
    seconds: float
    calls: int  # so far, that have ended
    missed: int  # of those
    replicas: int


@dataclass
class SimulationStats:
    target: LatencySLO
    calls: int = 0
    refused: int = 0
    num_within_slo: int = 0
    prompt_tokens: int = 0
    computed_tokens: int = 0  # of those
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
        self.calls, self.refused = self.calls + 1, self.refused + 1

    def record_finish(self, call: SimulatedRequest, now: float) -> None:
        ttft, tpot = (
            call.first_token_time - call.arrival_time,
            (now - call.first_token_time) / max(1, call.output_tokens - 1),
        )
        self.calls, self.first_end, self.last_end = self.calls + 1, min(self.first_end, now), now
        self.num_within_slo += ttft <= self.target.ttft and tpot <= self.target.tpot
        self.prompt_tokens += call.prompt_tokens
        self.computed_tokens += call.uncached_tokens
        self.output_tokens += call.output_tokens
        self.latencies["ttft"].record(ttft)
        self.latencies["tpot"].record(tpot)
        self.latencies["latency"].record(now - call.arrival_time)
