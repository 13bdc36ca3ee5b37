"""Triton code that reads quantized weights.

kernels/interface/quantization.py defines the formats. KIND numbers them from 1, and 0 means not quantized.
"""

import triton
import triton.language as tl

from shoal.kernels.cuda.number_formats import FP4, FP8, INT4, from_fp8, round_to_integer
from shoal.kernels.interface.quantization import QuantFormat, quant_kernel_args

DEPTH = tl.constexpr(32)  # the fewest int8 inputs that tensor cores take; half are masked if STEP is 16


def quant_kernel_options(quant_format: QuantFormat | None) -> dict[str, int]:
    """Returns the compile-time arguments that describe a weight format to a kernel."""
    return dict(zip(("KIND", "GROUP", "NARROW"), quant_kernel_args(quant_format), strict=True))


@triton.jit
def _read_step(
    lines, inside, start, header_bytes,
    COLUMNS: tl.constexpr, STEP: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr, NARROW: tl.constexpr,
):  # fmt: skip
    """Loads the codes [DEPTH, COLUMNS] of STEP inputs from `start` on, and each column's scale and zero point.

    `lines` is [COLUMNS, 1], and points at each output's line of bytes.
    """
    if NARROW:
        word = tl.load(lines.to(tl.pointer_type(tl.uint16)) + start // GROUP, mask=inside, other=0).to(tl.int32)
        zero = word & 15 if KIND == INT4 else word * 0 + 12
        scale = ((word - zero if KIND == INT4 else word) << 15).to(tl.float32, bitcast=True)
    else:
        word = tl.load(lines.to(tl.pointer_type(tl.int32)) + start // GROUP, mask=inside, other=0)
        zero = word & 255
        scale = (word - zero).to(tl.float32, bitcast=True)
    if (KIND == INT4) | (KIND == FP4):
        byte = tl.arange(0, DEPTH // 2)[None, :]
        packed = tl.load(lines + header_bytes + start // 2 + byte, mask=inside & (byte < STEP // 2), other=0)
        packed = tl.reshape(packed, (COLUMNS, DEPTH // 8, 4))
        codes = tl.reshape(tl.permute(tl.join(packed & 15, packed >> 4), (0, 1, 3, 2)), (COLUMNS, DEPTH))
    else:
        byte = tl.arange(0, DEPTH)[None, :]
        codes = tl.load(lines + header_bytes + start + byte, mask=inside & (byte < STEP), other=0)
    return tl.trans(codes), tl.trans(scale), tl.trans(zero)


@triton.jit
def _add_step(sums, left, left_scale, left_sum, codes, scale, zero, KIND: tl.constexpr):
    """Returns `sums` plus the product of one step's activations and quantized weights."""
    if KIND == FP8:
        sums = tl.dot(left, (from_fp8(codes) * scale).to(left.dtype), sums, input_precision="ieee")
    else:
        levels = codes.to(tl.int32)
        if KIND == FP4:
            # The constant is a table of nibbles: twice the magnitude of each E2M1 code.
            magnitude = (0xC8643210 >> (levels & 7).to(tl.int64) * 4).to(tl.int32) & 15
            levels = 12 + tl.where(levels < 8, magnitude, -magnitude)
        dots = tl.dot(left, (levels - 128).to(tl.int8), out_dtype=tl.int32)  # both sides must be signed
        sums += (dots.to(tl.float32) + (128 - zero).to(tl.float32) * left_sum) * (scale * left_scale)
    return sums


@triton.jit
def quantized_dot_tiles(
    rows, live, weight, order, gains, column, width, inputs,
    GATE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    KIND: tl.constexpr, GROUP: tl.constexpr, NARROW: tl.constexpr,
):  # fmt: skip
    """Computes `matmul.dot_tiles` for quantized weights.

    For all formats but fp8, it quantizes the activations to int8 itself, with a scale for each STEP inputs.
    """
    STEP: tl.constexpr = 16 if GROUP % 32 else 32
    header_bytes = 4 * tl.cdiv(inputs // GROUP, 2 if NARROW else 1)
    line_bytes = header_bytes + (inputs // 2 if (KIND == INT4) | (KIND == FP4) else inputs)
    lines = weight.to(tl.pointer_type(tl.uint8)) + tl.trans(column) * line_bytes
    inside = tl.trans(column) < width
    first = tl.zeros((ROWS, COLUMNS), tl.float32)
    second = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, inputs, STEP):
        k = start + tl.arange(0, DEPTH)[None, :]
        used = tl.arange(0, DEPTH)[None, :] < STEP
        left = tl.load(rows + (k if order is None else tl.load(order + k, used, 0)), mask=live & used, other=0.0)
        left_scale = 1.0
        left_sum = 0.0
        if KIND != FP8:
            x = left.to(tl.float32)
            if gains is not None:
                x *= tl.load(gains + k, mask=used, other=0.0)
            pairs = tl.abs(tl.sum(tl.reshape(x, (ROWS, DEPTH // 2, 2)), 2))
            peak = tl.maximum(tl.maximum(tl.max(tl.abs(x), 1), tl.max(pairs, 1)), 1e-30)[:, None]
            x = round_to_integer(x * tl.div_rn(tl.full((ROWS, 1), 127.0, tl.float32), peak))
            left = x.to(tl.int8)
            left_scale = peak / 127
            left_sum = tl.sum(x, 1)[:, None]
        codes, scale, zero = _read_step(lines, inside, start, header_bytes, COLUMNS, STEP, KIND, GROUP, NARROW)
        first = _add_step(first, left, left_scale, left_sum, codes, scale, zero, KIND)
        if GATE:
            values = lines + tl.cast(width, tl.int64) * line_bytes
            codes, scale, zero = _read_step(values, inside, start, header_bytes, COLUMNS, STEP, KIND, GROUP, NARROW)
            second = _add_step(second, left, left_scale, left_sum, codes, scale, zero, KIND)
    return first, second
