"""`shoal status` and `shoal scale`."""

import json
import time
from typing import Any

from shoal.client.http_client import normalize_base_url
from shoal.configs.errors import StartupError
from shoal.engine.request import INITIAL_WEIGHT_VERSION
from shoal.ops.http_client import http_request, strip_control_characters

_EVENTS = 5


def print_status(url: str, admin_key: str | None, as_json: bool) -> None:
    fleet = _ask(url, admin_key, "status")
    print(json.dumps(fleet, indent=2) if as_json else _describe(fleet))


def scale_fleet(url: str, admin_key: str | None, model: str | None, wait: bool, **changes: int | None) -> None:
    if all(value is None for value in changes.values()):
        raise StartupError(
            "give REPLICAS, --min-replicas, --max-replicas, --prefill-replicas or --tensor-parallel-size"
        )
    fleet = _ask(url, admin_key, "scale", changes | {"model": model})
    while wait and not _settled(fleet, model, changes["tensor_parallel_size"]):
        time.sleep(0.5)
        fleet = _ask(url, admin_key, "status")
    print(_describe(fleet))


def _settled(fleet: dict[str, Any], name: str | None, parts: int | None) -> bool:
    model = next(model for model in fleet["models"] if name in (None, "", model["name"]))
    if parts not in (None, model["tensor_parallel_size"]):
        raise StartupError(next((e for e in reversed(fleet["events"]) if "rolled back" in e), "the change was undone"))
    replicas = [(replica["state"], replica["outdated"]) for replica in model["replicas"]]
    prefillers = sum(replica["role"] == "prefill" for replica in model["replicas"])
    whole = replicas == [("ready", False)] * (model["desired_replicas"] + prefillers)
    return whole and prefillers == model.get("desired_prefill_replicas", 0) and not (replicas and model["changing"])


def _ask(url: str, key: str | None, route: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
    with http_request(f"{normalize_base_url(url)}/admin/{route}", key, body) as reply:
        fleet: dict[str, Any] = json.load(reply)
        return fleet


def _describe(fleet: dict[str, Any]) -> str:
    lines = []
    for model in fleet["models"]:
        ready = [replica["role"] == "prefill" for replica in model["replicas"] if replica["state"] == "ready"]
        facts = [f"{ready.count(False)} of {model['desired_replicas']} replicas ready", f"{model['queued']} queued"]
        if model.get("desired_prefill_replicas") or model.get("max_prefill_replicas"):
            facts.insert(1, f"{ready.count(True)} of {model['desired_prefill_replicas']} for prefill")
        if model["max_replicas"]:
            facts.append(f"autoscaling from {model['min_replicas']} to {model['max_replicas']}")
        facts += [f"weights {model['weight_version']}"] if model["weight_version"] != INITIAL_WEIGHT_VERSION else []
        facts += filter(None, [model.get("paused") and "paused", model.get("asleep") and "asleep"])
        facts += filter(None, [model["changing"] and "changing its settings", model["shortage"]])
        causes = {replica.get("why_not_deterministic") for replica in model["replicas"]} - {None}
        facts += [f"not deterministic ({cause})" for cause in sorted(causes)]
        lines.append(f"{model['name']}: {', '.join(facts)}")
        if model["replicas"]:
            lines.append(_row("REPLICA", "STATE", "ROLE", "RANKS", "RUNNING", "WAITING", "KV", nodes="NODES"))
        for r in model["replicas"]:
            state = "outdated" if r["outdated"] and r["state"] == "ready" else r["state"]
            load = (r["running"], r["waiting"], f"{r['kv_usage']:.0%}")
            lines.append(_row(r["id"], state, r["role"], len(r["pids"]), *load, nodes=" ".join(r["nodes"])))
    for node in fleet["nodes"]:
        lines.append(
            f"node {node['address']} ({node['id']}): {': '.join(filter(None, [node['state'], node['reason']]))}"
        )
    lines += ["Lately:", *(f"  {event}" for event in fleet["events"][-_EVENTS:])]
    return strip_control_characters("\n".join(lines))


def _row(*cells: object, nodes: str) -> str:
    return "  " + "".join(f"{cell:<10}" for cell in cells) + nodes
