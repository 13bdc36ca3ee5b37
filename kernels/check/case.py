"""What a checked call is, and the makings of its inputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from shoal.kernels.backend import Backend
from shoal.kernels.batch import Batch, HostBatch, empty_batch
from shoal.kernels.interface.shapes import Heads


@dataclass(frozen=True)
class CaseSizes:
    hidden_size: int
    intermediate_size: int
    vocab_size: int
    heads: Heads
    num_prefill_tokens: int  # rows in a prefill
    num_decode_seqs: int  # sequences in a large decode
    context_len: int
    num_experts: int
    moe_intermediate_size: int  # of one expert


# It has no experts. Those here have Qwen3-235B's width, and are as many as one of four ranks holds.
LLAMA_8B = CaseSizes(
    hidden_size=4096, intermediate_size=14336, vocab_size=128256, heads=Heads(32, 8, 128), num_prefill_tokens=2048, num_decode_seqs=64, context_len=4096,
    num_experts=32, moe_intermediate_size=1536,
)  # fmt: skip


@dataclass(frozen=True)
class CaseWorkload:
    run: Callable[[], Tensor | tuple[Tensor, ...]]
    bytes_moved: int  # that it must move
    flops: int = 0
    torch_baseline: Callable[[], object] | None = (
        None  # the nearest single torch call, if the reference is no fair match
    )
    tolerance: float = 0.0  # at the least: where a last bit may decide which way a number is quantized


# What a hot case must keep when it is compiled for sm_90. "streaming" is no spills, and pipelined loads for its
# products. "wgmma" is that too, and the use of that instruction.
SpeedRequirement = Literal["streaming", "wgmma"]


@dataclass(frozen=True)
class KernelCase:
    name: str
    setup: Callable[[Backend], CaseWorkload]
    invariant: bool = True
    flashinfer: bool = False
    speed: SpeedRequirement | None = None  # for a case whose kernels take most of a step's time

    def build(self, ops: Backend) -> CaseWorkload:
        torch.manual_seed(0)
        return self.setup(ops)


def random_normal(ops: Backend, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, device=ops.device).to(dtype)


def new_batch(ops: Backend, chunks: list[tuple[int, int]], common: int = 0) -> tuple[HostBatch, Batch[Tensor]]:
    """`chunks` are (rows, length with them). The pages are shuffled. All tables begin with the `common` first ones."""
    host, size = empty_batch(), ops.page_size
    host.pages.extend(np.random.default_rng(0).permutation(sum(math.ceil(length / size) for _, length in chunks)))
    for rows, length in chunks:
        host.pages[host.page_starts[-1] : host.page_starts[-1] + common] = host.pages[:common]
        table, positions = host.pages[host.page_starts[-1] :], range(length - rows, length)
        host.positions.extend(positions)
        host.slots.extend(table[p // size] * size + p % size if p % 5 else -1 for p in positions)
        host.query_starts.append(len(host.positions))
        host.page_starts.append(host.page_starts[-1] + math.ceil(length / size))
    return host, host.map(lambda values: ops.upload(np.asarray(values)))
