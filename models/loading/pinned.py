"""Passes weights to a GPU through pinned buffers, which it reads at the full speed of its bus. Not yet run on a GPU.

torch reuses a buffer once its copy is done, so the next weight is read while the last one travels.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_MAX_PINNED_BYTES = 1 << 30  # larger tensors, which are only embedding tables, would lock too much of the host


def join_for(device: torch.device, pieces: Sequence[Tensor]) -> Tensor:
    """Returns the pieces joined along their first dimension, in a pinned buffer if they are on their way to a GPU."""
    should_pin = _should_pin(device, pieces)
    if len(pieces) == 1 and not should_pin:
        return pieces[0]
    if pieces[0].device.type != "cpu":
        return torch.cat(tuple(pieces))
    shape = (sum(map(len, pieces)), *pieces[0].shape[1:])
    dtype = functools.reduce(torch.promote_types, (piece.dtype for piece in pieces))
    if should_pin:
        joined = torch.empty(shape, dtype=dtype, pin_memory=True)
    else:  # numpy asks for huge pages, which take far fewer faults to fill
        joined = torch.from_numpy(np.empty(shape, f"<i{dtype.itemsize}")).view(dtype)
    return torch.cat(tuple(pieces), out=joined)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Returns a host tensor on `device`. A GPU is not waited for."""
    if not _should_pin(device, [tensor]):
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)


def release_buffers(device: torch.device) -> None:
    """Gives the pinned buffers that torch has kept back to the host."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch._C._host_emptyCache()  # torch 2.11 has no public name for it


def _should_pin(device: torch.device, tensors: Sequence[Tensor]) -> bool:
    on_host = all(tensor.device.type == "cpu" for tensor in tensors)
    return device.type == "cuda" and on_host and sum(tensor.nbytes for tensor in tensors) <= _MAX_PINNED_BYTES
