"""Prints the verdict on each model, as text or as JSON."""

import contextlib
import json
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

from shoal.configs.credentials import redact_credentials
from shoal.configs.errors import ShoalError, StartupError
from shoal.configs.layout import ParallelLayout, read_parallel_layout
from shoal.configs.settings import ModelSettings, Settings, prefix_errors_with_model
from shoal.models.config import resolve_dtype
from shoal.models.families import read_spec
from shoal.models.loading.hub import read_json
from shoal.models.loading.remote.mirror import locate_checkpoint
from shoal.models.shard import ModelShard
from shoal.ops.check.gpus import DEFAULT_GPU, Gpu, read_gpu
from shoal.ops.check.inspection import InspectedModel, inspect_model
from shoal.ops.check.layouts import MAX_GPUS, fit_layout, smallest_layouts
from shoal.ops.check.missing import NATIVE_ONLY, describe_missing
from shoal.ops.tables import format_table

Verdict = dict[str, Any]  # the object that --json prints; docs/models.md lists its keys


def check(read_settings: Callable[[], Settings], gpu: Gpu | None, as_json: bool) -> None:
    """Prints a verdict on each model in turn. Raises StartupError at the first that would not be served."""
    with _new_verdict(as_json):
        settings = read_settings()
    for model in settings.models:
        with _new_verdict(as_json) as verdict, prefix_errors_with_model(model.name):
            _fill_verdict(verdict, model, gpu)
        print(json.dumps(verdict) if as_json else _format_verdict(verdict))


@contextlib.contextmanager
def _new_verdict(as_json: bool) -> Iterator[Verdict]:
    """Gives a verdict to fill in. With `as_json`, an error prints what it has by then, with the cause."""
    verdict: Verdict = {"servable": False, "native": False, "error": None}
    try:
        yield verdict
    except ShoalError as error:
        if as_json:
            print(json.dumps(verdict | {"error": redact_credentials(str(error))}))
        raise


def _fill_verdict(verdict: Verdict, settings: ModelSettings, named_gpu: Gpu | None) -> None:
    verdict["model"] = settings.name
    folder = locate_checkpoint(settings.model, settings.revision, may_download_weights=False)
    hf_config = read_json(folder / "config.json")
    verdict["native"] = read_spec(hf_config) is not None
    verdict["model_type"] = hf_config["model_type"]
    if not verdict["native"]:
        verdict["missing"] = describe_missing(hf_config)
    try:
        model = inspect_model(settings, folder)
    except StartupError as error:
        raise StartupError(f"{error}. {verdict['missing']}" if "missing" in verdict else str(error)) from None
    verdict |= _describe_model(model, settings)

    gpu = named_gpu or read_gpu(DEFAULT_GPU)
    layouts = smallest_layouts(model, gpu)
    verdict["gpu"] = gpu._asdict()
    verdict["layouts"] = list(map(asdict, layouts))
    given_layout = read_parallel_layout(settings)
    if given_layout.world_size > 1:
        given = fit_layout(model, given_layout, gpu)
        verdict["given_layout"] = asdict(given)
        if named_gpu and not given.fits:
            advice = f"this fits: {layouts[0].flags or 'one GPU'}" if layouts else "lower --max-model-len or quantize"
            raise StartupError(
                f"too little memory on {gpu.name}: a rank's weights take {_format_bytes(given.weight_bytes)} and one "
                f"full context {_format_bytes(given.kv_bytes_per_context)}; {advice}"
            )
    elif named_gpu and not layouts:
        raise StartupError(f"it fits no layout on {gpu.name}; lower --max-model-len, or use --quantization")
    verdict["servable"] = True


def _describe_model(model: InspectedModel, settings: ModelSettings) -> Verdict:
    """Returns the part of a verdict that depends on no GPU. Its sizes are those of the whole model on one rank."""
    spec = model.spec
    shard = ModelShard(spec, ParallelLayout(), 0)
    kv_cache = model.memory.kv_cache_spec(shard, model.max_model_len)
    return {
        "config_only": not model.is_whole,
        "unchecked_flags": list(model.unchecked_flags),
        "dtype": resolve_dtype(settings, spec),
        "quantization": model.quant_method if settings.quantization == "none" else settings.quantization,
        "max_model_len": model.max_model_len,
        "tool_call_parser": model.parsers.tool_call,
        "reasoning_parser": model.parsers.reasoning,
        "parameters": shard.num_params,
        "weight_bytes": model.memory.weight_bytes(shard),
        "kv_bytes_per_token": kv_cache.page_bytes,
        "kv_bytes_per_context": kv_cache.min_bytes,
    }


def _format_verdict(verdict: Verdict) -> str:
    how = "natively" if verdict["native"] else "on the transformers backend, if start-up finds its logits right"
    billions = verdict["parameters"] / 1e9
    stored_as = verdict["quantization"] or verdict["dtype"]
    lines = [
        f"{verdict['model']}: {verdict['model_type']} would be served {how}",
        f"Parsers: {verdict['tool_call_parser'] or 'none'} for tool calls, "
        f"{verdict['reasoning_parser'] or 'none'} for reasoning",
        f"Weights: {_format_bytes(verdict['weight_bytes'])}, {billions:.2f}B parameters in {stored_as}",
        f"KV cache: {_format_bytes(verdict['kv_bytes_per_token'])} a token, "
        f"{_format_bytes(verdict['kv_bytes_per_context'])} for one context of {verdict['max_model_len']:,}",
    ]
    if "missing" in verdict:
        lines.append(f"{verdict['missing']}. Only native models have {NATIVE_ONLY}.")
    if verdict["config_only"]:
        lines.append("There are no safetensors to inspect, so all this follows from config.json alone.")
    if verdict["unchecked_flags"]:
        lines.append(f"Not checked, and not counted in the sizes: {', '.join(verdict['unchecked_flags'])}.")
    gpu = verdict["gpu"]["name"]
    if "given_layout" in verdict:
        lines += ["", f"The given layout on {gpu}:", _format_layouts([verdict["given_layout"]])]
    if verdict["layouts"]:
        lines += ["", f"The smallest layouts on {gpu}, with room for one context:", _format_layouts(verdict["layouts"])]
    else:
        lines += ["", f"No layout of up to {MAX_GPUS} {gpu} has room for one context; lower --max-model-len."]
    return "\n".join(lines)


def _format_layouts(layouts: list[dict[str, Any]]) -> str:
    rows = []
    for fit in layouts:
        room = _format_bytes(fit["kv_room_bytes"]) if fit["fits"] else "too little"
        rows.append([fit["gpus"], _format_bytes(fit["weight_bytes"]), room, fit["flags"]])
    return format_table(["GPUs", "weights on each", "KV cache on each", "flags"], rows)


def _format_bytes(size: int) -> str:
    unit = min(3, max(1, (size.bit_length() - 1) // 10))
    return f"{size / 1024**unit:.1f} {'KMG'[unit - 1]}iB"
