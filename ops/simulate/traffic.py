"""The calls of a simulated day."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

BURST_RISE, BURST_SECONDS = 60, (120, 900)  # it rises and falls in the first, and holds for a time in the second
_LOT_SECONDS = 600


@dataclass(slots=True, eq=False)
class SimulatedRequest:
    arrival_time: float
    prefix: int  # which one its prompt begins with
    prompt_tokens: int  # with the prefix
    output_tokens: int
    uncached_tokens: int = 0
    generated_tokens: int = 0  # output tokens, when it was last preempted
    computed_tokens: int = 0  # of both of those
    first_token_time: float = 0.0


@dataclass(frozen=True)
class TrafficPattern:
    rate: list[float]  # at even intervals, from the start to the end
    seconds: float
    arrivals: str
    bursts: int
    burst_size: float
    prompt_tokens: int
    output_tokens: int
    prefix_tokens: int
    prefixes: int
    spread: float  # of the logarithm of each length
    seed: int

    def rates(self, moments: NDArray[np.float64]) -> NDArray[np.float64]:
        usual = np.interp(moments, np.linspace(0, self.seconds, len(self.rate)), self.rate)
        chance, burst = np.random.default_rng([self.seed, 0]), np.zeros_like(moments)
        for _ in range(self.bursts):
            corners = np.cumsum(
                [chance.uniform(0, self.seconds), BURST_RISE, chance.uniform(*BURST_SECONDS), BURST_RISE]
            )
            burst = np.maximum(burst, np.interp(moments, corners, [0, 1, 1, 0]))
        return usual * (1 + (self.burst_size - 1) * burst)

    def generate_requests(self) -> Iterator[SimulatedRequest]:
        """Evenly, or as a Poisson process, on a clock that runs at the rate."""
        chance, owed = np.random.default_rng([self.seed, 1]), 0.0
        for start in np.arange(0, self.seconds, _LOT_SECONDS):
            moments = np.linspace(start, min(start + _LOT_SECONDS, self.seconds), _LOT_SECONDS + 1)
            due = np.append(0, np.cumsum(self.rates((moments[1:] + moments[:-1]) / 2) * np.diff(moments)))
            if self.arrivals == "poisson":
                marks = np.sort(chance.uniform(0, due[-1], chance.poisson(due[-1])))
            else:
                marks = np.arange(owed, due[-1] - 1e-9)
                owed += len(marks) - due[-1]
            factors = chance.lognormal(-(self.spread**2) / 2, self.spread, (2, len(marks)))
            prompts, outputs = np.maximum(1, (factors * [[self.prompt_tokens], [self.output_tokens]]).round()).astype(
                int
            )
            prefixes = chance.integers(self.prefixes, size=len(marks))
            columns = np.interp(marks, due, moments), prefixes, prompts + self.prefix_tokens, outputs
            yield from map(SimulatedRequest, *(column.tolist() for column in columns))
