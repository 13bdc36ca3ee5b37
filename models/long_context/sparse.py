"""Sparse attention on one rank: each layer sums up the pages that are new to it, chooses, and attends to its choice.

Summaries follow from the keys, and are made when they are first needed. So a page is stored and sent as any other, and
a prompt costs nothing more.
"""

import itertools
import random
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shoal.kernels.batch import Batch, Capacity, HostBatch
from shoal.kernels.interface.long_context import SelectedPages, SelectorState
from shoal.kernels.interface.page_selector import NUM_RECENT_PAGES, SIGN_BITS
from shoal.kernels.interface.shapes import Heads
from shoal.models.layers.attention import SelfAttention
from shoal.models.layers.linear import LayerContext
from shoal.models.long_context.config import SparseAttentionConfig


def _planes(size: int) -> NDArray[np.float32]:
    """Rows of Hadamard matrices with random signs: rotations that are the same on every host."""
    rng, order = random.Random(0), 1 << (size - 1).bit_length()
    rows = []
    for bit in range(SIGN_BITS):
        if bit % order == 0:
            signs, columns = [rng.random() < 0.5 for _ in range(size)], sorted(range(order), key=lambda _: rng.random())
        rows.append([(-1) ** ((bit & column).bit_count() + sign) for sign, column in zip(signs, columns, strict=False)])
    return np.array(rows, np.float32)


class SparseAttention:
    def __init__(
        self, rig: LayerContext, sparsity: SparseAttentionConfig, layers: dict[int, SelfAttention], capacity: Capacity
    ) -> None:
        """`layers` are those of the rank that attend to the whole past, by their index."""
        self._ops = ops = rig.backend
        self._long, self._sieve, self._layers = ops.long_context_ops(), sparsity.selector, list(layers.values())
        self._lengths, kv = sparsity.selected_page_counts(capacity.table, ops.page_size), rig.shard.kv_heads
        self._kv, self._lines = len(kv), min(capacity.rows, capacity.sequences)
        self._lists = self._new_lists()
        planes = ops.upload(_planes(rig.shard.spec.head_size)) if self._sieve.summary_kind == "signs" else None
        self._siftings: dict[SelfAttention, SelectorState] = {}
        for index, layer in layers.items():
            terms = planes if sparsity.channels is None else ops.upload(sparsity.channels[index, kv.start : kv.stop])
            rows = capacity.num_query_slots * ops.page_size
            notes = self._long.new_query_buffer(rows, layer.attention_spec) if self._sieve.needs_saved_queries else None
            self._siftings[layer] = SelectorState(self._sieve, layer.attention_spec, torch.empty(0), terms, notes)
            layer.attention_override = self.attend
        self._overwritten: set[int] = set()

    @property
    def page_bytes(self) -> int:
        """That it takes of the device for each page of the pool."""
        return len(self._layers) * self._kv * self._sieve.summary_bytes(self._ops.page_size)

    def new_cache(self, index: int, pages: int, heads: Heads) -> Tensor:
        """The pool's, for that layer."""
        return self._ops.new_cache(pages, heads)

    def allocate(self, pages: int, slots: int) -> None:
        """For a pool of that many pages. `slots` are for `OffloadedAttention`."""
        size = self._sieve.summary_bytes(self._ops.page_size) // self._ops.dtype.itemsize
        for layer, own in self._siftings.items():
            summaries = self._ops.new_zeros(self._kv, pages, size).view(torch.uint8)
            self._siftings[layer] = replace(own, summaries=summaries)
        self._summed, self._unsummed = np.zeros(pages, bool), self._new_roll(pages)

    def paged_tensors(self) -> list[Tensor]:
        """All that grows with the pool."""
        return [own.summaries for own in self._siftings.values()]

    def invalidate_pages(self, pages: Iterable[int]) -> None:
        """Those pages have changed, other than in a pass. Any thread may tell."""
        self._overwritten.update(pages)

    def prepare_step(self, host: HostBatch) -> None:
        """Before each pass."""
        if self._overwritten:
            self._drop(np.array([self._overwritten.pop() for _ in range(len(self._overwritten))]))
        size, slots, pages = self._ops.page_size, np.asarray(host.slots), np.asarray(host.pages)
        self._summed[slots[slots >= 0] // size] = False
        scored = [
            pages[start : stop - NUM_RECENT_PAGES]
            for end, (start, stop) in zip(host.query_starts[1:], itertools.pairwise(host.page_starts), strict=True)
            if host.notes[end - 1] >= 0 and self._lengths[stop - start] < stop - start
        ]
        wanted = np.concatenate([pages[:0], *scored])
        self._fill(self._unsummed, wanted := np.unique(wanted[~self._summed[wanted]]))
        self._summed[wanted] = True

    def attend(self, layer: SelfAttention, qkv: Tensor, queries: Tensor, cache: Tensor, batch: Batch[Tensor]) -> Tensor:
        self._long.summarize_pages(self._siftings[layer], cache, self._unsummed)
        self._long.select_pages(self._siftings[layer], queries, self._lists, batch)
        cache = self._within_reach(layer, cache, batch)
        return self._long.sparse_attention(queries, self._lists, layer.attention_spec, cache, batch, layer.sink_logits)

    def wait_for_prefetch(self) -> None:
        """For a pass that stops attending before the last layer."""

    def _within_reach(self, layer: SelfAttention, cache: Tensor, batch: Batch[Tensor]) -> Tensor:
        """The cache that the lists and the dense rows' tables point into."""
        return cache

    def _drop(self, pages: NDArray[np.int64]) -> None:
        self._summed[pages] = False

    def _new_lists(self) -> SelectedPages:
        shape = (self._lines, self._kv, max(self._lengths))
        pages = torch.empty(shape, dtype=torch.int32, device=self._ops.device)
        return SelectedPages(self._ops.upload(np.array(self._lengths, np.int32)), pages)

    def _new_roll(self, pages: int) -> Tensor:
        return torch.zeros(1 + pages, dtype=torch.int32, device=self._ops.device)

    def _fill(self, roll: Tensor, pages: NDArray[np.int32]) -> None:
        roll[: 1 + len(pages)] = self._ops.upload(np.insert(pages, 0, len(pages)))
