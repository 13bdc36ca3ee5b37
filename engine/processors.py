"""Edits to a step's logits before sampling.

Each takes the whole batch, keeps no state, and never waits for the device: a token that is still
in flight is named by its code, and `Rows.cells` looks it up there.
"""

from array import array
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from shoal.engine.sequence import Sequence
from shoal.kernels.backend import Backend


@dataclass(frozen=True)
class Rows:
    """The sequences that sample in this step, one for each row of the logits."""

    seqs: list[Sequence]
    ops: Backend
    in_flight: Tensor  # what the step before sampled

    def cells(self, tokens: dict[int, Collection[int]]) -> tuple[Tensor, Tensor]:
        """Tokens by row, as a pair of indices into the logits."""
        ids = array("i")
        for own in tokens.values():
            ids.extend(own)
        rows = np.repeat(list(tokens), [len(own) for own in tokens.values()])
        return self.ops.upload(rows), self.ops.feed(self.ops.upload(np.asarray(ids)), self.in_flight).long()

    def numbers(self, values: Iterable[float]) -> Tensor:
        return self.ops.upload(np.fromiter(values, np.float32))


def _bias(logits: Tensor, rows: Rows) -> None:
    if biases := {row: bias for row, seq in enumerate(rows.seqs) if (bias := seq.request.sampling.logit_bias)}:
        amounts = rows.numbers(amount for bias in biases.values() for amount in bias.values())
        logits[rows.cells({**biases})] += amounts


def _min_tokens(logits: Tensor, rows: Rows) -> None:
    banned: dict[int, Collection[int]] = {
        row: seq.request.sampling.stop_token_ids
        for row, seq in enumerate(rows.seqs)
        if seq.length - len(seq.request.prompt) < seq.request.sampling.min_tokens
    }
    if any(banned.values()):
        logits[rows.cells(banned)] = rows.numbers([-np.inf])


def _repetition(logits: Tensor, rows: Rows) -> None:
    """Over the prompt and the output, as in transformers. A token that recurs writes one value twice."""
    penalties = [seq.request.sampling.repetition_penalty for seq in rows.seqs]
    if users := [row for row, penalty in enumerate(penalties) if penalty != 1]:
        cells = rows.cells({row: rows.seqs[row].span(0) for row in users})
        values, penalty = logits[cells], rows.numbers(penalties)[cells[0]]
        logits[cells] = torch.where(values > 0, values / penalty, values * penalty)


def _frequency_and_presence(logits: Tensor, rows: Rows) -> None:
    """Over the output alone, as OpenAI defines them."""
    params = [seq.request.sampling for seq in rows.seqs]
    if users := [row for row, own in enumerate(params) if own.frequency_penalty or own.presence_penalty]:
        cells = rows.cells({row: rows.seqs[row].span(len(rows.seqs[row].request.prompt)) for row in users})
        flat = cells[0] * logits.shape[1] + cells[1]
        tally = logits.new_empty(logits.numel(), dtype=torch.int32).index_fill_(0, flat, 0)  # the rest is not read
        counts = tally.index_add_(0, flat, torch.ones_like(flat, dtype=torch.int32))[flat]
        frequency = rows.numbers(own.frequency_penalty for own in params)[cells[0]]
        logits[cells] -= counts * frequency + rows.numbers(own.presence_penalty for own in params)[cells[0]]


# In the order that they apply.
PROCESSORS: tuple[Callable[[Tensor, Rows], None], ...] = (_bias, _min_tokens, _repetition, _frequency_and_presence)
