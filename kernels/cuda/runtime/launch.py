"""The one place where kernels are launched, so that a check can compile them instead."""

from typing import Any, Protocol

import torch
import triton.language as tl


class KernelLauncher(Protocol):
    """A function that launches a Triton kernel, or that stands in for a launch."""

    def __call__(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **options: object) -> None: ...


def launch(kernel: Any, grid: tuple[int, ...], *arguments: object, **options: object) -> None:
    """Launches a Triton kernel on a grid of programs."""
    kernel[grid](*arguments, **options)


def triton_dtype(dtype: torch.dtype) -> Any:
    """Returns Triton's name for a floating-point dtype of 16 or 32 bits, for a kernel's compile-time argument."""
    return getattr(tl, str(dtype).removeprefix("torch."))
