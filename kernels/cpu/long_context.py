"""The long-context operations as calls into the native library."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from shoal.kernels.batch import Batch
from shoal.kernels.interface.long_context import DevicePageCache, LongContextOps, SelectedPages, SelectorState
from shoal.kernels.interface.shapes import Heads

if TYPE_CHECKING:
    from shoal.kernels.cpu.backend import CpuBackend


def _sieve(layer: SelectorState) -> tuple[Tensor | int | None, ...]:
    sieve, signs = layer.selector, layer.selector.summary_kind == "signs"
    sizes = (
        sieve.keys_per_unit,
        sieve.num_channels,
        sieve.refresh_interval,
        sieve.lag,
        sieve.query_window,
        layer.heads.kv,
        layer.heads.size,
    )
    terms = (layer.summary_params, None) if signs else (None, layer.summary_params)
    return *sieve.kernel_ids, *sizes, layer.summaries.flatten(0, 1), *terms


def _lists(lists: SelectedPages) -> tuple[Tensor, Tensor]:
    return lists.lengths, lists.pages.flatten(0, 1)


class CpuLongContextOps(LongContextOps):
    def __init__(self, ops: "CpuBackend") -> None:
        self._ops = ops
        self._by_page: dict[int, Tensor] = {}  # each table of rotations, by its address

    def new_query_buffer(self, rows: int, heads: Heads) -> Tensor:
        dtype, width = self._ops.activation_dtype, heads.queries * heads.size
        return self._ops.new_zeros(rows, width * dtype.itemsize // self._ops.dtype.itemsize).view(dtype)

    def new_host_cache(self, pages: int, heads: Heads) -> Tensor:
        return self._ops.new_cache(pages, heads)

    def summarize_pages(self, layer: SelectorState, cache: Tensor, roll: Tensor) -> None:
        self._ops.call_native("summarize", *_sieve(layer), cache, layer.heads.kv_quant_id, roll)

    def select_pages(
        self, layer: SelectorState, queries: Tensor | None, lists: SelectedPages, batch: Batch[Tensor]
    ) -> None:
        layout = (batch.positions, batch.notes, batch.query_starts, batch.page_starts, batch.pages)
        voting = (queries, layer.saved_queries, layer.heads.group, layer.heads.scale)
        self._ops.call_native("choose_pages", *_sieve(layer), *voting, *_lists(lists), *layout)

    def fetch_pages(
        self,
        near: DevicePageCache,
        far: Tensor,
        heads: Heads,
        lists: SelectedPages,
        roll: Tensor | None,
        batch: Batch[Tensor],
    ) -> None:
        caches = (far.view(torch.uint8), near.cache.view(torch.uint8))
        books = (near.first_slot_page, near.page_to_slot, near.slot_to_page, near.last_used, near.counters)
        self._ops.call_native(
            "bring_pages", *caches, *books, *_lists(lists), roll, batch.positions, batch.notes, batch.slots
        )

    def sparse_attention(
        self,
        queries: Tensor,
        lists: SelectedPages,
        heads: Heads,
        cache: Tensor,
        batch: Batch[Tensor],
        sinks: Tensor | None,
    ) -> Tensor:
        return self._ops.call_attention(
            "listed_attention", queries, heads, cache, batch, sinks, *_lists(lists), batch.notes
        )

    def rerope_attention(
        self,
        queries: tuple[Tensor, Tensor],
        rotations: Tensor,
        window: int,
        heads: Heads,
        cache: Tensor,
        batch: Batch[Tensor],
        sinks: Tensor | None,
    ) -> Tensor:
        if (angles := self._by_page.get(rotations.data_ptr())) is None:
            whole = torch.nn.functional.pad(rotations, (0, 0, 0, -len(rotations) % self._ops.page_size))
            angles = self._by_page[rotations.data_ptr()] = whole.unflatten(0, (-1, self._ops.page_size)).mT.flatten(1)
        near, far = queries
        return self._ops.call_attention("rectified_attention", near, heads, cache, batch, sinks, far, angles, window)

    def read_unrotated_kv(
        self, cache: Tensor, heads: Heads, slots: Tensor, positions: Tensor, rotations: Tensor
    ) -> Tensor:
        out = torch.empty(len(slots), (1 + 2 * heads.kv) * heads.size)
        self._ops.call_native("read_back", slots, positions, rotations, cache, heads.kv_quant_id, out)
        return out
