"""Finds out which GPU this is, and how to start processes that can use it."""

import math
import multiprocessing
import os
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


def probe_device(device: str) -> tuple[CheckedDevice | None, ProcessContext]:
    """Returns the device, or None if there is no GPU, and a context whose processes can use it.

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
        return _describe_gpu_in_child(forking), forking
    except RuntimeError:
        spawning = multiprocessing.get_context("spawn")
        return _describe_gpu_in_child(spawning), spawning


def _describe_gpu_in_child(context: ProcessContext) -> CheckedDevice:
    with ProcessPoolExecutor(1, context) as executor:
        return executor.submit(_describe_gpu).result()


def _describe_gpu() -> CheckedDevice:
    torch.ones(1, device="cuda").item()
    free, _ = torch.cuda.mem_get_info()
    return CheckedDevice(torch.cuda.get_device_name(), free / 2**30)
