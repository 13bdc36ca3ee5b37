"""The controller's side of rebalancing, with the test as the replica."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest

from shoal.actors.controller import eplb
from shoal.actors.controller.eplb import ExpertLoadBalancer
from shoal.actors.policies.expert_placement import imbalance
from shoal.actors.protocol.control import ExpertLoadReport

IDLE = ExpertLoadReport(np.array([[[0, 1], [2, 3]]]), np.zeros((1, 2)), np.zeros((1, 4), int), 0, 0.0)
SKEWED = replace(IDLE, token_counts=np.array([[9000, 9000, 1000, 1000]]))


async def quietly(text):
    pass


async def others_finish_or_order(own):
    while len(asyncio.all_tasks()) > 1 and own.target is None:
        await asyncio.sleep(0.01)


@pytest.mark.parametrize(
    ("automatic", "counts", "moves"),
    [(True, SKEWED.token_counts, True), (False, SKEWED.token_counts, False), (True, SKEWED.token_counts // 100, False)],
    ids=["worth it", "manual", "too little traffic"],
)
def test_it_moves_unasked_only_when_that_pays(monkeypatch, automatic, counts, moves):
    monkeypatch.setattr(eplb, "REBALANCE_INTERVAL_SECONDS", -1)

    async def scene():
        own = ExpertLoadBalancer(IDLE, automatic, quietly)
        own.observe(replace(IDLE, token_counts=counts))
        await others_finish_or_order(own)
        return own.target

    target = asyncio.run(scene())
    assert imbalance(counts, target) == 1 if moves else target is None


def test_a_call_waits_for_the_move_and_the_load_then_starts_afresh():
    async def scene():
        own = ExpertLoadBalancer(SKEWED, False, quietly)
        call = asyncio.create_task(own.rebalance(force=True))
        await others_finish_or_order(own)
        assert not call.done()
        own.observe(moved := replace(SKEWED, placement=own.target))
        assert await call == eplb.RebalanceResult(2, 1.8, 1.0)
        assert await own.rebalance(force=True) == eplb.RebalanceResult(0, 1.0, 1.0)
        own.observe(replace(moved, token_counts=moved.token_counts + 5))
        assert own.status.load.tolist() == [[5, 5, 5, 5]]

    asyncio.run(scene())


def test_a_call_ends_when_its_replica_goes():
    async def scene():
        own = ExpertLoadBalancer(SKEWED, False, quietly)
        calls = [asyncio.create_task(own.rebalance(force=True)) for _ in range(2)]
        await others_finish_or_order(own)
        own.close()
        assert await asyncio.gather(*calls) == [None, None]

    asyncio.run(scene())
