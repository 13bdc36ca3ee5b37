"""Edits to one sequence's logits before it samples.

A processor is called with the row and the sequence's tokens. All that it remembers follows from
those tokens, so a resumed request gets the same edits.
"""

from collections import Counter
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from shoal.engine.request import Request

Processor = Callable[[Tensor, list[int]], None]


def _bias(request: Request, device: torch.device) -> Processor | None:
    bias = request.sampling.logit_bias
    if not bias:
        return None
    ids = torch.tensor(list(bias), device=device)
    amounts = torch.tensor(list(bias.values()), dtype=torch.float32, device=device)

    def apply(logits: Tensor, tokens: list[int]) -> None:
        logits[ids] += amounts

    return apply


def _min_tokens(request: Request, device: torch.device) -> Processor | None:
    sampling = request.sampling
    if not (sampling.min_tokens and sampling.stop_token_ids):
        return None
    ids = torch.tensor(sorted(sampling.stop_token_ids), device=device)

    def apply(logits: Tensor, tokens: list[int]) -> None:
        if len(tokens) - len(request.prompt) < sampling.min_tokens:
            logits[ids] = -torch.inf

    return apply


def _repetition(request: Request, device: torch.device) -> Processor | None:
    """Over the prompt and the output, as in transformers."""
    penalty = request.sampling.repetition_penalty
    if penalty == 1:
        return None
    seen = _Tally(0, device)

    def apply(logits: Tensor, tokens: list[int]) -> None:
        ids, _ = seen.update(tokens)
        values = logits[ids]
        logits[ids] = torch.where(values > 0, values / penalty, values * penalty)

    return apply


def _frequency_and_presence(request: Request, device: torch.device) -> Processor | None:
    """Over the output alone, as OpenAI defines them."""
    frequency, presence = request.sampling.frequency_penalty, request.sampling.presence_penalty
    if not (frequency or presence):
        return None
    seen = _Tally(len(request.prompt), device)

    def apply(logits: Tensor, tokens: list[int]) -> None:
        ids, counts = seen.update(tokens)
        logits[ids] -= counts * frequency + presence

    return apply


class _Tally:
    """How often each token occurs from position `start` on."""

    def __init__(self, start: int, device: torch.device) -> None:
        self._next, self._device = start, device
        self._counts: Counter[int] = Counter()

    def update(self, tokens: list[int]) -> tuple[Tensor, Tensor]:
        self._counts.update(tokens[self._next :])
        self._next = len(tokens)
        ids = torch.from_numpy(np.fromiter(self._counts, np.int64))
        counts = torch.from_numpy(np.fromiter(self._counts.values(), np.float32))
        return ids.to(self._device), counts.to(self._device)


# In the order that they apply. Each gives None for a request that does not use it.
PROCESSORS = (_bias, _min_tokens, _repetition, _frequency_and_presence)


def processors_for(request: Request, device: torch.device) -> list[Processor]:
    return [processor for build in PROCESSORS if (processor := build(request, device))]
