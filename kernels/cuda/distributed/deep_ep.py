"""DeepEP's dispatch and combine, through the `EPBuffer` of its version 2.5, which 2.1 calls `ElasticBuffer`.

It sends a token once to each rank that has any of its experts, and that rank sums their results. So low
bits depend on where the experts are, which is why `--deterministic` refuses it. This file has not run on a GPU.
"""

import importlib
from types import ModuleType
from typing import Any

import torch
from torch import distributed as dist

from shoal.configs.errors import StartupError
from shoal.kernels.backend import Backend
from shoal.kernels.distributed.peers import COLLECTIVE_TIMEOUT_SECONDS, RankPeers
from shoal.kernels.distributed.token_dispatcher import DispatchPhases, ExpertFn, RoutedTokens
from shoal.kernels.interface.shapes import DispatchShape

# Rows of a rank, in a graph, below those of the largest step. What a dispatch allocates grows with its capacity, and
# DeepEP compiles anew for each.
_CAPACITIES = (4, 16, 64, 256, 512, 1024, 2048)

# The names that the buffer has had, the newest first, each with the most experts that it allows a rank.
_BUFFERS = {"EPBuffer": 512, "ElasticBuffer": 256}


def import_deep_ep() -> ModuleType:
    try:
        library = importlib.import_module("deep_ep")
    except Exception as error:  # it checks NCCL and the compiler as it is imported
        raise StartupError(f"--all2all-backend deepep needs DeepEP 2, which does not load: {error!r}") from None
    _buffer_name(library)
    return library


def _buffer_name(library: ModuleType) -> str:
    """Names the library's class for dispatch and combine, or raises StartupError if it has none that we know."""
    for name in _BUFFERS:
        if hasattr(library, name):
            return name
    version = getattr(library, "__version__", "1")
    raise StartupError(f"--all2all-backend deepep needs DeepEP 2.1 or 2.5, and version {version} is installed")


def check_shape(traffic: DispatchShape, ranks: int, most_slots: int = _BUFFERS["EPBuffer"]) -> None:
    limits = {
        "a model whose width is a multiple of 256": traffic.hidden_size % 256 == 0,
        "up to 32 experts for a token": traffic.top_k <= 32,
        f"up to {most_slots} experts on a rank": traffic.slots_per_rank <= most_slots,
        "up to 2048 experts and copies in a layer": traffic.slots_per_rank * ranks <= 2048,
    }
    for limit, met in limits.items():
        if not met:
            raise StartupError(f"DeepEP takes only {limit}; use --all2all-backend torch")


class DeepEpDispatcher:
    uses_torch_ops = True

    def __init__(self, ops: Backend, peers: RankPeers, traffic: DispatchShape, library: Any) -> None:
        buffer_name = _buffer_name(library)
        check_shape(traffic, peers.world_size, _BUFFERS[buffer_name])
        self._ops = ops
        self._traffic = traffic
        self._index_type = library.topk_idx_t
        self._first_slot = peers.rank_in_group * traffic.slots_per_rank
        self._all_slots = peers.world_size * traffic.slots_per_rank
        # DeepEP borrows the group's communicator, which torch makes at its first use.
        dist.all_reduce(torch.zeros(1, device=ops.device), group=peers.group)
        self._buffer = getattr(library, buffer_name)(
            peers.group,
            num_max_tokens_per_rank=traffic.max_num_tokens,
            hidden=traffic.hidden_size,
            num_topk=traffic.top_k,
            num_cpu_timeout_secs=COLLECTIVE_TIMEOUT_SECONDS,
        )

    def dispatch_and_combine(self, tokens: RoutedTokens, compute: ExpertFn) -> DispatchPhases:
        in_graph = self._ops.in_graph
        capacity = self._traffic.max_num_tokens  # which every rank must give alike
        if in_graph:
            capacity = min([capacity, *(rows for rows in _CAPACITIES if rows >= len(tokens.x))])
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
