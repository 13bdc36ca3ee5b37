"""The long-context operations as Triton kernels. No launch depends on a tensor's content, so graphs can hold them."""

import math
from typing import TYPE_CHECKING

import torch
import triton
from torch import Tensor

from shoal.kernels.batch import Batch
from shoal.kernels.cuda.attention.indexer import page_table_starts
from shoal.kernels.cuda.attention.tile_configs import padded_width
from shoal.kernels.cuda.attention.triton_attention import ReRopeInputs, TritonAttention
from shoal.kernels.cuda.long_context import page_offload as copies
from shoal.kernels.cuda.long_context import page_selection as sieves
from shoal.kernels.cuda.runtime.launch import KernelLauncher
from shoal.kernels.interface.long_context import DevicePageCache, SelectedPages, SelectorState
from shoal.kernels.interface.shapes import Heads
from shoal.kernels.reference.long_context import ReferenceLongContextOps

if TYPE_CHECKING:
    from shoal.kernels.cuda.backend import TritonBackend

_PROGRAMS = 64  # that share a roll or a list, for each KV head


class TritonLongContextOps(ReferenceLongContextOps):
    def __init__(self, ops: "TritonBackend", launch: KernelLauncher, attender: TritonAttention) -> None:
        super().__init__(ops)
        self._launch, self._attender = launch, attender

    def summarize_pages(self, layer: SelectorState, cache: Tensor, roll: Tensor) -> None:
        self._launch(
            sieves.summarize_pages_kernel, (_PROGRAMS, layer.heads.kv), cache, roll, layer.summaries, layer.summary_params,
            layer.summaries.shape[1], CODED=layer.heads.kv_quant_id, **self._shape(layer.heads), **self._form(layer),
        )  # fmt: skip

    def select_pages(
        self, layer: SelectorState, queries: Tensor | None, lists: SelectedPages, batch: Batch[Tensor]
    ) -> None:
        sieve, heads, rows, form = layer.selector, layer.heads, len(batch.positions), self._form(layer)
        if layer.saved_queries is not None and queries is not None:
            grid = (rows, triton.cdiv(queries.shape[1], 1024))
            self._launch(
                sieves.save_queries_kernel,
                grid,
                queries,
                batch.notes,
                layer.saved_queries,
                queries.shape[1],
                BLOCK=1024,
            )
        most, channels = len(lists.lengths), 4 if sieve.summary_kind == "signs" else padded_width(sieve.num_channels)
        room = lists.pages.new_empty(
            min(rows, len(lists.pages)), heads.kv, padded_width(heads.size) + most, dtype=torch.float32
        )
        self._launch(
            sieves.select_pages_kernel, (rows, heads.kv),
            queries if layer.saved_queries is None else layer.saved_queries, layer.summaries, layer.summary_params, room, lists.lengths,
            lists.pages, batch.positions, batch.notes, page_table_starts(batch), batch.pages,
            heads.scale * math.log2(math.e), layer.summaries.shape[1], lists.pages.shape[2], most,
            GROUP=heads.group, CHANNEL_BLOCK=channels, VOTE=sieve.kernel_ids[1], EVERY=sieve.refresh_interval, LAG=sieve.lag,
            WINDOW=sieve.query_window, NOTED=layer.saved_queries is not None, PAGES=16384 // channels // form["UNITS"], BLOCK=1024,
            num_warps=8, num_stages=1, **self._shape(heads), **form,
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
        rows, longest, loads = len(batch.positions), lists.pages.shape[2], torch.empty_like(lists.pages)
        listed = (lists.lengths, lists.pages, loads, batch.positions, batch.notes)
        self._launch(
            copies.assign_slots_kernel, (heads.kv,),
            near.page_to_slot, near.slot_to_page, near.last_used, near.counters, torch.empty_like(near.last_used), *listed, batch.slots,
            rows, near.first_slot_page, near.page_to_slot.shape[1], near.last_used.shape[1], longest,
            PAGE=self._page, AHEAD=roll is None, BLOCK=1024,
        )  # fmt: skip
        runs, run = (1, far.shape[2]) if heads.coded else (2 * self._page, heads.size)
        page = {"KV": heads.kv, "RUNS": runs, "RUN": run, "BLOCK": min(4096, padded_width(runs * run))}
        grid = (rows, heads.kv, min(longest, max(1, 4 * _PROGRAMS // rows)))
        self._launch(copies.load_pages_kernel, grid, far, near.cache, *listed, longest, PAGE=self._page, **page)
        if roll is not None:
            self._launch(copies.stage_pages_kernel, (_PROGRAMS, heads.kv), far, near.cache, roll, **page)

    def sparse_attention(
        self,
        queries: Tensor,
        lists: SelectedPages,
        heads: Heads,
        cache: Tensor,
        batch: Batch[Tensor],
        sinks: Tensor | None,
    ) -> Tensor:
        return self._attender.run(queries, heads, cache, batch, sinks, lists=lists)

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
        return self._attender.run(
            queries[0], heads, cache, batch, sinks, far=ReRopeInputs(queries[1], rotations, window)
        )

    def read_unrotated_kv(
        self, cache: Tensor, heads: Heads, slots: Tensor, positions: Tensor, rotations: Tensor
    ) -> Tensor:
        out = rotations.new_empty(len(slots), (1 + 2 * heads.kv) * heads.size)
        if len(slots):
            self._launch(
                sieves.read_unrotated_kv_kernel, (len(slots),), cache, slots, positions, rotations, out,
                CODED=heads.kv_quant_id, KV_BLOCK=triton.next_power_of_2(heads.kv), **self._shape(heads),
            )  # fmt: skip
        return out

    def _shape(self, heads: Heads) -> dict[str, int]:
        return {"KV": heads.kv, "SIZE": heads.size, "PAGE": self._page, "WIDTH": padded_width(heads.size)}

    def _form(self, layer: SelectorState) -> dict[str, int]:
        sieve = layer.selector
        picks = {
            "PICKS": sieve.kernel_ids[0],
            "UNITS": self._page // sieve.keys_per_unit,
            "CHANNELS": sieve.num_channels,
        }
        return picks | {"START": sieve.codes_offset, "BYTES": layer.summaries.shape[2]}
