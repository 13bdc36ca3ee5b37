"""The long-context operations as Triton kernels. No launch depends on a tensor's content, so graphs can hold them."""

import math

import torch
import triton
from torch import Tensor

from shoal.kernels.backend import Backend
from shoal.kernels.batch import Batch
from shoal.kernels.cuda.attention.indexer import page_table_starts
from shoal.kernels.cuda.attention.tile_configs import padded_width
from shoal.kernels.cuda.attention.triton_attention import ReRopeInputs, TritonAttention
from shoal.kernels.cuda.long_context import page_offload, page_selection
from shoal.kernels.cuda.runtime.launch import KernelLauncher
from shoal.kernels.interface.long_context import DevicePageCache, SelectedPages, SelectorState
from shoal.kernels.interface.shapes import Heads
from shoal.kernels.reference.long_context import ReferenceLongContextOps

_PROGRAMS = 64  # programs that share a list of pages, for each KV head


class TritonLongContextOps(ReferenceLongContextOps):
    """Implements `LongContextOps` with Triton kernels. Buffers are allocated as in the reference."""

    def __init__(self, backend: Backend, launch: KernelLauncher, attention: TritonAttention) -> None:
        super().__init__(backend)
        self._launch = launch
        self._attention = attention

    def summarize_pages(self, layer: SelectorState, cache: Tensor, roll: Tensor) -> None:
        self._launch(
            page_selection.summarize_pages_kernel, (_PROGRAMS, layer.heads.kv),
            cache, roll, layer.summaries, layer.summary_params, layer.summaries.shape[1],
            KV_QUANT=layer.heads.kv_quant_id, **self._shape_options(layer.heads), **self._summary_options(layer),
        )  # fmt: skip

    def select_pages(
        self, layer: SelectorState, queries: Tensor | None, lists: SelectedPages, batch: Batch[Tensor]
    ) -> None:
        selector = layer.selector
        heads = layer.heads
        num_tokens = len(batch.positions)
        options = self._summary_options(layer)
        saved = layer.saved_queries
        if saved is not None and queries is not None:
            width = queries.shape[1]
            grid = (num_tokens, triton.cdiv(width, 1024))
            self._launch(page_selection.save_queries_kernel, grid, queries, batch.notes, saved, width, BLOCK=1024)
        max_scores = len(lists.lengths)
        channels = 4 if selector.summary_kind == "signs" else padded_width(selector.num_channels)
        num_lists = min(num_tokens, len(lists.pages))
        scratch = lists.pages.new_empty(num_lists, heads.kv, padded_width(heads.size) + max_scores, dtype=torch.float32)
        self._launch(
            page_selection.select_pages_kernel, (num_tokens, heads.kv),
            queries if saved is None else saved, layer.summaries, layer.summary_params, scratch,
            lists.lengths, lists.pages, batch.positions, batch.notes, page_table_starts(batch), batch.pages,
            heads.scale * math.log2(math.e), layer.summaries.shape[1], lists.pages.shape[2], max_scores,
            GROUP=heads.group, CHANNEL_BLOCK=channels, RULE=selector.kernel_ids[1], REFRESH=selector.refresh_interval,
            LAG=selector.lag, WINDOW=selector.query_window, SAVED=saved is not None,
            PAGES=16384 // channels // options["UNITS"], BLOCK=1024,
            num_warps=8, num_stages=1, **self._shape_options(heads), **options,
        )  # fmt: skip

    def fetch_pages(
        self,
        near: DevicePageCache,
        far: Tensor,
        heads: Heads,
        lists: SelectedPages,
        roll: Tensor | None,
        batch: Batch[Tensor],
    ) -> None:
        num_tokens = len(batch.positions)
        max_pages = lists.pages.shape[2]
        loads = torch.empty_like(lists.pages)
        list_args = (lists.lengths, lists.pages, loads, batch.positions, batch.notes)
        self._launch(
            page_offload.assign_slots_kernel, (heads.kv,),
            near.page_to_slot, near.slot_to_page, near.last_used, near.counters,
            torch.empty_like(near.last_used), *list_args, batch.slots,
            num_tokens, near.first_slot_page, near.page_to_slot.shape[1], near.last_used.shape[1], max_pages,
            PAGE=self._page, AHEAD=roll is None, BLOCK=1024,
        )  # fmt: skip
        runs, run = (1, far.shape[2]) if heads.coded else (2 * self._page, heads.size)
        page_options = {"KV": heads.kv, "RUNS": runs, "RUN": run, "BLOCK": min(4096, padded_width(runs * run))}
        grid = (num_tokens, heads.kv, min(max_pages, max(1, 4 * _PROGRAMS // num_tokens)))
        self._launch(
            page_offload.load_pages_kernel,
            grid,
            far,
            near.cache,
            *list_args,
            max_pages,
            PAGE=self._page,
            **page_options,
        )
        if roll is not None:
            self._launch(page_offload.stage_pages_kernel, (_PROGRAMS, heads.kv), far, near.cache, roll, **page_options)

    def sparse_attention(
        self,
        queries: Tensor,
        lists: SelectedPages,
        heads: Heads,
        cache: Tensor,
        batch: Batch[Tensor],
        sinks: Tensor | None,
    ) -> Tensor:
        return self._attention.run(queries, heads, cache, batch, sinks, lists=lists)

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
        return self._attention.run(
            queries[0], heads, cache, batch, sinks, far=ReRopeInputs(queries[1], rotations, window)
        )

    def read_unrotated_kv(
        self, cache: Tensor, heads: Heads, slots: Tensor, positions: Tensor, rotations: Tensor
    ) -> Tensor:
        out = rotations.new_empty(len(slots), (1 + 2 * heads.kv) * heads.size)
        if len(slots):
            self._launch(
                page_selection.read_unrotated_kv_kernel, (len(slots),), cache, slots, positions, rotations, out,
                KV_QUANT=heads.kv_quant_id, KV_BLOCK=triton.next_power_of_2(heads.kv), **self._shape_options(heads),
            )  # fmt: skip
        return out

    def _shape_options(self, heads: Heads) -> dict[str, int]:
        return {"KV": heads.kv, "SIZE": heads.size, "PAGE": self._page, "WIDTH": padded_width(heads.size)}

    def _summary_options(self, layer: SelectorState) -> dict[str, int]:
        selector = layer.selector
        return {
            "SUMMARY": selector.kernel_ids[0],
            "UNITS": self._page // selector.keys_per_unit,
            "CHANNELS": selector.num_channels,
            "START": selector.codes_offset,
            "BYTES": layer.summaries.shape[2],
        }
