"""Edits to a step's logits before sampling.

Each takes the whole batch, keeps no state, and never waits for the device: a token that is still
in flight is named by its code, and `Rows.cells` looks it up there. A sequence with a grammar or a
custom processor has no such token.
"""

import functools
from array import array
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from shoal.engine.request import SamplingParams
from shoal.engine.sequence import Sequence
from shoal.kernels.backend import Backend


@dataclass(frozen=True)
class SamplingBatch:
    """The sequences that sample in this step, one for each row of the logits."""

    seqs: list[Sequence]
    backend: Backend
    in_flight_tokens: Tensor  # what the step before sampled

    @functools.cached_property
    def params(self) -> list[SamplingParams]:
        return [seq.request.sampling for seq in self.seqs]

    def logit_indices(self, tokens: dict[int, Collection[int]]) -> tuple[Tensor, Tensor]:
        """Tokens by row, as a pair of indices into the logits.

        A penalty names every token of a sequence at every step, so the host sends only their ids, and the device
        works out the row of each.
        """
        ids = array("i")
        for own in tokens.values():
            ids.extend(own)
        rows, counts = self.backend.upload(np.array([list(tokens), list(map(len, tokens.values()))], np.int64))
        columns = self.backend.feed(self.backend.upload(np.asarray(ids)), self.in_flight_tokens)
        return rows.repeat_interleave(counts, output_size=len(ids)), columns.long()

    def upload_floats(self, values: Iterable[float]) -> Tensor:
        return self.backend.upload(np.fromiter(values, np.float32))


def _bias(logits: Tensor, rows: SamplingBatch) -> None:
    biases = {row: params.logit_bias for row, params in enumerate(rows.params) if params.logit_bias}
    if biases:
        amounts = rows.upload_floats(amount for bias in biases.values() for amount in bias.values())
        logits[rows.logit_indices({**biases})] += amounts


def _early(seq: Sequence) -> bool:
    return seq.num_tokens - len(seq.request.prompt) < seq.request.sampling.min_tokens


def _min_tokens(logits: Tensor, rows: SamplingBatch) -> None:
    banned: dict[int, Collection[int]] = {
        row: params.stop_token_ids
        for row, params in enumerate(rows.params)
        if params.min_tokens and _early(rows.seqs[row]) and not rows.seqs[row].grammar
    }
    if any(banned.values()):
        logits[rows.logit_indices(banned)] = rows.upload_floats([-np.inf])


def _repetition(logits: Tensor, rows: SamplingBatch) -> None:
    """Over the prompt and the output, as in transformers. A token that recurs writes one value twice."""
    penalties = [params.repetition_penalty for params in rows.params]
    users = [row for row, penalty in enumerate(penalties) if penalty != 1]
    if users:
        cells = rows.logit_indices({row: rows.seqs[row].token_slice(0) for row in users})
        values, penalty = logits[cells], rows.upload_floats(penalties)[cells[0]]
        logits[cells] = torch.where(values > 0, values / penalty, values * penalty)


def _frequency_and_presence(logits: Tensor, rows: SamplingBatch) -> None:
    """Over the output alone, as OpenAI defines them."""
    users = [row for row, params in enumerate(rows.params) if params.frequency_penalty or params.presence_penalty]
    if users:
        cells = rows.logit_indices(
            {row: rows.seqs[row].token_slice(len(rows.seqs[row].request.prompt)) for row in users}
        )
        flat = cells[0] * logits.shape[1] + cells[1]
        tally = logits.new_empty(logits.numel(), dtype=torch.int32).index_fill_(0, flat, 0)  # the rest is not read
        counts = tally.index_add_(0, flat, torch.ones_like(flat, dtype=torch.int32))[flat]
        frequency = rows.upload_floats([params.frequency_penalty for params in rows.params])[cells[0]]
        presence = rows.upload_floats([params.presence_penalty for params in rows.params])[cells[0]]
        logits[cells] -= counts * frequency + presence


def _custom(logits: Tensor, rows: SamplingBatch) -> None:
    for row, seq in enumerate(rows.seqs):
        for name, process in seq.logits_processors:
            prompt, own = seq.request.prompt, logits[row]
            try:
                if (edited := process(list(prompt), seq.tokens[len(prompt) :].tolist(), own)) is not None:
                    own.copy_(edited)
            except (Exception, SystemExit) as error:
                seq.error = f"the logits processor {name!r} failed: {error!r}"


def _grammar(logits: Tensor, rows: SamplingBatch) -> None:
    guided = {}
    for row, seq in enumerate(rows.seqs):
        if seq.grammar and seq.grammar.is_busy:
            seq.discard_sample = True
        elif seq.grammar and seq.grammar.bitmask:
            guided[row] = seq, seq.grammar.bitmask
    if not guided:
        return
    masks = np.stack([np.frombuffer(mask, np.uint8) for _, mask in guided.values()])
    for mask, (seq, _) in zip(masks, guided.values(), strict=True):
        if _early(seq):  # where the grammar allows nothing but the end, that goes before min_tokens
            going_on = np.unpackbits(mask, bitorder="little")
            going_on[list(seq.request.sampling.stop_token_ids)] = 0
            if going_on.any():
                mask[:] = np.packbits(going_on, bitorder="little")
    rows.backend.apply_token_bitmask(
        logits, rows.backend.upload(np.fromiter(guided, np.int32)), rows.backend.upload(masks)
    )


# In the order that they apply.
LOGITS_PROCESSORS: tuple[Callable[[Tensor, SamplingBatch], None], ...]
LOGITS_PROCESSORS = (_bias, _min_tokens, _repetition, _frequency_and_presence, _custom, _grammar)
