"""The long-context operations in plain torch."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from shoal.kernels.batch import Batch
from shoal.kernels.interface.long_context import DevicePageCache, LongContextOps, SelectedPages, SelectorState
from shoal.kernels.interface.page_selector import NUM_RECENT_PAGES, NUM_SINK_PAGES, SUMMARY_HEADER_BYTES
from shoal.kernels.interface.shapes import Heads
from shoal.kernels.reference.quantization import dequantize_kv_pages

if TYPE_CHECKING:
    from shoal.kernels.reference.backend import ReferenceBackend


def _unturned(keys: Tensor, angles: Tensor) -> Tensor:
    """Of [rows, heads, size]. The table may have a gain."""
    (low, high), (cos, sin) = keys.chunk(2, -1), angles[:, None].chunk(2, -1)
    gain = cos * cos + sin * sin
    return torch.cat([(low * cos + high * sin) / gain, (high * cos - low * sin) / gain], -1)


def _signs(x: Tensor, terms: Tensor) -> Tensor:
    return x @ terms.T > 0


def _rows(batch: Batch[Tensor]) -> Iterator[tuple[int, int, Tensor]]:
    """Each one's position, its place in the notes, and its sequence's table."""
    spans = (itertools.pairwise(starts.tolist()) for starts in (batch.query_starts, batch.page_starts))
    positions, notes = batch.positions.tolist(), batch.notes.tolist() or [-1] * len(batch.positions)
    for rows, pages in zip(*spans, strict=True):
        for row in range(*rows):
            yield positions[row], notes[row], batch.pages[slice(*pages)]


class ReferenceLongContextOps(LongContextOps):
    def __init__(self, ops: "ReferenceBackend") -> None:
        self._ops, self._page = ops, ops.page_size

    def new_query_buffer(self, rows: int, heads: Heads) -> Tensor:
        return self._ops.activation(torch.zeros(rows, heads.queries * heads.size, device=self._ops.device))

    def new_host_cache(self, pages: int, heads: Heads) -> Tensor:
        return self._ops.host_like(self._ops.new_cache(1, heads), pages).zero_()

    def summarize_pages(self, layer: SelectorState, cache: Tensor, roll: Tensor) -> None:
        sieve, pages = layer.selector, roll[1 : 1 + int(roll[0])]
        if not len(pages):
            return
        keys = self._read(cache, layer.heads, pages)[:, 0].permute(2, 0, 1, 3)  # [heads, pages, tokens, size]
        out = layer.summaries.new_zeros(*keys.shape[:2], layer.summaries.shape[2])
        if sieve.summary_kind == "signs":
            assert layer.summary_params is not None
            bits = _signs(keys, layer.summary_params).flatten(2).unflatten(2, (-1, 8))
            codes = (bits << torch.arange(8, device=keys.device)).sum(-1).byte()
        else:
            units = keys.unflatten(2, (-1, sieve.keys_per_unit)).mean(3).mT
            if sieve.summary_kind == "loudest":
                order = keys.abs().sum(2).argsort(descending=True, stable=True)
                out[..., SUMMARY_HEADER_BYTES : SUMMARY_HEADER_BYTES + sieve.num_channels] = picked = (
                    order[..., : sieve.num_channels].sort().values
                )
                units = units.take_along_dim(picked[..., None], 2)
            elif layer.summary_params is not None:
                units = units.take_along_dim(layer.summary_params.long()[:, None, :, None], 2)
            peaks = units.flatten(2).abs().amax(2, keepdim=True).clamp(min=1e-30)
            out[..., :4] = (peaks / 127).flatten().view(torch.uint8).view_as(out[..., :4])
            codes = (units.flatten(2) * (torch.full_like(peaks, 127) / peaks)).round().char().view(torch.uint8)
        out[..., sieve.codes_offset : sieve.codes_offset + codes.shape[2]] = codes
        layer.summaries[:, pages] = out

    def select_pages(
        self, layer: SelectorState, queries: Tensor | None, lists: SelectedPages, batch: Batch[Tensor]
    ) -> None:
        if layer.saved_queries is not None and queries is not None:
            layer.saved_queries[batch.notes[batch.notes >= 0]] = queries[batch.notes >= 0].to(layer.saved_queries.dtype)
        listed = ((row, *own) for row, own in enumerate(_rows(batch)) if own[1] >= 0)
        for line, (row, position, note, table) in enumerate(listed):
            length = int(lists.lengths[count := position // self._page + 1])
            kept = torch.arange(count, device=table.device).expand(layer.heads.kv, -1)
            if length < count:
                if layer.saved_queries is None:
                    assert queries is not None
                    voters = queries[row : row + 1]
                else:
                    start = note - note % self._page
                    stop = start + layer.selector.last_query_index(note - start) + 1
                    voters = layer.saved_queries[max(start, stop - layer.selector.query_window) : stop]
                scores = self._score(layer, voters.float(), table[NUM_SINK_PAGES : count - NUM_RECENT_PAGES])
                order = scores.nan_to_num(torch.inf, torch.inf).argsort(descending=True, stable=True)
                best = NUM_SINK_PAGES + order[:, : length - NUM_SINK_PAGES - NUM_RECENT_PAGES].sort().values
                kept = torch.cat([kept[:, :NUM_SINK_PAGES], best, kept[:, -NUM_RECENT_PAGES:]], 1)
            lists.pages[line, :, :length] = table[kept]

    def fetch_pages(
        self,
        near: DevicePageCache,
        far: Tensor,
        heads: Heads,
        lists: SelectedPages,
        roll: Tensor | None,
        batch: Batch[Tensor],
    ) -> None:
        source, target = (self._ops.by_head(own, heads) for own in (far, near.cache))
        assert source is not None and target is not None
        if roll is not None:
            near.page_to_slot[:, batch.slots[batch.slots >= 0] // self._page] = 0
            staged = roll[1 : 1 + int(roll[0])]
            near.cache[staged] = far[staged.to(far.device)].to(staged.device)
        lengths = lists.lengths[batch.positions[batch.notes >= 0] // self._page + 1].tolist()
        for head, (homes, tenants, counts) in enumerate(
            zip(near.page_to_slot, near.slot_to_page, near.counters, strict=True)
        ):
            own = [lists.pages[line, head, :length] for line, length in enumerate(lengths)]
            wanted = list(dict.fromkeys(page for pages in own for page in pages.tolist()))
            needed, hand, slots = set((homes[wanted] - 1).tolist()), int(counts[1]), len(tenants)
            spare = (slot for slot in (*range(hand, slots), *range(hand)) if slot not in needed)
            for page in [page for page in wanted if not homes[page]]:
                if (slot := next(spare, None)) is not None:
                    if tenants[slot] and homes[tenants[slot] - 1] == slot + 1:
                        homes[tenants[slot] - 1] = 0
                    homes[page], tenants[slot], counts[1] = slot + 1, page + 1, (slot + 1) % slots
                elif roll is None:
                    break
                target[page if slot is None else near.first_slot_page + slot, head] = source[page, head]
                counts[3] += 1
            for pages in own:
                pages[:] = torch.where(homes[pages] > 0, near.first_slot_page + homes[pages] - 1, pages)
            counts[2] += sum(lengths) * (roll is not None)

    def sparse_attention(
        self,
        queries: Tensor,
        lists: SelectedPages,
        heads: Heads,
        cache: Tensor,
        batch: Batch[Tensor],
        sinks: Tensor | None,
    ) -> Tensor:
        out = self._ops.attention_with_sinks(queries, heads, cache, batch, sinks)
        listed = ((row, own[0]) for row, own in enumerate(_rows(batch)) if own[1] >= 0)
        for line, (row, position) in enumerate(listed):
            length = int(lists.lengths[position // self._page + 1])
            each = [self._read(cache, heads, own[:length])[:, :, :, head] for head, own in enumerate(lists.pages[line])]
            kv = torch.stack(each, 3).transpose(0, 1).flatten(1, 2)
            keys, values = kv[:, : (length - 1) * self._page + position % self._page + 1]
            out[row] = self._mix(self._products(queries[row], keys), values, heads, sinks)
        return out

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
        out = torch.empty_like(queries[0])
        for row, (position, _, table) in enumerate(_rows(batch)):
            keys, values = self._read(cache, heads, table).transpose(0, 1).flatten(1, 2)[:, : position + 1]
            edge = max(0, position + 1 - window)
            far = self._products(queries[1][row], _unturned(keys[:edge], rotations[:edge]))
            scores = torch.cat([far, self._products(queries[0][row], keys[edge:])], 2)
            out[row] = self._mix(scores, values, heads, sinks)
        return out

    def read_unrotated_kv(
        self, cache: Tensor, heads: Heads, slots: Tensor, positions: Tensor, rotations: Tensor
    ) -> Tensor:
        pages, which = (slots // self._page).unique(return_inverse=True)
        keys, values = self._read(cache, heads, pages)[which, :, slots % self._page].unbind(1)
        return torch.cat([torch.zeros_like(keys[:, :1]), _unturned(keys, rotations[positions]), values], 1).flatten(1)

    def _read(self, cache: Tensor, heads: Heads, pages: Tensor) -> Tensor:
        """float32 [pages, keys or values, tokens, KV heads, size]."""
        own = cache[pages.to(cache.device)].to(pages.device)
        return dequantize_kv_pages(heads.coded, own, self._page) if heads.coded else own.float()

    def _score(self, layer: SelectorState, queries: Tensor, pages: Tensor) -> Tensor:
        """[KV heads, pages], from [rows, all query heads' channels]."""
        sieve, heads, stored = layer.selector, layer.heads, layer.summaries[:, pages]
        grouped = queries.view(len(queries), heads.kv, heads.group, heads.size)
        voters = grouped[-1] if sieve.scoring_rule == "standard" else grouped.mean(2).transpose(0, 1)
        if sieve.summary_kind == "signs":
            assert layer.summary_params is not None
            bits = stored[..., SUMMARY_HEADER_BYTES:, None] >> torch.arange(8, device=stored.device) & 1
            theirs = bits.view(heads.kv, 1, len(pages), self._page, -1)
            scores = (theirs == _signs(voters, layer.summary_params)[:, :, None, None]).sum(-1).float()
        else:
            codes = stored[..., sieve.codes_offset :][..., : sieve.num_channels * self._page // sieve.keys_per_unit]
            scales = stored[..., :4].contiguous().view(torch.float32)
            units = codes.view(torch.int8).unflatten(2, (sieve.num_channels, -1)) * scales[..., None]
            picked = voters[:, :, None]
            if sieve.summary_kind == "loudest":
                picked = picked.take_along_dim(
                    stored[:, None, :, SUMMARY_HEADER_BYTES : SUMMARY_HEADER_BYTES + sieve.num_channels].long(), 3
                )
            elif layer.summary_params is not None:
                picked = picked.take_along_dim(layer.summary_params.long()[:, None, None], 3)
            scores = (picked[..., None] * units[:, None]).sum(3)  # [heads, voters, pages, units]
        if sieve.scoring_rule == "mass":
            return (scores * heads.scale).flatten(2).softmax(2).view_as(scores).sum((1, 3))
        if sieve.scoring_rule == "standard":
            spread, mean = torch.std_mean(scores, (2, 3), correction=0, keepdim=True)
            scores = (scores - mean) / spread.clamp(min=1e-15)
        return scores.amax((1, 3))

    @staticmethod
    def _products(query: Tensor, keys: Tensor) -> Tensor:
        """[KV heads, group, keys]."""
        return torch.einsum("hgd,khd->hgk", query.float().view(keys.shape[1], -1, keys.shape[2]), keys)

    @staticmethod
    def _mix(products: Tensor, values: Tensor, heads: Heads, sinks: Tensor | None) -> Tensor:
        scores = products * heads.scale
        if heads.soft_cap:
            scores = heads.soft_cap * torch.tanh(scores / heads.soft_cap)
        if sinks is not None:
            scores = torch.cat([scores, sinks.view(heads.kv, -1, 1)], 2)
        return torch.einsum("hgk,khd->hgd", scores.softmax(2)[..., : len(values)], values).flatten()
