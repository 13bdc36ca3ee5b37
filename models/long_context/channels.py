"""The file of `--sparse-calibration`: how much each channel of each KV head's keys was seen to sway its scores."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shoal.configs.errors import StartupError
from shoal.models.loading.calibration_file import CalibrationFile
from shoal.models.spec import DecoderSpec

FORMAT_VERSION = 1

_FILE = CalibrationFile(
    "shoal_sparse_calibration", FORMAT_VERSION, "--sparse-calibration", "shoal calibrate --sparse-attention double"
)
_TENSOR = "sway"


def write_channel_importance(path: Path, sway: NDArray[np.float32]) -> None:
    """[layers, KV heads, channels], in the order of `rope.head_order`."""
    _FILE.write(path, {_TENSOR: sway})


def read_top_channels(path: Path, spec: DecoderSpec, count: int) -> NDArray[np.int32]:
    """[layers, KV heads, count]: those that sway the most."""
    sway = _FILE.read(path).get(_TENSOR, np.empty(0))
    if sway.shape != (len(spec.layers), spec.num_kv_heads, spec.head_size) or not np.isfinite(sway).all():
        raise StartupError(f"{path} is for another model: its layers or heads do not fit")
    return np.sort(np.argsort(-sway, kind="stable")[..., :count]).astype(np.int32)
