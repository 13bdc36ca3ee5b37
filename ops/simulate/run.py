"""One simulated run, from its first call until its last has ended."""

import itertools
from collections.abc import Callable

from shoal.actors.policies.expert_placement import REBALANCE_INTERVAL_SECONDS
from shoal.actors.protocol.control import HEARTBEAT_SECONDS
from shoal.configs.settings import ModelSettings
from shoal.ops.capacity.stage import LatencySLO
from shoal.ops.simulate.controller import SimulatedController
from shoal.ops.simulate.cost_model import ReplicaCostModel
from shoal.ops.simulate.experts import SimulatedExperts
from shoal.ops.simulate.fleet import SimulatedFleet, SimulatedNodeConfig
from shoal.ops.simulate.stats import SimulationStats, TimelinePoint
from shoal.ops.simulate.traffic import TrafficPattern

_MOMENTS = 720  # on the timeline


def run_simulation(
    model: ReplicaCostModel,
    settings: ModelSettings,
    site: SimulatedNodeConfig,
    traffic: TrafficPattern,
    target: LatencySLO,
    experts: SimulatedExperts | None = None,
    progress: Callable[[TimelinePoint], None] = lambda moment: None,
) -> SimulationStats:
    tally = SimulationStats(target)
    control = SimulatedController(fleet := SimulatedFleet(model, settings, site, traffic, tally), settings, site)
    coming, tokens = next(calls := traffic.generate_requests(), None), 0
    for tick in itertools.count():
        now = tick * HEARTBEAT_SECONDS
        while coming and coming.arrival_time <= now:
            fleet.run_until(coming.arrival_time)
            fleet.arrive(coming)
            coming = next(calls, None)
        fleet.run_until(now)
        if now >= traffic.seconds and not fleet.num_requests:
            break
        control.tick(now)
        if experts and tick % round(REBALANCE_INTERVAL_SECONDS / HEARTBEAT_SECONDS) == 0:
            before, tokens = tokens, tally.computed_tokens + tally.output_tokens
            fleet.slowdown = experts.advance(REBALANCE_INTERVAL_SECONDS, (tokens - before) / max(1, fleet.num_ready))
        if now < traffic.seconds:
            tally.replica_seconds += HEARTBEAT_SECONDS * len(fleet.replicas)
            tally.node_seconds += HEARTBEAT_SECONDS * len(fleet.nodes)
        tally.peak_replicas = max(tally.peak_replicas, control.target_replicas)
        if now >= len(tally.timeline) * traffic.seconds / _MOMENTS and now <= traffic.seconds:
            tally.timeline.append(
                TimelinePoint(now, tally.calls, tally.calls - tally.num_within_slo, len(fleet.replicas))
            )
            progress(tally.timeline[-1])
    tally.starts = control.num_starts
    return tally
