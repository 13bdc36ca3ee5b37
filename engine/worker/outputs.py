"""Turns a step's model outputs into its result on the leader.

The result is tokens and logprobs, or pooled vectors, or for a Blend probe how far each token's key deviates from the
cached one. As in the sampler, the work is only queued here, and each function returns a way to wait for it.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import numpy as np
from torch import Tensor

from shoal.engine.request import Logprob
from shoal.engine.sampling import sampler
from shoal.engine.sampling.logprobs import LogprobQuery, compute_logprobs
from shoal.engine.sampling.processors import SamplingBatch
from shoal.engine.sequence import Sequence
from shoal.engine.step import Chunk, Step, StepResult
from shoal.kernels.backend import Backend
from shoal.models.config import ModelConfig
from shoal.models.decoder import Decoder
from shoal.models.model import Model

MaybeLogprob = TypeVar("MaybeLogprob", Logprob, Logprob | None)


def compute_step_result(
    step: Step, outputs: Tensor, model_config: ModelConfig, model: Model, in_flight_tokens: Tensor
) -> Callable[[], StepResult]:
    """Queues the work on a step's outputs, and returns a function that waits for the result."""
    if step.blend_probe:
        fetch_deviations = model.backend.download(outputs)
        return lambda: StepResult([], [], blend_deviations=fetch_deviations())
    if model_config.spec.pooler:
        return _pool(step, outputs, model)
    return _sample_tokens(step, outputs[:, : model_config.vocab_size], model, in_flight_tokens)


def _sample_tokens(step: Step, logits: Tensor, model: Model, in_flight_tokens: Tensor) -> Callable[[], StepResult]:
    """Queues the step's prompt logprobs and its sampling."""
    backend = model.backend
    num_samples = len(step.sampling_seqs)
    row = num_samples
    prompt_fetchers = []
    for chunk in step.prompt_logprob_chunks:
        stop = row + len(chunk.prompt_logprob_positions)
        prompt_fetchers.append(_score_prompt(backend, chunk, logits[row:stop]))
        row = stop
    fetch_samples = sampler.sample(logits[:num_samples], SamplingBatch(step.sampling_seqs, backend, in_flight_tokens))
    add_experts = _routed_experts_adder(step, model)
    return lambda: add_experts(StepResult(fetch_samples(), [fetch() for fetch in prompt_fetchers]))


def _score_prompt(backend: Backend, chunk: Chunk, logits: Tensor) -> Callable[[], list[Logprob]]:
    """Queues an entry for each of the chunk's `prompt_logprob_positions`, whose `logits` are given."""
    seq = chunk.seq
    params = seq.request.sampling
    positions = chunk.prompt_logprob_positions
    scored = range(max(positions.start, seq.prompt_logprobs.scored_start), positions.stop)
    unscored = [Logprob.unscored() for _ in range(len(positions) - len(scored))]
    if not scored:
        return lambda: unscored
    id_rows = params.prompt_logprob_token_ids or ((),)
    first_row = scored.start - params.prompt_logprobs_start
    token_ids = id_rows * len(scored) if len(id_rows) == 1 else id_rows[first_row : first_row + len(scored)]
    queries = [LogprobQuery(params.prompt_logprobs or 0, ids, params.return_logits) for ids in token_ids]
    next_tokens = backend.upload(np.asarray(seq.tokens[scored.start + 1 : scored.stop + 1]))
    fetch = compute_logprobs(backend, logits[len(unscored) :], next_tokens, queries)
    return lambda: unscored + fetch()


def _pool(step: Step, hidden_states: Tensor, model: Model) -> Callable[[], StepResult]:
    """Queues the download of a pooling model's outputs.

    Nothing is sampled, so each sequence gets the dummy token 0. If its vector is not finite it gets -1, which ends it
    with an error.
    """
    if not step.sampling_seqs:
        return lambda: StepResult([], [])
    assert isinstance(model, Decoder)
    fetch = model.backend.download_array(hidden_states[: len(step.sampling_seqs)].float())

    def wait() -> StepResult:
        vectors = [
            model.embedding_and_head.pooler(row, len(seq.tokens))
            for row, seq in zip(fetch(), step.sampling_seqs, strict=True)
        ]
        tokens = [0 if np.isfinite(vector).all() else -1 for vector in vectors]
        return StepResult([(token, None) for token in tokens], [], [bytes(vector) for vector in vectors])

    return wait


def _routed_experts_adder(step: Step, model: Model) -> Callable[[StepResult], StepResult]:
    """Returns a function that adds the chosen MoE experts to the logprobs of the requests that ask for them."""
    seqs = (*step.sampling_seqs, *(chunk.seq for chunk in step.prompt_logprob_chunks))
    if not any(seq.request.sampling.return_routed_experts for seq in seqs):
        return lambda result: result
    assert isinstance(model, Decoder)
    output_rows = model.backend.upload(np.array(step.batch.outputs, np.int64))
    fetch_experts = model.backend.download_array(model.routed_experts(output_rows))

    def add_experts(result: StepResult) -> StepResult:
        rows = iter(fetch_experts())

        def with_next_row(seq: Sequence, logprob: MaybeLogprob) -> MaybeLogprob:
            experts = next(rows)
            if logprob and seq.request.sampling.return_routed_experts:
                return replace(logprob, routed_experts=experts.tobytes())
            return logprob

        sampled = [
            (token, with_next_row(seq, logprob))
            for seq, (token, logprob) in zip(step.sampling_seqs, result.sampled, strict=True)
        ]
        prompt_logprobs = [
            [with_next_row(chunk.seq, logprob) for logprob in logprobs]
            for chunk, logprobs in zip(step.prompt_logprob_chunks, result.prompt_logprobs, strict=True)
        ]
        return StepResult(sampled, prompt_logprobs)

    return add_experts
