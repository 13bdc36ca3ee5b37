"""The files that `shoal calibrate` writes: safetensors of float32, with a format version in their metadata."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save

from shoal.configs.errors import StartupError
from shoal.models.loading.headers import MappedFiles, as_floats, read_safetensors_header

Tensors = dict[str, NDArray[np.float32]]


@dataclass(frozen=True)
class CalibrationFile:
    """One kind of calibration file."""

    key: str  # the metadata key that holds the version
    version: int
    flag: str  # the flag that names such a file, for error messages
    command: str  # the command that writes one, for error messages

    def write(self, path: Path, tensors: Tensors) -> None:
        """Writes the tensors, with this kind's version."""
        # safetensors' `save_file` would make a file that only its owner could read.
        path.write_bytes(save(tensors, {self.key: str(self.version)}))

    def read(self, path: Path) -> Tensors:
        """Returns the file's tensors. Raises StartupError if it is missing, or of another kind or version."""
        if not path.is_file():
            raise StartupError(f"{self.flag}: there is no file {path}")
        stored, metadata = read_safetensors_header(path, str(path))
        files = MappedFiles()
        if self.key not in metadata or not stored or any(header.dtype != "F32" for header in stored.values()):
            raise StartupError(f"{path} was not written by `{self.command}`")
        found = metadata[self.key]
        if found != str(self.version):
            raise StartupError(f"{path} has format version {found}; this release reads version {self.version}")
        return {name: as_floats(files.raw_bits(header), "F32") for name, header in stored.items()}
