"""A seeded multi-token head for Qwen 4, in its published layout, with its definition in transformers' layers."""

import copy
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from shoal.ops.seeded.checkpoints import tiny_checkpoint
from shoal.ops.seeded.draft_heads import HeadReference, randomize_weights, unroll_head


def add_qwen4_mtp_head(target: Any, folder: Path) -> HeadReference:
    """Adds a multi-token head to the target's checkpoint."""
    config = target.config
    overrides: dict[str, Any] = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "ple_layer_ids": []}
    decoder = tiny_checkpoint(folder / "layer", config.model_type, seed=2, **overrides).model
    norm_class = type(decoder.hyper_connection_mixer.hc_norm)
    head: Any = nn.Module()
    head.pre_fc_norm_embedding = norm_class(config.hidden_size)
    head.pre_fc_norm_hidden = norm_class(config.hc_count * config.hidden_size)
    head.fc_embedding = nn.Linear(config.hidden_size, config.hidden_size, bias=False)
    head.fc_hidden = copy.deepcopy(head.fc_embedding)
    added = randomize_weights(head).state_dict()
    for name, tensor in load_file(folder / "layer/model.safetensors").items():
        if ".layers." in name or "mixer" in name:
            added[name.removeprefix("model.").removeprefix("language_model.")] = tensor
    path = folder / "model.safetensors"
    save_file(load_file(path) | {f"mtp.{name}": tensor for name, tensor in added.items()}, path, {"format": "pt"})

    # transformers' models neither take streams nor return them, so hooks put them in and take them out.
    streams: dict[str, Tensor] = {}
    decoder.layers[0].register_forward_pre_hook(lambda _, inputs: (streams["entering"],))
    for model in (target.model, decoder):
        model.hyper_connection_mixer.register_forward_pre_hook(lambda _, inputs: streams.update(leaving=inputs[0]))

    def step(features: Tensor, embedded: Tensor) -> tuple[Tensor, Tensor]:
        by_stream = head.pre_fc_norm_hidden(features).unflatten(2, (config.hc_count, -1))
        token = head.fc_embedding(head.pre_fc_norm_embedding(embedded))
        streams["entering"] = torch.flatten(head.fc_hidden(by_stream) + token[:, :, None], 2)
        logits = target.lm_head(decoder(inputs_embeds=embedded, use_cache=False).last_hidden_state)
        return streams["leaving"], logits

    return unroll_head(target, lambda run: streams["leaving"], step)
