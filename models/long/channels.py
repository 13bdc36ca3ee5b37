"""The file of `--sparse-calibration`: how much each channel of each KV head's keys was seen to sway its scores."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save

from shoal.configs.engine import StartupError
from shoal.models.headers import Mapped, as_floats, read_file
from shoal.models.spec import DecoderSpec

FORMAT_VERSION = 1

_KEY, _TENSOR = "shoal_sparse_calibration", "sway"


def write_sway(path: Path, sway: NDArray[np.float32]) -> None:
    """[layers, KV heads, channels], in the order of `rope.head_order`."""
    path.write_bytes(save({_TENSOR: sway}, {_KEY: str(FORMAT_VERSION)}))


def read_channels(path: Path, spec: DecoderSpec, count: int) -> NDArray[np.int32]:
    """[layers, KV heads, count]: those that sway the most."""
    if not path.is_file():
        raise StartupError(f"--sparse-calibration: there is no file {path}")
    stored, metadata = read_file(path, str(path))
    if _KEY not in metadata or _TENSOR not in stored or stored[_TENSOR].dtype != "F32":
        raise StartupError(f"{path} was not written by `shoal calibrate --sparse-attention double`")
    if metadata[_KEY] != str(FORMAT_VERSION):
        raise StartupError(f"{path} has format version {metadata[_KEY]}; this release reads version {FORMAT_VERSION}")
    sway = as_floats(Mapped().bits(stored[_TENSOR]), "F32")
    if sway.shape != (len(spec.layers), spec.kv_heads, spec.head_size) or not np.isfinite(sway).all():
        raise StartupError(f"{path} is for another model: its layers or heads do not fit")
    return np.sort(np.argsort(-sway, kind="stable")[..., :count]).astype(np.int32)
