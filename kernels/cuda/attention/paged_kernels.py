"""The Triton kernels for paged attention: one for prefill and decode alike, and one that folds decode's splits.

Keys are cut at multiples of SPLIT. Each split yields its own (max, sum, output), and splits are folded from left to
right: by the program that computed them in a tile job, or by `fold_kernel` after split jobs. `attention_jobs.py`
describes both kinds. The bits are the same either way, for any tile height, warps and stages. Only SPLIT and KEYS must
not vary.
"""

import triton
import triton.language as tl

from shoal.kernels.cuda.activations import tanh
from shoal.kernels.cuda.attention import job_planner
from shoal.kernels.cuda.quantization import load_quantized_kv
from shoal.kernels.cuda.runtime.pdl import pdl_prologue

SPLIT = tl.constexpr(job_planner.KEYS_PER_SPLIT)
PARTIAL_EXTRA = 4  # numbers in a partial result beyond its output: the max, the sum, and two for alignment
_EXTRA = tl.constexpr(PARTIAL_EXTRA)
_SPLITS_AT_ONCE = tl.constexpr(8)  # that `fold_kernel` loads before it waits for any


@triton.jit
def _fold_scales(top, next_top):
    """Returns the max of two parts, and what each must be scaled by. Scores are in base 2."""
    new_top = tl.maximum(top, next_top)
    anchor = tl.where(new_top == -float("inf"), 0.0, new_top)
    return new_top, tl.exp2(top - anchor), tl.exp2(next_top - anchor)


@triton.jit
def _sink_weight(sink, top):
    """Returns what a sink adds to the sum."""
    return tl.exp2(tl.minimum(sink * 1.4426950408889634 - top, 120.0))


@triton.jit
def count_sparse_rows_before(places, row):
    """Returns how many listed rows come before this one."""
    line = 0
    for first in range(0, row, 256):
        before = first + tl.arange(0, 256)
        line += tl.sum((tl.load(places + before, before < row, -1) >= 0).to(tl.int32), 0)
    return line


@triton.jit
def _seen_at(positions, places, lengths, row, live, PAGE: tl.constexpr):
    """Returns the rows' positions. A listed row's is its place in its list."""
    position = tl.load(positions + row, live, 0)
    if places is not None:
        listed = tl.load(places + row, live, -1) >= 0
        position = tl.where(listed, (tl.load(lengths + position // PAGE + 1) - 1) * PAGE + position % PAGE, position)
    return position


@triton.jit
def _load_heads(starts, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """Loads SIZE numbers from each of a column of pointers, and pads them with zeros to WIDTH."""
    d = tl.arange(0, WIDTH)[None, :]
    return tl.load(starts + d) if SIZE == WIDTH else tl.load(starts + d, d < SIZE, 0.0)


@triton.jit
def _load_kv(
    cache, page, offset, kv_head, dtype: tl.constexpr,
    KV: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr, CODED: tl.constexpr,
    VALUES: tl.constexpr,
):  # fmt: skip
    """Returns [keys, WIDTH]: one KV head's keys, or its values, at those offsets in those pages."""
    if CODED:
        heads = cache + (page.to(tl.int64) * KV + kv_head) * 2 * PAGE * (4 + SIZE)
        rows = load_quantized_kv(heads, VALUES * PAGE + offset, offset >= 0, tl.arange(0, WIDTH), SIZE, PAGE, CODED).to(
            dtype
        )
    else:
        # The row is worked out in 32 bits and widened once, which takes far fewer instructions.
        row = (page * (2 * PAGE) + offset).to(tl.int64)[:, None]
        rows = _load_heads(cache + (VALUES * PAGE * KV + kv_head) * SIZE + row * (KV * SIZE), SIZE, WIDTH)
    return rows


@triton.jit
def _unrotated_keys(
    k, cache, page, key, kv_head, rotations,
    KV: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr, CODED: tl.constexpr,
):  # fmt: skip
    """Undoes RoPE on the keys `k`, which are [WIDTH, keys]."""
    d = tl.arange(0, WIDTH)
    partner = tl.where(d < SIZE, (d + SIZE // 2) % SIZE, d)
    inside = (d < SIZE)[:, None]
    if CODED:
        heads = cache + (page.to(tl.int64) * KV + kv_head) * 2 * PAGE * (4 + SIZE)
        other = tl.trans(load_quantized_kv(heads, key % PAGE, key >= 0, partner, SIZE, PAGE, CODED).to(k.dtype))
    else:
        at = ((page.to(tl.int64) * 2 * PAGE + key % PAGE) * KV + kv_head) * SIZE
        other = tl.load(cache + at[None, :] + partner[:, None], inside, 0.0)
    angles = rotations + key[None, :].to(tl.int64) * SIZE + d[:, None] % (SIZE // 2)
    cos = tl.load(angles, inside, 0.0)
    sin = tl.load(angles + SIZE // 2, inside, 0.0)
    return (k * cos + tl.where(d[:, None] < SIZE // 2, sin, -sin) * other).to(k.dtype)


@triton.jit(do_not_specialize=["job_list", "window", "list_length", "near"])
def attention_kernel(
    queries, turned, cache, sinks, out, partials, plan, job_list, first_partials,
    positions, query_starts, page_starts, pages,
    places, lengths, lists, list_length, far, rotations, near, gain, cap_gain, window,
    KV: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    CAPPED: tl.constexpr, CAUSAL: tl.constexpr, WINDOWED: tl.constexpr, CODED: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr, TURNING: tl.constexpr, TURNING_WIDTH: tl.constexpr,
    USE_PDL: tl.constexpr = False,
):  # fmt: skip
    """A program takes one KV head, with all its query heads, and its share of the jobs in one list of the plan.

    With `partials`, which is [splits, heads, SIZE + PARTIAL_EXTRA], they are split jobs; otherwise tile jobs.
    With `turned`, the queries' rotary part, attention is latent: a key has TURNING rotary channels beyond its value,
    and all the KV heads are one.
    With `places`, which are `Batch.notes`, a row under sparse attention reads its list in place of its table.
    With `far`, it is ReRoPE's: those are the queries for keys that lie `near` or more positions back.
    """
    pdl_prologue(USE_PDL)
    kv_head = tl.program_id(0)
    jobs = plan + tl.load(plan + 2 * job_list + 1)
    for job in range(tl.program_id(1), tl.load(plan + 2 * job_list), tl.num_programs(1)):
        sequence = tl.load(jobs + 3 * job)
        index = tl.load(jobs + 3 * job + 1)
        rows = tl.load(jobs + 3 * job + 2)
        first_row = tl.load(query_starts + sequence)
        if partials is None:
            first_row += index
        table = pages + tl.load(page_starts + sequence)
        if places is not None:  # noqa: SIM102, since this is known at compile time and the next is not
            if tl.load(places + first_row) >= 0:
                table = lists + (count_sparse_rows_before(places, first_row).to(tl.int64) * KV + kv_head) * list_length

        # The job's queries see keys from `begin` up to `end`, and each sees none after its own `last_key`.
        query = tl.arange(0, QUERIES)
        live = query < rows * GROUP
        last_key = _seen_at(positions, places, lengths, first_row + query // GROUP, live, PAGE)
        first_position = tl.sum(tl.where(query == 0, last_key, 0), 0)
        begin = tl.maximum(first_position + 1 - window, 0) if WINDOWED else 0
        if CAUSAL:
            end = tl.max(last_key, 0) + 1
        else:
            end = first_position + tl.load(query_starts + sequence + 1) - first_row
            last_key = tl.zeros_like(last_key) + end - 1

        d = tl.arange(0, WIDTH)[None, :]
        head = ((first_row + query // GROUP).to(tl.int64) * KV + kv_head) * GROUP + query % GROUP
        cells = live[:, None] & (d < SIZE)
        q = tl.load(queries + head[:, None] * SIZE + d, mask=cells, other=0.0)
        if far is not None:
            q_far = tl.load(far + head[:, None] * SIZE + d, mask=cells, other=0.0)
        if turned is not None:
            e = tl.arange(0, TURNING_WIDTH)[None, :]
            q_turned = tl.load(turned + head[:, None] * TURNING + e, live[:, None] & (e < TURNING), 0.0)

        all_top = tl.full((QUERIES,), -float("inf"), tl.float32)
        all_total = tl.zeros((QUERIES,), tl.float32)
        all_mixed = tl.zeros((QUERIES, WIDTH), tl.float32)
        first_split = begin // SPLIT
        stop_split = tl.cdiv(end, SPLIT)
        if partials is not None:
            first_split += index
            stop_split = tl.minimum(stop_split, first_split + 1)
        for split in range(first_split, stop_split):
            top = tl.full((QUERIES,), -1e30, tl.float32)
            totals = tl.zeros((QUERIES, 16), tl.float32)  # each column has the sum
            mixed = tl.zeros((QUERIES, WIDTH), tl.float32)
            stop = tl.minimum(split * SPLIT + SPLIT, end)
            for block in range(tl.maximum(split * SPLIT, begin // KEYS * KEYS), stop, KEYS):
                # A key out of range is masked in the scores. Reading a real one in its place spares each load a mask.
                true_key = block + tl.arange(0, KEYS)
                key = tl.minimum(tl.maximum(true_key, begin) if WINDOWED else true_key, end - 1).to(tl.uint32)
                page = tl.load(table + key // PAGE)
                offset = (key % PAGE).to(tl.int32)
                if turned is not None:
                    stored = cache + (page * PAGE + offset).to(tl.int64)[:, None] * (SIZE + TURNING)
                    k = tl.trans(_load_heads(stored, SIZE, WIDTH))
                else:
                    k = tl.trans(_load_kv(cache, page, offset, kv_head, q.dtype, KV, SIZE, WIDTH, PAGE, CODED, 0))
                scores = tl.dot(q, k, input_precision="ieee")
                if turned is not None:
                    k_turned = tl.trans(_load_heads(stored + SIZE, TURNING, TURNING_WIDTH))
                    scores = tl.dot(q_turned, k_turned, scores, input_precision="ieee")
                if far is not None:  # noqa: SIM102
                    if block < end - near:
                        plain = _unrotated_keys(k, cache, page, key, kv_head, rotations, KV, SIZE, WIDTH, PAGE, CODED)
                        is_near = last_key[:, None] - true_key[None, :] < near
                        scores = tl.where(is_near, scores, tl.dot(q_far, plain, input_precision="ieee"))
                if CAPPED:
                    scores = tanh(scores * cap_gain)
                seen = true_key[None, :] <= last_key[:, None]
                if WINDOWED:
                    seen &= true_key[None, :] > (last_key - window)[:, None]
                scores = tl.where(seen, scores, -float("inf"))

                new_top = tl.maximum(top, tl.max(scores, 1) * gain)
                weights = tl.exp2(tl.fma(scores, gain, -new_top[:, None])).to(q.dtype)
                shrink = tl.exp2(top - new_top)[:, None]
                if turned is not None:
                    v = tl.trans(k)
                else:
                    v = _load_kv(cache, page, offset, kv_head, q.dtype, KV, SIZE, WIDTH, PAGE, CODED, 1)
                # The sum is a product with ones: the order of `tl.sum` depends on the tile, and a product's does not.
                # Triton lays out all these products as suits the last. With the sums last, every warp of a small
                # tile holds the whole output, which is fastest as long as that fits in its registers.
                ones = tl.full((KEYS, 16), 1, q.dtype)
                if WIDTH > 128 or CODED:
                    totals = tl.dot(weights, ones, totals * shrink, input_precision="ieee")
                    mixed = tl.dot(weights, v, mixed * shrink, input_precision="ieee")
                else:
                    mixed = tl.dot(weights, v, mixed * shrink, input_precision="ieee")
                    totals = tl.dot(weights, ones, totals * shrink, input_precision="ieee")
                top = new_top

            total = tl.max(totals, 1)
            if partials is not None:
                nth = tl.load(first_partials + sequence + query // GROUP, live, 0).to(tl.int64) + index
                part = partials + ((nth * KV + kv_head) * GROUP + query % GROUP) * (SIZE + _EXTRA)
                tl.store(part[:, None] + d, mixed, mask=cells)
                tl.store(part + SIZE, top, mask=live)
                tl.store(part + SIZE + 1, total, mask=live)
            else:
                all_top, old, new = _fold_scales(all_top, top)
                all_total = all_total * old + total * new
                all_mixed = all_mixed * old[:, None] + mixed * new[:, None]

        if partials is None:
            if sinks is not None:
                all_total += _sink_weight(tl.load(sinks + kv_head * GROUP + query % GROUP), all_top)
            result = all_mixed / tl.where(live, all_total, 1.0)[:, None]
            tl.store(out + head[:, None] * SIZE + d, result.to(out.dtype.element_ty), mask=cells)


@triton.jit(do_not_specialize=["window"])
def merge_splits_kernel(
    partials, sinks, out, first_partials, positions, query_starts, places, lengths, window,
    SIZE: tl.constexpr, PAGE: tl.constexpr, WIDTH: tl.constexpr, USE_PDL: tl.constexpr = False,
):  # fmt: skip
    """A program takes one sequence and one query head. It has nothing to do unless the sequence had split jobs."""
    pdl_prologue(USE_PDL)
    head = tl.program_id(1)
    heads = tl.num_programs(1)
    first = tl.load(first_partials + tl.program_id(0)).to(tl.int64)
    row = tl.load(query_starts + tl.program_id(0))
    if first >= 0:
        end = _seen_at(positions, places, lengths, row, row >= 0, PAGE) + 1
        count = tl.cdiv(end, SPLIT) - tl.maximum(end - window, 0) // SPLIT
        d = tl.arange(0, WIDTH)
        top = tl.full((), -float("inf"), tl.float32)
        total = tl.full((), 0, tl.float32)
        mixed = tl.zeros((WIDTH,), tl.float32)
        for start in range(0, count, _SPLITS_AT_ONCE):
            for nth in tl.static_range(_SPLITS_AT_ONCE):
                real = start + nth < count  # any other counts as a split with no key, which changes nothing
                part = partials + ((first + start + nth) * heads + head) * (SIZE + _EXTRA)
                top, old, new = _fold_scales(top, tl.load(part + SIZE, real, -float("inf")))
                total = total * old + tl.load(part + SIZE + 1, real, 0.0) * new
                mixed = mixed * old + tl.load(part + d, real & (d < SIZE), 0.0) * new
        if sinks is not None:
            total += _sink_weight(tl.load(sinks + head), top)
        at = (row.to(tl.int64) * heads + head) * SIZE + d
        tl.store(out + at, (mixed / total).to(out.dtype.element_ty), mask=d < SIZE)
