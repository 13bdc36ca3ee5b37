"""Seeded LoRA adapters, made without PEFT."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shoal.models.lora.file import write_adapter


def seeded_adapter(model: Any, path: Path, rank: int) -> tuple[str, Any]:
    """Writes an adapter of every matrix but the routers, in the form that a fleet stores.

    Returns the adapter's id, and a copy of transformers' model with the adapter merged into its weights.
    """
    generator = torch.Generator().manual_seed(rank)
    merged = copy.deepcopy(model).requires_grad_(False)
    factors = {}
    for name, weight in _matrices(merged).items():
        *experts, outputs, inputs = weight.shape
        a = torch.randn(*experts, rank, inputs, generator=generator) * weight.std()
        b = torch.randn(*experts, outputs, rank, generator=generator) / (3 * rank**0.5)
        weight += b @ a  # which is about a third of the weight
        factors[f"{name}.A"] = a.numpy()
        factors[f"{name}.B"] = b.numpy()
    return write_adapter(factors, path), merged


def _matrices(model: Any) -> dict[str, Tensor]:
    """Returns views of the weights as [..., outputs, inputs], under their names in an adapter's file."""
    matrices: dict[str, Tensor] = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear):
            matrices[name] = module.weight
        elif isinstance(module, nn.Embedding):
            matrices[name] = module.weight.T
        elif name.endswith(".mlp.experts"):
            layer = name.removesuffix(".mlp.experts")
            gate, up = module.gate_up_proj.chunk(2, dim=1)
            matrices[f"{layer}.experts.gate"] = gate
            matrices[f"{layer}.experts.up"] = up
            matrices[f"{layer}.experts.down"] = module.down_proj
    return matrices
