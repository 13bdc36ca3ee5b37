"""Generates the requests of a simulated run.

By default they are like the benchmark's, with its shared prefix or else its chat template's cached tokens. A benchmark
on a --data file gives no prefix.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

BURST_RISE = 60  # seconds that a burst takes to rise, and again to fall
BURST_SECONDS = (120, 900)  # the shortest and longest time that it stays at its peak
_BATCH_SECONDS = 600  # requests are generated for this much time at once


@dataclass(slots=True, eq=False)
class SimulatedRequest:
    """One request's lengths, and its progress through the simulation."""

    arrival_time: float
    prefix: int  # the index of the shared prefix that its prompt begins with
    prompt_tokens: int  # including the prefix
    output_tokens: int
    uncached_tokens: int = 0
    generated_tokens: int = 0  # output tokens that it had when it was last preempted
    computed_tokens: int = 0  # how many of the uncached and generated tokens have been prefilled
    first_token_time: float = 0.0


@dataclass(frozen=True)
class TrafficPattern:
    """The arrival rates and request lengths to simulate, from the flags."""

    rate: list[float]  # requests a second at even intervals, from the start to the end
    seconds: float
    arrivals: str
    bursts: int
    burst_size: float
    prompt_tokens: int
    output_tokens: int
    prefix_tokens: int
    prefixes: int
    spread: float  # the standard deviation of the logarithm of each length
    seed: int

    def rates(self, times: NDArray[np.float64]) -> NDArray[np.float64]:
        """Returns the requests a second at each of the times, including bursts."""
        base_rates = np.interp(times, np.linspace(0, self.seconds, len(self.rate)), self.rate)
        rng = np.random.default_rng([self.seed, 0])
        burst = np.zeros_like(times)
        for _ in range(self.bursts):
            corners = np.cumsum([rng.uniform(0, self.seconds), BURST_RISE, rng.uniform(*BURST_SECONDS), BURST_RISE])
            burst = np.maximum(burst, np.interp(times, corners, [0, 1, 1, 0]))
        return base_rates * (1 + (self.burst_size - 1) * burst)

    def generate_requests(self) -> Iterator[SimulatedRequest]:
        """Yields the requests in order of arrival.

        Arrivals are placed evenly, or as a Poisson process, along the integral of the rate, and then mapped back to
        times.
        """
        rng = np.random.default_rng([self.seed, 1])
        carry = 0.0
        for start in np.arange(0, self.seconds, _BATCH_SECONDS):
            times = np.linspace(start, min(start + _BATCH_SECONDS, self.seconds), _BATCH_SECONDS + 1)
            expected_arrivals = np.append(0, np.cumsum(self.rates((times[1:] + times[:-1]) / 2) * np.diff(times)))
            if self.arrivals == "poisson":
                arrival_counts = np.sort(rng.uniform(0, expected_arrivals[-1], rng.poisson(expected_arrivals[-1])))
            else:
                arrival_counts = np.arange(carry, expected_arrivals[-1] - 1e-9)
                carry += len(arrival_counts) - expected_arrivals[-1]
            factors = rng.lognormal(-(self.spread**2) / 2, self.spread, (2, len(arrival_counts)))
            lengths = factors * [[self.prompt_tokens], [self.output_tokens]]
            prompts, outputs = np.maximum(1, lengths.round()).astype(int)
            prefixes = rng.integers(self.prefixes, size=len(arrival_counts))
            columns = (
                np.interp(arrival_counts, expected_arrivals, times),
                prefixes,
                prompts + self.prefix_tokens,
                outputs,
            )
            yield from map(SimulatedRequest, *(column.tolist() for column in columns))
