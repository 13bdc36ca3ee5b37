"""What adapters add to a product."""

from collections.abc import Callable

import torch
from torch import Tensor

from shoal.kernels.interface.lora import LoraBatch
from shoal.kernels.interface.shapes import PAD_MULTIPLE


def lora_expand(
    updates: LoraBatch, narrow: Callable[[Tensor, Tensor], Tensor], slots: Tensor, expert: int = 0
) -> Tensor:
    """float32 [rows, all the widths], for rows with those slots. `narrow` gives A·x for a mask of the rows."""
    parts = [torch.zeros(len(slots), width, device=slots.device) for width in updates.widths]
    inputs = updates.kernel_sizes[0]
    for slot in slots.unique().tolist():
        if slot < 0 or (block := updates.blocks[slot]) is None:
            continue
        for part, (start, rank) in zip(parts, updates.table[slot].view(-1, 2).tolist(), strict=False):
            if rank:
                width = part.shape[1]
                size = rank * (inputs + -(-width // PAD_MULTIPLE) * PAD_MULTIPLE)
                a, b = block[start + expert * size :][:size].float().tensor_split([rank * inputs])
                own = slots == slot
                part[own] = narrow(own, a.view(rank, inputs)[:, : updates.inputs]) @ b.view(-1, rank)[:width].T
    return torch.cat(parts, 1)


def lora_delta(updates: LoraBatch, x: Tensor, slots: Tensor, expert: int = 0) -> Tensor:
    """Gives B·A·x for each row of `x`. A·x is an activation, so it is rounded to the dtype of `x`."""
    return lora_expand(updates, lambda own, a: (x[own].float() @ a.T).to(x.dtype).float(), slots, expert)
