"""A simulation's summary, JSON and plot."""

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


def write_report(
    tally: SimulationStats,
    traffic: TrafficPattern,
    experts: SimulatedExperts | None,
    costs: list[ControlOverhead],
    folder: Path | None,
) -> None:
    results = summarize(tally, traffic)
    if experts:
        results["experts"] = {"moved": experts.num_moved, "imbalance": statistics.fmean(experts.imbalances)}
    print(_describe(results, tally, costs))
    if folder:
        more = {"own_cost": list(map(asdict, costs)), "timeline": [moment._asdict() for moment in tally.timeline]}
        write_results(folder / "simulation.json", results | more)
        with reporting_write_errors(folder):
            _plot(tally, traffic, folder / "simulation.png")


def summarize(tally: SimulationStats, traffic: TrafficPattern) -> dict[str, Any]:
    return {
        "simulated": True,
        "traffic": asdict(traffic),
        "target": tally.target._asdict(),
        "calls": tally.calls,
        "refused": tally.refused,
        "within_target": tally.num_within_slo / tally.calls,
        "meets_target": tally.num_within_slo >= tally.target.share * tally.calls,
        "tokens_per_second": tally.output_tokens / max(tally.last_end - tally.first_end, traffic.seconds),
        **{f"{name}_p{n}": times.quantile(n / 100) for name, times in tally.latencies.items() for n in (50, 95)},
        "cached_share": 1 - tally.computed_tokens / tally.prompt_tokens,
        "most_replicas": tally.peak_replicas,
        "starts": tally.starts,
        "replica_hours": tally.replica_seconds / 3600,
        "fixed_replica_hours": tally.peak_replicas * traffic.seconds / 3600,
        "node_hours": tally.node_seconds / 3600,
    }


def _describe(own: dict[str, Any], tally: SimulationStats, costs: list[ControlOverhead]) -> str:
    def times(name: str) -> str:
        return f"{own[f'{name}_p50']:.3g} / {own[f'{name}_p95']:.3g} s"

    target, hours, fixed = tally.target, own["replica_hours"], own["fixed_replica_hours"]
    lines = [
        f"Simulated: {tally.calls:,} calls, of which {tally.refused:,} were refused by --max-queued-requests.",
        f"The target is {'met' if own['meets_target'] else 'missed'}: {own['within_target']:.2%} of calls were within "
        f"{target.ttft:g} s to the first token and {target.tpot:g} s between tokens, "
        f"and {100 * target.share:g}% must be.",
        f"p50 / p95: first token {times('ttft')}, between tokens {times('tpot')}, whole call {times('latency')}.",
        f"{own['tokens_per_second']:,.0f} output tokens a second; {own['cached_share']:.0%} of prompt tokens cached.",
        f"Up to {tally.peak_replicas:,} replicas, with {tally.starts:,} starts: {hours:,.1f} replica-hours, "
        f"{hours / (fixed or 1):.0%} of a fixed fleet's {fixed:,.1f}; {own['node_hours']:,.1f} node-hours.",
    ]
    if experts := own.get("experts"):
        lines.append(f"Experts: mean imbalance {experts['imbalance']:.2f}, after {experts['moved']:,} moves.")
    lines += [
        "",
        "Own cost, measured on this machine:",
        "Replicas  Routing a call  Hearing a step  Gateway  Controller",
    ]
    for cost in costs:
        cells = f"{1e6 * cost.call:11.0f} µs  {1e6 * cost.step:11.0f} µs  {cost.gateway:7.2%}  {cost.controller:10.2%}"
        lines.append(f"{cost.replicas:8,}  {cells}")
    return "\n".join([*lines, "The last two are upkeep, as shares of a core."])


def _plot(tally: SimulationStats, traffic: TrafficPattern, path: Path) -> None:
    from matplotlib.figure import Figure

    seconds, calls, missed, replicas = np.array(tally.timeline, np.float64).T
    figure, hours = Figure(figsize=(10, 6), layout="constrained"), seconds / 3600
    curves = {
        "calls a second": traffic.rates(seconds),
        "replicas": replicas,
        "% that missed the target": 100 * np.diff(missed, prepend=0) / np.maximum(1, np.diff(calls, prepend=0)),
    }
    for axes, (label, values) in zip(figure.subplots(3, sharex=True), curves.items(), strict=True):
        axes.plot(hours, values)
        axes.set(ylabel=label, ylim=(0, None))
        axes.grid(alpha=0.3)
    figure.suptitle("Simulated")
    figure.supxlabel("hours")
    figure.savefig(path, dpi=110)
