"""The controller's part in expert-parallel load balancing (EPLB)."""

import asyncio
import time
from collections.abc import Awaitable, Callable

import numpy as np

from shoal.actors.policies import expert_placement as policy
from shoal.actors.policies.expert_placement import REBALANCE_INTERVAL_SECONDS, ExpertLoad
from shoal.actors.protocol.control import ExpertLoadReport, ExpertLoadStatus, RebalanceResult
from shoal.models.shard import ExpertPlacement


class ExpertLoadBalancer:
    """Keeps one replica's recent expert load, and chooses the placement that its experts should have."""

    def __init__(self, report: ExpertLoadReport, automatic: bool, emit_event: Callable[[str], Awaitable[None]]) -> None:
        self.target: ExpertPlacement | None = None  # the placement that the replica is moving to
        self._report = report
        self._emit_event = emit_event
        self.automatic = automatic
        self._load: ExpertLoad = report.token_counts.astype(np.float64)
        self._load_is_stale = False  # experts have moved for this load, so the next tokens replace it
        self._rebalance_lock = asyncio.Lock()
        self._target_reached = asyncio.Event()
        self._last_check_time = time.monotonic()
        self._is_closed = False
        self._automatic_rebalance: asyncio.Task[RebalanceResult | None] | None = None

    @property
    def status(self) -> ExpertLoadStatus:
        return ExpertLoadStatus(self._report, self._load)

    def observe(self, report: ExpertLoadReport) -> None:
        """Adds a report's new tokens to the load, notes a finished move, and starts a rebalance if one is due."""
        new_tokens = report.token_counts - self._report.token_counts
        if new_tokens.any():
            earlier_load = np.zeros_like(self._load) if self._load_is_stale else self._load
            self._load = policy.accumulate_load(earlier_load, new_tokens.astype(np.float64))
            self._load_is_stale = False
        self._report = report
        if self.target is not None and np.array_equal(report.placement, self.target):
            self.target = None
            self._load_is_stale = True
            self._target_reached.set()
        has_several_ranks = report.placement.shape[1] > 1
        is_due = (
            self.automatic
            and has_several_ranks
            and time.monotonic() - self._last_check_time > REBALANCE_INTERVAL_SECONDS
        )
        if is_due and new_tokens.any() and not self._rebalance_lock.locked():
            self._last_check_time = time.monotonic()
            self._automatic_rebalance = asyncio.create_task(self.rebalance(force=False))

    def close(self) -> None:
        """Ends any wait for the replica, which has gone."""
        self._is_closed = True
        self._target_reached.set()

    async def rebalance(self, force: bool) -> RebalanceResult | None:
        """Plans a placement, and waits until the replica has it. Returns None if the replica has gone meanwhile.

        Without `force`, no expert moves unless the gain is worth the move.
        """
        async with self._rebalance_lock:
            load = self._load
            current = self._report.placement
            planned = await asyncio.to_thread(policy.plan_placement, load, current, self._report.rank_hosts)
            if not (force or policy.is_worth_moving(load, current, planned)):
                planned = current
            moved = int((planned != current).sum())
            result = RebalanceResult(moved, policy.imbalance(load, current), policy.imbalance(load, planned))
            if moved and not self._is_closed:
                self.target = planned
                self._target_reached.clear()
                await self._target_reached.wait()
            if moved and not self._is_closed:
                before = result.imbalance_before
                after = result.imbalance_after
                await self._emit_event(f"moved {moved} experts; imbalance {before:.2f} to {after:.2f}")
            return None if self._is_closed else result
