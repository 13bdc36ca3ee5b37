"""MiniMax M3: block-sparse attention, Gemma's norms, and sigmoid-routed experts with gpt-oss's clamped activation."""

from shoal.configs.errors import StartupError
from shoal.kernels.interface.shapes import GatedActivation, Routing
from shoal.models.families.config_keys import check_choice, read_choice, read_positive_float, read_positive_int
from shoal.models.families.decoders import ModelFamily
from shoal.models.spec import BlockIndexerSpec, BlockSpec, HFConfig, LayerSpec, MLPNames, MoESpec, TopLevelNames

# transformers' keys, each with the key of `sparse_attention_config` that the published configs have for it.
_INDEXER_KEYS = {
    "index_n_heads": "sparse_num_index_heads",
    "index_head_dim": "sparse_index_dim",
    "index_block_size": "sparse_block_size",
    "index_topk_blocks": "sparse_topk_blocks",
    "index_local_blocks": "sparse_local_block",
}
# Keys that would describe another model, each with the only value that is served.
_FIXED_VALUES = {
    "attention_output_gate": False,
    "qk_norm_type": "per_head",
    "scoring_func": "sigmoid",
    "use_gemma_norm": True,
    "use_qk_norm": True,
    "use_routing_bias": True,
    "use_sparse_attention": True,
    "sparse_init_block": 0,
    "sparse_score_type": "max",
}


def _standard_keys(config: HFConfig) -> HFConfig:
    """Adds transformers' keys for the layers and the indexer. `intermediate_size` becomes the dense MLP's."""
    sparse = config.get("sparse_attention_config") or {}
    for key, served in _FIXED_VALUES.items():
        value = (config | sparse).get(key)
        if value not in (None, served):
            raise StartupError(f"MiniMax M3 with {key} set to {value!r} is not supported")
    read_choice(config, "hidden_act", "swigluoai", "silu")  # transformers saves the first as the second
    num_layers = read_positive_int(config, "num_hidden_layers")
    is_indexed = sparse.get("sparse_attention_freq") or [0] * num_layers
    lacks_value = sparse.get("sparse_disable_index_value") or is_indexed
    if any(indexed and not lacks for indexed, lacks in zip(is_indexed, lacks_value, strict=False)):
        raise StartupError("MiniMax M3 with values in its indexer (sparse_disable_index_value 0) is not supported")
    layer_types = ["indexed_attention" if indexed else "full_attention" for indexed in is_indexed]
    mlp_types = ["sparse" if is_moe else "dense" for is_moe in config.get("moe_layer_freq") or [1] * num_layers]
    return (
        config
        | {key: sparse[published] for key, published in _INDEXER_KEYS.items() if published in sparse}
        | {
            "layer_types": config.get("layer_types") or layer_types,
            "mlp_layer_types": config.get("mlp_layer_types") or mlp_types,
            "moe_intermediate_size": config["intermediate_size"],
            "intermediate_size": config["dense_intermediate_size"],
        }
    )


def _layer(config: HFConfig, index: int) -> LayerSpec:
    kinds = ("full_attention", "indexed_attention", "minimax_m3_sparse")  # the last is an older name of the second
    kind = check_choice("layer type", config["layer_types"][index], *kinds)
    is_moe = config["mlp_layer_types"][index] == "sparse"
    return LayerSpec(qk_norm=True, is_moe=is_moe, has_block_indexer=kind != "full_attention")


def _block(config: HFConfig) -> BlockSpec:
    alpha = read_positive_float(config, "swiglu_alpha")
    limit = read_positive_float(config, "swiglu_limit")
    return BlockSpec(activation=GatedActivation(linear=alpha, limit=limit, shift=1.0), norm_offset=1.0)


def _experts(config: HFConfig) -> MoESpec:
    top_k = read_positive_int(config, "num_experts_per_tok")
    return MoESpec(
        num_experts=read_positive_int(config, "num_experts", config["num_local_experts"]),
        intermediate_size=read_positive_int(config, "moe_intermediate_size"),
        routing=Routing(top_k, sigmoid=True, scale=read_positive_float(config, "routed_scaling_factor")),
        router="block_sparse_moe.gate",
        names=MLPNames.with_prefix("block_sparse_moe.experts.{}", "w1", "w3", "w2"),
        correction_bias="block_sparse_moe.e_score_correction_bias",
        shared_intermediate_size=read_positive_int(config, "shared_intermediate_size"),
        shared_names=MLPNames.with_prefix("block_sparse_moe.shared_experts"),
    )


def _indexer(config: HFConfig) -> BlockIndexerSpec:
    """Reads the indexer. The latest blocks, which are always attended to, count towards `index_topk_blocks`."""
    num_heads, head_size, block_size, num_blocks, num_local = (read_positive_int(config, key) for key in _INDEXER_KEYS)
    if num_heads != config["num_key_value_heads"] or num_local >= num_blocks:
        raise StartupError("MiniMax M3 needs an index head for each KV head, and more chosen blocks than local ones")
    return BlockIndexerSpec(
        num_heads=num_heads,
        head_size=head_size,
        block_size=block_size,
        top_blocks=num_blocks - num_local,
        local_keys=(num_local - 1) * block_size + 1,
        pools_keys=False,
        query="self_attn.index_q_proj",
        key="self_attn.index_k_proj",
        query_norm="self_attn.index_q_norm",
        key_norm="self_attn.index_k_norm",
    )


_DEFAULTS: HFConfig = {
    "vocab_size": 200064,
    "hidden_size": 6144,
    "num_hidden_layers": 60,
    "head_dim": 128,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "max_position_embeddings": 524288,
    "rope_theta": 5e6,
    "partial_rotary_factor": 1,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
    "intermediate_size": 3072,
    "dense_intermediate_size": 12288,
    "shared_intermediate_size": 3072,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "routed_scaling_factor": 2.0,
    "index_n_heads": 4,
    "index_head_dim": 128,
    "index_block_size": 128,
    "index_topk_blocks": 16,
    "index_local_blocks": 1,
}

# From the names that transformers has in memory, and saves a text model under, to the published ones. The
# multi-token head has one name, with or without a vision tower beside it.
_RENAMES = (
    (r"^(language_model\.model\.|model\.language_model\.)?mtp\.", "model.mtp."),
    (r"\.self_attn\.indexer\.", ".self_attn.index_"),
    (r"\.mlp\.gate\.e_score_correction_bias$", ".block_sparse_moe.e_score_correction_bias"),
    (r"\.mlp\.(gate|shared_experts)\.", r".block_sparse_moe.\1."),
)

_MINIMAX_M3 = ModelFamily(
    _layer,
    _DEFAULTS,
    _experts,
    block=_block,
    block_indexer=_indexer,
    names=TopLevelNames(unused_prefixes=("model.mtp.",), renames=_RENAMES),
    normalize_config=_standard_keys,
)

MINIMAX_M3_FAMILIES = {"minimax_m3": _MINIMAX_M3, "minimax_m3_vl_text": _MINIMAX_M3}
