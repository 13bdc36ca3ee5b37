"""How tensor-parallel ranks put their partial results together.

A sum in rank order has one formula, whatever path it takes. Each rank rounds its partial to the dtype that travels. The
partials are added in float32 from the first rank to the last, and the total is rounded to that dtype too.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor
from torch import distributed as dist

from shoal.kernels.distributed.peers import RankPeers

if TYPE_CHECKING:
    from shoal.kernels.backend import Backend

_SLICE_ALIGNMENT = 16  # in numbers, so that a kernel can read every slice with vector loads
_FEW_NUMBERS = 1 << 15  # a float32 sum up to this size takes one exchange, since latency outweighs its bytes


class Collective(Protocol):
    uses_torch_ops: bool  # it makes torch calls, beside the backend's operations

    def all_reduce_add(self, hidden: Tensor, partial: Tensor, rounded: bool = False) -> None:
        """Adds the sum of every rank's `partial` to `hidden`, in rank order if the backend is invariant.

        Both are float32. `rounded` allows the numbers to travel in the model's dtype, as a layer's output may.
        """

    def gather_columns(self, part: Tensor, widths: list[int]) -> Tensor:
        """Gives the first rank every rank's `part` side by side. The others get something of no use."""


class SumPartsFn(Protocol):
    def __call__(self, parts: Sequence[Tensor], out: Tensor, add: bool) -> None:
        """Sums flat tensors in order and in float32, and rounds the total to their dtype.

        The total is written to `out`, or with `add` it is multiplied by `unit_of` that dtype and added to `out`.
        """


def transfer_scale(dtype: torch.dtype) -> float:
    """Gives the power of two that numbers are divided by to travel in that dtype.

    The residual stream is float32, so a layer's output may pass 65,504 even in a float16 model. In units of 16 it can
    reach a million, and the smallest step is still below a millionth.
    """
    return 16.0 if dtype == torch.float16 else 1.0


def encode_partial(partial: Tensor, out: Tensor) -> None:
    """Writes a partial to a flat tensor, in the form in which it travels."""
    torch.mul(partial, 1 / transfer_scale(out.dtype), out=out.view(partial.shape))


def sum_parts(parts: Sequence[Tensor], out: Tensor, add: bool) -> None:
    """Implements `SumParts` in plain torch."""
    dtype = parts[0].dtype
    total = parts[0].float()
    for part in parts[1:]:
        total = total + part
    total = total.to(dtype).view(out.shape)
    if add:
        out.add_(total, alpha=transfer_scale(dtype))
    else:
        out.copy_(total)


class TorchCollective:
    """Sums and joins over torch.distributed, with fixed shapes and no read of the device."""

    uses_torch_ops = True

    def __init__(
        self,
        ops: "Backend",
        peers: RankPeers,
        rounded_dtype: torch.dtype = torch.float32,
        summer: SumPartsFn = sum_parts,
    ) -> None:
        """Rounded sums travel in `rounded_dtype`. It decides bits, so it must follow from the backend's numerics."""
        self._ops = ops
        self._peers = peers
        self._rounded_dtype = rounded_dtype
        self._sum_parts = summer

    def all_reduce_add(self, hidden: Tensor, partial: Tensor, rounded: bool = False) -> None:
        if not len(hidden):
            return
        dtype = self._rounded_dtype if rounded else torch.float32
        if self._ops.invariant:
            self.sum_in_rank_order(hidden, partial, dtype)
            return
        # A ring adds in an order that depends on where a number lies in the buffer.
        total = partial.new_empty(partial.numel(), dtype=dtype)
        encode_partial(partial, total)
        dist.all_reduce(total, group=self._peers.group)
        self._sum_parts([total], hidden, add=True)

    def sum_in_rank_order(self, hidden: Tensor, partial: Tensor, dtype: torch.dtype) -> None:
        """Adds the sum to `hidden` by the module's formula, with the numbers travelling in `dtype`."""
        # Between two ranks, whole partials are no more bytes than slices and their totals.
        if self._peers.world_size == 2 or (dtype == torch.float32 and partial.numel() <= _FEW_NUMBERS):
            self._sum_whole(hidden, partial, dtype)
        else:
            self._sum_slices(hidden, partial, dtype)

    def gather_columns(self, part: Tensor, widths: list[int]) -> Tensor:
        rows = len(part)
        if not rows:
            return part.new_empty(0, sum(widths))
        leads = self._peers.rank_in_group == 0
        sent = [part.numel()] + [0] * (self._peers.world_size - 1)
        taken = [rows * width if leads else 0 for width in widths]
        landed = part.new_empty(sum(taken))
        dist.all_to_all_single(landed, part.contiguous().view(-1), taken, sent, self._peers.group)
        if not leads:
            return part
        return torch.cat([each.view(rows, width) for each, width in zip(landed.split(taken), widths, strict=True)], 1)

    def _sum_whole(self, hidden: Tensor, partial: Tensor, dtype: torch.dtype) -> None:
        """Every rank gathers all the partials, and sums them itself."""
        own = partial.new_empty(partial.numel(), dtype=dtype)
        encode_partial(partial, own)
        gathered = own.new_empty(self._peers.world_size * len(own))
        self._peers.all_gather(gathered, own)
        self._sum_parts(gathered.chunk(self._peers.world_size), hidden, add=True)

    def _sum_slices(self, hidden: Tensor, partial: Tensor, dtype: torch.dtype) -> None:
        """Each rank sums one slice of all the partials, and every rank gathers the totals."""
        ranks = self._peers.world_size
        count = partial.numel()
        length = math.ceil(count / (ranks * _SLICE_ALIGNMENT)) * _SLICE_ALIGNMENT
        slices = partial.new_empty(ranks * length, dtype=dtype)
        encode_partial(partial, slices[:count])
        slices[count:].zero_()
        landed = torch.empty_like(slices)
        dist.all_to_all_single(landed, slices, group=self._peers.group)

        own_total = slices.new_empty(length)
        self._sum_parts(landed.chunk(ranks), own_total, add=False)
        totals = torch.empty_like(slices)
        self._peers.all_gather(totals, own_total)
        self._sum_parts([totals[:count]], hidden, add=True)
