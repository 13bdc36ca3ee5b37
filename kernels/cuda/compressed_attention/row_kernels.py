"""The kernels of `CompressedAttentionOps`. A cache arrives as its rows end to end, with the stride between them.

A program works on one token, and its block sizes come from the model alone, so the kernels are batch-invariant.
"""

import triton
import triton.language as tl

from shoal.kernels.cuda.attention.top_k_selection import find_threshold, pick_block

_LOG2E = tl.constexpr(1.4426950408889634)


@triton.jit
def _page_table(query_starts, page_starts, pages, num_seqs, token):
    """Returns a pointer to the page table of a token's sequence."""
    sequence = 0
    for first in range(1, num_seqs + 1, 256):
        index = first + tl.arange(0, 256)
        sequence += tl.sum((tl.load(query_starts + index, index <= num_seqs, 2**30) <= token).to(tl.int32), 0)
    return pages + tl.load(page_starts + sequence)


@triton.jit
def _entry_rows(table, entry, mask, RATE: tl.constexpr, PAGE: tl.constexpr):
    """Returns the row numbers of a sequence's entries. With a RATE of 1, those are its tokens' rows."""
    last_token = entry * RATE + RATE - 1
    return tl.load(table + last_token // PAGE, mask, 0) * ((PAGE + RATE - 1) // RATE) + last_token % PAGE // RATE


@triton.jit
def _normalize(x, eps, SIZE: tl.constexpr):
    """Returns the RMS norm of each row of `x`, which is padded with zeros beyond SIZE."""
    return x * tl.rsqrt(tl.sum(x * x, 1) / SIZE + eps)[:, None]


@triton.jit
def _rotate(x, rotations, position, SIZE: tl.constexpr, ROPE: tl.constexpr, DIRECTION: tl.constexpr = 1):
    """Applies RoPE to the last ROPE of the SIZE channels in each row of `x`. A DIRECTION of -1 undoes it."""
    pair = tl.arange(0, x.shape[1] // 2)[None, :] - (SIZE - ROPE) // 2
    rotates = (pair >= 0) & (pair < ROPE // 2)
    angles = rotations + position.to(tl.int64) * ROPE + pair
    cos = tl.load(angles, rotates, 1.0)
    sin = tl.load(angles + ROPE // 2, rotates, 0.0) * DIRECTION
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    return tl.reshape(tl.join(even * cos - odd * sin, odd * cos + even * sin), x.shape)


@triton.jit
def rotate_queries_kernel(
    q, rotations, positions, out, eps,
    HEADS: tl.constexpr, HEAD_BLOCK: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, ROPE: tl.constexpr,
):  # fmt: skip
    """Rotates HEAD_BLOCK heads of one token, after normalizing them if there is an `eps`."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    d = tl.arange(0, WIDTH)[None, :]
    offsets = (token * HEADS + head) * SIZE + d
    mask = (head < HEADS) & (d < SIZE)
    x = tl.load(q + offsets, mask, 0.0)
    if eps is not None:
        x = _normalize(x, eps, SIZE)
    tl.store(out + offsets, _rotate(x, rotations, tl.load(positions + token), SIZE, ROPE), mask)


@triton.jit
def store_tokens_kernel(
    kv, norm, eps, rotations, compressor_inputs, positions, slots, token_rows, stride,
    INPUTS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, ROPE: tl.constexpr,
):  # fmt: skip
    """Writes one token's row, unless its slot is -1."""
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    if slot >= 0:
        d = tl.arange(0, WIDTH)[None, :]
        target = token_rows + slot * stride
        key = _normalize(tl.load(kv + token * SIZE + d, d < SIZE, 0.0), eps, SIZE) * tl.load(norm + d, d < SIZE, 0.0)
        tl.store(target + d, _rotate(key, rotations, tl.load(positions + token), SIZE, ROPE), d < SIZE)
        for first in tl.static_range(0, INPUTS, WIDTH):
            column = first + d
            inputs = tl.load(compressor_inputs + token * INPUTS + column, column < INPUTS)
            tl.store(target + SIZE + column, inputs, column < INPUTS)


@triton.jit(do_not_specialize=["num_seqs"])
def compress_tokens_kernel(
    token_rows, token_stride, query_starts, page_starts, pages, num_seqs, bias, norm, eps, rotations,
    positions, slots, entry_rows, entry_stride,
    RATE: tl.constexpr, OVERLAPS: tl.constexpr, PAGE: tl.constexpr, TOKENS: tl.constexpr,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, ROPE: tl.constexpr,
):  # fmt: skip
    """Writes the entry that one token completes, if any. The softmax goes over TOKENS tokens at a time."""
    token = tl.program_id(0)
    slot = tl.load(slots + token).to(tl.int64)
    stop = tl.load(positions + token) + 1
    d = tl.arange(0, WIDTH)[None, :]
    target = entry_rows + (slot // PAGE * ((PAGE + RATE - 1) // RATE) + slot % PAGE // RATE) * entry_stride + d
    if (slot >= 0) & (stop % PAGE == 0) & (stop % RATE > (PAGE - 1) % RATE):
        tl.store(target, 0.0, d < SIZE)
    if (slot >= 0) & (stop % RATE == 0):
        VALUES: tl.constexpr = SIZE * (1 + OVERLAPS)  # of a token; as many logits follow them
        table = _page_table(query_starts, page_starts, pages, num_seqs, token)
        top = tl.full((1, WIDTH), -1e30, tl.float32)
        total = tl.zeros((1, WIDTH), tl.float32)
        entry = tl.zeros((1, WIDTH), tl.float32)
        for first in range(tl.maximum(stop - RATE * (1 + OVERLAPS), 0), stop, TOKENS):
            position = first + tl.arange(0, TOKENS)[:, None]
            seen = position < stop
            channel = tl.where(position < stop - RATE, 0, VALUES - SIZE) + d
            source = token_rows + _entry_rows(table, position, seen, 1, PAGE).to(tl.int64) * token_stride + channel
            mask = seen & (d < SIZE)
            logits = tl.load(source + VALUES, mask, 0.0).to(tl.float32)
            logits += tl.load(bias + position % RATE * VALUES + channel, mask, 0.0)
            logits = tl.where(seen, logits, -float("inf"))
            new_top = tl.maximum(top, tl.max(logits, 0)[None, :])
            weights = tl.exp(logits - new_top)
            shrink = tl.exp(top - new_top)
            total = total * shrink + tl.sum(weights, 0)[None, :]
            entry = entry * shrink + tl.sum(weights * tl.load(source, mask, 0.0).to(tl.float32), 0)[None, :]
            top = new_top
        entry = _normalize(entry / total, eps, SIZE) * tl.load(norm + d, d < SIZE, 0.0)
        tl.store(target, _rotate(entry, rotations, stop - RATE, SIZE, ROPE), d < SIZE)


@triton.jit(do_not_specialize=["first_token", "num_seqs", "length"])
def score_entries_kernel(
    queries, weights, entry_rows, stride, first_token, positions, query_starts, page_starts, pages, num_seqs,
    scores, length,
    RATE: tl.constexpr, PAGE: tl.constexpr, TOP: tl.constexpr, KEYS: tl.constexpr,
    HEADS: tl.constexpr, HEAD_BLOCK: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Scores this program's share of one token's entries. `scores` is float32 [tokens from `first_token`, length]."""
    token = first_token + tl.program_id(0).to(tl.int64)
    count = (tl.load(positions + token) + 1) // RATE
    if (count > TOP) & (tl.program_id(1) * KEYS < count):  # up to TOP, all entries are picked unscored
        head = tl.arange(0, HEAD_BLOCK)[:, None]
        d = tl.arange(0, WIDTH)[None, :]
        q = tl.load(queries + (token * HEADS + head) * SIZE + d, (head < HEADS) & (d < SIZE), 0.0)
        weight = tl.load(weights + token * HEADS + head, head < HEADS, 0.0)
        table = _page_table(query_starts, page_starts, pages, num_seqs, token)
        for first in range(tl.program_id(1) * KEYS, count, tl.num_programs(1) * KEYS):
            entry = first + tl.arange(0, KEYS)
            seen = entry < count
            rows = _entry_rows(table, entry, seen, RATE, PAGE).to(tl.int64)
            keys = tl.load(entry_rows + rows[:, None] * stride + d, seen[:, None] & (d < SIZE), 0.0)
            products = tl.dot(q, tl.trans(keys), input_precision="ieee")
            score = tl.sum(tl.where(products < 0, 0.0, products) * weight, 0)
            tl.store(scores + tl.program_id(0).to(tl.int64) * length + entry, score, seen)


@triton.jit(do_not_specialize=["first_token", "num_seqs", "length"])
def pick_entries_kernel(
    out, first_token, positions, query_starts, page_starts, pages, num_seqs, scores, length,
    RATE: tl.constexpr, PAGE: tl.constexpr, TOP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Writes the row numbers of one token's TOP best entries in order of position, padded with -1."""
    token = first_token + tl.program_id(0).to(tl.int64)
    count = (tl.load(positions + token) + 1) // RATE
    table = _page_table(query_starts, page_starts, pages, num_seqs, token)
    if count <= TOP:
        for first in range(0, TOP, BLOCK):
            entry = first + tl.arange(0, BLOCK)
            rows = _entry_rows(table, entry, entry < count, RATE, PAGE)
            tl.store(out + token * TOP + entry, tl.where(entry < count, rows, -1), entry < TOP)
    else:
        token_scores = scores + tl.program_id(0).to(tl.int64) * length
        threshold, num_ties = find_threshold(token_scores, count, TOP, BLOCK)
        num_picked = 0
        for first in range(0, count, BLOCK):
            entry = first + tl.arange(0, BLOCK)
            picked, place, num_ties, num_picked = pick_block(
                token_scores, entry, count, threshold, num_ties, num_picked
            )
            tl.store(out + token * TOP + place, _entry_rows(table, entry, picked, RATE, PAGE), picked)


@triton.jit
def _fold_keys(q, cache, stride, rows, seen, top, total, out, SIZE: tl.constexpr):
    """Adds one block of a cache's `rows` to a running softmax, whose scores are in base 2."""
    d = tl.arange(0, q.shape[1])[None, :]
    keys = tl.load(cache + rows.to(tl.int64)[:, None] * stride + d, seen[:, None] & (d < SIZE), 0.0)
    scores = tl.dot(q, tl.trans(keys), input_precision="ieee") * (_LOG2E * SIZE**-0.5)
    scores = tl.where(seen[None, :], scores, -float("inf"))
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights = tl.exp2(scores - new_top[:, None])
    shrink = tl.exp2(top - new_top)
    out = tl.dot(weights.to(keys.dtype), keys, out * shrink[:, None], input_precision="ieee")
    return new_top, total * shrink + tl.sum(weights, 1), out


@triton.jit(do_not_specialize=["num_seqs"])
def compressed_attention_kernel(
    queries, sinks, rotations, positions, query_starts, pages, num_seqs, token_rows, token_stride, token_page_starts,
    window, entry_rows, entry_stride, page_starts, chosen, out,
    RATE: tl.constexpr, TOP: tl.constexpr, PAGE: tl.constexpr, KEYS: tl.constexpr,
    HEADS: tl.constexpr, HEAD_BLOCK: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, ROPE: tl.constexpr,
):  # fmt: skip
    """Attends with HEAD_BLOCK heads of one token: to the sinks, the window and the entries, in that order."""
    token = tl.program_id(0).to(tl.int64)
    stop = tl.load(positions + token) + 1
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)
    d = tl.arange(0, WIDTH)[None, :]
    offsets = (token * HEADS + head[:, None]) * SIZE + d
    mask = (head[:, None] < HEADS) & (d < SIZE)
    q = tl.load(queries + offsets, mask, 0.0)
    top = tl.load(sinks + head, head < HEADS, 0.0) * _LOG2E
    total = tl.full((HEAD_BLOCK,), 1.0, tl.float32)
    result = tl.zeros((HEAD_BLOCK, WIDTH), tl.float32)

    table = _page_table(query_starts, token_page_starts, pages, num_seqs, token)
    for first in range(tl.maximum(stop - window, 0), stop, KEYS):
        position = first + tl.arange(0, KEYS)
        rows = _entry_rows(table, position, position < stop, 1, PAGE)
        top, total, result = _fold_keys(q, token_rows, token_stride, rows, position < stop, top, total, result, SIZE)

    if entry_rows is not None:
        count = stop // RATE
        if chosen is not None:
            count = tl.minimum(count, TOP)
        else:
            table = _page_table(query_starts, page_starts, pages, num_seqs, token)
        for first in range(0, count, KEYS):
            entry = first + tl.arange(0, KEYS)
            if chosen is not None:
                rows = tl.load(chosen + token * TOP + entry, entry < count, 0)
            else:
                rows = _entry_rows(table, entry, entry < count, RATE, PAGE)
            top, total, result = _fold_keys(q, entry_rows, entry_stride, rows, entry < count, top, total, result, SIZE)
    tl.store(out + offsets, _rotate(result / total[:, None], rotations, stop - 1, SIZE, ROPE, -1), mask)
