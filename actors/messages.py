"""What the controller is told, and what it tells."""

from dataclasses import dataclass, field
from typing import Literal

from shoal.actors.link import Address
from shoal.engine.request import Stats

HEARTBEAT_SECONDS = 0.4

State = Literal["starting", "ready", "draining"]


@dataclass(frozen=True)
class Report:
    """A replica's heartbeat. Each is complete, so a restarted controller needs no earlier one."""

    id: str
    model: str
    node: str
    pids: tuple[int, ...]
    state: State = "starting"
    address: Address | None = None
    numerics: str | None = None
    stats: Stats = field(default_factory=Stats)


@dataclass(frozen=True)
class Notice:
    """A line for the operator. A failure that comes before the fleet is ready ends start-up."""

    number: int
    text: str
    failure: bool


@dataclass(frozen=True)
class Roster:
    """What the controller's watchers act on."""

    version: str
    sizes: dict[str, int]  # the desired replica count of each model
    ready: dict[str, dict[str, Report]]  # by model, then replica
    expelled: tuple[str, ...]  # replicas lately given up for dead, whose sockets may never close
    notices: tuple[Notice, ...]
