"""Gemma 4's feed-forward block, in which a dense MLP and the routed experts are two branches with their own norms."""

from dataclasses import replace

from torch import Tensor

from shoal.models.layers.context import LayerContext
from shoal.models.layers.expert_store import ExpertStore
from shoal.models.layers.loadable import VectorWeight
from shoal.models.layers.mlp import GatedMLP, MLPTokens
from shoal.models.layers.moe import MoELayer
from shoal.models.layers.norm import RMSNorm
from shoal.models.loading.checkpoint import WeightSlice
from shoal.models.spec import MoESpec


class BranchedMoELayer(MoELayer):
    """Computes `norm(mlp(norm(h))) + norm(experts(norm(h)))`. The router reads a third norm of `h`.

    The dense MLP is the spec's shared expert. Unlike other MLPs, this takes the residual stream before any norm.
    """

    def __init__(self, ctx: LayerContext, name: str, spec: MoESpec, store: ExpertStore, layer: int) -> None:
        super().__init__(ctx, name, replace(spec, shared_intermediate_size=0), store, layer)
        assert spec.shared_names
        self.dense = GatedMLP(ctx, name, spec.shared_names, spec.shared_intermediate_size)
        self.dense_norm = RMSNorm(ctx, f"{name}.pre_feedforward_layernorm")
        self.dense_norm.quantize_as = self.dense.input_format
        self.post_dense_norm = RMSNorm(ctx, f"{name}.post_feedforward_layernorm_1")
        self.experts_norm = RMSNorm(ctx, f"{name}.pre_feedforward_layernorm_2")
        self.experts_norm.quantize_as = self.input_format
        self.post_experts_norm = RMSNorm(ctx, f"{name}.post_feedforward_layernorm_2")
        router_gain = ctx.shard.spec.hidden_size**-0.5
        self.router_scale = VectorWeight(ctx.backend, f"{name}.router.scale", self.hidden_slice, router_gain)
        all_experts = WeightSlice.full(spec.num_experts)
        self.expert_scales = VectorWeight(ctx.backend, f"{name}.router.per_expert_scale", all_experts)

    def add_to(self, hidden: Tensor, x: Tensor, tokens: MLPTokens) -> None:
        """Adds both branches' results to `hidden`. `x` is the residual stream, float32 [tokens, hidden_size]."""
        backend = self.ctx.backend
        dense = backend.zeros(x)
        self.dense.add_to(dense, self.dense_norm(x), tokens)
        self.post_dense_norm.add_to(hidden, dense)

        choice = self.router(backend.rms_norm(x, self.router_scale.weight, self.experts_norm.eps), tokens.lora_slots)
        backend.scale_by_expert(choice.weights, choice.ids, self.expert_scales.weight)
        routed = backend.zeros(x)
        self.add_chosen(routed, self.experts_norm(x), choice, tokens.num_real, tokens.lora_slots)
        self.post_experts_norm.add_to(hidden, routed)
