"""The collectives with which tensor-parallel ranks sum their partial results and gather their logits.

A sum in rank order has one formula, whatever path it takes. Each rank rounds its partial to the *transfer dtype*. The
partials are added in float32 from the first rank to the last, and the total is rounded to the transfer dtype too.
On CUDA, a 16-bit model's layer outputs are transferred in the model's dtype. Embeddings, sums of squares, float32
models, CPUs and plug-ins use float32.

For n ranks and a partial of b bytes, there are three paths, which all give the same bits:

- An all-gather of the partials, in which a rank receives (n - 1) b bytes. It is used for two ranks, and for float32
  sums of up to 32,768 numbers.
- Otherwise, an all-to-all of slices and then an all-gather of their totals, in which a rank receives 2 (n - 1) b / n
  bytes, as in a ring all-reduce. With four ranks, 16-bit slices move a quarter of the bytes of gathering float32.
- On CUDA, symmetric memory, in which each rank reads every partial in place: (n - 1) b bytes. It is preferred on one
  host with an NVSwitch, for up to 8 MiB (a limit that is not tuned). At start-up the ranks compare its sums with
  NCCL's. They all use NCCL, and the first logs why, if a bit differs, ranks share a GPU, torch finds no multicast
  support (as on an A100, or over PCIe), or a rank cannot map the others' memory. See `cuda/distributed/`.

A backend that is not batch-invariant, as with `--no-deterministic`, uses a plain all-reduce in place of the first two.
"""

import math
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch import distributed as dist

from shoal.kernels.distributed.peers import RankPeers
from shoal.kernels.interface.device import DeviceOps

_SLICE_ALIGNMENT = 16  # in numbers, so that a kernel can read every slice with vector loads
_MAX_SMALL_SUM_NUMEL = 1 << 15  # a float32 sum up to this size takes one exchange, since latency outweighs its bytes


class Collective(Protocol):
    """The communication between the ranks of one tensor-parallel group."""

    uses_torch_ops: bool  # it makes torch calls, so only a backend that `captures_torch` can capture it

    def all_reduce_add(self, hidden: Tensor, partial: Tensor, rounded: bool = False) -> None:
        """Adds the sum of every rank's `partial` to `hidden`, in rank order if the backend is invariant.

        Both are float32 [tokens, features]. `rounded` allows a transfer in the model's dtype, as for a layer's output.
        """

    def gather_columns(self, part: Tensor, widths: list[int]) -> Tensor:
        """Returns every rank's `part` [tokens, widths[rank]] side by side. Only the first rank's result is valid."""


class SumPartsFn(Protocol):
    """The local arithmetic of a sum in rank order, which a backend may replace with a kernel."""

    def __call__(self, parts: Sequence[Tensor], out: Tensor, add: bool) -> None:
        """Sums flat tensors in order and in float32, and rounds the total to their dtype.

        The total is written to `out`. With `add`, it is multiplied by that dtype's `transfer_scale` and added to `out`.
        """


def transfer_scale(dtype: torch.dtype) -> float:
    """Returns the power of two by which numbers are divided before they are transferred in this dtype.

    The residual stream is float32, so a layer's output may pass 65,504 even in a float16 model. In units of 16 it can
    reach a million, and the smallest step is still below a millionth.
    """
    return 16.0 if dtype == torch.float16 else 1.0


def encode_partial(partial: Tensor, out: Tensor) -> None:
    """Scales a partial for transfer, and writes it to the flat tensor `out`, which has the transfer dtype."""
    torch.mul(partial, 1 / transfer_scale(out.dtype), out=out.view(partial.shape))


def sum_parts(parts: Sequence[Tensor], out: Tensor, add: bool) -> None:
    """Implements `SumPartsFn` in plain torch."""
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
    """A `Collective` over torch.distributed. It has fixed shapes and never reads the device, so it suits graphs."""

    uses_torch_ops = True

    def __init__(
        self,
        backend: DeviceOps,
        peers: RankPeers,
        rounded_dtype: torch.dtype = torch.float32,
        sum_fn: SumPartsFn = sum_parts,
    ) -> None:
        """Rounded sums are transferred in `rounded_dtype`. It affects bits, so it must follow from `numerics`."""
        self._backend = backend
        self._peers = peers
        self._rounded_dtype = rounded_dtype
        self._sum_parts = sum_fn

    def all_reduce_add(self, hidden: Tensor, partial: Tensor, rounded: bool = False) -> None:
        if not len(hidden):
            return
        dtype = self._rounded_dtype if rounded else torch.float32
        if self._backend.invariant:
            self.sum_in_rank_order(hidden, partial, dtype)
            return
        # A ring adds in an order that depends on where a number lies in the buffer.
        total = partial.new_empty(partial.numel(), dtype=dtype)
        encode_partial(partial, total)
        dist.all_reduce(total, group=self._peers.group)
        self._sum_parts([total], hidden, add=True)

    def sum_in_rank_order(self, hidden: Tensor, partial: Tensor, dtype: torch.dtype) -> None:
        """Adds the sum to `hidden` by the module's formula, with `dtype` as the transfer dtype."""
        # Between two ranks, whole partials are no more bytes than slices and their totals.
        if self._peers.world_size == 2 or (dtype == torch.float32 and partial.numel() <= _MAX_SMALL_SUM_NUMEL):
            self._sum_whole(hidden, partial, dtype)
        else:
            self._sum_slices(hidden, partial, dtype)

    def gather_columns(self, part: Tensor, widths: list[int]) -> Tensor:
        rows = len(part)
        if not rows:
            return part.new_empty(0, sum(widths))
        is_first_rank = self._peers.rank_in_group == 0
        send_sizes = [part.numel()] + [0] * (self._peers.world_size - 1)
        receive_sizes = [rows * width if is_first_rank else 0 for width in widths]
        received = part.new_empty(sum(receive_sizes))
        dist.all_to_all_single(received, part.contiguous().view(-1), receive_sizes, send_sizes, self._peers.group)
        if not is_first_rank:
            return part
        parts = [flat.view(rows, width) for flat, width in zip(received.split(receive_sizes), widths, strict=True)]
        return torch.cat(parts, 1)

    def _sum_whole(self, hidden: Tensor, partial: Tensor, dtype: torch.dtype) -> None:
        """Sums whole partials: every rank gathers all of them, and adds them itself."""
        local = partial.new_empty(partial.numel(), dtype=dtype)
        encode_partial(partial, local)
        gathered = local.new_empty(self._peers.world_size * len(local))
        self._peers.all_gather(gathered, local)
        self._sum_parts(gathered.chunk(self._peers.world_size), hidden, add=True)

    def _sum_slices(self, hidden: Tensor, partial: Tensor, dtype: torch.dtype) -> None:
        """Sums by slices: each rank sums one slice of all the partials, and every rank gathers the totals."""
        world_size = self._peers.world_size
        count = partial.numel()
        length = math.ceil(count / (world_size * _SLICE_ALIGNMENT)) * _SLICE_ALIGNMENT
        slices = partial.new_empty(world_size * length, dtype=dtype)
        encode_partial(partial, slices[:count])
        slices[count:].zero_()
        received = torch.empty_like(slices)
        dist.all_to_all_single(received, slices, group=self._peers.group)

        local_total = slices.new_empty(length)
        self._sum_parts(received.chunk(world_size), local_total, add=False)
        totals = torch.empty_like(slices)
        self._peers.all_gather(totals, local_total)
        self._sum_parts([totals[:count]], hidden, add=True)
