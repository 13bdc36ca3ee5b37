"""Finds out which GPU this is, and measures what its memory and its tensor cores can do."""

import math
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import torch

from shoal.ops.gpu_check.pool import ProcessContext

_PRELOADED = ["shoal.ops.gpu_check.catalog", "transformers.modeling_utils"]


@dataclass(frozen=True)
class CheckedDevice:
    """The device that the checks run on."""

    name: str
    free_gib: float


@dataclass(frozen=True)
class GpuRoofline:
    """The most that a device reads, and computes in bfloat16, in a second."""

    bytes_per_second: float
    flops: float


def probe_device(device: str) -> tuple[CheckedDevice | None, ProcessContext]:
    """Describes the device, or gives None if there is no GPU, and says how to start processes that can use it.

    Forking from a server spares each check the seconds that torch and transformers take to import. That fails if
    some import has initialized CUDA, and processes are then started afresh.
    """
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or merely asking whether there is a GPU initializes CUDA
    forking = multiprocessing.get_context("forkserver")
    forking.set_forkserver_preload(_PRELOADED)
    if device == "cpu":
        return CheckedDevice("cpu", math.inf), forking
    if not torch.cuda.is_available():
        return None, forking
    try:
        return _ask(forking), forking
    except RuntimeError:
        spawning = multiprocessing.get_context("spawn")
        return _ask(spawning), spawning


def measure_gpu_roofline(device: str) -> GpuRoofline:
    """Times a read, a copy and a matrix product. The caller must have the device alone."""
    on_gpu = device == "cuda"
    data = torch.ones(1 << 29 if on_gpu else 1 << 22, device=device)
    half = len(data) // 2
    reading = _least_seconds(data.sum, device)
    copying = _least_seconds(lambda: data[:half].copy_(data[half:]), device)
    side = 8192 if on_gpu else 256
    square = torch.randn(side, side, device=device, dtype=torch.bfloat16)
    multiplying = _least_seconds(lambda: square @ square, device)
    return GpuRoofline(data.nbytes / min(reading, copying), 2 * side**3 / multiplying)


def _ask(context: ProcessContext) -> CheckedDevice:
    with ProcessPoolExecutor(1, context) as executor:
        return executor.submit(_describe_gpu).result()


def _describe_gpu() -> CheckedDevice:
    torch.ones(1, device="cuda").item()
    free, _ = torch.cuda.mem_get_info()
    return CheckedDevice(torch.cuda.get_device_name(), free / 2**30)


def _least_seconds(work: Callable[[], object], device: str) -> float:
    """Returns the seconds of one call, from the fastest of four runs of ten."""
    runs = []
    for _ in range(4):
        _synchronize(device)
        began = time.perf_counter()
        for _ in range(10):
            work()
        _synchronize(device)
        runs.append((time.perf_counter() - began) / 10)
    return min(runs)


def _synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()
