"""Driving an engine by hand."""

from collections import defaultdict

from shoal.configs.engine import EngineConfig
from shoal.engine.engine import Engine


def new_engine(model, **settings):
    return Engine(EngineConfig(model=str(model), **settings))


def run(engine, *requests):
    """Every request's outputs, by id, once the engine is idle."""
    for request in requests:
        engine.add(request)
    outputs = defaultdict(list)
    while engine.busy:
        for output in engine.step():
            outputs[output.id].append(output)
    return outputs


def bits(outputs):
    """All of a result that must not vary: tokens, logprobs, alternatives and the finish."""
    return [(output.token, output.score, output.finish) for output in outputs]
