"""A communicator over gloo, which a trainer without a GPU uses in place of vLLM's `PyNcclCommunicator`."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch import distributed as dist

from shoal.actors.weights.broadcast import join_group, local_address_for

GLOO_KEY = "shoal/gloo"  # a key in the group's store, by which the fleet knows that the trainer uses gloo


class StatelessGroup(NamedTuple):
    """What a communicator reads of vLLM's `StatelessProcessGroup`, which can be given in its place."""

    rank: int
    world_size: int
    store: dist.TCPStore


class GlooCommunicator:
    """One rank of a stateless group that broadcasts CPU tensors. Both the trainer and the fleet use it."""

    disabled = False  # vLLM checks this

    def __init__(self, group: StatelessGroup, device: object = None) -> None:
        """Joins the group, and blocks until all its ranks have. `device` is there for vLLM's callers."""
        self.group = group
        self.rank = group.rank
        self.device = torch.device("cpu")
        store = group.store
        store.set(GLOO_KEY, "")
        self._process_group = join_group(
            store, f"stateless-{store.port}", group.rank, group.world_size, "gloo", local_address_for(store.host)
        )

    def broadcast(self, tensor: Tensor, src: int, stream: object = None) -> None:
        """Broadcasts a contiguous tensor's bytes, and returns when that is done."""
        if tensor.numel():
            self._process_group.broadcast(tensor.detach().view(-1).view(torch.uint8), src).wait()

    def destroy(self) -> None:
        """Leaves the group."""
        dist.distributed_c10d._abort_process_group(self._process_group)
