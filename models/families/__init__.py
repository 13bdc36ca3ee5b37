"""How each family's config.json maps to a `DecoderSpec`."""

from shoal.configs.errors import StartupError
from shoal.kernels.interface.shapes import SILU
from shoal.models.families import moe
from shoal.models.families.config_keys import NO_ROPE, read_choice, read_positive_float, read_positive_int
from shoal.models.families.decoders import DECODERS, ModelFamily
from shoal.models.families.encoders import ENCODERS, read_encoder
from shoal.models.families.hybrids import HYBRIDS
from shoal.models.families.vision import VISION_FAMILIES, read_text_config
from shoal.models.spec import DecoderSpec, HFConfig, ModelScales

FAMILIES = DECODERS | HYBRIDS  # that generate

# Those whose code comes with their checkpoints, and what Shoal would need to describe them.
_LACKING = {"telechat": "TeleChat2's names for its tensors, its woven keys and values, or its RoPE scaling"}


def read_spec(config: HFConfig) -> DecoderSpec | None:
    """None if it is no native family."""
    if not isinstance(kind := config.get("model_type"), str):
        raise StartupError(f"config.json needs a model_type, not {kind!r}")
    if kind in _LACKING:
        raise StartupError(f"model type {kind!r} is not supported: neither Shoal nor transformers has {_LACKING[kind]}")
    if kind not in {*FAMILIES, *ENCODERS, *VISION_FAMILIES}:
        return None
    try:
        if kind in VISION_FAMILIES:
            return _checked_decoder(text := read_text_config(config), read_choice(text, "model_type", *FAMILIES))
        return read_encoder(config, ENCODERS[kind]) if kind in ENCODERS else _checked_decoder(config, kind)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise StartupError(f"config.json has a value of the wrong kind: {error}") from None


def _checked_decoder(config: HFConfig, kind: str) -> DecoderSpec:
    if config.get("is_causal") is False or config.get("use_bidirectional_attention"):
        raise StartupError(f"a {kind} model whose attention looks both ways is not supported")
    family = FAMILIES[kind]
    spec = _read_decoder(family.normalize_config(family.defaults | config), family)
    spec.context_limits()  # which fails if the scaling's numbers are none
    if spec.moe and not spec.moe.interleaved and spec.block.activation != SILU:
        raise StartupError(f"the experts of a {kind} model are supported only with the activation silu")
    if (own := spec.recurrent) and own.num_heads % own.num_groups:
        raise StartupError(
            f"config.json has {own.num_heads} recurrent heads, which {own.num_groups} groups do not divide"
        )
    for rope in spec.ropes if family.rope else ():
        read_positive_float(rope, "rope_theta")
        share = read_positive_float(rope, "partial_rotary_factor")
        if share != 1 and "partial_rotary_factor" not in family.defaults:
            raise StartupError(f"a partial_rotary_factor other than 1 is not supported in a {kind} model")
        if share > 1 or (turning := int(share * spec.head_size)) % 2 or not turning:
            raise StartupError(
                f"a partial_rotary_factor of {share:g} leaves no whole pairs in a head of {spec.head_size}"
            )
    return spec


def _read_decoder(config: HFConfig, family: ModelFamily) -> DecoderSpec:
    width, heads = read_positive_int(config, "hidden_size"), read_positive_int(config, "num_attention_heads")
    latent = family.mla(config) if family.mla else None
    kv_heads = 1 if latent else read_positive_int(config, "num_key_value_heads", heads)
    if heads % kv_heads:
        raise StartupError(f"config.json has {heads} query heads, which {kv_heads} KV heads do not divide")
    depth, drafting = read_positive_int(config, "num_hidden_layers"), "num_nextn_predict_layers"
    if (kinds := config.get("layer_types")) and not (isinstance(kinds, list) and len(kinds) >= depth):
        raise StartupError(f"config.json's layer_types must list all {depth} layers")
    layers = tuple(family.layer(config, index) for index in range(depth))
    sparse = any(layer.is_moe for layer in layers)
    return DecoderSpec(
        vocab_size=read_positive_int(config, "vocab_size"),
        hidden_size=width,
        intermediate_size=read_positive_int(config, "intermediate_size"),
        num_query_heads=heads,
        num_kv_heads=kv_heads,
        head_size=read_positive_int(config, "qk_rope_head_dim" if latent else "head_dim", width // heads),
        norm_eps=float(config.get("rms_norm_eps", 1e-6)),
        has_tied_embeddings=bool(config.get("tie_word_embeddings")),
        dtype=config.get("dtype") or config.get("torch_dtype") or "bfloat16",
        rope=family.rope(config) if family.rope else NO_ROPE,
        max_positions=read_positive_int(config, "max_position_embeddings"),
        layers=layers,
        moe=moe.validate_moe_spec(family.moe(config)) if family.moe and sparse else None,
        scales=family.scales(config) if family.scales else ModelScales(),
        block=family.block(config),
        names=family.names,
        mla=latent,
        recurrent=family.recurrent(config)
        if family.recurrent and any(layer.has_recurrence for layer in layers)
        else None,
        sliding_window_rope=family.window_rope(config) if family.window_rope else None,
        num_mtp_layers=read_positive_int(config, drafting) if config.get(drafting) else 0,
    )
