"""Every family, on a seeded checkpoint: against transformers, and then through all that a fleet does to a request.

Each generating family, and two on the transformers backend, must match float32 transformers past its window and across
chunks, on one rank and on two. It must keep its bits after a prefix hit, preemption, a KV store and a failover, and
have a fresh start's bits after a weight update.
"""

import random
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from shoal.engine.request import Request, SamplingParams
from shoal.models.families import ENCODERS, FAMILIES
from shoal.models.families.vision import VISION_FAMILIES
from shoal.ops.seeded.shapes import VARIANT_FAMILIES
from tests.support.harness.engines import PaddedCpuBackend, new_engine, output_bits, run_requests, smallest_engine
from tests.support.harness.local_fleet import LocalFleet, async_test, finish_streams, start_streams
from tests.support.harness.rank_processes import RankProcesses
from tests.support.harness.weight_updates import SMALL_SETTINGS, WeightUpdateHarness, sample_output
from tests.support.models.checkpoints import TINY_VOCAB, assert_logprobs_match, tiny_checkpoint
from tests.support.models.images import (
    IMAGE_TOKEN,
    VISION_SHAPES,
    VISION_VOCAB_SIZE,
    bind_images,
    image_request,
    noise_image,
    vision_checkpoint,
)

# Several times the windows, which are 45, and past attention's first split.
PROBE = Request("r", random.Random(0).choices(range(256), k=300), SamplingParams(30, seed=1, logprobs=1))
PICTURES = [noise_image(130, 40), noise_image(20, 70, seed=1)]
TRANSFORMERS_FAMILIES = ["cohere2", "olmoe"]  # with windows, and with experts
EVERY = [*FAMILIES, *VARIANT_FAMILIES, *VISION_FAMILIES, *TRANSFORMERS_FAMILIES]
QUICKLY_SPLIT = ["phi3", "gpt_oss", "deepseek_v32", "qwen3_next", "falcon_h1", "qwen3_vl", "olmoe"]  # one of each kind
CHUNKED = {"max_num_batched_tokens": 70, "max_num_seqs": 4, "max_model_len": 336}


def pushed(folder, family):
    """On the transformers backend, experts must come under the checkpoint's names."""
    model = (vision_checkpoint if family in VISION_FAMILIES else tiny_checkpoint)(folder, family, seed=1)
    return load_file(folder / "model.safetensors") if family == "olmoe" else model


@pytest.fixture(scope="module", params=EVERY)
def family(request, seeded):
    folder, oracle = seeded(request.param)
    probe = PROBE
    vocab_size = TINY_VOCAB
    if request.param in VISION_FAMILIES:
        shown = PICTURES[: VISION_SHAPES[request.param].num_probe_images]
        chat = image_request(folder, "a", *shown)
        oracle = bind_images(oracle, shown)
        vocab_size = VISION_VOCAB_SIZE
        prompt = (chat.prompt + PROBE.prompt)[:300]
        sampling = replace(PROBE.sampling, logit_bias={IMAGE_TOKEN: -100})
        probe = replace(PROBE, prompt=prompt, sampling=sampling, images=chat.images)
    alone = output_bits(run_requests(new_engine(folder, kv_cache_memory_bytes=8 << 20), probe)["r"])
    requests = {"probe": probe, "scored": replace(probe, sampling=replace(probe.sampling, prompt_logprobs=0))}
    return SimpleNamespace(
        name=request.param, folder=folder, oracle=oracle, vocab_size=vocab_size, alone=alone, **requests
    )


def test_matches_transformers_in_chunks_and_keeps_its_bits_after_a_hit(family):
    engine = new_engine(family.folder, **CHUNKED)
    cold, warm = (run_requests(engine, request)["r"] for request in (family.scored, family.probe))
    assert_logprobs_match(family.oracle, family.probe.prompt, cold, family.vocab_size)
    assert warm[0].prefill.cached_tokens == 288
    assert output_bits(cold) == output_bits(warm) == family.alone


def test_in_a_crowd_with_steps_padded_and_overlapped(family):
    crowd = [replace(PROBE, id=str(length), prompt=[9] * length) for length in (1, 17, 90)]
    engine = new_engine(family.folder, PaddedCpuBackend(torch.float32), **CHUNKED)
    assert output_bits(run_requests(engine, *crowd, family.probe)["r"]) == family.alone


def test_a_latent_cache_holds_nothing_else(seeded):
    page_bytes = 3 * 16 * 4 * (64 + 16)
    assert new_engine(seeded("deepseek_v3")[0], **CHUNKED, kv_cache_memory_bytes=22 * page_bytes).stats().kv_pages == 22


def test_preemption(family):
    engine = smallest_engine(family.folder, **CHUNKED)
    engine.add_request(family.probe)
    early = [output for _ in range(12) for output in engine.step()]
    late = run_requests(engine, Request("bully", [7] * 330, SamplingParams(max_tokens=2), priority=-1))["r"]
    assert early and engine.stats().preemptions == 1
    assert output_bits(early + late) == family.alone


@async_test
async def test_a_store_and_a_failover(family, tmp_path, patience):
    async with LocalFleet(family.folder, kv_store=f"file://{tmp_path}?timeout=20", **CHUNKED) as site:
        await site.add("first")
        await site.ask(family.probe)
        await site.retire("first")
        doomed = await site.add("second")
        assert await site.ask(family.probe) == (family.alone, 288)
        await site.add("third")
        streams = await start_streams(site, [family.probe])
        doomed.stop()
        assert await finish_streams(site, streams) == [family.alone]
        assert site.gateway.count("shoal_requests_moved_total", how="recomputed") == 1


@async_test
async def test_a_weight_update(family, tmp_path):
    async with WeightUpdateHarness(family.folder, tmp_path) as bench:
        before = bench.answer()
        await bench.push(pushed(tmp_path / "new", family.name))
        assert before != bench.answer() == sample_output(new_engine(tmp_path / "new", **SMALL_SETTINGS))


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=[pytest.mark.long] * (name not in QUICKLY_SPLIT)) for name in EVERY],
    indirect=True,
)
def test_two_ranks(family):
    with RankProcesses(family.folder, tensor_parallel_size=2, **CHUNKED) as ranks:
        assert_logprobs_match(family.oracle, family.probe.prompt, ranks.run(family.scored)["r"], family.vocab_size)


def test_the_manual_lists_just_these():
    table = (Path(__file__).parents[3] / "docs/models.md").read_text().split("\n\n")[1]
    listed = [name for row in table.splitlines()[2:] for name in re.findall("`(.+?)`", row.split("|")[1])]
    assert sorted(listed) == sorted(FAMILIES | ENCODERS | VISION_FAMILIES)
