"""Lists the checks of attention over a quantized KV cache, and builds their inputs."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from torch import Tensor
from torch.nn import functional

from shoal.kernels.backend import Backend
from shoal.kernels.check.case import CaseSizes, CaseWorkload, KernelCase, new_batch, random_normal
from shoal.kernels.interface.quantization import QuantKind
from shoal.kernels.interface.shapes import Heads
from shoal.kernels.reference.kv_quantization import dequantize_kv_pages


def quantized_kv_cases(sizes: CaseSizes, steps: dict[str, list[tuple[int, int]]]) -> Iterator[KernelCase]:
    """Yields the cases. `steps` has the (new tokens, total length) of each sequence of each named step."""
    kind: QuantKind
    for kind, step in (("int8", "decode 1"), ("fp8", "prefill")):
        heads = replace(sizes.heads, coded=kind)
        yield KernelCase(
            f"attention {step}, {kind} cache",
            partial(quantized_attention_workload, chunks=steps[step], heads=heads),
        )


def quantized_attention_workload(backend: Backend, chunks: list[tuple[int, int]], heads: Heads) -> CaseWorkload:
    """Returns attention over a quantized cache. The keys get no RoPE, so that every backend rounds the same numbers."""
    host, batch = new_batch(backend, chunks)
    whole_host, whole = new_batch(backend, [(length, length) for _, length in chunks])
    cache = backend.new_cache(len(host.pages), heads).zero_()
    no_rotation = functional.pad(random_normal(backend, 1, heads.size // 2) * 0 + 1, (0, heads.size // 2))
    qkv = random_normal(backend, len(whole_host.positions), (heads.queries + 2 * heads.kv) * heads.size)
    backend.rope_store(qkv, no_rotation, None, heads, cache, replace(whole, positions=0 * whole.positions))
    queries = 3 * random_normal(backend, len(host.positions), heads.queries * heads.size, dtype=backend.dtype)
    backend.prepare(host, batch, None)

    def run() -> tuple[Tensor, ...]:
        attended = backend.attention(queries, heads, cache, batch)
        return attended, dequantize_kv_pages(heads.coded or "", cache[:2], backend.page_size)

    return CaseWorkload(run, cache.nbytes, sum(p + 1 for p in host.positions) * 4 * heads.queries * heads.size)
