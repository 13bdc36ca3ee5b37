"""Computes the best rate that this machine could reach on a workload, from its measured bandwidth and FLOP rate."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from shoal.kernels.cpu.backend import CpuBackend
from shoal.kernels.cpu.memory import HugePageArena
from shoal.models.spec import DecoderSpec
from shoal.ops.bench.harness.workloads import Workload


@dataclass(frozen=True)
class CpuRoofline:
    """A machine's peak rates of reading memory and of arithmetic."""

    bytes_per_second: float
    flops: float
    item_size: int  # bytes of one weight or KV element


def measure_roofline(backend: CpuBackend) -> CpuRoofline:
    """Measures the peak rates, as the best of several tries on the engine's threads and instruction path."""
    data = HugePageArena().tensor((1024, 1 << 18), torch.float32).fill_(1)  # 1 GiB: beyond any cache
    row_sums = torch.empty(len(data))
    read_seconds = _best_seconds(lambda: backend.call_native("read_probe", data, row_sums))

    left = torch.ones(16, 160, dtype=backend.activation_dtype)
    right = torch.ones(160 * 32, dtype=backend.dtype)
    products = torch.empty(256 * backend.num_threads)
    multiply_seconds = _best_seconds(lambda: backend.call_native("multiply_probe", left, right, 1024, products))
    flops = 2 * float(products.double().sum()) / multiply_seconds
    return CpuRoofline(data.nbytes / read_seconds, flops, backend.dtype.itemsize)


def _best_seconds(work: Callable[[], None]) -> float:
    def timed() -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return min(timed() for _ in range(20))


def workload_flops(spec: DecoderSpec, workload: Workload) -> float:
    """Returns the number of floating-point operations that the workload takes."""
    return workload.counted_tokens / max_tokens_per_second(CpuRoofline(math.inf, 1, 1), spec, workload)


def max_tokens_per_second(machine: CpuRoofline, spec: DecoderSpec, workload: Workload) -> float:
    """Returns the highest rate at which the machine could run the workload.

    Each prompt is computed once, and each decode step reads the weights and each distinct key once. A pass takes
    as long as its reads or its arithmetic, whichever is slower, and nothing else costs time.
    """
    num_layers = len(spec.layers)
    kv_elements = spec.num_kv_heads * spec.kv_elements_per_head
    kv_lora_rank = spec.mla.kv_lora_rank if spec.mla else 0
    products = spec.num_query_heads * (spec.kv_elements_per_head + kv_lora_rank)  # for one query token and one key
    body_params = sum(map(spec.num_active_params, spec.layers))
    head_params = spec.hidden_size * spec.vocab_size

    def extra_expert_params(num_tokens: int) -> float:
        """Returns how many expert weights these tokens read beyond the first token's, if routing is random."""
        moe = spec.moe
        if not moe:
            return 0
        chosen = moe.num_experts * (1 - (1 - moe.routing.top_k / moe.num_experts) ** num_tokens)
        return (chosen - moe.routing.top_k) * len(spec.moe_layers) * spec.num_expert_params(moe.intermediate_size)

    def seconds(num_tokens: int, logits: int, keys_seen: float, keys_read: float) -> float:
        flops = 2 * (num_tokens * body_params + logits * head_params + keys_seen * products * num_layers)
        elements = body_params + extra_expert_params(num_tokens) + head_params + keys_read * kv_elements * num_layers
        read = elements * machine.item_size
        return max(flops / machine.flops, read / machine.bytes_per_second)

    length = workload.prompt_tokens
    streams = workload.streams
    prefill = workload.prompts * seconds(length, 1, length * (length + 1) / 2, length)
    decode = sum(
        seconds(streams, streams, streams * (length + generated), streams * (length / workload.samples + generated))
        for generated in range(1, workload.output_tokens)
    )
    return workload.counted_tokens / (prefill + decode * workload.prompts * workload.samples / streams)
