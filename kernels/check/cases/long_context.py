"""Lists the cases for `LongContextOps`. Their caches are filled by `rope_store`, so they suit any backend's layout."""

import math
from array import array
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from shoal.kernels.backend import Backend
from shoal.kernels.batch import HostBatch
from shoal.kernels.check.case import CaseSizes, CaseWorkload, KernelCase, new_batch, random_normal
from shoal.kernels.interface.long_context import DevicePageCache, SelectedPages, SelectorState
from shoal.kernels.interface.page_selector import SIGN_BITS, PageSelector
from shoal.kernels.interface.shapes import Heads


def long_context_cases(sizes: CaseSizes) -> Iterator[KernelCase]:
    """Yields the cases at the given sizes."""
    head_size = sizes.heads.size
    int8_heads = replace(sizes.heads, coded="int8")
    decode = [(1, sizes.context_len, 1), (1, 70, 1), (1, 33, 0)]
    mixed = [(7, sizes.context_len - 3, 3), (21, 40, 0)]
    for name, selector, heads, chunks in (
        ("means", PageSelector("all", "best", 4, head_size), sizes.heads, decode),
        ("means by head, offloaded", PageSelector("all", "standard", 4, head_size, lag=1), sizes.heads, mixed),
        ("signs", PageSelector("signs", "best", 1, SIGN_BITS), sizes.heads, decode),
        (
            "loudest channels",
            PageSelector("loudest", "mass", 2, head_size // 4, refresh_interval=2, query_window=8),
            sizes.heads,
            mixed,
        ),
        (
            "calibrated channels, int8 cache, offloaded",
            PageSelector("calibrated", "best", 1, head_size // 4),
            int8_heads,
            decode,
        ),
    ):
        setup = partial(_sparse, selector=selector, heads=heads, chunks=chunks, offloaded="offloaded" in name)
        yield KernelCase(f"sparse attention, {name}", setup)
    yield KernelCase("ReRoPE, decode", partial(_rerope, heads=sizes.heads, chunks=[(1, sizes.context_len), (1, 9)]))
    yield KernelCase(
        "ReRoPE, prefill, int8 cache", partial(_rerope, heads=int8_heads, chunks=[(40, sizes.context_len // 2 + 20)])
    )
    for label, heads in (("", sizes.heads), (", int8 cache", int8_heads)):
        yield KernelCase(f"read_back{label}", partial(_read_unrotated_kv, heads=heads, rows=sizes.num_prefill_tokens))


def _filled_cache(backend: Backend, heads: Heads, lengths: list[int], on_host: bool = False) -> Tensor:
    """Returns a KV cache that is filled for sequences of those lengths.

    The keys get no RoPE, so that every backend rounds the same numbers.
    """
    host, batch = new_batch(backend, [(length, length) for length in lengths])
    cache = backend.new_cache(len(host.pages), heads).zero_()
    page_size = backend.page_size
    tokens = ((start, p) for start, length in zip(host.page_starts, lengths, strict=False) for p in range(length))
    slots = backend.upload(
        np.array([host.pages[start + p // page_size] * page_size + p % page_size for start, p in tokens], np.int32)
    )
    no_rotation = backend.upload(np.repeat(np.array([[1, 0]], np.float32), heads.size // 2, 1))
    qkv = random_normal(backend, len(host.positions), (heads.queries + 2 * heads.kv) * heads.size)
    backend.rope_store(qkv, no_rotation, None, heads, cache, replace(batch, positions=0 * batch.positions, slots=slots))
    if on_host and not cache.is_meta:
        return backend.long_context_ops().new_host_cache(len(cache), heads).copy_(cache)
    return cache


def _queries(backend: Backend, rows: int, heads: Heads) -> Tensor:
    return backend.activation(
        (3 * random_normal(backend, rows, heads.queries * heads.size, dtype=backend.dtype)).float()
    )


def _rotations(backend: Backend, positions: int, heads: Heads) -> Tensor:
    angles = random_normal(backend, positions, heads.size // 2)
    return torch.cat([angles.cos(), angles.sin()], 1)


def _page_list(backend: Backend, pages: "array[int]") -> Tensor:
    return backend.upload(np.array([len(pages), *pages], np.int32))


def _table(host: HostBatch, sequence: int) -> "array[int]":
    return host.pages[host.page_starts[sequence] : host.page_starts[sequence + 1]]


def _sparse(
    backend: Backend, selector: PageSelector, heads: Heads, chunks: list[tuple[int, int, int]], offloaded: bool
) -> CaseWorkload:
    """Returns sparse attention, from summarizing pages to attending.

    A chunk is (new tokens, total length, tokens under sparse attention). The last are few, since a last bit may decide
    which page is selected.
    """
    long_context = backend.long_context_ops()
    page_size = backend.page_size
    cache = _filled_cache(backend, heads, [length for _, length, _ in chunks], offloaded)
    host, _ = new_batch(backend, [(rows, length) for rows, length, _ in chunks])
    for sequence, (rows, _, num_sparse) in enumerate(chunks):
        host.notes.extend([-1] * (rows - num_sparse) + [sequence * page_size + 9 + nth for nth in range(num_sparse)])
    batch = host.map(lambda values: backend.upload(np.asarray(values)))
    pages = len(cache)
    backend.prepare(host, batch, None)

    def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=backend.device)

    channels = np.sort(np.random.default_rng(0).random((heads.kv, heads.size)).argsort()[:, : selector.num_channels])
    summary_params = {
        "signs": random_normal(backend, SIGN_BITS, heads.size),
        "calibrated": backend.upload(channels.astype(np.int32)),
    }
    saved_queries = _queries(backend, len(chunks) * page_size, heads) if selector.needs_saved_queries else None
    summaries = zeros(heads.kv, pages, selector.summary_bytes(page_size), dtype=torch.uint8)
    layer = SelectorState(selector, heads, summaries, summary_params.get(selector.summary_kind), saved_queries)
    queries = _queries(backend, len(host.notes), heads)
    lengths = [min(count, max(7, math.ceil(0.3 * count))) for count in range(len(_table(host, 0)) + 1)]
    lists = SelectedPages(backend.upload(np.array(lengths, np.int32)), zeros(3, heads.kv, lengths[-1]))
    to_summarize = _page_list(backend, _table(host, 0)[:-1])
    first_staged = 1 if chunks[0][0] == 1 else 0  # a first sequence that decodes needs no staging
    staged = _page_list(backend, host.pages[host.page_starts[first_staged] :])
    num_slots = lengths[-1] - 2  # too few, so that some selected pages are staged
    cache_tables = (
        zeros(heads.kv, pages),
        zeros(heads.kv, num_slots),
        zeros(heads.kv, num_slots),
        zeros(heads.kv, 4, dtype=torch.int64),
    )
    device_cache = (
        DevicePageCache(backend.new_cache(pages + num_slots, heads).zero_(), pages, *cache_tables)
        if offloaded
        else None
    )

    def run() -> tuple[Tensor, ...]:
        long_context.summarize_pages(layer, cache, to_summarize)
        if device_cache and saved_queries is not None:
            long_context.select_pages(layer, None, lists, batch)
            long_context.fetch_pages(device_cache, cache, heads, lists, None, batch)
        long_context.select_pages(layer, queries, lists, batch)
        chosen = lists.pages.clone()
        if device_cache:
            long_context.fetch_pages(device_cache, cache, heads, lists, staged, batch)
        attended = long_context.sparse_attention(
            queries, lists, heads, device_cache.cache if device_cache else cache, batch, None
        )
        return attended, chosen, *cache_tables[:2]

    return CaseWorkload(
        run,
        cache.nbytes // 2 + summaries.nbytes + cache[0].nbytes * lengths[-1],
        tolerance=0.01 if heads.coded else 0.0,
    )


def _rerope(backend: Backend, heads: Heads, chunks: list[tuple[int, int]]) -> CaseWorkload:
    cache = _filled_cache(backend, heads, [length for _, length in chunks])
    host, batch = new_batch(backend, chunks)
    near, far = (_queries(backend, len(host.positions), heads) / 2 for _ in range(2))
    long_context = backend.long_context_ops()
    rotations = _rotations(backend, chunks[0][1], heads)
    window = chunks[0][1] // 3
    backend.prepare(host, batch, None)
    return CaseWorkload(
        lambda: long_context.rerope_attention((near, far), rotations, window, heads, cache, batch, None),
        cache.nbytes,
        sum(p + 1 for p in host.positions) * 4 * heads.queries * heads.size,
    )


def _read_unrotated_kv(backend: Backend, heads: Heads, rows: int) -> CaseWorkload:
    cache = _filled_cache(backend, heads, [rows])
    host, batch = new_batch(backend, [(rows, rows)])
    page_size = backend.page_size
    slots = backend.upload(
        np.array([host.pages[p // page_size] * page_size + p % page_size for p in reversed(range(rows))], np.int32)
    )
    long_context = backend.long_context_ops()
    rotations = 1.2 * _rotations(backend, rows, heads)
    return CaseWorkload(
        lambda: long_context.read_unrotated_kv(cache, heads, slots, batch.positions, rotations), 3 * cache.nbytes
    )
