"""Whether a soak's calls got the right answers: from the newest weights, and equal to those of an undisturbed fleet."""

import asyncio
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from tests.soak.traffic import ADAPTERS, MODEL_NAME, send_request

AT_ONCE = 16


class VersionChange(NamedTuple):
    model: str
    to: str  # a version of the weights, or an adapter's id
    began: float
    ended: float


def find_stale_replies(calls, log, changes):
    """Describes the calls that were answered by weights or an adapter that had been replaced before they were sent."""
    found = []
    for call in calls:
        used = {MODEL_NAME: log[call.id]["weight_versions"]}
        if call.body.get("model") in ADAPTERS:
            used[call.body["model"]] = log[call.id]["adapter_ids"] or ["no adapter"]
        for model, values in used.items():
            model_changes = [change for change in changes if change.model == model]
            newest = max((change.began for change in model_changes if change.ended < call.sent), default=None)
            if newest is not None and (
                old := set(values) - {change.to for change in model_changes if change.ended > newest}
            ):
                found.append(f"{call.id} was answered by {', '.join(old)}, which had been replaced")
    return found


def overlaps(call, periods):
    """Says whether a call was open in one of those periods, or within a second of one."""
    return any(call.sent < ended + 1 and call.ended > began - 1 for began, ended in periods)


def is_excused(call, injector):
    """Says whether a call had to fail, because its gateway was killed."""
    return call.was_cut and overlaps(call, injector.gateway_losses)


def group_by_checkpoint(calls, log, versions):
    """Groups the calls by the one checkpoint that made them, according to the request log.

    A call sent before a push that kept its KV is left out, since that KV is of the earlier weights even if every
    token came after the push.
    """
    groups = defaultdict(list)
    for call in calls:
        if len(labels := log[call.id]["weight_versions"]) == 1:
            checkpoint, in_flight, pushed = versions[labels[0]]
            if in_flight != "keep" or call.sent > pushed:
                groups[checkpoint].append(call)
    return groups


async def find_replay_mismatches(fleet, models, groups, log):
    """Sends each call again to a quiet fleet with the same weights, and describes those whose answers differ."""
    names = {}
    found = []
    for folder in models.adapters:
        loaded = await fleet.call_admin("/load_lora_adapter", {"lora_name": folder.name, "lora_path": str(folder)})
        names[loaded["adapter_id"]] = folder.name

    async def repeat(calls):
        for call in calls:
            adapter = {"model": names[used[0]]} if (used := log[call.id]["adapter_ids"]) else {}
            again = await send_request(fleet.session, replace(call, body=call.body | adapter, digest=""))
            if again.digest != call.digest:
                found.append(f"{call.id} differs from its quiet run: {again.failure or log[call.id]}")

    for checkpoint, calls in groups.items():
        await fleet.call_admin("/update_weights_from_disk", {"model_path": str(models.checkpoints[checkpoint])})
        shared = iter(calls)
        await asyncio.gather(*(repeat(shared) for _ in range(AT_ONCE)))
    return found
