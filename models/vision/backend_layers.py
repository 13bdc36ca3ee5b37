"""A tower's products and attention on a backend's kernels, whose bits depend on neither the host nor its threads."""

import math
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from shoal.kernels.backend import Backend
from shoal.kernels.batch import empty_batch
from shoal.kernels.interface.shapes import PAD_MULTIPLE, Heads
from shoal.models.transformers.attention import attend_paged

TOWER_ATTENTION_IMPLEMENTATION = "shoal_tower"

LinearOrConv = nn.Linear | nn.Conv2d | nn.Conv3d


class TowerLinear(nn.Module):
    """In place of a linear layer, or of a convolution over patches that do not overlap."""

    def __init__(self, ops: Backend, plain: LinearOrConv) -> None:
        super().__init__()
        self._ops, (outputs, *self._patch) = ops, plain.weight.shape
        self._padding = (0, -math.prod(self._patch) % PAD_MULTIPLE)
        self._matrix = ops.new_matrix(outputs, math.prod(self._patch) + self._padding[1], bias=plain.bias is not None)
        self.weight = torch.empty(0)  # which towers ask for its dtype

    def fill(self, ops: Backend, weight: Tensor, bias: Tensor | None) -> None:
        """Through the caller's backend, since its own may be at work on another thread."""
        ops.fill(self._matrix, functional.pad(weight.flatten(1), self._padding), bias)

    def forward(self, x: Tensor) -> Tensor:
        if len(self._patch) == 3:  # a picture, where a Conv3d is given one patch at a time
            size = self._patch[1]
            products = self._multiply(functional.unfold(x, size, stride=size).mT).mT
            return products.view(*products.shape[:2], x.shape[2] // size, -1)
        return self._multiply(x.flatten(-len(self._patch)))

    def _multiply(self, x: Tensor) -> Tensor:
        rows = functional.pad(x.flatten(0, -2), self._padding) if self._padding[1] else x.flatten(0, -2)
        return self._ops.linear(self._ops.activation(rows), self._matrix).contiguous().view(*x.shape[:-1], -1)


def replace_linear_layers(tower: nn.Module, ops: Backend) -> None:
    for parent in list(tower.modules()):
        vars(parent)["kernels"] = ops
        for name, child in parent.named_children():
            if isinstance(child, LinearOrConv):
                setattr(parent, name, TowerLinear(ops, child))


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, **options: Any) -> Any:
    """Every row sees every other."""
    ops, (_, count, rows, size), host = module.kernels, query.shape, empty_batch()
    heads = Heads(count, key.shape[1], size + -size % PAD_MULTIPLE, own_scale=options["scaling"], causal=False)
    host.positions.extend(range(rows))
    host.pages.extend(range(math.ceil(rows / ops.page_size)))
    host.slots.extend(range(rows))
    host.query_starts.append(rows)
    host.page_starts.append(len(host.pages))
    batch = host.map(lambda values: torch.tensor(values, dtype=torch.int32))
    return attend_paged(ops, heads, ops.new_cache(len(host.pages), heads), batch, (query, key, value), None), None


transformers.AttentionInterface.register(TOWER_ATTENTION_IMPLEMENTATION, _attend)
