"""Random arrivals, aborts and priorities on a pool that barely holds one context."""

import functools
import random
from collections import defaultdict

import pytest
import torch

from shoal.engine.request import Request, SamplingParams
from shoal.engine.speculation.drafter import DraftToken
from tests.support.harness.engines import PaddedCpuBackend, new_engine, output_bits, run_requests, smallest_engine

CONTEXT = 160


@pytest.fixture(scope="module")
def quiet_engines(seeded):
    return functools.cache(
        lambda family: new_engine(seeded(family)[0], max_model_len=CONTEXT, kv_cache_memory_bytes=16 << 20)
    )


def trials(family, quick, seeds):
    return [pytest.param(family, seed, marks=[pytest.mark.long] * (seed >= quick)) for seed in range(seeds)]


def discard_samples(engine, rng):
    """As a grammar does whose mask is late."""
    sample = engine.runner._sample

    def spoiling(step, logits):
        for seq in step.sampling_seqs:
            seq.constraints.discard_sample = not (seq.has_token_in_flight or seq.draft.parent) and rng.random() < 0.05
        return sample(step, logits)

    engine.runner._sample = spoiling


class Informed:
    """A drafter that has seen the quiet run, and is wrong at times."""

    relative_cost = 0.0

    def __init__(self, outputs, rng):
        self._outputs, self._rng = outputs, rng

    def propose(self, tips):
        known = (self._outputs[tip.request.id][len(tip.tokens) - len(tip.request.prompt) :] for tip in tips)
        return [DraftToken((rest[0].token + (self._rng.random() < 0.2)) % 256, 3) if rest else None for rest in known]

    def invalidate_pages(self, pages):
        pass


def random_request(rng, name, stems):
    stem = rng.choice(stems)
    prompt = stem[: rng.choice([16, 32, 64, rng.randint(1, 100)])] + rng.choices(range(256), k=rng.choice([0, 0, 9]))
    sampling = SamplingParams(
        max_tokens=rng.choice([0, 1, 17, 40, None]),
        temperature=rng.choice([0, 1]),
        seed=rng.randrange(3),
        presence_penalty=rng.choice([0, 1]),
        frequency_penalty=rng.choice([0, -0.5]),
        repetition_penalty=rng.choice([1, 1.5]),
        min_tokens=rng.choice([0, 5]),
        stop_token_ids=frozenset(rng.sample(range(256), rng.choice([2, 2, 40]))),
        logprobs=1,
        prompt_logprobs=rng.choice([None, None, 1]),
    )
    return Request(name, prompt, sampling, priority=rng.randint(-1, 1), cache_salt=rng.choice(["", "", "other"]))


@pytest.mark.parametrize(
    ("family", "seed"), trials("llama", 1, 8) + trials("gemma3_text", 1, 4) + trials("falcon_h1", 1, 4)
)
@pytest.mark.parametrize(
    "loop", ["plain", "overlapped", "overlapped and padded", "eager", "drafting", "drafting, overlapped and padded"]
)
def test_outputs_equal_a_quiet_run_and_no_page_leaks(quiet_engines, family, loop, seed):
    quiet, rng = quiet_engines(family), random.Random(f"{loop}{seed}")
    engine = smallest_engine(
        quiet.model_config.folder,
        PaddedCpuBackend(torch.float32) if "padded" in loop else None,
        async_scheduling="overlapped" in loop,
        enforce_eager=loop == "eager",
        max_model_len=CONTEXT,
        times=1 + rng.randint(0, 4) / (40 if quiet.model_config.spec.recurrent else 10),
        max_num_seqs=rng.choice([2, 5, 32]),
        max_num_batched_tokens=rng.choice([5, 33, 200]),
        **{"speculative": "ngram", "speculative_length": "fixed", "num_speculative_tokens": 5}
        if "drafting" in loop
        else {},
    )
    discard_samples(engine, random.Random(seed))
    stems = [rng.choices(range(256), k=100) for _ in range(3)]
    requests = [random_request(rng, str(i), stems) for i in range(50)]
    alone = (Request(own.id, own.prompt, own.sampling, cache_salt=f"{seed}/{own.id}") for own in requests)
    quietly = {request.id: run_requests(quiet, request)[request.id] for request in alone}
    if "drafting" in loop:
        engine.speculator.drafter = Informed(quietly, rng)
    todo, aborted, outputs = list(requests), set(), defaultdict(list)
    for _ in range(20_000):
        while todo and rng.random() < 0.3:
            engine.add_request(todo.pop())
        if rng.random() < 0.03 and (victim := rng.choice(requests)) not in todo:
            engine.abort_request(victim.id)
            aborted.add(victim.id)
        for output in engine.step():
            assert output.id not in aborted
            outputs[output.id].append(output)
        if not (todo or engine.has_work):
            break

    stats = engine.stats()
    assert (stats.running, stats.waiting, stats.kv_usage) == (0, 0, 0)
    assert stats.preemptions > 0
    assert "drafting" not in loop or stats.drafts.num_draft_tokens > stats.drafts.num_accepted_tokens > 0
    assert "padded" not in loop or len(engine.backend.replayed) > 1
    for request in requests:
        expected, actual = quietly[request.id], outputs[request.id]
        assert output_bits(actual) == output_bits(expected[: len(actual)] if request.id in aborted else expected)
        if actual:
            assert actual[0].prefill.prompt_logprobs == expected[0].prefill.prompt_logprobs


def test_a_flush_in_the_middle_of_a_sessions_turn(tiny_folder):
    engine = smallest_engine(tiny_folder, max_model_len=128)
    engine.add_request(Request("turn", [1] * 70, SamplingParams(max_tokens=5), session="s")), engine.step()
    engine.cache.flush(engine.runner.model_hash), run_requests(engine)
    assert len(run_requests(engine, Request("r", [2] * 120, SamplingParams(max_tokens=5)))["r"]) == 5


def test_an_open_sessions_pages_are_evicted_last_and_never_starve_a_request(tiny_folder):
    engine = new_engine(tiny_folder, max_model_len=128, kv_cache_memory_bytes=8 * 24576)

    def cached(first, length=49, session=""):
        request = Request("a", [first] * length, SamplingParams(max_tokens=1), session=session)
        return run_requests(engine, request)["a"][0].prefill.cached_tokens

    def churn():
        for other in range(10, 15):
            cached(other)

    cached(1, session="s"), cached(2), churn()
    assert (cached(1, session="s"), cached(2)) == (48, 0)
    engine.cache.close_session("s"), churn()
    assert cached(1, session="s") == 0
    cached(3, session="t"), churn()  # together they would have over half of the pool
    assert (cached(3, session="t"), cached(1)) == (48, 0)
    assert cached(4, length=127) == 0 and engine.stats().kv_usage == 0
