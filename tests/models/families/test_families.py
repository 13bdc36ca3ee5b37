"""Every family, on a seeded checkpoint: against transformers, and then through all that a fleet does to a request.

Each generating family, and two on the transformers backend, must match float32 transformers past its window and across
chunks, on one rank and on two. It must keep its bits after a prefix hit, preemption, a KV store and a failover, and
have a fresh start's bits after a weight update.
"""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from shoal.models.families import ENCODERS, FAMILIES
from shoal.models.families.vision import VISION_FAMILIES
from shoal.ops.seeded.shapes import VARIANT_FAMILIES
from tests.support.harness.engines import PaddedCpuBackend, new_engine, output_bits, run_requests
from tests.support.harness.local_fleet import async_test
from tests.support.harness.rank_processes import RankProcesses
from tests.support.harness.weight_updates import SMALL_SETTINGS
from tests.support.models.checkpoints import assert_logprobs_match
from tests.support.models.family_checks import (
    CHUNKED,
    PROBE,
    any_checkpoint,
    check_a_store_and_a_failover,
    check_a_weight_update,
    check_chunks_and_a_prefix_hit,
    check_preemption,
    probe_model,
)
from tests.support.models.images import VISION_VOCAB_SIZE, bind_images

TRANSFORMERS_FAMILIES = ["cohere2", "olmoe"]  # with windows, and with experts
EVERY = [*FAMILIES, *VARIANT_FAMILIES, *VISION_FAMILIES, *TRANSFORMERS_FAMILIES]
QUICKLY_SPLIT = ["phi3", "gpt_oss", "deepseek_v32", "qwen3_next", "falcon_h1", "qwen3_vl", "olmoe"]  # one of each kind


def pushed(folder, family):
    """On the transformers backend, experts must come under the checkpoint's names."""
    model = any_checkpoint(folder, family, seed=1)
    return load_file(folder / "model.safetensors") if family == "olmoe" else model


@pytest.fixture(scope="module", params=EVERY)
def family(request, seeded):
    return probe_model(request.param, seeded(request.param)[0])


def assert_matches_transformers(family, oracle, outputs):
    if family.pictures:
        assert_logprobs_match(bind_images(oracle, family.pictures), family.probe.prompt, outputs, VISION_VOCAB_SIZE)
    else:
        assert_logprobs_match(oracle, family.probe.prompt, outputs)


def test_matches_transformers_in_chunks_and_keeps_its_bits_after_a_hit(family, seeded):
    outputs = check_chunks_and_a_prefix_hit(family, new_engine(family.folder, **CHUNKED))
    assert_matches_transformers(family, seeded(family.name)[1], outputs)


def test_in_a_crowd_with_steps_padded_and_overlapped(family):
    crowd = [replace(PROBE, id=str(length), prompt=[9] * length) for length in (1, 17, 90)]
    engine = new_engine(family.folder, PaddedCpuBackend(torch.float32), **CHUNKED)
    assert output_bits(run_requests(engine, *crowd, family.probe)["r"]) == family.alone


def test_a_latent_cache_holds_nothing_else(seeded):
    page_bytes = 3 * 16 * 4 * (64 + 16)
    assert new_engine(seeded("deepseek_v3")[0], **CHUNKED, kv_cache_memory_bytes=22 * page_bytes).stats().kv_pages == 22


def test_preemption(family):
    check_preemption(family)


@async_test
async def test_a_store_and_a_failover(family, tmp_path, patience):
    await check_a_store_and_a_failover(family, tmp_path)


@async_test
async def test_a_weight_update(family, tmp_path):
    new = tmp_path / "new"
    await check_a_weight_update(family, tmp_path, pushed(new, family.name), lambda _: new_engine(new, **SMALL_SETTINGS))


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=[pytest.mark.long] * (name not in QUICKLY_SPLIT)) for name in EVERY],
    indirect=True,
)
def test_two_ranks(family, seeded):
    with RankProcesses(family.folder, tensor_parallel_size=2, **CHUNKED) as ranks:
        assert_matches_transformers(family, seeded(family.name)[1], ranks.run(family.scored)["r"])


def test_the_manual_lists_just_these():
    table = (Path(__file__).parents[3] / "docs/models.md").read_text().split("\n\n")[1]
    listed = [name for row in table.splitlines()[2:] for name in re.findall("`(.+?)`", row.split("|")[1])]
    assert sorted(listed) == sorted(FAMILIES | ENCODERS | VISION_FAMILIES)
