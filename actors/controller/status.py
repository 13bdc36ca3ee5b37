"""Describes the fleet for /admin/status and /metrics."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from shoal.actors.controller.model_control import ModelControl, ModelControlTable
from shoal.actors.controller.reconciler import Reconciler
from shoal.actors.controller.replicas import ReplicaState
from shoal.actors.controller.resources import RayResources, insufficient_resources
from shoal.actors.controller.serve import ClusterNode
from shoal.actors.controller.state.store import Cordon
from shoal.actors.controller.target_state import short_hash
from shoal.actors.policies.expert_placement import imbalance
from shoal.actors.protocol.control import (
    EventKind,
    ExpertLoadStatus,
    FleetEvent,
    FleetMetricsSnapshot,
    Heartbeat,
    MetricSamples,
)
from shoal.configs.layout import read_parallel_layout
from shoal.configs.settings import PREFILL_ROLES

_NUM_EVENTS_SHOWN = 32


def describe_fleet(
    reconciler: Reconciler,
    controls: ModelControlTable,
    free_by_node: dict[str, RayResources],
    events: Iterable[FleetEvent],
) -> dict[str, Any]:
    """Returns the body of /admin/status. The free resources are needed only if a replica is missing."""
    latest = list(events)[-_NUM_EVENTS_SHOWN:]
    holders = {node for control in controls.values() for node in control.coordinator.weight_store.nodes.node_ids()}
    return {
        "models": [_describe_model(reconciler, name, controls[name], free_by_node) for name in reconciler.state.models],
        "nodes": [
            _describe_node(node, reconciler.nodes.cordon_of(node), node.id in holders)
            for node in reconciler.nodes.alive
        ],
        "events": [event.text for event in latest],
        "decisions": [_describe_event(event) for event in latest],
    }


def _describe_event(event: FleetEvent) -> dict[str, Any]:
    rolled_back = event.info.model if event.info.kind is EventKind.ROLLED_BACK else None
    return {"time": event.time, "text": event.text, "failure": event.info.is_failure, "rolled_back": rolled_back}


def collect_metrics(reconciler: Reconciler, gateway_id: str, samples: MetricSamples) -> FleetMetricsSnapshot:
    """Records one gateway's metrics, and returns the whole fleet's."""
    load = reconciler.gateway_load
    return FleetMetricsSnapshot(
        gateway_samples=load.aggregate_metrics(gateway_id, samples),
        engine_counters=reconciler.engine_counters.by_model,
        num_queued_sequences={name: load.num_queued_sequences(name) for name in reconciler.state.models},
        heartbeats=reconciler.replicas.heartbeats(),
        experts={
            name: replica.expert_balancer.status
            for name, replica in reconciler.replicas.items()
            if replica.expert_balancer
        },
    )


def num_unplaced_replicas(reconciler: Reconciler, name: str) -> int:
    """Returns the number of a model's replicas that should exist and have found no room yet."""
    target = reconciler.state.models[name]
    cordoned = reconciler.nodes.cordoned_ids()
    placed_pools = [
        replica.replica_id.is_prefill
        for replica in reconciler.replicas.for_model(short_hash(name))
        if replica.is_placed
        and not replica.is_stopping
        and not replica.node_ids & cordoned
        and replica.replica_id.revision == target.revision
    ]
    return sum(max(0, target.pool_size(pool) - placed_pools.count(pool)) for pool in PREFILL_ROLES)


def describe_replica_state(heartbeat: Heartbeat) -> str:
    """Returns the words that follow "replica X is" in the event for a new state."""
    if heartbeat.state != "ready":
        return heartbeat.state
    text = f"ready ({heartbeat.numerics})"
    if heartbeat.weights_from:
        text += f", with weights from {heartbeat.weights_from}"
    if heartbeat.why_not_deterministic:
        text += f", and is not deterministic: {heartbeat.why_not_deterministic}"
    return text


def _describe_node(node: ClusterNode, cordon: Cordon | None, holds_weights: bool) -> dict[str, Any]:
    state = "open"
    reason = None
    if cordon and cordon.until:
        state = "quarantined"
        reason = cordon.reason
    elif cordon:
        state = "drained"
    return {"address": node.address, "id": node.id, "state": state, "reason": reason, "holds_weights": holds_weights}


def _describe_shortage(reconciler: Reconciler, name: str, free_by_node: dict[str, RayResources]) -> str | None:
    """Returns which resources keep a model's missing replica from starting, or None."""
    if not (free_by_node and num_unplaced_replicas(reconciler, name)):
        return None
    target = reconciler.state.models[name]
    model, needs = target.resource_plan
    pools = (False, bool(target.num_prefill_replicas))
    num_ranks = max(read_parallel_layout(model.for_pool(pool)).world_size for pool in pools)
    free_resources = [free_by_node.get(node.id, {}) for node in reconciler.nodes.schedulable()]
    scarce = insufficient_resources(needs, num_ranks, free_resources)
    return f"the cluster has too little {' and '.join(scarce)} left for another replica" if scarce else None


def _describe_model(
    reconciler: Reconciler, name: str, control: ModelControl, free_by_node: dict[str, RayResources]
) -> dict[str, Any]:
    target = reconciler.state.models[name]
    model, _ = target.resource_plan
    saved = control.coordinator.weight_store.state
    replicas = reconciler.replicas.for_model(short_hash(name))
    fewest, most = model.replica_limits or (None, None)
    fewest_prefill, most_prefill = model.prefill_replica_limits or (None, None)
    has_prefill_pool = target.num_prefill_replicas or any(replica.replica_id.is_prefill for replica in replicas)
    role = "decode" if has_prefill_pool else "both"
    previous_version = None
    if saved.previous and control.coordinator.weight_store.is_usable(saved.previous):
        previous_version = saved.previous.label
    return {
        "name": name,
        "weight_version": saved.current.label,
        "previous_weight_version": previous_version,
        "durable_weight_version": (saved.last_durable or saved.current).label,
        "lost": control.describe_lost_files(),
        "paused": saved.paused,
        "asleep": sorted(saved.asleep),
        "adapters": list(control.registry.entries),
        "pinned_adapters": [adapter for adapter, entry in control.registry.entries.items() if entry.pinned],
        "desired_replicas": target.num_replicas,
        "min_replicas": fewest,
        "max_replicas": most,
        "desired_prefill_replicas": target.num_prefill_replicas,
        "min_prefill_replicas": fewest_prefill,
        "max_prefill_replicas": most_prefill,
        "tensor_parallel_size": model.tensor_parallel_size,
        "pipeline_parallel_size": model.pipeline_parallel_size,
        "data_parallel_size": model.data_parallel_size,
        "on_host": target.is_cpu_only,
        "changing": target.fallback is not None,
        "queued": reconciler.gateway_load.num_queued_sequences(name),
        "shortage": _describe_shortage(reconciler, name, free_by_node),
        "replicas": [
            _describe_replica(replica, replica.heartbeat, target.revision, role, control)
            for replica in replicas
            if replica.heartbeat
        ],
    }


def _describe_replica(
    replica: ReplicaState, heartbeat: Heartbeat, revision: str, role: str, control: ModelControl
) -> dict[str, Any]:
    coordinator = control.coordinator
    replica_target = coordinator.replicas.acknowledged_value(heartbeat.id)
    if replica_target:
        weight_version = replica_target.engine_state.version
    else:
        weight_version = coordinator.weight_store.state.current.label
    return {
        "id": heartbeat.id,
        "state": heartbeat.state,
        "role": "prefill" if heartbeat.is_prefill else role,
        "outdated": replica.replica_id.revision != revision,
        "nodes": list({rank.node_id: rank.node for rank in heartbeat.ranks}.values()),
        "pids": [rank.pid for rank in heartbeat.ranks],
        "ranks": [asdict(rank) for rank in heartbeat.ranks],
        "weight_version": weight_version,
        "weights_from": heartbeat.weights_from,
        "numerics": heartbeat.numerics,
        "deterministic": not heartbeat.why_not_deterministic if heartbeat.numerics else None,
        "why_not_deterministic": heartbeat.why_not_deterministic,
        "running": heartbeat.stats.running,
        "waiting": heartbeat.stats.waiting,
        "kv_usage": heartbeat.stats.kv_usage,
        "limits": {
            "sequences": sum(engine.max_num_seqs for engine in heartbeat.engines),
            "rows": sum(engine.max_num_batched_tokens for engine in heartbeat.engines),
            "kv_tokens": heartbeat.stats.kv_pages * heartbeat.stats.page_size,
            "page_size": heartbeat.stats.page_size,
        },
        "work": heartbeat.stats.work._asdict(),
        "adapters": control.registry.catalog().names_of(set(heartbeat.adapters.resident)),
        "adapter_loads": heartbeat.adapters.num_loads,
        "experts": _describe_experts(replica.expert_balancer.status) if replica.expert_balancer else None,
    }


def _describe_experts(experts: ExpertLoadStatus) -> dict[str, Any]:
    placement = experts.report.placement
    load = experts.load
    return {
        "imbalance": imbalance(load, placement),
        "moved": experts.report.num_moved,
        "longest_pause_seconds": experts.report.longest_pause_seconds,
        "load": load.round().astype(int).tolist(),
        "placement": placement.tolist(),
    }
