"""The checkpoints and adapters that a soak changes between."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

from shoal.models.loading.hub import download_model
from tests.support.models.adapters import make_peft_model
from tests.support.models.checkpoints import tiny_checkpoint

COUNT = 3


@dataclass
class SoakCheckpoints:
    checkpoints: list[Path]
    adapters: list[Path]
    has_experts: bool


def make_checkpoints(folder, model=None):
    """Writes the checkpoints and adapters, from a real model or else from a small seeded MoE model."""
    transformers.logging.disable_progress_bar()
    checkpoints = [folder / f"weights-{n}" for n in range(COUNT)]
    if model:
        shutil.copytree(download_model(model), checkpoints[0])
        weights = transformers.AutoModelForCausalLM.from_pretrained(checkpoints[0])
    else:
        weights = tiny_checkpoint(checkpoints[0], "granitemoe")
    adapters = [folder / f"adapter-{n}" for n in range(COUNT)]
    for seed, adapter in enumerate(adapters):
        make_peft_model(weights, adapter, seed, 0.01 if model else 0.1, r=4 << seed)
    for checkpoint in checkpoints[1:]:
        with torch.no_grad():
            for weight in weights.parameters():
                weight *= 1 + 0.02 * torch.randn_like(weight)
        shutil.copytree(checkpoints[0], checkpoint, ignore=shutil.ignore_patterns("*.safetensors*"))
        weights.save_pretrained(checkpoint)
    return SoakCheckpoints(checkpoints, adapters, any("experts" in name for name, _ in weights.named_modules()))
