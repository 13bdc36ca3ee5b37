"""What `--speculative` names, as far as that is known without its weights."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, TypeVar

from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.configs.layout import ParallelLayout
from shoal.models.config import ModelConfig, read_model_config
from shoal.models.families import read_spec
from shoal.models.loading.headers import read_headers
from shoal.models.loading.hub import PYTORCH_WEIGHTS_FILE, locate_draft_model, read_json, weight_files
from shoal.models.quantization.plan import QuantPlan
from shoal.models.shard import ModelShard
from shoal.models.spec import DecoderSpec, HFConfig, MLPNames, ModelScales, TopLevelNames

T = TypeVar("T")

NGRAM, MTP = "ngram", "mtp"
DRAFT_LAYER_PREFIX = "model.layers.0"  # a head's tensors all get names as if it were a model of its own

_SAME_TOKENS = 0.9
# Keys of EAGLE-3's variants, each with the only value that is served.
_PLAIN = {"use_aux_hidden_state": True, "use_input_layernorm_in_first_layer": True, "use_last_layernorm": True}
_PLAIN |= dict.fromkeys(
    ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output", "use_mtp_layernorm"), False
)
_TAPS = "eagle_aux_hidden_state_layer_ids"
# What DeepSeek and GLM, and what Qwen, call the parts around their layer.
_AROUND = {"eh_proj": "fc", "enorm": "token_norm", "hnorm": "feature_norm", "shared_head.norm": "norm"}
_AROUND |= {"fc": "fc", "pre_fc_norm_embedding": "token_norm", "pre_fc_norm_hidden": "feature_norm", "norm": "norm"}


@dataclass(frozen=True)
class DraftConfig:
    kind: Literal["model", "eagle", "eagle3", "mtp"]
    spec: DecoderSpec
    folder: Path
    quant_plan: QuantPlan
    model_config: ModelConfig | None = None  # unless it is a head
    aux_layers: tuple[int, ...] = ()  # a head reads the target's stream before these layers, or after the last

    @property
    def shard(self) -> ModelShard:
        """A lane's leader has all of it."""
        return ModelShard(self.spec, ParallelLayout(), 0)

    @property
    def elements_per_token(self) -> int:
        """That it keeps for each of the target's tokens."""
        return sum(map(self.shard.kv_elements_per_token, (False, True))) + self.spec.hidden_size * bool(self.aux_layers)


def read_draft_config(config: EngineConfig, target: ModelConfig) -> DraftConfig | None:
    """None if no model drafts."""
    if not config.speculative:
        return None
    if target.spec.pooler:
        raise StartupError("--speculative is for models that generate, and this one makes vectors")
    if config.speculative == NGRAM:
        return None
    try:
        return _own_head(target) if config.speculative == MTP else _from_folder(config, target)
    except StartupError as error:
        raise StartupError(f"--speculative {config.speculative}: {error}") from None


def tensors_from_target(spec: DecoderSpec, own_layer: bool, by_name: Mapping[str, T]) -> dict[str, T]:
    """What a head takes of the target's checkpoint, under the head's names."""
    head, norm = (
        spec.embedding_name if spec.has_tied_embeddings else "lm_head.weight",
        f"{spec.prefix}{spec.names.norm}.weight",
    )
    ends = {"target.embedding.weight": spec.embedding_name, "target.head.weight": head, "target.norm.weight": norm}
    taken = {own: by_name[name] for own, name in ends.items() if name in by_name}
    for name, value in by_name.items() if own_layer else ():
        if found := re.fullmatch(
            rf"(?:{re.escape(spec.layer_name(len(spec.layers)))}|mtp(?:\.layers\.0)?)\.(.*)", name
        ):
            module, _, end = found[1].rpartition(".")
            if module not in ("embed_tokens", "shared_head.head") and not module.startswith("layers."):  # or later ones
                taken[f"{_AROUND[module]}.{end}" if module in _AROUND else f"{DRAFT_LAYER_PREFIX}.{found[1]}"] = value
    return taken


def normalize_eagle_name(name: str) -> str:
    """Of a tensor in an EAGLE head's checkpoint."""
    return re.sub(r"^layers\.", "model.layers.", re.sub(r"^midlayer\.", "layers.0.", name.removeprefix("model.")))


def _own_head(target: ModelConfig) -> DraftConfig:
    spec, headers = target.spec, tensors_from_target(target.spec, True, target.headers)
    if spec.num_transformers_params or "token_norm.weight" not in headers:
        raise StartupError("the checkpoint has no multi-token head of DeepSeek's, GLM's or Qwen's kind")
    layer, mixture = next(layer for layer in reversed(spec.layers) if layer.has_attention), spec.moe
    if (
        mixture and mixture.omits_weight_suffix and f"{DRAFT_LAYER_PREFIX}.{mixture.names.gate}" not in headers
    ):  # though the other layers' are
        mixture = replace(
            mixture, names=MLPNames.with_prefix("mlp.experts.{}"), omits_weight_suffix=False, transposed=False
        )
    own = replace(
        spec, layers=(layer,), moe=mixture, recurrent=None, vision=None, prefix="model.", names=TopLevelNames()
    )
    plan = QuantPlan(target.quant_plan.weight_kind, tensors_from_target(spec, True, target.quant_plan.quant_forms))
    return DraftConfig("mtp", own, target.folder, plan, aux_layers=(len(spec.layers),))


def _from_folder(config: EngineConfig, target: ModelConfig) -> DraftConfig:
    folder = locate_draft_model(config.speculative or "")
    described = read_json(folder / "config.json")
    if "speculators_model_type" in described:
        raise StartupError("heads in the format of `speculators` are not supported; use the EAGLE layout")
    if (folder / PYTORCH_WEIGHTS_FILE).exists() and not weight_files(folder)[0].exists():
        is_head = described.get("num_hidden_layers") == 1
    else:
        is_head = "fc.weight" in map(normalize_eagle_name, read_headers(folder))
    if is_head or "eagle" in str(described.get("architectures")).lower():
        return _eagle(described, folder, target)
    card = read_model_config(EngineConfig(model=str(folder), quantization=config.quantization))
    if card.spec.num_transformers_params or card.spec.pooler or card.spec.recurrent:
        raise StartupError("a draft model must be native, generate text, and have no recurrent layers")
    ours, theirs = (own.tokenizer.get_vocab() for own in (card, target))
    if len(ours.items() & theirs.items()) < _SAME_TOKENS * len(theirs):
        raise StartupError("its tokenizer is not the model's")
    spec = replace(card.spec, vision=None)
    return DraftConfig(
        "model",
        spec,
        folder,
        card.quant_plan,
        replace(card, spec=spec, max_model_len=target.max_model_len, weights_hash="00"),
    )


def _eagle(described: HFConfig, folder: Path, target: ModelConfig) -> DraftConfig:
    spec, depth = read_spec(described), len(target.spec.layers)
    if target.spec.num_transformers_params:
        raise StartupError("an EAGLE head needs a native model")
    if not spec or spec.encoder or spec.moe or spec.mla or spec.recurrent or described.get("quantization_config"):
        raise StartupError("an EAGLE head must have unquantized layers of Llama's kind")
    if spec.hidden_size != target.spec.hidden_size:
        raise StartupError(f"the head has width {spec.hidden_size}, and the model {target.spec.hidden_size}")
    spec, plan = (
        replace(spec, scales=ModelScales(), vocab_size=target.spec.vocab_size, has_tied_embeddings=False),
        QuantPlan(
            target.quant_plan.weight_kind, tensors_from_target(target.spec, False, target.quant_plan.quant_forms)
        ),
    )
    if "draft_vocab_size" not in described and "eagle3" not in str(described.get("architectures")).lower():
        return DraftConfig("eagle", spec, folder, plan, aux_layers=(depth,))
    return DraftConfig("eagle3", spec, folder, plan, aux_layers=_eagle3_taps(described, depth))


def _eagle3_taps(described: HFConfig, depth: int) -> tuple[int, ...]:
    """Under `eagle_config` a number means a layer's output, and at the top level its input."""
    inner = described.get("eagle_config") or {}
    if not isinstance(inner, dict):
        raise StartupError("eagle_config must be an object")
    for key, value in (described | inner).items():
        if key in _PLAIN and value not in (None, _PLAIN[key]):
            raise StartupError(f"EAGLE-3 heads with {key} set to {value!r} are not supported")
    after = not described.get(_TAPS) and bool(inner.get(_TAPS))
    named = described.get(_TAPS) or inner.get(_TAPS) or [2, depth // 2, depth - 3]
    if not (isinstance(named, list) and len(named) == 3 and all(isinstance(index, int) for index in named)):
        raise StartupError(f"{_TAPS} must be a list of three numbers, not {named!r}")
    if len(taps := {index + after for index in named} & set(range(depth + 1))) < 3:
        raise StartupError(f"the head reads at layers {named}, and needs three of the model's {depth}")
    return tuple(sorted(taps))
