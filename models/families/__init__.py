"""Maps each native family's config.json to a `DecoderSpec`."""

from shoal.configs.errors import StartupError
from shoal.models.families import moe
from shoal.models.families.block_indexer import check_block_indexer
from shoal.models.families.config_keys import NO_ROPE, read_choice, read_positive_float, read_positive_int
from shoal.models.families.decoders import DECODERS, ModelFamily
from shoal.models.families.deepseek_v4 import DEEPSEEK_V4_FAMILIES
from shoal.models.families.encoders import ENCODERS, read_encoder
from shoal.models.families.gemma4 import GEMMA4, GEMMA4_UNIFIED
from shoal.models.families.glm5 import GLM5_FAMILIES
from shoal.models.families.hybrids import HYBRIDS
from shoal.models.families.llama4 import LLAMA4
from shoal.models.families.minimax_m2 import MINIMAX_M2
from shoal.models.families.minimax_m3 import MINIMAX_M3_FAMILIES
from shoal.models.families.mistral import MISTRAL_FAMILIES
from shoal.models.families.nemotron import NEMOTRON_H
from shoal.models.families.qwen4 import QWEN4_FAMILIES
from shoal.models.families.vision import VISION_FAMILIES
from shoal.models.families.vision.reading import read_text_config, with_vision_names
from shoal.models.spec import DecoderSpec, HFConfig, ModelScales

# The families that generate text.
FAMILIES: dict[str, ModelFamily] = {
    **DECODERS,
    **HYBRIDS,
    "gemma4_text": GEMMA4,
    "gemma4_unified_text": GEMMA4_UNIFIED,
    **GLM5_FAMILIES,
    "minimax_m2": MINIMAX_M2,
    **MINIMAX_M3_FAMILIES,
    **QWEN4_FAMILIES,
    **DEEPSEEK_V4_FAMILIES,
    **MISTRAL_FAMILIES,
    "nemotron_h": NEMOTRON_H,
    "llama4_text": LLAMA4,
}

# Families whose code comes with their checkpoints, each with what Shoal would need to describe it.
_UNSUPPORTED = {"telechat": "TeleChat2's names for its tensors, its interleaved keys and values, or its RoPE scaling"}


def read_spec(config: HFConfig) -> DecoderSpec | None:
    """Returns the spec that a config.json describes, or None if its family is not a native one."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str):
        raise StartupError(f"config.json needs a model_type, not {model_type!r}")
    if model_type in _UNSUPPORTED:
        raise StartupError(
            f"model type {model_type!r} is not supported: neither Shoal nor transformers has {_UNSUPPORTED[model_type]}"
        )
    if model_type not in {*FAMILIES, *ENCODERS, *VISION_FAMILIES}:
        return None
    try:
        if model_type in VISION_FAMILIES:
            text = read_text_config(config)
            return with_vision_names(_read_checked_decoder(text, read_choice(text, "model_type", *FAMILIES)), config)
        if model_type in ENCODERS:
            return read_encoder(config, ENCODERS[model_type])
        return _read_checked_decoder(config, model_type)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise StartupError(f"config.json has a value of the wrong kind: {error}") from None


def _read_checked_decoder(config: HFConfig, model_type: str) -> DecoderSpec:
    """Reads a decoder's spec, and raises StartupError for settings that the native decoder would get wrong."""
    if config.get("is_causal") is False or config.get("use_bidirectional_attention") not in (None, False, "vision"):
        raise StartupError(f"a {model_type} model whose attention looks both ways is not supported")
    family = FAMILIES[model_type]
    spec = _read_decoder(family.normalize_config(family.defaults | config), family)
    spec.context_limits()  # raises if the RoPE scaling has values that are not numbers
    if next((layer.reuses_chosen_keys for layer in spec.layers if layer.has_attention), False):
        raise StartupError("config.json has the first attention layer share an indexer, and no layer before it has one")
    recurrent = spec.recurrent
    if recurrent and recurrent.num_heads % recurrent.num_groups:
        raise StartupError(
            f"config.json has {recurrent.num_heads} recurrent heads, which {recurrent.num_groups} groups do not divide"
        )
    if family.rope:
        for rope in spec.ropes:
            read_positive_float(rope, "rope_theta")
            fraction = read_positive_float(rope, "partial_rotary_factor")
            if fraction != 1 and "partial_rotary_factor" not in family.defaults:
                raise StartupError(f"a partial_rotary_factor other than 1 is not supported in a {model_type} model")
            rotary_dim = int(fraction * spec.head_size)
            if fraction > 1 or rotary_dim % 2 or not rotary_dim:
                raise StartupError(
                    f"a partial_rotary_factor of {fraction:g} leaves no whole pairs in a head of {spec.head_size}"
                )
    if spec.block_indexer:
        check_block_indexer(spec.block_selection(spec.num_kv_heads))
    return spec


def _read_decoder(config: HFConfig, family: ModelFamily) -> DecoderSpec:
    hidden_size = read_positive_int(config, "hidden_size")
    num_heads = read_positive_int(config, "num_attention_heads")
    mla = family.mla(config) if family.mla else None
    compressed = family.compressed_attention(config) if family.compressed_attention else None
    shares_one_key = mla or compressed
    num_kv_heads = 1 if shares_one_key else read_positive_int(config, "num_key_value_heads", num_heads)
    if num_heads % num_kv_heads:
        raise StartupError(f"config.json has {num_heads} query heads, which {num_kv_heads} KV heads do not divide")
    head_size = read_positive_int(
        config, "qk_rope_head_dim" if shares_one_key else "head_dim", hidden_size // num_heads
    )
    num_layers = read_positive_int(config, "num_hidden_layers")
    mtp_key = "num_nextn_predict_layers"
    layer_types = config.get("layer_types")
    if layer_types and not (isinstance(layer_types, list) and len(layer_types) >= num_layers):
        raise StartupError(f"config.json's layer_types must list all {num_layers} layers")
    layers = tuple(family.layer(config, index) for index in range(num_layers))
    has_moe = any(layer.is_moe for layer in layers)
    has_recurrence = any(layer.has_recurrence for layer in layers)
    has_block_indexer = any(layer.has_block_indexer for layer in layers)
    return DecoderSpec(
        vocab_size=read_positive_int(config, "vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=read_positive_int(config, "intermediate_size"),
        num_query_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_size=0 if mla and not family.rope else head_size,  # latent attention then has no rotary channels
        norm_eps=float(config.get("rms_norm_eps", 1e-6)),
        has_tied_embeddings=bool(config.get("tie_word_embeddings")),
        dtype=config.get("dtype") or config.get("torch_dtype") or "bfloat16",
        rope=family.rope(config) if family.rope else NO_ROPE,
        max_positions=read_positive_int(config, "max_position_embeddings"),
        layers=layers,
        moe=moe.validate_moe_spec(family.moe(config)) if family.moe and has_moe else None,
        scales=family.scales(config) if family.scales else ModelScales(),
        block=family.block(config),
        names=family.names,
        mla=mla,
        compressed_attention=compressed,
        block_indexer=family.block_indexer(config) if family.block_indexer and has_block_indexer else None,
        recurrent=family.recurrent(config) if family.recurrent and has_recurrence else None,
        sliding_window_rope=family.window_rope(config) if family.window_rope else None,
        sliding_window_heads=family.window_heads(config) if family.window_heads else None,
        per_layer_input=family.per_layer_input(config) if family.per_layer_input else None,
        mtp_block=family.mtp_block(config) if family.mtp_block else (),
        residual_streams=family.residual_streams(config) if family.residual_streams else None,
        num_mtp_layers=read_positive_int(config, mtp_key) if config.get(mtp_key) else 0,
    )
