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
