"""Steps are budgeted by work, and one that is slow but working is not taken for hung."""

import asyncio
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from shoal.actors.replica import worker_group
from shoal.actors.replica.worker import Worker
from shoal.configs.settings import ModelSettings
from shoal.engine.request import EngineStats, Request, SamplingParams
from tests.support.fakes.fake_accelerator import FakeAccelerator
from tests.support.harness.engines import new_engine, output_bits, run_requests

ROWS, HORIZON, CONTEXT = 256, 2048, 8192  # a tiny model's horizon is the nearest that any has
PROMPT = [5 + n * n % 199 for n in range(CONTEXT - 64)]
TICK, TIMEOUT_TICKS = 0.001, 20


@pytest.fixture(scope="module")
def long_folder(seeded):
    return seeded("llama", max_position_embeddings=CONTEXT)[0]


def ask(name, prompt):
    return Request(name, prompt, SamplingParams(max_tokens=3, logprobs=2, seed=1))


def steps_of(engine, *requests):
    """Returns the outputs, and the positions of the rows of each step."""
    steps, launch = [], engine.runner.launch

    def note(step, *arguments):
        steps.append(list(step.batch.positions))
        return launch(step, *arguments)

    engine.runner.launch = note
    return run_requests(engine, *requests), steps


def test_a_step_far_into_a_context_has_fewer_tokens_and_the_same_bits(long_folder):
    engine = new_engine(long_folder, max_num_batched_tokens=ROWS)
    outputs, steps = steps_of(engine, ask("long", PROMPT))
    assert [len(step) for step in steps[: HORIZON // ROWS]] == [ROWS] * (HORIZON // ROWS)
    assert max(map(sum, steps)) <= ROWS * HORIZON
    in_few_steps = run_requests(new_engine(long_folder, max_num_batched_tokens=CONTEXT), ask("long", PROMPT))
    assert output_bits(outputs["long"]) == output_bits(in_few_steps["long"])

    _, steps = steps_of(engine, *(ask(str(n), PROMPT + [n + 5] * 12) for n in range(30)))  # questions on a cached text
    assert max(map(sum, steps)) <= 1.25 * ROWS * HORIZON


class WarmingUpBackend(FakeAccelerator):
    def kv_room(self, warm_up):
        warm_up()
        return super().kv_room(warm_up)


def test_an_accelerator_allows_a_step_time_by_its_work(tiny_folder):
    engine = new_engine(tiny_folder, WarmingUpBackend(), max_num_batched_tokens=64, max_num_seqs=4)
    allowances = []
    for length in (2, 64):
        engine.runner.step_times.recent_batches.clear()
        engine.add_request(Request(str(length), list(range(length, 2 * length)), SamplingParams(max_tokens=1)))
        run_requests(engine)
        allowances.append(engine.runner.step_times.timeout_seconds())
    assert 0 < allowances[0] < allowances[1]


def stuck_rank(allowed_ticks=0, shares_device=False):
    """Returns a rank whose engine is in one step for ever, on a device that shows no headway within a step."""
    rank = Worker.__new__(Worker)
    times = SimpleNamespace(timeout_seconds=lambda: allowed_ticks * TICK)
    backend = SimpleNamespace(progress=lambda: 0)
    rank._runner = SimpleNamespace(backend=backend, model=SimpleNamespace(expert_store=None), step_times=times)
    rank._loop = SimpleNamespace(
        num_iterations=1, is_idle=False, stats=EngineStats(), is_blocked_by_encoder=shares_device
    )
    rank._server = SimpleNamespace(warnings=[], kv_store_stats=dict)
    rank._host_position, rank._last_progress = (0, 1), ()
    return rank


@pytest.mark.parametrize(
    ("state", "ticks"),
    [
        ({}, TIMEOUT_TICKS),
        ({"allowed_ticks": 5}, TIMEOUT_TICKS),
        ({"allowed_ticks": 90}, 90),
        ({"shares_device": True}, 150),
    ],
    ids=["plain", "short step", "long step", "behind the vision tower"],
)
def test_a_step_is_a_hang_only_after_the_timeout_and_its_allowance(monkeypatch, state, ticks):
    monkeypatch.setattr("shoal.actors.replica.worker.LOADING_TIMEOUT_SECONDS", 150 * TICK, raising=False)
    monkeypatch.setattr(worker_group, "Worker", lambda: stuck_rank(**state))
    monkeypatch.setattr(worker_group, "HEARTBEAT_SECONDS", TICK)

    async def supervise():
        settings = ModelSettings(model="m")
        object.__setattr__(settings, "rank_timeout", TIMEOUT_TICKS * TICK)  # below what an operator may set
        group = worker_group.WorkerGroup(settings, {}, pytest.fail)
        await group._refresh_stats(0)
        group._silent_ticks = [-(10**6)]  # it keeps answering
        group._run(group._check_health())
        return await group.failure

    assert asyncio.run(supervise()) == f"no rank has made headway for {ticks * TICK:g} s"


def test_a_rank_that_waits_for_a_compiler_makes_headway_until_that_freezes(tmp_path):
    async def changes_within(seconds):
        await rank.get_stats((0, 1))
        before = (await rank.get_stats((0, 1))).progress
        for _ in range(int(seconds * 10)):
            await asyncio.sleep(0.1)
            if (await rank.get_stats((0, 1))).progress != before:
                return True
        return False

    rank = stuck_rank()
    (tmp_path / "ptxas").symlink_to(sys.executable)
    with subprocess.Popen([tmp_path / "ptxas", "-S", "-c", "while True: pass"]) as compiler:
        try:
            assert asyncio.run(changes_within(30))
            compiler.send_signal(signal.SIGSTOP)
            os.waitpid(compiler.pid, os.WUNTRACED)
            assert not asyncio.run(changes_within(0.3))
        finally:
            compiler.kill()
