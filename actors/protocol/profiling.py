"""The messages with which the controller starts a profile of a replica's steps, and learns its outcome."""

from dataclasses import dataclass

from shoal.configs.errors import FleetError

# Ending a profile holds up the engine for a time that grows with the number of events, so the steps are limited.
# Recording Python's stacks adds hundreds of events for each sequence.
MAX_PROFILE_STEPS = 1000
MAX_PROFILE_STEPS_WITH_STACK = 10
DEFAULT_PROFILE_STEPS = 100
MAX_PROFILE_SECONDS = 600


@dataclass(frozen=True)
class ProfileRequest:
    """An order to profile a number of steps on every rank of a replica."""

    id: str
    num_steps: int
    folder: str | None  # on each rank's node; None for the one beside Ray's logs
    allowed_folders: tuple[str, ...]  # `folder` must lie under one of these
    with_stack: bool
    record_shapes: bool


@dataclass(frozen=True)
class ProfileFile:
    """One rank's trace, and the node on which it was written."""

    rank: int
    node: str
    path: str


@dataclass(frozen=True)
class ProfileStatus:
    """The progress of a replica's latest profile, which it reports in its heartbeats."""

    id: str
    files: tuple[ProfileFile, ...] | None = None  # None until the profile has ended
    error: FleetError | None = None
