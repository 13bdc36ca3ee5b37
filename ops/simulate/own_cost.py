"""The processor time that routing and controlling take in a fleet of some size. This is measured, not simulated: it
runs a gateway's real dispatcher and the controller's real keeper, on replicas that only send messages."""

import itertools
import random
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shoal.actors import wire
from shoal.actors.controller.deployer import Node, Post, Sighting, Survey
from shoal.actors.controller.desire import Desire, tag
from shoal.actors.controller.keeper import Keeper
from shoal.actors.controller.store import State
from shoal.actors.gateway.accounts import Account
from shoal.actors.gateway.dispatch import Dispatcher
from shoal.actors.gateway.lane import Lane
from shoal.actors.gateway.metrics import FleetMeter, Metrics
from shoal.actors.link import Address
from shoal.actors.messages import HEARTBEAT_SECONDS, Demand, GatewayReport, RankReport, Report
from shoal.configs.settings import model_settings
from shoal.engine.request import Output, Request, Stats, Work

STREAMS, PROMPT_TOKENS, PER_NODE = 8, 256, 8  # for each replica; of each call; replicas
_LANE = wire.LaneInfo(Address("", 0, b""), b"", 16, 4 * STREAMS, 512)

Meter = Callable[[], float]


@dataclass(frozen=True)
class OwnCost:
    """In seconds."""

    replicas: int
    call: float  # to hash its prompt and route it
    step: float  # to take in one replica's step
    gateway: float  # each second, whatever the traffic
    controller: float  # each second


def measure(replicas: int, work: int = 4000, meter: Meter = time.process_time) -> OwnCost:
    """Over about that many calls, and heartbeats."""
    rounds = max(4, work // replicas)
    return OwnCost(replicas, *_gateway(replicas, rounds, meter), _controller(replicas, rounds, meter))


class _Wire:
    def send(self, message: object) -> None:
        pass


def _gateway(replicas: int, rounds: int, meter: Meter) -> tuple[float, float, float]:
    """In a round, each replica's oldest call ends, and as many arrive."""
    settings = model_settings({"model": "m", "max_queued_requests": 2 * STREAMS * replicas})
    dispatcher, account = Dispatcher(settings, FleetMeter(Metrics(["m"]), "m"), lambda replica: None), Account()
    nowhere: Any = _Wire()
    dispatcher.add_lanes([Lane(Report(str(n), "m", (), lanes=(_LANE,)), 0, nowhere) for n in range(replicas)])
    chance, names = random.Random(0), map(str, itertools.count())
    prefixes = [chance.choices(range(30_000), k=PROMPT_TOKENS // 2) for _ in range(replicas)]

    def news(lane: Lane) -> wire.News:
        ids = [stream.wire_id(name) for stream in lane.streams for name in stream.unfinished]
        outputs = [
            Output(name, 1, finish="length" if n == 0 and len(ids) >= STREAMS else None) for n, name in enumerate(ids)
        ]
        cached = {key: True for stream in lane.owed for key in stream.keys(_LANE)}
        return wire.News(outputs, cached, wire.Others(), 0, b"", b"")

    spent, open_calls = deque[tuple[float, float, float]](maxlen=rounds), 0
    for _ in range(STREAMS + rounds):
        count = min(replicas, (STREAMS + 1) * replicas - open_calls)
        prompts = [chance.choice(prefixes) + chance.choices(range(30_000), k=PROMPT_TOKENS // 2) for _ in range(count)]
        began = meter()
        for prompt in prompts:
            dispatcher.open([Request(next(names), prompt)], account)
        routed = meter() - began
        messages = [(lane, news(lane)) for lane in dispatcher.lanes]
        began = meter()
        for lane, message in messages:
            lane.silent_ticks = 0
            dispatcher.receive(lane, message)
        heard = meter()
        dispatcher.tick()
        ticked = meter()
        open_calls = dispatcher.demand().calls
        upkeep = (ticked - heard) / wire.PULSE_SECONDS + (meter() - ticked) / HEARTBEAT_SECONDS
        spent.append((routed / max(1, count), (heard - began) / replicas, upkeep))
    call, step, upkeep = (sorted(column)[len(column) // 2] for column in zip(*spent, strict=True))
    return call, step, upkeep


def _controller(replicas: int, rounds: int, meter: Meter) -> float:
    """In a round, every replica's heartbeat comes, and the controller surveys, patrols and decides."""
    settings = model_settings({"model": "m", "replicas": replicas, "max_replicas": replicas})
    desire = Desire.of(settings).planned((settings, {"memory": 1}))
    keeper = Keeper(State(models={"m": desire}), lambda text, failure: None)
    nodes = [Node(str(n), str(n), {"memory": PER_NODE}) for n in range(replicas // PER_NODE + 1)]
    posts = {Post(tag("m"), desire.revision, str(n)): Sighting("RUNNING", "", True) for n in range(replicas)}
    demand, spent = {"m": Demand(STREAMS * replicas, STREAMS * replicas)}, []
    for turn in range(rounds):
        stats = Stats(STREAMS, 0, 0.5, 1000, 16, 0, Work().plus(Work(10, 80, 1000, HEARTBEAT_SECONDS), turn))
        homes = (RankReport(node.address, node.id, 0) for node in nodes for _ in range(PER_NODE))
        reports = [Report(post.id, "m", (next(homes),), "ready", stats=stats) for post in posts]
        began, now = meter(), turn * HEARTBEAT_SECONDS
        keeper.observe(Survey("RUNNING", posts, nodes), now)
        for report in reports:
            keeper.hear(keeper.members[report.id], report, now)
        keeper.traffic.hear(GatewayReport("g", demand, {}, [], None), now)
        keeper.patrol(now)
        keeper.decide(now)
        spent.append((meter() - began) / HEARTBEAT_SECONDS)
    return sorted(spent)[rounds // 2]
