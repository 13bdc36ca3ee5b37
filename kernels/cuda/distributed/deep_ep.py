"""Dispatches tokens to experts through DeepEP: its `EPBuffer` in version 2.5, or `ElasticBuffer` in 2.1.

DeepEP sends a token once to each rank that has any of its experts, and that rank sums their results. So the low bits
depend on where the experts are, which is why `--deterministic` refuses it. This file has not run on a GPU.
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

# The token capacities of a rank that graphs use, below that of the largest step. A dispatch allocates more for a
# larger capacity, and DeepEP compiles anew for each.
_CAPACITIES = (4, 16, 64, 256, 512, 1024, 2048)

# The names that the buffer has had, the newest first, each with the most experts that it allows a rank.
_BUFFERS = {"EPBuffer": 512, "ElasticBuffer": 256}


def import_deep_ep() -> ModuleType:
    """Imports DeepEP, or raises StartupError if it is missing or of an unsupported version."""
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


def check_shape(shape: DispatchShape, ranks: int, max_slots: int = _BUFFERS["EPBuffer"]) -> None:
    """Raises StartupError unless DeepEP can dispatch this shape among that many ranks."""
    limits = {
        "a model whose hidden size is a multiple of 256": shape.hidden_size % 256 == 0,
        "up to 32 experts for a token": shape.top_k <= 32,
        f"up to {max_slots} experts on a rank": shape.slots_per_rank <= max_slots,
        "up to 2048 experts and copies in a layer": shape.slots_per_rank * ranks <= 2048,
    }
    for limit, met in limits.items():
        if not met:
            raise StartupError(f"DeepEP takes only {limit}; use --all2all-backend torch")


class DeepEpDispatcher:
    """The `TokenDispatcher` that uses DeepEP."""

    uses_torch_ops = True

    def __init__(self, backend: Backend, peers: RankPeers, shape: DispatchShape, library: Any) -> None:
        buffer_name = _buffer_name(library)
        check_shape(shape, peers.world_size, _BUFFERS[buffer_name])
        self._backend = backend
        self._shape = shape
        self._index_type = library.topk_idx_t
        self._first_slot = peers.rank_in_group * shape.slots_per_rank
        self._all_slots = peers.world_size * shape.slots_per_rank
        # DeepEP borrows the group's communicator, which torch makes at its first use.
        dist.all_reduce(torch.zeros(1, device=backend.device), group=peers.group)
        self._buffer = getattr(library, buffer_name)(
            peers.group,
            num_max_tokens_per_rank=shape.max_num_tokens,
            hidden=shape.hidden_size,
            num_topk=shape.top_k,
            num_cpu_timeout_secs=COLLECTIVE_TIMEOUT_SECONDS,
        )

    def dispatch_and_combine(self, tokens: RoutedTokens, compute: ExpertFn) -> DispatchPhases:
        """Yields None after starting each of the two exchanges, and then the combined result in float32."""
        in_graph = self._backend.in_graph
        capacity = self._shape.max_num_tokens  # every rank must pass the same
        if in_graph:
            capacity = min([capacity, *(bucket for bucket in _CAPACITIES if bucket >= len(tokens.x))])
        x, local_slots, weights, handle, arrival = self._buffer.dispatch(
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
        # Without a sync with the host, the buffers have room for the worst case, and their ends are not written.
        filled = torch.arange(len(x), device=x.device)[:, None] < handle.psum_num_recv_tokens_per_scaleup_rank[-1]
        slots = torch.where(filled & (local_slots >= 0), local_slots + self._first_slot, -1).int()
        sums = self._backend.combine(compute(x, slots), slots, weights).to(x.dtype)
        combined, _, arrival = self._buffer.combine(sums, handle=handle, async_with_compute_stream=True)
        yield None
        arrival.current_stream_wait()
        yield torch.where(tokens.slots[:, :1] >= 0, combined.float(), 0)
