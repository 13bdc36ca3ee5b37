"""The file of `--sparse-calibration`, which says how much each channel of each KV head affects its attention scores.

A channel's importance is the mean size of the queries times the spread of the keys. The file is safetensors.
"""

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
    """Writes each channel's importance, [layers, KV heads, channels], whose channels are in `rope_channel_order`."""
    _FILE.write(path, {_TENSOR: sway})


def read_top_channels(path: Path, spec: DecoderSpec, count: int) -> NDArray[np.int32]:
    """Returns the `count` most important channels of each head, ascending, as [layers, KV heads, count]."""
    importance = _FILE.read(path).get(_TENSOR, np.empty(0))
    if importance.shape != (len(spec.layers), spec.num_kv_heads, spec.head_size) or not np.isfinite(importance).all():
        raise StartupError(f"{path} is for another model: its layers or heads do not fit")
    return np.sort(np.argsort(-importance, kind="stable")[..., :count]).astype(np.int32)
