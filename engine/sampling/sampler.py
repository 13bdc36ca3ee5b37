"""From logits to tokens and their scores, each row under its own request's settings.

The work is only queued on the device here. Each function returns a way to wait for its result.
"""

import hashlib
import math
import struct
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shoal.engine.request import Logprob
from shoal.engine.sampling.processors import LOGITS_PROCESSORS, SamplingBatch
from shoal.kernels.backend import Backend

LOGPROB_FLOOR = -9999.0  # JSON has no infinity
_GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow
_NOISE_INPUT = struct.Struct("<3Q")


class _SamplingColumns(NamedTuple):
    """How each row's token is drawn, in the order of `Backend.sample`'s columns."""

    temperatures: list[float]
    top_ks: list[int]
    top_ps: list[float]
    min_ps: list[float]


def noise_key(seed: int, choice: int, position: int) -> int:
    digest = hashlib.blake2b(_NOISE_INPUT.pack(seed % 2**64, choice, position), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def sample_tokens(logits: Tensor, rows: SamplingBatch) -> tuple[Tensor, _SamplingColumns]:
    """Edits `logits`. Gives the tokens, and the settings that they were drawn with."""
    for process in LOGITS_PROCESSORS:
        process(logits, rows)
    width = logits.shape[1]
    settings = _SamplingColumns(
        [params.temperature if params.temperature >= _GREEDY_BELOW else 0.0 for params in rows.params],
        [params.top_k if params.top_k < width else width for params in rows.params],
        [params.top_p for params in rows.params],
        [params.min_p for params in rows.params],
    )
    keys = [
        noise_key(seq.request.sampling.seed, seq.request.choice, seq.num_tokens) if temperature else 0
        for seq, temperature in zip(rows.seqs, settings.temperatures, strict=True)
    ]
    ops = rows.backend
    by_row = np.array(settings, np.float32).T.copy()
    return ops.sample(logits, ops.upload(by_row), ops.upload(np.array(keys, np.int64))), settings


def sample(logits: Tensor, rows: SamplingBatch) -> Callable[[], list[tuple[int, Logprob | None]]]:
    """Edits `logits`, and leaves the tokens in `rows.in_flight` for the next step."""
    if not rows.seqs:
        return list
    ops = rows.backend
    wanted = {row: params.logprobs for row, params in enumerate(rows.params) if params.logprobs is not None}
    if wanted:
        scored = ops.upload(np.fromiter(wanted, np.int64))
        unedited = logits[scored]
    tokens, settings = sample_tokens(logits, rows)
    rows.in_flight_tokens[: len(rows.seqs)] = tokens
    fetch_scores: Callable[[], list[Logprob]] = list
    if wanted:
        chosen = tokens[scored].clamp(min=0)
        allowed = _as_sampled(unedited, logits, chosen, rows, wanted, settings)
        fetch_scores = _with_allowed(compute_logprobs(ops, unedited, chosen, list(wanted.values())), allowed)
    fetch_tokens = ops.download(tokens)

    def wait() -> list[tuple[int, Logprob | None]]:
        scores: list[Logprob | None] = [None] * len(rows.seqs)
        for row, own in zip(wanted, fetch_scores(), strict=True):
            scores[row] = own
        return list(zip(fetch_tokens(), scores, strict=True))

    return wait


def _as_sampled(
    scored: Tensor,
    edited: Tensor,
    chosen: Tensor,
    rows: SamplingBatch,
    wanted: Iterable[int],
    settings: _SamplingColumns,
) -> dict[int, Tensor]:
    """For the requests that ask, puts in `scored` the logits that their tokens were drawn from. It has a row for
    each of `wanted`. Gives the masks of the allowed tokens, by those rows."""
    asking = {place: row for place, row in enumerate(wanted) if rows.params[row].processed_logprobs}
    if asking:
        places, own = rows.backend.upload(np.array([list(asking), list(asking.values())], np.int64))
        temperatures = rows.upload_floats([settings.temperatures[row] or 1 for row in asking.values()])
        scored[places] = edited[own].div_(temperatures[:, None])
    masks = {}
    for place, row in asking.items():
        if rows.params[row].return_allowed_tokens:
            if settings.temperatures[row]:
                mask = _allowed(scored[place], settings.top_ks[row], settings.top_ps[row], settings.min_ps[row])
            else:
                mask = torch.zeros_like(edited[row], dtype=torch.bool)
            mask.index_fill_(0, chosen[place : place + 1].long(), True)  # rounding may differ at the edge
            masks[place] = mask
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


def _with_allowed(fetch: Callable[[], list[Logprob]], masks: dict[int, Tensor]) -> Callable[[], list[Logprob]]:
    def wait() -> list[Logprob]:
        scores = fetch()
        for place, mask in masks.items():
            scores[place] = replace(
                scores[place], allowed_token_ids=np.flatnonzero(mask.cpu()).astype(np.int32).tobytes()
            )
        return scores

    return wait


def compute_logprobs(
    ops: Backend, logits: Tensor, tokens: Tensor, alternatives: list[int]
) -> Callable[[], list[Logprob]]:
    most = min(max(alternatives), logits.shape[1])
    logprobs, ids = ops.compute_logprobs(logits, tokens, most)
    fetch_logprobs = ops.download(torch.where(logprobs > LOGPROB_FLOOR, logprobs, LOGPROB_FLOOR))  # NaN too
    fetch_ids = ops.download(ids)

    def wait() -> list[Logprob]:
        scores = []
        for own_logprobs, own_ids, count in zip(fetch_logprobs(), fetch_ids(), alternatives, strict=True):
            top = [(own_ids[nth], own_logprobs[nth]) for nth in range(1, min(count, most) + 1)] if count else []
            scores.append(Logprob(own_logprobs[0], own_ids[0], top))  # the first id is the token's rank
        return scores

    return wait
