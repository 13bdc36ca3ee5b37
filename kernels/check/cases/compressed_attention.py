"""Lists the cases for DeepSeek-V4's attention and routing. At Llama 8B's sizes, the heads are those of V4-Flash."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from shoal.kernels.backend import Backend
from shoal.kernels.check.case import CaseSizes, CaseWorkload, KernelCase, new_batch, random_normal
from shoal.kernels.interface.compressed_attention import CompressorWeights, VisibleEntries
from shoal.kernels.interface.latent_attention import LatentNorm
from shoal.kernels.interface.shapes import Routing


def compressed_attention_cases(sizes: CaseSizes) -> Iterator[KernelCase]:
    """Yields the cases at the given sizes."""
    workload = partial(
        compressed_attention_workload,
        chunks=[(5, 5), (1, sizes.context_len), (3, 128), (2, 48)],
        heads=2 * sizes.heads.queries,
        size=4 * sizes.heads.size,
    )
    yield KernelCase("compressed attention, heavily", partial(workload, rate=128, top=0))
    yield KernelCase("compressed attention, sparse", partial(workload, rate=4, top=sizes.context_len // 8))
    yield KernelCase("route sqrtsoftplus", partial(sqrt_softplus_workload, experts=sizes.num_experts))


def compressed_attention_workload(
    backend: Backend, chunks: list[tuple[int, int]], heads: int, size: int, rate: int, top: int
) -> CaseWorkload:
    """Returns one layer's operations. With a `top`, its groups overlap and an indexer chooses among the entries."""
    ops = backend.compressed_attention_ops()
    host, batch = new_batch(backend, chunks)
    num_tokens = len(host.positions)
    num_pages = len(host.pages)
    width = 2 * size if top else size  # of a token's values, and of its logits
    token_rows = random_normal(backend, num_pages, backend.page_size, size + 2 * width, dtype=backend.dtype)
    rows_per_page = math.ceil(backend.page_size / rate)
    entry_rows, index_rows = random_normal(backend, num_pages, rows_per_page, size + 32, dtype=backend.dtype).split(
        [size, 32], 2
    )
    angles = random_normal(backend, max(host.positions) + 1, 8)
    rotations = torch.cat([angles.cos(), angles.sin()], 1)
    norm = LatentNorm(random_normal(backend, size), 1e-6)
    weights = CompressorWeights(random_normal(backend, rate, width), norm)
    q, kv, inputs = (random_normal(backend, num_tokens, count) for count in (heads * size, size, 2 * width))
    sinks = random_normal(backend, heads)
    # Whole numbers make the indexer's scores exact, so that every backend makes the same choice.
    index_rows.round_()
    index_queries = backend.activation(random_normal(backend, num_tokens, heads * 32).round())
    head_weights = random_normal(backend, num_tokens, heads).round()

    def run() -> tuple[Tensor, ...]:
        backend.prepare(host, batch, None)
        queries = ops.rotate_queries(q, size, None if top else 1e-6, rotations, batch)
        ops.store_tokens(kv, norm, rotations, inputs, token_rows, batch)
        ops.compress(token_rows[:, :, size:], batch, weights, rotations, entry_rows, batch)
        chosen = ops.choose_entries(index_queries, head_weights, index_rows, rate, top, batch) if top else None
        entries = VisibleEntries(entry_rows, rate, chosen)
        attended = ops.attend(queries, sinks, rotations, token_rows[:, :, :size], 45, batch, entries, batch)
        return attended, token_rows, entry_rows, *([] if chosen is None else [chosen])

    return CaseWorkload(run, 2 * q.nbytes + entry_rows.nbytes)


def sqrt_softplus_workload(backend: Backend, experts: int) -> CaseWorkload:
    """Returns a choice of experts by their scores, and the weighing of experts that a table chose."""
    routing = Routing(3, scale=1.5, sqrt_softplus=True)
    logits = random_normal(backend, 5, experts) * 4
    logits[0] -= 30  # where log(1 + exp(x)) would round to zero
    logits[1] += 100  # and where it would overflow
    bias = random_normal(backend, experts)
    given = torch.randint(experts, (5, 3), dtype=torch.int32, device=backend.device)

    def run() -> tuple[Tensor, ...]:
        return *backend.route(logits, bias, routing), backend.weigh_experts(logits, given, routing)

    return CaseWorkload(run, 2 * logits.nbytes)
