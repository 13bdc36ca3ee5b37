"""The CUDA backend's collective: small sums go through symmetric memory where it works, and the rest through NCCL."""

import functools
import logging
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from shoal.configs.errors import first_line
from shoal.kernels.backend import Backend
from shoal.kernels.cuda.distributed import ordered_sum
from shoal.kernels.cuda.distributed.symmetric_memory import SymmetricMemory, SymmetricMemoryHandle
from shoal.kernels.cuda.runtime.launch import KernelLauncher
from shoal.kernels.distributed import peers as all_peers
from shoal.kernels.distributed.collective import Collective, SumPartsFn, TorchCollective, encode_partial
from shoal.kernels.distributed.peers import RankPeers

T = TypeVar("T")

# The most that a rank reads from all the others in a sum through symmetric memory. It is an estimate of what NVLink
# carries in the time that NCCL's two exchanges take to start, and has not been tuned.
MAX_SYMMETRIC_READ_BYTES = 8 << 20
RENDEZVOUS_SECONDS = 60  # how long a rank waits for another whose rendezvous has failed

_log = logging.getLogger("shoal")


class _SymmetricMemoryUnavailableError(Exception):
    """Symmetric memory cannot be used. Every rank raises this at the same point."""


class SymmetricCollective:
    """Sums small partials by having each rank read all of them in place, and leaves the rest to `large`."""

    uses_torch_ops = True

    def __init__(
        self,
        large: Collective,
        peers: RankPeers,
        buffer: Tensor,
        handle: SymmetricMemoryHandle,
        dtype: torch.dtype,
        sum_parts: SumPartsFn,
    ) -> None:
        """Maps the other ranks' buffers. `buffer` is this rank's, and rounded sums travel in `dtype`."""
        self._large = large
        self._rank = peers.rank_in_group
        self._buffer = buffer
        self._handle = handle
        self._rounded_dtype = dtype
        self._sum_parts = sum_parts
        self._buffers = [handle.get_buffer(rank, (len(buffer),), torch.uint8) for rank in range(peers.world_size)]
        if self._buffers[self._rank].data_ptr() != buffer.data_ptr():
            raise RuntimeError("torch has mapped other memory than the buffer")

    def all_reduce_add(self, hidden: Tensor, partial: Tensor, rounded: bool = False) -> None:
        dtype = self._rounded_dtype if rounded else torch.float32
        size = partial.numel() * dtype.itemsize
        if not 0 < size <= len(self._buffer):
            self._large.all_reduce_add(hidden, partial, rounded)
            return
        parts = [buffer[:size].view(dtype) for buffer in self._buffers]
        encode_partial(partial, parts[self._rank])
        self._barrier()
        self._sum_parts(parts, hidden, add=True)
        self._barrier()  # so that no rank writes its next partial while another still reads this one

    def gather_columns(self, part: Tensor, widths: list[int]) -> Tensor:
        return self._large.gather_columns(part, widths)

    def _barrier(self) -> None:
        self._handle.barrier(channel=0, timeout_ms=1000 * all_peers.COLLECTIVE_TIMEOUT_SECONDS)


def new_collective(
    backend: Backend,
    launch: KernelLauncher,
    peers: RankPeers,
    max_tokens: int,
    hidden_size: int,
    memory: SymmetricMemory | None = None,
) -> Collective:
    """Returns the collective for sums of up to [max_tokens, hidden_size].

    All the ranks must call this together, and they all make the same choice.
    """
    sum_parts = functools.partial(ordered_sum.sum_parts, launch)
    large = TorchCollective(backend, peers, backend.dtype, sum_parts)
    if not peers.is_single_host:
        return large
    size = min(max_tokens * hidden_size * torch.float32.itemsize, MAX_SYMMETRIC_READ_BYTES // (peers.world_size - 1))
    try:
        buffer, handle = _share_buffers(peers, memory or SymmetricMemory(backend.device), size)
        small = _on_every_rank(
            peers, lambda: SymmetricCollective(large, peers, buffer, handle, backend.dtype, sum_parts)
        )
        _on_every_rank(peers, lambda: _check_bits(small, large, backend, peers, size))
    except _SymmetricMemoryUnavailableError as cause:
        if peers.rank_in_group == 0:
            _log.warning("small sums go through NCCL, and not symmetric memory: %s", cause)
        return large
    return small


def _share_buffers(peers: RankPeers, memory: SymmetricMemory, size: int) -> tuple[Tensor, SymmetricMemoryHandle]:
    """Returns this rank's buffer of `size` bytes, and the handle through which it reaches the others'."""
    group = peers.group
    assert group
    gpus = peers.all_gather_json(_on_every_rank(peers, memory.gpu_uuid))
    if len(set(gpus)) < peers.world_size:
        raise _SymmetricMemoryUnavailableError("ranks share a GPU")
    buffer = _on_every_rank(peers, lambda: memory.allocate(size))

    def rendezvous() -> SymmetricMemoryHandle:
        with peers.store_timeout(RENDEZVOUS_SECONDS):
            return memory.rendezvous(buffer, group)

    return buffer, _on_every_rank(peers, rendezvous)


def _on_every_rank(peers: RankPeers, work: Callable[[], T]) -> T:
    """Returns the work's result, or raises `_SymmetricMemoryUnavailableError` on all ranks if it failed on any."""
    try:
        result = work()
    except Exception as error:  # the API is private, so another torch may fail in any way
        peers.all_gather_json(first_line(error))
        raise _SymmetricMemoryUnavailableError(first_line(error)) from None
    for rank, cause in enumerate(peers.all_gather_json(None)):
        if cause is not None:
            raise _SymmetricMemoryUnavailableError(f"on rank {rank}, {cause}")
    return result


def _check_bits(small: Collective, large: TorchCollective, backend: Backend, peers: RankPeers, size: int) -> None:
    """Raises RuntimeError unless both paths give this rank the same sums of random partials, short and long."""
    generator = torch.Generator().manual_seed(peers.rank_in_group)
    same = True
    for rounded in (True, False):
        dtype = backend.dtype if rounded else torch.float32
        longest = size // dtype.itemsize
        for count in (min(longest, 1024), longest):
            partial = torch.randn(1, count, generator=generator).to(backend.device)
            expected = torch.ones_like(partial)
            large.sum_in_rank_order(expected, partial, dtype)
            actual = torch.ones_like(partial)
            small.all_reduce_add(actual, partial, rounded)
            same &= torch.equal(actual, expected)  # no rank may leave early, since the others would wait for it
    if not same:
        raise RuntimeError("its sums differ from NCCL's")
