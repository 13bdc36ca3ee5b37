"""The kernel check of the scale on queries that Mistral's models and Llama 4 have."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from shoal.kernels.backend import Backend
from shoal.kernels.check.case import CaseSizes, CaseWorkload, KernelCase, random_normal

_PERIOD = 3


def query_scale_cases(sizes: CaseSizes) -> Iterator[KernelCase]:
    """Yields the one case, whose rows go on past their queries."""
    yield KernelCase("scale_by_position", partial(_workload, num_tokens=sizes.num_decode_seqs, width=sizes.hidden_size))


def _workload(backend: Backend, num_tokens: int, width: int) -> CaseWorkload:
    x = random_normal(backend, num_tokens, width + 32)
    positions = backend.upload(np.arange(num_tokens, 0, -1, dtype=np.int32))
    scales = random_normal(backend, num_tokens // _PERIOD + 2)

    def run() -> torch.Tensor:
        backend.scale_by_position(x, width, positions, scales, _PERIOD, 1)
        return x

    return CaseWorkload(run, 2 * x.nbytes)
