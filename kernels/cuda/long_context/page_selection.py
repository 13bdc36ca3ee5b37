"""Triton kernels that summarize KV pages and select the pages for sparse attention, and one that reads KV for Blend.

`PageSelector` describes the summaries and the scoring rules. These kernels assume pages of 16 tokens.
"""

import triton
import triton.language as tl

from shoal.kernels.cuda.attention.kv_quantization import locate_quantized_kv, widen_codes
from shoal.kernels.cuda.attention.paged_kernels import count_sparse_rows_before
from shoal.kernels.cuda.attention.top_k_selection import find_threshold, pick_block
from shoal.kernels.interface import page_selector

# The summary kinds and scoring rules, as `PageSelector.kernel_ids` numbers them. 0 is "all", and "best".
LOUDEST = tl.constexpr(1)
CALIBRATED = tl.constexpr(2)
SIGNS = tl.constexpr(3)
STANDARD = tl.constexpr(1)
MASS = tl.constexpr(2)

SINKS = tl.constexpr(page_selector.NUM_SINK_PAGES)
RECENT = tl.constexpr(page_selector.NUM_RECENT_PAGES)
BITS = tl.constexpr(page_selector.SIGN_BITS)
HEADER = tl.constexpr(page_selector.SUMMARY_HEADER_BYTES)


@triton.jit
def _load_kv_rows(
    cache,
    page,
    head,
    index,
    inside,
    d,
    KV: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    KV_QUANT: tl.constexpr,
):
    """Loads keys or values as float32 [rows, channels]. `index` counts a page's keys and then its values."""
    if KV_QUANT:
        scales, starts = locate_quantized_kv(cache, page, head, index, KV, SIZE, PAGE)
        codes = tl.load(starts[:, None] + d[None, :], inside[:, None] & (d < SIZE)[None, :], 0)
        return widen_codes(codes, KV_QUANT, False).to(tl.float32) * tl.load(scales, inside, 0.0)[:, None]
    else:  # noqa: RET505, since Triton would compile the rest too
        at = cache + ((page * 2 * PAGE + index) * KV + head) * SIZE
        return tl.load(at[:, None] + d[None, :], inside[:, None] & (d < SIZE)[None, :], 0.0).to(tl.float32)


@triton.jit
def _signs(x, planes, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """Returns the signs of the products of `x` [16, WIDTH] with the planes, packed as int32 [16, BITS / 32]."""
    d = tl.arange(0, WIDTH)[:, None]
    words = tl.arange(0, BITS // 32)[None, :]
    out = tl.zeros((16, BITS // 32), tl.int32)
    for word in range(BITS // 32):
        bit = tl.arange(0, 32)[None, :]
        plane_block = tl.load(planes + (word * 32 + bit) * SIZE + d, d < SIZE, 0.0)
        above = (tl.dot(x, plane_block, input_precision="ieee") > 0).to(tl.int32)
        out = tl.where(words == word, tl.sum(above << bit, 1)[:, None], out)
    return out


@triton.jit(do_not_specialize=["pool"])
def summarize_pages_kernel(
    cache, page_list, summaries, summary_params, pool,
    KV: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, KV_QUANT: tl.constexpr, WIDTH: tl.constexpr,
    SUMMARY: tl.constexpr, UNITS: tl.constexpr, CHANNELS: tl.constexpr, START: tl.constexpr, BYTES: tl.constexpr,
):  # fmt: skip
    """Summarizes one KV head's keys in this program's share of `page_list`, which is a count and then the pages."""
    head = tl.program_id(1)
    token = tl.arange(0, PAGE)
    d = tl.arange(0, WIDTH)
    for index in range(tl.program_id(0), tl.load(page_list), tl.num_programs(0)):
        page = tl.load(page_list + 1 + index).to(tl.int64)
        out = summaries + (head.to(tl.int64) * pool + page) * BYTES
        keys = _load_kv_rows(cache, page + 0 * token, head, token, token >= 0, d, KV, SIZE, PAGE, KV_QUANT)
        if SUMMARY == SIGNS:
            words = (out + HEADER).to(tl.pointer_type(tl.int32)) + token[:, None] * (BITS // 32)
            tl.store(words + tl.arange(0, BITS // 32)[None, :], _signs(keys, summary_params, SIZE, WIDTH))
        else:
            kept = d < SIZE
            if SUMMARY == LOUDEST:
                loudness = tl.sum(tl.abs(keys), 0)
                loudness = tl.where(kept, tl.where(loudness == loudness, loudness, float("inf")), -1.0)
                as_column = loudness[:, None]
                as_row = loudness[None, :]
                ahead = (as_row > as_column) | ((as_row == as_column) & (d[None, :] < d[:, None]))
                kept = tl.sum(ahead.to(tl.int32), 1) < CHANNELS
            if SUMMARY == CALIBRATED:
                listed = tl.load(summary_params + head * CHANNELS + d, d < CHANNELS, -1)
                kept = tl.sum((listed[None, :] == d[:, None]).to(tl.int32), 1) > 0
            place = tl.cumsum(kept.to(tl.int32), 0) - 1
            if SUMMARY == LOUDEST:
                tl.store(out + HEADER + place, d.to(tl.uint8), kept)
            units = tl.sum(tl.reshape(keys, (UNITS, PAGE // UNITS, WIDTH)), 1) / (PAGE // UNITS)
            units = tl.where(kept[None, :], units, 0.0)
            peak = tl.maximum(tl.max(tl.abs(units)), 1e-30) + tl.sum(units * 0)  # NaN if any is not finite
            levels = (units * tl.div_rn(tl.full((), 127.0, tl.float32), peak) + 12582912.0) - 12582912.0
            codes = out + START + place[None, :] * UNITS + tl.arange(0, UNITS)[:, None]
            tl.store(codes, levels.to(tl.int8).to(tl.uint8, bitcast=True), kept[None, :])
            tl.store(out.to(tl.pointer_type(tl.float32)), peak / 127.0)


@triton.jit
def save_queries_kernel(queries, query_slots, saved, width, BLOCK: tl.constexpr):
    """Copies BLOCK columns of one token's queries to its query slot, unless that is -1."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    query_slot = tl.load(query_slots + row).to(tl.int64)
    inside = (column < width) & (query_slot >= 0)
    tl.store(saved + query_slot * width + column, tl.load(queries + row * width + column, inside), inside)


@triton.jit
def _count_ones(x):
    """Counts the set bits of each 32-bit number."""
    x = x.to(tl.uint32, bitcast=True)
    x -= (x >> 1) & 0x55555555
    x = (x & 0x33333333) + ((x >> 2) & 0x33333333)
    return ((((x + (x >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def _unit_scores(
    stored, inside, query_scratch, summary_params,
    SIZE: tl.constexpr, SUMMARY: tl.constexpr, UNITS: tl.constexpr, CHANNELS: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr, START: tl.constexpr,
):  # fmt: skip
    """Scores the units of the pages whose summaries are at `stored`, as [pages, UNITS].

    `query_scratch` points at the query's float32 channels, or at its sign bits.
    """
    unit = tl.arange(0, UNITS)[None, :, None]
    if SUMMARY == SIGNS:
        word = tl.arange(0, BITS // 32)[None, None, :]
        words = (stored + HEADER).to(tl.pointer_type(tl.int32))[:, None, None] + unit * (BITS // 32) + word
        query_signs = tl.load(query_scratch.to(tl.pointer_type(tl.int32)) + word)
        return tl.sum(32 - _count_ones(tl.load(words, inside[:, None, None], 0) ^ query_signs), 2).to(tl.float32)
    else:  # noqa: RET505
        c = tl.arange(0, CHANNEL_BLOCK)[None, None, :]
        mask = inside[:, None, None] & (c < CHANNELS)
        picked = c
        if SUMMARY == LOUDEST:
            picked = tl.load(stored[:, None, None] + HEADER + c, mask, 0).to(tl.int32)
        if SUMMARY == CALIBRATED:
            picked = tl.load(summary_params + c, c < CHANNELS, 0)
        codes = tl.load(stored[:, None, None] + START + c * UNITS + unit, mask, 0).to(tl.int8, bitcast=True)
        scales = tl.load(stored.to(tl.pointer_type(tl.float32)), inside, 0.0)
        query = tl.load(query_scratch + picked, (c < CHANNELS) & (picked < SIZE), 0.0)
        return tl.sum(codes.to(tl.float32) * query, 2) * scales[:, None]


@triton.jit(do_not_specialize=["pool", "max_pages", "max_scores"])
def select_pages_kernel(
    source, summaries, summary_params, scratch, lengths, lists, positions, query_slots, tables, pages,
    scale, pool, max_pages, max_scores,
    KV: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, WIDTH: tl.constexpr,
    SUMMARY: tl.constexpr, UNITS: tl.constexpr, CHANNELS: tl.constexpr, START: tl.constexpr, BYTES: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr, RULE: tl.constexpr, REFRESH: tl.constexpr, LAG: tl.constexpr, WINDOW: tl.constexpr,
    SAVED: tl.constexpr, PAGES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Writes the list of selected pages for one token and one KV head, if the token uses sparse attention.

    `source` holds the saved queries if SAVED, and otherwise the step's queries. The program's part of `scratch` holds
    one query, and then `max_scores` scores.
    """
    row = tl.program_id(0)
    head = tl.program_id(1)
    d = tl.arange(0, WIDTH)
    query_slot = tl.load(query_slots + row)
    if query_slot < 0:
        return
    list_index = count_sparse_rows_before(query_slots, row).to(tl.int64) * KV + head
    out = lists + list_index * max_pages
    table = pages + tl.load(tables + row)
    query_scratch = scratch + list_index * (WIDTH + max_scores)
    total = tl.load(positions + row) // PAGE + 1
    length = tl.load(lengths + total)
    scores = query_scratch + WIDTH
    count = total - SINKS - RECENT
    # A short sequence keeps all its pages.
    if length == total:
        for first in range(0, total, BLOCK):
            offsets = first + tl.arange(0, BLOCK)
            tl.store(out + offsets, tl.load(table + offsets, offsets < total), offsets < total)
        return

    index = query_slot % PAGE
    anchor = tl.maximum(index - index % REFRESH - LAG, 0)
    base = summaries + head.to(tl.int64) * pool * BYTES
    latest = query_slot - index + anchor if SAVED else row
    channels = summary_params + head * CHANNELS if SUMMARY == CALIBRATED else summary_params
    for v in range(GROUP if RULE == STANDARD else tl.minimum(anchor + 1, WINDOW)):
        if RULE == STANDARD:
            query = tl.load(source + ((latest.to(tl.int64) * KV + head) * GROUP + v) * SIZE + d, d < SIZE, 0.0)
            query = query.to(tl.float32)
        else:
            query = tl.zeros((WIDTH,), tl.float32)
            heads = source + ((latest - v).to(tl.int64) * KV + head) * GROUP * SIZE
            for g in range(GROUP):
                query += tl.load(heads + g * SIZE + d, d < SIZE, 0.0).to(tl.float32)
            query /= GROUP
        tl.debug_barrier()
        if SUMMARY == SIGNS:
            words = tl.max(_signs(tl.broadcast_to(query[None, :], (16, WIDTH)), summary_params, SIZE, WIDTH), 0)
            tl.store(query_scratch.to(tl.pointer_type(tl.int32)) + tl.arange(0, BITS // 32), words)
        else:
            tl.store(query_scratch + d, query)
        tl.debug_barrier()

        # Sweep 0 gathers statistics, and sweep 1 scores the pages. Under the MASS rule, `centre` and `spread` are the
        # softmax's maximum and sum. Under STANDARD, they are the mean and the sum of squares about it.
        centre = tl.full((), -float("inf") if RULE == MASS else 0.0, tl.float32)
        spread = 0.0
        seen = 0.0
        for sweep in tl.static_range(0 if RULE else 1, 2):
            for first in range(0, count, PAGES):
                candidates = first + tl.arange(0, PAGES)
                inside = candidates < count
                stored = base + tl.load(table + SINKS + candidates, inside, 0).to(tl.int64) * BYTES
                units = _unit_scores(
                    stored, inside, query_scratch, channels, SIZE, SUMMARY, UNITS, CHANNELS, CHANNEL_BLOCK, START
                )
                if RULE == MASS:
                    units = tl.where(inside[:, None], units * scale, -float("inf"))
                    if sweep == 0:
                        top = tl.maximum(centre, tl.max(units))
                        spread = spread * tl.exp2(centre - top) + tl.sum(tl.exp2(units - top))
                        centre = top
                    else:
                        mass = tl.sum(tl.exp2(units - centre), 1) / spread
                        tl.store(
                            scores + candidates, mass + tl.load(scores + candidates, inside & (v > 0), 0.0), inside
                        )
                elif sweep == 0:
                    more = (tl.minimum(count - first, PAGES) * UNITS).to(tl.float32)
                    shift = tl.sum(tl.where(inside[:, None], units - centre, 0.0)) / (seen + more)
                    squares = tl.where(inside[:, None], (units - centre) * (units - centre - shift), 0.0)
                    centre = centre + shift
                    spread = spread + tl.sum(squares)
                    seen = seen + more
                else:
                    best = tl.max(units, 1)
                    if RULE == STANDARD:
                        best = (best - centre) / tl.maximum(tl.sqrt(spread / seen), 1e-15)
                    tl.store(
                        scores + candidates,
                        tl.maximum(best, tl.load(scores + candidates, inside & (v > 0), -float("inf"))),
                        inside,
                    )
    tl.debug_barrier()

    k = length - SINKS - RECENT
    threshold, num_ties = find_threshold(scores, count, k, BLOCK)
    num_picked = 0
    for first in range(0, count, BLOCK):
        candidate = first + tl.arange(0, BLOCK)
        picked, place, num_ties, num_picked = pick_block(scores, candidate, count, threshold, num_ties, num_picked)
        tl.store(out + SINKS + place, tl.load(table + SINKS + candidate, picked, 0), picked)
    # The sink pages and the recent pages are always kept, at the two ends of the list.
    edge = tl.arange(0, 16)
    always = edge < SINKS + RECENT
    late = (edge >= SINKS).to(tl.int32)
    tl.store(out + edge + late * k, tl.load(table + edge + late * count, always), always)


@triton.jit
def read_unrotated_kv_kernel(
    cache, slots, positions, rotations, out,
    KV: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, KV_QUANT: tl.constexpr, WIDTH: tl.constexpr,
    KV_BLOCK: tl.constexpr,
):  # fmt: skip
    """Reads one token's keys and values from the cache, undoes RoPE, and writes them after one query head of zeros."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, KV_BLOCK)
    d = tl.arange(0, WIDTH)
    slot = tl.load(slots + row).to(tl.int64)
    angles = rotations + tl.load(positions + row).to(tl.int64) * SIZE
    page = slot // PAGE
    index = slot % PAGE + 0 * head
    inside = head < KV
    low = d < SIZE // 2
    keys = _load_kv_rows(cache, page, head, index, inside, d, KV, SIZE, PAGE, KV_QUANT)
    partner = tl.where(d < SIZE, (d + SIZE // 2) % SIZE, d)
    partners = _load_kv_rows(cache, page, head, index, inside, partner, KV, SIZE, PAGE, KV_QUANT)
    cos = tl.load(angles + d % (SIZE // 2))[None, :]
    sin = tl.load(angles + SIZE // 2 + d % (SIZE // 2))[None, :]
    keys = (keys * cos + tl.where(low[None, :], partners, -partners) * sin) / (cos * cos + sin * sin)
    first = out + row * (1 + 2 * KV) * SIZE
    mask = inside[:, None] & (d < SIZE)[None, :]
    target = first + (1 + head[:, None]) * SIZE + d[None, :]
    tl.store(first + d, 0.0, d < SIZE)
    tl.store(target, keys, mask)
    tl.store(
        target + KV * SIZE, _load_kv_rows(cache, page, head, PAGE + index, inside, d, KV, SIZE, PAGE, KV_QUANT), mask
    )
