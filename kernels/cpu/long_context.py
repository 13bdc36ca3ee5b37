"""The long-context operations as calls into the native library."""

import torch
from torch import Tensor

from shoal.kernels.batch import Batch
from shoal.kernels.cpu.runtime import CpuRuntime
from shoal.kernels.interface.long_context import DevicePageCache, LongContextOps, SelectedPages, SelectorState
from shoal.kernels.interface.shapes import Heads


def _selector_args(layer: SelectorState) -> tuple[Tensor | int | None, ...]:
    """Returns a layer's selector and summaries as the arguments that csrc/attention/summary.h takes."""
    selector = layer.selector
    sizes = (
        selector.keys_per_unit,
        selector.num_channels,
        selector.refresh_interval,
        selector.lag,
        selector.query_window,
        layer.heads.kv,
        layer.heads.size,
    )
    is_signs = selector.summary_kind == "signs"
    sign_projection = layer.summary_params if is_signs else None
    channels = None if is_signs else layer.summary_params
    return *selector.kernel_ids, *sizes, layer.summaries.flatten(0, 1), sign_projection, channels


def _page_list_args(lists: SelectedPages) -> tuple[Tensor, Tensor]:
    """Returns the selected pages as the arguments that csrc/attention/page_selection.h takes."""
    return lists.lengths, lists.pages.flatten(0, 1)


class CpuLongContextOps(LongContextOps):
    """The CPU's long-context kernels, which are recorded and replayed like the backend's other operations."""

    def __init__(self, backend: CpuRuntime) -> None:
        self._backend = backend
        self._paged_rotations: dict[int, Tensor] = {}  # a RoPE table's address -> the table in the kernel's layout

    def new_query_buffer(self, rows: int, heads: Heads) -> Tensor:
        dtype = self._backend.activation_dtype
        row_bytes = heads.queries * heads.size * dtype.itemsize
        return self._backend.new_zeros(rows, row_bytes // self._backend.dtype.itemsize).view(dtype)

    def new_host_cache(self, pages: int, heads: Heads) -> Tensor:
        return self._backend.new_cache(pages, heads)

    def summarize_pages(self, layer: SelectorState, cache: Tensor, roll: Tensor) -> None:
        self._backend.call_native("summarize", *_selector_args(layer), cache, layer.heads.kv_quant_id, roll)

    def select_pages(
        self, layer: SelectorState, queries: Tensor | None, lists: SelectedPages, batch: Batch[Tensor]
    ) -> None:
        layout = (batch.positions, batch.notes, batch.query_starts, batch.page_starts, batch.pages)
        query_args = (queries, layer.saved_queries, layer.heads.group, layer.heads.scale)
        self._backend.call_native("choose_pages", *_selector_args(layer), *query_args, *_page_list_args(lists), *layout)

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
        slot_args = (near.first_slot_page, near.page_to_slot, near.slot_to_page, near.last_used, near.counters)
        self._backend.call_native(
            "bring_pages", *caches, *slot_args, *_page_list_args(lists), roll, batch.positions, batch.notes, batch.slots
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
        return self._backend.call_attention(
            "listed_attention", queries, heads, cache, batch, sinks, *_page_list_args(lists), batch.notes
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
        angles = self._paged_rotations.get(rotations.data_ptr())
        if angles is None:
            # The kernel reads the table as it reads keys: [pages of positions, head size * page size].
            page_size = self._backend.page_size
            padded = torch.nn.functional.pad(rotations, (0, 0, 0, -len(rotations) % page_size))
            angles = padded.unflatten(0, (-1, page_size)).mT.flatten(1)
            self._paged_rotations[rotations.data_ptr()] = angles
        near, far = queries
        return self._backend.call_attention(
            "rectified_attention", near, heads, cache, batch, sinks, far, angles, window
        )

    def read_unrotated_kv(
        self, cache: Tensor, heads: Heads, slots: Tensor, positions: Tensor, rotations: Tensor
    ) -> Tensor:
        out = torch.empty(len(slots), (1 + 2 * heads.kv) * heads.size)
        self._backend.call_native("read_back", slots, positions, rotations, cache, heads.kv_quant_id, out)
        return out
