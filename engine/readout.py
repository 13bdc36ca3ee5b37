"""What a lane's leader makes of a step's outputs: tokens and scores, vectors, or a probe's figures.

As in the sampler, the work is only queued here.
"""

from array import array
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import numpy as np
from torch import Tensor

from shoal.engine import sampler
from shoal.engine.processors import Rows
from shoal.engine.request import Score
from shoal.engine.sequence import Sequence
from shoal.engine.step import Result, Step
from shoal.models.card import ModelCard
from shoal.models.decoder import Decoder
from shoal.models.model import Model

Scored = TypeVar("Scored", Score, Score | None)


def read_out(step: Step, outputs: Tensor, card: ModelCard, model: Model, in_flight: Tensor) -> Callable[[], Result]:
    if step.probe:
        moved = model.ops.download(outputs)
        return lambda: Result([], [], probed=moved())
    if card.spec.pooler:
        return _read_vectors(step, outputs, model)
    return _read_tokens(step, outputs[:, : card.vocab_size], model, in_flight)


def _read_tokens(step: Step, logits: Tensor, model: Model, in_flight: Tensor) -> Callable[[], Result]:
    ops, row, scores = model.ops, len(step.sampling), []
    for chunk in step.scoring:
        following = ops.upload(np.asarray(chunk.seq.tokens[chunk.scored.start + 1 : chunk.scored.stop + 1]))
        alternatives = [chunk.seq.request.sampling.prompt_logprobs or 0] * len(chunk.scored)
        scores.append(sampler.score(ops, logits[row : row + len(chunk.scored)], following, alternatives))
        row += len(chunk.scored)
    tokens = sampler.sample(logits[: len(step.sampling)], Rows(step.sampling, ops, in_flight))
    experts = _report_experts(step, model)
    return lambda: experts(Result(tokens(), [wait() for wait in scores]))


def _read_vectors(step: Step, rows: Tensor, model: Model) -> Callable[[], Result]:
    if not step.sampling:
        return lambda: Result([], [])
    assert isinstance(model, Decoder)
    fetch = model.ops.download_array(rows[: len(step.sampling)].float())

    def wait() -> Result:
        vectors = [model.ends.pooler(row, len(seq.tokens)) for row, seq in zip(fetch(), step.sampling, strict=True)]
        return Result([(0 if np.isfinite(one).all() else -1, None) for one in vectors], [], [*map(bytes, vectors)])

    return wait


def _report_experts(step: Step, model: Model) -> Callable[[Result], Result]:
    """The result adds them to the scores of the sequences that ask."""
    if not any(seq.request.sampling.report_experts for seq in (*step.sampling, *(c.seq for c in step.scoring))):
        return lambda result: result
    assert isinstance(model, Decoder)
    fetch = model.ops.download(model.chosen_experts(model.ops.upload(np.array(step.batch.outputs, np.int64))))

    def add(result: Result) -> Result:
        rows = iter(fetch())

        def with_next(seq: Sequence, score: Scored) -> Scored:
            row = next(rows)
            return (
                replace(score, experts=array("i", row).tobytes())
                if score and seq.request.sampling.report_experts
                else score
            )

        sampled = [(token, with_next(seq, s)) for seq, (token, s) in zip(step.sampling, result.sampled, strict=True)]
        prompts = zip(step.scoring, result.prompt_scores, strict=True)
        return Result(sampled, [[with_next(chunk.seq, s) for s in scores] for chunk, scores in prompts])

    return add
