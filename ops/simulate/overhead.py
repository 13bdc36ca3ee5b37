"""The processor time that routing and controlling take in a fleet of some size. This is measured, not simulated: it
runs a gateway's real dispatcher and the controller's real keeper, on replicas that only send messages."""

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

STREAMS, PROMPT_TOKENS, PER_NODE = 8, 256, 8  # for each replica; of each call; replicas
_LANE = engine_messages.EngineInfo(Address("", 0, b""), b"", 16, 4 * STREAMS, 512)

CpuClock = Callable[[], float]


@dataclass(frozen=True)
class ControlOverhead:
    """In seconds."""

    replicas: int
    call: float  # to hash its prompt and route it
    step: float  # to take in one replica's step
    gateway: float  # each second, whatever the traffic
    controller: float  # each second


def measure_overhead(replicas: int, work: int = 4000, meter: CpuClock = time.process_time) -> ControlOverhead:
    """Over about that many calls, and heartbeats."""
    rounds = max(4, work // replicas)
    return ControlOverhead(replicas, *_gateway(replicas, rounds, meter), _controller(replicas, rounds, meter))


class _NullConnection:
    def send(self, message: object) -> None:
        pass


def _gateway(replicas: int, rounds: int, meter: CpuClock) -> tuple[float, float, float]:
    """In a round, each replica's oldest call ends, and as many arrive."""
    settings = build_model_settings({"model": "m", "max_queued_requests": 2 * STREAMS * replicas})
    dispatcher, account = (
        Router(settings, RouterMeter(GatewayMetrics(["m"]), "m"), lambda replica: None),
        TenantAccount(),
    )
    nowhere: Any = _NullConnection()
    dispatcher.add_engines(
        [EngineClient(Heartbeat(str(n), "m", (), engines=(_LANE,)), 0, nowhere) for n in range(replicas)]
    )
    chance, names = random.Random(0), map(str, itertools.count())
    prefixes = [chance.choices(range(30_000), k=PROMPT_TOKENS // 2) for _ in range(replicas)]

    def news(lane: EngineClient) -> engine_messages.EngineOutputs:
        ids = [stream.wire_id(name) for stream in lane.streams for name in stream.unfinished]
        outputs = [
            TokenOutput(name, 1, finish_reason="length" if n == 0 and len(ids) >= STREAMS else None)
            for n, name in enumerate(ids)
        ]
        cached = {key: True for stream in lane.pending_tokens for key in stream.short_page_keys(_LANE)}
        return engine_messages.EngineOutputs(outputs, cached, engine_messages.OtherGatewaysLoad(), 0, b"", b"")

    spent, open_calls = deque[tuple[float, float, float]](maxlen=rounds), 0
    for _ in range(STREAMS + rounds):
        count = min(replicas, (STREAMS + 1) * replicas - open_calls)
        prompts = [chance.choice(prefixes) + chance.choices(range(30_000), k=PROMPT_TOKENS // 2) for _ in range(count)]
        began = meter()
        for prompt in prompts:
            dispatcher.submit([Request(next(names), prompt)], account)
        routed = meter() - began
        messages = [(lane, news(lane)) for lane in dispatcher.engines]
        began = meter()
        for lane, message in messages:
            lane.silent_ticks = 0
            dispatcher.on_outputs(lane, message)
        heard = meter()
        dispatcher.tick()
        ticked = meter()
        open_calls = dispatcher.collect_demand().num_calls
        upkeep = (ticked - heard) / engine_messages.KEEPALIVE_SECONDS + (meter() - ticked) / HEARTBEAT_SECONDS
        spent.append((routed / max(1, count), (heard - began) / replicas, upkeep))
    call, step, upkeep = (sorted(column)[len(column) // 2] for column in zip(*spent, strict=True))
    return call, step, upkeep


def _controller(replicas: int, rounds: int, meter: CpuClock) -> float:
    """In a round, every replica's heartbeat comes, and the controller surveys, patrols and decides."""
    settings = build_model_settings({"model": "m", "replicas": replicas, "max_replicas": replicas})
    desire = TargetState.from_settings(settings).with_resource_plan((settings, {"memory": 1}))
    keeper = Reconciler(FleetState(models={"m": desire}), lambda text, failure: None)
    nodes = [ClusterNode(str(n), str(n), {"memory": PER_NODE}) for n in range(replicas // PER_NODE + 1)]
    posts = {
        ReplicaID(short_hash("m"), desire.revision, str(n)): AppStatus("RUNNING", "", True) for n in range(replicas)
    }
    demand, spent = {"m": ModelDemand(STREAMS * replicas, STREAMS * replicas)}, []
    for turn in range(rounds):
        stats = EngineStats(
            STREAMS, 0, 0.5, 1000, 16, 0, StepCounters().plus(StepCounters(10, 80, 1000, HEARTBEAT_SECONDS), turn)
        )
        homes = (RankInfo(node.address, node.id, 0) for node in nodes for _ in range(PER_NODE))
        reports = [Heartbeat(post.id, "m", (next(homes),), "ready", stats=stats) for post in posts]
        began, now = meter(), turn * HEARTBEAT_SECONDS
        keeper.on_cluster_snapshot(ClusterSnapshot("RUNNING", posts, nodes), now)
        for report in reports:
            keeper.on_heartbeat(keeper.replicas[report.id], report, now)
        keeper.gateway_load.on_heartbeat(GatewayHeartbeat("g", demand, {}, [], None), now)
        keeper.check_health(now)
        keeper.reconcile(now)
        spent.append((meter() - began) / HEARTBEAT_SECONDS)
    return sorted(spent)[rounds // 2]
