"""The description that drives the native decoder, and how each family's config.json maps to it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from shoal.configs.engine import StartupError

Config = dict[str, Any]


@dataclass(frozen=True)
class LayerSpec:
    window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False


@dataclass(frozen=True)
class DecoderSpec:
    vocab_size: int
    width: int
    mlp_width: int
    query_heads: int
    kv_heads: int
    head_size: int
    norm_eps: float
    tied: bool
    dtype: str
    rope: Config  # under transformers' names; always has rope_type and rope_theta
    max_positions: int
    layers: tuple[LayerSpec, ...]

    def contexts(self) -> tuple[int, int]:
        """The default context, and the longest that the RoPE scaling allows."""
        kind, factor = self.rope["rope_type"], self.rope.get("factor") or 1
        if kind == "yarn":
            longest = max(self.max_positions, int(self.rope["original_max_position_embeddings"] * factor))
            return longest, longest
        return self.max_positions, int(self.max_positions * (factor if kind in ("linear", "dynamic") else 1))


def _llama(config: Config, index: int) -> LayerSpec:
    bias = bool(config.get("attention_bias"))
    return LayerSpec(qkv_bias=bias, output_bias=bias, mlp_bias=bool(config.get("mlp_bias")))


def _mistral(config: Config, index: int) -> LayerSpec:
    return LayerSpec(window=config.get("sliding_window", 4096) if _slides(config, index, True) else None)


def _qwen2(config: Config, index: int) -> LayerSpec:
    slides = config.get("use_sliding_window") and _slides(config, index, index >= config.get("max_window_layers", 28))
    return LayerSpec(window=config.get("sliding_window", 4096) if slides else None, qkv_bias=True)


def _qwen3(config: Config, index: int) -> LayerSpec:
    bias = bool(config.get("attention_bias"))
    return replace(_qwen2(config, index), qkv_bias=bias, output_bias=bias, qk_norm=True)


def _slides(config: Config, index: int, default: bool) -> bool:
    kinds = config.get("layer_types")
    return kinds[index] == "sliding_attention" if kinds else default


@dataclass(frozen=True)
class Family:
    layer: Callable[[Config, int], LayerSpec]
    defaults: Config  # what transformers assumes for keys that config.json leaves out


FAMILIES = {
    "llama": Family(_llama, {"max_position_embeddings": 2048}),
    "mistral": Family(_mistral, {"max_position_embeddings": 131072, "num_key_value_heads": 8}),
    "qwen2": Family(_qwen2, {"max_position_embeddings": 32768}),
    "qwen3": Family(_qwen3, {"max_position_embeddings": 32768, "head_dim": 128}),
}


def read_spec(config: Config) -> DecoderSpec:
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise StartupError(f"model type {kind!r} is not supported; these are: {', '.join(FAMILIES)}")
    config = FAMILIES[kind].defaults | config
    if config.get("quantization_config"):
        raise StartupError("quantized checkpoints are not supported; use the unquantized model")
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise StartupError(f"the activation {config['hidden_act']!r} is not supported; only silu is")

    def count(key: str, default: int | None = None) -> int:
        value = config.get(key) or default
        if type(value) is not int or value < 1:
            raise StartupError(f"config.json needs a positive whole number for {key}, not {value!r}")
        return value

    width, heads = count("hidden_size"), count("num_attention_heads")
    kv_heads = count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise StartupError(f"config.json has {heads} query heads, which {kv_heads} KV heads do not divide")
    return DecoderSpec(
        vocab_size=count("vocab_size"),
        width=width,
        mlp_width=count("intermediate_size"),
        query_heads=heads,
        kv_heads=kv_heads,
        head_size=count("head_dim", width // heads),
        norm_eps=config.get("rms_norm_eps", 1e-6),
        tied=bool(config.get("tie_word_embeddings")),
        dtype=config.get("dtype") or config.get("torch_dtype") or "bfloat16",
        rope=_rope(config),
        max_positions=count("max_position_embeddings"),
        layers=tuple(FAMILIES[kind].layer(config, index) for index in range(count("num_hidden_layers"))),
    )


def _rope(config: Config) -> Config:
    """transformers 4 wrote `rope_scaling` beside `rope_theta`; 5 writes both in `rope_parameters`."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    given = {key: value for key, value in given.items() if value is not None}
    if given.get("partial_rotary_factor", config.get("partial_rotary_factor") or 1) != 1:
        raise StartupError("a partial_rotary_factor other than 1 is not supported")
    trained = config.get("original_max_position_embeddings") or config["max_position_embeddings"]
    return {
        "rope_type": given.get("type", "default"),
        "rope_theta": (config.get("rope_parameters") or {}).get("rope_theta") or config.get("rope_theta", 10000.0),
        "original_max_position_embeddings": trained,
    } | given
