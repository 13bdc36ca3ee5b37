"""Triton kernels for MoE layers: routing, placement, the experts' products and their weighted sum.

A *pair* is a token and one of its chosen experts. A *slot* is one copy of an expert on some rank, and a *cell* is the
row of the `ExpertPool` that holds a slot's weights. One kernel sorts the pairs by slot, and two grouped products read
the tokens in place. No kernel reports anything to the host, so a graph can hold them all.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.cuda.activations import apply_gate
from shoal.kernels.cuda.gemm.matmul import REFERENCE_TILES, MatmulTiles, dot_tiles
from shoal.kernels.cuda.lora import LoraItems, apply_lora, moe_lora_keys_kernel
from shoal.kernels.cuda.quantization import quant_kernel_options, quantized_dot_tiles
from shoal.kernels.cuda.runtime.launch import KernelLauncher
from shoal.kernels.cuda.runtime.pdl import pdl_prologue
from shoal.kernels.cuda.runtime.target import GpuTarget
from shoal.kernels.cuda.runtime.tuning import KernelTuner, KernelVariants, VariantTrial, seeded_normal
from shoal.kernels.interface.lora import MoELoraBatch
from shoal.kernels.interface.moe import ExpertPool
from shoal.kernels.reference.backend import expert_part_sizes

BLOCK = 1024

# The fastest tiles on an H200, by the largest mean number of pairs in a slot that each serves.
_TILES = {
    4: MatmulTiles(16, 64, 256, 4),
    24: MatmulTiles(32, 128, 256, 3),
    64: MatmulTiles(64, 128, 128, 3),
    math.inf: MatmulTiles(128, 256, 128, 4, warps=8),
}


@triton.jit
def _first_best(values, index, NONE: tl.constexpr):
    """Returns the lowest `index` at which `values` has its maximum."""
    return tl.min(tl.where(values == tl.max(values, 0), index, NONE), 0)


@triton.jit
def route_kernel(
    logits, bias, ids, weights, scale,
    EXPERTS: tl.constexpr, WIDTH: tl.constexpr, TOP_K: tl.constexpr, CHOICES: tl.constexpr, SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, BEST_ALONE: tl.constexpr, NORMALIZE: tl.constexpr,
    USE_PDL: tl.constexpr = False,
):  # fmt: skip
    """Chooses one token's TOP_K experts and their weights, as `Routing` describes."""
    pdl_prologue(USE_PDL)
    row = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, WIDTH)
    x = tl.load(logits + row * EXPERTS + expert, mask=expert < EXPERTS, other=-float("inf"))
    if SIGMOID:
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
        best = _first_best(biased_scores, expert, WIDTH)
        tl.store(ids + row * TOP_K + j, best)
        chosen = tl.where(choice == j, tl.sum(tl.where(expert == best, scores, 0.0), 0), chosen)
        biased_scores = tl.where(expert == best, -float("inf"), biased_scores)
    if NORMALIZE:
        chosen /= tl.sum(chosen, 0) + 1e-20
    tl.store(weights + row * TOP_K + choice, chosen * scale, mask=choice < TOP_K)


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


@triton.jit(do_not_specialize_on_alignment=["cells"])
def grouped_gemm_kernel(
    x, pool, biases, cells, pairs, spans, lora_updates, out, cell_size, width, inputs, linear, cubic, limit, shift,
    SLOTS: tl.constexpr, PADDED_SLOTS: tl.constexpr, PAIRS_PER_ROW: tl.constexpr, GATE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    KIND: tl.constexpr, GROUP: tl.constexpr, NARROW: tl.constexpr, USE_PDL: tl.constexpr = False,
):  # fmt: skip
    """Multiplies one tile of one slot's pairs by that slot's weights.

    Each slot's pairs are cut into tiles, and the tiles of all slots are numbered consecutively. `lora_updates`, if
    given, is added to the gates and values before the activation.
    """
    pdl_prologue(USE_PDL)
    all_slots = tl.arange(0, PADDED_SLOTS)
    tile = tl.program_id(0)
    tiles = tl.cdiv(tl.load(spans + 2 * all_slots + 1, mask=all_slots < SLOTS, other=0), ROWS)
    is_earlier = tl.cumsum(tiles, 0) <= tile
    slot = tl.sum(is_earlier.to(tl.int32), 0)
    if slot < SLOTS:
        index = (tile - tl.sum(tl.where(is_earlier, tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)[:, None]
        live = index < tl.load(spans + 2 * slot + 1)
        pair = tl.load(pairs + tl.load(spans + 2 * slot) + index, mask=live, other=0).to(tl.int64)
        column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
        cell = tl.load(cells + slot).to(tl.int64) * cell_size
        rows = x + pair // PAIRS_PER_ROW * inputs
        if KIND:
            first, second = quantized_dot_tiles(
                rows, live, pool + cell, None, None, column, width, inputs, GATE, ROWS, COLUMNS, KIND, GROUP, NARROW
            )
        else:
            first, second = dot_tiles(rows, live, pool + cell, column, width, inputs, GATE, ROWS, COLUMNS, DEPTH)
        mask = live & (column < width)
        if biases is not None:
            first += tl.load(biases + cell + column, mask=column < width, other=0.0).to(tl.float32)
            if GATE:
                second += tl.load(biases + cell + width + column, mask=column < width, other=0.0).to(tl.float32)
        if lora_updates is not None:
            first += tl.load(lora_updates + 2 * pair * width + column, mask=mask, other=0.0)
            second += tl.load(lora_updates + (2 * pair + 1) * width + column, mask=mask, other=0.0)
        if GATE:
            first = apply_gate(first, second, linear, cubic, limit, shift)
        tl.store(out + pair * width + column, first.to(out.dtype.element_ty), mask=mask)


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


def choose_tiles(
    launch: KernelLauncher, target: GpuTarget, tuner: KernelTuner, pool: ExpertPool, slots: Tensor, num_slots: int
) -> MatmulTiles:
    """Returns the tiles for a step whose pairs go to `slots` [tokens, top_k], on a rank with `num_slots` slots."""
    num_tokens, top_k = slots.shape
    dtype = pool.data.dtype
    max_pairs = next(limit for limit in _TILES if num_tokens * top_k <= limit * num_slots)
    if dtype.itemsize != 2 or pool.codings:  # these take more registers
        variants = KernelVariants(REFERENCE_TILES, _TILES[min(max_pairs, 64)])
    elif target.has_tuned_tiles:
        variants = KernelVariants(REFERENCE_TILES, _TILES[max_pairs])
    else:
        likeliest_first = dict.fromkeys([_TILES[max_pairs], *_TILES.values()])
        variants = KernelVariants(REFERENCE_TILES, None, [tiles for tiles in likeliest_first if tiles.fits(target)])

    def new_trial() -> VariantTrial[MatmulTiles]:
        """Sends random rows to the first layer's experts, evenly."""
        x = seeded_normal(slots.device)(max(num_tokens, 16), pool.width, dtype=dtype)
        cells = torch.arange(min(num_slots, len(pool.data)), dtype=torch.int32, device=x.device)
        even_slots = torch.arange(len(x) * top_k, dtype=torch.int32, device=x.device).view(-1, top_k) % len(cells)

        def run(tiles: MatmulTiles) -> Tensor:
            out = x.new_empty(len(x), top_k * pool.width)
            run_experts(launch, tiles, x, even_slots, pool, cells, 0, out, None)
            return out

        return run

    problem = ("experts", max_pairs, num_slots, pool.width, pool.inner, pool.biased, pool.codings, dtype)
    return tuner.choose(problem, variants, new_trial)


def run_experts(
    launch: KernelLauncher,
    tiles: MatmulTiles,
    x: Tensor,
    slots: Tensor,
    pool: ExpertPool,
    cells: Tensor,
    first: int,
    out: Tensor,
    updates: MoELoraBatch | None,
) -> None:
    """Runs this rank's experts on their pairs, and writes the results to `out` [tokens, top_k * hidden_size].

    `first` is the number of this rank's first slot, and `cells` has the cell of each of its slots, or -1.
    """
    num_pairs = slots.numel()
    num_slots = len(cells)
    pairs = torch.empty(num_pairs, dtype=torch.int32, device=x.device)
    spans = torch.empty(2 * num_slots, dtype=torch.int32, device=x.device)
    if updates:
        pairs.fill_(-1)
    launch(sort_kernel, (num_slots,), slots, cells, pairs, spans, num_pairs, first, BLOCK=BLOCK)
    parts = pool.data.split(expert_part_sizes(pool), 1)
    quant_formats = pool.codings or (None, None)

    def multiply(
        left: Tensor, result: Tensor, width: int, pairs_per_row: int, gated: bool, lora_updates: Tensor | None
    ) -> None:
        part = 0 if gated else 1
        weights = parts[part]
        biases = parts[2 + part] if pool.biased else None
        columns = tiles.columns(gated)
        max_tiles = min(num_pairs, num_pairs // tiles.rows + num_slots)
        launch(
            grouped_gemm_kernel, (max_tiles, triton.cdiv(width, columns)),
            left, weights, biases, cells, pairs, spans, lora_updates, result,
            pool.data.stride(0), width, left.shape[1],
            *pool.gate, **quant_kernel_options(quant_formats[part]),
            SLOTS=num_slots, PADDED_SLOTS=triton.next_power_of_2(num_slots), PAIRS_PER_ROW=pairs_per_row, GATE=gated,
            ROWS=tiles.rows, COLUMNS=columns, DEPTH=tiles.k_bytes // x.itemsize,
            num_stages=tiles.stages, num_warps=tiles.warps,
        )  # fmt: skip

    intermediate = x.new_empty(num_pairs, pool.inner)
    lora_updates = None
    top_k = slots.shape[1]
    if updates:
        keys = torch.empty_like(pairs)
        lora_updates = x.new_zeros(num_pairs, 2 * pool.inner, dtype=torch.float32)
        key_inputs = (pairs, slots, cells, updates.experts, updates.down.rows)
        grid = (triton.cdiv(num_pairs, BLOCK),)
        launch(moe_lora_keys_kernel, grid, *key_inputs, keys, num_pairs, first, TOP_K=top_k, BLOCK=BLOCK)
        apply_lora(launch, lora_updates, x, updates.gate_up, LoraItems(keys, pairs, top_k), x.dtype)
    multiply(x, intermediate, pool.inner, top_k, True, lora_updates)
    multiply(intermediate, out, pool.width, 1, False, None)
    if updates:
        apply_lora(launch, out, intermediate, updates.down, LoraItems(keys, pairs), x.dtype)
