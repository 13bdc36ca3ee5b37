"""What came of a simulated run. A day has too many calls to keep, so their times go into fine buckets."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from shoal.ops.measure.stage import Target
from shoal.ops.simulate.traffic import Call

_PER_E = 200  # buckets in which a time grows e-fold


class Times(Counter[int]):
    def note(self, seconds: float) -> None:
        self[round(_PER_E * math.log(seconds + 1e-9))] += 1

    def quantile(self, share: float) -> float | None:
        left = share * self.total()
        for bucket in sorted(self):
            if (left := left - self[bucket]) <= 0:
                return math.exp(bucket / _PER_E)
        return None


class Moment(NamedTuple):
    seconds: float
    calls: int  # so far, that have ended
    missed: int  # of those
    replicas: int


@dataclass
class Tally:
    target: Target
    calls: int = 0
    refused: int = 0
    within: int = 0
    prompt_tokens: int = 0
    computed_tokens: int = 0  # of those
    output_tokens: int = 0
    replica_seconds: float = 0.0
    node_seconds: float = 0.0
    most_replicas: int = 0
    starts: int = 0
    first_end: float = math.inf
    last_end: float = 0.0
    times: dict[str, Times] = field(default_factory=lambda: {name: Times() for name in ("ttft", "tpot", "latency")})
    moments: list[Moment] = field(default_factory=list)

    def refuse(self) -> None:
        self.calls, self.refused = self.calls + 1, self.refused + 1

    def finish(self, call: Call, now: float) -> None:
        ttft, tpot = call.answered - call.arrived, (now - call.answered) / max(1, call.output_tokens - 1)
        self.calls, self.first_end, self.last_end = self.calls + 1, min(self.first_end, now), now
        self.within += ttft <= self.target.ttft and tpot <= self.target.tpot
        self.prompt_tokens += call.prompt_tokens
        self.computed_tokens += call.uncached
        self.output_tokens += call.output_tokens
        self.times["ttft"].note(ttft)
        self.times["tpot"].note(tpot)
        self.times["latency"].note(now - call.arrived)
