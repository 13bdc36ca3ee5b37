"""The page format, and each kind of tier on its real medium."""

import asyncio
import errno
import fcntl
import hashlib
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import redis
import torch
from hypothesis import given
from hypothesis import strategies as st

from shoal.configs.errors import StartupError
from shoal.configs.stores import absolute_store_url, parse_store_urls
from shoal.engine.cache.stores import tier_client
from shoal.engine.cache.stores.folder import SUBFOLDER, FolderTier
from shoal.engine.cache.stores.format import decode_page, encode_page
from shoal.engine.cache.stores.store import TieredKVStore
from shoal.engine.worker.kv_pool import KVPool
from shoal.kernels.cpu.backend import CpuBackend
from shoal.kernels.interface.shapes import Heads
from shoal.kernels.reference.backend import ReferenceBackend
from tests.support.harness.local_fleet import async_test, wait_until
from tests.support.services.kv_stores import redis_server, running_store

SIZE = 20_000
TICK = 0.011  # files used within one have the same time
KINDS = ["memory", "file", "redis", "mooncake"]
KEYS = [hashlib.sha256(bytes([n])).digest() for n in range(200)]


def page(key):
    return random.Random(key).randbytes(SIZE)


async def opened(*urls, share=b""):
    warnings = []
    store = TieredKVStore(parse_store_urls(urls), share, [SIZE], 2, "127.0.0.1", warnings.append)
    await store.open()
    return store, warnings


async def save(store, keys):
    await store.save(keys, list(map(page, keys)))


async def count(store, keys):
    """Of the leading pages that it has, each of which must be right."""
    pages = await store.load(keys)
    assert list(map(bytes, pages)) == list(map(page, keys[: len(pages)]))
    return len(pages)


def on_disk(folder):
    total = 0
    for path in [folder, *Path(folder).rglob("*")]:
        try:
            total += os.stat(path).st_blocks * 512
        except FileNotFoundError:
            continue
    return total


# The format


@given(st.binary(min_size=4, max_size=400), st.sampled_from([0, 2, 4]), st.data())
def test_a_page_opens_only_whole_and_under_its_own_key(data, planes, choices):
    data = data[: len(data) // 4 * 4]
    sealed = encode_page(KEYS[0], data, planes)
    assert bytes(decode_page(KEYS[0], sealed, len(data))) == data
    at, flipped = choices.draw(st.integers(0, len(sealed) - 1)), bytearray(sealed)
    flipped[at] ^= 1 << choices.draw(st.integers(0, 7))
    for spoiled in (bytes(flipped), sealed[:at], sealed + b"\0"):
        assert decode_page(KEYS[0], spoiled, len(data)) is None
    assert decode_page(KEYS[1], sealed, len(data)) is None and decode_page(KEYS[0], sealed, len(data) + 4) is None


def test_compression_shrinks_numbers_such_as_kv_has():
    data = torch.randn(SIZE, generator=torch.manual_seed(0)).bfloat16().view(torch.uint8).numpy().tobytes()
    assert len(encode_page(KEYS[0], data, 2)) < 0.75 * len(data)


@async_test
async def test_pages_that_format_1_stored_still_load(tmp_path):
    (tmp_path / SUBFOLDER).mkdir()
    for stored in (Path(__file__).parents[2] / "data/kv-pages-1").iterdir():
        (tmp_path / SUBFOLDER / stored.name).write_bytes(stored.read_bytes())
    store = TieredKVStore(parse_store_urls([f"file://{tmp_path}"]), b"share", [256], 2, "127.0.0.1", print)
    await store.open()
    assert list(map(bytes, await store.load(KEYS[:2]))) == [bytes(range(256)), bytes(range(64)) * 4]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("number", [torch.nan, -torch.nan, torch.inf, -torch.inf])
def test_a_page_that_is_not_finite_is_not_given_out(dtype, number):
    pool = KVPool(ReferenceBackend(dtype), 2, dict.fromkeys(range(2), Heads(2, 2, 16)))
    for cache in pool.caches.values():
        cache[:, 0], cache[:, 1] = torch.finfo(dtype).max, torch.finfo(dtype).min
    pool.caches[1][1, 1, 5, 1, 3] = number
    assert [data is not None for data in pool.read_pages([0, 1])] == [True, False]


@pytest.mark.parametrize("backend", [CpuBackend, ReferenceBackend])
def test_heads_move_between_pools_that_have_different_ones(backend):
    device = backend(torch.float32)
    whole, part, again = (KVPool(device, 3, {0: Heads(kv, kv, 16)}) for kv in (3, 2, 3))
    whole.caches[0].normal_()
    part.write_layer(0, [2, 0], whole.read_layer(0, [0, 1], slice(1, 3)).reshape(-1))
    again.write_layer(0, [0, 1], part.read_layer(0, [2, 0]).reshape(-1), slice(1, 3))
    again.write_layer(0, [0, 1], whole.read_layer(0, [0, 1], slice(0, 1)).reshape(-1), slice(0, 1))
    assert torch.equal(again.caches[0][:2], whole.caches[0][:2])


# URLs


def test_urls_name_their_tiers():
    urls = ["memory://?size=1.5GiB", "file:///a%20b#c?size=2GB&compress=1", "file://localhost/d", "mooncake://h"]
    tiers = parse_store_urls([*urls, "valkeys://u:p@h:1/2?ttl=60&timeout=.5"])
    assert [(tier.name, tier.location, tier.size) for tier in tiers] == [
        ("memory", "", 3 << 29),
        ("file", "/a b#c", 2 * 10**9),
        ("file-2", "/d", 32 << 30),
        ("mooncake", "h:50051", 1 << 30),
        ("redis", "rediss://u:p@h:1/2", 0),
    ]
    assert (tiers[1].compress, tiers[4].ttl, tiers[4].timeout) == (True, 60, 0.5)
    assert parse_store_urls([absolute_store_url("file://a%3Fb?size=1GB")])[0].location == str(Path.cwd() / "a?b")


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("/var/cache", "must begin with"),
        ("s3://bucket", "must begin with"),
        ("file://", "must name a folder"),
        ("memory://4GiB", "only options"),
        ("file:///a?size=lots", "like 4GiB"),
        ("file:///a?ttl=5", "only the options size"),
        ("file:///a?compress=perhaps", "true or false"),
        ("file:///a?timeout=0", "from 0.01 to 60"),
        ("redis://:hunter2@host?size=1GB", "maxmemory"),
        ("redis://:hunter2/x@host", "percent-encoded"),
        ("redis://:hunter2?x@host", "only the options"),
        ("redis://:hunter2@host?password_file=/a", "not both"),
        ("redis://host?password_file=a", "absolute path"),
        ("redis://host/zero", "database's number"),
        ("mooncake://", "must name a host"),
    ],
)
def test_a_bad_url_is_refused_with_its_cause_and_without_its_password(url, cause):
    with pytest.raises(StartupError, match=cause) as caught:
        parse_store_urls([url])
    assert "hunter2" not in str(caught.value)


@async_test
async def test_a_cap_that_holds_no_prefix_is_refused():
    with pytest.raises(StartupError, match="at least 160,000 bytes"):
        await opened("memory://?size=100kB")


# Tiers


@pytest.mark.parametrize("kind", KINDS)
@async_test
async def test_a_tier_gives_leading_pages_and_drops_spoiled_ones(tmp_path, kind):
    with running_store(kind, tmp_path) as (url, _):
        store, warnings = await opened(url + "&compress=true")
        await save(store, KEYS[:5] + KEYS[6:9])
        assert await count(store, KEYS[:9]) == 5
        costs, lacking = await store.look_up(KEYS[3:12], num_cached=3)
        assert (len(costs), lacking) == (3, [2]) and min(costs) > 0

        tier, (own,) = store._tier_clients[0].tier, store._storage_keys(KEYS[2:3])
        (sealed,) = tier.get([own])
        tier.delete([own])
        tier.put({own: sealed[:-1]})
        assert await count(store, KEYS[:5]) == 2
        await save(store, KEYS[:5])
        assert await count(store, KEYS[:5]) == 5
        assert store.metrics()["errors", kind, "verify"] == 1 and not warnings
        store.close()


@pytest.mark.parametrize("kind", ["memory", "file"])
@async_test
async def test_what_is_in_use_outlasts_three_times_the_cap(tmp_path, kind):
    with running_store(kind, tmp_path) as (url, _):
        store, _ = await opened(url + "&size=1MB")
        await save(store, KEYS[:5])
        for start in range(5, 200, 5):
            await save(store, KEYS[start : start + 5])
            await asyncio.sleep(TICK)
            await store.look_up(KEYS[:5], num_cached=5)
        kept = [await count(store, [key]) for key in KEYS]
        assert all(kept[:5] + kept[-20:]) and 30 <= sum(kept) <= 10**6 // SIZE


@async_test
async def test_a_slower_tier_fills_a_faster_one_by_a_load_or_a_prefetch(tmp_path):
    disk, _ = await opened(f"file://{tmp_path}")
    await save(disk, KEYS[:20])
    assert await count((await opened(f"file://{tmp_path}", share=b"another rank"))[0], KEYS[:20]) == 0
    both, _ = await opened("memory://", f"file://{tmp_path}")
    assert await count(both, KEYS[:10]) == 10
    await both.prefetch(KEYS[10:20])
    await wait_until(lambda: both.metrics().get(("bytes", "memory", "save"), 0) > 20 * SIZE)
    await both.look_up(KEYS[:30])
    readings = both.metrics()
    assert [readings["hits", tier, ""] for tier in ("memory", "file")] == [20, 0] and readings[
        "queries", "file", ""
    ] == 30


def test_many_writers_keep_a_folder_under_its_cap_and_leave_other_files_alone(tmp_path):
    (url,), done = parse_store_urls([f"file://{tmp_path}?size=1MB"]), threading.Event()
    tiers = [FolderTier(url, "", print) for _ in range(4)]
    for tier in tiers:
        tier.open()
    (tmp_path / SUBFOLDER / "notes.txt").touch()
    (tmp_path / SUBFOLDER / "ledger").write_bytes(b"\xef\xbb\xbfnot a ledger at all\r\n")
    (tmp_path / SUBFOLDER / f"{'0' * 64}.{'0' * 16}.draft").write_bytes(bytes(500_000))  # of a writer that died

    def write(number):
        for keys in (random.Random(number * 100 + turn).sample(KEYS, 6) for turn in range(25)):
            tiers[number].put({key: page(key) for key in keys})
            assert all(got in (None, page(key)) for key, got in zip(keys, tiers[number - 1].get(keys), strict=True))

    def watch():
        sizes = []
        while not done.wait(0.002):
            with tiers[0]._locked():  # so that nothing is evicted and replaced within one count
                sizes.append(on_disk(tmp_path))
        return max(sizes)

    with ThreadPoolExecutor(5) as pool:
        most = pool.submit(watch)
        try:
            list(pool.map(write, range(4)))
        finally:
            done.set()
    assert 800_000 < most.result() <= 10**6
    assert (tmp_path / SUBFOLDER / "notes.txt").exists() and not list(tmp_path.rglob("*.draft"))


@pytest.mark.parametrize("fault", ["full", "locked"])
@async_test
async def test_a_folder_that_takes_no_writes_is_still_read(tmp_path, monkeypatch, fault):
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    store, warnings = await opened(f"file://{tmp_path}?timeout=0.3")
    await save(store, KEYS[:30])
    await asyncio.sleep(TICK)
    await store.look_up(KEYS[:10])
    with (tmp_path / SUBFOLDER / "ledger").open() as ledger:
        monkeypatch.setattr(os, "replace", refuse) if fault == "full" else fcntl.flock(ledger, fcntl.LOCK_EX)
        await save(store, KEYS[30:40])
    assert ("No space left" if fault == "full" else "holds the folder's lock") in warnings[0]
    assert await count(store, KEYS[:10]) == 10 and not list(tmp_path.rglob("*.draft"))


@pytest.mark.parametrize("kind", ["redis", "mooncake"])
@async_test
async def test_a_server_that_is_frozen_at_the_start_is_used_once_it_answers(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(tier_client, "RETRY_SECONDS", 0.05)
    with running_store(kind, tmp_path) as (url, server):
        server.process.send_signal(signal.SIGSTOP)
        store, warnings = await opened(url + "&timeout=0.5")
        await save(store, KEYS[:3])
        assert await store.look_up(KEYS[:3]) == ([], []) and store.metrics()["down", kind, ""] == 1
        server.process.send_signal(signal.SIGCONT)
        await wait_until(lambda: warnings[-1] == f"the {kind} store is up again")
        await save(store, KEYS[:3])
        assert await count(store, KEYS[:3]) == 3 and f"the {kind} store is down" in warnings[0]
        store.close()


@async_test
async def test_redis_pages_expire_and_its_refusals_are_told_without_secrets(tmp_path):
    with redis_server("--requirepass", "right", "--maxmemory-policy", "noeviction", "--maxmemory", "3mb") as server:
        store, warnings = await opened(f"redis://:wrong-one@127.0.0.1:{server.port}")
        store.close()
        assert "password" in warnings[0] and "wrong-one" not in warnings[0]
        (tmp_path / "password").write_bytes(b"\xef\xbb\xbfright\r\n\r\n")
        store, warnings = await opened(f"valkey://127.0.0.1:{server.port}/3?ttl=500&password_file={tmp_path}/password")
        await save(store, KEYS[:3])
        client = redis.Redis(port=server.port, host="127.0.0.1", password="right", db=3)
        assert [400 < client.ttl(key) <= 500 for key in client.keys()] == [True] * 3  # noqa: SIM118
        await asyncio.gather(*(save(store, KEYS[start : start + 50]) for start in range(0, 200, 50)))
        assert "allkeys-lru" in warnings[0] and "maxmemory" in warnings[1] and len(warnings[1]) < 200
        assert await count(store, KEYS[:3]) == 3
