import dataclasses
import json
import sys

import numpy as np
import pytest

from shoal.configs.settings import build_model_settings
from shoal.engine.request import StepCounters
from shoal.ops.capacity.fleet_monitor import WorkSampleLog
from shoal.ops.capacity.stage import LatencySLO
from shoal.ops.cli.main import main
from shoal.ops.simulate import overhead
from shoal.ops.simulate.cost_model import ReplicaCostModel, StepCostCoefficients, StepCostFit, WorkSample, fit_cost
from shoal.ops.simulate.experts import SimulatedExperts, SimulatedMoEConfig
from shoal.ops.simulate.fleet import SimulatedNodeConfig
from shoal.ops.simulate.replica import SimulatedReplica
from shoal.ops.simulate.report import summarize
from shoal.ops.simulate.run import run_simulation
from shoal.ops.simulate.traffic import SimulatedRequest, TrafficPattern
from tests.support.harness.engines import new_engine
from tests.support.harness.local_fleet import make_request

MODEL = ReplicaCostModel(StepCostFit(StepCostCoefficients(0.01, 0.0005, 0.0002, 1e-6, 1e-8)), 16, 256, 100_000, True)
STEADY = TrafficPattern([1], 120, "poisson", 0, 1.5, 200, 100, 0, 1, 0, 0)
ALONE = SimulatedNodeConfig(1, 1, 10)
TARGET = LatencySLO(2, 0.1, 0.95)


def simulated(model=MODEL, node_config=ALONE, experts=None, settings=None, **traffic):
    settings = build_model_settings({"model": "m", "max_num_seqs": model.max_num_seqs} | (settings or {}))
    traffic = dataclasses.replace(STEADY, **traffic)
    return summarize(run_simulation(model, settings, node_config, traffic, TARGET, experts), traffic)


@pytest.mark.parametrize("capacity", [None, 1.5])
def test_a_fit_recovers_the_cost_and_a_nodes_capacity_from_noisy_samples(capacity):
    rng = np.random.default_rng(0)
    samples = []
    cost = MODEL.fit.cost
    for steps, rows, outputs, pages, keys, busy in rng.uniform(1, [40, 800, 400, 8000, 5e6, 3], (400, 6)):
        seconds = cost.seconds(steps, rows, outputs, 16 * pages, keys) * rng.normal(1, 0.02)
        samples.append(
            WorkSample(StepCounters(steps, rows, pages, seconds * max(1, busy / (capacity or 9)), outputs, keys), busy)
        )
    fit = fit_cost(samples, 16)
    assert dataclasses.astuple(fit.cost) == pytest.approx(dataclasses.astuple(cost), rel=0.15)
    assert 0.005 < fit.error < 0.03 and (fit.node_capacity or 9) == pytest.approx(capacity or 9, rel=0.05)
    assert fit_cost([WorkSample(StepCounters())] * 99 + samples[:5], 16) is None


def test_a_long_step_is_set_against_every_neighbour_that_it_had():
    def replica(name, waiting, running, steps):
        load = {"waiting": waiting, "running": running, "work": StepCounters(steps)._asdict()}
        return {"id": name, "ranks": [{"node": "far" if name == "c" else "near"}], **load}

    samples = WorkSampleLog()
    for a, b in [((1, 0, 0), (1, 0, 0)), ((1, 0, 0), (0, 1, 1)), ((1, 0, 0), (0, 0, 3)), ((0, 1, 7), (0, 0, 3))]:
        samples.record([replica("a", *a), replica("b", *b), replica("c", 1, 0, 0)])
    assert [(work.steps, busy) for work, busy in samples] == [(1, 2), (2, 2), (7, 1.5)]


def test_a_simulated_replica_does_the_work_that_the_real_engine_does(tiny_folder):
    lengths = [(150, 30), (20, 5), (70, 1), (33, 60), (90, 12), (10, 40)]
    engine = new_engine(tiny_folder, max_num_seqs=4, max_num_batched_tokens=64)
    for n, (prompt, output) in enumerate(lengths):
        engine.add_request(make_request([n] * prompt, output))
    while engine.has_work:
        engine.step()

    def counted(term):
        cost = StepCostCoefficients(*(float(name == term) for name in ("step", "row", "output", "context", "key")))
        replica = SimulatedReplica("", 0, ReplicaCostModel(StepCostFit(cost), 4, 64, 10_000, True), 0)
        now = 0
        for prompt, output in lengths:
            replica.add_request(SimulatedRequest(0, 0, prompt, output))
        while replica.num_sequences:
            replica.start_stride(now, 1)
            now = replica.stride_end_time
            replica.finish_stride()
        return now

    work = engine.stats().work
    assert [counted(term) for term in ("step", "row", "output")] == [work.steps, work.rows, work.outputs]
    assert counted("key") == pytest.approx(work.keys, rel=0.02)


def test_a_batch_size_of_one_gives_the_wait_that_queueing_theory_does():
    model = ReplicaCostModel(StepCostFit(StepCostCoefficients(0.01, 0, 0, 0, 0)), 1, 256, 1000, True)
    assert simulated(model, rate=[0.5], arrivals="constant")["latency_p95"] == pytest.approx(1, rel=0.01)
    traffic = dataclasses.replace(STEADY, rate=[0.6], seconds=20_000)
    times = run_simulation(model, build_model_settings({"model": "m"}), ALONE, traffic, TARGET).latencies["latency"]
    mean = np.mean([times.quantile(share) for share in np.arange(0.0005, 1, 0.001)])
    assert mean == pytest.approx(1 + 0.6 / (2 * (1 - 0.6)), rel=0.06)  # M/D/1


def test_replicas_that_share_a_node_share_its_speed_and_a_full_queue_refuses():
    flood = {"settings": {"replicas": 4, "max_queued_requests": 200}, "rate": [40], "seconds": 300}
    apart, shared = (simulated(node_config=SimulatedNodeConfig(4, capacity, 10), **flood) for capacity in (4, 2))
    assert shared["tokens_per_second"] == pytest.approx(apart["tokens_per_second"] / 2, rel=0.1)
    assert shared["refused"] > apart["refused"] > 0 and not apart["meets_target"]


def test_the_autoscaler_follows_a_day_for_less_than_a_fixed_fleet_and_frees_nodes():
    settings = {"replicas": 3, "max_replicas": 99, "scale_down_delay": 20}
    day = simulated(
        node_config=SimulatedNodeConfig(4, 4, 10), settings=settings, rate=[5, 5, 80, 5, 5], seconds=900, spread=0.5
    )
    assert day["meets_target"] and day["most_replicas"] > 20
    assert day["replica_hours"] < 0.55 * day["fixed_replica_hours"] and day["node_hours"] < 0.36 * day["replica_hours"]


def test_a_fleet_that_is_short_of_kv_preempts_and_settles():
    model = dataclasses.replace(MODEL, kv_tokens=12_000)
    traffic = {"rate": [25], "seconds": 900, "output_tokens": 1500, "spread": 0.5}
    fleet = simulated(model, settings={"replicas": 110, "max_replicas": 999, "scale_down_delay": 30}, **traffic)
    assert fleet["meets_target"] and fleet["most_replicas"] < 300 and fleet["starts"] < 200
    roomy, tight = (simulated(cost_model, rate=[0.4], seconds=900, output_tokens=3000) for cost_model in (MODEL, model))
    assert roomy["calls"] == tight["calls"] and roomy["tokens_per_second"] > 1.3 * tight["tokens_per_second"]


def test_a_large_fleet_still_routes_by_cache():
    model = dataclasses.replace(MODEL, kv_tokens=8000)
    traffic = {"rate": [60], "seconds": 200, "prefix_tokens": 800, "prefixes": 150, "prompt_tokens": 50}
    by_cache, in_turn = (
        simulated(model, settings={"replicas": 50, "routing": r}, **traffic) for r in ("cache", "round-robin")
    )
    assert by_cache["cached_share"] > 0.85 and in_turn["cached_share"] < 0.3


def test_moving_experts_shortens_the_steps():
    moved, left = (SimulatedExperts(SimulatedMoEConfig(32, 8, 8, 0.5), automatic, 0) for automatic in (True, False))
    faster, slower = (simulated(experts=experts, seconds=300)["tpot_p50"] for experts in (moved, left))
    assert moved.num_moved > 0 == left.num_moved and faster < 0.9 * slower


def test_the_real_router_and_reconciler_do_no_more_for_each_replica_in_a_larger_fleet():
    """In lines of Python, which do not vary as times do."""

    def count(frame, event, argument):
        nonlocal lines
        lines += 1
        return count

    lines = 0
    before = sys.gettrace()
    sys.settrace(count)
    try:
        small, large = (overhead.measure_overhead(size, 0, lambda: lines) for size in (40, 240))
    finally:
        sys.settrace(before)
    assert large.call < 1.2 * small.call and large.step < 1.2 * small.step
    assert (
        small.gateway < large.gateway < 7 * small.gateway and small.controller < large.controller < 7 * small.controller
    )


@pytest.fixture
def bench(tmp_path):
    def write(**changes):
        stages = [{"prompt_tokens": 200.4, "output_tokens": 100}]
        results = {"version": 1, "target": TARGET._asdict(), "stages": stages, "replica": dataclasses.asdict(MODEL)}
        (tmp_path / "bench.json").write_text(json.dumps(results | changes), "utf-8-sig")
        return str(tmp_path)

    return write


def test_the_command_says_that_it_is_simulated_and_writes_its_results(bench, tmp_path, capsys):
    flags = ["--rate", "1,9", "--seconds", "60", "--max-replicas", "4", "--experts", "8", "--expert-ranks", "2"]
    assert main(["simulate", bench(), *flags, "--output", str(tmp_path / "out")]) == 0
    results = json.loads((tmp_path / "out/simulation.json").read_text())
    assert (
        capsys.readouterr().out.startswith(f"Simulated: {results['calls']} requests") and 250 < results["calls"] < 350
    )
    assert (
        results["traffic"]["prompt_tokens"] == 200
        and results["own_cost"][-1]["replicas"] == results["most_replicas"] > 1
    )
    assert (tmp_path / "out/simulation.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "expected"), [("", [168, 32, 3]), ("--prompt-tokens 50", [50, 0, 1]), ("--prefix-tokens 0", [200, 0, 1])]
)
def test_requests_share_the_benchmarks_prefixes_unless_they_are_described(bench, tmp_path, flags, expected):
    folder = bench(prefix={"tokens": 32, "count": 3})
    assert main(["simulate", folder, "--rate", "1", "--seconds", "9", "--output", folder, *flags.split()]) == 0
    traffic = json.loads((tmp_path / "simulation.json").read_text())["traffic"]
    assert [traffic[name] for name in ("prompt_tokens", "prefix_tokens", "prefixes")] == expected


@pytest.mark.parametrize(
    ("changes", "flags", "cause"),
    [
        ({"replica": None}, "", "no cost model"),
        ({"version": 2}, "", "format version 2"),
        ({"stages": "none"}, "", "not the bench.json"),
        ({}, "--experts 10 --expert-ranks 4", "evenly"),
        ({}, "--prompt-tokens 200000", "does not fit"),
        ({}, "--replicas 0", "replicas cannot be"),
    ],
)
def test_what_cannot_be_simulated_is_refused(bench, changes, flags, cause, capsys):
    assert main(["simulate", bench(**changes), "--rate", "1", *flags.split()]) == 1
    assert cause in capsys.readouterr().err
