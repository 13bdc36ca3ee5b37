"""The client's end of a broadcast group, against fleets that fail while it joins or are of an older version."""

import threading
from datetime import timedelta
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import distributed as dist

from shoal.actors.weights.broadcast import ARRIVED
from shoal.client import group as client_group
from shoal.client.calls import ClientError
from shoal.client.group import TrainerGroup

LONGER_THAN_A_TEST = timedelta(hours=1)


def arrive(master_address, master_port, **_):
    store = dist.TCPStore(master_address, master_port, 2, False, LONGER_THAN_A_TEST)
    store.set(ARRIVED, "")
    return store


def fleet_that(post):
    return SimpleNamespace(host="127.0.0.1", post=post)


def test_a_join_that_is_refused_at_once_raises_its_cause():
    def refuse(path, **fields):
        raise ClientError("there is no room", 400)

    with pytest.raises(ClientError, match="there is no room"):
        TrainerGroup(fleet_that(refuse), "gloo")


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
        TrainerGroup(fleet_that(fail_after_arriving), "gloo")


def test_a_fleet_that_gives_no_notice_of_its_broadcasts_still_gets_them():
    received = torch.zeros(5, dtype=torch.uint8)
    groups = []

    def post(path, group_name, **fields):
        if path == "/init_weights_update_group":
            store = dist.PrefixStore(f"{group_name}/", dist.PrefixStore(group_name, arrive(**fields)))
            options = dist.ProcessGroupGloo._Options()
            options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
            groups.append(dist.ProcessGroupGloo(dist.PrefixStore("cpu/", store), 1, 2, options))
        elif path == "/update_weights_from_distributed":
            groups[0].broadcast(received, 0).wait()

    group = TrainerGroup(fleet_that(post), "gloo")
    group.send(SimpleNamespace(data=np.arange(5, dtype=np.uint8), entries={}, notes=""), "transaction")
    group.close()
    assert received.tolist() == [0, 1, 2, 3, 4]
