"""Reads and writes safetensors headers, which are enough to find a missing or torn tensor without reading its data."""

import json
import math
import mmap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from shoal.configs.errors import StartupError
from shoal.models.loading.hub import weight_files
from shoal.models.loading.normalization import normalize_tensors
from shoal.models.loading.pytorch_files import as_safetensors

FLOAT_TYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}  # safetensors' names, and torch's
INDEX_TYPES = {"I32": "int32", "I64": "int64"}
ITEM_BYTES = {"BF16": 2, "F16": 2, "F32": 4, "U8": 1, "I8": 1, "I32": 4, "I64": 8, "F8_E4M3": 1, "F8_E8M0": 1}

RawBits = NDArray[np.unsignedinteger]  # a tensor's numbers as integers of their size, since numpy has no bfloat16


@dataclass(frozen=True)
class TensorHeader:
    """Where one tensor is stored, with its type and shape."""

    file: Path
    dtype: str  # safetensors' name for it
    shape: tuple[int, ...]
    offset: int  # of its first byte in the file
    checksum: str = ""  # known for the weights in a fleet's store
    optional: bool = False  # whether the model may leave it unread, and an update may omit it

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * ITEM_BYTES[self.dtype]


class MappedFiles:
    """Maps files into memory. A mapping lasts as long as this object or one of its tensors does."""

    def __init__(self) -> None:
        self._files: dict[Path, mmap.mmap] = {}

    def raw_bits(self, header: TensorHeader) -> RawBits:
        """Returns a view of a tensor's stored bits, without copying them."""
        if header.file not in self._files:
            with header.file.open("rb") as file:  # privately, since torch takes no read-only memory
                self._files[header.file] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        return np.ndarray(header.shape, f"<u{ITEM_BYTES[header.dtype]}", self._files[header.file], header.offset)


def as_floats(bits: RawBits, dtype: str) -> NDArray[np.float32]:
    """Converts the bits of BF16, F16 or F32 numbers to a new float32 array."""
    if dtype == "F16":
        return bits.view(np.float16).astype(np.float32)
    shift = 16 if dtype == "BF16" else 0
    return (bits.astype(np.uint32) << shift).view(np.float32)


def read_headers(folder: Path) -> dict[str, TensorHeader]:
    """Returns the headers of all the tensors in a checkpoint folder, by their normalized names."""
    paths = weight_files(folder)
    for path in paths:
        if not path.exists():
            raise StartupError(f"{folder} has no {path.name}")
    return read_weight_files(paths)


def read_weight_files(paths: Sequence[Path]) -> dict[str, TensorHeader]:
    """Returns the headers of the tensors in a checkpoint's files, which are safetensors or torch's."""
    headers: dict[str, TensorHeader] = {}
    for path in as_safetensors(paths):
        headers |= read_safetensors_header(path, str(path))[0]
    return headers


def read_safetensors_header(path: Path, origin: str) -> tuple[dict[str, TensorHeader], dict[str, str]]:
    """Returns one file's tensor headers, by normalized name, and its metadata. Errors call the file `origin`."""
    try:
        with safe_open(path, "numpy"), path.open("rb") as file:  # the library checks that it all adds up
            length = int.from_bytes(file.read(8), "little")
            entries = json.loads(file.read(length))
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{origin} is torn or is no safetensors file ({error}); fetch it again") from None
    metadata = entries.pop("__metadata__", None) or {}
    headers = {
        name: TensorHeader(path, entry["dtype"], tuple(entry["shape"]), 8 + length + entry["data_offsets"][0])
        for name, entry in entries.items()
    }
    return normalize_tensors(headers), metadata


def is_index_table(name: str, dtype: str) -> bool:
    """Returns whether a tensor is a table of integers that training leaves alone, such as hash routing's."""
    return name.endswith(".tid2eid") and dtype in INDEX_TYPES


def check_float_dtype(name: str, dtype: str, origin: str) -> None:
    """Raises StartupError unless `dtype` is one of `FLOAT_TYPES`."""
    if dtype not in FLOAT_TYPES:
        raise StartupError(f"{name} in {origin} has type {dtype}, where BF16, F16 or F32 is needed")


def total_data_bytes(tensors: Mapping[str, tuple[str, tuple[int, ...]]]) -> int:
    """Returns the size of the data of tensors with these types and shapes."""
    return sum(math.prod(shape) * ITEM_BYTES[dtype] for dtype, shape in tensors.values())


def encode_header(
    tensors: Mapping[str, tuple[str, tuple[int, ...]]], metadata: dict[str, str] | None = None, size: int = 0
) -> bytes:
    """Returns the start of a safetensors file with these types and shapes, whose data must follow in this order.

    It is padded to a multiple of 64 bytes, and to at least `size`.
    """
    entries: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name, (dtype, shape) in tensors.items():
        start = end
        end += math.prod(shape) * ITEM_BYTES[dtype]
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(entries).encode().ljust(size - 8)
    text += b" " * (-(8 + len(text)) % 64)
    return len(text).to_bytes(8, "little") + text
