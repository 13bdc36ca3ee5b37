"""The controller's actor: hears replicas, gateways and the operator, and has Serve carry out what its keeper
decides. No request passes through it."""

import asyncio
import contextlib
import itertools
import logging
import time
import uuid
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayError

from shoal.actors import heap
from shoal.actors.contact import Handle, session_folder
from shoal.actors.controller import deployer, profiles, status
from shoal.actors.controller.balancer import Balancer, Outcome
from shoal.actors.controller.desire import Desire, tag
from shoal.actors.controller.keeper import Keeper
from shoal.actors.controller.members import Member
from shoal.actors.controller.records import Records
from shoal.actors.controller.resources import reserve
from shoal.actors.controller.store import Bar, State, Store
from shoal.actors.controller.training import Desks
from shoal.actors.messages import (
    HEARTBEAT_SECONDS,
    Counts,
    Elsewhere,
    ExpertReport,
    FleetReadings,
    GatewayReport,
    Notice,
    Orders,
    Report,
    Roster,
)
from shoal.actors.profiling import ProfileOrder
from shoal.configs.errors import StartupError
from shoal.configs.settings import Settings
from shoal.engine.tasks import Tasks

PROBE_AFTER_TICKS = 2

_HISTORY = 256
_WATCH_SECONDS = 30
_SURVEY_SECONDS = 3  # while nothing is changing
_ROLL_CALL_SECONDS = 3  # that a new controller listens for the replicas that it has inherited
_GATEWAY_SECONDS = 120  # that a new fleet waits for its gateway to be deployed
_ERROR_SECONDS = 2  # for a refusal to reach its caller


def _end() -> None:
    ray.kill(ray.get_runtime_context().current_actor)


class Controller:
    """A method that refuses what it is asked raises StartupError, with the reason."""

    def __init__(self, fleet: str, state_dir: str | None) -> None:
        heap.keep_trimming()
        context = ray.get_runtime_context()
        self._deployer, self._id = deployer.Deployer(fleet, context.current_actor), context.get_actor_id() or ""
        self._notices: deque[Notice] = deque(maxlen=_HISTORY)
        self._expelled: deque[str] = deque(maxlen=_HISTORY)
        self._numbers, self._version = itertools.count(), uuid.uuid4().hex
        self._changed, self._stirred, self._one_change = asyncio.Event(), asyncio.Event(), asyncio.Lock()
        self._tasks = Tasks()
        self._store: Store | None = None
        self._records: Records | None = None
        self._desks = Desks(self._id, ray.util.get_node_ip_address(), state_dir is not None, self._announce)
        self._roll_called = asyncio.Event()
        self._state_dir, self._keeper, self._saved = state_dir, Keeper(State(), self._announce), ""
        while context.was_current_actor_reconstructed and not self._keeper.state.owner:
            try:
                if (state := self._open_store().load()).owner != self._id:
                    break  # it died before it had a config
                self._keeper = Keeper(state, self._announce)
            except StartupError:
                logging.getLogger("shoal").exception("the saved state cannot be opened; trying again")
                time.sleep(1)

    # From the launcher and the operator

    async def apply(self, settings: Settings, once: bool) -> None:
        """Takes the config: the first, or a new one for a running fleet. With `once`, not one that it had last,
        though that may have been rolled back since. A controller that is refused its first config ends."""
        async with self._one_change:
            try:
                await self._configure(settings, once)
            finally:
                asyncio.get_running_loop().call_later(_ERROR_SECONDS, self._end_if_unconfigured)

    async def change(self, model: str, values: Mapping[str, Any]) -> None:
        async with self._one_change:
            state = self._keeper.state
            if model not in state.models:
                raise StartupError(f"{model} has been taken out of the fleet")
            desire = state.models[model].changed(values)
            if not desire.needs:  # it takes new replicas
                await (await self._open_desks()).of(model).registry.check_settings(desire.settings)
            await self._adopt(state.models | {model: desire}, state.wait_for_nodes, state.config)

    async def drain(self, node: str, drained: bool) -> None:
        """Undraining lifts a quarantine too."""
        keeper = self._keeper
        keeper.nodes.alive = await asyncio.to_thread(deployer.list_nodes)
        if not (names := keeper.nodes.names(node)):
            raise StartupError("there is no such node; /admin/status lists their addresses and ids")
        kept = {name: bar for name, bar in keeper.state.barred.items() if drained or name not in names}
        barred = kept | ({node: Bar("drained")} if drained else {})
        self._open_store().save(replace(keeper.state, barred=barred))
        keeper.state.barred.clear()
        keeper.state.barred.update(barred)
        self._announce(f"node {node} {'is being drained' if drained else 'may take replicas again'}")

    async def rebalance(self, model: str) -> list[Outcome]:
        """Of each of the model's replicas that was there throughout."""
        await asyncio.sleep(2.5 * HEARTBEAT_SECONDS)  # for the counts of the steps that have just run
        own = [member.balancer for member in self._keeper.members.of(tag(model)) if member.balancer]
        return list(filter(None, await asyncio.gather(*(balancer.rebalance(asked=True) for balancer in own))))

    async def start_profile(self, model: str, order: ProfileOrder, replica: str | None) -> list[str]:
        return await profiles.start_profile(self._keeper.members.of(tag(model)), order, replica)

    async def stop_profile(self, model: str) -> list[dict[str, object]]:
        return await profiles.stop_profile(self._keeper.members.of(tag(model)))

    async def status(self) -> dict[str, Any]:
        short = any(status.missing(self._keeper, name) for name in self._keeper.state.models)
        free = await asyncio.to_thread(deployer.free_resources) if short else {}
        return status.describe(self._keeper, await self._open_desks(), free, self._notices)

    async def close(self) -> None:
        """Removes the replicas, and starts no more."""
        for task in self._tasks - {asyncio.current_task()}:
            task.cancel()
        await asyncio.to_thread(self._deployer.stop_all)
        await asyncio.to_thread(self._desks.remove_unless_durable)
        if self._records:
            await self._records.call("close", self._state_dir is None)

    # From trainers, by way of gateways

    async def train(self, model: str, verb: str, *arguments: object) -> Any:
        self._wake()
        await self._roll_called.wait()  # so that no replica or gateway is left out
        return await (await self._open_desks()).of(model).call(verb, *arguments)

    async def follow(self, model: str, board: str, who: str, done: int | None, answer: object) -> tuple[int, object]:
        """For replicas and gateways."""
        return await (await self._open_desks()).of(model).board(board).follow(who, done, answer)

    # From replicas

    async def heartbeat(self, report: Report, actor: Handle | None, experts: ExpertReport | None) -> Orders | None:
        """None asks for the replica's actor handle, and tells one that is starting to wait."""
        self._wake()
        member = self._keeper.members.get(report.id)
        if not member or report.id in self._expelled or not (actor or member.actor):
            return None
        before = member.report
        if before and before.ranks[0] != replace(report.ranks[0], weight_bytes=before.ranks[0].weight_bytes):
            member.evicted = True
            return None
        if member.stopping and not (before or report.state == "draining"):
            return None
        if not before and report.state == "starting" and self._keeper.must_wait(report, time.monotonic()):
            member.silent_ticks = 0
            return None
        desk = self._desks.get(report.model)
        abreast = (
            desk.conductor.replicas.is_abreast(report.id) if desk else report.model not in self._keeper.state.models
        )
        if report.state == "ready" and not (member.serving or abreast):  # it has missed a change while it loaded
            report = replace(report, state="starting")
        member.actor, orders = actor or member.actor, self._keeper.hear(member, report, time.monotonic())
        if before is None or before.state != report.state:
            self._announce(f"{report.model}: replica {report.id} {status.news(report)}")
        return replace(orders, placement=self._balance(member, report, experts).target) if experts else orders

    async def leave(self, replica: str) -> None:
        if member := self._keeper.members.get(replica):
            self._keeper.end(member, "has stopped")

    async def crashed(self, replica: str, reason: str) -> None:
        if member := self._keeper.members.get(replica):
            self._keeper.lose(member, f"crashed: {reason}", time.monotonic())

    async def could_not_start(self, replica: str, cause: str) -> None:
        if member := self._keeper.members.get(replica):
            self._keeper.could_not_start(member, cause, time.monotonic())

    async def notify(self, text: str, failure: bool = False) -> None:
        self._announce(text, failure)

    # From gateways

    async def gateway_report(self, report: GatewayReport) -> Elsewhere:
        keeper, now = self._keeper, time.monotonic()
        for member in filter(None, map(keeper.members.get, report.suspects)):
            keeper.blame(member, now)
        if any(
            report.demands[name].held and not d.size
            for name, d in keeper.state.models.items()
            if name in report.demands
        ):
            self._stirred.set()
        return keeper.traffic.hear(report, now)

    async def records(self, verb: str, *arguments: object) -> Any:
        self._records = self._records or Records(self._open_store().folder)
        return await self._records.call(verb, *arguments)

    async def readings(self, gateway: str, counts: Counts) -> FleetReadings:
        keeper = self._keeper
        return FleetReadings(
            of_gateways=keeper.traffic.add_up(gateway, counts),
            of_engines=keeper.totals.by_model,
            held={name: keeper.traffic.held(name) for name in keeper.state.models},
            reports=keeper.members.reports(),
            experts={name: member.balancer.status for name, member in keeper.members.items() if member.balancer},
        )

    async def roster(self, known_version: str | None) -> Roster:
        """Waits, for a while, until there is a version other than the one known."""
        self._wake()
        if known_version == self._version:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _WATCH_SECONDS)
        models, reports = self._keeper.state.models, self._keeper.members.reports()
        return Roster(
            self._version,
            {name: desire.settings for name, desire in models.items()},
            {name: desire.size for name, desire in models.items()},
            {name: desire.prefill_size for name, desire in models.items()},
            any(desire.fallback and (desire.size or desire.prefill_size) for desire in models.values()),
            {name: {r.id: r for r in reports if r.model == name and r.state == "ready"} for name in models},
            tuple(self._expelled),
            tuple(self._notices),
        )

    # Its own work

    def _end_if_unconfigured(self) -> None:
        if not (self._keeper.state.owner or self._one_change.locked()):
            _end()

    def _open_store(self) -> Store:
        self._store = self._store or Store(Path(self._state_dir) if self._state_dir else session_folder() / self._id)
        return self._store

    async def _open_desks(self) -> Desks:
        for name, desire in list(self._keeper.state.models.items()):
            if name not in self._desks:
                await self._desks.open(desire.settings, self._keeper, self._open_store().folder)
        return self._desks

    async def _configure(self, settings: Settings, once: bool) -> None:
        if settings.state_dir != self._state_dir:
            raise StartupError("state-dir cannot change while the fleet runs; stop it first")
        running, config = bool(self._keeper.state.owner), tag(settings.models, settings.wait_for_nodes)
        known = self._keeper.state if running else self._open_store().load()  # from the cluster before this one
        if once and running and known.config == config:
            desks = await self._open_desks()
            if all(desks.of(model.name).registry.is_configured(model) for model in settings.models):
                return
        if not running:
            self._keeper = Keeper(State(barred=known.barred), self._announce)
            self._desks.clear()
        desires = {
            model.name: known.models[model.name].configured(model, running)
            if model.name in known.models
            else Desire.of(model)
            for model in settings.models
        }
        async with contextlib.AsyncExitStack() as adapters:
            for name, desire in desires.items():
                registry = (await self._desks.open(desire.settings, self._keeper, self._open_store().folder)).registry
                if holder := next((other for other in desires if other in registry.entries), None):
                    raise StartupError(f"{holder!r} is the name of an adapter of {name}; unload that first")
                await adapters.enter_async_context(registry.configuring(desire.settings, running))
            await self._adopt(desires, settings.wait_for_nodes, config)

    async def _adopt(self, desires: dict[str, Desire], wait_for_nodes: bool, config: str) -> None:
        """Plans what is new, and saves it before acting on it."""
        keeper = self._keeper
        keeper.nodes.alive = await asyncio.to_thread(deployer.list_nodes)
        new = {name: desire for name, desire in desires.items() if not desire.needs}
        asked = []
        for name, desire in new.items():
            archive = (await self._desks.open(desire.settings, keeper, self._open_store().folder)).conductor.archive
            if name not in keeper.state.models:
                await archive.run(archive.check, desire.settings)
            asked.append(archive.locate(desire.to_plan()))
        running = [desire.plan for desire in desires.values() if desire.needs and (desire.size or desire.prefill_size)]
        nodes = [node.resources for node in keeper.nodes.alive]
        plans = await asyncio.to_thread(reserve, asked, running, nodes, wait_for_nodes) if new else []
        for (name, desire), plan in zip(new.items(), plans, strict=True):
            if (context := plan[0].max_model_len) != desire.settings.max_model_len:
                if desire.fallback:
                    raise StartupError("too little memory for the context in this layout; set kv-cache-memory-bytes")
                self._announce(f"warning: {name}: its whole context does not fit, so --max-model-len is {context}")
            desires[name] = desire.planned(plan)
        state = keeper.state
        self._open_store().save(
            replace(state, owner=self._id, config=config, wait_for_nodes=wait_for_nodes, models=desires)
        )
        state.owner, state.config, state.wait_for_nodes = self._id, config, wait_for_nodes
        keeper.adopt(desires)
        self._publish()
        self._wake()

    def _balance(self, member: Member, report: Report, experts: ExpertReport) -> Balancer:
        desire = self._keeper.state.models.get(report.model)
        member.balancer = member.balancer or Balancer(
            experts, False, lambda text: self.notify(f"{report.model}: replica {report.id} {text}")
        )
        member.balancer.automatic = desire is not None and desire.settings.rebalance == "auto"
        member.balancer.observe(experts)
        return member.balancer

    def _announce(self, text: str, failure: bool = False) -> None:
        logging.getLogger("shoal").warning(text)
        self._notices.append(Notice(next(self._numbers), text, failure, time.time()))
        self._publish()

    def _publish(self) -> None:
        for name, member in self._keeper.members.items():
            if member.stopping and not member.report and member.actor and name not in self._expelled:
                self._expelled.append(name)
        self._version = uuid.uuid4().hex
        self._changed.set()
        self._changed = asyncio.Event()
        self._stirred.set()

    def _wake(self) -> None:
        """A restarted actor runs nothing until it is called."""
        if not self._tasks and self._keeper.state.owner == self._id:
            self._tasks |= {asyncio.create_task(self._reconcile()), asyncio.create_task(self._patrol())}

    async def _reconcile(self) -> None:
        keeper, began, surveyed = self._keeper, time.monotonic(), float("-inf")
        roll_call, gateway_due = None, began + _GATEWAY_SECONDS
        while True:
            self._stirred.clear()
            try:
                changing = not keeper.members or any(m.stopping or not m.ready for m in keeper.members.values())
                if time.monotonic() - surveyed > (HEARTBEAT_SECONDS if changing else _SURVEY_SECONDS):
                    survey, surveyed = await asyncio.to_thread(self._deployer.survey), time.monotonic()
                    keeper.observe(survey, surveyed)
                    roll_call = roll_call or surveyed + (_ROLL_CALL_SECONDS if survey.posts else 0)
                    if survey.gateway:
                        gateway_due = began
                    elif surveyed > gateway_due:  # a fleet lasts as long as its gateway's application
                        await self.close()
                        _end()
                        return
                if roll_call and time.monotonic() >= roll_call:
                    self._roll_called.set()
                    await self._act()
            except Exception:  # Serve's own controller may be restarting, or the state's disk full
                logging.getLogger("shoal").exception("the fleet could not be reconciled; trying again")
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stirred.wait(), HEARTBEAT_SECONDS)

    async def _act(self) -> None:
        keeper = self._keeper
        keeper.held = {name for name, desk in self._desks.items() if desk.conductor.hold != "none"}
        async with self._one_change:
            starts, barred = keeper.decide(time.monotonic()), keeper.nodes.barred()
        for member in list(keeper.members.values()):
            if member.stopping and member.stopped_as not in (False, member.serving):
                gracefully = member.serving
                await asyncio.to_thread(self._deployer.stop, member.post, gracefully)
                member.stopped_as = gracefully
                if not gracefully:
                    keeper.end(member, "has stopped")
        if len(starts) and await asyncio.to_thread(self._deployer.start, starts, barred):
            keeper.members |= {post.id: Member(post, time.monotonic(), barred) for post in starts}
        if (current := repr(keeper.state)) != self._saved:
            self._open_store().save(keeper.state)
            self._saved = current

    async def _patrol(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._keeper.patrol(time.monotonic())
            for desk in self._desks.values():
                desk.transactions.patrol(time.monotonic())
                desk.registry.patrol()
            for member in self._keeper.members.values():
                if member.silent_ticks == PROBE_AFTER_TICKS and member.report:
                    self._tasks.start(self._probe(member))

    async def _probe(self, member: Member) -> None:
        """Finds a dead process long before its silence would."""
        while member.actor and member.report and member.silent_ticks >= PROBE_AFTER_TICKS:
            try:
                await member.actor.__ray_ready__.remote()
            except ActorDiedError:
                self._keeper.lose(member, "died", time.monotonic())
            except RayError:
                pass  # unreachable for now
            await asyncio.sleep(HEARTBEAT_SECONDS)
