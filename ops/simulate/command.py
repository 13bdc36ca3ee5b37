"""Runs `shoal simulate`: reads a benchmark's results and the flags, simulates, and reports."""

import dataclasses
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from shoal.configs.errors import StartupError
from shoal.configs.settings import build_model_settings
from shoal.ops.capacity.stage import LatencySLO
from shoal.ops.results import RESULTS_FORMAT_VERSION, make_output_folder, require_extra
from shoal.ops.simulate import overhead, report
from shoal.ops.simulate.cost_model import MIN_WORK_SAMPLES, PositiveCount, ReplicaCostModel
from shoal.ops.simulate.experts import SimulatedExperts, SimulatedMoEConfig
from shoal.ops.simulate.fleet import SimulatedNodeConfig
from shoal.ops.simulate.run import run_simulation
from shoal.ops.simulate.stats import TimelinePoint
from shoal.ops.simulate.traffic import TrafficPattern
from shoal.ops.text_files import read_text_file

_PROGRESS_SECONDS = 10

T = TypeVar("T")


class _BenchStageLengths(msgspec.Struct):
    """The mean request lengths of one stage in bench.json."""

    prompt_tokens: float
    output_tokens: float


class _BenchPrefix(msgspec.Struct, frozen=True):
    """The length and number of the shared prefixes in bench.json."""

    tokens: Annotated[int, msgspec.Meta(ge=0)] = 0
    count: PositiveCount = 1


class _BenchResultsFile(msgspec.Struct):
    """The parts of bench.json that the simulator reads."""

    version: int
    target: dict[str, float]
    stages: list[_BenchStageLengths]
    replica: ReplicaCostModel | None
    prefix: _BenchPrefix = _BenchPrefix()


def simulate(flags: dict[str, Any], print_message: Callable[[str], None]) -> None:
    """Runs the simulation that the flags describe, and reports it. This consumes `flags`."""
    bench, cost_model = _read_bench_results(flags.pop("bench"))
    output = flags.pop("output")
    if output:
        require_extra("bench", "matplotlib")
    make_output_folder(output)
    flags |= {name: default for name, default in _default_request_shape(bench, flags).items() if flags[name] is None}
    if flags["per_node"] > 1 and not (flags["node_capacity"] or cost_model.fit.node_capacity):
        print_message("a node's replicas are assumed not to slow each other; if they share cores, give --node-capacity")
    flags["node_capacity"] = flags["node_capacity"] or cost_model.fit.node_capacity or flags["per_node"]
    slo = LatencySLO(*(flags.pop(f"slo_{name}") or bench.target[name] for name in LatencySLO._fields))
    traffic = _pop_dataclass(flags, TrafficPattern)
    node_config = _pop_dataclass(flags, SimulatedNodeConfig)
    moe_config = _pop_dataclass(flags, SimulatedMoEConfig)
    settings = build_model_settings({"model": "simulated", "max_num_seqs": cost_model.max_num_seqs} | flags)
    cost_model = dataclasses.replace(cost_model, max_num_seqs=settings.max_num_seqs)
    _check_options(traffic, moe_config, cost_model)
    experts = SimulatedExperts(moe_config, settings.rebalance == "auto", traffic.seed) if moe_config.experts else None
    last_progress_time = time.monotonic()

    def progress(point: TimelinePoint) -> None:
        nonlocal last_progress_time
        if time.monotonic() - last_progress_time > _PROGRESS_SECONDS:
            last_progress_time = time.monotonic()
            print_message(f"{point.seconds / traffic.seconds:.0%}: {point.calls:,} requests, {point.replicas} replicas")

    stats = run_simulation(cost_model, settings, node_config, traffic, slo, experts, progress)
    if not stats.calls:
        raise StartupError("no request arrived; raise --rate or --seconds")
    sizes = sorted({max(1, stats.peak_replicas // divisor) for divisor in (10, 3, 1)})
    report.write_report(stats, traffic, experts, list(map(overhead.measure_overhead, sizes)), output)


def _pop_dataclass(flags: dict[str, Any], cls: type[T]) -> T:
    """Builds a dataclass from the flags that are named like its fields, and removes those from `flags`."""
    return cls(**{field.name: flags.pop(field.name) for field in dataclasses.fields(cls)})  # type: ignore[arg-type]


def _default_request_shape(bench: _BenchResultsFile, flags: dict[str, Any]) -> dict[str, int]:
    """Returns the benchmark's request lengths and prefixes, as defaults for the traffic flags.

    The benchmark's prefix applies only if neither --prompt-tokens nor --prefix-tokens is given.
    """
    prompt, output = (round(max(lengths)) for lengths in zip(*map(msgspec.structs.astuple, bench.stages), strict=True))
    prefix = bench.prefix.tokens if flags["prompt_tokens"] is None and flags["prefix_tokens"] is None else 0
    lengths = {"prompt_tokens": max(1, prompt - prefix), "output_tokens": max(1, output)}
    return lengths | {"prefix_tokens": prefix, "prefixes": bench.prefix.count if prefix else 1}


def _read_bench_results(path: Path) -> tuple[_BenchResultsFile, ReplicaCostModel]:
    """Reads bench.json, given the file or its folder. Raises StartupError if it has no cost model."""
    path = path / "bench.json" if path.is_dir() else path
    try:
        content = msgspec.json.decode(read_text_file(path), type=dict)
        version = content.get("version", RESULTS_FORMAT_VERSION)
        if version != RESULTS_FORMAT_VERSION:
            raise StartupError(
                f"{path} has format version {version!r}; this release reads version {RESULTS_FORMAT_VERSION}"
            )
        bench = msgspec.convert(content, _BenchResultsFile)
        if bench.target.keys() != set(LatencySLO._fields) or not bench.stages:
            raise msgspec.ValidationError("it needs a target and a stage")
    except msgspec.MsgspecError as error:
        raise StartupError(f"{path} is not the bench.json of `shoal bench --output`: {error}") from None
    if not (bench.replica and bench.replica.fit.cost.seconds(1, 1, 1, 0, 0)):
        raise StartupError(
            f"{path} has no cost model. Fitting one needs access to /admin/status, {MIN_WORK_SAMPLES // 2} s of "
            "load, and replicas with no pipeline and no data-parallel attention"
        )
    return bench, bench.replica


def _check_options(traffic: TrafficPattern, moe_config: SimulatedMoEConfig, cost_model: ReplicaCostModel) -> None:
    length = traffic.prefix_tokens + traffic.prompt_tokens + traffic.output_tokens
    if length > cost_model.kv_tokens:
        raise StartupError(f"a request of {length} tokens does not fit a replica's KV cache of {cost_model.kv_tokens}")
    if traffic.prefixes > 1 and not traffic.prefix_tokens:
        raise StartupError("--prefixes needs --prefix-tokens")
    slots = moe_config.experts + moe_config.redundant_experts
    ranks = moe_config.expert_ranks
    if bool(slots) != (ranks > 1) or slots % ranks or slots > ranks * moe_config.experts:
        raise StartupError(
            "--experts and --expert-ranks go together; the ranks must share the experts and --redundant-experts evenly"
        )
