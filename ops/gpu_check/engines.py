"""Runs requests on an engine in this process, and reads its outputs."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from shoal.engine.engine import Engine
from shoal.engine.request import Request, TokenOutput
from shoal.ops.gpu_check.check import WrongResultError

OutputsByRequest = dict[str, list[TokenOutput]]  # by the request's id
GenerateFn = Callable[[Sequence[Request]], OutputsByRequest]  # runs the requests together, to their ends


def generate(engine: Engine, requests: Sequence[Request]) -> OutputsByRequest:
    """Adds the requests, and steps the engine until it is idle."""
    for request in requests:
        engine.add_request(request)
    outputs: OutputsByRequest = defaultdict(list)
    while engine.has_work:
        collect_outputs(outputs, engine.step())
    return outputs


def collect_outputs(outputs: OutputsByRequest, step_outputs: list[TokenOutput]) -> None:
    """Appends a step's outputs to their requests' lists, and raises if one is an error."""
    for output in step_outputs:
        if output.error:
            raise WrongResultError(f"request {output.id!r} ended with an error: {output.error}")
        outputs[output.id].append(output)


def tokens_of(outputs: list[TokenOutput]) -> list[int]:
    """Returns the tokens that a request has generated."""
    return [output.token for output in outputs if output.token is not None]


def values_of(outputs: list[TokenOutput]) -> Tensor:
    """Returns a request's vector, or else the logprobs of its scored prompt tokens and then of its output."""
    first = outputs[0]
    if first.pooled:
        return torch.from_numpy(np.frombuffer(first.pooled, np.float32).copy())
    assert first.prefill
    scores = [*first.prefill.prompt_logprobs, *(output.logprob for output in outputs if output.logprob)]
    return torch.tensor([score.logprob for score in scores])


def bits_of(outputs: list[TokenOutput]) -> list[object]:
    """Returns all of a request's output that must not depend on how it was run."""
    return [(output.token, output.logprob, output.pooled, output.finish_reason) for output in outputs]
