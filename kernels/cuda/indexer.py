"""DeepSeek's indexer. A kernel ranks every key for each row, and torch takes the best."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.batch import Batch
from shoal.kernels.cuda.launch import Launch

_KEYS = 64  # that one program ranks
_MOST_RANKS = 32 << 20  # at a time
_LAST = tl.constexpr(2**31 - 1)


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
def rank_kernel(
    queries, weights, rotations, positions, tables, pages, cache, ranks, length,
    HEADS: tl.constexpr, HEAD_BLOCK: tl.constexpr, PAGE: tl.constexpr, KEYS: tl.constexpr,
    SIZE: tl.constexpr, TURNING: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """A rank is a score's bits, in an order that is the scores', and then what puts the earlier key first."""
    row, key = tl.program_id(0).to(tl.int64), tl.program_id(1) * KEYS + tl.arange(0, KEYS)
    position, heads, d = tl.load(positions + row), tl.arange(0, HEAD_BLOCK), tl.arange(0, WIDTH)[:, None]
    ordered = tl.full((KEYS,), -_LAST, tl.int32)
    if tl.program_id(1) * KEYS <= position:
        q = _turned(
            queries + row * HEADS * SIZE,
            rotations + position.to(tl.int64) * TURNING,
            heads,
            HEADS,
            SIZE,
            TURNING,
            WIDTH,
        )
        page = tl.load(pages + tl.load(tables + row) + key // PAGE, mask=key <= position, other=0).to(tl.int64)
        k = tl.load(
            cache + (page * PAGE + key % PAGE)[None, :] * SIZE + d, (key <= position)[None, :] & (d < SIZE), 0.0
        )
        products = tl.dot(q.to(k.dtype), k, input_precision="ieee")
        weight = tl.load(weights + row * HEADS + heads, mask=heads < HEADS, other=0.0)
        scores = tl.sum(tl.where(products < 0, 0.0, products) * weight[:, None], 0)
        bits = tl.where(scores == scores, scores, float("inf")).to(tl.int32, bitcast=True)
        ordered = tl.where(key <= position, tl.where(bits < 0, -(bits & _LAST), bits), -_LAST)
    tl.store(ranks + row * length + key, ordered.to(tl.int64) * (_LAST + 1) + (_LAST - key), mask=key < length)


def table_starts(batch: Batch[Tensor]) -> Tensor:
    """For each row, where its sequence's table begins in `batch.pages`."""
    rows = torch.arange(len(batch.positions), dtype=torch.int32, device=batch.positions.device)
    return batch.page_starts[torch.searchsorted(batch.query_starts, rows, right=True) - 1]


def choose_keys(
    launch: Launch, inputs: tuple[Tensor, ...], cache: Tensor, batch: Batch[Tensor], top: int, longest: int
) -> Tensor:
    """No sequence is longer than `longest`."""
    (queries, keys, weights, rotations), page_size, length = inputs, cache.shape[2], max(longest, top)
    shape = {"SIZE": keys.shape[1], "TURNING": rotations.shape[1], "WIDTH": triton.next_power_of_2(keys.shape[1])}
    launch(store_key_kernel, (len(keys),), keys, rotations, batch.positions, batch.slots, cache, num_warps=1, **shape)
    tables, best = table_starts(batch), []
    for first in range(0, len(keys), count := max(16, _MOST_RANKS // length // 16 * 16)):
        own = slice(first, first + count)
        ranks = keys.new_empty(len(keys[own]), length, dtype=torch.int64)
        launch(
            rank_kernel, (len(ranks), triton.cdiv(length, _KEYS)),
            queries[own], weights[own], rotations, batch.positions[own], tables[own], batch.pages, cache, ranks, length,
            HEADS=weights.shape[1], HEAD_BLOCK=max(16, triton.next_power_of_2(weights.shape[1])), PAGE=page_size,
            KEYS=_KEYS, **shape,
        )  # fmt: skip
        best.append(ranks.topk(top, sorted=False).indices.sort().values)
    seen = (chosen := torch.cat(best)) <= batch.positions[:, None]
    slots = batch.pages[tables[:, None] + chosen * seen // page_size] * page_size + chosen % page_size
    return torch.where(seen, slots, -1).int()
