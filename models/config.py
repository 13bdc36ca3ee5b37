"""All that is known of a model without its weights. Gateway and engine each read their own."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.models.families import read_spec
from shoal.models.families.moe import with_stored_expert_layout
from shoal.models.families.pooling import default_max_model_len, with_pooler
from shoal.models.families.vision import with_vision
from shoal.models.loading.headers import TensorHeader, read_headers
from shoal.models.loading.hub import locate_model, read_json
from shoal.models.loading.manifest import MANIFEST_SUFFIX, WeightManifest, read_manifest
from shoal.models.long_context.config import REROPE_MAX_LENGTH_FACTOR, LongContextConfig, read_long_context_config
from shoal.models.quantization.plan import QuantPlan, read_quant_plan
from shoal.models.quantization.schemes import merge_quantized_headers, optional_zero_biases, read_quantization_config
from shoal.models.quantization.tensors import QuantizedHeader
from shoal.models.spec import DecoderSpec, HFConfig
from shoal.models.tokenizer import LoadedTokenizer, read_tokenizer
from shoal.models.transformers.spec import check_supported_settings, estimate_spec

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class ModelConfig:
    folder: Path
    spec: DecoderSpec
    headers: dict[str, TensorHeader]  # a quantized matrix is one of them
    quantization_config: HFConfig  # that its start-up checkpoint is quantized with, if any
    quant_plan: QuantPlan
    long_context: LongContextConfig
    tie_word_embeddings: bool  # its config ties the head to the embedding, though the checkpoint may hold both
    weights_hash: str  # a hash of the weights, if their manifest has one
    max_model_len: int  # most tokens in a prompt and its output
    vocab_size: int  # ids from here up are padding in the embedding table: never read, never sampled
    eos_token_ids: frozenset[int]
    sampling_defaults: dict[str, Any]  # from the generation config, under a request's field names
    loaded_tokenizer: LoadedTokenizer

    @property
    def tokenizer(self) -> Tokenizer:
        return self.loaded_tokenizer.backend

    @property
    def special_tokens(self) -> dict[str, str]:
        return self.loaded_tokenizer.special_tokens

    @property
    def required_tensors(self) -> set[str]:
        """The tensors that a whole update has."""
        spare = self.spec.unused_prefixes
        return {name for name, header in self.headers.items() if not (name.startswith(spare) or header.optional)}

    @property
    def start_token_id(self) -> int:
        """A token that a text can begin with."""
        own = self.tokenizer.token_to_id(self.special_tokens.get("bos_token", ""))
        return min(self.eos_token_ids, default=0) if own is None or own >= self.vocab_size else own

    def bytes_per_param(self, item_bytes: int) -> float:
        return self.quant_plan.bytes_per_param(self.spec, self.headers, item_bytes)


def read_model_config(config: EngineConfig) -> ModelConfig:
    stored = (
        Path(config.model, config.revision) if config.revision and config.revision.endswith(MANIFEST_SUFFIX) else None
    )
    folder = stored.parent if stored else locate_model(config.model, config.revision)
    model_config = read_json(folder / "config.json")
    native, scheme = read_spec(model_config), read_quantization_config(folder, model_config)
    if scheme and not native:
        raise StartupError(f"quantized checkpoints need a native model, and {model_config['model_type']!r} is none")
    weights = read_manifest(stored) if stored else WeightManifest(read_headers(folder))
    headers = merge_quantized_headers(scheme, weights.tensors)
    forms = weights.quant_forms or {
        name: own.quant_form for name, own in headers.items() if isinstance(own, QuantizedHeader)
    }
    headers |= optional_zero_biases(headers, forms)
    spec = native or estimate_spec(model_config, headers)
    # A head that the checkpoint holds is used even if the config ties it, as in transformers.
    ties, spec = (
        spec.has_tied_embeddings,
        replace(spec, has_tied_embeddings="lm_head.weight" not in headers and spec.has_tied_embeddings),
    )
    if native:
        spec = with_stored_expert_layout(with_pooler(spec, model_config, folder, headers, config.convert), headers)
        spec = with_vision(spec, model_config, folder, headers, config.max_image_tokens)
    else:
        check_supported_settings(config, model_config["model_type"])
    methods, (context, longest) = read_long_context_config(config, spec), spec.context_limits()
    longest = max(longest, REROPE_MAX_LENGTH_FACTOR * spec.max_positions) if config.extends_context else longest
    context = default_max_model_len(spec, folder, context) if spec.pooler else context
    if (config.max_model_len or 0) > longest:
        raise StartupError(f"--max-model-len {config.max_model_len} is beyond the model's limit of {longest}")
    if config.kv_store and spec.needs_whole_prompt:
        raise StartupError("this model takes a text in one step and caches no KV, so it has no use for --kv-store")
    if spec.recurrent and config.has_mixed_layouts:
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
    return ModelConfig(
        folder=folder,
        spec=spec,
        headers=headers,
        quantization_config=scheme,
        quant_plan=read_quant_plan(config, spec, headers, forms),
        long_context=methods,
        tie_word_embeddings=ties,
        weights_hash=weights.weights_hash,
        max_model_len=config.max_model_len or context,
        vocab_size=vocab_size,
        eos_token_ids=frozenset(token for token in eos_ids if isinstance(token, int) and 0 <= token < vocab_size),
        sampling_defaults=_sampling_defaults(generation),
        loaded_tokenizer=loaded,
    )


def resolve_dtype(config: EngineConfig, card: ModelConfig) -> str:
    """Of the matrices on a settled device. The CPU computes a float16 checkpoint in bfloat16."""
    dtype = card.spec.dtype if config.dtype == "auto" else config.dtype
    return "bfloat16" if dtype not in ("float16", "float32") or (dtype, config.device) == ("float16", "cpu") else dtype


def dtype_itemsize(config: EngineConfig, card: ModelConfig) -> int:
    return 4 if resolve_dtype(config, card) == "float32" else 2


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, Any]:
    defaults = {key: generation.get(key) for key in _SAMPLING_KEYS} | {"max_tokens": generation.get("max_new_tokens")}
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return {key: value for key, value in defaults.items() if value is not None}
