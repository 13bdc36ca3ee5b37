"""The controller's saved state: one JSON file, replaced whole at each change.

Replicas are not in it. A new controller finds those in Serve, and hears the rest from their heartbeats.
"""

import fcntl
from dataclasses import dataclass, field
from pathlib import Path

from shoal.actors.controller.desire import Desire
from shoal.actors.saving import read_saved, write_saved
from shoal.configs.errors import StartupError

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Bar:
    """Why a node gets no replicas."""

    reason: str
    until: float | None = None  # in seconds since the epoch; None for a drain, which lasts until it is lifted


@dataclass
class State:
    version: int = FORMAT_VERSION
    owner: str = ""  # the controller that wrote it; any other must be given a config first
    config: str = ""  # a hash of the last that was applied
    wait_for_nodes: bool = False
    models: dict[str, Desire] = field(default_factory=dict)
    barred: dict[str, Bar] = field(default_factory=dict)  # by a node's address, or by Ray's id for it


class Store:
    """Holds the folder for as long as its process lives."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._lock = (folder / "lock").open("w")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"another fleet is using --state-dir {folder}") from None
        except OSError as error:
            raise StartupError(f"cannot keep the fleet's state in {folder}: {error.strerror}") from None

    def load(self) -> State:
        return read_saved(self.folder / "fleet.json", State, FORMAT_VERSION) or State()

    def save(self, state: State) -> None:
        write_saved(self.folder / "fleet.json", state)
