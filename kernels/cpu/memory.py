"""Memory on huge pages, touched only as it is used."""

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

_HUGE_PAGE = 2 << 20
_BLOCK = 256 << 20
_LINE = 64


def new_tensor(size: int, dtype: torch.dtype) -> Tensor:
    """On a mapping of its own, which goes back to the system with it."""
    return torch.from_numpy(_map(max(size, 1) * dtype.itemsize)).view(dtype)[:size]


class HugePageArena:
    """Hands out zeroed, cache-line-aligned pieces of large mappings, one after another."""

    def __init__(self) -> None:
        self._rest: NDArray[np.uint8] = np.empty(0, np.uint8)

    def take(self, size: int) -> NDArray[np.uint8]:
        if size > len(self._rest):
            self._rest = _map(max(size, _BLOCK))
        piece, self._rest = self._rest[:size], self._rest[math.ceil(size / _LINE) * _LINE :]
        return piece

    def tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.from_numpy(self.take(math.prod(shape) * dtype.itemsize)).view(dtype).view(shape)


class ScratchAllocator:
    """Memory for a recording. A piece is handed out again once no tensor refers to it, so every
    layer works in the same few buffers and they stay in cache."""

    def __init__(self) -> None:
        self._arena = HugePageArena()
        self._free: defaultdict[int, list[NDArray[np.uint8]]] = defaultdict(list)

    def tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        free = self._free[size]
        piece = free.pop() if free else self._arena.take(size)
        loan = piece[:]  # lives exactly as long as the tensor's storage
        weakref.finalize(loan, free.append, piece)
        return torch.from_numpy(loan).view(dtype).view(shape)


def release_memory(tensors: list[Tensor]) -> None:
    """Returns the pages of arenas' tensors to the system. Neighbours go together, so that huge pages stay whole."""
    runs: list[list[int]] = []
    for start, size in sorted((tensor.data_ptr(), tensor.nbytes) for tensor in tensors):
        if runs and start - runs[-1][1] < _LINE:
            runs[-1][1] = start + size
        else:
            runs.append([start, start + size])
    for start, end in runs:
        start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
        if start < end:
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def _map(size: int) -> NDArray[np.uint8]:
    mapping = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # a system without transparent huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(mapping, np.uint8)
    return memory[-memory.ctypes.data % _HUGE_PAGE :][:size]
