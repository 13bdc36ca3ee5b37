"""Sparse attention whose pool is in host memory. The device has the summaries, and copies of the pages lately chosen.

The copies are only a cache: however few fit, every request runs, with the bits that it would have had without them.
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
from shoal.models.layers.linear import LayerContext
from shoal.models.long_context.config import SparseAttentionConfig
from shoal.models.long_context.sparse import SparseAttention


class PageTransferCounts(NamedTuple):
    """Each counts one KV head of one page in one layer, since start-up."""

    num_selected: int
    num_copied: int


class OffloadedSparseAttention(SparseAttention):
    def __init__(
        self, rig: LayerContext, sparsity: SparseAttentionConfig, layers: dict[int, SelfAttention], capacity: Capacity
    ) -> None:
        super().__init__(rig, sparsity, layers, capacity)
        self._indices = {layer: index for index, layer in layers.items()}
        self._following = dict(itertools.pairwise(self._layers))
        # A choice that rests on earlier rows can be made, and its pages fetched, while the layer before runs.
        self._ahead = self._new_lists() if self._sieve.lag and self._ops.asynchronous else None
        self._arrived: Callable[[], None] = lambda: None
        self._far: dict[int, Tensor] = {}

    @property
    def page_bytes(self) -> int:
        staged = sum(self._ops.new_cache(1, layer.attention_spec).nbytes for layer in self._layers[:1])
        return super().page_bytes + staged + 4 * self._kv * len(self._layers)

    def new_cache(self, index: int, pages: int, heads: Heads) -> Tensor:
        self._far[index] = self._long.new_host_cache(pages, heads)
        return self._far[index]

    def allocate(self, pages: int, slots: int) -> None:
        super().allocate(pages, slots)
        count, device = len(self._layers), self._ops.device
        self._homes, tenants, marks = (
            torch.zeros(count, self._kv, size, dtype=torch.int32, device=device) for size in (pages, slots, slots)
        )
        self._counts = torch.zeros(count, self._kv, 4, dtype=torch.int64, device=device)
        self._copies = [self._ops.new_cache(pages + count * slots, layer.attention_spec) for layer in self._layers[:1]]
        self._nears = {
            layer: DevicePageCache(
                self._copies[0], pages + n * slots, self._homes[n], tenants[n], marks[n], self._counts[n]
            )
            for n, layer in enumerate(self._layers)
        }
        self._staged = self._new_roll(pages)

    def paged_tensors(self) -> list[Tensor]:
        return super().paged_tensors() + self._copies

    def transfer_counts(self) -> PageTransferCounts:
        return PageTransferCounts(*self._counts[..., 2:].sum((0, 1)).tolist())

    def prepare_step(self, host: HostBatch) -> None:
        super().prepare_step(host)
        pages, spans = (
            np.asarray(host.pages),
            zip(host.query_starts, itertools.pairwise(host.page_starts), strict=False),
        )
        dense = (pages[start:stop] for first, (start, stop) in spans if host.notes[first] < 0)
        self._fill(self._staged, np.unique(np.concatenate([pages[:0], *dense])))

    def attend(self, layer: SelfAttention, qkv: Tensor, queries: Tensor, cache: Tensor, batch: Batch[Tensor]) -> Tensor:
        self.wait_for_prefetch()
        attended = super().attend(layer, qkv, queries, cache, batch)
        if (lists := self._ahead) and (after := self._following.get(layer)):

            def prefetch() -> None:
                self._long.select_pages(self._siftings[after], None, lists, batch)
                self._long.fetch_pages(
                    self._nears[after], self._far[self._indices[after]], after.attention_spec, lists, None, batch
                )

            self._arrived = self._ops.aside(prefetch)
        return attended

    def wait_for_prefetch(self) -> None:
        self._arrived()
        self._arrived = lambda: None

    def _within_reach(self, layer: SelfAttention, cache: Tensor, batch: Batch[Tensor]) -> Tensor:
        self._long.fetch_pages(self._nears[layer], cache, layer.attention_spec, self._lists, self._staged, batch)
        return self._nears[layer].cache

    def _drop(self, pages: NDArray[np.int64]) -> None:
        super()._drop(pages)
        self._homes.index_fill_(2, self._ops.upload(pages), 0)
