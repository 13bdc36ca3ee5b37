"""Profiles of the ranks' steps: what is asked for, and what comes of it."""

from dataclasses import dataclass

# Steps wait while a profile ends, for longer the more it holds. Python's stacks add hundreds of events a sequence.
MAX_PROFILE_STEPS, MAX_PROFILE_STEPS_WITH_STACK = 1000, 10
DEFAULT_PROFILE_STEPS = 100
MAX_PROFILE_SECONDS = 600


@dataclass(frozen=True)
class ProfileRequest:
    id: str
    num_steps: int
    folder: str | None  # on each rank's node; None for the one beside Ray's logs
    allowed_folders: tuple[str, ...]  # that it must lie under
    with_stack: bool
    record_shapes: bool


@dataclass(frozen=True)
class ProfileFile:
    rank: int
    node: str
    path: str


@dataclass(frozen=True)
class ProfileStatus:
    """Of a replica's latest."""

    id: str
    files: tuple[ProfileFile, ...] | None = None  # None until it has ended
    error: str | None = None
