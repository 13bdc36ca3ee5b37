"""The checks of features that must leave the answer as transformers gives it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, get_args

import torch

from shoal.configs.engine import EngineConfig
from shoal.engine.engine import Engine
from shoal.engine.request import Part
from shoal.models.adapter_file import open_adapter
from shoal.models.card import read_card
from shoal.models.checkpoint import Checkpoint
from shoal.ops.gpu_check.check import Check, Workspace, WrongResult
from shoal.ops.gpu_check.engines import Outputs, generate
from shoal.ops.gpu_check.families import SMALL_GIB, decoder
from shoal.ops.gpu_check.oracles import TransformersOracle
from shoal.ops.gpu_check.subject import SMALL_ENGINE, Subject, check_subject, mixed_requests
from shoal.ops.seeded import heads
from shoal.ops.seeded.adapters import seeded_adapter
from shoal.ops.seeded.checkpoints import tiny_checkpoint
from shoal.ops.seeded.shapes import TINY_VOCAB

_DRAFTERS = [(drafter, "llama") for drafter in ("ngram", "model", "eagle", "eagle3")]
_DRAFTERS += [("mtp", "deepseek_v3"), ("mtp", "qwen3_next")]


def feature_checks(no_flashinfer: str | None, no_fla: str | None) -> Iterator[Check]:
    """Lists the checks. The arguments say why those libraries cannot be used, if they cannot."""

    def check(name: str, make: Callable[[Workspace], Subject], seconds: float, obstacle: str | None = None) -> Check:
        return Check(name, partial(check_subject, make), seconds, SMALL_GIB, obstacle)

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


def _adapters(family: str, workspace: Workspace) -> Subject:
    """Returns a subject whose steps mix two adapters of different ranks with requests that have none."""
    folder = workspace.folder / "model"
    model = tiny_checkpoint(folder, family)
    paths = {}
    merged = {}
    for rank in (16, 48):
        path = workspace.folder / f"adapter-{rank}"
        adapter, adapted_model = seeded_adapter(model, path, rank)
        paths[adapter] = path
        merged[adapter] = adapted_model

    def load(engine: Engine) -> None:
        bank = engine.runner.model.adapters
        for slot, (adapter, path) in enumerate(paths.items()):
            bank.put(slot, bank.pack(open_adapter(path, adapter)))
        engine.lodging.offer({adapter: slot for slot, adapter in enumerate(paths)})

    choices = [*paths, ""]
    requests = [replace(own, adapter=choices[index % len(choices)]) for index, own in enumerate(mixed_requests())]
    oracle = TransformersOracle(model, TINY_VOCAB, merged)
    return Subject(folder, oracle, requests, {"max_loras": len(paths)}, prepare=load)


def _drafting(drafter: str, family: str, workspace: Workspace) -> Subject:
    folder = workspace.folder / "model"
    model = tiny_checkpoint(folder, family)
    flag = drafter
    if drafter == "model":
        flag = str(folder)
    elif drafter == "eagle":
        flag = str(workspace.folder / "head")
        heads.eagle(model, workspace.folder / "head")
    elif drafter == "eagle3":
        flag = str(workspace.folder / "head")
        heads.save_eagle3(model, workspace.folder / "head")
    elif drafter == "mtp":
        heads.own_head(model, folder)
    # A seeded drafter is rarely right, unless a request has few tokens to choose from.
    requests = mixed_requests()
    for index in (0, 2, 4):
        narrow = replace(requests[index].sampling, max_tokens=40, logit_bias={7: 30.0, 9: 30.0})
        requests[index] = replace(requests[index], sampling=narrow)
    settings = {"speculative": flag, "speculative_length": "fixed", "num_speculative_tokens": 3}
    oracle = TransformersOracle(model, TINY_VOCAB)
    return Subject(folder, oracle, requests, settings, same_as={"speculative": None}, verify=_drafts_accepted)


def _drafts_accepted(engine: Engine, outputs: Outputs) -> str:
    drafts = engine.stats().drafts
    found = f"{drafts.accepted} of {drafts.tokens} draft tokens accepted"
    if not drafts.accepted:
        raise WrongResult(found)
    return found


def _offloaded(workspace: Workspace) -> Subject:
    """Returns a mixture with so much offloaded that both experts and whole layers are in host memory."""
    subject = decoder("dots1", workspace, num_hidden_layers=7)
    on_cpu = workspace.device == "cpu"
    return replace(subject, settings={"cpu_offload_gb": 1.0}, same_as={"cpu_offload_gb": 0.0}, may_vary=on_cpu)


def _reloaded(workspace: Workspace) -> Subject:
    """Returns a subject that starts with other weights, and gets its own after a sleep, as an update would."""
    subject = decoder("qwen3_moe", workspace)
    tiny_checkpoint(workspace.folder / "before", "qwen3_moe", seed=1)
    headers = read_card(EngineConfig(model=str(subject.folder))).headers

    def reload(engine: Engine) -> None:
        generate(engine, subject.requests[:3])
        before = torch.cuda.memory_allocated()
        engine.runner.set_asleep(set(get_args(Part)))
        freed = before - torch.cuda.memory_allocated()
        if workspace.device == "cuda" and freed < 0.9 * SMALL_ENGINE["kv_cache_memory_bytes"]:
            raise WrongResult(f"sleep freed {freed:,} bytes, which is less than the KV pool")
        engine.runner.set_asleep(set())
        engine.runner.plan_refill(Checkpoint(headers), headers.keys())()
        engine.renew(keep=False)

    return replace(subject, folder=workspace.folder / "before", prepare=reload, same_as={"model": str(subject.folder)})


def _eager(workspace: Workspace) -> Subject:
    subject = decoder("qwen3_moe", workspace)
    settings = {"enforce_eager": True, "async_scheduling": False}
    return replace(subject, settings=settings, same_as={"enforce_eager": False, "async_scheduling": None})


def _not_deterministic(workspace: Workspace) -> Subject:
    return replace(decoder("qwen3_moe", workspace), settings={"deterministic": False}, may_vary=True)


def _flashinfer(workspace: Workspace) -> Subject:
    return _with_library(decoder("llama", workspace, head_dim=128), "flashinfer", {"attention_backend": "flashinfer"})


def _linear_attention(workspace: Workspace) -> Subject:
    """Returns a subject with a chunk long enough for the library."""
    subject = decoder("qwen3_5_text", workspace)
    unscored = [replace(own, sampling=replace(own.sampling, prompt_logprobs=None)) for own in subject.requests]
    return _with_library(replace(subject, requests=unscored), "fla", {"max_num_batched_tokens": 2048})


def _with_library(subject: Subject, library: str, settings: dict[str, Any]) -> Subject:
    """Has the subject opt out of determinism, and requires that its engine then uses the library."""

    def verify(engine: Engine, outputs: Outputs) -> str:
        if f"/{library}" not in engine.ops.numerics:
            raise WrongResult(f"the engine does not use {library}: {engine.ops.numerics}")
        return engine.ops.numerics

    settings = settings | {"deterministic": False}
    return replace(subject, settings=settings, dtypes=(torch.bfloat16,), may_vary=True, verify=verify)
