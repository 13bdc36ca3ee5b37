"""MiniMax M2 to M2.7: Mixtral's layers with sigmoid routing, partial RoPE, and query and key norms across all heads.

The published configs declare multi-token prediction modules, but the checkpoints have no weights for them.
"""

from dataclasses import replace

from shoal.configs.errors import StartupError
from shoal.models.families import moe
from shoal.models.families.config_keys import read_choice, read_positive_int
from shoal.models.families.decoders import ModelFamily
from shoal.models.spec import HFConfig, LayerSpec, MoESpec

# Keys that only the checkpoints' own code reads, each with the only value that is served.
_SUPPORTED = {"use_qk_norm": True, "qk_norm_type": "per_layer", "use_routing_bias": True, "shared_intermediate_size": 0}


def _keys(config: HFConfig) -> HFConfig:
    """Adds the standard key for partial RoPE, after refusing the variants that no published model has."""
    for key, value in _SUPPORTED.items():
        if config.get(key) not in (None, value):
            raise StartupError(f"MiniMax M2 is supported only with {key} set to {value!r}, not {config[key]!r}")
    if config.get("sliding_window") or set(config.get("attn_type_list") or ()) - {1}:
        raise StartupError("MiniMax M2 is supported only with full attention in every layer")
    head_size = read_positive_int(config, "head_dim")
    fraction = config["partial_rotary_factor"] or read_positive_int(config, "rotary_dim", head_size) / head_size
    return config | {"partial_rotary_factor": fraction}


def _layer(config: HFConfig, index: int) -> LayerSpec:
    return LayerSpec(qk_norm_across_heads=True, is_moe=True)


def _moe(config: HFConfig) -> MoESpec:
    read_choice(config, "scoring_func", "sigmoid")
    experts = moe.mixtral(config)
    routing = replace(experts.routing, sigmoid=True)
    return replace(experts, routing=routing, correction_bias="block_sparse_moe.e_score_correction_bias")


_DEFAULTS: HFConfig = {
    "max_position_embeddings": 196608,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 5e6,
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
    "partial_rotary_factor": None,
}

MINIMAX_M2 = ModelFamily(_layer, _DEFAULTS, _moe, normalize_config=_keys)
