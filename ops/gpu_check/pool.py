"""Runs checks side by side, each in a process of its own, so that a CUDA fault or a hang spoils no other."""

import contextlib
import faulthandler
import multiprocessing
import os
import shutil
import signal
import tempfile
import threading
import time
import traceback
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.context import ForkServerContext, SpawnContext
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch

from shoal.configs.errors import first_line
from shoal.ops.gpu_check.check import GpuCheck, GpuCheckContext, GpuCheckResult, StepTimingResult, WrongResultError

ProcessContext = ForkServerContext | SpawnContext
GpuCheckEvent = GpuCheckResult | StepTimingResult | str

_LOG_LINES = 60  # the last lines of a failed check's log that are shown
_WANTS_GPU = None  # the message by which a check asks to have the GPU alone


@dataclass(frozen=True)
class GpuCheckBudget:
    """The limits on the checks of one run."""

    jobs: int  # checks at work at once
    memory_gib: float  # GPU memory for all running checks together
    timeout_seconds: float  # for each check, not counting its wait to have the GPU alone


@dataclass(eq=False)
class _RunningCheck:
    """A check whose process has started."""

    check: GpuCheck
    process: BaseProcess
    connection: Connection
    folder: Path
    started: float  # monotonic seconds, moved later by the time that it has waited for the GPU
    waiting_since: float | None = None


def next_check(pending: Sequence[GpuCheck], free_jobs: int, free_gib: float) -> GpuCheck | None:
    """Picks the longest check that leaves memory to keep the other free jobs busy, or else the longest that fits."""
    if free_jobs < 1:
        return None
    fitting = sorted(
        (check for check in pending if check.memory_gib <= free_gib), key=lambda check: -check.estimated_seconds
    )
    for check in fitting:
        others = sorted(other.memory_gib for other in pending if other is not check)
        if check.memory_gib + sum(others[: free_jobs - 1]) <= free_gib:
            return check
    return fitting[0] if fitting else None


class GpuCheckPool:
    """Runs checks in processes. A check gets the GPU alone only once no other can work, so timings come last."""

    def __init__(self, context: ProcessContext, device: str, scratch: Path, budget: GpuCheckBudget) -> None:
        self._context = context
        self._device = device
        self._scratch = scratch
        self._budget = budget
        self._jobs: list[_RunningCheck] = []
        self._gpu_owner: _RunningCheck | None = None  # the check that has the GPU alone

    def run(self, checks: Sequence[GpuCheck]) -> Generator[GpuCheckEvent, None, None]:
        """Yields measurements as they come, and one result for each check. Closing it ends every process."""
        pending = []
        for check in checks:
            if check.skip_reason:
                yield GpuCheckResult(check.name, "skipped", check.skip_reason)
            elif check.memory_gib > self._budget.memory_gib:
                yield GpuCheckResult(
                    check.name, "skipped", f"it needs {check.memory_gib:.0f} GiB of {self._budget.memory_gib:.0f} free"
                )
            else:
                pending.append(check)
        try:
            while pending or self._jobs:
                if not self._gpu_owner:
                    self._start_fitting_checks(pending)
                if not self._working():
                    self._give_gpu(self._jobs[0])
                yield from self._receive_events()
                yield from self._end_overdue()
        finally:
            for job in list(self._jobs):
                self._end(job)

    def _working(self) -> list[_RunningCheck]:
        """Returns the running checks that are not waiting for the GPU."""
        return [job for job in self._jobs if job.waiting_since is None]

    def _start_fitting_checks(self, pending: list[GpuCheck]) -> None:
        while True:
            free_gib = self._budget.memory_gib - sum(job.check.memory_gib for job in self._jobs)
            check = next_check(pending, self._budget.jobs - len(self._working()), free_gib)
            if not check:
                return
            pending.remove(check)
            folder = Path(tempfile.mkdtemp(dir=self._scratch))
            (folder / "log").touch()
            parent_end, child_end = self._context.Pipe()
            process = self._context.Process(target=_run_check, args=(check, self._device, folder, child_end))
            process.start()
            child_end.close()
            self._jobs.append(_RunningCheck(check, process, parent_end, folder, time.monotonic()))

    def _give_gpu(self, job: _RunningCheck) -> None:
        assert job.waiting_since is not None
        job.started += time.monotonic() - job.waiting_since
        job.waiting_since = None
        self._gpu_owner = job
        with contextlib.suppress(OSError):  # it has died, which `_receive_events` will find
            job.connection.send(True)

    def _receive_events(self) -> Iterator[GpuCheckEvent]:
        """Waits for messages until the earliest timeout, and yields the measurements and results among them."""
        deadline = min(job.started for job in self._working()) + self._budget.timeout_seconds
        ready = wait([job.connection for job in self._jobs], max(0.0, deadline - time.monotonic()))
        for job in [job for job in self._jobs if job.connection in ready]:
            try:
                message = job.connection.recv()
            except (EOFError, OSError):
                job.process.join(5)
                yield self._fail(job, f"its process ended with code {job.process.exitcode}")
                continue
            if message is _WANTS_GPU:
                job.waiting_since = time.monotonic()
            elif not isinstance(message, GpuCheckResult):
                yield message
            elif message.status == "failed":
                yield self._fail(job, message.detail)
            else:
                yield GpuCheckResult(message.name, message.status, message.detail, self._end(job))

    def _end_overdue(self) -> Iterator[GpuCheckResult]:
        for job in self._working():
            if time.monotonic() - job.started >= self._budget.timeout_seconds and not job.connection.poll():
                _signal(job, signal.SIGUSR1)  # makes it log its threads' stacks
                time.sleep(0.2)
                yield self._fail(job, f"it did not end within {self._budget.timeout_seconds:g} s")

    def _fail(self, job: _RunningCheck, cause: str) -> GpuCheckResult:
        log = (job.folder / "log").read_text(errors="replace").splitlines()[-_LOG_LINES:]
        return GpuCheckResult(job.check.name, "failed", "\n".join([cause, *log]), self._end(job))

    def _end(self, job: _RunningCheck) -> float:
        """Ends the check's process and all that it has started, and returns the seconds that it worked."""
        _signal(job, signal.SIGKILL)
        assert job.process.pid
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.process.pid, signal.SIGKILL)
        job.process.join(30)  # its GPU memory is free only then
        job.connection.close()
        shutil.rmtree(job.folder, ignore_errors=True)
        self._jobs.remove(job)
        if self._gpu_owner is job:
            self._gpu_owner = None
        return time.monotonic() - job.started


def _signal(job: _RunningCheck, number: int) -> None:
    if job.process.pid and job.process.is_alive():
        with contextlib.suppress(ProcessLookupError):
            os.kill(job.process.pid, number)


def _run_check(check: GpuCheck, device: str, folder: Path, connection: Connection) -> None:
    """Runs one check in this process, which leads a process group of its own."""
    os.setsid()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable(log)
    faulthandler.register(signal.SIGUSR1, log)
    torch.set_num_threads(1)

    def acquire_gpu() -> None:
        connection.send(_WANTS_GPU)
        connection.recv()

    try:
        result = GpuCheckResult(
            check.name,
            "passed",
            check.run(GpuCheckContext(device, folder, folder.parent, connection.send, acquire_gpu)),
        )
    except WrongResultError as error:
        result = GpuCheckResult(check.name, "failed", str(error))
    except Exception as error:
        traceback.print_exc()
        result = GpuCheckResult(check.name, "failed", f"{type(error).__name__}: {first_line(error)}")
    connection.send(result)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os.killpg(os.getpid(), signal.SIGKILL)
