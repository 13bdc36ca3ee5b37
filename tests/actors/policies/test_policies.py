import math
import random
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal.actors.policies import health, queueing
from shoal.actors.policies.autoscaling import (
    SCALE_DOWN_UTILIZATION,
    Autoscaler,
    AutoscalingMetrics,
    AutoscalingTargets,
    ReplicaEstimate,
    estimate_replicas,
    estimate_ttft,
)
from shoal.actors.policies.queueing import FairQueue, TokenQuota
from shoal.actors.policies.rollout import RolloutActions, RolloutReplica, plan_rollout
from shoal.actors.policies.routing import RouteCandidate, route_cache_aware
from shoal.engine.request import StepCounters

# Routing


@pytest.mark.parametrize(
    ("cached", "chosen"),
    [({"num_sequences": 5}, 0), ({"num_sequences": 5, "pending_tokens": 8000}, 1), ({"num_sequences": 14}, 1)],
    ids=["a little busier", "long prompts ahead", "far busier"],
)
def test_a_cached_prefix_wins_until_its_engine_is_too_busy(cached, chosen):
    cold = RouteCandidate(engine_index=1, num_sequences=2, pending_tokens=0, uncached_tokens=2000, last_used=0)
    assert route_cache_aware([cold._replace(engine_index=0, uncached_tokens=20, **cached), cold]).engine_index == chosen


def test_a_full_engine_does_not_set_the_bar_for_the_others():
    full = RouteCandidate(0, 2, 0, 0, 0, kv_usage=0.95)
    cold = RouteCandidate(1, 12, 0, 900, 0)
    crowded = RouteCandidate(2, 60, 0, 0, 0)
    assert route_cache_aware([full, cold, crowded]) == cold and route_cache_aware([full]) == full


def test_a_stalled_queue_counts_as_slow_but_a_few_stuck_calls_in_a_large_fleet_do_not():
    assert estimate_ttft(total_wait_seconds=0, num_answered=0, num_waiting=3, longest_wait_seconds=20) == 10
    assert estimate_ttft(total_wait_seconds=1, num_answered=2, num_waiting=30, longest_wait_seconds=20) == 10
    assert estimate_ttft(
        total_wait_seconds=200, num_answered=400, num_waiting=55, longest_wait_seconds=60
    ) == pytest.approx(0.55)


# Queueing


def queue_of(*entries):
    queue = FairQueue()
    for name, priority, weight in entries:
        queue.add(name, priority, name[0], weight, 1, now=0)
    return queue


def turns(queue, count, now=0):
    for _ in range(count):
        queue.admit(item := queue.peek(now), 10)
        yield item


def test_tenants_share_by_weight_however_much_each_has_queued():
    queue = queue_of(*[(f"a{i}", 0, 1) for i in range(500)], *[(f"b{i}", 0, 3) for i in range(40)])
    assert Counter(name[0] for name in turns(queue, 40)) == {"a": 10, "b": 30}


def test_a_tenant_saves_up_nothing_while_it_is_away():
    queue = queue_of(*[(f"a{i}", 0, 1) for i in range(100)])
    list(turns(queue, 50))
    for i in range(20):
        queue.add(f"b{i}", 0, "b", 1, 1, now=0)
    assert Counter(name[0] for name in turns(queue, 20)) == {"a": 10, "b": 10}


def test_priority_goes_first_but_starves_nobody():
    entries = [("a-late", 5, 1), *[(f"a{i}", 0, 1) for i in range(20)]]
    assert "a-late" not in turns(queue_of(*entries), 20)
    assert "a-late" in turns(queue_of(*entries), 8, now=queueing.STARVATION_SECONDS + 1)


def test_shedding_takes_the_worst_priority_and_then_from_the_longest_line():
    queue = queue_of(("a0", 0, 1), ("a1", 0, 1), ("a2", 0, 1), ("c0", 9, 1), ("b0", 0, 1))
    assert (
        queue.select_to_shed(3) == ["c0", "a2", "a1"]
        and queue.select_to_shed(0) == []
        and len(queue.select_to_shed(99)) == 5
    )


def test_a_quota_refills_and_holds_no_more_than_a_minute():
    quota = TokenQuota(600, now=0)
    quota.spend(700, now=1000)
    assert [quota.wait_seconds(now) for now in (1000, 1004, 1010)] == [10, 6, 0]


# Scaling

TARGETS = AutoscalingTargets(max_num_seqs=100, queued_tokens=1000, ttft=2, tpot=0.1)
CALM = AutoscalingMetrics(
    num_calls=50,
    num_sequences=50,
    num_queued_tokens=0,
    kv_used=0.2,
    kv_tokens=10_000,
    ttft=0.1,
    tpot=0.01,
    num_ready_replicas=2,
)


@pytest.mark.parametrize(
    ("load", "size", "replicas"),
    [
        ({}, 2, 1),
        ({"num_sequences": 330}, 2, 5),
        ({"num_queued_tokens": 3500}, 2, 4),
        ({"kv_used": 1.9}, 2, 3),
        ({"ttft": 2.5}, 2, 3),
        ({"tpot": 9}, 2, 4),
        ({"tpot": 9}, 3, 3),  # the third is still starting
        ({"tpot": 9, "num_calls": 1}, 2, 1),
    ],
    ids=str,
)
def test_each_measure_of_load_calls_for_replicas(load, size, replicas):
    assert math.ceil(estimate_replicas(replace(CALM, **load), TARGETS, size, 99).minimum) == replicas


def sizes(needed, seconds, size=0, delay=20):
    """Each size that the fleet has, in turn. `needed` is of the time and the size."""
    scaler = Autoscaler(0)
    seen = [size]
    for tick in range(seconds * 2):
        least = needed(tick / 2, seen[-1])
        wanted = least if isinstance(least, ReplicaEstimate) else ReplicaEstimate(least, least / SCALE_DOWN_UTILIZATION)
        if (new := scaler.decide(seen[-1], wanted, delay, tick / 2)) != seen[-1]:
            seen.append(new)
    return seen


def test_a_burst_wakes_the_fleet_and_it_sleeps_after_the_delay():
    def burst(now, size):
        return 2.5 if 5 <= now < 15 else 0

    assert sizes(burst, 34) == [0, 3] and sizes(burst, 36) == [0, 3, 0]


@pytest.mark.parametrize(("calls", "tpot", "last"), [(6, 0.075, 3), (1, 0.09, 1), (50, 0.02, 1)])
def test_a_fleet_that_meets_its_latency_shrinks_as_far_as_is_sure_to_meet_it(calls, tpot, last):
    def needed(now, size):
        return estimate_replicas(
            replace(CALM, num_calls=calls, num_sequences=calls, tpot=tpot, num_ready_replicas=size), TARGETS, size, 99
        )

    assert sizes(needed, 500, size=8)[-1] == last


def test_a_spike_of_a_moment_adds_nothing():
    assert sizes(lambda now, size: 5 if now == 7 else 0.9, 60, size=1) == [1]


@pytest.mark.parametrize("period", [3, 15, 90, 400])
def test_load_that_hovers_at_a_boundary_does_not_flap(period):
    assert sizes(lambda now, size: 2 + 0.3 * math.sin(2 * math.pi * now / period), 1000, size=2) == [2, 3]


def test_a_fall_that_proves_wrong_is_tried_ever_more_rarely():
    """Two replicas look idle, and one is overrun."""
    changes = len(sizes(lambda now, size: 0.5 if size == 2 else 1.5, 1000, size=2)) - 1
    assert changes <= 2 * (3 + 1000 // (8 * 20))


# Rolling


def test_surplus_replicas_go_unready_first_and_then_least_loaded():
    fleet = [
        RolloutReplica("busy", "ready", "wanted", 9),
        RolloutReplica("idle", "ready", "wanted", 1),
        RolloutReplica("new", "starting", "wanted", 0),
    ]
    assert plan_rollout(1, fleet) == RolloutActions(0, ["new", "idle"])


@pytest.mark.parametrize(("homes", "emptied"), [("aabbc", "c"), ("aab", "a"), ("ab", "b")])
def test_shrinking_empties_a_node_but_keeps_two_while_it_can(homes, emptied):
    fleet = [RolloutReplica(f"{node}{i}", "ready", "wanted", -i, frozenset(node)) for i, node in enumerate(homes)]
    assert [name[0] for name in plan_rollout(len(homes) - 1, fleet).to_stop] == [emptied]


def test_an_unwelcome_replica_stays_while_there_is_no_room_for_another():
    assert plan_rollout(
        1, [RolloutReplica("a", "ready", "unwelcome", 0), RolloutReplica("b", "crowded", "wanted", 0)]
    ) == RolloutActions(0, [])


@given(size=st.integers(1, 6), spare=st.integers(0, 3), dice=st.integers().map(random.Random))
def test_a_rolling_change_ends_and_is_never_more_than_one_replica_short(size, spare, dice):
    fleet = {f"old{i}": RolloutReplica(f"old{i}", "ready", "outdated", i) for i in range(size)}
    for step in range(400):
        moves = plan_rollout(size, list(fleet.values()))
        fleet |= {name: fleet[name]._replace(phase="stopping") for name in moves.to_stop}
        fleet |= {
            f"{step}.{i}": RolloutReplica(f"{step}.{i}", "crowded", "wanted", 0) for i in range(moves.num_to_start)
        }
        phases = Counter(entry.phase for entry in fleet.values())
        assert phases["ready"] >= size - (not spare) and len(fleet) - phases["stopping"] <= size + 1
        entry = dice.choice(list(fleet.values()))
        if entry.phase == "stopping":
            del fleet[entry.id]
        elif entry.phase == "starting":
            fleet[entry.id] = entry._replace(phase="ready")
        for entry in fleet.values():  # what has room gets it at once
            if entry.phase == "crowded" and sum(e.phase != "crowded" for e in fleet.values()) < size + spare:
                fleet[entry.id] = entry._replace(phase="starting")
        if [(entry.phase, entry.standing) for entry in fleet.values()] == [("ready", "wanted")] * size:
            return
    pytest.fail("it never ended")


# Health


def test_restarts_back_off_up_to_a_minute():
    assert [health.restart_backoff_seconds(failures) for failures in (0, 1, 2, 3, 5, 10_000)] == [0, 0, 1, 2, 8, 60]


@pytest.mark.parametrize(
    ("other", "lags"),
    [
        ({"work": StepCounters(20, 160, 400, 8)}, True),
        ({"work": StepCounters(20, 1600, 400, 8)}, False),  # more tokens
        ({"work": StepCounters(20, 160, 4000, 8)}, False),  # longer contexts
        ({"work": StepCounters(2, 16, 40, 8)}, False),  # too little to go by
        ({"work": StepCounters(20, 160, 400, 8), "comparison_group": "other settings"}, False),
        ({"work": StepCounters(20, 160, 400, 8), "nodes": frozenset("a")}, False),
    ],
)
def test_only_a_replica_that_is_slow_at_like_work_lags(other, lags):
    usual = health.ReplicaSpeed("usual", "kind", frozenset("a"), StepCounters(100, 800, 2000, 8))
    assert (
        health.find_stragglers([usual, usual._replace(**{"replica_id": "slow", "nodes": frozenset("b")} | other)])
        == ["slow"] * lags
    )


def test_many_replicas_go_by_whole_nodes_and_those_that_are_not_ready_first():
    replicas = [RolloutReplica(f"{n}", "ready", "wanted", n % 7, frozenset([f"node{n // 8}"])) for n in range(403)]
    replicas += [RolloutReplica("new", "starting", "wanted", 0)]
    for size in (300, 40, 2):
        stopped = set(plan_rollout(size, replicas).to_stop)
        nodes = {node for replica in replicas if replica.id not in stopped for node in replica.nodes}
        assert len(stopped) == 404 - size and "new" in stopped and len(nodes) == max(2, math.ceil(size / 8))


def test_a_slow_node_is_found_among_many():
    paces = [
        health.ReplicaSpeed(str(n), "kind", frozenset([n // 8]), StepCounters(20, 160, 400, 8 if n < 8 else 1))
        for n in range(400)
    ]
    assert health.find_stragglers(paces) == list(map(str, range(8)))
