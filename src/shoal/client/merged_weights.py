"""Reads the weights of a PEFT model whose adapter has been merged into them, under the plain model's names."""

import re
from typing import Any

from torch import Tensor, nn

from shoal.models.lora.peft import PEFT_PREFIX


def merged_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """Returns a model's tensors, without what PEFT has added. Raises ValueError if an active adapter is not merged."""
    modules: dict[str, Any] = dict(model.named_modules())
    adapted = {name: module for name, module in modules.items() if hasattr(module, "base_layer")}
    if not adapted:
        return model.state_dict()
    active: set[str] = set()
    for name, layer in adapted.items():
        in_use = set(layer.active_adapters) & _adapter_names(layer)
        if in_use - set(layer.merged_adapters):
            raise ValueError(f"{name} has an adapter that is not merged; call merge_adapter(), or use update_adapter")
        active |= in_use

    own_parts = {part for layer in adapted.values() for part in layer.adapter_layer_names}
    tensors = {}
    replacements = {}  # modules that were trained whole, each of which is saved beside its original
    for key, tensor in model.state_dict().items():
        if not own_parts.isdisjoint(key.split(".")):
            continue
        name = re.sub(r"\.(base_layer|original_module)(?=\.)", "", key.replace(PEFT_PREFIX, "", 1))
        trained = re.search(r"\.modules_to_save\.([^.]+)", name)
        if not trained:
            tensors[name] = tensor
        elif trained[1] in active:
            replacements[name.replace(trained[0], "")] = tensor
    return tensors | replacements


def _adapter_names(layer: Any) -> set[str]:
    """Returns the adapters that have weights in one of PEFT's layers. Each of its own parts is a table by adapter."""
    parts = (part for name, part in layer.named_children() if name in layer.adapter_layer_names)
    return {adapter for part in parts for adapter in part}
