import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.actors.policies.expert_placement import (
    imbalance,
    is_worth_moving,
    plan_placement,
    rank_loads,
    split_into_rounds,
)
from shoal.engine.distributed.expert_moves import plan_expert_moves

# The example in the README of DeepSeek's EPLB, and the placement that it prints.
EPLB_LOAD = np.array(
    [[90, 132, 40, 61, 104, 165, 39, 4, 73, 56, 183, 86], [20, 107, 104, 64, 19, 197, 187, 157, 172, 86, 16, 27]], float
)
EPLB_RESULT = np.array(
    [[5, 6, 5, 7, 8, 4, 3, 4, 10, 9, 10, 2, 0, 1, 11, 1], [7, 10, 6, 8, 6, 11, 8, 9, 2, 4, 5, 1, 5, 0, 3, 1]]
).reshape(2, 8, 2)


def start(load, ranks, slots, nodes=1):
    layers, experts = load.shape
    held = (np.arange(ranks)[:, None] * experts // ranks + np.arange(slots)) % experts
    return np.tile(held, (layers, 1, 1)), np.tile(np.arange(ranks) * nodes // ranks, (layers, 1))


def test_the_balance_is_no_worse_than_eplbs_on_its_own_example():
    ours = rank_loads(EPLB_LOAD, plan_placement(EPLB_LOAD, *start(EPLB_LOAD, 8, 2, nodes=2))).max(1)
    published = rank_loads(EPLB_LOAD, EPLB_RESULT).max(1)
    assert published.tolist() == [156, 179.5] and (ours <= published).all()


@settings(max_examples=150)
@given(st.integers(2, 20), st.integers(2, 8), st.integers(0, 12), st.floats(0, 3), st.integers(0, 2**32))
def test_any_plan_is_whole_no_worse_and_reachable_in_rounds(experts, ranks, extra, skew, seed):
    rng, slots = np.random.default_rng(seed), min(experts, -(-(experts + extra) // ranks))
    current, hosts = start(np.zeros((3, experts)), ranks, slots, nodes=2)
    for _ in range(2):
        load = np.floor(rng.lognormal(2, skew, (3, experts)) * rng.integers(0, 4, (3, 1)))
        planned = plan_placement(load, current, hosts)
        assert all(set(layer.flat) == set(range(experts)) for layer in planned)
        assert all(len(set(held)) == slots for held in planned.reshape(-1, slots))
        better = rank_loads(load, planned).max(1) < rank_loads(load, current).max(1)
        assert (better == (planned != current).any((1, 2))).all()
        for step in split_into_rounds(current, planned):
            assert 0 < (step != current).sum((0, 2)).max() <= slots
            assert all(move.rank != move.from_rank for move in plan_expert_moves(current, step, hosts[0]))
            current = step
        assert (current == planned).all()


def test_one_swap_is_all_that_moves_when_one_is_enough():
    load = np.array([[9, 9, 5, 5, 1, 1, 5, 5, 5, 5, 5, 5.0]])
    current, hosts = start(load, 3, 4)
    planned = plan_placement(load, current, hosts)
    assert (planned != current).sum() == 2 and imbalance(load, planned) == 1


@pytest.mark.parametrize("neighbour", [1, 2])
def test_a_swap_stays_on_its_host_when_that_is_as_good(neighbour):
    load = np.array([[9, 9, 1, 1, 1, 1, 5, 5.0]])
    current, _ = start(load, 4, 2)
    hosts = np.array([[0, neighbour != 1, neighbour != 2, 1]])
    assert (plan_placement(load, current, hosts) != current).any(2)[0].nonzero()[0].tolist() == [0, neighbour]


def test_a_hot_expert_is_copied_to_every_rank_from_the_nearest_holder():
    load = np.array([[1000, 1, 1, 1, 1, 1, 1, 1.0]])
    current, hosts = start(load, 4, 3)
    planned = plan_placement(load, current, hosts)
    assert (planned == 0).any(2).all() and imbalance(load, planned) < 1.01
    moves = plan_expert_moves(current, planned, list("abab"))
    sources = {move.rank: move.from_rank for move in moves if planned[0, move.rank, move.slot] == 0}
    assert sources == {1: 3, 2: 0}


def test_only_a_clear_gain_on_enough_traffic_is_worth_a_move():
    def worth(*load):
        load = np.array([load], float)
        current, hosts = start(load, 2, 2)
        planned = plan_placement(load, current, hosts)
        assert (planned != current).any()
        return is_worth_moving(load, current, planned)

    assert worth(900, 900, 100, 100)
    assert not worth(90, 90, 10, 10)
    assert not worth(5150, 5150, 4850, 4850)
