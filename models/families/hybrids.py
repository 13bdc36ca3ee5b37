"""The families that have recurrent layers beside attention. Nemotron's has a file of its own.

The Qwen hybrids have the gated delta rule and gated attention. Falcon-H1 has Mamba-2 beside attention in each layer.
"""

import math
from dataclasses import replace
from functools import partial

from shoal.configs.errors import StartupError
from shoal.models.families import moe
from shoal.models.families.config_keys import (
    check_choice,
    read_activation,
    read_choice,
    read_positive_float,
    read_positive_int,
)
from shoal.models.families.decoders import ModelFamily, is_qwen_moe_layer
from shoal.models.spec import BlockSpec, HFConfig, LayerSpec, MLPNames, ModelScales, RecurrentSpec, TopLevelNames

_FLOAT32_MAX = 2.0**128 - 2.0**104


def _qwen(config: HFConfig, index: int) -> LayerSpec:
    layer_types = config.get("layer_types")
    bias = bool(config.get("attention_bias"))
    if layer_types:
        kind = check_choice("layer type", layer_types[index], "full_attention", "linear_attention")
        has_attention = kind == "full_attention"
    else:
        has_attention = (index + 1) % read_positive_int(config, "full_attention_interval", 4) == 0
    is_moe = bool(config.get("num_experts")) and is_qwen_moe_layer(config, index)
    return LayerSpec(
        qkv_bias=bias,
        output_bias=bias,
        qk_norm=True,
        is_moe=is_moe,
        has_attention=has_attention,
        has_recurrence=not has_attention,
    )


def _qwen_block(config: HFConfig) -> BlockSpec:
    return BlockSpec(activation=read_activation(config), norm_offset=1.0, gated_attention=True)


def _delta_rule(config: HFConfig, by_group: bool = False) -> RecurrentSpec:
    read_choice(config, "hidden_act", "silu", "swish")
    keys = ("num_value_heads", "num_key_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
    num_heads, num_groups, key_size, value_size, conv_kernel_size = (
        read_positive_int(config, f"linear_{name}") for name in keys
    )
    return RecurrentSpec(
        "linear_attn",
        num_heads,
        num_groups,
        key_size,
        value_size,
        conv_kernel_size,
        is_delta_rule=True,
        interleaved_by_group=by_group,
        heads_per_norm=1,
    )


def _falcon(config: HFConfig, index: int) -> LayerSpec:
    bias = bool(config.get("attention_bias"))
    return LayerSpec(qkv_bias=bias, output_bias=bias, mlp_bias=bool(config.get("mlp_bias")), has_recurrence=True)


def _falcon_block(config: HFConfig) -> BlockSpec:
    return BlockSpec(mlp=MLPNames.with_prefix("feed_forward"), mlp_norm="pre_ff_layernorm")


def _falcon_scales(config: HFConfig) -> ModelScales:
    default_size = read_positive_int(config, "hidden_size") // read_positive_int(config, "num_attention_heads")
    size = read_positive_int(config, "head_dim", default_size)
    gate, mlp = _multipliers(config, "mlp_multipliers", 2)
    return ModelScales(
        embedding=read_positive_float(config, "embedding_multiplier"),
        attention=read_positive_float(config, "key_multiplier") * size**-0.5,
        logits=read_positive_float(config, "lm_head_multiplier"),
        before_attention=read_positive_float(config, "attention_in_multiplier"),
        after_attention=read_positive_float(config, "attention_out_multiplier"),
        gate=gate,
        after_mlp=mlp,
    )


def _falcon_mamba(config: HFConfig) -> RecurrentSpec:
    read_choice(config, "hidden_act", "silu", "swish")
    num_heads, num_groups, key_size, conv_kernel_size = (
        read_positive_int(config, f"mamba_{name}") for name in ("n_heads", "n_groups", "d_state", "d_conv")
    )
    expanded_size = int(read_positive_float(config, "mamba_expand") * read_positive_int(config, "hidden_size"))
    intermediate_size = read_positive_int(config, "mamba_d_ssm", expanded_size)
    z, v, k, q, a = _multipliers(config, "ssm_multipliers", 5)
    return replace(
        RecurrentSpec("mamba", num_heads, num_groups, key_size, intermediate_size // num_heads, conv_kernel_size),
        heads_per_norm=num_heads // num_groups if config.get("mamba_rms_norm") else 0,
        gate_before_norm=not config.get("mamba_norm_before_gate", True),
        time_step_limits=read_time_step_limits(config),
        conv_bias=bool(config.get("mamba_conv_bias", True)),
        input_bias=bool(config.get("mamba_proj_bias")),
        output_bias=bool(config.get("projectors_bias")),
        input_gain=read_positive_float(config, "ssm_in_multiplier"),
        gains=(q, k, v, z, a),
        output_gain=read_positive_float(config, "ssm_out_multiplier"),
    )


def _multipliers(config: HFConfig, key: str, length: int) -> list[float]:
    """Returns a list of `length` positive numbers from the config, which are all 1 by default."""
    given = config.get(key) or [1.0] * length
    if len(given) != length:
        raise StartupError(f"config.json needs {length} numbers for {key}, not {given!r}")
    return [read_positive_float({key: number}, key) for number in given]


def read_time_step_limits(config: HFConfig) -> tuple[float, float]:
    """Returns the bounds of Mamba's time step."""
    lower, upper = map(_read_limit, config.get("time_step_limit") or (0, math.inf))
    return lower, upper


def _read_limit(given: float | dict[str, str]) -> float:
    """Returns a bound that float32 can hold. A config may write infinity as a JSON object, or as a huge number."""
    limit = float(given["__float__"] if isinstance(given, dict) else given)
    return math.copysign(math.inf, limit) if abs(limit) > _FLOAT32_MAX else limit


_QWEN: HFConfig = {
    "max_position_embeddings": 32768,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_num_value_heads": 32,
    "linear_num_key_heads": 16,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_QWEN_MOE = _QWEN | {
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "norm_topk_prob": True,
    "intermediate_size": 5632,
}
_FALCON: HFConfig = {
    "max_position_embeddings": 8192,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "mamba_expand": 2,
    "mamba_d_ssm": 1024,
    "mamba_n_heads": 128,
    "mamba_n_groups": 1,
    "mamba_d_state": 256,
    "mamba_d_conv": 4,
}

_QWEN_NAMES = TopLevelNames(unused_prefixes=("mtp.",))
_QWEN_3_5 = ModelFamily(_qwen, _QWEN, moe.qwen2, block=_qwen_block, recurrent=_delta_rule, names=_QWEN_NAMES)

HYBRIDS = {
    "qwen3_next": replace(
        _QWEN_3_5,
        defaults=_QWEN_MOE | {"num_experts": 512, "num_experts_per_tok": 10},
        recurrent=partial(_delta_rule, by_group=True),
    ),
    "qwen3_5_text": replace(_QWEN_3_5, defaults=_QWEN | {"num_key_value_heads": 4}),
    "qwen3_5_moe_text": replace(_QWEN_3_5, defaults=_QWEN_MOE | {"num_experts": 256, "num_experts_per_tok": 8}),
    "falcon_h1": ModelFamily(
        _falcon,
        _FALCON,
        scales=_falcon_scales,
        block=_falcon_block,
        recurrent=_falcon_mamba,
        names=TopLevelNames(norm="final_layernorm"),
    ),
}
