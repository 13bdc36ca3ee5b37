"""Triton code that reads and writes a quantized KV cache, whose pages are laid out as in the reference backend.

Attention multiplies the codes themselves, widened to float16, which holds every code exactly and takes the fewest
instructions to reach. It applies a key's scale to the scores and a value's scale to the probabilities. The other
operand of each product is brought into float16's range by a power of two for each query, so a bfloat16 model loses no
range, and a query's bits depend on no other query.
"""

import triton
import triton.language as tl

from shoal.kernels.cuda.number_formats import FP8, encode_levels, symmetric_scale

MIN_UNIT = tl.constexpr(2.0**-120)  # the least power of two that a row is divided by


@triton.jit
def locate_quantized_kv(cache, page, head, index, KV: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr):
    """Returns pointers to the scales and first codes of keys or values. `index` counts a page's keys, then values."""
    start = cache + (page * KV + head).to(tl.int64) * (2 * PAGE * (4 + SIZE))
    return start.to(tl.pointer_type(tl.float32)) + index, start + (8 * PAGE + index * SIZE)


@triton.jit
def locate_quantized_latents(cache, slot, dtype: tl.constexpr, ROW: tl.constexpr):
    """Returns pointers to the scales, first codes and rotary keys of tokens. ROW is a `QuantizedLatentRow`."""
    start = cache + slot.to(tl.int64) * ROW[2]
    return start.to(tl.pointer_type(tl.float32)), start + ROW[1], (start + ROW[0]).to(tl.pointer_type(dtype))


@triton.jit
def widen_codes(codes, KIND: tl.constexpr, NATIVE_FP8: tl.constexpr):
    """Returns the float16 levels of uint8 codes. NATIVE_FP8 says that the chip converts fp8, as sm_89 and later do."""
    if KIND != FP8:
        # This makes the float16 1,152 + level. A conversion instruction would be slower than the memory.
        levels = (codes.to(tl.uint16) ^ 0x6480).to(tl.float16, bitcast=True) - 1152.0
    elif NATIVE_FP8:
        levels = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        sign_extended = codes.to(tl.int8, bitcast=True).to(tl.int16).to(tl.uint16, bitcast=True)
        levels = (sign_extended << 7 & 0xBF80).to(tl.float16, bitcast=True) * 256.0
    return levels


@triton.jit
def _power_of_two_below(x):
    """Returns the greatest power of two up to float32 `x`, but at least MIN_UNIT, and its exact inverse."""
    exponent = tl.maximum(x, MIN_UNIT).to(tl.int32, bitcast=True) & 0x7F800000
    return exponent.to(tl.float32, bitcast=True), (0x7F000000 - exponent).to(tl.float32, bitcast=True)


@triton.jit
def normalize_queries(q):
    """Returns `q` [queries, channels] with each row divided by a power of two, and those powers [queries, 1].

    The rows are float16, unless they were float32.
    """
    wide = q.to(tl.float32)
    unit, inverse = _power_of_two_below(tl.max(tl.abs(wide), 1)[:, None])
    return (wide * inverse).to(tl.float32 if q.dtype == tl.float32 else tl.float16), unit


@triton.jit
def normalize_weights(weights, earlier_unit):
    """Divides each row of `weights` [queries, keys], probabilities times value scales, by a power of two.

    `earlier_unit` [queries, 1] is what the sum over earlier keys must be multiplied by. Returns the weights, their
    unit, and the factor that brings the earlier sum to that unit. A row of zeros keeps a unit that is a power of two.
    """
    unit, inverse = _power_of_two_below(tl.maximum(tl.max(weights, 1)[:, None], earlier_unit))
    return weights * inverse, unit, earlier_unit * inverse


@triton.jit
def store_quantized(scales, codes, low, high, real, SIZE: tl.constexpr, KIND: tl.constexpr):
    """Quantizes and stores rows whose float32 halves are `low` and `high` [rows, padded SIZE / 2].

    `scales` and `codes` point at each row's scale and first code, and `real` says which rows to store: all [rows, 1].
    """
    peak = tl.max(tl.maximum(tl.abs(low), tl.abs(high)), 1)
    scale, gain = symmetric_scale(peak[:, None], tl.sum(low * 0 + high * 0, 1)[:, None], KIND)
    i = tl.arange(0, low.shape[1])[None, :]
    mask = real & (i < SIZE // 2)
    tl.store(scales, scale, mask=real)
    tl.store(codes + i, encode_levels(low * gain, KIND), mask=mask)
    tl.store(codes + SIZE // 2 + i, encode_levels(high * gain, KIND), mask=mask)
