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

from shoal.actors.gateway.cache_events import Follower
from shoal.actors.kv import pages
from shoal.actors.policies import fetching
from shoal.actors.policies.fetching import answer_seconds, load_seconds, pages_to_fetch
from shoal.engine.stores import level
from shoal.engine.stores.folder import SUBFOLDER, FolderTier
from tests.support.adapters import adapted, store
from tests.support.checkpoints import tiny_checkpoint
from tests.support.engines import bits, new_engine, run
from tests.support.groups import put_adapters
from tests.support.lanes import Site, begin, end, finished, request, scene, stories, until
from tests.support.stores import mooncake_lender, need_mooncake, store_of

PAGE_BYTES = 3 * 2 * 2 * 32 * 16 * 4

pytestmark = pytest.mark.usefixtures("patience")


def prompt(length=200, first=0):
    return [(first + 7 * i + i // 50) % 256 for i in range(length)]


def files(folder):
    return [path for path in (folder / SUBFOLDER).iterdir() if len(path.name) == 64]


def reading(server, quantity, operation=""):
    return sum(n for (name, _, own), n in server.store_readings().items() if (name, own) == (quantity, operation))


def saved(server):
    return reading(server, "bytes", "save") // PAGE_BYTES


async def flush(server):
    await asyncio.wrap_future(server.engine.with_engine(lambda engine: engine.cache.flush(engine.runner.model_hash)))


@contextlib.contextmanager
def held_reads(monkeypatch, name="get"):
    """Gives an event that is set when a folder is being read. That read goes on at the end."""
    begun, released, get = threading.Event(), threading.Event(), getattr(FolderTier, name)
    monkeypatch.setattr(FolderTier, name, lambda *call: (begun.set(), released.wait(), get(*call))[-1])
    try:
        yield begun
    finally:
        released.set()


async def stock(site, *asked, **settings):
    """A replica runs those, and stops."""
    await site.add("before", **settings)
    results = [await site.ask(one) for one in asked]
    await site.retire("before")
    return results


# Hits


@pytest.mark.parametrize("kind", ["memory", "file", "redis", "mooncake"])
@scene
async def test_a_stored_prefix_gives_the_same_bits(tiny_folder, tmp_path, quiet, kind):
    first, second = request(prompt(), 30), request(prompt(160) + prompt(40, 9), seed=1)
    with (
        store_of(kind, tmp_path) as (url, master),
        mooncake_lender(master) if kind == "mooncake" else contextlib.nullcontext(),
    ):
        async with Site(tiny_folder, kv_store=url.replace("size=64MiB", "size=0")) as site:
            server = await site.add("one")
            tokens, cached = await site.ask(first)
            assert (tokens, cached) == (quiet(first), 0)
            await until(lambda: saved(server) == 14)
            if kind == "memory":
                await flush(server)
            else:
                await site.retire("one")
                await site.add("two")
            assert await site.ask(second) == (quiet(second), 160)
            next_turn = request(first.prompt + [token for token, _, _ in tokens] + [5], seed=2)
            assert await site.ask(next_turn) == (quiet(next_turn), 224)
            await site.idle()


@pytest.mark.parametrize("overlapped", [False, True])
@scene
async def test_calls_that_share_a_stored_prefix_load_each_page_once(tiny_folder, tmp_path, quiet, overlapped):
    asked = [request(prompt(160) + prompt(64, own), seed=own) for own in (1, 2, 3)]
    async with Site(tiny_folder, kv_store=f"file://{tmp_path}?timeout=20", async_scheduling=overlapped) as site:
        await stock(site, *asked)
        server = await site.add("after")
        siblings = [replace(asked[0], id=f"choice{n}", choice=n) for n in range(4)]
        streams = [site.gateway.open(*siblings), *map(site.gateway.open, asked[1:])]
        await until(lambda: not any(stream.unfinished for stream in streams))
        for one in [*siblings, *asked[1:]]:
            outputs = [output for stream in streams for output in stream.inbox if output.id == one.id]
            assert (bits(outputs), outputs[0].start.cached_tokens) == (quiet(one), 223)
        assert reading(server, "bytes", "load") // PAGE_BYTES == 10 + 3 * 4
        await site.idle()


@scene
async def test_calls_that_wait_for_one_load_take_no_room_meanwhile(tiny_folder, tmp_path, quiet):
    small = {"max_model_len": 1024, "kv_cache_memory_bytes": 200 * PAGE_BYTES}
    async with Site(tiny_folder, kv_store=f"file://{tmp_path}?timeout=20", **small) as site:
        await stock(site, asked := request(prompt(801), 2))
        server = await site.add("after")
        streams = await begin(site, [request(prompt(481, own), 300, priority=5) for own in (1, 2, 3)])
        assert await asyncio.gather(*(site.ask(asked) for _ in range(8))) == [(quiet(asked), 800)] * 8
        await end(site, streams)
        assert not server.engine.stats.preemptions


@scene
async def test_a_prompt_that_is_to_be_scored_is_still_computed(tiny_folder, tmp_path):
    plain = request(prompt(), 1)
    scored = replace(plain, sampling=replace(plain.sampling, prompt_logprobs=1, scored_from=100))
    async with Site(tiny_folder, kv_store=f"file://{tmp_path}?timeout=20") as site:
        await stock(site, plain)
        await site.add("after")
        (ours,), (alone,) = await finished(site.gateway.open(scored)), run(new_engine(tiny_folder), scored)[scored.id]
        assert (ours.start.prompt_scores, ours.start.cached_tokens) == (alone.start.prompt_scores, 100)


@pytest.mark.parametrize("write", ["through", "back"])
@scene
async def test_a_preempted_request_loads_what_it_lost(tiny_folder, quiet, write):
    small = {"max_model_len": 512, "kv_cache_memory_bytes": 36 * PAGE_BYTES}
    async with Site(tiny_folder, kv_store="memory://?timeout=20", kv_store_write=write, **small) as site:
        server = await site.add("one")
        asked = [request(prompt(230, own), 280, seed=own) for own in (1, 2)]
        streams = await begin(site, asked)
        await until(lambda: len(streams[0].inbox) > 200)
        assert await end(site, streams) == list(map(quiet, asked))
        assert server.engine.stats.preemptions and reading(server, "bytes", "load") > 8 * PAGE_BYTES


@scene
async def test_write_back_stores_a_page_only_when_it_is_in_danger_or_the_replica_stops(tiny_folder, tmp_path):
    small = {"max_model_len": 512, "kv_cache_memory_bytes": 40 * PAGE_BYTES}
    async with Site(tiny_folder, kv_store=f"file://{tmp_path}", kv_store_write="back", **small) as site:
        await site.add("one")
        await site.ask(request(prompt(321), 1))
        await asyncio.sleep(0.3)
        assert not files(tmp_path)
        await site.ask(request(prompt(257, 1), 1))
        await until(lambda: len(files(tmp_path)) == 10 - (40 - 20 - 16))
        await site.retire("one")
        assert len(files(tmp_path)) == 36


@scene
async def test_a_waiting_request_has_its_pages_brought_to_memory(tiny_folder, tmp_path, quiet):
    disk, small = f"file://{tmp_path}?timeout=20", {"max_model_len": 512, "kv_cache_memory_bytes": 32 * PAGE_BYTES}
    async with Site(tiny_folder, **small) as site:
        await stock(site, waiter := request(prompt(), seed=3), kv_store=disk)
        server = await site.add("after", kv_store=["memory://?timeout=20", disk])
        streams = await begin(site, [hog := request(prompt(330, 1), 180)])
        site.pace = 0.05
        streams.append(site.gateway.open(waiter))
        await until(lambda: server.store_readings().get(("bytes", "file", "load"), 0) > 12 * PAGE_BYTES)
        assert not streams[1].inbox
        assert await end(site, streams) == [quiet(hog), quiet(waiter)]
        assert server.store_readings()["bytes", "memory", "load"] > 12 * PAGE_BYTES


@pytest.mark.parametrize("transport", ["tcp", "mooncake"])
@scene
async def test_a_prefix_comes_from_the_replica_that_has_it(tiny_folder, quiet, transport):
    if transport == "mooncake":
        need_mooncake()
    async with Site(tiny_folder, kv_transport=transport, max_num_seqs=1) as site:
        await site.add("donor")
        streams = await begin(site, [busy := request(prompt(400), 500)])
        await site.add("other")
        asked = request(prompt(390) + prompt(20, 9))
        assert await site.ask(asked) == (quiet(asked), 384)
        assert site.gateway.count("shoal_kv_transfer_bytes_total") == 24 * PAGE_BYTES
        assert await end(site, streams) == [quiet(busy)]


@scene
async def test_a_donor_that_fails_in_mid_copy_costs_no_bit(tiny_folder, quiet, monkeypatch):
    async def interrupted(self, port, layers, *order):
        await pull(self, port, layers[:1], *order)
        raise ConnectionError

    pull = pages.PageServer._pull_layers
    monkeypatch.setattr(pages.PageServer, "_pull_layers", interrupted)
    async with Site(tiny_folder, max_num_seqs=1) as site:
        await site.add("donor")
        streams = await begin(site, [request(prompt(400), 500)])
        await site.add("other")
        assert await site.ask(asked := request(prompt(400))) == (quiet(asked), 0)
        await end(site, streams)


@pytest.mark.parametrize("fault", ["stalls", "gave NaN"])
@scene
async def test_a_faulty_donor_harms_no_other_replica(tiny_folder, quiet, patience, fault):
    async with Site(tiny_folder, max_num_seqs=1) as site:
        runner, released = (await site.add("donor")).engine.started.result(), threading.Event()
        rotations, read = runner.model.rotations.clone(), runner.kv.pools[0].read
        if fault == "stalls":
            patience.undo()
            patience.setattr(pages.link, "PATIENCE_SECONDS", 600)
            patience.setattr(fetching, "ANSWER_SECONDS", 1)
            runner.kv.pools[0].read = lambda *call: (released.wait(90), read(*call))[1]
        else:
            runner.model.rotations.fill_(torch.nan)
        await finished(site.gateway.open(asked := request(prompt(260), 4)))
        runner.model.rotations.copy_(rotations)
        streams = await begin(site, [request(range(20), 900)])
        await site.add("other"), await site.add("third")
        assert await site.ask(asked) == (quiet(asked), 0) and not site.gateway.blamed
        released.set()
        await end(site, streams)


# Misses


@scene
async def test_no_hit_crosses_a_salt_an_adapter_a_dtype_or_the_weights(tiny_copy, tmp_path):
    asked = request(prompt(), 1, cache_salt="name")
    async with Site(tiny_copy, kv_store=f"file://{tmp_path}/store?timeout=20") as site:
        await stock(site, asked)
        server = await site.add("same")
        for salt in ("", "other"):
            assert (await site.ask(replace(asked, cache_salt=salt)))[1] == 0
        server.offer_adapters({"name": -1})  # one that changes nothing but its name
        assert (await site.ask(replace(asked, cache_salt="", adapter="name")))[1] == 0
        assert (await site.ask(asked))[1] == 192
        await site.retire("same")
        assert (await stock(site, asked, dtype="bfloat16"))[0][1] == 0
        shutil.rmtree(tiny_copy)
        tiny_checkpoint(tiny_copy, seed=1)
        assert (await stock(site, asked))[0][1] == 0


@pytest.mark.parametrize("harm", ["truncated", "deleted", "flipped", "swapped"])
@scene
async def test_a_lost_page_is_computed_and_stored_again(tiny_folder, tmp_path, quiet, harm):
    async with Site(tiny_folder, kv_store=f"file://{tmp_path}?timeout=20") as site:
        await stock(site, request(prompt(81), 1))
        early = set(files(tmp_path))
        await stock(site, request(prompt(97), 1))
        (sixth,) = set(files(tmp_path)) - early
        await stock(site, asked := request(prompt(), 4))
        whole = sixth.read_bytes()
        spoiled = {"truncated": whole[:9000], "flipped": whole[:-1] + b"?", "swapped": min(early).read_bytes()}
        sixth.unlink() if harm == "deleted" else sixth.write_bytes(spoiled[harm])
        assert await stock(site, asked) == [(quiet(asked), 80)]
        assert await stock(site, asked) == [(quiet(asked), 192)]


@scene
async def test_kv_that_is_not_finite_or_not_exact_is_not_stored(tiny_folder, tmp_path):
    async with Site(tiny_folder, kv_store=f"file://{tmp_path}?timeout=20") as site:
        server = await site.add("one")
        streams = await begin(site, stories(1, 100))
        await asyncio.wrap_future(server.engine.with_engine(lambda engine: engine.renew(keep=True)))
        computed = (100 + len(streams[0].inbox)) // 16
        await end(site, streams)
        server.engine.started.result().model.rotations.fill_(torch.nan)
        assert (await finished(site.gateway.open(request(prompt(), 1))))[0].error
        await site.retire("one")
        assert len(files(tmp_path)) <= computed


@scene
async def test_an_adapter_hits_its_own_pages_alone(seeded, tmp_path):
    folder, model = seeded("llama")
    for seed in range(2):
        adapted(model, tmp_path / str(seed), seed=seed)
    stored, results = [store(tmp_path / str(seed), folder) for seed in range(2)], []
    async with Site(folder, kv_store=f"file://{tmp_path}?timeout=20") as site:
        for adapter in (stored[0], stored[1], stored[0]):
            server = await site.add("one")
            put_adapters([adapter], server.engine.started.result())
            server.offer_adapters({adapter[0]: 0})
            results.append(await site.ask(request(prompt(), adapter=adapter[0])))
            await site.retire("one")
    assert [cached for _, cached in results] == [0, 0, 192] and results[1][0] != results[0][0] == results[2][0]


@scene
async def test_data_parallel_lanes_hit_what_the_other_stored(seeded, tmp_path):
    async with Site(seeded("dots1")[0], kv_store=(f"file://{tmp_path}?timeout=20",), routing="round-robin") as site:
        await site.add_group("one", data_parallel_size=2, enable_expert_parallel=True)
        tokens, _ = await site.ask(asked := request(prompt(), 4))
        await until(lambda: len(files(tmp_path)) == 12)
        assert await site.ask(asked) == (tokens, 192)
        await until(lambda: all(lane.cached for lane in site.gateway.dispatcher.lanes))


@pytest.mark.parametrize("layout", [{"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}])
@scene
async def test_ranks_agree_on_the_hit_when_one_lacks_a_page(tiny_folder, tmp_path, layout):
    async with Site(tiny_folder, kv_store=(f"file://{tmp_path}?timeout=20",)) as site:
        await site.add_group("before", **layout)
        known = []
        for pages_in_all in (5, 6, 12):
            results = await site.ask(asked := request(prompt(16 * pages_in_all + 1), 4))
            await until(lambda count=pages_in_all: len(files(tmp_path)) == 2 * count)
            known.append(set(files(tmp_path)))
        site.groups.pop("before").__exit__()
        min(known[1] - known[0]).write_bytes(b"")
        group = await site.add_group("after", **layout)
        assert await site.ask(asked) == (results[0], 80)
        await until(lambda: not group.call("stats")[0].kv_usage)


# Faults


@pytest.mark.parametrize("kind", ["redis", "mooncake"])
@scene
async def test_serving_goes_on_while_a_store_hangs_or_is_killed(tiny_folder, tmp_path, quiet, monkeypatch, kind):
    monkeypatch.setattr(level, "RETRY_SECONDS", 0.05)
    with store_of(kind, tmp_path) as (url, daemon):
        async with Site(tiny_folder, kv_store=url + "&timeout=1") as site:
            server, asked = await site.add("one"), request(prompt(), 4)
            await site.ask(asked)
            await until(lambda: saved(server) == 12)
            for blow, cached in ((signal.SIGSTOP, 0), (signal.SIGCONT, 192), (signal.SIGKILL, 0)):
                daemon.process.send_signal(blow)
                await until(lambda: not reading(server, "down"))
                await flush(server)
                assert await site.ask(asked) == (quiet(asked), cached)
                assert reading(server, "down") == (not cached)
            await site.idle()


@pytest.mark.parametrize("call", ["has", "get"])
@scene
async def test_no_request_waits_out_a_store_that_is_slow_but_not_down(
    tiny_folder, tmp_path, quiet, monkeypatch, patience, call
):
    async with Site(tiny_folder, kv_store=f"file://{tmp_path}?timeout=60") as site:
        await stock(site, *(asked := [request(prompt(40, own), 2) for own in range(12)]))
        server = await site.add("after")
        await site.ask(request(prompt(100, 99), 1))
        patience.undo()
        with held_reads(monkeypatch, call):
            assert await asyncio.gather(*map(site.ask, asked)) == [(quiet(one), 0) for one in asked]
            assert not reading(server, "errors", "look_up") and not reading(server, "down")
        await site.idle()


@pytest.mark.parametrize("event", ["abort", "timeout", "flush", "new weights", "sleep"])
@scene
async def test_whatever_meets_a_load_the_others_go_on_and_the_pages_return(
    tiny_folder, tmp_path, quiet, monkeypatch, event
):
    def nap(engine):
        for parts in ({"kv_cache"}, set()):
            engine.runner.set_asleep(parts)
            engine.renew(keep=False)

    changes = {"sleep": nap, "new weights": lambda engine: engine.renew(keep=False)}
    async with Site(tiny_folder, kv_store=f"file://{tmp_path}?timeout={1 if event == 'timeout' else 30}") as site:
        await stock(site, asked := request(prompt()))
        server = await site.add("after")
        with held_reads(monkeypatch) as begun:
            stream = site.gateway.open(asked)
            await until(begun.is_set)
            assert await site.ask(other := request(range(15), 40)) == (quiet(other), 0)
            if event == "abort":
                site.gateway.dispatcher.abort(stream, [asked.id])
            elif event == "timeout":
                await until(lambda: not stream.unfinished)
            else:
                await (
                    flush(server)
                    if event == "flush"
                    else asyncio.wrap_future(server.engine.with_engine(changes[event]))
                )
        if event != "abort":
            assert bits(await finished(stream)) == quiet(asked)
        await site.idle()
        assert (await site.ask(asked))[0] == quiet(asked)


@scene
async def test_bits_hold_when_the_pool_and_the_store_are_both_too_small(tiny_folder, tmp_path, quiet):
    tiers = [f"memory://?size={20 * PAGE_BYTES}", f"file://{tmp_path}?size={60 * PAGE_BYTES}&compress=true"]
    async with Site(tiny_folder, kv_store=tiers, max_model_len=512, kv_cache_memory_bytes=40 * PAGE_BYTES) as site:
        servers, site.pace = [await site.add(name) for name in "ab"], 0.002
        for wave in range(5):
            numbers = range(12 * wave, 12 * wave + 12)
            asked = [request(prompt(100 + 37 * n % 200, wave + n % 3), 5 + 13 * n % 60, seed=n) for n in numbers]
            assert [tokens for tokens, _ in await asyncio.gather(*map(site.ask, asked))] == list(map(quiet, asked))
            await asyncio.gather(*map(flush, servers))
        await site.idle()
        assert sum(reading(server, "bytes", "load") for server in servers) > 0


# The choice, and the events


def test_pages_are_fetched_for_as_long_as_that_is_faster():
    assert pages_to_fetch([9.0] * 5, None) == 5
    assert pages_to_fetch([0.001] * 100 + [0.5] * 100, 0.03) == 100
    assert pages_to_fetch([0.5] + [0.001] * 100, 0.03) == 101
    assert pages_to_fetch([0.5] * 100, 0.03) == 0
    assert pages_to_fetch([0.0002] * 100, 0.0001) == 100  # within the margin
    assert load_seconds(10, 0.03) < load_seconds(20, 0.03) < load_seconds(20, None)
    assert answer_seconds(20, 0.001) < answer_seconds(20, 0.03) < answer_seconds(10**6, 0.03) == answer_seconds(1, None)


@scene
async def test_a_store_that_has_proved_slower_than_computing_is_passed_over(tiny_folder, tmp_path, quiet, monkeypatch):
    async with Site(tiny_folder, kv_store=f"file://{tmp_path}?timeout=20") as site:
        await stock(site, short := request(prompt(17, 1), 1), long := request(prompt(), 1))
        await site.add("after")
        get = FolderTier.get
        monkeypatch.setattr(FolderTier, "get", lambda *call: (threading.Event().wait(0.7), get(*call))[1])
        await site.ask(request(prompt(500, 2), 1))
        assert [await site.ask(one) for one in (short, long)] == [(quiet(short), 16), (quiet(long), 0)]


@scene
async def test_an_outside_router_can_follow_the_cache_by_the_documented_keys(tiny_folder):
    def digest(*parts):
        return hashlib.sha256(b"".join(len(part).to_bytes(8, "little") + part for part in parts)).digest()

    async with Site(tiny_folder) as site:
        server, follower = await site.add("one"), Follower(site.gateway.dispatcher)
        await site.ask(request(range(40), 1, cache_salt="salt"))
        (event,) = follower.events()
        keys = [digest(bytes.fromhex(event["model_hash"]), b"0:salt", b"")]
        for start in (0, 16):
            keys.append(digest(keys[-1], array("i", range(start, start + 16)).tobytes()))
        assert event["stored"] == sorted(key[:8].hex() for key in keys[1:]) and not list(follower.events())
        await flush(server)
        await until(lambda: not site.gateway.dispatcher.open_lanes()[0].cached)
        assert [(later["stored"], later["removed"]) for later in follower.events()] == [([], event["stored"])]
        await site.retire("one")
        assert list(follower.events()) == [{"type": "gone", "replica": "one", "lane": 0}]
