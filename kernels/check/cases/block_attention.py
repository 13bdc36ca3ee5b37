"""The cases for block-sparse attention, in MiniMax M3's and Qwen 4's proportions."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from shoal.kernels.backend import Backend
from shoal.kernels.check.case import CaseSizes, CaseWorkload, KernelCase, new_batch, random_normal
from shoal.kernels.interface.attention import HeadNorms
from shoal.kernels.interface.shapes import BlockSelection, Heads


def block_attention_cases(sizes: CaseSizes) -> Iterator[KernelCase]:
    """Yields a mixed step for each way of scoring blocks. A long sequence attends to more than half of its keys."""
    heads = sizes.heads
    context_len = sizes.context_len
    chunks = [(sizes.num_decode_seqs, context_len), (2, 3), (1, context_len - 3)]
    by_best_key = BlockSelection(heads.kv, heads.size, 16, heads.size, context_len // heads.size // 2, 1, False)
    pooled = BlockSelection(4, 2 * heads.size, 16, 4, context_len // 8, 0, True)
    workload = partial(block_attention_workload, chunks=chunks)
    yield KernelCase("block attention, by the best key", partial(workload, selection=by_best_key, heads=heads))
    wide = replace(heads, size=2 * heads.size, coded="int8")
    yield KernelCase("block attention, pooled keys and quantized KV", partial(workload, selection=pooled, heads=wide))


def block_attention_workload(
    backend: Backend, chunks: list[tuple[int, int]], selection: BlockSelection, heads: Heads
) -> CaseWorkload:
    """Returns the three operations of a layer. Blocks are chosen by small whole numbers, which nothing rounds."""
    ops = backend.block_attention_ops()
    host, batch = new_batch(backend, chunks)
    num_tokens = len(host.positions)
    num_pages = len(host.pages)
    scored = random_normal(backend, num_pages, backend.page_size, selection.row_size).round().to(backend.dtype)
    written = scored.clone()
    qk = random_normal(backend, num_tokens, (selection.heads + 1) * selection.size)
    index_queries = random_normal(backend, num_tokens, selection.heads * selection.size).round().to(backend.dtype)
    norms = HeadNorms(random_normal(backend, selection.size), random_normal(backend, selection.size), 1e-5)
    rotations = random_normal(backend, max(host.positions) + 1, heads.size).tanh()

    cache = backend.new_cache(num_pages, heads)
    if heads.coded:
        scales, codes = cache.tensor_split([8 * backend.page_size], 2)
        scales.view(torch.float32).copy_(random_normal(backend, num_pages, heads.kv, 2 * backend.page_size) / 32)
        codes.view(torch.int8).copy_((32 * random_normal(backend, *codes.shape)).clamp(-127, 127))
    else:
        cache.copy_(random_normal(backend, *cache.shape))
    queries = 3 * random_normal(backend, num_tokens, heads.queries * heads.size, dtype=backend.dtype)
    backend.prepare(host, batch, None)

    def run() -> tuple[Tensor, ...]:
        rotated = ops.store_index_keys(qk, rotations, norms, selection, written, batch)
        blocks = ops.choose_blocks(index_queries, selection, scored, batch)
        return rotated, written, blocks, ops.block_attention(queries, blocks, selection, heads, cache, batch)

    flops = 4 * num_tokens * selection.max_keys * heads.queries * heads.size
    return CaseWorkload(run, scored.nbytes + cache.nbytes // 2, flops)
