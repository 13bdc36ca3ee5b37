"""A profile of one rank by torch's profiler, which has to start and stop on the engine's thread."""

import asyncio
import importlib
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from torch import profiler

from shoal.actors.protocol.profiling import MAX_PROFILE_SECONDS, ProfileRequest
from shoal.actors.weights.checkpoint_folders import check_path_allowed
from shoal.configs import private_files
from shoal.engine.loop import EngineLoop, RankDriver

_POLL_SECONDS = 0.005


class WorkerProfiler:
    """It raises what goes wrong, but never on the engine's thread."""

    def __init__(self, loop: EngineLoop, order: ProfileRequest, usual: Path, name: str) -> None:
        folder = check_path_allowed(Path(order.folder), order.allowed_folders) if order.folder else usual
        private_files.make_folder(folder)
        if not os.access(folder, os.W_OK):
            raise PermissionError(f"{folder} cannot be written to")
        self._loop, self._order, self._path = loop, order, folder / f"{order.id}-{name}.trace.json"
        self._stopped = False
        self._profile = profiler.profile(with_stack=order.with_stack, record_shapes=order.record_shapes)

    async def start(self) -> None:
        await asyncio.to_thread(importlib.import_module, "torch._inductor.config")  # or the steps wait seconds for it
        await self._between_steps(self._profile.start)
        self._written = asyncio.create_task(self._finish())

    async def stop(self) -> str:
        self._stopped = True
        await self._written
        return str(self._path)

    async def _finish(self) -> None:
        last, deadline = self._loop.num_steps + self._order.num_steps, time.monotonic() + MAX_PROFILE_SECONDS
        while not self._stopped and self._loop.num_steps < last and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
        await self._between_steps(self._profile.stop)
        await asyncio.to_thread(self._export)
        del self._profile

    def _export(self) -> None:
        """torch makes its file by the umask, so it does so in a folder that nobody else can enter."""
        with tempfile.TemporaryDirectory(dir=self._path.parent) as folder:
            draft = Path(folder, self._path.name)
            self._profile.export_chrome_trace(str(draft))
            draft.chmod(0o600)
            draft.replace(self._path)

    async def _between_steps(self, work: Callable[[], None]) -> None:
        done = Future[None]()

        def run(_: RankDriver) -> None:
            try:
                work()
                done.set_result(None)
            except Exception as error:
                done.set_exception(error)

        done.set_running_or_notify_cancel()
        self._loop.submit(run)
        await asyncio.wrap_future(done)
