"""A file that `shoal calibrate` writes: float32 tensors, with a version under the key of its kind."""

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
    key: str
    version: int
    flag: str  # that names one
    command: str  # that writes one

    def write(self, path: Path, tensors: Tensors) -> None:
        path.write_bytes(save(tensors, {self.key: str(self.version)}))  # the library's own only its owner could read

    def read(self, path: Path) -> Tensors:
        if not path.is_file():
            raise StartupError(f"{self.flag}: there is no file {path}")
        (stored, metadata), files = read_safetensors_header(path, str(path)), MappedFiles()
        if self.key not in metadata or not stored or any(header.dtype != "F32" for header in stored.values()):
            raise StartupError(f"{path} was not written by `{self.command}`")
        if (found := metadata[self.key]) != str(self.version):
            raise StartupError(f"{path} has format version {found}; this release reads version {self.version}")
        return {name: as_floats(files.raw_bits(header), "F32") for name, header in stored.items()}
