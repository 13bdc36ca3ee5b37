"""What a hosted model's files say of it, without loading it. A rank finds out the rest by running it."""

import copy
from dataclasses import replace

from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.configs.layout import read_parallel_layout
from shoal.kernels.interface.shapes import PAD_MULTIPLE
from shoal.models.families.config_keys import NO_ROPE, read_positive_int
from shoal.models.loading.headers import FLOAT_TYPES, TensorHeader
from shoal.models.spec import DecoderSpec, HFConfig, LayerSpec, ModelScales, TopLevelNames

# The usual key for each size, and then the others that architectures use.
_WIDTH = ("hidden_size", "n_embd", "d_model")
_DEPTH = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads", "attention_heads")
_CONTEXT = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")
_TABLES = ("embed_tokens.weight", "wte.weight", "word_embeddings.weight", "embed_in.weight")


def estimate_spec(whole: HFConfig, headers: dict[str, TensorHeader]) -> DecoderSpec:
    """Its layers are only an estimate, for reserving memory."""
    kind = whole["model_type"]
    config = _with_text_defaults(whole)

    def size(*keys: str) -> int:
        if key := next((key for key in keys if config.get(key)), None):
            return read_positive_int(config, key)
        raise StartupError(f"model type {kind!r} is not supported: its config.json has no {keys[0]}")

    width, heads = size(*_WIDTH), size(*_HEADS)
    latent = _or(config.get("qk_nope_head_dim"), 0) + _or(config.get("qk_rope_head_dim"), 0)
    head = max(latent or _or(config.get("head_dim"), width // heads), _or(config.get("v_head_dim"), 0))
    table = min((name for name in headers if name.endswith(_TABLES)), key=len, default="")
    stored = max(headers.values(), key=lambda header: header.nbytes, default=None)
    unprefixed = (("", "transformer."), ("", "model.")) if table.count(".") == 1 else ()
    return DecoderSpec(
        vocab_size=size("vocab_size"),
        hidden_size=width,
        intermediate_size=width,
        num_query_heads=heads,
        num_kv_heads=heads if latent else _or(config.get("num_key_value_heads"), heads),
        head_size=head + -head % PAD_MULTIPLE,
        norm_eps=0.0,
        has_tied_embeddings=bool(table and config.get("tie_word_embeddings", True)),
        dtype=FLOAT_TYPES[stored.dtype] if stored else "float32",
        rope=NO_ROPE,
        max_positions=size(*_CONTEXT),
        layers=(LayerSpec(),) * size(*_DEPTH),
        moe=None,
        scales=ModelScales(),
        names=TopLevelNames(table.removesuffix(".weight"), prefix_aliases=unprefixed),
        prefix="",
        num_transformers_params=sum(header.numel for header in headers.values()),
    )


def check_supported_settings(config: EngineConfig, kind: str) -> None:
    layout = read_parallel_layout(config)
    asked = {
        "--pipeline-parallel-size": layout.pp_size > 1,
        "--enable-expert-parallel": layout.expert_parallel,
        "--prefill-tensor-parallel-size": config.has_mixed_layouts,
        "--cpu-offload-gb": config.cpu_offload_gb,
        "--calibration": config.calibration,
        "--convert": config.convert not in ("auto", "none"),
    }
    for flag in filter(asked.get, asked):
        raise StartupError(f"{flag} needs a native model, and transformers runs those of type {kind!r}")


def with_traced_layers(spec: DecoderSpec, windows: list[int | None], parts: int) -> DecoderSpec:
    """With a layer for each use of attention. No rank's KV is taken for another's, whatever heads they have."""
    layers = tuple(LayerSpec(sliding_window=window) for window in windows)
    return replace(spec, layers=layers, num_query_heads=parts, num_kv_heads=parts)


def _with_text_defaults(whole: HFConfig) -> HFConfig:
    """A nested config is often saved without the keys that have their defaults, and only transformers knows those."""
    if not isinstance(text := whole.get("text_config"), dict):
        return whole
    import transformers  # here, since it is slow to load

    try:
        return whole | dict(transformers.AutoConfig.for_model(**copy.deepcopy(whole)).get_text_config().to_dict())
    except Exception:  # a rank will meet the same, and say so
        return whole | text


def _or(given: object, usual: int) -> int:
    return given if type(given) is int and given > 0 else usual
