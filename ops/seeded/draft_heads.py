"""Seeded draft heads in their published layouts, with their definitions in transformers' layers."""

import copy
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from shoal.ops.seeded.checkpoints import WEIGHT_STD, edit_json, save_seeded, tiny_checkpoint

# Maps a text, and the head's own draft tokens after it, to the head's logits for the next token.
HeadReference = Callable[[list[int], list[int]], Tensor]
# Maps features, and the embeddings of the tokens after them, to the next features and their logits.
HeadStep = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def randomize_weights(module: Any) -> Any:
    """Gives the module random weights, and returns it ready for inference."""
    for name, weight in module.named_parameters():
        weight.data.normal_(1.0 if "norm" in name else 0.0, WEIGHT_STD)
    return module.eval().requires_grad_(False)


def unroll_head(target: Any, first_features: Callable[[Any], Tensor], step: HeadStep) -> HeadReference:
    """Defines a head by its step, and by the features that it takes from a run of the target."""

    @torch.no_grad()
    def logits(text: list[int], draft_tokens: list[int]) -> Tensor:
        features = first_features(target.model(torch.tensor([text[:-1]]), output_hidden_states=True))
        for count in range(len(draft_tokens) + 1):
            embedded = target.get_input_embeddings()(torch.tensor([text[1:] + draft_tokens[:count]]))
            next_features, scores = step(features, embedded)
            features = torch.cat([features, next_features[:, -1:]], 1)
        return scores[0, -1]

    return logits


def save_eagle(target: Any, folder: Path) -> HeadReference:
    """Saves an EAGLE head in torch's own format, which is how most are published."""
    config = copy.deepcopy(target.config)
    config.num_hidden_layers = 1
    head: Any = transformers.LlamaModel(config)
    head.layers[0].input_layernorm = nn.Identity()
    head.norm = nn.Identity()
    head.fc = nn.Linear(2 * config.hidden_size, config.hidden_size)
    config.save_pretrained(folder)
    torch.save(randomize_weights(head).state_dict(), folder / "pytorch_model.bin")

    def step(features: Tensor, embedded: Tensor) -> tuple[Tensor, Tensor]:
        next_features = head(inputs_embeds=head.fc(torch.cat([embedded, features], -1))).last_hidden_state
        return next_features, target.lm_head(next_features)

    return unroll_head(target, lambda run: run.last_hidden_state, step)


def save_eagle3(target: Any, folder: Path) -> None:
    """Saves an EAGLE-3 head for a Llama, with no definition. It reads the first three layers, and drafts odd ids."""
    config = copy.deepcopy(target.config)
    draft_vocab = torch.arange(1, 256, 2)
    config.update({"num_hidden_layers": 1, "draft_vocab_size": len(draft_vocab)})
    config.update({"eagle_aux_hidden_state_layer_ids": [0, 1, 2]})
    hidden_size = config.hidden_size
    head = nn.Module()
    layer: Any = copy.deepcopy(target.model.layers[0])
    layer.hidden_norm = copy.deepcopy(layer.input_layernorm)
    for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj):
        # Its input is twice as wide, since it also reads the embedding.
        projection.weight = nn.Parameter(torch.empty(projection.out_features, 2 * hidden_size))
    head.midlayer = layer
    head.fc = nn.Linear(3 * hidden_size, hidden_size, bias=False)
    head.norm = copy.deepcopy(target.model.norm)
    head.lm_head = nn.Linear(hidden_size, len(draft_vocab), bias=False)
    config.save_pretrained(folder)
    save_file(
        randomize_weights(head).state_dict() | {"d2t": draft_vocab - torch.arange(len(draft_vocab))},
        folder / "model.safetensors",
    )


def save_gemma4_assistant(target: Any, folder: Path, **settings: Any) -> HeadReference:
    """Saves an assistant for a Gemma 4, narrower than it and with fewer query heads."""
    text = target.config.to_dict() | {
        "hidden_size": 64,
        "num_attention_heads": 4,
        "num_kv_shared_layers": target.config.num_hidden_layers,
        "enable_moe_block": False,
        "use_double_wide_mlp": False,
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
    }
    config = transformers.AutoConfig.for_model(
        "gemma4_assistant", text_config=text, backbone_hidden_size=target.config.hidden_size, **settings
    )
    assistant = save_seeded(folder, config, "AutoModelForCausalLM", seed=2)
    if assistant.masked_embedding:
        assistant.masked_embedding.token_ordering.copy_(torch.randperm(target.config.vocab_size))
        assistant.save_pretrained(folder)

    @torch.no_grad()
    def logits(text: list[int], draft_tokens: list[int]) -> Tensor:
        # The last token runs alone, as in generation, so that the sliding-window layers share only their window.
        cache = target.model(torch.tensor([text[:-2]]), use_cache=True).cache
        run = target.model(torch.tensor([text[-2:-1]]), cache=cache, return_shared_kv_states=True)
        feature = run.last_hidden_state
        for token in (text[-1], *draft_tokens):
            embedded = target.get_input_embeddings()(torch.tensor([[token]]))
            output = assistant(
                inputs_embeds=torch.cat([embedded, feature], -1),
                position_ids=torch.tensor([[len(text) - 1]]),
                shared_kv_states=dict(run.shared_kv_states.items()),
            )
            feature = output.last_hidden_state
        scores: Tensor = output.logits[0, -1]
        # transformers gives the tokens outside the chosen clusters a score below all the others.
        return scores.masked_fill(scores == scores.min(), -torch.inf) if assistant.masked_embedding else scores

    return logits


def add_mtp_head(target: Any, folder: Path) -> HeadReference:
    """Adds a multi-token head to the target's checkpoint, in its family's own layout or else in DeepSeek's."""
    family = json.loads((folder / "config.json").read_text())["model_type"]
    hidden_size = target.config.hidden_size
    overrides: dict[str, Any] = (
        {"layer_types": ["full_attention"]} if "qwen" in family else {"first_k_dense_replace": 0}
    )
    if family == "nemotron_h":
        layer = tiny_checkpoint(folder / "layer", "nemotron_3", seed=2, hybrid_override_pattern="*E").model
        final_norm = layer.norm_f
    else:
        if family == "minimax_m3":
            overrides = {"layer_types": ["indexed_attention"], "mlp_layer_types": ["sparse"]}
        layer = tiny_checkpoint(folder / "layer", family, seed=2, num_hidden_layers=1, **overrides).model
        final_norm = layer.norm
    norms = [randomize_weights(copy.deepcopy(final_norm)) for _ in range(2)]
    fc = randomize_weights(nn.Linear(2 * hidden_size, hidden_size, bias=False))
    if "qwen" in family:
        prefix = "mtp."
        inner = "layers.0."
        names = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
    elif family == "nemotron_h":
        prefix = "mtp.layers."
        inner = "0."
        names = ("0.enorm", "0.hnorm", "0.eh_proj", "1.final_layernorm")
        edit_json(folder / "config.json", num_nextn_predict_layers=1)
    elif family == "minimax_m3":
        prefix = "model.mtp.layers.0."
        inner = "transformer_layer."
        names = ("enorm", "hnorm", "eh_proj", "final_layernorm")
        edit_json(folder / "config.json", num_nextn_predict_layers=1)
    elif family == "mimo":
        prefix = "model.mtp_layers.0."
        inner = ""
        names = ("token_layernorm", "hidden_layernorm", "input_proj", "final_layernorm")
    else:
        prefix = f"model.layers.{target.config.num_hidden_layers}."
        inner = ""
        names = ("enorm", "hnorm", "eh_proj", "shared_head.norm")
        edit_json(folder / "config.json", num_nextn_predict_layers=1)
    added = {f"{name}.weight": part.weight for name, part in zip(names, (*norms, fc, final_norm), strict=True)}
    stored = load_file(folder / "layer/model.safetensors")
    for name, tensor in stored.items():
        if ".layers." in name:
            added[re.sub(r"^0\.", inner, name.partition(".layers.")[2])] = tensor
    path = folder / "model.safetensors"
    tensors = load_file(path) | {prefix + name: tensor for name, tensor in added.items()}
    save_file({name: tensor.detach().clone() for name, tensor in tensors.items()}, path, {"format": "pt"})

    def step(features: Tensor, embedded: Tensor) -> tuple[Tensor, Tensor]:
        normed = [norms[0](embedded), norms[1](features)]
        joined = fc(torch.cat(normed[::-1] if family == "mimo" else normed, -1))
        next_features = layer(inputs_embeds=joined, use_cache=False).last_hidden_state
        return next_features, target.lm_head(next_features)

    return unroll_head(target, lambda run: run.last_hidden_state, step)
