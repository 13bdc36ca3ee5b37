"""Estimates the size of a model's weights from its config alone, for a folder that has no tensors to count."""

from shoal.configs.engine import EngineConfig
from shoal.configs.layout import ParallelLayout
from shoal.models.config import dtype_itemsize
from shoal.models.shard import ModelShard
from shoal.models.spec import DecoderSpec, HFConfig

# The bytes of a code with its share of the scales.
_FOUR_BIT_BYTES = 0.5625
_EIGHT_BIT_BYTES = 1.0
_SKIP_LIST_KEYS = ("ignore", "exclude_modules", "modules_to_not_convert")


def estimate_bytes_per_param(config: EngineConfig, spec: DecoderSpec, hf_config: HFConfig, scheme: HFConfig) -> float:
    """Returns the mean bytes of a parameter once loaded. `scheme` is the checkpoint's quantization config.

    It takes the MLPs and experts to be quantized, the embedding and head not, and attention unless it is listed.
    """
    itemsize = dtype_itemsize(config, spec)
    scheme = scheme | scheme.get("quantization", {})  # ModelOpt's own file nests its settings
    if config.quantization != "none":
        mlp_bytes = attention_bytes = _FOUR_BIT_BYTES if config.quantization == "int4" else _EIGHT_BIT_BYTES
    elif scheme:
        sizes = _code_sizes(scheme) | ({_FOUR_BIT_BYTES} if hf_config.get("expert_dtype") == "fp4" else set())
        mlp_bytes = min(sizes)
        attention_bytes = itemsize if _skips_attention(scheme) else max(sizes)
    else:
        return itemsize
    shard = ModelShard(spec, ParallelLayout(), 0)
    tables = (1 if spec.has_tied_embeddings else 2) * spec.vocab_size * spec.hidden_size
    num_dense_mlps = sum(layer.has_mlp and not layer.is_moe for layer in spec.layers)
    mlps = num_dense_mlps * 3 * spec.hidden_size * spec.intermediate_size
    mlps += len(shard.moe_layers) * shard.num_expert_slots * shard.num_params_per_expert
    ngrams = sum(table.num_rows * table.head_size for table in shard.ngram_embeddings)
    ngram_bytes = _EIGHT_BIT_BYTES if config.quantization != "none" or scheme["quant_method"] == "fp8" else itemsize
    attention = shard.num_params - tables - ngrams - mlps  # with the shared experts, which are mostly treated alike
    total = tables * itemsize + ngrams * ngram_bytes + mlps * mlp_bytes + attention * attention_bytes
    return total / shard.num_params


def _code_sizes(scheme: HFConfig) -> set[float]:
    """Returns the bytes per weight of each format that a quantization config names."""
    bits = [(group.get("weights") or {}).get("num_bits") for group in (scheme.get("config_groups") or {}).values()]
    bits.append(scheme.get("bits", 4 if scheme["quant_method"] in ("awq", "gptq") else None))
    names = [scheme["quant_method"], scheme.get("quant_algo")]
    names += (layer.get("quant_algo") for layer in (scheme.get("quantized_layers") or {}).values())
    bits += (width for width in (4, 8) for name in names if f"fp{width}" in str(name).lower())
    return {_FOUR_BIT_BYTES if width <= 4 else _EIGHT_BIT_BYTES for width in bits if width} or {_EIGHT_BIT_BYTES}


def _skips_attention(scheme: HFConfig) -> bool:
    """Returns whether the config lists attention's main matrices among the modules that are not quantized."""
    listed = (str(module) for key in _SKIP_LIST_KEYS for module in scheme.get(key) or ())
    return any(module.rstrip(".*").endswith(("attn", "q_proj", "q_b_proj")) for module in listed)
