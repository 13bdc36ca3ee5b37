"""Seeded heads in their published layouts. Each comes with its definition in plain torch and transformers' layers:
a function from a text to the logits for the token after it, and then for those after each of its draft tokens."""

import torch
from safetensors.torch import load_file, save_file

from examples import train_eagle
from shoal.ops.seeded.draft_heads import add_mtp_head, randomize_weights, save_eagle, unroll_head

__all__ = [
    "add_mtp_head",
    "add_mtp_head_from_last_layer",
    "randomize_weights",
    "save_eagle",
    "save_eagle3_with_reference",
    "unroll_head",
]


def save_eagle3_with_reference(target, folder):
    known = torch.arange(5, 250, 2)
    config = train_eagle.head_config(target.config, len(known))
    head = randomize_weights(train_eagle.Head(config, known))
    train_eagle.save(head, config, folder)

    def step(features, embedded):
        following, few = head(features, embedded)
        return following, few.new_full((*few.shape[:2], config.vocab_size), -torch.inf).index_copy(2, known, few)

    return unroll_head(target, lambda run: head.fc(train_eagle.concat_hidden_states(run.hidden_states)), step)


def add_mtp_head_from_last_layer(folder):
    """Adds a head to a Qwen checkpoint, made of its last layer that attends. It has no oracle."""
    path = folder / "model.safetensors"
    tensors = load_file(path)
    layer = max(name for name in tensors if name.endswith("self_attn.o_proj.weight")).partition("self_attn.")[0]
    added = {name.replace(layer, "layers.0."): tensor for name, tensor in tensors.items() if name.startswith(layer)}
    norm = tensors[f"{layer}input_layernorm.weight"]
    added |= {f"{name}.weight": norm for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    added["fc.weight"] = torch.eye(len(norm)).repeat(1, 2) / 2
    save_file(tensors | {f"mtp.{name}": tensor.clone() for name, tensor in added.items()}, path, {"format": "pt"})
