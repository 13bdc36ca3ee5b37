"""Sparse attention whose KV pool is in host memory. The device has the summaries, and copies of recently selected
pages.

The copies are only a cache: however few fit, every request runs, with the bits that it would have had without them.
Each layer copies only the pages that it lacks. The device also has room for one layer's worth of the whole pool, for
dense attention to read.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shoal.kernels.batch import Batch, Capacity, HostBatch
from shoal.kernels.interface.long_context import DevicePageCache
from shoal.kernels.interface.shapes import Heads
from shoal.models.layers.attention import SelfAttention
from shoal.models.layers.context import LayerContext
from shoal.models.long_context.config import SparseAttentionConfig
from shoal.models.long_context.sparse import SparseAttention


class PageTransferCounts(NamedTuple):
    """How many pages have been selected and copied since start-up. The unit is one KV head of a page in one layer."""

    num_selected: int
    num_copied: int


class OffloadedSparseAttention(SparseAttention):
    """Sparse attention that fetches the selected pages from host memory before it attends to them."""

    def __init__(
        self,
        ctx: LayerContext,
        sparse_config: SparseAttentionConfig,
        layers: dict[int, SelfAttention],
        capacity: Capacity,
    ) -> None:
        super().__init__(ctx, sparse_config, layers, capacity)
        self._indices = {layer: index for index, layer in layers.items()}
        self._next_layer = dict(itertools.pairwise(self._layers))
        # A selection that depends only on earlier tokens can be made and fetched while the layer before runs.
        self._prefetch_selection = self._new_selection() if self._selector.lag and self._backend.asynchronous else None
        self._wait_for_copies: Callable[[], None] = lambda: None
        self._host_caches: dict[int, Tensor] = {}

    @property
    def page_bytes(self) -> int:
        staged = sum(self._backend.new_cache(1, layer.attention_spec).nbytes for layer in self._layers[:1])
        return super().page_bytes + staged + 4 * self._num_kv_heads * len(self._layers)

    def new_cache(self, index: int, pages: int, heads: Heads) -> Tensor:
        self._host_caches[index] = self._long_context.new_host_cache(pages, heads)
        return self._host_caches[index]

    def allocate(self, pages: int, slots: int) -> None:
        """Also allocates the device's copies: one whole layer's pages, and `slots` pages for each layer."""
        super().allocate(pages, slots)
        num_layers = len(self._layers)
        device = self._backend.device
        self._device_slots, slot_pages, marks = (
            torch.zeros(num_layers, self._num_kv_heads, size, dtype=torch.int32, device=device)
            for size in (pages, slots, slots)
        )
        self._counts = torch.zeros(num_layers, self._num_kv_heads, 4, dtype=torch.int64, device=device)
        self._device_pools = [
            self._backend.new_cache(pages + num_layers * slots, layer.attention_spec) for layer in self._layers[:1]
        ]
        self._device_caches = {
            layer: DevicePageCache(
                self._device_pools[0],
                pages + n * slots,
                self._device_slots[n],
                slot_pages[n],
                marks[n],
                self._counts[n],
            )
            for n, layer in enumerate(self._layers)
        }
        self._dense_pages = self._new_page_list(pages)

    def paged_tensors(self) -> list[Tensor]:
        return super().paged_tensors() + self._device_pools

    def transfer_counts(self) -> PageTransferCounts:
        """Returns the totals over all layers and KV heads. It waits for the device."""
        return PageTransferCounts(*self._counts[..., 2:].sum((0, 1)).tolist())

    def prepare_step(self, host: HostBatch) -> None:
        """Also lists the pages of the sequences that attend densely, since all of those must be fetched."""
        super().prepare_step(host)
        pages = np.asarray(host.pages)
        spans = zip(host.query_starts, itertools.pairwise(host.page_starts), strict=False)
        dense = (pages[start:stop] for first, (start, stop) in spans if host.notes[first] < 0)
        self._fill_page_list(self._dense_pages, np.unique(np.concatenate([pages[:0], *dense])))

    def attend(self, layer: SelfAttention, qkv: Tensor, queries: Tensor, cache: Tensor, batch: Batch[Tensor]) -> Tensor:
        """Attends as the base class does, and then starts to fetch the next layer's pages, if those can be known."""
        self.wait_for_prefetch()
        attended = super().attend(layer, qkv, queries, cache, batch)
        selection = self._prefetch_selection
        next_layer = self._next_layer.get(layer) if selection else None
        if selection and next_layer:

            def prefetch() -> None:
                self._long_context.select_pages(self._selector_states[next_layer], None, selection, batch)
                self._long_context.fetch_pages(
                    self._device_caches[next_layer],
                    self._host_caches[self._indices[next_layer]],
                    next_layer.attention_spec,
                    selection,
                    None,
                    batch,
                )

            self._wait_for_copies = self._backend.aside(prefetch)
        return attended

    def wait_for_prefetch(self) -> None:
        self._wait_for_copies()
        self._wait_for_copies = lambda: None

    def _device_cache(self, layer: SelfAttention, cache: Tensor, batch: Batch[Tensor]) -> Tensor:
        self._long_context.fetch_pages(
            self._device_caches[layer], cache, layer.attention_spec, self._selection, self._dense_pages, batch
        )
        return self._device_caches[layer].cache

    def _forget_pages(self, pages: NDArray[np.int64]) -> None:
        super()._forget_pages(pages)
        self._device_slots.index_fill_(2, self._backend.upload(pages), 0)
