"""Saves a small seeded checkpoint of any family, and scores tokens with transformers' model of it."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from torch import Tensor

from shoal.ops.seeded.deepseek_v4 import publish_deepseek_v4
from shoal.ops.seeded.minimax_m3 import publish_minimax_m3
from shoal.ops.seeded.shapes import BOS, FAMILY_SHAPES, ORACLE_FAMILIES, TINY_SHAPE, TINY_TEMPLATE, VARIANT_FAMILIES

WEIGHT_STD = 0.12  # the standard deviation of every weight


def tiny_checkpoint(
    folder: Path | str,
    family: str = "llama",
    *,
    seed: int = 0,
    shard: str | None = None,
    kind: str = "AutoModelForCausalLM",
    **overrides: Any,
) -> Any:
    """Saves a small model of the family, and returns transformers' model as the oracle."""
    if family == "minicpm":
        return _tiny_minicpm(Path(folder), seed)
    if family == "mistral4" and kind == "AutoModelForCausalLM":
        kind = "AutoModelForPreTraining"  # the only one of the two under which transformers lists its causal model
    shape = copy.deepcopy(TINY_SHAPE | FAMILY_SHAPES.get(family, {}) | overrides)
    if family == "glm4_moe_lite":  # transformers ignores its first_k_dense_replace
        layers = range(shape["num_hidden_layers"])
        shape["mlp_layer_types"] = ["dense" if index < shape["first_k_dense_replace"] else "sparse" for index in layers]
    if family == "glm5_next_text":
        return _tiny_glm5_next_text(Path(folder), shape, seed, shard)
    config = transformers.AutoConfig.for_model(
        (ORACLE_FAMILIES | VARIANT_FAMILIES).get(family, family), **copy.deepcopy(shape)
    )
    model = save_seeded(folder, config, kind, seed, shard)
    if family in ORACLE_FAMILIES:
        edit_json(Path(folder) / "config.json", model_type=family)
    if family in ("deepseek_v4", "deepseek_ref"):
        publish_deepseek_v4(Path(folder), model, shape, family)
    if family == "minimax_m3":
        publish_minimax_m3(Path(folder))
    return model


def save_seeded(folder: Path | str, config: Any, kind: str, seed: int, shard: str | None = None) -> Any:
    """Saves and returns a float32 model of transformers' class `kind`. Its biases and norm weights are random too."""
    torch.manual_seed(seed)
    model = getattr(transformers, kind).from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.normal_(1.0 if "norm" in name.lower() else 0.0, WEIGHT_STD)
            if name.endswith(("router.scale", "per_expert_scale")):
                weight += 1
            if name.endswith("k_norm.weight") and config.model_type.startswith("gemma4"):
                weight *= 2 * len(weight) ** -0.5  # its scores have no other scale
            if "_hc." in name or name.endswith(("sinks", "position_bias")):  # or they would hardly matter
                weight *= 4
            if name.endswith("forget_gate.dt_bias"):  # so that some of a head's channels decay slowly
                weight -= 3
            if name.endswith("A_log"):  # from heads that forget at once to ones that remember a whole prompt
                weight += torch.linspace(-6, 1, len(weight))
        for name, buffer in model.named_buffers():
            if name.endswith("correction_bias"):
                buffer.normal_(0.0, WEIGHT_STD)
            if name.endswith("tid2eid"):  # the same for every seed, since training leaves it alone
                merits = torch.rand(len(buffer), config.n_routed_experts, generator=torch.Generator().manual_seed(0))
                buffer.copy_(merits.argsort()[:, : buffer.shape[1]])
            if name.endswith(("layer_scalar", "std_bias", "std_scale", "put_max")):
                buffer.uniform_(0.5, 1.0)
            if name.endswith("put_min"):  # with the maxima above, the clipping of Gemma 4's tower
                buffer.uniform_(-1.0, -0.5)
    model.save_pretrained(folder, max_shard_size=shard or "1GB")
    _save_byte_tokenizer(Path(folder))
    return model


def edit_json(path: Path, **changes: Any) -> None:
    """Sets keys in a file that holds a JSON object."""
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def oracle_logprobs(model: Any, tokens: list[int], vocab_size: int | None = None, device: str = "cpu") -> Tensor:
    """Returns transformers' logprob of each token after the first. `device` is where the model is."""
    ids = torch.tensor(tokens, device=device)
    with torch.no_grad():
        logits: Tensor = model(ids[None], use_cache=False).logits[0, :-1, :vocab_size].float()
    return logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0].cpu()


def _tiny_minicpm(folder: Path, seed: int) -> Any:
    """Saves MiniCPM, which transformers lacks. Granite is the same model with other names for its multipliers."""
    multipliers: dict[str, Any] = {"embedding_multiplier": 3.0, "residual_multiplier": 1.4 / 3**0.5}
    model = tiny_checkpoint(
        folder, "granite", seed=seed, attention_multiplier=32**-0.5, logits_scaling=1.5, **multipliers
    )
    edit_json(folder / "config.json", model_type="minicpm", scale_emb=3, scale_depth=1.4, dim_model_base=64)
    return model


def _tiny_glm5_next_text(folder: Path, shape: dict[str, Any], seed: int, shard: str | None) -> Any:
    """Saves `glm5_next` without its tower. transformers has an LM head only in the model that has one."""
    for key in ("layer_types", "mlp_layer_types"):
        shape[key] = shape[key][: shape["num_hidden_layers"]]
    tower = {"depth": 0, "hidden_size": 64, "out_hidden_size": 16, "projection_intermediate_size": 16}
    config = transformers.AutoConfig.for_model("glm5_next", text_config=shape, vision_config=tower)
    model = save_seeded(folder, config, "AutoModelForImageTextToText", seed, shard)
    model.model.visual = None
    model.save_pretrained(folder, max_shard_size=shard or "1GB")
    model.config.text_config.save_pretrained(folder)
    return model


def _save_byte_tokenizer(folder: Path) -> None:
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = sorted(byte_level.alphabet())
    visible = {character: ord(character) for character in alphabet if ord(character) < 256}
    hidden = [byte for byte in range(256) if byte not in visible.values()]
    tokenizer = Tokenizer(models.BPE(visible | dict(zip(alphabet[len(visible) :], hidden, strict=True)), []))
    tokenizer.pre_tokenizer = byte_level
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config: dict[str, str | None] = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TINY_TEMPLATE}
    # Otherwise transformers would add the tokens that the family's published tokenizers have.
    config |= {"tokenizer_class": "TokenizersBackend", "unk_token": None, "pad_token": None}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
