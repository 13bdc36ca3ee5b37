"""What a model's weight store and its LoRA store have in common."""

import contextlib
from pathlib import Path
from typing import Generic, TypeVar

from shoal.actors.storage.files import FileOrigin, StoreLocation
from shoal.actors.storage.json_files import StateFile, StateFolder
from shoal.configs.errors import wrap_os_errors

StateT = TypeVar("StateT")


class ModelStore(Generic[StateT]):
    """A folder of files that the controller serves to other nodes, with one JSON file that says what they are."""

    def __init__(
        self, folder: Path, owner: str, state_file_name: str, state_folder: StateFolder | None, contents: str
    ) -> None:
        """Opens the folder for the controller `owner`. Errors call the files `contents`, such as "weights"."""
        self.folder = folder
        self._contents = contents
        self._origin = FileOrigin(folder, owner)
        self._state_file = StateFile[StateT](folder / state_file_name, state_folder)

    async def listen(self, host: str) -> StoreLocation:
        """Starts serving the store's files, and returns what other processes need in order to reach them."""
        with contextlib.suppress(OSError):  # `repair_files` tries again, and reports the cause
            self._origin.write_marker()
        return await self._origin.serve(host)

    def close(self) -> None:
        """Stops serving the store's files."""
        self._origin.close()

    def repair_files(self) -> None:
        """Writes the JSON file and the folder's marker again if they are lost or outdated. Raises FleetError."""
        self._state_file.repair()
        with wrap_os_errors(f"cannot keep the fleet's {self._contents} in {self.folder}"):
            self._origin.write_marker()
