"""Programmatic dependent launch (PDL; sm_90 and later), which lets a kernel start while the one before it still runs.

A kernel opts in with a `USE_PDL` parameter. It must then wait before it reads or writes anything that another kernel
touches, on every path through it: the next kernel counts on this one having waited.
"""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from shoal.kernels.cuda.runtime.launch import KernelLauncher


def with_pdl(launch: KernelLauncher) -> KernelLauncher:
    """Returns a launcher that starts early every kernel that has opted in."""

    def launch_early(kernel: Any, grid: tuple[int, ...], *arguments: object, **options: object) -> None:
        if "USE_PDL" in kernel.arg_names:
            options |= {"USE_PDL": True, "launch_pdl": True}
        launch(kernel, grid, *arguments, **options)

    return launch_early


@triton.jit
def pdl_wait(USE_PDL: tl.constexpr):
    """Waits until the previous kernel has finished and its writes are visible."""
    if USE_PDL:
        gdc_wait()


@triton.jit
def pdl_launch_dependents(USE_PDL: tl.constexpr):
    """Lets the next kernel start."""
    if USE_PDL:
        gdc_launch_dependents()


@triton.jit
def pdl_prologue(USE_PDL: tl.constexpr):
    """Begins a short kernel: it lets the next one start, and waits for the one before."""
    pdl_launch_dependents(USE_PDL)
    pdl_wait(USE_PDL)
