"""From a bucket to an engine's memory, with no Ray: the store, the copies between nodes, and a worker's updater."""

import asyncio
import json
import math
import os
import shutil
from pathlib import Path

import hypothesis
import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import strategies

from shoal.actors.protocol import connection
from shoal.actors.protocol.weight_messages import ReplicaTarget
from shoal.actors.storage import checkpoint_transfer
from shoal.actors.storage.files import FileCache, find_fetch_route, new_stamp
from shoal.actors.weights.store import WeightStore
from shoal.api.protocol.weight_buckets import apply_delta, encode_delta
from shoal.client.tensor_pieces import TensorPiece, get_named_tensors, group_into_buckets, iter_tensor_pieces
from shoal.configs.engine import EngineConfig
from shoal.configs.errors import ShoalError, StartupError
from shoal.engine.engine import Engine
from shoal.models.config import read_model_config
from shoal.models.loading.hub import metadata_files
from tests.support.fakes.fake_accelerator import FakeAccelerator
from tests.support.harness.engines import new_engine, run_requests
from tests.support.harness.local_fleet import async_test
from tests.support.harness.weight_updates import (
    SMALL_SETTINGS,
    WeightUpdateHarness,
    make_bucket,
    make_buckets,
    sample_output,
)
from tests.support.models.checkpoints import MOE_SHAPES, tiny_checkpoint
from tests.support.training.weight_versions import make_engine_request, output_token_logprobs

NORM, UP = "model.norm.weight", "model.layers.0.mlp.up_proj.weight"


@pytest.mark.parametrize("family", ["qwen2", "qwen3", *MOE_SHAPES])
@async_test
async def test_float32_master_weights_in_pieces_and_deltas_equal_a_fresh_start(seeded, tmp_path, family):
    async with WeightUpdateHarness(seeded(family)[0], tmp_path, dtype="bfloat16") as harness:
        sent = {}
        await harness.push(model := tiny_checkpoint(tmp_path / "new", family, seed=1), 20_000, sent)
        assert harness.answer() == sample_output(new_engine(tmp_path / "new", dtype="bfloat16", **SMALL_SETTINGS))
        with torch.no_grad():
            for tensor in model.parameters():
                tensor.view(-1)[::9] *= -1
        model.save_pretrained(tmp_path / "new")
        await harness.push(model, 20_000, sent)
        assert harness.answer() == sample_output(new_engine(tmp_path / "new", dtype="bfloat16", **SMALL_SETTINGS))
        later = Engine(harness.weight_store.config_for_current(harness.config))
        assert (sample_output(later), later.runner.model_hash) == (harness.answer(), harness.engine.runner.model_hash)


@pytest.mark.parametrize(("family", "offloaded"), [("qwen2", 0.001), ("dots1", 0.006), ("dots1", 0)])
@async_test
async def test_an_accelerator_takes_new_weights_and_sleeps_with_or_without_offload(seeded, tmp_path, family, offloaded):
    folder, _ = seeded(family, num_hidden_layers=7)
    async with WeightUpdateHarness(folder, tmp_path, FakeAccelerator(late=True), cpu_offload_gb=offloaded) as harness:
        await harness.push(tiny_checkpoint(tmp_path / "new", family, seed=1, num_hidden_layers=7))
        expected = sample_output(new_engine(tmp_path / "new", FakeAccelerator(), **SMALL_SETTINGS))
        runner = harness.engine.runner
        assert harness.answer() == expected
        await harness.apply_state(asleep=frozenset(["weights", "kv_cache"]))
        assert not any(t.untyped_storage().nbytes() for t in runner.model.weight_tensors() + runner.kv_memory.tensors())
        await harness.apply_state(asleep=frozenset())
        assert harness.answer() == expected


@async_test
async def test_sleep_on_the_cpu_leaves_no_page_of_the_weights_or_the_pool(tiny_folder, tmp_path):
    def resident(tensors):
        with open("/proc/self/pagemap", "rb", buffering=0) as pages:
            inner = [(t.data_ptr() // 4096 + 1, t.nbytes // 4096 - 2) for t in tensors]
            return sum(
                (np.frombuffer(os.pread(pages.fileno(), 8 * n, 8 * at), np.uint64) >> 63).sum() for at, n in inner
            )

    async with WeightUpdateHarness(tiny_folder, tmp_path) as harness:
        before, runner = harness.answer(), harness.engine.runner
        await harness.apply_state(manifest=harness.weight_store.state.current.manifest, asleep=frozenset(["kv_cache"]))
        assert resident(runner.model.weight_tensors()) and not resident(runner.kv_memory.tensors())
        await harness.apply_state(asleep=frozenset(["kv_cache", "weights"]))
        assert not resident(runner.model.weight_tensors())
        await harness.apply_state(asleep=frozenset())
        assert harness.answer() == before and resident(runner.kv_memory.tensors())


@async_test
async def test_a_sequence_that_kept_its_kv_shares_none_of_it(tiny_folder, tmp_path):
    async with WeightUpdateHarness(tiny_folder, tmp_path) as harness:
        harness.engine.add_request(make_engine_request(prompt=[5] * 20, tokens=40))
        begun = [output.token for _ in range(3) for output in harness.engine.step()]
        harness.engine.paused = True
        manifest = await harness.stage(*make_buckets(tiny_checkpoint(tmp_path / "new", seed=1)))
        await harness.apply_state(manifest=manifest, keep_kv=True)
        again = make_engine_request(
            prompt=[5] * 20 + begun + [output.token for output in run_requests(harness.engine)["r"]], tokens=2
        )
        outputs = run_requests(harness.engine, again)["r"]
        assert outputs[0].prefill.cached_tokens == 0 and harness.engine.stats().kv_usage == 0
        assert output_token_logprobs(outputs) == output_token_logprobs(
            run_requests(new_engine(tmp_path / "new", **SMALL_SETTINGS), again)["r"]
        )


@async_test
async def test_a_tied_tensor_that_the_checkpoint_holds_twice_is_updated_in_both_places(tmp_path):
    tiny_checkpoint(start := tmp_path / "start", tie_word_embeddings=True)
    tensors = safetensors.torch.load((file := start / "model.safetensors").read_bytes())
    safetensors.torch.save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, file)
    async with WeightUpdateHarness(start, tmp_path) as harness:
        await harness.push(tiny_checkpoint(tmp_path / "new", seed=1, tie_word_embeddings=True).named_parameters())
        assert harness.answer() == sample_output(new_engine(tmp_path / "new", **SMALL_SETTINGS))
        tiny_checkpoint(tmp_path / "next", seed=2, tie_word_embeddings=True)
        staging = harness.weight_store.open_staging(harness.config, harness.model_config)
        await harness.weight_store.add_folder(
            staging, harness.model_config, str(tmp_path / "next"), [str(tmp_path)], int
        )
        await harness.apply_state(
            manifest=await harness.weight_store.seal(
                staging, harness.weight_store.tensors(harness.weight_store.state.current)
            )
        )
        assert harness.answer() == sample_output(new_engine(tmp_path / "next", **SMALL_SETTINGS))


@async_test
async def test_pruning_spares_a_kept_file_that_is_on_its_way(tmp_path):
    store, node, name = FileCache(tmp_path / "store"), FileCache(tmp_path / "node"), f"{new_stamp()}-0.safetensors"
    (store.folder / name).write_bytes(content := os.urandom(9 << 20))
    fetching = asyncio.ensure_future(node.fetch(name, (await store.listen("127.0.0.1"),)))
    while not fetching.done():
        node.prune({name}, new_stamp())
        await asyncio.sleep(0)
    assert not fetching.exception() and (node.folder / name).read_bytes() == content


def flipped(data):
    return data[:-1] + bytes([data[-1] ^ 1])


def row_piece(start, stop, dtype=torch.float32):
    return make_bucket(TensorPiece(UP, torch.ones(stop - start, 96), dtype, (start, 0)))


def stale_delta():
    make_bucket(TensorPiece(NORM, torch.ones(96), torch.float32), sent=(sent := {}))
    return make_bucket(TensorPiece(NORM, torch.ones(96), torch.float32), sent=sent)


BAD = {
    "damaged on its way": lambda: [flipped(make_bucket(TensorPiece(NORM, torch.ones(96), torch.float32)))],
    "delta from other weights": lambda: [stale_delta()],
    "cannot be read": lambda: [stale_delta().replace(b"\x28\xb5\x2f\xfd", b"zstd")],
    "notes of the body": lambda: [safetensors.torch.save({NORM: torch.ones(96)}, {"shoal": '{"version": 2}'})],
    "never came": lambda: [row_piece(0, 100)],
    "overlap": lambda: [row_piece(0, 100), row_piece(90, 166)],
    "not within": lambda: [row_piece(100, 200)],
    "differ in type": lambda: [row_piece(0, 100), row_piece(100, 176, torch.bfloat16)],
    "NaN or infinity": lambda: [safetensors.torch.save({NORM: torch.full([96], -math.inf, dtype=torch.float16)})],
    "too large for bfloat16": lambda: [safetensors.torch.save({UP: torch.full([176, 96], -3.4e38)})],
    "type I64": lambda: [safetensors.torch.save({NORM: torch.ones(96, dtype=torch.int64)})],
    "one tensor for both": lambda: make_buckets(
        {"lm_head.weight": torch.ones(331, 96), "model.embed_tokens.weight": torch.zeros(331, 96)}
    ),
    "over its budget": lambda: [row_piece(0, 175)] * 400,
}


@pytest.mark.parametrize("cause", BAD)
@async_test
async def test_what_cannot_be_right_is_refused(seeded, tmp_path, cause):
    async with WeightUpdateHarness(seeded("llama", tie_word_embeddings=True)[0], tmp_path, dtype="bfloat16") as harness:
        with pytest.raises(ShoalError, match=cause):
            await harness.stage(*BAD[cause]())


@async_test
async def test_a_worker_refuses_a_file_that_was_damaged_in_the_store(tiny_folder, tmp_path):
    async with WeightUpdateHarness(tiny_folder, tmp_path) as harness:
        manifest = await harness.stage(*make_buckets({NORM: torch.ones(96)}))
        (file := harness.weight_store.manifest(manifest).tensors[NORM].file).write_bytes(flipped(file.read_bytes()))
        prepared = await harness.updater.prepare(
            harness.engine.runner, ReplicaTarget(harness.engine_state, harness.store, next_manifest=manifest)
        )
        assert f"{NORM} in" in str(prepared.error) and "damaged" in str(prepared.error) and not prepared.needs_pause


@async_test
async def test_the_store_stays_bounded_when_each_update_leaves_one_tensor_behind(seeded, tmp_path):
    folder, model = seeded("llama")
    async with WeightUpdateHarness(folder, tmp_path) as harness:
        before, tensors = harness.answer(), list(model.state_dict().items())
        for first in range(len(tensors)):
            await harness.push(tensors[first:])
            FileCache(harness.weight_store.folder).prune(harness.weight_store.files_to_keep([]), new_stamp())
            stored = sum(path.stat().st_size for path in harness.weight_store.folder.glob("*.safetensors"))
            assert stored < 3.1 * sum(tensor.nbytes for _, tensor in tensors)
        assert sample_output(Engine(harness.weight_store.config_for_current(harness.config))) == before


@async_test
async def test_a_checkpoint_that_was_written_over_is_not_taken_for_the_served_one(tiny_copy, tmp_path):
    config = EngineConfig(model=str(tiny_copy))
    source = await checkpoint_transfer.serve_checkpoint(tiny_copy, "127.0.0.1")
    (file := tiny_copy / "model.safetensors").write_bytes(flipped(file.read_bytes()))
    weight_store = WeightStore(tmp_path / "store", "owner", durable=False)
    staging = weight_store.open_staging(config, await weight_store.import_checkpoint(config, [source]))
    assert weight_store.state.current.manifest is None
    with pytest.raises(ShoalError, match="must be whole"):
        await weight_store.seal(staging, {})


def test_format_1_of_the_store_opens_whole(tiny_folder, tmp_path):
    folder = shutil.copytree(Path(__file__).parents[2] / "data/weights-1", tmp_path / "store")
    for path in metadata_files(tiny_folder):
        shutil.copy(path, folder)
    (state := folder / "state.json").write_bytes(b"\xef\xbb\xbf" + state.read_bytes().replace(b"\n", b"\r\n"))
    weight_store = WeightStore(folder, "another cluster", durable=True)
    saved = weight_store.state
    model_config = read_model_config(weight_store.config_for_current(EngineConfig(model="gone")))
    assert (saved.current.label, saved.previous.label, saved.paused) == ("7", "default", None)
    assert model_config.weights_hash and model_config.headers[NORM].shape == (96,)
    for version, value in ((saved.current, 2.0), (saved.previous, 1.0)):
        header = weight_store.tensors(version)[NORM]
        assert np.fromfile(header.file, np.float32, offset=header.offset).tolist() == [value] * 96
    state.write_text(json.dumps({"version": 2}))
    with pytest.raises(StartupError, match="format version 2"):
        WeightStore(folder, "owner", durable=True)


@async_test
async def test_nodes_copy_from_each_other_in_a_tree_and_go_round_a_dead_one(tmp_path):
    served_by = []

    class Counting(FileCache):
        async def _serve(self, client):
            served_by.append(self.folder.name)
            await super()._serve(client)

    caches = {name: Counting(tmp_path / name) for name in ["store", *"abcdefgh"]}
    relays = {name: await cache.listen("127.0.0.1") for name, cache in caches.items()}
    store, content = (relays.pop("store"),), os.urandom(5 << 20)

    async def spread(name, nodes):
        (tmp_path / "store" / name).write_bytes(content)
        await asyncio.gather(*(caches[n].fetch(name, find_fetch_route(n, relays, store)) for n in 2 * nodes))
        assert all((tmp_path / node / name).read_bytes() == content for node in nodes)

    await spread("first", "hgfedcba")
    assert sorted(served_by) == [*"aabbcc", "store", "store"]
    relays["a"] = connection.Address("127.0.0.1", relays["a"].port, b"?" * 32)
    await spread("second", "hgfedcb")
    with pytest.raises(OSError):
        await caches["h"].fetch("never", find_fetch_route("h", relays, store))


@hypothesis.given(strategies.integers(0, 99), strategies.sampled_from([np.uint16, np.uint32]), strategies.floats(0, 1))
def test_a_delta_loses_no_bit(seed, kind, share):
    rng = np.random.default_rng(seed)
    old, other = rng.integers(0, np.iinfo(kind).max, (2, 1 + seed, 7), kind, endpoint=True)
    new = np.where(rng.random(old.shape) < share, other, old)
    assert np.array_equal(apply_delta(np.frombuffer(encode_delta(new, old), np.uint8), old), new)


@pytest.mark.parametrize("limit", [64, 1 << 10, 1 << 20])
def test_an_iterator_may_reuse_one_buffer_for_its_tensors(limit):
    def named():
        scratch = torch.empty(100)
        for number in range(4):
            yield f"tensor{number}", scratch.fill_(number)

    pieces = iter_tensor_pieces(get_named_tensors(named())[0], torch.float32, tied=False, is_leader=True, gather=False)
    seen = set()
    for bucket in group_into_buckets(pieces, limit, borrowed=True):
        seen |= {(piece.name, value) for piece in bucket for value in piece.tensor.tolist()}
    assert seen == {(f"tensor{number}", number) for number in range(4)}
