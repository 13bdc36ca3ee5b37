"""The fleet, as /admin/status shows it."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from shoal.actors.controller.desire import tag
from shoal.actors.controller.keeper import Keeper
from shoal.actors.controller.members import Member
from shoal.actors.controller.resources import Resources, lacking
from shoal.actors.controller.training import Desk, Desks
from shoal.actors.messages import ExpertStatus, Notice, Report
from shoal.actors.policies.placement import imbalance
from shoal.configs.layout import read_layout
from shoal.configs.settings import POOLS

_EVENTS = 32


def describe(keeper: Keeper, desks: Desks, free: dict[str, Resources], notices: Iterable[Notice]) -> dict[str, Any]:
    """`free` is by node, and is needed only if a replica is missing."""
    nodes = []
    for node in keeper.nodes.alive:
        bar = keeper.nodes.bar(node)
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
    decisions = [{"time": notice.time, "text": notice.text, "failure": notice.failure} for notice in latest]
    return {"models": models, "nodes": nodes, "events": [notice.text for notice in latest], "decisions": decisions}


def missing(keeper: Keeper, name: str) -> int:
    """Replicas that should be there and have no room yet."""
    desire, barred = keeper.state.models[name], keeper.nodes.barred()
    placed = [m for m in keeper.members.of(tag(name)) if m.placed and not m.stopping and not m.nodes & barred]
    pools = [member.post.prefills for member in placed if member.post.revision == desire.revision]
    return sum(max(0, desire.size_of(prefills) - pools.count(prefills)) for prefills in POOLS)


def news(report: Report) -> str:
    source = f", with weights from {report.weights_from}" if report.weights_from else ""
    caveat = f", and is not deterministic: {report.why_not_deterministic}" if report.why_not_deterministic else ""
    return f"is ready ({report.numerics}){source}{caveat}" if report.state == "ready" else f"is {report.state}"


def _model(keeper: Keeper, name: str, desk: Desk, free: dict[str, Resources]) -> dict[str, Any]:
    desire = keeper.state.models[name]
    model, needs = desire.plan
    room = [free.get(node.id, {}) for node in keeper.nodes.usable()]
    ranks = max(read_layout(model.for_pool(pool)).size for pool in (False, bool(desire.prefill_size)))
    scarce = lacking(needs, ranks, room) if free and missing(keeper, name) else []
    saved, members = desk.conductor.archive.saved, keeper.members.of(tag(name))
    fewest, most = model.size_limits or (None, None)
    fewest_prefill, most_prefill = model.prefill_limits or (None, None)
    role = "decode" if desire.prefill_size or any(member.post.prefills for member in members) else "both"
    return {
        "name": name,
        "weight_version": saved.current.label,
        "previous_weight_version": saved.previous.label
        if saved.previous and desk.conductor.archive.usable(saved.previous)
        else None,
        "lost": desk.losses(),
        "paused": saved.paused,
        "asleep": sorted(saved.asleep),
        "adapters": list(desk.registry.entries),
        "pinned_adapters": [adapter for adapter, entry in desk.registry.entries.items() if entry.pinned],
        "desired_replicas": desire.size,
        "min_replicas": fewest,
        "max_replicas": most,
        "desired_prefill_replicas": desire.prefill_size,
        "min_prefill_replicas": fewest_prefill,
        "max_prefill_replicas": most_prefill,
        "tensor_parallel_size": model.tensor_parallel_size,
        "pipeline_parallel_size": model.pipeline_parallel_size,
        "data_parallel_size": model.data_parallel_size,
        "on_host": desire.on_host,
        "changing": desire.fallback is not None,
        "queued": keeper.traffic.held(name),
        "shortage": f"the cluster has too little {' and '.join(scarce)} left for another replica" if scarce else None,
        "replicas": [_replica(m, m.report, desire.revision, role, desk) for m in members if m.report],
    }


def _replica(member: Member, report: Report, revision: str, role: str, desk: Desk) -> dict[str, Any]:
    conductor = desk.conductor
    regime = conductor.replicas.obeyed_by(report.id)
    return {
        "id": report.id,
        "state": report.state,
        "role": "prefill" if report.prefills else role,
        "outdated": member.post.revision != revision,
        "nodes": list({rank.node_id: rank.node for rank in report.ranks}.values()),
        "pids": [rank.pid for rank in report.ranks],
        "ranks": [asdict(rank) for rank in report.ranks],
        "weight_version": regime.stance.version if regime else conductor.archive.saved.current.label,
        "weights_from": report.weights_from,
        "numerics": report.numerics,
        "deterministic": not report.why_not_deterministic if report.numerics else None,
        "why_not_deterministic": report.why_not_deterministic,
        "running": report.stats.running,
        "waiting": report.stats.waiting,
        "kv_usage": report.stats.kv_usage,
        "limits": {
            "sequences": sum(lane.seats for lane in report.lanes),
            "rows": sum(lane.rows for lane in report.lanes),
            "kv_tokens": report.stats.kv_pages * report.stats.page_size,
            "page_size": report.stats.page_size,
        },
        "work": report.stats.work._asdict(),
        "adapters": desk.registry.catalog().names(set(report.adapters.seated)),
        "adapter_loads": report.adapters.loads,
        "experts": _experts(member.balancer.status) if member.balancer else None,
    }


def _experts(experts: ExpertStatus) -> dict[str, Any]:
    report, load = experts.report, experts.load
    return {
        "imbalance": imbalance(load, report.placement),
        "moved": report.moved,
        "longest_pause_seconds": report.longest_pause,
        "load": load.round().astype(int).tolist(),
        "placement": report.placement.tolist(),
    }
