"""Keeps the fleet as it should be. From the saved state and what is known of replicas, nodes and traffic, it
asks the policies what to do. It calls neither Ray nor Serve: the actor does that."""

import secrets
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from msgspec import structs

from shoal.actors.controller.engine_counters import EngineCounterTotals
from shoal.actors.controller.load import GatewayLoadTracker
from shoal.actors.controller.nodes import NodeTracker
from shoal.actors.controller.replicas import ReplicaState, ReplicaTable
from shoal.actors.controller.resources import ResourcePlan, insufficient_resources
from shoal.actors.controller.serve import ClusterSnapshot, ReplicaID
from shoal.actors.controller.state.store import FleetState
from shoal.actors.controller.target_state import TargetState, short_hash
from shoal.actors.policies import autoscaling, health, rollout
from shoal.actors.protocol.control import HEARTBEAT_SECONDS, LOADING_TIMEOUT_SECONDS, Heartbeat, HeartbeatReply
from shoal.configs.layout import read_parallel_layout
from shoal.configs.settings import PREFILL_ROLES

SCHEDULING_TIMEOUT_SECONDS = 3  # that a new replica waits for room before an old one makes it
NEW_NODE_TIMEOUT_SECONDS = 600  # the same, where Ray's autoscaler may be bringing a node
STRAGGLER_SECONDS = 30
FAILURE_RESET_SECONDS = 60  # without a failure, after which the next one counts as the first
MIN_HEALTHY_SECONDS = 15  # of serving, after which the loss of a replica is no reason to wait before the next
CRASHES_TO_ROLL_BACK = 3

EmitEvent = Callable[[str, bool], None]  # a notice, and whether it is of a failure


@dataclass
class _FailureHistory:
    in_a_row: int = 0
    last: float = float("-inf")
    last_loss: float = float("-inf")  # also of replicas that had served, which hold up no start
    of_change: int = 0  # among replicas with new settings, while those are on trial
    replaced: tuple[TargetState, float] | None = None  # the settings before, and when their last replica went

    def is_recent(self, now: float) -> bool:
        return now - self.last <= FAILURE_RESET_SECONDS


class Reconciler:
    def __init__(self, state: FleetState, emit_event: EmitEvent) -> None:
        self.state, self._say = state, emit_event
        self.replicas, self.nodes, self.gateway_load, self.engine_counters = (
            ReplicaTable(),
            NodeTracker(state.cordons),
            GatewayLoadTracker(),
            EngineCounterTotals(),
        )
        self.autoscaling_suspended: set[str] = (
            set()
        )  # models that must not autoscale: paused, or with weights that are lost
        self._scalers: dict[tuple[str, bool], autoscaling.Autoscaler] = {}  # by model and pool
        self._failures: defaultdict[str, _FailureHistory] = defaultdict(_FailureHistory)

    def model_name_of(self, member: ReplicaState) -> str | None:
        return next((name for name in self.state.models if short_hash(name) == member.replica_id.model_tag), None)

    def set_targets(self, models: dict[str, TargetState]) -> None:
        for name, desire in models.items():
            old = self.state.models.get(name)
            for prefills in PREFILL_ROLES:
                if old and old.pool_size(prefills) != desire.pool_size(prefills):
                    self._scalers.pop((name, prefills), None)  # so the new size stands for a whole delay
                    self._say_size(name, desire, prefills, "as it was asked to")
            if old and old.revision != desire.revision:
                self._failures.pop(name, None)
                self._say(f"{name}: replacing its replicas one by one, for new settings", False)
        for name in self.state.models.keys() - models.keys():
            self._failures.pop(name, None)
            for prefills in PREFILL_ROLES:
                self._scalers.pop((name, prefills), None)
        self.state.models = models

    def on_cluster_snapshot(self, survey: ClusterSnapshot, now: float) -> None:
        self.nodes.alive = survey.nodes
        for post in survey.replicas:
            self.replicas.setdefault(post.id, ReplicaState(post, now, None))
        count = len(self.replicas)
        for member in list(self.replicas.values()):
            if not (seen := survey.replicas.get(member.replica_id)):
                self.mark_stopped(member, "has stopped")
                del self.replicas[member.replica_id.id]
            elif seen.status == "DELETING":
                member.is_stopping = True
                if (
                    seen.is_placed is not None and member.stopped_gracefully is False
                ):  # Serve has tried once more meanwhile
                    member.stopped_gracefully = None
            elif seen.status == "DEPLOY_FAILED":
                self.on_start_failed(member, seen.message, now)
            elif seen.is_placed or member.heartbeat:
                member.is_placed, member.unschedulable_since = True, None
                member.has_served |= seen.status == "RUNNING"
            elif seen.is_placed is not None and member.unschedulable_since is None:
                member.unschedulable_since = now
        for member in self.replicas.values() if len(self.replicas) < count else ():
            member.unschedulable_since = (
                member.unschedulable_since and now
            )  # each gets time to take the room that was left

    def on_heartbeat(self, member: ReplicaState, report: Heartbeat, now: float) -> HeartbeatReply:
        self.engine_counters.add(member.heartbeat, report)
        self.replicas.set_heartbeat(member, report)
        member.is_placed, member.unschedulable_since, member.silent_ticks = True, None, 0
        if member.is_serving and member.serving_since is None:
            member.has_served, member.serving_since = True, now
        member.work_history.append(report.stats.work)
        donors = [] if member.is_serving else self.replicas.sample_file_sources(member)
        return HeartbeatReply(self.replicas.host_positions(report), None, donors, member.profile)

    def should_delay_start(self, report: Heartbeat, now: float) -> bool:
        """While calls wait for a first token, replicas that would share its cores let the first one go ahead."""
        desire, others = self.state.models.get(report.model), self.replicas.heartbeats()
        others = [other for other in others if other.model == report.model]
        if not (desire and desire.is_cpu_only) or any(other.stats.work.steps for other in others):
            return False
        beside = any(other.ranks[0].node == report.ranks[0].node for other in others)
        return beside and self.gateway_load.autoscaling_metrics(report.model, [], now).num_calls > 0

    def mark_stopped(self, member: ReplicaState, how: str) -> None:
        if member.balancer:
            member.balancer.close()
        report, member.balancer, member.is_stopping = member.heartbeat, None, True
        self.replicas.set_heartbeat(member, None)
        if report:
            self._say(f"{report.model}: replica {report.id} {how}", False)

    def on_replica_lost(self, member: ReplicaState, how: str, now: float) -> None:
        name, nodes, expected = self.model_name_of(member), member.node_ids, member.is_stopping
        self.mark_stopped(member, how)
        if expected or name is None:
            return
        failures = self._failures[name]
        failures.last_loss = now
        proven = member.serving_since is not None and now - member.serving_since > MIN_HEALTHY_SECONDS
        if not proven and (
            member.requested_at > failures.last or not failures.is_recent(now)
        ):  # one blow may fell several
            failures.in_a_row = failures.in_a_row + 1 if now - failures.last < 2 * FAILURE_RESET_SECONDS else 1
            failures.last = now
        if self._on_trial(name, member):
            failures.of_change += 1
            if failures.of_change >= CRASHES_TO_ROLL_BACK:
                self._roll_back(name, f"{CRASHES_TO_ROLL_BACK} of the new replicas were lost")
        else:
            self._strike(nodes, name)

    def on_start_failed(self, member: ReplicaState, cause: str, now: float) -> None:
        name = self.model_name_of(member)
        if member.is_stopping or name is None:
            return
        if self._on_trial(name, member) and self.state.models[name].fallback:
            self.mark_stopped(member, "could not start")
            self._roll_back(name, cause)
        else:
            self._say(cause, True)
            self.on_replica_lost(member, "could not start", now)

    def on_nan_output(self, member: ReplicaState, now: float) -> None:
        """Its cached pages are suspect too, so it gets no time to hand them over."""
        self._quarantine(sorted(member.node_ids), "a replica gave NaN there")
        self.on_replica_lost(member, "gave NaN where another did not, and was killed", now)

    def check_health(self, now: float) -> None:
        """Once for each tick."""
        self.gateway_load.expire_gateways()
        for member in self.replicas.values():
            if (name := self.model_name_of(member)) and (
                member.heartbeat or (member.is_placed and not member.is_stopping)
            ):
                member.silent_ticks += 1
                limit = max(
                    self.state.models[name].settings.rank_timeout, 0 if member.has_served else LOADING_TIMEOUT_SECONDS
                )
                if member.silent_ticks * HEARTBEAT_SECONDS > limit:
                    self.on_replica_lost(member, "fell silent and was killed", now)
        serving = [member for member in self.replicas.values() if member.is_ready and member.work_history]
        lagging = set(health.find_stragglers([member.recent_speed() for member in serving]))
        for member in serving:
            member.straggling_since = (member.straggling_since or now) if member.replica_id.id in lagging else None
            if member.straggling_since and now - member.straggling_since > STRAGGLER_SECONDS:
                member.straggling_since = None
                self._quarantine(
                    sorted(member.node_ids), f"a replica was over {health.STRAGGLER_SLOWDOWN} times slower there"
                )

    def reconcile(self, now: float) -> dict[ReplicaID, ResourcePlan]:
        """Marks the members that are to stop, and gives the replicas to start."""
        offered = {short_hash(name) for name in (*self.state.models, *self.gateway_load.model_names())}
        for member in self.replicas.values():  # a model that was taken out serves until its last gateway has drained
            member.is_stopping |= member.replica_id.model_tag not in offered
        starts: dict[ReplicaID, ResourcePlan] = {}
        for name in self.state.models:
            reopened = self._is_stranded(name, now) and self._reopen_for(name)
            for prefills in PREFILL_ROLES:
                self._autoscale(name, prefills, now)
            if not reopened:  # or new settings would be rolled back for lack of the room that they have just got
                self._judge_change(name, now)
            for prefills in PREFILL_ROLES:
                starts |= self._move(name, prefills, now)
        return starts

    def _move(self, name: str, prefills: bool, now: float) -> dict[ReplicaID, ResourcePlan]:
        desire, failures = self.state.models[name], self._failures[name]
        moves = rollout.plan_rollout(desire.pool_size(prefills), self._entries(name, now, prefills))
        by_reason = defaultdict[str, list[str]](list)
        for replica in moves.to_stop:
            self.replicas[replica].is_stopping = True
            by_reason[self._why_stop(self.replicas[replica], desire)].append(replica)
        for reason, replicas in by_reason.items():
            which = f"replica {replicas[0]}" if len(replicas) == 1 else f"{len(replicas)} replicas"
            self._say(f"{name}: stopping {which}, {reason}", False)
        count = moves.num_to_start if now >= failures.last + health.restart_backoff_seconds(failures.in_a_row) else 0
        return {
            ReplicaID(short_hash(name), desire.revision, secrets.token_hex(4), prefills): desire.resource_plan
            for _ in range(count)
        }

    def _why_stop(self, member: ReplicaState, desire: TargetState) -> str:
        if member.replica_id.revision != desire.revision:
            return "for other settings"
        if member.is_evicted or member.node_ids & self.nodes.cordoned_ids():
            return "to leave a drained or quarantined node"
        return "for lack of room" if member.unschedulable_since else "since there are more than are wanted"

    def _autoscale(self, name: str, prefills: bool, now: float) -> None:
        desire, members = self.state.models[name], self.replicas.for_model(short_hash(name), prefills)
        model, size = desire.settings, desire.pool_size(prefills)
        if name in self.autoscaling_suspended:
            self._scalers.pop((name, prefills), None)
        if not (limits := model.pool_limits(prefills)) or name in self.autoscaling_suspended:
            return
        ready = [m.heartbeat for m in members if m.heartbeat and m.is_ready and not m.is_stopping]
        targets = autoscaling.autoscaling_targets(model, desire.is_cpu_only)
        needed = autoscaling.estimate_replicas(
            self.gateway_load.autoscaling_metrics(name, ready, now, prefills), targets, size, limits[1]
        )
        scaler = self._scalers.setdefault((name, prefills), autoscaling.Autoscaler(now))
        if any(m.is_placed and not (m.has_served or m.is_stopping) for m in members):  # one is loading
            scaler.restart_scale_down_delay(now)
        if (wanted := model.clamp_replicas(scaler.decide(size, needed, model.scale_down_delay, now), prefills)) != size:
            self.state.models[name] = desire.with_pool_size(prefills, wanted)
            rise = f"since its {needed.limiting_metric} call for {needed.minimum:.1f} replicas"
            fall = "since fewer would have done for the whole scale-down delay"
            self._say_size(name, self.state.models[name], prefills, rise if wanted > size else fall)

    def _say_size(self, name: str, desire: TargetState, prefills: bool, reason: str) -> None:
        self._say(f"{name}: scaling {'its prefill pool ' * prefills}to {desire.pool_size(prefills)}, {reason}", False)

    def _entries(self, name: str, now: float, prefills: bool | None = None) -> list[rollout.RolloutReplica]:
        revision, members = self.state.models[name].revision, self.replicas.for_model(short_hash(name), prefills)
        barred, drained = self.nodes.cordoned_ids(), self.nodes.cordoned_ids(drained_only=True)
        usual = NEW_NODE_TIMEOUT_SECONDS if self.state.wait_for_nodes else SCHEDULING_TIMEOUT_SECONDS
        patience = self.state.models[name].settings.room_timeout or usual
        entries = []
        for member in members:
            standing: rollout.RolloutStanding = "wanted"
            if member.replica_id.revision != revision or member.node_ids & drained or member.is_evicted:
                standing = "outdated"
            elif member.node_ids & barred or (
                member.unschedulable_since is not None and member.excluded_nodes != barred
            ):
                standing = "unwelcome"
            entries.append(
                rollout.RolloutReplica(
                    member.replica_id.id, member.phase(now, patience), standing, member.num_requests, member.node_ids
                )
            )
        return entries

    def _judge_change(self, name: str, now: float) -> None:
        desire, failures, members = (
            self.state.models[name],
            self._failures[name],
            self.replicas.for_model(short_hash(name)),
        )
        if failures.replaced and now - max(failures.replaced[1], failures.last_loss) > FAILURE_RESET_SECONDS:
            failures.replaced = None
        if not desire.fallback:
            return
        phases = [entry.phase for entry in self._entries(name, now)]
        (model, needs), count = desire.resource_plan, max(1, min(desire.num_replicas, phases.count("ready")))
        whole = [node.resources for node in self.nodes.schedulable()]
        if "crowded" in phases and (
            scarce := insufficient_resources(needs, count * read_parallel_layout(model).world_size, whole)
        ):
            self._roll_back(name, f"even without the old replicas, there is too little {scarce[0]} for {count} new")
        elif all(member.replica_id.revision == desire.revision for member in members):
            if "ready" in phases and "starting" not in phases:
                failures.replaced, self.state.models[name] = (
                    (desire.fallback, now),
                    structs.replace(desire, fallback=None),
                )
                self._say(f"{name}: every replica has the new settings", False)
            elif set(phases) == {"crowded"}:
                self._roll_back(name, "the cluster has no room for one new replica")

    def _on_trial(self, name: str, member: ReplicaState) -> bool:
        """New settings are, until they have served for a while everywhere."""
        desire = self.state.models[name]
        return bool(desire.fallback or self._failures[name].replaced) and member.replica_id.revision == desire.revision

    def _roll_back(self, name: str, cause: str) -> None:
        desire, replaced = self.state.models[name], self._failures[name].replaced
        self.state.models[name] = (structs.replace(desire, fallback=replaced[0]) if replaced else desire).rolled_back()
        self._failures.pop(name, None)
        self._say(f"{name}: rolled back to the settings before: {cause}", True)

    def _strike(self, node_ids: frozenset[str], name: str) -> None:
        """A node that fails too often but cannot be quarantined may take another's place, if the model is down."""
        struck, reason = [node for node in node_ids if self.nodes.record_failure(node)], "replicas keep failing there"
        self._quarantine(struck, reason)
        spared = any(node.id in struck for node in self.nodes.schedulable())
        served = any(member.is_serving for member in self.replicas.for_model(short_hash(name), is_prefill=False))
        if spared and not served and self._reopen_for(name):
            self._quarantine(struck, reason)

    def _is_stranded(self, name: str, now: float) -> bool:
        """Whether none of its replicas has found room, though each has tried every node that is open now."""
        members = self.replicas.for_model(short_hash(name), is_prefill=False)
        if {member.phase(now, SCHEDULING_TIMEOUT_SECONDS) for member in members} != {"crowded"}:
            return False
        return {member.excluded_nodes for member in members} == {self.nodes.cordoned_ids()}

    def _reopen_for(self, name: str) -> bool:
        """A suspect node is better than no replica."""
        if node := self.nodes.lift_quarantine(self.state.models[name].resource_plan):
            self._say(f"node {node.address} ({node.id[:8]}) is open again: {name} has no room without it", False)
        return node is not None

    def _quarantine(self, node_ids: list[str], reason: str) -> None:
        for node_id in node_ids:
            if node := self.nodes.quarantine(
                node_id, reason, [desire.resource_plan for desire in self.state.models.values()]
            ):
                self._say(f"node {node.address} ({node.id[:8]}) is quarantined: {reason}", False)
