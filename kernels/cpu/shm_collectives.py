"""Collectives between CPU ranks on one host, through shared memory. They are native operations, so a whole
step is still one recording."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from shoal.kernels.distributed import peers as all_peers
from shoal.kernels.distributed.peers import RankPeers
from shoal.kernels.distributed.token_dispatcher import DispatchPhases, ExpertFn, RoutedTokens
from shoal.kernels.interface.shapes import DispatchShape

if TYPE_CHECKING:
    from shoal.kernels.cpu.backend import CpuBackend


class _ShmBarrier:
    """In two halves, so that a rank can work between saying that it is there and waiting for the rest."""

    def __init__(self, ops: "CpuBackend", peers: RankPeers) -> None:
        self._ops, self._rank = ops, peers.rank_in_group
        self._marks = peers.share_tensor(peers.world_size + 1, 8, torch.int64)

    def arrive(self) -> None:
        self._ops.call_native("arrive", self._marks, self._rank)

    def wait(self) -> None:
        self._ops.call_native("await", self._marks, self._rank, all_peers.COLLECTIVE_TIMEOUT_SECONDS)


class ShmCollective:
    uses_torch_ops = False

    def __init__(self, ops: "CpuBackend", peers: RankPeers, rows: int, width: int, logits: tuple[int, int]) -> None:
        self._ops, self._peers = ops, peers
        self._partials = peers.share_tensor(peers.world_size * rows, width, torch.float32)
        self._logits = peers.share_tensor(*logits, torch.float32)
        self._written, self._read = _ShmBarrier(ops, peers), _ShmBarrier(ops, peers)

    def all_reduce_add(self, hidden: Tensor, partial: Tensor, rounded: bool = False) -> None:
        """Sums in float32 even if it may round, as CPUs do across hosts, so that placement changes no bit."""
        self._post(partial, self._partials.chunk(self._peers.world_size)[self._peers.rank_in_group])
        self._ops.add_partials(hidden, self._partials, self._peers.world_size)
        self._read.arrive()

    def gather_columns(self, part: Tensor, widths: list[int]) -> Tensor:
        self._post(part, self._logits.split(widths, 1)[self._peers.rank_in_group])
        joined = part if self._peers.rank_in_group else self._ops.copy_from_buffer(self._logits, part)
        self._read.arrive()
        return joined

    def _post(self, own: Tensor, place: Tensor) -> None:
        self._read.wait()
        self._ops.copy_to_buffer(own, place)
        self._written.arrive()
        self._written.wait()


class ShmDispatcher:
    """An all-to-all with no messages. Each rank posts its tokens, reads from all the posts those that are
    for its experts, and writes the results straight to where their owners look for them."""

    uses_torch_ops = False

    def __init__(self, ops: "CpuBackend", peers: RankPeers, traffic: DispatchShape) -> None:
        self._ops, rows = ops, peers.world_size * traffic.max_num_tokens
        self._own = slice(
            peers.rank_in_group * traffic.max_num_tokens, (peers.rank_in_group + 1) * traffic.max_num_tokens
        )
        self._x = peers.share_tensor(rows, ops.padded_width(traffic.hidden_size), ops.activation_dtype)[
            :, : traffic.hidden_size
        ]
        self._slots = peers.share_tensor(rows, traffic.top_k, torch.int32)
        self._adapters = peers.share_tensor(rows, 1, torch.int32)
        self._results = peers.share_tensor(rows, traffic.top_k * traffic.hidden_size, ops.activation_dtype)
        self._posted, self._computed = _ShmBarrier(ops, peers), _ShmBarrier(ops, peers)

    def dispatch_and_combine(self, tokens: RoutedTokens, compute: ExpertFn) -> DispatchPhases:
        self._ops.copy_to_buffer(tokens.x, self._x[self._own])
        self._ops.call_native("post_slots", tokens.slots, self._slots[self._own])
        if tokens.lora_slots is not None:
            self._ops.copy_to_buffer(tokens.lora_slots[:, None], self._adapters[self._own])
        self._posted.arrive()
        yield None
        self._posted.wait()
        compute(self._x, self._slots, self._results, None if tokens.lora_slots is None else self._adapters[:, 0])
        self._computed.arrive()
        yield None
        self._computed.wait()
        yield self._ops.combine(self._results[self._own], tokens.slots, tokens.weights)
