"""The checks of single kernels against their references: at Llama 8B's sizes, or small in Triton's interpreter."""

from collections.abc import Iterator
from functools import partial

import torch

from shoal.kernels.backend import Backend
from shoal.kernels.check.cases import cases
from shoal.kernels.check.report import DTYPES, Line
from shoal.kernels.check.work import LLAMA_8B, Case, Sizes
from shoal.kernels.shapes import Heads
from shoal.ops.gpu_check.check import Check, Workspace, WrongResult

_PARTS = 4  # processes for each dtype. Each takes a run of cases, since neighbours share compiled kernels
_SMALL = Sizes(
    width=72, mlp=40, vocab=300, heads=Heads(4, 2, 24), prompt=70, batch=3, context=530, experts=12, inner=24
)


def kernel_checks(device: str, no_flashinfer: str | None) -> Iterator[Check]:
    """Lists the checks. The interpreter is slow and cannot multiply bfloat16, so it takes only float32."""
    for dtype in DTYPES if device == "cuda" else [torch.float32]:
        for part in range(_PARTS):
            name = f"kernels in {str(dtype).removeprefix('torch.')}, part {part + 1}"
            yield Check(name, partial(_check_part, dtype, part), seconds=50, gib=4 + dtype.itemsize)
    yield Check("kernels of FlashInfer", _check_flashinfer, seconds=120, gib=5, obstacle=no_flashinfer)


def _check_part(dtype: torch.dtype, part: int, workspace: Workspace) -> str:
    from shoal.kernels.check.running import compare  # here, since Triton reads its settings as it is imported

    every = [case for case in cases(LLAMA_8B if workspace.device == "cuda" else _SMALL) if not case.flashinfer]
    lines = []
    for case in every[len(every) * part // _PARTS : len(every) * (part + 1) // _PARTS]:
        print(case.name, flush=True)  # for the log, in case the process hangs or dies
        line = Line(case.name, "ran")
        with line.failing_alone():
            compare(case, _backend(workspace.device, dtype, case))
            torch.cuda.empty_cache()
        lines.append(line)
    return _verdict(lines)


def _check_flashinfer(workspace: Workspace) -> str:
    from shoal.kernels.check.running import check_on_gpu

    return _verdict(check_on_gpu([case for case in cases(LLAMA_8B) if case.flashinfer], torch.bfloat16))


def _backend(device: str, dtype: torch.dtype, case: Case) -> Backend:
    from shoal.kernels.cuda.backend import TritonBackend
    from shoal.kernels.cuda.gpu import CudaBackend

    return CudaBackend(dtype, case.invariant) if device == "cuda" else TritonBackend(dtype, "cpu", case.invariant)


def _verdict(lines: list[Line]) -> str:
    wrong = [f"{line.kernel}: {line.detail}" for line in lines if line.status != "ran"]
    if wrong:
        raise WrongResult("\n".join([f"{len(wrong)} of {len(lines)} cases do not match the reference", *wrong]))
    return f"{len(lines)} cases match the reference"
