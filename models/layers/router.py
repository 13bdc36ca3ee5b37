"""The router of a mixture-of-experts (MoE) layer, which chooses each token's experts and weighs them."""

from typing import NamedTuple

from torch import Tensor, nn

from shoal.models.layers.context import LayerContext
from shoal.models.layers.linear import Linear
from shoal.models.layers.loadable import VectorWeight
from shoal.models.loading.checkpoint import WeightSlice
from shoal.models.spec import MoESpec


class ExpertChoice(NamedTuple):
    """Each token's experts, as `Backend.route` returns them."""

    ids: Tensor  # int32 [tokens, top_k]
    weights: Tensor  # float32 [tokens, top_k]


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
        self.projection = Linear(ctx, hidden_slice, parts, bias=spec.interleaved, role="exact")
        self.correction_bias = None
        if spec.correction_bias:
            self.correction_bias = VectorWeight(ctx.backend, f"{layer}.{spec.correction_bias}", all_experts)

    def forward(self, x: Tensor, lora_slots: Tensor | None) -> ExpertChoice:
        """Returns the experts for the activation `x`, [tokens, hidden_size]."""
        bias = self.correction_bias.weight if self.correction_bias else None
        return ExpertChoice(*self.backend.route(self.projection(x, lora_slots), bias, self.routing))
