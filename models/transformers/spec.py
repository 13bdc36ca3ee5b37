"""Estimates the spec of a transformers-backend model from its files. A rank finds out the rest by running it."""

import copy
from dataclasses import replace

from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.configs.layout import read_parallel_layout
from shoal.kernels.interface.shapes import PAD_MULTIPLE
from shoal.models.families.config_keys import NO_ROPE, read_positive_int
from shoal.models.loading.headers import FLOAT_TYPES, TensorHeader
from shoal.models.quantization.tensors import QuantizedHeader
from shoal.models.spec import DecoderSpec, HFConfig, LayerSpec, ModelScales, TopLevelNames
from shoal.models.transformers.expert_spec import EXPERT_KERNEL_LIMITS, with_experts
from shoal.models.transformers.release import check_transformers_release

# The usual key for each size, and then the others that architectures use.
_HIDDEN_SIZE_KEYS = ("hidden_size", "n_embd", "d_model")
_NUM_LAYERS_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers")
_NUM_HEADS_KEYS = (
    "num_attention_heads",
    "n_head",
    "n_heads",
    "num_heads",
    "decoder_attention_heads",
    "attention_heads",
)
_MAX_POSITIONS_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")
_EMBEDDING_SUFFIXES = ("embed_tokens.weight", "wte.weight", "word_embeddings.weight", "embed_in.weight")


def estimate_spec(hf_config: HFConfig, headers: dict[str, TensorHeader]) -> DecoderSpec:
    """Returns a spec whose layers are only an estimate, for reserving memory."""
    model_type = hf_config["model_type"]
    check_transformers_release(f"model type {model_type!r}, which has no native implementation,")
    config = _with_text_defaults(hf_config)

    def size(*keys: str) -> int:
        key = next((key for key in keys if config.get(key)), None)
        if key:
            return read_positive_int(config, key)
        raise StartupError(f"model type {model_type!r} is not supported: its config.json has no {keys[0]}")

    hidden_size = size(*_HIDDEN_SIZE_KEYS)
    heads = size(*_NUM_HEADS_KEYS)
    mla_head_size = _positive_or(config.get("qk_nope_head_dim"), 0) + _positive_or(config.get("qk_rope_head_dim"), 0)
    head_size = max(
        mla_head_size or _positive_or(config.get("head_dim"), hidden_size // heads),
        _positive_or(config.get("v_head_dim"), 0),
    )
    embedding_name = min((name for name in headers if name.endswith(_EMBEDDING_SUFFIXES)), key=len, default="")
    unquantized = (header for header in headers.values() if not isinstance(header, QuantizedHeader))
    largest = max(unquantized, key=lambda header: header.nbytes, default=None)
    unprefixed = (("", "transformer."), ("", "model.")) if embedding_name.count(".") == 1 else ()
    spec = DecoderSpec(
        vocab_size=size("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=hidden_size,
        num_query_heads=heads,
        num_kv_heads=heads if mla_head_size else _positive_or(config.get("num_key_value_heads"), heads),
        head_size=head_size + -head_size % PAD_MULTIPLE,
        norm_eps=0.0,
        has_tied_embeddings=bool(embedding_name and config.get("tie_word_embeddings", True)),
        dtype=FLOAT_TYPES[largest.dtype] if largest else "float32",
        rope=NO_ROPE,
        max_positions=size(*_MAX_POSITIONS_KEYS),
        layers=(LayerSpec(),) * size(*_NUM_LAYERS_KEYS),
        moe=None,
        scales=ModelScales(),
        names=TopLevelNames(embedding_name.removesuffix(".weight"), prefix_aliases=unprefixed),
        prefix="",
        num_transformers_params=sum(header.numel for header in headers.values()),
    )
    return with_experts(spec, config, headers)


def check_supported_settings(config: EngineConfig, spec: DecoderSpec, model_type: str) -> None:
    """Raises StartupError for any flag that only native models support."""
    layout = read_parallel_layout(config)
    flags = {
        "--pipeline-parallel-size": layout.pp_size > 1,
        "--data-parallel-size": layout.dp_size > 1,
        "--prefill-tensor-parallel-size": config.has_mixed_layouts,
        "--cpu-offload-gb": config.cpu_offload_gb,
        "--calibration": config.calibration,
        "--convert": config.convert not in ("auto", "none"),
    }
    for flag in filter(flags.get, flags):
        raise StartupError(f"{flag} needs a native model, and transformers runs those of type {model_type!r}")
    if layout.expert_parallel and not spec.moe:
        raise StartupError(f"--enable-expert-parallel finds no experts to divide in this model: {EXPERT_KERNEL_LIMITS}")


def with_traced_layers(spec: DecoderSpec, windows: list[int | None], tp_size: int) -> DecoderSpec:
    """Returns the spec with a layer for each traced attention call.

    It gives each rank one head, so that no rank's KV is taken for another's, whatever heads they really have.
    """
    layers = tuple(LayerSpec(sliding_window=window) for window in windows)
    return replace(spec, layers=layers, num_query_heads=tp_size, num_kv_heads=tp_size)


def _with_text_defaults(hf_config: HFConfig) -> HFConfig:
    """Returns the config with its `text_config` merged in.

    A nested config is often saved without the keys that have their defaults, and only transformers knows those.
    """
    text = hf_config.get("text_config")
    if not isinstance(text, dict):
        return hf_config
    import transformers  # here, since it is slow to load

    try:
        return hf_config | dict(
            transformers.AutoConfig.for_model(**copy.deepcopy(hf_config)).get_text_config().to_dict()
        )
    except Exception:  # a rank will meet the same error, and report it
        return hf_config | text


def _positive_or(given: object, default: int) -> int:
    return given if type(given) is int and given > 0 else default
