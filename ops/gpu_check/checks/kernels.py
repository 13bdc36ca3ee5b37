"""The checks of single kernels against their references: at Llama 8B's sizes, or small in Triton's interpreter."""

from collections.abc import Iterator
from functools import partial

import torch

from shoal.kernels.check.case import LLAMA_8B, CaseSizes, KernelCase
from shoal.kernels.check.cases import all_cases
from shoal.kernels.check.report import DTYPES, KernelCaseResult
from shoal.kernels.interface.shapes import Heads
from shoal.kernels.reference.backend import ReferenceBackend
from shoal.ops.gpu_check.check import GpuCheck, GpuCheckContext, WrongResultError

_PARTS = 4  # processes for each dtype. Each takes a run of cases, since neighbours share compiled kernels
_SMALL = CaseSizes(
    hidden_size=72,
    intermediate_size=40,
    vocab_size=300,
    heads=Heads(4, 2, 24),
    num_prefill_tokens=70,
    num_decode_seqs=3,
    context_len=530,
    num_experts=12,
    moe_intermediate_size=24,
)


def kernel_checks(device: str, no_flashinfer: str | None) -> Iterator[GpuCheck]:
    """Yields the kernel checks. The interpreter is slow and cannot multiply bfloat16, so it takes only float32."""
    for dtype in DTYPES if device == "cuda" else [torch.float32]:
        for part in range(_PARTS):
            name = f"kernels in {str(dtype).removeprefix('torch.')}, part {part + 1}"
            yield GpuCheck(name, partial(_check_part, dtype, part), estimated_seconds=50, memory_gib=4 + dtype.itemsize)
    yield GpuCheck(
        "kernels of FlashInfer", _check_flashinfer, estimated_seconds=120, memory_gib=5, skip_reason=no_flashinfer
    )


def _check_part(dtype: torch.dtype, part: int, context: GpuCheckContext) -> str:
    """Compares one of the `_PARTS` runs of cases with the reference."""
    # Imported here, since Triton reads its settings when it is imported.
    from shoal.kernels.check.run_on_gpu import compare_with_reference

    cases = [case for case in all_cases(LLAMA_8B if context.device == "cuda" else _SMALL) if not case.flashinfer]
    results = []
    for case in cases[len(cases) * part // _PARTS : len(cases) * (part + 1) // _PARTS]:
        print(case.name, flush=True)  # for the log, in case the process hangs or dies
        result = KernelCaseResult(case.name, "ran")
        with result.record_failure():
            compare_with_reference(case, _backend(context.device, dtype, case))
            torch.cuda.empty_cache()
        results.append(result)
    return _verdict(results)


def _check_flashinfer(context: GpuCheckContext) -> str:
    from shoal.kernels.check.run_on_gpu import check_on_gpu

    return _verdict(check_on_gpu([case for case in all_cases(LLAMA_8B) if case.flashinfer], torch.bfloat16))


def _backend(device: str, dtype: torch.dtype, case: KernelCase) -> ReferenceBackend:
    from shoal.kernels.cuda.backend import TritonBackend
    from shoal.kernels.cuda.gpu import CudaBackend

    return CudaBackend(dtype, case.invariant) if device == "cuda" else TritonBackend(dtype, "cpu", case.invariant)


def _verdict(results: list[KernelCaseResult]) -> str:
    """Returns a summary if every case ran, and otherwise raises WrongResultError with the others' details."""
    wrong = [f"{result.kernel}: {result.detail}" for result in results if result.status != "ran"]
    if wrong:
        raise WrongResultError("\n".join([f"{len(wrong)} of {len(results)} cases do not match the reference", *wrong]))
    return f"{len(results)} cases match the reference"
