"""Which experts a token goes to, and which copy of each."""

import torch
from torch import Tensor
from torch.nn import functional

from shoal.kernels.interface.shapes import Routing


def route(logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    scores = logits.sigmoid() if routing.sigmoid else logits.softmax(1)
    merits = (scores if bias is None else scores + bias).nan_to_num(-1e37)
    if routing.groups > 1:
        grouped = merits.unflatten(1, (routing.groups, -1))
        best = _best(grouped.topk(1 if routing.best_alone else 2).values.sum(2), routing.top_groups)
        kept = functional.one_hot(best, routing.groups).any(1)
        merits = grouped.masked_fill(~kept[:, :, None], -torch.inf).flatten(1)
    ids = _best(merits, routing.top_k)
    weights = scores.gather(1, ids)
    if routing.normalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return ids.int(), weights * routing.scale


def _best(values: Tensor, count: int) -> Tensor:
    return values.sort(descending=True, stable=True).indices[:, :count]


def place(ids: Tensor, real: Tensor, copies: Tensor, counts: Tensor, share: tuple[int, int]) -> Tensor:
    rows = torch.arange(len(ids), device=ids.device)[:, None]
    own = ((rows < real[0]) & (rows % share[1] == share[0])).expand_as(ids)
    chosen = functional.one_hot(ids.flatten().long(), len(counts)) * own.reshape(-1, 1)
    turns = (counts + chosen.cumsum(0) - 1).gather(1, ids.reshape(-1, 1).long()).view_as(ids)
    counts += chosen.sum(0)
    return torch.where(own, copies[ids, 1 + turns % copies[ids, 0]], -1)
