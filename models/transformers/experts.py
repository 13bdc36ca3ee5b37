"""Runs transformers' standard experts modules on the expert kernels, sliced or divided among ranks as native ones are.

transformers' experts interface fixes what such a module computes, from a few attributes that it sets. The router and
any shared expert remain transformers' code.
"""

import functools
from collections.abc import Set
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.integrations.moe import _default_apply_gate

from shoal.models.layers.context import LayerContext
from shoal.models.layers.expert_store import ExpertStore
from shoal.models.layers.moe import MoELayer
from shoal.models.layers.router import ExpertChoice
from shoal.models.loading.checkpoint import Checkpoint
from shoal.models.spec import DecoderSpec
from shoal.models.transformers.expert_spec import expert_tensor_names
from shoal.models.transformers.sources import WeightSources

_STACK_NAMES = ("gate_up_proj", "down_proj")
_STANDARD_ATTRIBUTES = {
    "has_gate": True,
    "is_concatenated": True,
    "is_transposed": False,
    "has_bias": False,
    "has_post_expert_norm": False,
}


def find_expert_modules(empty_model: Any, sources: WeightSources, spec: DecoderSpec) -> list[str]:
    """Returns the name of each MoE layer's experts module, or none if the kernels cannot replace all of them."""
    moe = spec.moe
    if not moe:
        return []
    gate_up_shape = (moe.num_experts, 2 * moe.intermediate_size, spec.hidden_size)
    down_shape = (moe.num_experts, spec.hidden_size, moe.intermediate_size)
    module_names = []
    for index in spec.moe_layers:
        stored = expert_tensor_names(moe, spec.layer_name(index), 0)
        module = sources.weight_of.get(stored[0], "").rpartition(".")[0]
        gate_up, down = (f"{module}.{stack}" for stack in _STACK_NAMES)
        if (
            [sources.weight_of.get(name) for name in stored] != [gate_up, gate_up, down]
            or (sources.shapes[gate_up], sources.shapes[down]) != (gate_up_shape, down_shape)
            or not all(map(sources.is_only_stacked, stored, (0, 1, 0)))
            or not _is_standard(empty_model.get_submodule(module))
        ):
            return []
        module_names.append(module)
    return module_names


def _is_standard(module: Any) -> bool:
    """Returns whether an experts module computes down(silu(gate(x)) * up(x)), and nothing else."""
    return (
        all(vars(module).get(name) == wanted for name, wanted in _STANDARD_ATTRIBUTES.items())
        and type(module)._apply_gate is _default_apply_gate
        and isinstance(getattr(module, "act_fn", None), nn.SiLU | SiLUActivation)
    )


class KernelExperts:
    """One rank's share of the routed experts, which it reads straight from the checkpoint, one expert at a time."""

    def __init__(self, ctx: LayerContext, module_names: list[str], max_tokens: int) -> None:
        spec = ctx.shard.spec
        assert spec.moe
        self.store = ExpertStore(ctx.backend, ctx.shard, ctx.quant_plan)
        self.weight_names = {f"{module}.{stack}" for module in module_names for stack in _STACK_NAMES}
        self._backend = ctx.backend
        self._max_tokens = max_tokens
        self._layers = {
            module: MoELayer(ctx, spec.layer_name(index), spec.moe, self.store, layer, router=nn.Identity())
            for layer, (module, index) in enumerate(zip(module_names, spec.moe_layers, strict=True))
        }

    def plan_reads(self, checkpoint: Checkpoint) -> None:
        """Has the checkpoint read this rank's experts ahead."""
        for layer in self._layers.values():
            checkpoint.plan_reads(layer.planned_reads())

    def load(self, checkpoint: Checkpoint, changed: Set[str]) -> None:
        """Writes the experts of every layer that has a tensor among the `changed`."""
        for layer in self._layers.values():
            if not changed.isdisjoint(layer.tensor_names()):
                layer.load(checkpoint)

    def install(self, model: Any) -> None:
        """Makes the model's experts modules call the kernels, and removes their stacks."""
        for name, layer in self._layers.items():
            module = model.get_submodule(name)
            module.forward = functools.partial(self._forward, layer)
            for stack in _STACK_NAMES:
                module.register_parameter(stack, None)

    def _forward(self, layer: MoELayer, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Returns each token's weighted sum of its experts, as float32 [tokens, hidden_size] on every rank."""
        backend = self._backend
        # The start-up check's plain run is on the host, and may have more tokens than a step.
        with torch._C.DisableTorchFunction():
            x = hidden_states.to(backend.device, torch.float32).contiguous()
            ids = top_k_index.to(backend.device, torch.int32).contiguous()
            weights = top_k_weights.to(backend.device, torch.float32).contiguous()
            total = torch.zeros_like(x)
            for first in range(0, len(x), self._max_tokens):
                rows = slice(first, first + self._max_tokens)
                num_tokens = ids.new_full((1,), len(x[rows]))
                choice = ExpertChoice(ids[rows], weights[rows])
                layer.add_chosen(total[rows], backend.activation(x[rows]), choice, num_tokens, None)
            return total.to(hidden_states.device)
