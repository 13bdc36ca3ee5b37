"""The interface of a layout of quantized weights, and the layout in lines that `interface/quantization.py` defines."""

import functools
from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn import functional

from shoal.kernels.interface.dense import Matrix, QuantizedWeight
from shoal.kernels.interface.quantization import MIN_QUANT_RANGE, QuantFormat
from shoal.kernels.reference.rounding import dequantize_weight, quantize_weight


class QuantLayout(ABC):
    """How a backend holds a quantized matrix as bytes, and in plain torch what its product with them should be."""

    @abstractmethod
    def shape(self, quant_format: QuantFormat, outputs: int, inputs: int) -> tuple[int, ...]:
        """Returns the shape of the uint8 tensor that holds a matrix."""

    @abstractmethod
    def pack(self, quant_format: QuantFormat, weight: QuantizedWeight) -> Tensor:
        """Returns that tensor for the given codes and scales."""

    @abstractmethod
    def quantize(self, quant_format: QuantFormat, weight: Tensor) -> Tensor:
        """Returns that tensor for a floating-point `weight` [outputs, inputs]."""

    @abstractmethod
    def dequantize_rows(self, matrix: Matrix, rows: Tensor) -> Tensor:
        """Returns the matrix's `rows` as float32 [len(rows), inputs]."""

    @abstractmethod
    def product(self, x: Tensor, matrix: Matrix) -> Tensor:
        """Returns x·Wᵀ in float32, without the bias. It rounds numbers where the backend's kernels do."""


class LineLayout(QuantLayout):
    """Each output is one line of scale words and codes. The CPU's kernels round as `product` does."""

    def shape(self, quant_format: QuantFormat, outputs: int, inputs: int) -> tuple[int, ...]:
        return outputs, quant_format.line_bytes(inputs)

    def pack(self, quant_format: QuantFormat, weight: QuantizedWeight) -> Tensor:
        return pack_weight(quant_format, weight)

    def quantize(self, quant_format: QuantFormat, weight: Tensor) -> Tensor:
        return quantize(quant_format, weight)

    def dequantize_rows(self, matrix: Matrix, rows: Tensor) -> Tensor:
        assert matrix.coding
        return dequantize(matrix.coding, matrix.data[rows], matrix.inputs)

    def product(self, x: Tensor, matrix: Matrix) -> Tensor:
        assert matrix.coding
        return quantized_linear(permute_and_scale_inputs(x.float(), matrix), matrix.data, matrix.coding)


def pack_weight(quant_format: QuantFormat, weight: QuantizedWeight) -> Tensor:
    """Packs a weight into uint8 [outputs, line bytes], which rounds its scales to scale words."""
    scales = weight.scales * weight.output_scales[:, None]
    if quant_format.kind == "fp4":
        scales = scales / 2  # a level is twice its code's value
    scale_bits = _round_scales(quant_format, scales).view(torch.int32) >> _scale_shift(quant_format)
    words = scale_bits | (weight.zeros.int() & quant_format.zero_mask)
    scale_bytes = words.to(torch.int16 if quant_format.narrow else torch.int32).contiguous().view(torch.uint8)
    codes = weight.codes
    if quant_format.is_4bit:
        low, high = codes.unflatten(1, (-1, 2, 4)).unbind(2)
        codes = (low | high << 4).flatten(1)
    return torch.cat([functional.pad(scale_bytes, (0, -scale_bytes.shape[1] % 4)), codes], 1)


def dequantize(quant_format: QuantFormat, lines: Tensor, inputs: int) -> Tensor:
    """Unpacks uint8 `lines` [outputs, line bytes] to the float32 weight [outputs, inputs]."""
    scale_bytes, codes = lines.tensor_split([quant_format.scale_bytes(inputs)], dim=1)
    word_dtype = torch.uint16 if quant_format.narrow else torch.int32
    words = scale_bytes.contiguous().view(word_dtype)[:, : inputs // quant_format.group].int()
    scales = ((words & ~quant_format.zero_mask) << _scale_shift(quant_format)).view(torch.float32)
    if quant_format.is_4bit:
        codes = torch.stack([(codes & 15).unflatten(1, (-1, 4)), (codes >> 4).unflatten(1, (-1, 4))], 2).flatten(1)
    output_scales = scales.new_full((len(lines),), 2 if quant_format.kind == "fp4" else 1)
    weight = QuantizedWeight(codes, scales, words & quant_format.zero_mask, output_scales)
    return dequantize_weight(quant_format.kind, weight)


def quantize(quant_format: QuantFormat, weight: Tensor) -> Tensor:
    """Quantizes `weight` [outputs, inputs], and packs it into uint8 [outputs, line bytes]."""
    line_format = QuantFormat(quant_format.kind, quant_format.group, quant_format.narrow)  # lines assume no more
    return pack_weight(line_format, quantize_weight(line_format, weight, functools.partial(_round_scales, line_format)))


def quantized_linear(x: Tensor, lines: Tensor, quant_format: QuantFormat, bias: Tensor | None = None) -> Tensor:
    """Returns x·Wᵀ + b in float32 for a packed weight, after rounding `x` to int8 if the format calls for that."""
    x = x.float()
    if quant_format.quantizes_activations:
        groups = x.unflatten(1, (-1, quant_format.activation_group_size))
        pair_sums = groups.unflatten(2, (-1, 2)).sum(3)
        peaks = torch.maximum(groups.abs().amax(2), pair_sums.abs().amax(2))[..., None].clamp(min=MIN_QUANT_RANGE)
        x = ((groups * (torch.full_like(peaks, 127) / peaks)).round() * (peaks / 127)).flatten(1)
    return functional.linear(x, dequantize(quant_format, lines, x.shape[1]), bias)


def permute_and_scale_inputs(x: Tensor, matrix: Matrix) -> Tensor:
    """Returns `x` [tokens, inputs] in its own dtype, with `Matrix.order` and then `Matrix.gains` applied."""
    if matrix.order is not None:
        x = x.index_select(1, matrix.order)
    if matrix.gains is not None:
        x = (x * matrix.gains).to(x.dtype)
    return x


def _scale_shift(quant_format: QuantFormat) -> int:
    """Returns how many bits a float32 scale is shifted right to make its scale word."""
    return 15 if quant_format.narrow else 0


def _round_scales(quant_format: QuantFormat, scales: Tensor) -> Tensor:
    """Rounds float32 scales to the nearest values that a scale word can hold."""
    lost_bits = ((quant_format.zero_mask + 1) << _scale_shift(quant_format)) - 1
    bits = scales.contiguous().view(torch.int32)
    return ((bits + (lost_bits + 1) // 2) & ~lost_bits).view(torch.float32)
