"""Collectives between CPU ranks on one host, through shared memory.

They are native operations, so a step with several ranks is still one recording.
"""

import torch
from torch import Tensor

from shoal.kernels.cpu.runtime import CpuRuntime
from shoal.kernels.distributed import peers as all_peers
from shoal.kernels.distributed.peers import RankPeers
from shoal.kernels.distributed.token_dispatcher import DispatchPhases, ExpertFn, RoutedTokens
from shoal.kernels.interface.shapes import DispatchShape


class _ShmBarrier:
    """A barrier in two halves, so that a rank can do other work between its `arrive` and its `wait`."""

    def __init__(self, backend: CpuRuntime, peers: RankPeers) -> None:
        self._backend = backend
        self._rank = peers.rank_in_group
        # One cache line for each rank's count of arrivals, and one for a flag that some rank has timed out.
        self._arrivals = peers.share_tensor(peers.world_size + 1, 8, torch.int64)

    def arrive(self) -> None:
        self._backend.call_native("arrive", self._arrivals, self._rank)

    def wait(self) -> None:
        self._backend.call_native("await", self._arrivals, self._rank, all_peers.COLLECTIVE_TIMEOUT_SECONDS)


class ShmCollective:
    """A `Collective` in which each rank writes its part to shared memory, and reads the others' parts from there."""

    uses_torch_ops = False

    def __init__(self, backend: CpuRuntime, peers: RankPeers, rows: int, width: int, logits: tuple[int, int]) -> None:
        self._backend = backend
        self._peers = peers
        self._partials = peers.share_tensor(peers.world_size * rows, width, torch.float32)
        self._logits = peers.share_tensor(*logits, torch.float32)
        self._written = _ShmBarrier(backend, peers)
        self._read = _ShmBarrier(backend, peers)

    def all_reduce_add(self, hidden: Tensor, partial: Tensor, rounded: bool = False) -> None:
        """Sums in float32 even if `rounded`, as CPU ranks on different hosts do, so that placement changes no bit."""
        self._publish(partial, self._partials.chunk(self._peers.world_size)[self._peers.rank_in_group])
        self._backend.add_partials(hidden, self._partials, self._peers.world_size)
        self._read.arrive()

    def gather_columns(self, part: Tensor, widths: list[int]) -> Tensor:
        self._publish(part, self._logits.split(widths, 1)[self._peers.rank_in_group])
        joined = part if self._peers.rank_in_group else self._backend.copy_from_buffer(self._logits, part)
        self._read.arrive()
        return joined

    def _publish(self, part: Tensor, buffer: Tensor) -> None:
        """Writes this rank's part once every rank has read the last ones, and waits until all have written theirs."""
        self._read.wait()
        self._backend.copy_to_buffer(part, buffer)
        self._written.arrive()
        self._written.wait()


class ShmDispatcher:
    """A `TokenDispatcher` that sends no messages.

    Each rank writes its tokens to shared memory, reads from all ranks' tokens those that are for its experts, and
    writes the results straight to where the tokens' ranks read them.
    """

    uses_torch_ops = False

    def __init__(self, backend: CpuRuntime, peers: RankPeers, shape: DispatchShape) -> None:
        self._backend = backend
        rows = peers.world_size * shape.max_num_tokens
        first_row = peers.rank_in_group * shape.max_num_tokens
        self._local_rows = slice(first_row, first_row + shape.max_num_tokens)
        padded_x = peers.share_tensor(rows, backend.padded_width(shape.hidden_size), backend.activation_dtype)
        self._x = padded_x[:, : shape.hidden_size]
        self._slots = peers.share_tensor(rows, shape.top_k, torch.int32)
        self._lora_slots = peers.share_tensor(rows, 1, torch.int32)
        self._results = peers.share_tensor(rows, shape.top_k * shape.hidden_size, backend.activation_dtype)
        self._posted = _ShmBarrier(backend, peers)
        self._computed = _ShmBarrier(backend, peers)

    def dispatch_and_combine(self, tokens: RoutedTokens, compute: ExpertFn) -> DispatchPhases:
        self._backend.copy_to_buffer(tokens.x, self._x[self._local_rows])
        self._backend.call_native("post_slots", tokens.slots, self._slots[self._local_rows])
        if tokens.lora_slots is not None:
            self._backend.copy_to_buffer(tokens.lora_slots[:, None], self._lora_slots[self._local_rows])
        self._posted.arrive()
        yield None
        self._posted.wait()
        compute(self._x, self._slots, self._results, None if tokens.lora_slots is None else self._lora_slots[:, 0])
        self._computed.arrive()
        yield None
        self._computed.wait()
        yield self._backend.combine(self._results[self._local_rows], tokens.slots, tokens.weights)
