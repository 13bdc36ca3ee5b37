"""`shoal eval long-context` compares each long-context method's quality and speed with dense attention's.

It runs in this process, one request at a time. Lengths past the model's trained length also run with plain RoPE.
Blend's documents are cached before the timing starts. Sparse policies reuse the dense run's prompt KV, so they have no
time to first token. The plot shows first-token speed for Blend and ReRoPE, and decode speed for the policies.
"""

import functools
import gc
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import psutil

from shoal.configs.errors import StartupError
from shoal.configs.settings import ModelSettings, build_model_settings
from shoal.models.config import ModelConfig, dtype_itemsize, read_model_config
from shoal.models.long_context.policies import SPARSE_POLICIES
from shoal.ops.eval.longbench import read_longbench
from shoal.ops.eval.method_runner import EvalMethodRunner, EvalSampleResult, SavedKVPages
from shoal.ops.eval.report import EvalResultRow, prepare_output_folder, write_report
from shoal.ops.eval.samples import EvalSample
from shoal.ops.eval.tasks import ANSWER_TOKENS, MIN_PROMPT_TOKENS, TASKS, FillerText, make_samples
from shoal.ops.text_files import read_text_file

METHODS = ("dense", *SPARSE_POLICIES, "blend", "reuse", "rerope")
PERPLEXITY = "perplexity"

_BLEND_METHODS = ("blend", "reuse")  # "reuse" is Blend with nothing recomputed
_TEMPLATE_TOKENS = 64  # reserved for the chat template
_SAVED_KV_MEMORY_SHARE = 0.4  # the share of free host memory that saved prompt KV may take

MessagePrinter = Callable[[str], None]


class _UnboundedContextSettings(ModelSettings):
    """Lets plain RoPE run past its trained length, to show what that does."""

    @property
    def extends_context(self) -> bool:
        return True


@dataclass(frozen=True)
class LongContextEvalOptions:
    """The flags of `shoal eval long-context` that are not model settings."""

    methods: list[str] | None
    tasks: list[str] | None
    lengths: list[int]
    samples: int
    seed: int
    text: Path | None
    longbench: list[Path]
    blend_recompute: float
    output: Path | None


def evaluate_long_context(
    options: LongContextEvalOptions, flags: dict[str, Any], print_message: MessagePrinter
) -> list[EvalResultRow]:
    """Runs every task at every length with every method, then reports and returns the results.

    `flags` are model settings. A setting that belongs to one method applies only to that method.
    """
    tasks = options.tasks or ([] if options.longbench else list(TASKS))
    _check_options(options, tasks)
    model_config = read_model_config(_method_settings(flags, "dense"))
    if model_config.spec.pooler:
        raise StartupError("this model is a pooling model, and does not generate text")
    text = read_text_file(options.text) if options.text else None
    sample_sets = _build_sample_sets(options, tasks, model_config, text)
    passages = _cut_passages(model_config, text or "", options) if PERPLEXITY in tasks else {}

    max_model_len = model_config.max_model_len if options.longbench else 0
    if tasks:
        max_model_len = max(max_model_len, max(options.lengths) + ANSWER_TOKENS)
    has_documents = any(samples[0].documents for samples in sample_sets.values())
    names = options.methods or _default_methods(flags, has_documents)
    methods = {name: _method_settings(flags, name, max_model_len) for name in dict.fromkeys(["dense", *names])}
    for settings in methods.values():
        read_model_config(settings)  # so that what cannot run is refused now

    rows = []
    for (task, length), samples in sample_sets.items():
        by_method = defaultdict[str, list[EvalSampleResult]](list)
        for batch in _split_to_fit_memory(samples, length * _kv_bytes_per_token(methods["dense"], model_config)):
            for name, results in _run_methods(methods, batch, options.blend_recompute):
                by_method[name] += results
                print_message(f"{task} at {length}, {name}: {len(by_method[name])} of {len(samples)}")
        rows += [_summarize(task, length, name, results) for name, results in by_method.items()]
    for name in ("dense", "rerope"):
        if passages and name in methods:
            rows += _measure_perplexities(name, methods[name], passages, model_config.spec.max_positions)
    write_report(rows, options.output)
    return rows


def _build_sample_sets(
    options: LongContextEvalOptions, tasks: list[str], model_config: ModelConfig, text: str | None
) -> dict[tuple[str, int], list[EvalSample]]:
    """Returns the samples of the seeded tasks and the LongBench files, by task name and length in tokens."""
    sample_sets = {}
    filler = FillerText(functools.partial(_count_tokens, model_config), text)
    for task in tasks:
        if task in TASKS:
            for length in options.lengths:
                sample_sets[task, length] = make_samples(task, filler, length, options.samples, options.seed)
    for path in options.longbench:
        samples = read_longbench(path, functools.partial(_truncate_middle, model_config))
        sample_sets[path.stem, model_config.max_model_len] = samples[: options.samples]
    return sample_sets


def _default_methods(flags: dict[str, Any], has_documents: bool) -> list[str]:
    """Returns every method, other than dense, that the flags and the samples allow."""
    methods: list[str] = [name for name in SPARSE_POLICIES if name != "double" or "sparse_calibration" in flags]
    if has_documents:
        methods += _BLEND_METHODS
    if "rerope_window" in flags:
        methods.append("rerope")
    return methods


def _check_options(options: LongContextEvalOptions, tasks: list[str]) -> None:
    for kind, given, known in (("method", options.methods or [], METHODS), ("task", tasks, (*TASKS, PERPLEXITY))):
        if unknown := [name for name in given if name not in known]:
            raise StartupError(f"there is no {kind} {unknown[0]!r}; choose from: {', '.join(known)}")
    if options.samples < 1 or min(options.lengths) < MIN_PROMPT_TOKENS or not 0 <= options.blend_recompute <= 1:
        raise StartupError(
            f"--samples must be at least 1, --lengths at least {MIN_PROMPT_TOKENS}, and --blend-recompute 0 to 1"
        )
    if PERPLEXITY in tasks and not options.text:
        raise StartupError("the perplexity task needs --text")
    if len({path.stem for path in options.longbench}) < len(options.longbench):
        raise StartupError("two --longbench files have the same name")
    prepare_output_folder(options.output)


def _method_settings(flags: dict[str, Any], method: str, max_model_len: int | None = None) -> ModelSettings:
    """Returns the model settings that turn on one method, without the flags of the other methods."""
    values: dict[str, Any] = {"max_loras": 0}
    values |= {key: value for key, value in flags.items() if not key.startswith(("sparse_", "rerope_"))}
    if method in SPARSE_POLICIES:
        values |= {key: value for key, value in flags.items() if key.startswith("sparse_")}
        values["sparse_attention"] = method
        if method != "double":
            values["sparse_calibration"] = None
    if method == "rerope" and "rerope_window" not in flags:
        raise StartupError("the method rerope needs --rerope-window")
    values["blend"] = method in _BLEND_METHODS
    values["rerope_window"] = flags["rerope_window"] if method == "rerope" else None
    if max_model_len:
        values["max_model_len"] = max_model_len
    settings = build_model_settings(values)
    return _UnboundedContextSettings(**{field.name: getattr(settings, field.name) for field in fields(settings)})


def _count_tokens(model_config: ModelConfig, text: str) -> int:
    return len(model_config.tokenizer.encode(text, add_special_tokens=False))


def _truncate_middle(model_config: ModelConfig, context: str, question: str, answer_tokens: int) -> str:
    """Cuts out the middle of a context, if it would not fit the model beside the question and the answer."""
    offsets = model_config.tokenizer.encode(context, add_special_tokens=False).offsets
    half = max(
        1, (model_config.max_model_len - _TEMPLATE_TOKENS - _count_tokens(model_config, question) - answer_tokens) // 2
    )
    return context if len(offsets) <= 2 * half else context[: offsets[half][0]] + context[offsets[-half][0] :]


def _kv_bytes_per_token(settings: ModelSettings, model_config: ModelConfig) -> int:
    spec = model_config.spec
    return len(spec.layers) * spec.num_kv_heads * spec.kv_elements_per_head * dtype_itemsize(settings, spec)


def _split_to_fit_memory(samples: list[EvalSample], bytes_per_sample: int) -> Iterator[list[EvalSample]]:
    """Splits the samples into batches whose saved prompt KV fits in host memory."""
    count = max(1, int(_SAVED_KV_MEMORY_SHARE * psutil.virtual_memory().available / bytes_per_sample))
    return (samples[first : first + count] for first in range(0, len(samples), count))


def _run_methods(
    methods: dict[str, ModelSettings], batch: list[EvalSample], recompute: float
) -> Iterator[tuple[str, list[EvalSampleResult]]]:
    """Yields each method's results on a batch. "dense" must come first, since it saves the KV for the others."""
    saved_kv: SavedKVPages = {}
    for name, settings in methods.items():
        if name in _BLEND_METHODS and not all(sample.documents for sample in batch):
            continue
        gc.collect()  # frees the previous method's engine
        runner = EvalMethodRunner(settings)
        results = []
        for sample in batch:
            if name in _BLEND_METHODS:
                results.append(runner.answer_blended(sample, recompute if name == "blend" else 0.0))
                continue
            request = runner.build_request(sample)
            if name in SPARSE_POLICIES:
                runner.restore_kv(request, saved_kv)
            results.append(runner.answer(sample, request))
            if name == "dense" and methods.keys() & SPARSE_POLICIES.keys():
                runner.save_kv(request, saved_kv)
        del runner
        yield name, results


def _summarize(task: str, length: int, method: str, results: list[EvalSampleResult]) -> EvalResultRow:
    """Summarizes one method's results on one task. TTFT counts only the requests that missed the prefix cache."""
    gaps = [gap for result in results for gap in result.inter_token_seconds]
    cold_ttfts = [result.ttft_seconds for result in results if result.is_cold]
    return EvalResultRow(
        task,
        length,
        method,
        len(results),
        score=statistics.fmean(result.score for result in results),
        keys=max(result.attended_fraction for result in results),
        first_seconds=statistics.median(cold_ttfts) if cold_ttfts and method not in SPARSE_POLICIES else None,
        tokens_per_second=1 / statistics.median(gaps) if gaps else None,
    )


def _cut_passages(model_config: ModelConfig, text: str, options: LongContextEvalOptions) -> dict[int, list[list[int]]]:
    """Returns, for each length, the text's first consecutive passages of that many tokens."""
    bos_tokens = model_config.tokenizer.encode("").ids
    tokens = model_config.tokenizer.encode(text, add_special_tokens=False).ids
    if len(tokens) < max(options.lengths):
        raise StartupError(f"the perplexity task needs {max(options.lengths)} tokens, and --text has {len(tokens)}")
    passages = {}
    for length in options.lengths:
        offsets = range(0, len(tokens) - length + 1, length)[: options.samples]
        passages[length] = [(bos_tokens + tokens[offset : offset + length])[:length] for offset in offsets]
    return passages


def _measure_perplexities(
    method: str, settings: ModelSettings, passages: dict[int, list[list[int]]], trained_length: int
) -> list[EvalResultRow]:
    """Returns the perplexity at each length. Past the trained length, the parts before and beyond it get rows too."""
    gc.collect()
    runner = EvalMethodRunner(settings)
    rows = []
    for length, runs in passages.items():
        logprobs, seconds = zip(*map(runner.logprobs, runs), strict=True)
        parts = {PERPLEXITY: slice(None)}
        if length > trained_length:
            parts |= {
                f"{PERPLEXITY}, trained part": slice(trained_length - 1),
                f"{PERPLEXITY}, beyond": slice(trained_length - 1, None),
            }
        for task, part in parts.items():
            score = math.exp(-statistics.fmean(logprob for passage in logprobs for logprob in passage[part]))
            rows.append(EvalResultRow(task, length, method, len(runs), score, 1.0, statistics.median(seconds), None))
    return rows
