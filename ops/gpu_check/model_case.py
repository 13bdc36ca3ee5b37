"""A seeded model with its settings and requests, and the check that takes it through an engine."""

import gc
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from shoal.configs.engine import EngineConfig
from shoal.engine.engine import Engine
from shoal.engine.request import Request, SamplingParams
from shoal.kernels.reference.backend import ReferenceBackend
from shoal.ops.gpu_check.check import GpuCheckContext, WrongResultError
from shoal.ops.gpu_check.comparison import FLOAT32_TOLERANCE, check_same_bits, check_values, require_same_bits
from shoal.ops.gpu_check.engines import OutputsByRequest, generate
from shoal.ops.gpu_check.oracles import OutputOracle, gpu_libraries_hidden

# Every bucket of rows is captured at start-up, once more if there are adapters, so few buckets start soonest.
SMALL_ENGINE_SETTINGS: dict[str, Any] = {
    "max_model_len": 640,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 96,
    "kv_cache_memory_bytes": 64 << 20,
    "max_loras": 0,
}

_SCORED_TOKENS = 48  # at the end of a prompt; a step scores only as many rows as it has sequences


def mixed_requests() -> list[Request]:
    """Returns requests that end at different steps, so that the batch passes through several graphs.

    Their prompts end on either side of a page's end. One decodes across attention's split at 512 keys, and two
    share a prefix that is longer than that.
    """
    rng = random.Random(0)
    prompts = [rng.choices(range(256), k=length) for length in (1, 16, 17, 90, 503, 530)]
    prompts.append(prompts[-1] + prompts[2])
    requests = []
    for index, prompt in enumerate(prompts):
        sampling = SamplingParams(max_tokens=12 + 2 * index, seed=index, logprobs=2)
        if index % 2:
            sampling = replace(sampling, top_k=50, top_p=0.9, repetition_penalty=1.1)
        if index < 5:
            sampling = replace(sampling, prompt_logprobs=0, prompt_logprobs_start=max(0, len(prompt) - _SCORED_TOKENS))
        requests.append(Request(f"{len(prompt)} tokens", prompt, sampling))
    return requests


@dataclass(frozen=True)
class ModelCheckCase:
    """What one check runs, and what it expects."""

    folder: Path
    oracle: OutputOracle
    requests: list[Request] = field(default_factory=mixed_requests)
    settings: Mapping[str, Any] = field(default_factory=dict)  # over those of `SMALL_ENGINE`
    dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.bfloat16)
    tolerance: float = FLOAT32_TOLERANCE
    allow_nondeterminism: bool = False  # its bits are checked only if its backend says that it keeps them
    equivalent_settings: Mapping[str, Any] | None = (
        None  # settings, over its own, of an engine that must give the same bits
    )
    prepare: Callable[[Engine], None] | None = None  # is called before the requests
    verify: Callable[[Engine, OutputsByRequest], str] | None = None  # is called after them, and returns what it found

    def config(self, device: str, dtype: torch.dtype) -> EngineConfig:
        """Returns the settings of its engine."""
        settings = {**SMALL_ENGINE_SETTINGS, **self.settings}
        settings["dtype"] = str(dtype).removeprefix("torch.")
        if device == "cpu":
            settings["cpu_threads"] = 1
        return EngineConfig(model=str(self.folder), device=device, **settings)


def check_model_case(make: Callable[[GpuCheckContext], ModelCheckCase], workspace: GpuCheckContext) -> str:
    """Holds the subject to its oracle in each dtype, and to the same bits however its requests are run."""
    with gpu_libraries_hidden():
        subject = make(workspace)
    distances = []
    remarks = {}
    for dtype in subject.dtypes:
        config = subject.config(workspace.device, dtype)
        engine = _start(config, dtype)
        if subject.prepare:
            subject.prepare(engine)
        outputs = generate(engine, subject.requests)
        distances.append(check_values(subject.requests, outputs, subject.oracle, dtype, subject.tolerance))
        if subject.verify:
            remarks["verified"] = subject.verify(engine, outputs)
        remarks["bits"] = _check_bits(subject, engine, config, outputs)
        del engine
        gc.collect()  # graphs must not be destroyed while the next engine captures its own
    return "; ".join([f"from {subject.oracle.name}, {' and '.join(distances)}", *remarks.values()])


def _start(config: EngineConfig, dtype: torch.dtype) -> Engine:
    """Starts an engine. The CPU's kernels have nowhere to offload to, so plain torch stands in for them."""
    stands_in = config.device == "cpu" and config.cpu_offload_gb
    return Engine(config, ReferenceBackend(dtype) if stands_in else None)


def _check_bits(subject: ModelCheckCase, engine: Engine, config: EngineConfig, outputs: OutputsByRequest) -> str:
    if not engine.backend.invariant:
        if not subject.allow_nondeterminism:
            raise WrongResultError(f"the engine is not deterministic by default: {engine.backend.numerics}")
        try:  # a library that keeps them here might serve in the default
            check_same_bits(partial(generate, engine), subject.requests, outputs)
        except WrongResultError as difference:
            return f"as it may, {difference}"
        return "the same bits, though it does not promise them"
    check_same_bits(partial(generate, engine), subject.requests, outputs)
    if subject.equivalent_settings is not None:
        other = _start(replace(config, **subject.equivalent_settings), engine.backend.dtype)
        require_same_bits(generate(other, subject.requests), outputs, f"with {dict(subject.equivalent_settings)}")
    return "the same bits"
