"""The indexer that chooses whole pools of consecutive keys. These kernels have not run on a GPU.

The cache is [slots, 2 * SIZE]: a token's key and then its gates. A pool's last token holds the pool's key instead.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.batch import Batch
from shoal.kernels.cuda.attention.indexer import KEYS_PER_PROGRAM, page_table_starts, scoring_chunks
from shoal.kernels.cuda.attention.top_k_selection import find_threshold, pick_block
from shoal.kernels.cuda.runtime.launch import KernelLauncher
from shoal.kernels.interface.latent_attention import ChosenKeys


@triton.jit
def store_gated_key_kernel(keys, gates, slots, cache, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """Stores one token's key and gates, unless its slot is -1."""
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row).to(tl.int64)
    d = tl.arange(0, WIDTH)
    mask = (d < SIZE) & (slot >= 0)
    target = cache + slot * 2 * SIZE + d
    tl.store(target, tl.load(keys + row * SIZE + d, mask, 0.0).to(cache.dtype.element_ty), mask)
    tl.store(target + SIZE, tl.load(gates + row * SIZE + d, mask, 0.0).to(cache.dtype.element_ty), mask)


@triton.jit
def pool_keys_kernel(bias, slots, cache, POOL: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """Replaces one token's stored key with its pool's, if the token is new and is the last of that pool."""
    slot = tl.load(slots + tl.program_id(0)).to(tl.int64)
    if (slot >= 0) & (slot % POOL == POOL - 1):
        token = tl.arange(0, POOL)[:, None]
        d = tl.arange(0, WIDTH)
        inside = (d < SIZE)[None, :]
        rows = cache + (slot + 1 - POOL + token) * 2 * SIZE + d[None, :]
        logits = tl.load(rows + SIZE, inside, 0.0).to(tl.float32) + tl.load(
            bias + token * SIZE + d[None, :], inside, 0.0
        )
        weights = tl.exp(logits - tl.max(logits, 0)[None, :])
        pooled = tl.sum(weights * tl.load(rows, inside, 0.0).to(tl.float32), 0) / tl.sum(weights, 0)
        tl.debug_barrier()  # it overwrites one of the keys that were just read
        tl.store(cache + slot * 2 * SIZE + d, pooled.to(cache.dtype.element_ty), d < SIZE)


@triton.jit
def _slots_at(table, position, mask, PAGE: tl.constexpr):
    """Returns the cache slots of those positions of a sequence, and -1 where `mask` is false."""
    return tl.where(mask, tl.load(table + position // PAGE, mask, 0) * PAGE + position % PAGE, -1)


@triton.jit(do_not_specialize=["length"])
def score_pools_kernel(
    queries, weights, positions, tables, pages, cache, scores, length,
    HEADS: tl.constexpr, HEAD_BLOCK: tl.constexpr, PAGE: tl.constexpr, KEYS: tl.constexpr, TOP: tl.constexpr,
    POOL: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Scores this program's share of one token's whole pools. `scores` is float32 [tokens, length]."""
    row = tl.program_id(0).to(tl.int64)
    count = (tl.load(positions + row) + 1) // POOL
    if (count > TOP) & (tl.program_id(1) * KEYS < count):  # up to TOP, all pools are picked unscored
        heads = tl.arange(0, HEAD_BLOCK)
        d = tl.arange(0, WIDTH)
        inside = (heads < HEADS)[:, None] & (d < SIZE)[None, :]
        q = tl.load(queries + (row * HEADS + heads[:, None]) * SIZE + d[None, :], inside, 0.0)
        weight = tl.load(weights + row * HEADS + heads, heads < HEADS, 0.0)
        table = pages + tl.load(tables + row)
        for first in range(tl.program_id(1) * KEYS, count, tl.num_programs(1) * KEYS):
            pool = first + tl.arange(0, KEYS)
            seen = pool < count
            slot = _slots_at(table, pool * POOL + POOL - 1, seen, PAGE).to(tl.int64)
            k = tl.load(cache + slot[None, :] * 2 * SIZE + d[:, None], seen[None, :] & (d < SIZE)[:, None], 0.0)
            products = tl.dot(q, k, input_precision="ieee")
            score = tl.sum(tl.where(products < 0, 0.0, products) * weight[:, None], 0)
            tl.store(scores + row * length + pool, score, seen)


@triton.jit(do_not_specialize=["length"])
def pick_pools_kernel(
    scores, positions, tables, pages, out, last, length,
    PAGE: tl.constexpr, TOP: tl.constexpr, POOL: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Writes the slots of one token's TOP best pools and of its unfinished pool, and the index of the last of them."""
    COLUMNS: tl.constexpr = TOP * POOL + POOL - 1
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + row)
    count = (position + 1) // POOL
    table = pages + tl.load(tables + row)
    chosen = out + row * COLUMNS
    tl.store(last + row, position - tl.maximum(count - TOP, 0) * POOL)
    if count <= TOP:
        for first in range(0, COLUMNS, BLOCK):
            key = first + tl.arange(0, BLOCK)
            tl.store(chosen + key, _slots_at(table, key, key <= position, PAGE), key < COLUMNS)
    else:
        row_scores = scores + row * length
        threshold, equals = find_threshold(row_scores, count, TOP, BLOCK)
        taken = 0
        for first in range(0, count, BLOCK):
            pool = first + tl.arange(0, BLOCK)
            picked, place, equals, taken = pick_block(row_scores, pool, count, threshold, equals, taken)
            first_slot = _slots_at(table, pool * POOL, picked, PAGE)
            for token in range(POOL):
                tl.store(chosen + place * POOL + token, first_slot + token, picked)
        offset = tl.arange(0, POOL)
        tail = count * POOL + offset
        tl.store(chosen + TOP * POOL + offset, _slots_at(table, tail, tail <= position, PAGE), offset < POOL - 1)


def pool_keys(
    launch: KernelLauncher, k: Tensor, gates: Tensor, bias: Tensor, cache: Tensor, batch: Batch[Tensor]
) -> None:
    """Implements `Backend.pool_keys`."""
    pool_size, size = bias.shape
    options = {"SIZE": size, "WIDTH": triton.next_power_of_2(size), "num_warps": 1}
    if len(k):
        launch(store_gated_key_kernel, (len(k),), k, gates, batch.slots, cache, **options)
        launch(pool_keys_kernel, (len(k),), bias, batch.slots, cache, POOL=pool_size, **options)


def choose_pools(
    launch: KernelLauncher,
    q: Tensor,
    weights: Tensor,
    top: int,
    pool_size: int,
    cache: Tensor,
    batch: Batch[Tensor],
    max_seq_len: int,
) -> ChosenKeys:
    """Implements `Backend.choose_pools`. No sequence is longer than `max_seq_len`."""
    num_tokens, num_heads = weights.shape
    size = q.shape[1] // num_heads
    max_pools = triton.cdiv(max_seq_len, pool_size)
    shape = {"PAGE": cache.shape[2], "TOP": top // pool_size, "POOL": pool_size}
    tables = page_table_starts(batch)
    out = torch.empty(num_tokens, top + pool_size - 1, dtype=torch.int32, device=q.device)
    last = out.new_empty(num_tokens)
    for chunk, scores, grid in scoring_chunks(weights, max_pools):
        layout = (batch.positions[chunk], tables[chunk], batch.pages)
        launch(
            score_pools_kernel, grid, q[chunk], weights[chunk], *layout, cache, scores, max_pools,
            HEADS=num_heads, HEAD_BLOCK=max(16, triton.next_power_of_2(num_heads)), KEYS=KEYS_PER_PROGRAM,
            SIZE=size, WIDTH=max(16, triton.next_power_of_2(size)), **shape,
        )  # fmt: skip
        launch(
            pick_pools_kernel, grid[:1], scores, *layout, out[chunk], last[chunk], max_pools,
            BLOCK=2048, num_warps=8, **shape,
        )  # fmt: skip
    return ChosenKeys(out, last)
