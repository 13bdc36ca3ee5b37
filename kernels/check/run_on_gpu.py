"""With a GPU: each case against the reference, and timed beside torch's own call and the hardware's limit."""

import functools
import importlib
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
import triton.testing
from torch import Tensor

from shoal.kernels.backend import Backend
from shoal.kernels.check.case import CaseWorkload, KernelCase
from shoal.kernels.check.moe_cases import RoundedSumWorkload
from shoal.kernels.check.report import KernelCaseResult, new_case_result
from shoal.kernels.cuda.attention.flashinfer_attention import FlashInferAttention, why_flashinfer_unavailable
from shoal.kernels.cuda.gpu import CudaBackend
from shoal.kernels.reference.backend import ReferenceBackend

_TOLERANCE = {torch.float32: 2e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}

Timer = Callable[[Callable[[], object]], float]  # gives seconds


@dataclass(frozen=True)
class KernelRoofline:
    bytes_per_second: float
    flops: float


def gpu_seconds(work: Callable[[], object]) -> float:
    """The median, with the L2 cache flushed before each call."""
    return float(triton.testing.do_bench(work, warmup=5, rep=25, return_mode="median")) / 1000


def memory_bandwidth() -> float:
    """The rated figure, from the memory's clock and width. Where torch does not tell those, a copy's."""
    chip = torch.cuda.get_device_properties(torch.cuda.current_device())
    if rated := 2 * 1000 * getattr(chip, "memory_clock_rate", 0) * getattr(chip, "memory_bus_width", 0) / 8:
        return float(rated)
    print("the rated bandwidth is unknown, so shares are of a measured copy's", file=sys.stderr)
    data = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
    return 2 * data.nbytes / gpu_seconds(data.clone)


def check_on_gpu(cases: Iterable[KernelCase], dtype: torch.dtype) -> list[KernelCaseResult]:
    """A fault spoils the CUDA context for the cases after it, so give each call a process of its own."""
    square = torch.randn(8192, 8192, dtype=dtype, device="cuda")
    limits = KernelRoofline(memory_bandwidth(), 2 * 8192**3 / gpu_seconds(functools.partial(torch.mm, square, square)))
    # FlashInfer builds its kernels anew for each dtype, which takes long.
    no_flashinfer = why_flashinfer_unavailable() if dtype == torch.bfloat16 else "it is checked in bfloat16 only"
    lines, chip = [], CudaBackend(dtype).arch_name
    for case in cases:
        lines.append(line := new_case_result(case.name, dtype, chip))
        if case.flashinfer and no_flashinfer:
            line.detail = no_flashinfer
            continue
        with line.record_failure():
            ops = CudaBackend(dtype, case.invariant)
            if case.flashinfer:
                ops.attention_impl = FlashInferAttention(ops, importlib.import_module("flashinfer"), torch.cuda.Event)
            line.status, line.detail = "ran", time_workload(*compare_with_reference(case, ops), limits, gpu_seconds)
    return lines


def compare_with_reference(case: KernelCase, ops: Backend) -> tuple[CaseWorkload, CaseWorkload]:
    """Raises unless the backend agrees with the reference. Gives the work of both."""
    ours, reference = case.build(ops), case.build(ReferenceBackend(ops.dtype, str(ops.device)))
    results = (result if isinstance(result, tuple) else (result,) for result in (ours.run(), reference.run()))
    actual: Tensor
    for actual, expected in zip(*results, strict=True):
        tolerance = max(_TOLERANCE[ops.dtype], ours.tolerance) if actual.is_floating_point() else 0
        if isinstance(reference, RoundedSumWorkload):
            _assert_within(actual, expected, tolerance + torch.finfo(ops.dtype).eps * reference.term_sizes())
        else:
            torch.testing.assert_close(actual.float(), expected.float(), atol=tolerance, rtol=tolerance)
    return ours, reference


def _assert_within(actual: Tensor, expected: Tensor, bounds: Tensor) -> None:
    """Raises unless each value is within its own bound of the expected one. The message gives errors in bounds."""
    torch.testing.assert_close(
        actual / bounds, expected / bounds, atol=1, rtol=0, msg=lambda text: f"In units of each value's bound: {text}"
    )


def time_workload(ours: CaseWorkload, reference: CaseWorkload, limits: KernelRoofline, timer: Timer) -> str:
    seconds, torchs = timer(ours.run), timer(ours.torch_baseline or reference.run)
    least = max(ours.bytes_moved / limits.bytes_per_second, ours.flops / limits.flops)
    return f"{seconds * 1e6:.1f} us; torch {torchs * 1e6:.1f} us; limit {least * 1e6:.1f} us ({least / seconds:.0%})"
