"""The controller: holds the fleet's desired state and knows its replicas. No request passes through it."""

import asyncio
import contextlib
import itertools
import traceback
import uuid
from collections import Counter, deque
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.exceptions import ActorDiedError, RayError

from shoal.actors.balancer import Balancer, ExpertStatus, Outcome
from shoal.actors.messages import HEARTBEAT_SECONDS, LOADING_SILENCE, ExpertReport, Notice, Orders, Report, Roster
from shoal.configs.engine import StartupError
from shoal.configs.layout import read_layout
from shoal.configs.settings import ModelSettings

# Silence is counted in the controller's own ticks, so a pause of its own condemns nobody.
PROBE_AFTER_TICKS = 2

_HISTORY = 256
_WATCH_SECONDS = 30

Handle = ActorHandle[Any]


@dataclass
class _Member:
    report: Report
    actor: Handle
    silent_ticks: int = 0


class Controller:
    def __init__(self, plans: list[tuple[ModelSettings, dict[str, float]]]) -> None:
        """Each model, with the Ray resources of one rank."""
        self._models = {model.name: model for model, _ in plans}
        self._sizes = {model.name: model.replicas for model, _ in plans}
        self._needs = {model.name: needs for model, needs in plans}
        self._balancers: dict[str, Balancer] = {}
        self._members: dict[str, _Member] = {}
        self._expelled: deque[str] = deque(maxlen=_HISTORY)
        self._notices: deque[Notice] = deque(maxlen=_HISTORY)
        self._numbers = itertools.count()
        self._version = uuid.uuid4().hex
        self._changed = asyncio.Event()
        self._patrol: asyncio.Task[None] | None = None

    async def heartbeat(self, report: Report, actor: Handle | None, experts: ExpertReport | None) -> Orders | None:
        """None asks for the replica's actor handle."""
        self._patrol = self._patrol or asyncio.create_task(self._patrol_members())
        before = self._members.get(report.id)
        actor = before.actor if before else actor
        if actor is None or report.id in self._expelled:
            return None
        self._members[report.id] = _Member(report, actor)
        if before is None or before.report.state != report.state:
            numerics = f" ({report.numerics})" if report.state == "ready" else ""
            await self.notify(f"{report.model}: replica {report.id} is {report.state}{numerics}")
        return Orders(self._places(report.id), self._balancer(report, experts).target if experts else None)

    async def leave(self, replica: str, why: str) -> None:
        if member := self._members.pop(replica, None):
            self._expelled.append(replica)
            if balancer := self._balancers.pop(replica, None):
                balancer.close()
            await self.notify(f"{member.report.model}: replica {replica} {why}")

    async def scale(self, model: str, replicas: int) -> None:
        self._sizes[model] = replicas
        await self.notify(f"{model}: scaling to {replicas}")

    async def rebalance(self, model: str) -> list[Outcome]:
        """Of each of the model's replicas that was there throughout."""
        await asyncio.sleep(2.5 * HEARTBEAT_SECONDS)  # for the counts of the steps that have just run
        own = [balancer for id_, balancer in self._balancers.items() if self._members[id_].report.model == model]
        return list(filter(None, await asyncio.gather(*(balancer.rebalance(asked=True) for balancer in own))))

    async def notify(self, text: str, failure: bool = False) -> None:
        """Tells the operator, and wakes every watcher."""
        self._notices.append(Notice(next(self._numbers), text, failure))
        self._version = uuid.uuid4().hex
        self._changed.set()
        self._changed = asyncio.Event()

    async def reports(self) -> tuple[dict[str, int], list[Report], dict[str, ExpertStatus]]:
        experts = {replica: balancer.status for replica, balancer in self._balancers.items()}
        return self._sizes, [member.report for member in self._members.values()], experts

    async def shortage(self, model: str) -> str | None:
        """Why the model has fewer replicas than it should, if that is for lack of room."""
        if sum(member.report.model == model for member in self._members.values()) >= self._sizes[model]:
            return None
        free = await asyncio.to_thread(ray.available_resources)
        ranks = read_layout(self._models[model]).size
        lacking = [name for name, amount in self._needs[model].items() if free.get(name, 0) < ranks * amount]
        return f"the cluster has too little {' and '.join(lacking)} left for another replica" if lacking else None

    async def roster(self, known_version: str | None) -> Roster:
        """Waits, for a while, until there is a version other than the one known."""
        if known_version == self._version:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _WATCH_SECONDS)
        serving = [member.report for member in self._members.values() if member.report.state == "ready"]
        ready = {model: {r.id: r for r in serving if r.model == model} for model in self._sizes}
        return Roster(self._version, self._sizes, ready, tuple(self._expelled), tuple(self._notices))

    def _places(self, replica: str) -> list[tuple[int, int]]:
        """Each of its ranks' place among all those on the same machine."""
        counts, own = Counter[str](), []
        for id_, member in self._members.items():
            for rank in member.report.ranks:
                if id_ == replica:
                    own.append((counts[rank.node], rank.node))
                counts[rank.node] += 1
        return [(index, counts[node]) for index, node in own]

    def _balancer(self, report: Report, experts: ExpertReport) -> Balancer:
        if report.id not in self._balancers:
            self._balancers[report.id] = Balancer(
                experts,
                automatic=self._models[report.model].rebalance == "auto",
                say=lambda text: self.notify(f"{report.model}: replica {report.id} {text}"),
            )
        self._balancers[report.id].observe(experts)
        return self._balancers[report.id]

    async def _patrol_members(self) -> None:
        probes = set()
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            for replica, member in list(self._members.items()):
                member.silent_ticks += 1
                if member.silent_ticks == PROBE_AFTER_TICKS:
                    probes.add(probe := asyncio.create_task(self._probe(member)))
                    probe.add_done_callback(probes.discard)
                least = LOADING_SILENCE if member.report.state == "starting" else 0
                if member.silent_ticks * HEARTBEAT_SECONDS > max(least, self._models[member.report.model].rank_timeout):
                    ray.kill(member.actor)  # Serve then starts another
                    await self.leave(replica, "fell silent and was killed")

    async def _probe(self, member: _Member) -> None:
        """Finds a dead process long before its silence would."""
        while self._members.get(member.report.id) is member:
            try:
                await member.actor.__ray_ready__.remote()
            except ActorDiedError:
                await self.leave(member.report.id, "died")
            except RayError:
                pass  # unreachable for now
            await asyncio.sleep(HEARTBEAT_SECONDS)


async def watch(controller: Handle) -> AsyncIterator[Roster]:
    """The roster, each time that it changes. Waits out a controller that is restarting."""
    version = None
    while True:
        try:
            roster = await controller.roster.remote(version)
        except RayError:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            continue
        version = roster.version
        yield roster


@contextlib.asynccontextmanager
async def reporting_failure(controller: Handle) -> AsyncIterator[None]:
    """Around a deployment's start: the operator gets the cause, which Serve would only log."""
    try:
        yield
    except Exception as error:
        cause = str(error) if isinstance(error, StartupError) else traceback.format_exc()
        await controller.notify.remote(cause, failure=True)
        raise
