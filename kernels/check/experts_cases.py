"""The checked call of a mixture's experts, and the seeded routing and adapters that it shares with other cases."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from shoal.kernels.backend import Backend, ExpertPool
from shoal.kernels.check.work import Sizes, Work, normal
from shoal.kernels.coding import Coding, Kind
from shoal.kernels.shapes import GRAIN, Gate
from shoal.kernels.updates import MAX_PARTS, ExpertUpdates, Updates

GATE = Gate(linear=1.6, cubic=0.07, limit=1.5, shift=0.5)


@dataclass(frozen=True, kw_only=True)
class RoundedSum(Work):
    """Work whose result is a sum of terms that were each rounded to the activations' dtype.

    Two correct backends can round a term to neighbouring numbers, and the terms can cancel. So the relative part of
    the bound is one unit in the last place of each term, and not a share of the sum.
    """

    term_sizes: Callable[[], Tensor]  # gives, for each value of the result, the sum of its terms' absolute values


def experts_work(
    ops: Backend, rows: int, s: Sizes, adapted: bool = False, biased: bool = False, kind: Kind | None = None
) -> RoundedSum:
    """Runs the experts and combines their results. Some choices are for other ranks, and one slot is empty."""
    first = 2
    pool = _seeded_pool(ops, s, biased, kind)
    cells = ops.upload(np.arange(s.experts - 2, -2, -1, dtype=np.int32))
    x = normal(ops, rows, s.width, dtype=ops.dtype)
    slots = seeded_choices(ops, rows, s.experts + 2 * first)
    weights = normal(ops, *slots.shape) / 2
    here = torch.where((slots >= first) & (slots < first + s.experts - 1), slots, -1)
    pairs = slots.numel() * (s.experts - 1) // (s.experts + 2 * first)

    compute = partial(ops.experts, x, slots, pool, cells, first)
    roundings = [compute]
    if adapted:
        gate_up = seeded_updates(ops, rows, s.width, (s.inner, s.inner), s.experts)
        down = seeded_updates(ops, rows, s.inner, (s.width,), s.experts)
        updates = ExpertUpdates(gate_up, down, ops.upload(np.roll(np.arange(s.experts, dtype=np.int32), 3)))
        compute = partial(ops.adapted_experts, x, slots, pool, cells, first, None, updates)
        # A result is rounded twice: before the update of the down projection is added to it, and after.
        without_down = replace(updates, down=replace(down, table=torch.zeros_like(down.table)))
        roundings = [partial(ops.adapted_experts, x, slots, pool, cells, first, None, without_down), compute]

    def term_sizes() -> Tensor:
        return torch.stack([ops.combine(results().abs(), here, weights.abs()) for results in roundings]).sum(0)

    return RoundedSum(
        lambda: ops.combine(compute(), here, weights),
        bytes=min(pairs, s.experts - 1) * pool.data[0].nbytes,
        flops=6 * pairs * s.width * s.inner,
        tolerance=0.03 if kind == "int4" else 0,
        term_sizes=term_sizes,
    )


def _seeded_pool(ops: Backend, s: Sizes, biased: bool, kind: Kind | None) -> ExpertPool:
    if kind:
        codings = (Coding.usual(kind, s.width), Coding.usual(kind, s.inner))
        pool = ops.new_coded_experts(s.experts, s.width, s.inner, codings=codings, gate=GATE, biased=biased)
    elif biased:
        pool = ops.new_biased_experts(s.experts, s.width, s.inner, gate=GATE)
    else:
        pool = ops.new_experts(s.experts, s.width, s.inner)
    for cell in range(s.experts):
        gate_up = normal(ops, 2 * s.inner, s.width) / s.width**0.5
        down = normal(ops, s.width, s.inner) / s.inner**0.5
        ops.fill_expert(pool, cell, gate_up, down)
        if biased:
            ops.fill_biases(pool, cell, normal(ops, 2 * s.inner), normal(ops, s.width))
    return pool


def seeded_choices(ops: Backend, rows: int, among: int) -> Tensor:
    """Chooses six different experts for each row."""
    every = np.tile(np.arange(among, dtype=np.int32), (rows, 1))
    return ops.upload(np.random.default_rng(0).permuted(every, axis=1)[:, :6].copy())


def seeded_updates(ops: Backend, rows: int, inputs: int, widths: tuple[int, ...], experts: int = 1) -> Updates:
    """Makes three adapters for a site. Rows come in runs, some with no adapter.

    Ranks differ, and one adapter leaves the first part alone.
    """
    ranks = [[16, 16, 16, 16], [0, 48, 16, 0], [32, 16, 16, 16]]
    table = np.zeros((len(ranks), MAX_PARTS, 2), np.int64)
    blocks = []
    for slot, own in enumerate(ranks):
        end = 0
        for part, (rank, width) in enumerate(zip(own, widths, strict=False)):
            table[slot, part] = end, rank
            end += experts * rank * sum(math.ceil(size / GRAIN) * GRAIN for size in (inputs, width))
        blocks.append((normal(ops, end) / (32 * inputs) ** 0.25).to(ops.dtype))
    slots = np.arange(rows, dtype=np.int32) // max(1, rows // 13) % 4 - 1
    addresses = ops.upload(np.array([block.data_ptr() for block in blocks]))
    return Updates(ops.upload(slots), ops.upload(table.reshape(len(ranks), -1)), addresses, blocks, inputs, widths)
