"""With no GPU: each case's launches are compiled for a chip, just as the chip's own first call would."""

from collections.abc import Iterable
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from shoal.kernels.check.report import DTYPES, Line, line_for
from shoal.kernels.check.work import Case
from shoal.kernels.cuda.backend import TritonBackend

# Bytes for one block. The A100 has 163 KiB, but sm_86 and sm_89 get the same tiles and have 99.
SHARED_MEMORY = {80: 99 << 10, 90: 227 << 10, 100: 227 << 10}


class _AbsentGpu:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, capability: int) -> None:
        self._capability = capability

    def get_current_device(self) -> int:
        return self._capability  # Triton keeps a cache for each device

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self._capability, 32)


def compile_cases(cases: Iterable[Case], capability: int, shared_memory: int) -> list[Line]:
    """Takes over Triton's driver, so it needs a process of its own."""
    lines = []
    triton.runtime.driver.set_active(_AbsentGpu(capability))
    for case in cases:
        for dtype in DTYPES:
            line = line_for(case.name, dtype, f"sm_{capability}")
            with line.failing_alone():
                if case.flashinfer:
                    line.detail = "FlashInfer builds its kernels on a GPU"
                else:
                    used = _shared_memory_used(case, dtype)
                    line.status = "compiled" if max(used.values()) <= shared_memory else "failed"
                    sizes = ", ".join(f"{name} {size}" for name, size in used.items())
                    line.detail = f"{sizes} of {shared_memory} bytes of shared memory"
            lines.append(line)
    return lines


def _shared_memory_used(case: Case, dtype: torch.dtype) -> dict[str, int]:
    used = {}

    def compile_only(kernel: Any, grid: tuple[int, ...], *arguments: object, **options: object) -> None:
        compiled = kernel.warmup(*arguments, grid=grid, **options)
        if not compiled.asm["cubin"]:
            raise RuntimeError(f"{compiled.name} gave no machine code")
        used[compiled.name] = compiled.metadata.shared

    case.build(TritonBackend(dtype, "meta", case.invariant, compile_only)).run()  # tensors with no memory
    return used
