"""Qwen 4: Qwen3.5's hybrid, with block-sparse attention, a gated residual and, in the mixtures, n-gram embeddings."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from shoal.configs.errors import StartupError
from shoal.models.families.config_keys import read_choice, read_positive_int
from shoal.models.families.decoders import ModelFamily
from shoal.models.families.hybrids import HYBRIDS
from shoal.models.spec import (
    BlockIndexerSpec,
    GatedResidualSpec,
    HFConfig,
    LayerSpec,
    NgramEmbeddingSpec,
    RecurrentSpec,
)

_QWEN_3_5 = HYBRIDS["qwen3_5_text"]
_QWEN_3_5_MOE = HYBRIDS["qwen3_5_moe_text"]

_UINT64 = 2**64
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15  # the step of the SplitMix64 generator
_SEED_STEP = 10007  # from one embedding's seed to the next one's


def _standard_keys(config: HFConfig) -> HFConfig:
    """Gives the attention layers Qwen3.5's name for them. All of them have an indexer, whatever they are called."""
    kinds = ["full_attention" if kind == "indexed_attention" else kind for kind in config.get("layer_types") or ()]
    return config | {"layer_types": kinds, "mlp_only_layers": [], "decoder_sparse_step": 1}


def _dense_layer(config: HFConfig, index: int) -> LayerSpec:
    layer = _QWEN_3_5.layer(config, index)
    return replace(layer, is_moe=False, has_block_indexer=layer.has_attention)


def _moe_layer(config: HFConfig, index: int) -> LayerSpec:
    layer = replace(_dense_layer(config, index), is_moe=True)
    numbers = sorted(set(config.get("ple_layer_ids") or ()))  # they count from 1
    if numbers and not 1 <= numbers[0] <= numbers[-1] <= config["num_hidden_layers"]:
        raise StartupError(f"config.json's ple_layer_ids must be from 1 to the number of layers, not {numbers}")
    if index + 1 not in numbers:
        return layer
    if not layer.has_recurrence:
        raise StartupError(f"config.json's ple_layer_ids has {index + 1}, which is no layer of linear attention")
    return replace(layer, ngram_embedding=_ngram_embedding(config, numbers.index(index + 1)))


def _ngram_embedding(config: HFConfig, ordinal: int) -> NgramEmbeddingSpec:
    """Reads the model's n-gram embedding with that `ordinal`. Its hash follows from the config, as in transformers."""
    ngram_size = read_positive_int(config, "ngram_size")
    num_heads = (ngram_size - 1) * read_positive_int(config, "heads_per_ngram")
    size = read_positive_int(config, "ple_embed_dim", config["hidden_size"])
    if not num_heads or size % num_heads:
        raise StartupError(f"config.json's ple_embed_dim of {size} does not make {num_heads} equal n-gram heads")
    eos = config.get("eos_token_id")
    eos = eos[0] if isinstance(eos, list) else eos
    if type(eos) is not int:
        raise StartupError(f"an n-gram embedding needs an eos_token_id in config.json, not {eos!r}")
    primes = _primes_from(read_positive_int(config, "ngram_vocab_size_base"))
    head_rows = tuple(itertools.islice(primes, ordinal * num_heads, (ordinal + 1) * num_heads))
    multiple = read_positive_int(config, "make_ngram_vocab_size_divisible_by")
    # The multipliers are odd, and small enough that a product with a token fits in int64.
    bound = (2**63 - 1) // read_positive_int(config, "vocab_size") // 2
    seeds = (config["seed"] + _SEED_STEP * ordinal + _GOLDEN_GAMMA * (back + 2) for back in range(ngram_size))
    return NgramEmbeddingSpec(
        multipliers=tuple(2 * (_splitmix64(seed % _UINT64) % bound) + 1 for seed in seeds),
        head_rows=head_rows,
        num_rows=math.ceil(sum(head_rows) / multiple) * multiple,
        head_size=size // num_heads,
        conv_kernel_size=read_positive_int(config, "ple_conv_kernel_size"),
        eos_token_id=eos,
    )


def _primes_from(start: int) -> Iterator[int]:
    """Yields the primes that are at least `start`, in order."""
    return (n for n in itertools.count(max(start, 2)) if all(n % factor for factor in range(2, math.isqrt(n) + 1)))


def _splitmix64(state: int) -> int:
    """Returns the output of the SplitMix64 generator for a state that has already taken its step."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ state >> shift) * factor % _UINT64
    return state ^ state >> 31


def _indexer(config: HFConfig) -> BlockIndexerSpec:
    keys = ("n_heads", "kv_heads", "head_dim", "budget", "compress_ratio")
    num_heads, num_keys, head_size, budget, block_size = (read_positive_int(config, f"indexer_{key}") for key in keys)
    if num_keys != 1 or budget % block_size:
        raise StartupError("Qwen 4 needs one indexer_kv_heads, and an indexer_budget that is a whole number of blocks")
    return BlockIndexerSpec(
        num_heads=num_heads,
        head_size=head_size,
        block_size=block_size,
        top_blocks=budget // block_size,
        local_keys=0,
        pools_keys=True,
        query="self_attn.indexer.index_qk_proj",
        key="self_attn.indexer.index_qk_proj",
        query_norm="self_attn.indexer.q_layernorm",
        key_norm="self_attn.indexer.k_layernorm",
    )


def _delta_rule(config: HFConfig) -> RecurrentSpec:
    assert _QWEN_3_5.recurrent
    gate = read_choice(
        {"output_gate_type": config.get("output_gate_type") or "silu"}, "output_gate_type", "silu", "sigmoid"
    )
    return replace(_QWEN_3_5.recurrent(config), has_sigmoid_gate=gate == "sigmoid")


def _gated_residual(config: HFConfig) -> GatedResidualSpec:
    return GatedResidualSpec(read_positive_int(config, "hc_count"), read_positive_int(config, "hc_lowrank"))


# Unlike Qwen3.5, it rotates the whole of each head by default.
_DEFAULTS: HFConfig = _QWEN_3_5_MOE.defaults | {
    "partial_rotary_factor": 1,
    "hc_count": 4,
    "hc_lowrank": 320,
    "vocab_size": 248320,
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_attention_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
_MOE_DEFAULTS = _DEFAULTS | {
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "indexer_n_heads": 4,
    "ngram_size": 3,
    "heads_per_ngram": 8,
    "ple_conv_kernel_size": 4,
    "seed": 1234,
    "ngram_vocab_size_base": 20_000_000,
    "make_ngram_vocab_size_divisible_by": 128,
}

_QWEN_4 = replace(
    _QWEN_3_5,
    layer=_dense_layer,
    defaults=_DEFAULTS | {"intermediate_size": 12288, "indexer_n_heads": 16},
    block_indexer=_indexer,
    recurrent=_delta_rule,
    residual_streams=_gated_residual,
    normalize_config=_standard_keys,
)
_QWEN_4_MOE = replace(_QWEN_4, layer=_moe_layer, defaults=_MOE_DEFAULTS)

QWEN4_FAMILIES: dict[str, ModelFamily] = {
    "qwen4_text": _QWEN_4,
    "qwen4_moe_text": _QWEN_4_MOE,
    "qwen4_exp_text": _QWEN_4_MOE,
}
