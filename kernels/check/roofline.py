"""Measures a device's memory bandwidth and matrix throughput, which bound the time of any kernel or step."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class GpuRoofline:
    """The most bytes that a device reads, and the most floating-point operations that it does, in a second."""

    bytes_per_second: float
    flops: float


def measure_gpu_roofline(device: str, dtype: torch.dtype = torch.bfloat16) -> GpuRoofline:
    """Times a read, a copy and a matrix product in `dtype`. Any other work on the device lowers the result."""
    on_gpu = device == "cuda"
    data = torch.ones(1 << 29 if on_gpu else 1 << 22, device=device)
    half = len(data) // 2
    read_seconds = _least_seconds(data.sum, device)
    copy_seconds = _least_seconds(lambda: data[:half].copy_(data[half:]), device)
    side = 8192 if on_gpu else 256
    square = torch.randn(side, side, device=device, dtype=dtype)
    product_seconds = _least_seconds(lambda: square @ square, device)
    return GpuRoofline(data.nbytes / min(read_seconds, copy_seconds), 2 * side**3 / product_seconds)


def _least_seconds(work: Callable[[], object], device: str) -> float:
    """Returns the seconds of one call, from the fastest of four runs of ten."""
    runs = []
    for _ in range(4):
        _synchronize(device)
        started = time.perf_counter()
        for _ in range(10):
            work()
        _synchronize(device)
        runs.append((time.perf_counter() - started) / 10)
    return min(runs)


def _synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()
