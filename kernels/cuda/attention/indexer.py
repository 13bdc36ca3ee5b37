"""DeepSeek's indexer. One kernel scores every key for each row, and another picks the best.

Both loop as far as the row's position, so a graph that is sized for the whole context costs a short prompt little.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.batch import Batch
from shoal.kernels.cuda.attention.top_k_selection import find_threshold, pick_block
from shoal.kernels.cuda.runtime.launch import KernelLauncher

_KEYS = 64  # that a program scores at a time
_MOST_SCORES = 64 << 20  # in memory at a time
_ENOUGH_PROGRAMS = 2048  # to fill a GPU


@triton.jit
def _turned(source, angles, heads, HEADS: tl.constexpr, SIZE: tl.constexpr, TURNING: tl.constexpr, WIDTH: tl.constexpr):
    d = tl.arange(0, WIDTH)[None, :]
    at, inside, low = source + heads[:, None] * SIZE, (heads < HEADS)[:, None] & (d < SIZE), d < TURNING // 2
    other = tl.load(at + tl.where(low, d + TURNING // 2, d - TURNING // 2), mask=inside & (d < TURNING), other=0.0)
    cos = tl.load(angles + d % (TURNING // 2), mask=d < TURNING, other=1.0)
    sin = tl.load(angles + TURNING // 2 + d % (TURNING // 2), mask=d < TURNING, other=0.0)
    return tl.load(at + d, mask=inside, other=0.0) * cos + tl.where(low, -other, other) * sin


@triton.jit
def store_key_kernel(
    keys, rotations, positions, slots, cache, SIZE: tl.constexpr, TURNING: tl.constexpr, WIDTH: tl.constexpr
):
    row, d = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)[None, :]
    angles, slot = rotations + tl.load(positions + row).to(tl.int64) * TURNING, tl.load(slots + row).to(tl.int64)
    key = _turned(keys + row * SIZE, angles, tl.arange(0, 1), 1, SIZE, TURNING, WIDTH)
    tl.store(cache + slot * SIZE + d, key.to(cache.dtype.element_ty), mask=(d < SIZE) & (slot >= 0))


@triton.jit(do_not_specialize=["length"])
def score_keys_kernel(
    queries, weights, rotations, positions, tables, pages, cache, scores, length,
    HEADS: tl.constexpr, HEAD_BLOCK: tl.constexpr, PAGE: tl.constexpr, KEYS: tl.constexpr, TOP: tl.constexpr,
    SIZE: tl.constexpr, TURNING: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """A program takes one row, and its share of that row's blocks of keys. `scores` is float32 [rows, length]."""
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + row)
    if (position >= TOP) & (tl.program_id(1) * KEYS <= position):  # or else all its keys are picked
        heads = tl.arange(0, HEAD_BLOCK)
        d = tl.arange(0, WIDTH)[:, None]
        angles = rotations + position.to(tl.int64) * TURNING
        q = _turned(queries + row * HEADS * SIZE, angles, heads, HEADS, SIZE, TURNING, WIDTH).to(cache.dtype.element_ty)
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
    """A program writes one row of `Backend.choose_keys`'s result."""
    row = tl.program_id(0).to(tl.int64)
    count = tl.load(positions + row) + 1
    table = pages + tl.load(tables + row)
    if count <= TOP:
        for first in range(0, TOP, BLOCK):
            key = first + tl.arange(0, BLOCK)
            slot = tl.load(table + key // PAGE, key < count, 0) * PAGE + key % PAGE
            tl.store(out + row * TOP + key, tl.where(key < count, slot, -1), key < TOP)
    else:
        own = scores + row * length
        threshold, equals = find_threshold(own, count, TOP, BLOCK)
        taken = 0
        for first in range(0, count, BLOCK):
            key = first + tl.arange(0, BLOCK)
            picked, place, equals, taken = pick_block(own, key, count, threshold, equals, taken)
            tl.store(out + row * TOP + place, tl.load(table + key // PAGE, picked, 0) * PAGE + key % PAGE, picked)


def page_table_starts(batch: Batch[Tensor]) -> Tensor:
    """For each row, where its sequence's table begins in `batch.pages`."""
    rows = torch.arange(len(batch.positions), dtype=torch.int32, device=batch.positions.device)
    return batch.page_starts[torch.searchsorted(batch.query_starts, rows, right=True) - 1]


def choose_keys(
    launch: KernelLauncher, inputs: tuple[Tensor, ...], cache: Tensor, batch: Batch[Tensor], top: int, longest: int
) -> Tensor:
    """Does `Backend.choose_keys`. No sequence is longer than `longest`."""
    queries, keys, weights, rotations = inputs
    rows, size = keys.shape
    heads = weights.shape[1]
    shape = {"SIZE": size, "TURNING": rotations.shape[1], "WIDTH": triton.next_power_of_2(size)}
    launch(store_key_kernel, (rows,), keys, rotations, batch.positions, batch.slots, cache, num_warps=1, **shape)

    tables = page_table_starts(batch)
    out = torch.empty(rows, top, dtype=torch.int32, device=keys.device)
    rows_at_once = max(16, _MOST_SCORES // longest // 16 * 16)  # a multiple of 16 keeps each slice aligned
    scores = keys.new_empty(min(rows, rows_at_once), longest)
    for first in range(0, rows, rows_at_once):
        own = slice(first, first + rows_at_once)
        count = len(out[own])
        layout = (batch.positions[own], tables[own], batch.pages)
        launch(
            score_keys_kernel, (count, min(triton.cdiv(longest, _KEYS), triton.cdiv(_ENOUGH_PROGRAMS, count))),
            queries[own], weights[own], rotations, *layout, cache, scores, longest,
            HEADS=heads, HEAD_BLOCK=max(16, triton.next_power_of_2(heads)), PAGE=cache.shape[2], KEYS=_KEYS, TOP=top,
            **shape,
        )  # fmt: skip
        launch(
            pick_keys_kernel, (count,), scores, *layout, out[own], longest,
            PAGE=cache.shape[2], TOP=top, BLOCK=4096, num_warps=16,
        )  # fmt: skip
    return out
