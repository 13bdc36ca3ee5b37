"""Reads whether a checkpoint is a pooling model, and how it pools, from its config and sentence-transformers' files."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from shoal.configs.errors import StartupError
from shoal.models.loading.headers import TensorHeader, read_weight_files
from shoal.models.loading.hub import MODULES_FILE, find_file, read_json, read_modules
from shoal.models.spec import DecoderSpec, HFConfig, LogitScoreSpec, PoolerDenseSpec, PoolerSpec

ACTIVATIONS = ("Identity", "Tanh", "ReLU", "Sigmoid", "GELU")  # torch's names
_DEFAULT_WHOLE_PROMPT_LEN = 8192  # tokens: the default limit where a prompt must fit in one step
_MODES = {  # each pooling mode, by the key that older files have for it
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


def with_pooler(
    spec: DecoderSpec, config: HFConfig, folder: Path, headers: dict[str, TensorHeader], convert: str
) -> DecoderSpec:
    """Returns the spec with the checkpoint's tensor prefix, and with a pooler if it embeds or classifies.

    `convert` is the value of --convert.
    """
    table = spec.embedding_name.removeprefix(spec.prefix)
    prefixes = (name.removesuffix(table) for name in headers if name.endswith(table))
    spec = replace(spec, prefix=min(prefixes, key=len, default=spec.prefix))  # an MTP layer has an embedding too
    architectures = str(config.get("architectures"))
    classifies = "ForSequenceClassification" in architectures
    modules = read_modules(folder)
    headless = spec.encoder or classifies or not (spec.prefix or spec.has_tied_embeddings)
    if convert == "none" and headless:
        raise StartupError("--convert none needs a model that can generate, and this one has no head for that")
    if convert == "none" or not (headless or modules or convert == "embed" or not spec.prefix):
        return spec
    if "ForTokenClassification" in architectures and convert != "embed":
        raise StartupError("a classifier of single tokens is not supported; --convert embed serves its vectors")
    try:
        if modules and modules[-1][0] == "LogitScore" and convert != "embed":
            pooler = _logit_scorer(spec, folder, modules[-1][1])
        elif classifies and convert != "embed" and all(kind != "Pooling" for kind, _ in modules):
            pooler = _classifier(spec, config, headers)
        else:
            pooler = _embedder(spec, folder, modules)
        pooler = _with_text_settings(pooler, folder)
    except (AttributeError, LookupError, TypeError) as error:
        raise StartupError(
            f"the model's pooling settings lack a value, or have one of the wrong kind: {error!r}"
        ) from None
    return replace(spec, pooler=pooler, has_tied_embeddings=spec.has_tied_embeddings and not classifies)


def default_max_model_len(spec: DecoderSpec, folder: Path, max_len: int) -> int:
    """Returns a pooling model's default context: where sentence-transformers would cut a text, up to `max_len`."""
    configured = read_json(folder / "sentence_bert_config.json", required=False).get("max_seq_length")
    configured = configured or read_json(folder / "tokenizer_config.json", required=False).get("model_max_length")
    if type(configured) is int and configured > 1:
        max_len = min(max_len, configured)
    return min(max_len, _DEFAULT_WHOLE_PROMPT_LEN) if spec.needs_whole_prompt else max_len


def dense_headers(dense: PoolerDenseSpec, folder: Path, checkpoint: dict[str, TensorHeader]) -> dict[str, TensorHeader]:
    """Returns the headers among which a pooler's dense layer has its tensors: its own file's, or the checkpoint's."""
    if not dense.file:
        return checkpoint
    return read_weight_files([find_file(folder, dense.file)])


def _classifier(spec: DecoderSpec, config: HFConfig, headers: dict[str, TensorHeader]) -> PoolerSpec:
    """Returns the pooler of a `...ForSequenceClassification` model."""
    steps = [PoolerDenseSpec("score")]
    if spec.encoder:
        first, activation, second = spec.encoder.classifier
        steps = [PoolerDenseSpec(first.format(spec.prefix), activation), PoolerDenseSpec(second)]
    size = spec.hidden_size
    for step in steps:
        size = _output_size(step, headers, size)
    chosen = (config.get("sentence_transformers") or {}).get("activation_fn")
    chosen = chosen or config.get("sbert_ce_default_activation_function")
    names = config.get("id2label") or {}
    return PoolerSpec(
        modes=("cls" if spec.encoder else "lasttoken",),
        steps=tuple(steps),
        output_size=size,
        labels=tuple(str(names.get(str(i), f"LABEL_{i}")) for i in range(size)),
        sigmoid=_is_sigmoid(chosen) if chosen else config.get("problem_type") != "regression",
        is_multi_label=config.get("problem_type") == "multi_label_classification",
    )


def _logit_scorer(spec: DecoderSpec, folder: Path, subfolder: str) -> PoolerSpec:
    """Returns the pooler of a reranker that scores by its LM head's logits, as Qwen3-Reranker does."""
    settings = read_json(find_file(folder, f"{subfolder}/config.json"))
    token_ids = [settings["true_token_id"]]
    if settings.get("false_token_id") is not None:
        token_ids.append(settings["false_token_id"])
    if spec.encoder or not all(type(token) is int and 0 <= token < spec.vocab_size for token in token_ids):
        raise StartupError(f"{subfolder} needs a decoder, and token ids below {spec.vocab_size}, not {token_ids}")
    head = spec.embedding_name if spec.has_tied_embeddings else "lm_head.weight"
    score = LogitScoreSpec(head, tuple(token_ids), spec.scales.logits, spec.scales.logits_soft_cap)
    return PoolerSpec(("lasttoken",), output_size=1, labels=("LABEL_0",), sigmoid=True, logit_score=score)


def _embedder(spec: DecoderSpec, folder: Path, modules: list[tuple[str, str]]) -> PoolerSpec:
    """Returns the pooler that sentence-transformers' `modules` describe, or the default one if there are none."""
    modes = ("mean" if spec.encoder else "lasttoken",)
    steps: list[PoolerDenseSpec | None] = [] if modules else [None]
    size = spec.hidden_size
    for kind, subfolder in modules:
        if kind == "Pooling":
            modes = _modes(read_json(find_file(folder, f"{subfolder}/config.json")))
            size *= len(modes)
        elif kind == "Dense":
            dense_config = read_json(find_file(folder, f"{subfolder}/config.json"))
            activation = dense_config.get("activation_function", "Tanh").rpartition(".")[2]
            if activation not in ACTIVATIONS or dense_config.get("use_residual"):
                raise StartupError(
                    f"{subfolder} must have no residual, and one of the activations {', '.join(ACTIVATIONS)}"
                )
            dense = PoolerDenseSpec("linear", activation, f"{subfolder}/model.safetensors")
            steps.append(dense)
            size = _output_size(dense, dense_headers(dense, folder, {}), size)
        elif kind == "Normalize":
            steps.append(None)
        elif kind != "Transformer" or subfolder:
            raise StartupError(f"{MODULES_FILE} has a {kind} module in {subfolder!r}, which is not supported")
    normalize = steps[-1:] == [None]
    if normalize:  # the final normalization is applied later, after any truncation to fewer dimensions
        steps.pop()
    return PoolerSpec(modes, tuple(steps), size, normalize)


def _modes(settings: dict[str, Any]) -> tuple[Any, ...]:
    """Returns the pooling modes that a Pooling module's config names."""
    if settings.get("include_prompt") is False:
        raise StartupError("pooling that leaves out the prompt (include_prompt: false) is not supported")
    given = settings.get("pooling_mode") or [
        mode for key, mode in _MODES.items() if settings.get(f"pooling_mode_{key}")
    ]
    modes = (given,) if isinstance(given, str) else tuple(given) or ("mean",)
    unknown = [mode for mode in modes if mode not in _MODES.values()]
    if unknown:
        raise StartupError(f"the pooling mode {unknown[0]!r} is not supported; these are: {', '.join(_MODES.values())}")
    return modes


def _output_size(dense: PoolerDenseSpec, headers: dict[str, TensorHeader], inputs: int) -> int:
    """Returns the number of a dense layer's outputs. Raises StartupError unless it has that many `inputs`."""
    name = f"{dense.name}.weight"
    header = headers.get(name)
    if not header or header.shape[1:] != (inputs,):
        raise StartupError(f"{dense.file or 'the checkpoint'} needs a matrix {name} with {inputs} inputs")
    return header.shape[0]


def _is_sigmoid(activation: str) -> bool:
    name = activation.rpartition(".")[2]
    if name not in ("Identity", "Sigmoid"):
        raise StartupError(f"a score's activation must be Identity or Sigmoid, not {name}")
    return name == "Sigmoid"


def _with_text_settings(pooler: PoolerSpec, folder: Path) -> PoolerSpec:
    """Adds sentence-transformers' settings for input texts, and its activation for scores."""
    settings = read_json(folder / "config_sentence_transformers.json", required=False)
    prompts = {name: text or "" for name, text in (settings.get("prompts") or {}).items()}
    default_name = settings.get("default_prompt_name")
    if default_name:
        prompts[""] = prompts[default_name]
    bert_config = read_json(folder / "sentence_bert_config.json", required=False)
    processing = bert_config.get("processing_kwargs") or {}
    template_options = processing.get("chat_template") or {}
    if processing.keys() - {"chat_template"} or template_options.keys() - {"add_generation_prompt"}:
        raise StartupError("of sentence_bert_config.json's processing_kwargs, only add_generation_prompt is supported")
    chosen = settings.get("activation_fn")
    return replace(
        pooler,
        uses_chat_template="message" in (bert_config.get("modality_config") or {}),
        adds_generation_prompt=bool(template_options.get("add_generation_prompt")),
        prompts=tuple(prompts.items()),
        lower_case=bool(bert_config.get("do_lower_case")),
        sigmoid=_is_sigmoid(chosen) if chosen else pooler.sigmoid,
    )
