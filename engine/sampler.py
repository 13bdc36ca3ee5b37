"""From logits to tokens and their scores, each row under its own request's settings.

The work is only queued on the device here. Each function returns a way to wait for its result.
"""

import hashlib
import struct
from collections.abc import Callable

import numpy as np
from torch import Tensor

from shoal.engine.processors import PROCESSORS, Rows
from shoal.engine.request import Score
from shoal.kernels.backend import Backend

LOGPROB_FLOOR = -9999.0  # JSON has no infinity
_GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow


def noise_key(seed: int, choice: int, position: int) -> int:
    digest = hashlib.blake2b(struct.pack("<3Q", seed % 2**64, choice, position), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def sample(logits: Tensor, rows: Rows) -> Callable[[], list[tuple[int, Score | None]]]:
    """Edits `logits`, and leaves the tokens in `rows.in_flight` for the next step."""
    if not rows.seqs:
        return list
    ops = rows.ops
    wanted = {row: n for row, seq in enumerate(rows.seqs) if (n := seq.request.sampling.logprobs) is not None}
    if wanted:
        scored = ops.upload(np.fromiter(wanted, np.int64))
        unedited = logits[scored]
    for process in PROCESSORS:
        process(logits, rows)

    settings, keys = [], []
    for seq in rows.seqs:
        params = seq.request.sampling
        temperature = params.temperature if params.temperature >= _GREEDY_BELOW else 0.0
        settings.append((temperature, min(params.top_k, logits.shape[1]), params.top_p, params.min_p))
        keys.append(noise_key(params.seed, seq.request.choice, seq.length) if temperature else 0)
    tokens = ops.sample(logits, ops.upload(np.array(settings, np.float32)), ops.upload(np.array(keys, np.int64)))
    rows.in_flight[: len(rows.seqs)] = tokens
    fetch_scores = score(ops, unedited, tokens[scored].clamp(min=0), list(wanted.values())) if wanted else list
    fetch_tokens = ops.download(tokens)

    def wait() -> list[tuple[int, Score | None]]:
        scores = dict(zip(wanted, fetch_scores(), strict=True))
        return [(token, scores.get(row)) for row, token in enumerate(fetch_tokens())]

    return wait


def score(ops: Backend, logits: Tensor, tokens: Tensor, alternatives: list[int]) -> Callable[[], list[Score]]:
    most = min(max(alternatives), logits.shape[1])
    fetch_logprobs, fetch_ids = map(ops.download, ops.score(logits, tokens, most))

    def wait() -> list[Score]:
        scores = []
        for logprobs, (rank, *ids), count in zip(fetch_logprobs(), fetch_ids(), alternatives, strict=True):
            own, *others = (logprob if logprob > LOGPROB_FLOOR else LOGPROB_FLOOR for logprob in logprobs)  # NaN too
            scores.append(Score(own, rank, list(zip(ids, others, strict=True))[:count]))
        return scores

    return wait
