"""Starting and stopping profiles. The order goes out with the answers to heartbeats, and the news comes with those."""

import asyncio
from collections.abc import Callable
from dataclasses import asdict

from shoal.actors.controller.replicas import ReplicaState
from shoal.actors.protocol.control import HEARTBEAT_SECONDS
from shoal.actors.protocol.profiling import ProfileRequest, ProfileStatus
from shoal.configs.errors import RefusedError, make_fleet_error


async def start_profile(members: list[ReplicaState], order: ProfileRequest, replica: str | None) -> list[str]:
    """On one of the members, or all that are ready. Gives their ids."""
    if any(member.profile and member.heartbeat for member in members):
        raise RefusedError("a profile has been started already; call /stop_profile first")
    if not (chosen := [member for member in members if member.is_ready and replica in (None, member.replica_id.id)]):
        raise RefusedError("there is no such replica that is ready; /admin/status lists them")
    for member in chosen:
        member.profile = order
    reports = await _reports(chosen, order, lambda report: True)
    if error := next((report.error for report in reports.values() if report.error), None):
        for member in chosen:
            member.profile = None
        raise make_fleet_error(f"the profile could not start: {error}")
    return list(reports)


async def stop_profile(members: list[ReplicaState]) -> list[dict[str, object]]:
    """Gives the files of the replicas that are still there."""
    chosen = [member for member in members if member.profile]
    if not (order := next((member.profile for member in chosen if member.heartbeat), None)):
        raise RefusedError("no profile has been started, or its replicas have gone")
    await _reports(chosen, order, lambda report: True)  # its start may be under way
    for member in chosen:
        member.profile = None
    reports = await _reports(chosen, order, lambda report: report.files is not None)
    if error := next((report.error for report in reports.values() if report.error), None):
        raise make_fleet_error(f"the profile could not be written: {error}")
    return [{"replica": name} | asdict(file) for name, report in reports.items() for file in report.files or ()]


async def _reports(
    members: list[ReplicaState], order: ProfileRequest, awaited: Callable[[ProfileStatus], bool]
) -> dict[str, ProfileStatus]:
    while True:
        reports = {member.replica_id.id: member.heartbeat.profile for member in members if member.heartbeat}
        come = {name: one for name, one in reports.items() if one and one.id == order.id and awaited(one)}
        if len(come) == len(reports):
            return come
        await asyncio.sleep(HEARTBEAT_SECONDS / 4)
