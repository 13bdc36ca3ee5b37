"""What a fleet does to a request, as checks that a seeded checkpoint keeps its bits. The family suites share them."""

import random
from dataclasses import dataclass, replace
from pathlib import Path

from shoal.engine.request import Request, SamplingParams
from tests.support.harness.engines import new_engine, output_bits, run_requests, smallest_engine
from tests.support.harness.local_fleet import LocalFleet, finish_streams, start_streams
from tests.support.harness.weight_updates import WeightUpdateHarness, sample_output
from tests.support.models.checkpoints import tiny_checkpoint
from tests.support.models.images import IMAGE_TOKEN, VISION_SHAPES, image_request, noise_image, vision_checkpoint

# Several times the windows, which are 45, and past attention's first split.
PROBE = Request("r", random.Random(0).choices(range(256), k=300), SamplingParams(30, seed=1, logprobs=1))
CHUNKED = {"max_num_batched_tokens": 70, "max_num_seqs": 4, "max_model_len": 336}
_PICTURES = [noise_image(130, 40), noise_image(20, 70, seed=1)]
_CACHED_TOKENS = 288  # the whole pages of the probe's prompt


@dataclass(frozen=True)
class ProbedModel:
    """A family's checkpoint, a request for it, and the bits of the answer when that request runs alone."""

    name: str
    folder: Path
    pictures: list
    probe: Request
    alone: list

    @property
    def scored(self):
        return replace(self.probe, sampling=replace(self.probe.sampling, prompt_logprobs=0))


def any_checkpoint(folder, family, **options):
    return (vision_checkpoint if family in VISION_SHAPES else tiny_checkpoint)(folder, family, **options)


def probe_model(family, folder):
    probe = PROBE
    pictures = []
    if family in VISION_SHAPES:
        pictures = _PICTURES[: VISION_SHAPES[family].num_probe_images]
        chat = image_request(folder, "a", *pictures)
        sampling = replace(PROBE.sampling, logit_bias={IMAGE_TOKEN: -100})
        probe = replace(PROBE, prompt=(chat.prompt + PROBE.prompt)[:300], sampling=sampling, images=chat.images)
    alone = output_bits(run_requests(new_engine(folder, kv_cache_memory_bytes=8 << 20), probe)["r"])
    return ProbedModel(family, folder, pictures, probe, alone)


def check_a_prefix_hit(model, run):
    """`run` takes a request and gives its outputs. Returns those of the scored request, which runs first."""
    cold, warm = map(run, (model.scored, model.probe))
    assert warm[0].prefill.cached_tokens == _CACHED_TOKENS
    assert output_bits(cold) == output_bits(warm)
    return cold


def check_chunks_and_a_prefix_hit(model, engine):
    """Returns the outputs of the scored request."""
    outputs = check_a_prefix_hit(model, lambda request: run_requests(engine, request)["r"])
    assert output_bits(outputs) == model.alone
    return outputs


def check_preemption(model):
    engine = smallest_engine(model.folder, **CHUNKED)
    engine.add_request(model.probe)
    early = [output for _ in range(12) for output in engine.step()]
    late = run_requests(engine, Request("bully", [7] * 330, SamplingParams(max_tokens=2), priority=-1))["r"]
    assert early and engine.stats().preemptions == 1
    assert output_bits(early + late) == model.alone


async def check_a_store_and_a_failover(model, scratch):
    async with LocalFleet(model.folder, kv_store=f"file://{scratch}?timeout=20", **CHUNKED) as site:
        await site.add("first")
        await site.ask(model.probe)
        await site.retire("first")
        doomed = await site.add("second")
        assert await site.ask(model.probe) == (model.alone, _CACHED_TOKENS)
        await site.add("third")
        streams = await start_streams(site, [model.probe])
        doomed.stop()
        assert await finish_streams(site, streams) == [model.alone]
        assert site.gateway.count("shoal_requests_moved_total", how="recomputed") == 1


async def check_a_weight_update(model, scratch, weights, start_fresh):
    """`start_fresh` takes the harness after the push, and gives a new engine that has the pushed weights."""
    async with WeightUpdateHarness(model.folder, scratch) as bench:
        before = bench.answer()
        await bench.push(weights)
        assert before != bench.answer() == sample_output(start_fresh(bench))
