"""GLM-5's families.

`glm_moe_dsa` is DeepSeek-V3.2, except that a layer may reuse an earlier layer's choice of keys. `glm5_next` has Kimi
delta attention in most layers. The others have latent attention without RoPE, over the pools of keys that an indexer
chooses. Hyper-connections join its layers.
"""

from dataclasses import replace
from functools import partial

from shoal.configs.errors import StartupError
from shoal.kernels.interface.shapes import GatedActivation
from shoal.models.families import moe
from shoal.models.families.config_keys import check_choice, read_choice, read_positive_float, read_positive_int
from shoal.models.families.decoders import DECODERS, ModelFamily, read_indexed_mla
from shoal.models.families.hyper_connections import read_hyper_connections
from shoal.models.spec import (
    BlockSpec,
    HFConfig,
    IndexerSpec,
    LayerSpec,
    MLASpec,
    ModelScales,
    RecurrentSpec,
    TopLevelNames,
)

_DEEPSEEK_V32 = DECODERS["deepseek_v32"]
_INDEXER_LETTERS = {"F": "full", "S": "shared"}
_LAYER_TYPES = ("linear_attention", "deepseek_sparse_attention", "indexed_attention", "full_attention")
# The keys of `linear_attn_config`, each with the top-level key that it overrides.
_LINEAR_KEYS = {
    "head_dim": "linear_head_dim",
    "num_heads": "linear_num_heads",
    "gate_lower_bound": "linear_lower_bound",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
}


def _reuses_chosen_keys(config: HFConfig, index: int) -> bool:
    """Returns whether the layer has no indexer. A config lists the layers' kinds, or gives a pattern or a period."""
    kinds = config.get("indexer_types") or config.get("index_topk_pattern")
    if not kinds:
        period = read_positive_int(config, "index_topk_freq", 1)
        return bool(max(index + 1 - config.get("index_skip_topk_offset", 2), 0) % period)
    if len(kinds) <= index:
        raise StartupError(f"config.json gives the kind of indexer for only {len(kinds)} layers")
    kind = _INDEXER_LETTERS.get(kinds[index], kinds[index])
    return check_choice("indexer type", kind, "full", "shared") == "shared"


def _dsa_layer(config: HFConfig, index: int) -> LayerSpec:
    return replace(_DEEPSEEK_V32.layer(config, index), reuses_chosen_keys=_reuses_chosen_keys(config, index))


def _dsa_mla(config: HFConfig) -> MLASpec:
    return read_indexed_mla(config, rope_interleaved=bool(config.get("indexer_rope_interleave", True)))


def _next_keys(config: HFConfig) -> HFConfig:
    """Adds the standard keys, after refusing the variants that no published model has."""
    read_choice(config, "hidden_act", "silu", "swish")
    for key in ("mhc", "mla_use_nope", "index_kpool_compress", "index_kpool_always_select_tail"):
        if not config.get(key, True):
            raise StartupError(f"glm5_next is not supported with {key} turned off")
    if config.get("qk_rope_head_dim"):
        raise StartupError("glm5_next has no RoPE, so its qk_rope_head_dim must be 0")
    linear = config.get("linear_attn_config") or {}
    added = {standard: linear[key] for key, standard in _LINEAR_KEYS.items() if key in linear}
    if linear and linear.get("safe_gate", True) and (config | added)["linear_lower_bound"] is None:
        added["linear_lower_bound"] = _NEXT["linear_lower_bound"]
    if "num_local_experts" in config:
        added["n_routed_experts"] = config["num_local_experts"]
    return config | added


def _next_layer(config: HFConfig, index: int) -> LayerSpec:
    layer_types = config.get("layer_types")
    is_linear = index % 4 != 3
    if layer_types:
        is_linear = check_choice("layer type", layer_types[index], *_LAYER_TYPES) == "linear_attention"
    mlp_types = config.get("mlp_layer_types")
    is_moe = mlp_types[index] == "sparse" if mlp_types else index >= 3
    if is_linear:
        return LayerSpec(is_moe=is_moe, has_attention=False, has_recurrence=True)
    bias = bool(config.get("attention_bias"))
    reuses_chosen_keys = _reuses_chosen_keys(config, index)
    return LayerSpec(qkv_bias=bias, output_bias=bias, is_moe=is_moe, reuses_chosen_keys=reuses_chosen_keys)


def _next_mla(config: HFConfig) -> MLASpec:
    keys = ("n_heads", "head_dim", "topk", "kpool")
    num_heads, head_size, top_k, pool_size = (read_positive_int(config, f"index_{key}") for key in keys)
    if top_k % pool_size:
        raise StartupError(
            f"config.json has an index_topk of {top_k}, which its index_kpool of {pool_size} does not divide"
        )
    return MLASpec(
        kv_lora_rank=read_positive_int(config, "kv_lora_rank"),
        q_lora_rank=read_positive_int(config, "q_lora_rank"),
        qk_nope_head_dim=read_positive_int(config, "qk_nope_head_dim"),
        v_head_dim=read_positive_int(config, "v_head_dim"),
        indexer=IndexerSpec(num_heads, head_size, top_k, pool_size=pool_size),
        uses_model_norm_eps=True,
    )


def _next_scales(config: HFConfig) -> ModelScales:
    return ModelScales(attention=read_positive_int(config, "qk_nope_head_dim") ** -0.5)


def _next_block(config: HFConfig) -> BlockSpec:
    return BlockSpec(activation=GatedActivation(limit=read_positive_float(config, "swiglu_limit")))


def _kimi_delta(config: HFConfig) -> RecurrentSpec:
    keys = ("num_heads", "head_dim", "conv_kernel_dim")
    num_heads, size, conv_kernel_size = (read_positive_int(config, f"linear_{key}") for key in keys)
    bound = config["linear_lower_bound"]
    if bound is None or not bound < 0:
        raise StartupError(f"glm5_next is supported only with a negative gate_lower_bound, not {bound!r}")
    spec = RecurrentSpec("self_attn", num_heads, num_heads, size, size, conv_kernel_size, is_delta_rule=True)
    return replace(spec, heads_per_norm=1, min_log_decay=float(bound))


_DSA: HFConfig = _DEEPSEEK_V32.defaults | {
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "n_group": 1,
    "topk_group": 1,
    "float32_router": True,
}
_NEXT: HFConfig = _DSA | {
    "max_position_embeddings": 1048576,
    "n_routed_experts": 288,
    "num_nextn_predict_layers": 0,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 256,
    "qk_rope_head_dim": 0,
    "index_kpool": 16,
    "swiglu_limit": 10.0,
    "linear_num_heads": 64,
    "linear_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "linear_lower_bound": -5.0,
}
# From transformers' names in memory to the published ones.
_NEXT_RENAMES = ((r"\.forget_gate\.", "."), (r"\.(attn|ffn)_hc\.(fn|base|scale)$", r".hc_\1_\2"))

GLM5_FAMILIES = {
    "glm_moe_dsa": replace(_DEEPSEEK_V32, layer=_dsa_layer, defaults=_DSA, mla=_dsa_mla),
    "glm5_next_text": ModelFamily(
        _next_layer,
        _NEXT,
        moe.deepseek_v3,
        _next_scales,
        _next_block,
        rope=None,
        mla=_next_mla,
        recurrent=_kimi_delta,
        residual_streams=partial(read_hyper_connections, has_learned_head=False),
        names=TopLevelNames(renames=_NEXT_RENAMES),
        normalize_config=_next_keys,
    ),
}
