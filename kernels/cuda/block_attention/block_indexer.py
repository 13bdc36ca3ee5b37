"""The indexer's kernels: they store index keys, score each token's candidate blocks, and pick the best.

A score is one product of fixed shape, summed over the heads in order, so it does not depend on the other tokens.
"""

import triton
import triton.language as tl

from shoal.kernels.cuda.attention.top_k_selection import find_threshold, pick_block


@triton.jit
def count_candidates(position, BLOCK_SIZE: tl.constexpr, LOCAL_KEYS: tl.constexpr):
    """Returns `BlockSelection.num_candidates`."""
    return tl.maximum(position + 1 - LOCAL_KEYS, 0) // BLOCK_SIZE


@triton.jit
def _rope_partners(d, ROPE: tl.constexpr):
    """Returns the channel that RoPE pairs with each of `d`. A channel that does not rotate is its own partner."""
    return tl.where(d < ROPE, (d + ROPE // 2) % ROPE, d)


@triton.jit
def _normalize_and_rotate(x, partner, d, norm, eps, cosines, sines, SIZE: tl.constexpr, ROPE: tl.constexpr):
    """Applies an RMS norm and RoPE to one head `x`. `partner` is the same head in the order of `_rope_partners`."""
    scale = tl.rsqrt(tl.sum(x * x, 0) / SIZE + eps)
    x = x * scale * tl.load(norm + d, d < SIZE, 0.0)
    partner = partner * scale * tl.load(norm + _rope_partners(d, ROPE), d < SIZE, 0.0)
    cos = tl.load(cosines + d % (ROPE // 2), d < ROPE, 1.0).to(tl.float32)
    sin = tl.load(sines + d % (ROPE // 2), d < ROPE, 0.0).to(tl.float32)
    return x * cos + tl.where(d < ROPE // 2, -partner, partner) * sin


@triton.jit
def store_index_keys_kernel(
    qk, rotations, positions, slots, q_norm, k_norm, cache, queries, eps,
    HEADS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, ROPE: tl.constexpr, TABLE_WIDTH: tl.constexpr,
    ROW: tl.constexpr, POOLS: tl.constexpr,
):  # fmt: skip
    """Writes one index query of one token. The program after the last head stores the token's row of the cache."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    d = tl.arange(0, WIDTH)
    dtype = cache.dtype.element_ty
    source = qk + (row * (HEADS + 1) + head) * SIZE
    x = tl.load(source + d, d < SIZE, 0.0)
    partner = tl.load(source + _rope_partners(d, ROPE), d < SIZE, 0.0)
    cosines = rotations + tl.load(positions + row).to(tl.int64) * TABLE_WIDTH
    sines = cosines + TABLE_WIDTH // 2
    slot = tl.load(slots + row).to(tl.int64)
    if head < HEADS:
        query = _normalize_and_rotate(x, partner, d, q_norm, eps, cosines, sines, SIZE, ROPE)
        tl.store(queries + (row * HEADS + head) * SIZE + d, query.to(dtype), d < SIZE)
    elif slot >= 0:
        if POOLS:
            angles = tl.load(cosines + d // (ROPE // 2) * (TABLE_WIDTH // 2) + d % (ROPE // 2), d < ROPE)
            tl.store(cache + slot * ROW + SIZE + d, angles.to(dtype), d < ROPE)
            key = x
        else:
            key = _normalize_and_rotate(x, partner, d, k_norm, eps, cosines, sines, SIZE, ROPE)
        tl.store(cache + slot * ROW + d, key.to(dtype), d < SIZE)


@triton.jit
def pool_index_keys_kernel(
    slots, k_norm, cache, eps,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, ROPE: tl.constexpr, ROW: tl.constexpr, BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    """Replaces the stored key of one token with its block's, if the token completes the block."""
    slot = tl.load(slots + tl.program_id(0)).to(tl.int64)
    if (slot >= 0) & ((slot + 1) % BLOCK_SIZE == 0):
        d = tl.arange(0, WIDTH)
        first = cache + (slot + 1 - BLOCK_SIZE) * ROW
        mean = tl.zeros((WIDTH,), tl.float32)
        partner = tl.zeros((WIDTH,), tl.float32)
        for member in tl.static_range(BLOCK_SIZE):
            stored = first + member * ROW
            mean += tl.load(stored + d, d < SIZE, 0.0).to(tl.float32) / BLOCK_SIZE
            partner += tl.load(stored + _rope_partners(d, ROPE), d < SIZE, 0.0).to(tl.float32) / BLOCK_SIZE
        key = _normalize_and_rotate(mean, partner, d, k_norm, eps, first + SIZE, first + SIZE + ROPE // 2, SIZE, ROPE)
        tl.debug_barrier()  # every thread has read the row that is replaced
        tl.store(cache + slot * ROW + d, key.to(cache.dtype.element_ty), d < SIZE)


@triton.jit(do_not_specialize=["max_blocks"])
def score_blocks_kernel(
    queries, positions, tables, pages, cache, scores, max_blocks,
    HEADS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, ROW: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, TOP: tl.constexpr, LOCAL_KEYS: tl.constexpr, POOLS: tl.constexpr,
    TOKENS: tl.constexpr, BLOCKS: tl.constexpr, KEYS_PER_BLOCK: tl.constexpr,
):  # fmt: skip
    """Scores this program's share of the blocks, BLOCKS at a time. `scores` is float32 [tokens, lists, max_blocks].

    There is a program for each token, but the first token of a sequence within each run of TOKENS does the work of
    the others, so that a prompt's tokens read the keys together. KEYS_PER_BLOCK is padded to a power of two.
    """
    leader = tl.program_id(0)
    table_start = tl.load(tables + leader)
    if (leader % TOKENS == 0) | (tl.load(tables + tl.maximum(leader - 1, 0)) != table_start):
        row = (leader // TOKENS * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)
        live = tl.load(tables + row, row < tl.num_programs(0), -1) == table_start
        counts = count_candidates(tl.load(positions + row, live, 0), BLOCK_SIZE, LOCAL_KEYS)
        counts = tl.where(counts > TOP, counts, 0)  # up to TOP, all blocks are picked unscored
        stop = tl.max(counts, 0)
        d = tl.arange(0, WIDTH)
        n = tl.arange(0, BLOCKS * KEYS_PER_BLOCK)
        # A block is read from its last row, which holds a pooled key. Padding repeats the first, and changes no max.
        offset = tl.maximum(BLOCK_SIZE - 1 - n % KEYS_PER_BLOCK, 0)
        for first in range(tl.program_id(1) * BLOCKS, stop, tl.num_programs(1) * BLOCKS):
            key = tl.minimum(first + n // KEYS_PER_BLOCK, stop - 1) * BLOCK_SIZE + offset
            slot = tl.load(pages + table_start + key // PAGE).to(tl.int64) * PAGE + key % PAGE
            k = tl.load(cache + slot[None, :] * ROW + d[:, None], d[:, None] < SIZE, 0.0)
            block = first + tl.arange(0, BLOCKS)[None, :]
            is_candidate = block < counts[:, None]
            total = tl.zeros((TOKENS, BLOCKS), tl.float32)
            for head in range(HEADS):
                q_starts = queries + (row * HEADS + head)[:, None] * SIZE
                q = tl.load(q_starts + d[None, :], live[:, None] & (d[None, :] < SIZE), 0.0)
                products = tl.dot(q, k, input_precision="ieee")
                if POOLS:
                    total += tl.where(products < 0, 0.0, products)
                else:
                    best = tl.max(tl.reshape(products, (TOKENS, BLOCKS, KEYS_PER_BLOCK)), 2)
                    tl.store(scores + (row * HEADS + head)[:, None] * max_blocks + block, best, is_candidate)
            if POOLS:
                tl.store(scores + row[:, None] * max_blocks + block, total, is_candidate)


@triton.jit(do_not_specialize=["max_blocks"])
def pick_blocks_kernel(
    scores, positions, out, max_blocks,
    BLOCK_SIZE: tl.constexpr, TOP: tl.constexpr, LOCAL_KEYS: tl.constexpr, STRIDE: tl.constexpr,
):  # fmt: skip
    """Writes one list of one token: its TOP best blocks in ascending order, padded with -1."""
    line = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    count = count_candidates(tl.load(positions + tl.program_id(0)), BLOCK_SIZE, LOCAL_KEYS)
    if count <= TOP:
        for first in range(0, TOP, STRIDE):
            block = first + tl.arange(0, STRIDE)
            tl.store(out + line * TOP + block, tl.where(block < count, block, -1), block < TOP)
    else:
        line_scores = scores + line * max_blocks
        threshold, num_ties = find_threshold(line_scores, count, TOP, STRIDE)
        num_picked = 0
        for first in range(0, count, STRIDE):
            block = first + tl.arange(0, STRIDE)
            picked, place, num_ties, num_picked = pick_block(line_scores, block, count, threshold, num_ties, num_picked)
            tl.store(out + line * TOP + place, block, picked)
