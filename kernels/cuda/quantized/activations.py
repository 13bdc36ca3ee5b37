"""Quantizes the activations of W8A8 products, inside the norm or the gate that makes them where it can.

A fused kernel quantizes the activation after rounding it to its dtype, so fusing changes no bit.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from shoal.kernels.cuda.activations import apply_gate, squared_relu
from shoal.kernels.cuda.number_formats import encode_levels, symmetric_scale
from shoal.kernels.cuda.quantized.layout import ActivationFormat
from shoal.kernels.cuda.rowwise import rms_norm_launch_options, rms_norm_row
from shoal.kernels.cuda.runtime.launch import KernelLauncher
from shoal.kernels.cuda.runtime.pdl import pdl_prologue
from shoal.kernels.interface.quantization import quant_kind_id
from shoal.kernels.interface.shapes import SILU, GatedActivation

_BLOCK = 1024  # the columns of one program, where no scale spans a whole row
_MAX_GATED_ROW = 16384  # a program's registers hold the gates and values of no wider row, so that is quantized apart


class QuantizedActivation(NamedTuple):
    """The input of a W8A8 product."""

    activation_format: ActivationFormat
    codes: Tensor  # fp8 or int8 [tokens, inputs]
    scales: Tensor  # float32 [groups, tokens], as `torch._scaled_mm` takes them


class LiveRows(NamedTuple):
    """Marks row i as holding a result if `first <= slots[i] < stop`, as do the rows of a rank's own experts."""

    slots: Tensor | None = None  # None marks every row
    first: int = 0
    stop: int = 0


_ALL_ROWS = LiveRows()


@triton.jit
def _store_quantized(x, codes, scales, width, KIND: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr):
    """Quantizes and stores this program's BLOCK columns of its row. `x` is zero beyond `width`."""
    row = tl.program_id(0).to(tl.int64)
    GROUPS: tl.constexpr = BLOCK // GROUP
    x = tl.reshape(x.to(tl.float32), (GROUPS, GROUP))
    scale, gain = symmetric_scale(tl.max(tl.abs(x), 1), tl.sum(x * 0, 1), KIND)
    levels = tl.reshape(x * gain[:, None], (BLOCK,))
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tl.store(codes + row * width + column, encode_levels(levels, KIND), mask=column < width)
    group = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    tl.store(scales + group * tl.num_programs(0) + row, scale, mask=group * GROUP < width)


@triton.jit
def quantize_kernel(
    x, codes, scales, width, KIND: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr, USE_PDL: tl.constexpr = False
):
    """Quantizes BLOCK columns of one row of `x`."""
    pdl_prologue(USE_PDL)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + tl.program_id(0).to(tl.int64) * width + column, mask=column < width, other=0.0)
    _store_quantized(values, codes, scales, width, KIND, GROUP, BLOCK)


@triton.jit
def rms_norm_quantize_kernel(
    hidden, weight, out, codes, scales, width, eps,
    KIND: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr, USE_PDL: tl.constexpr = False,
):  # fmt: skip
    """Writes the RMS norm of one row to `out`, which routers and adapters read, and also quantizes it."""
    pdl_prologue(USE_PDL)
    column = tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * width + column
    normed = rms_norm_row(hidden + offsets, weight, width, eps, BLOCK).to(out.dtype.element_ty)
    tl.store(out + offsets, normed, mask=column < width)
    _store_quantized(normed, codes, scales, width, KIND, GROUP, BLOCK)


@triton.jit(do_not_specialize=["first", "stop"])
def gate_kernel(
    product, out, codes, scales, slots, first, stop, width, linear, cubic, limit, shift,
    GATED: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr, USE_PDL: tl.constexpr = False,
):  # fmt: skip
    """Gates BLOCK columns of one row of `product` [rows, 2 * width] into `out`, and with a KIND quantizes them too.

    Unless GATED, `product` is [rows, width], and goes through the square of ReLU.
    """
    pdl_prologue(USE_PDL)
    row = tl.program_id(0).to(tl.int64)
    if slots is not None:
        slot = tl.load(slots + row)
        if (slot < first) | (slot >= stop):
            return
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if GATED:
        gate = tl.load(product + 2 * row * width + column, mask=column < width, other=0.0).to(tl.float32)
        value = tl.load(product + (2 * row + 1) * width + column, mask=column < width, other=0.0).to(tl.float32)
        gated = apply_gate(gate, value, linear, cubic, limit, shift).to(out.dtype.element_ty)
    else:
        value = tl.load(product + row * width + column, mask=column < width, other=0.0).to(tl.float32)
        gated = squared_relu(value).to(out.dtype.element_ty)
    tl.store(out + row * width + column, gated, mask=column < width)
    if KIND:
        _store_quantized(gated, codes, scales, width, KIND, GROUP, BLOCK)


class ActivationQuantizer:
    """Makes activations together with their quantized copies, and finds the copy again when a product needs it.

    Its `gate` is also the backend's plain one, with no format.
    """

    def __init__(self, launch: KernelLauncher, dtype: torch.dtype) -> None:
        self._launch = launch
        self._dtype = dtype
        self._copies = WeakTensorKeyDictionary()  # a copy lives as long as its activation, which nothing writes again

    def quantize(self, x: Tensor, activation_format: ActivationFormat) -> QuantizedActivation:
        """Returns the quantized copy that was made with `x` [tokens, inputs], or else makes one now."""
        copy: QuantizedActivation | None = self._copies.get(x)
        if copy and copy.activation_format == activation_format:
            return copy
        copy = _new_copy(x, activation_format)
        rows, width = x.shape
        options = _launch_options(activation_format, width)
        grid = (rows, triton.cdiv(width, options["BLOCK"]))
        self._launch(quantize_kernel, grid, x, copy.codes.view(torch.uint8), copy.scales, width, **options)
        return copy

    def rms_norm(self, hidden: Tensor, weight: Tensor, eps: float, activation_format: ActivationFormat) -> Tensor:
        """Returns `Backend.rms_norm`, and keeps its quantized copy."""
        out = torch.empty_like(hidden, dtype=self._dtype)
        rows, width = out.shape
        copy = self._copies[out] = _new_copy(out, activation_format)
        options = _launch_options(activation_format, width) | rms_norm_launch_options(width)
        if rows:
            codes = copy.codes.view(torch.uint8)
            self._launch(
                rms_norm_quantize_kernel, (rows,), hidden, weight, out, codes, copy.scales, width, eps, **options
            )
        return out

    def gate(
        self,
        product: Tensor,
        gate: GatedActivation | None,
        activation_format: ActivationFormat | None,
        live: LiveRows = _ALL_ROWS,
    ) -> Tensor:
        """Returns `Backend.gate` for the `live` rows, and keeps its quantized copy if there is a format.

        With no `gate`, it is `Backend.squared_relu`.
        """
        rows = len(product)
        width = product.shape[1] // 2 if gate else product.shape[1]
        out = product.new_empty(rows, width, dtype=self._dtype)
        codes = None
        scales = None
        options = {"KIND": 0, "GROUP": 0, "BLOCK": _BLOCK}
        if activation_format and (activation_format.group or width <= _MAX_GATED_ROW):
            copy = self._copies[out] = _new_copy(out, activation_format)
            codes = copy.codes.view(torch.uint8)
            scales = copy.scales
            options = _launch_options(activation_format, width)
        if rows:
            grid = (rows, triton.cdiv(width, options["BLOCK"]))
            self._launch(
                gate_kernel,
                grid,
                product,
                out,
                codes,
                scales,
                *live,
                width,
                *(gate or SILU),
                GATED=bool(gate),
                **options,
            )
        return out


def _new_copy(x: Tensor, activation_format: ActivationFormat) -> QuantizedActivation:
    rows, width = x.shape
    num_groups = width // (activation_format.group or width)
    codes = torch.empty_like(x, dtype=torch.uint8).view(activation_format.dtype)
    return QuantizedActivation(activation_format, codes, x.new_empty(num_groups, rows, dtype=torch.float32))


def _launch_options(activation_format: ActivationFormat, width: int) -> dict[str, int]:
    """Returns the options of a quantizing kernel. With a scale for each token, one program takes the whole row."""
    block = _BLOCK if activation_format.group else triton.next_power_of_2(width)
    return {
        "KIND": quant_kind_id(activation_format.kind),
        "GROUP": activation_format.group or block,
        "BLOCK": block,
        "num_warps": min(max(block // 512, 4), 32),
    }
