"""Reads a rank's slices of the weights from safetensors files, and hashes them on the way."""

import hashlib
import itertools
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shoal.configs.errors import StartupError
from shoal.models.key_format import describe, describe_record
from shoal.models.loading.headers import FLOAT_TYPES, INDEX_TYPES, MappedFiles, TensorHeader
from shoal.models.quantization.slicing import Indices, PackedSlice, cut_matrix
from shoal.models.quantization.tensors import QuantizedHeader
from shoal.models.quantization.unpacking import CPU, dequantize_slice

logger = logging.getLogger("shoal")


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


class Checkpoint:
    """Reads tensors by name. With `hashing`, it remembers a digest of each slice that it reads, for `content_hash`."""

    def __init__(
        self, headers: dict[str, TensorHeader], hashing: bool = False, files: MappedFiles | None = None
    ) -> None:
        self.headers = headers
        self.files = files or MappedFiles()
        self._hashing = hashing
        self._digests: dict[str, str] = {}  # each slice's digest, with its tensor's name

    def is_quantized(self, name: str) -> bool:
        """Returns whether the checkpoint stores that tensor as codes and scales."""
        return isinstance(self.headers.get(name), QuantizedHeader)

    def read(self, name: str, *slices: WeightSlice, device: torch.device = CPU) -> Tensor:
        """Returns a tensor on `device`, cut by one slice for each dimension. A quantized matrix is dequantized."""
        header = self._find(name, slices)
        if isinstance(header, QuantizedHeader):
            return dequantize_slice(self.read_packed(name, *slices), device).reshape(*map(len, slices))
        spans = tuple(slice(part.span.start, part.span.stop) for part in slices)
        bits = np.ascontiguousarray(self.files.raw_bits(header)[spans])
        for axis, weight_slice in enumerate(slices):
            bits = weight_slice.select(bits, axis)
        tensor = torch.from_numpy(bits).view(getattr(torch, (FLOAT_TYPES | INDEX_TYPES)[header.dtype]))
        self._record_digest(name, f"{tensor.dtype}\0{describe(slices)}", [bits])
        return tensor.to(device)

    def read_packed(self, name: str, *slices: WeightSlice, group: int | None = None) -> PackedSlice:
        """Returns a slice of a quantized matrix, still packed. `group` is as `cut_matrix` takes it.

        Leading slices choose one matrix of a stack.
        """
        header = self._find(name, slices)
        assert isinstance(header, QuantizedHeader)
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

    def _record_digest(self, name: str, described: str, arrays: Iterable[np.ndarray]) -> None:
        if self._hashing:
            digest = hashlib.sha256(f"{name}\0{described}\0".encode())
            for array in arrays:
                digest.update(np.ascontiguousarray(array).data)
            self._digests[digest.hexdigest()] = name

    def content_hash(
        self, gather: Callable[[Any], list[Any]], unused_prefixes: tuple[str, ...] = (), *, lenient: bool = False
    ) -> bytes:
        """Returns a hash of the weights that all the ranks have read, whichever file and rank each slice came from.

        Call it after loading. A tensor that no rank has read means that the config describes another model, and raises
        StartupError, unless its name begins with one of `unused_prefixes`. If `lenient`, a whole module beside the
        model, such as another task's head, is passed over with a warning, as transformers does.
        """
        digests = {digest: name for rank_digests in gather(self._digests) for digest, name in rank_digests.items()}
        unread = self.headers.keys() - digests.values()
        unused = sorted(
            name for name in unread if not (name.startswith(unused_prefixes) or self.headers[name].optional)
        )
        used_modules = {name.partition(".")[0] for name in digests.values()}
        refused = [name for name in unused if not lenient or name.partition(".")[0] in used_modules]
        if refused:
            raise StartupError(f"the checkpoint has {len(refused)} tensors that the model lacks, such as {refused[0]}")
        if unused:
            logger.warning("passing over %d tensors beside the model, such as %s", len(unused), unused[0])
        return hashlib.sha256("".join(sorted(digests)).encode()).digest()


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
