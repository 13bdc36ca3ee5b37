"""Routing, overload, failover and migration, between real routers and engines."""

import asyncio
import math

import pytest

from shoal.actors.gateway.accounts import TenantAccount
from shoal.actors.gateway.routing import migration
from shoal.actors.gateway.routing.failover import FailoverPolicy
from shoal.actors.policies.routing import MAX_KV_USAGE, MAX_PENDING_RECOMPUTE_STEPS
from shoal.actors.replica.kv import page_server
from shoal.api.errors import ApiError
from shoal.configs.settings import Tenant
from shoal.engine.request import TokenOutput
from tests.support.harness.local_fleet import (
    STEP_DELAY_SECONDS,
    LocalFleet,
    async_test,
    collect_stream,
    finish_streams,
    long_requests,
    make_request,
    start_streams,
    wait_until,
)


async def refusal(stream):
    with pytest.raises(ApiError) as caught:
        await collect_stream(stream)
    return caught.value


# Routing


@async_test
async def test_a_gateway_finds_prefixes_that_another_sent_and_forgets_evicted_ones(tiny_folder):
    async with LocalFleet(tiny_folder, gateways=2, max_model_len=256, kv_cache_memory_bytes=1 << 20) as fleet:
        for name in "abc":
            await fleet.add(name)
        first, second = fleet.gateways
        prompts = [list(range(i, i + 100)) for i in range(3)]
        for prompt in prompts:
            await collect_stream(first.open(make_request(prompt)))
        engines = second.router.available_engines()
        num_prompt_pages = sum(len(prompt) // engines[0].info.page_size for prompt in prompts)
        await wait_until(lambda: sum(len(engine.cached_page_keys) for engine in engines) >= num_prompt_pages)
        for prompt in (prompts[1], prompts[0], prompts[2]):
            assert (await collect_stream(second.open(make_request([*prompt, 1, 2]))))[0].prefill.cached_tokens == 96

        probe = second.open(make_request(prompts[0]))
        home = second.router.available_engines()["abc".index(second.replica_of(probe))]
        second.router.abort(probe, list(probe.unfinished))
        probe.unfinished = {"probe": make_request(prompts[0], cache_salt=TenantAccount().scope_cache_salt(""))}
        assert home.num_uncached_tokens(probe) == 4
        fleet.servers[home.replica_id].engine_loop.add_requests([make_request([7 + i] * 250, 1) for i in range(4)])
        await wait_until(lambda: home.num_uncached_tokens(probe) == 100)


@async_test
async def test_gateways_count_each_others_load_and_keep_samples_of_one_prompt_together(tiny_folder):
    async with LocalFleet(tiny_folder, gateways=2) as fleet:
        await fleet.add("a"), await fleet.add("b")
        first, second = fleet.gateways
        fleet.pace = STEP_DELAY_SECONDS
        samples = [first.open(make_request(range(250), 700, seed=i)) for i in range(5)]
        (home,) = set(map(first.replica_of, samples))
        await wait_until(lambda: all(stream.pending_outputs for stream in samples))
        assert home not in [second.replica_of(second.open(make_request([i], 700))) for i in range(4)]


@async_test
async def test_a_replica_whose_pool_is_nearly_full_is_passed_over(tiny_folder):
    async with LocalFleet(tiny_folder, max_model_len=256, kv_cache_memory_bytes=1 << 20) as fleet:
        await fleet.add("a"), await fleet.add("b")
        await collect_stream(first := fleet.gateway.open(make_request(range(100))))
        (home,) = [
            engine for engine in fleet.gateway.router.engines if engine.replica_id == first.attempts[0].replica_id
        ]
        fleet.pace = STEP_DELAY_SECONDS
        fleet.servers[home.replica_id].engine_loop.add_requests(
            [make_request([*range(96), *[i] * 20], 130) for i in range(32)]
        )
        await wait_until(lambda: home.kv_usage > MAX_KV_USAGE)
        assert fleet.gateway.replica_of(fleet.gateway.open(make_request(range(100)))) not in (None, home.replica_id)


# Overload


@async_test
async def test_a_tenant_that_floods_the_queue_does_not_hold_up_another(tiny_folder):
    async with LocalFleet(tiny_folder, max_num_seqs=2) as fleet:
        await fleet.add("a")
        greedy, modest = (TenantAccount(Tenant(name=name, key=name)) for name in ("greedy", "modest"))
        fleet.pace = 0.002
        flood = [fleet.gateway.open(make_request([i], priority=-9), account=greedy) for i in range(40)]
        await collect_stream(fleet.gateway.open(make_request([1]), account=modest))
        assert sum(bool(stream.unfinished) for stream in flood) >= 34
        await finish_streams(fleet, flood)


@async_test
async def test_tenants_share_no_cached_prefix_and_a_spent_quota_says_when_to_return(tiny_folder):
    async with LocalFleet(tiny_folder) as fleet:
        await fleet.add("a")
        limited = TenantAccount(Tenant(name="a", key="a", tokens_per_minute=120))
        other = TenantAccount(Tenant(name="b", key="b"))
        calls = [
            fleet.gateway.open(make_request(range(50)), account=account)
            for account in (limited, other, limited, limited)
        ]
        assert [(await collect_stream(call))[0].prefill.cached_tokens for call in calls] == [0, 0, 48, 48]
        with pytest.raises(ApiError, match="120 tokens a minute") as caught:
            fleet.gateway.open(make_request([1]), account=limited)
        assert caught.value.status == 429 and 20 < caught.value.retry_after <= (3 * 58 - 120) / 2
        await collect_stream(fleet.gateway.open(make_request([1]), account=other))


@async_test
async def test_a_full_queue_sheds_by_priority_and_never_what_has_begun(tiny_folder):
    async with LocalFleet(tiny_folder, max_num_seqs=1, max_queued_requests=3) as fleet:
        await fleet.add("a")
        (running,) = await start_streams(fleet, [make_request([1], 300, priority=5)])
        low, middle = (fleet.gateway.open(make_request([2], priority=priority)) for priority in (9, 7))
        high, lowest = (fleet.gateway.open(make_request([3], priority=priority)) for priority in (0, 10))
        assert [((error := await refusal(call)).status, error.code) for call in (low, lowest)] == [
            (429, "queue_full")
        ] * 2
        await collect_stream(high)
        assert running.unfinished  # it was overtaken in its own engine
        await finish_streams(fleet, [running, middle])
        assert fleet.gateway.count("shoal_requests_refused_total", reason="queue_full") == 2


@async_test
async def test_calls_wait_only_as_long_as_they_may(tiny_folder):
    async with LocalFleet(tiny_folder, max_num_seqs=1, queue_timeout=0.05, hold_timeout=0.2) as fleet:
        tick = fleet.gateway.router.tick
        held = fleet.gateway.open(make_request([1]))
        await wait_until(lambda: tick() or held.error)
        assert held.error.status == 503
        await fleet.add("a")
        (running,) = await start_streams(fleet, [make_request([1], 900)])
        queued = fleet.gateway.open(make_request([2]))
        await asyncio.sleep(0.06)
        tick()
        assert (queued.error.status, queued.error.code) == (429, "queue_timeout")
        await finish_streams(fleet, [running])


# Failover


@async_test
async def test_streams_resume_after_a_crash_a_few_at_a_time(tiny_folder, quiet):
    async with LocalFleet(tiny_folder) as fleet:
        victim = await fleet.add("a")
        requests = long_requests()
        streams = await start_streams(fleet, requests)
        await fleet.add("b")
        (engine,) = fleet.gateway.router.available_engines()[1:]
        pending = []
        submit = engine.submit
        engine.submit = lambda *arguments: (
            pending.append(sum(engine.prefill_tokens_by_stream.values())),
            submit(*arguments),
        )
        victim.stop()
        assert await finish_streams(fleet, streams) == list(map(quiet, requests))
        assert (
            len(pending) == len(requests)
            and max(pending) < MAX_PENDING_RECOMPUTE_STEPS * engine.info.max_num_batched_tokens
        )


@async_test
async def test_a_silent_replica_loses_its_streams_and_its_late_tokens_are_not_taken(tiny_folder, quiet):
    async with LocalFleet(tiny_folder) as fleet:
        await fleet.add("a")
        requests = long_requests(2)
        streams = await start_streams(fleet, requests)
        await fleet.add("b")
        router = fleet.gateway.router
        for engine, home in zip(router.engines, "ba", strict=True):  # there and back again
            await wait_until(lambda: len(router.available_engines()) == 2)
            engine.silent_ticks = 1000
            router.tick()
            assert set(map(fleet.gateway.replica_of, streams)) <= {home, None}
            await wait_until(lambda: all(map(fleet.gateway.replica_of, streams)))
        assert await finish_streams(fleet, streams) == list(map(quiet, requests))


@async_test
async def test_a_long_stream_is_recomputed_in_half_steps(tiny_folder):
    async with LocalFleet(tiny_folder, max_num_batched_tokens=128) as fleet:
        victim = await fleet.add("a")
        step_sizes = []
        streams = await start_streams(fleet, [make_request([5] * 700, 100)])
        await fleet.add("b", lambda step, logits: step_sizes.append(len(step.batch.tokens)) or logits)
        victim.stop()
        await finish_streams(fleet, streams)
        assert max(step_sizes) == 64


@async_test
async def test_under_overload_recompute_takes_turns_with_new_calls(tiny_folder, quiet):
    async with LocalFleet(tiny_folder, max_num_seqs=4) as fleet:
        victim = await fleet.add("a")
        requests = long_requests(4, 40)
        streams = await start_streams(fleet, requests)
        flood = [fleet.gateway.open(make_request([i] * 50)) for i in range(60)]
        victim.stop()
        await wait_until(lambda: not fleet.gateway.router.engines)
        await fleet.add("b")
        await wait_until(lambda: streams[-1].num_attempts == 2)
        assert 15 < sum(stream.num_attempts for stream in flood) < 40
        assert (await finish_streams(fleet, streams + flood))[:4] == list(map(quiet, requests))


@async_test
async def test_replicas_that_die_together_are_not_held_against_a_stream(tiny_folder, quiet):
    async with LocalFleet(tiny_folder) as fleet:
        doomed = [await fleet.add(name) for name in "abcd"]
        await fleet.add("e")
        requests = long_requests(1)
        streams = await start_streams(fleet, requests)
        for server in doomed:
            server.stop()
        assert await finish_streams(fleet, streams) == list(map(quiet, requests))


@async_test
async def test_a_stream_that_waits_for_its_numerics_holds_up_no_other_replica(tiny_folder, quiet):
    async with LocalFleet(tiny_folder, max_num_seqs=1) as fleet:
        victim = await fleet.add("a")
        _ = await fleet.add("b")
        requests = long_requests(2)
        streams = await start_streams(fleet, requests)
        await fleet.add("other", dtype="bfloat16")
        victim.stop()
        await wait_until(lambda: fleet.gateway.router.collect_demand().num_queued_sequences)
        await collect_stream(fleet.gateway.open(make_request([1])))
        assert fleet.gateway.router.collect_demand().num_queued_sequences == 1
        assert await finish_streams(fleet, streams) == list(map(quiet, requests))


def crash_on_poison(step, logits):
    if any(seq.request.prompt == [66] for seq in step.sampling_seqs):
        raise RuntimeError("poison")
    return logits


@async_test
async def test_only_the_request_that_crashes_replicas_is_failed(tiny_folder, quiet):
    async with LocalFleet(tiny_folder) as fleet:
        requests = [*long_requests(2, 20), make_request([66]), *long_requests(2, 20)]
        streams = [fleet.gateway.open(request) for request in requests]
        for name in "abcd":
            fleet.pace = STEP_DELAY_SECONDS
            server = await fleet.add(name, crash_on_poison)
            await wait_until(lambda server=server, name=name: server.engine_loop.ended.done() or name == "d")
        error = await refusal(streams.pop(2))
        assert error.status == 500 and "crashes replicas" in str(error)
        assert await finish_streams(fleet, streams) == [
            quiet(request) for request in requests if request.prompt != [66]
        ]


@async_test
async def test_nan_blames_a_replica_only_if_another_does_better(tiny_folder, quiet):
    def spoil(step, logits):
        return logits * math.nan if len(step.sampling_seqs[0].tokens) > 110 else logits

    async with LocalFleet(tiny_folder) as fleet:
        await fleet.add("bad", spoil), await fleet.add("worse", spoil)
        (request,) = long_requests(1, 30)
        assert (
            "not finite" in (await collect_stream(fleet.gateway.open(request)))[-1].error
            and not fleet.gateway.faulty_replicas
        )
        fleet.servers["worse"].stop()
        await fleet.add("good")
        assert await finish_streams(fleet, [fleet.gateway.open(request)]) == [quiet(request)]
        assert fleet.gateway.faulty_replicas == ["bad"]


@async_test
async def test_a_nan_retry_that_fails_for_another_reason_blames_no_replica(tiny_folder):
    async with LocalFleet(tiny_folder) as fleet:
        await fleet.add("first", lambda step, logits: logits * math.nan)
        stream = fleet.gateway.open(request := make_request([1]))
        assert (await collect_stream(stream))[-1].error
        await fleet.add("second")
        router = fleet.gateway.router
        (second,) = (engine for engine in router.engines if engine.replica_id == "second")
        stream.start_nan_retry("first", request.id)
        failure = TokenOutput(request.id, None, finish_reason="error", error="the adapter could not be loaded")
        policy = FailoverPolicy(router.engines, {}, fleet.gateway.faulty_replicas.append)
        assert not policy.handle_nan(stream, second, failure)
        assert not fleet.gateway.faulty_replicas and not stream.nan_retry


# Migration


def tokens_computed(server):
    return server.engine_loop.stats.work.rows


@pytest.mark.parametrize("overlapped", [False, True])
@async_test
async def test_a_leaving_replica_migrates_its_streams_with_their_pages(tiny_folder, quiet, overlapped):
    async with LocalFleet(tiny_folder, async_scheduling=overlapped) as fleet:
        old = await fleet.add("old")
        requests = long_requests()
        streams = await start_streams(fleet, requests)
        new = await fleet.add("new")
        await old.drain()
        await wait_until(lambda: not fleet.gateway.router.available_engines()[0].prefill_tokens_by_stream)
        assert tokens_computed(new) < 100 * len(requests)
        assert await finish_streams(fleet, streams) == list(map(quiet, requests))
        assert fleet.gateway.count("shoal_requests_moved_total", how="migrated") == len(requests)
        assert fleet.gateway.count("shoal_kv_transfer_bytes_total") >= len(requests) * 96 * (3 * 2 * 2 * 32 * 4)


@pytest.mark.parametrize("has_successor", [True, False])
@async_test
async def test_streams_run_on_for_a_while_if_no_successor_has_been_heard_of(
    tiny_folder, quiet, monkeypatch, has_successor
):
    monkeypatch.setattr(migration, "NO_DESTINATION_WAIT_SECONDS", 60 if has_successor else 0.1)
    async with LocalFleet(tiny_folder) as fleet:
        old = await fleet.add("old")
        requests = long_requests(2)
        streams = await start_streams(fleet, requests)
        fleet.pace = 0.2
        leaving = asyncio.create_task(old.drain())
        await (wait_until(lambda: not fleet.gateway.router.available_engines()) if has_successor else leaving)
        await fleet.add("new")
        await leaving
        assert await finish_streams(fleet, streams) == list(map(quiet, requests))
        assert fleet.gateway.count("shoal_requests_moved_total", how="migrated" if has_successor else "recomputed") == 2


@async_test
async def test_a_replica_with_other_numerics_takes_no_pages_and_computes_its_own(tiny_folder):
    async with LocalFleet(tiny_folder) as fleet:
        old = await fleet.add("old")
        streams = await start_streams(fleet, long_requests(2))
        await fleet.add("new", dtype="bfloat16")
        await old.drain()
        await wait_until(
            lambda: all(sum(bool(output.prefill) for output in stream.pending_outputs) == 2 for stream in streams)
        )
        assert all(
            [o.prefill for o in stream.pending_outputs if o.prefill][1].cached_tokens >= 96 for stream in streams
        )
        assert list(map(len, await finish_streams(fleet, streams))) == [600, 600]
        assert fleet.gateway.count("shoal_kv_transfer_bytes_total") == 0


@pytest.mark.parametrize("lost", ["the copy", "the source", "the target", "the client"])
@async_test
async def test_a_loss_in_mid_copy_costs_no_bit_and_no_page(tiny_folder, quiet, monkeypatch, lost):
    async with LocalFleet(tiny_folder) as fleet:
        old = await fleet.add("old")
        requests = long_requests(2)
        streams = await start_streams(fleet, requests)
        new = await fleet.add("new")
        pull = page_server.KVPageServer._pull_layers

        async def interrupted(self, port, layers, *order):
            monkeypatch.setattr(page_server.KVPageServer, "_pull_layers", pull)
            await pull(self, port, layers[:1], *order)
            if lost == "the client":
                fleet.gateway.router.abort(streams[0], list(streams.pop(0).unfinished)), requests.pop(0)
            elif lost != "the copy":
                (old if lost == "the source" else new).stop()
            raise ConnectionError

        monkeypatch.setattr(page_server.KVPageServer, "_pull_layers", interrupted)
        await old.drain()
        if lost == "the target":
            await fleet.add("third")
        assert await finish_streams(fleet, streams) == list(map(quiet, requests))
