"""The calls of `LongContext` that are checked. Their caches are filled by `rope_store`, so any layout will do."""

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


def long_context_cases(s: CaseSizes) -> Iterator[KernelCase]:
    size, coded = s.heads.size, replace(s.heads, coded="int8")
    decode, mixed = [(1, s.context_len, 1), (1, 70, 1), (1, 33, 0)], [(7, s.context_len - 3, 3), (21, 40, 0)]
    for name, sieve, heads, chunks in (
        ("means", PageSelector("all", "best", 4, size), s.heads, decode),
        ("means by head, offloaded", PageSelector("all", "standard", 4, size, lag=1), s.heads, mixed),
        ("signs", PageSelector("signs", "best", 1, SIGN_BITS), s.heads, decode),
        (
            "loudest channels",
            PageSelector("loudest", "mass", 2, size // 4, refresh_interval=2, query_window=8),
            s.heads,
            mixed,
        ),
        ("calibrated channels, int8 cache, offloaded", PageSelector("calibrated", "best", 1, size // 4), coded, decode),
    ):
        own = partial(_sparse, sieve=sieve, heads=heads, chunks=chunks, offloaded="offloaded" in name)
        yield KernelCase(f"sparse attention, {name}", own)
    yield KernelCase("ReRoPE, decode", partial(_rectified, heads=s.heads, chunks=[(1, s.context_len), (1, 9)]))
    yield KernelCase(
        "ReRoPE, prefill, int8 cache", partial(_rectified, heads=coded, chunks=[(40, s.context_len // 2 + 20)])
    )
    for label, heads in (("", s.heads), (", int8 cache", coded)):
        yield KernelCase(f"read_back{label}", partial(_read_back, heads=heads, rows=s.num_prefill_tokens))


def _filled(ops: Backend, heads: Heads, lengths: list[int], far: bool = False) -> Tensor:
    """For a batch of those lengths. Its keys are not turned, so that every backend rounds the same numbers."""
    host, batch = new_batch(ops, [(length, length) for length in lengths])
    cache, size = ops.new_cache(len(host.pages), heads).zero_(), ops.page_size
    rows = ((start, p) for start, length in zip(host.page_starts, lengths, strict=False) for p in range(length))
    slots = ops.upload(np.array([host.pages[start + p // size] * size + p % size for start, p in rows], np.int32))
    still = ops.upload(np.repeat(np.array([[1, 0]], np.float32), heads.size // 2, 1))
    qkv = random_normal(ops, len(host.positions), (heads.queries + 2 * heads.kv) * heads.size)
    ops.rope_store(qkv, still, None, heads, cache, replace(batch, positions=0 * batch.positions, slots=slots))
    return ops.long_context_ops().new_host_cache(len(cache), heads).copy_(cache) if far and not cache.is_meta else cache


def _queries(ops: Backend, rows: int, heads: Heads) -> Tensor:
    return ops.activation((3 * random_normal(ops, rows, heads.queries * heads.size, dtype=ops.dtype)).float())


def _rotations(ops: Backend, positions: int, heads: Heads) -> Tensor:
    angles = random_normal(ops, positions, heads.size // 2)
    return torch.cat([angles.cos(), angles.sin()], 1)


def _roll(ops: Backend, pages: "array[int]") -> Tensor:
    return ops.upload(np.array([len(pages), *pages], np.int32))


def _table(host: HostBatch, sequence: int) -> "array[int]":
    return host.pages[host.page_starts[sequence] : host.page_starts[sequence + 1]]


def _sparse(
    ops: Backend, sieve: PageSelector, heads: Heads, chunks: list[tuple[int, int, int]], offloaded: bool
) -> CaseWorkload:
    """A chunk also says how many of its rows are listed. There are few, since a last bit may decide a choice."""
    long, size = ops.long_context_ops(), ops.page_size
    cache = _filled(ops, heads, [length for _, length, _ in chunks], offloaded)
    host, _ = new_batch(ops, [(rows, length) for rows, length, _ in chunks])
    for note, (rows, _, listed) in enumerate(chunks):
        host.notes.extend([-1] * (rows - listed) + [note * size + 9 + nth for nth in range(listed)])
    batch, pages = host.map(lambda values: ops.upload(np.asarray(values))), len(cache)
    ops.prepare(host, batch, None)

    def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=ops.device)

    channels = np.sort(np.random.default_rng(0).random((heads.kv, heads.size)).argsort()[:, : sieve.num_channels])
    terms = {"signs": random_normal(ops, SIGN_BITS, heads.size), "calibrated": ops.upload(channels.astype(np.int32))}
    notes = _queries(ops, len(chunks) * size, heads) if sieve.needs_saved_queries else None
    summaries = zeros(heads.kv, pages, sieve.summary_bytes(size), dtype=torch.uint8)
    layer, queries = (
        SelectorState(sieve, heads, summaries, terms.get(sieve.summary_kind), notes),
        _queries(ops, len(host.notes), heads),
    )
    lengths = [min(count, max(7, math.ceil(0.3 * count))) for count in range(len(_table(host, 0)) + 1)]
    lists = SelectedPages(ops.upload(np.array(lengths, np.int32)), zeros(3, heads.kv, lengths[-1]))
    unsummed, staged = _roll(ops, _table(host, 0)[:-1]), _roll(ops, host.pages[host.page_starts[chunks[0][0] == 1] :])
    slots = lengths[-1] - 2  # too few
    books = (
        zeros(heads.kv, pages),
        zeros(heads.kv, slots),
        zeros(heads.kv, slots),
        zeros(heads.kv, 4, dtype=torch.int64),
    )
    near = DevicePageCache(ops.new_cache(pages + slots, heads).zero_(), pages, *books) if offloaded else None

    def run() -> tuple[Tensor, ...]:
        long.summarize_pages(layer, cache, unsummed)
        if near and notes is not None:
            long.select_pages(layer, None, lists, batch)
            long.fetch_pages(near, cache, heads, lists, None, batch)
        long.select_pages(layer, queries, lists, batch)
        chosen = lists.pages.clone()
        if near:
            long.fetch_pages(near, cache, heads, lists, staged, batch)
        attended = long.sparse_attention(queries, lists, heads, near.cache if near else cache, batch, None)
        return attended, chosen, *books[:2]

    return CaseWorkload(
        run, cache.nbytes // 2 + summaries.nbytes + cache[0].nbytes * lengths[-1], tolerance=0.01 * bool(heads.coded)
    )


def _rectified(ops: Backend, heads: Heads, chunks: list[tuple[int, int]]) -> CaseWorkload:
    cache, (host, batch) = _filled(ops, heads, [length for _, length in chunks]), new_batch(ops, chunks)
    near, far = (_queries(ops, len(host.positions), heads) / 2 for _ in range(2))
    long, rotations, window = ops.long_context_ops(), _rotations(ops, chunks[0][1], heads), chunks[0][1] // 3
    ops.prepare(host, batch, None)
    return CaseWorkload(
        lambda: long.rerope_attention((near, far), rotations, window, heads, cache, batch, None),
        cache.nbytes,
        sum(p + 1 for p in host.positions) * 4 * heads.queries * heads.size,
    )


def _read_back(ops: Backend, heads: Heads, rows: int) -> CaseWorkload:
    cache, (host, batch), size = _filled(ops, heads, [rows]), new_batch(ops, [(rows, rows)]), ops.page_size
    slots = ops.upload(np.array([host.pages[p // size] * size + p % size for p in reversed(range(rows))], np.int32))
    long, rotations = ops.long_context_ops(), 1.2 * _rotations(ops, rows, heads)
    return CaseWorkload(
        lambda: long.read_unrotated_kv(cache, heads, slots, batch.positions, rotations), 3 * cache.nbytes
    )
