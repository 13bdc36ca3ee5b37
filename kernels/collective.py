"""How tensor-parallel ranks put their partial results together."""

from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor
from torch import distributed as dist
from torch.nn import functional

from shoal.kernels.peers import Peers

if TYPE_CHECKING:
    from shoal.kernels.backend import Backend


class Collective(Protocol):
    by_torch: bool  # it makes torch calls, beside the backend's operations

    def sum_into(self, hidden: Tensor, partial: Tensor) -> None:
        """Adds the sum of every rank's `partial` to `hidden`. Where the backend is invariant, in rank order."""

    def join_columns(self, part: Tensor, widths: list[int]) -> Tensor:
        """For the first rank, every rank's `part` side by side. The others get something of no use."""


class TorchCollective:
    by_torch = True

    def __init__(self, ops: "Backend", peers: Peers) -> None:
        self._ops, self._peers = ops, peers

    def sum_into(self, hidden: Tensor, partial: Tensor) -> None:
        if not len(hidden):
            return
        # A ring's order depends on where an element lies in the buffer. Two numbers have only one sum.
        if self._ops.invariant and self._peers.size > 2:
            self._ops.add(hidden, self._gather(partial), self._peers.size)
        else:
            dist.all_reduce(partial := partial.contiguous(), group=self._peers.group)
            self._ops.add(hidden, partial)

    def join_columns(self, part: Tensor, widths: list[int]) -> Tensor:
        if not len(part):
            return part.new_empty(0, sum(widths))
        parts = self._gather(functional.pad(part, (0, max(widths) - part.shape[1]))).split(len(part))
        if self._peers.index:
            return part
        return torch.cat([each[:, :width] for each, width in zip(parts, widths, strict=True)], 1)

    def _gather(self, own: Tensor) -> Tensor:
        gathered = own.new_empty(self._peers.size * len(own), own.shape[1])
        dist.all_gather(list(gathered.split(len(own))), own.contiguous(), group=self._peers.group)
        return gathered
