"""A seeded request's tokens and logprobs depend on the request alone. Checked on the real model."""

import random
from dataclasses import replace

import pytest
import torch

from shoal.engine.request import Request, SamplingParams
from shoal.kernels.cpu.native import supported_isas
from tests.support.harness.engines import PaddedCpuBackend, new_engine, output_bits, run_requests, smallest_engine
from tests.support.marks import long
from tests.support.models.checkpoints import PROSE

SAMPLING = SamplingParams(
    max_tokens=40,
    temperature=0.9,
    top_k=200,
    top_p=0.95,
    seed=11,
    frequency_penalty=0.2,
    repetition_penalty=1.1,
    logprobs=3,
)


@pytest.fixture(scope="module")
def engine(real_folder):
    return new_engine(real_folder)


@pytest.fixture(scope="module")
def probe(engine):
    """Its output crosses the end of a page and of an attention split."""
    return Request("probe", engine.model_config.tokenizer.encode(PROSE).ids[:500], SAMPLING)


@pytest.fixture(scope="module")
def alone(engine, probe):
    outputs = run_requests(engine, replace(probe, cache_salt="alone"))["probe"]
    assert len({output.token for output in outputs}) > 20
    return output_bits(outputs)


def crowd(probe, count):
    """Others of all lengths, a third of which begin as the probe does."""
    rng = random.Random(0)
    for i in range(count):
        common = probe.prompt[: rng.choice([0, 0, 0, 0, 270, 500])]
        sampling = SamplingParams(max_tokens=rng.randint(1, 50), temperature=rng.choice([0, 1]), seed=i)
        yield replace(
            probe, id=f"other{i}", prompt=common + rng.choices(range(999), k=rng.randint(1, 40)), sampling=sampling
        )


def test_among_31_others(engine, probe, alone):
    requests = [replace(request, cache_salt="crowd") for request in crowd(probe, 31)]
    requests.insert(13, replace(probe, cache_salt="crowd"))
    assert output_bits(run_requests(engine, *requests)["probe"]) == alone


@pytest.mark.parametrize(("chunk", "threads"), [long(1, 2), (7, 1), (100, 3), (2048, 5)])
def test_under_any_chunk_size_and_thread_count(real_folder, probe, alone, chunk, threads):
    engine = new_engine(real_folder, max_num_batched_tokens=chunk, cpu_threads=threads)
    assert output_bits(run_requests(engine, probe)["probe"]) == alone


def test_overlapped_on_padded_static_buffers(real_folder, probe, alone):
    engine = new_engine(real_folder, PaddedCpuBackend(torch.bfloat16), max_num_seqs=20)
    assert output_bits(run_requests(engine, *crowd(probe, 19), probe)["probe"]) == alone
    assert {8, 16, 20} <= engine.backend.replayed.keys()


def test_when_the_threads_change_under_it(real_folder, probe, alone):
    engine, outputs = new_engine(real_folder), []
    engine.add_request(probe)
    while engine.has_work:
        engine.backend.assign_host_cores(0, 1 + len(outputs) % 2)
        outputs += engine.step()
    assert output_bits(outputs) == alone


def test_with_and_without_a_cache_hit(engine, probe, alone):
    cold, warm = (run_requests(engine, replace(probe, cache_salt="twice"))["probe"] for _ in range(2))
    assert (cold[0].prefill.cached_tokens, warm[0].prefill.cached_tokens) == (0, 496)
    assert output_bits(cold) == output_bits(warm) == alone


def test_after_preemption(real_folder, probe, alone):
    engine = smallest_engine(real_folder, times=1.03, max_model_len=560)
    engine.add_request(probe)
    early = [output for _ in range(20) for output in engine.step()]
    bully = Request("bully", list(range(550)), SamplingParams(max_tokens=2), priority=-1)
    late = run_requests(engine, bully)["probe"]
    assert engine.stats().preemptions == 1
    assert output_bits(early + late) == alone


@pytest.mark.parametrize("made", [1, 12, 39])
def test_resumed_from_its_own_partial_output(engine, probe, alone, made):
    resumed = replace(probe, output=[token for token, _, _ in alone[:made]], cache_salt=f"resumed{made}")
    assert output_bits(run_requests(engine, resumed)["probe"]) == alone[made:]


@pytest.mark.parametrize("isa", supported_isas())
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_on_every_instruction_path(tiny_folder, isa, dtype):
    probe = Request("probe", random.Random(1).choices(range(256), k=500), replace(SAMPLING, prompt_logprobs=2))
    others = [replace(other, prompt=[token % 256 for token in other.prompt]) for other in crowd(probe, 31)]
    quiet = new_engine(tiny_folder, cpu_isa=isa, dtype=dtype, cpu_threads=1)
    busy = new_engine(tiny_folder, cpu_isa=isa, dtype=dtype, cpu_threads=4, max_num_batched_tokens=61)
    expected, actual = run_requests(quiet, probe)["probe"], run_requests(busy, *others[:9], probe, *others[9:])["probe"]
    assert output_bits(actual) == output_bits(expected)
    assert actual[0].prefill.prompt_logprobs == expected[0].prefill.prompt_logprobs
