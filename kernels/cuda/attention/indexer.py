"""DeepSeek's indexer for sparse attention. One kernel scores every key for each token, and another picks the best.

Both loop only as far as the token's position, so a graph that is sized for the whole context costs a short prompt
little.
"""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.batch import Batch
from shoal.kernels.cuda.attention.top_k_selection import find_threshold, pick_block
from shoal.kernels.cuda.runtime.launch import KernelLauncher

KEYS_PER_PROGRAM = 64  # keys that a program scores at a time
_MAX_SCORES = 64 << 20  # scores that are held in memory at a time
_ENOUGH_PROGRAMS = 2048  # programs that fill a GPU


@triton.jit
def _load_with_rope(
    source, angles, heads, HEADS: tl.constexpr, SIZE: tl.constexpr, ROPE: tl.constexpr, WIDTH: tl.constexpr
):
    """Loads heads as [heads, WIDTH], with RoPE applied to their first ROPE channels."""
    d = tl.arange(0, WIDTH)[None, :]
    head_starts = source + heads[:, None] * SIZE
    inside = (heads < HEADS)[:, None] & (d < SIZE)
    low = d < ROPE // 2
    partner = tl.load(head_starts + tl.where(low, d + ROPE // 2, d - ROPE // 2), mask=inside & (d < ROPE), other=0.0)
    cos = tl.load(angles + d % (ROPE // 2), mask=d < ROPE, other=1.0)
    sin = tl.load(angles + ROPE // 2 + d % (ROPE // 2), mask=d < ROPE, other=0.0)
    return tl.load(head_starts + d, mask=inside, other=0.0) * cos + tl.where(low, -partner, partner) * sin


@triton.jit
def store_key_kernel(
    keys, rotations, positions, slots, cache, SIZE: tl.constexpr, ROPE: tl.constexpr, WIDTH: tl.constexpr
):
    """Applies RoPE to one token's indexer key, and stores it unless its slot is -1."""
    row = tl.program_id(0).to(tl.int64)
    d = tl.arange(0, WIDTH)[None, :]
    angles = rotations + tl.load(positions + row).to(tl.int64) * ROPE
    slot = tl.load(slots + row).to(tl.int64)
    key = _load_with_rope(keys + row * SIZE, angles, tl.arange(0, 1), 1, SIZE, ROPE, WIDTH)
    tl.store(cache + slot * SIZE + d, key.to(cache.dtype.element_ty), mask=(d < SIZE) & (slot >= 0))


@triton.jit(do_not_specialize=["length"])
def score_keys_kernel(
    queries, weights, rotations, positions, tables, pages, cache, scores, length,
    HEADS: tl.constexpr, HEAD_BLOCK: tl.constexpr, PAGE: tl.constexpr, KEYS: tl.constexpr, TOP: tl.constexpr,
    SIZE: tl.constexpr, ROPE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Scores this program's share of one token's keys. `scores` is float32 [tokens, length]."""
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + row)
    if (position >= TOP) & (tl.program_id(1) * KEYS <= position):  # below TOP, all keys are picked unscored
        heads = tl.arange(0, HEAD_BLOCK)
        d = tl.arange(0, WIDTH)[:, None]
        angles = rotations + position.to(tl.int64) * ROPE
        q = _load_with_rope(queries + row * HEADS * SIZE, angles, heads, HEADS, SIZE, ROPE, WIDTH).to(
            cache.dtype.element_ty
        )
        weight = tl.load(weights + row * HEADS + heads, mask=heads < HEADS, other=0.0)
        table = pages + tl.load(tables + row)
        for first in range(tl.program_id(1) * KEYS, position + 1, tl.num_programs(1) * KEYS):
            key = first + tl.arange(0, KEYS)
            seen = key <= position
            page = tl.load(table + key // PAGE, mask=seen, other=0).to(tl.int64)
            k = tl.load(cache + (page * PAGE + key % PAGE)[None, :] * SIZE + d, seen[None, :] & (d < SIZE), 0.0)
            products = tl.dot(q, k, input_precision="ieee")
            score = tl.sum(tl.where(products < 0, 0.0, products) * weight[:, None], 0)
            tl.store(scores + row * length + key, score, mask=seen)


@triton.jit(do_not_specialize=["length"])
def pick_keys_kernel(
    scores, positions, tables, pages, out, length, PAGE: tl.constexpr, TOP: tl.constexpr, BLOCK: tl.constexpr
):
    """Writes the cache slots of one token's TOP best keys in order of position, padded with -1."""
    row = tl.program_id(0).to(tl.int64)
    count = tl.load(positions + row) + 1
    table = pages + tl.load(tables + row)
    if count <= TOP:
        for first in range(0, TOP, BLOCK):
            key = first + tl.arange(0, BLOCK)
            slot = tl.load(table + key // PAGE, key < count, 0) * PAGE + key % PAGE
            tl.store(out + row * TOP + key, tl.where(key < count, slot, -1), key < TOP)
    else:
        row_scores = scores + row * length
        threshold, equals = find_threshold(row_scores, count, TOP, BLOCK)
        taken = 0
        for first in range(0, count, BLOCK):
            key = first + tl.arange(0, BLOCK)
            picked, place, equals, taken = pick_block(row_scores, key, count, threshold, equals, taken)
            tl.store(out + row * TOP + place, tl.load(table + key // PAGE, picked, 0) * PAGE + key % PAGE, picked)


def page_table_starts(batch: Batch[Tensor]) -> Tensor:
    """Returns, for each token, where its sequence's page table begins in `batch.pages`."""
    rows = torch.arange(len(batch.positions), dtype=torch.int32, device=batch.positions.device)
    return batch.page_starts[torch.searchsorted(batch.query_starts, rows, right=True) - 1]


def scoring_chunks(like: Tensor, max_keys: int) -> Iterator[tuple[slice, Tensor, tuple[int, int]]]:
    """Cuts the rows of float32 `like` into chunks whose scores fit in memory.

    Each comes with a buffer for its scores, [rows or more, max_keys], and the grid of the kernel that computes them.
    """
    num_tokens = len(like)
    chunk_tokens = max(16, _MAX_SCORES // max_keys // 16 * 16)  # a multiple of 16 keeps each slice aligned
    scores = like.new_empty(min(num_tokens, chunk_tokens), max_keys)
    for first in range(0, num_tokens, chunk_tokens):
        count = min(chunk_tokens, num_tokens - first)
        programs_per_token = min(triton.cdiv(max_keys, KEYS_PER_PROGRAM), triton.cdiv(_ENOUGH_PROGRAMS, count))
        yield slice(first, first + count), scores, (count, programs_per_token)


def choose_keys(
    launch: KernelLauncher, inputs: tuple[Tensor, ...], cache: Tensor, batch: Batch[Tensor], top: int, max_seq_len: int
) -> Tensor:
    """Implements `Backend.choose_keys`. No sequence is longer than `max_seq_len`."""
    queries, keys, weights, rotations = inputs
    num_tokens, size = keys.shape
    num_heads = weights.shape[1]
    shape = {"SIZE": size, "ROPE": rotations.shape[1], "WIDTH": triton.next_power_of_2(size)}
    launch(store_key_kernel, (num_tokens,), keys, rotations, batch.positions, batch.slots, cache, num_warps=1, **shape)

    tables = page_table_starts(batch)
    out = torch.empty(num_tokens, top, dtype=torch.int32, device=keys.device)
    for chunk, scores, grid in scoring_chunks(keys, max_seq_len):
        layout = (batch.positions[chunk], tables[chunk], batch.pages)
        launch(
            score_keys_kernel, grid,
            queries[chunk], weights[chunk], rotations, *layout, cache, scores, max_seq_len,
            HEADS=num_heads, HEAD_BLOCK=max(16, triton.next_power_of_2(num_heads)), PAGE=cache.shape[2],
            KEYS=KEYS_PER_PROGRAM, TOP=top, **shape,
        )  # fmt: skip
        launch(
            pick_keys_kernel, grid[:1], scores, *layout, out[chunk], max_seq_len,
            PAGE=cache.shape[2], TOP=top, BLOCK=4096, num_warps=16,
        )  # fmt: skip
    return out
