"""Types for a matrix that a checkpoint stores as codes and scales, in several tensors."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.kernels.interface.quantization import QuantKind, ScaleDtype
from shoal.models.loading.headers import TensorHeader

Floats = NDArray[np.float32]

# What shares a scale: a "group" of an output's inputs, all of them ("channel"), or a "block" of 128 by 128.
ScaleStrategy = Literal["group", "channel", "block"]


class CheckpointQuant(NamedTuple):
    """How a checkpoint's matrix was quantized."""

    kind: QuantKind
    group_size: int  # inputs that share a scale
    order_hash: str = ""  # a hash of each input's group, or "" if the groups are runs of neighbours
    # The rest are hints that let a backend use faster kernels. Their defaults are true of any matrix.
    scale_dtype: ScaleDtype = "float32"
    w8a8: bool = False  # the codes are 8-bit with no zero points, and were calibrated for 8-bit activations
    strategy: ScaleStrategy = "group"

    def without_hints(self) -> "CheckpointQuant":
        """Returns the form with its hints at their defaults, which is how a version 2 manifest has it."""
        return CheckpointQuant(self.kind, self.group_size, self.order_hash)


@dataclass(frozen=True)
class StoredGrid:
    """A stored tensor that has one value, such as a code or a scale, for each block of a matrix.

    The values may be packed several to an *item*, which is one number of the tensor. Pairs are (outputs, inputs).
    """

    header: TensorHeader
    block: tuple[int, int] = (1, 1)  # how many weights share a value
    packing: tuple[int, int] = (1, 1)  # how many values an item holds, the first in its lowest bits
    inputs_first: bool = False  # it is stored as [inputs, outputs]
    interleaved: bool = False  # an item holds the values of its even outputs, and then those of its odd ones

    def num_items(self, outputs: int, inputs: int) -> tuple[int, int]:
        """Returns how many items it has along the outputs and the inputs of a matrix of that shape."""
        rows = math.ceil(outputs / (self.block[0] * self.packing[0]))
        columns = math.ceil(inputs / (self.block[1] * self.packing[1]))
        return rows, columns


@dataclass(frozen=True)
class StoredMatrix:
    """Says how a quantized matrix, or a stack of them, follows from the checkpoint's tensors."""

    codes: StoredGrid
    scales: StoredGrid
    zeros: StoredGrid | None = None  # without it, every stored zero point is 0
    zero_offset: int = 0  # is added to each stored zero point, modulo the number of codes
    input_groups: TensorHeader | None = None  # [inputs]: the group of each, unless groups are runs of neighbours
    tensor_scale: TensorHeader | None = None  # one more factor for each matrix, as in NVFP4
    inverts_tensor_scale: bool = False  # the weights are divided by it

    @property
    def grids(self) -> list[StoredGrid]:
        return [grid for grid in (self.codes, self.scales, self.zeros) if grid]

    @property
    def tensors(self) -> list[TensorHeader]:
        """Returns the headers of all the tensors that decide the weights."""
        others = [header for header in (self.input_groups, self.tensor_scale) if header]
        return [grid.header for grid in self.grids] + others

    @property
    def description(self) -> str:
        """Returns all that decides how the stored bytes are read, but not where they are. It is hashed with them."""
        grids = [(grid.block, grid.packing, grid.inputs_first, grid.interleaved) for grid in self.grids]
        dtypes = [header.dtype for header in self.tensors]
        return repr((grids, dtypes, self.zero_offset, self.inverts_tensor_scale))


@dataclass(frozen=True, kw_only=True)
class QuantizedHeader(TensorHeader):
    """One header that stands for all the tensors of a quantized matrix, or of a stack of them."""

    quant_form: CheckpointQuant
    stored_names: tuple[str, ...]  # the tensors that it is stored in
    stored: StoredMatrix = field(compare=False)
    is_transposed: bool = False  # its shape has the inputs before the outputs

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """Returns the outputs and inputs of one matrix."""
        rows, columns = self.shape[-2:]
        return (columns, rows) if self.is_transposed else (rows, columns)

    def grid_header(self, grid: StoredGrid) -> TensorHeader:
        """Returns the header of a grid's tensor, with the dimensions of the stack and then exactly two more.

        If one number serves a whole stack, the stack's dimensions have size one.
        """
        shape = grid.num_items(*self.matrix_shape)
        stack = self.shape[:-2] if grid.header.numel > 1 else (1,) * len(self.shape[:-2])
        return replace(grid.header, shape=(*stack, *(shape[::-1] if grid.inputs_first else shape)))


def stored_tensor_names(name: str, header: TensorHeader) -> tuple[str, ...]:
    """Returns the names under which a tensor is stored in its files."""
    return header.stored_names if isinstance(header, QuantizedHeader) else (name,)
