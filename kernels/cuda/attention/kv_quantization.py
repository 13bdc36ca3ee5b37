"""Triton code that reads and writes a quantized KV cache."""

import triton
import triton.language as tl

from shoal.kernels.cuda.number_formats import FP8, from_fp8, round_to_integer, to_fp8


@triton.jit
def load_quantized_kv(heads, index, stored, d, SIZE: tl.constexpr, PAGE: tl.constexpr, KIND: tl.constexpr):
    """Loads quantized keys or values as float32 [keys, channels].

    For each key, `heads` points at a KV head's part of its page, and `index` is its row there.
    """
    scales = tl.load(heads.to(tl.pointer_type(tl.float32)) + index, mask=stored, other=0.0)
    codes = tl.load((heads + 8 * PAGE + index * SIZE)[:, None] + d[None, :], stored[:, None] & (d < SIZE)[None, :], 0)
    return (from_fp8(codes) if KIND == FP8 else codes.to(tl.int8, bitcast=True).to(tl.float32)) * scales[:, None]


@triton.jit
def quantize_kv_kernel(
    source, slots, cache,
    KV: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, KIND: tl.constexpr,
    KV_BLOCK: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Quantizes one token's keys, or its values, into the cache. `source` is [tokens, 2, KV, SIZE]."""
    row = tl.program_id(0).to(tl.int64)
    half = tl.program_id(1)
    head = tl.arange(0, KV_BLOCK)[:, None]
    d = tl.arange(0, WIDTH)[None, :]
    slot = tl.load(slots + row).to(tl.int64)
    if slot >= 0:
        mask = (head < KV) & (d < SIZE)
        index = half * PAGE + slot % PAGE
        x = tl.load(source + ((row * 2 + half) * KV + head) * SIZE + d, mask=mask, other=0.0)
        peak = (tl.maximum(tl.max(tl.abs(x), 1), 1e-30) + tl.sum(x * 0, 1))[:, None]  # NaN if any is not finite
        max_level = tl.full((KV_BLOCK, 1), 448.0 if KIND == FP8 else 127.0, tl.float32)
        x *= tl.div_rn(max_level, peak)
        heads = cache + (slot // PAGE * KV + head) * 2 * PAGE * (4 + SIZE)
        tl.store(heads.to(tl.pointer_type(tl.float32)) + index, tl.div_rn(peak, max_level), mask=head < KV)
        codes = to_fp8(x) if KIND == FP8 else round_to_integer(x).to(tl.int32)
        tl.store(heads + 8 * PAGE + index * SIZE + d, codes.to(tl.uint8), mask=mask)
