"""Adapters moving through replicas' slots, with real engines and sockets and no Ray."""

import asyncio
import contextlib
import json
import random
import weakref
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal.actors.lora.manager import LoraManager
from shoal.actors.lora.registry import LoraRegistry
from shoal.actors.lora.store import LoraStore
from shoal.actors.lora.worker_cache import WorkerLoraCache
from shoal.actors.policies.lora_paging import LoraDemand, ResidentLora, plan_lora_paging
from shoal.actors.protocol.lora_messages import LoraCatalog, LoraEntry
from shoal.actors.weights.store import WeightStore
from shoal.api.protocol.lora import LoraLoadOptions
from shoal.configs.errors import FleetError, RefusedError, StartupError
from shoal.configs.settings import build_model_settings
from shoal.engine.cache.manager import KVSnapshot
from shoal.models.lora.file import open_adapter
from tests.support.harness.engines import new_engine, output_bits, run_requests
from tests.support.harness.local_fleet import LocalFleet, collect_stream, make_request, wait_until
from tests.support.models.adapters import load_adapters, make_peft_model, store_adapter


def test_the_least_recently_used_goes_first_then_the_least_busy_and_a_pinned_one_last():
    resident = {
        "pinned": ResidentLora(1, 0, True, False, 0),
        "crowded": ResidentLora(1, 5, False, False, 1),
        "busy": ResidentLora(1, 1, False, False, 9),
        "recent": ResidentLora(1, 0, False, False, 8),
        "old": ResidentLora(1, 0, False, False, 2),
    }
    demands = [LoraDemand(name, 1, True) for name in "abcd"]
    assert plan_lora_paging(resident, demands[:1], 5, 99) == ({"old"}, ["a"])
    assert plan_lora_paging(resident, demands, 5, 99) == ({"old", "recent", "busy"}, ["a", "b"])
    assert plan_lora_paging(resident, [LoraDemand("large", 5, True)], 9, 5) == (set(resident), [])
    assert plan_lora_paging(resident, [LoraDemand("pin", 3, False)], 9, 5) == (set(), [])


@given(
    st.lists(
        st.builds(ResidentLora, st.integers(1, 4), st.integers(0, 2), st.booleans(), st.booleans(), st.just(0)),
        max_size=4,
    ),
    st.lists(st.tuples(st.integers(0, 7), st.integers(1, 16)), unique_by=lambda demand: demand[0]),
)
def test_a_plan_fits_and_serves_or_clears_the_way_for_the_first_demand(loras, wanted):
    resident = {str(i): lora for i, lora in enumerate(loras)}
    demands = [LoraDemand(str(i), size, True) for i, size in wanted]
    plan = plan_lora_paging(resident, demands, 4, 16)
    sizes = {demand.adapter: demand.size for demand in demands}
    staying = [lora.size for name, lora in resident.items() if lora.num_users or name not in plan.to_evict]
    assert len(staying) + len(plan.to_load) <= 4 and sum(staying) + sum(map(sizes.get, plan.to_load)) <= 16
    if demands and demands[0].adapter not in resident:
        assert plan.to_load[:1] == [demands[0].adapter] or any(resident[name].num_users for name in plan.to_evict)


@pytest.fixture(scope="module")
def adapter_store(seeded, tmp_path_factory):
    """The model's folder, a store with six adapters, and an engine that has them all."""
    (folder, base), home = seeded("llama"), tmp_path_factory.mktemp("store")
    stored = []
    for seed in range(6):
        peft_folder = tmp_path_factory.mktemp("adapter")
        make_peft_model(base, peft_folder, seed=seed, r=1 + 7 * seed)
        stored.append(store_adapter(peft_folder, folder, home))
    return folder, home, load_adapters(engine := new_engine(folder), *stored), engine


class Fleet(LocalFleet):
    def __init__(self, adapter_store, scratch, pinned=(), **settings):
        folder, self.home, self.ids, self._quiet = adapter_store
        super().__init__(folder, **{"max_loras": 2, "max_cpu_loras": 3} | settings)
        self._scratch = scratch
        self._pinned = pinned
        self.managers = {}
        self._tasks = []

    async def __aenter__(self):
        source = await LoraStore(self.home, "owner", durable=False).listen("127.0.0.1")
        self.catalog = LoraCatalog(source, {a: LoraEntry(a, "", i in self._pinned, 0) for i, a in enumerate(self.ids)})
        return self

    async def __aexit__(self, *_):
        await super().__aexit__()
        for task in self._tasks:
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task

    async def add(self, name, **settings):
        server, config = await super().add(name, **settings), build_model_settings(self.values | settings)
        cache = WorkerLoraCache(config, server, self._scratch)
        self.managers[name] = manager = LoraManager([cache], [cache], config.max_loras)
        assert await manager.apply_catalog(self.catalog) is None
        self._tasks.append(asyncio.create_task(manager.run()))
        return server

    def ask(self, nth, tokens=4, prompt=(1, 2, 3)):
        request = make_request(prompt, tokens, adapter="" if nth is None else self.ids[nth])
        return request, self.gateway.open(request)

    async def check(self, request, stream):
        assert output_bits(await collect_stream(stream)) == output_bits(run_requests(self._quiet, request)[request.id])


def test_random_traffic_through_two_slots_has_the_bits_of_a_quiet_run(adapter_store, tmp_path):
    async def main():
        async with Fleet(adapter_store, tmp_path, pinned=[0], max_loras=3, async_scheduling=True) as fleet:
            await fleet.add("a")
            await wait_until(lambda: fleet.managers["a"].stats().resident == (fleet.ids[0],))
            rng, calls = random.Random(0), []
            for _ in range(60):
                calls.append(fleet.ask(rng.choice([None, *range(6)]), rng.randrange(1, 30), [rng.randrange(256)] * 20))
                if rng.random() < 0.2:
                    request, stream = calls.pop(rng.randrange(len(calls)))
                    fleet.gateway.router.abort(stream, [request.id])
                await asyncio.sleep(rng.random() / 100)
                assert fleet.ids[0] in (resident := fleet.managers["a"].stats().resident) and len(resident) <= 3
            for call in calls:
                await fleet.check(*call)
            await fleet.idle()
            await wait_until(lambda: not fleet.managers["a"].stats().in_use)
            assert fleet.managers["a"].stats().num_loads > 6

    asyncio.run(main())


def test_waiting_for_a_slot_holds_up_no_other_call_and_is_not_starved(adapter_store, tmp_path):
    async def main():
        async with Fleet(adapter_store, tmp_path, max_loras=1, max_num_batched_tokens=16, max_num_seqs=4) as fleet:
            await fleet.add("a")
            fleet.pace, running = 0.01, fleet.ask(0, 1000)
            await running[1].next_outputs()
            waiting = [fleet.ask(1, prompt=[7] * 40) for _ in range(8)]
            await wait_until(lambda: fleet.managers["a"].stats().awaited)
            late = fleet.ask(0)
            await fleet.check(*fleet.ask(None))
            assert running[1].unfinished and not any(stream.pending_outputs for _, stream in [*waiting, late])
            fleet.pace = 0
            fleet.gateway.router.abort(running[1], [running[0].id])
            for call in [*waiting, late]:
                await fleet.check(*call)

    asyncio.run(main())


@pytest.mark.parametrize("how", ["migrated", "recomputed"])
def test_a_stream_keeps_its_bits_on_a_replica_that_has_never_had_its_adapter(adapter_store, tmp_path, how):
    async def main():
        async with Fleet(adapter_store, tmp_path) as fleet:
            source, fleet.pace = await fleet.add("a"), 0.02
            call = fleet.ask(3, 300, [9] * 50)
            await wait_until(lambda: call[1].pending_outputs)
            await fleet.add("b")
            await source.drain() if how == "migrated" else source.stop()
            fleet.pace = 0
            await fleet.check(*call)
            assert fleet.gateway.count("shoal_requests_moved_total", how=how) == 1

    asyncio.run(main())


def test_routing_prefers_the_replica_that_has_the_adapter(adapter_store, tmp_path):
    async def main():
        async with Fleet(adapter_store, tmp_path) as fleet:
            await fleet.add("a"), await fleet.add("b")
            for nth in random.Random(0).choices(range(3), k=20):
                await fleet.check(*fleet.ask(nth))
            assert sum(manager.stats().num_loads for manager in fleet.managers.values()) == 3

    asyncio.run(main())


def test_a_damaged_or_oversized_adapter_fails_only_its_own_requests_and_sleep_empties_the_slots(
    adapter_store, tmp_path
):
    async def main():
        path = adapter_store[1] / f"{adapter_store[2][1]}.safetensors"
        whole = path.read_bytes()
        async with Fleet(adapter_store, tmp_path, lora_memory_bytes=400_000) as fleet:
            await fleet.add("a")
            path.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
            try:
                assert "is damaged" in (await collect_stream(fleet.ask(1)[1]))[0].error
            finally:
                path.write_bytes(whole)
            assert "no room" in (await collect_stream(fleet.ask(5)[1]))[0].error
            await fleet.check(*fleet.ask(1))
            await fleet.idle()
            await fleet.managers["a"].set_asleep(True)
            await wait_until(lambda: not fleet.managers["a"].stats().resident)

    asyncio.run(main())


def test_host_memory_keeps_only_the_most_recent(adapter_store, tmp_path):
    async def main():
        async with Fleet(adapter_store, tmp_path, max_loras=1, max_cpu_loras=3) as fleet:
            bank, packed = (await fleet.add("a")).engine_loop.started.result().model.lora_bank, []
            real_pack = bank.pack

            def recording_pack(headers):
                block = real_pack(headers)
                packed.append(weakref.ref(block))
                return block

            bank.pack = recording_pack
            for nth, reads in [(0, 1), (1, 2), (2, 3), (0, 3), (3, 4), (0, 4), (2, 4), (1, 5)]:
                await fleet.check(*fleet.ask(nth))
                assert len(packed) == reads and sum(bool(alive()) for alive in packed) == min(reads, 3)

    asyncio.run(main())


def test_kv_that_was_brought_waits_for_its_adapter_but_gives_way_to_those_that_can_run(adapter_store):
    folder, home, (adapter, *_), _ = adapter_store
    engine = new_engine(folder, max_model_len=256, kv_cache_memory_bytes=1 << 20)

    def bring(pages):
        engine.lora_slots.set_slots({})
        engine.received_snapshots["before"] = KVSnapshot(40, engine.cache.allocate_for_transfer(pages), [])
        engine.add_request(resumed := make_request([1] * 41, 1, adapter=adapter, resumes_from="before"))
        return resumed

    resumed = bring(3)
    run_requests(engine, make_request([2] * 20))
    load_adapters(engine, (adapter, home / f"{adapter}.safetensors"))
    assert run_requests(engine)[resumed.id][0].prefill.cached_tokens == 40

    resumed, held_pages = bring(3), engine.cache.allocate_for_transfer(engine.cache.num_pages)
    while engine.cache.num_free_pages > 3:
        held_pages += engine.cache.allocate_for_transfer(1)
    assert (
        len(run_requests(engine, large := make_request([3] * 70, 2))[large.id]) == 2 and engine.stats().preemptions == 1
    )


class FleetWithRegistry(Fleet):
    """A fleet with a `LoraRegistry`, and one fake gateway that reports the adapter ids in `used` as in use."""

    async def __aenter__(self):
        lora_store, self.used = LoraStore(self._scratch / "store", "owner", durable=False), set()
        self.settings, source = build_model_settings(self.values), await lora_store.listen("127.0.0.1")
        weight_store = WeightStore(self._scratch / "weights", "owner", durable=False)
        coordinator = SimpleNamespace(
            settings=self.settings,
            weight_store=weight_store,
            required_replica_ids=self.managers.keys,
            gateway_ids=lambda: ["gateway"],
        )
        self.registry = LoraRegistry(coordinator, lora_store, source, self.managers.keys, lambda name: False)
        self.catalog = self.registry.catalog()
        self._follow(self.registry.gateways, "gateway", self._on_catalog)
        return self

    async def add(self, name):
        server = await super().add(name)
        self._follow(self.registry.replicas, name, self.managers[name].apply_catalog)
        return server

    async def _on_catalog(self, catalog):
        self.catalog = catalog
        return self.used

    def _follow(self, long_poll, subscriber_id, apply):
        async def follow(serial=None, answer=None):
            while True:
                serial, catalog = await long_poll.poll(subscriber_id, serial, answer)
                answer = await apply(catalog)

        self._tasks.append(asyncio.create_task(follow()))

    async def load(self, model, **config):
        make_peft_model(model, folder := self._scratch / "adapter", **config)
        return await self.registry.load(LoraLoadOptions(lora_name="x", load_inplace=True), str(folder), (str(folder),))


def test_a_load_that_one_replica_cannot_take_changes_none_and_a_file_stays_while_it_is_used(
    adapter_store, seeded, tmp_path, monkeypatch
):
    async def main():
        async with FleetWithRegistry(adapter_store, tmp_path) as fleet:
            await fleet.add("a")
            backend = (await fleet.add("b")).engine_loop.started.result().backend
            first, registry = await fleet.load(seeded("llama")[1]), fleet.registry
            with monkeypatch.context() as patch, pytest.raises(FleetError, match=r"could not take.*no memory"):
                patch.setattr(backend, "new_block", Mock(side_effect=OSError("no memory")))
                await fleet.load(seeded("llama")[1], seed=1)
            assert fleet.catalog.entries["x"].id == registry.entries["x"].id == first
            assert (await collect_stream(fleet.gateway.open(make_request([1], adapter=first))))[
                -1
            ].finish_reason == "length"

            fleet.used.add(first)
            last = await fleet.load(seeded("llama")[1], seed=2)
            await wait_until(
                lambda: registry.schedule_garbage_collection() or len(registry.lora_store.stored_ids()) < 3
            )
            assert registry.lora_store.stored_ids() == {first, last}
            fleet.used.clear()
            await wait_until(
                lambda: registry.schedule_garbage_collection() or registry.lora_store.stored_ids() == {last}
            )

    monkeypatch.setattr("shoal.actors.lora.registry.GRACE_SECONDS", 0)
    asyncio.run(main())


def test_settings_that_a_loaded_adapter_would_not_fit_are_refused(adapter_store, seeded, tmp_path):
    async def main():
        folder, moe_model = seeded("mixtral")
        async with FleetWithRegistry(
            (folder, *adapter_store[1:]), tmp_path, tensor_parallel_size=2, enable_expert_parallel=True
        ) as fleet:
            await fleet.load(moe_model)
            await fleet.registry.check_settings(replace(fleet.settings, all2all_backend="deepep"))
            await fleet.load(moe_model, target_modules=["w2"])
            for name, value in {"all2all_backend": "deepep", "max_loras": 0, "lora_memory_bytes": 9}.items():
                with pytest.raises(RefusedError, match=f"'x'.*--{name.replace('_', '-')}"):
                    await fleet.registry.check_settings(replace(fleet.settings, **{name: value}))

    asyncio.run(main())


def test_a_store_of_format_1_opens_and_a_later_one_is_refused(tmp_path):
    for path in (Path(__file__).parents[2] / "data/adapters-1").iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    lora_store = LoraStore(tmp_path, "owner", durable=True)
    ((name, entry),) = lora_store.index.entries.items()
    assert (name, entry.pinned, lora_store.stored_ids()) == ("tuned", True, {entry.id})
    headers = open_adapter(tmp_path / f"{entry.id}.safetensors", entry.id)
    assert headers["model.layers.0.self_attn.k_proj.B"].shape == (64, 16)
    (tmp_path / "adapters.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(StartupError, match="format version 2"):
        LoraStore(tmp_path, "owner", durable=True)


def test_a_pinned_adapter_does_not_give_way_while_the_others_have_only_just_come():
    resident = {name: ResidentLora(1, 0, name == "pinned", False, 0) for name in ("pinned", "new")}
    demands = [LoraDemand("new", 1, True), LoraDemand("next", 1, True), LoraDemand("pinned", 1, False)]
    assert plan_lora_paging(resident, demands, 2, 9) == (set(), [])
