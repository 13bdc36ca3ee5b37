"""The names that a trainer may give a model's tensors: the checkpoint's, and those that transformers uses in memory."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.models.config import ModelConfig
from shoal.models.spec import MoESpec

LM_HEAD_WEIGHT = "lm_head.weight"

# The tensors that transformers holds under another name than the checkpoint's, or joins from several. Each ending of a
# name in memory has the endings of its stored parts, in order. {} stands for the numbers from 0 up.
_IN_MEMORY_NAMES = {
    # Kimi delta attention
    ".conv1d.weight": (".q_conv1d.weight", ".k_conv1d.weight", ".v_conv1d.weight"),
    # MiniMax M2
    ".mlp.e_score_correction_bias": (".block_sparse_moe.e_score_correction_bias",),
    # MiniMax M3
    "mlp.gate_up_proj.weight": ("mlp.gate_proj.weight", "mlp.up_proj.weight"),
    "shared_experts.gate_up_proj.weight": ("shared_experts.gate_proj.weight", "shared_experts.up_proj.weight"),
    # Qwen 4's n-gram embedding
    ".weight": (".shard_{}.weight",),
}
_MOE_MODULES = ("mlp", "block_sparse_moe")  # what transformers' versions and families call a layer's MoE


@dataclass(frozen=True)
class WeightTarget:
    """What a tensor that a trainer sends must look like, and which of the checkpoint's tensors it replaces."""

    shape: tuple[int, ...]
    parts: tuple[str, ...]  # the checkpoint's tensors that it is made of, end to end
    rows: tuple[int, ...] = ()  # if set, it is only these rows of its one part
    is_transposed: bool = False  # it is a stack [experts, inputs, outputs], and its parts are [outputs, inputs]

    def join(self, parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
        """Returns the tensor as a trainer has it, given the contents of the checkpoint's `parts`."""
        if self.rows:
            return parts[0][list(self.rows)]
        flat = np.concatenate([part.ravel() for part in parts]) if len(parts) > 1 else parts[0]
        if not self.is_transposed:
            return flat.reshape(self.shape)
        num_experts, inputs, outputs = self.shape
        return flat.reshape(num_experts, outputs, inputs).swapaxes(1, 2)


def list_weight_targets(model_config: ModelConfig) -> dict[str, WeightTarget]:
    """Returns the target of every name under which a weight update or an adapter may refer to a tensor."""
    targets = _under_stored_prefixes(model_config)
    for stored, alias in model_config.spec.names.prefix_aliases:
        targets = {
            alias + name.removeprefix(stored): target for name, target in targets.items() if name.startswith(stored)
        } | targets
    return targets


def _under_stored_prefixes(model_config: ModelConfig) -> dict[str, WeightTarget]:
    """Returns the checkpoint's own names, with those of a tied head and those that transformers has in memory."""
    spec = model_config.spec
    targets = {name: WeightTarget(header.shape, (name,)) for name, header in model_config.headers.items()}
    if spec.has_tied_embeddings and spec.embedding_name in targets:
        targets[LM_HEAD_WEIGHT] = targets[spec.embedding_name]
    targets = _in_memory_targets(targets) | targets
    for rows in spec.vision.fused_rows if spec.vision else ():
        shape = (len(rows.span), *targets[rows.fused_name].shape[1:])
        targets[rows.name] = WeightTarget(shape, (rows.fused_name,), tuple(rows.indices()))
    moe = spec.moe
    if not moe or moe.omits_weight_suffix:  # such stacks are stored as transformers holds them
        return targets
    for layer in map(spec.layer_name, spec.moe_layers):
        targets |= _expert_stack_targets(layer, moe, spec.expert_width)
        if moe.names.gate:
            for module, router in itertools.product(_MOE_MODULES, ("gate", "router")):
                targets[f"{layer}.{module}.{router}.weight"] = targets[f"{layer}.{moe.router}.weight"]
    return targets


def _in_memory_targets(stored: dict[str, WeightTarget]) -> dict[str, WeightTarget]:
    """Returns a target for each tensor of `_IN_MEMORY_NAMES` whose parts the checkpoint has."""
    targets = {}
    for ending, part_endings in _IN_MEMORY_NAMES.items():
        first = part_endings[0].format(0)
        for stem in (name.removesuffix(first) for name in stored if name.endswith(first)):
            parts = tuple(stem + part_ending for part_ending in part_endings)
            if "{}" in parts[0]:
                parts = tuple(itertools.takewhile(stored.__contains__, map(parts[0].format, itertools.count())))
            if all(part in stored for part in parts):
                num_rows = sum(stored[part].shape[0] for part in parts)
                targets[stem + ending] = WeightTarget((num_rows, *stored[parts[0]].shape[1:]), parts)
    return targets


def _expert_stack_targets(layer: str, moe: MoESpec, width: int) -> dict[str, WeightTarget]:
    """Returns the two stacks in which transformers holds one layer's routed experts, whose inputs have that `width`."""
    names = moe.names

    def stack(inputs: int, outputs: int, *matrices: str) -> WeightTarget:
        parts = (f"{layer}.{matrix.format(expert)}.weight" for expert in range(moe.num_experts) for matrix in matrices)
        shape = (inputs, outputs) if moe.transposed_in_memory else (outputs, inputs)
        unique_parts = tuple(dict.fromkeys(parts))
        return WeightTarget((moe.num_experts, *shape), unique_parts, is_transposed=moe.transposed_in_memory)

    down = stack(moe.intermediate_size, width, names.down)
    if not names.gate:  # transformers names these stacks as it does one expert's matrices
        up = stack(width, moe.intermediate_size, names.up)
        return {f"{layer}.{names.up.replace('.{}', '')}": up, f"{layer}.{names.down.replace('.{}', '')}": down}
    gate_up = stack(width, 2 * moe.intermediate_size, names.gate, names.up)
    modules = [f"{module}.experts" for module in _MOE_MODULES]
    if "{}" in names.gate:
        modules.append(names.gate.partition(".{}")[0])
    stacks = {"gate_up_proj": gate_up, "down_proj": down}
    return {f"{layer}.{module}.{name}": target for module in modules for name, target in stacks.items()}
