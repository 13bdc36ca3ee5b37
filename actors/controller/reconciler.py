"""Decides which replicas to start and stop, so that the fleet converges on its target state.

It gives the policies the saved state and what is known of replicas, nodes and load. It calls neither Ray nor Serve:
`ControlLoops` does that. Every `now` is in seconds on the monotonic clock.
"""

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
from shoal.actors.controller.serve import AppStatus, ClusterSnapshot, ReplicaID
from shoal.actors.controller.state.store import FleetState
from shoal.actors.controller.target_state import TargetState, short_hash
from shoal.actors.policies import autoscaling, health, rollout
from shoal.actors.protocol.control import (
    HEARTBEAT_SECONDS,
    LOADING_TIMEOUT_SECONDS,
    PLAIN_EVENT,
    EventInfo,
    EventKind,
    Heartbeat,
    HeartbeatReply,
)
from shoal.configs.layout import read_parallel_layout
from shoal.configs.settings import PREFILL_ROLES

SCHEDULING_TIMEOUT_SECONDS = 3  # how long a new replica waits for room before an old one is stopped for it
NEW_NODE_TIMEOUT_SECONDS = 600  # the same, where Ray's autoscaler may be bringing a node
# How long a replica must stay much slower than its peers before its nodes are quarantined.
STRAGGLER_SECONDS = 30
FAILURE_RESET_SECONDS = 60  # how long a failure counts as recent; after twice as long, the next starts a new streak
MIN_HEALTHY_SECONDS = 15  # a replica that has served this long is replaced without backoff
CRASHES_TO_ROLL_BACK = 3

EmitEvent = Callable[[str, EventInfo], None]


@dataclass
class _FailureHistory:
    """One model's recent replica failures, for the restart backoff and for rolling new settings back."""

    in_a_row: int = 0
    last: float = float("-inf")  # the time of the last failure that counts towards the backoff
    last_loss: float = float("-inf")  # the time of the last loss, even of a replica that had long served
    num_trial_losses: int = 0  # losses of replicas with new settings, while those are on trial
    # After a rollout has completed: the previous target, and the time of completion. It is kept for a while, so that
    # the new settings can still be rolled back if their replicas crash.
    replaced: tuple[TargetState, float] | None = None

    def is_recent(self, now: float) -> bool:
        return now - self.last <= FAILURE_RESET_SECONDS


class Reconciler:
    """The controller's picture of the fleet, and the decisions that follow from it."""

    def __init__(self, state: FleetState, emit_event: EmitEvent) -> None:
        self._emit_event = emit_event
        self.reset(state)

    def reset(self, state: FleetState) -> None:
        """Starts over from a state, and forgets every replica, node and gateway."""
        self.state = state
        self.replicas = ReplicaTable()
        self.nodes = NodeTracker(state.cordons)
        self.gateway_load = GatewayLoadTracker()
        self.engine_counters = EngineCounterTotals()
        self.autoscaling_suspended: set[str] = set()  # models that are paused, or whose weights are lost
        self._autoscalers: dict[tuple[str, bool], autoscaling.Autoscaler] = {}  # by model name and is_prefill
        self._failures: defaultdict[str, _FailureHistory] = defaultdict(_FailureHistory)  # by model name

    def model_name_of(self, replica: ReplicaState) -> str | None:
        """Returns the name of a replica's model, or None if that model has left the fleet."""
        return next((name for name in self.state.models if short_hash(name) == replica.replica_id.model_tag), None)

    def set_targets(self, models: dict[str, TargetState]) -> None:
        """Replaces every model's target, and tells the operator of new sizes and new settings."""
        for name, target in models.items():
            old = self.state.models.get(name)
            for is_prefill in PREFILL_ROLES:
                if old and old.pool_size(is_prefill) != target.pool_size(is_prefill):
                    self._autoscalers.pop((name, is_prefill), None)  # so the new size stands for a whole delay
                    self._emit_scaling_event(name, target, is_prefill, "as it was asked to")
            if old and old.revision != target.revision:
                self._failures.pop(name, None)
                self._emit_event(f"{name}: replacing its replicas one by one, for new settings", PLAIN_EVENT)
        for name in self.state.models.keys() - models.keys():
            self._failures.pop(name, None)
            for is_prefill in PREFILL_ROLES:
                self._autoscalers.pop((name, is_prefill), None)
        self.state.models = models

    def on_cluster_snapshot(self, snapshot: ClusterSnapshot, now: float) -> None:
        """Takes Serve's view of the cluster: adopts the replicas that are unknown, and forgets those that have gone."""
        self.nodes.alive = snapshot.nodes
        for replica_id in snapshot.replicas:
            self.replicas.setdefault(replica_id.id, ReplicaState(replica_id, now, None))
        num_before = len(self.replicas)
        for replica in list(self.replicas.values()):
            if app := snapshot.replicas.get(replica.replica_id):
                self._on_app_status(replica, app, now)
            else:
                self.take_out_of_service(replica, "has stopped")
                del self.replicas[replica.replica_id.id]
        if len(self.replicas) < num_before:  # each replica that waits gets time to take the room that was freed
            for replica in self.replicas.values():
                if replica.unschedulable_since:
                    replica.unschedulable_since = now

    def _on_app_status(self, replica: ReplicaState, app: AppStatus, now: float) -> None:
        if app.status == "DELETING":
            replica.is_stopping = True
            if app.has_placement_group and replica.stop_requested == "kill":
                replica.stop_requested = None  # Serve has started it once more, so it must be killed again
        elif app.status == "DEPLOY_FAILED":
            kind = EventKind.DIED_WHILE_DEPLOYING if app.process_died else EventKind.DEPLOY_FAILED
            self.on_start_failed(replica, app.message, now, kind if replica.heartbeat else EventKind.FAILURE)
        elif app.is_placed or replica.heartbeat:
            replica.is_placed = True
            replica.unschedulable_since = None
            replica.has_served |= app.status == "RUNNING"
        elif app.has_placement_group and replica.unschedulable_since is None:
            replica.unschedulable_since = now

    def on_heartbeat(self, replica: ReplicaState, heartbeat: Heartbeat, now: float) -> HeartbeatReply:
        """Records a replica's heartbeat, and returns the reply to it."""
        self.engine_counters.add(replica.heartbeat, heartbeat)
        self.replicas.set_heartbeat(replica, heartbeat)
        replica.is_placed = True
        replica.unschedulable_since = None
        replica.silent_ticks = 0
        if replica.is_ready_or_draining and replica.serving_since is None:
            replica.has_served = True
            replica.serving_since = now
        replica.work_history.append(heartbeat.stats.work)
        file_sources = [] if replica.is_ready_or_draining else self.replicas.sample_file_sources(replica)
        return HeartbeatReply(self.replicas.host_positions(heartbeat), None, file_sources, replica.profile)

    def should_delay_start(self, heartbeat: Heartbeat, now: float) -> bool:
        """Returns whether a new CPU replica should wait before it loads its model.

        It waits while the model has calls, no replica has run a step yet, and another replica is on the same node.
        That replica then has the node's cores to itself, and answers the calls sooner.
        """
        target = self.state.models.get(heartbeat.model)
        others = [other for other in self.replicas.heartbeats() if other.model == heartbeat.model]
        if not (target and target.is_cpu_only) or any(other.stats.work.steps for other in others):
            return False
        shares_node = any(other.ranks[0].node == heartbeat.ranks[0].node for other in others)
        return shares_node and self.gateway_load.autoscaling_metrics(heartbeat.model, [], now).num_calls > 0

    def take_out_of_service(self, replica: ReplicaState, how: str, kind: EventKind = EventKind.INFO) -> None:
        """Clears a replica's heartbeat, so that `ControlLoops` kills it rather than drains it.

        `how` completes the event's sentence, as in "has stopped".
        """
        if replica.expert_balancer:
            replica.expert_balancer.close()
        heartbeat = replica.heartbeat
        replica.expert_balancer = None
        replica.is_stopping = True
        self.replicas.set_heartbeat(replica, None)
        if heartbeat:
            info = EventInfo(kind, heartbeat.model, heartbeat.id)
            self._emit_event(f"{heartbeat.model}: replica {heartbeat.id} {how}", info)

    def on_replica_lost(
        self, replica: ReplicaState, how: str, now: float, kind: EventKind = EventKind.REPLICA_LOST
    ) -> None:
        """Records a replica's failure, which may delay the next start, roll settings back or quarantine a node."""
        name = self.model_name_of(replica)
        node_ids = replica.node_ids
        was_stopping = replica.is_stopping
        self.take_out_of_service(replica, how, kind)
        if was_stopping or name is None:
            return
        failures = self._failures[name]
        failures.last_loss = now
        was_healthy = replica.serving_since is not None and now - replica.serving_since > MIN_HEALTHY_SECONDS
        # One cause may end several replicas at once, and they count as one failure.
        is_new_failure = replica.requested_at > failures.last or not failures.is_recent(now)
        if is_new_failure and not was_healthy:
            continues_streak = now - failures.last < 2 * FAILURE_RESET_SECONDS
            failures.in_a_row = failures.in_a_row + 1 if continues_streak else 1
            failures.last = now
        if self._is_on_trial(name, replica):
            failures.num_trial_losses += 1
            if failures.num_trial_losses >= CRASHES_TO_ROLL_BACK:
                self._roll_back(name, f"{CRASHES_TO_ROLL_BACK} of the new replicas were lost")
        else:
            self._record_node_failures(node_ids, name)

    def on_start_failed(
        self, replica: ReplicaState, cause: str, now: float, kind: EventKind = EventKind.FAILURE
    ) -> None:
        """Records that a replica could not start. During a rollout, that rolls the new settings back at once."""
        name = self.model_name_of(replica)
        if replica.is_stopping or name is None:
            return
        if self._is_on_trial(name, replica) and self.state.models[name].fallback:
            self.take_out_of_service(replica, "could not start")
            self._roll_back(name, cause)
        else:
            self._emit_event(cause, EventInfo(kind, name, replica.replica_id.id))
            self.on_replica_lost(replica, "could not start", now, EventKind.INFO)

    def on_nan_output(self, replica: ReplicaState, now: float) -> None:
        """Kills a replica that gave NaN, and quarantines its nodes. Its KV cache is suspect, so it does not drain."""
        self._quarantine(sorted(replica.node_ids), "a replica gave NaN there")
        self.on_replica_lost(replica, "gave NaN where another did not, and was killed", now, EventKind.INFO)

    def check_health(self, now: float) -> None:
        """Looks for silent gateways, silent replicas and stragglers. It must be called once for each tick."""
        self.gateway_load.expire_gateways()
        self._expire_silent_replicas(now)
        self._quarantine_stragglers(now)

    def _expire_silent_replicas(self, now: float) -> None:
        for replica in self.replicas.values():
            name = self.model_name_of(replica)
            if name and (replica.heartbeat or (replica.is_placed and not replica.is_stopping)):
                replica.silent_ticks += 1
                timeout = self.state.models[name].settings.rank_timeout
                if not replica.has_served:
                    timeout = max(timeout, LOADING_TIMEOUT_SECONDS)
                if replica.silent_ticks * HEARTBEAT_SECONDS > timeout:
                    self.on_replica_lost(replica, "fell silent and was killed", now)

    def _quarantine_stragglers(self, now: float) -> None:
        serving = [replica for replica in self.replicas.values() if replica.is_ready and replica.work_history]
        stragglers = set(health.find_stragglers([replica.recent_speed() for replica in serving]))
        for replica in serving:
            if replica.replica_id.id not in stragglers:
                replica.straggling_since = None
            elif not replica.straggling_since:
                replica.straggling_since = now
            elif now - replica.straggling_since > STRAGGLER_SECONDS:
                replica.straggling_since = None
                reason = f"a replica was over {health.STRAGGLER_SLOWDOWN} times slower there"
                self._quarantine(sorted(replica.node_ids), reason)

    def reconcile(self, now: float) -> dict[ReplicaID, ResourcePlan]:
        """Autoscales each model, marks the replicas that must stop, and returns the replicas to start."""
        offered = {short_hash(name) for name in (*self.state.models, *self.gateway_load.model_names())}
        for replica in self.replicas.values():  # a model that was taken out serves until its last gateway has drained
            replica.is_stopping |= replica.replica_id.model_tag not in offered
        starts: dict[ReplicaID, ResourcePlan] = {}
        for name in self.state.models:
            reopened = self._is_stranded(name, now) and self._reopen_for(name)
            for is_prefill in PREFILL_ROLES:
                self._autoscale(name, is_prefill, now)
            if not reopened:  # new settings get time to use a reopened node before they can be rolled back
                self._review_rollout(name, now)
            for is_prefill in PREFILL_ROLES:
                starts |= self._plan_pool(name, is_prefill, now)
        return starts

    def _plan_pool(self, name: str, is_prefill: bool, now: float) -> dict[ReplicaID, ResourcePlan]:
        """Marks the replicas of one pool that must stop, and returns those to start, unless a backoff is running."""
        target = self.state.models[name]
        failures = self._failures[name]
        moves = rollout.plan_rollout(target.pool_size(is_prefill), self._rollout_replicas(name, now, is_prefill))
        ids_by_reason = defaultdict[str, list[str]](list)
        for replica_id in moves.to_stop:
            replica = self.replicas[replica_id]
            replica.is_stopping = True
            ids_by_reason[self._stop_reason(replica, target)].append(replica_id)
        for reason, ids in ids_by_reason.items():
            subject = f"replica {ids[0]}" if len(ids) == 1 else f"{len(ids)} replicas"
            self._emit_event(f"{name}: stopping {subject}, {reason}", PLAIN_EVENT)
        if now < failures.last + health.restart_backoff_seconds(failures.in_a_row):
            return {}
        return {
            ReplicaID(short_hash(name), target.revision, secrets.token_hex(4), is_prefill): target.resource_plan
            for _ in range(moves.num_to_start)
        }

    def _stop_reason(self, replica: ReplicaState, target: TargetState) -> str:
        if replica.replica_id.revision != target.revision:
            return "for other settings"
        if replica.is_evicted or replica.node_ids & self.nodes.cordoned_ids():
            return "to leave a drained or quarantined node"
        return "for lack of room" if replica.unschedulable_since else "since there are more than are wanted"

    def _autoscale(self, name: str, is_prefill: bool, now: float) -> None:
        """Sets the size of one pool from its load, if the pool has autoscaling limits."""
        if name in self.autoscaling_suspended:
            self._autoscalers.pop((name, is_prefill), None)
            return
        target = self.state.models[name]
        model = target.settings
        limits = model.pool_limits(is_prefill)
        if not limits:
            return
        size = target.pool_size(is_prefill)
        pool = [replica for replica in self.replicas.for_model(short_hash(name), is_prefill) if not replica.is_stopping]
        ready = [replica.heartbeat for replica in pool if replica.heartbeat and replica.is_ready]
        metrics = self.gateway_load.autoscaling_metrics(name, ready, now, is_prefill)
        metric_targets = autoscaling.autoscaling_targets(model, target.is_cpu_only)
        needed = autoscaling.estimate_replicas(metrics, metric_targets, size, limits[1])
        autoscaler = self._autoscalers.setdefault((name, is_prefill), autoscaling.Autoscaler(now))
        if any(replica.is_placed and not replica.has_served for replica in pool):  # a replica is loading
            autoscaler.restart_scale_down_delay(now)
        new_size = model.clamp_replicas(autoscaler.decide(size, needed, model.scale_down_delay, now), is_prefill)
        if new_size == size:
            return
        self.state.models[name] = target.with_pool_size(is_prefill, new_size)
        if new_size > size:
            reason = f"since its {needed.limiting_metric} call for {needed.minimum:.1f} replicas"
        else:
            reason = "since fewer would have done for the whole scale-down delay"
        self._emit_scaling_event(name, self.state.models[name], is_prefill, reason)

    def _emit_scaling_event(self, name: str, target: TargetState, is_prefill: bool, reason: str) -> None:
        action = "scaling its prefill pool" if is_prefill else "scaling"
        self._emit_event(f"{name}: {action} to {target.pool_size(is_prefill)}, {reason}", PLAIN_EVENT)

    def _rollout_replicas(self, name: str, now: float, is_prefill: bool | None = None) -> list[rollout.RolloutReplica]:
        """Describes a model's replicas for the rollout policy: those of one pool, or of both if given None."""
        revision = self.state.models[name].revision
        replicas = self.replicas.for_model(short_hash(name), is_prefill)
        cordoned = self.nodes.cordoned_ids()
        drained = self.nodes.cordoned_ids(drained_only=True)
        default_timeout = NEW_NODE_TIMEOUT_SECONDS if self.state.wait_for_nodes else SCHEDULING_TIMEOUT_SECONDS
        scheduling_timeout = self.state.models[name].settings.room_timeout or default_timeout
        entries = []
        for replica in replicas:
            waits_with_old_cordons = replica.unschedulable_since is not None and replica.excluded_nodes != cordoned
            standing: rollout.RolloutStanding = "wanted"
            if replica.replica_id.revision != revision or replica.node_ids & drained or replica.is_evicted:
                standing = "outdated"
            elif replica.node_ids & cordoned or waits_with_old_cordons:
                standing = "unwelcome"
            entries.append(
                rollout.RolloutReplica(
                    replica.replica_id.id,
                    replica.phase(now, scheduling_timeout),
                    standing,
                    replica.num_requests,
                    replica.node_ids,
                )
            )
        return entries

    def _review_rollout(self, name: str, now: float) -> None:
        """Completes a rollout once every replica has the new settings, or rolls it back for lack of room."""
        target = self.state.models[name]
        failures = self._failures[name]
        replicas = self.replicas.for_model(short_hash(name))
        if failures.replaced and now - max(failures.replaced[1], failures.last_loss) > FAILURE_RESET_SECONDS:
            failures.replaced = None
        # `fallback` is the target to roll back to, and is set only while a rollout is under way.
        if not target.fallback:
            return
        phases = [entry.phase for entry in self._rollout_replicas(name, now)]
        model, needs = target.resource_plan
        count = max(1, min(target.num_replicas, phases.count("ready")))
        node_resources = [node.resources for node in self.nodes.schedulable()]
        scarce = []
        if "crowded" in phases:
            scarce = insufficient_resources(needs, count * read_parallel_layout(model).world_size, node_resources)
        if scarce:
            self._roll_back(name, f"even without the old replicas, there is too little {scarce[0]} for {count} new")
        elif all(replica.replica_id.revision == target.revision for replica in replicas):
            if "ready" in phases and "starting" not in phases:
                failures.replaced = (target.fallback, now)
                self.state.models[name] = structs.replace(target, fallback=None)
                self._emit_event(f"{name}: every replica has the new settings", PLAIN_EVENT)
            elif set(phases) == {"crowded"}:
                self._roll_back(name, "the cluster has no room for one new replica")

    def _is_on_trial(self, name: str, replica: ReplicaState) -> bool:
        """Returns whether a replica's settings are on trial, which means that its failure may roll them back.

        New settings are on trial during their rollout, and after it until FAILURE_RESET_SECONDS pass without a loss.
        """
        target = self.state.models[name]
        return bool(target.fallback or self._failures[name].replaced) and replica.replica_id.revision == target.revision

    def _roll_back(self, name: str, cause: str) -> None:
        target = self.state.models[name]
        replaced = self._failures[name].replaced
        if replaced:
            target = structs.replace(target, fallback=replaced[0])
        self.state.models[name] = target.rolled_back()
        self._failures.pop(name, None)
        self._emit_event(f"{name}: rolled back to the settings before: {cause}", EventInfo(EventKind.ROLLED_BACK, name))

    def _record_node_failures(self, node_ids: frozenset[str], name: str) -> None:
        """Counts a failure against some nodes, and quarantines those that have failed too often.

        A quarantined node gets no new replicas. If a failing node escapes quarantine because the fleet needs it, and
        the model has no serving replica, another node's quarantine is lifted, so that this one can be quarantined.
        """
        failing_nodes = [node for node in node_ids if self.nodes.record_failure(node)]
        reason = "replicas keep failing there"
        self._quarantine(failing_nodes, reason)
        escaped_quarantine = any(node.id in failing_nodes for node in self.nodes.schedulable())
        served = any(
            replica.is_ready_or_draining for replica in self.replicas.for_model(short_hash(name), is_prefill=False)
        )
        if escaped_quarantine and not served and self._reopen_for(name):
            self._quarantine(failing_nodes, reason)

    def _is_stranded(self, name: str, now: float) -> bool:
        """Returns whether none of a model's replicas has found room, though each has tried every schedulable node."""
        replicas = self.replicas.for_model(short_hash(name), is_prefill=False)
        if {replica.phase(now, SCHEDULING_TIMEOUT_SECONDS) for replica in replicas} != {"crowded"}:
            return False
        return {replica.excluded_nodes for replica in replicas} == {self.nodes.cordoned_ids()}

    def _reopen_for(self, name: str) -> bool:
        """Lifts one quarantine for a model, since a suspect node is better than no replica. Returns whether it did."""
        if node := self.nodes.lift_quarantine(self.state.models[name].resource_plan):
            self._emit_event(
                f"node {node.address} ({node.id[:8]}) is open again: {name} has no room without it", PLAIN_EVENT
            )
        return node is not None

    def _quarantine(self, node_ids: list[str], reason: str) -> None:
        for node_id in node_ids:
            plans = [target.resource_plan for target in self.state.models.values()]
            if node := self.nodes.quarantine(node_id, reason, plans):
                self._emit_event(f"node {node.address} ({node.id[:8]}) is quarantined: {reason}", PLAIN_EVENT)
