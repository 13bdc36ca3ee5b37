"""Carrying experts between ranks while steps go on. They come from a rank that holds them, never from disk."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch import distributed as dist

from shoal.kernels.peers import Peers
from shoal.models.expert_store import ExpertStore
from shoal.models.shard import Placement


class Move(NamedTuple):
    layer: int
    rank: int
    slot: int
    from_rank: int
    from_slot: int


def list_moves(before: Placement, after: Placement, hosts: list[str]) -> Iterator[Move]:
    """Each from the nearest holder, and among equals from the one that has sent the least."""
    sent = [0] * len(hosts)
    for layer, rank, slot in np.argwhere(before != after).tolist():
        holders = np.argwhere(before[layer] == after[layer, rank, slot]).tolist()
        *_, source, from_slot = min((r != rank, hosts[r] != hosts[rank], sent[r], r, s) for r, s in holders)
        sent[source] += 1
        yield Move(layer, rank, slot, source, from_slot)


def stage_moves(store: ExpertStore, peers: Peers, placement: Placement) -> Callable[[], None]:
    """Every rank of the stage calls it with the same placement, which is of the store's layers. They go through
    the moves in one order, so no two can wait for each other. Returns the flip."""

    def bring(cell_of: np.ndarray) -> None:
        for move in list_moves(store.placement, placement, peers.hosts):
            if peers.index in (move.rank, move.from_rank):
                source = store.memory(store.cell_of[move.layer, move.from_slot])
                target = store.memory(cell_of[move.layer, move.slot])
                store.ops.aside(functools.partial(_carry, peers, move, source, target))()

    return store.stage(placement, bring)


def _carry(peers: Peers, move: Move, source: Tensor, target: Tensor) -> None:
    """Through host memory: a second communicator on the device could deadlock with the steps'."""
    if move.rank == move.from_rank:
        target.copy_(source)
    elif peers.index == move.from_rank:
        dist.send(source.cpu(), peers.ranks[move.rank], peers.group)
    else:
        landing = target if target.is_cpu else torch.empty_like(target, device="cpu")
        dist.recv(landing, peers.ranks[move.from_rank], peers.group)
        target.copy_(landing)
