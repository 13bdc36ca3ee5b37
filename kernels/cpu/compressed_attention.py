"""DeepSeek-V4's attention as calls into csrc/attention/compressed_attention.h."""

import torch
from torch import Tensor

from shoal.kernels.batch import Batch
from shoal.kernels.cpu.runtime import CpuRuntime
from shoal.kernels.interface.compressed_attention import CompressedAttentionOps, CompressorWeights, VisibleEntries
from shoal.kernels.interface.latent_attention import LatentNorm


def _table_args(batch: Batch[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the members of `TokenTables` in csrc/."""
    return batch.query_starts, batch.page_starts, batch.pages


class CpuCompressedAttentionOps(CompressedAttentionOps):
    """Runs or records each operation on a CPU backend's threads."""

    def __init__(self, runtime: CpuRuntime) -> None:
        self._runtime = runtime

    def rotate_queries(
        self, q: Tensor, size: int, norm_eps: float | None, rotations: Tensor, batch: Batch[Tensor]
    ) -> Tensor:
        out = self._runtime._new_result(q, q.shape[1], self._runtime.activation_dtype)
        norm_args = (norm_eps is not None, norm_eps)
        self._runtime.call_native("rotate_queries", q, size, *norm_args, rotations, batch.positions, out)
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
        target = (token_batch.positions, token_batch.slots, token_rows.flatten(0, 1))
        self._runtime.call_native("store_tokens", kv, norm.weight, norm.eps, rotations, compressor_inputs, *target)

    def compress(
        self,
        token_rows: Tensor,
        token_batch: Batch[Tensor],
        weights: CompressorWeights,
        rotations: Tensor,
        entry_rows: Tensor,
        batch: Batch[Tensor],
    ) -> None:
        source = (token_rows.flatten(0, 1), *_table_args(token_batch))
        weight_args = (weights.position_bias, weights.norm.weight, weights.norm.eps, rotations)
        target = (batch.positions, batch.slots, entry_rows.flatten(0, 1))
        self._runtime.call_native("compress_tokens", *source, *weight_args, *target)

    def choose_entries(
        self, queries: Tensor, head_weights: Tensor, entry_rows: Tensor, rate: int, top: int, batch: Batch[Tensor]
    ) -> Tensor:
        chosen = self._runtime._new_result(queries, top, torch.int32)
        keys = (entry_rows.flatten(0, 1), rate)
        tables = _table_args(batch)
        self._runtime.call_native("choose_entries", queries, head_weights, batch.positions, *keys, *tables, chosen)
        return chosen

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
        out = self._runtime._new_result(queries, queries.shape[1], self._runtime.activation_dtype)
        token_args = (token_rows.flatten(0, 1), window, *_table_args(token_batch))
        entry_args = (entries.rows.flatten(0, 1), entries.rate, entries.chosen) if entries else (None, 0, None)
        keys: tuple[Tensor | int | None, ...] = (*token_args, *entry_args, *_table_args(batch))
        self._runtime.call_native("compressed_attention", queries, sinks, rotations, batch.positions, *keys, out)
        return out
