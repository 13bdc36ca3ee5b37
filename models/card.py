"""All that is known of a model without its weights. Gateway and engine each read their own."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.models.families import read_spec
from shoal.models.families.mixtures import as_stored
from shoal.models.families.vision import with_vision
from shoal.models.headers import Header, read_headers
from shoal.models.hosted.outline import check_settings, read_outline
from shoal.models.hub import locate, read_json
from shoal.models.long.methods import RECTIFIED_STRETCH, Methods, read_methods
from shoal.models.manifest import SUFFIX, Manifest, read_manifest
from shoal.models.pooler import default_context, with_pooler
from shoal.models.quantized.packed import Packed
from shoal.models.quantized.plan import Plan, read_plan
from shoal.models.quantized.schemes import as_matrices, idle_biases, read_scheme
from shoal.models.spec import Config, DecoderSpec
from shoal.models.tokenizer import LoadedTokenizer, read_tokenizer

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class ModelCard:
    folder: Path
    spec: DecoderSpec
    headers: dict[str, Header]  # a quantized matrix is one of them
    scheme: Config  # that its start-up checkpoint is quantized with, if any
    plan: Plan
    methods: Methods
    ties: bool  # its config ties the head to the embedding, though the checkpoint may hold both
    content: str  # a hash of the weights, if their manifest has one
    context: int  # most tokens in a prompt and its output
    vocab_size: int  # ids from here up are padding in the embedding table: never read, never sampled
    eos_ids: frozenset[int]
    sampling_defaults: dict[str, Any]  # from the generation config, under a request's field names
    text: LoadedTokenizer

    @property
    def tokenizer(self) -> Tokenizer:
        return self.text.backend

    @property
    def special_tokens(self) -> dict[str, str]:
        return self.text.special_tokens

    @property
    def needed(self) -> set[str]:
        """The tensors that a whole update has."""
        spare = self.spec.spare
        return {name for name, header in self.headers.items() if not (name.startswith(spare) or header.optional)}

    @property
    def lead(self) -> int:
        """A token that a text can begin with."""
        own = self.tokenizer.token_to_id(self.special_tokens.get("bos_token", ""))
        return min(self.eos_ids, default=0) if own is None or own >= self.vocab_size else own

    def weight_bytes(self, item_bytes: int) -> float:
        return self.plan.weight_bytes(self.spec, self.headers, item_bytes)


def read_card(config: EngineConfig) -> ModelCard:
    stored = Path(config.model, config.revision) if config.revision and config.revision.endswith(SUFFIX) else None
    folder = stored.parent if stored else locate(config.model, config.revision)
    model_config = read_json(folder / "config.json")
    native, scheme = read_spec(model_config), read_scheme(folder, model_config)
    if scheme and not native:
        raise StartupError(f"quantized checkpoints need a native model, and {model_config['model_type']!r} is none")
    weights = read_manifest(stored) if stored else Manifest(read_headers(folder))
    headers = as_matrices(scheme, weights.tensors)
    forms = weights.forms or {name: own.form for name, own in headers.items() if isinstance(own, Packed)}
    headers |= idle_biases(headers, forms)
    spec = native or read_outline(model_config, headers)
    # A head that the checkpoint holds is used even if the config ties it, as in transformers.
    ties, spec = spec.tied, replace(spec, tied="lm_head.weight" not in headers and spec.tied)
    if native:
        spec = as_stored(with_pooler(spec, model_config, folder, headers, config.convert), headers)
        spec = with_vision(spec, model_config, folder, headers, config.max_image_tokens)
    else:
        check_settings(config, model_config["model_type"])
    methods, (context, longest) = read_methods(config, spec), spec.contexts()
    longest = max(longest, RECTIFIED_STRETCH * spec.max_positions) if config.stretches else longest
    context = default_context(spec, folder, context) if spec.pooler else context
    if (config.max_model_len or 0) > longest:
        raise StartupError(f"--max-model-len {config.max_model_len} is beyond the model's limit of {longest}")
    if config.kv_store and spec.whole:
        raise StartupError("this model takes a text in one step and caches no KV, so it has no use for --kv-store")
    if spec.recurrent and config.mixes_layouts:
        raise StartupError(
            "--prefill-tensor-parallel-size is not supported with recurrent layers: states move only whole"
        )

    loaded = read_tokenizer(folder)
    tokenizer = loaded.backend
    text = model_config.get("text_config") or {}
    generation = read_json(folder / "generation_config.json", required=False)
    eos = generation.get("eos_token_id", model_config.get("eos_token_id", text.get("eos_token_id")))
    own_eos = tokenizer.token_to_id(loaded.special_tokens.get("eos_token", ""))
    eos_ids = [*(eos if isinstance(eos, list) else [eos]), own_eos]
    vocab_size = min(spec.vocab_size, max(tokenizer.get_vocab().values()) + 1)
    return ModelCard(
        folder=folder,
        spec=spec,
        headers=headers,
        scheme=scheme,
        plan=read_plan(config, spec, headers, forms),
        methods=methods,
        ties=ties,
        content=weights.content,
        context=config.max_model_len or context,
        vocab_size=vocab_size,
        eos_ids=frozenset(token for token in eos_ids if isinstance(token, int) and 0 <= token < vocab_size),
        sampling_defaults=_sampling_defaults(generation),
        text=loaded,
    )


def held_dtype(config: EngineConfig, card: ModelCard) -> str:
    """Of the matrices on a settled device. The CPU computes a float16 checkpoint in bfloat16."""
    dtype = card.spec.dtype if config.dtype == "auto" else config.dtype
    return "bfloat16" if dtype not in ("float16", "float32") or (dtype, config.device) == ("float16", "cpu") else dtype


def item_bytes(config: EngineConfig, card: ModelCard) -> int:
    return 4 if held_dtype(config, card) == "float32" else 2


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, Any]:
    defaults = {key: generation.get(key) for key in _SAMPLING_KEYS} | {"max_tokens": generation.get("max_new_tokens")}
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return {key: value for key, value in defaults.items() if value is not None}
