"""Carrying experts between ranks while steps go on. They come from a rank that holds them, never from disk."""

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
    layer: int
    rank: int
    slot: int
    from_rank: int
    from_slot: int


def plan_expert_moves(before: ExpertPlacement, after: ExpertPlacement, hosts: list[str]) -> Iterator[ExpertMove]:
    """Each from the nearest holder, and among equals from the one that has sent the least."""
    sent = [0] * len(hosts)
    for layer, rank, slot in np.argwhere(before != after).tolist():
        holders = np.argwhere(before[layer] == after[layer, rank, slot]).tolist()
        *_, source, from_slot = min((r != rank, hosts[r] != hosts[rank], sent[r], r, s) for r, s in holders)
        sent[source] += 1
        yield ExpertMove(layer, rank, slot, source, from_slot)


def stage_expert_moves(store: ExpertStore, peers: RankPeers, placement: ExpertPlacement) -> Callable[[], None]:
    """Every rank of the stage calls it with the same placement, which is of the store's layers. They go through
    the moves in one order, so no two can wait for each other. Returns the flip."""

    def bring(cell_of: np.ndarray) -> None:
        for move in plan_expert_moves(store.placement, placement, peers.hosts):
            if peers.rank_in_group in (move.rank, move.from_rank):
                source = store.cell_tensor(store.cell_of[move.layer, move.from_slot])
                target = store.cell_tensor(cell_of[move.layer, move.slot])
                store.backend.aside(functools.partial(_carry, peers, move, source, target))()

    return store.stage_placement(placement, bring)


def _carry(peers: RankPeers, move: ExpertMove, source: Tensor, target: Tensor) -> None:
    """Through host memory: a second communicator on the device could deadlock with the steps'."""
    if move.rank == move.from_rank:
        target.copy_(source)
    elif peers.rank_in_group == move.from_rank:
        dist.send(source.cpu(), peers.ranks[move.rank], peers.group)
    else:
        landing = target if target.is_cpu else torch.empty_like(target, device="cpu")
        dist.recv(landing, peers.ranks[move.from_rank], peers.group)
        target.copy_(landing)
