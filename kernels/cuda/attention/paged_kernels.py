"""The Triton kernels for paged attention: one for prefill and decode alike, and one that merges decode's splits.

Keys are cut at multiples of SPLIT. Each split yields a (max, sum, output), and splits are merged from left to right: by
the program that computed them in a tile job, or by `merge_splits_kernel` after split jobs. `job_planner.py` describes
both kinds. The bits are the same either way, for any tile height, warps and stages. Only SPLIT and KEYS must not vary.
"""

import triton
import triton.language as tl

from shoal.kernels.cuda.activations import tanh
from shoal.kernels.cuda.attention import job_planner
from shoal.kernels.cuda.attention.kv_quantization import (
    MIN_UNIT,
    locate_quantized_kv,
    locate_quantized_latents,
    normalize_queries,
    normalize_weights,
    widen_codes,
)
from shoal.kernels.cuda.runtime.pdl import pdl_prologue

SPLIT = tl.constexpr(job_planner.KEYS_PER_SPLIT)
PARTIAL_EXTRA = 4  # numbers in a partial result beyond its output: the max, the sum, and two for alignment
_EXTRA = tl.constexpr(PARTIAL_EXTRA)
_SPLITS_AT_ONCE = tl.constexpr(8)  # splits that `merge_splits_kernel` loads before it waits for any


@triton.jit
def _merge_scales(max_score, next_max):
    """Returns the max of two parts, and what each must be scaled by. Scores are in base 2."""
    new_max = tl.maximum(max_score, next_max)
    anchor = tl.where(new_max == -float("inf"), 0.0, new_max)
    return new_max, tl.exp2(max_score - anchor), tl.exp2(next_max - anchor)


@triton.jit
def _sink_weight(sink, max_score):
    """Returns an attention sink's term of the softmax denominator."""
    return tl.exp2(tl.minimum(sink * 1.4426950408889634 - max_score, 120.0))


@triton.jit
def count_sparse_rows_before(query_slots, row):
    """Returns how many tokens before `row` use sparse attention, which is the index of its list of selected pages."""
    count = 0
    for first in range(0, row, 256):
        before = first + tl.arange(0, 256)
        count += tl.sum((tl.load(query_slots + before, before < row, -1) >= 0).to(tl.int32), 0)
    return count


@triton.jit
def _effective_positions(positions, query_slots, lengths, row, live, PAGE: tl.constexpr):
    """Returns the tokens' positions. Under sparse attention, a position counts only the token's selected pages."""
    position = tl.load(positions + row, live, 0)
    if query_slots is not None:
        is_sparse = tl.load(query_slots + row, live, -1) >= 0
        position = tl.where(is_sparse, (tl.load(lengths + position // PAGE + 1) - 1) * PAGE + position % PAGE, position)
    return position


@triton.jit
def _load_heads(starts, SIZE: tl.constexpr, WIDTH: tl.constexpr, EVICTION: tl.constexpr = ""):
    """Loads SIZE numbers from each of a column of pointers, and pads them with zeros to WIDTH."""
    d = tl.arange(0, WIDTH)[None, :]
    if SIZE == WIDTH:
        rows = tl.load(starts + d, eviction_policy=EVICTION)
    else:
        rows = tl.load(starts + d, d < SIZE, 0, eviction_policy=EVICTION)
    return rows


@triton.jit
def _load_kv(
    cache, page, offset, kv_head, dtype: tl.constexpr,
    KV: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr, KV_QUANT: tl.constexpr,
    NATIVE_FP8: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    """Returns one KV head's keys, or its values, at those offsets in those pages, and their scales.

    The first is [keys, WIDTH], and from a quantized cache it is yet to be multiplied by the scales [1, keys].
    """
    if KV_QUANT:
        scale_pointers, starts = locate_quantized_kv(cache, page, kv_head, VALUES * PAGE + offset, KV, SIZE, PAGE)
        rows = widen_codes(_load_heads(starts[:, None], SIZE, WIDTH), KV_QUANT, NATIVE_FP8).to(dtype)
        scales = tl.load(scale_pointers)[None, :]
    else:
        # The row is worked out in 32 bits and widened once, which takes far fewer instructions.
        row = (page * (2 * PAGE) + offset).to(tl.int64)[:, None]
        rows = _load_heads(cache + (VALUES * PAGE * KV + kv_head) * SIZE + row * (KV * SIZE), SIZE, WIDTH)
        scales = 1.0
    return rows, scales


@triton.jit
def _load_latents(
    cache, slot, dtype: tl.constexpr, rope_dtype: tl.constexpr,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, ROPE: tl.constexpr, KV_QUANT: tl.constexpr, NATIVE_FP8: tl.constexpr,
    LATENT_ROW: tl.constexpr,
):  # fmt: skip
    """Returns the latents at those slots as keys and as values, their scales, and pointers to their rotary keys."""
    if KV_QUANT:
        scale_pointers, starts, ropes = locate_quantized_latents(cache, slot, rope_dtype, LATENT_ROW)
        keys = widen_codes(_load_heads(starts[:, None], SIZE, WIDTH), KV_QUANT, NATIVE_FP8).to(dtype)
        values = keys
        if dtype != tl.float32:  # float32 has no room for a second tile in shared memory
            # Triton does not pipeline a load of bytes that two products read in different layouts. So each has a
            # load, which the eviction policy keeps from being merged, and the second finds the bytes in the L2 cache.
            values = widen_codes(_load_heads(starts[:, None], SIZE, WIDTH, "evict_first"), KV_QUANT, NATIVE_FP8)
        scales = tl.load(scale_pointers)[None, :]
        ropes = ropes[:, None]
    else:
        stored = cache + slot.to(tl.int64)[:, None] * (SIZE + ROPE)
        keys = _load_heads(stored, SIZE, WIDTH)
        values = keys
        scales = 1.0
        ropes = stored + SIZE
    return keys, values, scales, ropes


@triton.jit
def _unrotated_keys(
    k, cache, page, key, kv_head, rotations,
    KV: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr, KV_QUANT: tl.constexpr,
):  # fmt: skip
    """Undoes RoPE on the keys `k`, which are [WIDTH, keys]. Quantized keys are taken and returned unscaled."""
    d = tl.arange(0, WIDTH)
    partner = tl.where(d < SIZE, (d + SIZE // 2) % SIZE, d)
    inside = (d < SIZE)[:, None]
    if KV_QUANT:
        _, starts = locate_quantized_kv(cache, page, kv_head, key % PAGE, KV, SIZE, PAGE)
        other = widen_codes(tl.load(starts[None, :] + partner[:, None], inside, 0), KV_QUANT, False).to(k.dtype)
    else:
        offsets = ((page.to(tl.int64) * 2 * PAGE + key % PAGE) * KV + kv_head) * SIZE
        other = tl.load(cache + offsets[None, :] + partner[:, None], inside, 0.0)
    angles = rotations + key[None, :].to(tl.int64) * SIZE + d[:, None] % (SIZE // 2)
    cos = tl.load(angles, inside, 0.0)
    sin = tl.load(angles + SIZE // 2, inside, 0.0)
    return (k * cos + tl.where(d[:, None] < SIZE // 2, sin, -sin) * other).to(k.dtype)


@triton.jit(do_not_specialize=["job_list", "window", "list_length", "near_window"])
def attention_kernel(
    queries, q_pe, cache, sinks, out, partials, plan, job_list, first_partials,
    positions, lookahead, query_starts, page_starts, pages,
    query_slots, lengths, lists, list_length, far_queries, rotations, near_window, scale, cap_scale, window,
    KV: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    CAPPED: tl.constexpr, CAUSAL: tl.constexpr, WINDOWED: tl.constexpr, CHUNKED: tl.constexpr,
    KV_QUANT: tl.constexpr, NATIVE_FP8: tl.constexpr, LATENT_ROW: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr, ROPE: tl.constexpr, ROPE_WIDTH: tl.constexpr,
    USE_PDL: tl.constexpr = False,
):  # fmt: skip
    """Runs this program's share of one list of jobs, for one KV head and all its query heads.

    Optional arguments select the variant:
    - With `partials`, which is [splits, heads, SIZE + PARTIAL_EXTRA], the jobs are split jobs, and otherwise tile jobs.
    - With `q_pe`, the queries' rotary part, this is MLA. A key has ROPE rotary channels beyond its value, and there is
      only one KV head in the cache.
    - With `query_slots`, a token whose entry is not negative uses sparse attention, and reads its selected pages from
      `lists` in place of its page table.
    - With `far_queries`, this is ReRoPE. They are the queries for keys that lie `near_window` or more positions back.
    - With `lookahead`, each token also sees that many of the tokens after it.
    - With KV_QUANT, the cache is quantized, and is read as `kv_quantization.py` describes.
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
        if query_slots is not None:  # noqa: SIM102, since this is known at compile time and the next is not
            if tl.load(query_slots + first_row) >= 0:
                table = (
                    lists + (count_sparse_rows_before(query_slots, first_row).to(tl.int64) * KV + kv_head) * list_length
                )

        # The job's queries see keys from `begin` up to `end`, and each sees none after its `last_key`.
        query = tl.arange(0, QUERIES)
        live = query < rows * GROUP
        last_key = _effective_positions(positions, query_slots, lengths, first_row + query // GROUP, live, PAGE)
        first_position = tl.sum(tl.where(query == 0, last_key, 0), 0)
        begin = tl.maximum(first_position + 1 - window, 0) if WINDOWED else 0
        hidden_until = last_key - window  # the last key that has left each query's window
        if CHUNKED:
            begin = first_position // window * window
            hidden_until = last_key // window * window - 1
        if lookahead is not None:
            last_key += tl.load(lookahead + first_row + query // GROUP, live, 0)
        if CAUSAL:
            end = tl.max(last_key, 0) + 1
        else:
            end = first_position + tl.load(query_starts + sequence + 1) - first_row
            last_key = tl.zeros_like(last_key) + end - 1

        d = tl.arange(0, WIDTH)[None, :]
        head = ((first_row + query // GROUP).to(tl.int64) * KV + kv_head) * GROUP + query % GROUP
        mask = live[:, None] & (d < SIZE)
        q = tl.load(queries + head[:, None] * SIZE + d, mask=mask, other=0.0)
        if KV_QUANT:
            q, q_unit = normalize_queries(q)
            if partials is None and QUERIES >= 64:
                # Triton keeps a computed operand in registers, which would spill, and a loaded one in shared memory.
                # So the queries pass through this job's own rows of `out`.
                scratch = out.to(tl.pointer_type(q.dtype)) + head[:, None] * SIZE + d
                tl.store(scratch, q, mask=mask)
                tl.debug_barrier()
                q = tl.load(scratch, mask=mask, other=0.0)
        if far_queries is not None:
            q_far = tl.load(far_queries + head[:, None] * SIZE + d, mask=mask, other=0.0)
            if KV_QUANT:
                q_far, q_far_unit = normalize_queries(q_far)
        if q_pe is not None:
            e = tl.arange(0, ROPE_WIDTH)[None, :]
            q_rope = tl.load(q_pe + head[:, None] * ROPE + e, live[:, None] & (e < ROPE), 0.0)

        merged_max = tl.full((QUERIES,), -float("inf"), tl.float32)
        merged_sum = tl.zeros((QUERIES,), tl.float32)
        merged_acc = tl.zeros((QUERIES, WIDTH), tl.float32)
        first_split = begin // SPLIT
        stop_split = tl.cdiv(end, SPLIT)
        if partials is not None:
            first_split += index
            stop_split = tl.minimum(stop_split, first_split + 1)
        for split in range(first_split, stop_split):
            max_score = tl.full((QUERIES,), -1e30, tl.float32)
            totals = tl.zeros((QUERIES, 16), tl.float32)  # each column has the sum
            acc = tl.zeros((QUERIES, WIDTH), tl.float32)
            if KV_QUANT:
                acc_unit = tl.full((QUERIES, 1), MIN_UNIT, tl.float32)  # what `acc` is yet to be multiplied by
            stop = tl.minimum(split * SPLIT + SPLIT, end)
            for block in range(tl.maximum(split * SPLIT, begin // KEYS * KEYS), stop, KEYS):
                # A key out of range is masked in the scores. Reading a real one in its place spares each load a mask.
                true_key = block + tl.arange(0, KEYS)
                key = tl.minimum(tl.maximum(true_key, begin) if WINDOWED else true_key, end - 1).to(tl.uint32)
                page = tl.load(table + key // PAGE)
                offset = (key % PAGE).to(tl.int32)
                if q_pe is not None:
                    k, v, k_scales, ropes = _load_latents(
                        cache, page * PAGE + offset, q.dtype, q_rope.dtype,
                        SIZE, WIDTH, ROPE, KV_QUANT, NATIVE_FP8, LATENT_ROW,
                    )  # fmt: skip
                else:
                    k, k_scales = _load_kv(
                        cache, page, offset, kv_head, q.dtype, KV, SIZE, WIDTH, PAGE, KV_QUANT, NATIVE_FP8, 0
                    )
                    if KV_QUANT:  # widening the values before there are any scores takes fewer registers
                        v, v_scales = _load_kv(
                            cache, page, offset, kv_head, q.dtype, KV, SIZE, WIDTH, PAGE, KV_QUANT, NATIVE_FP8, 1
                        )
                k = tl.trans(k)
                scores = tl.dot(q, k, input_precision="ieee")
                if KV_QUANT:
                    scores = scores * q_unit * k_scales
                if q_pe is not None:
                    k_rope = tl.trans(_load_heads(ropes, ROPE, ROPE_WIDTH))
                    scores = tl.dot(q_rope, k_rope, scores, input_precision="ieee")
                if far_queries is not None:  # noqa: SIM102
                    if block < end - near_window:
                        unrotated = _unrotated_keys(
                            k, cache, page, key, kv_head, rotations, KV, SIZE, WIDTH, PAGE, KV_QUANT
                        )
                        is_near = last_key[:, None] - true_key[None, :] < near_window
                        far_scores = tl.dot(q_far, unrotated, input_precision="ieee")
                        if KV_QUANT:
                            far_scores = far_scores * q_far_unit * k_scales
                        scores = tl.where(is_near, scores, far_scores)
                if CAPPED:
                    scores = tanh(scores * cap_scale)
                visible = true_key[None, :] <= last_key[:, None]
                if WINDOWED:
                    visible &= true_key[None, :] > hidden_until[:, None]
                scores = tl.where(visible, scores, -float("inf"))

                new_max = tl.maximum(max_score, tl.max(scores, 1) * scale)
                exact_weights = tl.exp2(tl.fma(scores, scale, -new_max[:, None]))
                weights = exact_weights.to(q.dtype)
                rescale = tl.exp2(max_score - new_max)[:, None]
                if q_pe is not None:
                    v_scales = k_scales
                elif not KV_QUANT:
                    v, v_scales = _load_kv(
                        cache, page, offset, kv_head, q.dtype, KV, SIZE, WIDTH, PAGE, KV_QUANT, NATIVE_FP8, 1
                    )
                if KV_QUANT:
                    v_weights, acc_unit, acc_rescale = normalize_weights(exact_weights * v_scales, acc_unit * rescale)
                    v_weights = v_weights.to(q.dtype)
                else:
                    v_weights = weights
                    acc_rescale = rescale
                # The sum is a product with ones: the order of `tl.sum` depends on the tile, and a product's does not.
                # Triton lays out all these products as suits the last. With the sums last, every warp of a small
                # tile holds the whole output, which is fastest as long as that fits in its registers.
                ones = tl.full((KEYS, 16), 1, q.dtype)
                if WIDTH > 128 or KV_QUANT:
                    totals = tl.dot(weights, ones, totals * rescale, input_precision="ieee")
                    acc = tl.dot(v_weights, v, acc * acc_rescale, input_precision="ieee")
                else:
                    acc = tl.dot(v_weights, v, acc * acc_rescale, input_precision="ieee")
                    totals = tl.dot(weights, ones, totals * rescale, input_precision="ieee")
                max_score = new_max

            total = tl.max(totals, 1)
            if KV_QUANT:
                acc *= acc_unit
            if partials is not None:
                split_index = tl.load(first_partials + sequence + query // GROUP, live, 0).to(tl.int64) + index
                part = partials + ((split_index * KV + kv_head) * GROUP + query % GROUP) * (SIZE + _EXTRA)
                tl.store(part[:, None] + d, acc, mask=mask)
                tl.store(part + SIZE, max_score, mask=live)
                tl.store(part + SIZE + 1, total, mask=live)
            else:
                merged_max, old, new = _merge_scales(merged_max, max_score)
                merged_sum = merged_sum * old + total * new
                merged_acc = merged_acc * old[:, None] + acc * new[:, None]

        if partials is None:
            if sinks is not None:
                merged_sum += _sink_weight(tl.load(sinks + kv_head * GROUP + query % GROUP), merged_max)
            if KV_QUANT:  # working out the rows again frees the registers that would hold their addresses till here
                first_row = tl.load(query_starts + sequence, volatile=True) + index
                head = ((first_row + query // GROUP).to(tl.int64) * KV + kv_head) * GROUP + query % GROUP
            result = merged_acc / tl.where(live, merged_sum, 1.0)[:, None]
            tl.store(out + head[:, None] * SIZE + d, result.to(out.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=["window"])
def merge_splits_kernel(
    partials, sinks, out, first_partials, positions, query_starts, query_slots, lengths, window,
    CHUNKED: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, WIDTH: tl.constexpr, USE_PDL: tl.constexpr = False,
):  # fmt: skip
    """Merges the partial results of one sequence and one query head, if the sequence had split jobs."""
    pdl_prologue(USE_PDL)
    head = tl.program_id(1)
    heads = tl.num_programs(1)
    first = tl.load(first_partials + tl.program_id(0)).to(tl.int64)
    row = tl.load(query_starts + tl.program_id(0))
    if first >= 0:
        end = _effective_positions(positions, query_slots, lengths, row, row >= 0, PAGE) + 1
        begin = (end - 1) // window * window if CHUNKED else tl.maximum(end - window, 0)
        count = tl.cdiv(end, SPLIT) - begin // SPLIT
        d = tl.arange(0, WIDTH)
        max_score = tl.full((), -float("inf"), tl.float32)
        total = tl.full((), 0, tl.float32)
        acc = tl.zeros((WIDTH,), tl.float32)
        for start in range(0, count, _SPLITS_AT_ONCE):
            for split_index in tl.static_range(_SPLITS_AT_ONCE):
                real = start + split_index < count  # any other counts as a split with no key, which changes nothing
                part = partials + ((first + start + split_index) * heads + head) * (SIZE + _EXTRA)
                max_score, old, new = _merge_scales(max_score, tl.load(part + SIZE, real, -float("inf")))
                total = total * old + tl.load(part + SIZE + 1, real, 0.0) * new
                acc = acc * old + tl.load(part + d, real & (d < SIZE), 0.0) * new
        if sinks is not None:
            total += _sink_weight(tl.load(sinks + head), max_score)
        offsets = (row.to(tl.int64) * heads + head) * SIZE + d
        tl.store(out + offsets, (acc / total).to(out.dtype.element_ty), mask=d < SIZE)
