"""Moves MoE experts between ranks while steps go on. An expert comes from a rank that holds it, never from disk.

Experts are copied into spare memory, and the placement switches between two steps. The spare memory holds one layer's
experts on each rank, so a large move takes several rounds.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch import distributed as dist

from shoal.kernels.distributed.peers import RankPeers
from shoal.models.layers.expert_store import ExpertStore
from shoal.models.shard import ExpertPlacement


class ExpertMove(NamedTuple):
    """The copy of one expert of one layer, from a slot on one rank to a slot on the same or another rank."""

    layer: int
    rank: int
    slot: int
    from_rank: int
    from_slot: int


def plan_expert_moves(before: ExpertPlacement, after: ExpertPlacement, hosts: list[str]) -> Iterator[ExpertMove]:
    """Yields the copies that turn one placement into the other.

    Each comes from the nearest rank that holds the expert, and among equals from the one that has sent the least.
    """
    num_sent = [0] * len(hosts)
    for layer, rank, slot in np.argwhere(before != after).tolist():
        holders = np.argwhere(before[layer] == after[layer, rank, slot]).tolist()
        *_, from_rank, from_slot = min(
            (holder != rank, hosts[holder] != hosts[rank], num_sent[holder], holder, holder_slot)
            for holder, holder_slot in holders
        )
        num_sent[from_rank] += 1
        yield ExpertMove(layer, rank, slot, from_rank, from_slot)


def stage_expert_moves(store: ExpertStore, peers: RankPeers, placement: ExpertPlacement) -> Callable[[], None]:
    """Copies the experts that `placement` needs, and returns a function that switches the store over to it.

    Every rank of the pipeline stage must call it with the same placement, which covers the store's layers. They all go
    through the moves in one order, so no two can wait for each other.
    """

    def copy_experts(cell_of: np.ndarray) -> None:
        for move in plan_expert_moves(store.placement, placement, peers.hosts):
            if peers.rank_in_group in (move.rank, move.from_rank):
                source = store.cell_tensor(store.cell_of[move.layer, move.from_slot])
                target = store.cell_tensor(cell_of[move.layer, move.slot])
                store.backend.aside(functools.partial(_copy_expert, peers, move, source, target))()

    return store.stage_placement(placement, copy_experts)


def _copy_expert(peers: RankPeers, move: ExpertMove, source: Tensor, target: Tensor) -> None:
    """Copies one expert through host memory. A second communicator on the device could deadlock with the steps'."""
    if move.rank == move.from_rank:
        target.copy_(source)
    elif peers.rank_in_group == move.from_rank:
        dist.send(source.cpu(), peers.ranks[move.rank], peers.group)
    else:
        host_buffer = target if target.is_cpu else torch.empty_like(target, device="cpu")
        dist.recv(host_buffer, peers.ranks[move.from_rank], peers.group)
        target.copy_(host_buffer)
