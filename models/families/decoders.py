"""The families in which every layer has attention. `DECODERS` lists them, with what sets each apart from Llama."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from shoal.configs.errors import StartupError
from shoal.kernels.interface.shapes import GatedActivation
from shoal.models.families import moe
from shoal.models.families.config_keys import read_activation, read_positive_float, read_positive_int, read_rope
from shoal.models.spec import (
    BlockIndexerSpec,
    BlockSpec,
    CompressedAttentionSpec,
    GatedResidualSpec,
    HFConfig,
    HyperConnectionSpec,
    IndexerSpec,
    KVHeadsSpec,
    LayerSpec,
    MLASpec,
    MLPNames,
    ModelScales,
    MoESpec,
    PerLayerInputSpec,
    RecurrentSpec,
    TopLevelNames,
)

MIMO_MTP_PREFIX = "model.mtp_layers."


def _plain_block(config: HFConfig) -> BlockSpec:
    return BlockSpec(activation=read_activation(config))


@dataclass(frozen=True)
class ModelFamily:
    """The functions that read each part of a `DecoderSpec` from one family's config.json."""

    layer: Callable[[HFConfig, int], LayerSpec]  # reads the layer at an index
    defaults: HFConfig  # what transformers assumes for keys that config.json leaves out
    moe: Callable[[HFConfig], MoESpec] | None = None
    scales: Callable[[HFConfig], ModelScales] | None = None
    block: Callable[[HFConfig], BlockSpec] = _plain_block
    rope: Callable[[HFConfig], HFConfig] | None = read_rope  # None for a family without RoPE
    window_rope: Callable[[HFConfig], HFConfig] | None = None  # a second RoPE, for the sliding-window layers
    mla: Callable[[HFConfig], MLASpec] | None = None
    block_indexer: Callable[[HFConfig], BlockIndexerSpec] | None = None
    recurrent: Callable[[HFConfig], RecurrentSpec] | None = None
    window_heads: Callable[[HFConfig], KVHeadsSpec] | None = None  # where sliding-window layers have other heads
    per_layer_input: Callable[[HFConfig], PerLayerInputSpec | None] | None = None
    mtp_block: Callable[[HFConfig], tuple[LayerSpec, ...]] | None = None
    compressed_attention: Callable[[HFConfig], CompressedAttentionSpec] | None = None
    residual_streams: Callable[[HFConfig], HyperConnectionSpec | GatedResidualSpec] | None = None
    names: TopLevelNames = field(default_factory=TopLevelNames)
    # Adds the standard keys, where the family has other names for them.
    normalize_config: Callable[[HFConfig], HFConfig] = dict


def _llama(config: HFConfig, index: int) -> LayerSpec:
    bias = bool(config.get("attention_bias"))
    return LayerSpec(qkv_bias=bias, output_bias=bias, mlp_bias=bool(config.get("mlp_bias")))


def _mistral(config: HFConfig, index: int) -> LayerSpec:
    return LayerSpec(sliding_window=_window(config, 4096) if _uses_sliding_window(config, index, True) else None)


def _qwen2(config: HFConfig, index: int) -> LayerSpec:
    slides_by_default = config.get("use_sliding_window") and index >= config.get("max_window_layers", 28)
    return LayerSpec(sliding_window=_qwen_window(config, index, bool(slides_by_default)), qkv_bias=True)


def _qwen3(config: HFConfig, index: int) -> LayerSpec:
    bias = bool(config.get("attention_bias"))
    return replace(_qwen2(config, index), qkv_bias=bias, output_bias=bias, qk_norm=True)


def _granite_moe(config: HFConfig, index: int) -> LayerSpec:
    return replace(_llama(config, index), mlp_bias=False, is_moe=True)


def _mixtral(config: HFConfig, index: int) -> LayerSpec:
    return LayerSpec(sliding_window=_window(config), is_moe=True)


def _qwen3_moe(config: HFConfig, index: int) -> LayerSpec:
    return replace(_qwen3(config | {"max_window_layers": 0}, index), is_moe=is_qwen_moe_layer(config, index))


def _qwen2_moe(config: HFConfig, index: int) -> LayerSpec:
    window = _qwen_window(config, index, index % 2 == 0 and index < config.get("max_window_layers", 28))
    return LayerSpec(
        sliding_window=window, qkv_bias=bool(config.get("qkv_bias", True)), is_moe=is_qwen_moe_layer(config, index)
    )


def _qwen_window(config: HFConfig, index: int, default: bool) -> int | None:
    return (
        _window(config, 4096)
        if config.get("use_sliding_window") and _uses_sliding_window(config, index, default)
        else None
    )


def is_qwen_moe_layer(config: HFConfig, index: int) -> bool:
    """Returns whether a Qwen model's layer has experts in place of a dense MLP."""
    is_listed_dense = index in (config.get("mlp_only_layers") or ())
    return not is_listed_dense and (index + 1) % read_positive_int(config, "decoder_sparse_step", 1) == 0


def _dots1(config: HFConfig, index: int) -> LayerSpec:
    return replace(_qwen3(config | {"use_sliding_window": True}, index), is_moe=_is_past_dense_layers(config, index))


def _phi3(config: HFConfig, index: int) -> LayerSpec:
    return LayerSpec(sliding_window=_window(config))


def _glm(config: HFConfig, index: int) -> LayerSpec:
    return LayerSpec(qkv_bias=bool(config.get("attention_bias")))


def _glm4_moe(config: HFConfig, index: int) -> LayerSpec:
    return replace(
        _glm(config, index), qk_norm=bool(config.get("use_qk_norm")), is_moe=_is_past_dense_layers(config, index)
    )


def _deepseek(config: HFConfig, index: int) -> LayerSpec:
    layer_types = config.get("mlp_layer_types")
    return replace(
        _llama(config, index),
        is_moe=layer_types[index] == "sparse" if layer_types else _is_past_dense_layers(config, index),
    )


def _gemma2(config: HFConfig, index: int, period: int = 2) -> LayerSpec:
    """Reads a layer that has a sliding window, unless it is the last of each `period` layers."""
    window = (
        read_positive_int(config, "sliding_window")
        if _uses_sliding_window(config, index, (index + 1) % period > 0)
        else None
    )
    return replace(_llama(config, index), sliding_window=window, mlp_bias=False)


def _gemma3(config: HFConfig, index: int) -> LayerSpec:
    return replace(_gemma2(config, index, read_positive_int(config, "sliding_window_pattern", 6)), qk_norm=True)


def _gpt_oss(config: HFConfig, index: int) -> LayerSpec:
    return replace(_gemma2(config, index), is_moe=True)


def _is_past_dense_layers(config: HFConfig, index: int) -> bool:
    return index >= (config.get("first_k_dense_replace") or 0)


def _window(config: HFConfig, default: int | None = None) -> int | None:
    """Returns the sliding window in tokens, or None if the config turns it off."""
    return read_positive_int(config, "sliding_window", default) if config.get("sliding_window", default) else None


def _uses_sliding_window(config: HFConfig, index: int, default: bool) -> bool:
    """Returns what `layer_types` says of the layer, or `default` if the config has no such list."""
    layer_types = config.get("layer_types")
    if layer_types and layer_types[index] not in ("full_attention", "sliding_attention"):
        raise StartupError(f"the layer type {layer_types[index]!r} is not supported")
    return layer_types[index] == "sliding_attention" if layer_types else default


def _granite_scales(config: HFConfig) -> ModelScales:
    multipliers = (read_positive_float(config, f"{name}_multiplier") for name in ("embedding", "residual", "attention"))
    embedding, residual, attention = multipliers
    return ModelScales(embedding, residual, attention, 1 / read_positive_float(config, "logits_scaling"))


def _minicpm_scales(config: HFConfig) -> ModelScales:
    residual = read_positive_float(config, "scale_depth") / read_positive_int(config, "num_hidden_layers") ** 0.5
    return ModelScales(
        read_positive_float(config, "scale_emb"),
        residual,
        None,
        read_positive_float(config, "dim_model_base") / config["hidden_size"],
    )


def _minicpm_keys(config: HFConfig) -> HFConfig:
    """Returns the config unchanged, after refusing the variants of MiniCPM that are not supported."""
    for key, feature in {"num_experts": "experts", "sparse_config": "sparse attention"}.items():
        if config.get(key):
            raise StartupError(f"MiniCPM with {feature} is not supported, and config.json has {key}")
    return config


def _kimi_keys(config: HFConfig) -> HFConfig:
    """Returns the config unchanged, after refusing dense layers between the MoE layers, which only its own code has."""
    if config.get("moe_layer_freq", 1) != 1:
        raise StartupError(
            f"a moe_layer_freq other than 1 is not supported, and config.json has {config['moe_layer_freq']}"
        )
    return config


def _gemma_scales(config: HFConfig, caps_attention: bool) -> ModelScales:
    def cap(key: str) -> float | None:
        return None if config.get(key) is None else read_positive_float(config, key)

    return ModelScales(
        embedding=read_positive_int(config, "hidden_size") ** 0.5,
        attention=read_positive_float(config, "query_pre_attn_scalar") ** -0.5,
        attention_soft_cap=cap("attn_logit_softcapping") if caps_attention else None,
        logits_soft_cap=cap("final_logit_softcapping"),
    )


def _deepseek_scales(config: HFConfig) -> ModelScales:
    rope = read_rope(config)
    gain = 1.0
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim"):
        mscale = read_positive_float(rope, "mscale_all_dim")
        gain += 0.1 * mscale * math.log(max(read_positive_float(rope, "factor"), 1))
    qk_head_dim = read_positive_int(config, "qk_nope_head_dim") + read_positive_int(config, "qk_rope_head_dim")
    return ModelScales(attention=gain**2 * qk_head_dim**-0.5)


def _deepseek_mla(config: HFConfig) -> MLASpec:
    return MLASpec(
        kv_lora_rank=read_positive_int(config, "kv_lora_rank"),
        q_lora_rank=read_positive_int(config, "q_lora_rank") if config["q_lora_rank"] else 0,
        qk_nope_head_dim=read_positive_int(config, "qk_nope_head_dim"),
        v_head_dim=read_positive_int(config, "v_head_dim"),
    )


def read_indexed_mla(config: HFConfig, rope_interleaved: bool = False) -> MLASpec:
    """Reads latent attention with DeepSeek-V3.2's indexer. `rope_interleaved` is that of the indexer."""
    num_heads, head_size, top_k = (read_positive_int(config, f"index_{key}") for key in ("n_heads", "head_dim", "topk"))
    indexer = IndexerSpec(num_heads, head_size, top_k, rope_interleaved)
    if not config["q_lora_rank"] or indexer.head_size < read_positive_int(config, "qk_rope_head_dim"):
        raise StartupError("an indexer needs a q_lora_rank, and an index_head_dim of at least qk_rope_head_dim")
    return replace(_deepseek_mla(config), indexer=indexer)


def _fused_block(config: HFConfig) -> BlockSpec:
    return replace(_plain_block(config), mlp=MLPNames.with_prefix("mlp", "gate_up_proj", "gate_up_proj", "down_proj"))


def _phi3_block(config: HFConfig) -> BlockSpec:
    return replace(_fused_block(config), fused_qkv="self_attn.qkv_proj")


def _glm_block(config: HFConfig) -> BlockSpec:
    return replace(_fused_block(config), rope_interleaved=True)


def _glm4_block(config: HFConfig) -> BlockSpec:
    return replace(_glm_block(config), post_norms=("post_self_attn_layernorm", "post_mlp_layernorm"))


def _gemma_block(config: HFConfig) -> BlockSpec:
    return BlockSpec(
        activation=read_activation(config, "hidden_activation"),
        mlp_norm="pre_feedforward_layernorm",
        post_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
        norm_offset=1.0,
    )


def _deepseek_block(config: HFConfig) -> BlockSpec:
    interleaved = config["model_type"] == "deepseek_v2" or bool(config.get("rope_interleave", True))
    return replace(_plain_block(config), rope_interleaved=interleaved)


def _gpt_oss_block(config: HFConfig) -> BlockSpec:
    gate = GatedActivation(
        linear=read_positive_float(config, "swiglu_alpha"), limit=read_positive_float(config, "swiglu_limit"), shift=1.0
    )
    return BlockSpec(has_sinks=True, activation=gate)


def _phi3_rope(config: HFConfig) -> HFConfig:
    """Reads Phi-3's RoPE, where old checkpoints have other names for longrope.

    The default context is the trained one, since a longer context gives short prompts the long factors too.
    """
    trained = read_positive_int(config, "original_max_position_embeddings")
    rope = read_rope(config) | {"original_max_position_embeddings": trained}
    if rope["rope_type"] in ("su", "yarn", "longrope"):
        rope |= {"rope_type": "longrope", "default_context": trained}
    return rope


def _gemma3_rope(config: HFConfig) -> HFConfig:
    ropes = config.get("rope_parameters") or {}
    if ropes.keys() - {"full_attention", "sliding_attention"}:
        raise StartupError("Gemma 3's rope_parameters must be given for full_attention and for sliding_attention")
    return read_rope(config | {"rope_parameters": ropes.get("full_attention")})


def _gemma3_window_rope(config: HFConfig) -> HFConfig:
    parameters = (config.get("rope_parameters") or {}).get("sliding_attention")
    theta = config.get("rope_local_base_freq", 1e4)
    return read_rope(config | {"rope_parameters": parameters, "rope_scaling": None, "rope_theta": theta})


def _gpt_oss_rope(config: HFConfig) -> HFConfig:
    default_rope = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
    return read_rope(config | {"rope_parameters": config.get("rope_parameters") or default_rope})


# Each family's `defaults`. Only a family that has a default partial_rotary_factor accepts one other than 1.
_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8}
_MINICPM = {"max_position_embeddings": 2048, "tie_word_embeddings": True}
_QWEN = {"max_position_embeddings": 32768}
_QWEN2_MOE = _QWEN | {"num_key_value_heads": 16, "num_experts": 60, "num_experts_per_tok": 4}
_PHI3 = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "partial_rotary_factor": 1}
_GLM = {"max_position_embeddings": 131072, "partial_rotary_factor": 0.5}
_GLM_DENSE = _GLM | {"num_key_value_heads": 2, "head_dim": 128, "rms_norm_eps": 1.5625e-7, "attention_bias": True}
_GLM_MOE: HFConfig = _GLM | {
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "first_k_dense_replace": 1,
    "norm_topk_prob": True,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "num_nextn_predict_layers": 1,
}
_GEMMA: HFConfig = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
    "hidden_activation": "gelu_pytorch_tanh",
}
_GEMMA2 = _GEMMA | {"max_position_embeddings": 8192, "attn_logit_softcapping": 50, "final_logit_softcapping": 30}
_GPT_OSS: HFConfig = {
    **_MISTRAL,
    "head_dim": 64,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "attention_bias": True,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
}
_MLA = {"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_DEEPSEEK_V2 = _MLA | {"max_position_embeddings": 2048, "n_routed_experts": 64, "n_shared_experts": 2}
_DEEPSEEK_V3: HFConfig = {
    **_MLA,
    "max_position_embeddings": 4096,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "moe_intermediate_size": 2048,
    "first_k_dense_replace": 3,
    "num_nextn_predict_layers": 1,
    "n_group": 8,
    "topk_group": 4,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}
_DEEPSEEK_V32 = {
    **_DEEPSEEK_V3,
    "max_position_embeddings": 163840,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
}
_GLM_MOE_LITE = {
    **_DEEPSEEK_V3,
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "n_routed_experts": 64,
    "moe_intermediate_size": 1536,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "num_experts_per_tok": 4,
    "routed_scaling_factor": 1.8,
}

_GRANITE = ModelFamily(_granite_moe, {"max_position_embeddings": 2048}, moe.granite, _granite_scales)
_DEEPSEEK = ModelFamily(_deepseek, _DEEPSEEK_V3, moe.deepseek_v3, _deepseek_scales, _deepseek_block, mla=_deepseek_mla)

DECODERS = {
    # With optional tied embeddings, and biases in attention and the MLP.
    "llama": ModelFamily(_llama, {"max_position_embeddings": 2048}),
    "mistral": ModelFamily(_mistral, _MISTRAL),  # a sliding window
    # Multipliers on the embedding, the residual and the logits.
    "minicpm": ModelFamily(_llama, _MINICPM, scales=_minicpm_scales, normalize_config=_minicpm_keys),
    "qwen2": ModelFamily(_qwen2, _QWEN),  # a sliding window on some layers
    "mimo": ModelFamily(_qwen2, _QWEN, names=TopLevelNames(unused_prefixes=(MIMO_MTP_PREFIX,))),  # with an MTP head
    "qwen3": ModelFamily(_qwen3, _QWEN | {"head_dim": 128}),  # query and key norms
    # Fused matrices, partial RoPE and a sliding window.
    "phi3": ModelFamily(_phi3, _PHI3 | {"rms_norm_eps": 1e-5}, block=_phi3_block, rope=_phi3_rope),
    "glm": ModelFamily(_glm, _GLM_DENSE, block=_glm_block),  # interleaved RoPE on half of each head
    "glm4": ModelFamily(_glm, _GLM_DENSE, block=_glm4_block),  # also norms after attention and the MLP
    # Alternating windows, and soft caps.
    "gemma2": ModelFamily(_gemma2, _GEMMA2, scales=partial(_gemma_scales, caps_attention=True), block=_gemma_block),
    # A second RoPE for the sliding-window layers.
    "gemma3_text": ModelFamily(
        _gemma3,
        _GEMMA | {"max_position_embeddings": 131072, "rope_theta": 1e6},
        scales=partial(_gemma_scales, caps_attention=False),
        block=_gemma_block,
        rope=_gemma3_rope,
        window_rope=_gemma3_window_rope,
    ),
    "granitemoe": _GRANITE,  # multipliers
    "granitemoeshared": _GRANITE,  # also a shared expert
    "mixtral": ModelFamily(_mixtral, _MISTRAL | {"rms_norm_eps": 1e-5, "rope_theta": 1e6}, moe.mixtral),
    "qwen2_moe": ModelFamily(_qwen2_moe, _QWEN2_MOE | {"moe_intermediate_size": 1408}, moe.qwen2),
    "qwen3_moe": ModelFamily(_qwen3_moe, _QWEN | {"num_key_value_heads": 4}, moe.qwen3),  # may have dense layers
    "dots1": ModelFamily(_dots1, {"max_position_embeddings": 2048, "max_window_layers": 62}, moe.deepseek),
    "glm4_moe": ModelFamily(_glm4_moe, _GLM_MOE, moe.deepseek),
    "deepseek_v2": ModelFamily(
        _deepseek, _DEEPSEEK_V2, moe.deepseek_v2, _deepseek_scales, _deepseek_block, mla=_deepseek_mla
    ),
    "deepseek_v3": _DEEPSEEK,
    "kimi_k2": replace(_DEEPSEEK, normalize_config=_kimi_keys),
    "glm4_moe_lite": replace(_DEEPSEEK, defaults=_GLM_MOE_LITE),
    "deepseek_v32": ModelFamily(
        _deepseek, _DEEPSEEK_V32, moe.deepseek_v3, _deepseek_scales, _deepseek_block, mla=read_indexed_mla
    ),
    # Attention sinks, alternating windows and biased experts.
    "gpt_oss": ModelFamily(_gpt_oss, _GPT_OSS, moe.gpt_oss, block=_gpt_oss_block, rope=_gpt_oss_rope),
}
