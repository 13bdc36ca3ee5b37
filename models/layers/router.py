"""The router of a mixture-of-experts (MoE) layer, which chooses each token's experts and weighs them."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from shoal.models.layers.context import LayerContext
from shoal.models.layers.linear import Linear
from shoal.models.layers.loadable import VectorWeight
from shoal.models.loading.checkpoint import Checkpoint, WeightSlice
from shoal.models.spec import MoESpec


class ExpertChoice(NamedTuple):
    """Each token's experts, as `Backend.route` returns them."""

    ids: Tensor  # int32 [tokens, top_k]
    weights: Tensor  # float32 [tokens, top_k]


class _RoundingRemainder(Linear):
    """What rounding to the backend's dtype takes from a float32 matrix.

    With the rounded matrix, it keeps at least 16 bits of each weight, and needs only the ordinary matrix product.
    """

    def load(self, checkpoint: Checkpoint) -> None:
        backend = self.ctx.backend
        ((name, slices),) = self.planned_reads()
        weight = checkpoint.read(name, *slices).float()
        backend.fill(self.matrix, weight - weight.to(backend.dtype).float())


class TopKRouter(nn.Module):
    """Scores the experts with one matrix, and takes the best by the spec's `Routing`. Every rank has all of it."""

    def __init__(self, ctx: LayerContext, layer: str, spec: MoESpec) -> None:
        """`layer` is the prefix of the layer's tensor names."""
        super().__init__()
        self.backend = ctx.backend
        self.routing = spec.routing
        hidden_slice = WeightSlice.full(ctx.shard.spec.hidden_size)
        all_experts = WeightSlice.full(spec.num_experts)
        parts = [(f"{layer}.{spec.router}", all_experts)]
        self.projection = Linear(ctx, hidden_slice, parts, bias=spec.has_biases, role="exact")
        self.remainder = None
        if spec.float32_router and ctx.backend.dtype != torch.float32:
            self.remainder = _RoundingRemainder(ctx, hidden_slice, parts, adapted_as=[], role="exact")
        self.correction_bias = None
        if spec.correction_bias:
            self.correction_bias = VectorWeight(ctx.backend, f"{layer}.{spec.correction_bias}", all_experts)

    def forward(self, x: Tensor, lora_slots: Tensor | None) -> ExpertChoice:
        """Returns the experts for the activation `x`, [tokens, hidden_size]."""
        logits = self.projection(x, lora_slots)
        if self.remainder:
            self.backend.linear_add(x, self.remainder.matrix, logits)
        bias = self.correction_bias.weight if self.correction_bias else None
        return ExpertChoice(*self.backend.route(logits, bias, self.routing))
