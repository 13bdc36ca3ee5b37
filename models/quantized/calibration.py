"""The file of `--calibration`: for each matrix, the largest magnitude that each of its inputs was seen to have."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors.numpy import save

from shoal.configs.engine import StartupError
from shoal.models.headers import Header, Mapped, as_floats, read_file
from shoal.models.quantized.packed import Floats

FORMAT_VERSION = 1

_KEY = "shoal_calibration"


def write_peaks(path: Path, peaks: dict[str, Floats]) -> None:
    path.write_bytes(save(peaks, {_KEY: str(FORMAT_VERSION)}))  # the library's own file only its owner could read


def read_peaks(path: Path, headers: Mapping[str, Header]) -> dict[str, Floats]:
    """`headers` are the model's."""
    if not path.is_file():
        raise StartupError(f"--calibration: there is no file {path}")
    (stored, metadata), files = read_file(path, str(path)), Mapped()
    if _KEY not in metadata or not stored or any(header.dtype != "F32" for header in stored.values()):
        raise StartupError(f"{path} was not written by `shoal calibrate`")
    if metadata[_KEY] != str(FORMAT_VERSION):
        raise StartupError(f"{path} has format version {metadata[_KEY]}; this release reads version {FORMAT_VERSION}")
    peaks = {name: as_floats(files.bits(header), "F32") for name, header in stored.items()}
    for name, own in peaks.items():
        if name not in headers or own.shape != headers[name].shape[-1:] or not np.isfinite(own).all():
            raise StartupError(f"{path} is for another model: it does not fit {name}")
    return peaks
