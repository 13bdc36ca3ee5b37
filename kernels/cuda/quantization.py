"""Reading quantized weights and KV in a kernel, and writing that KV. kernels/interface/quantization.py has the forms.

KIND is `Coding.number`.
"""

import triton
import triton.language as tl

from shoal.kernels.interface.quantization import QuantFormat, quant_kernel_args

INT8, INT4, FP4, FP8 = (tl.constexpr(number) for number in range(1, 5))
DEPTH = tl.constexpr(32)  # the least that tensor cores take of bytes; half is masked if the step is 16


def quant_kernel_options(coding: QuantFormat | None) -> dict[str, int]:
    return dict(zip(("KIND", "GROUP", "NARROW"), quant_kernel_args(coding), strict=True))


@triton.jit
def _rounded(x):
    return (x + 12582912.0) - 12582912.0


@triton.jit
def _from_fp8(codes):
    """By way of float16, since sm_80 has no fp8."""
    wide = codes.to(tl.int32)
    return ((wide & 127) << 7 | (wide & 128) << 8).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256


@triton.jit
def _to_fp8(x):
    size = tl.minimum(tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    return tl.where(size < 0.015625, _rounded(size * 512).to(tl.int32), normal) | tl.where(x < 0, 128, 0)


@triton.jit
def _read_step(
    lines, inside, start, head,
    COLUMNS: tl.constexpr, STEP: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr, NARROW: tl.constexpr,
):  # fmt: skip
    """`lines` is [COLUMNS, 1]. Gives codes [DEPTH, COLUMNS], and each column's scale and zero."""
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
        both = tl.load(lines + head + start // 2 + byte, mask=inside & (byte < STEP // 2), other=0)
        both = tl.reshape(both, (COLUMNS, DEPTH // 8, 4))
        codes = tl.reshape(tl.permute(tl.join(both & 15, both >> 4), (0, 1, 3, 2)), (COLUMNS, DEPTH))
    else:
        byte = tl.arange(0, DEPTH)[None, :]
        codes = tl.load(lines + head + start + byte, mask=inside & (byte < STEP), other=0)
    return tl.trans(codes), tl.trans(scale), tl.trans(zero)


@triton.jit
def _add_step(sums, left, left_scale, left_sum, codes, scale, zero, KIND: tl.constexpr):
    if KIND == FP8:
        sums = tl.dot(left, (_from_fp8(codes) * scale).to(left.dtype), sums, input_precision="ieee")
    else:
        levels = codes.to(tl.int32)
        if KIND == FP4:
            size = (0xC8643210 >> (levels & 7).to(tl.int64) * 4).to(tl.int32) & 15
            levels = 12 + tl.where(levels < 8, size, -size)
        dots = tl.dot(left, (levels - 128).to(tl.int8), out_dtype=tl.int32)  # both sides must be signed
        sums += (dots.to(tl.float32) + (128 - zero).to(tl.float32) * left_sum) * (scale * left_scale)
    return sums


@triton.jit
def quantized_dot_tiles(
    rows, live, weight, order, gains, column, width, inputs,
    GATE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    KIND: tl.constexpr, GROUP: tl.constexpr, NARROW: tl.constexpr,
):  # fmt: skip
    """As `dot_tiles`. It rounds the activations itself."""
    STEP: tl.constexpr = 16 if GROUP % 32 else 32
    head = 4 * tl.cdiv(inputs // GROUP, 2 if NARROW else 1)
    size = head + (inputs // 2 if (KIND == INT4) | (KIND == FP4) else inputs)
    lines, inside = weight.to(tl.pointer_type(tl.uint8)) + tl.trans(column) * size, tl.trans(column) < width
    first = tl.zeros((ROWS, COLUMNS), tl.float32)
    second = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, inputs, STEP):
        k, used = start + tl.arange(0, DEPTH)[None, :], tl.arange(0, DEPTH)[None, :] < STEP
        left = tl.load(rows + (k if order is None else tl.load(order + k, used, 0)), mask=live & used, other=0.0)
        left_scale, left_sum = 1.0, 0.0
        if KIND != FP8:
            x = left.to(tl.float32)
            if gains is not None:
                x *= tl.load(gains + k, mask=used, other=0.0)
            pairs = tl.abs(tl.sum(tl.reshape(x, (ROWS, DEPTH // 2, 2)), 2))
            peak = tl.maximum(tl.maximum(tl.max(tl.abs(x), 1), tl.max(pairs, 1)), 1e-30)[:, None]
            x = _rounded(x * tl.div_rn(tl.full((ROWS, 1), 127.0, tl.float32), peak))
            left, left_scale, left_sum = x.to(tl.int8), peak / 127, tl.sum(x, 1)[:, None]
        codes, scale, zero = _read_step(lines, inside, start, head, COLUMNS, STEP, KIND, GROUP, NARROW)
        first = _add_step(first, left, left_scale, left_sum, codes, scale, zero, KIND)
        if GATE:
            values = lines + tl.cast(width, tl.int64) * size
            codes, scale, zero = _read_step(values, inside, start, head, COLUMNS, STEP, KIND, GROUP, NARROW)
            second = _add_step(second, left, left_scale, left_sum, codes, scale, zero, KIND)
    return first, second


@triton.jit
def load_quantized_kv(heads, nth, stored, d, SIZE: tl.constexpr, PAGE: tl.constexpr, KIND: tl.constexpr):
    """[keys, channels] in float32. `heads` points at a KV head's part of each one's page, where it is the `nth`."""
    scales = tl.load(heads.to(tl.pointer_type(tl.float32)) + nth, mask=stored, other=0.0)
    codes = tl.load((heads + 8 * PAGE + nth * SIZE)[:, None] + d[None, :], stored[:, None] & (d < SIZE)[None, :], 0)
    return (_from_fp8(codes) if KIND == FP8 else codes.to(tl.int8, bitcast=True).to(tl.float32)) * scales[:, None]


@triton.jit
def quantize_kv_kernel(
    plain, slots, cache,
    KV: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, KIND: tl.constexpr,
    KV_BLOCK: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """A program takes one row's keys or its values, from `plain` [rows, keys or values, KV, SIZE]."""
    row, half = tl.program_id(0).to(tl.int64), tl.program_id(1)
    head, d, slot = tl.arange(0, KV_BLOCK)[:, None], tl.arange(0, WIDTH)[None, :], tl.load(slots + row).to(tl.int64)
    if slot >= 0:
        cells, nth = (head < KV) & (d < SIZE), half * PAGE + slot % PAGE
        x = tl.load(plain + ((row * 2 + half) * KV + head) * SIZE + d, mask=cells, other=0.0)
        peak = (tl.maximum(tl.max(tl.abs(x), 1), 1e-30) + tl.sum(x * 0, 1))[:, None]  # NaN if any is not finite
        most = tl.full((KV_BLOCK, 1), 448.0 if KIND == FP8 else 127.0, tl.float32)
        x *= tl.div_rn(most, peak)
        heads = cache + (slot // PAGE * KV + head) * 2 * PAGE * (4 + SIZE)
        tl.store(heads.to(tl.pointer_type(tl.float32)) + nth, tl.div_rn(peak, most), mask=head < KV)
        codes = _to_fp8(x) if KIND == FP8 else _rounded(x).to(tl.int32)
        tl.store(heads + 8 * PAGE + nth * SIZE + d, codes.to(tl.uint8), mask=cells)
