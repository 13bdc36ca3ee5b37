"""The checks that time whole steps of published shapes, in bfloat16 and quantized, through the engine, with no HTTP."""

import contextlib
import itertools
import random
import shutil
import statistics
import time
import traceback
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from shoal.configs.engine import EngineConfig
from shoal.engine.engine import Engine
from shoal.engine.request import Request, SamplingParams
from shoal.kernels.check.roofline import measure_gpu_roofline
from shoal.ops.gpu_check.check import GpuCheck, GpuCheckContext, SpeedupAim, StepTimingResult, WrongResultError
from shoal.ops.gpu_check.comparison import check_same_bits
from shoal.ops.gpu_check.engines import generate
from shoal.ops.gpu_check.model_case import mixed_requests
from shoal.ops.gpu_check.timing.footprint import bfloat16_footprint, kv_bytes, loaded_footprint
from shoal.ops.gpu_check.timing.noise import write_noise_checkpoint
from shoal.ops.gpu_check.timing.roofline import H200_ROOFLINE, TimedStepShape, aim_ms, floor_ms
from shoal.ops.gpu_check.timing.timed_model import TIMED_LLAMA
from shoal.ops.gpu_check.timing.variants import TIMED_VARIANTS, TimedVariant

_WARM_STEPS = 8
_TIMED_STEPS = 40
_PROMPT_RUNS = 3  # after one that is not timed
_OUTPUT_ROOM = 128  # tokens of KV that a stream may add to its prompt


def step_checks(device: str, layers: int) -> Iterator[GpuCheck]:
    """Yields a check for each model and format, with at most that many layers."""
    for full_variant in TIMED_VARIANTS:
        variant = replace(full_variant, model=full_variant.model.scaled_for(device, layers))
        # Each holds its memory while it waits to have the GPU alone, so only the longest is started early.
        seconds = 150 if full_variant is TIMED_VARIANTS[0] else 35
        memory_gib = variant.model.estimate_memory_gib(_kv_pool_bytes(variant, device), variant.bytes_per_param)
        yield GpuCheck(f"steps, {variant.name}", partial(_check_steps, variant), seconds, memory_gib)


def _kv_pool_bytes(variant: TimedVariant, device: str) -> int:
    """Returns the size of a KV pool that holds the model's context, and the largest of the variant's steps."""
    spec = variant.model.spec
    needs = (
        shape.contexts * shape.context + shape.streams * _OUTPUT_ROOM + shape.prompts * shape.prompt
        for shape in variant.speedup_aims
    )
    tokens = max(spec.max_positions, *needs) if device == "cuda" else 20000
    return kv_bytes(spec, tokens, quantized="kv_cache_dtype" in variant.settings)


def _check_steps(variant: TimedVariant, context: GpuCheckContext) -> str:
    """Reports the time of each of the variant's steps.

    It fails if the bits depend on the batch, if a decode step waits for the device, or on an error.
    """
    on_gpu = context.device == "cuda"
    engine = _start_engine(variant, context)
    requests = mixed_requests()
    check_same_bits(partial(generate, engine), requests, generate(engine, requests))
    footprint = loaded_footprint(engine)

    context.acquire_gpu()
    roofline = measure_gpu_roofline(context.device)
    context.report(f"measured: {roofline.bytes_per_second / 1e12:.3g} TB/s and {roofline.flops / 1e12:.3g} TFLOP/s")
    is_h200 = on_gpu and "H200" in torch.cuda.get_device_name()
    if not is_h200 and None in variant.speedup_aims.values():
        context.report("each aim is the H200's, times this floor over the H200's floor")
    timer = StepTimer(engine)
    failures = []
    for full_shape in variant.speedup_aims:
        shape = full_shape if on_gpu else full_shape.scaled_for_cpu()
        try:
            seconds = timer.steady_seconds(shape) if shape.streams else timer.prompt_seconds(shape)
        except Exception as error:  # time on a GPU is short, so the other kinds are still tried
            traceback.print_exc()
            failures.append(f"{shape.name}: {error}")
            engine.reset()
            continue
        bfloat16_floor = floor_ms(shape, bfloat16_footprint(footprint.spec), H200_ROOFLINE if is_h200 else roofline)
        aim = aim_ms(full_shape, TIMED_LLAMA.spec, bfloat16_floor)
        timing = StepTimingResult(variant.step_name(shape), 1000 * seconds, floor_ms(shape, footprint, roofline), aim)
        factor = variant.speedup_aims[full_shape]
        if factor:
            timing = replace(timing, aim_ms=aim / factor, speedup=SpeedupAim(variant.baseline_name(shape), factor))
        context.report(timing)
    if failures:
        raise WrongResultError("\n".join(failures))
    held = f"{len(footprint.spec.layers)} layers, {engine.runner.model.weight_bytes() / 1e9:.3g} GB of weights"
    return f"{held}; the same bits; {engine.backend.numerics}{engine.runner.model.quant_plan.numerics}"


def _start_engine(variant: TimedVariant, context: GpuCheckContext) -> Engine:
    """Starts the variant's engine. Only a checkpoint with block scales is its own, and is removed once it is loaded."""
    on_gpu = context.device == "cuda"
    if variant.fp8_blocks:
        folder = context.folder / "model"
        write_noise_checkpoint(folder, variant.model.shape, fp8_blocks=True)
    else:
        folder = variant.model.checkpoint(context)
    config = EngineConfig(
        model=str(folder),
        device=context.device,
        kv_cache_memory_bytes=_kv_pool_bytes(variant, context.device),
        max_model_len=None if on_gpu else 16384,
        max_loras=0,  # steps without adapters replay the same graphs either way
        cpu_threads=None if on_gpu else 1,
        **variant.settings,
    )
    engine = Engine(config)
    if variant.fp8_blocks:
        shutil.rmtree(folder)
    return engine


class StepTimer:
    """Times an idle engine by the clock, so that the host's time counts wherever the device waits for it."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._random = random.Random(0)
        self._ids = itertools.count()

    def prompt_seconds(self, shape: TimedStepShape) -> float:
        """Returns the median time from adding new prompts to having their first tokens."""
        runs = []
        for _ in range(1 + _PROMPT_RUNS):
            requests = self._new_prompts(shape.prompts, shape.prompt)
            started = time.perf_counter()
            generate(self._engine, requests)
            runs.append(time.perf_counter() - started)
        return statistics.median(runs[1:])

    def steady_seconds(self, shape: TimedStepShape) -> float:
        """Returns the mean time of a step in which every stream decodes, and any new prompts run whole."""
        streams = self._start_streams(shape)
        arrivals = [self._new_prompts(shape.prompts, shape.prompt) for _ in range(_WARM_STEPS + _TIMED_STEPS)]
        for requests in arrivals[:_WARM_STEPS]:
            self._step(requests)
        forbid_waits = self._engine.backend.device.type == "cuda" and not shape.prompts
        with _waiting_forbidden() if forbid_waits else contextlib.nullcontext():
            started = time.perf_counter()
            tokens = sum(map(self._step, arrivals[_WARM_STEPS:]))
            seconds = time.perf_counter() - started
        for request in streams:
            self._engine.abort_request(request.id)
        generate(self._engine, [])
        expected = (shape.streams + shape.prompts) * _TIMED_STEPS
        if tokens != expected:
            raise WrongResultError(f"{_TIMED_STEPS} steps made {tokens} tokens, and should have made {expected}")
        return seconds / _TIMED_STEPS

    def _start_streams(self, shape: TimedStepShape) -> list[Request]:
        """Adds the decoding requests, and steps until they all run in one step.

        The prompts are cached first, so that no stream decodes far ahead while the others' prompts run.
        """
        prompts = self._new_prompts(shape.contexts, shape.context)
        generate(self._engine, prompts)
        sampling = SamplingParams(top_k=50, top_p=0.9) if shape.filtered else SamplingParams()
        streams = [
            replace(request, id=f"{request.id}/{choice}", choice=choice, sampling=replace(sampling, seed=seed))
            for seed, request in enumerate(prompts)
            for choice in range(shape.samples)
        ]
        for request in streams:
            self._engine.add_request(request)
        for _ in range(_OUTPUT_ROOM - _WARM_STEPS - _TIMED_STEPS):
            if self._step([]) == len(streams):
                return streams
        raise WrongResultError(f"{len(streams)} streams never ran in one step: {self._engine.stats()}")

    def _step(self, arrivals: list[Request]) -> int:
        """Adds the requests, takes one step, and returns how many tokens came of it."""
        for request in arrivals:
            self._engine.add_request(request)
        return sum(output.token is not None for output in self._engine.step())

    def _new_prompts(self, count: int, length: int) -> list[Request]:
        vocabulary = range(self._engine.model_config.vocab_size)
        prompts = (self._random.choices(vocabulary, k=length) for _ in range(count))
        return [Request(str(next(self._ids)), prompt, SamplingParams(max_tokens=1)) for prompt in prompts]


@contextlib.contextmanager
def _waiting_forbidden() -> Iterator[None]:
    """Makes torch raise at any call that would wait for the whole stream."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
