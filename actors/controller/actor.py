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

from shoal.actors.controller import profiles, serve, status
from shoal.actors.controller.eplb import ExpertLoadBalancer, RebalanceResult
from shoal.actors.controller.model_control import ModelControlTable
from shoal.actors.controller.reconciler import Reconciler
from shoal.actors.controller.replicas import ReplicaState
from shoal.actors.controller.resources import plan_resources
from shoal.actors.controller.state.identities import ModelIdentityIndex, StateAssignment
from shoal.actors.controller.state.ray_kv import RayKVBackupStore
from shoal.actors.controller.state.repair import StateFolderRepair
from shoal.actors.controller.state.store import Cordon, FleetState, FleetStateStore
from shoal.actors.controller.target_state import TargetState, config_hash, redact_credentials, short_hash
from shoal.actors.protocol.control import (
    HEARTBEAT_SECONDS,
    ExpertLoadReport,
    FleetEvent,
    FleetMetricsSnapshot,
    GatewayHeartbeat,
    Heartbeat,
    HeartbeatReply,
    MetricSamples,
    PeerLoad,
    RoutingTable,
)
from shoal.actors.protocol.controller_client import AnyActorHandle, session_folder
from shoal.actors.protocol.profiling import ProfileRequest
from shoal.actors.replica import heap
from shoal.actors.storage.conversation_store import ConversationStore
from shoal.configs.errors import FleetError, RefusedError, StartupError, reraise_as, wrap_os_errors
from shoal.configs.settings import ModelSettings, Settings, prefix_errors_with_model
from shoal.engine.background_tasks import BackgroundTasks

PROBE_AFTER_TICKS = 2
REPAIR_INTERVAL_SECONDS = 2.0

_HISTORY = 256
_WATCH_SECONDS = 30
_SURVEY_SECONDS = 3  # while nothing is changing
_ROLL_CALL_SECONDS = 3  # that a new controller listens for the replicas and gateways that it has inherited
_GATEWAY_SECONDS = 120  # that a new fleet waits for its gateway to be deployed
_ERROR_SECONDS = 2  # for a refusal to reach its caller


def _end() -> None:
    ray.kill(ray.get_runtime_context().current_actor)


def _desire_of(model: ModelSettings, assignment: StateAssignment, known: FleetState, running: bool) -> TargetState:
    """Returns what a config makes of a model, with what /admin did to it under any earlier name."""
    for name, desire in known.models.items():
        if known.folder_key_of(name) == assignment.keys[model.name] and (name == model.name or not running):
            with prefix_errors_with_model(model.name):
                return desire.with_config(model, running)
    return TargetState.from_settings(model)


class _OpenStateFiles(NamedTuple):
    """The state folder, once the controller has opened it."""

    store: FleetStateStore
    identities: ModelIdentityIndex
    upkeep: StateFolderRepair


class Controller:
    """A method that refuses what it is asked raises RefusedError, and one that fails FleetError. For the launcher,
    `apply` raises StartupError instead."""

    def __init__(self, fleet: str, state_dir: str | None) -> None:
        heap.start_malloc_trim_thread()
        context = ray.get_runtime_context()
        self._deployer, self._id = serve.ServeDeployer(fleet, context.current_actor), context.get_actor_id() or ""
        self._notices: deque[FleetEvent] = deque(maxlen=_HISTORY)
        self._expelled: deque[str] = deque(maxlen=_HISTORY)
        self._numbers, self._version = itertools.count(), uuid.uuid4().hex
        self._changed, self._stirred, self._one_change = asyncio.Event(), asyncio.Event(), asyncio.Lock()
        self._tasks = BackgroundTasks()
        self._model_controls = ModelControlTable(
            self._id, ray.util.get_node_ip_address(), state_dir is not None, self._announce
        )
        self._roll_called = asyncio.Event()
        self._restarted: bool = context.was_current_actor_reconstructed
        self._state_dir, self._reconciler = state_dir, Reconciler(FleetState(), self._announce)
        self._folder = Path(state_dir) if state_dir else session_folder() / self._id
        self._copies = RayKVBackupStore(self._id)
        self._conversations = ConversationStore(self._folder)
        self._files: _OpenStateFiles | None = None
        self._faults: dict[str, str] = {}  # the last of each loop, so that one which lasts is logged once
        if self._restarted:
            self._resume()

    # From the launcher and the operator

    async def apply(self, settings: Settings, once: bool) -> None:
        """Takes the config: the first, or a new one for a running fleet. With `once`, not one that it had last,
        though that may have been rolled back since. A controller that is refused its first config ends."""
        async with self._one_change:
            try:
                with reraise_as(StartupError), wrap_os_errors(f"cannot keep the fleet's state in {self._folder}"):
                    await self._configure(settings, once)
            finally:
                self._shut_idle_desks()
                asyncio.get_running_loop().call_later(_ERROR_SECONDS, self._end_if_unconfigured)

    async def update_model(self, model: str, values: Mapping[str, Any]) -> None:
        async with self._one_change:
            state = self._reconciler.state
            if model not in state.models:
                raise RefusedError(f"{model} has been taken out of the fleet")
            await self._open_desks()
            with reraise_as(RefusedError, only=StartupError):
                desire = state.models[model].with_admin_changes(values)
                if not desire.rank_resources:  # it takes new replicas
                    await self._model_controls.require(model).registry.check_settings(desire.settings)
                desires = await self._plan(state.models | {model: desire}, state.wait_for_nodes)
            self._adopt(structs.replace(state, models=desires))

    async def drain(self, node: str, drained: bool) -> None:
        """Undraining lifts a quarantine too."""
        keeper = self._reconciler
        keeper.nodes.alive = await asyncio.to_thread(serve.list_nodes)
        if not (names := keeper.nodes.aliases_of(node)):
            raise RefusedError("there is no such node; /admin/status lists their addresses and ids")
        kept = {name: bar for name, bar in keeper.state.cordons.items() if drained or name not in names}
        barred = kept | ({node: Cordon("drained")} if drained else {})
        self._open_files().store.save(structs.replace(keeper.state, cordons=barred))
        keeper.state.cordons.clear()
        keeper.state.cordons.update(barred)
        self._announce(f"node {node} {'is being drained' if drained else 'may take replicas again'}")

    async def rebalance(self, model: str) -> list[RebalanceResult]:
        """Of each of the model's replicas that was there throughout."""
        await asyncio.sleep(2.5 * HEARTBEAT_SECONDS)  # for the counts of the steps that have just run
        own = [member.balancer for member in self._reconciler.replicas.for_model(short_hash(model)) if member.balancer]
        return list(filter(None, await asyncio.gather(*(balancer.rebalance(force=True) for balancer in own))))

    async def start_profile(self, model: str, order: ProfileRequest, replica: str | None) -> list[str]:
        return await profiles.start_profile(self._reconciler.replicas.for_model(short_hash(model)), order, replica)

    async def stop_profile(self, model: str) -> list[dict[str, object]]:
        return await profiles.stop_profile(self._reconciler.replicas.for_model(short_hash(model)))

    async def status(self) -> dict[str, Any]:
        short = any(status.num_unplaced_replicas(self._reconciler, name) for name in self._reconciler.state.models)
        free = await asyncio.to_thread(serve.free_resources) if short else {}
        return status.describe_fleet(self._reconciler, await self._open_desks(), free, self._notices)

    async def close(self) -> None:
        """Removes the replicas, and starts no more."""
        for task in self._tasks - {asyncio.current_task()}:
            task.cancel()
        await asyncio.to_thread(self._deployer.stop_all)
        if self._files and self._reconciler.state.owner and self._state_dir:
            await self._repair_state()
        await self._conversations.call("close", self._state_dir is None)
        if not self._state_dir:
            await asyncio.to_thread(shutil.rmtree, self._folder, ignore_errors=True)
        self._copies.clear()

    # From trainers, by way of gateways

    async def call_model_control(self, model: str, verb: str, *arguments: object) -> Any:
        await self._await_roll_call()
        return await (await self._open_desks()).require(model).call(verb, *arguments)

    async def long_poll(self, model: str, board: str, who: str, done: int | None, answer: object) -> tuple[int, object]:
        """For replicas and gateways."""
        return await (await self._open_desks()).require(model).long_poll_host(board).poll(who, done, answer)

    # From replicas

    async def on_heartbeat(
        self, report: Heartbeat, actor: AnyActorHandle | None, experts: ExpertLoadReport | None
    ) -> HeartbeatReply | None:
        """None asks for the replica's actor handle, and tells one that is starting to wait."""
        self._wake()
        member = self._reconciler.replicas.get(report.id)
        if not member or report.id in self._expelled or not (actor or member.actor):
            return None
        before = member.heartbeat
        if before and before.ranks[0] != replace(report.ranks[0], weight_bytes=before.ranks[0].weight_bytes):
            member.is_evicted = True
            return None
        if member.is_stopping and not (before or report.state == "draining"):
            return None
        if not before and report.state == "starting" and self._reconciler.should_delay_start(report, time.monotonic()):
            member.silent_ticks = 0
            return None
        desk = self._model_controls.get(report.model)
        abreast = (
            desk.coordinator.replicas.is_up_to_date(report.id)
            if desk
            else report.model not in self._reconciler.state.models
        )
        if report.state == "ready" and not (member.is_serving or abreast):  # it has missed a change while it loaded
            report = replace(report, state="starting")
        member.actor, orders = actor or member.actor, self._reconciler.on_heartbeat(member, report, time.monotonic())
        if before is None or before.state != report.state:
            self._announce(f"{report.model}: replica {report.id} {status.describe_replica_state(report)}")
        return replace(orders, placement=self._balance(member, report, experts).target) if experts else orders

    async def on_replica_stopped(self, replica: str) -> None:
        if member := self._reconciler.replicas.get(replica):
            self._reconciler.mark_stopped(member, "has stopped")

    async def on_replica_crashed(self, replica: str, reason: str) -> None:
        if member := self._reconciler.replicas.get(replica):
            self._reconciler.on_replica_lost(member, f"crashed: {reason}", time.monotonic())

    async def on_replica_start_failed(self, replica: str, cause: str) -> None:
        if member := self._reconciler.replicas.get(replica):
            self._reconciler.on_start_failed(member, cause, time.monotonic())

    async def emit_event(self, text: str, failure: bool = False) -> None:
        self._announce(text, failure)

    # From gateways

    async def on_gateway_heartbeat(self, report: GatewayHeartbeat) -> PeerLoad:
        keeper, now = self._reconciler, time.monotonic()
        for member in filter(None, map(keeper.replicas.get, report.nan_replicas)):
            keeper.on_nan_output(member, now)
        if any(
            report.demands[name].num_queued_sequences and not d.num_replicas
            for name, d in keeper.state.models.items()
            if name in report.demands
        ):
            self._stirred.set()
        return keeper.gateway_load.on_heartbeat(report, now)

    async def call_conversation_store(self, verb: str, *arguments: object) -> Any:
        return await self._conversations.call(verb, *arguments)

    async def get_metrics(self, gateway: str, counts: MetricSamples) -> FleetMetricsSnapshot:
        keeper = self._reconciler
        return FleetMetricsSnapshot(
            gateway_samples=keeper.gateway_load.aggregate_metrics(gateway, counts),
            engine_counters=keeper.engine_counters.by_model,
            num_queued_sequences={name: keeper.gateway_load.num_queued_sequences(name) for name in keeper.state.models},
            heartbeats=keeper.replicas.heartbeats(),
            experts={name: member.balancer.status for name, member in keeper.replicas.items() if member.balancer},
        )

    async def get_routing_table(self, known_version: str | None) -> RoutingTable:
        """Waits, for a while, until there is a version other than the one known."""
        self._wake()
        if known_version == self._version:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _WATCH_SECONDS)
        models, reports = self._reconciler.state.models, self._reconciler.replicas.heartbeats()
        return RoutingTable(
            self._version,
            {name: desire.settings for name, desire in models.items()},
            {name: desire.num_replicas for name, desire in models.items()},
            {name: desire.num_prefill_replicas for name, desire in models.items()},
            any(desire.fallback and (desire.num_replicas or desire.num_prefill_replicas) for desire in models.values()),
            {name: {r.id: r for r in reports if r.model == name and r.state == "ready"} for name in models},
            tuple(self._expelled),
            tuple(self._notices),
        )

    # Its own work

    def _end_if_unconfigured(self) -> None:
        if not (self._reconciler.state.owner or self._one_change.locked()):
            _end()

    def _resume(self) -> None:
        """Goes on from the state of the process before. With none, it waits for a config as a new controller does."""
        try:
            state = self._open_files(resume=True).store.load()
        except StartupError as error:
            state = FleetState()
            self._announce(f"the controller has restarted without its state: {error}", True)
        if state.owner == self._id:
            self._reconciler = Reconciler(state, self._announce)
        else:
            self._close_files()

    def _open_files(self, resume: bool = False) -> _OpenStateFiles:
        if not self._files:
            store = FleetStateStore(self._folder, self._copies, resume)
            try:
                identities = ModelIdentityIndex(store.state_folder, self._state_dir is not None, resume)
            except StartupError:
                store.state_folder.release()
                raise
            self._files = _OpenStateFiles(
                store,
                identities,
                StateFolderRepair(store.state_folder, self._model_controls, self._conversations, self._announce),
            )
        return self._files

    def _close_files(self) -> None:
        if self._files:
            self._files.store.state_folder.release()
        self._files = None

    async def _open_desks(self) -> ModelControlTable:
        state = self._reconciler.state
        for name, desire in list(state.models.items()):
            if name not in self._model_controls:
                home = self._open_files().store.state_folder
                await self._model_controls.open(
                    desire.settings, state.folder_key_of(name), self._reconciler, home, resume=True
                )
        return self._model_controls

    def _shut_idle_desks(self) -> None:
        """Closes those of the models that are not in the fleet, and have no replica or gateway left."""
        keeper = self._reconciler
        for name in self._model_controls.keys() - keeper.state.models.keys():
            if not (keeper.replicas.for_model(short_hash(name)) or keeper.gateway_load.gateway_ids(name)):
                self._model_controls.close(name)

    async def _await_roll_call(self) -> None:
        """Waits until a restarted controller knows its replicas and gateways, so that a change leaves out none."""
        self._wake()
        await self._roll_called.wait()

    async def _configure(self, settings: Settings, once: bool) -> None:
        if settings.state_dir != self._state_dir:
            raise StartupError("state-dir cannot change while the fleet runs; stop it first")
        running = bool(self._reconciler.state.owner)
        config = config_hash(settings.models, settings.wait_for_nodes)
        if running:
            known = self._reconciler.state
            desks = await self._open_desks()
            same = all(m.name in desks and desks[m.name].registry.is_configured(m) for m in settings.models)
            if once and same and known.config_hash == config:
                return
            await self._await_roll_call()
        else:
            self._close_files()  # the operator may have mended them since a config was refused
            known = self._open_files().store.load()  # from the cluster before this one
            await self._conversations.call("check")
            self._reconciler = Reconciler(FleetState(cordons=known.cordons), self._announce)

        identities = self._open_files().identities
        assignment = await asyncio.to_thread(identities.assign, settings.models, known, running)
        desires = {model.name: _desire_of(model, assignment, known, running) for model in settings.models}
        for name, desire in desires.items():
            if name not in self._reconciler.state.models:
                await self._open_new_desk(desire.settings, assignment.keys[name])
        desires = await self._plan(desires, settings.wait_for_nodes)
        async with contextlib.AsyncExitStack() as changes:
            for name, desire in desires.items():
                await changes.enter_async_context(
                    self._model_controls[name].registry.apply_config(desire.settings, running)
                )
            self._model_controls.check_names(desires)
            identities.save(assignment)
            try:
                self._adopt(
                    structs.replace(
                        self._reconciler.state,
                        owner=self._id,
                        config_hash=config,
                        wait_for_nodes=settings.wait_for_nodes,
                        models=desires,
                        folder_keys=assignment.keys,
                    )
                )
            except FleetError:
                identities.undo()
                raise
        await asyncio.to_thread(identities.confirm, assignment)
        for notice in assignment.events:
            self._announce(notice)
        await self._repair_state()

    async def _open_new_desk(self, model: ModelSettings, key: str) -> None:
        """Opens the desk of a model that joins the fleet, and checks what an earlier cluster left there."""
        with prefix_errors_with_model(model.name):
            desk = await self._model_controls.open(
                model, key, self._reconciler, self._open_files().store.state_folder, resume=False
            )
            archive = desk.coordinator.weight_store
            await archive.run_in_thread(archive.verify_against_checkpoint, model)
            await asyncio.to_thread(desk.registry.lora_store.verify_files)

    async def _plan(self, desires: dict[str, TargetState], wait_for_nodes: bool) -> dict[str, TargetState]:
        """Returns the desires, with those that are new settled for this cluster."""
        keeper = self._reconciler
        keeper.nodes.alive = await asyncio.to_thread(serve.list_nodes)
        new = {name: desire for name, desire in desires.items() if not desire.rank_resources}
        asked = [
            self._model_controls[name].coordinator.weight_store.config_for_current(
                replace(desire.settings_for_planning(), served_model_name=name)
            )
            for name, desire in new.items()
        ]
        running = [
            desire.resource_plan
            for desire in desires.values()
            if desire.rank_resources and (desire.num_replicas or desire.num_prefill_replicas)
        ]
        nodes = [node.resources for node in keeper.nodes.alive]
        plans = await asyncio.to_thread(plan_resources, asked, running, nodes, wait_for_nodes) if new else []
        planned = dict(desires)
        for (name, desire), plan in zip(new.items(), plans, strict=True):
            if (context := plan[0].max_model_len) != desire.settings.max_model_len:
                if desire.fallback:
                    remedy = "set kv-cache-memory-bytes"
                    raise RefusedError(f"{name}: too little memory for the context in this layout; {remedy}")
                self._announce(f"warning: {name}: its whole context does not fit, so --max-model-len is {context}")
            planned[name] = desire.with_resource_plan(plan)
        return planned

    def _adopt(self, new: FleetState) -> None:
        """Saves a new state, and only then acts on it."""
        self._open_files().store.save(new)
        state = self._reconciler.state
        state.owner = new.owner
        state.config_hash = new.config_hash
        state.wait_for_nodes = new.wait_for_nodes
        state.folder_keys = new.folder_keys
        self._reconciler.set_targets(new.models)
        self._publish()
        self._wake()

    def _balance(self, member: ReplicaState, report: Heartbeat, experts: ExpertLoadReport) -> ExpertLoadBalancer:
        desire = self._reconciler.state.models.get(report.model)
        member.balancer = member.balancer or ExpertLoadBalancer(
            experts, False, lambda text: self.emit_event(f"{report.model}: replica {report.id} {text}")
        )
        member.balancer.automatic = desire is not None and desire.settings.rebalance == "auto"
        member.balancer.observe(experts)
        return member.balancer

    def _announce(self, text: str, failure: bool = False) -> None:
        text = redact_credentials(text)
        logging.getLogger("shoal").warning(text)
        self._notices.append(FleetEvent(next(self._numbers), text, failure, time.time()))
        self._publish()

    def _publish(self) -> None:
        for name, member in self._reconciler.replicas.items():
            if member.is_stopping and not member.heartbeat and member.actor and name not in self._expelled:
                self._expelled.append(name)
        self._version = uuid.uuid4().hex
        self._changed.set()
        self._changed = asyncio.Event()
        self._stirred.set()

    def _wake(self) -> None:
        """A restarted actor runs nothing until it is called."""
        if not self._tasks and self._reconciler.state.owner == self._id:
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
        keeper, began, surveyed = self._reconciler, time.monotonic(), float("-inf")
        roll_call, gateway_due = None, began + _GATEWAY_SECONDS
        while True:
            self._stirred.clear()
            with self._surviving("reconciling the fleet"):  # Serve's own controller may be restarting
                changing = not keeper.replicas or any(m.is_stopping or not m.is_ready for m in keeper.replicas.values())
                if time.monotonic() - surveyed > (HEARTBEAT_SECONDS if changing else _SURVEY_SECONDS):
                    survey, surveyed = await asyncio.to_thread(self._deployer.snapshot), time.monotonic()
                    keeper.on_cluster_snapshot(survey, surveyed)
                    inherits = bool(survey.replicas) or self._restarted  # with no replica, it may still have gateways
                    roll_call = roll_call or surveyed + (_ROLL_CALL_SECONDS if inherits else 0)
                    if survey.gateway_status:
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
        keeper = self._reconciler
        conductors = {name: desk.coordinator for name, desk in (await self._open_desks()).items()}
        keeper.autoscaling_suspended = {
            name for name, own in conductors.items() if own.hold != "none" or own.weight_store.current_damage
        }
        async with self._one_change:
            self._shut_idle_desks()
            starts, barred = keeper.reconcile(time.monotonic()), keeper.nodes.cordoned_ids()
            self._open_files().store.file.save_best_effort(keeper.state)
        for member in list(keeper.replicas.values()):
            if member.is_stopping and member.stopped_gracefully not in (False, member.is_serving):
                gracefully = member.is_serving
                await asyncio.to_thread(self._deployer.stop, member.replica_id, gracefully)
                member.stopped_gracefully = gracefully
                if not gracefully:
                    keeper.mark_stopped(member, "has stopped")
        if len(starts) and await asyncio.to_thread(self._deployer.start, starts, barred):
            keeper.replicas |= {post.id: ReplicaState(post, time.monotonic(), barred) for post in starts}

    async def _patrol(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            with self._surviving("watching the replicas"):
                self._reconciler.check_health(time.monotonic())
                for member in self._reconciler.replicas.values():
                    if member.silent_ticks == PROBE_AFTER_TICKS and member.heartbeat:
                        self._tasks.start(self._probe(member))
            with self._surviving("watching the trainers"):
                for desk in self._model_controls.values():
                    desk.transactions.check_lease(time.monotonic())
                    desk.registry.schedule_garbage_collection()

    async def _tend(self) -> None:
        while True:
            with self._surviving("tending the state folder"):
                await self._repair_state()
                for desk in self._model_controls.values() if self._roll_called.is_set() else ():
                    desk.coordinator.prune_subscribers()
                    desk.registry.prune_subscribers()
            await asyncio.sleep(REPAIR_INTERVAL_SECONDS)

    async def _repair_state(self) -> None:
        await self._open_desks()
        files = self._open_files()
        await files.upkeep.run([files.identities.file.repair, files.store.file.repair])

    async def _probe(self, member: ReplicaState) -> None:
        """Finds a dead process long before its silence would."""
        while member.actor and member.heartbeat and member.silent_ticks >= PROBE_AFTER_TICKS:
            try:
                await member.actor.__ray_ready__.remote()
            except ActorDiedError:
                self._reconciler.on_replica_lost(member, "died", time.monotonic())
            except RayError:
                pass  # unreachable for now
            await asyncio.sleep(HEARTBEAT_SECONDS)
