"""Qwen 4's gated residual and n-gram embedding as calls into csrc/residual/."""

import torch
from torch import Tensor

from shoal.kernels.batch import Batch
from shoal.kernels.cpu.runtime import CpuRuntime
from shoal.kernels.interface.gated_residual import GatedResidualOps
from shoal.kernels.interface.ngram_embedding import NgramOps, NgramTable, NgramWeights
from shoal.kernels.interface.shapes import NgramShape


def _history_args(states: Tensor, batch: Batch[Tensor]) -> tuple[Tensor, ...]:
    """Returns the members of `History` in csrc/residual/ngram_embedding.h."""
    return batch.positions, batch.query_starts, batch.slots, batch.page_starts, batch.pages, states


class CpuGatedResidualOps(GatedResidualOps):
    """Runs or records each operation on a CPU backend's threads."""

    def __init__(self, runtime: CpuRuntime) -> None:
        self._runtime = runtime

    def normalize_streams(self, streams: Tensor, weight: Tensor, eps: float, num_streams: int) -> Tensor:
        return self._call("normalize_streams", streams.shape[1], streams, weight, eps, num_streams)

    def low_rank_silu(self, product: Tensor, rank: int, num_streams: int) -> Tensor:
        return self._call("low_rank_silu", rank, product, num_streams)

    def mix_streams(self, normed: Tensor, logits: Tensor, num_streams: int) -> Tensor:
        return self._call("mix_streams", normed.shape[1] // num_streams, normed, logits)

    def add_to_streams(self, streams: Tensor, result: Tensor, product: Tensor) -> None:
        self._runtime.call_native("add_to_streams", streams, result, product)

    def _call(self, name: str, width: int, first: Tensor, *rest: Tensor | float) -> Tensor:
        """Calls an operation whose last argument is its result, an activation [len(first), width]."""
        out = self._runtime._new_result(first, width, self._runtime.activation_dtype)
        self._runtime.call_native(name, first, *rest, out)
        return out


class CpuNgramOps(NgramOps):
    """Runs or records each operation on a CPU backend's threads."""

    def __init__(self, runtime: CpuRuntime) -> None:
        self._runtime = runtime

    def lookup_ngrams(self, table: NgramTable, shape: NgramShape, states: Tensor, batch: Batch[Tensor]) -> Tensor:
        out = self._runtime._new_result(batch.positions, len(table.head_sizes) * table.rows.shape[1], torch.float32)
        history = _history_args(states[:, shape.tokens_start :], batch)
        rows = (table.rows, table.scales, table.first_row)
        hashing = (table.multipliers, table.head_sizes, table.head_offsets, table.eos_token, table.image_token)
        self._runtime.call_native("lookup_ngrams", batch.tokens, *history, *rows, *hashing, out)
        return out

    def as_activation(self, x: Tensor) -> Tensor:
        out = self._runtime._new_result(x, x.shape[1], self._runtime.activation_dtype)
        self._runtime.call_native("cast", x, out)
        return out

    def add_ngram_values(
        self,
        streams: Tensor,
        product: Tensor,
        weights: NgramWeights,
        shape: NgramShape,
        states: Tensor,
        batch: Batch[Tensor],
    ) -> None:
        normed = self._runtime._new_result(streams, shape.channels, torch.float32)
        norms = (weights.key_norm, weights.query_norm, weights.conv_norm, weights.eps)
        history = _history_args(states, batch)
        self._runtime.call_native(
            "add_ngram_values", streams, product, *history, *norms, weights.taps, shape.ngram_size, normed
        )
