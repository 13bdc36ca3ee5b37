"""Lists the cases for the kernel that sums ranks' partial results. One device holds the parts of every rank."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from shoal.kernels.backend import Backend
from shoal.kernels.check.case import CaseSizes, CaseWorkload, KernelCase, random_normal
from shoal.kernels.distributed import collective


def collective_cases(sizes: CaseSizes) -> Iterator[KernelCase]:
    """Yields the cases at the given sizes."""
    for name, ranks, rows, rounded, add in (
        ("sum of 8 ranks' slices", 8, max(sizes.num_prefill_tokens // 8, 1), True, False),
        ("sum of 8 ranks, added", 8, sizes.num_decode_seqs, True, True),
        ("sum of 3 ranks in float32, added", 3, 1, False, True),
        ("gathered sum, added", 1, sizes.num_prefill_tokens, True, True),
    ):
        yield KernelCase(name, partial(_sum, ranks=ranks, count=rows * sizes.hidden_size, rounded=rounded, add=add))


def _sum(backend: Backend, ranks: int, count: int, rounded: bool, add: bool) -> CaseWorkload:
    # Imported here, since the cases are also listed where there is no Triton.
    from shoal.kernels.cuda.backend import TritonBackend
    from shoal.kernels.cuda.distributed import ordered_sum

    dtype = backend.dtype if rounded else torch.float32
    parts = [random_normal(backend, count, dtype=dtype) for _ in range(ranks)]
    out = random_normal(backend, count, dtype=torch.float32 if add else dtype)
    sum_parts: collective.SumPartsFn = collective.sum_parts
    if isinstance(backend, TritonBackend):
        sum_parts = partial(ordered_sum.sum_parts, backend._launch)

    def run() -> Tensor:
        sum_parts(parts, out, add)
        return out

    return CaseWorkload(run, ranks * parts[0].nbytes + (2 if add else 1) * out.nbytes)
