"""The controller's part in rebalancing one replica: keeps its recent load, and the placement that it should have."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import numpy as np

from shoal.actors.policies import expert_placement as policy
from shoal.actors.policies.expert_placement import REBALANCE_INTERVAL_SECONDS, ExpertLoad
from shoal.actors.protocol.control import ExpertLoadReport, ExpertLoadStatus
from shoal.models.shard import ExpertPlacement


@dataclass(frozen=True)
class RebalanceResult:
    moved: int
    imbalance_before: float
    imbalance_after: float


class ExpertLoadBalancer:
    def __init__(self, report: ExpertLoadReport, automatic: bool, emit_event: Callable[[str], Awaitable[None]]) -> None:
        self.target: ExpertPlacement | None = None
        self._report, self._say = report, emit_event
        self.automatic = automatic
        self._load: ExpertLoad = report.token_counts.astype(np.float64)
        self._spent = False  # the load has had its move, and stands only until there is a new one
        self._one_at_a_time, self._arrived = asyncio.Lock(), asyncio.Event()
        self._looked, self._gone = time.monotonic(), False
        self._looking: asyncio.Task[RebalanceResult | None] | None = None

    @property
    def status(self) -> ExpertLoadStatus:
        return ExpertLoadStatus(self._report, self._load)

    def observe(self, report: ExpertLoadReport) -> None:
        if (new := report.token_counts - self._report.token_counts).any():
            self._load, self._spent = (
                policy.accumulate_load(self._load * (not self._spent), new.astype(np.float64)),
                False,
            )
        self._report = report
        if self.target is not None and np.array_equal(report.placement, self.target):
            self.target, self._spent = None, True
            self._arrived.set()
        due = (
            self.automatic
            and report.placement.shape[1] > 1
            and time.monotonic() - self._looked > REBALANCE_INTERVAL_SECONDS
        )
        if due and new.any() and not self._one_at_a_time.locked():
            self._looked, self._looking = time.monotonic(), asyncio.create_task(self.rebalance(force=False))

    def close(self) -> None:
        self._gone = True
        self._arrived.set()

    async def rebalance(self, force: bool) -> RebalanceResult | None:
        """Returns when the replica has moved its experts; or None, if it has gone meanwhile."""
        async with self._one_at_a_time:
            load, current = self._load, self._report.placement
            planned = await asyncio.to_thread(policy.plan_placement, load, current, self._report.rank_hosts)
            if not (force or policy.is_worth_moving(load, current, planned)):
                planned = current
            moved = int((planned != current).sum())
            outcome = RebalanceResult(moved, policy.imbalance(load, current), policy.imbalance(load, planned))
            if moved and not self._gone:
                self.target = planned
                self._arrived.clear()
                await self._arrived.wait()
            if moved and not self._gone:
                before, after = outcome.imbalance_before, outcome.imbalance_after
                await self._say(f"moved {moved} experts; imbalance {before:.2f} to {after:.2f}")
            return None if self._gone else outcome
