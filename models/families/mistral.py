"""Ministral 3 and Mistral 4, whose queries grow with their position once it is past the trained length."""

from dataclasses import replace

from shoal.configs.errors import StartupError
from shoal.models.families import moe
from shoal.models.families.config_keys import read_positive_float, read_positive_int, read_rope
from shoal.models.families.decoders import DECODERS, ModelFamily
from shoal.models.spec import HFConfig, LayerSpec, MoESpec, QueryScaleSpec, TopLevelNames

_YARN: HFConfig = {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
_MINISTRAL3: HFConfig = {
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
    "rope_parameters": _YARN | {"rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384},
}
_MISTRAL4: HFConfig = {
    "max_position_embeddings": 1048576,
    "kv_lora_rank": 256,
    "q_lora_rank": 1024,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 2048,
    "norm_topk_prob": True,
    "rope_parameters": _YARN | {"rope_theta": 1e4, "factor": 128.0, "original_max_position_embeddings": 8192},
}
# Its stacks of fp8 experts have static scales for their inputs, which are ignored under the name that a matrix has.
_MISTRAL4_NAMES = TopLevelNames(renames=((r"_proj_activation_scale$", "_proj.activation_scale"),))
_DEEPSEEK = DECODERS["deepseek_v3"]


def _query_scale(config: HFConfig) -> QueryScaleSpec | None:
    rope = read_rope(config)
    if not rope.get("llama_4_scaling_beta"):
        return None
    beta = read_positive_float(rope, "llama_4_scaling_beta")
    return QueryScaleSpec(beta, read_positive_int(rope, "original_max_position_embeddings"))


def _ministral3_layer(config: HFConfig, index: int) -> LayerSpec:
    window = read_positive_int(config, "sliding_window") if config["sliding_window"] else None
    return LayerSpec(sliding_window=window, query_scale=_query_scale(config))


def _mistral4_layer(config: HFConfig, index: int) -> LayerSpec:
    return replace(_DEEPSEEK.layer(config, index), query_scale=_query_scale(config))


def _mistral4_moe(config: HFConfig) -> MoESpec:
    """Reads experts that are grouped and shared as DeepSeek-V3's are, but have softmax scores with no bias."""
    experts = moe.deepseek(config)
    return replace(experts, routing=replace(experts.routing, sigmoid=False), correction_bias=None)


def _mistral4_rope(config: HFConfig) -> HFConfig:
    """Reads RoPE, whose partial_rotary_factor only restates which part of a whole head qk_rope_head_dim is."""
    rope = read_rope(config)
    rotary_dim = read_positive_int(config, "qk_rope_head_dim")
    fraction = rotary_dim / (rotary_dim + read_positive_int(config, "qk_nope_head_dim"))
    if rope["partial_rotary_factor"] not in (1, fraction):
        raise StartupError(f"config.json's partial_rotary_factor must be {fraction:g}, as its qk_rope_head_dim implies")
    return rope | {"partial_rotary_factor": 1}


MISTRAL_FAMILIES = {
    "ministral3": ModelFamily(_ministral3_layer, _MINISTRAL3),
    "mistral4": replace(
        _DEEPSEEK,
        layer=_mistral4_layer,
        defaults=_MISTRAL4,
        moe=_mistral4_moe,
        rope=_mistral4_rope,
        names=_MISTRAL4_NAMES,
    ),
}
