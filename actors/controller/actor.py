"""The controller's actor: hears replicas, gateways and the operator, and has Serve carry out what its keeper
decides. No request passes through it."""

import asyncio
import contextlib
import itertools
import logging
import shutil
import time
import uuid
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import ray
from msgspec import structs
from ray.exceptions import ActorDiedError, RayError

from shoal.actors import heap
from shoal.actors.contact import Handle, session_folder
from shoal.actors.controller import deployer, profiles, status
from shoal.actors.controller.balancer import Balancer, Outcome
from shoal.actors.controller.copies import ClusterCopies
from shoal.actors.controller.desire import Desire, config_tag, tag, without_credentials
from shoal.actors.controller.identities import Assignment, Identities
from shoal.actors.controller.keeper import Keeper
from shoal.actors.controller.members import Member
from shoal.actors.controller.records import Records
from shoal.actors.controller.resources import reserve
from shoal.actors.controller.store import Bar, State, Store
from shoal.actors.controller.training import Desks
from shoal.actors.controller.upkeep import Upkeep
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
from shoal.configs.errors import FleetError, RefusedError, StartupError, raised_as, storing
from shoal.configs.settings import ModelSettings, Settings, naming_model
from shoal.engine.tasks import Tasks

PROBE_AFTER_TICKS = 2
UPKEEP_SECONDS = 2.0

_HISTORY = 256
_WATCH_SECONDS = 30
_SURVEY_SECONDS = 3  # while nothing is changing
_ROLL_CALL_SECONDS = 3  # that a new controller listens for the replicas and gateways that it has inherited
_GATEWAY_SECONDS = 120  # that a new fleet waits for its gateway to be deployed
_ERROR_SECONDS = 2  # for a refusal to reach its caller


def _end() -> None:
    ray.kill(ray.get_runtime_context().current_actor)


def _desire_of(model: ModelSettings, assignment: Assignment, known: State, running: bool) -> Desire:
    """Returns what a config makes of a model, with what /admin did to it under any earlier name."""
    for name, desire in known.models.items():
        if known.key_of(name) == assignment.keys[model.name] and (name == model.name or not running):
            with naming_model(model.name):
                return desire.configured(model, running)
    return Desire.of(model)


class _Files(NamedTuple):
    """The state folder, once the controller has opened it."""

    store: Store
    identities: Identities
    upkeep: Upkeep


class Controller:
    """A method that refuses what it is asked raises RefusedError, and one that fails FleetError. For the launcher,
    `apply` raises StartupError instead."""

    def __init__(self, fleet: str, state_dir: str | None) -> None:
        heap.keep_trimming()
        context = ray.get_runtime_context()
        self._deployer, self._id = deployer.Deployer(fleet, context.current_actor), context.get_actor_id() or ""
        self._notices: deque[Notice] = deque(maxlen=_HISTORY)
        self._expelled: deque[str] = deque(maxlen=_HISTORY)
        self._numbers, self._version = itertools.count(), uuid.uuid4().hex
        self._changed, self._stirred, self._one_change = asyncio.Event(), asyncio.Event(), asyncio.Lock()
        self._tasks = Tasks()
        self._desks = Desks(self._id, ray.util.get_node_ip_address(), state_dir is not None, self._announce)
        self._roll_called = asyncio.Event()
        self._restarted: bool = context.was_current_actor_reconstructed
        self._state_dir, self._keeper = state_dir, Keeper(State(), self._announce)
        self._folder = Path(state_dir) if state_dir else session_folder() / self._id
        self._copies = ClusterCopies(self._id)
        self._records = Records(self._folder)
        self._files: _Files | None = None
        self._faults: dict[str, str] = {}  # the last of each loop, so that one which lasts is logged once
        if self._restarted:
            self._resume()

    # From the launcher and the operator

    async def apply(self, settings: Settings, once: bool) -> None:
        """Takes the config: the first, or a new one for a running fleet. With `once`, not one that it had last,
        though that may have been rolled back since. A controller that is refused its first config ends."""
        async with self._one_change:
            try:
                with raised_as(StartupError), storing(f"cannot keep the fleet's state in {self._folder}"):
                    await self._configure(settings, once)
            finally:
                self._shut_idle_desks()
                asyncio.get_running_loop().call_later(_ERROR_SECONDS, self._end_if_unconfigured)

    async def change(self, model: str, values: Mapping[str, Any]) -> None:
        async with self._one_change:
            state = self._keeper.state
            if model not in state.models:
                raise RefusedError(f"{model} has been taken out of the fleet")
            await self._open_desks()
            with raised_as(RefusedError, only=StartupError):
                desire = state.models[model].changed(values)
                if not desire.needs:  # it takes new replicas
                    await self._desks.of(model).registry.check_settings(desire.settings)
                desires = await self._plan(state.models | {model: desire}, state.wait_for_nodes)
            self._adopt(structs.replace(state, models=desires))

    async def drain(self, node: str, drained: bool) -> None:
        """Undraining lifts a quarantine too."""
        keeper = self._keeper
        keeper.nodes.alive = await asyncio.to_thread(deployer.list_nodes)
        if not (names := keeper.nodes.names(node)):
            raise RefusedError("there is no such node; /admin/status lists their addresses and ids")
        kept = {name: bar for name, bar in keeper.state.barred.items() if drained or name not in names}
        barred = kept | ({node: Bar("drained")} if drained else {})
        self._open_files().store.save(structs.replace(keeper.state, barred=barred))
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
        if self._files and self._keeper.state.owner and self._state_dir:
            await self._keep_up()
        await self._records.call("close", self._state_dir is None)
        if not self._state_dir:
            await asyncio.to_thread(shutil.rmtree, self._folder, ignore_errors=True)
        self._copies.clear()

    # From trainers, by way of gateways

    async def train(self, model: str, verb: str, *arguments: object) -> Any:
        await self._await_roll_call()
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

    def _resume(self) -> None:
        """Goes on from the state of the process before. With none, it waits for a config as a new controller does."""
        try:
            state = self._open_files(resume=True).store.load()
        except StartupError as error:
            state = State()
            self._announce(f"the controller has restarted without its state: {error}", True)
        if state.owner == self._id:
            self._keeper = Keeper(state, self._announce)
        else:
            self._close_files()

    def _open_files(self, resume: bool = False) -> _Files:
        if not self._files:
            store = Store(self._folder, self._copies, resume)
            try:
                identities = Identities(store.home, self._state_dir is not None, resume)
            except StartupError:
                store.home.release()
                raise
            self._files = _Files(store, identities, Upkeep(store.home, self._desks, self._records, self._announce))
        return self._files

    def _close_files(self) -> None:
        if self._files:
            self._files.store.home.release()
        self._files = None

    async def _open_desks(self) -> Desks:
        state = self._keeper.state
        for name, desire in list(state.models.items()):
            if name not in self._desks:
                home = self._open_files().store.home
                await self._desks.open(desire.settings, state.key_of(name), self._keeper, home, resume=True)
        return self._desks

    def _shut_idle_desks(self) -> None:
        """Closes those of the models that are not in the fleet, and have no replica or gateway left."""
        keeper = self._keeper
        for name in self._desks.keys() - keeper.state.models.keys():
            if not (keeper.members.of(tag(name)) or keeper.traffic.gateways(name)):
                self._desks.shut(name)

    async def _await_roll_call(self) -> None:
        """Waits until a restarted controller knows its replicas and gateways, so that a change leaves out none."""
        self._wake()
        await self._roll_called.wait()

    async def _configure(self, settings: Settings, once: bool) -> None:
        if settings.state_dir != self._state_dir:
            raise StartupError("state-dir cannot change while the fleet runs; stop it first")
        running = bool(self._keeper.state.owner)
        config = config_tag(settings.models, settings.wait_for_nodes)
        if running:
            known = self._keeper.state
            desks = await self._open_desks()
            same = all(m.name in desks and desks[m.name].registry.is_configured(m) for m in settings.models)
            if once and same and known.config == config:
                return
            await self._await_roll_call()
        else:
            self._close_files()  # the operator may have mended them since a config was refused
            known = self._open_files().store.load()  # from the cluster before this one
            await self._records.call("check")
            self._keeper = Keeper(State(barred=known.barred), self._announce)

        identities = self._open_files().identities
        assignment = await asyncio.to_thread(identities.assign, settings.models, known, running)
        desires = {model.name: _desire_of(model, assignment, known, running) for model in settings.models}
        for name, desire in desires.items():
            if name not in self._keeper.state.models:
                await self._open_new_desk(desire.settings, assignment.keys[name])
        desires = await self._plan(desires, settings.wait_for_nodes)
        async with contextlib.AsyncExitStack() as changes:
            for name, desire in desires.items():
                await changes.enter_async_context(self._desks[name].registry.configuring(desire.settings, running))
            self._desks.check_names(desires)
            identities.save(assignment)
            try:
                self._adopt(
                    structs.replace(
                        self._keeper.state,
                        owner=self._id,
                        config=config,
                        wait_for_nodes=settings.wait_for_nodes,
                        models=desires,
                        keys=assignment.keys,
                    )
                )
            except FleetError:
                identities.undo()
                raise
        await asyncio.to_thread(identities.confirm, assignment)
        for notice in assignment.notices:
            self._announce(notice)
        await self._keep_up()

    async def _open_new_desk(self, model: ModelSettings, key: str) -> None:
        """Opens the desk of a model that joins the fleet, and checks what an earlier cluster left there."""
        with naming_model(model.name):
            desk = await self._desks.open(model, key, self._keeper, self._open_files().store.home, resume=False)
            archive = desk.conductor.archive
            await archive.run(archive.check, model)
            await asyncio.to_thread(desk.registry.library.check)

    async def _plan(self, desires: dict[str, Desire], wait_for_nodes: bool) -> dict[str, Desire]:
        """Returns the desires, with those that are new settled for this cluster."""
        keeper = self._keeper
        keeper.nodes.alive = await asyncio.to_thread(deployer.list_nodes)
        new = {name: desire for name, desire in desires.items() if not desire.needs}
        asked = [
            self._desks[name].conductor.archive.locate(replace(desire.to_plan(), served_model_name=name))
            for name, desire in new.items()
        ]
        running = [desire.plan for desire in desires.values() if desire.needs and (desire.size or desire.prefill_size)]
        nodes = [node.resources for node in keeper.nodes.alive]
        plans = await asyncio.to_thread(reserve, asked, running, nodes, wait_for_nodes) if new else []
        planned = dict(desires)
        for (name, desire), plan in zip(new.items(), plans, strict=True):
            if (context := plan[0].max_model_len) != desire.settings.max_model_len:
                if desire.fallback:
                    remedy = "set kv-cache-memory-bytes"
                    raise RefusedError(f"{name}: too little memory for the context in this layout; {remedy}")
                self._announce(f"warning: {name}: its whole context does not fit, so --max-model-len is {context}")
            planned[name] = desire.planned(plan)
        return planned

    def _adopt(self, new: State) -> None:
        """Saves a new state, and only then acts on it."""
        self._open_files().store.save(new)
        state = self._keeper.state
        state.owner = new.owner
        state.config = new.config
        state.wait_for_nodes = new.wait_for_nodes
        state.keys = new.keys
        self._keeper.adopt(new.models)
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
        text = without_credentials(text)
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
            self._tasks |= {asyncio.create_task(loop()) for loop in (self._reconcile, self._patrol, self._tend)}

    @contextlib.contextmanager
    def _surviving(self, work: str) -> Iterator[None]:
        """Lets a loop outlive any fault of one round. A fault that repeats is logged once."""
        try:
            yield
        except Exception as error:
            if self._faults.get(work) != repr(error):
                logging.getLogger("shoal").exception("%s failed; trying again", work)
            self._faults[work] = repr(error)
        else:
            self._faults.pop(work, None)

    async def _reconcile(self) -> None:
        keeper, began, surveyed = self._keeper, time.monotonic(), float("-inf")
        roll_call, gateway_due = None, began + _GATEWAY_SECONDS
        while True:
            self._stirred.clear()
            with self._surviving("reconciling the fleet"):  # Serve's own controller may be restarting
                changing = not keeper.members or any(m.stopping or not m.ready for m in keeper.members.values())
                if time.monotonic() - surveyed > (HEARTBEAT_SECONDS if changing else _SURVEY_SECONDS):
                    survey, surveyed = await asyncio.to_thread(self._deployer.survey), time.monotonic()
                    keeper.observe(survey, surveyed)
                    inherits = bool(survey.posts) or self._restarted  # with no replica, it may still have gateways
                    roll_call = roll_call or surveyed + (_ROLL_CALL_SECONDS if inherits else 0)
                    if survey.gateway:
                        gateway_due = began
                    elif surveyed > gateway_due:  # a fleet lasts as long as its gateway's application
                        await self.close()
                        _end()
                        return
                if roll_call and time.monotonic() >= roll_call:
                    self._roll_called.set()
                    await self._act()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_SECONDS):  # wait_for can swallow the cancellation by `close`
                    await self._stirred.wait()

    async def _act(self) -> None:
        keeper = self._keeper
        conductors = {name: desk.conductor for name, desk in (await self._open_desks()).items()}
        keeper.held = {name for name, own in conductors.items() if own.hold != "none" or own.archive.lost}
        async with self._one_change:
            self._shut_idle_desks()
            starts, barred = keeper.decide(time.monotonic()), keeper.nodes.barred()
            self._open_files().store.file.note(keeper.state)
        for member in list(keeper.members.values()):
            if member.stopping and member.stopped_as not in (False, member.serving):
                gracefully = member.serving
                await asyncio.to_thread(self._deployer.stop, member.post, gracefully)
                member.stopped_as = gracefully
                if not gracefully:
                    keeper.end(member, "has stopped")
        if len(starts) and await asyncio.to_thread(self._deployer.start, starts, barred):
            keeper.members |= {post.id: Member(post, time.monotonic(), barred) for post in starts}

    async def _patrol(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            with self._surviving("watching the replicas"):
                self._keeper.patrol(time.monotonic())
                for member in self._keeper.members.values():
                    if member.silent_ticks == PROBE_AFTER_TICKS and member.report:
                        self._tasks.start(self._probe(member))
            with self._surviving("watching the trainers"):
                for desk in self._desks.values():
                    desk.transactions.patrol(time.monotonic())
                    desk.registry.patrol()

    async def _tend(self) -> None:
        while True:
            with self._surviving("tending the state folder"):
                await self._keep_up()
                for desk in self._desks.values() if self._roll_called.is_set() else ():
                    desk.conductor.forget_followers()
                    desk.registry.forget_followers()
            await asyncio.sleep(UPKEEP_SECONDS)

    async def _keep_up(self) -> None:
        await self._open_desks()
        files = self._open_files()
        await files.upkeep.run([files.identities.file.restore, files.store.file.restore])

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
