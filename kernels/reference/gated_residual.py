"""Qwen 4's gated residual and n-gram embedding in plain torch."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from shoal.kernels.backend import Backend
from shoal.kernels.batch import IMAGE_PLACEHOLDER_TOKEN, Batch
from shoal.kernels.interface.gated_residual import GatedResidualOps
from shoal.kernels.interface.ngram_embedding import NgramOps, NgramTable, NgramWeights
from shoal.kernels.interface.shapes import NgramShape


def _normalize(streams: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Returns the RMS norm of each of `streams` [tokens, streams, hidden_size]."""
    return functional.rms_norm(streams, streams.shape[2:], eps=eps) * weight.view(streams.shape[1:])


def _with_history(x: Tensor, saved: Tensor, batch: Batch[Tensor]) -> Iterator[tuple[int, Tensor]]:
    """Yields each token with its row of `x` and the rows before it, [history + 1, width], and saves those as it goes.

    `saved` is the part [pages, history, width] of the states that holds such rows. Rows before position 0 are zeros.
    """
    history = saved.shape[1]
    for sequence, (first, stop) in enumerate(itertools.pairwise(batch.query_starts.tolist())):
        rows = torch.cat([saved[batch.pages[batch.page_starts[sequence]]], x[first:stop]])
        rows[: max(history - int(batch.positions[first]), 0)] = 0
        for token in range(first, stop):
            window = rows[token - first :][: history + 1]
            if batch.slots[token] >= 0:
                saved[batch.slots[token]] = window[1:]
            yield token, window


class ReferenceGatedResidualOps(GatedResidualOps):
    """The specification of the gated residual."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def normalize_streams(self, streams: Tensor, weight: Tensor, eps: float, num_streams: int) -> Tensor:
        return self._backend.activation(_normalize(streams.unflatten(1, (num_streams, -1)), weight, eps).flatten(1))

    def low_rank_silu(self, product: Tensor, rank: int, num_streams: int) -> Tensor:
        return self._backend.activation(functional.silu(product[:, :rank] / num_streams))

    def mix_streams(self, normed: Tensor, logits: Tensor, num_streams: int) -> Tensor:
        return self._backend.activation((normed * logits.sigmoid()).unflatten(1, (num_streams, -1)).mean(1))

    def add_to_streams(self, streams: Tensor, result: Tensor, product: Tensor) -> None:
        num_streams = streams.shape[1] // result.shape[1]
        gates = 2 * torch.sigmoid(product[:, -num_streams:] / num_streams)
        streams += (gates[:, :, None] * result[:, None]).flatten(1)


class ReferenceNgramOps(NgramOps):
    """The specification of the n-gram embedding."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def lookup_ngrams(self, table: NgramTable, shape: NgramShape, states: Tensor, batch: Batch[Tensor]) -> Tensor:
        saved = states[:, shape.tokens_start :][:, : shape.ngram_size - 1, None]
        hashes = table.multipliers.new_zeros(len(batch.tokens), shape.ngram_size)
        for token, window in _with_history(batch.tokens[:, None].float(), saved, batch):
            is_cut = False
            mixed = 0
            for back, member in enumerate(window.flatten().flip(0).long().tolist()):
                is_cut |= back > 0 and (back > int(batch.positions[token]) or member == table.eos_token)
                hashed = table.image_token if member == IMAGE_PLACEHOLDER_TOKEN else member
                mixed ^= (table.eos_token if is_cut else hashed) * int(table.multipliers[back])
                hashes[token, back] = mixed
        by_head = hashes[:, 1:].repeat_interleave(len(table.head_sizes) // (shape.ngram_size - 1), 1)
        wanted = by_head % table.head_sizes + table.head_offsets - table.first_row
        held = wanted.clamp(0, len(table.rows) - 1)
        rows = table.rows[held]
        if table.scales is not None:
            rows = rows.view(torch.float8_e4m3fn).float() * table.scales[held, None]
        return torch.where((held == wanted)[:, :, None], rows.float(), 0).flatten(1)

    def as_activation(self, x: Tensor) -> Tensor:
        return self._backend.activation(x)

    def add_ngram_values(
        self,
        streams: Tensor,
        product: Tensor,
        weights: NgramWeights,
        shape: NgramShape,
        states: Tensor,
        batch: Batch[Tensor],
    ) -> None:
        keys, value = product.unflatten(1, (-1, shape.hidden_size)).tensor_split([-1], 1)
        queries = _normalize(streams.unflatten(1, (-1, shape.hidden_size)), weights.query_norm, weights.eps)
        scores = (_normalize(keys, weights.key_norm, weights.eps) * queries).sum(2, True) / shape.hidden_size**0.5
        gated = torch.sigmoid(scores.sign() * scores.abs().clamp(min=1e-6).sqrt()) * value
        streams += gated.flatten(1)
        normed = _normalize(gated, weights.conv_norm, weights.eps).flatten(1)
        saved = states[:, : shape.tokens_start].unflatten(1, (shape.history, shape.channels))
        for token, window in _with_history(normed, saved, batch):
            streams[token] += functional.silu((window[:: shape.ngram_size] * weights.taps).sum(0))
