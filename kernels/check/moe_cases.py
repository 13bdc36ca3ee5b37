"""The checked call of a mixture's experts, and the seeded routing and adapters that it shares with other cases."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from shoal.kernels.backend import Backend, ExpertPool
from shoal.kernels.check.case import CaseSizes, CaseWorkload, random_normal
from shoal.kernels.interface.lora import MAX_LORA_PARTS, LoraBatch, MoELoraBatch
from shoal.kernels.interface.quantization import QuantFormat, QuantKind
from shoal.kernels.interface.shapes import PAD_MULTIPLE, GatedActivation

SAMPLE_ACTIVATION = GatedActivation(linear=1.6, cubic=0.07, limit=1.5, shift=0.5)


@dataclass(frozen=True, kw_only=True)
class RoundedSumWorkload(CaseWorkload):
    """Work whose result is a sum of terms that were each rounded to the activations' dtype.

    Two correct backends can round a term to neighbouring numbers, and the terms can cancel. So the relative part of
    the bound is one unit in the last place of each term, and not a share of the sum.
    """

    term_sizes: Callable[[], Tensor]  # gives, for each value of the result, the sum of its terms' absolute values


def moe_workload(
    ops: Backend, rows: int, s: CaseSizes, adapted: bool = False, biased: bool = False, kind: QuantKind | None = None
) -> RoundedSumWorkload:
    """Runs the experts and combines their results. Some choices are for other ranks, and one slot is empty."""
    first = 2
    pool = _seeded_pool(ops, s, biased, kind)
    cells = ops.upload(np.arange(s.num_experts - 2, -2, -1, dtype=np.int32))
    x = random_normal(ops, rows, s.hidden_size, dtype=ops.dtype)
    slots = seeded_expert_ids(ops, rows, s.num_experts + 2 * first)
    weights = random_normal(ops, *slots.shape) / 2
    here = torch.where((slots >= first) & (slots < first + s.num_experts - 1), slots, -1)
    pairs = slots.numel() * (s.num_experts - 1) // (s.num_experts + 2 * first)

    compute = partial(ops.experts, x, slots, pool, cells, first)
    roundings = [compute]
    if adapted:
        gate_up = seeded_lora_batch(
            ops, rows, s.hidden_size, (s.moe_intermediate_size, s.moe_intermediate_size), s.num_experts
        )
        down = seeded_lora_batch(ops, rows, s.moe_intermediate_size, (s.hidden_size,), s.num_experts)
        updates = MoELoraBatch(gate_up, down, ops.upload(np.roll(np.arange(s.num_experts, dtype=np.int32), 3)))
        compute = partial(ops.adapted_experts, x, slots, pool, cells, first, None, updates)
        # A result is rounded twice: before the update of the down projection is added to it, and after.
        without_down = replace(updates, down=replace(down, table=torch.zeros_like(down.table)))
        roundings = [partial(ops.adapted_experts, x, slots, pool, cells, first, None, without_down), compute]

    def term_sizes() -> Tensor:
        return torch.stack([ops.combine(results().abs(), here, weights.abs()) for results in roundings]).sum(0)

    return RoundedSumWorkload(
        lambda: ops.combine(compute(), here, weights),
        bytes_moved=min(pairs, s.num_experts - 1) * pool.data[0].nbytes,
        flops=6 * pairs * s.hidden_size * s.moe_intermediate_size,
        tolerance=0.03 if kind == "int4" else 0,
        term_sizes=term_sizes,
    )


def _seeded_pool(ops: Backend, s: CaseSizes, biased: bool, kind: QuantKind | None) -> ExpertPool:
    if kind:
        codings = (QuantFormat.default_for(kind, s.hidden_size), QuantFormat.default_for(kind, s.moe_intermediate_size))
        pool = ops.new_coded_experts(
            s.num_experts,
            s.hidden_size,
            s.moe_intermediate_size,
            codings=codings,
            gate=SAMPLE_ACTIVATION,
            biased=biased,
        )
    elif biased:
        pool = ops.new_biased_experts(s.num_experts, s.hidden_size, s.moe_intermediate_size, gate=SAMPLE_ACTIVATION)
    else:
        pool = ops.new_experts(s.num_experts, s.hidden_size, s.moe_intermediate_size)
    for cell in range(s.num_experts):
        gate_up = random_normal(ops, 2 * s.moe_intermediate_size, s.hidden_size) / s.hidden_size**0.5
        down = random_normal(ops, s.hidden_size, s.moe_intermediate_size) / s.moe_intermediate_size**0.5
        ops.fill_expert(pool, cell, gate_up, down)
        if biased:
            ops.fill_biases(
                pool, cell, random_normal(ops, 2 * s.moe_intermediate_size), random_normal(ops, s.hidden_size)
            )
    return pool


def seeded_expert_ids(ops: Backend, rows: int, among: int) -> Tensor:
    """Chooses six different experts for each row."""
    every = np.tile(np.arange(among, dtype=np.int32), (rows, 1))
    return ops.upload(np.random.default_rng(0).permuted(every, axis=1)[:, :6].copy())


def seeded_lora_batch(ops: Backend, rows: int, inputs: int, widths: tuple[int, ...], experts: int = 1) -> LoraBatch:
    """Makes three adapters for a site. Rows come in runs, some with no adapter.

    Ranks differ, and one adapter leaves the first part alone.
    """
    ranks = [[16, 16, 16, 16], [0, 48, 16, 0], [32, 16, 16, 16]]
    table = np.zeros((len(ranks), MAX_LORA_PARTS, 2), np.int64)
    blocks = []
    for slot, own in enumerate(ranks):
        end = 0
        for part, (rank, width) in enumerate(zip(own, widths, strict=False)):
            table[slot, part] = end, rank
            end += experts * rank * sum(math.ceil(size / PAD_MULTIPLE) * PAD_MULTIPLE for size in (inputs, width))
        blocks.append((random_normal(ops, end) / (32 * inputs) ** 0.25).to(ops.dtype))
    slots = np.arange(rows, dtype=np.int32) // max(1, rows // 13) % 4 - 1
    addresses = ops.upload(np.array([block.data_ptr() for block in blocks]))
    return LoraBatch(ops.upload(slots), ops.upload(table.reshape(len(ranks), -1)), addresses, blocks, inputs, widths)
