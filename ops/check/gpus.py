"""The GPUs that `shoal check --gpu` knows by name."""

import argparse
import re
from typing import NamedTuple

from pydantic import ByteSize, TypeAdapter, ValidationError

# The memory that the driver shows, rounded down. It is less than the size on the box, which is often in decimal GB.
GPU_MEMORY_GIB = {
    "L4": 22,
    "A10G": 22,
    "RTX4090": 23,
    "RTX5090": 31,
    "A100-40GB": 39,
    "L40S": 44,
    "A100": 79,
    "H100": 79,
    "RTXPRO6000": 94,
    "H20": 95,
    "H200": 139,
    "B200": 178,
    "GB200": 184,
    "B300": 268,
    "GB300": 277,
}
DEFAULT_GPU = "H100"

_MIN_MEMORY_BYTES = 1 << 30  # so that a model number such as 4090 is not taken for a size in bytes


class Gpu(NamedTuple):
    """A kind of GPU, as the user named it."""

    name: str
    memory_bytes: int


def read_gpu(text: str) -> Gpu:
    """Returns the GPU for a name or a memory size. It is an argparse type."""
    wanted = re.sub("^NVIDIA|[- ]|80GB$", "", text.upper())
    for name, memory_gib in GPU_MEMORY_GIB.items():
        if name.replace("-", "") == wanted:
            return Gpu(name, memory_gib << 30)
    try:
        size = int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        size = 0
    if size < _MIN_MEMORY_BYTES:
        raise argparse.ArgumentTypeError(f"{text!r} is no size such as 48GiB, and none of {', '.join(GPU_MEMORY_GIB)}")
    return Gpu(text, size)
