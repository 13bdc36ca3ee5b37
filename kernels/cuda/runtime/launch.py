"""The one place where kernels are launched, so that a check can compile them instead."""

from typing import Any, Protocol


class KernelLauncher(Protocol):
    def __call__(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **options: object) -> None: ...


def launch(kernel: Any, grid: tuple[int, ...], *arguments: object, **options: object) -> None:
    kernel[grid](*arguments, **options)
