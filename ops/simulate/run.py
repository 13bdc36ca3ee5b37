"""Runs one simulation, from the first request's arrival until the last request has ended."""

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

_TIMELINE_POINTS = 720


def run_simulation(
    model: ReplicaCostModel,
    settings: ModelSettings,
    node_config: SimulatedNodeConfig,
    traffic: TrafficPattern,
    slo: LatencySLO,
    experts: SimulatedExperts | None = None,
    progress: Callable[[TimelinePoint], None] = lambda point: None,
) -> SimulationStats:
    """Plays the traffic against a simulated fleet, one heartbeat at a time, and returns the statistics.

    `progress` is called with each new point of the timeline.
    """
    stats = SimulationStats(slo)
    fleet = SimulatedFleet(model, settings, node_config, traffic, stats)
    controller = SimulatedController(fleet, settings, node_config)
    requests = traffic.generate_requests()
    next_request = next(requests, None)
    total_tokens = 0
    for tick in itertools.count():
        now = tick * HEARTBEAT_SECONDS
        while next_request and next_request.arrival_time <= now:
            fleet.run_until(next_request.arrival_time)
            fleet.arrive(next_request)
            next_request = next(requests, None)
        fleet.run_until(now)
        if now >= traffic.seconds and not fleet.num_requests:
            break
        controller.tick(now)
        if experts and tick % round(REBALANCE_INTERVAL_SECONDS / HEARTBEAT_SECONDS) == 0:
            new_tokens = stats.computed_tokens + stats.output_tokens - total_tokens
            total_tokens += new_tokens
            fleet.slowdown = experts.advance(REBALANCE_INTERVAL_SECONDS, new_tokens / max(1, fleet.num_ready))
        if now < traffic.seconds:
            stats.replica_seconds += HEARTBEAT_SECONDS * len(fleet.replicas)
            stats.node_seconds += HEARTBEAT_SECONDS * len(fleet.nodes)
        stats.peak_replicas = max(stats.peak_replicas, controller.target_replicas)
        if now >= len(stats.timeline) * traffic.seconds / _TIMELINE_POINTS and now <= traffic.seconds:
            point = TimelinePoint(now, stats.calls, stats.calls - stats.num_within_slo, len(fleet.replicas))
            stats.timeline.append(point)
            progress(point)
    stats.starts = controller.num_starts
    return stats
