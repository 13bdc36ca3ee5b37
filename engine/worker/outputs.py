"""What a lane's leader makes of a step's outputs: tokens and scores, vectors, or a probe's figures.

As in the sampler, the work is only queued here.
"""

from array import array
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import numpy as np
from torch import Tensor

from shoal.engine.request import Logprob
from shoal.engine.sampling import sampler
from shoal.engine.sampling.processors import SamplingBatch
from shoal.engine.sequence import Sequence
from shoal.engine.step import Step, StepResult
from shoal.models.config import ModelConfig
from shoal.models.decoder import Decoder
from shoal.models.model import Model

Scored = TypeVar("Scored", Logprob, Logprob | None)


def compute_step_result(
    step: Step, outputs: Tensor, card: ModelConfig, model: Model, in_flight: Tensor
) -> Callable[[], StepResult]:
    if step.blend_probe:
        moved = model.backend.download(outputs)
        return lambda: StepResult([], [], blend_deviations=moved())
    if card.spec.pooler:
        return _read_vectors(step, outputs, model)
    return _read_tokens(step, outputs[:, : card.vocab_size], model, in_flight)


def _read_tokens(step: Step, logits: Tensor, model: Model, in_flight: Tensor) -> Callable[[], StepResult]:
    ops, row, scores = model.backend, len(step.sampling_seqs), []
    for chunk in step.prompt_logprob_chunks:
        following = ops.upload(
            np.asarray(
                chunk.seq.tokens[chunk.prompt_logprob_positions.start + 1 : chunk.prompt_logprob_positions.stop + 1]
            )
        )
        alternatives = [chunk.seq.request.sampling.prompt_logprobs or 0] * len(chunk.prompt_logprob_positions)
        scores.append(
            sampler.compute_logprobs(
                ops, logits[row : row + len(chunk.prompt_logprob_positions)], following, alternatives
            )
        )
        row += len(chunk.prompt_logprob_positions)
    tokens = sampler.sample(logits[: len(step.sampling_seqs)], SamplingBatch(step.sampling_seqs, ops, in_flight))
    experts = _report_experts(step, model)
    return lambda: experts(StepResult(tokens(), [wait() for wait in scores]))


def _read_vectors(step: Step, rows: Tensor, model: Model) -> Callable[[], StepResult]:
    if not step.sampling_seqs:
        return lambda: StepResult([], [])
    assert isinstance(model, Decoder)
    fetch = model.backend.download_array(rows[: len(step.sampling_seqs)].float())

    def wait() -> StepResult:
        vectors = [
            model.embedding_and_head.pooler(row, len(seq.tokens))
            for row, seq in zip(fetch(), step.sampling_seqs, strict=True)
        ]
        return StepResult([(0 if np.isfinite(one).all() else -1, None) for one in vectors], [], [*map(bytes, vectors)])

    return wait


def _report_experts(step: Step, model: Model) -> Callable[[StepResult], StepResult]:
    """The result adds them to the scores of the sequences that ask."""
    if not any(
        seq.request.sampling.return_routed_experts
        for seq in (*step.sampling_seqs, *(c.seq for c in step.prompt_logprob_chunks))
    ):
        return lambda result: result
    assert isinstance(model, Decoder)
    fetch = model.backend.download(model.routed_experts(model.backend.upload(np.array(step.batch.outputs, np.int64))))

    def add(result: StepResult) -> StepResult:
        rows = iter(fetch())

        def with_next(seq: Sequence, score: Scored) -> Scored:
            row = next(rows)
            return (
                replace(score, routed_experts=array("i", row).tobytes())
                if score and seq.request.sampling.return_routed_experts
                else score
            )

        sampled = [
            (token, with_next(seq, s)) for seq, (token, s) in zip(step.sampling_seqs, result.sampled, strict=True)
        ]
        prompts = zip(step.prompt_logprob_chunks, result.prompt_logprobs, strict=True)
        return StepResult(sampled, [[with_next(chunk.seq, s) for s in scores] for chunk, scores in prompts])

    return add
