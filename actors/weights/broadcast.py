"""A torch.distributed group between a trainer and the fleet, which stands beside any that either has already."""

import contextlib
import os
import socket
from collections.abc import Iterator
from datetime import timedelta

from torch import distributed as dist
from torch.distributed import distributed_c10d

from shoal.engine.distributed.channel import network_interface_of

ARRIVED_KEY = "shoal/arrived"  # a key that the fleet sets in the trainer's store, just before it joins
RECEIVING_KEY = "shoal/receiving"  # another, which it sets just before it enters a broadcast
JOIN_TIMEOUT_SECONDS = 120  # to reach the trainer's store
BROADCAST_TIMEOUT_SECONDS = 300  # gloo waits as long for a missing member


def local_address_for(host: str) -> str:
    """The one that this machine reaches that host from. Nothing is sent."""
    family, kind, *_, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])


def join_group(store: dist.Store, name: str, rank: int, size: int, backend: str, address: str) -> dist.ProcessGroup:
    """By the private call that slime, AReaL and SGLang use, since both sides must prefix the store's keys alike."""
    store.set_timeout(timedelta(seconds=JOIN_TIMEOUT_SECONDS))
    with _listening_on(address), _apart_from_the_world():
        group, _ = distributed_c10d._new_process_group_helper(
            size,
            rank,
            [],
            dist.Backend(backend),
            dist.PrefixStore(name, store),
            group_name=distributed_c10d.GroupName(name),
            timeout=timedelta(seconds=BROADCAST_TIMEOUT_SECONDS),
        )
    assert isinstance(group, dist.ProcessGroup)
    distributed_c10d._world.pg_group_ranks[group] = {member: member for member in range(size)}
    return group


@contextlib.contextmanager
def _apart_from_the_world() -> Iterator[None]:
    """If the world is bound to a device, torch would split its NCCL communicator, which the other side is not in."""
    world = dist.group.WORLD
    if world is None or (device := world.bound_device_id) is None:
        yield
        return
    world.bound_device_id = None
    try:
        yield
    finally:
        world.bound_device_id = device


@contextlib.contextmanager
def _listening_on(address: str) -> Iterator[None]:
    """Left alone, gloo listens wherever the machine's name points, which the other side may not reach."""
    interface = None if "GLOO_SOCKET_IFNAME" in os.environ else network_interface_of(address)
    if interface:
        os.environ["GLOO_SOCKET_IFNAME"] = interface
    try:
        yield
    finally:
        if interface:
            del os.environ["GLOO_SOCKET_IFNAME"]
