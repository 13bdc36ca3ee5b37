"""The GPU's layout of a quantized matrix, which keeps published codes and scales exactly. It needs only torch.

A matrix is one flat tensor of bytes, so that offloading or moving it is one copy. It holds these *planes* in turn:

  codes          [outputs, bytes]. A byte of 4-bit codes has inputs j and j + 64 of a run of 128.
  scales         [words, outputs, groups in a 32-bit word]. For W8A8 they are float32, as `torch._scaled_mm` takes
                 them, and with square blocks they are [outputs / 128, groups].
  zeros          [words, outputs, 4], for integer weight-only formats.
  output_scales  [outputs], for NVFP4.

The outputs are padded to a multiple of 128, and a weight-only matrix's inputs too, so that tiles need no masks. A group
that does not divide 128 has its scale repeated for smaller groups that do. Only W8A8 has one scale for an output.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from shoal.kernels.interface.dense import Matrix, QuantizedWeight
from shoal.kernels.interface.quantization import SCALE_BLOCK_SIZE, QuantFormat, QuantKind, WeightSensitivity
from shoal.kernels.reference.quantization import QuantLayout, permute_and_scale_inputs
from shoal.kernels.reference.rounding import (
    SCALE_DTYPES,
    dequantize_weight,
    quantize_symmetric,
    quantize_weight,
    round_to_scale_dtype,
)

_MIN_W8A8_GROUP = 32  # the fewest 8-bit inputs that a tensor core takes

_W8A8_DTYPES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}


class ActivationFormat(NamedTuple):
    """How the input of a W8A8 product is quantized. No scale spans two tokens."""

    kind: QuantKind
    group: int  # inputs that share a scale, or 0 for one scale for each token

    @property
    def dtype(self) -> torch.dtype:
        return _W8A8_DTYPES[self.kind]


@dataclass(frozen=True)
class WeightPlanes:
    """Views of the planes of one matrix, with what a kernel must know to read them."""

    kind: QuantKind
    group: int  # inputs that share a stored scale
    square_blocks: bool
    activation_format: ActivationFormat | None  # None for a weight-only product
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    output_scales: Tensor | None = None


class _PlaneSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def padded_bytes(self) -> int:
        """Returns the size with the padding that keeps the next plane on a cache line's boundary."""
        return self.num_bytes + -self.num_bytes % 128


def _by_group_spec(outputs: int, num_groups: int, dtype: torch.dtype) -> _PlaneSpec:
    """Returns the plane that has a number for each output and group."""
    per_word = 4 // dtype.itemsize
    return _PlaneSpec((math.ceil(num_groups / per_word), outputs, per_word), dtype)


def _write_by_group(plane: Tensor, values: Tensor) -> None:
    """Writes `values` [outputs, groups] to such a plane."""
    words = functional.pad(values, (0, -values.shape[1] % plane.shape[2])).unflatten(1, (-1, plane.shape[2]))
    plane[: words.shape[1], : len(words)] = words.transpose(0, 1).to(plane.dtype)


def _read_by_group(plane: Tensor, rows: Tensor, num_groups: int) -> Tensor:
    """Returns those outputs of such a plane, as float32 [len(rows), num_groups]."""
    words = plane.view(torch.int32).index_select(1, rows)
    return words.view(plane.dtype).float().transpose(0, 1).flatten(1)[:, :num_groups]


class PlanarLayout(QuantLayout):
    """The layout for activations of `dtype`. On a GPU without FP8 tensor cores, fp8 formats are weight-only."""

    def __init__(self, dtype: torch.dtype, has_fp8: bool = True) -> None:
        self._dtype = dtype
        self._has_fp8 = has_fp8

    def format_for(self, kind: QuantKind, inputs: int, sensitivity: WeightSensitivity) -> QuantFormat | None:
        """Implements `Backend.quant_format_for`."""
        if sensitivity == "embedding" or (sensitivity == "high" and kind == "fp8"):
            return None
        if kind == "fp8":  # it is the fastest with a scale for each output
            return QuantFormat(kind, inputs, w8a8=True)
        if kind == "int8":  # with a scale for each token, a few large activations would double its error
            return QuantFormat(kind, math.gcd(inputs, SCALE_BLOCK_SIZE), w8a8=True)
        scale_dtype = next(name for name, dtype in SCALE_DTYPES.items() if dtype == self._dtype)
        return QuantFormat(kind, QuantFormat.default_for(kind, inputs).group, narrow=True, scale_dtype=scale_dtype)

    def activation_format(self, quant_format: QuantFormat | None, inputs: int) -> ActivationFormat | None:
        """Returns how a matrix of that format needs its activations quantized, or None if it takes them as they are."""
        if not (quant_format and quant_format.w8a8) or (quant_format.kind == "fp8" and not self._has_fp8):
            return None
        if quant_format.group == inputs and not quant_format.square_blocks:
            return ActivationFormat(quant_format.kind, 0)
        group = math.gcd(quant_format.group, SCALE_BLOCK_SIZE)
        return ActivationFormat(quant_format.kind, group) if group >= _MIN_W8A8_GROUP else None

    def planes(self, matrix: Matrix) -> WeightPlanes:
        """Returns views of a quantized matrix's planes."""
        assert matrix.coding
        return self._cut(matrix.coding, matrix.outputs, matrix.inputs, matrix.data)

    def shape(self, quant_format: QuantFormat, outputs: int, inputs: int) -> tuple[int, ...]:
        specs = self._plane_specs(quant_format, outputs, inputs)
        return (sum(spec.padded_bytes for spec in specs.values()),)

    def pack(self, quant_format: QuantFormat, weight: QuantizedWeight) -> Tensor:
        outputs, inputs = weight.codes.shape
        data = weight.codes.new_zeros(self.shape(quant_format, outputs, inputs))
        planes = self._cut(quant_format, outputs, inputs, data)
        codes = weight.codes
        if planes.activation_format and planes.kind == "int8":
            codes = codes ^ 128  # tensor cores take signed bytes
        if quant_format.is_4bit:
            runs = functional.pad(codes, (0, -inputs % SCALE_BLOCK_SIZE)).unflatten(1, (-1, 2, SCALE_BLOCK_SIZE // 2))
            codes = (runs[:, :, 0] | runs[:, :, 1] << 4).flatten(1)
        planes.codes.view(torch.uint8)[:outputs, : codes.shape[1]] = codes

        repeats = quant_format.group // planes.group
        scales = weight.scales.repeat_interleave(repeats, 1)
        if planes.square_blocks:
            planes.scales.copy_(scales[::SCALE_BLOCK_SIZE])
        else:
            _write_by_group(planes.scales, scales)
        if planes.zeros is not None:
            _write_by_group(planes.zeros, weight.zeros.repeat_interleave(repeats, 1))
        if planes.output_scales is not None:
            planes.output_scales[:outputs] = weight.output_scales
        return data

    def quantize(self, quant_format: QuantFormat, weight: Tensor) -> Tensor:
        round_scales = functools.partial(round_to_scale_dtype, quant_format.scale_dtype)
        return self.pack(quant_format, quantize_weight(quant_format, weight, round_scales))

    def dequantize_rows(self, matrix: Matrix, rows: Tensor) -> Tensor:
        assert matrix.coding
        planes = self.planes(matrix)
        codes = planes.codes.view(torch.uint8)[rows]
        if matrix.coding.is_4bit:
            runs = codes.unflatten(1, (-1, SCALE_BLOCK_SIZE // 2))
            codes = torch.cat([runs & 15, runs >> 4], 2).flatten(1)
        num_groups = codes.shape[1] // planes.group
        if planes.square_blocks:
            scales = planes.scales[rows // SCALE_BLOCK_SIZE]
        else:
            scales = _read_by_group(planes.scales, rows, num_groups)
        if planes.activation_format and planes.kind == "int8":
            codes = codes ^ 128
        zeros = torch.full_like(scales, 128)  # that of signed int8; floating-point kinds read none
        if planes.zeros is not None:
            zeros = _read_by_group(planes.zeros, rows, num_groups)
        output_scales = scales.new_ones(len(rows)) if planes.output_scales is None else planes.output_scales[rows]
        weight = dequantize_weight(planes.kind, QuantizedWeight(codes, scales, zeros, output_scales))
        return weight[:, : matrix.inputs].contiguous()

    def product(self, x: Tensor, matrix: Matrix) -> Tensor:
        x = permute_and_scale_inputs(x.to(self._dtype), matrix).float()
        weight = self.dequantize_rows(matrix, torch.arange(matrix.outputs, device=x.device))
        activation_format = self.planes(matrix).activation_format
        if not activation_format:
            return functional.linear(x, weight.to(self._dtype).float())
        groups = x.unflatten(1, (-1, activation_format.group or matrix.inputs))
        scales, codes = quantize_symmetric(activation_format.kind, groups)
        x = (codes.view(activation_format.dtype).float() * scales[..., None]).flatten(1)
        return self.sum_w8a8_terms(x, weight, activation_format).to(self._dtype).float()

    def sum_w8a8_terms(self, x: Tensor, weight: Tensor, activation_format: ActivationFormat) -> Tensor:
        """Returns x·Wᵀ for dequantized operands, summed in float32. Hopper keeps fewer bits of a sum of FP8 terms."""
        return functional.linear(x, weight)

    def _stored_group(self, quant_format: QuantFormat, inputs: int) -> int:
        """Returns how many inputs share each scale of the plane."""
        activation_format = self.activation_format(quant_format, inputs)
        if activation_format:
            return activation_format.group or inputs
        return math.gcd(quant_format.group, SCALE_BLOCK_SIZE)

    def _plane_specs(self, quant_format: QuantFormat, outputs: int, inputs: int) -> dict[str, _PlaneSpec]:
        """Returns the planes of a matrix in order, by their fields in `WeightPlanes`."""
        outputs += -outputs % SCALE_BLOCK_SIZE
        group = self._stored_group(quant_format, inputs)
        if activation_format := self.activation_format(quant_format, inputs):
            scales = _by_group_spec(outputs, inputs // group, torch.float32)
            if quant_format.square_blocks:
                scales = _PlaneSpec((outputs // SCALE_BLOCK_SIZE, inputs // group), torch.float32)
            return {"codes": _PlaneSpec((outputs, inputs), activation_format.dtype), "scales": scales}
        inputs += -inputs % SCALE_BLOCK_SIZE
        specs = {
            "codes": _PlaneSpec((outputs, inputs // 2 if quant_format.is_4bit else inputs), torch.uint8),
            "scales": _by_group_spec(outputs, inputs // group, SCALE_DTYPES[quant_format.scale_dtype]),
        }
        if quant_format.kind.startswith("int"):
            specs["zeros"] = _by_group_spec(outputs, inputs // group, torch.uint8)
        if quant_format.scale_dtype == "e4m3":
            specs["output_scales"] = _PlaneSpec((outputs,), torch.float32)
        return specs

    def _cut(self, quant_format: QuantFormat, outputs: int, inputs: int, data: Tensor) -> WeightPlanes:
        """Cuts a matrix's flat bytes into its planes."""
        views = {}
        start = 0
        for name, spec in self._plane_specs(quant_format, outputs, inputs).items():
            views[name] = data[start : start + spec.num_bytes].view(spec.dtype).view(spec.shape)
            start += spec.padded_bytes
        activation_format = self.activation_format(quant_format, inputs)
        square_blocks = quant_format.square_blocks and activation_format is not None
        group = self._stored_group(quant_format, inputs)
        return WeightPlanes(quant_format.kind, group, square_blocks, activation_format, **views)
