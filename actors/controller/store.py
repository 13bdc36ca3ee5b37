"""The state folder's layout, and the controller's own file in it, `fleet.json`.

Replicas are not in it. A new controller finds those in Serve, and hears the rest from their heartbeats.
"""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct, field
from msgspec.structs import replace

from shoal.actors.controller.desire import Desire, tag
from shoal.actors.saving import LOCK, Copies, SavedFile, StateFolder
from shoal.configs import private
from shoal.configs.errors import FleetError, StartupError, raised_as

FORMAT_VERSION = 1
IDENTITIES = "models.json"
SERVE_AS = ".serve-as"  # follows a key in the name of a file by which the operator gives its state to a model
WEIGHTS = "weights"
ADAPTERS = "adapters"

_KEY = "[0-9a-f]{8}"
_OWN_FILES = re.compile(rf"{LOCK}|(fleet|models|digests)\.(json|draft)|records\.sqlite(-\w+)?|{_KEY}\{SERVE_AS}")


@dataclass(frozen=True)
class Bar:
    """Why a node gets no replicas."""

    reason: str
    until: float | None = None  # in seconds since the epoch; None for a drain, which lasts until it is lifted


class State(Struct):
    """The content of `fleet.json`. A field with a `name` has that key in the file."""

    version: int = FORMAT_VERSION
    owner: str = ""  # the controller that wrote it; any other must be given a config first
    config: str = field(default="", name="config")  # a hash of the last that was applied
    wait_for_nodes: bool = False
    models: dict[str, Desire] = field(default_factory=dict)
    barred: dict[str, Bar] = field(default_factory=dict, name="barred")  # by a node's address, or by Ray's id for it
    keys: dict[str, str] = field(default_factory=dict, name="keys")  # that name each model's folders

    def key_of(self, name: str) -> str:
        """Returns the name of a model's folders. A file that has no keys derived them from the model's settings."""
        return self.keys.get(name) or tag(name, *self.models[name].source)

    def without_passwords(self) -> "State":
        """Returns the form that is written to the disk. The config's hash would let a password be guessed."""
        models = {name: desire.without_passwords() for name, desire in self.models.items()}
        return self if models == self.models else replace(self, models=models, config="")


class Store:
    """Holds the folder for as long as its process lives."""

    def __init__(self, folder: Path, copies: Copies | None = None, resume: bool = False) -> None:
        """A controller that is to `resume` goes by the copies, and does without the folder until it can have it."""
        self.folder = folder
        self.home = StateFolder(folder, {} if copies is None else copies)
        self.file = SavedFile(folder / "fleet.json", self.home, State.without_passwords)
        self._resume = resume
        if not resume:
            with raised_as(StartupError):
                self.home.claim()
            _restrict(folder)

    def load(self) -> State:
        state = self.file.load(State, FORMAT_VERSION, self._resume, "remove it to start from the config")
        if not self._resume:
            private.discard(self.folder / "fleet.draft")
        if state and state != state.without_passwords():
            with contextlib.suppress(FleetError):
                self.file.restore()
        return state or State()

    def save(self, state: State) -> None:
        self.file.save(state)


def model_folders(state_folder: Path) -> list[Path]:
    """Returns the folders of models' weights and adapters. The operator may keep other things beside them."""
    folders = [path for part in (WEIGHTS, ADAPTERS) for path in (state_folder / part).glob("*")]
    marks = ("*.owner", "state.json", "adapters.json")
    return [path for path in folders if re.fullmatch(_KEY, path.name) and any(any(path.glob(m)) for m in marks)]


def _restrict(state_folder: Path) -> None:
    """Closes to other users what a fleet has written, and each folder that holds nothing else."""
    own = {path for path in state_folder.glob("*") if _OWN_FILES.fullmatch(path.name)}
    for path in own:
        private.restrict(path)
    for folder in model_folders(state_folder):
        private.restrict_with_files(folder)
        own.add(folder)
    for folder in (state_folder / WEIGHTS, state_folder / ADAPTERS, state_folder):
        if own.issuperset(folder.glob("*")):
            private.restrict(folder)
            own.add(folder)
