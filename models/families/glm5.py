"""GLM-5's families. `glm_moe_dsa` is DeepSeek-V3.2, except that a layer may reuse an earlier layer's choice of keys."""

from dataclasses import replace

from shoal.configs.errors import StartupError
from shoal.models.families.config_keys import read_choice, read_positive_int
from shoal.models.families.decoders import DECODERS, read_indexed_mla
from shoal.models.spec import HFConfig, LayerSpec, MLASpec

_DEEPSEEK_V32 = DECODERS["deepseek_v32"]
_INDEXER_LETTERS = {"F": "full", "S": "shared"}


def _reuses_chosen_keys(config: HFConfig, index: int) -> bool:
    """Returns whether the layer has no indexer. A config lists the layers' kinds, or gives a pattern or a period."""
    kinds = config.get("indexer_types") or config.get("index_topk_pattern")
    if not kinds:
        period = read_positive_int(config, "index_topk_freq", 1)
        return bool(max(index + 1 - config.get("index_skip_topk_offset", 2), 0) % period)
    if len(kinds) <= index:
        raise StartupError(f"config.json gives the kind of indexer for only {len(kinds)} layers")
    kind = _INDEXER_LETTERS.get(kinds[index], kinds[index])
    return read_choice({"indexer type": kind}, "indexer type", "full", "shared") == "shared"


def _dsa_layer(config: HFConfig, index: int) -> LayerSpec:
    return replace(_DEEPSEEK_V32.layer(config, index), reuses_chosen_keys=_reuses_chosen_keys(config, index))


def _dsa_mla(config: HFConfig) -> MLASpec:
    return read_indexed_mla(config, rope_interleaved=bool(config.get("indexer_rope_interleave", True)))


_DSA: HFConfig = _DEEPSEEK_V32.defaults | {"max_position_embeddings": 202752, "rms_norm_eps": 1e-5}
_DSA |= {"q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256, "index_n_heads": 32}
_DSA |= {"n_group": 1, "topk_group": 1}

GLM5_FAMILIES = {"glm_moe_dsa": replace(_DEEPSEEK_V32, layer=_dsa_layer, defaults=_DSA, mla=_dsa_mla)}
