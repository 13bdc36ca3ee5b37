"""The types that a check, and the code that runs checks, have in common."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Status = Literal["passed", "failed", "skipped"]


class WrongResult(Exception):
    """A check has found a wrong result. The message says what was expected."""


@dataclass(frozen=True)
class Timing:
    """The milliseconds of one kind of step: as measured, at the hardware's limits, and as aimed for."""

    name: str
    ms: float
    floor_ms: float
    aim_ms: float


@dataclass(frozen=True)
class Workspace:
    """What a check is given to work with."""

    device: str  # cuda, or cpu for a trial of the checks themselves
    folder: Path  # the check's own
    shared: Path  # a folder for all the checks of a run
    report: Callable[[Timing | str], None]  # shows a measurement at once
    take_gpu: Callable[[], None]  # returns when no other check is at work; none is until this check ends


@dataclass(frozen=True)
class Check:
    """A piece of work for a process of its own. It passes unless `run` raises, and `run` returns what it found."""

    name: str
    run: Callable[[Workspace], str]
    seconds: float  # an estimate, by which the longest are started first
    gib: float  # an estimate of its GPU memory, with its CUDA contexts
    obstacle: str | None = None  # why it cannot run here


@dataclass(frozen=True)
class Result:
    """How a check ended."""

    name: str
    status: Status
    detail: str
    seconds: float = 0.0
