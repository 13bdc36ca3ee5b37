"""The fleet, as /admin/status shows it."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from shoal.actors.controller.model_control import ModelControl, ModelControlTable
from shoal.actors.controller.reconciler import Reconciler
from shoal.actors.controller.replicas import ReplicaState
from shoal.actors.controller.resources import RayResources, insufficient_resources
from shoal.actors.controller.target_state import short_hash
from shoal.actors.policies.expert_placement import imbalance
from shoal.actors.protocol.control import ExpertLoadStatus, FleetEvent, Heartbeat
from shoal.configs.layout import read_parallel_layout
from shoal.configs.settings import PREFILL_ROLES

_EVENTS = 32


def describe_fleet(
    keeper: Reconciler, desks: ModelControlTable, free: dict[str, RayResources], notices: Iterable[FleetEvent]
) -> dict[str, Any]:
    """`free` is by node, and is needed only if a replica is missing."""
    nodes = []
    for node in keeper.nodes.alive:
        bar = keeper.nodes.cordon_of(node)
        state = "open" if not bar else "quarantined" if bar.until else "drained"
        nodes.append(
            {
                "address": node.address,
                "id": node.id,
                "state": state,
                "reason": bar.reason if bar and bar.until else None,
            }
        )
    models = [_model(keeper, name, desks[name], free) for name in keeper.state.models]
    latest = list(notices)[-_EVENTS:]
    decisions = [{"time": notice.time, "text": notice.text, "failure": notice.is_failure} for notice in latest]
    return {"models": models, "nodes": nodes, "events": [notice.text for notice in latest], "decisions": decisions}


def num_unplaced_replicas(keeper: Reconciler, name: str) -> int:
    """Replicas that should be there and have no room yet."""
    desire, barred = keeper.state.models[name], keeper.nodes.cordoned_ids()
    placed = [
        m
        for m in keeper.replicas.for_model(short_hash(name))
        if m.is_placed and not m.is_stopping and not m.node_ids & barred
    ]
    pools = [member.replica_id.is_prefill for member in placed if member.replica_id.revision == desire.revision]
    return sum(max(0, desire.pool_size(prefills) - pools.count(prefills)) for prefills in PREFILL_ROLES)


def describe_replica_state(report: Heartbeat) -> str:
    source = f", with weights from {report.weights_from}" if report.weights_from else ""
    caveat = f", and is not deterministic: {report.why_not_deterministic}" if report.why_not_deterministic else ""
    return f"is ready ({report.numerics}){source}{caveat}" if report.state == "ready" else f"is {report.state}"


def _model(keeper: Reconciler, name: str, desk: ModelControl, free: dict[str, RayResources]) -> dict[str, Any]:
    desire = keeper.state.models[name]
    model, needs = desire.resource_plan
    room = [free.get(node.id, {}) for node in keeper.nodes.schedulable()]
    ranks = max(
        read_parallel_layout(model.for_pool(pool)).world_size for pool in (False, bool(desire.num_prefill_replicas))
    )
    scarce = insufficient_resources(needs, ranks, room) if free and num_unplaced_replicas(keeper, name) else []
    saved, members = desk.coordinator.weight_store.state, keeper.replicas.for_model(short_hash(name))
    fewest, most = model.replica_limits or (None, None)
    fewest_prefill, most_prefill = model.prefill_replica_limits or (None, None)
    role = (
        "decode" if desire.num_prefill_replicas or any(member.replica_id.is_prefill for member in members) else "both"
    )
    return {
        "name": name,
        "weight_version": saved.current.label,
        "previous_weight_version": saved.previous.label
        if saved.previous and desk.coordinator.weight_store.is_usable(saved.previous)
        else None,
        "lost": desk.describe_lost_files(),
        "paused": saved.paused,
        "asleep": sorted(saved.asleep),
        "adapters": list(desk.registry.entries),
        "pinned_adapters": [adapter for adapter, entry in desk.registry.entries.items() if entry.pinned],
        "desired_replicas": desire.num_replicas,
        "min_replicas": fewest,
        "max_replicas": most,
        "desired_prefill_replicas": desire.num_prefill_replicas,
        "min_prefill_replicas": fewest_prefill,
        "max_prefill_replicas": most_prefill,
        "tensor_parallel_size": model.tensor_parallel_size,
        "pipeline_parallel_size": model.pipeline_parallel_size,
        "data_parallel_size": model.data_parallel_size,
        "on_host": desire.is_cpu_only,
        "changing": desire.fallback is not None,
        "queued": keeper.gateway_load.num_queued_sequences(name),
        "shortage": f"the cluster has too little {' and '.join(scarce)} left for another replica" if scarce else None,
        "replicas": [_replica(m, m.heartbeat, desire.revision, role, desk) for m in members if m.heartbeat],
    }


def _replica(member: ReplicaState, report: Heartbeat, revision: str, role: str, desk: ModelControl) -> dict[str, Any]:
    conductor = desk.coordinator
    regime = conductor.replicas.acknowledged_value(report.id)
    return {
        "id": report.id,
        "state": report.state,
        "role": "prefill" if report.is_prefill else role,
        "outdated": member.replica_id.revision != revision,
        "nodes": list({rank.node_id: rank.node for rank in report.ranks}.values()),
        "pids": [rank.pid for rank in report.ranks],
        "ranks": [asdict(rank) for rank in report.ranks],
        "weight_version": regime.engine_state.version if regime else conductor.weight_store.state.current.label,
        "weights_from": report.weights_from,
        "numerics": report.numerics,
        "deterministic": not report.why_not_deterministic if report.numerics else None,
        "why_not_deterministic": report.why_not_deterministic,
        "running": report.stats.running,
        "waiting": report.stats.waiting,
        "kv_usage": report.stats.kv_usage,
        "limits": {
            "sequences": sum(lane.max_num_seqs for lane in report.engines),
            "rows": sum(lane.max_num_batched_tokens for lane in report.engines),
            "kv_tokens": report.stats.kv_pages * report.stats.page_size,
            "page_size": report.stats.page_size,
        },
        "work": report.stats.work._asdict(),
        "adapters": desk.registry.catalog().names_of(set(report.adapters.resident)),
        "adapter_loads": report.adapters.num_loads,
        "experts": _experts(member.balancer.status) if member.balancer else None,
    }


def _experts(experts: ExpertLoadStatus) -> dict[str, Any]:
    report, load = experts.report, experts.load
    return {
        "imbalance": imbalance(load, report.placement),
        "moved": report.num_moved,
        "longest_pause_seconds": report.longest_pause_seconds,
        "load": load.round().astype(int).tolist(),
        "placement": report.placement.tolist(),
    }
