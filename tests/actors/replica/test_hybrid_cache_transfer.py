"""Windows and recurrent states on their way between replicas and stores."""

import asyncio
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

from shoal.configs.errors import StartupError
from shoal.configs.settings import build_model_settings
from shoal.engine.request import SamplingParams
from shoal.models.config import read_model_config
from tests.support.harness.engines import new_engine, output_bits, run_requests
from tests.support.harness.local_fleet import (
    STEP_DELAY_SECONDS,
    LocalFleet,
    async_test,
    collect_stream,
    finish_streams,
    make_request,
    start_streams,
    wait_until,
)

TEXT = random.Random(0).choices(range(256), k=400)

pytestmark = pytest.mark.usefixtures("patience")


@pytest.fixture(scope="module", params=["gemma3_text", "mistral", "falcon_h1"])
def model(request, seeded):
    engine = new_engine(folder := seeded(request.param)[0], kv_cache_memory_bytes=8 << 20)
    return SimpleNamespace(folder=folder, quiet=lambda asked: output_bits(run_requests(engine, asked)[asked.id]))


def rows(server):
    return server.engine_loop.stats.work.rows


@pytest.mark.parametrize("write", ["through", "back"])
@async_test
async def test_a_store_gives_the_next_turn_and_what_the_hybrid_cache_alone_has_lost(model, tmp_path, write):
    async with LocalFleet(model.folder, kv_store=f"file://{tmp_path}?timeout=20", kv_store_write=write) as site:
        await site.add("before")
        reply, _ = await site.ask(make_request(TEXT[:200], 60))
        await site.retire("before")
        server = await site.add("after")
        turn = make_request(TEXT[:200] + [token for token, _, _ in reply] + [5])
        assert await site.ask(turn) == (model.quiet(turn), 256)
        await asyncio.wrap_future(server.engine_loop.call_with_cache(lambda cache: cache.hybrid.clear_index()))
        assert await site.ask(again := make_request(TEXT[:200], seed=3)) == (model.quiet(again), 192)
        await site.idle()


@async_test
async def test_a_prefix_comes_from_the_replica_that_has_it(model):
    async with LocalFleet(model.folder, max_num_seqs=1) as site:
        await site.add("source")
        streams = await start_streams(site, [busy := make_request(TEXT[:390], 300)])
        await site.add("other")
        assert await site.ask(asked := make_request(TEXT[:390] + [9] * 20)) == (model.quiet(asked), 384)
        assert await finish_streams(site, streams) == [model.quiet(busy)]


@pytest.mark.parametrize("kept", [False, True], ids=["exact", "kept across an update"])
@async_test
async def test_a_leaving_replica_hands_them_over(model, kept):
    async with LocalFleet(model.folder) as site:
        leaving = await site.add("leaving")
        streams = await start_streams(site, asked := [make_request(TEXT[n:], 500, seed=n) for n in range(3)])
        if kept:
            await asyncio.wrap_future(
                leaving.engine_loop.call_with_engine(lambda engine: engine.invalidate_kv_cache(keep=True))
            )
            for stream in streams:
                stream.weights_changed = True
        staying = await site.add("staying")
        await site.retire("leaving")
        site.pace = 0
        done = sum(len(stream.pending_outputs) for stream in streams)
        assert await finish_streams(site, streams) == list(map(model.quiet, asked))
        assert site.gateway.count("shoal_requests_moved_total", how="migrated") == 3
        assert rows(staying) < 1500 - done + 390  # no prompt ran again


@async_test
async def test_drafting_replicas_hand_them_over_though_the_gateway_lags_by_many_tokens(model):
    async with LocalFleet(
        model.folder, speculative="ngram", speculative_length="fixed", kv_cache_memory_bytes=32 << 20
    ) as site:
        leaving = await site.add("leaving")
        dull = SamplingParams(600, logprobs=0, logit_bias={7: 100})
        streams = await start_streams(
            site, asked := [replace(make_request(TEXT[n:], seed=n), sampling=dull) for n in range(3)]
        )
        site.pace = 9 * STEP_DELAY_SECONDS  # for each token, as without draft tokens
        staying = await site.add("staying")
        await site.retire("leaving")
        site.pace = 0
        assert await finish_streams(site, streams) == list(map(model.quiet, asked))
        assert site.gateway.count("shoal_requests_moved_total", how="migrated") == 3
        assert rows(leaving) + rows(staying) < 3 * (400 + 600) + 390


@async_test
async def test_a_prefill_replica_passes_them_on(model):
    async with LocalFleet(model.folder, prefill_min_tokens=100, max_num_batched_tokens=64) as site:
        site.pace = STEP_DELAY_SECONDS
        _, decode = await site.add("prefill", prefills=True), await site.add("decode")
        stream = site.gateway.open(asked := make_request(TEXT, 200))
        await wait_until(lambda: site.gateway.replica_of(stream) == "decode")
        site.pace = 0
        assert output_bits(await collect_stream(stream)) == model.quiet(asked)
        await site.idle()
        assert rows(decode) < 200 + 100


@pytest.mark.parametrize(
    ("family", "layout"), [("falcon_h1", {"tensor_parallel_size": 2}), ("nemotron_h", {"pipeline_parallel_size": 3})]
)
@async_test
async def test_each_rank_stores_its_own_states(seeded, tmp_path, family, layout):
    async with LocalFleet(seeded(family)[0], kv_store=f"file://{tmp_path}?timeout=20", **layout) as site:
        await site.add_group("first")
        expected, _ = await site.ask(asked := make_request(TEXT[:100]))
        ranks = sum(layout.values())
        await wait_until(lambda: len([p for p in tmp_path.glob("*/*") if len(p.name) == 64]) == ranks * (6 + 1))
        await site.add_group("second")
        site.gateway.replicas.update({"second": site.listed["second"]}, ["first"])
        site.groups.pop("first").__exit__()
        await wait_until(
            lambda: [engine.replica_id for engine in site.gateway.router.available_engines()] == ["second"]
        )
        assert await site.ask(asked) == (expected, 96)


def test_states_cannot_pass_between_layouts(seeded):
    values = {"model": str(seeded("falcon_h1")[0]), "prefill_replicas": 1, "prefill_tensor_parallel_size": 2}
    with pytest.raises(StartupError, match="recurrent"):
        read_model_config(build_model_settings(values))
