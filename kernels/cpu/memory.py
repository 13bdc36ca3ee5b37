"""Allocators for the CPU backend. They use huge pages, and take physical memory only as it is touched."""

import contextlib
import ctypes
import math
import mmap
import weakref
from collections import defaultdict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_HUGE_PAGE_BYTES = 2 << 20
_MAPPING_BYTES = 256 << 20
_CACHE_LINE_BYTES = 64


def new_tensor(size: int, dtype: torch.dtype) -> Tensor:
    """Allocates a flat tensor in a separate mapping, which is returned to the system when the tensor is freed."""
    return torch.from_numpy(_map(max(size, 1) * dtype.itemsize)).view(dtype)[:size]


class HugePageArena:
    """Hands out zeroed, cache-line-aligned pieces of large mappings, one after another."""

    def __init__(self) -> None:
        self._unused: NDArray[np.uint8] = np.empty(0, np.uint8)

    def take(self, size: int) -> NDArray[np.uint8]:
        """Returns the next `size` bytes, from a new mapping if the current one has too few left."""
        if size > len(self._unused):
            self._unused = _map(max(size, _MAPPING_BYTES))
        piece = self._unused[:size]
        self._unused = self._unused[math.ceil(size / _CACHE_LINE_BYTES) * _CACHE_LINE_BYTES :]
        return piece

    def tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.from_numpy(self.take(math.prod(shape) * dtype.itemsize)).view(dtype).view(shape)


class ScratchAllocator:
    """Allocates the intermediate tensors of a recorded forward pass.

    A piece is handed out again once no tensor refers to it, so every layer works in the same few buffers, which stay in
    the processor's caches.
    """

    def __init__(self) -> None:
        self._arena = HugePageArena()
        self._free: defaultdict[int, list[NDArray[np.uint8]]] = defaultdict(list)

    def tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        free = self._free[size]
        piece = free.pop() if free else self._arena.take(size)
        view = piece[:]  # lives exactly as long as the tensor's storage
        weakref.finalize(view, free.append, piece)
        return torch.from_numpy(view).view(dtype).view(shape)


def release_memory(tensors: list[Tensor]) -> None:
    """Returns the memory of arena tensors to the system. Adjacent tensors are merged, so that huge pages stay whole."""
    runs: list[list[int]] = []
    for start, size in sorted((tensor.data_ptr(), tensor.nbytes) for tensor in tensors):
        if runs and start - runs[-1][1] < _CACHE_LINE_BYTES:
            runs[-1][1] = start + size
        else:
            runs.append([start, start + size])
    for start, end in runs:
        # Only whole pages are released, since another tensor may share the first or the last.
        start += -start % mmap.PAGESIZE
        end -= end % mmap.PAGESIZE
        if start < end:
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def _map(size: int) -> NDArray[np.uint8]:
    """Maps `size` zeroed bytes that begin on a huge-page boundary."""
    mapping = mmap.mmap(-1, size + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # a system without transparent huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(mapping, np.uint8)
    return memory[-memory.ctypes.data % _HUGE_PAGE_BYTES :][:size]
