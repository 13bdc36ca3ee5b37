"""Seeded heads in their published layouts. Each comes with its definition in plain torch and transformers' layers:
a function from a text to the logits for the token after it, and then for those after each of its own guesses."""

import copy

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from examples import train_eagle
from tests.support.checkpoints import edit_json, tiny_checkpoint


def shaken(module):
    for name, weight in module.named_parameters():
        weight.data.normal_(1.0 if "norm" in name else 0.0, 0.12)
    return module.eval().requires_grad_(False)


def unrolled(target, first_features, step):
    @torch.no_grad()
    def logits(text, guesses):
        features = first_features(target.model(torch.tensor([text[:-1]]), output_hidden_states=True))
        for count in range(len(guesses) + 1):
            embedded = target.model.embed_tokens(torch.tensor([text[1:] + guesses[:count]]))
            following, scores = step(features, embedded)
            features = torch.cat([features, following[:, -1:]], 1)
        return scores[0, -1]

    return logits


def eagle3(target, folder):
    known = torch.arange(5, 250, 2)
    head = shaken(train_eagle.Head(config := train_eagle.head_config(target.config, len(known)), known))
    train_eagle.save(head, config, folder)

    def step(features, embedded):
        following, few = head(features, embedded)
        return following, few.new_full((*few.shape[:2], config.vocab_size), -torch.inf).index_copy(2, known, few)

    return unrolled(target, lambda run: head.fc(train_eagle.tapped(run.hidden_states)), step)


def eagle(target, folder):
    """As torch's own file, which is how most are published."""
    config = copy.deepcopy(target.config)
    config.num_hidden_layers = 1
    head = transformers.LlamaModel(config)
    head.layers[0].input_layernorm = head.norm = nn.Identity()
    head.fc = nn.Linear(2 * config.hidden_size, config.hidden_size)
    config.save_pretrained(folder)
    torch.save(shaken(head).state_dict(), folder / "pytorch_model.bin")

    def step(features, embedded):
        following = head(inputs_embeds=head.fc(torch.cat([embedded, features], -1))).last_hidden_state
        return following, target.lm_head(following)

    return unrolled(target, lambda run: run.last_hidden_state, step)


def own_head(target, folder):
    """Adds it to the model's checkpoint."""
    family, depth, width = target.config.model_type, target.config.num_hidden_layers, target.config.hidden_size
    alone = {"first_k_dense_replace": 0} if "qwen" not in family else {"layer_types": ["full_attention"]}
    layer = tiny_checkpoint(folder / "layer", family, seed=2, num_hidden_layers=1, **alone).model
    norms, fc = [shaken(copy.deepcopy(layer.norm)) for _ in range(2)], shaken(nn.Linear(2 * width, width, bias=False))
    if "qwen" in family:
        prefix, inner, names = "mtp.", "layers.0.", ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
    else:
        prefix, inner, names = f"model.layers.{depth}.", "", ("enorm", "hnorm", "eh_proj", "shared_head.norm")
        edit_json(folder / "config.json", num_nextn_predict_layers=1)
    added = {f"{name}.weight": part.weight for name, part in zip(names, (*norms, fc, layer.norm), strict=True)}
    stored = load_file(folder / "layer/model.safetensors")
    added |= {name.replace("model.layers.0.", inner): own for name, own in stored.items() if ".layers." in name}
    tensors = load_file(path := folder / "model.safetensors") | {prefix + name: own for name, own in added.items()}
    save_file({name: own.detach().clone() for name, own in tensors.items()}, path, {"format": "pt"})

    def step(features, embedded):
        joined = fc(torch.cat([norms[0](embedded), norms[1](features)], -1))
        following = layer(inputs_embeds=joined, use_cache=False).last_hidden_state
        return following, target.lm_head(following)

    return unrolled(target, lambda run: run.last_hidden_state, step)


def graft(folder):
    """Adds a head to a Qwen checkpoint, made of its last layer that attends. It has no oracle."""
    tensors = load_file(path := folder / "model.safetensors")
    layer = max(name for name in tensors if name.endswith("self_attn.o_proj.weight")).partition("self_attn.")[0]
    added = {name.replace(layer, "layers.0."): own for name, own in tensors.items() if name.startswith(layer)}
    norm = tensors[f"{layer}input_layernorm.weight"]
    added |= {f"{name}.weight": norm for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    added["fc.weight"] = torch.eye(len(norm)).repeat(1, 2) / 2
    save_file(tensors | {f"mtp.{name}": own.clone() for name, own in added.items()}, path, {"format": "pt"})
