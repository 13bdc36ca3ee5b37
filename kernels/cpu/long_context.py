"""The long-context operations as calls into the native library."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from shoal.kernels.batch import Batch
from shoal.kernels.long_context import Lists, LongContext, Near, Sifting
from shoal.kernels.shapes import Heads

if TYPE_CHECKING:
    from shoal.kernels.cpu.backend import CpuBackend


def _sieve(layer: Sifting) -> tuple[Tensor | int | None, ...]:
    sieve, signs = layer.sieve, layer.sieve.picks == "signs"
    sizes = (sieve.merged, sieve.channels, sieve.every, sieve.lag, sieve.window, layer.heads.kv, layer.heads.size)
    terms = (layer.terms, None) if signs else (None, layer.terms)
    return *sieve.numbers, *sizes, layer.summaries.flatten(0, 1), *terms


def _lists(lists: Lists) -> tuple[Tensor, Tensor]:
    return lists.lengths, lists.pages.flatten(0, 1)


class CpuLongContext(LongContext):
    def __init__(self, ops: "CpuBackend") -> None:
        self._ops = ops
        self._by_page: dict[int, Tensor] = {}  # each table of rotations, by its address

    def new_notes(self, rows: int, heads: Heads) -> Tensor:
        dtype, width = self._ops.activation_dtype, heads.queries * heads.size
        return self._ops.new_zeros(rows, width * dtype.itemsize // self._ops.dtype.itemsize).view(dtype)

    def new_far_cache(self, pages: int, heads: Heads) -> Tensor:
        return self._ops.new_cache(pages, heads)

    def summarize(self, layer: Sifting, cache: Tensor, roll: Tensor) -> None:
        self._ops.call("summarize", *_sieve(layer), cache, layer.heads.coded_number, roll)

    def choose(self, layer: Sifting, queries: Tensor | None, lists: Lists, batch: Batch[Tensor]) -> None:
        layout = (batch.positions, batch.notes, batch.query_starts, batch.page_starts, batch.pages)
        voting = (queries, layer.notes, layer.heads.group, layer.heads.scale)
        self._ops.call("choose_pages", *_sieve(layer), *voting, *_lists(lists), *layout)

    def bring(
        self, near: Near, far: Tensor, heads: Heads, lists: Lists, roll: Tensor | None, batch: Batch[Tensor]
    ) -> None:
        caches = (far.view(torch.uint8), near.cache.view(torch.uint8))
        books = (near.first, near.homes, near.tenants, near.marks, near.counts)
        self._ops.call("bring_pages", *caches, *books, *_lists(lists), roll, batch.positions, batch.notes, batch.slots)

    def listed_attention(
        self, queries: Tensor, lists: Lists, heads: Heads, cache: Tensor, batch: Batch[Tensor], sinks: Tensor | None
    ) -> Tensor:
        return self._ops.attend("listed_attention", queries, heads, cache, batch, sinks, *_lists(lists), batch.notes)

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
        if (angles := self._by_page.get(rotations.data_ptr())) is None:
            whole = torch.nn.functional.pad(rotations, (0, 0, 0, -len(rotations) % self._ops.page_size))
            angles = self._by_page[rotations.data_ptr()] = whole.unflatten(0, (-1, self._ops.page_size)).mT.flatten(1)
        near, far = queries
        return self._ops.attend("rectified_attention", near, heads, cache, batch, sinks, far, angles, window)

    def read_back(self, cache: Tensor, heads: Heads, slots: Tensor, positions: Tensor, rotations: Tensor) -> Tensor:
        out = torch.empty(len(slots), (1 + 2 * heads.kv) * heads.size)
        self._ops.call("read_back", slots, positions, rotations, cache, heads.coded_number, out)
        return out
