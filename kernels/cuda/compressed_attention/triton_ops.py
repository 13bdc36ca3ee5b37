"""Launches the kernels of `row_kernels.py`. Nothing is read back from the device, so a graph can hold every launch."""

import torch
import triton
from torch import Tensor

from shoal.kernels.batch import Batch
from shoal.kernels.cuda.attention.triton_attention import TritonAttention
from shoal.kernels.cuda.compressed_attention import row_kernels
from shoal.kernels.cuda.runtime.launch import KernelLauncher
from shoal.kernels.interface.compressed_attention import CompressedAttentionOps, CompressorWeights, VisibleEntries
from shoal.kernels.interface.latent_attention import LatentNorm

_SCORED_KEYS = 64  # entries that a program scores at a time
_MAX_SCORES = 64 << 20  # scores that are held in memory at a time
_ENOUGH_PROGRAMS = 2048  # programs that fill a GPU


def _head_shape(size: int) -> dict[str, int]:
    return {"SIZE": size, "WIDTH": max(16, triton.next_power_of_2(size))}


def _table_args(batch: Batch[Tensor]) -> tuple[Tensor | int, ...]:
    """Returns the arguments by which a kernel finds its token's page table."""
    return batch.query_starts, batch.page_starts, batch.pages, len(batch.query_starts) - 1


class TritonCompressedAttentionOps(CompressedAttentionOps):
    """The CUDA backend's implementation. `attention` knows how long the planned step's sequences may be."""

    def __init__(self, launch: KernelLauncher, dtype: torch.dtype, page_size: int, attention: TritonAttention) -> None:
        self._launch = launch
        self._dtype = dtype
        self._page_size = page_size
        self._attention = attention

    def rotate_queries(
        self, q: Tensor, size: int, norm_eps: float | None, rotations: Tensor, batch: Batch[Tensor]
    ) -> Tensor:
        out = torch.empty_like(q, dtype=self._dtype)
        heads = q.shape[1] // size
        self._launch(
            row_kernels.rotate_queries_kernel, (len(q), triton.cdiv(heads, 8)), q, rotations, batch.positions, out,
            norm_eps, HEADS=heads, HEAD_BLOCK=8, ROPE=rotations.shape[1], **_head_shape(size),
        )  # fmt: skip
        return out

    def store_tokens(
        self,
        kv: Tensor,
        norm: LatentNorm,
        rotations: Tensor,
        compressor_inputs: Tensor | None,
        token_rows: Tensor,
        token_batch: Batch[Tensor],
    ) -> None:
        size = kv.shape[1]
        self._launch(
            row_kernels.store_tokens_kernel, (len(kv),), kv, norm.weight, norm.eps, rotations, compressor_inputs,
            token_batch.positions, token_batch.slots, token_rows, token_rows.stride(1),
            INPUTS=token_rows.shape[2] - size, ROPE=rotations.shape[1], **_head_shape(size),
        )  # fmt: skip

    def compress(
        self,
        token_rows: Tensor,
        token_batch: Batch[Tensor],
        weights: CompressorWeights,
        rotations: Tensor,
        entry_rows: Tensor,
        batch: Batch[Tensor],
    ) -> None:
        self._launch(
            row_kernels.compress_tokens_kernel, (len(batch.positions),), token_rows, token_rows.stride(1),
            *_table_args(token_batch), weights.position_bias, weights.norm.weight, weights.norm.eps, rotations,
            batch.positions, batch.slots, entry_rows, entry_rows.stride(1),
            RATE=weights.rate, OVERLAPS=int(weights.overlaps), PAGE=self._page_size, TOKENS=8,
            ROPE=rotations.shape[1], **_head_shape(entry_rows.shape[2]),
        )  # fmt: skip

    def choose_entries(
        self, queries: Tensor, head_weights: Tensor, entry_rows: Tensor, rate: int, top: int, batch: Batch[Tensor]
    ) -> Tensor:
        num_tokens, heads = head_weights.shape
        out = torch.empty(num_tokens, top, dtype=torch.int32, device=queries.device)
        max_entries = max(1, self._attention.max_seq_len // rate)
        chunk_tokens = min(num_tokens, max(1, _MAX_SCORES // max_entries))
        scores = head_weights.new_empty(chunk_tokens, max_entries)
        options = {"RATE": rate, "PAGE": self._page_size, "TOP": top}
        for first in range(0, num_tokens, chunk_tokens):
            count = min(chunk_tokens, num_tokens - first)
            common = (first, batch.positions, *_table_args(batch), scores, max_entries)
            programs = min(triton.cdiv(max_entries, _SCORED_KEYS), triton.cdiv(_ENOUGH_PROGRAMS, count))
            self._launch(
                row_kernels.score_entries_kernel, (count, programs), queries, head_weights, entry_rows,
                entry_rows.stride(1), *common, KEYS=_SCORED_KEYS, HEADS=heads,
                HEAD_BLOCK=max(16, triton.next_power_of_2(heads)), **options, **_head_shape(entry_rows.shape[2]),
            )  # fmt: skip
            self._launch(row_kernels.pick_entries_kernel, (count,), out, *common, BLOCK=2048, num_warps=8, **options)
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
        out = torch.empty_like(queries)
        entry_rows, rate, chosen = entries or (None, 0, None)
        is_16_bit = self._dtype.itemsize == 2  # float32 has room in shared memory only for the smallest tiles
        head_block = 32 if is_16_bit and len(sinks) > 16 else 16
        self._launch(
            row_kernels.compressed_attention_kernel, (len(queries), triton.cdiv(len(sinks), head_block)),
            queries, sinks, rotations, batch.positions, batch.query_starts, batch.pages, len(batch.query_starts) - 1,
            token_rows, token_rows.stride(1), token_batch.page_starts, window,
            entry_rows, 0 if entry_rows is None else entry_rows.stride(1), batch.page_starts, chosen, out,
            RATE=rate, TOP=0 if chosen is None else chosen.shape[1], PAGE=self._page_size, KEYS=32 if is_16_bit else 16,
            HEADS=len(sinks), HEAD_BLOCK=head_block, ROPE=rotations.shape[1], **_head_shape(token_rows.shape[2]),
            num_warps=8, num_stages=2 if is_16_bit else 1,
        )  # fmt: skip
        return out
