"""Profiles one worker with torch's profiler, which has to be started and stopped on the engine's thread."""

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
    """Records one profile of a worker's steps, and writes it as a Chrome trace.

    Errors are raised to the caller of `start` or `stop`, and never on the engine's thread.
    """

    def __init__(self, engine_loop: EngineLoop, request: ProfileRequest, default_folder: Path, name: str) -> None:
        folder = default_folder
        if request.folder:
            folder = check_path_allowed(Path(request.folder), request.allowed_folders)
        private_files.make_folder(folder)
        if not os.access(folder, os.W_OK):
            raise PermissionError(f"{folder} cannot be written to")
        self._engine_loop = engine_loop
        self._request = request
        self._path = folder / f"{request.id}-{name}.trace.json"
        self._stop_requested = False
        self._profile = profiler.profile(with_stack=request.with_stack, record_shapes=request.record_shapes)

    async def start(self) -> None:
        """Starts recording. The profile ends by itself after the requested steps, or after MAX_PROFILE_SECONDS."""
        # The profiler imports this as it starts, which on the engine's thread would hold up steps for seconds.
        await asyncio.to_thread(importlib.import_module, "torch._inductor.config")
        await self._run_between_steps(self._profile.start)
        self._finish_task = asyncio.create_task(self._finish())

    async def stop(self) -> str:
        """Ends the profile if it is still running, and returns the path of the trace once it is written."""
        self._stop_requested = True
        await self._finish_task
        return str(self._path)

    async def _finish(self) -> None:
        """Waits until the profile is due to end, then stops it and writes the trace."""
        last_step = self._engine_loop.num_steps + self._request.num_steps
        deadline = time.monotonic() + MAX_PROFILE_SECONDS
        while not self._stop_requested and self._engine_loop.num_steps < last_step and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
        await self._run_between_steps(self._profile.stop)
        await asyncio.to_thread(self._write_trace)
        del self._profile

    def _write_trace(self) -> None:
        """Writes the trace for its owner alone. torch follows the umask, so it writes inside a private folder."""
        with tempfile.TemporaryDirectory(dir=self._path.parent) as private_folder:
            temporary_path = Path(private_folder, self._path.name)
            self._profile.export_chrome_trace(str(temporary_path))
            temporary_path.chmod(0o600)
            temporary_path.replace(self._path)

    async def _run_between_steps(self, work: Callable[[], None]) -> None:
        """Runs `work` on the engine's thread, and raises here whatever it raises there."""
        done = Future[None]()

        def run(_: RankDriver) -> None:
            try:
                work()
                done.set_result(None)
            except Exception as error:
                done.set_exception(error)

        done.set_running_or_notify_cancel()
        self._engine_loop.submit(run)
        await asyncio.wrap_future(done)
