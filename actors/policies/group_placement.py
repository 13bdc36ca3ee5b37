"""Chooses the replica beside which the fleet's member of a trainer's broadcast group runs."""

import ipaddress
from collections.abc import Sequence
from typing import NamedTuple


class GroupHost(NamedTuple):
    """A serving replica's first rank, whose node could take the member."""

    address: str
    node_id: str
    is_draining: bool
    gpus: str | None  # the rank's CUDA_VISIBLE_DEVICES, or None if it does not run on a GPU


def choose_group_host(
    hosts: Sequence[GroupHost], needs_gpu: bool, trainer_address: str, head_address: str
) -> GroupHost | None:
    """Returns where the member should run, or None if no replica will do.

    A trainer that gives a loopback address is taken to run on Ray's head, where no other machine can reach it. Its
    member goes to another machine only if it needs a GPU and the head has none.
    """
    usable = [host for host in hosts if host.gpus is not None or not needs_gpu]
    if _is_loopback(trainer_address):
        on_head = [host for host in usable if host.address == head_address or _is_loopback(host.address)]
        if on_head or not needs_gpu:
            usable = on_head
    return min(usable, key=lambda host: host.is_draining, default=None)


def _is_loopback(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        return name.lower() == "localhost"
    return address.is_loopback or address.is_unspecified
