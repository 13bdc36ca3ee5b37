"""Weights that are staged on the replicas' nodes. Each node's store is the real one, in this process."""

import asyncio
import shutil
from dataclasses import replace

import pytest
import torch

from shoal.actors.controller import loops
from shoal.actors.controller.serve import ClusterNode
from shoal.actors.policies.weight_placement import HEAD, StagingPlan, choose_replica, plan_copies, plan_staging
from shoal.actors.protocol.weight_messages import GatewayRequestCounts, ReplicaTarget
from shoal.actors.weights.nodes import copier, table
from shoal.actors.weights.nodes.node_store import NodeStore
from shoal.actors.weights.nodes.store_handles import LocalNodeStore
from shoal.api.protocol.training import UpdateOptions
from shoal.client.http_client import ClientError, FleetHttpClient
from shoal.client.tensor_pieces import get_named_tensors, group_into_buckets, iter_tensor_pieces
from shoal.configs.engine import EngineConfig
from shoal.configs.errors import FleetError, RefusedError
from shoal.configs.layout import read_parallel_layout
from shoal.models.config import read_model_config
from shoal.models.loading.manifest import layout_files
from tests.support.harness.controller import EMPTY_NODE, NODE, ControllerHarness, wait_until
from tests.support.harness.engines import new_engine
from tests.support.harness.local_fleet import async_test
from tests.support.harness.weight_updates import (
    SMALL_SETTINGS,
    WeightUpdateHarness,
    make_bucket,
    make_buckets,
    make_current,
    sample_output,
)
from tests.support.models.checkpoints import tiny_checkpoint
from tests.support.models.quantized import quantized_checkpoint

NORM = "model.norm.weight"
A, B = (ClusterNode(letter * 56, f"192.0.2.{20 + i}", NODE.resources) for i, letter in enumerate("ab"))
SPLIT = StagingPlan("a", {"model.layers.1.": "b"})


@pytest.fixture(autouse=True)
def disks(monkeypatch, tmp_path):
    """The folder in which each node has a folder, named for its id's first letter."""

    def start_store(node_id, location):
        return LocalNodeStore(NodeStore(tmp_path / "disks" / node_id[0]), "127.0.0.1")

    monkeypatch.setattr(table, "RemoteNodeStore", start_store)
    monkeypatch.setattr(loops, "REPAIR_INTERVAL_SECONDS", 0.02)
    monkeypatch.setattr(copier, "_DELAY_SECONDS", 0)
    return tmp_path / "disks"


def stored_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.safetensors"))


class SplitStore(WeightUpdateHarness):
    """A store whose checkpoint and updates are staged on the nodes "a" and "b", and a worker on a third."""

    def __init__(self, folder, scratch, spans_nodes=False, **settings):
        super().__init__(folder, scratch, **settings)
        self._spans_nodes = spans_nodes

    async def __aenter__(self):
        self.store = replace(await self.weight_store.listen("127.0.0.1"), marker="elsewhere")
        self.model_config = await self.weight_store.import_checkpoint(self.config, [], "a")
        await self.updater.start(self.config, self.target(), "127.0.0.1", self._spans_nodes)
        return self

    async def __aexit__(self, *_):
        self.weight_store.close_store()

    def target(self, **fields):
        addresses = self.weight_store.nodes.addresses()
        holders = tuple(node.files for node in addresses[:-1])
        slice_servers = tuple(node.slices for node in addresses)
        return ReplicaTarget(self.engine_state, self.store, holders=holders, slice_servers=slice_servers, **fields)

    async def open(self):
        update = self.weight_store.open_staging(self.config, self.model_config, SPLIT)
        nodes = (await update.accept_uploads())["nodes"]
        return update, [FleetHttpClient(node["url"], None, node["key"], 30) for node in nodes]

    async def push(self, weights, sent=None):
        def node_for(name):
            return int(name.startswith("model.layers.1."))

        update, nodes = await self.open()
        pieces = iter_tensor_pieces(get_named_tensors(weights)[0], torch.float32, False, is_leader=True, gather=False)
        for bucket in group_into_buckets(pieces, 60_000, destination=node_for):
            node = node_for(bucket[0].name)
            await update.add_received(node, await send(nodes[node], make_bucket(*bucket, sent=sent)))
        return await make_current(self.weight_store, update)


async def send(node, bucket):
    return (await asyncio.to_thread(node.upload, "/", memoryview(bucket)))["name"]


@pytest.mark.parametrize(("family", "spans_nodes"), [("qwen2", False), ("qwen2", True), ("qwen3_moe", True)])
@async_test
async def test_an_update_that_is_split_over_nodes_equals_a_fresh_start(seeded, tmp_path, disks, family, spans_nodes):
    async with SplitStore(seeded(family)[0], tmp_path, spans_nodes) as harness:
        sent = {}
        model = tiny_checkpoint(tmp_path / "new", family, seed=1)
        await harness.apply_state(manifest=await harness.push(model, sent))
        assert harness.answer() == sample_output(new_engine(tmp_path / "new", **SMALL_SETTINGS))
        with torch.no_grad():
            for tensor in model.parameters():
                tensor.view(-1)[::9] *= -1
        model.save_pretrained(tmp_path / "new")
        manifest = await harness.push(model, sent)

        # After the first phase, the worker needs no other node.
        assert not (await harness.updater.prepare(harness.engine.runner, harness.target(next_manifest=manifest))).error
        assert stored_bytes(disks / "a") and stored_bytes(disks / "b")
        shutil.rmtree(disks)
        await harness.apply_state(manifest=manifest)
        assert harness.answer() == sample_output(new_engine(tmp_path / "new", **SMALL_SETTINGS))
        assert not stored_bytes(tmp_path / "store")
        assert bool(stored_bytes(tmp_path / "node")) != spans_nodes


@async_test
async def test_no_slice_is_sent_of_a_damaged_tensor(tiny_folder, tmp_path, disks):
    async with SplitStore(tiny_folder, tmp_path, spans_nodes=True) as harness:
        manifest = await harness.push({NORM: torch.ones(96)})
        path = disks / "a" / harness.weight_store.manifest(manifest).tensors[NORM].file.name
        path.write_bytes(path.read_bytes()[:-1] + b"\1")
        plan = await harness.updater.prepare(harness.engine.runner, harness.target(next_manifest=manifest))
        assert "no node could send an intact tensor" in str(plan.error)


@async_test
async def test_a_node_takes_buckets_only_with_an_open_updates_key_and_within_its_budget(tiny_folder, tmp_path):
    async with SplitStore(tiny_folder, tmp_path) as harness:
        update, (node, other) = await harness.open()
        (bucket,) = make_buckets({NORM: torch.ones(96)})
        name = await send(node, bucket)
        for number, unknown in ((1, name), (0, f"../a/{name}"), (2, name)):
            with pytest.raises(RefusedError, match=r"no bucket|no node"):
                await update.add_received(number, unknown)
        with pytest.raises(ClientError, match="no such update"):
            await send(replace(node, key=other.key), bucket)
        with pytest.raises(ClientError, match="over its budget"):
            await send(node, bytes(64 << 20))
        await update.add_received(0, name)
        with pytest.raises(RefusedError, match="a bucket that was sent to a node failed"):
            await update.seal({})
        harness.weight_store.close_staging(update)
        await asyncio.sleep(0)
        with pytest.raises(ClientError, match="no such update"):
            await send(node, bucket)


@async_test
async def test_the_head_reads_the_config_of_a_quantized_model_whose_weights_it_lacks(tmp_path):
    gptq_folder, _ = quantized_checkpoint(tmp_path / "model", "gptq")
    async with SplitStore(gptq_folder, tmp_path) as harness:
        store = harness.weight_store
        manifest = store.manifest(await harness.push({NORM: torch.ones(harness.model_config.spec.hidden_size)}))
        stored = read_model_config(store.config_for_current(harness.config))
        assert stored.quant_plan.fingerprint == read_model_config(harness.config).quant_plan.fingerprint
        assert layout_files(manifest.tensors, manifest.quant_forms)
        assert stored_bytes(tmp_path / "store") < stored_bytes(gptq_folder) / 10


def test_each_layer_is_staged_within_its_stage_unless_a_replica_fits_on_one_node(seeded):
    config = EngineConfig(model=str(seeded("llama", num_hidden_layers=4)[0]), device="cpu", pipeline_parallel_size=2)
    plan = plan_staging("ab", read_model_config(config).spec, read_parallel_layout(config), source_node=None)
    first_stage = plan.by_prefix["model.embed_tokens.weight"]
    layers = [plan.by_prefix[f"model.layers.{layer}."] for layer in range(4)]
    assert layers == sorted(layers, key=lambda node: node != first_stage)
    assert (layers[0], layers[-1]) == (first_stage, plan.main_node) and sorted(plan.nodes) == ["a", "b"]
    replicas = [["a", "b"], ["d"], ["c"], [HEAD]]
    assert [choose_replica(replicas, source_node) for source_node in (None, "a", "d")] == [[HEAD], [HEAD], ["d"]]


def test_copies_go_to_the_head_only_if_the_replicas_have_too_few_nodes():
    assert plan_copies("xy", {"a": {"x", "y"}, "b": {"x", "y"}}, 2) == {}
    assert plan_copies("xy", {"a": {"x"}, "b": {"y"}}, 2) == {"a": ["y"], "b": ["x"]}
    assert plan_copies("xy", {"a": {"x", "y"}}, 2) == {HEAD: ["x", "y"]}


class RemoteFleet(ControllerHarness):
    """A controller whose replica is on the node A. While `copying` is clear, nothing is copied behind a commit."""

    def __init__(self, folder, monkeypatch):
        super().__init__(folder, monkeypatch)
        self.nodes = [NODE, EMPTY_NODE, A, B]
        self.rank_nodes = [A]
        self.copying = asyncio.Event()
        monkeypatch.setattr(copier.WeightCopier, "_copy_and_release", self._when_copying())

    def _when_copying(self, copy_and_release=copier.WeightCopier._copy_and_release):
        async def gated(weight_copier):
            await self.copying.wait()
            await copy_and_release(weight_copier)

        return gated

    @property
    def store(self):
        return self.controller._manager.model_controls["m"].coordinator.weight_store

    async def norm_in_store(self):
        return (await self.controller.peek_weights("m", NORM, 1))[0]

    async def lose(self, node, disks):
        self.nodes = [other for other in self.nodes if other != node]
        shutil.rmtree(disks / node.id[0])
        await wait_until(lambda: node.id not in self.store.nodes.node_ids())


@pytest.fixture
def model(tiny_folder):
    return {"model": tiny_folder, "served-model-name": "m"}


@async_test
async def test_a_version_is_copied_to_the_state_folder_behind_its_commit(model, tmp_path, monkeypatch, disks):
    async with RemoteFleet(tmp_path / "state", monkeypatch) as fleet:
        await fleet.apply(model)
        await fleet.push(2)
        assert (await fleet.status())["durable_weight_version"] == "default" and not stored_bytes(fleet.folder)
        await fleet.restart()
        assert await fleet.norm_in_store() == 2 and not (await fleet.status())["lost"]
        fleet.copying.set()
        await wait_until(lambda: not any(map(fleet.store.files_off_the_head, fleet.store.saved_versions())))
        await wait_until(lambda: not fleet.store.state.last_durable)
    shutil.rmtree(disks)
    async with ControllerHarness(tmp_path / "state", monkeypatch) as later:
        await later.apply(model)
        assert later.norm() == 2 and (await later.status())["previous_weight_version"] == "default"


@pytest.mark.parametrize(("was_saved", "label", "norm"), [(True, "1", 2), (False, "default", None)])
@async_test
async def test_a_cluster_that_ends_before_the_copy_restarts_on_the_last_durable_version(
    model, tmp_path, monkeypatch, was_saved, label, norm
):
    async with RemoteFleet(tmp_path / "state", monkeypatch) as fleet:
        await fleet.apply(model)
        await fleet.push(2)
        if was_saved:
            assert await fleet.controller.make_weights_durable("m") == "1"
        await fleet.push(3)
        await fleet.push(4)
    async with ControllerHarness(tmp_path / "state", monkeypatch) as later:
        await later.apply(model)
        assert (later.norm(), (await later.status())["weight_version"]) == (norm, label)
        assert any("version 3 of the weights had not been saved" in text for text in await later.events())


@async_test
async def test_a_fleet_that_is_stopped_saves_its_weights_first(model, tmp_path, monkeypatch):
    async with RemoteFleet(tmp_path / "state", monkeypatch) as fleet:
        await fleet.apply(model)
        await fleet.push(2)
        await fleet.controller.close()
    async with ControllerHarness(tmp_path / "state", monkeypatch) as later:
        await later.apply(model)
        assert later.norm() == 2


@async_test
async def test_the_loss_of_every_holder_before_the_copy_is_reported_and_can_be_rolled_back(
    model, tmp_path, monkeypatch, disks
):
    async with RemoteFleet(tmp_path / "state", monkeypatch) as fleet:
        await fleet.apply(model)
        await fleet.push(2)
        await fleet.controller.make_weights_durable("m")
        await fleet.push(3)
        await fleet.push(4)
        await fleet.lose(A, disks)
        await wait_until(lambda: fleet.store.current_damage)
        status = await fleet.status()
        assert status["weight_version"] == "3" and "or it is rolled back to 1" in status["lost"][0]
        with pytest.raises(FleetError, match="lost version 3"):
            await fleet.controller.make_weights_durable("m")
        assert (await fleet.controller.roll_back_weights("m", UpdateOptions()))["weight_version"] == "1"
        assert fleet.norm() == 2 and not (await fleet.status())["lost"]


@async_test
async def test_without_a_state_dir_two_nodes_keep_a_version_and_the_head_steps_in_for_one(
    model, tmp_path, monkeypatch, disks
):
    async with RemoteFleet(tmp_path / "state", monkeypatch) as fleet:
        fleet.rank_nodes = [A, B]
        await fleet.apply(model)
        fleet.store.has_state_dir = False
        await fleet.push(2)
        fleet.copying.set()
        files = fleet.store.manifest(fleet.store.state.current.manifest).files
        await wait_until(lambda: files <= fleet.store.nodes.holdings().get(B.id, set()))
        assert not stored_bytes(fleet.folder)
        await fleet.lose(A, disks)
        await wait_until(lambda: not fleet.store.state.last_durable)
        assert fleet.norm() == 2


@async_test
async def test_an_update_whose_node_is_lost_is_dropped(model, tmp_path, monkeypatch, disks):
    async with RemoteFleet(tmp_path / "state", monkeypatch) as fleet:
        await fleet.apply(model)
        await fleet.push(2)
        await fleet.controller.make_weights_durable("m")
        await fleet.controller.pause_generation("m", "retract")
        await fleet.push(3)
        await fleet.lose(A, disks)
        with pytest.raises(FleetError, match="was lost"):
            await fleet.controller.continue_generation("m")
        assert fleet.norm() == 2


@async_test
async def test_an_update_whose_node_is_lost_after_it_was_sealed_is_dropped(model, tmp_path, monkeypatch, disks):
    async with RemoteFleet(tmp_path / "state", monkeypatch) as fleet:
        await fleet.apply(model)
        await fleet.push(2)
        await fleet.controller.make_weights_durable("m")
        fleet.answers["m", "coordinator.gateways"] = GatewayRequestCounts(1, 0)
        pushing = asyncio.ensure_future(fleet.push(3, in_flight="finish"))
        await wait_until(lambda: fleet.seen["m", "coordinator.gateways"].hold == "new")
        await fleet.lose(A, disks)
        fleet.answers.clear()
        with pytest.raises(FleetError, match="was lost"):
            await pushing
        assert fleet.norm() == 2


@async_test
async def test_replicas_are_told_where_files_are_after_a_restart_and_when_the_start_up_copy_is_lost(
    model, tmp_path, monkeypatch, disks
):
    async with RemoteFleet(tmp_path / "state", monkeypatch) as fleet:
        await fleet.apply(model)
        await fleet.controller.set_asleep("m", ["weights"], True)
        await fleet.restart()
        target = fleet.seen["m", "coordinator.replicas"]
        assert target.engine_state.manifest and target.holders
        await fleet.lose(A, disks)
        await wait_until(lambda: not fleet.seen["m", "coordinator.replicas"].engine_state.manifest)


@async_test
async def test_a_damaged_file_does_not_become_durable(model, tmp_path, monkeypatch, disks):
    async with RemoteFleet(tmp_path / "state", monkeypatch) as fleet:
        await fleet.apply(model)
        await fleet.push(2)
        path = disks / "a" / fleet.store.tensors(fleet.store.state.current)[NORM].file.name
        path.write_bytes(path.read_bytes()[:-1] + b"\1")
        with pytest.raises(FleetError, match="damaged"):
            await fleet.controller.make_weights_durable("m")
        assert (await fleet.status())["durable_weight_version"] == "default"
