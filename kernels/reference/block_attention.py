"""Block-sparse attention in plain torch, one token at a time."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from shoal.kernels.backend import Backend
from shoal.kernels.batch import Batch
from shoal.kernels.interface.attention import HeadNorms
from shoal.kernels.interface.block_attention import BlockAttentionOps
from shoal.kernels.interface.shapes import BlockSelection, Heads
from shoal.kernels.reference.kv_quantization import dequantize_kv_pages


def _normalize_and_rotate(x: Tensor, weight: Tensor, eps: float, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies an RMS norm to the last dimension of `x`, and then RoPE to as many leading pairs as `cos` has."""
    pairs = cos.shape[-1]
    low, high, fixed = functional.rms_norm(x, weight.shape, weight, eps).tensor_split([pairs, 2 * pairs], -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, fixed], -1)


def _sequences(batch: Batch[Tensor]) -> Iterator[tuple[range, Tensor]]:
    """Yields each sequence's tokens in the batch, and its page table."""
    token_spans = itertools.pairwise(batch.query_starts.tolist())
    page_spans = itertools.pairwise(batch.page_starts.tolist())
    for token_span, page_span in zip(token_spans, page_spans, strict=True):
        yield range(*token_span), batch.pages[slice(*page_span)]


class ReferenceBlockAttentionOps(BlockAttentionOps):
    """The specification of block-sparse attention, over caches in the reference backend's layout."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def store_index_keys(
        self,
        qk: Tensor,
        rotations: Tensor,
        norms: HeadNorms,
        selection: BlockSelection,
        cache: Tensor,
        batch: Batch[Tensor],
    ) -> Tensor:
        size = selection.size
        pairs = selection.rotary_dim // 2
        cos, sin = (half[:, :pairs] for half in rotations[batch.positions].chunk(2, 1))
        queries, keys = qk.tensor_split([-size], 1)
        if selection.pools_keys:
            entries = torch.cat([keys, cos, sin], 1)
        else:
            entries = _normalize_and_rotate(keys, norms.key, norms.eps, cos, sin)
        rows = cache.view(-1, selection.row_size)[:, : entries.shape[1]]
        is_new = batch.slots >= 0
        rows[batch.slots[is_new]] = entries[is_new].to(cache.dtype)

        if selection.pools_keys:
            for stop in (batch.slots[is_new] + 1).tolist():
                if stop % selection.block_size == 0:
                    block = rows[stop - selection.block_size : stop].float()
                    first_angles = block[0, size:].chunk(2)
                    pooled = _normalize_and_rotate(block[:, :size].mean(0), norms.key, norms.eps, *first_angles)
                    rows[stop - 1, :size] = pooled
        by_head = queries.unflatten(1, (-1, size))
        rotated = _normalize_and_rotate(by_head, norms.query, norms.eps, cos[:, None], sin[:, None])
        return rotated.flatten(1).to(cache.dtype)

    def choose_blocks(self, queries: Tensor, selection: BlockSelection, cache: Tensor, batch: Batch[Tensor]) -> Tensor:
        shape = (len(queries), selection.num_lists, selection.top_blocks)
        chosen = torch.full(shape, -1, dtype=torch.int32, device=queries.device)
        for tokens, page_table in _sequences(batch):
            keys = cache[page_table].view(-1, selection.row_size)[:, : selection.size].float()
            for token in tokens:
                count = selection.num_candidates(int(batch.positions[token]))
                products = queries[token].float().view(-1, selection.size) @ keys[: count * selection.block_size].T
                products = products.unflatten(1, (count, selection.block_size))
                scores = products[:, :, -1].relu().sum(0, keepdim=True) if selection.pools_keys else products.amax(2)
                best = scores.argsort(dim=1, descending=True, stable=True)[:, : selection.top_blocks]
                chosen[token, :, : best.shape[1]] = best.sort(1).values
        return chosen.flatten(1)

    def block_attention(
        self,
        queries: Tensor,
        blocks: Tensor,
        selection: BlockSelection,
        heads: Heads,
        cache: Tensor,
        batch: Batch[Tensor],
    ) -> Tensor:
        out = torch.zeros_like(queries)
        for tokens, page_table in _sequences(batch):
            pages = cache[page_table]
            if heads.coded:
                pages = dequantize_kv_pages(heads.coded, pages, self._backend.page_size)
            kv = pages.transpose(0, 1).flatten(1, 2).float()  # [keys or values, positions, KV heads, size]
            for token in tokens:
                position = int(batch.positions[token])
                block_of_key = torch.arange(position + 1, device=queries.device) // selection.block_size
                is_chosen = (blocks[token].view(selection.num_lists, -1, 1) == block_of_key).any(1)
                is_visible = is_chosen | (block_of_key >= selection.num_candidates(position))
                k, v = kv[:, : position + 1]
                q = queries[token].float().view(heads.kv, heads.group, heads.size)
                scores = torch.einsum("hgd,khd->hgk", q, k) * heads.scale
                weights = scores.masked_fill(~is_visible[:, None], -torch.inf).softmax(2)
                out[token] = torch.einsum("hgk,khd->hgd", weights, v).flatten()
        return out
