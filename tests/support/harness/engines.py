"""Driving an engine by hand."""

import os
from collections import Counter, defaultdict

from shoal.configs.engine import EngineConfig
from shoal.engine.engine import Engine
from shoal.kernels.cpu.backend import CpuBackend
from shoal.kernels.replay import BucketedReplay

# Beside other test processes, threads would spin while they wait for one that has no core.
THREADS = 1 if "PYTEST_XDIST_WORKER" in os.environ else None


class PaddedCpuBackend(CpuBackend):
    """The CPU kernels, run as a GPU's are: recordings of fixed size over static buffers, and steps overlapped."""

    asynchronous = True

    def __init__(self, dtype):
        super().__init__(dtype, threads=THREADS)
        self.replayed = Counter()  # by bucket

    def capture(self, forward, capacity):
        def record(work):
            run = self.record(work)

            def replay():
                self.replayed[len(result := run())] += 1
                return result

            return replay

        return BucketedReplay(self, forward, capacity, record)


def new_engine(model, backend=None, **settings):
    alone = {} if backend or "device" in settings or not THREADS else {"cpu_threads": THREADS}
    return Engine(EngineConfig(model=str(model), **alone | settings), backend)


def smallest_engine(model, backend=None, times=1, **settings):
    """With room for one context, or that many `times` the bytes."""
    least = new_engine(model, backend, kv_cache_memory_bytes=32 << 20, **settings).runner.kv_memory.spec.min_bytes
    return new_engine(model, backend, kv_cache_memory_bytes=int(times * least), **settings)


def run_requests(engine, *requests):
    """Every request's outputs, by id, once the engine is idle."""
    for request in requests:
        engine.add_request(request)
    outputs = defaultdict(list)
    while engine.has_work:
        for output in engine.step():
            outputs[output.id].append(output)
    return outputs


def output_bits(outputs):
    """All of a result that must not vary: tokens or vectors, logprobs, alternatives and the finish."""
    return [(output.pooled or output.token, output.logprob, output.finish_reason) for output in outputs]
