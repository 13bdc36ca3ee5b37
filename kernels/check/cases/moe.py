"""Builds the case for a MoE layer's experts, and the seeded routing and LoRA adapters that other cases share."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from shoal.kernels.backend import Backend
from shoal.kernels.check.case import CaseSizes, CaseWorkload, random_normal
from shoal.kernels.interface.lora import MAX_LORA_PARTS, LoraBatch, MoELoraBatch
from shoal.kernels.interface.moe import ExpertPool
from shoal.kernels.interface.quantization import QuantFormat
from shoal.kernels.interface.shapes import PAD_MULTIPLE, GatedActivation

SAMPLE_ACTIVATION = GatedActivation(linear=1.6, cubic=0.07, limit=1.5, shift=0.5)


@dataclass(frozen=True, kw_only=True)
class RoundedSumWorkload(CaseWorkload):
    """A workload whose result is a sum of terms that were each rounded to the activations' dtype.

    Two correct backends can round a term to neighbouring numbers, and the terms can cancel. So the relative part of
    the bound is one unit in the last place of each term, and not a share of the sum.
    """

    term_sizes: Callable[[], Tensor]  # gives, for each value of the result, the sum of its terms' absolute values


def moe_workload(
    backend: Backend,
    num_tokens: int,
    sizes: CaseSizes,
    adapted: bool = False,
    biased: bool = False,
    formats: tuple[QuantFormat, QuantFormat] | None = None,
    gated: bool = True,
) -> RoundedSumWorkload:
    """Runs the experts and combines their results. Some choices are for other ranks, and one slot is empty."""
    first = 2
    pool = _seeded_pool(backend, sizes, biased, formats, gated)
    cells = backend.upload(np.arange(sizes.num_experts - 2, -2, -1, dtype=np.int32))
    x = random_normal(backend, num_tokens, sizes.hidden_size, dtype=backend.dtype)
    slots = seeded_expert_ids(backend, num_tokens, sizes.num_experts + 2 * first)
    weights = random_normal(backend, *slots.shape) / 2
    local_slots = torch.where((slots >= first) & (slots < first + sizes.num_experts - 1), slots, -1)
    pairs = slots.numel() * (sizes.num_experts - 1) // (sizes.num_experts + 2 * first)

    compute = partial(backend.experts, x, slots, pool, cells, first)
    roundings = [compute]
    if adapted:
        gate_up = seeded_lora_batch(
            backend,
            num_tokens,
            sizes.hidden_size,
            (sizes.moe_intermediate_size,) * (2 if gated else 1),
            sizes.num_experts,
        )
        down = seeded_lora_batch(
            backend, num_tokens, sizes.moe_intermediate_size, (sizes.hidden_size,), sizes.num_experts
        )
        updates = MoELoraBatch(gate_up, down, backend.upload(np.roll(np.arange(sizes.num_experts, dtype=np.int32), 3)))
        compute = partial(backend.adapted_experts, x, slots, pool, cells, first, None, updates)
        # A result is rounded twice: before the update of the down projection is added to it, and after.
        without_down = replace(updates, down=replace(down, table=torch.zeros_like(down.table)))
        roundings = [partial(backend.adapted_experts, x, slots, pool, cells, first, None, without_down), compute]

    def term_sizes() -> Tensor:
        return torch.stack([backend.combine(results().abs(), local_slots, weights.abs()) for results in roundings]).sum(
            0
        )

    return RoundedSumWorkload(
        lambda: backend.combine(compute(), local_slots, weights),
        bytes_moved=min(pairs, sizes.num_experts - 1) * pool.data[0].nbytes,
        flops=2 * pairs * pool.width * (pool.up_outputs + pool.inner),
        # A last bit of the gate may change an 8-bit code of the down projection's input.
        tolerance=0.03 if formats and formats[1].w8a8 else 0,
        term_sizes=term_sizes,
    )


def expert_inputs_workload(backend: Backend, num_tokens: int, width: int) -> CaseWorkload:
    """Rounds a product to an activation, and moves the routing weights onto it."""
    product = random_normal(backend, num_tokens, width)
    weights = random_normal(backend, num_tokens, 1)
    return CaseWorkload(lambda: backend.weigh_inputs(backend.activation(product), weights), 2 * product.nbytes)


def _seeded_pool(
    backend: Backend, sizes: CaseSizes, biased: bool, formats: tuple[QuantFormat, QuantFormat] | None, gated: bool
) -> ExpertPool:
    if formats or not gated:
        pool = backend.new_coded_experts(
            sizes.num_experts,
            sizes.hidden_size,
            sizes.moe_intermediate_size,
            codings=formats,
            gate=SAMPLE_ACTIVATION if gated else None,
            biased=biased,
        )
    elif biased:
        pool = backend.new_biased_experts(
            sizes.num_experts, sizes.hidden_size, sizes.moe_intermediate_size, gate=SAMPLE_ACTIVATION
        )
    else:
        pool = backend.new_experts(sizes.num_experts, sizes.hidden_size, sizes.moe_intermediate_size)
    for cell in range(sizes.num_experts):
        gate_up = random_normal(backend, pool.up_outputs, sizes.hidden_size) / sizes.hidden_size**0.5
        down = random_normal(backend, sizes.hidden_size, sizes.moe_intermediate_size) / sizes.moe_intermediate_size**0.5
        backend.fill_expert(pool, cell, gate_up, down)
        if biased:
            backend.fill_biases(
                pool,
                cell,
                random_normal(backend, 2 * sizes.moe_intermediate_size),
                random_normal(backend, sizes.hidden_size),
            )
    return pool


def seeded_expert_ids(backend: Backend, num_tokens: int, num_experts: int) -> Tensor:
    """Returns int32 [num_tokens, 6], with six different experts for each token."""
    all_ids = np.tile(np.arange(num_experts, dtype=np.int32), (num_tokens, 1))
    return backend.upload(np.random.default_rng(0).permuted(all_ids, axis=1)[:, :6].copy())


def seeded_lora_batch(
    backend: Backend, num_tokens: int, inputs: int, widths: tuple[int, ...], experts: int = 1
) -> LoraBatch:
    """Returns three adapters for one matrix. The tokens come in runs, some of which have no adapter.

    Ranks differ, and one adapter leaves the first part alone.
    """
    ranks = [[16, 16, 16, 16], [0, 48, 16, 0], [32, 16, 16, 16]]
    table = np.zeros((len(ranks), MAX_LORA_PARTS, 2), np.int64)
    blocks = []
    for slot, part_ranks in enumerate(ranks):
        end = 0
        for part, (rank, width) in enumerate(zip(part_ranks, widths, strict=False)):
            table[slot, part] = end, rank
            end += experts * rank * sum(math.ceil(size / PAD_MULTIPLE) * PAD_MULTIPLE for size in (inputs, width))
        blocks.append((random_normal(backend, end) / (32 * inputs) ** 0.25).to(backend.dtype))
    slots = np.arange(num_tokens, dtype=np.int32) // max(1, num_tokens // 13) % 4 - 1
    addresses = backend.upload(np.array([block.data_ptr() for block in blocks]))
    return LoraBatch(
        backend.upload(slots), backend.upload(table.reshape(len(ranks), -1)), addresses, blocks, inputs, widths
    )
