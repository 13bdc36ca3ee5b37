"""The kernels of a mixture. None tells the host anything, so a graph can hold them all."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.backend import ExpertPool
from shoal.kernels.cuda.activations import apply_gate
from shoal.kernels.cuda.gemm.matmul import REFERENCE_TILES, MatmulTiles, dot_tiles
from shoal.kernels.cuda.lora import LoraItems, apply_lora, moe_lora_keys_kernel
from shoal.kernels.cuda.quantization import quant_kernel_options, quantized_dot_tiles
from shoal.kernels.cuda.runtime.launch import KernelLauncher
from shoal.kernels.cuda.runtime.pdl import pdl_prologue
from shoal.kernels.cuda.runtime.target import GpuTarget
from shoal.kernels.cuda.runtime.tuning import KernelTuner, KernelVariants, VariantTrial, seeded_normal
from shoal.kernels.interface.lora import MoELoraBatch
from shoal.kernels.reference.backend import expert_part_sizes

BLOCK = 1024

# The fastest on an H200, each for up to that many pairs in a slot on average.
_TILES = {
    4: MatmulTiles(16, 64, 256, 4),
    24: MatmulTiles(32, 128, 256, 3),
    64: MatmulTiles(64, 128, 128, 3),
    math.inf: MatmulTiles(128, 256, 128, 4, warps=8),
}


@triton.jit
def _first_best(values, index, NONE: tl.constexpr):
    return tl.min(tl.where(values == tl.max(values, 0), index, NONE), 0)


@triton.jit
def route_kernel(
    logits, bias, ids, weights, scale,
    EXPERTS: tl.constexpr, WIDTH: tl.constexpr, TOP_K: tl.constexpr, CHOICES: tl.constexpr, SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, BEST_ALONE: tl.constexpr, NORMALIZE: tl.constexpr,
    USE_PDL: tl.constexpr = False,
):  # fmt: skip
    pdl_prologue(USE_PDL)
    row, expert = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    x = tl.load(logits + row * EXPERTS + expert, mask=expert < EXPERTS, other=-float("inf"))
    if SIGMOID:
        scores = 1 / (1 + tl.exp(-tl.maximum(x, -80.0)))
    else:
        scores = tl.exp(x - tl.max(x, 0))
        scores /= tl.sum(scores, 0)
    merits = scores
    if bias is not None:
        merits += tl.load(bias + expert, mask=expert < EXPERTS, other=0.0)
    merits = tl.where(expert < EXPERTS, tl.where(merits == merits, merits, -1e37), -float("inf"))

    if GROUPS > 1:
        group, worth = expert // (EXPERTS // GROUPS), tl.full((WIDTH,), -float("inf"), tl.float32)
        for g in range(GROUPS):
            members = tl.where(group == g, merits, -float("inf"))
            others = tl.where(expert == _first_best(members, expert, WIDTH), -float("inf"), members)
            worth = tl.where(group == g, tl.max(members, 0) + (0.0 if BEST_ALONE else tl.max(others, 0)), worth)
        for _ in range(TOP_GROUPS):
            worth = tl.where(group == _first_best(worth, group, WIDTH), -float("inf"), worth)
        merits = tl.where(worth == -float("inf"), merits, -float("inf"))

    choice, chosen = tl.arange(0, CHOICES), tl.zeros((CHOICES,), tl.float32)
    for j in range(TOP_K):
        best = _first_best(merits, expert, WIDTH)
        tl.store(ids + row * TOP_K + j, best)
        chosen = tl.where(choice == j, tl.sum(tl.where(expert == best, scores, 0.0), 0), chosen)
        merits = tl.where(expert == best, -float("inf"), merits)
    if NORMALIZE:
        chosen /= tl.sum(chosen, 0) + 1e-20
    tl.store(weights + row * TOP_K + choice, chosen * scale, mask=choice < TOP_K)


@triton.jit(do_not_specialize=["first", "step"], do_not_specialize_on_alignment=["real", "copies", "counts"])
def place_kernel(
    ids, real, copies, counts, slots, first, step, stride,
    TOP_K: tl.constexpr, CHOICES: tl.constexpr, USE_PDL: tl.constexpr = False,
):  # fmt: skip
    pdl_prologue(USE_PDL)
    row, choice = tl.program_id(0), tl.arange(0, CHOICES)
    own = (choice < TOP_K) & (row < tl.load(real)) & (row % step == first)
    expert = tl.load(ids + row * TOP_K + choice, mask=own, other=0)
    turn = tl.atomic_add(counts + expert, 1, mask=own, sem="relaxed")
    copy = tl.where(own, turn % tl.load(copies + expert * stride), 0)
    slot = tl.load(copies + expert * stride + 1 + copy, mask=own, other=-1)
    tl.store(slots + row * TOP_K + choice, slot, mask=choice < TOP_K)


@triton.jit(do_not_specialize=["count", "first"], do_not_specialize_on_alignment=["cells"])
def sort_kernel(slots, cells, pairs, spans, count, first, BLOCK: tl.constexpr, USE_PDL: tl.constexpr = False):
    """A program lists one slot's pairs, after those of all lower slots. `spans` is [slots, start or length]."""
    pdl_prologue(USE_PDL)
    slot, start, length = first + tl.program_id(0), 0, 0
    for begin in range(0, count, BLOCK):
        pair = begin + tl.arange(0, BLOCK)
        wanted = tl.load(slots + pair, mask=pair < count, other=-1)
        start += tl.sum(((wanted >= first) & (wanted < slot)).to(tl.int32), 0)
    for begin in range(0, count, BLOCK):
        pair = begin + tl.arange(0, BLOCK)
        own = (tl.load(slots + pair, mask=pair < count, other=-1) == slot).to(tl.int32)
        tl.store(pairs + start + length + tl.cumsum(own, 0) - 1, pair, mask=own > 0)
        length += tl.sum(own, 0)
    tl.store(spans + 2 * tl.program_id(0), start)
    tl.store(spans + 2 * tl.program_id(0) + 1, tl.where(tl.load(cells + tl.program_id(0)) < 0, 0, length))


@triton.jit(do_not_specialize_on_alignment=["cells"])
def grouped_gemm_kernel(
    x, pool, biases, cells, pairs, spans, lifts, out, cell_size, width, inputs, linear, cubic, limit, shift,
    SLOTS: tl.constexpr, PADDED_SLOTS: tl.constexpr, PAIRS_A_ROW: tl.constexpr, GATE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    KIND: tl.constexpr, GROUP: tl.constexpr, NARROW: tl.constexpr, USE_PDL: tl.constexpr = False,
):  # fmt: skip
    """Each slot's pairs are cut into tiles, and the tiles of all slots are numbered in a row."""
    pdl_prologue(USE_PDL)
    every, tile = tl.arange(0, PADDED_SLOTS), tl.program_id(0)
    tiles = tl.cdiv(tl.load(spans + 2 * every + 1, mask=every < SLOTS, other=0), ROWS)
    passed = tl.cumsum(tiles, 0) <= tile
    slot = tl.sum(passed.to(tl.int32), 0)
    if slot < SLOTS:
        nth = (tile - tl.sum(tl.where(passed, tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)[:, None]
        live = nth < tl.load(spans + 2 * slot + 1)
        pair = tl.load(pairs + tl.load(spans + 2 * slot) + nth, mask=live, other=0).to(tl.int64)
        column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
        cell = tl.load(cells + slot).to(tl.int64) * cell_size
        rows = x + pair // PAIRS_A_ROW * inputs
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
        if lifts is not None:
            first += tl.load(lifts + 2 * pair * width + column, mask=mask, other=0.0)
            second += tl.load(lifts + (2 * pair + 1) * width + column, mask=mask, other=0.0)
        if GATE:
            first = apply_gate(first, second, linear, cubic, limit, shift)
        tl.store(out + pair * width + column, first.to(out.dtype.element_ty), mask=mask)


@triton.jit
def combine_kernel(
    slots, weights, results, out, width, TOP_K: tl.constexpr, BLOCK: tl.constexpr, USE_PDL: tl.constexpr = False
):
    pdl_prologue(USE_PDL)
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for j in tl.static_range(TOP_K):
        pair = row * TOP_K + j
        there = tl.load(slots + pair) >= 0
        result = tl.load(results + pair * width + column, mask=there & (column < width), other=0.0)
        total += result.to(tl.float32) * tl.where(there, tl.load(weights + pair), 0.0)
    tl.store(out + row * width + column, total, mask=column < width)


@triton.jit(do_not_specialize_on_alignment=["chosen"])
def fetch_kernel(source, chosen, out, size, BLOCK: tl.constexpr):
    """`source` is pinned host memory, read over the bus. A few programs for each row fill the bus, and leave
    the rest of the chip to compute."""
    row = tl.program_id(0).to(tl.int64)
    wanted = tl.load(chosen + row).to(tl.int64)
    if wanted >= 0:
        for start in range(tl.program_id(1) * BLOCK, size, tl.num_programs(1) * BLOCK):
            at = start + tl.arange(0, BLOCK)
            tl.store(out + row * size + at, tl.load(source + wanted * size + at, mask=at < size), mask=at < size)


def choose_tiles(
    launch: KernelLauncher, target: GpuTarget, tuner: KernelTuner, pool: ExpertPool, slots: Tensor, held: int
) -> MatmulTiles:
    """Returns the tiles for a step with those choices, on a rank that holds that many slots."""
    rows, top_k = slots.shape
    dtype = pool.data.dtype
    most_pairs = next(most for most in _TILES if rows * top_k <= most * held)
    if dtype.itemsize != 2 or pool.codings:  # these take more registers
        variants = KernelVariants(REFERENCE_TILES, _TILES[min(most_pairs, 64)])
    elif target.has_tuned_tiles:
        variants = KernelVariants(REFERENCE_TILES, _TILES[most_pairs])
    else:
        likeliest_first = dict.fromkeys([_TILES[most_pairs], *_TILES.values()])
        variants = KernelVariants(REFERENCE_TILES, None, [tiles for tiles in likeliest_first if tiles.fits(target)])

    def new_trial() -> VariantTrial[MatmulTiles]:
        """Sends random rows to the first layer's experts, evenly."""
        x = seeded_normal(slots.device)(max(rows, 16), pool.width, dtype=dtype)
        cells = torch.arange(min(held, len(pool.data)), dtype=torch.int32, device=x.device)
        even = torch.arange(len(x) * top_k, dtype=torch.int32, device=x.device).view(-1, top_k) % len(cells)

        def run(tiles: MatmulTiles) -> Tensor:
            out = x.new_empty(len(x), top_k * pool.width)
            run_experts(launch, tiles, x, even, pool, cells, 0, out, None)
            return out

        return run

    problem = ("experts", most_pairs, held, pool.width, pool.inner, pool.biased, pool.codings, dtype)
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
    count, held = slots.numel(), len(cells)
    pairs, spans = (torch.empty(size, dtype=torch.int32, device=x.device) for size in (count, 2 * held))
    if updates:
        pairs.fill_(-1)
    launch(sort_kernel, (held,), slots, cells, pairs, spans, count, first, BLOCK=BLOCK)
    parts, codings = pool.data.split(expert_part_sizes(pool), 1), pool.codings or (None, None)

    def multiply(left: Tensor, to: Tensor, width: int, pairs_a_row: int, gated: bool, lifts: Tensor | None) -> None:
        nth = 0 if gated else 1
        weights, biases = parts[nth], parts[2 + nth] if pool.biased else None
        columns = tiles.columns(gated)
        launch(
            grouped_gemm_kernel, (min(count, count // tiles.rows + held), triton.cdiv(width, columns)),
            left, weights, biases, cells, pairs, spans, lifts, to, pool.data.stride(0), width, left.shape[1],
            *pool.gate, **quant_kernel_options(codings[nth]),
            SLOTS=held, PADDED_SLOTS=triton.next_power_of_2(held), PAIRS_A_ROW=pairs_a_row, GATE=gated,
            ROWS=tiles.rows, COLUMNS=columns, DEPTH=tiles.k_bytes // x.itemsize,
            num_stages=tiles.stages, num_warps=tiles.warps,
        )  # fmt: skip

    inner, lifts, top_k = x.new_empty(count, pool.inner), None, slots.shape[1]
    if updates:
        keys, lifts = torch.empty_like(pairs), x.new_zeros(count, 2 * pool.inner, dtype=torch.float32)
        whose = (pairs, slots, cells, updates.experts, updates.down.rows)
        launch(moe_lora_keys_kernel, (triton.cdiv(count, BLOCK),), *whose, keys, count, first, TOP_K=top_k, BLOCK=BLOCK)
        apply_lora(launch, lifts, x, updates.gate_up, LoraItems(keys, pairs, top_k), x.dtype)
    multiply(x, inner, pool.inner, top_k, True, lifts)
    multiply(inner, out, pool.width, 1, False, None)
    if updates:
        apply_lora(launch, out, inner, updates.down, LoraItems(keys, pairs), x.dtype)
