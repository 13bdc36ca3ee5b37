"""Reads a rank's slices of the weights from safetensors files, and hashes them on the way."""

import contextlib
import functools
import hashlib
import itertools
import logging
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shoal.configs.errors import StartupError
from shoal.models.key_format import describe, describe_record
from shoal.models.loading.headers import FLOAT_TYPES, INDEX_TYPES, MappedFiles, TensorHeader
from shoal.models.loading.pinned import to_device
from shoal.models.loading.read_ahead import ReadAhead
from shoal.models.quantization.slicing import Indices, PackedSlice, cut_matrix
from shoal.models.quantization.tensors import QuantizedHeader
from shoal.models.quantization.unpacking import CPU, dequantize_slice

logger = logging.getLogger("shoal")

_NUM_HASH_THREADS = min(os.cpu_count() or 1, 8)
_MAX_UNHASHED_BYTES = 1 << 30  # reading waits for hashing beyond this, since slices may be copies
_MIN_THREADED_BYTES = 1 << 18  # a smaller slice is hashed sooner than it is handed to a thread
_FAST_HASH_MIN_PARAMS = 2 * 10**9  # for a larger model, SHA-256 would take as long as all the rest of loading


@dataclass(frozen=True)
class WeightSlice:
    """The part of one dimension of a checkpoint tensor that a rank loads."""

    full_size: int  # of the dimension in the checkpoint
    span: range
    permutation: tuple[int, ...] = ()  # if set, each run of that many elements is loaded in this order
    indices: tuple[int, ...] = ()  # if set, only these elements are loaded; `span` is then the whole

    def __len__(self) -> int:
        return len(self.indices or self.span)

    @classmethod
    def from_indices(cls, size: int, indices: Iterable[int]) -> "WeightSlice":
        """Returns the slice that takes those `indices` of a dimension of that `size`."""
        return cls(size, range(size), indices=tuple(indices))

    @classmethod
    def full(cls, size: int) -> "WeightSlice":
        """Returns the slice that takes a whole dimension."""
        return cls(size, range(size))

    def select(self, array: np.ndarray, axis: int = 0) -> np.ndarray:
        """Applies the permutation and the indices along `axis` of an array that has been cut to `span` already."""
        if self.permutation:
            runs = np.arange(len(self.span)).reshape(-1, len(self.permutation))
            array = array.take(runs[:, self.permutation].flatten(), axis)
        return array.take(self.indices, axis) if self.indices else array

    def positions(self) -> Indices:
        """Returns where each of the slice's elements is in the checkpoint's dimension."""
        return self.select(np.arange(self.span.start, self.span.stop))


@describe.register
def _(part: WeightSlice) -> str:
    """Returns a slice's stored form, without its permutation and indices, which follow from the model's spec."""
    return describe_record("Cut", size=part.full_size, own=part.span)


# A tensor's name, with a slice for each of its leading dimensions.
PlannedRead = tuple[str, Sequence[WeightSlice]]


class Checkpoint:
    """Reads tensors by name. With `hashing`, it remembers a digest of each slice that it reads, for `content_hash`.

    What it returns may share the file's memory, and may still be being hashed, so it must not be changed in place.
    """

    def __init__(
        self,
        headers: dict[str, TensorHeader],
        hashing: bool = False,
        files: MappedFiles | None = None,
        on_progress: Callable[[int], None] | None = None,
    ) -> None:
        """`on_progress` is given the number of parameters in each slice that is read."""
        self.headers = headers
        self.files = files or MappedFiles()
        self._new_digest = _choose_hash(headers.values()) if hashing else None
        self._on_progress = on_progress
        self._digests: dict[str, str] = {}  # each slice's digest, with its tensor's name
        self._hash_threads = ThreadPoolExecutor(_NUM_HASH_THREADS, "shoal-hash")
        self._unhashed: deque[tuple[Future[str], str, int]] = deque()  # a digest, its tensor's name, and its bytes
        self._unhashed_bytes = 0
        self._read_ahead = ReadAhead(self.files)

    def plan_reads(self, reads: Iterable[PlannedRead]) -> None:
        """Has other threads bring in what will be read next, in that order. It skips what the checkpoint lacks."""
        for name, slices in reads:
            header = self.headers.get(name)
            if header and header.shape[: len(slices)] == tuple(part.full_size for part in slices):
                self._read_ahead.plan(header, [part.span for part in slices])

    def close(self) -> None:
        """Ends the threads. Nothing may be read afterwards."""
        self._read_ahead.close()
        self._hash_threads.shutdown(wait=False, cancel_futures=True)

    def is_quantized(self, name: str) -> bool:
        """Returns whether the checkpoint stores that tensor as codes and scales."""
        return isinstance(self.headers.get(name), QuantizedHeader)

    def read(self, name: str, *slices: WeightSlice, device: torch.device = CPU) -> Tensor:
        """Returns a tensor on `device`, cut by one slice for each dimension. A quantized matrix is dequantized."""
        header = self._find(name, slices)
        if isinstance(header, QuantizedHeader):
            return dequantize_slice(self.read_packed(name, *slices), device).reshape(*map(len, slices))
        bits = self.files.read_slice(header, self._begin_read(header, slices))
        for axis, weight_slice in enumerate(slices):
            bits = weight_slice.select(bits, axis)
        tensor = torch.from_numpy(bits).view(getattr(torch, (FLOAT_TYPES | INDEX_TYPES)[header.dtype]))
        self._record_digest(name, f"{tensor.dtype}\0{describe(slices)}", [bits])
        return to_device(tensor, device)

    def read_packed(self, name: str, *slices: WeightSlice, group: int | None = None) -> PackedSlice:
        """Returns a slice of a quantized matrix, still packed. `group` is as `cut_matrix` takes it.

        Leading slices choose one matrix of a stack.
        """
        header = self._find(name, slices)
        assert isinstance(header, QuantizedHeader)
        self._begin_read(header, slices)
        outputs, inputs = reversed(slices[-2:]) if header.is_transposed else slices[-2:]
        stack_index = tuple(weight_slice.span.start for weight_slice in slices[:-2])
        packed = cut_matrix(self.files, header, stack_index, outputs.positions(), inputs.span, group)
        described = f"{describe(header.quant_form)}\0{header.stored.description}\0{describe(slices)}"
        self._record_digest(name, described, packed.arrays())
        return packed

    def _find(self, name: str, slices: tuple[WeightSlice, ...]) -> TensorHeader:
        """Returns a tensor's header. Raises StartupError if it is missing, or not of the shape that `slices` imply."""
        header = self.headers.get(name)
        shape = tuple(weight_slice.full_size for weight_slice in slices)
        if header is None:
            raise StartupError(f"the checkpoint has no tensor {name}, which its config.json calls for")
        if header.shape != shape:
            raise StartupError(f"{name} has shape {list(header.shape)}, but config.json implies {list(shape)}")
        return header

    def _begin_read(self, header: TensorHeader, slices: Sequence[WeightSlice]) -> list[range]:
        """Counts a read, for the progress bar and for the threads that read ahead, and returns its spans."""
        spans = [part.span for part in slices]
        self._read_ahead.on_read(header, spans)
        if self._on_progress:
            self._on_progress(math.prod(map(len, slices)))
        return spans

    def _record_digest(self, name: str, described: str, arrays: Sequence[np.ndarray]) -> None:
        if not self._new_digest:
            return
        hash_slice = functools.partial(_hash_slice, self._new_digest(), name, described, arrays)
        num_bytes = sum(array.nbytes for array in arrays)
        if num_bytes < _MIN_THREADED_BYTES:
            self._digests[hash_slice()] = name
            return
        self._collect_digests(_MAX_UNHASHED_BYTES)
        self._unhashed.append((self._hash_threads.submit(hash_slice), name, num_bytes))
        self._unhashed_bytes += num_bytes

    def _collect_digests(self, max_bytes_left: int) -> None:
        """Waits for the oldest digests, until the others cover at most that many bytes."""
        while self._unhashed_bytes > max_bytes_left:
            digest, name, num_bytes = self._unhashed.popleft()
            self._digests[digest.result()] = name
            self._unhashed_bytes -= num_bytes

    def content_hash(
        self, gather: Callable[[Any], list[Any]], unused_prefixes: tuple[str, ...] = (), *, lenient: bool = False
    ) -> bytes:
        """Returns a hash of the weights that all the ranks have read, whichever file and rank each slice came from.

        Call it after loading. A tensor that no rank has read means that the config describes another model, and raises
        StartupError, unless its name begins with one of `unused_prefixes`. If `lenient`, a whole module beside the
        model, such as another task's head, is passed over with a warning, as transformers does.
        """
        self._collect_digests(0)
        digests = {digest: name for rank_digests in gather(self._digests) for digest, name in rank_digests.items()}
        unread = self.headers.keys() - digests.values()
        unused = sorted(
            name for name in unread if not (name.startswith(unused_prefixes) or self.headers[name].optional)
        )
        check_unused_tensors(unused, digests.values() if lenient else unused)
        return hashlib.sha256("".join(sorted(digests)).encode()).digest()


def check_unused_tensors(unused: Sequence[str], used: Iterable[str]) -> None:
    """Raises StartupError for unused tensors within a top-level module that is `used`, and warns of any others."""
    used_modules = {name.partition(".")[0] for name in used}
    refused = [name for name in unused if name.partition(".")[0] in used_modules]
    if refused:
        raise StartupError(f"the checkpoint has {len(refused)} tensors that the model lacks, such as {refused[0]}")
    if unused:
        logger.warning("passing over %d tensors beside the model, such as %s", len(unused), unused[0])


def _choose_hash(headers: Iterable[TensorHeader]) -> Callable[[], Any]:
    """Returns the hash for a checkpoint's slices: for a large one XXH3-128, as pushed weights have, or else SHA-256."""
    if sum(header.numel for header in headers) >= _FAST_HASH_MIN_PARAMS:
        with contextlib.suppress(ImportError):  # `make gpu-check` runs without it
            import xxhash

            return xxhash.xxh3_128
    return hashlib.sha256


def _hash_slice(digest: Any, name: str, described: str, arrays: Iterable[np.ndarray]) -> str:
    """Returns the digest of one slice. KV page keys depend on it, so what is hashed must never change."""
    digest.update(f"{name}\0{described}\0".encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return str(digest.hexdigest())


def _hash_tensor(name: str, header: TensorHeader) -> str:
    """Returns a digest of a whole tensor as it is stored."""
    digest = hashlib.sha256(f"{name}\0{header.dtype}\0".encode())
    stored_tensors = [header]
    if isinstance(header, QuantizedHeader):
        digest.update(header.stored.description.encode())
        stored_tensors = header.stored.tensors
    for stored in stored_tensors:
        digest.update(np.ascontiguousarray(MappedFiles().raw_bits(stored)).data)
    return digest.hexdigest()


def hash_tensors(
    headers: dict[str, TensorHeader], rank: int, world_size: int, gather: Callable[[Any], list[Any]]
) -> bytes:
    """Returns a hash of all the tensors. Unlike `Checkpoint.content_hash`, it is the same in every parallel layout.

    It costs another read of the files, which the ranks share.
    """
    by_rank = gather([_hash_tensor(name, headers[name]) for name in sorted(headers)[rank::world_size]])
    return hashlib.sha256("".join(sorted(itertools.chain(*by_rank))).encode()).digest()
