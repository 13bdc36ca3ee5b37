"""The LoRA update B·A·x in plain torch."""

from collections.abc import Callable

import torch
from torch import Tensor

from shoal.kernels.interface.lora import LoraBatch
from shoal.kernels.interface.shapes import PAD_MULTIPLE


def lora_expand(
    updates: LoraBatch, shrink: Callable[[Tensor, Tensor], Tensor], slots: Tensor, expert: int = 0
) -> Tensor:
    """Returns B·A·x as float32 [tokens, sum of the parts' widths], for tokens with the LoRA `slots` [tokens].

    `shrink(mask, a)` must return A·x [masked tokens, rank] for a boolean mask of the tokens and `a` [rank, inputs].
    """
    parts = [torch.zeros(len(slots), width, device=slots.device) for width in updates.widths]
    padded_inputs = updates.kernel_sizes[0]
    for slot in slots.unique().tolist():
        block = updates.blocks[slot] if slot >= 0 else None
        if block is None:
            continue
        mask = slots == slot
        for part, (start, rank) in zip(parts, updates.table[slot].view(-1, 2).tolist(), strict=False):
            if not rank:
                continue
            outputs = part.shape[1]
            padded_outputs = -(-outputs // PAD_MULTIPLE) * PAD_MULTIPLE
            size = rank * (padded_inputs + padded_outputs)
            a, b = block[start + expert * size :][:size].float().tensor_split([rank * padded_inputs])
            a = a.view(rank, padded_inputs)[:, : updates.inputs]
            b = b.view(-1, rank)[:outputs]
            part[mask] = shrink(mask, a) @ b.T
    return torch.cat(parts, 1)


def lora_delta(updates: LoraBatch, x: Tensor, slots: Tensor, expert: int = 0) -> Tensor:
    """Returns B·A·x for each row of `x` [tokens, inputs]. A·x is an activation, so it is rounded to x's dtype."""

    def shrink(mask: Tensor, a: Tensor) -> Tensor:
        return (x[mask].float() @ a.T).to(x.dtype).float()

    return lora_expand(updates, shrink, slots, expert)
