"""The checks of features that must leave the answer as transformers gives it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, get_args

import torch

from shoal.configs.engine import EngineConfig
from shoal.engine.engine import Engine
from shoal.engine.request import MemoryTag
from shoal.models.config import read_model_config
from shoal.models.loading.checkpoint import Checkpoint
from shoal.models.lora.file import open_adapter
from shoal.ops.gpu_check.check import GpuCheck, GpuCheckContext, WrongResultError
from shoal.ops.gpu_check.checks.families import SMALL_ENGINE_GIB, decoder_case
from shoal.ops.gpu_check.engines import OutputsByRequest, generate
from shoal.ops.gpu_check.model_case import SMALL_ENGINE_SETTINGS, ModelCheckCase, check_model_case, mixed_requests
from shoal.ops.gpu_check.oracles import TransformersOracle
from shoal.ops.seeded import draft_heads
from shoal.ops.seeded.adapters import seeded_adapter
from shoal.ops.seeded.checkpoints import tiny_checkpoint
from shoal.ops.seeded.shapes import TINY_VOCAB

_DRAFTERS = [(drafter, "llama") for drafter in ("ngram", "model", "eagle", "eagle3")]
_DRAFTERS += [("mtp", "deepseek_v3"), ("mtp", "qwen3_next")]


def feature_checks(no_flashinfer: str | None, no_fla: str | None) -> Iterator[GpuCheck]:
    """Yields a check for each feature. The arguments say why those libraries cannot be used, if they cannot."""

    def check(
        name: str,
        build_case: Callable[[GpuCheckContext], ModelCheckCase],
        seconds: float,
        skip_reason: str | None = None,
    ) -> GpuCheck:
        return GpuCheck(name, partial(check_model_case, build_case), seconds, SMALL_ENGINE_GIB, skip_reason)

    for family in ("llama", "qwen3_moe"):
        yield check(f"adapters, {family}", partial(_adapters, family), 50)
    for drafter, family in _DRAFTERS:
        yield check(f"drafter {drafter}, {family}", partial(_drafting, drafter, family), 25)
    yield check("offloaded weights", _offloaded, 15)
    yield check("sleep, wake and reload", _reloaded, 15)
    yield check("no graphs", _eager, 15)
    yield check("not deterministic", _not_deterministic, 15)
    yield check("not deterministic, with FlashInfer", _flashinfer, 100, no_flashinfer)
    yield check("not deterministic, with flash-linear-attention", _linear_attention, 100, no_fla)


def _adapters(family: str, context: GpuCheckContext) -> ModelCheckCase:
    return adapter_case(tiny_checkpoint(context.folder / "model", family), context)


def adapter_case(model: Any, context: GpuCheckContext) -> ModelCheckCase:
    """Returns a case whose steps mix two adapters of different ranks with requests that have none.

    `model` is transformers' model of the checkpoint in the check's folder "model".
    """
    folder = context.folder / "model"
    paths = {}
    merged = {}
    for rank in (16, 48):
        path = context.folder / f"adapter-{rank}"
        adapter, adapted_model = seeded_adapter(model, path, rank)
        paths[adapter] = path
        merged[adapter] = adapted_model

    def load(engine: Engine) -> None:
        bank = engine.runner.model.lora_bank
        for slot, (adapter, path) in enumerate(paths.items()):
            bank.set_slot(slot, bank.pack(open_adapter(path, adapter)))
        engine.lora_slots.set_slots({adapter: slot for slot, adapter in enumerate(paths)})

    choices = [*paths, ""]
    requests = [
        replace(request, adapter=choices[index % len(choices)]) for index, request in enumerate(mixed_requests())
    ]
    oracle = TransformersOracle(model, TINY_VOCAB, merged)
    return ModelCheckCase(folder, oracle, requests, {"max_loras": len(paths)}, prepare=load)


def _drafting(drafter: str, family: str, context: GpuCheckContext) -> ModelCheckCase:
    """Returns a case with speculative decoding, which must accept some draft tokens and change no bit."""
    folder = context.folder / "model"
    model = tiny_checkpoint(folder, family)
    flag = drafter
    if drafter == "model":
        flag = str(folder)
    elif drafter == "eagle":
        flag = str(context.folder / "head")
        draft_heads.save_eagle(model, context.folder / "head")
    elif drafter == "eagle3":
        flag = str(context.folder / "head")
        draft_heads.save_eagle3(model, context.folder / "head")
    elif drafter == "mtp":
        draft_heads.add_mtp_head(model, folder)
    # A seeded drafter is rarely right, unless a request has few tokens to choose from.
    requests = mixed_requests()
    for index in (0, 2, 4):
        narrow = replace(requests[index].sampling, max_tokens=40, logit_bias={7: 30.0, 9: 30.0})
        requests[index] = replace(requests[index], sampling=narrow)
    settings = {"speculative": flag, "speculative_length": "fixed", "num_speculative_tokens": 3}
    oracle = TransformersOracle(model, TINY_VOCAB)
    return ModelCheckCase(
        folder, oracle, requests, settings, equivalent_settings={"speculative": None}, verify=_drafts_accepted
    )


def _drafts_accepted(engine: Engine, outputs: OutputsByRequest) -> str:
    drafts = engine.stats().drafts
    found = f"{drafts.num_accepted_tokens} of {drafts.num_draft_tokens} draft tokens accepted"
    if not drafts.num_accepted_tokens:
        raise WrongResultError(found)
    return found


def _offloaded(context: GpuCheckContext) -> ModelCheckCase:
    """Returns a MoE model with so much offloaded that both experts and whole layers are in host memory."""
    case = decoder_case("dots1", context, num_hidden_layers=7)
    on_cpu = context.device == "cpu"
    return replace(
        case,
        settings={"cpu_offload_gb": 1.0},
        equivalent_settings={"cpu_offload_gb": 0.0},
        allow_nondeterminism=on_cpu,
    )


def _reloaded(context: GpuCheckContext) -> ModelCheckCase:
    return reloaded_case(decoder_case("qwen3_moe", context), context)


def reloaded_case(case: ModelCheckCase, context: GpuCheckContext) -> ModelCheckCase:
    """Makes a case of qwen3_moe start with other weights, and load the right ones after a sleep, as an update would."""
    tiny_checkpoint(context.folder / "before", "qwen3_moe", seed=1)
    headers = read_model_config(EngineConfig(model=str(case.folder))).headers

    def reload(engine: Engine) -> None:
        generate(engine, case.requests[:3])
        before = torch.cuda.memory_allocated()
        engine.runner.set_asleep(set(get_args(MemoryTag)))
        freed = before - torch.cuda.memory_allocated()
        if context.device == "cuda" and freed < 0.9 * SMALL_ENGINE_SETTINGS["kv_cache_memory_bytes"]:
            raise WrongResultError(f"sleep freed {freed:,} bytes, which is less than the KV pool")
        engine.runner.set_asleep(set())
        engine.runner.prepare_reload(Checkpoint(headers), headers.keys())()
        engine.invalidate_kv_cache(keep=False)

    return replace(
        case, folder=context.folder / "before", prepare=reload, equivalent_settings={"model": str(case.folder)}
    )


def _eager(context: GpuCheckContext) -> ModelCheckCase:
    case = decoder_case("qwen3_moe", context)
    settings = {"enforce_eager": True, "async_scheduling": False}
    return replace(case, settings=settings, equivalent_settings={"enforce_eager": False, "async_scheduling": None})


def _not_deterministic(context: GpuCheckContext) -> ModelCheckCase:
    return replace(decoder_case("qwen3_moe", context), settings={"deterministic": False}, allow_nondeterminism=True)


def _flashinfer(context: GpuCheckContext) -> ModelCheckCase:
    return _with_library(
        decoder_case("llama", context, head_dim=128), "flashinfer", {"attention_backend": "flashinfer"}
    )


def _linear_attention(context: GpuCheckContext) -> ModelCheckCase:
    """Returns a case with a chunk long enough for the library."""
    case = decoder_case("qwen3_5_text", context)
    unscored = [replace(request, sampling=replace(request.sampling, prompt_logprobs=None)) for request in case.requests]
    return _with_library(replace(case, requests=unscored), "fla", {"max_num_batched_tokens": 2048})


def _with_library(case: ModelCheckCase, library: str, settings: dict[str, Any]) -> ModelCheckCase:
    """Returns the case with determinism off, and with a check that its engine then uses the library."""

    def verify(engine: Engine, outputs: OutputsByRequest) -> str:
        if f"/{library}" not in engine.backend.numerics:
            raise WrongResultError(f"the engine does not use {library}: {engine.backend.numerics}")
        return engine.backend.numerics

    settings = settings | {"deterministic": False}
    return replace(case, settings=settings, dtypes=(torch.bfloat16,), allow_nondeterminism=True, verify=verify)
