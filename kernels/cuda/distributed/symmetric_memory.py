"""Buffers that the GPUs of one host can read from each other, through torch's symmetric memory.

This file has not run on a GPU.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor
from torch import distributed as dist
from torch.distributed import _symmetric_memory

_ALLOW_OVERLAP = "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"


class SymmetricMemoryHandle(Protocol):
    """The part of torch's `_SymmetricMemory` that sums use."""

    def get_buffer(self, rank: int, sizes: tuple[int, ...], dtype: torch.dtype) -> Tensor: ...

    def barrier(self, channel: int, timeout_ms: int) -> None: ...


class SymmetricMemory:
    """Makes one rank's calls to torch. Only `rendezvous` waits for other ranks."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def gpu_uuid(self) -> str:
        """Names the GPU alike in every process, or raises RuntimeError if the device is not fit for symmetric memory.

        torch's barrier needs atomic operations on other GPUs' memory, which PCIe may lack, and a barrier that fails
        ends the CUDA context. Multicast is not used, but it is the sign of an NVSwitch, which has them.
        """
        if self._device.type != "cuda":
            raise RuntimeError(f"the device is {self._device.type}")
        handles = torch._C._distributed_c10d._SymmetricMemory
        if not handles.has_multicast_support(torch._C._autograd.DeviceType.CUDA, self._device.index):
            raise RuntimeError("torch finds no NVSwitch with multicast")
        return str(torch.cuda.get_device_properties(self._device).uuid)

    def allocate(self, size: int) -> Tensor:
        """Allocates this rank's buffer of that many bytes."""
        return _symmetric_memory.empty(size, dtype=torch.uint8, device=self._device)

    def rendezvous(self, buffer: Tensor, group: dist.ProcessGroup) -> SymmetricMemoryHandle:
        """Maps every rank's buffer. The caller has made sure that no two ranks share a GPU."""
        with _equal_indices_allowed():
            return _symmetric_memory.rendezvous(buffer, group)


@contextlib.contextmanager
def _equal_indices_allowed() -> Iterator[None]:
    """Lifts torch's refusal of ranks with equal device indices, since Ray shows each rank its GPU as device 0."""
    before = os.environ.get(_ALLOW_OVERLAP)
    os.environ[_ALLOW_OVERLAP] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_ALLOW_OVERLAP]
        else:
            os.environ[_ALLOW_OVERLAP] = before
