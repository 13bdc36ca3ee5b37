"""Triton code that unpacks the weights of a weight-only matrix, 128 inputs at a time. `layout.py` has its planes.

A weight is its exact value times its scale, rounded once to the activations' dtype. Conversions are slow on a GPU, so a
code is first *spread*: its bits are placed in a 16-bit float whose value follows simply from the code's.

There are two ways with the same results. The plain one also runs in Triton's interpreter. The fast one spreads 4-bit
codes two at a time in PTX, and may compute in bfloat16. The tuner's reference is the plain way, so it checks the other.
"""

import torch
import triton
import triton.language as tl

from shoal.kernels.cuda.number_formats import FP4, FP8, INT4, from_fp8
from shoal.kernels.cuda.quantized.layout import WeightPlanes
from shoal.kernels.cuda.runtime.launch import triton_dtype
from shoal.kernels.interface.quantization import SCALE_BLOCK_SIZE, quant_kind_id

STEP = tl.constexpr(SCALE_BLOCK_SIZE)  # the inputs that are unpacked together, in two halves
HALF = tl.constexpr(SCALE_BLOCK_SIZE // 2)


def weight_operands(planes: WeightPlanes) -> tuple[object, ...]:
    """Returns the arguments of `dequantize_step` from `codes` to `row_bytes`."""
    scales, zeros = (None if plane is None else plane.view(torch.int32) for plane in (planes.scales, planes.zeros))
    return planes.codes, scales, zeros, planes.output_scales, *planes.codes.shape


def format_options(planes: WeightPlanes, dtype: torch.dtype, fast: bool) -> dict[str, object]:
    """Returns the compile-time arguments of `dequantize_step` from `KIND` on, for activations of `dtype`."""
    fast = fast and planes.kind in ("int4", "fp4")
    is_power_of_two = planes.scales.dtype == torch.float8_e8m0fnu
    in_bfloat16 = fast and dtype == torch.bfloat16 and (planes.scales.dtype == dtype or is_power_of_two)
    return {
        "KIND": quant_kind_id(planes.kind),
        "GROUP": planes.group,
        "SCALE": tl.uint8 if planes.scales.itemsize == 1 else triton_dtype(planes.scales.dtype),
        "SPREAD": tl.bfloat16 if in_bfloat16 else tl.float16,
        "PTX": spread_ptx(planes.kind, in_bfloat16) if fast else None,
    }


def spread_ptx(kind: str, in_bfloat16: bool) -> str:
    """Returns PTX that does what `_spread` does, for the low nibbles ($0, $1) and the high ones ($2, $3) of $4."""
    lines = [".reg .b32 a, b, sign", "prmt.b32 a, $4, 0, 0x4140", "prmt.b32 b, $4, 0, 0x4342"]  # a byte in each half
    for result, (source, nibble) in enumerate([("a", 0), ("b", 0), ("a", 4), ("b", 4)]):
        # `lop3` with the table 0xea is (x & y) | z.
        if kind == "int4":
            exponent = 0x43004300 if in_bfloat16 else 0x64006400
            lines += [f"shr.u32 ${result}, {source}, {nibble}"]
            lines += [f"lop3.b32 ${result}, ${result}, 0x000f000f, {exponent:#x}, 0xea"]
        else:
            shift = 6 if in_bfloat16 else 9
            lines += [f"shl.b32 sign, {source}, {12 - nibble}", "and.b32 sign, sign, 0x80008000"]
            lines += [f"shl.b32 ${result}, {source}, {shift - nibble}"]
            lines += [f"lop3.b32 ${result}, ${result}, {0x00070007 << shift:#x}, sign, 0xea"]
    return "{ " + "; ".join(lines) + "; }"


@triton.jit
def _spread(codes, KIND: tl.constexpr, SPREAD: tl.constexpr):
    """Returns the uint16 bits of a number of type SPREAD for each code.

    An integer becomes 1024 more in float16, or 128 more in bfloat16, whose lowest bit is then worth 1. An E2M1 code
    takes the lowest exponents, and so becomes its value times 2 ** -14 or 2 ** -126.
    """
    bits = codes.to(tl.uint16)
    if KIND == FP4:
        bits = (bits & 7) << (6 if tl.bfloat16 == SPREAD else 9) | (bits & 8) << 12
    elif KIND != FP8:
        bits |= 0x4300 if tl.bfloat16 == SPREAD else 0x6400
    return bits


@triton.jit
def _load_by_group(words, output, group, padded_outputs, TYPE: tl.constexpr):
    """Loads a number of TYPE for each output and group, as [outputs, groups, 1].

    It loads the 32-bit word that holds each, since Triton pipelines no narrower load.
    """
    BITS: tl.constexpr = TYPE.primitive_bitwidth
    word = tl.load(words + (group // (32 // BITS))[None, :] * padded_outputs + output[:, None])
    if BITS < 32:
        word = (word >> (group % (32 // BITS) * BITS)[None, :]).to(tl.uint16 if BITS == 16 else tl.uint8)
    return word.to(TYPE, bitcast=True)[:, :, None]


@triton.jit
def _dequantize_half(
    bits, scales, zeros, output_scales, padded_outputs, output, start, DTYPE: tl.constexpr, COLUMNS: tl.constexpr,
    KIND: tl.constexpr, GROUP: tl.constexpr, SCALE: tl.constexpr, SPREAD: tl.constexpr,
):  # fmt: skip
    """Returns the weights [COLUMNS, HALF] for the spread codes `bits`, which are of the inputs from `start` on."""
    # A larger group is read as two runs with the same scale. With one, Triton sends the weights through shared memory.
    RUN: tl.constexpr = min(GROUP, HALF // 2)
    group = (start + RUN * tl.arange(0, HALF // RUN)) // GROUP
    bits = tl.reshape(bits, (COLUMNS, HALF // RUN, RUN))
    if KIND == FP8:
        values = from_fp8(bits)
    elif KIND == FP4:
        values = bits.to(SPREAD, bitcast=True) * tl.full((), 2.0**126 if tl.bfloat16 == SPREAD else 2.0**14, SPREAD)
    else:
        zero = _spread(_load_by_group(zeros, output, group, padded_outputs, tl.uint8), KIND, SPREAD)
        values = bits.to(SPREAD, bitcast=True) - zero.to(SPREAD, bitcast=True)

    scale = _load_by_group(scales, output, group, padded_outputs, SCALE)
    if output_scales is not None:  # E4M3
        scale = from_fp8(scale) * tl.load(output_scales + output)[:, None, None]
    elif tl.uint8 == SCALE:  # E8M0, which is the exponent of a bfloat16
        scale = (scale.to(tl.uint16) << 7).to(tl.bfloat16, bitcast=True)
    # Where both are in DTYPE already, its own multiplication rounds just as float32's and a conversion would.
    if (values.dtype != DTYPE) | (scale.dtype != DTYPE):
        values = values.to(tl.float32)
        scale = scale.to(tl.float32)
    return tl.reshape((values * scale).to(DTYPE), (COLUMNS, HALF))


@triton.jit
def dequantize_step(
    codes, scales, zeros, output_scales, padded_outputs, row_bytes, output, step,
    DTYPE: tl.constexpr, COLUMNS: tl.constexpr,
    KIND: tl.constexpr, GROUP: tl.constexpr, SCALE: tl.constexpr, SPREAD: tl.constexpr, PTX: tl.constexpr,
):  # fmt: skip
    """Returns the weights of the outputs `output` for one step's inputs, as two halves [COLUMNS, HALF]."""
    first_bytes = codes + output.to(tl.int64)[:, None] * row_bytes + tl.arange(0, HALF)[None, :]
    if PTX is not None:
        both = tl.load(first_bytes + step * HALF)
        low, high = tl.inline_asm_elementwise(PTX, "=&r,=&r,=&r,=&r,r", [both], (tl.uint16, tl.uint16), True, 4)
    elif (KIND == INT4) | (KIND == FP4):
        both = tl.load(first_bytes + step * HALF)
        low = _spread(both & 15, KIND, SPREAD)
        high = _spread(both >> 4, KIND, SPREAD)
    else:
        low = _spread(tl.load(first_bytes + step * STEP), KIND, SPREAD)
        high = _spread(tl.load(first_bytes + step * STEP + HALF), KIND, SPREAD)
    start = step * STEP
    low = _dequantize_half(
        low, scales, zeros, output_scales, padded_outputs, output, start, DTYPE, COLUMNS, KIND, GROUP, SCALE, SPREAD
    )
    high = _dequantize_half(
        high, scales, zeros, output_scales, padded_outputs, output, start + HALF,
        DTYPE, COLUMNS, KIND, GROUP, SCALE, SPREAD,
    )  # fmt: skip
    return low, high
