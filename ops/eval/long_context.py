"""`shoal eval long-context`: each method's quality and speed, beside dense attention's, in this process."""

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

_TEMPLATE_TOKENS = 64
_KEPT_SHARE = 0.4  # of the free memory, for prompts' KV

MessagePrinter = Callable[[str], None]


class _UnboundedContextSettings(ModelSettings):
    """Lets plain RoPE run past its trained length, to show what that does."""

    @property
    def extends_context(self) -> bool:
        return True


@dataclass(frozen=True)
class LongContextEvalOptions:
    """The command's own options."""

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
    plan: LongContextEvalOptions, flags: dict[str, Any], say: MessagePrinter
) -> list[EvalResultRow]:
    """`flags` are a model's settings. Those of a method reach that method alone."""
    tasks = plan.tasks or ([] if plan.longbench else list(TASKS))
    _check(plan, tasks)
    card = read_model_config(_settings(flags, "dense"))
    if card.spec.pooler:
        raise StartupError("this model makes vectors, not text")
    text, sets = read_text_file(plan.text) if plan.text else None, dict[tuple[str, int], list[EvalSample]]()
    filler = FillerText(functools.partial(_count, card), text)
    for task in filter(TASKS.__contains__, tasks):
        sets |= {(task, n): make_samples(task, filler, n, plan.samples, plan.seed) for n in plan.lengths}
    for path in plan.longbench:
        sets[path.stem, card.max_model_len] = read_longbench(path, functools.partial(_shorten, card))[: plan.samples]
    passages = _passages(card, text or "", plan) if PERPLEXITY in tasks else {}

    context = max([card.max_model_len * bool(plan.longbench), *(n + ANSWER_TOKENS for n in plan.lengths if tasks)])
    usual = [name for name in SPARSE_POLICIES if name != "double" or "sparse_calibration" in flags]
    usual += ["blend", "reuse"] * any(own[0].documents for own in sets.values()) + ["rerope"] * (
        "rerope_window" in flags
    )
    methods = {name: _settings(flags, name, context) for name in dict.fromkeys(["dense", *(plan.methods or usual)])}
    for settings in methods.values():
        read_model_config(settings)  # so that what cannot run is refused now

    rows = []
    for (task, length), samples in sets.items():
        outcomes = defaultdict[str, list[EvalSampleResult]](list)
        for lot in _lots(samples, length * _token_bytes(methods["dense"], card)):
            for name, own in _run(methods, lot, plan.blend_recompute):
                outcomes[name] += own
                say(f"{task} at {length}, {name}: {len(outcomes[name])} of {len(samples)}")
        rows += [_row(task, length, name, own) for name, own in outcomes.items()]
    for name in ("dense", "rerope") if passages else ():
        rows += _perplexities(name, methods[name], passages, card.spec.max_positions) if name in methods else []
    write_report(rows, plan.output)
    return rows


def _check(plan: LongContextEvalOptions, tasks: list[str]) -> None:
    for kind, given, known in (("method", plan.methods or [], METHODS), ("task", tasks, (*TASKS, PERPLEXITY))):
        if stray := [name for name in given if name not in known]:
            raise StartupError(f"there is no {kind} {stray[0]!r}; choose from: {', '.join(known)}")
    if plan.samples < 1 or min(plan.lengths) < MIN_PROMPT_TOKENS or not 0 <= plan.blend_recompute <= 1:
        raise StartupError(
            f"--samples must be at least 1, --lengths at least {MIN_PROMPT_TOKENS}, and --blend-recompute 0 to 1"
        )
    if PERPLEXITY in tasks and not plan.text:
        raise StartupError("the perplexity task needs --text")
    if len({path.stem for path in plan.longbench}) < len(plan.longbench):
        raise StartupError("two --longbench files have the same name")
    prepare_output_folder(plan.output)


def _settings(flags: dict[str, Any], method: str, context: int | None = None) -> ModelSettings:
    own = {"max_loras": 0} | {key: v for key, v in flags.items() if not key.startswith(("sparse_", "rerope_"))}
    if method in SPARSE_POLICIES:
        sparse = {key: v for key, v in flags.items() if key.startswith("sparse_")}
        own |= sparse | {"sparse_attention": method} | ({} if method == "double" else {"sparse_calibration": None})
    if method == "rerope" and "rerope_window" not in flags:
        raise StartupError("the method rerope needs --rerope-window")
    own |= {
        "blend": method in ("blend", "reuse"),
        "rerope_window": flags["rerope_window"] if method == "rerope" else None,
    }
    checked = build_model_settings(own | ({"max_model_len": context} if context else {}))
    return _UnboundedContextSettings(**{one.name: getattr(checked, one.name) for one in fields(checked)})


def _count(card: ModelConfig, text: str) -> int:
    return len(card.tokenizer.encode(text, add_special_tokens=False))


def _shorten(card: ModelConfig, context: str, question: str, answer: int) -> str:
    """It loses its middle."""
    offsets = card.tokenizer.encode(context, add_special_tokens=False).offsets
    half = max(1, (card.max_model_len - _TEMPLATE_TOKENS - _count(card, question) - answer) // 2)
    return context if len(offsets) <= 2 * half else context[: offsets[half][0]] + context[offsets[-half][0] :]


def _token_bytes(settings: ModelSettings, card: ModelConfig) -> int:
    return (
        len(card.spec.layers) * card.spec.num_kv_heads * card.spec.kv_elements_per_head * dtype_itemsize(settings, card)
    )


def _lots(samples: list[EvalSample], each: int) -> Iterator[list[EvalSample]]:
    """Of as many as memory has room for the KV of."""
    count = max(1, int(_KEPT_SHARE * psutil.virtual_memory().available / each))
    return (samples[first : first + count] for first in range(0, len(samples), count))


def _run(
    methods: dict[str, ModelSettings], lot: list[EvalSample], recompute: float
) -> Iterator[tuple[str, list[EvalSampleResult]]]:
    kept: SavedKVPages = {}
    for name, settings in methods.items():
        if name in ("blend", "reuse") and not all(sample.documents for sample in lot):
            continue
        gc.collect()  # the engine before
        trial, outcomes = EvalMethodRunner(settings), []
        for sample in lot:
            if name in ("blend", "reuse"):
                outcomes.append(trial.answer_blended(sample, recompute * (name == "blend")))
                continue
            request = trial.build_request(sample)
            if name in SPARSE_POLICIES:
                trial.restore_kv(request, kept)
            outcomes.append(trial.answer(sample, request))
            if name == "dense" and methods.keys() & SPARSE_POLICIES.keys():
                trial.save_kv(request, kept)
        del trial
        yield name, outcomes


def _row(task: str, length: int, method: str, outcomes: list[EvalSampleResult]) -> EvalResultRow:
    """A first token is timed where its whole prompt had to be dealt with."""
    gaps, cold = (
        [gap for own in outcomes for gap in own.inter_token_seconds],
        [own.ttft_seconds for own in outcomes if own.is_cold],
    )
    return EvalResultRow(
        task,
        length,
        method,
        len(outcomes),
        score=statistics.fmean(own.score for own in outcomes),
        keys=max(own.attended_fraction for own in outcomes),
        first_seconds=statistics.median(cold) if cold and method not in SPARSE_POLICIES else None,
        tokens_per_second=1 / statistics.median(gaps) if gaps else None,
    )


def _passages(card: ModelConfig, text: str, plan: LongContextEvalOptions) -> dict[int, list[list[int]]]:
    """For each length, the text's first runs of that many tokens."""
    start, tokens = card.tokenizer.encode("").ids, card.tokenizer.encode(text, add_special_tokens=False).ids
    if len(tokens) < max(plan.lengths):
        raise StartupError(f"the perplexity task needs {max(plan.lengths)} tokens, and --text has {len(tokens)}")
    firsts = {n: range(0, len(tokens) - n + 1, n)[: plan.samples] for n in plan.lengths}
    return {n: [(start + tokens[first : first + n])[:n] for first in own] for n, own in firsts.items()}


def _perplexities(
    method: str, settings: ModelSettings, passages: dict[int, list[list[int]]], trained: int
) -> list[EvalResultRow]:
    gc.collect()
    trial, rows = EvalMethodRunner(settings), []
    for length, runs in passages.items():
        logprobs, seconds = zip(*map(trial.logprobs, runs), strict=True)
        parts = {PERPLEXITY: slice(None)}
        if length > trained:
            parts |= {
                f"{PERPLEXITY}, trained part": slice(trained - 1),
                f"{PERPLEXITY}, beyond": slice(trained - 1, None),
            }
        for task, part in parts.items():
            score = math.exp(-statistics.fmean(one for own in logprobs for one in own[part]))
            rows.append(EvalResultRow(task, length, method, len(runs), score, 1.0, statistics.median(seconds), None))
    return rows
