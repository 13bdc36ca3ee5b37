"""From logits to tokens and their scores, each row under its own request's settings.

The work is only queued on the device here. Each function returns a way to wait for its result.
"""

import hashlib
import math
import struct
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from shoal.engine.processors import PROCESSORS, Rows
from shoal.engine.request import Score
from shoal.kernels.backend import Backend

LOGPROB_FLOOR = -9999.0  # JSON has no infinity
_GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow

_Settings = tuple[float, float, float, float]  # as `Backend.sample` takes them


def noise_key(seed: int, choice: int, position: int) -> int:
    digest = hashlib.blake2b(struct.pack("<3Q", seed % 2**64, choice, position), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def choose(logits: Tensor, rows: Rows) -> tuple[Tensor, list[_Settings]]:
    """Edits `logits`. Gives the tokens, and the settings that they were drawn with."""
    for process in PROCESSORS:
        process(logits, rows)
    ops, settings, keys = rows.ops, list[_Settings](), []
    for seq in rows.seqs:
        params = seq.request.sampling
        temperature = params.temperature if params.temperature >= _GREEDY_BELOW else 0.0
        settings.append((temperature, min(params.top_k, logits.shape[1]), params.top_p, params.min_p))
        keys.append(noise_key(params.seed, seq.request.choice, seq.length) if temperature else 0)
    tokens = ops.sample(logits, ops.upload(np.array(settings, np.float32)), ops.upload(np.array(keys, np.int64)))
    return tokens, settings


def sample(logits: Tensor, rows: Rows) -> Callable[[], list[tuple[int, Score | None]]]:
    """Edits `logits`, and leaves the tokens in `rows.in_flight` for the next step."""
    if not rows.seqs:
        return list
    ops = rows.ops
    wanted = {row: n for row, seq in enumerate(rows.seqs) if (n := seq.request.sampling.logprobs) is not None}
    if wanted:
        scored = ops.upload(np.fromiter(wanted, np.int64))
        unedited = logits[scored]
    tokens, settings = choose(logits, rows)
    rows.in_flight[: len(rows.seqs)] = tokens
    fetch_scores: Callable[[], list[Score]] = list
    if wanted:
        chosen = tokens[scored].clamp(min=0)
        allowed = _as_sampled(unedited, logits, chosen, rows, {row: settings[row] for row in wanted})
        fetch_scores = _with_allowed(score(ops, unedited, chosen, list(wanted.values())), allowed)
    fetch_tokens = ops.download(tokens)

    def wait() -> list[tuple[int, Score | None]]:
        scores = dict(zip(wanted, fetch_scores(), strict=True))
        return [(token, scores.get(row)) for row, token in enumerate(fetch_tokens())]

    return wait


def _as_sampled(
    scored: Tensor, edited: Tensor, chosen: Tensor, rows: Rows, settings: dict[int, _Settings]
) -> dict[int, Tensor]:
    """For the requests that ask, puts in `scored` the logits that their tokens were drawn from. It has a row for
    each of `settings`. Gives the masks of the allowed tokens, by those rows."""
    asking = {place: row for place, row in enumerate(settings) if rows.seqs[row].request.sampling.as_sampled}
    if asking:
        places, own = rows.ops.upload(np.array([list(asking), list(asking.values())], np.int64))
        scored[places] = edited[own].div_(rows.numbers(settings[row][0] or 1 for row in asking.values())[:, None])
    masks = {}
    for place, row in asking.items():
        if rows.seqs[row].request.sampling.report_allowed:
            temperature, *filters = settings[row]
            mask = _allowed(scored[place], *filters) if temperature else torch.zeros_like(edited[row], dtype=torch.bool)
            masks[place] = mask.index_fill_(
                0, chosen[place : place + 1].long(), True
            )  # rounding may differ at the edge
            scored[place].masked_fill_(~mask, -torch.inf)
    return masks


def _allowed(logits: Tensor, top_k: float, top_p: float, min_p: float) -> Tensor:
    """As `Backend.sample` has it."""
    rising = torch.from_numpy(np.sort(logits.numpy())) if logits.is_cpu else logits.sort().values  # ten times as fast
    ranked = rising.flip(0)
    floor = torch.maximum(ranked[int(top_k) - 1], ranked[0] + (math.log(min_p) if min_p else -math.inf))
    if top_p < 1:
        mass = ranked.double().masked_fill(ranked < ranked[int(top_k) - 1], -torch.inf).softmax(0).cumsum(0)
        floor = torch.maximum(floor, ranked.gather(0, (mass[:-1] < top_p).sum(0, keepdim=True)))
    return (logits >= floor) & (logits > -torch.inf)


def _with_allowed(fetch: Callable[[], list[Score]], masks: dict[int, Tensor]) -> Callable[[], list[Score]]:
    def wait() -> list[Score]:
        scores = fetch()
        for place, mask in masks.items():
            scores[place] = replace(scores[place], allowed=np.flatnonzero(mask.cpu()).astype(np.int32).tobytes())
        return scores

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
