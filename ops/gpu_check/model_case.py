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

# Every bucket is captured at start-up, once more if there are adapters, so few buckets start soonest.
SMALL_ENGINE_SETTINGS: dict[str, Any] = {
    "max_model_len": 640,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 96,
    "kv_cache_memory_bytes": 64 << 20,
    "max_loras": 0,
}

_SCORED_TOKENS = 48  # prompt tokens with logprobs; a step computes only as many as it has sequences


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
    """The model, settings and requests that one check runs, and the oracle that it must match."""

    folder: Path
    oracle: OutputOracle
    requests: list[Request] = field(default_factory=mixed_requests)
    settings: Mapping[str, Any] = field(default_factory=dict)  # overrides `SMALL_ENGINE_SETTINGS`
    dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.bfloat16)
    tolerance: float = FLOAT32_TOLERANCE
    allow_nondeterminism: bool = False  # whether the engine may report that it is not deterministic
    # Overrides that make a second engine, which must give the same bits.
    equivalent_settings: Mapping[str, Any] | None = None
    prepare: Callable[[Engine], None] | None = None  # is called before the requests
    verify: Callable[[Engine, OutputsByRequest], str] | None = None  # is called after them, and returns what it found

    def config(self, device: str, dtype: torch.dtype) -> EngineConfig:
        """Returns the settings of its engine."""
        settings = {**SMALL_ENGINE_SETTINGS, **self.settings}
        settings["dtype"] = str(dtype).removeprefix("torch.")
        if device == "cpu":
            settings["cpu_threads"] = 1
        return EngineConfig(model=str(self.folder), device=device, **settings)


def check_model_case(build_case: Callable[[GpuCheckContext], ModelCheckCase], context: GpuCheckContext) -> str:
    """Builds a case, and checks in each dtype that it matches its oracle and keeps its bits however it is batched."""
    with gpu_libraries_hidden():
        case = build_case(context)
    distances = []
    remarks = {}
    for dtype in case.dtypes:
        config = case.config(context.device, dtype)
        engine = _start_engine(config, dtype)
        if case.prepare:
            case.prepare(engine)
        outputs = generate(engine, case.requests)
        distances.append(check_values(case.requests, outputs, case.oracle, dtype, case.tolerance))
        if case.verify:
            remarks["verified"] = case.verify(engine, outputs)
        remarks["bits"] = _check_bits(case, engine, config, outputs)
        del engine
        gc.collect()  # graphs must not be destroyed while the next engine captures its own
    return "; ".join([f"from {case.oracle.name}, {' and '.join(distances)}", *remarks.values()])


def _start_engine(config: EngineConfig, dtype: torch.dtype) -> Engine:
    """Starts an engine. The CPU's kernels have nowhere to offload to, so plain torch stands in for them."""
    use_reference = config.device == "cpu" and config.cpu_offload_gb
    return Engine(config, ReferenceBackend(dtype) if use_reference else None)


def _check_bits(case: ModelCheckCase, engine: Engine, config: EngineConfig, outputs: OutputsByRequest) -> str:
    """Checks that the outputs do not depend on batching or on equivalent settings, and returns what it found."""
    if not engine.backend.invariant:
        if not case.allow_nondeterminism:
            raise WrongResultError(f"the engine is not deterministic by default: {engine.backend.numerics}")
        try:  # a library that keeps them here might serve in the default
            check_same_bits(partial(generate, engine), case.requests, outputs)
        except WrongResultError as difference:
            return f"as it may, {difference}"
        return "the same bits, though it does not promise them"
    check_same_bits(partial(generate, engine), case.requests, outputs)
    if case.equivalent_settings is not None:
        other = _start_engine(replace(config, **case.equivalent_settings), engine.backend.dtype)
        require_same_bits(generate(other, case.requests), outputs, f"with {dict(case.equivalent_settings)}")
    return "the same bits"
