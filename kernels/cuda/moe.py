"""Triton kernels for MoE layers: routing, placement, sorting by expert, and the weighted sum of the results.

A *pair* is a token and one of its chosen experts. A *slot* is one copy of an expert on some rank, and a *cell* is the
row of the `ExpertPool` that holds a slot's weights. One kernel sorts the pairs by slot, and the grouped products of
`experts_runner.py` read the tokens in place. No kernel reports anything to the host, so a graph can hold them all.
"""

import triton
import triton.language as tl

from shoal.kernels.cuda.runtime.pdl import pdl_prologue

BLOCK = 1024


@triton.jit
def _first_best(values, index, NONE: tl.constexpr):
    """Returns the lowest `index` at which `values` has its maximum."""
    return tl.min(tl.where(values == tl.max(values, 0), index, NONE), 0)


@triton.jit
def route_kernel(
    logits, bias, ids, weights, scale,
    EXPERTS: tl.constexpr, WIDTH: tl.constexpr, TOP_K: tl.constexpr, CHOICES: tl.constexpr, SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, BEST_ALONE: tl.constexpr, NORMALIZE: tl.constexpr,
    SQRT_SOFTPLUS: tl.constexpr, CHOOSES: tl.constexpr, USE_PDL: tl.constexpr = False,
):  # fmt: skip
    """Chooses one token's TOP_K experts and their weights, as `Routing` describes. Without CHOOSES, it reads `ids`."""
    pdl_prologue(USE_PDL)
    row = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, WIDTH)
    x = tl.load(logits + row * EXPERTS + expert, mask=expert < EXPERTS, other=-float("inf"))
    if SQRT_SOFTPLUS:
        tail = tl.exp(-tl.abs(x))
        log1p = tl.where(tail < 0.03, tail * (1 - tail * (0.5 - tail * (1 / 3 - tail * 0.25))), tl.log(1 + tail))
        scores = tl.sqrt(tl.where(x < 0, 0.0, x) + log1p)
    elif SIGMOID:
        scores = 1 / (1 + tl.exp(-tl.maximum(x, -80.0)))
    else:
        scores = tl.exp(x - tl.max(x, 0))
        scores /= tl.sum(scores, 0)
    biased_scores = scores
    if bias is not None:
        biased_scores += tl.load(bias + expert, mask=expert < EXPERTS, other=0.0)
    biased_scores = tl.where(
        expert < EXPERTS, tl.where(biased_scores == biased_scores, biased_scores, -1e37), -float("inf")
    )

    # Only the experts of the best TOP_GROUPS groups stay eligible. A group scores its best one or two experts.
    if GROUPS > 1:
        group = expert // (EXPERTS // GROUPS)
        group_scores = tl.full((WIDTH,), -float("inf"), tl.float32)
        for g in range(GROUPS):
            in_group = tl.where(group == g, biased_scores, -float("inf"))
            others = tl.where(expert == _first_best(in_group, expert, WIDTH), -float("inf"), in_group)
            group_scores = tl.where(
                group == g, tl.max(in_group, 0) + (0.0 if BEST_ALONE else tl.max(others, 0)), group_scores
            )
        for _ in range(TOP_GROUPS):
            group_scores = tl.where(group == _first_best(group_scores, group, WIDTH), -float("inf"), group_scores)
        biased_scores = tl.where(group_scores == -float("inf"), biased_scores, -float("inf"))

    choice = tl.arange(0, CHOICES)
    chosen = tl.zeros((CHOICES,), tl.float32)
    for j in range(TOP_K):
        if CHOOSES:
            best = _first_best(biased_scores, expert, WIDTH)
            tl.store(ids + row * TOP_K + j, best)
        else:
            best = tl.load(ids + row * TOP_K + j)
        chosen = tl.where(choice == j, tl.sum(tl.where(expert == best, scores, 0.0), 0), chosen)
        biased_scores = tl.where(expert == best, -float("inf"), biased_scores)
    if NORMALIZE:
        chosen /= tl.sum(chosen, 0) + 1e-20
    tl.store(weights + row * TOP_K + choice, chosen * scale, mask=choice < TOP_K)


@triton.jit
def weigh_inputs_kernel(x, weights, out, ones, width, BLOCK: tl.constexpr):
    """Multiplies BLOCK columns of one token by its only routing weight."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + row * width + column, mask=column < width, other=0.0).to(tl.float32)
    tl.store(
        out + row * width + column, (values * tl.load(weights + row)).to(out.dtype.element_ty), mask=column < width
    )
    tl.store(ones + row, 1.0, mask=tl.program_id(1) == 0)


@triton.jit(do_not_specialize=["first", "step"], do_not_specialize_on_alignment=["real", "copies", "counts"])
def place_kernel(
    ids, real, copies, counts, slots, first, step, stride,
    TOP_K: tl.constexpr, CHOICES: tl.constexpr, USE_PDL: tl.constexpr = False,
):  # fmt: skip
    """Assigns each of one token's experts to one of that expert's slots in turn, and counts the load.

    Padding tokens, and tokens that another rank is responsible for, get slot -1.
    """
    pdl_prologue(USE_PDL)
    row = tl.program_id(0)
    choice = tl.arange(0, CHOICES)
    is_local = (choice < TOP_K) & (row < tl.load(real)) & (row % step == first)
    expert = tl.load(ids + row * TOP_K + choice, mask=is_local, other=0)
    ticket = tl.atomic_add(counts + expert, 1, mask=is_local, sem="relaxed")
    copy = tl.where(is_local, ticket % tl.load(copies + expert * stride), 0)
    slot = tl.load(copies + expert * stride + 1 + copy, mask=is_local, other=-1)
    tl.store(slots + row * TOP_K + choice, slot, mask=choice < TOP_K)


@triton.jit(do_not_specialize=["count", "first"], do_not_specialize_on_alignment=["cells"])
def sort_kernel(slots, cells, pairs, spans, count, first, BLOCK: tl.constexpr, USE_PDL: tl.constexpr = False):
    """Lists one slot's pairs in `pairs`, after those of all lower slots.

    `spans` is [slots, 2], and gets each slot's start and length. A slot with no cell gets length 0.
    """
    pdl_prologue(USE_PDL)
    slot = first + tl.program_id(0)
    start = 0
    length = 0
    for begin in range(0, count, BLOCK):
        pair = begin + tl.arange(0, BLOCK)
        pair_slots = tl.load(slots + pair, mask=pair < count, other=-1)
        start += tl.sum(((pair_slots >= first) & (pair_slots < slot)).to(tl.int32), 0)
    for begin in range(0, count, BLOCK):
        pair = begin + tl.arange(0, BLOCK)
        matches = (tl.load(slots + pair, mask=pair < count, other=-1) == slot).to(tl.int32)
        tl.store(pairs + start + length + tl.cumsum(matches, 0) - 1, pair, mask=matches > 0)
        length += tl.sum(matches, 0)
    tl.store(spans + 2 * tl.program_id(0), start)
    tl.store(spans + 2 * tl.program_id(0) + 1, tl.where(tl.load(cells + tl.program_id(0)) < 0, 0, length))


@triton.jit
def combine_kernel(
    slots, weights, results, out, width, TOP_K: tl.constexpr, BLOCK: tl.constexpr, USE_PDL: tl.constexpr = False
):
    """Sums one token's expert results by their weights, in order of choice. It skips pairs whose slot is -1."""
    pdl_prologue(USE_PDL)
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for j in tl.static_range(TOP_K):
        pair = row * TOP_K + j
        is_placed = tl.load(slots + pair) >= 0
        result = tl.load(results + pair * width + column, mask=is_placed & (column < width), other=0.0)
        total += result.to(tl.float32) * tl.where(is_placed, tl.load(weights + pair), 0.0)
    tl.store(out + row * width + column, total, mask=column < width)


@triton.jit(do_not_specialize_on_alignment=["chosen"])
def fetch_kernel(source, chosen, out, size, BLOCK: tl.constexpr):
    """Copies the `chosen` rows of `source`, which is pinned host memory, to `out`. It skips an entry of -1.

    A few programs for each row fill the bus, and leave the rest of the GPU to compute.
    """
    row = tl.program_id(0).to(tl.int64)
    source_row = tl.load(chosen + row).to(tl.int64)
    if source_row >= 0:
        for start in range(tl.program_id(1) * BLOCK, size, tl.num_programs(1) * BLOCK):
            offsets = start + tl.arange(0, BLOCK)
            tl.store(
                out + row * size + offsets,
                tl.load(source + source_row * size + offsets, mask=offsets < size),
                mask=offsets < size,
            )
