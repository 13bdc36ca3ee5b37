"""The tiles of queries that attention is launched with, and the trial which shows that they agree on this chip."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from shoal.kernels.backend import Backend
from shoal.kernels.batch import Batch, HostBatch, empty_batch
from shoal.kernels.cuda.runtime.target import GpuTarget
from shoal.kernels.cuda.runtime.tuning import KernelVariants, VariantTrial, seeded_normal
from shoal.kernels.interface.shapes import Heads

FEW_SEQUENCES = 8


class AttentionTile(NamedTuple):
    queries: int
    warps: int
    stages: int


@dataclass(frozen=True)
class AttentionTiling:
    """The tile for each kind of job."""

    prompt: AttentionTile
    narrow: AttentionTile
    wide: AttentionTile
    few: AttentionTile  # for all split jobs in a step of FEW_SEQUENCES or fewer


def query_heads_per_program(heads: Heads) -> int:
    """Returns the query heads that a program takes. A latent is so wide that all of its own would not fit."""
    return max(n for n in range(1, 17) if heads.queries % n == 0) if heads.latent else heads.group


def padded_width(size: int) -> int:
    return int(triton.next_power_of_2(max(size, 16)))


def tiling_variants(heads: Heads, dtype: torch.dtype, target: GpuTarget) -> KernelVariants[AttentionTiling]:
    """The reference has one tile for every job, so all its jobs run the same instructions."""
    width = padded_width(heads.latent or heads.size)

    def tile(queries: int, warps: int, stages: int) -> AttentionTile:
        return AttentionTile(max(queries, padded_width(query_heads_per_program(heads))), warps, stages)

    usual = (8 if width > 128 else 4, 2 if width * dtype.itemsize <= 1024 else 1)
    small = tile(16, *usual)
    if heads.latent or dtype == torch.float32:
        return KernelVariants(AttentionTiling(small, small, small, small))
    large = tile(64, *usual)
    reference = AttentionTiling(large, large, large, large)
    if width > 128 or heads.coded:
        return KernelVariants(reference, AttentionTiling(large, small, large, small))
    if target.capability != 90:
        return KernelVariants(reference, AttentionTiling(large, tile(16, 2, 3), large, large))
    # Measured on an H200. A few jobs cannot hide each other's waits for memory, so each reads far ahead.
    deep = tile(64, 4, 5)
    return KernelVariants(reference, AttentionTiling(tile(128, 8, 5), tile(16, 2, 3), deep, deep))


def new_attention_trial(
    ops: Backend, heads: Heads, attend: Callable[[AttentionTiling, HostBatch, Batch[Tensor], Tensor, Tensor], Tensor]
) -> VariantTrial[AttentionTiling]:
    """Attends in a step with a prompt among many sequences, and in one of a single sequence. They use every tile.

    `attend` also takes the queries and the cache. In every other channel the values cancel in pairs that have equal
    keys, so the result there is all rounding error, which shows any change in the order of addition.
    """
    normal = seeded_normal(ops.device)
    length = 160
    qkv = normal(length // 32, 2, 16, heads.queries + 2 * heads.kv, heads.size)
    keys, values = qkv[..., heads.queries :, :].chunk(2, dim=3)
    keys[:, 1] = keys[:, 0]
    values[:, 0, ..., ::2] *= 1024  # or the error would be too small for float16
    values[:, 1, ..., ::2] = -values[:, 0, ..., ::2]
    values[-1] = 0  # the queries see only some of these

    def new_batch(heights: list[int]) -> tuple[HostBatch, Batch[Tensor]]:
        host = empty_batch()
        for height in heights:
            host.positions.extend(range(length - height, length))
            host.pages.extend(range(math.ceil(length / ops.page_size)))
            host.query_starts.append(len(host.positions))
            host.page_starts.append(len(host.pages))
        host.slots = host.positions
        host.annex_starts = host.page_starts
        return host, host.map(lambda numbers: ops.upload(np.array(numbers, np.int32)))

    cache = ops.new_cache(math.ceil(length / ops.page_size), heads)
    no_rotation = torch.zeros(length, heads.size, device=ops.device)
    no_rotation[:, : heads.size // 2] = 1
    queries = ops.rope_store(qkv.view(length, -1), no_rotation, None, heads, cache, new_batch([length])[1])
    steps = [new_batch([16, *[1] * FEW_SEQUENCES]), new_batch([1])]

    def run(tiling: AttentionTiling) -> Tensor:
        return torch.cat([attend(tiling, host, batch, queries[: len(host.positions)], cache) for host, batch in steps])

    return run
