"""Llama 4's decoder. Most layers attend within fixed chunks and have RoPE. The others see every key, and have none."""

from shoal.configs.errors import StartupError
from shoal.kernels.interface.shapes import Routing
from shoal.models.families.config_keys import (
    check_choice,
    read_activation,
    read_positive_float,
    read_positive_int,
    read_rope,
)
from shoal.models.families.decoders import ModelFamily
from shoal.models.spec import BlockSpec, HFConfig, LayerSpec, MLPNames, MoESpec, QueryScaleSpec

_DEFAULT_CONTEXT = 1 << 20  # Scout allows ten times as much, for which the RoPE table takes 5 GB


def _with_standard_keys(config: HFConfig) -> HFConfig:
    """Moves the dense MLP's size to `intermediate_size`, where the published configs have the experts'."""
    return config | {
        "moe_intermediate_size": config["intermediate_size"],
        "intermediate_size": config["intermediate_size_mlp"],
    }


def _layer(config: HFConfig, index: int) -> LayerSpec:
    if config.get("no_rope_layers"):
        has_rope = bool(config["no_rope_layers"][index])  # despite its name, it marks the layers with RoPE
    else:
        has_rope = (index + 1) % read_positive_int(config, "no_rope_layer_interval") != 0
    is_chunked = has_rope and config["attention_chunk_size"] is not None
    if config.get("layer_types"):
        layer_type = check_choice("layer type", config["layer_types"][index], "chunked_attention", "full_attention")
        is_chunked = layer_type == "chunked_attention"
    if config.get("moe_layers") is None:
        is_moe = (index + 1) % read_positive_int(config, "interleave_moe_layer_step") == 0
    else:
        is_moe = index in config["moe_layers"]
    bias = bool(config.get("attention_bias"))
    return LayerSpec(
        sliding_window=read_positive_int(config, "attention_chunk_size") if is_chunked else None,
        is_chunked=is_chunked,
        omits_rope=not has_rope,
        weightless_qk_norm=has_rope and bool(config["use_qk_norm"]),
        query_scale=None if has_rope else _query_scale(config),
        qkv_bias=bias,
        output_bias=bias,
        is_moe=is_moe,
    )


def _query_scale(config: HFConfig) -> QueryScaleSpec | None:
    """Reads the temperature of the layers without RoPE. Early configs turn it on with the number 4."""
    if not (config["attn_temperature_tuning"] and config["attn_scale"]):
        return None
    return QueryScaleSpec(read_positive_float(config, "attn_scale"), read_positive_int(config, "floor_scale"), offset=1)


def _block(config: HFConfig) -> BlockSpec:
    mlp = MLPNames.with_prefix("feed_forward")
    return BlockSpec(rope_interleaved=True, mlp=mlp, activation=read_activation(config))


def _rope(config: HFConfig) -> HFConfig:
    """Reads RoPE's settings, and refuses a scaling that changes a head's length if there is a query and key norm.

    Llama 4 applies that norm after RoPE and the kernels apply it before, which is the same only for a pure rotation.
    """
    rope = read_rope(config)
    if config["use_qk_norm"] and rope["rope_type"] in ("yarn", "longrope"):
        raise StartupError(f"RoPE scaling {rope['rope_type']!r} is not supported in Llama 4 with use_qk_norm")
    return rope | {"default_context": _DEFAULT_CONTEXT}


def _experts(config: HFConfig) -> MoESpec:
    """Reads Llama 4's experts: a token goes through a shared one, and through one other after scaling by its score."""
    top_k = read_positive_int(config, "num_experts_per_tok")
    if top_k != 1:
        raise StartupError(f"Llama 4 is supported with one expert for each token, and num_experts_per_tok is {top_k}")
    intermediate_size = read_positive_int(config, "moe_intermediate_size")
    return MoESpec(
        num_experts=read_positive_int(config, "num_local_experts"),
        intermediate_size=intermediate_size,
        routing=Routing(top_k, sigmoid=True, normalize=False),
        router="feed_forward.router",
        names=MLPNames.with_prefix("feed_forward.experts.{}"),
        shared_intermediate_size=intermediate_size,
        shared_names=MLPNames.with_prefix("feed_forward.shared_expert"),
        weighs_inputs=True,
        transposed_in_memory=True,
    )


_DEFAULTS: HFConfig = {
    "vocab_size": 202048,
    "hidden_size": 5120,
    "num_hidden_layers": 48,
    "rms_norm_eps": 1e-5,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "use_qk_norm": True,
    "intermediate_size": 8192,
    "intermediate_size_mlp": 16384,
    "interleave_moe_layer_step": 1,
    "num_local_experts": 16,
    "num_experts_per_tok": 1,
    "attention_chunk_size": 8192,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
    "no_rope_layer_interval": 4,
    "attn_temperature_tuning": True,
    "floor_scale": 8192,
    "attn_scale": 0.1,
}

LLAMA4 = ModelFamily(_layer, _DEFAULTS, _experts, block=_block, rope=_rope, normalize_config=_with_standard_keys)
