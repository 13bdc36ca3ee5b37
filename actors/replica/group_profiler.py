"""Has a replica's ranks start and stop their profiles together, as the controller orders."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from shoal.actors.protocol.profiling import ProfileFile, ProfileRequest, ProfileStatus


class WorkerGroupProfiler:
    def __init__(self, ranks: Sequence[Callable[..., Awaitable[Any]]], nodes: Sequence[str], replica: str) -> None:
        """Each of `ranks` calls one of a `Rank`'s methods."""
        self._ranks, self._nodes, self._replica = ranks, nodes, replica
        self.report: ProfileStatus | None = None
        self._wanted: str | None = None
        self._changed = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def apply(self, order: ProfileRequest | None) -> None:
        """Returns at once."""
        if (wanted := order.id if order else None) != self._wanted:
            self._changed.set()
            if not self._task or self._task.done():
                self._wanted, self._changed = wanted, asyncio.Event()
                self._task = asyncio.create_task(self._take(order)) if order else None

    async def _take(self, order: ProfileRequest) -> None:
        calls = (call("start_profile", order, f"{self._replica}-rank{n}") for n, call in enumerate(self._ranks))
        starts = await asyncio.gather(*calls, return_exceptions=True)
        if not any(starts):
            self.report = ProfileStatus(order.id)
            await self._changed.wait()
        paths = await asyncio.gather(*(call("stop_profile") for call in self._ranks), return_exceptions=True)
        error = next((one for one in (*starts, *paths) if isinstance(one, BaseException)), None)
        files = (ProfileFile(n, self._nodes[n], path) for n, path in enumerate(paths) if isinstance(path, str))
        self.report = ProfileStatus(order.id, tuple(files), str(getattr(error, "cause", error)) if error else None)
