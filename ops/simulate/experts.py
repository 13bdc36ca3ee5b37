"""The experts of a typical replica, which the real placement policy moves while their popularity drifts."""

import math
from dataclasses import dataclass

import numpy as np

from shoal.actors.policies import expert_placement as policy

LAYERS, TOP_K = 4, 8  # a few layers stand for all
SKEW = 0.7  # the spread of the logarithm of an expert's popularity
DRIFT_SECONDS = 3600  # in which that is mostly forgotten


@dataclass(frozen=True)
class SimulatedMoEConfig:
    experts: int
    expert_ranks: int
    redundant_experts: int
    expert_share: float  # of a step's time, when their load is even


class SimulatedExperts:
    def __init__(self, mixture: SimulatedMoEConfig, automatic: bool, seed: int) -> None:
        self._mixture, self._automatic, self._chance = mixture, automatic, np.random.default_rng([seed, 2])
        slots = np.arange(mixture.experts + mixture.redundant_experts, dtype=np.int32) % mixture.experts
        self._placement = np.tile(slots.reshape(mixture.expert_ranks, -1), (LAYERS, 1, 1))
        self._taste = self._chance.normal(0, SKEW, (LAYERS, mixture.experts))
        self._load = np.zeros_like(self._taste)
        self.num_moved, self.imbalances = 0, list[float]()

    def advance(self, seconds: float, tokens: float) -> float:
        """After that long, and that many tokens. Gives how much longer a step now takes than an even one."""
        kept = math.exp(-seconds / DRIFT_SECONDS)
        self._taste = kept * self._taste + self._chance.normal(0, SKEW * math.sqrt(1 - kept**2), self._taste.shape)
        shares = (liking := np.exp(self._taste)) / liking.sum(1, keepdims=True)
        self._load = policy.accumulate_load(
            self._load, self._chance.poisson(shares * tokens * TOP_K).astype(np.float64)
        )
        if self._automatic:
            planned = policy.plan_placement(self._load, self._placement, np.zeros(self._placement.shape[:2], np.int32))
            if policy.is_worth_moving(self._load, self._placement, planned):
                self.num_moved += int((planned != self._placement).sum())
                self._placement, self._load = planned, np.zeros_like(self._load)
        self.imbalances.append(policy.imbalance(shares, self._placement))
        return 1 + self._mixture.expert_share * (self.imbalances[-1] - 1)
