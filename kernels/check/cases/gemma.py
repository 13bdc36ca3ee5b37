"""The kernel checks for what Gemma adds: heads of 512, a value norm, attention within an image, and expert scales."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from shoal.kernels.backend import Backend
from shoal.kernels.check.case import CaseSizes, CaseWorkload, KernelCase, new_batch, random_normal
from shoal.kernels.interface.attention import HeadNorms
from shoal.kernels.interface.shapes import Heads

_FULL_HEADS = Heads(8, 1, 512)  # of a full-attention layer of Gemma 4 26B, on one of two ranks
_IMAGE_TOKENS = 21


def gemma_cases(sizes: CaseSizes) -> Iterator[KernelCase]:
    """Yields the cases. Each attention step has a prompt's chunk and a decoding sequence, and so every kind of job."""
    chunks = [(min(sizes.num_prefill_tokens // 8, sizes.context_len), sizes.context_len), (1, 17)]
    yield KernelCase("attention, heads of 512 with a value norm", partial(_widest_workload, chunks=chunks))
    chunks = [(sizes.num_prefill_tokens, sizes.context_len), (1, 17)]
    heads = Heads(sizes.heads.queries, sizes.heads.kv, sizes.heads.size, window=sizes.context_len // 3)
    yield KernelCase("attention with lookahead", partial(_lookahead_workload, chunks=chunks, heads=heads))
    yield KernelCase(
        "scale_by_expert", partial(_expert_scales_workload, num_tokens=sizes.num_decode_seqs, experts=sizes.num_experts)
    )


def _widest_workload(backend: Backend, chunks: list[tuple[int, int]]) -> CaseWorkload:
    heads = _FULL_HEADS
    host, batch = new_batch(backend, chunks)
    cache = backend.new_cache(len(host.pages), heads)
    cache.copy_(random_normal(backend, *cache.shape))
    qkv = 3 * random_normal(backend, len(host.positions), (heads.queries + 2 * heads.kv) * heads.size)
    only_queries = qkv[:, : heads.queries * heads.size].contiguous()  # of a layer that shares another's KV
    angles = random_normal(backend, max(host.positions) + 1, heads.size // 2)
    rotations = torch.cat([angles.cos(), angles.sin()], 1)
    query_norm, key_norm, value_norm = random_normal(backend, 3, heads.size)
    norms = HeadNorms(query_norm, key_norm, 1e-6, value_norm)
    backend.prepare(host, batch, None)

    def run() -> tuple[torch.Tensor, ...]:
        queries = backend.rope_store(qkv, rotations, norms, heads, cache, batch).to(backend.dtype)
        alone = backend.rope_store(only_queries, rotations, norms, replace(heads, kv=0), cache, batch)
        return cache, alone, backend.attention(queries, heads, cache, batch)

    return CaseWorkload(run, cache.nbytes, sum(p + 1 for p in host.positions) * 4 * heads.queries * heads.size)


def _lookahead_workload(backend: Backend, chunks: list[tuple[int, int]], heads: Heads) -> CaseWorkload:
    """Returns attention in which the first chunk ends with two images. The last lies across a split of the keys."""
    host, batch = new_batch(backend, chunks)
    cache = backend.new_cache(len(host.pages), heads)
    cache.copy_(random_normal(backend, *cache.shape))
    queries = 3 * random_normal(backend, len(host.positions), heads.queries * heads.size, dtype=backend.dtype)
    counts = np.zeros(len(host.positions), np.int32)
    for stop in (host.query_starts[1] - _IMAGE_TOKENS - 2, host.query_starts[1]):
        counts[stop - _IMAGE_TOKENS : stop] = np.arange(_IMAGE_TOKENS)[::-1]
    lookahead = backend.upload(counts)
    backend.prepare(host, batch, None)
    return CaseWorkload(lambda: backend.attention_with_lookahead(queries, heads, cache, batch, lookahead), cache.nbytes)


def _expert_scales_workload(backend: Backend, num_tokens: int, experts: int) -> CaseWorkload:
    ids = backend.upload(np.random.default_rng(0).integers(experts, size=(num_tokens, 6), dtype=np.int32))
    weights = random_normal(backend, *ids.shape)
    scales = random_normal(backend, experts)

    def run() -> torch.Tensor:
        backend.scale_by_expert(weights, ids, scales)
        return weights

    return CaseWorkload(run, 3 * weights.nbytes)
