"""Reports a benchmark's results as a table and a conclusion, and as JSON, CSV and a plot."""

import csv
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from shoal.ops.capacity.options import BenchOptions
from shoal.ops.capacity.stage import BenchStageResult, LatencySLO, best_stage, replicas_needed
from shoal.ops.results import reporting_write_errors, write_results
from shoal.ops.simulate.cost_model import ReplicaCostModel
from shoal.ops.tables import format_table


def describe_load(profile: str, level: float) -> str:
    """Returns a stage's load in words, such as "8 at once" or "poisson, 2.5/s"."""
    return f"{level:g} at once" if profile == "concurrent" else f"{profile}, {level:.3g}/s"


def format_stage_table(stages: Sequence[BenchStageResult]) -> str:
    """Returns a table with one row for each stage."""
    headers = ["Load", "Requests", "Failed", "Requests/s", "Tokens/s", "TTFT p50/p95, ms", "TPOT p50/p95, ms"]
    headers += ["Cached", "Replicas", "Within target"]
    return format_table(headers, map(_stage_row, stages))


def _stage_row(stage: BenchStageResult) -> list[object]:
    within_target = f"{stage.within_target:.0%}"
    if stage.backlog_grew:
        within_target += ", but falling behind"
    return [
        describe_load(stage.profile, stage.level),
        stage.calls,
        stage.failed,
        f"{stage.rate:.2f}",
        f"{stage.tokens_per_second:,.0f}",
        _format_milliseconds(stage.ttft_p50, stage.ttft_p95),
        _format_milliseconds(stage.tpot_p50, stage.tpot_p95),
        f"{stage.cached_share:.0%}",
        f"{stage.replicas:.3g}",
        within_target,
    ]


def _format_milliseconds(p50_seconds: float | None, p95_seconds: float | None) -> str:
    if p50_seconds is None or p95_seconds is None:
        return "-"
    return f"{1000 * p50_seconds:,.0f} / {1000 * p95_seconds:,.0f}"


def format_conclusion(stages: Sequence[BenchStageResult], slo: LatencySLO, plan_rate: float | None) -> str:
    """Returns the highest rate that met the target in words, with the replicas that `plan_rate` would need."""
    slo_text = f"{100 * slo.share:g}% of requests within a TTFT of {slo.ttft:g} s and a TPOT of {slo.tpot:g} s"
    best = best_stage(stages)
    if not best:
        return f"No stage met the target ({slo_text}, and none failed)."
    lines = [f"The highest rate that met the target ({slo_text}) is {best.rate:.2f} requests a second."]
    if all(stage.meets_target for stage in stages):
        lines.append("No stage missed it, so the fleet may take more.")
    lines.append(f"That is {best.rate / max(1, best.replicas):.2f} for each replica.")
    if plan_rate:
        lines[-1] += f" Replicas needed for {plan_rate:g} requests a second: {replicas_needed(plan_rate, best)}."
    return "\n".join(lines)


def write_report(
    folder: Path,
    model: str,
    stages: list[BenchStageResult],
    slo: LatencySLO,
    options: BenchOptions,
    replica: ReplicaCostModel | None,
) -> None:
    """Writes bench.json (which `shoal simulate` reads), bench.csv and the plot to `folder`."""
    best = best_stage(stages)
    rows = list(map(dataclasses.asdict, stages))
    plan_rate = options.plan_rate
    results = {
        "model": model,
        "target": slo._asdict(),
        "stages": rows,
        "prefix": _shared_prefix(options, stages),
        "highest_rate": best and best.rate,
        "plan_rate": plan_rate,
        "replicas_needed": replicas_needed(plan_rate, best) if best and plan_rate else None,
        "replica": replica and dataclasses.asdict(replica),
    }
    write_results(folder / "bench.json", results)
    with reporting_write_errors(folder):
        with (folder / "bench.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
        _plot(stages, slo, model, folder / "latency-and-throughput.png")


def _shared_prefix(options: BenchOptions, stages: Sequence[BenchStageResult]) -> dict[str, int]:
    """Returns the length and number of the prefixes that the simulator's requests should share.

    Even a chat template's few cached tokens draw requests to the replicas that have them. Cache hits on a file's
    prompts may be mere repeats, so they do not count as a prefix.
    """
    if options.prefix_tokens:
        return {"tokens": options.prefix_tokens, "count": options.prefixes}
    return {"tokens": 0 if options.data else max(stage.cached_tokens for stage in stages), "count": 1}


def _plot(stages: Sequence[BenchStageResult], slo: LatencySLO, model: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(model, parse_math=False)
    timed = sorted((stage for stage in stages if stage.ttft_p50 is not None), key=lambda stage: stage.rate)
    panels = (("ttft", "seconds to the first token", slo.ttft), ("tpot", "seconds between tokens", slo.tpot))
    for position, (name, label, limit) in enumerate(panels, 1):
        axes = figure.add_subplot(1, 2, position)
        for quantile in ("p50", "p95"):
            times = [getattr(stage, f"{name}_{quantile}") for stage in timed]
            axes.plot([stage.tokens_per_second for stage in timed], times, "o-", label=quantile)
        axes.axhline(limit, color="gray", linestyle="--", label="target")
        axes.set(xlabel="output tokens a second", ylabel=label, yscale="log", xlim=(0, None))
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=110)
