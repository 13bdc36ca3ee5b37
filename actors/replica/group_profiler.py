"""Starts and stops the profilers of all a replica's workers together, as the controller requests."""

import asyncio
from collections.abc import Sequence

from ray.exceptions import RayTaskError

from shoal.actors.protocol.profiling import ProfileFile, ProfileRequest, ProfileStatus
from shoal.actors.replica.worker_handle import WorkerHandle
from shoal.configs.errors import FleetError, make_fleet_error


class WorkerGroupProfiler:
    """Takes one profile at a time on every worker of a replica, and keeps the status for the replica's heartbeat."""

    def __init__(self, workers: Sequence[WorkerHandle], nodes: Sequence[str], replica_id: str) -> None:
        """Takes the workers and the addresses of their nodes, both in rank order."""
        self.report: ProfileStatus | None = None  # the status of the latest profile
        self._workers = workers
        self._nodes = nodes
        self._replica_id = replica_id
        self._request_id: str | None = None
        self._stop_requested = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def apply(self, request: ProfileRequest | None) -> None:
        """Makes `request` the profile that is being taken, or stops profiling if it is None. Does not wait.

        It is called with each heartbeat's reply. If an earlier profile is still running, this call only stops it, and a
        later call starts the new one.
        """
        request_id = request.id if request else None
        if request_id == self._request_id:
            return
        self._stop_requested.set()
        if not self._task or self._task.done():
            self._request_id = request_id
            self._stop_requested = asyncio.Event()
            self._task = asyncio.create_task(self._profile(request)) if request else None

    async def _profile(self, request: ProfileRequest) -> None:
        """Profiles every worker until told to stop, then records the trace files and the first error, if any."""
        starts = [
            worker.start_profile(request, f"{self._replica_id}-rank{rank}") for rank, worker in enumerate(self._workers)
        ]
        start_errors = await asyncio.gather(*starts, return_exceptions=True)
        if not any(start_errors):
            self.report = ProfileStatus(request.id)
            await self._stop_requested.wait()

        paths = await asyncio.gather(*(worker.stop_profile() for worker in self._workers), return_exceptions=True)
        files = [ProfileFile(rank, self._nodes[rank], path) for rank, path in enumerate(paths) if isinstance(path, str)]
        errors = [result for result in (*start_errors, *paths) if isinstance(result, BaseException)]
        self.report = ProfileStatus(request.id, tuple(files), _to_fleet_error(errors[0]) if errors else None)


def _to_fleet_error(error: BaseException) -> FleetError:
    """Returns an error as a FleetError, without the traceback that Ray adds to the errors of a remote worker."""
    cause = error.cause if isinstance(error, RayTaskError) else error
    return make_fleet_error(str(cause), cause)
