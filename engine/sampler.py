"""From logits to tokens and their scores, each row under its own request's settings."""

import hashlib
import struct

import numpy as np
import torch
from torch import Tensor

from shoal.engine.processors import processors_for
from shoal.engine.request import Score
from shoal.engine.sequence import Sequence
from shoal.kernels.backend import Backend

LOGPROB_FLOOR = -9999.0  # JSON has no infinity
_GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow


def noise_key(seed: int, choice: int, position: int) -> int:
    digest = hashlib.blake2b(struct.pack("<3Q", seed % 2**64, choice, position), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def sample(ops: Backend, logits: Tensor, seqs: list[Sequence]) -> list[tuple[int, Score | None]]:
    """Edits `logits` in place."""
    alternatives = {row: n for row, seq in enumerate(seqs) if (n := seq.request.sampling.logprobs) is not None}
    unedited = logits[list(alternatives)] if alternatives else logits
    settings, keys = [], []
    for row, seq in enumerate(seqs):
        if seq.processors is None:
            seq.processors = processors_for(seq.request, ops.device)
        for process in seq.processors:
            process(logits[row], seq.tokens)
        params = seq.request.sampling
        temperature = params.temperature if params.temperature >= _GREEDY_BELOW else 0.0
        settings.append((temperature, min(params.top_k, logits.shape[1]), params.top_p, params.min_p))
        keys.append(noise_key(params.seed, seq.request.choice, len(seq.tokens)) if temperature else 0)

    tokens: list[int] = ops.sample(
        logits,
        torch.from_numpy(np.array(settings, np.float32)).to(ops.device),
        torch.from_numpy(np.array(keys, np.int64)).to(ops.device),
    ).tolist()
    scores = score(ops, unedited, [tokens[row] for row in alternatives], list(alternatives.values()))
    score_of = dict(zip(alternatives, scores, strict=True))
    return [(token, score_of.get(row)) for row, token in enumerate(tokens)]


def score(ops: Backend, logits: Tensor, tokens: list[int], alternatives: list[int]) -> list[Score]:
    """Row by row, so that how ties among the alternatives fall does not depend on the batch."""
    if not tokens:
        return []
    scores = []
    normalisers = ops.log_normaliser(logits).tolist()
    for row, normaliser, token, count in zip(logits.cpu().numpy(), normalisers, tokens, alternatives, strict=True):
        best = _top_ids(row, count).tolist()
        logprobs = np.fmax(row[[token, *best]] - np.float32(normaliser), LOGPROB_FLOOR).tolist()
        rank = int(np.count_nonzero(row > row[token])) + 1
        scores.append(Score(logprobs[0], rank, list(zip(best, logprobs[1:], strict=True))))
    return scores


def _top_ids(row: np.ndarray, count: int) -> np.ndarray:
    """Best first, and the lower id first among equals."""
    if count == 0:
        return np.empty(0, np.int64)
    candidates = np.flatnonzero(row >= np.partition(row, -min(count, len(row)))[-min(count, len(row))])
    return candidates[np.argsort(-row[candidates], kind="stable")[:count]]
