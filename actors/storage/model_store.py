"""What a model's weight store and its LoRA store have in common."""

import abc
import contextlib
from pathlib import Path
from typing import Generic, TypeVar

from shoal.actors.protocol.connection import Address
from shoal.actors.storage.files import StoreLocation
from shoal.actors.storage.json_files import StateFile, StateFolder
from shoal.configs import private_files
from shoal.configs.errors import wrap_os_errors

StateT = TypeVar("StateT")


class ModelStore(abc.ABC, Generic[StateT]):
    """A folder of files that the controller serves to other nodes, with one JSON file that says what they are."""

    def __init__(
        self, folder: Path, owner: str, state_file_name: str, state_folder: StateFolder | None, contents: str
    ) -> None:
        """Opens the folder for the controller `owner`. Errors call the files `contents`, such as "weights"."""
        self.folder = folder
        self._contents = contents
        self._marker_path = folder / f"{owner}.owner"  # see `StoreLocation.marker`
        self._state_file = StateFile[StateT](folder / state_file_name, state_folder)

    async def listen(self, host: str) -> StoreLocation:
        """Starts serving the store's files, and returns what other processes need in order to reach them."""
        with contextlib.suppress(OSError):  # `repair_files` tries again, and reports the cause
            self._write_marker()
        self.location = StoreLocation(await self._serve_files(host), str(self.folder), self._marker_path.name)
        return self.location

    @abc.abstractmethod
    async def _serve_files(self, host: str) -> Address:
        """Starts the folder's file server."""

    def repair_files(self) -> None:
        """Writes the JSON file and the folder's marker again if they are lost or outdated. Raises FleetError."""
        self._state_file.repair()
        with wrap_os_errors(f"cannot keep the fleet's {self._contents} in {self.folder}"):
            self._write_marker()

    def _write_marker(self) -> None:
        """Creates the folder and this owner's marker if need be, and removes earlier markers. Raises OSError."""
        if not self._marker_path.exists():
            private_files.open_file(self._marker_path).close()
            for old_marker in set(self.folder.glob("*.owner")) - {self._marker_path}:
                private_files.remove_quietly(old_marker)
