import pytest

from shoal.actors.policies.group_placement import GroupHost, choose_group_host

HEAD = GroupHost("10.0.0.1", "head", False, None)
WORKER = GroupHost("10.0.0.2", "worker", False, None)
DRAINING = GroupHost("10.0.0.3", "draining", True, None)
GPU = GroupHost("10.0.0.4", "gpu", False, "0")


@pytest.mark.parametrize(
    ("hosts", "needs_gpu", "trainer", "chosen"),
    [
        ([DRAINING, WORKER], False, "10.0.0.9", WORKER),
        ([DRAINING], False, "trainer.example", DRAINING),
        ([], False, "10.0.0.9", None),
        ([WORKER, GPU], True, "10.0.0.9", GPU),
        ([WORKER], True, "10.0.0.9", None),
        ([WORKER], False, "127.0.0.1", None),
        ([WORKER], False, "[::1]", None),
        ([WORKER, HEAD], False, "localhost", HEAD),
        ([HEAD, GPU], True, "127.0.0.1", GPU),
    ],
)
def test_the_member_runs_beside_a_replica_that_can_reach_the_trainer(hosts, needs_gpu, trainer, chosen):
    assert choose_group_host(hosts, needs_gpu, trainer, HEAD.address) == chosen
