"""Reads a benchmark's results and the flags, simulates, and reports."""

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
    prompt_tokens: float
    output_tokens: float


class _BenchPrefix(msgspec.Struct, frozen=True):
    tokens: Annotated[int, msgspec.Meta(ge=0)] = 0
    count: PositiveCount = 1


class _BenchResultsFile(msgspec.Struct):
    version: int
    target: dict[str, float]
    stages: list[_BenchStageLengths]
    replica: ReplicaCostModel | None
    prefix: _BenchPrefix = _BenchPrefix()


def simulate(flags: dict[str, Any], say: Callable[[str], None]) -> None:
    def take(kind: type[T]) -> T:
        return kind(**{field.name: flags.pop(field.name) for field in dataclasses.fields(kind)})  # type: ignore[arg-type]

    bench, model = _read(flags.pop("bench"))
    if output := flags.pop("output"):
        require_extra("bench", "matplotlib")
    make_output_folder(output)
    flags |= {name: usual for name, usual in _usual_call(bench, flags).items() if flags[name] is None}
    if flags["per_node"] > 1 and not (flags["node_capacity"] or model.fit.node_capacity):
        say("a node's replicas are taken not to slow each other; if they share cores, give --node-capacity")
    flags["node_capacity"] = flags["node_capacity"] or model.fit.node_capacity or flags["per_node"]
    target = LatencySLO(*(flags.pop(f"slo_{name}") or bench.target[name] for name in LatencySLO._fields))
    traffic, site, mixture = take(TrafficPattern), take(SimulatedNodeConfig), take(SimulatedMoEConfig)
    settings = build_model_settings({"model": "simulated", "max_num_seqs": model.max_num_seqs} | flags)
    model = dataclasses.replace(model, max_num_seqs=settings.max_num_seqs)
    _check(traffic, mixture, model)
    experts = SimulatedExperts(mixture, settings.rebalance == "auto", traffic.seed) if mixture.experts else None
    told = time.monotonic()

    def progress(moment: TimelinePoint) -> None:
        nonlocal told
        if time.monotonic() - told > _PROGRESS_SECONDS:
            told = time.monotonic()
            say(f"{moment.seconds / traffic.seconds:.0%}: {moment.calls:,} calls, {moment.replicas} replicas")

    tally = run_simulation(model, settings, site, traffic, target, experts, progress)
    if not tally.calls:
        raise StartupError("no call arrived; raise --rate or --seconds")
    sizes = sorted({max(1, tally.peak_replicas // part) for part in (10, 3, 1)})
    report.write_report(tally, traffic, experts, list(map(overhead.measure_overhead, sizes)), output)


def _usual_call(bench: _BenchResultsFile, flags: dict[str, Any]) -> dict[str, int]:
    prompt, output = (round(max(own)) for own in zip(*map(msgspec.structs.astuple, bench.stages), strict=True))
    prefix = bench.prefix.tokens if flags["prompt_tokens"] is None and flags["prefix_tokens"] is None else 0
    lengths = {"prompt_tokens": max(1, prompt - prefix), "output_tokens": max(1, output)}
    return lengths | {"prefix_tokens": prefix, "prefixes": bench.prefix.count if prefix else 1}


def _read(path: Path) -> tuple[_BenchResultsFile, ReplicaCostModel]:
    path = path / "bench.json" if path.is_dir() else path
    try:
        content = msgspec.json.decode(read_text_file(path), type=dict)
        if (version := content.get("version", RESULTS_FORMAT_VERSION)) != RESULTS_FORMAT_VERSION:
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
            f"{path} has no cost model. That takes the right to /admin/status, {MIN_WORK_SAMPLES // 2} s of load, and "
            "replicas with no pipeline and no data-parallel attention"
        )
    return bench, bench.replica


def _check(traffic: TrafficPattern, mixture: SimulatedMoEConfig, model: ReplicaCostModel) -> None:
    if (length := traffic.prefix_tokens + traffic.prompt_tokens + traffic.output_tokens) > model.kv_tokens:
        raise StartupError(f"a call of {length} tokens does not fit a replica's pool of {model.kv_tokens}")
    if traffic.prefixes > 1 and not traffic.prefix_tokens:
        raise StartupError("--prefixes needs --prefix-tokens")
    slots, ranks = mixture.experts + mixture.redundant_experts, mixture.expert_ranks
    if bool(slots) != (ranks > 1) or slots % ranks or slots > ranks * mixture.experts:
        raise StartupError(
            "--experts and --expert-ranks go together; the ranks must share the experts and --redundant-experts evenly"
        )
