"""Every family, on a seeded checkpoint: against transformers, and then through all that a fleet does to a request."""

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
from shoal.models.families.vision import SEEING
from tests.support.checkpoints import TINY_VOCAB, assert_scored_as, tiny_checkpoint
from tests.support.engines import PaddedCpu, bits, new_engine, run, smallest_engine
from tests.support.groups import Ranks
from tests.support.holders import SMALL, Bench, answer
from tests.support.lanes import Site, begin, end, scene
from tests.support.pictures import IMAGE_TOKEN, SEEING_VOCAB, asking, noise, seeing, seeing_checkpoint

# Several times the windows, which are 45, and past attention's first split.
PROBE = Request("r", random.Random(0).choices(range(256), k=300), SamplingParams(30, seed=1, logprobs=1))
PICTURES = [noise(130, 40), noise(20, 70, seed=1)]
HOSTED = ["cohere2", "olmoe"]  # with windows, and with experts
EVERY = [*FAMILIES, *SEEING, *HOSTED]
QUICKLY_SPLIT = ["phi3", "gpt_oss", "deepseek_v32", "qwen3_next", "falcon_h1", "qwen3_vl", "olmoe"]  # one of each kind
CHUNKED = {"max_num_batched_tokens": 70, "max_num_seqs": 4, "max_model_len": 336}


def pushed(folder, family):
    """A hosted model's experts must come under the checkpoint's names."""
    model = (seeing_checkpoint if family in SEEING else tiny_checkpoint)(folder, family, seed=1)
    return load_file(folder / "model.safetensors") if family == "olmoe" else model


@pytest.fixture(scope="module", params=EVERY)
def family(request, seeded):
    (folder, oracle), probe, vocab_size = seeded(request.param), PROBE, TINY_VOCAB
    if request.param in SEEING:
        shown = PICTURES[: 2 if "qwen" in request.param else 1]  # in a byte's tokens, SmolVLM's marks are long
        chat, oracle, vocab_size = asking(folder, "a", *shown), seeing(oracle, shown), SEEING_VOCAB
        prompt, sampling = (chat.prompt + PROBE.prompt)[:300], replace(PROBE.sampling, logit_bias={IMAGE_TOKEN: -100})
        probe = replace(PROBE, prompt=prompt, sampling=sampling, images=chat.images)
    alone = bits(run(new_engine(folder, kv_cache_memory_bytes=8 << 20), probe)["r"])
    requests = {"probe": probe, "scored": replace(probe, sampling=replace(probe.sampling, prompt_logprobs=0))}
    return SimpleNamespace(
        name=request.param, folder=folder, oracle=oracle, vocab_size=vocab_size, alone=alone, **requests
    )


def test_matches_transformers_in_chunks_and_keeps_its_bits_after_a_hit(family):
    engine = new_engine(family.folder, **CHUNKED)
    cold, warm = (run(engine, asked)["r"] for asked in (family.scored, family.probe))
    assert_scored_as(family.oracle, family.probe.prompt, cold, family.vocab_size)
    assert warm[0].start.cached_tokens == 288
    assert bits(cold) == bits(warm) == family.alone


def test_in_a_crowd_with_steps_padded_and_overlapped(family):
    crowd = [replace(PROBE, id=str(length), prompt=[9] * length) for length in (1, 17, 90)]
    engine = new_engine(family.folder, PaddedCpu(torch.float32), **CHUNKED)
    assert bits(run(engine, *crowd, family.probe)["r"]) == family.alone


def test_a_latent_cache_holds_nothing_else(seeded):
    page_bytes = 3 * 16 * 4 * (64 + 16)
    assert new_engine(seeded("deepseek_v3")[0], **CHUNKED, kv_cache_memory_bytes=22 * page_bytes).stats().kv_pages == 22


def test_preemption(family):
    engine = smallest_engine(family.folder, **CHUNKED)
    engine.add(family.probe)
    early = [output for _ in range(12) for output in engine.step()]
    late = run(engine, Request("bully", [7] * 330, SamplingParams(max_tokens=2), priority=-1))["r"]
    assert early and engine.stats().preemptions == 1
    assert bits(early + late) == family.alone


@scene
async def test_a_store_and_a_failover(family, tmp_path, patience):
    async with Site(family.folder, kv_store=f"file://{tmp_path}?timeout=20", **CHUNKED) as site:
        await site.add("first")
        await site.ask(family.probe)
        await site.retire("first")
        doomed = await site.add("second")
        assert await site.ask(family.probe) == (family.alone, 288)
        await site.add("third")
        streams = await begin(site, [family.probe])
        doomed.stop()
        assert await end(site, streams) == [family.alone]
        assert site.gateway.count("shoal_requests_moved_total", how="recomputed") == 1


@scene
async def test_a_weight_update(family, tmp_path):
    async with Bench(family.folder, tmp_path) as bench:
        before = bench.answer()
        await bench.push(pushed(tmp_path / "new", family.name))
        assert before != bench.answer() == answer(new_engine(tmp_path / "new", **SMALL))


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=[pytest.mark.long] * (name not in QUICKLY_SPLIT)) for name in EVERY],
    indirect=True,
)
def test_two_ranks(family):
    with Ranks(family.folder, tensor_parallel_size=2, **CHUNKED) as ranks:
        assert_scored_as(family.oracle, family.probe.prompt, ranks.run(family.scored)["r"], family.vocab_size)


def test_the_manual_lists_just_these():
    table = (Path(__file__).parents[2] / "docs/models.md").read_text().split("\n\n")[1]
    listed = [name for row in table.splitlines()[2:] for name in re.findall("`(.+?)`", row.split("|")[1])]
    assert sorted(listed) == sorted(FAMILIES | ENCODERS | SEEING)
