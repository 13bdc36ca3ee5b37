"""Types for a matrix that a checkpoint stores as codes and scales, in several tensors."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.kernels.interface.quantization import FP4_LEVELS, FP4_ZERO, QuantKind
from shoal.models.loading.headers import MappedFiles, TensorHeader, as_floats

Floats = NDArray[np.float32]

_BYTES = np.arange(256)
_E4M3 = np.where(_BYTES & 0x78, (8 + _BYTES % 8) * 2.0 ** (_BYTES % 128 // 8 - 10), _BYTES % 8 * 2.0**-9)
FP8_VALUES: Floats = np.where(_BYTES % 128 == 127, np.nan, np.where(_BYTES < 128, _E4M3, -_E4M3)).astype(np.float32)


class CheckpointQuant(NamedTuple):
    """How a checkpoint's matrix was quantized."""

    kind: QuantKind
    group_size: int  # inputs that share a scale
    order_hash: str = ""  # a hash of each input's group, or "" if the groups are runs of neighbours


class QuantizedMatrix(NamedTuple):
    """An unpacked matrix, with one byte for each code. kernels/interface/quantization.py defines the terms."""

    kind: QuantKind
    codes: NDArray[np.uint8]  # [outputs, inputs]
    scales: Floats  # [outputs, groups]
    zeros: NDArray[np.uint8]  # [outputs, groups]
    groups: NDArray[np.int64]  # [inputs]: the group of each

    def select(self, outputs: NDArray[np.int64], inputs: slice) -> "QuantizedMatrix":
        """Returns the part of the matrix at those outputs and inputs."""
        return QuantizedMatrix(
            self.kind, self.codes[outputs, inputs], self.scales[outputs], self.zeros[outputs], self.groups[inputs]
        )

    def dequantize(self) -> Floats:
        """Returns the weights, [outputs, inputs]."""
        levels: Floats
        if self.kind == "fp8":
            levels = FP8_VALUES[self.codes]
        elif self.kind == "fp4":
            levels = (np.array(FP4_LEVELS, np.float32) - FP4_ZERO)[self.codes]
        else:
            levels = self.codes.astype(np.float32) - self.zeros[:, self.groups]
        return levels * self.scales[:, self.groups]


@dataclass(frozen=True, kw_only=True)
class QuantizedHeader(TensorHeader):
    """One header that stands for all the tensors of a quantized matrix, or of a stack of them."""

    quant_form: CheckpointQuant
    stored_names: tuple[str, ...]  # the tensors that it is stored in
    # Reads the matrix at that index in a stack, or at () if it is no stack.
    unpack: Callable[[MappedFiles, tuple[int, ...]], QuantizedMatrix] = field(compare=False)
    is_transposed: bool = False  # its shape has the inputs before the outputs


def stored_tensor_names(name: str, header: TensorHeader) -> tuple[str, ...]:
    """Returns the names under which a tensor is stored in its files."""
    return header.stored_names if isinstance(header, QuantizedHeader) else (name,)


def leading_floats(files: MappedFiles, header: TensorHeader, count: int) -> Floats:
    """Returns the first `count` numbers of a tensor, dequantized if need be."""
    if not isinstance(header, QuantizedHeader):
        return as_floats(files.raw_bits(header).ravel()[:count], header.dtype)
    matrix_size = header.shape[-1] * header.shape[-2]
    pieces = [np.empty(0, np.float32)]
    for _, stack_index in zip(range(0, count, matrix_size), np.ndindex(header.shape[:-2]), strict=False):
        matrix = header.unpack(files, stack_index).dequantize()
        pieces.append((matrix.T if header.is_transposed else matrix).ravel())
    return np.concatenate(pieces)[:count]
