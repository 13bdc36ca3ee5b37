"""The logits processors, which edit a step's logits in place before sampling.

Each takes the whole batch, keeps no state, and never waits for the device. A token that is still on the device appears
as a negative code, which `SamplingBatch.logit_indices` resolves there. A sequence with a grammar or a custom processor
has no such token.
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
    in_flight_tokens: Tensor  # the tokens that the previous step sampled, on the device

    @functools.cached_property
    def params(self) -> list[SamplingParams]:
        return [seq.request.sampling for seq in self.seqs]

    def logit_indices(self, tokens: dict[int, Collection[int]]) -> tuple[Tensor, Tensor]:
        """Returns the row and column indices into the logits of the given tokens of each row.

        A penalty names every token of a sequence at every step, so the host sends only their ids, and the device works
        out the row of each.
        """
        ids = array("i")
        for row_tokens in tokens.values():
            ids.extend(row_tokens)
        row_ids, counts = self.backend.upload(np.array([list(tokens), list(map(len, tokens.values()))], np.int64))
        columns = self.backend.resolve_pending_tokens(self.backend.upload(np.asarray(ids)), self.in_flight_tokens)
        return row_ids.repeat_interleave(counts, output_size=len(ids)), columns.long()

    def upload_floats(self, values: Iterable[float]) -> Tensor:
        """Returns the values as a float32 tensor on the device."""
        return self.backend.upload(np.fromiter(values, np.float32))


def _apply_logit_bias(logits: Tensor, batch: SamplingBatch) -> None:
    biases = {row: params.logit_bias for row, params in enumerate(batch.params) if params.logit_bias}
    if biases:
        amounts = batch.upload_floats(amount for bias in biases.values() for amount in bias.values())
        logits[batch.logit_indices({**biases})] += amounts


def _is_below_min_tokens(seq: Sequence) -> bool:
    return seq.num_tokens - len(seq.request.prompt) < seq.request.sampling.min_tokens


def _apply_min_tokens(logits: Tensor, batch: SamplingBatch) -> None:
    """Bans the stop tokens of sequences that are too short. For one with a grammar, the grammar's mask does so."""
    banned: dict[int, Collection[int]] = {
        row: params.stop_token_ids
        for row, params in enumerate(batch.params)
        if params.min_tokens and _is_below_min_tokens(batch.seqs[row]) and not batch.seqs[row].constraints.grammar
    }
    if any(banned.values()):
        logits[batch.logit_indices(banned)] = batch.upload_floats([-np.inf])


def _apply_repetition_penalty(logits: Tensor, batch: SamplingBatch) -> None:
    """Penalizes the tokens of the prompt and the output, as transformers does. A repeated token counts once."""
    penalties = [params.repetition_penalty for params in batch.params]
    penalized_rows = [row for row, penalty in enumerate(penalties) if penalty != 1]
    if penalized_rows:
        indices = batch.logit_indices({row: batch.seqs[row].token_slice(0) for row in penalized_rows})
        values = logits[indices]
        penalty = batch.upload_floats(penalties)[indices[0]]
        logits[indices] = torch.where(values > 0, values / penalty, values * penalty)


def _apply_frequency_and_presence_penalties(logits: Tensor, batch: SamplingBatch) -> None:
    """Penalizes the tokens of the output alone, as OpenAI defines these penalties."""
    penalized_rows = [
        row for row, params in enumerate(batch.params) if params.frequency_penalty or params.presence_penalty
    ]
    if penalized_rows:
        indices = batch.logit_indices(
            {row: batch.seqs[row].token_slice(len(batch.seqs[row].request.prompt)) for row in penalized_rows}
        )
        flat = indices[0] * logits.shape[1] + indices[1]
        tally = logits.new_empty(logits.numel(), dtype=torch.int32).index_fill_(0, flat, 0)  # the rest is not read
        counts = tally.index_add_(0, flat, torch.ones_like(flat, dtype=torch.int32))[flat]
        frequency = batch.upload_floats([params.frequency_penalty for params in batch.params])[indices[0]]
        presence = batch.upload_floats([params.presence_penalty for params in batch.params])[indices[0]]
        logits[indices] -= counts * frequency + presence


def _apply_custom_processors(logits: Tensor, batch: SamplingBatch) -> None:
    """Runs each sequence's custom processors. One that raises ends only its own sequence."""
    for row, seq in enumerate(batch.seqs):
        for name, process in seq.constraints.logits_processors:
            prompt = seq.request.prompt
            row_logits = logits[row]
            try:
                edited = process(list(prompt), seq.tokens[len(prompt) :].tolist(), row_logits)
                if edited is not None:
                    row_logits.copy_(edited)
            except (Exception, SystemExit) as error:
                seq.constraints.error = f"the logits processor {name!r} failed: {error!r}"


def _apply_grammar_masks(logits: Tensor, batch: SamplingBatch) -> None:
    """Bans the tokens that each grammar forbids. If a mask is not ready, that sequence's sample is discarded."""
    constrained = {}
    for row, seq in enumerate(batch.seqs):
        grammar = seq.constraints.grammar
        if grammar and grammar.is_busy:
            seq.constraints.discard_sample = True
        elif grammar and grammar.bitmask:
            constrained[row] = (seq, grammar.bitmask)
    if not constrained:
        return
    masks = np.stack([np.frombuffer(mask, np.uint8) for _, mask in constrained.values()])
    for mask, (seq, _) in zip(masks, constrained.values(), strict=True):
        if _is_below_min_tokens(seq):  # if the grammar allows only a stop token, that overrides min_tokens
            non_stop_tokens = np.unpackbits(mask, bitorder="little")
            non_stop_tokens[list(seq.request.sampling.stop_token_ids)] = 0
            if non_stop_tokens.any():
                mask[:] = np.packbits(non_stop_tokens, bitorder="little")
    batch.backend.apply_token_bitmask(
        logits, batch.backend.upload(np.fromiter(constrained, np.int32)), batch.backend.upload(masks)
    )


# In the order that they apply.
LOGITS_PROCESSORS: tuple[Callable[[Tensor, SamplingBatch], None], ...]
LOGITS_PROCESSORS = (
    _apply_logit_bias,
    _apply_min_tokens,
    _apply_repetition_penalty,
    _apply_frequency_and_presence_penalties,
    _apply_custom_processors,
    _apply_grammar_masks,
)
