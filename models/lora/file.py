"""The format in which a fleet's store keeps an adapter: a safetensors file in float32, whatever form it came in.

For each weight that it changes there is `NAME.A` [rank, inputs] and `NAME.B` [outputs, rank], under the checkpoint's
name for that weight. B includes the scale, and zeros pad the rank to `PAD_MULTIPLE`. A layer's experts are stacked,
under `LAYER.experts.gate`, `.up` and `.down`.
"""

import hashlib
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.configs.layout import read_parallel_layout
from shoal.models.loading.headers import MappedFiles, TensorHeader, encode_header, read_safetensors_header
from shoal.models.shard import ModelShard
from shoal.models.spec import DecoderSpec

FORMAT_VERSION = "1"

_FORMAT_KEY = "shoal_adapter"
_MIN_BUDGET_BYTES = 256 << 20
_BUDGET_DIVISOR = 16  # by default, adapters get this fraction of the size of a rank's weights

LoraFactors = Mapping[str, NDArray[np.float32]]


def write_adapter(factors: LoraFactors, path: Path) -> str:
    """Writes an adapter's file and returns its id, which is a hash of its content and its number of parameters."""
    shapes = {name: ("F32", factors[name].shape) for name in sorted(factors)}
    path.touch(0o600)
    with path.open("wb") as file:
        file.write(encode_header(shapes, {_FORMAT_KEY: FORMAT_VERSION}))
        file.writelines(np.ascontiguousarray(factors[name]).data for name in shapes)
    return _compute_adapter_id(read_safetensors_header(path, str(path))[0])


def open_adapter(path: Path, expected_id: str) -> dict[str, TensorHeader]:
    """Returns the headers of an adapter's file. Raises StartupError unless its content has the expected id."""
    headers, metadata = read_safetensors_header(path, str(path))
    version = metadata.get(_FORMAT_KEY)
    if version != FORMAT_VERSION:
        raise StartupError(f"{path} has format version {version}; this release reads version {FORMAT_VERSION}")
    if _compute_adapter_id(headers) != expected_id:
        raise StartupError(f"{path} is damaged")
    return headers


def adapter_file_name(adapter_id: str) -> str:
    """Returns the name of an adapter's file in the store."""
    return f"{adapter_id}.safetensors"


def num_adapter_params(adapter_id: str) -> int:
    """Returns the number of parameters that an adapter's id records."""
    return int(adapter_id.rpartition("-")[2])


def adapter_budget_bytes(config: EngineConfig, spec: DecoderSpec, item_bytes: int) -> int:
    """Returns the memory for adapters on one rank's device. Each counts whole, though a rank may hold only a part."""
    if not config.max_loras:
        return 0
    if config.lora_memory_bytes:
        return config.lora_memory_bytes
    weight_bytes = ModelShard(spec, read_parallel_layout(config), 0).num_params * item_bytes
    return max(_MIN_BUDGET_BYTES, weight_bytes // _BUDGET_DIVISOR)


def check_adapter_size(num_params: int, budget: int, item_bytes: int) -> None:
    """Raises StartupError unless an adapter of that many parameters fits in `budget` bytes."""
    if not budget:
        raise StartupError("this model takes no adapters: it has --max-loras 0")
    size = num_params * item_bytes
    if size > budget:
        raise StartupError(f"the adapter takes {size:,} bytes, and there is room for {budget:,} (--lora-memory-bytes)")


def _compute_adapter_id(headers: dict[str, TensorHeader]) -> str:
    digest = hashlib.sha256()
    files = MappedFiles()
    for name, header in sorted(headers.items()):
        digest.update(repr((name, header.dtype, header.shape)).encode())
        digest.update(files.raw_bits(header).data)
    return f"{digest.hexdigest()[:32]}-{sum(math.prod(header.shape) for header in headers.values())}"
