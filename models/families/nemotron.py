"""Nemotron-H and Nemotron 3. Each layer is one of Mamba-2, attention without RoPE, an MLP or experts, all ungated."""

from dataclasses import replace

from shoal.configs.errors import StartupError
from shoal.models.families import moe
from shoal.models.families.config_keys import check_choice, read_choice, read_positive_int
from shoal.models.families.decoders import ModelFamily
from shoal.models.families.hybrids import read_time_step_limits
from shoal.models.spec import BlockSpec, HFConfig, LayerSpec, MLPNames, MoESpec, RecurrentSpec, TopLevelNames

# The letter that `hybrid_override_pattern` has for each name in `layers_block_type`.
_LETTERS = {"linear_attention": "M", "mamba": "M", "full_attention": "*", "attention": "*", "mlp": "-", "moe": "E"}


def _with_standard_keys(config: HFConfig) -> HFConfig:
    """Adds the standard keys. `layer_types` becomes a letter for each layer."""
    listed = config.get("layers_block_type") or config.get("layer_types")
    pattern = _read_pattern(listed or config.get("hybrid_override_pattern") or "ME*-")
    read_choice(config, "mlp_hidden_act", "relu2")
    read_choice(config, "mamba_hidden_act", "silu", "swish")
    old = {"n_groups": "n_groups", "conv_kernel": "d_conv", "time_step_limit": "dt_limit", "use_conv_bias": "conv_bias"}
    renamed = {new: config[f"mamba_{key}"] for new, key in old.items() if f"mamba_{key}" in config}
    eps = config.get("layer_norm_epsilon", 1e-5)
    return config | renamed | {"layer_types": pattern, "num_hidden_layers": len(pattern), "rms_norm_eps": eps}


def _read_pattern(kinds: str | list[str]) -> list[str]:
    """Returns each layer's letter, from a string of letters or a list of names."""
    return [check_choice("layer type", _LETTERS.get(kind, kind), *"M*-E") for kind in kinds]


def _layer_of_kind(config: HFConfig, letter: str) -> LayerSpec:
    return LayerSpec(
        mlp_bias=bool(config.get("mlp_bias")),
        is_moe=letter == "E",
        has_attention=letter == "*",
        has_recurrence=letter == "M",
        has_mlp=letter in "-E",
    )


def _layer(config: HFConfig, index: int) -> LayerSpec:
    return _layer_of_kind(config, config["layer_types"][index])


def _mtp_block(config: HFConfig) -> tuple[LayerSpec, ...]:
    """Reads the layers of Nemotron 3's multi-token head."""
    if not (config.get("num_nextn_predict_layers") and "E" in config["layer_types"]):
        return ()
    pattern = _read_pattern(config.get("mtp_layers_block_type") or config.get("mtp_hybrid_override_pattern") or "*E")
    return tuple(_layer_of_kind(config, letter) for letter in pattern)


def _mlp_names(module: str) -> MLPNames:
    return MLPNames("", f"{module}.up_proj", f"{module}.down_proj")


def _block(config: HFConfig) -> BlockSpec:
    return BlockSpec(attention="mixer", mlp=_mlp_names("mixer"), input_norm="norm", mlp_norm="norm")


def _mamba(config: HFConfig) -> RecurrentSpec:
    keys = ("mamba_num_heads", "n_groups", "ssm_state_size", "mamba_head_dim", "conv_kernel")
    num_heads, num_groups, key_size, value_size, conv_kernel_size = (read_positive_int(config, name) for name in keys)
    return RecurrentSpec(
        "mixer",
        num_heads,
        num_groups,
        key_size,
        value_size,
        conv_kernel_size,
        heads_per_norm=num_heads // num_groups,
        gate_before_norm=True,
        time_step_limits=read_time_step_limits(config),
        conv_bias=bool(config.get("use_conv_bias", True)),
        input_bias=bool(config.get("use_bias")),
        output_bias=bool(config.get("use_bias")),
    )


def _experts(config: HFConfig) -> MoESpec:
    """Reads Nemotron 3's experts, which are routed as DeepSeek-V3's are. Super's and Ultra's work on a latent."""
    if config.get("mlp_bias"):
        raise StartupError("mlp_bias is not supported in a Nemotron model with experts")
    spec = replace(
        moe.deepseek(config | {"n_shared_experts": 1}),
        router="mixer.gate",
        names=_mlp_names("mixer.experts.{}"),
        correction_bias="mixer.gate.e_score_correction_bias",
        shared_intermediate_size=read_positive_int(config, "moe_shared_expert_intermediate_size"),
        shared_names=_mlp_names("mixer.shared_experts"),
    )
    if config.get("moe_latent_size") is None:
        return spec
    latent_names = MLPNames("", up="mixer.fc2_latent_proj", down="mixer.fc1_latent_proj")
    return replace(spec, latent_size=read_positive_int(config, "moe_latent_size"), latent_names=latent_names)


_DEFAULTS: HFConfig = {
    "max_position_embeddings": 4096,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "conv_kernel": 4,
    "mamba_num_heads": 128,
    "n_groups": 8,
    "ssm_state_size": 128,
    "mamba_head_dim": 64,
    "intermediate_size": 21504,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
    "moe_intermediate_size": 7688,
    "moe_shared_expert_intermediate_size": 7688,
    "float32_router": True,
}

NEMOTRON_H = ModelFamily(
    _layer,
    _DEFAULTS,
    _experts,
    block=_block,
    rope=None,
    recurrent=_mamba,
    mtp_block=_mtp_block,
    names=TopLevelNames("embeddings", "norm_f", unused_prefixes=("mtp.",), prefix_aliases=(("backbone.", "model."),)),
    normalize_config=_with_standard_keys,
)
