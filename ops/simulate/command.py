"""Reads a benchmark's results and the flags, simulates, and reports."""

import dataclasses
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from shoal.configs.errors import StartupError
from shoal.configs.settings import model_settings
from shoal.ops.measure.stage import Target
from shoal.ops.results import FORMAT_VERSION, make_folder, need
from shoal.ops.simulate import own_cost, report
from shoal.ops.simulate.cost import FEWEST_WINDOWS, Count, ReplicaModel
from shoal.ops.simulate.experts import Experts, Mixture
from shoal.ops.simulate.fleet import Site
from shoal.ops.simulate.run import run
from shoal.ops.simulate.tally import Moment
from shoal.ops.simulate.traffic import Traffic
from shoal.ops.texts import read_text

_PROGRESS_SECONDS = 10

T = TypeVar("T")


class _Lengths(msgspec.Struct):
    prompt_tokens: float
    output_tokens: float


class _Prefix(msgspec.Struct, frozen=True):
    tokens: Annotated[int, msgspec.Meta(ge=0)] = 0
    count: Count = 1


class _Bench(msgspec.Struct):
    version: int
    target: dict[str, float]
    stages: list[_Lengths]
    replica: ReplicaModel | None
    prefix: _Prefix = _Prefix()


def simulate(flags: dict[str, Any], say: Callable[[str], None]) -> None:
    def take(kind: type[T]) -> T:
        return kind(**{field.name: flags.pop(field.name) for field in dataclasses.fields(kind)})  # type: ignore[arg-type]

    bench, model = _read(flags.pop("bench"))
    if output := flags.pop("output"):
        need("bench", "matplotlib")
    make_folder(output)
    flags |= {name: usual for name, usual in _usual_call(bench, flags).items() if flags[name] is None}
    if flags["per_node"] > 1 and not (flags["node_capacity"] or model.fit.node_capacity):
        say("a node's replicas are taken not to slow each other; if they share cores, give --node-capacity")
    flags["node_capacity"] = flags["node_capacity"] or model.fit.node_capacity or flags["per_node"]
    target = Target(*(flags.pop(f"slo_{name}") or bench.target[name] for name in Target._fields))
    traffic, site, mixture = take(Traffic), take(Site), take(Mixture)
    settings = model_settings({"model": "simulated", "max_num_seqs": model.max_num_seqs} | flags)
    model = dataclasses.replace(model, max_num_seqs=settings.max_num_seqs)
    _check(traffic, mixture, model)
    experts = Experts(mixture, settings.rebalance == "auto", traffic.seed) if mixture.experts else None
    told = time.monotonic()

    def progress(moment: Moment) -> None:
        nonlocal told
        if time.monotonic() - told > _PROGRESS_SECONDS:
            told = time.monotonic()
            say(f"{moment.seconds / traffic.seconds:.0%}: {moment.calls:,} calls, {moment.replicas} replicas")

    tally = run(model, settings, site, traffic, target, experts, progress)
    if not tally.calls:
        raise StartupError("no call arrived; raise --rate or --seconds")
    sizes = sorted({max(1, tally.most_replicas // part) for part in (10, 3, 1)})
    report.write_report(tally, traffic, experts, list(map(own_cost.measure, sizes)), output)


def _usual_call(bench: _Bench, flags: dict[str, Any]) -> dict[str, int]:
    prompt, output = (round(max(own)) for own in zip(*map(msgspec.structs.astuple, bench.stages), strict=True))
    prefix = bench.prefix.tokens if flags["prompt_tokens"] is None and flags["prefix_tokens"] is None else 0
    lengths = {"prompt_tokens": max(1, prompt - prefix), "output_tokens": max(1, output)}
    return lengths | {"prefix_tokens": prefix, "prefixes": bench.prefix.count if prefix else 1}


def _read(path: Path) -> tuple[_Bench, ReplicaModel]:
    path = path / "bench.json" if path.is_dir() else path
    try:
        content = msgspec.json.decode(read_text(path), type=dict)
        if (version := content.get("version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise StartupError(f"{path} has format version {version!r}; this release reads version {FORMAT_VERSION}")
        bench = msgspec.convert(content, _Bench)
        if bench.target.keys() != set(Target._fields) or not bench.stages:
            raise msgspec.ValidationError("it needs a target and a stage")
    except msgspec.MsgspecError as error:
        raise StartupError(f"{path} is not the bench.json of `shoal bench --output`: {error}") from None
    if not (bench.replica and bench.replica.fit.cost.seconds(1, 1, 1, 0, 0)):
        raise StartupError(
            f"{path} has no cost model. That takes the right to /admin/status, {FEWEST_WINDOWS // 2} s of load, and "
            "replicas with no pipeline and no data-parallel attention"
        )
    return bench, bench.replica


def _check(traffic: Traffic, mixture: Mixture, model: ReplicaModel) -> None:
    if (length := traffic.prefix_tokens + traffic.prompt_tokens + traffic.output_tokens) > model.kv_tokens:
        raise StartupError(f"a call of {length} tokens does not fit a replica's pool of {model.kv_tokens}")
    if traffic.prefixes > 1 and not traffic.prefix_tokens:
        raise StartupError("--prefixes needs --prefix-tokens")
    slots, ranks = mixture.experts + mixture.redundant_experts, mixture.expert_ranks
    if bool(slots) != (ranks > 1) or slots % ranks or slots > ranks * mixture.experts:
        raise StartupError(
            "--experts and --expert-ranks go together; the ranks must share the experts and --redundant-experts evenly"
        )
