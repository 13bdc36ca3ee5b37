"""Reads and writes safetensors headers, which are enough to find a missing or torn tensor without reading its data."""

import json
import math
import mmap
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from shoal.configs.errors import StartupError
from shoal.models.loading.hub import weight_files
from shoal.models.loading.normalization import normalize_tensors
from shoal.models.loading.pytorch_files import as_safetensors
from shoal.models.loading.remote.partial_file import NUM_CONNECTIONS, PartialFile

FLOAT_TYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}  # safetensors' names, and torch's
INDEX_TYPES = {"I32": "int32", "I64": "int64"}
_INDEX_TABLES = (".tid2eid", ".layer_multipliers", ".ngram_heads_vocab_sizes", ".ngram_heads_offsets")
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

    def byte_range(self, spans: Sequence[range] = ()) -> range:
        """Returns the run of the file's bytes that holds a part of the tensor, cut along the leading dimensions.

        For a slice of columns it has whole rows, so the ranks that share those rows ask for the same bytes.
        """
        start = self.offset
        num_bytes = self.nbytes
        for size, span in zip(self.shape, spans, strict=False):
            stride = num_bytes // max(size, 1)
            start += span.start * stride
            num_bytes = len(span) * stride
            if len(span) != 1:
                break
        return range(start, start + num_bytes)


class MappedFiles:
    """Maps files into memory. A mapping lasts as long as this object or one of its tensors does.

    Of a remote file it maps the node's copy, and fetches the bytes that are asked for.
    """

    def __init__(self) -> None:
        self._files: dict[Path, tuple[mmap.mmap, PartialFile | None]] = {}

    def raw_bits(self, header: TensorHeader, needed: Sequence[range] = ()) -> RawBits:
        """Returns a view of a tensor's stored bits, without copying them.

        If `needed` cuts the leading dimensions, the caller must read only that part of the view.
        """
        mapping, partial = self._open(header.file)
        if partial:
            partial.fetch(header.byte_range(needed))
        return np.ndarray(header.shape, f"<u{ITEM_BYTES[header.dtype]}", mapping, header.offset)

    def read_slice(self, header: TensorHeader, spans: Sequence[range]) -> RawBits:
        """Returns a contiguous part of a tensor, cut along its leading dimensions. It may share the file's memory."""
        index = tuple(slice(span.start, span.stop) for span in spans)
        return np.ascontiguousarray(self.raw_bits(header, spans)[index])

    def page_in(self, path: Path, span: range) -> None:
        """Brings those bytes of a file into memory. It does not hold the interpreter's lock while it waits."""
        mapping, partial = self._open(path)
        if partial:
            partial.fetch(span)
        np.frombuffer(mapping, np.uint8)[span.start : span.stop : mmap.PAGESIZE].max()

    def _open(self, path: Path) -> tuple[mmap.mmap, PartialFile | None]:
        if path not in self._files:
            partial = PartialFile.find(path)
            with (partial.create() if partial else path).open("rb") as file:
                mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)  # torch takes no read-only memory
            self._files.setdefault(path, (mapping, partial))  # another thread may have been quicker
        return self._files[path]


def as_floats(bits: RawBits, dtype: str) -> NDArray[np.float32]:
    """Converts the bits of BF16, F16 or F32 numbers to a new float32 array."""
    if dtype == "F16":
        return bits.view(np.float16).astype(np.float32)
    shift = 16 if dtype == "BF16" else 0
    return (bits.astype(np.uint32) << shift).view(np.float32)


def read_headers(folder: Path) -> dict[str, TensorHeader]:
    """Returns the headers of all the tensors in a checkpoint folder, by their normalized names."""
    local = []
    remote: dict[str, TensorHeader] = {}
    for path in weight_files(folder):
        if partial := PartialFile.find(path):
            partial.fetch_header()
            found, _ = read_safetensors_header(partial.data_path, f"{partial.remote.model}/{partial.remote.name}")
            remote |= {name: replace(header, file=path) for name, header in found.items()}
        elif path.exists():
            local.append(path)
        else:
            raise StartupError(f"{folder} has no {path.name}")
    _fetch_gptq_tables(remote)
    return read_weight_files(local) | remote


def _fetch_gptq_tables(headers: Mapping[str, TensorHeader]) -> None:
    """Fetches in parallel the small tensors that a GPTQ or AWQ checkpoint's layout is later read from, one by one."""
    modules = [name.removesuffix("qweight") for name in headers if name.endswith(".qweight")]
    names = [module + suffix for module in modules for suffix in ("g_idx", "bias")]
    with ThreadPoolExecutor(NUM_CONNECTIONS) as connections:
        list(connections.map(MappedFiles().raw_bits, [headers[name] for name in names if name in headers]))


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
    return name.endswith(_INDEX_TABLES) and dtype in INDEX_TYPES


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
