"""The kernels that attend to a token's chosen blocks.

A token's keys are numbered as if they were a shorter sequence, which is cut into splits of a fixed length. Every split
is a program of its own, in prefill too, and the splits are merged from left to right. So a token has the same bits in
any batch, and one decoding token still occupies several multiprocessors.
"""

import triton
import triton.language as tl

from shoal.kernels.cuda.attention.kv_quantization import locate_quantized_kv, widen_codes
from shoal.kernels.cuda.block_attention.block_indexer import count_candidates


@triton.jit
def _load_head(
    cache, page, index, kv_head, dtype: tl.constexpr,
    KV: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr, KV_QUANT: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
):  # fmt: skip
    """Returns one KV head's dequantized rows [keys, WIDTH]. `index` counts a page's keys, and then its values."""
    d = tl.arange(0, WIDTH)[None, :]
    if KV_QUANT:
        scales, codes = locate_quantized_kv(cache, page, kv_head, index, KV, SIZE, PAGE)
        levels = widen_codes(tl.load(codes[:, None] + d, d < SIZE, 0), KV_QUANT, NATIVE_FP8)
        rows = (levels.to(tl.float32) * tl.load(scales)[:, None]).to(dtype)
    else:
        starts = cache + ((page.to(tl.int64) * 2 * PAGE + index) * KV + kv_head) * SIZE
        rows = tl.load(starts[:, None] + d, d < SIZE, 0.0)
    return rows


@triton.jit
def attend_blocks_kernel(
    queries, blocks, positions, tables, pages, cache, outputs, statistics, scale,
    KV: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr,
    KV_QUANT: tl.constexpr, NATIVE_FP8: tl.constexpr,
    LISTS: tl.constexpr, BLOCK_SIZE: tl.constexpr, TOP: tl.constexpr, LOCAL_KEYS: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SPLIT: tl.constexpr,
):  # fmt: skip
    """Attends with one KV head's queries of one token to one split of its keys. `scale` gives scores in base 2.

    `outputs` is float32 [tokens, heads, splits, SIZE], and `statistics` has each one's largest score and its sum of
    weights. A split with no keys has a sum of zero.
    """
    row = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    position = tl.load(positions + row)
    skipped = tl.maximum(count_candidates(position, BLOCK_SIZE, LOCAL_KEYS) - TOP, 0) * BLOCK_SIZE
    stop = tl.minimum(position + 1 - skipped, (split + 1) * SPLIT)
    table = pages + tl.load(tables + row)
    chosen = blocks + (row * LISTS + kv_head % LISTS) * TOP

    d = tl.arange(0, WIDTH)[None, :]
    live = tl.arange(0, QUERIES) < GROUP
    head = (row * KV + kv_head) * GROUP + tl.arange(0, QUERIES)
    mask = live[:, None] & (d < SIZE)
    q = tl.load(queries + head[:, None] * SIZE + d, mask, 0.0)
    max_score = tl.full((QUERIES,), -1e30, tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    acc = tl.zeros((QUERIES, WIDTH), tl.float32)
    for first in range(split * SPLIT, stop, KEYS):
        is_real = first + tl.arange(0, KEYS) < stop
        n = tl.minimum(first + tl.arange(0, KEYS), stop - 1)  # a real key is read in place of one out of range
        is_chosen = (n < TOP * BLOCK_SIZE) & (skipped > 0)
        block = tl.load(chosen + n // BLOCK_SIZE, is_chosen, 0)
        key = tl.where(is_chosen, block * BLOCK_SIZE + n % BLOCK_SIZE, n + skipped)
        page = tl.load(table + key // PAGE)
        k = _load_head(cache, page, key % PAGE, kv_head, q.dtype, KV, SIZE, WIDTH, PAGE, KV_QUANT, NATIVE_FP8)
        scores = tl.where(is_real[None, :], tl.dot(q, tl.trans(k), input_precision="ieee") * scale, -float("inf"))
        new_max = tl.maximum(max_score, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max[:, None])
        rescale = tl.exp2(max_score - new_max)
        v = _load_head(cache, page, PAGE + key % PAGE, kv_head, q.dtype, KV, SIZE, WIDTH, PAGE, KV_QUANT, NATIVE_FP8)
        acc = tl.dot(weights.to(q.dtype), v, acc * rescale[:, None], input_precision="ieee")
        total = total * rescale + tl.sum(weights, 1)
        max_score = new_max

    part = head * tl.num_programs(2) + split
    tl.store(outputs + part[:, None] * SIZE + d, acc, mask)
    tl.store(statistics + 2 * part, max_score, live)
    tl.store(statistics + 2 * part + 1, total, live)


@triton.jit
def merge_block_splits_kernel(outputs, statistics, out, SPLITS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """Merges the splits of one query head of one token."""
    head = tl.program_id(0).to(tl.int64)
    d = tl.arange(0, WIDTH)
    max_score = tl.full((), -1e30, tl.float32)
    for split in tl.static_range(SPLITS):
        max_score = tl.maximum(max_score, tl.load(statistics + 2 * (head * SPLITS + split)))
    total = tl.full((), 0, tl.float32)
    acc = tl.zeros((WIDTH,), tl.float32)
    for split in tl.static_range(SPLITS):
        part = head * SPLITS + split
        weight = tl.exp2(tl.load(statistics + 2 * part) - max_score)
        total += weight * tl.load(statistics + 2 * part + 1)
        acc += weight * tl.load(outputs + part * SIZE + d, d < SIZE, 0.0)
    tl.store(out + head * SIZE + d, (acc / total).to(out.dtype.element_ty), d < SIZE)
