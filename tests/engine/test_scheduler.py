"""The scheduler and the prefix cache by themselves: they hold no tensors, so no model is needed."""

import itertools

import pytest

from shoal.engine.cache.manager import KVCacheManager
from shoal.engine.request import Request, SamplingParams
from shoal.engine.scheduler import STARVATION_STEPS, Scheduler
from shoal.engine.sequence import Sequence


class SchedulerHarness:
    def __init__(self, pages=100, max_seqs=8, max_tokens=64, stages=1):
        self.scheduler = Scheduler(KVCacheManager(pages, 4, b"model"), max_seqs, max_tokens, stages)
        self.finished, self.stored = [], 0

    def add(self, name, prompt, tokens=1, **fields):
        seq = Sequence(Request(name, list(prompt), SamplingParams(max_tokens=tokens), **fields), max_model_len=1000)
        self.scheduler.add(seq)
        return seq

    def step(self):
        step = self.scheduler.schedule()
        self.stored += sum(slot >= 0 for slot in step.batch.slots)
        for row, seq in enumerate(step.sampling_seqs):
            seq.expect_token(row)
            if seq.accept_token(0, None).finish_reason:
                self.scheduler.remove(seq)
                self.finished.append(seq.request.id)
        return step

    def finish(self):
        while self.scheduler.sequences:
            self.step()


def test_a_long_prompt_is_chunked_around_running_sequences():
    harness = SchedulerHarness(max_tokens=10)
    running = harness.add("running", [1], tokens=9)
    harness.step()
    long = harness.add("long", range(100, 120))
    steps = [harness.step() for _ in range(3)]
    assert [len(step.batch.tokens) for step in steps] == [10, 10, 3]
    assert [set(step.sampling_seqs) for step in steps] == [{running}, {running}, {running, long}]


@pytest.mark.parametrize("max_tokens", [7, 1000])
def test_requests_that_arrive_together_compute_their_common_prefix_once(max_tokens):
    harness = SchedulerHarness(max_tokens=max_tokens)
    for i in range(5):
        harness.add(str(i), [*range(40), 100 + i])
    harness.finish()
    assert harness.stored == 40 + 5


def test_a_prompt_that_is_cached_whole_runs_one_token_and_writes_nothing():
    harness = SchedulerHarness()
    harness.add("first", range(40))
    harness.finish()
    harness.add("again", range(40))
    batch = harness.step().batch
    assert (list(batch.positions), list(batch.slots)) == ([39], [-1])


def test_a_page_is_a_hit_only_after_the_same_tokens_and_under_the_same_salt():
    harness = SchedulerHarness()
    harness.add("first", [1] * 4 + [2] * 4 + [9])
    salted = harness.add("salted", [1] * 4 + [2] * 4 + [9], cache_salt="x")
    shifted = harness.add("shifted", [3] * 4 + [2] * 4 + [9])
    forked = harness.add("forked", [1] * 4 + [3] * 4 + [9])
    harness.finish()
    assert [seq.num_executed_tokens for seq in (salted, shifted, forked)] == [9, 9, 5]


def test_eviction_takes_the_least_recently_used_prompt_from_its_end():
    harness = SchedulerHarness(pages=8)
    for name, prompt in [("a", [1] * 16), ("b", [2] * 16), ("a again", [1] * 16), ("c", [3] * 8)]:
        harness.add(name, prompt)
        harness.finish()
    a, b = harness.add("a", [1] * 16), harness.add("b", [2] * 16)
    harness.finish()
    assert (a.num_executed_tokens, b.num_executed_tokens) == (1, 8)


def test_lower_priority_numbers_go_first_and_equals_go_in_order_of_arrival():
    harness = SchedulerHarness(max_seqs=1)
    for name, priority in [("late", 5), ("second", 0), ("third", 0), ("first", -1)]:
        harness.add(name, [1], tokens=3, priority=priority)
    harness.finish()
    assert harness.finished == ["first", "second", "third", "late"]


def test_the_last_in_priority_is_preempted():
    harness = SchedulerHarness(pages=12)
    seqs = [harness.add(str(i), [i] * 8, tokens=20, priority=priority) for i, priority in enumerate([0, 1, 0])]
    while not harness.scheduler.num_preemptions:
        harness.step()
    assert [bool(seq.kv.pages) for seq in seqs] == [True, False, True]
    harness.finish()
    assert harness.finished == ["0", "2", "1"]


def test_nobody_is_preempted_for_a_newcomer_that_would_still_not_fit():
    harness = SchedulerHarness(pages=100, max_seqs=16, max_tokens=1000)
    harness.add("big", range(260), tokens=10)
    for i in range(8):
        harness.add(str(i), [i] * 4, tokens=9, priority=1)
    harness.step()
    harness.add("newcomer", range(1000, 1200))
    harness.add("small", [99], priority=1)
    assert [len(harness.step().sampling_seqs) for _ in range(5)] == [9] * 5
    harness.finish()
    assert harness.scheduler.num_preemptions == 0 and set(harness.finished[-2:]) == {"newcomer", "small"}


@pytest.mark.parametrize("limits", [{"max_seqs": 2}, {"max_tokens": 3}, {"pages": 12}], ids=str)
def test_a_flood_of_urgent_requests_starves_nobody(limits):
    harness, names = SchedulerHarness(**limits), itertools.count(1000)
    harness.add("humble", range(40), tokens=5, priority=10**9)
    for _ in range(STARVATION_STEPS + 30):
        while len(harness.scheduler.sequences) < 10:
            harness.add(str(name := next(names)), [name] * 6, tokens=3)
        harness.step()
    assert harness.finished.index("humble") > 20


def test_a_pipeline_gets_a_step_for_each_stage_and_no_sequence_is_in_two():
    harness = SchedulerHarness(stages=3)
    seqs = [harness.add(str(i), [i], tokens=9) for i in range(6)]
    harness.step()
    in_flight = []
    while step := harness.scheduler.schedule():
        in_flight.append(step.sampling_seqs)
        for seq in step.sampling_seqs:
            seq.expect_token(None)
    assert in_flight == [seqs[:2], seqs[2:4], seqs[4:]]
    seqs[0].accept_token(0, None)
    assert harness.scheduler.schedule().sampling_seqs == seqs[:1]
