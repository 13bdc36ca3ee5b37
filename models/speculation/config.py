"""Reads the draft model or head that `--speculative` names, without loading its weights.

An EAGLE head is recognized by `fc`, and has the tensors `fc` and `layers.N.*`. EAGLE-3 is recognized by
`draft_vocab_size` or an `Eagle3` architecture. It has `fc`, `midlayer.*` or `layers.0.*`, and `norm`, plus `lm_head`
and `d2t` if it has its own vocabulary.
"""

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
from shoal.models.loading.hub import read_json
from shoal.models.loading.remote.mirror import locate_draft_model
from shoal.models.quantization.plan import QuantPlan
from shoal.models.shard import ModelShard
from shoal.models.spec import DecoderSpec, HFConfig, MLPNames, ModelScales, TopLevelNames
from shoal.models.speculation.gemma4_assistant_spec import TokenClusters, read_assistant_spec, read_token_clusters
from shoal.models.speculation.mtp_layouts import MTPLayout, find_mtp_layout

T = TypeVar("T")

NGRAM = "ngram"
MTP = "mtp"
DRAFT_LAYER_PREFIX = "model.layers.0"  # a head's tensors all get names as if it were a model of its own

_MIN_SHARED_VOCAB = 0.9  # the fraction of the target's tokens that a draft model must have, under the same ids
# Keys of EAGLE-3's variants, each with the only value that is served.
_EAGLE3_SUPPORTED = {
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "norm_before_residual": False,
    "norm_before_fc": False,
    "fc_norm": False,
    "norm_output": False,
    "use_mtp_layernorm": False,
}
_AUX_LAYERS_KEY = "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True)
class DraftConfig:
    """A draft model, or a head that drafts from the target's hidden states."""

    kind: Literal["model", "eagle", "eagle3", "mtp", "gemma4_assistant"]
    spec: DecoderSpec
    folder: Path
    quant_plan: QuantPlan
    model_config: ModelConfig | None = None  # None for a head
    aux_layers: tuple[int, ...] = ()  # a head reads the target's stream before these layers, or after the last
    mtp_layout: MTPLayout | None = None  # for a head that is in the target's checkpoint
    token_clusters: TokenClusters | None = None
    target_width: int = 0  # the size of its features, for a head whose layers are narrower than those

    @property
    def reads_target_kv(self) -> bool:
        """Returns whether it attends to the target's KV, and has none of its own."""
        return self.kind == "gemma4_assistant"

    @property
    def feature_size(self) -> int:
        """Returns the size of the hidden state that a head keeps for each token."""
        return self.target_width or self.spec.stream_size

    @property
    def head_kind(self) -> str:
        """Returns which class of head it is, as a key of `DRAFT_HEADS`."""
        return self.mtp_layout.kind if self.mtp_layout else self.kind

    @property
    def shard(self) -> ModelShard:
        """Returns the shard that holds all of it, since it runs whole on each engine's leader rank."""
        return ModelShard(self.spec, ParallelLayout(), 0)

    @property
    def elements_per_token(self) -> int:
        """Returns the numbers that it caches for each token: its KV, and for a head one hidden state."""
        kv_elements = self.shard.kv_elements_per_token(False) + self.shard.kv_elements_per_token(True)
        return kv_elements + (self.feature_size if self.aux_layers else 0)


def read_draft_config(config: EngineConfig, target: ModelConfig) -> DraftConfig | None:
    """Returns the drafter's config, or None without speculation or with n-gram drafting."""
    if not config.speculative:
        return None
    if target.spec.pooler:
        raise StartupError("--speculative is for models that generate, and this one makes vectors")
    if config.speculative == NGRAM:
        return None
    try:
        return _mtp_config(target) if config.speculative == MTP else _from_folder(config, target)
    except StartupError as error:
        raise StartupError(f"--speculative {config.speculative}: {error}") from None


def tensors_from_target(spec: DecoderSpec, mtp_layout: MTPLayout | None, by_name: Mapping[str, T]) -> dict[str, T]:
    """Returns the entries of `by_name` that a head takes from the target's checkpoint, under the head's names."""
    head = spec.embedding_name if spec.has_tied_embeddings else "lm_head.weight"
    norm = f"{spec.prefix}{spec.names.norm}.weight"
    shared_names = {
        "target.embedding.weight": spec.embedding_name,
        "target.head.weight": head,
        "target.norm.weight": norm,
    }
    taken = {head_name: by_name[name] for head_name, name in shared_names.items() if name in by_name}
    return taken | mtp_layout.head_tensors(spec, by_name) if mtp_layout else taken


def normalize_eagle_name(name: str) -> str:
    """Returns the name under which a tensor of an EAGLE checkpoint is loaded."""
    return re.sub(r"^layers\.", "model.layers.", re.sub(r"^midlayer\.", "layers.0.", name.removeprefix("model.")))


def _head_quant_plan(target: ModelConfig, mtp_layout: MTPLayout | None) -> QuantPlan:
    """Returns the quantization of a head, and of the tensors that it takes from the target's checkpoint."""
    plan = target.quant_plan
    return QuantPlan(plan.weight_kind, tensors_from_target(target.spec, mtp_layout, plan.quant_forms))


def _mtp_config(target: ModelConfig) -> DraftConfig:
    """Returns the config of the multi-token prediction head in the target's own checkpoint."""
    spec = target.spec
    layout = find_mtp_layout(spec, target.headers)
    if not spec.is_native or not layout:
        raise StartupError("the checkpoint has no multi-token head in a known layout")
    layer = next(layer for layer in reversed(spec.layers) if layer.has_attention)
    layer = replace(layer, reuses_chosen_keys=False)  # the head has an indexer of its own
    layer = replace(layer, compression=None, routes_by_token=False)  # DeepSeek-V4's has only its window
    if any(layer.has_recurrence for layer in spec.mtp_block):
        raise StartupError("a multi-token head with recurrent layers is not supported")
    headers = layout.head_tensors(spec, target.headers)
    moe = spec.moe
    # The head's experts may be stored one by one, though the other layers' are stacked.
    if moe and moe.omits_weight_suffix and f"{DRAFT_LAYER_PREFIX}.{moe.names.gate}" not in headers:
        moe = replace(moe, names=MLPNames.with_prefix("mlp.experts.{}"), omits_weight_suffix=False, transposed=False)
    head_spec = replace(
        spec,
        layers=spec.mtp_block or (layer,),
        moe=moe,
        recurrent=None,
        vision=None,
        residual_streams=spec.residual_streams if layout.carries_streams else None,
        prefix="model.",
        names=TopLevelNames(),
    )
    plan = _head_quant_plan(target, layout)
    return DraftConfig("mtp", head_spec, target.folder, plan, aux_layers=(len(spec.layers),), mtp_layout=layout)


def _from_folder(config: EngineConfig, target: ModelConfig) -> DraftConfig:
    """Returns the config of the EAGLE head or draft model in the folder or hub repository that the flag names."""
    folder = locate_draft_model(config.speculative or "")
    hf_config = read_json(folder / "config.json")
    if "speculators_model_type" in hf_config:
        raise StartupError("heads in the format of `speculators` are not supported; use the EAGLE layout")
    if hf_config.get("model_type") == "gemma4_assistant":
        return _gemma4_assistant(config, hf_config, folder, target)
    is_head = "fc.weight" in map(normalize_eagle_name, read_headers(folder))
    if is_head or "eagle" in str(hf_config.get("architectures")).lower():
        return _eagle(hf_config, folder, target)
    draft = read_model_config(EngineConfig(model=str(folder), quantization=config.quantization))
    if not draft.spec.is_native or draft.spec.pooler or draft.spec.recurrent:
        raise StartupError("a draft model must be native, generate text, and have no recurrent layers")
    target_vocab = target.tokenizer.get_vocab()
    shared_vocab = draft.tokenizer.get_vocab().items() & target_vocab.items()
    if len(shared_vocab) < _MIN_SHARED_VOCAB * len(target_vocab):
        raise StartupError("its tokenizer is not the model's")
    spec = replace(draft.spec, vision=None)
    # Any non-empty `weights_hash` spares hashing the draft model's weights, which decide no output.
    model_config = replace(draft, spec=spec, max_model_len=target.max_model_len, weights_hash="00")
    return DraftConfig("model", spec, folder, draft.quant_plan, model_config)


def _gemma4_assistant(config: EngineConfig, hf_config: HFConfig, folder: Path, target: ModelConfig) -> DraftConfig:
    """Returns the config of Gemma 4's assistant. Raises StartupError if it does not fit the target."""
    if config.tensor_parallel_size > 1 or config.pipeline_parallel_size > 1:
        raise StartupError("an assistant needs all KV on one rank, so it takes no tensor or pipeline parallelism")
    spec = read_assistant_spec(hf_config, target.spec)
    return DraftConfig(
        "gemma4_assistant",
        spec,
        folder,
        replace(_head_quant_plan(target, None), kv_cache_kind=target.quant_plan.kv_cache_kind),
        aux_layers=(len(target.spec.layers),),
        token_clusters=read_token_clusters(hf_config, spec.vocab_size),
        target_width=target.spec.hidden_size,
    )


def _eagle(hf_config: HFConfig, folder: Path, target: ModelConfig) -> DraftConfig:
    """Returns the config of an EAGLE or EAGLE-3 head. Raises StartupError if it does not fit the target."""
    spec = read_spec(hf_config)
    num_layers = len(target.spec.layers)
    if not target.spec.is_native:
        raise StartupError("an EAGLE head needs a native model")
    if target.spec.residual_streams:
        raise StartupError("an EAGLE head reads one residual stream, and this model has several")
    if not spec or spec.encoder or spec.moe or spec.mla or spec.recurrent or hf_config.get("quantization_config"):
        raise StartupError("an EAGLE head must have unquantized layers of Llama's kind")
    if spec.hidden_size != target.spec.hidden_size:
        raise StartupError(f"the head has width {spec.hidden_size}, and the model {target.spec.hidden_size}")
    spec = replace(spec, scales=ModelScales(), vocab_size=target.spec.vocab_size, has_tied_embeddings=False)
    plan = _head_quant_plan(target, None)
    if "draft_vocab_size" not in hf_config and "eagle3" not in str(hf_config.get("architectures")).lower():
        return DraftConfig("eagle", spec, folder, plan, aux_layers=(num_layers,))
    return DraftConfig("eagle3", spec, folder, plan, aux_layers=_eagle3_aux_layers(hf_config, num_layers))


def _eagle3_aux_layers(hf_config: HFConfig, num_layers: int) -> tuple[int, ...]:
    """Returns the three layers whose inputs an EAGLE-3 head reads.

    Under `eagle_config` a number means a layer's output, and at the top level its input.
    """
    eagle_config = hf_config.get("eagle_config") or {}
    if not isinstance(eagle_config, dict):
        raise StartupError("eagle_config must be an object")
    for key, value in (hf_config | eagle_config).items():
        if key in _EAGLE3_SUPPORTED and value not in (None, _EAGLE3_SUPPORTED[key]):
            raise StartupError(f"EAGLE-3 heads with {key} set to {value!r} are not supported")
    names_outputs = not hf_config.get(_AUX_LAYERS_KEY) and bool(eagle_config.get(_AUX_LAYERS_KEY))
    named = hf_config.get(_AUX_LAYERS_KEY) or eagle_config.get(_AUX_LAYERS_KEY) or [2, num_layers // 2, num_layers - 3]
    if not (isinstance(named, list) and len(named) == 3 and all(isinstance(index, int) for index in named)):
        raise StartupError(f"{_AUX_LAYERS_KEY} must be a list of three numbers, not {named!r}")
    aux_layers = {index + int(names_outputs) for index in named} & set(range(num_layers + 1))
    if len(aux_layers) < 3:
        raise StartupError(f"the head reads at layers {named}, and needs three of the model's {num_layers}")
    return tuple(sorted(aux_layers))
