"""The long-context operations as Triton kernels. No launch depends on a tensor's content, so graphs can hold them."""

import math
from typing import TYPE_CHECKING

import torch
import triton
from torch import Tensor

from shoal.kernels.batch import Batch
from shoal.kernels.cuda import near as copies
from shoal.kernels.cuda import sieve as sieves
from shoal.kernels.cuda.attention import Rectified, TritonAttention
from shoal.kernels.cuda.attention_tiles import padded_width
from shoal.kernels.cuda.indexer import table_starts
from shoal.kernels.cuda.launch import Launch
from shoal.kernels.long_context import Lists, Near, Sifting
from shoal.kernels.reference.long_context import ReferenceLongContext
from shoal.kernels.shapes import Heads

if TYPE_CHECKING:
    from shoal.kernels.cuda.backend import TritonBackend

_PROGRAMS = 64  # that share a roll or a list, for each KV head


class TritonLongContext(ReferenceLongContext):
    def __init__(self, ops: "TritonBackend", launch: Launch, attender: TritonAttention) -> None:
        super().__init__(ops)
        self._launch, self._attender = launch, attender

    def summarize(self, layer: Sifting, cache: Tensor, roll: Tensor) -> None:
        self._launch(
            sieves.summarize_kernel, (_PROGRAMS, layer.heads.kv), cache, roll, layer.summaries, layer.terms,
            layer.summaries.shape[1], CODED=layer.heads.coded_number, **self._shape(layer.heads), **self._form(layer),
        )  # fmt: skip

    def choose(self, layer: Sifting, queries: Tensor | None, lists: Lists, batch: Batch[Tensor]) -> None:
        sieve, heads, rows, form = layer.sieve, layer.heads, len(batch.positions), self._form(layer)
        if layer.notes is not None and queries is not None:
            grid = (rows, triton.cdiv(queries.shape[1], 1024))
            self._launch(sieves.note_kernel, grid, queries, batch.notes, layer.notes, queries.shape[1], BLOCK=1024)
        most, channels = len(lists.lengths), 4 if sieve.picks == "signs" else padded_width(sieve.channels)
        room = lists.pages.new_empty(
            min(rows, len(lists.pages)), heads.kv, padded_width(heads.size) + most, dtype=torch.float32
        )
        self._launch(
            sieves.choose_kernel, (rows, heads.kv),
            queries if layer.notes is None else layer.notes, layer.summaries, layer.terms, room, lists.lengths,
            lists.pages, batch.positions, batch.notes, table_starts(batch), batch.pages,
            heads.scale * math.log2(math.e), layer.summaries.shape[1], lists.pages.shape[2], most,
            GROUP=heads.group, CHANNEL_BLOCK=channels, VOTE=sieve.numbers[1], EVERY=sieve.every, LAG=sieve.lag,
            WINDOW=sieve.window, NOTED=layer.notes is not None, PAGES=16384 // channels // form["UNITS"], BLOCK=1024,
            num_warps=8, num_stages=1, **self._shape(heads), **form,
        )  # fmt: skip

    def bring(
        self, near: Near, far: Tensor, heads: Heads, lists: Lists, roll: Tensor | None, batch: Batch[Tensor]
    ) -> None:
        rows, longest, loads = len(batch.positions), lists.pages.shape[2], torch.empty_like(lists.pages)
        listed = (lists.lengths, lists.pages, loads, batch.positions, batch.notes)
        self._launch(
            copies.assign_kernel, (heads.kv,),
            near.homes, near.tenants, near.marks, near.counts, torch.empty_like(near.marks), *listed, batch.slots,
            rows, near.first, near.homes.shape[1], near.marks.shape[1], longest,
            PAGE=self._page, AHEAD=roll is None, BLOCK=1024,
        )  # fmt: skip
        runs, run = (1, far.shape[2]) if heads.coded else (2 * self._page, heads.size)
        page = {"KV": heads.kv, "RUNS": runs, "RUN": run, "BLOCK": min(4096, padded_width(runs * run))}
        grid = (rows, heads.kv, min(longest, max(1, 4 * _PROGRAMS // rows)))
        self._launch(copies.load_kernel, grid, far, near.cache, *listed, longest, PAGE=self._page, **page)
        if roll is not None:
            self._launch(copies.stage_kernel, (_PROGRAMS, heads.kv), far, near.cache, roll, **page)

    def listed_attention(
        self, queries: Tensor, lists: Lists, heads: Heads, cache: Tensor, batch: Batch[Tensor], sinks: Tensor | None
    ) -> Tensor:
        return self._attender.run(queries, heads, cache, batch, sinks, lists=lists)

    def rectified_attention(
        self,
        queries: tuple[Tensor, Tensor],
        rotations: Tensor,
        window: int,
        heads: Heads,
        cache: Tensor,
        batch: Batch[Tensor],
        sinks: Tensor | None,
    ) -> Tensor:
        return self._attender.run(queries[0], heads, cache, batch, sinks, far=Rectified(queries[1], rotations, window))

    def read_back(self, cache: Tensor, heads: Heads, slots: Tensor, positions: Tensor, rotations: Tensor) -> Tensor:
        out = rotations.new_empty(len(slots), (1 + 2 * heads.kv) * heads.size)
        if len(slots):
            self._launch(
                sieves.read_back_kernel, (len(slots),), cache, slots, positions, rotations, out,
                CODED=heads.coded_number, KV_BLOCK=triton.next_power_of_2(heads.kv), **self._shape(heads),
            )  # fmt: skip
        return out

    def _shape(self, heads: Heads) -> dict[str, int]:
        return {"KV": heads.kv, "SIZE": heads.size, "PAGE": self._page, "WIDTH": padded_width(heads.size)}

    def _form(self, layer: Sifting) -> dict[str, int]:
        sieve = layer.sieve
        picks = {"PICKS": sieve.numbers[0], "UNITS": self._page // sieve.merged, "CHANNELS": sieve.channels}
        return picks | {"START": sieve.codes_start, "BYTES": layer.summaries.shape[2]}
