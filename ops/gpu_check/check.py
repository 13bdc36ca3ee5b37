"""The types that a check, and the code that runs checks, have in common."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

GpuCheckStatus = Literal["passed", "failed", "skipped"]


class WrongResultError(Exception):
    """A check has found a wrong result. The message says what was expected."""


@dataclass(frozen=True)
class SpeedupAim:
    """How many times as fast as the same step in bfloat16 a quantized step should be."""

    baseline: str  # the name of the step in bfloat16
    factor: float


@dataclass(frozen=True)
class StepTimingResult:
    """The milliseconds of one kind of step: as measured, at the hardware's limits, and as aimed for."""

    name: str
    ms: float
    floor_ms: float
    aim_ms: float  # with a `speedup`, it follows from the baseline's aim until the baseline has been timed
    speedup: SpeedupAim | None = None


@dataclass(frozen=True)
class GpuCheckContext:
    """The device, folders and callbacks that a running check is given."""

    device: str  # cuda, or cpu for a trial of the checks themselves
    folder: Path  # a temporary folder for this check alone
    shared_folder: Path  # a folder for all the checks of a run
    report: Callable[[StepTimingResult | str], None]  # shows a measurement at once
    acquire_gpu: Callable[[], None]  # waits for sole use of the GPU, which lasts until this check ends


@dataclass(frozen=True)
class GpuCheck:
    """A check, which runs in a separate process. It passes unless `run` raises, and `run` returns what it found."""

    name: str
    run: Callable[[GpuCheckContext], str]
    estimated_seconds: float  # an estimate, by which the longest are started first
    memory_gib: float  # an estimate of its GPU memory, with its CUDA contexts
    skip_reason: str | None = None  # why it cannot run here


@dataclass(frozen=True)
class GpuCheckResult:
    """The outcome of one check."""

    name: str
    status: GpuCheckStatus
    detail: str
    seconds: float = 0.0
