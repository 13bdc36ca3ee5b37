"""What this machine could do at best: its measured bandwidth and FLOP rate, applied to a workload."""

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
    bytes_per_second: float
    flops: float
    item_size: int


def measure_roofline(ops: CpuBackend) -> CpuRoofline:
    """The best of several tries, on the threads and the instruction path that the engine uses."""
    data = HugePageArena().tensor((1024, 1 << 18), torch.float32).fill_(1)  # 1 GiB: beyond any cache
    row_sums = torch.empty(len(data))
    reading = _best_seconds(lambda: ops.call_native("read_probe", data, row_sums))

    left, right = torch.ones(16, 160, dtype=ops.activation_dtype), torch.ones(160 * 32, dtype=ops.dtype)
    products = torch.empty(256 * ops.num_threads)
    multiplying = _best_seconds(lambda: ops.call_native("multiply_probe", left, right, 1024, products))
    return CpuRoofline(data.nbytes / reading, 2 * float(products.double().sum()) / multiplying, ops.dtype.itemsize)


def _best_seconds(work: Callable[[], None]) -> float:
    def timed() -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return min(timed() for _ in range(20))


def workload_flops(spec: DecoderSpec, workload: Workload) -> float:
    """The arithmetic that it takes, in floating-point operations."""
    return workload.counted_tokens / max_tokens_per_second(CpuRoofline(math.inf, 1, 1), spec, workload)


def max_tokens_per_second(machine: CpuRoofline, spec: DecoderSpec, workload: Workload) -> float:
    """Each prompt is computed once, and each decode step reads the weights and each distinct key once.
    A pass takes as long as its reads or its arithmetic, whichever is slower, and nothing else costs time."""
    layers, kv = len(spec.layers), spec.num_kv_heads * spec.kv_elements_per_head
    products = spec.num_query_heads * (
        spec.kv_elements_per_head + (spec.mla.kv_lora_rank if spec.mla else 0)
    )  # for a row and a key
    body, head = sum(map(spec.num_active_params, spec.layers)), spec.hidden_size * spec.vocab_size

    def more_experts(rows: int) -> float:
        """The weights that these rows read beyond the first one's, if their choices are at random."""
        if not (mixture := spec.moe):
            return 0
        chosen = mixture.num_experts * (1 - (1 - mixture.routing.top_k / mixture.num_experts) ** rows)
        return (
            (chosen - mixture.routing.top_k) * len(spec.moe_layers) * 3 * spec.hidden_size * mixture.intermediate_size
        )

    def seconds(rows: int, logits: int, keys_seen: float, keys_read: float) -> float:
        flops = 2 * (rows * body + logits * head + keys_seen * products * layers)
        read = (body + more_experts(rows) + head + keys_read * kv * layers) * machine.item_size
        return max(flops / machine.flops, read / machine.bytes_per_second)

    length, streams = workload.prompt_tokens, workload.streams
    prefill = workload.prompts * seconds(length, 1, length * (length + 1) / 2, length)
    wave = sum(
        seconds(streams, streams, streams * (length + made), streams * (length / workload.samples + made))
        for made in range(1, workload.output_tokens)
    )
    return workload.counted_tokens / (prefill + wave * workload.prompts * workload.samples / streams)
