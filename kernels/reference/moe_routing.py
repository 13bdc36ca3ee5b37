"""MoE routing in plain torch: chooses each token's experts, and then one copy of each."""

import torch
from torch import Tensor
from torch.nn import functional

from shoal.kernels.interface.shapes import Routing


def route(logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    """Implements `Backend.route`."""
    scores = _scores(logits, routing)
    choice_scores = (scores if bias is None else scores + bias).nan_to_num(-1e37)
    if routing.groups > 1:
        grouped = choice_scores.unflatten(1, (routing.groups, -1))
        best_groups = _top_indices(grouped.topk(1 if routing.best_alone else 2).values.sum(2), routing.top_groups)
        kept = functional.one_hot(best_groups, routing.groups).any(1)
        choice_scores = grouped.masked_fill(~kept[:, :, None], -torch.inf).flatten(1)
    ids = _top_indices(choice_scores, routing.top_k)
    return ids.int(), weigh_experts(logits, ids, routing)


def weigh_experts(logits: Tensor, ids: Tensor, routing: Routing) -> Tensor:
    """Implements `Backend.weigh_experts`."""
    weights = _scores(logits, routing).gather(1, ids.long())
    if routing.normalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return weights * routing.scale


def _scores(logits: Tensor, routing: Routing) -> Tensor:
    if routing.sqrt_softplus:
        return functional.softplus(logits).sqrt()
    return logits.sigmoid() if routing.sigmoid else logits.softmax(1)


def _top_indices(values: Tensor, count: int) -> Tensor:
    """Returns the indices of the `count` largest values in each row. The lower index wins a tie."""
    return values.sort(descending=True, stable=True).indices[:, :count]


def place(ids: Tensor, real: Tensor, copies: Tensor, counts: Tensor, share: tuple[int, int]) -> Tensor:
    """Implements `Backend.place`."""
    share_index, num_shares = share
    tokens = torch.arange(len(ids), device=ids.device)[:, None]
    is_placed = ((tokens < real[0]) & (tokens % num_shares == share_index)).expand_as(ids)
    chosen = functional.one_hot(ids.flatten().long(), len(counts)) * is_placed.reshape(-1, 1)
    # How many tokens each choice's expert has had before it, which decides the copy that it uses.
    earlier_uses = (counts + chosen.cumsum(0) - 1).gather(1, ids.reshape(-1, 1).long()).view_as(ids)
    counts += chosen.sum(0)
    num_copies = copies[ids, 0]
    return torch.where(is_placed, copies[ids, 1 + earlier_uses % num_copies], -1)
