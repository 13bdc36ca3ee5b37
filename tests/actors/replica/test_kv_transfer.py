"""Prefixes from stores and from other replicas, between real dispatchers and engines."""

import asyncio
import contextlib
import hashlib
import shutil
import signal
import threading
from array import array
from dataclasses import replace

import pytest
import torch

from shoal.actors.gateway.routes.kv_events import KVEventSubscriber
from shoal.actors.policies import kv_loading
from shoal.actors.policies.kv_loading import load_timeout_seconds, lookup_timeout_seconds, num_pages_to_load
from shoal.actors.replica.kv import page_server
from shoal.engine.cache.stores import tier_client
from shoal.engine.cache.stores.folder import SUBFOLDER, FolderTier
from tests.support.harness.engines import new_engine, output_bits, run_requests
from tests.support.harness.local_fleet import (
    LocalFleet,
    async_test,
    collect_stream,
    finish_streams,
    long_requests,
    make_request,
    start_streams,
    wait_until,
)
from tests.support.harness.rank_processes import put_adapters
from tests.support.models.adapters import make_peft_model, store_adapter
from tests.support.models.checkpoints import tiny_checkpoint
from tests.support.services.kv_stores import mooncake_client, require_mooncake, running_store

PAGE_BYTES = 3 * 2 * 2 * 32 * 16 * 4

pytestmark = pytest.mark.usefixtures("patience")


def prompt(length=200, first=0):
    return [(first + 7 * i + i // 50) % 256 for i in range(length)]


def files(folder):
    return [path for path in (folder / SUBFOLDER).iterdir() if len(path.name) == 64]


def reading(server, quantity, operation=""):
    return sum(n for (name, _, own), n in server.kv_store_stats().items() if (name, own) == (quantity, operation))


def saved(server):
    return reading(server, "bytes", "save") // PAGE_BYTES


async def flush(server):
    await asyncio.wrap_future(
        server.engine_loop.call_with_engine(lambda engine: engine.cache.flush(engine.runner.model_hash))
    )


@contextlib.contextmanager
def held_reads(monkeypatch, name="get"):
    """Gives an event that is set when a folder is being read. That read goes on at the end."""
    begun, released, get = threading.Event(), threading.Event(), getattr(FolderTier, name)
    monkeypatch.setattr(FolderTier, name, lambda *call: (begun.set(), released.wait(), get(*call))[-1])
    try:
        yield begun
    finally:
        released.set()


async def fill_store(site, *asked, **settings):
    """Runs the requests on a replica that then stops, so that their pages are left in the store."""
    await site.add("before", **settings)
    results = [await site.ask(one) for one in asked]
    await site.retire("before")
    return results


# Hits


@pytest.mark.parametrize("kind", ["memory", "file", "redis", "mooncake"])
@async_test
async def test_a_stored_prefix_gives_the_same_bits(tiny_folder, tmp_path, quiet, kind):
    first, second = make_request(prompt(), 30), make_request(prompt(160) + prompt(40, 9), seed=1)
    with (
        running_store(kind, tmp_path) as (url, master),
        mooncake_client(master) if kind == "mooncake" else contextlib.nullcontext(),
    ):
        async with LocalFleet(tiny_folder, kv_store=url.replace("size=64MiB", "size=0")) as site:
            server = await site.add("one")
            tokens, cached = await site.ask(first)
            assert (tokens, cached) == (quiet(first), 0)
            await wait_until(lambda: saved(server) == 14)
            if kind == "memory":
                await flush(server)
            else:
                await site.retire("one")
                await site.add("two")
            assert await site.ask(second) == (quiet(second), 160)
            next_turn = make_request(first.prompt + [token for token, _, _ in tokens] + [5], seed=2)
            assert await site.ask(next_turn) == (quiet(next_turn), 224)
            await site.idle()


@pytest.mark.parametrize("overlapped", [False, True])
@async_test
async def test_calls_that_share_a_stored_prefix_load_each_page_once(tiny_folder, tmp_path, quiet, overlapped):
    asked = [make_request(prompt(160) + prompt(64, own), seed=own) for own in (1, 2, 3)]
    async with LocalFleet(tiny_folder, kv_store=f"file://{tmp_path}?timeout=20", async_scheduling=overlapped) as site:
        await fill_store(site, *asked)
        server = await site.add("after")
        siblings = [replace(asked[0], id=f"choice{n}", choice=n) for n in range(4)]
        streams = [site.gateway.open(*siblings), *map(site.gateway.open, asked[1:])]
        await wait_until(lambda: not any(stream.unfinished for stream in streams))
        for one in [*siblings, *asked[1:]]:
            outputs = [output for stream in streams for output in stream.pending_outputs if output.id == one.id]
            assert (output_bits(outputs), outputs[0].prefill.cached_tokens) == (quiet(one), 223)
        assert reading(server, "bytes", "load") // PAGE_BYTES == 10 + 3 * 4
        await site.idle()


@async_test
async def test_calls_that_wait_for_one_load_take_no_room_meanwhile(tiny_folder, tmp_path, quiet):
    small = {"max_model_len": 1024, "kv_cache_memory_bytes": 200 * PAGE_BYTES}
    async with LocalFleet(tiny_folder, kv_store=f"file://{tmp_path}?timeout=20", **small) as site:
        await fill_store(site, asked := make_request(prompt(801), 2))
        server = await site.add("after")
        streams = await start_streams(site, [make_request(prompt(481, own), 300, priority=5) for own in (1, 2, 3)])
        assert await asyncio.gather(*(site.ask(asked) for _ in range(8))) == [(quiet(asked), 800)] * 8
        await finish_streams(site, streams)
        assert not server.engine_loop.stats.preemptions


@async_test
async def test_a_prompt_that_is_to_be_scored_is_still_computed(tiny_folder, tmp_path):
    plain = make_request(prompt(), 1)
    scored = replace(plain, sampling=replace(plain.sampling, prompt_logprobs=1, prompt_logprobs_start=100))
    async with LocalFleet(tiny_folder, kv_store=f"file://{tmp_path}?timeout=20") as site:
        await fill_store(site, plain)
        await site.add("after")
        (ours,), (alone,) = (
            await collect_stream(site.gateway.open(scored)),
            run_requests(new_engine(tiny_folder), scored)[scored.id],
        )
        assert (ours.prefill.prompt_logprobs, ours.prefill.cached_tokens) == (alone.prefill.prompt_logprobs, 100)


@pytest.mark.parametrize("write", ["through", "back"])
@async_test
async def test_a_preempted_request_loads_what_it_lost(tiny_folder, quiet, write):
    small = {"max_model_len": 512, "kv_cache_memory_bytes": 36 * PAGE_BYTES}
    async with LocalFleet(tiny_folder, kv_store="memory://?timeout=20", kv_store_write=write, **small) as site:
        server = await site.add("one")
        asked = [make_request(prompt(230, own), 280, seed=own) for own in (1, 2)]
        streams = await start_streams(site, asked)
        await wait_until(lambda: len(streams[0].pending_outputs) > 200)
        assert await finish_streams(site, streams) == list(map(quiet, asked))
        assert server.engine_loop.stats.preemptions and reading(server, "bytes", "load") > 8 * PAGE_BYTES


@async_test
async def test_write_back_stores_a_page_only_when_it_is_in_danger_or_the_replica_stops(tiny_folder, tmp_path):
    small = {"max_model_len": 512, "kv_cache_memory_bytes": 40 * PAGE_BYTES}
    async with LocalFleet(tiny_folder, kv_store=f"file://{tmp_path}", kv_store_write="back", **small) as site:
        await site.add("one")
        await site.ask(make_request(prompt(321), 1))
        await asyncio.sleep(0.3)
        assert not files(tmp_path)
        await site.ask(make_request(prompt(257, 1), 1))
        await wait_until(lambda: len(files(tmp_path)) == 10 - (40 - 20 - 16))
        await site.retire("one")
        assert len(files(tmp_path)) == 36


@async_test
async def test_a_waiting_request_has_its_pages_brought_to_memory(tiny_folder, tmp_path, quiet):
    disk, small = f"file://{tmp_path}?timeout=20", {"max_model_len": 512, "kv_cache_memory_bytes": 32 * PAGE_BYTES}
    async with LocalFleet(tiny_folder, **small) as site:
        await fill_store(site, waiter := make_request(prompt(), seed=3), kv_store=disk)
        server = await site.add("after", kv_store=["memory://?timeout=20", disk])
        streams = await start_streams(site, [hog := make_request(prompt(330, 1), 180)])
        site.pace = 0.05
        streams.append(site.gateway.open(waiter))
        await wait_until(lambda: server.kv_store_stats().get(("bytes", "file", "load"), 0) > 12 * PAGE_BYTES)
        assert not streams[1].pending_outputs
        assert await finish_streams(site, streams) == [quiet(hog), quiet(waiter)]
        assert server.kv_store_stats()["bytes", "memory", "load"] > 12 * PAGE_BYTES


@pytest.mark.parametrize("transport", ["tcp", "mooncake"])
@async_test
async def test_a_prefix_comes_from_the_replica_that_has_it(tiny_folder, quiet, transport):
    if transport == "mooncake":
        require_mooncake()
    async with LocalFleet(tiny_folder, kv_transport=transport, max_num_seqs=1) as site:
        await site.add("source")
        streams = await start_streams(site, [busy := make_request(prompt(400), 500)])
        await site.add("other")
        asked = make_request(prompt(390) + prompt(20, 9))
        assert await site.ask(asked) == (quiet(asked), 384)
        assert site.gateway.count("shoal_kv_transfer_bytes_total") == 24 * PAGE_BYTES
        assert await finish_streams(site, streams) == [quiet(busy)]


@async_test
async def test_a_source_that_fails_in_mid_copy_costs_no_bit(tiny_folder, quiet, monkeypatch):
    async def interrupted(self, port, layers, *order):
        await pull(self, port, layers[:1], *order)
        raise ConnectionError

    pull = page_server.KVPageServer._pull_layers
    monkeypatch.setattr(page_server.KVPageServer, "_pull_layers", interrupted)
    async with LocalFleet(tiny_folder, max_num_seqs=1) as site:
        await site.add("source")
        streams = await start_streams(site, [make_request(prompt(400), 500)])
        await site.add("other")
        assert await site.ask(asked := make_request(prompt(400))) == (quiet(asked), 0)
        await finish_streams(site, streams)


@pytest.mark.parametrize("fault", ["stalls", "gave NaN"])
@async_test
async def test_a_faulty_source_harms_no_other_replica(tiny_folder, quiet, patience, fault):
    async with LocalFleet(tiny_folder, max_num_seqs=1) as site:
        runner, released = (await site.add("source")).engine_loop.started.result(), threading.Event()
        rotations, read = runner.model.rope_tables.clone(), runner.kv_memory.pools[0].read_layer
        if fault == "stalls":
            patience.undo()
            patience.setattr(page_server.connection, "REPLY_TIMEOUT_SECONDS", 600)
            patience.setattr(kv_loading, "MAX_LOOKUP_SECONDS", 1)
            runner.kv_memory.pools[0].read_layer = lambda *call: (released.wait(90), read(*call))[1]
        else:
            runner.model.rope_tables.fill_(torch.nan)
        await collect_stream(site.gateway.open(asked := make_request(prompt(260), 4)))
        runner.model.rope_tables.copy_(rotations)
        streams = await start_streams(site, [make_request(range(20), 900)])
        await site.add("other"), await site.add("third")
        assert await site.ask(asked) == (quiet(asked), 0) and not site.gateway.faulty_replicas
        released.set()
        await finish_streams(site, streams)


# Misses


@async_test
async def test_no_hit_crosses_a_salt_an_adapter_a_dtype_or_the_weights(tiny_copy, tmp_path):
    asked = make_request(prompt(), 1, cache_salt="name")
    async with LocalFleet(tiny_copy, kv_store=f"file://{tmp_path}/store?timeout=20") as site:
        await fill_store(site, asked)
        server = await site.add("same")
        for salt in ("", "other"):
            assert (await site.ask(replace(asked, cache_salt=salt)))[1] == 0
        server.publish_lora_slots({"name": -1})  # one that changes nothing but its name
        assert (await site.ask(replace(asked, cache_salt="", adapter="name")))[1] == 0
        assert (await site.ask(asked))[1] == 192
        await site.retire("same")
        assert (await fill_store(site, asked, dtype="bfloat16"))[0][1] == 0
        shutil.rmtree(tiny_copy)
        tiny_checkpoint(tiny_copy, seed=1)
        assert (await fill_store(site, asked))[0][1] == 0


@pytest.mark.parametrize("harm", ["truncated", "deleted", "flipped", "swapped"])
@async_test
async def test_a_lost_page_is_computed_and_stored_again(tiny_folder, tmp_path, quiet, harm):
    async with LocalFleet(tiny_folder, kv_store=f"file://{tmp_path}?timeout=20") as site:
        await fill_store(site, make_request(prompt(81), 1))
        early = set(files(tmp_path))
        await fill_store(site, make_request(prompt(97), 1))
        (sixth,) = set(files(tmp_path)) - early
        await fill_store(site, asked := make_request(prompt(), 4))
        whole = sixth.read_bytes()
        spoiled = {"truncated": whole[:9000], "flipped": whole[:-1] + b"?", "swapped": min(early).read_bytes()}
        sixth.unlink() if harm == "deleted" else sixth.write_bytes(spoiled[harm])
        assert await fill_store(site, asked) == [(quiet(asked), 80)]
        assert await fill_store(site, asked) == [(quiet(asked), 192)]


@async_test
async def test_kv_that_is_not_finite_or_not_exact_is_not_stored(tiny_folder, tmp_path):
    async with LocalFleet(tiny_folder, kv_store=f"file://{tmp_path}?timeout=20") as site:
        server = await site.add("one")
        streams = await start_streams(site, long_requests(1, 100))
        await asyncio.wrap_future(
            server.engine_loop.call_with_engine(lambda engine: engine.invalidate_kv_cache(keep=True))
        )
        computed = (100 + len(streams[0].pending_outputs)) // 16
        await finish_streams(site, streams)
        server.engine_loop.started.result().model.rope_tables.fill_(torch.nan)
        assert (await collect_stream(site.gateway.open(make_request(prompt(), 1))))[0].error
        await site.retire("one")
        assert len(files(tmp_path)) <= computed


@async_test
async def test_an_adapter_hits_its_own_pages_alone(seeded, tmp_path):
    folder, model = seeded("llama")
    for seed in range(2):
        make_peft_model(model, tmp_path / str(seed), seed=seed)
    stored, results = [store_adapter(tmp_path / str(seed), folder) for seed in range(2)], []
    async with LocalFleet(folder, kv_store=f"file://{tmp_path}?timeout=20") as site:
        for adapter in (stored[0], stored[1], stored[0]):
            server = await site.add("one")
            put_adapters([adapter], server.engine_loop.started.result())
            server.publish_lora_slots({adapter[0]: 0})
            results.append(await site.ask(make_request(prompt(), adapter=adapter[0])))
            await site.retire("one")
    assert [cached for _, cached in results] == [0, 0, 192] and results[1][0] != results[0][0] == results[2][0]


@async_test
async def test_data_parallel_engines_hit_what_the_other_stored(seeded, tmp_path):
    async with LocalFleet(
        seeded("dots1")[0], kv_store=(f"file://{tmp_path}?timeout=20",), routing="round-robin"
    ) as site:
        await site.add_group("one", data_parallel_size=2, enable_expert_parallel=True)
        tokens, _ = await site.ask(asked := make_request(prompt(), 4))
        await wait_until(lambda: len(files(tmp_path)) == 12)
        assert await site.ask(asked) == (tokens, 192)
        await wait_until(lambda: all(engine.cached_page_keys for engine in site.gateway.router.engines))


@pytest.mark.parametrize("layout", [{"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}])
@async_test
async def test_ranks_agree_on_the_hit_when_one_lacks_a_page(tiny_folder, tmp_path, layout):
    async with LocalFleet(tiny_folder, kv_store=(f"file://{tmp_path}?timeout=20",)) as site:
        await site.add_group("before", **layout)
        known = []
        for pages_in_all in (5, 6, 12):
            results = await site.ask(asked := make_request(prompt(16 * pages_in_all + 1), 4))
            await wait_until(lambda count=pages_in_all: len(files(tmp_path)) == 2 * count)
            known.append(set(files(tmp_path)))
        site.groups.pop("before").__exit__()
        min(known[1] - known[0]).write_bytes(b"")
        group = await site.add_group("after", **layout)
        assert await site.ask(asked) == (results[0], 80)
        await wait_until(lambda: not group.call("stats")[0].kv_usage)


# Faults


@pytest.mark.parametrize("kind", ["redis", "mooncake"])
@async_test
async def test_serving_goes_on_while_a_store_hangs_or_is_killed(tiny_folder, tmp_path, quiet, monkeypatch, kind):
    monkeypatch.setattr(tier_client, "RETRY_SECONDS", 0.05)
    with running_store(kind, tmp_path) as (url, daemon):
        async with LocalFleet(tiny_folder, kv_store=url + "&timeout=1") as site:
            server, asked = await site.add("one"), make_request(prompt(), 4)
            await site.ask(asked)
            await wait_until(lambda: saved(server) == 12)
            for blow, cached in ((signal.SIGSTOP, 0), (signal.SIGCONT, 192), (signal.SIGKILL, 0)):
                daemon.process.send_signal(blow)
                await wait_until(lambda: not reading(server, "down"))
                await flush(server)
                assert await site.ask(asked) == (quiet(asked), cached)
                assert reading(server, "down") == (not cached)
            await site.idle()


@pytest.mark.parametrize("call", ["has", "get"])
@async_test
async def test_no_request_waits_out_a_store_that_is_slow_but_not_down(
    tiny_folder, tmp_path, quiet, monkeypatch, patience, call
):
    async with LocalFleet(tiny_folder, kv_store=f"file://{tmp_path}?timeout=60") as site:
        await fill_store(site, *(asked := [make_request(prompt(40, own), 2) for own in range(12)]))
        server = await site.add("after")
        await site.ask(make_request(prompt(100, 99), 1))
        patience.undo()
        with held_reads(monkeypatch, call):
            assert await asyncio.gather(*map(site.ask, asked)) == [(quiet(one), 0) for one in asked]
            assert not reading(server, "errors", "look_up") and not reading(server, "down")
        await site.idle()


@pytest.mark.parametrize("event", ["abort", "timeout", "flush", "new weights", "sleep"])
@async_test
async def test_whatever_meets_a_load_the_others_go_on_and_the_pages_return(
    tiny_folder, tmp_path, quiet, monkeypatch, event
):
    def nap(engine):
        for parts in ({"kv_cache"}, set()):
            engine.runner.set_asleep(parts)
            engine.invalidate_kv_cache(keep=False)

    changes = {"sleep": nap, "new weights": lambda engine: engine.invalidate_kv_cache(keep=False)}
    async with LocalFleet(tiny_folder, kv_store=f"file://{tmp_path}?timeout={1 if event == 'timeout' else 30}") as site:
        await fill_store(site, asked := make_request(prompt()))
        server = await site.add("after")
        with held_reads(monkeypatch) as begun:
            stream = site.gateway.open(asked)
            await wait_until(begun.is_set)
            assert await site.ask(other := make_request(range(15), 40)) == (quiet(other), 0)
            if event == "abort":
                site.gateway.router.abort(stream, [asked.id])
            elif event == "timeout":
                await wait_until(lambda: not stream.unfinished)
            else:
                await (
                    flush(server)
                    if event == "flush"
                    else asyncio.wrap_future(server.engine_loop.call_with_engine(changes[event]))
                )
        if event != "abort":
            assert output_bits(await collect_stream(stream)) == quiet(asked)
        await site.idle()
        assert (await site.ask(asked))[0] == quiet(asked)


@async_test
async def test_bits_hold_when_the_pool_and_the_store_are_both_too_small(tiny_folder, tmp_path, quiet):
    tiers = [f"memory://?size={20 * PAGE_BYTES}", f"file://{tmp_path}?size={60 * PAGE_BYTES}&compress=true"]
    async with LocalFleet(
        tiny_folder, kv_store=tiers, max_model_len=512, kv_cache_memory_bytes=40 * PAGE_BYTES
    ) as site:
        servers, site.pace = [await site.add(name) for name in "ab"], 0.002
        for wave in range(5):
            numbers = range(12 * wave, 12 * wave + 12)
            asked = [make_request(prompt(100 + 37 * n % 200, wave + n % 3), 5 + 13 * n % 60, seed=n) for n in numbers]
            assert [tokens for tokens, _ in await asyncio.gather(*map(site.ask, asked))] == list(map(quiet, asked))
            await asyncio.gather(*map(flush, servers))
        await site.idle()
        assert sum(reading(server, "bytes", "load") for server in servers) > 0


# The choice, and the events


def test_pages_are_fetched_for_as_long_as_that_is_faster():
    assert num_pages_to_load([9.0] * 5, None) == 5
    assert num_pages_to_load([0.001] * 100 + [0.5] * 100, 0.03) == 100
    assert num_pages_to_load([0.5] + [0.001] * 100, 0.03) == 101
    assert num_pages_to_load([0.5] * 100, 0.03) == 0
    assert num_pages_to_load([0.0002] * 100, 0.0001) == 100  # within the margin
    assert load_timeout_seconds(10, 0.03) < load_timeout_seconds(20, 0.03) < load_timeout_seconds(20, None)
    assert (
        lookup_timeout_seconds(20, 0.001)
        < lookup_timeout_seconds(20, 0.03)
        < lookup_timeout_seconds(10**6, 0.03)
        == lookup_timeout_seconds(1, None)
    )


@async_test
async def test_a_store_that_has_proved_slower_than_computing_is_passed_over(tiny_folder, tmp_path, quiet, monkeypatch):
    async with LocalFleet(tiny_folder, kv_store=f"file://{tmp_path}?timeout=20") as site:
        await fill_store(site, short := make_request(prompt(17, 1), 1), long := make_request(prompt(), 1))
        await site.add("after")
        get = FolderTier.get
        monkeypatch.setattr(FolderTier, "get", lambda *call: (threading.Event().wait(0.7), get(*call))[1])
        await site.ask(make_request(prompt(500, 2), 1))
        assert [await site.ask(one) for one in (short, long)] == [(quiet(short), 16), (quiet(long), 0)]


@async_test
async def test_an_outside_router_can_follow_the_cache_by_the_documented_keys(tiny_folder):
    def digest(*parts):
        return hashlib.sha256(b"".join(len(part).to_bytes(8, "little") + part for part in parts)).digest()

    async with LocalFleet(tiny_folder) as site:
        server, follower = await site.add("one"), KVEventSubscriber(site.gateway.router)
        await site.ask(make_request(range(40), 1, cache_salt="salt"))
        (event,) = follower.poll_events()
        keys = [digest(bytes.fromhex(event["model_hash"]), b"0:salt", b"")]
        for start in (0, 16):
            keys.append(digest(keys[-1], array("i", range(start, start + 16)).tobytes()))
        assert event["stored"] == sorted(key[:8].hex() for key in keys[1:]) and not list(follower.poll_events())
        await flush(server)
        await wait_until(lambda: not site.gateway.router.available_engines()[0].cached_page_keys)
        assert [(later["stored"], later["removed"]) for later in follower.poll_events()] == [([], event["stored"])]
        await site.retire("one")
        assert list(follower.poll_events()) == [{"type": "gone", "replica": "one", "lane": 0}]
