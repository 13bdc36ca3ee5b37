"""Runs a tower's products and attention on a backend's kernels, whose bits depend on neither host nor threads."""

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
    """Replaces a linear layer, or a convolution over patches that do not overlap."""

    def __init__(self, backend: Backend, layer: LinearOrConv) -> None:
        super().__init__()
        self._backend = backend
        outputs, *self._patch = layer.weight.shape
        self._padding = (0, -math.prod(self._patch) % PAD_MULTIPLE)
        self._matrix = backend.new_matrix(
            outputs, math.prod(self._patch) + self._padding[1], bias=layer.bias is not None
        )
        self.weight = torch.empty(0)  # towers read its dtype

    def fill(self, backend: Backend, weight: Tensor, bias: Tensor | None) -> None:
        """Writes the weights through the caller's backend, since the layer's own may be at work on another thread."""
        backend.fill(self._matrix, functional.pad(weight.flatten(1), self._padding), bias)

    def forward(self, x: Tensor) -> Tensor:
        """Returns what the replaced layer would."""
        if len(self._patch) == 3:  # a Conv2d takes a whole image, whereas a Conv3d takes patches that are cut already
            size = self._patch[1]
            products = self._multiply(functional.unfold(x, size, stride=size).mT).mT
            return products.view(*products.shape[:2], x.shape[2] // size, -1)
        return self._multiply(x.flatten(-len(self._patch)))

    def _multiply(self, x: Tensor) -> Tensor:
        rows = functional.pad(x.flatten(0, -2), self._padding) if self._padding[1] else x.flatten(0, -2)
        return self._backend.linear(self._backend.activation(rows), self._matrix).contiguous().view(*x.shape[:-1], -1)


def replace_linear_layers(tower: nn.Module, backend: Backend) -> None:
    """Replaces a tower's linear and convolutional layers, and gives every module the backend as `kernels`."""
    for parent in list(tower.modules()):
        vars(parent)["kernels"] = backend
        for name, child in parent.named_children():
            if isinstance(child, LinearOrConv):
                setattr(parent, name, TowerLinear(backend, child))


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, **options: Any) -> Any:
    """Computes bidirectional attention over one image's tokens, through a temporary paged cache."""
    backend = module.kernels
    _, num_heads, num_tokens, size = query.shape
    host = empty_batch()
    scale = options["scaling"] or size**-0.5
    heads = Heads(num_heads, key.shape[1], size + -size % PAD_MULTIPLE, own_scale=scale, causal=False)
    host.positions.extend(range(num_tokens))
    host.pages.extend(range(math.ceil(num_tokens / backend.page_size)))
    host.slots.extend(range(num_tokens))
    host.query_starts.append(num_tokens)
    host.page_starts.append(len(host.pages))
    batch = host.map(lambda values: torch.tensor(values, dtype=torch.int32))
    return attend_paged(
        backend, heads, backend.new_cache(len(host.pages), heads), batch, (query, key, value), None
    ), None


transformers.AttentionInterface.register(TOWER_ATTENTION_IMPLEMENTATION, _attend)
