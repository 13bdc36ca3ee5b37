"""Weights in host memory. The device is plain torch, with copies as early and as late as a GPU could make them."""

import pytest

from shoal.configs.errors import StartupError
from shoal.engine.request import Request, SamplingParams
from shoal.models import offload
from tests.support.fakes.fake_accelerator import FakeAccelerator
from tests.support.harness.engines import new_engine, output_bits, run_requests

SETTINGS = {"max_num_seqs": 4, "max_model_len": 64, "kv_cache_memory_bytes": 1 << 19}
REQUESTS = [Request(str(i), [i + 1] * (3 + 9 * i), SamplingParams(max_tokens=4, logprobs=1)) for i in range(3)]


def results(engine, requests=REQUESTS):
    return {name: output_bits(outputs) for name, outputs in run_requests(engine, *requests).items()}


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize(("family", "share"), [("qwen2", 0.3), ("qwen3_moe", 0.3), ("dots1", 0.55)])
def test_a_model_larger_than_its_device_gives_the_same_bits(seeded, family, share, late):
    folder, _ = seeded(family, num_hidden_layers=7)
    whole = new_engine(folder, FakeAccelerator(), **SETTINGS)
    size = whole.runner.model.weight_bytes()

    class Small(FakeAccelerator):
        def free_memory(self):
            return int(size * (1 - share))

    with pytest.raises(StartupError, match="--cpu-offload-gb"):
        new_engine(folder, Small(), **SETTINGS)
    engine = new_engine(folder, Small(late=late), cpu_offload_gb=size * share / 2**30, **SETTINGS)
    assert engine.runner.model.weight_bytes() <= size * (1 - share)
    assert results(engine) == results(whole)


def test_the_experts_that_are_needed_come_to_stay_on_the_device(seeded, monkeypatch):
    monkeypatch.setattr(offload, "RERANK_STEPS", 4)
    folder, _ = seeded("qwen3_moe")
    backend = FakeAccelerator()
    engine = new_engine(folder, backend, cpu_offload_gb=5e-4, **SETTINGS)
    request = Request("r", [7], SamplingParams(max_tokens=1, logprobs=1))
    expected = results(new_engine(folder, FakeAccelerator(), **SETTINGS), [request])
    fetches = []
    for _ in range(40):
        backend.fetched = 0
        assert results(engine, [request]) == expected
        fetches.append(backend.fetched)
    assert 0 < fetches[0] <= 2 * 3 and fetches[-1] == 0  # two sparse layers, with three choices in each
