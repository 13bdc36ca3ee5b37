"""A benchmark's table, conclusion, JSON, CSV and plot."""

import csv
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from shoal.ops.capacity.options import BenchOptions
from shoal.ops.capacity.stage import BenchStageResult, LatencySLO, best_stage, replicas_needed
from shoal.ops.results import reporting_write_errors, write_results
from shoal.ops.simulate.cost_model import ReplicaCostModel


def describe_load(profile: str, level: float) -> str:
    return f"{level:g} at once" if profile == "concurrent" else f"{profile}, {level:.3g}/s"


def format_stage_table(stages: Sequence[BenchStageResult]) -> str:
    def times(median: float | None, tail: float | None) -> str:
        return f"{1000 * median:,.0f} / {1000 * tail:,.0f}" if median is not None and tail is not None else "-"

    heads = ["Load", "Calls", "Failed", "Calls/s", "Tokens/s", "TTFT p50/p95, ms", "TPOT p50/p95, ms", "Cached"]
    rows = [[*heads, "Replicas", "Within target"]]
    for s in stages:
        row = [describe_load(s.profile, s.level), str(s.calls), str(s.failed), f"{s.rate:.2f}"]
        row += [f"{s.tokens_per_second:,.0f}", times(s.ttft_p50, s.ttft_p95), times(s.tpot_p50, s.tpot_p95)]
        row += [f"{s.cached_share:.0%}", f"{s.replicas:.3g}"]
        rows.append([*row, f"{s.within_target:.0%}" + ", but falling behind" * s.backlog_grew])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def format_conclusion(stages: Sequence[BenchStageResult], target: LatencySLO, plan_rate: float | None) -> str:
    aim = f"{100 * target.share:g}% of calls within {target.ttft:g} s to the first token and {target.tpot:g} s between"
    if not (best := best_stage(stages)):
        return f"No stage met the target ({aim} tokens, and none failed)."
    lines = [f"The highest rate that met the target ({aim} tokens) is {best.rate:.2f} calls a second."]
    if all(stage.meets_target for stage in stages):
        lines.append("No stage missed it, so the fleet may take more.")
    lines.append(f"That is {best.rate / max(1, best.replicas):.2f} for each replica.")
    if plan_rate:
        lines[-1] += f" Replicas needed for {plan_rate:g} calls a second: {replicas_needed(plan_rate, best)}."
    return "\n".join(lines)


def write_report(
    folder: Path,
    model: str,
    stages: list[BenchStageResult],
    target: LatencySLO,
    plan: BenchOptions,
    replica: ReplicaCostModel | None,
) -> None:
    best, rows, plan_rate = best_stage(stages), list(map(dataclasses.asdict, stages)), plan.plan_rate
    results = {
        "model": model,
        "target": target._asdict(),
        "stages": rows,
        "prefix": _shared_prefix(plan, stages),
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
        _plot(stages, target, model, folder / "latency-and-throughput.png")


def _shared_prefix(plan: BenchOptions, stages: Sequence[BenchStageResult]) -> dict[str, int]:
    """For the simulator. Even a chat template's few cached tokens draw calls to the replicas that have them. A
    file's hits may be mere repeats, so they are not taken for a prefix."""
    if plan.prefix_tokens:
        return {"tokens": plan.prefix_tokens, "count": plan.prefixes}
    return {"tokens": 0 if plan.data else max(stage.cached_tokens for stage in stages), "count": 1}


def _plot(stages: Sequence[BenchStageResult], target: LatencySLO, model: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(model, parse_math=False)
    timed = sorted((stage for stage in stages if stage.ttft_p50 is not None), key=lambda stage: stage.rate)
    panels = (("ttft", "seconds to the first token", target.ttft), ("tpot", "seconds between tokens", target.tpot))
    for nth, (name, label, limit) in enumerate(panels, 1):
        axes = figure.add_subplot(1, 2, nth)
        for quantile in ("p50", "p95"):
            times = [getattr(stage, f"{name}_{quantile}") for stage in timed]
            axes.plot([stage.tokens_per_second for stage in timed], times, "o-", label=quantile)
        axes.axhline(limit, color="gray", linestyle="--", label="target")
        axes.set(xlabel="output tokens a second", ylabel=label, yscale="log", xlim=(0, None))
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=110)
