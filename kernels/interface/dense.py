"""The operations of a plain decoder other than attention: embedding, RMS norm and linear layers."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.kernels.interface.device import DeviceOps
from shoal.kernels.interface.quantization import QuantFormat, QuantKind, WeightSensitivity


@dataclass(frozen=True)
class Matrix:
    """A weight [outputs, inputs] and its bias, in the layout of the backend that made it."""

    data: Tensor
    bias: Tensor | None
    outputs: int
    inputs: int
    gated: bool  # the first half of the outputs is the gate projection, and the second is the up projection
    coding: QuantFormat | None = None  # the quantization format, if the weight is quantized
    # These two apply to the activation before the product, and only for a quantized weight.
    order: Tensor | None = None  # [inputs]: the column of the activation that each input of the weight reads
    gains: Tensor | None = None  # [inputs]: the factor for each input, after that permutation


class QuantizedWeight(NamedTuple):
    """The codes and scales of a quantized weight, exactly and in no backend's layout.

    An integer weight is (code - zero) * scale, so signed int8 has 128 added to both. An fp8 or fp4 weight is the value
    of its E4M3 or E2M1 code times the scale, and its zero is 0. Each is then multiplied by its output's scale.
    """

    codes: Tensor  # uint8 [outputs, inputs], with one code in each byte
    scales: Tensor  # float32 [outputs, groups]
    zeros: Tensor  # uint8 [outputs, groups]
    output_scales: Tensor  # float32 [outputs]. They are 1 except in NVFP4, where they are its tensor's scale


class DenseOps(DeviceOps):
    """Allocates and fills weight matrices, and runs the dense layers over them."""

    @abstractmethod
    def new_matrix(self, outputs: int, inputs: int, *, bias: bool = False, gated: bool = False) -> Matrix:
        """Allocates a weight [outputs, inputs], with a bias [outputs] if asked. `fill` writes the values."""

    @abstractmethod
    def new_coded_matrix(self, outputs: int, inputs: int, coding: QuantFormat, *, bias: bool, gated: bool) -> Matrix:
        """Allocates a weight [outputs, inputs] that is quantized in the format `coding`."""

    def quant_format_for(self, kind: QuantKind, inputs: int, sensitivity: WeightSensitivity) -> QuantFormat | None:
        """Returns the format that `--quantization kind` gives a weight, or None to leave it unquantized."""
        return QuantFormat.default_for("int8" if sensitivity == "embedding" else kind, inputs)

    @abstractmethod
    def pack_quantized(self, quant_format: QuantFormat, weight: QuantizedWeight) -> Tensor:
        """Returns `weight`, which is on the backend's device, as the uint8 tensor that `fill` accepts for it."""

    @abstractmethod
    def fill(self, matrix: Matrix, weight: Tensor, bias: Tensor | None = None) -> None:
        """Writes `weight` [outputs, inputs] and `bias` [outputs] in place, so that captured graphs stay valid.

        A quantized matrix quantizes a floating-point weight. It also accepts the result of `pack_quantized`.
        """

    def fill_parts(self, matrix: Matrix, parts: Sequence[Tensor], bias: Tensor | None = None) -> None:
        """Does what `fill` does, for a floating-point weight whose outputs are those of the `parts`, end to end."""
        self.fill(matrix, torch.cat(tuple(parts)) if len(parts) > 1 else parts[0], bias)

    @abstractmethod
    def resolve_pending_tokens(self, tokens: Tensor, sampled: Tensor) -> Tensor:
        """Returns int32 `tokens` [tokens] with each placeholder -1 - i replaced by `sampled[i]`.

        `sampled` holds the previous step's tokens, which the host may not have seen yet. A negative one becomes 0.
        """

    @abstractmethod
    def embed(self, tokens: Tensor, table: Matrix) -> Tensor:
        """Returns the table's row for each of `tokens` [tokens], as float32 [tokens, hidden_size]."""

    @abstractmethod
    def embed_shard(self, tokens: Tensor, table: Matrix, first: int, scale: float) -> Tensor:
        """Returns `embed` times `scale`, from a shard of the table that begins at token id `first`.

        The result is float32 [tokens, hidden_size]. A token outside the shard gets zeros.
        """

    @abstractmethod
    def rms_norm(self, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Returns the RMS norm of `hidden` [tokens, size] as an activation. `weight` is float32 [size]."""

    def rms_norm_for(self, hidden: Tensor, weight: Tensor, eps: float, quantize_as: QuantFormat | None) -> Tensor:
        """Returns `rms_norm`, for a matrix in the format `quantize_as` to read. None stands for any other reader.

        A backend may quantize the activation in the same kernel. Nothing may then write to it.
        """
        return self.rms_norm(hidden, weight, eps)

    @abstractmethod
    def select_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        """Returns `x[rows]` [count, features], for `x` [tokens, features] of any dtype and int32 `rows` [count]."""

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """Returns x·Wᵀ + b as float32 [tokens, outputs], for an activation `x` [tokens, inputs]."""

    @abstractmethod
    def linear_add(self, x: Tensor, matrix: Matrix, hidden: Tensor) -> None:
        """Adds x·Wᵀ + b to `hidden` [tokens, outputs] in place, for an activation `x` [tokens, inputs]."""

    @abstractmethod
    def gated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """Returns the activation silu(gate) * up [tokens, outputs / 2], for `x` [tokens, inputs] and a gated matrix."""

    def gated_linear_for(self, x: Tensor, matrix: Matrix, quantize_as: QuantFormat | None) -> Tensor:
        """Returns `gated_linear`, for a matrix in the format `quantize_as` to read. See `rms_norm_for`."""
        return self.gated_linear(x, matrix)
