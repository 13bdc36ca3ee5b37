"""Collectives between CPU ranks on one host, through shared memory. They are native operations, so a whole
step is still one recording."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from shoal.kernels import peers as all_peers
from shoal.kernels.dispatch import Compute, Tokens, Trip
from shoal.kernels.peers import Peers
from shoal.kernels.shapes import Traffic

if TYPE_CHECKING:
    from shoal.kernels.cpu.backend import CpuBackend


class _Barrier:
    """In two halves, so that a rank can work between saying that it is there and waiting for the rest."""

    def __init__(self, ops: "CpuBackend", peers: Peers) -> None:
        self._ops, self._rank = ops, peers.index
        self._marks = peers.share_tensor(peers.size + 1, 8, torch.int64)

    def arrive(self) -> None:
        self._ops.call("arrive", self._marks, self._rank)

    def wait(self) -> None:
        self._ops.call("await", self._marks, self._rank, all_peers.COLLECTIVE_SECONDS)


class SharedCollective:
    by_torch = False

    def __init__(self, ops: "CpuBackend", peers: Peers, rows: int, width: int, logits: tuple[int, int]) -> None:
        self._ops, self._peers = ops, peers
        self._partials = peers.share_tensor(peers.size * rows, width, torch.float32)
        self._logits = peers.share_tensor(*logits, torch.float32)
        self._written, self._read = _Barrier(ops, peers), _Barrier(ops, peers)

    def sum_into(self, hidden: Tensor, partial: Tensor, rounded: bool = False) -> None:
        """Sums in float32 even if it may round, as CPUs do across hosts, so that placement changes no bit."""
        self._post(partial, self._partials.chunk(self._peers.size)[self._peers.index])
        self._ops.add(hidden, self._partials, self._peers.size)
        self._read.arrive()

    def join_columns(self, part: Tensor, widths: list[int]) -> Tensor:
        self._post(part, self._logits.split(widths, 1)[self._peers.index])
        joined = part if self._peers.index else self._ops.leading(self._logits, part)
        self._read.arrive()
        return joined

    def _post(self, own: Tensor, place: Tensor) -> None:
        self._read.wait()
        self._ops.copy(own, place)
        self._written.arrive()
        self._written.wait()


class SharedDispatcher:
    """An all-to-all with no messages. Each rank posts its tokens, reads from all the posts those that are
    for its experts, and writes the results straight to where their owners look for them."""

    by_torch = False

    def __init__(self, ops: "CpuBackend", peers: Peers, traffic: Traffic) -> None:
        self._ops, rows = ops, peers.size * traffic.rows
        self._own = slice(peers.index * traffic.rows, (peers.index + 1) * traffic.rows)
        self._x = peers.share_tensor(rows, ops.padded(traffic.width), ops.activation_dtype)[:, : traffic.width]
        self._slots = peers.share_tensor(rows, traffic.top_k, torch.int32)
        self._adapters = peers.share_tensor(rows, 1, torch.int32)
        self._results = peers.share_tensor(rows, traffic.top_k * traffic.width, ops.activation_dtype)
        self._posted, self._computed = _Barrier(ops, peers), _Barrier(ops, peers)

    def trip(self, tokens: Tokens, compute: Compute) -> Trip:
        self._ops.copy(tokens.x, self._x[self._own])
        self._ops.call("post_slots", tokens.slots, self._slots[self._own])
        if tokens.adapters is not None:
            self._ops.copy(tokens.adapters[:, None], self._adapters[self._own])
        self._posted.arrive()
        yield None
        self._posted.wait()
        compute(self._x, self._slots, self._results, None if tokens.adapters is None else self._adapters[:, 0])
        self._computed.arrive()
        yield None
        self._computed.wait()
        yield self._ops.combine(self._results[self._own], tokens.slots, tokens.weights)
