"""DeepEP's dispatch and combine, through the `ElasticBuffer` of its version 2.

It sends a token once to each rank that has any of its experts, and that rank sums their results. So low
bits depend on where the experts are, which is why deterministic mode refuses it.
"""

import importlib
from types import ModuleType
from typing import Any

import torch
from torch import distributed as dist

from shoal.configs.engine import StartupError
from shoal.kernels.backend import Backend
from shoal.kernels.dispatch import Compute, Tokens, Trip
from shoal.kernels.peers import COLLECTIVE_SECONDS, Peers
from shoal.kernels.replay import LARGEST_BUCKET
from shoal.kernels.shapes import Traffic

# Rows of a rank, in a graph. The buffers grow with the capacity, and DeepEP compiles anew for each.
_CAPACITIES = (4, 16, 64, 256, LARGEST_BUCKET)


def import_deep_ep() -> ModuleType:
    try:
        library = importlib.import_module("deep_ep")
    except Exception as error:  # it checks NCCL and the compiler as it is imported
        raise StartupError(f"--all2all-backend deepep needs DeepEP 2, which does not load: {error!r}") from None
    if not hasattr(library, "ElasticBuffer"):
        raise StartupError("--all2all-backend deepep needs DeepEP 2, and an older one is installed")
    return library


def check_shape(traffic: Traffic, ranks: int) -> None:
    limits = {
        "a model whose width is a multiple of 256": traffic.width % 256 == 0,
        "up to 32 experts for a token": traffic.top_k <= 32,
        "up to 256 experts on a rank": traffic.slots <= 256,
        "up to 2048 experts and copies in a layer": traffic.slots * ranks <= 2048,
    }
    for limit, met in limits.items():
        if not met:
            raise StartupError(f"DeepEP takes only {limit}; use --all2all-backend torch")


class DeepEpDispatcher:
    by_torch = True

    def __init__(self, ops: Backend, peers: Peers, traffic: Traffic, library: Any) -> None:
        check_shape(traffic, peers.size)
        self._ops, self._traffic, self._index_type = ops, traffic, library.topk_idx_t
        self._first_slot, self._all_slots = peers.index * traffic.slots, peers.size * traffic.slots
        # DeepEP borrows the group's communicator, which torch makes at its first use.
        dist.all_reduce(torch.zeros(1, device=ops.device), group=peers.group)
        self._buffer = library.ElasticBuffer(
            peers.group,
            num_max_tokens_per_rank=traffic.rows,
            hidden=traffic.width,
            num_topk=traffic.top_k,
            num_cpu_timeout_secs=COLLECTIVE_SECONDS,
        )

    def trip(self, tokens: Tokens, compute: Compute) -> Trip:
        in_graph, capacity = self._ops.in_graph, self._traffic.rows  # which every rank must give alike
        if in_graph:
            capacity = min(capacity, *(rows for rows in _CAPACITIES if rows >= len(tokens.x)))
        x, own, weights, handle, arrival = self._buffer.dispatch(
            tokens.x,
            topk_idx=tokens.slots.to(self._index_type),
            topk_weights=tokens.weights,
            num_experts=self._all_slots,
            num_max_tokens_per_rank=capacity,
            do_cpu_sync=not in_graph,
            async_with_compute_stream=True,
        )
        yield None
        arrival.current_stream_wait()
        # With no word to the host, the buffers have room for the worst case, and their ends are not written.
        filled = torch.arange(len(x), device=x.device)[:, None] < handle.psum_num_recv_tokens_per_scaleup_rank[-1]
        slots = torch.where(filled & (own >= 0), own + self._first_slot, -1).int()
        sums = self._ops.combine(compute(x, slots), slots, weights).to(x.dtype)
        combined, _, arrival = self._buffer.combine(sums, handle=handle, async_with_compute_stream=True)
        yield None
        arrival.current_stream_wait()
        yield torch.where(tokens.slots[:, :1] >= 0, combined.float(), 0)
