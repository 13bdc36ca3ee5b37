"""One simulated run, from its first call until its last has ended."""

import itertools
from collections.abc import Callable

from shoal.actors.messages import HEARTBEAT_SECONDS
from shoal.actors.policies.placement import LOOK_SECONDS
from shoal.configs.settings import ModelSettings
from shoal.ops.measure.stage import Target
from shoal.ops.simulate.control import Control
from shoal.ops.simulate.cost import ReplicaModel
from shoal.ops.simulate.experts import Experts
from shoal.ops.simulate.fleet import Fleet, Site
from shoal.ops.simulate.tally import Moment, Tally
from shoal.ops.simulate.traffic import Traffic

_MOMENTS = 720  # on the timeline


def run(
    model: ReplicaModel,
    settings: ModelSettings,
    site: Site,
    traffic: Traffic,
    target: Target,
    experts: Experts | None = None,
    progress: Callable[[Moment], None] = lambda moment: None,
) -> Tally:
    tally = Tally(target)
    control = Control(fleet := Fleet(model, settings, site, traffic, tally), settings, site)
    coming, tokens = next(calls := traffic.calls(), None), 0
    for tick in itertools.count():
        now = tick * HEARTBEAT_SECONDS
        while coming and coming.arrived <= now:
            fleet.run_until(coming.arrived)
            fleet.arrive(coming)
            coming = next(calls, None)
        fleet.run_until(now)
        if now >= traffic.seconds and not fleet.calls:
            break
        control.tick(now)
        if experts and tick % round(LOOK_SECONDS / HEARTBEAT_SECONDS) == 0:
            before, tokens = tokens, tally.computed_tokens + tally.output_tokens
            fleet.slowness = experts.look(LOOK_SECONDS, (tokens - before) / max(1, fleet.ready))
        if now < traffic.seconds:
            tally.replica_seconds += HEARTBEAT_SECONDS * len(fleet.replicas)
            tally.node_seconds += HEARTBEAT_SECONDS * len(fleet.nodes)
        tally.most_replicas = max(tally.most_replicas, control.size)
        if now >= len(tally.moments) * traffic.seconds / _MOMENTS and now <= traffic.seconds:
            tally.moments.append(Moment(now, tally.calls, tally.calls - tally.within, len(fleet.replicas)))
            progress(tally.moments[-1])
    tally.starts = control.starts
    return tally
