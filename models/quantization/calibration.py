"""The file of `--calibration`: for each matrix, the largest magnitude that each of its inputs was seen to have."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from shoal.configs.errors import StartupError
from shoal.models.loading.calibration_file import CalibrationFile
from shoal.models.loading.headers import TensorHeader
from shoal.models.quantization.tensors import Floats

FORMAT_VERSION = 1

_FILE = CalibrationFile("shoal_calibration", FORMAT_VERSION, "--calibration", "shoal calibrate")


def write_activation_peaks(path: Path, peaks: dict[str, Floats]) -> None:
    _FILE.write(path, peaks)


def read_activation_peaks(path: Path, headers: Mapping[str, TensorHeader]) -> dict[str, Floats]:
    """`headers` are the model's."""
    peaks = _FILE.read(path)
    for name, own in peaks.items():
        if name not in headers or own.shape != headers[name].shape[-1:] or not np.isfinite(own).all():
            raise StartupError(f"{path} is for another model: it does not fit {name}")
    return peaks
