"""Defines a kernel check's case, and the functions that build its inputs."""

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
    """The model and batch dimensions that the cases are built for."""

    hidden_size: int
    intermediate_size: int
    vocab_size: int
    heads: Heads
    num_prefill_tokens: int  # tokens in a prefill step
    num_decode_seqs: int  # sequences in a large decode
    context_len: int
    num_experts: int
    moe_intermediate_size: int  # of one expert


# Llama 8B has no experts. These have Qwen3-235B's size, and are as many as one of four ranks holds.
LLAMA_8B = CaseSizes(
    hidden_size=4096,
    intermediate_size=14336,
    vocab_size=128256,
    heads=Heads(32, 8, 128),
    num_prefill_tokens=2048,
    num_decode_seqs=64,
    context_len=4096,
    num_experts=32,
    moe_intermediate_size=1536,
)


@dataclass(frozen=True)
class CaseWorkload:
    """A call of a backend with its inputs ready, and the work that it must do."""

    run: Callable[[], Tensor | tuple[Tensor, ...]]
    bytes_moved: int  # the least memory traffic that the call needs
    flops: int = 0
    # The nearest single torch call. It is timed in place of the reference, where that would be no fair match.
    torch_baseline: Callable[[], object] | None = None
    # Raises the dtype's usual tolerance, for a case in which a last bit may decide how a number is quantized.
    tolerance: float = 0.0


# What a hot case must keep when it is compiled for sm_90. "streaming" is no spills, and pipelined loads for its
# products. "wgmma" is that too, and the use of that instruction. "wgmma.e4m3" and "wgmma.s8" name its 8-bit forms.
SpeedRequirement = Literal["streaming", "wgmma", "wgmma.e4m3", "wgmma.s8"]


@dataclass(frozen=True)
class KernelCase:
    """A named call that is checked against the reference backend."""

    name: str
    setup: Callable[[Backend], CaseWorkload]
    invariant: bool = True  # whether the backend is in deterministic mode
    flashinfer: bool = False  # whether the backend uses FlashInfer's attention
    speed: SpeedRequirement | None = None  # for a case whose kernels take most of a step's time

    def build(self, backend: Backend) -> CaseWorkload:
        """Builds the workload on a backend. The inputs are the same on every backend."""
        torch.manual_seed(0)
        return self.setup(backend)


def random_normal(backend: Backend, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Returns standard normal numbers on the backend's device. They are drawn in float32 whatever the dtype."""
    return torch.randn(shape, device=backend.device).to(dtype)


def new_batch(
    backend: Backend, chunks: list[tuple[int, int]], shared_pages: int = 0
) -> tuple[HostBatch, Batch[Tensor]]:
    """Returns a batch on the host and on the device, with a sequence for each (new tokens, total length) in `chunks`.

    The pages are shuffled, and all page tables begin with the same `shared_pages` pages. Every fifth position has slot
    -1, and so stores no KV.
    """
    host = empty_batch()
    page_size = backend.page_size
    host.pages.extend(np.random.default_rng(0).permutation(sum(math.ceil(length / page_size) for _, length in chunks)))
    for num_tokens, length in chunks:
        host.pages[host.page_starts[-1] : host.page_starts[-1] + shared_pages] = host.pages[:shared_pages]
        table = host.pages[host.page_starts[-1] :]
        positions = range(length - num_tokens, length)
        host.positions.extend(positions)
        host.slots.extend(table[p // page_size] * page_size + p % page_size if p % 5 else -1 for p in positions)
        host.query_starts.append(len(host.positions))
        host.page_starts.append(host.page_starts[-1] + math.ceil(length / page_size))
    return host, host.map(lambda values: backend.upload(np.asarray(values)))


def new_state_batch(backend: Backend, chunks: list[tuple[int, int]]) -> tuple[HostBatch, Batch[Tensor]]:
    """Returns a batch as `new_batch` does, for a layer that has two pages of state for each sequence.

    Each sequence stores its last state over the one that it began from. One with several tokens also stores a state
    after its first.
    """
    host = empty_batch()
    for page, (num_tokens, length) in enumerate(chunks):
        host.positions.extend(range(length - num_tokens, length))
        slots = [-1] * num_tokens
        slots[0] = len(chunks) + page
        slots[-1] = page
        host.slots.extend(slots)
        host.query_starts.append(len(host.positions))
        host.page_starts.append(page + 1)
        host.pages.append(page)
    return host, host.map(lambda values: backend.upload(np.asarray(values)))
