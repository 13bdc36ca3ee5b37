"""Sparse attention on one rank. Each layer summarizes its new pages, selects the best, and attends only to those.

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
from shoal.models.layers.context import LayerContext
from shoal.models.long_context.config import SparseAttentionConfig


def _planes(size: int) -> NDArray[np.float32]:
    """Returns the [SIGN_BITS, size] hyperplanes that the `hash` policy projects keys on.

    They are rows of Hadamard matrices with random signs, so the rotations are the same on every host.
    """
    rng = random.Random(0)
    order = 1 << (size - 1).bit_length()
    planes = []
    for bit in range(SIGN_BITS):
        if bit % order == 0:
            signs = [rng.random() < 0.5 for _ in range(size)]
            columns = sorted(range(order), key=lambda _: rng.random())
        planes.append(
            [(-1) ** ((bit & column).bit_count() + sign) for sign, column in zip(signs, columns, strict=False)]
        )
    return np.array(planes, np.float32)


class SparseAttention:
    """Replaces the attention of a rank's full-attention layers, and holds their page summaries."""

    def __init__(
        self,
        ctx: LayerContext,
        sparse_config: SparseAttentionConfig,
        layers: dict[int, SelfAttention],
        capacity: Capacity,
    ) -> None:
        """Takes over `layers`: the rank's attention modules that attend to the whole past, by layer index."""
        self._backend = backend = ctx.backend
        self._long_context = backend.long_context_ops()
        self._selector = sparse_config.selector
        self._layers = list(layers.values())
        self._lengths = sparse_config.selected_page_counts(capacity.table, backend.page_size)
        kv_heads = ctx.shard.kv_heads
        self._num_kv_heads = len(kv_heads)
        self._max_selecting_tokens = min(capacity.rows, capacity.sequences)
        self._selection = self._new_selection()
        planes = backend.upload(_planes(ctx.shard.spec.head_size)) if self._selector.summary_kind == "signs" else None
        self._selector_states: dict[SelfAttention, SelectorState] = {}
        for index, layer in layers.items():
            terms = (
                planes
                if sparse_config.channels is None
                else backend.upload(sparse_config.channels[index, kv_heads.start : kv_heads.stop])
            )
            num_saved_queries = capacity.num_query_slots * backend.page_size
            saved_queries = (
                self._long_context.new_query_buffer(num_saved_queries, layer.attention_spec)
                if self._selector.needs_saved_queries
                else None
            )
            self._selector_states[layer] = SelectorState(
                self._selector, layer.attention_spec, torch.empty(0), terms, saved_queries
            )
            layer.attention_override = self.attend
        self._overwritten: set[int] = set()

    @property
    def page_bytes(self) -> int:
        """Returns the device memory that this takes for each page of the pool."""
        return len(self._layers) * self._num_kv_heads * self._selector.summary_bytes(self._backend.page_size)

    def new_cache(self, index: int, pages: int, heads: Heads) -> Tensor:
        """Allocates the pool's KV cache for the layer `index`."""
        return self._backend.new_cache(pages, heads)

    def allocate(self, pages: int, slots: int) -> None:
        """Allocates the summaries of a pool of that many `pages`. Only `OffloadedSparseAttention` uses `slots`."""
        size = self._selector.summary_bytes(self._backend.page_size) // self._backend.dtype.itemsize
        for layer, state in self._selector_states.items():
            summaries = self._backend.new_zeros(self._num_kv_heads, pages, size).view(torch.uint8)
            self._selector_states[layer] = replace(state, summaries=summaries)
        self._is_summarized = np.zeros(pages, bool)
        self._to_summarize = self._new_page_list(pages)

    def paged_tensors(self) -> list[Tensor]:
        """Returns the tensors whose size grows with the pool."""
        return [state.summaries for state in self._selector_states.values()]

    def invalidate_pages(self, pages: Iterable[int]) -> None:
        """Marks pages that were written outside a forward pass, so that their summaries are made anew. Thread-safe."""
        self._overwritten.update(pages)

    def prepare_step(self, host: HostBatch) -> None:
        """Lists the pages that the next pass will score and that have no current summary."""
        if self._overwritten:
            self._forget_pages(np.array([self._overwritten.pop() for _ in range(len(self._overwritten))]))
        page_size = self._backend.page_size
        slots = np.asarray(host.slots)
        pages = np.asarray(host.pages)
        self._is_summarized[slots[slots >= 0] // page_size] = False
        scored = [
            pages[start : stop - NUM_RECENT_PAGES]
            for end, (start, stop) in zip(host.query_starts[1:], itertools.pairwise(host.page_starts), strict=True)
            if host.notes[end - 1] >= 0 and self._lengths[stop - start] < stop - start
        ]
        wanted = np.concatenate([pages[:0], *scored])
        wanted = np.unique(wanted[~self._is_summarized[wanted]])
        self._fill_page_list(self._to_summarize, wanted)
        self._is_summarized[wanted] = True

    def attend(self, layer: SelfAttention, qkv: Tensor, queries: Tensor, cache: Tensor, batch: Batch[Tensor]) -> Tensor:
        """Returns the layer's attention to the pages that it selects. This is the layer's `AttentionOverride`."""
        self._long_context.summarize_pages(self._selector_states[layer], cache, self._to_summarize)
        self._long_context.select_pages(self._selector_states[layer], queries, self._selection, batch)
        cache = self._device_cache(layer, cache, batch)
        return self._long_context.sparse_attention(
            queries, self._selection, layer.attention_spec, cache, batch, layer.sink_logits
        )

    def wait_for_prefetch(self) -> None:
        """Waits for any copies in flight. A pass that stops attending before the last layer must call it."""

    def _device_cache(self, layer: SelfAttention, cache: Tensor, batch: Batch[Tensor]) -> Tensor:
        """Returns the cache that the selection and the dense tokens' page tables point into."""
        return cache

    def _forget_pages(self, pages: NDArray[np.int64]) -> None:
        self._is_summarized[pages] = False

    def _new_selection(self) -> SelectedPages:
        shape = (self._max_selecting_tokens, self._num_kv_heads, max(self._lengths))
        pages = torch.empty(shape, dtype=torch.int32, device=self._backend.device)
        return SelectedPages(self._backend.upload(np.array(self._lengths, np.int32)), pages)

    def _new_page_list(self, pages: int) -> Tensor:
        """Returns a device buffer for a count followed by up to that many page numbers."""
        return torch.zeros(1 + pages, dtype=torch.int32, device=self._backend.device)

    def _fill_page_list(self, page_list: Tensor, pages: NDArray[np.int32]) -> None:
        page_list[: 1 + len(pages)] = self._backend.upload(np.insert(pages, 0, len(pages)))
