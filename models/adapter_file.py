"""An adapter as a fleet's store keeps it: a safetensors file in float32, whatever form it came in.

For each weight that it changes there is `NAME.A` [rank, inputs] and `NAME.B` [outputs, rank], under the checkpoint's
name for that weight. B includes the scale, and zeros pad the rank to the kernels' grain. A layer's experts are stacked,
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
from shoal.configs.layout import read_layout
from shoal.models.headers import Header, Mapped, encode_header, read_file
from shoal.models.shard import Shard
from shoal.models.spec import DecoderSpec

FORMAT_VERSION = "1"

_FORMAT_KEY = "shoal_adapter"
_LEAST_BUDGET = 256 << 20
_BUDGET_SHARE = 16

Factors = Mapping[str, NDArray[np.float32]]


def write_adapter(factors: Factors, path: Path) -> str:
    """Gives its id: a hash of its content, and how many numbers it has."""
    shapes = {name: ("F32", factors[name].shape) for name in sorted(factors)}
    path.touch(0o600)
    with path.open("wb") as file:
        file.write(encode_header(shapes, {_FORMAT_KEY: FORMAT_VERSION}))
        file.writelines(np.ascontiguousarray(factors[name]).data for name in shapes)
    return _identify(read_file(path, str(path))[0])


def open_adapter(path: Path, expected_id: str) -> dict[str, Header]:
    headers, metadata = read_file(path, str(path))
    if (version := metadata.get(_FORMAT_KEY)) != FORMAT_VERSION:
        raise StartupError(f"{path} has format version {version}; this release reads version {FORMAT_VERSION}")
    if _identify(headers) != expected_id:
        raise StartupError(f"{path} is damaged")
    return headers


def file_name(adapter_id: str) -> str:
    return f"{adapter_id}.safetensors"


def count_numbers(adapter_id: str) -> int:
    return int(adapter_id.rpartition("-")[2])


def adapter_budget(config: EngineConfig, spec: DecoderSpec, item_bytes: int) -> int:
    """Bytes for the adapters on one rank's device. Each counts whole, though a rank may hold only a part."""
    if not config.max_loras or config.lora_memory_bytes:
        return config.max_loras and (config.lora_memory_bytes or 0)
    return max(_LEAST_BUDGET, Shard(spec, read_layout(config), 0).weights * item_bytes // _BUDGET_SHARE)


def check_size(numbers: int, budget: int, item_bytes: int) -> None:
    if not budget:
        raise StartupError("this model takes no adapters: it has --max-loras 0")
    if (size := numbers * item_bytes) > budget:
        raise StartupError(f"the adapter takes {size:,} bytes, and there is room for {budget:,} (--lora-memory-bytes)")


def _identify(headers: dict[str, Header]) -> str:
    digest, files = hashlib.sha256(), Mapped()
    for name, header in sorted(headers.items()):
        digest.update(repr((name, header.dtype, header.shape)).encode())
        digest.update(files.bits(header).data)
    return f"{digest.hexdigest()[:32]}-{sum(math.prod(header.shape) for header in headers.values())}"
