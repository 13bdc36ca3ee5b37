"""Reads all that is known of a model without loading its weights. The gateway and the engine each read a copy."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.models.families import read_spec
from shoal.models.families.fused_mlp import with_stored_mlp_layout
from shoal.models.families.moe import with_stored_expert_layout
from shoal.models.families.pooling import default_max_model_len, with_pooler
from shoal.models.families.vision.reading import with_vision
from shoal.models.loading.headers import TensorHeader, read_headers
from shoal.models.loading.hub import read_json
from shoal.models.loading.manifest import MANIFEST_SUFFIX, WeightManifest, read_manifest
from shoal.models.loading.normalization import with_model_names
from shoal.models.loading.remote.mirror import locate_checkpoint
from shoal.models.long_context.config import REROPE_MAX_LENGTH_FACTOR, LongContextConfig, read_long_context_config
from shoal.models.quantization.plan import FormatChooser, QuantPlan, assumed_format, read_quant_plan
from shoal.models.quantization.schemes import merge_quantized_headers, optional_zero_biases, read_quantization_config
from shoal.models.quantization.tensors import QuantizedHeader
from shoal.models.spec import DecoderSpec, HFConfig
from shoal.models.tokenizer import LoadedTokenizer, read_tokenizer
from shoal.models.transformers.spec import check_supported_settings, estimate_spec

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class ModelConfig:
    """A model's architecture, tensor headers, tokenizer and limits, as its files and the engine's flags give them."""

    folder: Path
    spec: DecoderSpec
    headers: dict[str, TensorHeader]  # a quantized matrix has one header, however many tensors store it
    quantization_config: HFConfig  # from the start-up checkpoint; empty if that is not quantized
    quant_plan: QuantPlan
    long_context: LongContextConfig
    tie_word_embeddings: bool  # config.json ties the LM head to the embedding, though the checkpoint may hold both
    weights_hash: str  # a hash of the weights, if their manifest has one
    max_model_len: int  # most tokens in a prompt and its output
    vocab_size: int  # ids from here up are padding in the embedding table: never read, never sampled
    eos_token_ids: frozenset[int]
    sampling_defaults: dict[str, Any]  # from the generation config, under a request's field names
    loaded_tokenizer: LoadedTokenizer

    @property
    def tokenizer(self) -> Tokenizer:
        """Returns the `tokenizers` pipeline that encodes and decodes text."""
        return self.loaded_tokenizer.backend

    @property
    def special_tokens(self) -> dict[str, str]:
        """Returns the special tokens by the names that chat templates know, such as bos_token."""
        return self.loaded_tokenizer.special_tokens

    @property
    def required_tensors(self) -> set[str]:
        """Returns the names of the tensors that a complete weight update must have."""
        unused_prefixes = self.spec.unused_prefixes
        return {
            name for name, header in self.headers.items() if not (name.startswith(unused_prefixes) or header.optional)
        }

    @property
    def start_token_id(self) -> int:
        """Returns a token that a text can begin with: BOS if there is one, or else an EOS token."""
        bos = self.tokenizer.token_to_id(self.special_tokens.get("bos_token", ""))
        return min(self.eos_token_ids, default=0) if bos is None or bos >= self.vocab_size else bos

    def bytes_per_param(self, item_bytes: int, choose_format: FormatChooser = assumed_format) -> float:
        """Returns the mean bytes that a parameter takes once loaded, if an unquantized one takes `item_bytes`."""
        return self.quant_plan.bytes_per_param(choose_format, self.spec, self.headers, item_bytes)


def read_model_config(config: EngineConfig) -> ModelConfig:
    """Reads the model that `config` names, without its weights. Raises StartupError if it cannot be served."""
    manifest_path = None
    if config.revision and config.revision.endswith(MANIFEST_SUFFIX):
        manifest_path = Path(config.model, config.revision)
    folder = manifest_path.parent if manifest_path else locate_checkpoint(config.model, config.revision)
    hf_config, native_spec, scheme = read_architecture(folder)
    weights = read_manifest(manifest_path) if manifest_path else WeightManifest(read_headers(folder))
    headers = merge_quantized_headers(scheme, with_model_names(weights.tensors, native_spec))
    forms = weights.quant_forms or {
        name: header.quant_form for name, header in headers.items() if isinstance(header, QuantizedHeader)
    }
    headers |= optional_zero_biases(headers, forms)
    spec = native_spec or estimate_spec(hf_config, headers)

    tie_word_embeddings = spec.has_tied_embeddings
    # A head that the checkpoint holds is used even if the config ties it, as in transformers.
    spec = replace(spec, has_tied_embeddings="lm_head.weight" not in headers and tie_word_embeddings)
    if native_spec:
        spec = with_pooler(spec, hf_config, folder, headers, config.convert)
        spec = with_stored_mlp_layout(spec, headers)
        spec = with_stored_expert_layout(spec, headers)
        spec = with_vision(spec, hf_config, folder, headers, config.max_image_tokens)
    long_context, max_model_len = check_settings(config, spec, hf_config["model_type"], folder)

    loaded = read_tokenizer(folder)
    tokenizer = loaded.backend
    generation = read_json(folder / "generation_config.json", required=False)
    vocab_size = min(spec.vocab_size, max(tokenizer.get_vocab().values()) + 1)
    return ModelConfig(
        folder=folder,
        spec=spec,
        headers=headers,
        quantization_config=scheme,
        quant_plan=read_quant_plan(config, spec, headers, forms),
        long_context=long_context,
        tie_word_embeddings=tie_word_embeddings,
        weights_hash=weights.weights_hash,
        max_model_len=max_model_len,
        vocab_size=vocab_size,
        eos_token_ids=_eos_token_ids(hf_config, generation, loaded, vocab_size),
        sampling_defaults=_sampling_defaults(generation),
        loaded_tokenizer=loaded,
    )


def read_architecture(folder: Path) -> tuple[HFConfig, DecoderSpec | None, HFConfig]:
    """Returns a folder's config.json, its spec if the family is a native one, and its quantization config."""
    hf_config = read_json(folder / "config.json")
    native_spec = read_spec(hf_config)
    scheme = read_quantization_config(folder, hf_config)
    return hf_config, native_spec, scheme


def check_settings(
    config: EngineConfig, spec: DecoderSpec, model_type: str, folder: Path
) -> tuple[LongContextConfig, int]:
    """Returns the long-context methods and the context length. Raises StartupError for a flag that cannot apply."""
    if not spec.is_native:
        check_supported_settings(config, spec, model_type)
    long_context = read_long_context_config(config, spec)
    max_model_len = _resolve_max_model_len(config, spec, folder)
    _check_kv_settings(config, spec)
    return long_context, max_model_len


def resolve_dtype(config: EngineConfig, spec: DecoderSpec) -> str:
    """Returns the name of the matrices' dtype. `config.device` must be resolved. The CPU runs float16 as bfloat16."""
    dtype = spec.dtype if config.dtype == "auto" else config.dtype
    if dtype == "float32" or (dtype == "float16" and config.device != "cpu"):
        return dtype
    return "bfloat16"


def dtype_itemsize(config: EngineConfig, spec: DecoderSpec) -> int:
    """Returns the bytes of one number in the dtype that `resolve_dtype` gives."""
    return 4 if resolve_dtype(config, spec) == "float32" else 2


def _resolve_max_model_len(config: EngineConfig, spec: DecoderSpec, folder: Path) -> int:
    """Returns --max-model-len or the model's default. Raises StartupError if the flag is beyond the model's limit."""
    default, longest = spec.context_limits()
    if config.extends_context:
        longest = max(longest, REROPE_MAX_LENGTH_FACTOR * spec.max_positions)
    if spec.pooler:
        default = default_max_model_len(spec, folder, default)
    if (config.max_model_len or 0) > longest:
        raise StartupError(f"--max-model-len {config.max_model_len} is beyond the model's limit of {longest}")
    return config.max_model_len or default


def _check_kv_settings(config: EngineConfig, spec: DecoderSpec) -> None:
    """Raises StartupError for flags that move KV in a way that this model's cache does not allow."""
    if config.kv_store and spec.needs_whole_prompt:
        raise StartupError("this model takes a text in one step and caches no KV, so it has no use for --kv-store")
    if spec.sliding_window_heads and config.has_mixed_layouts:
        raise StartupError("--prefill-tensor-parallel-size is not supported where KV heads differ from layer to layer")
    if spec.compressed_attention and config.kv_cache_dtype != "auto":
        raise StartupError("--kv-cache-dtype is not supported with this model's compressed keys; leave it out")
    if spec.recurrent and config.has_mixed_layouts:
        raise StartupError(
            "--prefill-tensor-parallel-size is not supported with recurrent layers: states move only whole"
        )
    if spec.block_indexer and config.has_mixed_layouts:
        raise StartupError(
            "--prefill-tensor-parallel-size is not supported with block-sparse attention: index keys move only whole"
        )


def _eos_token_ids(
    hf_config: HFConfig, generation: HFConfig, loaded: LoadedTokenizer, vocab_size: int
) -> frozenset[int]:
    """Returns the EOS tokens that the configs and the tokenizer name, without any outside the vocabulary."""
    text_config = hf_config.get("text_config") or {}
    configured = generation.get("eos_token_id", hf_config.get("eos_token_id", text_config.get("eos_token_id")))
    if not isinstance(configured, list):
        configured = [configured]
    candidates = [*configured, loaded.backend.token_to_id(loaded.special_tokens.get("eos_token", ""))]
    return frozenset(token for token in candidates if isinstance(token, int) and 0 <= token < vocab_size)


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, Any]:
    defaults = {key: generation.get(key) for key in _SAMPLING_KEYS} | {"max_tokens": generation.get("max_new_tokens")}
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return {key: value for key, value in defaults.items() if value is not None}
