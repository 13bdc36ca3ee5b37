"""Joins vLLM's stateless group, in which the ranks meet at the trainer's TCP store and then make a communicator."""

import time

import torch
from torch import distributed as dist

from shoal.actors.weights.broadcast import JOIN_TIMEOUT_SECONDS
from shoal.actors.weights.stateless.gloo import GLOO_KEY, GlooCommunicator, StatelessGroup
from shoal.actors.weights.stateless.nccl import NcclCommunicator
from shoal.actors.weights.stateless.pickles import read_unique_id

_UNIQUE_ID_KEY = "broadcast_from/0/0"  # the first object that rank 0 shares through the store
_POLL_SECONDS = 0.01

Communicator = NcclCommunicator | GlooCommunicator


def join_stateless_group(store: dist.TCPStore, rank: int, world_size: int) -> Communicator:
    """Joins whichever kind of communicator the trainer makes. Raises RuntimeError or ValueError if it cannot."""
    deadline = time.monotonic() + JOIN_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        if store.check([GLOO_KEY]):
            return GlooCommunicator(StatelessGroup(rank, world_size, store))
        if store.check([_UNIQUE_ID_KEY]):
            return join_by_unique_id(read_unique_id(store.get(_UNIQUE_ID_KEY)), rank, world_size)
        time.sleep(_POLL_SECONDS)
    raise RuntimeError("the trainer made no communicator")


def join_by_unique_id(unique_id: bytes, rank: int, world_size: int) -> NcclCommunicator:
    """Joins a NCCL communicator. Raises RuntimeError if this process has no GPU."""
    if not torch.cuda.is_available():
        raise RuntimeError("the trainer uses NCCL, and the model does not run on a GPU")
    return NcclCommunicator(unique_id, rank, world_size)
