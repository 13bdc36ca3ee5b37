"""The indexer that chooses whole pools of consecutive keys, in plain torch. `rows` is its cache, [slots, 2 * size]."""

import itertools

import torch
from torch import Tensor

from shoal.kernels.batch import Batch
from shoal.kernels.interface.latent_attention import ChosenKeys


def pool_keys(k: Tensor, gates: Tensor, bias: Tensor, rows: Tensor, batch: Batch[Tensor]) -> None:
    """Implements `Backend.pool_keys`."""
    pool_size, size = bias.shape
    is_new = batch.slots >= 0
    slots = batch.slots[is_new]
    rows[slots] = torch.cat([k, gates], 1)[is_new].to(rows.dtype)
    last_slots = slots[slots % pool_size == pool_size - 1]
    keys, logits = rows.unflatten(0, (-1, pool_size))[last_slots // pool_size].float().chunk(2, dim=2)
    rows[last_slots, :size] = ((logits + bias).softmax(1) * keys).sum(1).to(rows.dtype)


def choose_pools(
    q: Tensor, weights: Tensor, top: int, pool_size: int, rows: Tensor, page_size: int, batch: Batch[Tensor]
) -> ChosenKeys:
    """Implements `Backend.choose_pools`."""
    size = rows.shape[1] // 2
    chosen = torch.full((len(q), top + pool_size - 1), -1, dtype=torch.int32, device=q.device)
    offsets = torch.arange(page_size, device=q.device)
    for sequence, (first, stop) in enumerate(itertools.pairwise(batch.query_starts.tolist())):
        table = batch.pages[batch.page_starts[sequence] : batch.page_starts[sequence + 1]]
        slots = (table[:, None] * page_size + offsets).flatten()
        for token in range(first, stop):
            visible = slots[: batch.positions[token] + 1]
            whole, tail = visible.tensor_split([len(visible) // pool_size * pool_size])
            pools = whole.view(-1, pool_size)
            products = q[token].view(-1, size).float() @ rows[pools[:, -1], :size].float().T
            best = (weights[token] @ products.relu()).argsort(descending=True, stable=True)[: top // pool_size]
            picked = torch.cat([pools[best.sort().values].flatten(), tail])
            chosen[token, : len(picked)] = picked
    return ChosenKeys(chosen, (chosen >= 0).sum(1, dtype=torch.int32) - 1)
