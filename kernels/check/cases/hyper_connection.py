"""Lists the case for hyper-connections."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from torch import Tensor

from shoal.kernels.backend import Backend
from shoal.kernels.check.case import CaseSizes, CaseWorkload, KernelCase, random_normal
from shoal.kernels.interface.hyper_connections import HyperWeights


def hyper_connection_cases(sizes: CaseSizes) -> Iterator[KernelCase]:
    """Yields the case at the given sizes."""
    workload = partial(hyper_connection_workload, num_tokens=sizes.num_decode_seqs, width=sizes.hidden_size)
    yield KernelCase("hyper-connections", workload)


def hyper_connection_workload(backend: Backend, num_tokens: int, width: int, n: int = 4) -> CaseWorkload:
    """Returns a sublayer's read and write of `n` streams, followed by both kinds of head."""
    ops = backend.hyper_connection_ops()
    num_logits = (2 + n) * n
    matrix = random_normal(backend, num_logits, n * width) / (n * width) ** 0.5
    weights = HyperWeights(n, matrix, random_normal(backend, num_logits), random_normal(backend, 3), 1e-6, 1e-3, 3)
    head = replace(weights, matrix=matrix[:n], bias=weights.bias[:n], scale=weights.scale[:1])
    initial = random_normal(backend, num_tokens, n * width)
    result = random_normal(backend, num_tokens, width)

    def run() -> tuple[Tensor, ...]:
        streams = initial.clone()
        x, gates = ops.read_streams(streams, weights)
        assert gates is not None
        ops.write_streams(streams, result, gates)
        collapsed, _ = ops.read_streams(streams, head)
        return ops.repeat_streams(x, n), gates, streams, collapsed, ops.mean_of_streams(streams, n)

    return CaseWorkload(run, 6 * initial.nbytes + matrix.nbytes)
