"""DeepSeek-V4's attention in plain torch, one token at a time."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from shoal.kernels.batch import Batch
from shoal.kernels.interface.compressed_attention import CompressedAttentionOps, CompressorWeights, VisibleEntries
from shoal.kernels.interface.latent_attention import LatentNorm


def _normalize(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def _rotate(x: Tensor, angles: Tensor, direction: int = 1) -> Tensor:
    """Applies RoPE to the last channels of `x` [..., size]. A `direction` of -1 undoes it."""
    cos, sin = angles.chunk(2, -1)
    sin = sin * direction
    fixed, rotary = x.tensor_split([x.shape[-1] - angles.shape[-1]], -1)
    even, odd = rotary.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.cat([fixed, torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)], -1)


def _tokens(batch: Batch[Tensor]) -> Iterator[tuple[int, int, Tensor]]:
    """Yields the index, the position and the page table of each token that is in a sequence."""
    positions = batch.positions.tolist()
    token_spans = itertools.pairwise(batch.query_starts.tolist())
    for token_span, page_span in zip(token_spans, itertools.pairwise(batch.page_starts.tolist()), strict=True):
        for token in range(*token_span):
            yield token, positions[token], batch.pages[slice(*page_span)]


class ReferenceCompressedAttentionOps(CompressedAttentionOps):
    """The specification of the other backends' kernels."""

    def __init__(self, page_size: int, activation_dtype: torch.dtype) -> None:
        self._page_size = page_size
        self._activation_dtype = activation_dtype

    def rotate_queries(
        self, q: Tensor, size: int, norm_eps: float | None, rotations: Tensor, batch: Batch[Tensor]
    ) -> Tensor:
        heads = q.unflatten(1, (-1, size))
        if norm_eps is not None:
            heads = _normalize(heads, norm_eps)
        return _rotate(heads, rotations[batch.positions, None]).flatten(1).to(self._activation_dtype)

    def store_tokens(
        self,
        kv: Tensor,
        norm: LatentNorm,
        rotations: Tensor,
        compressor_inputs: Tensor | None,
        token_rows: Tensor,
        token_batch: Batch[Tensor],
    ) -> None:
        rows = _rotate(_normalize(kv, norm.eps) * norm.weight, rotations[token_batch.positions])
        if compressor_inputs is not None:
            rows = torch.cat([rows, compressor_inputs], 1)
        is_new = token_batch.slots >= 0
        token_rows.flatten(0, 1)[token_batch.slots[is_new]] = rows[is_new].to(token_rows.dtype)

    def compress(
        self,
        token_rows: Tensor,
        token_batch: Batch[Tensor],
        weights: CompressorWeights,
        rotations: Tensor,
        entry_rows: Tensor,
        batch: Batch[Tensor],
    ) -> None:
        rate = weights.rate
        size = entry_rows.shape[2]

        def read_group(table: Tensor, first: int, channels: slice) -> tuple[Tensor, Tensor]:
            values, logits = self._read_tokens(token_rows, table, first, first + rate).chunk(2, 1)
            return values[:, channels], (logits + weights.position_bias)[:, channels]

        for token, position, table in _tokens(token_batch):
            page, offset = divmod(int(batch.slots[token]), self._page_size)
            if page < 0:
                continue
            first = position + 1 - rate
            if first % rate:
                if offset == self._page_size - 1 and first % rate > offset % rate:
                    entry_rows[page, -1] = 0
                continue
            groups = [read_group(table, first, slice(-size, None))]
            if weights.overlaps and first:
                groups.append(read_group(table, first - rate, slice(size)))
            values, logits = map(torch.cat, zip(*groups, strict=True))
            entry = _normalize((values * logits.softmax(0)).sum(0), weights.norm.eps) * weights.norm.weight
            entry_rows[page, offset // rate] = _rotate(entry, rotations[first])

    def choose_entries(
        self, queries: Tensor, head_weights: Tensor, entry_rows: Tensor, rate: int, top: int, batch: Batch[Tensor]
    ) -> Tensor:
        out = torch.full((len(queries), top), -1, dtype=torch.int32, device=queries.device)
        for token, position, table in _tokens(batch):
            complete = self._complete_entries(entry_rows, table, position, rate)
            keys = entry_rows.flatten(0, 1)[complete].float()
            products = queries[token].float().view(-1, keys.shape[1]) @ keys.T
            best = (head_weights[token] @ products.relu()).argsort(descending=True, stable=True)[:top]
            out[token, : len(best)] = complete[best.sort().values]
        return out

    def attend(
        self,
        queries: Tensor,
        sinks: Tensor,
        rotations: Tensor,
        token_rows: Tensor,
        window: int,
        token_batch: Batch[Tensor],
        entries: VisibleEntries | None,
        batch: Batch[Tensor],
    ) -> Tensor:
        size = token_rows.shape[2]
        out = torch.zeros_like(queries)
        for (token, position, token_table), (_, _, table) in zip(_tokens(token_batch), _tokens(batch), strict=True):
            keys = self._read_tokens(token_rows, token_table, max(0, position + 1 - window), position + 1)
            if entries:
                visible = self._complete_entries(entries.rows, table, position, entries.rate)
                if entries.chosen is not None:
                    visible = entries.chosen[token, : len(visible)]
                keys = torch.cat([keys, entries.rows.flatten(0, 1)[visible].float()])
            scores = queries[token].float().view(-1, size) @ keys.T * size**-0.5
            probabilities = torch.cat([scores, sinks[:, None]], 1).softmax(1)[:, :-1]
            out[token] = _rotate(probabilities @ keys, rotations[position], -1).flatten()
        return out

    def _read_tokens(self, token_rows: Tensor, table: Tensor, start: int, stop: int) -> Tensor:
        """Returns the rows of a sequence's tokens from `start` to `stop`, in float32."""
        positions = torch.arange(start, stop, device=table.device)
        return token_rows[table[positions // self._page_size], positions % self._page_size].float()

    def _complete_entries(self, entry_rows: Tensor, table: Tensor, position: int, rate: int) -> Tensor:
        """Returns the row numbers of a sequence's entries that are complete at `position`."""
        last_tokens = torch.arange((position + 1) // rate, device=table.device) * rate + rate - 1
        return table[last_tokens // self._page_size] * entry_rows.shape[1] + last_tokens % self._page_size // rate
