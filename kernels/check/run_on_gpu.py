"""Checks the kernels on a GPU: compares each case with the reference, and times it beside torch and the roofline."""

import importlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
import triton.testing
from torch import Tensor

from shoal.kernels.check.case import CaseWorkload, KernelCase
from shoal.kernels.check.cases.moe import RoundedSumWorkload
from shoal.kernels.check.report import KernelCaseResult, new_case_result
from shoal.kernels.check.roofline import GpuRoofline, measure_gpu_roofline
from shoal.kernels.cuda.attention.flashinfer_attention import FlashInferAttention, why_flashinfer_unavailable
from shoal.kernels.cuda.gpu import CudaBackend
from shoal.kernels.reference.backend import ReferenceBackend

_TOLERANCE = {torch.float32: 2e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}

Timer = Callable[[Callable[[], object]], float]  # returns the seconds that a call takes


def gpu_seconds(work: Callable[[], object]) -> float:
    """Returns the median seconds of a call, with the L2 cache flushed before each."""
    return float(triton.testing.do_bench(work, warmup=5, rep=25, return_mode="median")) / 1000


def check_on_gpu(cases: Iterable[KernelCase], dtype: torch.dtype) -> list[KernelCaseResult]:
    """Compares and times each case in one dtype.

    A fault spoils the CUDA context for the cases after it, so call this in a separate process.
    """
    roofline = measure_gpu_roofline("cuda", dtype)
    # FlashInfer builds its kernels anew for each dtype, which takes long.
    no_flashinfer = why_flashinfer_unavailable() if dtype == torch.bfloat16 else "it is checked in bfloat16 only"
    results = []
    chip = CudaBackend(dtype).arch_name
    for case in cases:
        result = new_case_result(case.name, dtype, chip)
        results.append(result)
        if case.flashinfer and no_flashinfer:
            result.detail = no_flashinfer
            continue
        with result.record_failure():
            backend = CudaBackend(dtype, case.invariant)
            if case.flashinfer:
                backend.attention_impl = FlashInferAttention(
                    backend, importlib.import_module("flashinfer"), torch.cuda.Event
                )
            workload, reference = compare_with_reference(case, backend)
            result.detail = time_workload(workload, reference, roofline, gpu_seconds)
            result.status = "ran"
    return results


def compare_with_reference(case: KernelCase, backend: Any) -> tuple[CaseWorkload, CaseWorkload]:
    """Raises AssertionError unless the backend agrees with the reference. Returns the workloads of both."""
    workload = case.build(backend)
    reference_backend = ReferenceBackend(backend.dtype, str(backend.device))
    if isinstance(backend, ReferenceBackend):  # the CPU backend is none, and has the reference's layout
        reference_backend.quant_layout = backend.quant_layout
    reference = case.build(reference_backend)
    results = (result if isinstance(result, tuple) else (result,) for result in (workload.run(), reference.run()))
    actual: Tensor
    for actual, expected in zip(*results, strict=True):
        tolerance = max(_TOLERANCE[backend.dtype], workload.tolerance) if actual.is_floating_point() else 0
        if isinstance(reference, RoundedSumWorkload):
            _assert_within(actual, expected, tolerance + torch.finfo(backend.dtype).eps * reference.term_sizes())
        else:
            torch.testing.assert_close(actual.float(), expected.float(), atol=tolerance, rtol=tolerance)
    return workload, reference


def _assert_within(actual: Tensor, expected: Tensor, bounds: Tensor) -> None:
    """Raises unless each value is within its own bound of the expected one. The message gives errors in bounds."""
    torch.testing.assert_close(
        actual / bounds, expected / bounds, atol=1, rtol=0, msg=lambda text: f"In units of each value's bound: {text}"
    )


def time_workload(workload: CaseWorkload, reference: CaseWorkload, roofline: GpuRoofline, timer: Timer) -> str:
    """Returns a line with the workload's time, torch's time, and the least time that the roofline allows."""
    seconds = timer(workload.run)
    torch_seconds = timer(workload.torch_baseline or reference.run)
    floor_seconds = max(workload.bytes_moved / roofline.bytes_per_second, workload.flops / roofline.flops)
    times = f"{seconds * 1e6:.1f} us; torch {torch_seconds * 1e6:.1f} us"
    return f"{times}; limit {floor_seconds * 1e6:.1f} us ({floor_seconds / seconds:.0%})"
