"""How each family's config.json maps to a `DecoderSpec`."""

from shoal.configs.errors import StartupError
from shoal.kernels.shapes import SILU
from shoal.models.families import mixtures
from shoal.models.families.decoders import DECODERS, Family
from shoal.models.families.encoders import ENCODERS, read_encoder
from shoal.models.families.hybrids import HYBRIDS
from shoal.models.families.keys import NO_ROPE, choice, count, factor
from shoal.models.families.vision import SEEING, text_config
from shoal.models.spec import Config, DecoderSpec, Scales

FAMILIES = DECODERS | HYBRIDS  # that generate

# Those whose code comes with their checkpoints, and what Shoal would need to describe them.
_LACKING = {"telechat": "TeleChat2's names for its tensors, its woven keys and values, or its RoPE scaling"}


def read_spec(config: Config) -> DecoderSpec | None:
    """None if it is no native family."""
    if not isinstance(kind := config.get("model_type"), str):
        raise StartupError(f"config.json needs a model_type, not {kind!r}")
    if kind in _LACKING:
        raise StartupError(f"model type {kind!r} is not supported: neither Shoal nor transformers has {_LACKING[kind]}")
    if kind not in {*FAMILIES, *ENCODERS, *SEEING}:
        return None
    try:
        if kind in SEEING:
            return _checked_decoder(text := text_config(config), choice(text, "model_type", *FAMILIES))
        return read_encoder(config, ENCODERS[kind]) if kind in ENCODERS else _checked_decoder(config, kind)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise StartupError(f"config.json has a value of the wrong kind: {error}") from None


def _checked_decoder(config: Config, kind: str) -> DecoderSpec:
    if config.get("is_causal") is False or config.get("use_bidirectional_attention"):
        raise StartupError(f"a {kind} model whose attention looks both ways is not supported")
    family = FAMILIES[kind]
    spec = _read_decoder(family.keys(family.defaults | config), family)
    spec.contexts()  # which fails if the scaling's numbers are none
    if spec.mixture and not spec.mixture.woven and spec.block.gate != SILU:
        raise StartupError(f"the experts of a {kind} model are supported only with the activation silu")
    if (own := spec.recurrent) and own.heads % own.groups:
        raise StartupError(f"config.json has {own.heads} recurrent heads, which {own.groups} groups do not divide")
    for rope in spec.ropes if family.rope else ():
        factor(rope, "rope_theta")
        share = factor(rope, "partial_rotary_factor")
        if share != 1 and "partial_rotary_factor" not in family.defaults:
            raise StartupError(f"a partial_rotary_factor other than 1 is not supported in a {kind} model")
        if share > 1 or (turning := int(share * spec.head_size)) % 2 or not turning:
            raise StartupError(
                f"a partial_rotary_factor of {share:g} leaves no whole pairs in a head of {spec.head_size}"
            )
    return spec


def _read_decoder(config: Config, family: Family) -> DecoderSpec:
    width, heads = count(config, "hidden_size"), count(config, "num_attention_heads")
    latent = family.latent(config) if family.latent else None
    kv_heads = 1 if latent else count(config, "num_key_value_heads", heads)
    if heads % kv_heads:
        raise StartupError(f"config.json has {heads} query heads, which {kv_heads} KV heads do not divide")
    depth, drafting = count(config, "num_hidden_layers"), "num_nextn_predict_layers"
    if (kinds := config.get("layer_types")) and not (isinstance(kinds, list) and len(kinds) >= depth):
        raise StartupError(f"config.json's layer_types must list all {depth} layers")
    layers = tuple(family.layer(config, index) for index in range(depth))
    sparse = any(layer.sparse for layer in layers)
    return DecoderSpec(
        vocab_size=count(config, "vocab_size"),
        width=width,
        mlp_width=count(config, "intermediate_size"),
        query_heads=heads,
        kv_heads=kv_heads,
        head_size=count(config, "qk_rope_head_dim" if latent else "head_dim", width // heads),
        norm_eps=float(config.get("rms_norm_eps", 1e-6)),
        tied=bool(config.get("tie_word_embeddings")),
        dtype=config.get("dtype") or config.get("torch_dtype") or "bfloat16",
        rope=family.rope(config) if family.rope else NO_ROPE,
        max_positions=count(config, "max_position_embeddings"),
        layers=layers,
        mixture=mixtures.checked(family.mixture(config)) if family.mixture and sparse else None,
        scales=family.scales(config) if family.scales else Scales(),
        block=family.block(config),
        names=family.names,
        latent=latent,
        recurrent=family.recurrent(config) if family.recurrent and any(layer.recurs for layer in layers) else None,
        window_rope=family.window_rope(config) if family.window_rope else None,
        draft_layers=count(config, drafting) if config.get(drafting) else 0,
    )
