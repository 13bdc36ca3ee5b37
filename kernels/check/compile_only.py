"""Checks the kernels without a GPU, by compiling each case's launches for a chip just as a first call there would."""

import re
import subprocess
import tempfile
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from shoal.kernels.check.case import KernelCase, SpeedRequirement
from shoal.kernels.check.report import DTYPES, KernelCaseResult, new_case_result
from shoal.kernels.cuda.backend import TritonBackend
from shoal.kernels.cuda.runtime.target import H200, GpuTarget
from shoal.kernels.cuda.runtime.tuning import FirstChoiceTuner, KernelTuner, KernelVariants, V, VariantTrial

TARGETS = (
    GpuTarget("sm_80", 80, 99 << 10, 108, has_pdl=False),  # the A100 has 163 KiB, but sm_86 has only this
    GpuTarget("sm_89", 89, 99 << 10, 142, has_pdl=False),
    H200,
    GpuTarget("sm_100", 100, 227 << 10, 148, has_pdl=True),
)


class _AbsentGpu:
    """Implements as much of a Triton driver as compiling needs."""

    def __init__(self, capability: int) -> None:
        self._capability = capability

    def get_current_device(self) -> int:
        return self._capability  # Triton keeps a cache for each device

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self._capability, 32)


class _ReferenceTuner(KernelTuner):
    """Takes the variant that serves where all others fail their trial."""

    def choose(self, problem: Hashable, variants: KernelVariants[V], new_trial: Callable[[], VariantTrial[V]]) -> V:
        return variants.reference


def compile_cases(
    cases: Iterable[KernelCase], target: GpuTarget, dtypes: Sequence[torch.dtype] = DTYPES
) -> list[KernelCaseResult]:
    """Compiles each case in each dtype for the target. It replaces Triton's driver, so it needs a separate process."""
    results = []
    triton.runtime.driver.set_active(_AbsentGpu(target.capability))
    for case in cases:
        # sm_89 differs from sm_80 only in its FP8 instructions, which one dtype shows.
        for dtype in dtypes[:1] if target.capability == 89 else dtypes:
            result = new_case_result(case.name, dtype, target.name)
            with result.record_failure():
                if case.flashinfer:
                    result.detail = "FlashInfer builds its kernels on a GPU"
                else:
                    _check_case(case, dtype, target, result)
            results.append(result)
    return results


def _check_case(case: KernelCase, dtype: torch.dtype, target: GpuTarget, result: KernelCaseResult) -> None:
    """Compiles one case, and records in `result` whether it fits shared memory and meets its speed requirement."""
    kernels = _compile(case, dtype, target, FirstChoiceTuner())
    faults: list[str] = []
    if case.speed and target.has_tuned_tiles and dtype.itemsize == 2:
        faults += _speed_faults(kernels, case.speed)
    if dtype != torch.float16:  # float16's reference variants are as large as bfloat16's
        kernels += _compile(case, dtype, target, _ReferenceTuner())
    shared_bytes: dict[str, int] = {}
    for kernel in kernels:
        shared_bytes[kernel.name] = max(shared_bytes.get(kernel.name, 0), kernel.metadata.shared)
    faults += [
        f"{name} takes too much shared memory"
        for name, size in shared_bytes.items()
        if size > target.shared_memory_bytes
    ]
    sizes = ", ".join(f"{name} {size}" for name, size in shared_bytes.items())
    result.status = "failed" if faults else "compiled"
    result.detail = "; ".join([*faults, f"{sizes} of {target.shared_memory_bytes} bytes of shared memory"])


def _compile(case: KernelCase, dtype: torch.dtype, target: GpuTarget, tuner: KernelTuner) -> list[Any]:
    """Returns the compiled kernel of each launch that the case makes."""
    kernels = []

    def compile_only(kernel: Any, grid: tuple[int, ...], *arguments: object, **options: object) -> None:
        compiled = kernel.warmup(*arguments, grid=grid, **options)
        if not compiled.asm["cubin"]:
            raise RuntimeError(f"{compiled.name} gave no machine code")
        kernels.append(compiled)

    # Meta tensors take no memory.
    case.build(TritonBackend(dtype, "meta", case.invariant, compile_only, target, tuner)).run()
    return kernels


def _speed_faults(kernels: list[Any], speed: SpeedRequirement) -> Iterator[str]:
    """Yields each thing in the code for sm_90 that would make a hot kernel slow, though still correct."""
    for kernel in kernels:
        if spilled := _spilled_bytes(kernel.asm["cubin"]):
            yield f"{kernel.name} spills {spilled} bytes"
        ttgir = kernel.asm["ttgir"]
        if re.search(r"\btt\.dot\b|warp_group_dot", ttgir) and "async_copy_global_to_local" not in ttgir:
            yield f"{kernel.name} has no pipelined loads"
        if kernel.name.startswith("weight_only") and (fault := _unpacking_fault(ttgir)):
            yield f"{kernel.name} {fault}"
        # Hopper's instruction takes 64 rows, so a product with fewer is meant to use the older one.
        if any(int(rows) >= 64 for rows in re.findall(r"\btt\.dot\b[^\n]*? : tensor<(\d+)x", ttgir)):
            yield f"{kernel.name} has a product of 64 rows or more without wgmma"
    if speed != "streaming":
        instruction = re.compile(r"wgmma\.mma_async\S*" + re.escape(speed.removeprefix("wgmma")))
        if not any(instruction.search(kernel.asm["ptx"]) for kernel in kernels):
            yield f"no kernel uses {speed}"


def _unpacking_fault(ttgir: str) -> str | None:
    """Returns what slows the loop of a kernel that unpacks weights, whose code Triton makes well only in some forms."""
    loop = ttgir[ttgir.index("scf.for") : ttgir.index("scf.yield")]
    if "tt.load" in loop:
        return "waits for a load in its loop"
    if "ttg.local_alloc" in loop or "ttg.convert_layout" in loop:
        return "moves unpacked weights through shared memory"
    return None


def _spilled_bytes(cubin: bytes) -> int:
    """Returns the size of a thread's stack, which a Triton kernel has only for registers that it spills."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return max(map(int, re.findall(r"STACK:(\d+)", usage)))
