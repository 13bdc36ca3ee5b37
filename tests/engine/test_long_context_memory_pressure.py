"""Under the long-context methods too, a request's bits depend on nothing but itself."""

import random
from collections import defaultdict
from dataclasses import replace

import pytest
import torch

from shoal.configs.engine import EngineConfig
from shoal.engine.request import Request, SamplingParams
from tests.engine.test_memory_pressure import Informed, discard_samples
from tests.support.harness.engines import PaddedCpuBackend, new_engine, output_bits, run_requests, smallest_engine

CONTEXT, LEAST = 320, 112
SPARSE = {"sparse_min_tokens": LEAST, "sparse_budget": 0.45}
METHODS = {
    "gsa and blend": ("llama", SPARSE | {"sparse_attention": "gsa", "blend": True}),
    "kvstar, offloaded": ("llama", SPARSE | {"sparse_attention": "kvstar", "sparse_offload_bytes": 600_000}),
    "hash and blend, offloaded": (
        "llama",
        SPARSE | {"sparse_attention": "hash", "blend": True, "sparse_offload_bytes": 1_100_000},
    ),
    "rerope and blend": ("llama", {"rerope_window": 50, "blend": True, "kv_cache_dtype": "int8"}),
    "esa beside windows": ("gemma3_text", SPARSE | {"sparse_attention": "esa", "sparse_refresh": 5}),
    "gsa beside states": ("falcon_h1", SPARSE | {"sparse_attention": "gsa"}),
}
LOOPS = ["plain", "overlapped and padded", "drafting", "drafting, overlapped and padded"]


def random_request(rng, name, documents, config):
    prompt, spans = [1] * rng.choice([1, 16, 21]), []
    for document in rng.sample(documents, rng.randint(1, 3)):
        spans.append((len(prompt), len(prompt) + len(document)))
        prompt += document + [2] * rng.choice([1, 3])
    prompt += [3] * rng.choice([0, -len(prompt) % 16])
    sampling = SamplingParams(max_tokens=rng.choice([1, 20, 60]), temperature=rng.choice([0, 1]), logprobs=1)
    request = Request(name, prompt, sampling, priority=rng.randint(-1, 1), sparse_from=config.sparse_from(len(prompt)))
    blends = config.blend and rng.random() < 0.7
    return replace(request, documents=tuple(spans), recompute_ratio=rng.choice([0, 0.3])) if blends else request


@pytest.mark.parametrize(
    ("method", "loop"),
    [
        pytest.param(method, loop, marks=[pytest.mark.long] * (j != i % len(LOOPS)))
        for i, method in enumerate(METHODS)
        for j, loop in enumerate(LOOPS)
    ],
)
def test_outputs_equal_a_quiet_run_and_nothing_leaks(seeded, method, loop, seed=0):
    (family, settings), rng = METHODS[method], random.Random(f"{method}{loop}{seed}")
    folder, settings = seeded(family)[0], settings | {"max_model_len": CONTEXT}
    quiet = new_engine(folder, **settings | {"sparse_offload_bytes": None}, kv_cache_memory_bytes=16 << 20)
    drafting = {"speculative": "ngram", "speculative_length": "fixed", "num_speculative_tokens": 5}
    engine = smallest_engine(
        folder,
        PaddedCpuBackend(torch.float32) if "padded" in loop else None,
        async_scheduling="overlapped" in loop,
        times=1.8 if "offloaded" in method else 1 + rng.randint(0, 4) / 20,
        max_num_seqs=rng.choice([2, 5, 32]),
        max_num_batched_tokens=rng.choice([7, 33, 200]),
        **settings | (drafting if "drafting" in loop else {}),
    )
    discard_samples(engine, rng)
    documents = [rng.choices(range(256), k=length) for length in (9, 47, 70, 80)]
    requests = [random_request(rng, str(i), documents, EngineConfig(model="", **settings)) for i in range(24)]
    requests += [replace(own, id=f"twin of {own.id}") for own in requests[:6]]
    quietly = {own.id: run_requests(quiet, replace(own, cache_salt=own.id))[own.id] for own in requests}
    if "drafting" in loop:
        engine.speculator.drafter = Informed(quietly, rng)
    resumed = {own.id: rng.randrange(len(quietly[own.id])) * (rng.random() < 0.3) for own in requests}
    todo = [replace(own, output=[one.token for one in quietly[own.id][: resumed[own.id]]]) for own in requests]
    todo.sort(key=lambda own: own.prompt[-40:])  # so that twins come together
    aborted, outputs = set(), defaultdict(list)
    for _ in range(30_000):
        while todo and rng.random() < 0.3:
            engine.add_request(todo.pop())
        if rng.random() < 0.01 and (victim := rng.choice(requests).id) not in {own.id for own in todo}:
            engine.abort_request(victim)
            aborted.add(victim)
        if rng.random() < 0.02 and (resident := sorted(engine._scheduler.resident, key=lambda seq: seq.priority_key)):
            engine._scheduler._evict(rng.choice(resident))  # beside the preemptions that the small pool brings
        for output in engine.step():
            outputs[output.id].append(output)
        if not (todo or engine.has_work):
            break

    stats, cache = engine.stats(), engine.cache
    assert (stats.running, stats.waiting, stats.kv_usage) == (0, 0, 0)
    assert not (engine.model_config.long_context.blend and cache.active_blends)
    if engine.model_config.long_context.sparse_attention:
        assert len(cache._pools[0]._free_slots) == engine.runner.capacity.num_query_slots
    for name, actual in ((own.id, outputs[own.id]) for own in requests):
        expected = quietly[name][resumed[name] :]
        assert output_bits(actual) == output_bits(expected[: len(actual)] if name in aborted else expected)
