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

_LOG_LINES = 60  # that are shown of a check that failed
_WANTS_GPU = None  # the message by which a check asks to have the GPU alone


@dataclass(frozen=True)
class GpuCheckBudget:
    """What the checks of a run may use."""

    jobs: int  # checks at work at once
    memory_gib: float  # of GPU memory, for all together
    timeout_seconds: float  # for each, apart from its wait to have the GPU alone


@dataclass(eq=False)
class _RunningCheck:
    check: GpuCheck
    process: BaseProcess
    link: Connection
    folder: Path
    began: float  # moved later by the time that it has waited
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
    """The processes of one run. A check that asks for the GPU gets it once no other can work, so timings come last."""

    def __init__(self, context: ProcessContext, device: str, scratch: Path, budget: GpuCheckBudget) -> None:
        self._context = context
        self._device = device
        self._scratch = scratch
        self._budget = budget
        self._jobs: list[_RunningCheck] = []
        self._holder: _RunningCheck | None = None  # has the GPU alone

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
                if not self._holder:
                    self._start_those_that_fit(pending)
                if not self._working():
                    self._give_gpu(self._jobs[0])
                yield from self._listen()
                yield from self._end_overdue()
        finally:
            for job in list(self._jobs):
                self._end(job)

    def _working(self) -> list[_RunningCheck]:
        return [job for job in self._jobs if job.waiting_since is None]

    def _start_those_that_fit(self, pending: list[GpuCheck]) -> None:
        while True:
            free_gib = self._budget.memory_gib - sum(job.check.memory_gib for job in self._jobs)
            check = next_check(pending, self._budget.jobs - len(self._working()), free_gib)
            if not check:
                return
            pending.remove(check)
            folder = Path(tempfile.mkdtemp(dir=self._scratch))
            (folder / "log").touch()
            ours, theirs = self._context.Pipe()
            process = self._context.Process(target=_work, args=(check, self._device, folder, theirs))
            process.start()
            theirs.close()
            self._jobs.append(_RunningCheck(check, process, ours, folder, time.monotonic()))

    def _give_gpu(self, job: _RunningCheck) -> None:
        assert job.waiting_since is not None
        job.began += time.monotonic() - job.waiting_since
        job.waiting_since = None
        self._holder = job
        with contextlib.suppress(OSError):  # it has died, which `_listen` will find
            job.link.send(True)

    def _listen(self) -> Iterator[GpuCheckEvent]:
        deadline = min(job.began for job in self._working()) + self._budget.timeout_seconds
        ready = wait([job.link for job in self._jobs], max(0.0, deadline - time.monotonic()))
        for job in [job for job in self._jobs if job.link in ready]:
            try:
                message = job.link.recv()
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
            if time.monotonic() - job.began >= self._budget.timeout_seconds and not job.link.poll():
                _signal(job, signal.SIGUSR1)  # which has it log where its threads are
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
        job.link.close()
        shutil.rmtree(job.folder, ignore_errors=True)
        self._jobs.remove(job)
        if self._holder is job:
            self._holder = None
        return time.monotonic() - job.began


def _signal(job: _RunningCheck, number: int) -> None:
    if job.process.pid and job.process.is_alive():
        with contextlib.suppress(ProcessLookupError):
            os.kill(job.process.pid, number)


def _work(check: GpuCheck, device: str, folder: Path, link: Connection) -> None:
    """Runs one check in this process, which leads a process group of its own."""
    os.setsid()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable(log)
    faulthandler.register(signal.SIGUSR1, log)
    torch.set_num_threads(1)

    def take_gpu() -> None:
        link.send(_WANTS_GPU)
        link.recv()

    try:
        result = GpuCheckResult(
            check.name, "passed", check.run(GpuCheckContext(device, folder, folder.parent, link.send, take_gpu))
        )
    except WrongResultError as error:
        result = GpuCheckResult(check.name, "failed", str(error))
    except Exception as error:
        traceback.print_exc()
        result = GpuCheckResult(check.name, "failed", f"{type(error).__name__}: {first_line(error)}")
    link.send(result)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os.killpg(os.getpid(), signal.SIGKILL)
