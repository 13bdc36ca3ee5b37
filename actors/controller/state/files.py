"""Opens, closes and removes the controller's own files in the state folder."""

import shutil
from pathlib import Path
from typing import NamedTuple

from shoal.actors.controller.state.identities import ModelIdentityIndex
from shoal.actors.controller.state.ray_kv import RayKVBackupStore
from shoal.actors.controller.state.store import FleetStateStore
from shoal.configs.errors import StartupError


class OpenStateFiles(NamedTuple):
    """The controller's files, while it has the state folder open."""

    store: FleetStateStore  # fleet.json
    identities: ModelIdentityIndex  # models.json


class ControllerFiles:
    """Opens the state folder on first use, so that an unusable folder fails a config and not the actor's start."""

    def __init__(self, folder: Path, is_durable: bool, backups: RayKVBackupStore) -> None:
        """A folder is durable if the operator named it with --state-dir. Any other ends with the fleet."""
        self.folder = folder
        self._is_durable = is_durable
        self._backups = backups
        self._files: OpenStateFiles | None = None

    @property
    def is_open(self) -> bool:
        return self._files is not None

    def open(self, resume: bool = False) -> OpenStateFiles:
        """Returns the files, and opens them if need be. With `resume`, they are read from their backups."""
        if not self._files:
            store = FleetStateStore(self.folder, self._backups, resume)
            try:
                identities = ModelIdentityIndex(store.state_folder, self._is_durable, resume)
            except StartupError:
                store.state_folder.release()
                raise
            self._files = OpenStateFiles(store, identities)
        return self._files

    def close(self) -> None:
        """Unlocks the folder. The next `open` reads the files again."""
        if self._files:
            self._files.store.state_folder.release()
        self._files = None

    def remove_temporary(self) -> None:
        """Removes what must not outlast the fleet: the backups, and a folder that is not durable. It blocks."""
        if not self._is_durable:
            shutil.rmtree(self.folder, ignore_errors=True)
        self._backups.clear()
