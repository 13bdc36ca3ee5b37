"""Reading weights, or just a rank's slices of them, from safetensors files, and hashing them on the way."""

import hashlib
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shoal.configs.errors import StartupError
from shoal.models.key_format import describe, describe_record
from shoal.models.loading.headers import FLOAT_TYPES, MappedFiles, TensorHeader
from shoal.models.quantization.tensors import QuantizedHeader, QuantizedMatrix


@dataclass(frozen=True)
class WeightSlice:
    """The part of one dimension that is wanted."""

    full_size: int
    span: range
    permutation: tuple[int, ...] = ()  # if any: each run of that many is taken in this order
    indices: tuple[int, ...] = ()  # if any: only these are taken, of the whole

    def __len__(self) -> int:
        return len(self.indices or self.span)

    @classmethod
    def from_indices(cls, size: int, picks: Iterable[int]) -> "WeightSlice":
        return cls(size, range(size), indices=tuple(picks))

    @classmethod
    def full(cls, size: int) -> "WeightSlice":
        return cls(size, range(size))

    def select(self, own: np.ndarray, axis: int = 0) -> np.ndarray:
        """Its order and picks, from an array that has been cut to `own`."""
        if self.permutation:
            own = own.take(
                np.arange(len(self.span)).reshape(-1, len(self.permutation))[:, self.permutation].flatten(), axis
            )
        return own.take(self.indices, axis) if self.indices else own


@describe.register
def _(part: WeightSlice) -> str:
    """The order and the picks are left out, since the bytes that were read are hashed too."""
    return describe_record("Cut", size=part.full_size, own=part.span)


class Checkpoint:
    def __init__(
        self, headers: dict[str, TensorHeader], hashing: bool = False, files: MappedFiles | None = None
    ) -> None:
        self.headers, self.files, self._hashing = headers, files or MappedFiles(), hashing
        self._digests: dict[str, str] = {}  # the tensor that each is a slice of

    def read(self, name: str, *cuts: WeightSlice) -> Tensor:
        if isinstance(header := self._find(name, cuts), QuantizedHeader):
            matrix = torch.from_numpy(self.read_quantized(name, *cuts).dequantize())
            return (matrix.T if header.is_transposed else matrix).reshape(*map(len, cuts))
        bits = np.ascontiguousarray(self.files.raw_bits(header)[tuple(slice(c.span.start, c.span.stop) for c in cuts)])
        for axis, cut in enumerate(cuts):
            bits = cut.select(bits, axis)
        tensor = torch.from_numpy(bits).view(getattr(torch, FLOAT_TYPES[header.dtype]))
        self._note(name, f"{tensor.dtype}\0{describe(cuts)}", [bits])
        return tensor

    def read_quantized(self, name: str, *cuts: WeightSlice) -> QuantizedMatrix:
        """Of a quantized matrix, or of one in a stack."""
        header = self._find(name, cuts)
        assert isinstance(header, QuantizedHeader)
        outputs, inputs = cuts[-2:][:: -1 if header.is_transposed else 1]
        whole = header.unpack(self.files, tuple(cut.span.start for cut in cuts[:-2]))
        codes = whole.select(outputs.select(np.array(outputs.span)), slice(inputs.span.start, inputs.span.stop))
        self._note(name, f"{codes.kind}\0{describe(cuts)}", codes[1:])
        return codes

    def _find(self, name: str, cuts: tuple[WeightSlice, ...]) -> TensorHeader:
        header, shape = self.headers.get(name), tuple(cut.full_size for cut in cuts)
        if header is None:
            raise StartupError(f"the checkpoint has no tensor {name}, which its config.json calls for")
        if header.shape != shape:
            raise StartupError(f"{name} has shape {list(header.shape)}, but config.json implies {list(shape)}")
        return header

    def _note(self, name: str, described: str, arrays: Iterable[np.ndarray]) -> None:
        if self._hashing:
            digest = hashlib.sha256(f"{name}\0{described}\0".encode())
            for array in arrays:
                digest.update(np.ascontiguousarray(array).data)
            self._digests[digest.hexdigest()] = name

    def content_hash(self, gather: Callable[[Any], list[Any]], spare: tuple[str, ...] = ()) -> bytes:
        """Of the weights that all the ranks have read, whatever files they came in and whichever rank read each
        slice. For after loading: a tensor that none has read means that the model is not the one described,
        unless its name begins with one of `spare`."""
        digests = {digest: name for own in gather(self._digests) for digest, name in own.items()}
        unread = self.headers.keys() - digests.values()
        if unused := sorted(name for name in unread if not (name.startswith(spare) or self.headers[name].optional)):
            raise StartupError(f"the checkpoint has {len(unused)} tensors that the model lacks, such as {unused[0]}")
        return hashlib.sha256("".join(sorted(digests)).encode()).digest()


def _arrays(header: TensorHeader) -> Iterable[np.ndarray]:
    if not isinstance(header, QuantizedHeader):
        return [MappedFiles().raw_bits(header)]
    return (own for place in np.ndindex(header.shape[:-2]) for own in header.unpack(MappedFiles(), place)[1:])


def hash_tensors(headers: dict[str, TensorHeader], rank: int, ranks: int, gather: Callable[[Any], list[Any]]) -> bytes:
    """Unlike `content_hash`, it is the same in every layout. It costs another reading, which the ranks share."""
    digests = []
    for name in sorted(headers)[rank::ranks]:
        digests.append(digest := hashlib.sha256(f"{name}\0{headers[name].dtype}\0".encode()))
        for array in _arrays(headers[name]):
            digest.update(np.ascontiguousarray(array).data)
    return hashlib.sha256("".join(sorted(itertools.chain(*gather([d.hexdigest() for d in digests])))).encode()).digest()
