"""Reports a simulation as a printed summary, as JSON and as a plot."""

import statistics
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from shoal.ops.results import reporting_write_errors, write_results
from shoal.ops.simulate.experts import SimulatedExperts
from shoal.ops.simulate.overhead import ControlOverhead
from shoal.ops.simulate.stats import SimulationStats
from shoal.ops.simulate.traffic import TrafficPattern
from shoal.ops.tables import format_table


def write_report(
    stats: SimulationStats,
    traffic: TrafficPattern,
    experts: SimulatedExperts | None,
    overheads: list[ControlOverhead],
    folder: Path | None,
) -> None:
    """Prints the summary, and writes simulation.json and the plot to `folder` if one is given."""
    results = summarize(stats, traffic)
    if experts:
        results["experts"] = {"moved": experts.num_moved, "imbalance": statistics.fmean(experts.imbalances)}
    print(_format_summary(results, stats, overheads))
    if folder:
        details = {"own_cost": list(map(asdict, overheads)), "timeline": [point._asdict() for point in stats.timeline]}
        write_results(folder / "simulation.json", results | details)
        with reporting_write_errors(folder):
            _plot(stats, traffic, folder / "simulation.png")


def summarize(stats: SimulationStats, traffic: TrafficPattern) -> dict[str, Any]:
    """Returns the run's figures under their names in simulation.json.

    `fixed_replica_hours` is for a fixed fleet of the largest size that the autoscaler asked for.
    """
    return {
        "simulated": True,
        "traffic": asdict(traffic),
        "target": stats.target._asdict(),
        "calls": stats.calls,
        "refused": stats.refused,
        "within_target": stats.num_within_slo / stats.calls,
        "meets_target": stats.num_within_slo >= stats.target.share * stats.calls,
        "tokens_per_second": stats.output_tokens / max(stats.last_end - stats.first_end, traffic.seconds),
        **{f"{name}_p{n}": times.quantile(n / 100) for name, times in stats.latencies.items() for n in (50, 95)},
        "cached_share": 1 - stats.computed_tokens / stats.prompt_tokens,
        "most_replicas": stats.peak_replicas,
        "starts": stats.starts,
        "replica_hours": stats.replica_seconds / 3600,
        "fixed_replica_hours": stats.peak_replicas * traffic.seconds / 3600,
        "node_hours": stats.node_seconds / 3600,
    }


def _format_summary(results: dict[str, Any], stats: SimulationStats, overheads: list[ControlOverhead]) -> str:
    def times(name: str) -> str:
        return f"{results[f'{name}_p50']:.3g} / {results[f'{name}_p95']:.3g} s"

    slo = stats.target
    hours = results["replica_hours"]
    fixed = results["fixed_replica_hours"]
    verdict = "met" if results["meets_target"] else "missed"
    lines = [
        f"Simulated: {stats.calls:,} requests, of which {stats.refused:,} were refused by --max-queued-requests.",
        f"The target is {verdict}: {results['within_target']:.2%} of requests were within "
        f"a TTFT of {slo.ttft:g} s and a TPOT of {slo.tpot:g} s, and {100 * slo.share:g}% must be.",
        f"p50 / p95: TTFT {times('ttft')}, TPOT {times('tpot')}, whole request {times('latency')}.",
        f"{results['tokens_per_second']:,.0f} output tokens a second; "
        f"{results['cached_share']:.0%} of prompt tokens cached.",
        f"Up to {stats.peak_replicas:,} replicas, with {stats.starts:,} starts: {hours:,.1f} replica-hours, "
        f"{hours / (fixed or 1):.0%} of a fixed fleet's {fixed:,.1f}; {results['node_hours']:,.1f} node-hours.",
    ]
    if experts := results.get("experts"):
        lines.append(f"Experts: mean imbalance {experts['imbalance']:.2f}, after {experts['moved']:,} moves.")
    lines += ["", "Control-plane CPU time, measured on this machine:", _format_overhead_table(overheads)]
    lines.append("The last two columns are upkeep, as shares of a core.")
    return "\n".join(lines)


def _format_overhead_table(overheads: list[ControlOverhead]) -> str:
    rows = []
    for cost in overheads:
        times = [f"{1e6 * cost.call:.0f} µs", f"{1e6 * cost.step:.0f} µs"]
        rows.append([f"{cost.replicas:,}", *times, f"{cost.gateway:.2%}", f"{cost.controller:.2%}"])
    headers = ["Replicas", "Routing a request", "Processing a step", "Gateway", "Controller"]
    return format_table(headers, rows, align="right")


def _plot(stats: SimulationStats, traffic: TrafficPattern, path: Path) -> None:
    from matplotlib.figure import Figure

    seconds, ended, missed, replicas = np.array(stats.timeline, np.float64).T
    figure = Figure(figsize=(10, 6), layout="constrained")
    hours = seconds / 3600
    curves = {
        "requests a second": traffic.rates(seconds),
        "replicas": replicas,
        "% that missed the target": 100 * np.diff(missed, prepend=0) / np.maximum(1, np.diff(ended, prepend=0)),
    }
    for axes, (label, values) in zip(figure.subplots(3, sharex=True), curves.items(), strict=True):
        axes.plot(hours, values)
        axes.set(ylabel=label, ylim=(0, None))
        axes.grid(alpha=0.3)
    figure.suptitle("Simulated")
    figure.supxlabel("hours")
    figure.savefig(path, dpi=110)
