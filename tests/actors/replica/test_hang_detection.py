"""When a replica takes its workers for hung. The worker is a fake, and waits are counted in health checks."""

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


class GpuLikeWorker:
    """Shows no progress within an iteration of its engine loop, and takes several ticks to report, as if busy."""

    def __init__(self):
        self.num_iterations = 0
        self.awake = False
        self.commit_ticks = 0

    async def get_stats(self, host_position):
        stats = WorkerStats(EngineStats(), self.awake, (self.num_iterations, 0), None, None, [], {})
        await ticks(3)
        return stats

    async def prepare_target(self, target):
        return UpdatePlan(None, needs_pause=True, needs_rewrite=True)

    async def apply_staged_changes(self, count):
        self.awake = True
        await ticks(self.commit_ticks)
        self.num_iterations += 1
        self.awake = False
        return 0.0

    async def pause(self, stage_rewrite):
        pass

    async def resume(self):
        pass


def failure_after_waking(monkeypatch, commit_ticks, then_hangs=False):
    """Returns the group's failure, or None, some time after a wake that takes that long."""
    worker = GpuLikeWorker()
    worker.commit_ticks = commit_ticks
    monkeypatch.setattr(worker_group, "Worker", lambda: worker)
    monkeypatch.setattr(worker_group, "HEARTBEAT_SECONDS", TICK)
    monkeypatch.setattr(worker_group, "LOADING_TIMEOUT_SECONDS", REWRITE_TICKS * TICK)

    async def supervise():
        settings = ModelSettings(model="m")
        object.__setattr__(settings, "rank_timeout", TIMEOUT_TICKS * TICK)  # below what an operator may set
        group = worker_group.WorkerGroup(settings, {}, pytest.fail)
        started = asyncio.ensure_future(asyncio.sleep(0))
        await started
        group._run(group._poll_worker(0, started))
        group._run(group._check_health())
        await ticks(10)
        await group._apply_target(SimpleNamespace(engine_state=EngineState()))
        worker.awake = then_hangs
        await ticks(3 * TIMEOUT_TICKS)
        return group.failure.result() if group.failure.done() else None

    return asyncio.run(supervise())


def test_a_wake_that_takes_longer_than_the_rank_timeout_is_no_hang(monkeypatch):
    assert failure_after_waking(monkeypatch, 3 * TIMEOUT_TICKS) is None


def test_a_wake_that_never_ends_is_a_hang(monkeypatch):
    failure = failure_after_waking(monkeypatch, 2 * REWRITE_TICKS)
    assert failure == f"no rank has made headway for {REWRITE_TICKS * TICK:g} s"


def test_a_step_that_hangs_after_a_wake_has_the_usual_timeout(monkeypatch):
    failure = failure_after_waking(monkeypatch, 3 * TIMEOUT_TICKS, then_hangs=True)
    assert failure == f"no rank has made headway for {TIMEOUT_TICKS * TICK:g} s"
