"""The file of `--calibration`: for each matrix, the largest magnitude that each of its inputs was seen to have.

It is safetensors, with `shoal_calibration: 1` in its metadata and a float32 vector under each matrix's name. `shoal
calibrate` writes it by running the unquantized model in plain torch, and `smooth_quant` applies it at load.
"""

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
    """Writes each matrix's peaks, [inputs], under the name of its tensor."""
    _FILE.write(path, peaks)


def read_activation_peaks(path: Path, headers: Mapping[str, TensorHeader]) -> dict[str, Floats]:
    """Returns the peaks by tensor name. Raises StartupError unless they fit the model's `headers`."""
    peaks = _FILE.read(path)
    for name, vector in peaks.items():
        if name not in headers or vector.shape != headers[name].shape[-1:] or not np.isfinite(vector).all():
            raise StartupError(f"{path} is for another model: it does not fit {name}")
    return peaks
