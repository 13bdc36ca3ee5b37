"""When a replica takes its ranks for hung. Its rank is a stand-in, and every wait is counted in the patrol's ticks."""

import asyncio
from types import SimpleNamespace

import pytest

from shoal.actors.protocol.weight_messages import EngineState
from shoal.actors.replica import worker_group
from shoal.actors.replica.worker import WorkerStats
from shoal.actors.weights.updater import UpdatePlan
from shoal.configs.settings import ModelSettings
from shoal.engine.request import EngineStats

TICK = 0.001
TIMEOUT_TICKS = 20
REWRITE_TICKS = 200


async def ticks(count):
    for _ in range(count):
        await asyncio.sleep(TICK)


class GpuLikeRank:
    """Shows no progress within a turn of its engine's loop, and takes several ticks to report, as a busy one does."""

    def __init__(self):
        self.turns = 0
        self.awake = False
        self.commit_ticks = 0

    async def get_stats(self, place):
        seen = WorkerStats(EngineStats(), self.awake, (self.turns, 0), None, None, [], {})
        await ticks(3)
        return seen

    async def prepare_target(self, regime):
        return UpdatePlan(None, needs_pause=True, needs_rewrite=True)

    async def commit(self, count):
        self.awake = True
        await ticks(self.commit_ticks)
        self.turns += 1
        self.awake = False
        return 0.0

    async def pause(self, rewriting):
        pass

    async def resume(self):
        pass


def fault_after_waking(monkeypatch, commit_ticks, then_hangs=False):
    """Gives the group's fault, or None, some time after a wake that takes that long."""
    rank = GpuLikeRank()
    rank.commit_ticks = commit_ticks
    monkeypatch.setattr(worker_group, "Worker", lambda: rank)
    monkeypatch.setattr(worker_group, "HEARTBEAT_SECONDS", TICK)
    monkeypatch.setattr(worker_group, "LOADING_TIMEOUT_SECONDS", REWRITE_TICKS * TICK)

    async def supervise():
        settings = ModelSettings(model="m")
        object.__setattr__(settings, "rank_timeout", TIMEOUT_TICKS * TICK)  # below what an operator may set
        group = worker_group.WorkerGroup(settings, {}, pytest.fail)
        started = asyncio.ensure_future(asyncio.sleep(0))
        await started
        group._run(group._poll(0, started))
        group._run(group._patrol())
        await ticks(10)
        await group._converge(SimpleNamespace(engine_state=EngineState()))
        rank.awake = then_hangs
        await ticks(3 * TIMEOUT_TICKS)
        return group.failure.result() if group.failure.done() else None

    return asyncio.run(supervise())


def test_a_wake_that_takes_longer_than_the_rank_timeout_is_no_hang(monkeypatch):
    assert fault_after_waking(monkeypatch, 3 * TIMEOUT_TICKS) is None


def test_a_wake_that_never_ends_is_a_hang(monkeypatch):
    fault = fault_after_waking(monkeypatch, 2 * REWRITE_TICKS)
    assert fault == f"no rank has made headway for {REWRITE_TICKS * TICK:g} s"


def test_a_step_that_hangs_after_a_wake_has_the_usual_timeout(monkeypatch):
    fault = fault_after_waking(monkeypatch, 3 * TIMEOUT_TICKS, then_hangs=True)
    assert fault == f"no rank has made headway for {TIMEOUT_TICKS * TICK:g} s"
