"""Sparse attention's summaries and its choice of pages. `Sieve` has the terms. A page has 16 tokens here."""

import triton
import triton.language as tl

from shoal.kernels.cuda.attention.paged_kernels import count_sparse_rows_before
from shoal.kernels.cuda.attention.top_k_selection import find_threshold, pick_block
from shoal.kernels.cuda.quantization import load_quantized_kv
from shoal.kernels.interface import page_selector

LOUDEST, CALIBRATED, SIGNS = map(tl.constexpr, (1, 2, 3))
STANDARD, MASS = map(tl.constexpr, (1, 2))
FIRST, LATEST, BITS, HEADER = map(
    tl.constexpr,
    (
        page_selector.NUM_SINK_PAGES,
        page_selector.NUM_RECENT_PAGES,
        page_selector.SIGN_BITS,
        page_selector.SUMMARY_HEADER_BYTES,
    ),
)


@triton.jit
def read_stored(
    cache, page, head, nth, inside, d, KV: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, CODED: tl.constexpr
):
    """float32 [rows, channels]. A page has its keys and then its values, among which a row is the `nth`."""
    if CODED:
        return load_quantized_kv(cache + (page * KV + head) * 2 * PAGE * (4 + SIZE), nth, inside, d, SIZE, PAGE, CODED)
    else:  # noqa: RET505, since Triton would compile the rest too
        at = cache + ((page * 2 * PAGE + nth) * KV + head) * SIZE
        return tl.load(at[:, None] + d[None, :], inside[:, None] & (d < SIZE)[None, :], 0.0).to(tl.float32)


@triton.jit
def _signs(x, planes, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """Of [16, WIDTH], as int32 [16, BITS / 32]."""
    d, words, out = (
        tl.arange(0, WIDTH)[:, None],
        tl.arange(0, BITS // 32)[None, :],
        tl.zeros((16, BITS // 32), tl.int32),
    )
    for word in range(BITS // 32):
        bit = tl.arange(0, 32)[None, :]
        own = tl.load(planes + (word * 32 + bit) * SIZE + d, d < SIZE, 0.0)
        above = (tl.dot(x, own, input_precision="ieee") > 0).to(tl.int32)
        out = tl.where(words == word, tl.sum(above << bit, 1)[:, None], out)
    return out


@triton.jit(do_not_specialize=["pool"])
def summarize_pages_kernel(
    cache, roll, summaries, terms, pool,
    KV: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, CODED: tl.constexpr, WIDTH: tl.constexpr,
    PICKS: tl.constexpr, UNITS: tl.constexpr, CHANNELS: tl.constexpr, START: tl.constexpr, BYTES: tl.constexpr,
):  # fmt: skip
    head, token, d = tl.program_id(1), tl.arange(0, PAGE), tl.arange(0, WIDTH)
    for nth in range(tl.program_id(0), tl.load(roll), tl.num_programs(0)):
        page = tl.load(roll + 1 + nth).to(tl.int64)
        out = summaries + (head.to(tl.int64) * pool + page) * BYTES
        keys = read_stored(cache, page + 0 * token, head, token, token >= 0, d, KV, SIZE, PAGE, CODED)
        if PICKS == SIGNS:
            words = (out + HEADER).to(tl.pointer_type(tl.int32)) + token[:, None] * (BITS // 32)
            tl.store(words + tl.arange(0, BITS // 32)[None, :], _signs(keys, terms, SIZE, WIDTH))
        else:
            kept = d < SIZE
            if PICKS == LOUDEST:
                loudness = tl.sum(tl.abs(keys), 0)
                loudness = tl.where(kept, tl.where(loudness == loudness, loudness, float("inf")), -1.0)
                mine, theirs = loudness[:, None], loudness[None, :]
                ahead = (theirs > mine) | ((theirs == mine) & (d[None, :] < d[:, None]))
                kept = tl.sum(ahead.to(tl.int32), 1) < CHANNELS
            if PICKS == CALIBRATED:
                listed = tl.load(terms + head * CHANNELS + d, d < CHANNELS, -1)
                kept = tl.sum((listed[None, :] == d[:, None]).to(tl.int32), 1) > 0
            place = tl.cumsum(kept.to(tl.int32), 0) - 1
            if PICKS == LOUDEST:
                tl.store(out + HEADER + place, d.to(tl.uint8), kept)
            units = tl.sum(tl.reshape(keys, (UNITS, PAGE // UNITS, WIDTH)), 1) / (PAGE // UNITS)
            units = tl.where(kept[None, :], units, 0.0)
            peak = tl.maximum(tl.max(tl.abs(units)), 1e-30) + tl.sum(units * 0)  # NaN if any is not finite
            levels = (units * tl.div_rn(tl.full((), 127.0, tl.float32), peak) + 12582912.0) - 12582912.0
            codes = out + START + place[None, :] * UNITS + tl.arange(0, UNITS)[:, None]
            tl.store(codes, levels.to(tl.int8).to(tl.uint8, bitcast=True), kept[None, :])
            tl.store(out.to(tl.pointer_type(tl.float32)), peak / 127.0)


@triton.jit
def save_queries_kernel(queries, places, notes, width, BLOCK: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    place = tl.load(places + row).to(tl.int64)
    inside = (column < width) & (place >= 0)
    tl.store(notes + place * width + column, tl.load(queries + row * width + column, inside), inside)


@triton.jit
def _ones(x):
    x = x.to(tl.uint32, bitcast=True)
    x -= (x >> 1) & 0x55555555
    x = (x & 0x33333333) + ((x >> 2) & 0x33333333)
    return ((((x + (x >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def _unit_scores(
    stored, inside, voter, terms,
    SIZE: tl.constexpr, PICKS: tl.constexpr, UNITS: tl.constexpr, CHANNELS: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr, START: tl.constexpr,
):  # fmt: skip
    """[pages, UNITS], from their summaries. `voter` points at float32 channels, or at its signs."""
    unit = tl.arange(0, UNITS)[None, :, None]
    if PICKS == SIGNS:
        word = tl.arange(0, BITS // 32)[None, None, :]
        words = (stored + HEADER).to(tl.pointer_type(tl.int32))[:, None, None] + unit * (BITS // 32) + word
        own = tl.load(voter.to(tl.pointer_type(tl.int32)) + word)
        return tl.sum(32 - _ones(tl.load(words, inside[:, None, None], 0) ^ own), 2).to(tl.float32)
    else:  # noqa: RET505
        c = tl.arange(0, CHANNEL_BLOCK)[None, None, :]
        cells, picked = inside[:, None, None] & (c < CHANNELS), c
        if PICKS == LOUDEST:
            picked = tl.load(stored[:, None, None] + HEADER + c, cells, 0).to(tl.int32)
        if PICKS == CALIBRATED:
            picked = tl.load(terms + c, c < CHANNELS, 0)
        codes = tl.load(stored[:, None, None] + START + c * UNITS + unit, cells, 0).to(tl.int8, bitcast=True)
        scales = tl.load(stored.to(tl.pointer_type(tl.float32)), inside, 0.0)
        numbers = tl.load(voter + picked, (c < CHANNELS) & (picked < SIZE), 0.0)
        return tl.sum(codes.to(tl.float32) * numbers, 2) * scales[:, None]


@triton.jit(do_not_specialize=["pool", "longest", "most"])
def select_pages_kernel(
    source, summaries, terms, room, lengths, lists, positions, places, tables, pages, gain, pool, longest, most,
    KV: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, WIDTH: tl.constexpr,
    PICKS: tl.constexpr, UNITS: tl.constexpr, CHANNELS: tl.constexpr, START: tl.constexpr, BYTES: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr, VOTE: tl.constexpr, EVERY: tl.constexpr, LAG: tl.constexpr, WINDOW: tl.constexpr,
    NOTED: tl.constexpr, PAGES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program makes one list. `source` is the notes or the queries. Its `room` has a voter, then `most` scores."""
    row, head, d = tl.program_id(0), tl.program_id(1), tl.arange(0, WIDTH)
    place = tl.load(places + row)
    if place < 0:
        return
    own = count_sparse_rows_before(places, row).to(tl.int64) * KV + head
    out, table, voter = lists + own * longest, pages + tl.load(tables + row), room + own * (WIDTH + most)
    total = tl.load(positions + row) // PAGE + 1
    length, scores, count = tl.load(lengths + total), voter + WIDTH, total - FIRST - LATEST
    if length == total:
        for first in range(0, total, BLOCK):
            every = first + tl.arange(0, BLOCK)
            tl.store(out + every, tl.load(table + every, every < total), every < total)
        return

    index = place % PAGE
    anchor = tl.maximum(index - index % EVERY - LAG, 0)
    base, latest = summaries + head.to(tl.int64) * pool * BYTES, place - index + anchor if NOTED else row
    channels = terms + head * CHANNELS if PICKS == CALIBRATED else terms
    for v in range(GROUP if VOTE == STANDARD else tl.minimum(anchor + 1, WINDOW)):
        if VOTE == STANDARD:
            query = tl.load(source + ((latest.to(tl.int64) * KV + head) * GROUP + v) * SIZE + d, d < SIZE, 0.0)
            query = query.to(tl.float32)
        else:
            query, heads = (
                tl.zeros((WIDTH,), tl.float32),
                source + ((latest - v).to(tl.int64) * KV + head) * GROUP * SIZE,
            )
            for g in range(GROUP):
                query += tl.load(heads + g * SIZE + d, d < SIZE, 0.0).to(tl.float32)
            query /= GROUP
        tl.debug_barrier()
        if PICKS == SIGNS:
            words = tl.max(_signs(tl.broadcast_to(query[None, :], (16, WIDTH)), terms, SIZE, WIDTH), 0)
            tl.store(voter.to(tl.pointer_type(tl.int32)) + tl.arange(0, BITS // 32), words)
        else:
            tl.store(voter + d, query)
        tl.debug_barrier()

        # A softmax has a top and a sum; the standard vote, a mean and a sum of squares about it.
        centre, spread, seen = tl.full((), -float("inf") if VOTE == MASS else 0.0, tl.float32), 0.0, 0.0
        for turn in tl.static_range(0 if VOTE else 1, 2):
            for first in range(0, count, PAGES):
                at = first + tl.arange(0, PAGES)
                inside = at < count
                stored = base + tl.load(table + FIRST + at, inside, 0).to(tl.int64) * BYTES
                units = _unit_scores(
                    stored, inside, voter, channels, SIZE, PICKS, UNITS, CHANNELS, CHANNEL_BLOCK, START
                )
                if VOTE == MASS:
                    units = tl.where(inside[:, None], units * gain, -float("inf"))
                    if turn == 0:
                        top = tl.maximum(centre, tl.max(units))
                        centre, spread = top, spread * tl.exp2(centre - top) + tl.sum(tl.exp2(units - top))
                    else:
                        mass = tl.sum(tl.exp2(units - centre), 1) / spread
                        tl.store(scores + at, mass + tl.load(scores + at, inside & (v > 0), 0.0), inside)
                elif turn == 0:
                    more = (tl.minimum(count - first, PAGES) * UNITS).to(tl.float32)
                    shift = tl.sum(tl.where(inside[:, None], units - centre, 0.0)) / (seen + more)
                    squares = tl.where(inside[:, None], (units - centre) * (units - centre - shift), 0.0)
                    centre, spread, seen = centre + shift, spread + tl.sum(squares), seen + more
                else:
                    best = tl.max(units, 1)
                    if VOTE == STANDARD:
                        best = (best - centre) / tl.maximum(tl.sqrt(spread / seen), 1e-15)
                    tl.store(
                        scores + at, tl.maximum(best, tl.load(scores + at, inside & (v > 0), -float("inf"))), inside
                    )
    tl.debug_barrier()

    wanted = length - FIRST - LATEST
    threshold, equals = find_threshold(scores, count, wanted, BLOCK)
    taken = 0
    for first in range(0, count, BLOCK):
        candidate = first + tl.arange(0, BLOCK)
        picked, spot, equals, taken = pick_block(scores, candidate, count, threshold, equals, taken)
        tl.store(out + FIRST + spot, tl.load(table + FIRST + candidate, picked, 0), picked)
    edge = tl.arange(0, 16)
    always, late = edge < FIRST + LATEST, (edge >= FIRST).to(tl.int32)
    tl.store(out + edge + late * wanted, tl.load(table + edge + late * count, always), always)


@triton.jit
def read_unrotated_kv_kernel(
    cache, slots, positions, rotations, out,
    KV: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, CODED: tl.constexpr, WIDTH: tl.constexpr,
    KV_BLOCK: tl.constexpr,
):  # fmt: skip
    row, head, d = tl.program_id(0).to(tl.int64), tl.arange(0, KV_BLOCK), tl.arange(0, WIDTH)
    slot, angles = tl.load(slots + row).to(tl.int64), rotations + tl.load(positions + row).to(tl.int64) * SIZE
    page, nth, inside, low = slot // PAGE, slot % PAGE + 0 * head, head < KV, d < SIZE // 2
    keys = read_stored(cache, page, head, nth, inside, d, KV, SIZE, PAGE, CODED)
    partner = tl.where(d < SIZE, (d + SIZE // 2) % SIZE, d)
    others = read_stored(cache, page, head, nth, inside, partner, KV, SIZE, PAGE, CODED)
    cos, sin = tl.load(angles + d % (SIZE // 2))[None, :], tl.load(angles + SIZE // 2 + d % (SIZE // 2))[None, :]
    keys = (keys * cos + tl.where(low[None, :], others, -others) * sin) / (cos * cos + sin * sin)
    first, cells = out + row * (1 + 2 * KV) * SIZE, inside[:, None] & (d < SIZE)[None, :]
    at = first + (1 + head[:, None]) * SIZE + d[None, :]
    tl.store(first + d, 0.0, d < SIZE)
    tl.store(at, keys, cells)
    tl.store(at + KV * SIZE, read_stored(cache, page, head, PAGE + nth, inside, d, KV, SIZE, PAGE, CODED), cells)
