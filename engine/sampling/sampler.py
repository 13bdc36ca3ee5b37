"""Samples tokens from logits and computes their logprobs, each row under its own request's settings.

The work is only queued on the device here. `sample` returns a function that waits for it.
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
from shoal.engine.sampling.logprobs import LogprobQuery, compute_logprobs
from shoal.engine.sampling.processors import LOGITS_PROCESSORS, SamplingBatch

_GREEDY_BELOW = 1e-5  # a lower temperature samples greedily, since dividing by it could overflow
_NOISE_INPUT = struct.Struct("<3Q")


class _SamplingColumns(NamedTuple):
    """The settings with which each row's token is drawn, in the order of `Backend.sample`'s columns."""

    temperatures: list[float]
    top_ks: list[int]
    top_ps: list[float]
    min_ps: list[float]


def noise_key(seed: int, choice: int, position: int) -> int:
    """Returns the key of the sampling noise at one position, which is the same in every batch and engine."""
    digest = hashlib.blake2b(_NOISE_INPUT.pack(seed % 2**64, choice, position), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def sample_tokens(logits: Tensor, batch: SamplingBatch) -> tuple[Tensor, _SamplingColumns]:
    """Applies the logits processors in place and samples. Returns the tokens, and the settings that were used."""
    for process in LOGITS_PROCESSORS:
        process(logits, batch)
    vocab_size = logits.shape[1]
    settings = _SamplingColumns(
        [params.temperature if params.temperature >= _GREEDY_BELOW else 0.0 for params in batch.params],
        [params.top_k if params.top_k < vocab_size else vocab_size for params in batch.params],
        [params.top_p for params in batch.params],
        [params.min_p for params in batch.params],
    )
    keys = [
        noise_key(seq.request.sampling.seed, seq.request.choice, seq.num_tokens) if temperature else 0
        for seq, temperature in zip(batch.seqs, settings.temperatures, strict=True)
    ]
    backend = batch.backend
    by_row = np.array(settings, np.float32).T.copy()
    return backend.sample(logits, backend.upload(by_row), backend.upload(np.array(keys, np.int64))), settings


def sample(logits: Tensor, batch: SamplingBatch) -> Callable[[], list[tuple[int, Logprob | None]]]:
    """Samples a token for each sequence, and returns a function that waits for the tokens and their logprobs.

    It edits `logits`, and leaves the tokens in `batch.in_flight_tokens` for the next step.
    """
    if not batch.seqs:
        return list  # calling `list` gives the empty result
    backend = batch.backend
    queries = {
        row: LogprobQuery(params.logprobs, params.logprob_token_ids, params.return_logits)
        for row, params in enumerate(batch.params)
        if params.logprobs is not None
    }
    if queries:
        logprob_rows = backend.upload(np.fromiter(queries, np.int64))
        logprob_logits = logits[logprob_rows]  # a copy, taken before the logits processors edit `logits`
    tokens, settings = sample_tokens(logits, batch)
    batch.in_flight_tokens[: len(batch.seqs)] = tokens
    fetch_logprobs: Callable[[], list[Logprob]] = list
    if queries:
        chosen = tokens[logprob_rows].clamp(min=0)  # a row whose sampling failed has a negative token
        allowed = _use_processed_logits(logprob_logits, logits, chosen, batch, queries, settings)
        fetch_logprobs = _with_allowed_tokens(
            compute_logprobs(backend, logprob_logits, chosen, list(queries.values())), allowed
        )
    fetch_tokens = backend.download(tokens)

    def wait() -> list[tuple[int, Logprob | None]]:
        logprobs: list[Logprob | None] = [None] * len(batch.seqs)
        for row, logprob in zip(queries, fetch_logprobs(), strict=True):
            logprobs[row] = logprob
        return list(zip(fetch_tokens(), logprobs, strict=True))

    return wait


def _use_processed_logits(
    logprob_logits: Tensor,
    processed_logits: Tensor,
    chosen: Tensor,
    batch: SamplingBatch,
    logprob_rows: Iterable[int],
    settings: _SamplingColumns,
) -> dict[int, Tensor]:
    """Puts the logits that were sampled from in `logprob_logits`, for the requests that want processed logprobs.

    `logprob_logits` has a row for each of `logprob_rows`. Returns a mask of the allowed tokens for each request that
    wants one, keyed by its row in `logprob_logits`.
    """
    processed_rows = {index: row for index, row in enumerate(logprob_rows) if batch.params[row].processed_logprobs}
    if processed_rows:
        target_rows, source_rows = batch.backend.upload(
            np.array([list(processed_rows), list(processed_rows.values())], np.int64)
        )
        temperatures = batch.upload_floats([settings.temperatures[row] or 1 for row in processed_rows.values()])
        logprob_logits[target_rows] = processed_logits[source_rows].div_(temperatures[:, None])
    masks = {}
    for index, row in processed_rows.items():
        params = batch.params[row]
        is_greedy = not settings.temperatures[row]
        is_filtered = not is_greedy and (params.top_k or params.top_p < 1 or params.min_p)
        if not (params.return_allowed_tokens or (params.truncated_logprobs and is_filtered)):
            continue
        if is_greedy:
            mask = torch.zeros_like(processed_logits[row], dtype=torch.bool)
        else:
            mask = _allowed_token_mask(
                logprob_logits[index], settings.top_ks[row], settings.top_ps[row], settings.min_ps[row]
            )
        # The sampled token is always allowed, even if the kernel rounded the cut-off differently from this mask.
        mask.index_fill_(0, chosen[index : index + 1].long(), True)
        logprob_logits[index].masked_fill_(~mask, -torch.inf)
        if params.return_allowed_tokens:
            masks[index] = mask
    return masks


def _allowed_token_mask(logits: Tensor, top_k: float, top_p: float, min_p: float) -> Tensor:
    """Returns which tokens of one row pass top-k, top-p and min-p, by the rules of `Backend.sample`."""
    # On the CPU, NumPy sorts ten times as fast as torch.
    ascending = torch.from_numpy(np.sort(logits.numpy())) if logits.is_cpu else logits.sort().values
    descending = ascending.flip(0)
    threshold = torch.maximum(descending[int(top_k) - 1], descending[0] + (math.log(min_p) if min_p else -math.inf))
    if top_p < 1:
        mass = descending.double().masked_fill(descending < descending[int(top_k) - 1], -torch.inf).softmax(0).cumsum(0)
        threshold = torch.maximum(threshold, descending.gather(0, (mass[:-1] < top_p).sum(0, keepdim=True)))
    return (logits >= threshold) & (logits > -torch.inf)


def _with_allowed_tokens(fetch: Callable[[], list[Logprob]], masks: dict[int, Tensor]) -> Callable[[], list[Logprob]]:
    """Wraps `fetch` so that the logprobs that have a mask also list their allowed tokens."""

    def wait() -> list[Logprob]:
        logprobs = fetch()
        for index, mask in masks.items():
            logprobs[index] = replace(
                logprobs[index], allowed_token_ids=np.flatnonzero(mask.cpu()).astype(np.int32).tobytes()
            )
        return logprobs

    return wait
