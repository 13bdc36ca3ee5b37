"""Measures the CPU time that routing and control take in a fleet of a given size.

This is measured, not simulated: it runs a gateway's real router and the controller's real reconciler, on replicas that
only send messages. It leaves out Ray, sockets, expert balancers, and answering /metrics and /admin/status. A test
checks that the lines of Python that run for each replica do not grow with the fleet.

These are medians of three on Zen 3, for a fleet of steady size with eight streams on each replica. Upkeep and the
controller are shares of a core. On a Zen 5 host, twice as much has been seen.

    Replicas  Routing a request  Handling a step  Gateway upkeep  Controller
         100             273 µs            58 µs           0.06%       0.66%
         333             296 µs            70 µs           0.19%        2.1%
       1,000             309 µs            74 µs           0.51%        6.4%
"""

import itertools
import random
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shoal.actors.controller.reconciler import Reconciler
from shoal.actors.controller.serve import AppStatus, ClusterNode, ClusterSnapshot, ReplicaID
from shoal.actors.controller.state.store import FleetState
from shoal.actors.controller.target_state import TargetState, short_hash
from shoal.actors.gateway.accounts import TenantAccount
from shoal.actors.gateway.routing.engine_client import EngineClient
from shoal.actors.gateway.routing.router import Router
from shoal.actors.gateway.telemetry.metrics import GatewayMetrics, RouterMeter
from shoal.actors.protocol import engine_messages
from shoal.actors.protocol.connection import Address
from shoal.actors.protocol.control import HEARTBEAT_SECONDS, GatewayHeartbeat, Heartbeat, ModelDemand, RankInfo
from shoal.configs.settings import build_model_settings
from shoal.engine.request import EngineStats, Request, StepCounters, TokenOutput

STREAMS_PER_REPLICA = 8
PROMPT_TOKENS = 256
REPLICAS_PER_NODE = 8
_ENGINE_INFO = engine_messages.EngineInfo(Address("", 0, b""), b"", 16, 4 * STREAMS_PER_REPLICA, 512)

CpuClock = Callable[[], float]


@dataclass(frozen=True)
class ControlOverhead:
    """The CPU seconds that the control plane spends, as simulation.json stores them."""

    replicas: int
    call: float  # per request, to hash its prompt and route it
    step: float  # per replica step, to process its outputs
    gateway: float  # upkeep per second, whatever the traffic
    controller: float  # upkeep per second


def measure_overhead(replicas: int, num_requests: int = 4000, clock: CpuClock = time.process_time) -> ControlOverhead:
    """Measures the overhead over about `num_requests` requests, and as many heartbeats."""
    rounds = max(4, num_requests // replicas)
    return ControlOverhead(
        replicas, *_measure_gateway(replicas, rounds, clock), _measure_controller(replicas, rounds, clock)
    )


class _NullConnection:
    """A connection to an engine that drops every message."""

    def send(self, message: object) -> None:
        pass


def _measure_gateway(replicas: int, rounds: int, clock: CpuClock) -> tuple[float, float, float]:
    """Returns the median seconds to route a request, to process a replica's step, and for a second's upkeep.

    In each round, every replica's oldest request ends, and as many new ones arrive.
    """
    settings = build_model_settings({"model": "m", "max_queued_requests": 2 * STREAMS_PER_REPLICA * replicas})
    router = Router(settings, RouterMeter(GatewayMetrics(["m"]), "m"), lambda replica: None)
    account = TenantAccount()
    connection: Any = _NullConnection()
    router.add_engines(
        [EngineClient(Heartbeat(str(n), "m", (), engines=(_ENGINE_INFO,)), 0, connection) for n in range(replicas)]
    )
    rng = random.Random(0)
    names = map(str, itertools.count())
    prefixes = [rng.choices(range(30_000), k=PROMPT_TOKENS // 2) for _ in range(replicas)]

    def step_outputs(engine: EngineClient) -> engine_messages.EngineOutputs:
        ids = [stream.wire_id(name) for stream in engine.streams for name in stream.unfinished]
        outputs = [
            TokenOutput(name, 1, finish_reason="length" if n == 0 and len(ids) >= STREAMS_PER_REPLICA else None)
            for n, name in enumerate(ids)
        ]
        cached = {
            key: True for stream in engine.prefill_tokens_by_stream for key in stream.short_page_keys(_ENGINE_INFO)
        }
        return engine_messages.EngineOutputs(outputs, cached, engine_messages.OtherGatewaysLoad(), 0, b"", b"")

    timings = deque[tuple[float, float, float]](maxlen=rounds)
    open_requests = 0
    for _ in range(STREAMS_PER_REPLICA + rounds):
        count = min(replicas, (STREAMS_PER_REPLICA + 1) * replicas - open_requests)
        prompts = [rng.choice(prefixes) + rng.choices(range(30_000), k=PROMPT_TOKENS // 2) for _ in range(count)]
        start = clock()
        for prompt in prompts:
            router.submit([Request(next(names), prompt)], account)
        routing_seconds = clock() - start
        messages = [(engine, step_outputs(engine)) for engine in router.engines]
        start = clock()
        for engine, message in messages:
            engine.silent_ticks = 0
            router.on_outputs(engine, message)
        outputs_end = clock()
        router.tick()
        tick_end = clock()
        open_requests = router.collect_demand().num_calls
        upkeep = (tick_end - outputs_end) / engine_messages.KEEPALIVE_SECONDS + (clock() - tick_end) / HEARTBEAT_SECONDS
        timings.append((routing_seconds / max(1, count), (outputs_end - start) / replicas, upkeep))
    request_seconds, step_seconds, upkeep = (sorted(column)[len(column) // 2] for column in zip(*timings, strict=True))
    return request_seconds, step_seconds, upkeep


def _measure_controller(replicas: int, rounds: int, clock: CpuClock) -> float:
    """Returns the controller's median CPU seconds per second.

    In each round, it takes a cluster snapshot and every replica's heartbeat, checks health, and reconciles.
    """
    settings = build_model_settings({"model": "m", "replicas": replicas, "max_replicas": replicas})
    target = TargetState.from_settings(settings).with_resource_plan((settings, {"memory": 1}))
    reconciler = Reconciler(FleetState(models={"m": target}), lambda text, failure: None)
    nodes = [
        ClusterNode(str(n), str(n), {"memory": REPLICAS_PER_NODE}) for n in range(replicas // REPLICAS_PER_NODE + 1)
    ]
    app_statuses = {
        ReplicaID(short_hash("m"), target.revision, str(n)): AppStatus("RUNNING", "", True) for n in range(replicas)
    }
    demand = {"m": ModelDemand(STREAMS_PER_REPLICA * replicas, STREAMS_PER_REPLICA * replicas)}
    timings = []
    for round_index in range(rounds):
        counters = StepCounters().plus(StepCounters(10, 80, 1000, HEARTBEAT_SECONDS), round_index)
        stats = EngineStats(STREAMS_PER_REPLICA, 0, 0.5, 1000, 16, 0, counters)
        ranks = (RankInfo(node.address, node.id, 0) for node in nodes for _ in range(REPLICAS_PER_NODE))
        heartbeats = [
            Heartbeat(replica_id.id, "m", (next(ranks),), "ready", stats=stats) for replica_id in app_statuses
        ]
        start = clock()
        now = round_index * HEARTBEAT_SECONDS
        reconciler.on_cluster_snapshot(ClusterSnapshot("RUNNING", app_statuses, nodes), now)
        for heartbeat in heartbeats:
            reconciler.on_heartbeat(reconciler.replicas[heartbeat.id], heartbeat, now)
        reconciler.gateway_load.on_heartbeat(GatewayHeartbeat("g", demand, {}, [], None), now)
        reconciler.check_health(now)
        reconciler.reconcile(now)
        timings.append((clock() - start) / HEARTBEAT_SECONDS)
    return sorted(timings)[rounds // 2]
