"""Prefill and decode pools, between real dispatchers and engines."""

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


def long(first=0, tokens=200, **fields):
    return make_request([(first + 3 * i + i // 40) % 256 for i in range(400)], tokens, seed=first, **fields)


def rows(server):
    return server.engine_loop.stats.work.rows


async def pools(site):
    site.pace = STEP_DELAY_SECONDS
    return await site.add("prefill", prefills=True), await site.add("decode")


@async_test
async def test_pages_arrive_while_a_long_prompt_runs_and_the_stream_follows_with_the_same_bits(tiny_folder, quiet):
    async with LocalFleet(tiny_folder, **SPLIT) as site:
        prefill, decode = await pools(site)
        site.pace, gateway = 0.15, site.gateway
        choices = [replace(asked := long(), id="a"), replace(asked, id="b", choice=1)]
        stream = gateway.open(*choices)
        await wait_until(lambda: gateway.count("shoal_kv_transfer_bytes_total"))
        assert not stream.pending_outputs and gateway.replica_of(stream) == "prefill"
        await wait_until(lambda: gateway.replica_of(stream) == "decode")
        site.pace = 0
        await wait_until(lambda: not stream.unfinished)
        assert [output_bits(o for o in stream.pending_outputs if o.id == one.id) for one in choices] == list(
            map(quiet, choices)
        )
        await site.idle()
        assert rows(prefill) < 400 + 2 * 50 and rows(decode) < 2 * (200 + 50)
        assert gateway.count("shoal_requests_moved_total", how="prefilled") == 2


@async_test
async def test_what_is_short_or_cached_skips_the_hop_and_one_token_needs_no_pages(tiny_folder, quiet):
    async with LocalFleet(tiny_folder, **SPLIT) as site:
        prefill, _ = await pools(site)
        assert await site.ask(short := make_request(range(99))) == (quiet(short), 0) and not rows(prefill)
        await site.ask(long(1, tokens=1))
        assert not site.gateway.count("shoal_kv_transfer_bytes_total")
        await site.ask(first := long(2, tokens=60))
        await site.idle()
        before, again = rows(prefill), make_request([*first.prompt, *range(50)])
        assert await site.ask(again) == (quiet(again), 400) and rows(prefill) == before


@async_test
async def test_short_calls_pass_those_that_queue_for_the_prefill_pool(tiny_folder):
    async with LocalFleet(tiny_folder, **SPLIT) as site:
        await pools(site)
        queued = [site.gateway.open(long(first, tokens=2)) for first in range(6)]
        short = site.gateway.open(make_request(range(20)))
        assert (site.gateway.replica_of(queued[-1]), site.gateway.replica_of(short)) == (None, "decode")
        demand = site.gateway.dispatcher.collect_demand()
        assert (demand.num_calls, demand.num_queued_tokens, demand.prefill.num_queued_tokens) == (7, 20, 2400)
        await finish_streams(site, [*queued, short])


@pytest.mark.parametrize("prefills", [False, True])
@async_test
async def test_either_pool_serves_alone_and_the_other_is_used_once_it_comes(tiny_folder, quiet, prefills):
    async with LocalFleet(tiny_folder, **SPLIT, max_prefill_replicas=2) as site:
        await site.add("only", prefills=prefills)
        for asked in (long(), make_request(range(20))):
            assert await site.ask(asked) == (quiet(asked), 0)
        site.pace, stream = STEP_DELAY_SECONDS, site.gateway.open(asked := long(1, tokens=600))
        await wait_until(lambda: stream.pending_outputs)
        await site.add("other", prefills=not prefills)
        await wait_until(lambda: site.gateway.replica_of(stream) == ("other" if prefills else "only"))
        assert await finish_streams(site, [stream]) == [quiet(asked)]


@pytest.mark.parametrize("lost", ["the copy", "the prefill replica", "the decode replica", "the client"])
@async_test
async def test_a_loss_during_the_transfer_costs_no_bit_and_no_page(tiny_folder, quiet, monkeypatch, lost):
    async def interrupted(self, port, layers, *order):
        await pull(self, port, layers[:1], *order)
        struck.set()
        if lost == "the client":
            site.gateway.dispatcher.abort(stream, list(stream.unfinished))
        elif lost != "the copy":
            (prefill if lost == "the prefill replica" else decode).stop()
        raise ConnectionError

    pull, struck = page_server.KVPageServer._pull_layers, asyncio.Event()
    monkeypatch.setattr(page_server.KVPageServer, "_pull_layers", interrupted)
    async with LocalFleet(tiny_folder, **SPLIT) as site:
        prefill, decode = await pools(site)
        site.pace, stream = 0.1, site.gateway.open(asked := long())
        await wait_until(struck.is_set)
        site.pace = 0.002
        if lost != "the client":
            assert output_bits(await collect_stream(stream)) == quiet(asked)
        await site.idle()
        await wait_until(lambda: not any(lane.num_incoming_sequences for lane in site.gateway.dispatcher.engines))


@async_test
async def test_a_prefill_replica_that_gives_nan_is_blamed_and_spoils_no_other(tiny_folder, quiet):
    async with LocalFleet(tiny_folder, **SPLIT) as site:
        prefill, _ = await pools(site)
        prefill.engine_loop.started.result().model.rope_tables.fill_(torch.nan)
        site.pace = 0.05
        assert (await site.ask(asked := long(tokens=8)))[0] == quiet(asked)
        assert site.gateway.blamed == ["prefill"]


@async_test
async def test_a_scored_prompt_has_its_scores_once(tiny_folder):
    async with LocalFleet(tiny_folder, **SPLIT) as site:
        await pools(site)
        asked = replace(long(), sampling=replace(long().sampling, prompt_logprobs=1))
        ours, alone = (
            await collect_stream(site.gateway.open(asked)),
            run_requests(new_engine(tiny_folder), asked)[asked.id],
        )
        assert output_bits(ours) == output_bits(alone) and site.gateway.count(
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
    folder, mixing = seeded(family)[0], {"prefill_tensor_parallel_size": before.get("tensor_parallel_size", 1)}
    async with LocalFleet(folder, **SPLIT, **mixing) as site:
        await site.add_group("prefill", prefills=True, **before) if before else await site.add("prefill", prefills=True)
        decode = await site.add_group("decode", kv_store=(f"file://{tmp_path}",), **after)
        asked = long(tokens=600)
        asked = replace(asked, sampling=replace(asked.sampling, temperature=0))
        outputs = await collect_stream(site.gateway.open(asked))
        moved = [number for number, output in enumerate(outputs) if output.prefill][1]
        assert outputs[moved].prefill.cached_tokens >= 400 - 16 * MAX_MIGRATION_TAIL_PAGES
        assert decode.call("stats")[0].work.rows < 700

        # Wrong heads would give other logprobs altogether.
        tokens = [output.token for output in outputs]
        check = make_request(asked.prompt + tokens, 0)
        check = replace(check, sampling=replace(check.sampling, prompt_logprobs=0, prompt_logprobs_start=399))
        scores = run_requests(new_engine(folder), check)[check.id][0].prefill.prompt_logprobs
        assert [o.logprob.logprob for o in outputs] == pytest.approx([score.logprob for score in scores], abs=1e-3)
        assert (await site.ask(make_request(asked.prompt[:99])))[1] == 0


@pytest.mark.parametrize("differ", ["weights", "numerics"])
@async_test
async def test_a_stream_stays_where_it_is_if_the_pools_differ_unasked(tiny_folder, tmp_path, quiet, differ):
    tiny_checkpoint(tmp_path, seed=1)
    mixing = {"prefill_tensor_parallel_size": 1} if differ == "weights" else {}
    async with LocalFleet(tiny_folder, **SPLIT, **mixing) as site:
        await site.add("prefill", prefills=True)
        decode = await site.add("decode", **({"model": str(tmp_path)} if mixing else {"cpu_isa": "portable"}))
        if len({lane.info.model_hash for lane in site.gateway.dispatcher.engines}) == 1:
            pytest.skip("this CPU has only the portable path")
        site.pace = STEP_DELAY_SECONDS
        assert (await site.ask(asked := long(tokens=60)))[0] == quiet(asked) and not rows(decode)
