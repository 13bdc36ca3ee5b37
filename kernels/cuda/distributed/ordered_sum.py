"""The kernel that adds ranks' partial results in rank order."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.cuda.runtime.launch import KernelLauncher
from shoal.kernels.distributed.collective import transfer_scale

_BLOCK = 1024


@triton.jit
def sum_parts_kernel(parts, out, count, UNIT: tl.constexpr, ADD: tl.constexpr, BLOCK: tl.constexpr):
    """Sums `parts` in order in float32, rounds to their dtype, and stores the sum or adds it times UNIT.

    `parts` is a tuple of pointers, since they may lie in the memory of different GPUs.
    """
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    first = tl.load(parts[0] + offsets, inside, 0)
    total = first.to(tl.float32)
    for rank in tl.static_range(1, len(parts)):
        total += tl.load(parts[rank] + offsets, inside, 0).to(tl.float32)
    rounded = total.to(first.dtype)
    if ADD:
        tl.store(out + offsets, tl.load(out + offsets, inside, 0) + rounded.to(tl.float32) * UNIT, inside)
    else:
        tl.store(out + offsets, rounded, inside)


def sum_parts(launch: KernelLauncher, parts: Sequence[Tensor], out: Tensor, add: bool) -> None:
    """Implements `SumPartsFn` as one kernel, for a contiguous `out`."""
    count = out.numel()
    grid = (triton.cdiv(count, _BLOCK),)
    unit = transfer_scale(parts[0].dtype)
    launch(sum_parts_kernel, grid, tuple(parts), out.view(-1), count, UNIT=unit, ADD=add, BLOCK=_BLOCK)
