"""Windows and recurrent states: what a sequence holds of them, and where another can resume."""

import random
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shoal.engine.cache import hybrid
from shoal.engine.cache.sizing import KVCacheSpec
from shoal.engine.request import Request, SamplingParams
from shoal.kernels.reference.backend import ReferenceBackend
from tests.support.harness.engines import new_engine, output_bits, run_requests, smallest_engine

TEXT = random.Random(0).choices(range(256), k=900)
ROOMY = {"kv_cache_memory_bytes": 16 << 20, "max_num_batched_tokens": 64}


@pytest.fixture(scope="module", params=["gemma3_text", "mistral", "qwen3_5_text"])
def folder(request, seeded):
    return seeded(request.param)[0]


def ask(prompt, tokens=1, name="r", **fields):
    return Request(name, prompt, SamplingParams(tokens, seed=1, logprobs=1), **fields)


def cached(engine, *args, **fields):
    return run_requests(engine, ask(*args, **fields))["r"][0].prefill.cached_tokens


def test_what_a_sequence_holds_is_flat_at_twenty_times_the_window(folder):
    engine, held = new_engine(folder, **ROOMY), []
    engine.add_request(ask(TEXT[:450], 450))
    while engine.has_work:
        engine.step()
        held.append(engine.cache.hybrid.num_pages - engine.cache.hybrid.num_free_pages)
    assert max(held) == max(held[:30]) == (3 if engine.model_config.spec.recurrent else 5)


def test_a_whole_context_runs_in_a_hybrid_cache_that_is_a_fraction_of_it(folder):
    small, request = smallest_engine(folder, max_num_batched_tokens=64), ask(TEXT, None)
    assert small.cache.hybrid.num_pages == 9
    outputs = run_requests(small, request)["r"]
    assert len(outputs) == 124 and output_bits(outputs) == output_bits(
        run_requests(new_engine(folder, **ROOMY), request)["r"]
    )


def test_checkpoints_outlast_a_long_prompt_that_passes_through_the_hybrid_cache(folder, monkeypatch):
    engine = new_engine(folder, **ROOMY)
    engine.runner.kv_memory.num_hybrid_pages = 32
    engine.reset()
    cached(engine, TEXT[::2] * 2)  # so that no page is blank
    reply = [output.token for output in run_requests(engine, ask(TEXT[:200], 100))["r"]]
    assert cached(engine, TEXT[::-1]) == 0
    assert cached(engine, TEXT[:200]) == 192  # the same prompt
    assert cached(engine, TEXT[:200] + reply + [1]) == 288  # the next turn
    assert cached(engine, TEXT[:130] + [1] * 50) < 128  # it is the first to leave the others there
    assert cached(engine, TEXT[:130] + [2] * 50) == 128
    monkeypatch.setattr(hybrid, "CHECKPOINT_INTERVAL_TOKENS", 320)
    assert cached(engine, TEXT[1:]) == cached(engine, TEXT[2:400]) == 0
    assert cached(engine, TEXT[1:700]) == 640


def test_requests_that_arrive_together_compute_a_common_prefix_at_most_twice(folder):
    engine = new_engine(folder, kv_cache_memory_bytes=16 << 20)
    choices = [ask(TEXT[:100], 5, f"choice {n}", choice=n) for n in range(3)]
    forks = [ask(TEXT[:64] + [n] * 9, 5, f"fork {n}") for n in range(3)]
    outputs = run_requests(engine, *choices, *forks)
    first_fork = 0 if engine.model_config.spec.recurrent else 64
    assert [outputs[one.id][0].prefill.cached_tokens for one in choices + forks] == [0, 96, 96, first_fork, 64, 64]
    for one in choices + forks:
        assert output_bits(outputs[one.id]) == output_bits(
            run_requests(engine, replace(one, cache_salt=one.id))[one.id]
        )


def test_a_sessions_end_outlasts_other_requests_checkpoints(folder):
    engine = new_engine(folder, **ROOMY)
    engine.runner.kv_memory.num_hybrid_pages = 12
    engine.reset()
    cached(engine, TEXT[:100], session="s"), cached(engine, TEXT[1:101])
    for first in range(2, 16):
        cached(engine, TEXT[first : first + 100])
    assert (cached(engine, TEXT[:120]), cached(engine, TEXT[1:121])) == (96, 0)


def test_a_plug_in_that_plans_its_own_batches_keeps_every_page(seeded):
    class Planning(ReferenceBackend):
        def prepare(self, host, batch, static):
            self.planned = batch

        def attention(self, queries, heads, cache, batch):
            return super().attention(queries, heads, cache, self.planned)

    folder, request = seeded("gemma3_text")[0], ask(TEXT[:100], 5)
    planning, plain = (new_engine(folder, kind(torch.float32), **ROOMY) for kind in (Planning, ReferenceBackend))
    assert plain.cache.hybrid and not planning.cache.hybrid
    assert output_bits(run_requests(planning, request)["r"]) == output_bits(run_requests(plain, request)["r"])


@given(*[st.integers(0, 5000)] * 3, *[st.integers(1, 5000)] * 3, st.integers(0, 10**8))
def test_any_budget_that_holds_one_context_is_divided_so_that_it_fits(
    main, other, window, context, max_seqs, rows, more
):
    spec = KVCacheSpec(16, main, other, window, not window, context, max_seqs, rows)
    hybrid_pages = spec.num_hybrid_pages(budget := spec.min_bytes + more)
    pages = spec.num_pages(budget, hybrid_pages)
    assert pages * main + hybrid_pages * other <= budget
    assert pages * 16 >= context and hybrid_pages >= spec._min_hybrid_pages
