"""The checked calls of the kernel that sums ranks' partial results. One device holds every rank's."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from shoal.kernels import collective
from shoal.kernels.backend import Backend
from shoal.kernels.check.work import Case, Sizes, Work, normal


def collective_cases(s: Sizes) -> Iterator[Case]:
    for name, ranks, rows, rounded, add in (
        ("sum of 8 ranks' slices", 8, max(s.prompt // 8, 1), True, False),
        ("sum of 8 ranks, added", 8, s.batch, True, True),
        ("sum of 3 ranks in float32, added", 3, 1, False, True),
        ("gathered sum, added", 1, s.prompt, True, True),
    ):
        yield Case(name, partial(_sum, ranks=ranks, count=rows * s.width, rounded=rounded, add=add))


def _sum(ops: Backend, ranks: int, count: int, rounded: bool, add: bool) -> Work:
    # Imported here, since the cases are also listed where there is no Triton.
    from shoal.kernels.cuda import summing
    from shoal.kernels.cuda.backend import TritonBackend

    dtype = ops.dtype if rounded else torch.float32
    parts = [normal(ops, count, dtype=dtype) for _ in range(ranks)]
    out = normal(ops, count, dtype=torch.float32 if add else dtype)
    summer: collective.SumParts = collective.sum_parts
    if isinstance(ops, TritonBackend):
        summer = partial(summing.sum_parts, ops._launch)

    def run() -> Tensor:
        summer(parts, out, add)
        return out

    return Work(run, ranks * parts[0].nbytes + (2 if add else 1) * out.nbytes)
