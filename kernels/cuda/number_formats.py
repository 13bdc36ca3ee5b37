"""Triton code that converts numbers to and from the quantized formats, in software so that it runs on every chip.

The constants number the kinds of kernels/interface/quantization.py from 1, and 0 means not quantized.
"""

import triton
import triton.language as tl

INT8 = tl.constexpr(1)
INT4 = tl.constexpr(2)
FP4 = tl.constexpr(3)
FP8 = tl.constexpr(4)


@triton.jit
def round_to_integer(x):
    """Rounds float32 to the nearest integer, with ties to even, by adding and subtracting 1.5 * 2 ** 23."""
    return (x + 12582912.0) - 12582912.0


@triton.jit
def from_fp8(codes):
    """Decodes E4M3 bytes to float32. It goes by way of float16, since sm_80 has no fp8."""
    wide = codes.to(tl.int32)
    return ((wide & 127) << 7 | (wide & 128) << 8).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256


@triton.jit
def to_fp8(x):
    """Encodes float32 as E4M3 codes, saturating at 448."""
    magnitude = tl.minimum(tl.abs(x), 448.0)
    bits = magnitude.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    return tl.where(magnitude < 0.015625, round_to_integer(magnitude * 512).to(tl.int32), normal) | tl.where(
        x < 0, 128, 0
    )


@triton.jit
def symmetric_scale(peak, nan_or_zero, KIND: tl.constexpr):
    """Returns the scale of fp8 or int8 codes for numbers up to `peak`, and the gain that brings them to levels.

    `nan_or_zero` is the numbers' sum times zero. The scale carries a NaN on, since codes and `tl.max` lose it.
    """
    peak = tl.maximum(peak, 1e-30) + nan_or_zero
    max_level = tl.full(peak.shape, 448.0 if KIND == FP8 else 127.0, tl.float32)
    return tl.div_rn(peak, max_level), tl.div_rn(max_level, peak)


@triton.jit
def encode_levels(levels, KIND: tl.constexpr):
    """Rounds float32 levels to fp8 or signed int8 codes, as uint8."""
    return (to_fp8(levels) if KIND == FP8 else round_to_integer(levels).to(tl.int32)).to(tl.uint8)
