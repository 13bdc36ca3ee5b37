"""The controller's side of rebalancing, with the test as the replica."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest

from shoal.actors.controller import balancer
from shoal.actors.controller.balancer import Balancer
from shoal.actors.messages import ExpertReport
from shoal.actors.policies.placement import imbalance

IDLE = ExpertReport(np.array([[[0, 1], [2, 3]]]), np.zeros((1, 2)), np.zeros((1, 4), int), 0, 0.0)
SKEWED = replace(IDLE, counts=np.array([[9000, 9000, 1000, 1000]]))


async def quietly(text):
    pass


async def others_finish_or_order(own):
    while len(asyncio.all_tasks()) > 1 and own.target is None:
        await asyncio.sleep(0.01)


@pytest.mark.parametrize(
    ("automatic", "counts", "moves"),
    [(True, SKEWED.counts, True), (False, SKEWED.counts, False), (True, SKEWED.counts // 100, False)],
    ids=["worth it", "manual", "too little traffic"],
)
def test_it_moves_unasked_only_when_that_pays(monkeypatch, automatic, counts, moves):
    monkeypatch.setattr(balancer, "LOOK_SECONDS", -1)

    async def scene():
        own = Balancer(IDLE, automatic, quietly)
        own.observe(replace(IDLE, counts=counts))
        await others_finish_or_order(own)
        return own.target

    target = asyncio.run(scene())
    assert imbalance(counts, target) == 1 if moves else target is None


def test_a_call_waits_for_the_move_and_the_load_then_starts_afresh():
    async def scene():
        own = Balancer(SKEWED, False, quietly)
        call = asyncio.create_task(own.rebalance(asked=True))
        await others_finish_or_order(own)
        assert not call.done()
        own.observe(moved := replace(SKEWED, placement=own.target))
        assert await call == balancer.Outcome(2, 1.8, 1.0)
        assert await own.rebalance(asked=True) == balancer.Outcome(0, 1.0, 1.0)
        own.observe(replace(moved, counts=moved.counts + 5))
        assert own.status.load.tolist() == [[5, 5, 5, 5]]

    asyncio.run(scene())


def test_a_call_ends_when_its_replica_goes():
    async def scene():
        own = Balancer(SKEWED, False, quietly)
        calls = [asyncio.create_task(own.rebalance(asked=True)) for _ in range(2)]
        await others_finish_or_order(own)
        own.close()
        assert await asyncio.gather(*calls) == [None, None]

    asyncio.run(scene())
