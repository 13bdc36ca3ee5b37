"""`shoal status` shows a running fleet, and `shoal scale` changes its size or layout, through the admin API."""

import json
import textwrap
import time
from typing import Any

from shoal.client.http_client import normalize_base_url
from shoal.configs.errors import StartupError
from shoal.engine.request import INITIAL_WEIGHT_VERSION
from shoal.ops.http_client import http_request, strip_control_characters
from shoal.ops.tables import format_table

_NUM_EVENTS_SHOWN = 5


def print_status(url: str, admin_key: str | None, as_json: bool) -> None:
    """Prints a summary of the fleet, or all of /admin/status as JSON."""
    fleet = _admin_request(url, admin_key, "status")
    print(json.dumps(fleet, indent=2) if as_json else _format_status(fleet))


def scale_fleet(url: str, admin_key: str | None, model: str | None, wait: bool, **changes: int | None) -> None:
    """Sends the changes that are not None and prints the status. With `wait`, it first polls until they are done."""
    if all(value is None for value in changes.values()):
        raise StartupError(
            "give REPLICAS, --min-replicas, --max-replicas, --prefill-replicas or --tensor-parallel-size"
        )
    fleet = _admin_request(url, admin_key, "scale", changes | {"model": model})
    while wait and not _has_settled(fleet, model, changes["tensor_parallel_size"]):
        time.sleep(0.5)
        fleet = _admin_request(url, admin_key, "status")
    print(_format_status(fleet))


def _has_settled(fleet: dict[str, Any], name: str | None, tensor_parallel_size: int | None) -> bool:
    """Returns whether the model has exactly its target replicas, all of them ready and up to date.

    Raises StartupError if a change to `tensor_parallel_size` was rolled back.
    """
    model = next(model for model in fleet["models"] if name in (None, "", model["name"]))
    if tensor_parallel_size not in (None, model["tensor_parallel_size"]):
        rollbacks = (event["text"] for event in reversed(fleet["decisions"]) if event["rolled_back"] == model["name"])
        raise StartupError(next(rollbacks, "the change was undone"))
    replicas = model["replicas"]
    num_prefill = sum(replica["role"] == "prefill" for replica in replicas)
    return (
        all(replica["state"] == "ready" and not replica["outdated"] for replica in replicas)
        and len(replicas) - num_prefill == model["desired_replicas"]
        and num_prefill == model.get("desired_prefill_replicas", 0)
        and not (replicas and model["changing"])
    )


def _admin_request(url: str, key: str | None, route: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
    """Calls an admin route that answers with the fleet's status, and returns that status."""
    with http_request(f"{normalize_base_url(url)}/admin/{route}", key, body) as reply:
        fleet: dict[str, Any] = json.load(reply)
        return fleet


def _format_status(fleet: dict[str, Any]) -> str:
    """Returns the text of `shoal status`: each model with its replicas, then the nodes and the latest events."""
    lines = []
    for model in fleet["models"]:
        lines.append(_format_model_summary(model))
        if model["replicas"]:
            lines.append(textwrap.indent(_format_replica_table(model["replicas"]), "  "))
    for node in fleet["nodes"]:
        state = ": ".join(filter(None, [node["state"], node["reason"]]))
        lines.append(f"node {node['address']} ({node['id']}): {state}")
    lines.append("Recent events:")
    lines.extend(f"  {event}" for event in fleet["events"][-_NUM_EVENTS_SHOWN:])
    return strip_control_characters("\n".join(lines))


def _format_model_summary(model: dict[str, Any]) -> str:
    ready = [replica for replica in model["replicas"] if replica["state"] == "ready"]
    num_prefill = sum(replica["role"] == "prefill" for replica in ready)
    facts = [f"{len(ready) - num_prefill} of {model['desired_replicas']} replicas ready"]
    if model.get("desired_prefill_replicas") or model.get("max_prefill_replicas"):
        facts.append(f"{num_prefill} of {model['desired_prefill_replicas']} for prefill")
    facts.append(f"{model['queued']} queued")
    if model["max_replicas"]:
        facts.append(f"autoscaling from {model['min_replicas']} to {model['max_replicas']}")
    if model["weight_version"] != INITIAL_WEIGHT_VERSION:
        facts.append(f"weights {model['weight_version']}")
    if model.get("paused"):
        facts.append("paused")
    if model.get("asleep"):
        facts.append("asleep")
    if model["changing"]:
        facts.append("changing its settings")
    if model["shortage"]:
        facts.append(model["shortage"])
    causes = {replica.get("why_not_deterministic") for replica in model["replicas"]} - {None}
    facts.extend(f"not deterministic ({cause})" for cause in sorted(causes))
    return f"{model['name']}: {', '.join(facts)}"


def _format_replica_table(replicas: list[dict[str, Any]]) -> str:
    rows = []
    for replica in replicas:
        state = "outdated" if replica["outdated"] and replica["state"] == "ready" else replica["state"]
        load = [replica["running"], replica["waiting"], f"{replica['kv_usage']:.0%}"]
        rows.append([replica["id"], state, replica["role"], len(replica["pids"]), *load, " ".join(replica["nodes"])])
    return format_table(["REPLICA", "STATE", "ROLE", "RANKS", "RUNNING", "WAITING", "KV", "NODES"], rows)
