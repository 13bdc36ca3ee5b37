"""Simulates the MoE experts of a typical replica, which the real placement policy moves as their load drifts.

The experts' popularity is log-normal, and drifts over about an hour.
"""

import math
from dataclasses import dataclass

import numpy as np

from shoal.actors.policies import expert_placement as policy

LAYERS = 4  # a few layers stand for all
TOP_K = 8  # experts per token
SKEW = 0.7  # the standard deviation of the logarithm of an expert's popularity
DRIFT_SECONDS = 3600  # the time constant with which popularity drifts


@dataclass(frozen=True)
class SimulatedMoEConfig:
    """The expert-parallel layout to simulate, from the flags."""

    experts: int
    expert_ranks: int
    redundant_experts: int
    expert_share: float  # the experts' share of a step's time when their load is even


class SimulatedExperts:
    """The placement and popularity of one replica's experts, and the load imbalance that results."""

    def __init__(self, moe_config: SimulatedMoEConfig, rebalance: bool, seed: int) -> None:
        self._moe_config = moe_config
        self._rebalance = rebalance
        self._rng = np.random.default_rng([seed, 2])
        slots = np.arange(moe_config.experts + moe_config.redundant_experts, dtype=np.int32) % moe_config.experts
        self._placement = np.tile(slots.reshape(moe_config.expert_ranks, -1), (LAYERS, 1, 1))  # [layer, rank, slot]
        self._log_popularity = self._rng.normal(0, SKEW, (LAYERS, moe_config.experts))
        self._load = np.zeros_like(self._log_popularity)
        self.num_moved = 0
        self.imbalances = list[float]()

    def advance(self, seconds: float, tokens: float) -> float:
        """Lets `seconds` pass, in which `tokens` were routed, and rebalances if that is on and worthwhile.

        Returns the factor by which a step is now slower than with an even load.
        """
        retained = math.exp(-seconds / DRIFT_SECONDS)
        self._log_popularity = retained * self._log_popularity + self._rng.normal(
            0, SKEW * math.sqrt(1 - retained**2), self._log_popularity.shape
        )
        popularity = np.exp(self._log_popularity)
        shares = popularity / popularity.sum(1, keepdims=True)
        routed_tokens = self._rng.poisson(shares * tokens * TOP_K).astype(np.float64)
        self._load = policy.accumulate_load(self._load, routed_tokens)
        if self._rebalance:
            planned = policy.plan_placement(self._load, self._placement, np.zeros(self._placement.shape[:2], np.int32))
            if policy.is_worth_moving(self._load, self._placement, planned):
                self.num_moved += int((planned != self._placement).sum())
                self._placement = planned
                self._load = np.zeros_like(self._load)
        self.imbalances.append(policy.imbalance(shares, self._placement))
        return 1 + self._moe_config.expert_share * (self.imbalances[-1] - 1)
