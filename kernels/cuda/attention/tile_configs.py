"""Defines the query tiles that attention is launched with, and the trial that checks their bits on this GPU.

On an H200, the prefill tile took 2,700 µs for 4,096 tokens at the end of 16,384. Sharing a split among 16 sequences and
the kernel that merges splits have not been timed, nor has any tile over a quantized cache or for heads of 512.
"""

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
    """The number of queries that a program takes at once, and the warps and pipeline stages that it runs with."""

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
    """Returns how many query heads one program takes. Under MLA it is at most 16, since a latent is so wide."""
    if heads.latent:
        return max(n for n in range(1, 17) if heads.queries % n == 0)
    return heads.group


def padded_width(size: int) -> int:
    """Rounds `size` up to a power of two, and to at least the 16 that `tl.dot` needs."""
    return int(triton.next_power_of_2(max(size, 16)))


def tiling_variants(heads: Heads, dtype: torch.dtype, target: GpuTarget) -> KernelVariants[AttentionTiling]:
    """Returns the reference tiling and the fastest known one for this kind of layer.

    The reference has one tile for every job, so all its jobs run the same instructions.
    """
    width = padded_width(heads.latent or heads.size)

    def tile(queries: int, warps: int, stages: int) -> AttentionTile:
        return AttentionTile(max(queries, padded_width(query_heads_per_program(heads))), warps, stages)

    warps = 8 if width > 128 else 4
    stages = 2 if width * dtype.itemsize <= 1024 else 1
    small = tile(16, warps, stages)
    if heads.latent or dtype == torch.float32:
        return KernelVariants(AttentionTiling(small, small, small, small))
    if width > 256:  # 64 such queries and their results would fit in neither shared memory nor registers
        return KernelVariants(
            AttentionTiling(small, small, small, small), AttentionTiling(tile(32, warps, stages), small, small, small)
        )
    large = tile(64, warps, stages)
    reference = AttentionTiling(large, large, large, large)
    if width > 128:
        return KernelVariants(reference, AttentionTiling(large, small, large, small))
    narrow = tile(16, 4 if heads.coded else 2, 3)  # two warps would spill the widened codes
    if target.capability != 90:
        return KernelVariants(reference, AttentionTiling(large, narrow, large, large))
    # Measured on an H200. A few jobs cannot hide each other's waits for memory, so each reads far ahead.
    deep = tile(64, 4, 5)
    return KernelVariants(reference, AttentionTiling(tile(128, 8, 5), narrow, deep, deep))


def new_attention_trial(
    backend: Backend,
    heads: Heads,
    attend: Callable[[AttentionTiling, HostBatch, Batch[Tensor], Tensor, Tensor], Tensor],
) -> VariantTrial[AttentionTiling]:
    """Returns a trial that uses every tile: one step has a prompt among many sequences, and one a single sequence.

    `attend` also takes the queries and the cache. In every other channel the values cancel in pairs that have equal
    keys, so the result there is all rounding error, which shows any change in the order of addition.
    """
    normal = seeded_normal(backend.device)
    length = 160
    qkv = normal(length // 32, 2, 16, heads.queries + 2 * heads.kv, heads.size)
    keys, values = qkv[..., heads.queries :, :].chunk(2, dim=3)
    keys[:, 1] = keys[:, 0]
    values[:, 0, ..., ::2] *= 1024  # or the error would be too small for float16
    values[:, 1, ..., ::2] = -values[:, 0, ..., ::2]
    values[-1] = 0  # the queries see only some of these

    def new_batch(query_lens: list[int]) -> tuple[HostBatch, Batch[Tensor]]:
        host = empty_batch()
        for query_len in query_lens:
            host.positions.extend(range(length - query_len, length))
            host.pages.extend(range(math.ceil(length / backend.page_size)))
            host.query_starts.append(len(host.positions))
            host.page_starts.append(len(host.pages))
        host.slots = host.positions
        host.annex_starts = host.page_starts
        return host, host.map(lambda numbers: backend.upload(np.array(numbers, np.int32)))

    cache = backend.new_cache(math.ceil(length / backend.page_size), heads)
    no_rotation = torch.zeros(length, heads.size, device=backend.device)
    no_rotation[:, : heads.size // 2] = 1
    queries = backend.rope_store(qkv.view(length, -1), no_rotation, None, heads, cache, new_batch([length])[1])
    steps = [new_batch([16, *[1] * FEW_SEQUENCES]), new_batch([1])]

    def run(tiling: AttentionTiling) -> Tensor:
        return torch.cat([attend(tiling, host, batch, queries[: len(host.positions)], cache) for host, batch in steps])

    return run
