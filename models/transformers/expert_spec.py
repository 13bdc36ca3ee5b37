"""Finds the routed experts of a transformers-backend model by the names and shapes of its tensors."""

import re
from collections.abc import Mapping
from dataclasses import replace

from shoal.kernels.interface.shapes import PAD_MULTIPLE, Routing
from shoal.models.loading.headers import TensorHeader
from shoal.models.spec import DecoderSpec, HFConfig, MLPNames, MoESpec

EXPERT_KERNEL_LIMITS = (
    f"the expert kernels take gated SiLU experts of one size, without biases, in widths that {PAD_MULTIPLE} divides"
)

_MAX_EXPERTS = 1024
_TOP_K_KEYS = ("num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts", "num_experts_per_token")
_EXPERTS_MODULE = re.compile(r"(?P<prefix>(\w+\.)*?)layers\.(?P<layer>\d+)\.(?P<module>(\w+\.)*?experts)\.")
_STACKS = ("gate_up_proj", "gate_up_proj", "down_proj")
# The gate, up and down matrices within the experts' module, in each way that checkpoints store them.
_STORED_NAMES = (("{}.gate_proj", "{}.up_proj", "{}.down_proj"), ("{}.w1", "{}.w3", "{}.w2"), _STACKS)


def with_experts(spec: DecoderSpec, config: HFConfig, headers: Mapping[str, TensorHeader]) -> DecoderSpec:
    """Returns the spec with its MoE layers, or unchanged if the model has no experts that the expert kernels take.

    transformers' code does the routing, so of the `Routing` only `top_k` holds. Each rank confirms the rest against
    transformers' modules, in `find_expert_modules`.
    """
    found = [match for match in map(_EXPERTS_MODULE.match, headers) if match]
    found = [match for match in found if spec.embedding_name.startswith(match["prefix"])]
    found = [match for match in found if int(match["layer"]) < len(spec.layers)]  # later ones predict further tokens
    top_k = next((config[key] for key in _TOP_K_KEYS if config.get(key)), None)
    if not found or type(top_k) is not int or config.get("hidden_act", "silu") not in ("silu", "swish"):
        return spec
    prefix = found[0]["prefix"]
    indices = {int(match["layer"]) for match in found}
    described = {
        _describe_layer(headers, f"{prefix}layers.{index}.", found[0]["module"], spec.hidden_size, top_k)
        for index in indices
    }
    moe = described.pop()
    if described or not moe:
        return spec
    layers = tuple(replace(layer, is_moe=index in indices) for index, layer in enumerate(spec.layers))
    names = replace(spec.names, embedding=spec.names.embedding.removeprefix(prefix))
    return replace(spec, moe=moe, layers=layers, prefix=prefix, names=names)


def expert_tensor_names(moe: MoESpec, layer: str, expert: int) -> list[str]:
    """Returns the names of the tensors that hold one expert's gate, up and down matrices, in the layer of that name."""
    suffix = "" if moe.omits_weight_suffix else ".weight"
    return [f"{layer}.{name.format(expert)}{suffix}" for name in moe.names.by_part.values()]


def _describe_layer(
    headers: Mapping[str, TensorHeader], layer: str, module: str, hidden_size: int, top_k: int
) -> MoESpec | None:
    """Returns the experts in `module` of the layer whose names begin with `layer`, if the kernels take them."""
    shapes = {name.removeprefix(layer): header.shape for name, header in headers.items() if name.startswith(layer)}
    for stored in _STORED_NAMES:
        names = MLPNames.with_prefix(module, *stored)
        is_stacked = stored == _STACKS
        down_shape = shapes.get(names.down if is_stacked else f"{names.down.format(0)}.weight", ())
        if len(down_shape) != (3 if is_stacked else 2):
            continue
        num_experts = down_shape[0]
        if not is_stacked:
            num_experts = sum(f"{names.down.format(expert)}.weight" in shapes for expert in range(len(shapes)))
        width, intermediate_size = down_shape[-2:]
        routers = [name for name, shape in shapes.items() if shape == (num_experts, hidden_size)]
        routers = [name for name in routers if re.search(r"\b(gate|router)\b.*\.weight$", name)]
        fits = width == hidden_size and not (width % PAD_MULTIPLE or intermediate_size % PAD_MULTIPLE)
        if fits and routers and top_k <= num_experts <= _MAX_EXPERTS:
            router = min(routers).removesuffix(".weight")
            return MoESpec(
                num_experts, intermediate_size, Routing(top_k), router, names, omits_weight_suffix=is_stacked
            )
    return None
