"""Drives an engine by hand, and reads its outputs."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from shoal.engine.engine import Engine
from shoal.engine.request import Output, Request
from shoal.ops.gpu_check.check import WrongResult

Outputs = dict[str, list[Output]]  # by the request's id
Generate = Callable[[Sequence[Request]], Outputs]  # runs the requests together, to their ends


def generate(engine: Engine, requests: Sequence[Request]) -> Outputs:
    """Adds the requests, and steps the engine until it is idle."""
    for request in requests:
        engine.add(request)
    outputs: Outputs = defaultdict(list)
    while engine.busy:
        collect(outputs, engine.step())
    return outputs


def collect(outputs: Outputs, new: list[Output]) -> None:
    """Files a step's outputs by request, and raises if one is an error."""
    for output in new:
        if output.error:
            raise WrongResult(f"request {output.id!r} ended with an error: {output.error}")
        outputs[output.id].append(output)


def tokens_of(outputs: list[Output]) -> list[int]:
    """Returns the tokens that a request has generated."""
    return [output.token for output in outputs if output.token is not None]


def values_of(outputs: list[Output]) -> Tensor:
    """Returns a request's vector, or else the logprobs of its scored prompt tokens and then of its output."""
    first = outputs[0]
    if first.vector:
        return torch.from_numpy(np.frombuffer(first.vector, np.float32).copy())
    assert first.start
    scores = [*first.start.prompt_scores, *(output.score for output in outputs if output.score)]
    return torch.tensor([score.logprob for score in scores])


def bits_of(outputs: list[Output]) -> list[object]:
    """Returns all of a request's output that must not depend on how it was run."""
    return [(output.token, output.score, output.vector, output.finish) for output in outputs]
