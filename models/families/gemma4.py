"""Gemma 4's text decoder. Its full-attention layers have wider and fewer KV heads than its sliding-window layers."""

from dataclasses import replace

from shoal.configs.errors import StartupError
from shoal.kernels.interface.shapes import Routing
from shoal.models.families.config_keys import read_activation, read_positive_float, read_positive_int
from shoal.models.families.decoders import ModelFamily
from shoal.models.spec import (
    BlockSpec,
    HFConfig,
    KVHeadsSpec,
    LayerSpec,
    MLPNames,
    ModelScales,
    MoESpec,
    PerLayerInputSpec,
)

_FULL = "full_attention"
_SLIDING = "sliding_attention"
_FULL_ATTENTION_PERIOD = 6  # without `layer_types`, the last of each so many layers has full attention

_DEFAULTS: HFConfig = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262144,
    "pad_token_id": 0,
}
_DEFAULT_ROPES: HFConfig = {
    _SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def _normalize_config(config: HFConfig) -> HFConfig:
    """Lists every layer's type, and gives the standard keys the heads of the full-attention layers."""
    layer_types = _layer_types(config)
    heads: dict[str, KVHeadsSpec] = {}
    for index, layer_type in enumerate(layer_types):
        layer_heads = _layer_heads(config, index, layer_type)
        if heads.setdefault(layer_type, layer_heads) != layer_heads:
            raise StartupError(f"config.json's per_layer_config must give all {layer_type} layers the same heads")
    full = heads[_FULL]
    window = heads.get(_SLIDING, full)
    num_query_heads = read_positive_int(config, "num_attention_heads")
    if window.head_size > full.head_size or window.num_heads % full.num_heads or num_query_heads % window.num_heads:
        raise StartupError(
            "Gemma 4's sliding-window layers need heads no wider than the other layers', and a number of KV heads "
            "that is a multiple of theirs and divides the query heads"
        )
    standard = {"head_dim": full.head_size, "num_key_value_heads": full.num_heads}
    return config | standard | {"layer_types": layer_types, "window_heads": window}


def _layer_types(config: HFConfig) -> list[str]:
    """Returns the type of each layer. As in transformers, the last has full attention whatever the config says."""
    num_layers = read_positive_int(config, "num_hidden_layers")
    periodic = [_SLIDING if (index + 1) % _FULL_ATTENTION_PERIOD else _FULL for index in range(num_layers)]
    layer_types = config.get("layer_types") or periodic
    if len(layer_types) != num_layers or not {_FULL, _SLIDING}.issuperset(layer_types):
        raise StartupError(f"config.json's layer_types must give each of {num_layers} layers {_FULL} or {_SLIDING}")
    return [*layer_types[:-1], _FULL]


def _layer_heads(config: HFConfig, index: int, layer_type: str) -> KVHeadsSpec:
    """Reads one layer's KV heads. Published configs have `global_` keys, and transformers saves `per_layer_config`."""
    overrides: HFConfig = {}
    if "per_layer_config" in config:
        by_index = {int(key): value for key, value in (config["per_layer_config"] or {}).items()}
        overrides = by_index.get(index, {})
    elif layer_type == _FULL:
        overrides = {"head_dim": config["global_head_dim"]}
        if config.get("attention_k_eq_v") and config.get("num_global_key_value_heads"):
            overrides["num_key_value_heads"] = config["num_global_key_value_heads"]
    unsupported = overrides.keys() - {"head_dim", "num_key_value_heads"}
    if unsupported:
        raise StartupError(f"a {min(unsupported)} in config.json's per_layer_config is not supported")
    layer_config = config | overrides
    return KVHeadsSpec(
        read_positive_int(layer_config, "num_key_value_heads"), read_positive_int(layer_config, "head_dim")
    )


def _layer(config: HFConfig, index: int) -> LayerSpec:
    slides = config["layer_types"][index] == _SLIDING
    bias = bool(config.get("attention_bias"))
    kv_layers_back = _kv_layers_back(config, index)
    is_double_wide = bool(kv_layers_back and config.get("use_double_wide_mlp"))
    if is_double_wide and config.get("enable_moe_block"):
        raise StartupError("Gemma 4 with both use_double_wide_mlp and enable_moe_block is not supported")
    return LayerSpec(
        sliding_window=read_positive_int(config, "sliding_window") if slides else None,
        qkv_bias=bias,
        output_bias=bias,
        qk_norm=True,
        is_moe=bool(config.get("enable_moe_block")),
        keys_as_values=bool(config.get("attention_k_eq_v")) and not slides,
        kv_layers_back=kv_layers_back,
        intermediate_size=2 * read_positive_int(config, "intermediate_size") if is_double_wide else 0,
    )


def _kv_layers_back(config: HFConfig, index: int) -> int:
    """Returns how far back the layer's KV is: the last layers attend to that of the last other layer of their type."""
    layer_types: list[str] = config["layer_types"]
    if not config.get("num_kv_shared_layers"):
        return 0
    num_unshared = len(layer_types) - read_positive_int(config, "num_kv_shared_layers")
    if index < num_unshared:
        return 0
    sources = [source for source in range(num_unshared) if layer_types[source] == layer_types[index]]
    if not sources:
        raise StartupError(f"config.json's num_kv_shared_layers leaves no {layer_types[index]} layer with its own KV")
    return index - sources[-1]


def _per_layer_input(config: HFConfig) -> PerLayerInputSpec | None:
    if not config["hidden_size_per_layer_input"]:
        return None
    if config["vocab_size_per_layer_input"] != config["vocab_size"]:
        raise StartupError("a vocab_size_per_layer_input other than the vocab_size is not supported")
    return PerLayerInputSpec(read_positive_int(config, "hidden_size_per_layer_input"), config["pad_token_id"])


def _block(config: HFConfig) -> BlockSpec:
    return BlockSpec(
        activation=read_activation(config, "hidden_activation"),
        mlp_norm="pre_feedforward_layernorm",
        post_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
        value_norm=True,
        layer_scalar="layer_scalar",
    )


def _scales(config: HFConfig) -> ModelScales:
    scales = ModelScales(embedding=read_positive_int(config, "hidden_size") ** 0.5, attention=1.0)
    if config.get("final_logit_softcapping") is None:
        return scales
    return replace(scales, logits_soft_cap=read_positive_float(config, "final_logit_softcapping"))


def _moe(config: HFConfig) -> MoESpec:
    return MoESpec(
        num_experts=read_positive_int(config, "num_experts"),
        intermediate_size=read_positive_int(config, "moe_intermediate_size"),
        routing=Routing(read_positive_int(config, "top_k_experts")),
        router="router.proj",
        names=MLPNames.with_prefix("experts.{}"),
        shared_intermediate_size=read_positive_int(config, "intermediate_size"),
        shared_names=MLPNames.with_prefix("mlp"),
        has_branch_norms=True,
    )


def _rope(config: HFConfig, layer_type: str) -> HFConfig:
    """Reads the RoPE of one type of layer.

    Proportional RoPE pairs channels across the whole head and rotates only the first pairs. So its fraction gets a key
    of its own, since `partial_rotary_factor` means that the channels are paired within that fraction.
    """
    given = (config.get("rope_parameters") or _DEFAULT_ROPES).get(layer_type)
    if not given or "rope_theta" not in given:
        raise StartupError(f"Gemma 4's rope_parameters need a rope_theta for {_FULL} and for {_SLIDING}")
    rope: HFConfig = {"rope_type": "default", "partial_rotary_factor": 1} | given
    rope.setdefault("original_max_position_embeddings", config["max_position_embeddings"])
    if rope["rope_type"] == "proportional":
        rope["rotated_fraction"] = read_positive_float(rope, "partial_rotary_factor")
        rope["partial_rotary_factor"] = 1
    return rope


GEMMA4 = ModelFamily(
    _layer,
    _DEFAULTS,
    _moe,
    _scales,
    _block,
    rope=lambda config: _rope(config, _FULL),
    window_rope=lambda config: _rope(config, _SLIDING),
    window_heads=lambda config: config["window_heads"],
    per_layer_input=_per_layer_input,
    normalize_config=_normalize_config,
)
# Gemma 4 12B's decoder, which has neither experts nor inputs for each layer.
GEMMA4_UNIFIED = replace(
    GEMMA4,
    defaults=_DEFAULTS | {"max_position_embeddings": 262144, "sliding_window": 1024},
    per_layer_input=None,
    normalize_config=lambda config: _normalize_config(config | {"enable_moe_block": False}),
)
