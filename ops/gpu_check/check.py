"""The types that a check, and the code that runs checks, have in common."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

GpuCheckStatus = Literal["passed", "failed", "skipped"]


class WrongResultError(Exception):
    """A check has found a wrong result. The message says what was expected."""


@dataclass(frozen=True)
class StepTimingResult:
    """The milliseconds of one kind of step: as measured, at the hardware's limits, and as aimed for."""

    name: str
    ms: float
    floor_ms: float
    aim_ms: float


@dataclass(frozen=True)
class GpuCheckContext:
    """What a check is given to work with."""

    device: str  # cuda, or cpu for a trial of the checks themselves
    folder: Path  # the check's own
    shared_folder: Path  # a folder for all the checks of a run
    report: Callable[[StepTimingResult | str], None]  # shows a measurement at once
    acquire_gpu: Callable[[], None]  # returns when no other check is at work; none is until this check ends


@dataclass(frozen=True)
class GpuCheck:
    """A piece of work for a process of its own. It passes unless `run` raises, and `run` returns what it found."""

    name: str
    run: Callable[[GpuCheckContext], str]
    estimated_seconds: float  # an estimate, by which the longest are started first
    memory_gib: float  # an estimate of its GPU memory, with its CUDA contexts
    skip_reason: str | None = None  # why it cannot run here


@dataclass(frozen=True)
class GpuCheckResult:
    """How a check ended."""

    name: str
    status: GpuCheckStatus
    detail: str
    seconds: float = 0.0
