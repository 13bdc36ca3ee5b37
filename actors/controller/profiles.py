"""Starts and stops profiles. The request goes out in heartbeat replies, and its status returns in heartbeats."""

import asyncio
from collections.abc import Callable
from dataclasses import asdict

from shoal.actors.controller.replicas import ReplicaState
from shoal.actors.protocol.control import HEARTBEAT_SECONDS
from shoal.actors.protocol.profiling import ProfileRequest, ProfileStatus
from shoal.configs.errors import RefusedError, make_fleet_error


async def start_profile(replicas: list[ReplicaState], request: ProfileRequest, replica_id: str | None) -> list[str]:
    """Starts a profile on one of the replicas, or on all that are ready, and returns their ids."""
    if any(replica.profile and replica.heartbeat for replica in replicas):
        raise RefusedError("a profile has been started already; call /stop_profile first")
    chosen = [replica for replica in replicas if replica.is_ready and replica_id in (None, replica.replica_id.id)]
    if not chosen:
        raise RefusedError("there is no such replica that is ready; /admin/status lists them")
    for replica in chosen:
        replica.profile = request
    statuses = await _wait_for_statuses(chosen, request, lambda status: True)
    if error := next((status.error for status in statuses.values() if status.error), None):
        for replica in chosen:
            replica.profile = None
        raise make_fleet_error(f"the profile could not start: {error}", error)
    return list(statuses)


async def stop_profile(replicas: list[ReplicaState]) -> list[dict[str, object]]:
    """Stops the profile, and returns the files of the replicas that are still there."""
    chosen = [replica for replica in replicas if replica.profile]
    request = next((replica.profile for replica in chosen if replica.heartbeat), None)
    if not request:
        raise RefusedError("no profile has been started, or its replicas have gone")
    await _wait_for_statuses(chosen, request, lambda status: True)  # its start may be under way
    for replica in chosen:
        replica.profile = None
    statuses = await _wait_for_statuses(chosen, request, lambda status: status.files is not None)
    if error := next((status.error for status in statuses.values() if status.error), None):
        raise make_fleet_error(f"the profile could not be written: {error}", error)
    return [{"replica": name} | asdict(file) for name, status in statuses.items() for file in status.files or ()]


async def _wait_for_statuses(
    replicas: list[ReplicaState], request: ProfileRequest, is_awaited: Callable[[ProfileStatus], bool]
) -> dict[str, ProfileStatus]:
    """Waits until each living replica reports the awaited status of a profile, and returns those by id."""
    while True:
        statuses = {replica.replica_id.id: replica.heartbeat.profile for replica in replicas if replica.heartbeat}
        arrived = {
            name: candidate
            for name, candidate in statuses.items()
            if candidate and candidate.id == request.id and is_awaited(candidate)
        }
        if len(arrived) == len(statuses):
            return arrived
        await asyncio.sleep(HEARTBEAT_SECONDS / 4)
