"""The long-context operations in plain torch."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from shoal.kernels.backend import Backend
from shoal.kernels.batch import Batch
from shoal.kernels.interface.long_context import DevicePageCache, LongContextOps, SelectedPages, SelectorState
from shoal.kernels.interface.page_selector import NUM_RECENT_PAGES, NUM_SINK_PAGES, SUMMARY_HEADER_BYTES
from shoal.kernels.interface.shapes import Heads
from shoal.kernels.reference.kv_quantization import dequantize_kv_pages

# Columns of `DevicePageCache.counters`.
_NEXT_SLOT = 1
_PAGES_SELECTED = 2
_PAGES_COPIED = 3


def _inverse_rope(keys: Tensor, angles: Tensor) -> Tensor:
    """Undoes RoPE on `keys` [tokens, heads, size]. The cosines and sines may be scaled, as under YaRN."""
    low, high = keys.chunk(2, -1)
    cos, sin = angles[:, None].chunk(2, -1)
    gain = cos * cos + sin * sin
    return torch.cat([(low * cos + high * sin) / gain, (high * cos - low * sin) / gain], -1)


def _signs(x: Tensor, projection: Tensor) -> Tensor:
    """Returns the sign bits [..., SIGN_BITS] of `x` [..., head size] under `projection`."""
    return x @ projection.T > 0


def _tokens(batch: Batch[Tensor]) -> Iterator[tuple[int, int, int, Tensor]]:
    """Yields each token's index in the batch, its position, its entry in `Batch.notes`, and its page table."""
    token_spans = itertools.pairwise(batch.query_starts.tolist())
    page_spans = itertools.pairwise(batch.page_starts.tolist())
    positions = batch.positions.tolist()
    query_indices = batch.notes.tolist() or [-1] * len(positions)
    for token_span, page_span in zip(token_spans, page_spans, strict=True):
        for token in range(*token_span):
            yield token, positions[token], query_indices[token], batch.pages[slice(*page_span)]


def _sparse_tokens(batch: Batch[Tensor]) -> Iterator[tuple[int, int, int, Tensor]]:
    """Yields the items of `_tokens` for the tokens that attend to selected pages."""
    for token, position, query_index, page_table in _tokens(batch):
        if query_index >= 0:
            yield token, position, query_index, page_table


def _page_numbers(roll: Tensor) -> Tensor:
    """Returns the page numbers of a list that begins with their count."""
    return roll[1 : 1 + int(roll[0])]


class ReferenceLongContextOps(LongContextOps):
    """The specification of the long-context kernels, for a backend whose cache has the reference's layout."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._page = backend.page_size

    def new_query_buffer(self, rows: int, heads: Heads) -> Tensor:
        return self._backend.activation(torch.zeros(rows, heads.queries * heads.size, device=self._backend.device))

    def new_host_cache(self, pages: int, heads: Heads) -> Tensor:
        return self._backend.host_like(self._backend.new_cache(1, heads), pages).zero_()

    def summarize_pages(self, layer: SelectorState, cache: Tensor, roll: Tensor) -> None:
        selector = layer.selector
        pages = _page_numbers(roll)
        if not len(pages):
            return
        keys = self._read_pages(cache, layer.heads, pages)[:, 0].permute(2, 0, 1, 3)  # [heads, pages, tokens, size]
        out = layer.summaries.new_zeros(*keys.shape[:2], layer.summaries.shape[2])
        if selector.summary_kind == "signs":
            assert layer.summary_params is not None
            bits = _signs(keys, layer.summary_params).flatten(2).unflatten(2, (-1, 8))
            codes = (bits << torch.arange(8, device=keys.device)).sum(-1).byte()
        else:
            units = keys.unflatten(2, (-1, selector.keys_per_unit)).mean(3).mT
            if selector.summary_kind == "loudest":
                order = keys.abs().sum(2).argsort(descending=True, stable=True)
                channels = order[..., : selector.num_channels].sort().values
                out[..., SUMMARY_HEADER_BYTES : SUMMARY_HEADER_BYTES + selector.num_channels] = channels
                units = units.take_along_dim(channels[..., None], 2)
            elif layer.summary_params is not None:
                units = units.take_along_dim(layer.summary_params.long()[:, None, :, None], 2)
            peaks = units.flatten(2).abs().amax(2, keepdim=True).clamp(min=1e-30)
            out[..., :4] = (peaks / 127).flatten().view(torch.uint8).view_as(out[..., :4])
            codes = (units.flatten(2) * (torch.full_like(peaks, 127) / peaks)).round().char().view(torch.uint8)
        out[..., selector.codes_offset : selector.codes_offset + codes.shape[2]] = codes
        layer.summaries[:, pages] = out

    def select_pages(
        self, layer: SelectorState, queries: Tensor | None, lists: SelectedPages, batch: Batch[Tensor]
    ) -> None:
        if layer.saved_queries is not None and queries is not None:
            is_sparse = batch.notes >= 0
            layer.saved_queries[batch.notes[is_sparse]] = queries[is_sparse].to(layer.saved_queries.dtype)
        for list_index, (token, position, query_index, page_table) in enumerate(_sparse_tokens(batch)):
            num_pages = position // self._page + 1
            length = int(lists.lengths[num_pages])
            kept = torch.arange(num_pages, device=page_table.device).expand(layer.heads.kv, -1)
            if length < num_pages:
                if layer.saved_queries is None:
                    assert queries is not None
                    scoring_queries = queries[token : token + 1]
                else:
                    start = query_index - query_index % self._page
                    stop = start + layer.selector.last_query_index(query_index - start) + 1
                    scoring_queries = layer.saved_queries[max(start, stop - layer.selector.query_window) : stop]
                candidates = page_table[NUM_SINK_PAGES : num_pages - NUM_RECENT_PAGES]
                scores = self._score_pages(layer, scoring_queries.float(), candidates)
                order = scores.nan_to_num(torch.inf, torch.inf).argsort(descending=True, stable=True)
                best = NUM_SINK_PAGES + order[:, : length - NUM_SINK_PAGES - NUM_RECENT_PAGES].sort().values
                kept = torch.cat([kept[:, :NUM_SINK_PAGES], best, kept[:, -NUM_RECENT_PAGES:]], 1)
            lists.pages[list_index, :, :length] = page_table[kept]

    def fetch_pages(
        self,
        near: DevicePageCache,
        far: Tensor,
        heads: Heads,
        lists: SelectedPages,
        roll: Tensor | None,
        batch: Batch[Tensor],
    ) -> None:
        source = self._backend.by_head(far, heads)
        target = self._backend.by_head(near.cache, heads)
        assert source is not None and target is not None
        is_prefetch = roll is None
        if roll is not None:
            written_pages = batch.slots[batch.slots >= 0] // self._page
            near.page_to_slot[:, written_pages] = 0
            staged = _page_numbers(roll)
            near.cache[staged] = far[staged.to(far.device)].to(staged.device)
        lengths = lists.lengths[batch.positions[batch.notes >= 0] // self._page + 1].tolist()
        for head, page_to_slot in enumerate(near.page_to_slot):
            page_lists = [lists.pages[index, head, :length] for index, length in enumerate(lengths)]
            wanted = list(dict.fromkeys(page for pages in page_lists for page in pages.tolist()))
            for page, target_page in self._assign_slots(near, head, wanted, is_prefetch):
                target[target_page, head] = source[page, head]
                near.counters[head, _PAGES_COPIED] += 1
            for pages in page_lists:
                slots = page_to_slot[pages] - 1
                pages[:] = torch.where(slots >= 0, near.first_slot_page + slots, pages)
            if not is_prefetch:
                near.counters[head, _PAGES_SELECTED] += sum(lengths)

    @staticmethod
    def _assign_slots(near: DevicePageCache, head: int, wanted: list[int], is_prefetch: bool) -> list[tuple[int, int]]:
        """Gives a slot to each wanted page that has none, and returns the copies to make as (host page, device page).

        Slots are reused in rotation, skipping those that hold a wanted page. When none is left, a page goes to the
        staging area, except in a prefetch.
        """
        page_to_slot = near.page_to_slot[head]
        slot_to_page = near.slot_to_page[head]
        num_slots = len(slot_to_page)
        next_slot = int(near.counters[head, _NEXT_SLOT])
        in_use = set((page_to_slot[wanted] - 1).tolist())
        free_slots = (slot for slot in (*range(next_slot, num_slots), *range(next_slot)) if slot not in in_use)
        missing = [page for page in wanted if not page_to_slot[page]]
        copies = []
        for page in missing:
            slot = next(free_slots, None)
            if slot is None:
                if is_prefetch:
                    break
                copies.append((page, page))
                continue
            evicted = int(slot_to_page[slot]) - 1
            if evicted >= 0 and page_to_slot[evicted] == slot + 1:
                page_to_slot[evicted] = 0
            page_to_slot[page] = slot + 1
            slot_to_page[slot] = page + 1
            near.counters[head, _NEXT_SLOT] = (slot + 1) % num_slots
            copies.append((page, near.first_slot_page + slot))
        return copies

    def sparse_attention(
        self,
        queries: Tensor,
        lists: SelectedPages,
        heads: Heads,
        cache: Tensor,
        batch: Batch[Tensor],
        sinks: Tensor | None,
    ) -> Tensor:
        out = self._backend.attention_with_sinks(queries, heads, cache, batch, sinks)
        for list_index, (token, position, _, _) in enumerate(_sparse_tokens(batch)):
            length = int(lists.lengths[position // self._page + 1])
            kv_by_head = [
                self._read_pages(cache, heads, pages[:length])[:, :, :, head]
                for head, pages in enumerate(lists.pages[list_index])
            ]
            kv = torch.stack(kv_by_head, 3).transpose(0, 1).flatten(1, 2)
            keys, values = kv[:, : (length - 1) * self._page + position % self._page + 1]
            out[token] = self._attend(self._dot_products(queries[token], keys), values, heads, sinks)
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
        near_queries, far_queries = queries
        out = torch.empty_like(near_queries)
        for token, position, _, page_table in _tokens(batch):
            keys, values = self._read_pages(cache, heads, page_table).transpose(0, 1).flatten(1, 2)[:, : position + 1]
            num_far = max(0, position + 1 - window)
            far = self._dot_products(far_queries[token], _inverse_rope(keys[:num_far], rotations[:num_far]))
            near = self._dot_products(near_queries[token], keys[num_far:])
            out[token] = self._attend(torch.cat([far, near], 2), values, heads, sinks)
        return out

    def read_unrotated_kv(
        self, cache: Tensor, heads: Heads, slots: Tensor, positions: Tensor, rotations: Tensor
    ) -> Tensor:
        pages, page_indices = (slots // self._page).unique(return_inverse=True)
        keys, values = self._read_pages(cache, heads, pages)[page_indices, :, slots % self._page].unbind(1)
        zero_query = torch.zeros_like(keys[:, :1])
        return torch.cat([zero_query, _inverse_rope(keys, rotations[positions]), values], 1).flatten(1)

    def _read_pages(self, cache: Tensor, heads: Heads, pages: Tensor) -> Tensor:
        """Returns the given pages as float32 [pages, keys or values, tokens, KV heads, head size]."""
        stored = cache[pages.to(cache.device)].to(pages.device)
        return dequantize_kv_pages(heads.coded, stored, self._page) if heads.coded else stored.float()

    def _score_pages(self, layer: SelectorState, queries: Tensor, pages: Tensor) -> Tensor:
        """Returns the scores [KV heads, pages] that `queries` [tokens, query heads * head size] give to `pages`."""
        selector = layer.selector
        heads = layer.heads
        stored = layer.summaries[:, pages]
        grouped = queries.view(len(queries), heads.kv, heads.group, heads.size)
        scoring_queries = grouped[-1] if selector.scoring_rule == "standard" else grouped.mean(2).transpose(0, 1)
        if selector.summary_kind == "signs":
            assert layer.summary_params is not None
            bits = stored[..., SUMMARY_HEADER_BYTES:, None] >> torch.arange(8, device=stored.device) & 1
            key_signs = bits.view(heads.kv, 1, len(pages), self._page, -1)
            scores = (key_signs == _signs(scoring_queries, layer.summary_params)[:, :, None, None]).sum(-1).float()
        else:
            codes = stored[..., selector.codes_offset :][
                ..., : selector.num_channels * self._page // selector.keys_per_unit
            ]
            scales = stored[..., :4].contiguous().view(torch.float32)
            units = codes.view(torch.int8).unflatten(2, (selector.num_channels, -1)) * scales[..., None]
            picked = scoring_queries[:, :, None]
            if selector.summary_kind == "loudest":
                channels = stored[:, None, :, SUMMARY_HEADER_BYTES : SUMMARY_HEADER_BYTES + selector.num_channels]
                picked = picked.take_along_dim(channels.long(), 3)
            elif layer.summary_params is not None:
                picked = picked.take_along_dim(layer.summary_params.long()[:, None, None], 3)
            scores = (picked[..., None] * units[:, None]).sum(3)  # [heads, scoring_queries, pages, units]
        if selector.scoring_rule == "mass":
            return (scores * heads.scale).flatten(2).softmax(2).view_as(scores).sum((1, 3))
        if selector.scoring_rule == "standard":
            std, mean = torch.std_mean(scores, (2, 3), correction=0, keepdim=True)
            scores = (scores - mean) / std.clamp(min=1e-15)
        return scores.amax((1, 3))

    @staticmethod
    def _dot_products(query: Tensor, keys: Tensor) -> Tensor:
        """Returns q·k as [KV heads, group, keys], for one token's `query` and `keys` [keys, KV heads, head size]."""
        return torch.einsum("hgd,khd->hgk", query.float().view(keys.shape[1], -1, keys.shape[2]), keys)

    @staticmethod
    def _attend(products: Tensor, values: Tensor, heads: Heads, sinks: Tensor | None) -> Tensor:
        """Returns one token's attention output [query heads * head size], from its q·k and the matching values."""
        scores = products * heads.scale
        if heads.soft_cap:
            scores = heads.soft_cap * torch.tanh(scores / heads.soft_cap)
        if sinks is not None:
            scores = torch.cat([scores, sinks.view(heads.kv, -1, 1)], 2)
        return torch.einsum("hgk,khd->hgd", scores.softmax(2)[..., : len(values)], values).flatten()
