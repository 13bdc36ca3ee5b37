"""Makes a torch.distributed group between a trainer and the fleet, apart from any group that either has already.

Both sides use this module: the fleet in `receiver.py`, and the trainer through `shoal.Client`.
"""

import contextlib
import os
import socket
from collections.abc import Iterator
from datetime import timedelta
from typing import cast

from torch import distributed as dist
from torch.distributed import distributed_c10d

from shoal.engine.distributed.channel import network_interface_of

ARRIVED_KEY = "shoal/arrived"  # a key that the fleet sets in the trainer's store, just before it joins
RECEIVING_KEY = "shoal/receiving"  # a key that the fleet sets there just before it enters a broadcast
JOIN_TIMEOUT_SECONDS = 120  # how long a member may take to reach the trainer's store
BROADCAST_TIMEOUT_SECONDS = 300  # gloo also waits this long for a member that never joins


def local_address_for(host: str) -> str:
    """Returns this machine's address on the route to `host`. It sends no packet."""
    family, kind, *_, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])


def join_group(
    store: dist.Store, name: str, rank: int, world_size: int, backend: str, local_address: str
) -> dist.ProcessGroup:
    """Joins the group of that name, and blocks until all its members have.

    It uses the same private function of torch as slime, AReaL and SGLang do, because both sides must prefix the
    store's keys alike.
    """
    store.set_timeout(timedelta(seconds=JOIN_TIMEOUT_SECONDS))
    with _gloo_listening_on(local_address), _default_group_unbound():
        group, _ = distributed_c10d._new_process_group_helper(
            world_size,
            rank,
            [],
            dist.Backend(backend),
            dist.PrefixStore(name, store),
            group_name=cast("distributed_c10d.GroupName", name),  # a trainer's torch may predate that type
            timeout=timedelta(seconds=BROADCAST_TIMEOUT_SECONDS),
        )
    assert isinstance(group, dist.ProcessGroup)
    distributed_c10d._world.pg_group_ranks[group] = {group_rank: group_rank for group_rank in range(world_size)}
    return group


@contextlib.contextmanager
def _default_group_unbound() -> Iterator[None]:
    """Unbinds torch's default group from its device for a while.

    If the default group is bound, torch makes a new group by splitting that group's NCCL communicator, which the other
    side is not in.
    """
    world = dist.group.WORLD
    if world is None or world.bound_device_id is None:
        yield
        return
    device = world.bound_device_id
    world.bound_device_id = None
    try:
        yield
    finally:
        world.bound_device_id = device


@contextlib.contextmanager
def _gloo_listening_on(address: str) -> Iterator[None]:
    """Makes gloo listen on the interface that has this address, unless the user has chosen an interface.

    By default gloo listens wherever the machine's name resolves to, which the other side may be unable to reach.
    """
    interface = None if "GLOO_SOCKET_IFNAME" in os.environ else network_interface_of(address)
    if interface:
        os.environ["GLOO_SOCKET_IFNAME"] = interface
    try:
        yield
    finally:
        if interface:
            del os.environ["GLOO_SOCKET_IFNAME"]
