"""The families that have recurrent layers beside attention."""

import math
from dataclasses import replace
from functools import partial

from shoal.configs.errors import StartupError
from shoal.models.families import mixtures
from shoal.models.families.decoders import Family, qwen_is_sparse
from shoal.models.families.keys import choice, count, factor, read_gate
from shoal.models.spec import BlockSpec, Config, EndNames, LayerSpec, MlpNames, RecurrentSpec, Scales

_NEMOTRON_KINDS = {
    "linear_attention": "M",
    "mamba": "M",
    "full_attention": "*",
    "attention": "*",
    "mlp": "-",
    "moe": "E",
}


def _qwen(config: Config, index: int) -> LayerSpec:
    kinds, bias = config.get("layer_types"), bool(config.get("attention_bias"))
    if kinds:
        attends = choice({"layer type": kinds[index]}, "layer type", "full_attention", "linear_attention")[0] == "f"
    else:
        attends = (index + 1) % count(config, "full_attention_interval", 4) == 0
    sparse = bool(config.get("num_experts")) and qwen_is_sparse(config, index)
    return LayerSpec(qkv_bias=bias, output_bias=bias, qk_norm=True, sparse=sparse, attends=attends, recurs=not attends)


def _qwen_block(config: Config) -> BlockSpec:
    return BlockSpec(gate=read_gate(config), norm_offset=1.0, gated_attention=True)


def _delta_rule(config: Config, by_group: bool = False) -> RecurrentSpec:
    choice(config, "hidden_act", "silu", "swish")
    keys = ("num_value_heads", "num_key_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
    heads, groups, key, value, taps = (count(config, f"linear_{key}") for key in keys)
    return RecurrentSpec("linear_attn", heads, groups, key, value, taps, delta=True, by_group=by_group, together=1)


def _nemotron_keys(config: Config) -> Config:
    listed = config.get("layers_block_type") or config.get("layer_types")
    pattern = [_NEMOTRON_KINDS.get(kind, kind) for kind in listed or config.get("hybrid_override_pattern") or "ME*-"]
    if "E" in pattern:
        raise StartupError("Nemotron-H's mixtures are not supported, since their experts have no gate")
    for kind in pattern:
        choice({"layer type": kind}, "layer type", *"M*-")
    choice(config, "mlp_hidden_act", "relu2"), choice(config, "mamba_hidden_act", "silu", "swish")
    old = {"n_groups": "n_groups", "conv_kernel": "d_conv", "time_step_limit": "dt_limit", "use_conv_bias": "conv_bias"}
    renamed = {new: config[f"mamba_{key}"] for new, key in old.items() if f"mamba_{key}" in config}
    eps = config.get("layer_norm_epsilon", 1e-5)
    return config | renamed | {"layer_types": pattern, "num_hidden_layers": len(pattern), "rms_norm_eps": eps}


def _nemotron(config: Config, index: int) -> LayerSpec:
    kind = config["layer_types"][index]
    return LayerSpec(mlp_bias=bool(config.get("mlp_bias")), attends=kind == "*", recurs=kind == "M", feeds=kind == "-")


def _nemotron_block(config: Config) -> BlockSpec:
    mlp = MlpNames("", "mixer.up_proj", "mixer.down_proj")
    return BlockSpec(attention="mixer", mlp=mlp, input_norm="norm", mlp_norm="norm")


def _nemotron_mamba(config: Config) -> RecurrentSpec:
    keys = ("mamba_num_heads", "n_groups", "ssm_state_size", "mamba_head_dim", "conv_kernel")
    heads, groups, key, value, taps = (count(config, key) for key in keys)
    return replace(
        RecurrentSpec("mixer", heads, groups, key, value, taps, together=heads // groups, gate_first=True),
        step_limits=_step_limits(config),
        tap_bias=bool(config.get("use_conv_bias", True)),
        input_bias=bool(config.get("use_bias")),
        output_bias=bool(config.get("use_bias")),
    )


def _falcon(config: Config, index: int) -> LayerSpec:
    bias = bool(config.get("attention_bias"))
    return LayerSpec(qkv_bias=bias, output_bias=bias, mlp_bias=bool(config.get("mlp_bias")), recurs=True)


def _falcon_block(config: Config) -> BlockSpec:
    return BlockSpec(mlp=MlpNames.under("feed_forward"), mlp_norm="pre_ff_layernorm")


def _falcon_scales(config: Config) -> Scales:
    size = count(config, "head_dim", count(config, "hidden_size") // count(config, "num_attention_heads"))
    gate, mlp = _multipliers(config, "mlp_multipliers", 2)
    return Scales(
        embedding=factor(config, "embedding_multiplier"),
        attention=factor(config, "key_multiplier") * size**-0.5,
        logits=factor(config, "lm_head_multiplier"),
        before_attention=factor(config, "attention_in_multiplier"),
        after_attention=factor(config, "attention_out_multiplier"),
        gate=gate,
        after_mlp=mlp,
    )


def _falcon_mamba(config: Config) -> RecurrentSpec:
    choice(config, "hidden_act", "silu", "swish")
    heads, groups, key, taps = (count(config, f"mamba_{key}") for key in ("n_heads", "n_groups", "d_state", "d_conv"))
    inner = count(config, "mamba_d_ssm", int(factor(config, "mamba_expand") * count(config, "hidden_size")))
    z, v, k, q, a = _multipliers(config, "ssm_multipliers", 5)
    return replace(
        RecurrentSpec("mamba", heads, groups, key, inner // heads, taps),
        together=heads // groups if config.get("mamba_rms_norm") else 0,
        gate_first=not config.get("mamba_norm_before_gate", True),
        step_limits=_step_limits(config),
        tap_bias=bool(config.get("mamba_conv_bias", True)),
        input_bias=bool(config.get("mamba_proj_bias")),
        output_bias=bool(config.get("projectors_bias")),
        input_gain=factor(config, "ssm_in_multiplier"),
        gains=(q, k, v, z, a),
        output_gain=factor(config, "ssm_out_multiplier"),
    )


def _multipliers(config: Config, key: str, length: int) -> list[float]:
    if len(given := config.get(key) or [1.0] * length) != length:
        raise StartupError(f"config.json needs {length} numbers for {key}, not {given!r}")
    return [factor({key: number}, key) for number in given]


def _step_limits(config: Config) -> tuple[float, float]:
    """transformers 5 writes infinity as an object."""
    given = config.get("time_step_limit") or (0, math.inf)
    least, most = (float(limit["__float__"] if isinstance(limit, dict) else limit) for limit in given)
    return least, most


_QWEN: Config = {"max_position_embeddings": 32768, "head_dim": 256, "partial_rotary_factor": 0.25}
_QWEN |= {"linear_num_value_heads": 32, "linear_num_key_heads": 16, "linear_conv_kernel_dim": 4}
_QWEN |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
_QWEN_MOE = _QWEN | {"num_key_value_heads": 2, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
_QWEN_MOE |= {"norm_topk_prob": True, "intermediate_size": 5632}
_NEMOTRON = {"max_position_embeddings": 4096, "num_key_value_heads": 8, "head_dim": 128, "conv_kernel": 4}
_NEMOTRON |= {"mamba_num_heads": 128, "n_groups": 8, "ssm_state_size": 128, "mamba_head_dim": 64}
_FALCON: Config = {"max_position_embeddings": 8192, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "mamba_expand": 2}
_FALCON |= {"mamba_d_ssm": 1024, "mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256, "mamba_d_conv": 4}

_QWEN_NAMES = EndNames(spare=("mtp.",))
_QWEN_3_5 = Family(_qwen, _QWEN, mixtures.qwen2, block=_qwen_block, recurrent=_delta_rule, names=_QWEN_NAMES)

HYBRIDS = {
    "qwen3_next": replace(
        _QWEN_3_5,
        defaults=_QWEN_MOE | {"num_experts": 512, "num_experts_per_tok": 10},
        recurrent=partial(_delta_rule, by_group=True),
    ),
    "qwen3_5_text": replace(_QWEN_3_5, defaults=_QWEN | {"num_key_value_heads": 4}),
    "qwen3_5_moe_text": replace(_QWEN_3_5, defaults=_QWEN_MOE | {"num_experts": 256, "num_experts_per_tok": 8}),
    "nemotron_h": Family(
        _nemotron,
        _NEMOTRON,
        block=_nemotron_block,
        rope=None,
        recurrent=_nemotron_mamba,
        names=EndNames("embeddings", "norm_f", spare=("mtp.",), in_memory=(("backbone.", "model."),)),
        keys=_nemotron_keys,
    ),
    "falcon_h1": Family(
        _falcon,
        _FALCON,
        scales=_falcon_scales,
        block=_falcon_block,
        recurrent=_falcon_mamba,
        names=EndNames(norm="final_layernorm"),
    ),
}
