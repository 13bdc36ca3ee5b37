"""Prefill and decode pools, between real routers and engines."""

import asyncio
from dataclasses import replace

import pytest
import torch

from shoal.actors.protocol.engine_messages import MAX_MIGRATION_TAIL_PAGES
from shoal.actors.replica.kv import page_server
from tests.support.harness.engines import new_engine, output_bits, run_requests
from tests.support.harness.local_fleet import (
    STEP_DELAY_SECONDS,
    LocalFleet,
    async_test,
    collect_stream,
    finish_streams,
    make_request,
    wait_until,
)
from tests.support.models.checkpoints import tiny_checkpoint

SPLIT = {"prefill_min_tokens": 100, "max_num_batched_tokens": 64}


def long_request(first=0, tokens=200, **fields):
    return make_request([(first + 3 * i + i // 40) % 256 for i in range(400)], tokens, seed=first, **fields)


def tokens_computed(server):
    return server.engine_loop.stats.work.rows


async def pools(fleet):
    fleet.pace = STEP_DELAY_SECONDS
    return await fleet.add("prefill", prefills=True), await fleet.add("decode")


@async_test
async def test_pages_arrive_while_a_long_prompt_runs_and_the_stream_follows_with_the_same_bits(tiny_folder, quiet):
    async with LocalFleet(tiny_folder, **SPLIT) as fleet:
        prefill, decode = await pools(fleet)
        fleet.pace = 0.15
        gateway = fleet.gateway
        request = long_request()
        choices = [replace(request, id="a"), replace(request, id="b", choice=1)]
        stream = gateway.open(*choices)
        await wait_until(lambda: gateway.count("shoal_kv_transfer_bytes_total"))
        assert not stream.pending_outputs and gateway.replica_of(stream) == "prefill"
        await wait_until(lambda: gateway.replica_of(stream) == "decode")
        fleet.pace = 0
        await wait_until(lambda: not stream.unfinished)
        assert [output_bits(o for o in stream.pending_outputs if o.id == choice.id) for choice in choices] == list(
            map(quiet, choices)
        )
        await fleet.idle()
        assert tokens_computed(prefill) < 400 + 2 * 50 and tokens_computed(decode) < 2 * (200 + 50)
        assert gateway.count("shoal_requests_moved_total", how="prefilled") == 2


@async_test
async def test_what_is_short_or_cached_skips_the_hop_and_one_token_needs_no_pages(tiny_folder, quiet):
    async with LocalFleet(tiny_folder, **SPLIT) as fleet:
        prefill, _ = await pools(fleet)
        assert await fleet.ask(short := make_request(range(99))) == (quiet(short), 0) and not tokens_computed(prefill)
        await fleet.ask(long_request(1, tokens=1))
        assert not fleet.gateway.count("shoal_kv_transfer_bytes_total")
        await fleet.ask(first := long_request(2, tokens=60))
        await fleet.idle()
        before = tokens_computed(prefill)
        again = make_request([*first.prompt, *range(50)])
        assert await fleet.ask(again) == (quiet(again), 400) and tokens_computed(prefill) == before


@async_test
async def test_short_calls_pass_those_that_queue_for_the_prefill_pool(tiny_folder):
    async with LocalFleet(tiny_folder, **SPLIT) as fleet:
        await pools(fleet)
        queued = [fleet.gateway.open(long_request(first, tokens=2)) for first in range(6)]
        short = fleet.gateway.open(make_request(range(20)))
        assert (fleet.gateway.replica_of(queued[-1]), fleet.gateway.replica_of(short)) == (None, "decode")
        demand = fleet.gateway.router.collect_demand()
        assert (demand.num_calls, demand.num_queued_tokens, demand.prefill.num_queued_tokens) == (7, 20, 2400)
        await finish_streams(fleet, [*queued, short])


@pytest.mark.parametrize("prefills", [False, True])
@async_test
async def test_either_pool_serves_alone_and_the_other_is_used_once_it_comes(tiny_folder, quiet, prefills):
    async with LocalFleet(tiny_folder, **SPLIT, max_prefill_replicas=2) as fleet:
        await fleet.add("only", prefills=prefills)
        for request in (long_request(), make_request(range(20))):
            assert await fleet.ask(request) == (quiet(request), 0)
        request = long_request(1, tokens=600)
        fleet.pace = STEP_DELAY_SECONDS
        stream = fleet.gateway.open(request)
        await wait_until(lambda: stream.pending_outputs)
        await fleet.add("other", prefills=not prefills)
        await wait_until(lambda: fleet.gateway.replica_of(stream) == ("other" if prefills else "only"))
        assert await finish_streams(fleet, [stream]) == [quiet(request)]


@pytest.mark.parametrize("lost", ["the copy", "the prefill replica", "the decode replica", "the client"])
@async_test
async def test_a_loss_during_the_transfer_costs_no_bit_and_no_page(tiny_folder, quiet, monkeypatch, lost):
    async def interrupted(self, port, layers, *order):
        await pull(self, port, layers[:1], *order)
        struck.set()
        if lost == "the client":
            fleet.gateway.router.abort(stream, list(stream.unfinished))
        elif lost != "the copy":
            (prefill if lost == "the prefill replica" else decode).stop()
        raise ConnectionError

    pull = page_server.KVPageServer._pull_layers
    struck = asyncio.Event()
    monkeypatch.setattr(page_server.KVPageServer, "_pull_layers", interrupted)
    async with LocalFleet(tiny_folder, **SPLIT) as fleet:
        prefill, decode = await pools(fleet)
        request = long_request()
        fleet.pace = 0.1
        stream = fleet.gateway.open(request)
        await wait_until(struck.is_set)
        fleet.pace = 0.002
        if lost != "the client":
            assert output_bits(await collect_stream(stream)) == quiet(request)
        await fleet.idle()
        await wait_until(lambda: not any(engine.num_incoming_sequences for engine in fleet.gateway.router.engines))


@async_test
async def test_a_prefill_replica_that_gives_nan_is_blamed_and_spoils_no_other(tiny_folder, quiet):
    async with LocalFleet(tiny_folder, **SPLIT) as fleet:
        prefill, _ = await pools(fleet)
        prefill.engine_loop.started.result().model.rope_tables.fill_(torch.nan)
        fleet.pace = 0.05
        assert (await fleet.ask(request := long_request(tokens=8)))[0] == quiet(request)
        assert fleet.gateway.faulty_replicas == ["prefill"]


@async_test
async def test_a_scored_prompt_has_its_scores_once(tiny_folder):
    async with LocalFleet(tiny_folder, **SPLIT) as fleet:
        await pools(fleet)
        request = replace(long_request(), sampling=replace(long_request().sampling, prompt_logprobs=1))
        ours = await collect_stream(fleet.gateway.open(request))
        alone = run_requests(new_engine(tiny_folder), request)[request.id]
        assert output_bits(ours) == output_bits(alone) and fleet.gateway.count(
            "shoal_requests_moved_total", how="prefilled"
        )
        assert [score for o in ours if o.prefill for score in o.prefill.prompt_logprobs] == alone[
            0
        ].prefill.prompt_logprobs


@pytest.mark.parametrize(
    ("family", "before", "after"),
    [
        ("llama", {}, {"tensor_parallel_size": 2}),
        ("llama", {"tensor_parallel_size": 3}, {"pipeline_parallel_size": 2}),  # two ranks have the same KV head
        ("deepseek_v3", {}, {"tensor_parallel_size": 2}),
    ],
)
@async_test
async def test_pages_cross_layouts_and_never_pass_for_exact_ones(seeded, tmp_path, family, before, after):
    folder = seeded(family)[0]
    mixing = {"prefill_tensor_parallel_size": before.get("tensor_parallel_size", 1)}
    async with LocalFleet(folder, **SPLIT, **mixing) as fleet:
        await fleet.add_group("prefill", prefills=True, **before) if before else await fleet.add(
            "prefill", prefills=True
        )
        decode = await fleet.add_group("decode", kv_store=(f"file://{tmp_path}",), **after)
        request = long_request(tokens=600)
        request = replace(request, sampling=replace(request.sampling, temperature=0))
        outputs = await collect_stream(fleet.gateway.open(request))
        moved = [number for number, output in enumerate(outputs) if output.prefill][1]
        assert outputs[moved].prefill.cached_tokens >= 400 - 16 * MAX_MIGRATION_TAIL_PAGES
        assert decode.call("stats")[0].work.rows < 700

        # Wrong heads would give other logprobs altogether.
        tokens = [output.token for output in outputs]
        check = make_request(request.prompt + tokens, 0)
        check = replace(check, sampling=replace(check.sampling, prompt_logprobs=0, prompt_logprobs_start=399))
        scores = run_requests(new_engine(folder), check)[check.id][0].prefill.prompt_logprobs
        assert [o.logprob.logprob for o in outputs] == pytest.approx([score.logprob for score in scores], abs=1e-3)
        assert (await fleet.ask(make_request(request.prompt[:99])))[1] == 0


@pytest.mark.parametrize("differ", ["weights", "numerics"])
@async_test
async def test_a_stream_stays_where_it_is_if_the_pools_differ_unasked(tiny_folder, tmp_path, quiet, differ):
    tiny_checkpoint(tmp_path, seed=1)
    mixing = {"prefill_tensor_parallel_size": 1} if differ == "weights" else {}
    async with LocalFleet(tiny_folder, **SPLIT, **mixing) as fleet:
        await fleet.add("prefill", prefills=True)
        decode = await fleet.add("decode", **({"model": str(tmp_path)} if mixing else {"cpu_isa": "portable"}))
        if len({engine.info.model_hash for engine in fleet.gateway.router.engines}) == 1:
            pytest.skip("this CPU has only the portable path")
        fleet.pace = STEP_DELAY_SECONDS
        assert (await fleet.ask(request := long_request(tokens=60)))[0] == quiet(request) and not tokens_computed(
            decode
        )
