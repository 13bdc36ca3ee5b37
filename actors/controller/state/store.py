"""The state folder's layout, and the controller's own file in it, `fleet.json`.

Replicas are not in it. A new controller finds those in Serve, and learns the rest from their heartbeats.
"""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct, field
from msgspec.structs import replace

from shoal.actors.controller.target_state import TargetState, short_hash
from shoal.actors.storage.json_files import LOCK_FILE, BackupStore, StateFile, StateFolder
from shoal.configs import private_files
from shoal.configs.errors import FleetError, StartupError, reraise_as

FORMAT_VERSION = 1
IDENTITIES_FILE = "models.json"
SERVE_AS_SUFFIX = ".serve-as"  # the operator writes a model's name in KEY.serve-as to give it that key's state
WEIGHTS_FOLDER = "weights"
ADAPTERS_FOLDER = "adapters"

_KEY = "[0-9a-f]{8}"
_FLEET_FILES = re.compile(
    rf"{LOCK_FILE}|(fleet|models|digests)\.(json|draft)|records\.sqlite(-\w+)?|{_KEY}\{SERVE_AS_SUFFIX}"
)


@dataclass(frozen=True)
class Cordon:
    """Why a node gets no replicas."""

    reason: str
    until: float | None = None  # in seconds since the epoch; None for a drain, which lasts until it is lifted


class FleetState(Struct):
    """The content of `fleet.json`. A field with a `name` has that key in the file."""

    version: int = FORMAT_VERSION
    owner: str = ""  # the controller that wrote it; any other must be given a config first
    config_hash: str = field(default="", name="config")  # a hash of the last config that was applied
    wait_for_nodes: bool = False
    models: dict[str, TargetState] = field(default_factory=dict)
    cordons: dict[str, Cordon] = field(default_factory=dict, name="barred")  # by node address or Ray's node id
    folder_keys: dict[str, str] = field(default_factory=dict, name="keys")  # each model's folder name

    def folder_key_of(self, name: str) -> str:
        """Returns the name of a model's folders. If the file has no key for it, that is a hash of its source."""
        return self.folder_keys.get(name) or short_hash(name, *self.models[name].checkpoint_source)

    def without_passwords(self) -> "FleetState":
        """Returns the form that is written to the disk. The config's hash would let a password be guessed."""
        models = {name: target.without_passwords() for name, target in self.models.items()}
        return self if models == self.models else replace(self, models=models, config_hash="")


class FleetStateStore:
    """Reads and writes `fleet.json`, and keeps the state folder locked against other fleets."""

    def __init__(self, folder: Path, backups: BackupStore | None = None, resume: bool = False) -> None:
        """With `resume`, the state is read from the backups, and the folder is locked only when it is next written."""
        self.folder = folder
        self.state_folder = StateFolder(folder, {} if backups is None else backups)
        self.file = StateFile(folder / "fleet.json", self.state_folder, FleetState.without_passwords)
        self._resume = resume
        if not resume:
            with reraise_as(StartupError):
                self.state_folder.acquire()
            _restrict(folder)

    def load(self) -> FleetState:
        """Returns the saved state, or an empty one. Raises StartupError if the file is damaged."""
        state = self.file.load(FleetState, FORMAT_VERSION, self._resume, "remove it to start from the config")
        if not self._resume:
            private_files.remove_quietly(self.folder / "fleet.draft")
        if state and state != state.without_passwords():
            with contextlib.suppress(FleetError):
                self.file.repair()
        return state or FleetState()

    def save(self, state: FleetState) -> None:
        self.file.save(state)


def model_folders(state_folder: Path) -> list[Path]:
    """Returns the folders of models' weights and adapters. The operator may keep other things beside them."""
    folders = [path for part in (WEIGHTS_FOLDER, ADAPTERS_FOLDER) for path in (state_folder / part).glob("*")]
    markers = ("*.owner", "state.json", "adapters.json")
    return [
        path for path in folders if re.fullmatch(_KEY, path.name) and any(any(path.glob(marker)) for marker in markers)
    ]


def _restrict(state_folder: Path) -> None:
    """Makes a fleet's files private to their owner, and likewise each folder that holds only such files."""
    fleet_paths = {path for path in state_folder.glob("*") if _FLEET_FILES.fullmatch(path.name)}
    for path in fleet_paths:
        private_files.restrict_to_owner(path)
    for folder in model_folders(state_folder):
        private_files.restrict_folder_to_owner(folder)
        fleet_paths.add(folder)
    for folder in (state_folder / WEIGHTS_FOLDER, state_folder / ADAPTERS_FOLDER, state_folder):
        if fleet_paths.issuperset(folder.glob("*")):
            private_files.restrict_to_owner(folder)
            fleet_paths.add(folder)
