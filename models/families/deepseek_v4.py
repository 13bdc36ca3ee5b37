"""DeepSeek-V4, Flash and Pro: compressed attention, hyper-connections, and experts in every layer."""

import logging
from dataclasses import replace

from shoal.configs.errors import StartupError
from shoal.kernels.interface.shapes import GatedActivation, Routing
from shoal.models.families.config_keys import (
    check_choice,
    read_choice,
    read_positive_float,
    read_positive_int,
    read_rope,
)
from shoal.models.families.decoders import ModelFamily
from shoal.models.families.hyper_connections import read_hyper_connections
from shoal.models.spec import (
    BlockSpec,
    CompressedAttentionSpec,
    HFConfig,
    KeyCompression,
    LayerSpec,
    MLPNames,
    MoESpec,
    TopLevelNames,
)

logger = logging.getLogger("shoal")

_SLIDING = "sliding_attention"
_SPARSE = "compressed_sparse_attention"
_HEAVY = "heavily_compressed_attention"
_TYPE_OF_RATIO = {0: _SLIDING, 4: _SPARSE, 128: _HEAVY}  # DeepSeek's configs name a layer's type by its usual rate

_MAX_HEAD_SIZE = 512  # of the kernels
_HEAD_MULTIPLE = 16
_PRO_SIZE = (7168, 61)  # V4-Pro's hidden size and layers
_PRO_ROUTING_SCALE = 2.5

_DEFAULTS: HFConfig = {
    "vocab_size": 129280,
    "hidden_size": 4096,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 43,
    "num_attention_heads": 64,
    "head_dim": 512,
    "q_lora_rank": 1024,
    "num_experts_per_tok": 6,
    "n_routed_experts": 256,
    "routed_scaling_factor": 1.5,
    "max_position_embeddings": 1048576,
    "compress_rope_theta": 160000.0,
    "num_hash_layers": 3,
    "swiglu_limit": 10.0,
    "sliding_window": 128,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "num_nextn_predict_layers": 1,
}

# From DeepSeek's names to those that transformers uses in memory. Hyper-connections keep DeepSeek's.
_RENAMES = (
    (r"^(model\.)?embed(_tokens)?\.", "model.embed_tokens."),
    (r"^(model\.)?head\.", "lm_head."),
    (r"^(?=layers\.|norm\.|hc_head)", "model."),
    (r"^(model\.)?mtp\.(?=\d)", "mtp.layers."),
    (r"\.emb\.tok_emb\.", ".embed_tokens."),
    (r"^(mtp\.layers\.\d+)\.head\.", r"\1.shared_head.head."),
    (r"\.(attn|ffn)_hc\.", r".hc_\1_"),
    (r"hc_head\.hc_", "hc_head_"),
    (r"\.attn\.", ".self_attn."),
    (r"\.ffn\.", ".mlp."),
    (r"\.attn_norm\.", ".input_layernorm."),
    (r"\.ffn_norm\.", ".post_attention_layernorm."),
    (r"self_attn\.indexer\.(compressor\.)?", "self_attn.compressor.indexer."),
    (r"indexer\.weights_proj\.", "indexer.scorer.weights_proj."),
    (r"(self_attn|compressor|indexer)\.norm\.", r"\1.kv_norm."),
    (r"\.q_norm\.", ".q_a_norm."),
    (r"\.w([qo]_[ab]|kv|gate)\.", r".\1_proj."),
    (r"\.attn_sink$", ".sinks"),
    (r"\.ape$", ".position_bias"),
    (r"\.gate\.bias$", ".gate.e_score_correction_bias"),
    (r"shared_experts\.w1\.", "shared_experts.gate_proj."),
    (r"shared_experts\.w2\.", "shared_experts.down_proj."),
    (r"shared_experts\.w3\.", "shared_experts.up_proj."),
    (r"\.scale$", ".weight_scale"),
)


def _normalize_config(config: HFConfig) -> HFConfig:
    """Returns the config with the keys that transformers derives from DeepSeek's, and those that the decoder reads."""
    num_layers = read_positive_int(config, "num_hidden_layers")
    layer_types = config.get("layer_types")
    if layer_types is None and config.get("compress_ratios") is not None:
        if not set(config["compress_ratios"]) <= _TYPE_OF_RATIO.keys():
            raise StartupError("config.json's compress_ratios may hold only 0, 4 and 128")
        layer_types = [_TYPE_OF_RATIO[ratio] for ratio in config["compress_ratios"]]
    if layer_types is None:
        layer_types = [_SPARSE if index > 2 and index % 2 else _HEAVY for index in range(num_layers)]
    mlp_types = ["hash_moe" if index < config["num_hash_layers"] else "moe" for index in range(num_layers)]

    rates = dict(config.get("compress_rates") or {_SPARSE: 4, _HEAVY: 128})
    for layer_type, key in ((_SPARSE, "compress_rate_csa"), (_HEAVY, "compress_rate_hca")):
        if config.get(key):
            rates[layer_type] = config[key]
    return config | {
        "layer_types": layer_types,
        "mlp_layer_types": config.get("mlp_layer_types") or mlp_types,
        "compress_rates": rates,
        "qk_rope_head_dim": _rotary_dim(config),
        "intermediate_size": config.get("intermediate_size") or config["moe_intermediate_size"],  # they are one setting
    }


def _rotary_dim(config: HFConfig) -> int:
    """Returns how many of a head's last channels RoPE rotates."""
    head_size = read_positive_int(config, "head_dim")
    nested = _nested_ropes(config)
    fraction = config.get("partial_rotary_factor")
    if nested:
        fractions = {rope.get("partial_rotary_factor", fraction or 1) for rope in nested.values()}
        if len(fractions) > 1:
            raise StartupError("config.json's two RoPEs must have the same partial_rotary_factor")
        (fraction,) = fractions
    if fraction:
        return int(head_size * fraction)
    return read_positive_int(config, "qk_rope_head_dim", head_size // 8)


def _nested_ropes(config: HFConfig) -> dict[str, HFConfig]:
    """Returns the two RoPEs as transformers saves them, or {} for a config in DeepSeek's form."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return {label: given[label] for label in ("main", "compress")} if "main" in given else {}


def _rope(config: HFConfig, given: HFConfig) -> HFConfig:
    """Returns one RoPE. `DecoderSpec.head_size` is already only the rotary channels."""
    return read_rope(config | {"rope_scaling": given}) | {"partial_rotary_factor": 1}


def _compressing_rope(config: HFConfig) -> HFConfig:
    """Reads the RoPE of the layers that compress. Only these are scaled, and YaRN leaves their magnitude alone."""
    nested = _nested_ropes(config)
    if nested:
        return _rope(config, nested["compress"])
    scaling = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = _rope(config, scaling | {"rope_theta": config["compress_rope_theta"]})
    return {"attention_factor": 1.0} | rope if rope["rope_type"] == "yarn" else rope


def _window_rope(config: HFConfig) -> HFConfig:
    return _rope(config, _nested_ropes(config).get("main") or {"rope_theta": config.get("rope_theta", 10000.0)})


def _layer(config: HFConfig, index: int) -> LayerSpec:
    layer_type = check_choice("layer type", config["layer_types"][index], _SLIDING, _SPARSE, _HEAVY)
    mlp_type = check_choice("MLP type", config["mlp_layer_types"][index], "moe", "hash_moe")
    reach = read_positive_int(config, "sliding_window")
    compression = None
    if layer_type != _SLIDING:
        compression = KeyCompression(read_positive_int(config["compress_rates"], layer_type), layer_type == _SPARSE)
        reach = max(reach, compression.groups_per_entry * compression.rate)
    return LayerSpec(sliding_window=reach, is_moe=True, compression=compression, routes_by_token=mlp_type == "hash_moe")


def _attention(config: HFConfig) -> CompressedAttentionSpec:
    spec = CompressedAttentionSpec(
        head_size=read_positive_int(config, "head_dim"),
        window=read_positive_int(config, "sliding_window"),
        q_lora_rank=read_positive_int(config, "q_lora_rank"),
        num_output_groups=read_positive_int(config, "o_groups"),
        o_lora_rank=read_positive_int(config, "o_lora_rank"),
        num_index_heads=read_positive_int(config, "index_n_heads"),
        index_head_size=read_positive_int(config, "index_head_dim"),
        index_top_k=read_positive_int(config, "index_topk"),
    )
    if read_positive_int(config, "num_attention_heads") % spec.num_output_groups:
        raise StartupError(f"config.json's {spec.num_output_groups} o_groups do not divide its attention heads")
    rotary_dim = config["qk_rope_head_dim"]
    for key in ("head_dim", "index_head_dim"):
        if config[key] % _HEAD_MULTIPLE or not rotary_dim <= config[key] <= _MAX_HEAD_SIZE:
            raise StartupError(
                f"{key} must be a multiple of {_HEAD_MULTIPLE} from the {rotary_dim} rotary channels up to "
                f"{_MAX_HEAD_SIZE}, not {config[key]}"
            )
    return spec


def _moe(config: HFConfig) -> MoESpec:
    """Reads the experts. As in transformers, their weights are always normalized and one expert is shared."""
    scoring = read_choice(config, "scoring_func", "sqrtsoftplus", "sigmoid")
    if config.get("mlp_bias"):
        raise StartupError("mlp_bias is not supported in a DeepSeek-V4 model")
    intermediate_size = read_positive_int(config, "intermediate_size")
    return MoESpec(
        num_experts=read_positive_int(config, "num_local_experts", config["n_routed_experts"]),
        intermediate_size=intermediate_size,
        routing=Routing(
            top_k=read_positive_int(config, "num_experts_per_tok"),
            sigmoid=scoring == "sigmoid",
            sqrt_softplus=scoring == "sqrtsoftplus",
            scale=read_positive_float(config, "routed_scaling_factor"),
        ),
        router="mlp.gate",
        names=MLPNames.with_prefix("mlp.experts.{}", "w1", "w3", "w2"),
        correction_bias="mlp.gate.e_score_correction_bias",
        shared_intermediate_size=intermediate_size,
        shared_names=MLPNames.with_prefix("mlp.shared_experts"),
    )


def _block(config: HFConfig) -> BlockSpec:
    read_choice(config, "hidden_act", "silu", "swish")
    return BlockSpec(activation=GatedActivation(limit=read_positive_float(config, "swiglu_limit")))


_DEEPSEEK_V4 = ModelFamily(
    _layer,
    _DEFAULTS,
    moe=_moe,
    block=_block,
    rope=_compressing_rope,
    window_rope=_window_rope,
    compressed_attention=_attention,
    residual_streams=lambda config: read_hyper_connections(config, has_learned_head=True),
    names=TopLevelNames(unused_prefixes=("mtp.",), renames=_RENAMES),
    normalize_config=_normalize_config,
)


def _normalize_sglang_config(config: HFConfig) -> HFConfig:
    """Normalizes a config of SGLang's conversions. They leave out the routing scale, whose default is Flash's."""
    scale = config["routed_scaling_factor"]
    if not scale and (config["hidden_size"], config["num_hidden_layers"]) == _PRO_SIZE:
        scale = _PRO_ROUTING_SCALE
        logger.warning("config.json has no routed_scaling_factor; using %g, since its size is DeepSeek-V4-Pro's", scale)
    return _normalize_config(config | {"routed_scaling_factor": scale or _DEFAULTS["routed_scaling_factor"]})


_DEEPSEEK_REF = replace(
    _DEEPSEEK_V4, defaults=_DEFAULTS | {"routed_scaling_factor": None}, normalize_config=_normalize_sglang_config
)

DEEPSEEK_V4_FAMILIES = {"deepseek_v4": _DEEPSEEK_V4, "deepseek_ref": _DEEPSEEK_REF}
