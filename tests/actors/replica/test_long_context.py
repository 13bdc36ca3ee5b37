"""Sparse and blended requests between replicas and stores, and over HTTP."""

import random
from dataclasses import replace

import pytest

import shoal
from shoal.engine.request import SamplingParams
from tests.support.harness.engines import new_engine, output_bits, run_requests
from tests.support.harness.local_fleet import LocalFleet, async_test, finish_streams, make_request, start_streams
from tests.support.models.checkpoints import PROSE
from tests.support.services.server import serving, wait_for

TEXT = random.Random(0).choices(range(256), k=400)
METHODS = {"sparse_attention": "kvstar", "sparse_min_tokens": 128, "blend": True}
OFFLOADED = METHODS | {"sparse_offload_bytes": 8 << 20}

pytestmark = pytest.mark.usefixtures("patience")


@pytest.fixture(scope="module")
def alone(tiny_folder):
    engine = new_engine(tiny_folder, **METHODS, kv_cache_memory_bytes=8 << 20)
    return lambda asked: output_bits(run_requests(engine, asked)[asked.id])


def blended(first, second, tokens=8, **others):
    prompt, middle = [7, *first, 7, *second, 8], 1 + len(first)
    spans = ((1, middle), (middle + 1, len(prompt) - 1))
    return make_request(prompt, tokens, documents=spans, recompute_ratio=0.25, sparse_from=len(prompt), **others)


@pytest.mark.parametrize("how", ["leaves", "dies"])
@async_test
async def test_no_bit_changes_when_their_replica(tiny_folder, alone, how):
    async with LocalFleet(tiny_folder, **OFFLOADED) as site:
        first = await site.add("first")
        asked = [make_request(TEXT, 300, sparse_from=400), blended(TEXT[:150], TEXT[200:], 300)]
        streams = await start_streams(site, asked)
        second = await site.add("second")
        await site.retire("first") if how == "leaves" else first.stop()
        site.pace, done = 0, sum(len(stream.pending_outputs) for stream in streams)
        assert await finish_streams(site, streams) == list(map(alone, asked))
        assert (second.engine_loop.stats.work.rows < 600 - done + 200) == (how == "leaves")


@async_test
async def test_documents_come_from_a_store_in_another_order(tiny_folder, alone, tmp_path):
    async with LocalFleet(tiny_folder, **METHODS, kv_store=f"file://{tmp_path}?timeout=20") as site:
        await site.add("before")
        await site.ask(blended(TEXT[:159], TEXT[200:359]))
        await site.retire("before")
        await site.add("after")
        assert await site.ask(asked := blended(TEXT[200:359], TEXT[:159])) == (alone(asked), 318 - round(318 / 4))
        await site.idle()


def test_a_prompt_that_is_half_blended_when_the_weights_change_begins_again(tiny_folder, alone):
    engine = new_engine(tiny_folder, **METHODS, kv_cache_memory_bytes=8 << 20, max_num_batched_tokens=50)
    engine.add_request(asked := blended(TEXT[:150], TEXT[200:]))
    while not engine._scheduler.has_tokens_to_probe:
        engine.step()
    engine.step(), engine.invalidate_kv_cache(keep=True)
    assert output_bits(run_requests(engine)[asked.id]) == alone(asked)
    with pytest.raises(ValueError, match="neither images nor logprobs"):
        engine.add_request(replace(asked, sampling=SamplingParams(prompt_logprobs=0)))


def test_a_request_names_its_documents_by_their_text(real_folder):
    llm, (first, second) = shoal.LLM(real_folder, blend=True), (PROSE[:1200], PROSE[2000:3000])

    def ask(template, *documents, **fields):
        messages = [{"role": "user", "content": template.format(*documents)}]
        job = llm._frontend.prepare_chat(
            {"messages": messages, "blend_documents": list(documents), "max_tokens": 1} | fields
        )
        (choice,) = job.choices.values()
        return run_requests(llm._engine, choice.request)[choice.request.id][0].prefill.cached_tokens / len(
            choice.request.prompt
        )

    assert ask("A: {}\n\nB: {}\n\nWhy?", first, second) == 0
    assert 0.6 < ask('"{}"--{}s. How?', second, first) < 0.8
    for template, documents, fields, cause in (
        ("{1} {0}", (first, second), {}, "document 2 is not in the prompt"),
        ("nothing", ("\ud800 x",), {}, "document 1 is not in the prompt"),
        ("{}", (first,), {"prompt_logprobs": 0}, "has no logprobs"),
        ("{}", (first,), {"blend_recompute": 2}, "blend_recompute"),
    ):
        with pytest.raises(ValueError, match=cause):
            ask(template, *documents, **fields)
    assert ask("{} and {}", "", "a") < 1


@pytest.mark.long
def test_a_server_blends_and_turns_sparse_under_a_rolling_change(tiny_folder):
    body = {"prompt": PROSE[:500], "seed": 1, "max_tokens": 20, "logprobs": 0, "blend_documents": [PROSE[50:300]]}

    def in_process(**settings):
        options = {key: value for key, value in body.items() if key != "prompt"}
        return shoal.LLM(tiny_folder, blend=True, **settings).generate(body["prompt"], **options)[0].logprobs

    def served():
        return server.call("/v1/completions", body).json["choices"][0]["logprobs"]["token_logprobs"]

    sparse = {"sparse_attention": "hash", "sparse_min_tokens": 128}
    with serving(tiny_folder, "--blend") as server:
        expected = in_process(**sparse)
        assert served() == in_process() != expected
        assert server.call("/admin/configure", {"settings": sparse}).status == 200
        wait_for(lambda: served() == expected)
        for settings, cause in (({"blend": False}, "blend"), ({"sparse_calibration": "/etc/passwd"}, "names files")):
            assert cause in server.call("/admin/configure", {"settings": settings}).error
