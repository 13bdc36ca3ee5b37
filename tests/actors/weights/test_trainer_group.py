"""The client's end of a broadcast group, against fleets that fail while it joins."""

import threading
from datetime import timedelta
from types import SimpleNamespace

import pytest
from torch import distributed as dist

from shoal.actors.weights.broadcast import ARRIVED_KEY
from shoal.client import broadcast_group as client_group
from shoal.client.broadcast_group import TrainerBroadcastGroup
from shoal.client.http_client import ClientError

LONGER_THAN_A_TEST = timedelta(hours=1)


def arrive(master_address, master_port, **_):
    store = dist.TCPStore(master_address, master_port, 2, False, LONGER_THAN_A_TEST)
    store.set(ARRIVED_KEY, "")
    return store


def fleet_that(post):
    return SimpleNamespace(host="127.0.0.1", post=post)


def test_a_join_that_is_refused_at_once_raises_its_cause():
    def refuse(path, **fields):
        raise ClientError("there is no room", 400)

    with pytest.raises(ClientError, match="there is no room"):
        TrainerBroadcastGroup(fleet_that(refuse), "gloo")


def test_a_fleet_that_arrives_and_then_cannot_join_does_not_leave_the_trainer_waiting(monkeypatch):
    joining = threading.Event()

    def join_patiently(store, *arguments):
        joining.set()
        store.wait(["a key that the fleet never sets"], LONGER_THAN_A_TEST)

    def fail_after_arriving(path, **fields):
        arrive(**fields)
        joining.wait()
        raise ClientError("could not join the group", 400)

    monkeypatch.setattr(client_group, "join_group", join_patiently)
    with pytest.raises(ClientError, match="could not join"):
        TrainerBroadcastGroup(fleet_that(fail_after_arriving), "gloo")
