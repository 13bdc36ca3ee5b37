"""Checkpoints on the hub and in object stores: the head reads only headers, and a rank only its own slices."""

import contextlib
import json
import os
import re
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote

import psutil
import pytest
import safetensors.torch
import torch
from huggingface_hub import constants, hf_hub_download

from shoal.actors.controller.state.fingerprints import CheckpointFingerprints
from shoal.actors.protocol.hub_token import find_hub_token
from shoal.actors.storage.checkpoint_transfer import fetch_checkpoint, serve_checkpoint
from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.configs.layout import ParallelLayout
from shoal.configs.settings import ModelSettings, Settings
from shoal.models.config import read_model_config
from shoal.models.loading import progress
from shoal.models.loading.hub import download_model
from shoal.models.loading.node_cache import checkpoint_cache
from shoal.models.loading.read_ahead import ReadAhead
from shoal.models.loading.remote import hub_ranges, partial_file
from shoal.models.loading.remote.mirror import locate_checkpoint
from shoal.ops.bench.quantized_loading import load_rank
from shoal.ops.check.inspection import inspect_model
from tests.support.harness.engines import new_engine
from tests.support.harness.local_fleet import async_test
from tests.support.harness.weight_updates import SMALL_SETTINGS, WeightUpdateHarness, sample_output
from tests.support.services.hub import REPOSITORY, running_hub
from tests.support.services.object_store import running_s3
from tests.support.services.ray_nodes import ray_nodes
from tests.support.services.server import serving, wait_for

TOKEN = "hf_" + "gatedmodeltoken" * 2
TENSOR_PARALLEL = ParallelLayout(tp_size=2)
EXPERT_PARALLEL = ParallelLayout(tp_size=2, expert_parallel=True)
NEW_NORM = {"model.norm.weight": torch.ones(96)}


@pytest.fixture(scope="module")
def checkpoint(seeded):
    """Gives 8 MB of weights in several shards."""
    return seeded("llama", intermediate_size=2048, shard="3MB")[0]


@pytest.fixture(scope="module")
def s3_server(tmp_path_factory):
    with running_s3(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def new_node(tmp_path_factory, monkeypatch):
    """Gives a function that empties this process's caches of checkpoints, as if it were on another node."""

    def move():
        home = tmp_path_factory.mktemp("node")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home / "hub"))
        monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(home / "assets"))

    move()
    return move


@pytest.fixture
def s3(s3_server, new_node, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    s3_server.proxy.bytes_sent = 0
    return s3_server


@pytest.fixture
def hub(checkpoint, tmp_path, monkeypatch):
    with running_hub(checkpoint, tmp_path / "home", monkeypatch) as server:
        yield server


def weight_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def head_reads(model, revision=None):
    return read_model_config(EngineConfig(model=str(model), revision=revision))


def rank_hash(model, layout=TENSOR_PARALLEL, rank=1):
    """Loads one rank alone, and returns the hash of all that it has read."""
    config = EngineConfig(model=str(model), cpu_threads=1)
    return load_rank(config, read_model_config(config), layout, rank)[1]


def behaviour(model, **settings):
    engine = new_engine(model, **SMALL_SETTINGS | settings)
    return sample_output(engine), engine.runner.model_hash


def test_the_head_reads_only_the_hubs_headers_and_knows_the_model_as_before(checkpoint, hub, tmp_path):
    folder = head_reads(REPOSITORY).folder
    fingerprints = CheckpointFingerprints(tmp_path)
    assert folder.name == hub.commit
    assert fingerprints.compute(folder) == fingerprints.compute(checkpoint)
    assert sum(hub.bytes_sent.values()) < 0.01 * weight_bytes(checkpoint)


def test_shoal_check_reads_no_weights_of_a_hub_model(checkpoint, hub):
    model = inspect_model(ModelSettings(model=REPOSITORY), locate_checkpoint(REPOSITORY))
    assert model.is_whole
    assert hub.weight_bytes_sent < 0.01 * weight_bytes(checkpoint)


def test_a_rank_that_is_alone_fills_the_hubs_own_cache_and_shows_its_progress(checkpoint, hub, monkeypatch):
    expected = behaviour(checkpoint)
    monkeypatch.setattr(progress, "REPORT_SECONDS", 0)
    lines = []
    with progress.forward_progress(lines.append):
        assert behaviour(REPOSITORY) == expected
    for title in ("downloading", "loading"):
        shares = [int(found[1]) for line in lines if (found := re.match(rf"{title} weights: +(\d+)%\|", line))]
        assert shares == sorted(shares) and shares[0] < 50 and shares[-1] >= 95
    hub.bytes_sent.clear()
    assert locate_checkpoint(REPOSITORY) == download_model(REPOSITORY)
    assert not hub.bytes_sent


@pytest.mark.parametrize(
    ("layout", "largest_share"),
    [(TENSOR_PARALLEL, 0.7), (ParallelLayout(pp_size=3), 0.35)],  # a slice of columns spans all the rows
    ids=["tensor", "pipeline"],
)
def test_a_rank_fetches_only_its_slices_and_a_node_fetches_them_once(checkpoint, hub, layout, largest_share):
    expected = rank_hash(checkpoint, layout)
    head_reads(REPOSITORY)
    with ThreadPoolExecutor() as replicas:
        assert set(replicas.map(rank_hash, [REPOSITORY] * 3, [layout] * 3)) == {expected}
    assert hub.weight_bytes_sent < largest_share * weight_bytes(checkpoint)
    hub.bytes_sent.clear()
    assert rank_hash(REPOSITORY, layout) == expected
    assert not hub.bytes_sent


@pytest.mark.parametrize(
    ("scheme", "family", "layout"),
    [
        ("gptq", "llama", TENSOR_PARALLEL),
        ("W4A16", "qwen3_moe", EXPERT_PARALLEL),
        ("mxfp4", "gpt_oss", EXPERT_PARALLEL),
    ],
    ids=["gptq", "W4A16", "mxfp4"],
)
def test_the_plan_of_a_quantized_rank_covers_its_reads_and_is_not_needed(
    tmp_path, monkeypatch, new_node, scheme, family, layout
):
    from tests.support.models.quantized import quantized_checkpoint  # here, since `make test-floors` cannot import it

    shape = {"num_hidden_layers": 1} | {"qwen3_moe": {"moe_intermediate_size": 128}}.get(family, {})
    wide = {"hidden_size": 128} if family == "qwen3_moe" else {}
    folder, _ = quantized_checkpoint(tmp_path, scheme, family, **shape | wide)
    expected = rank_hash(folder, layout)
    monkeypatch.setattr(partial_file, "BLOCK_BYTES", 8)  # so that no byte comes along by luck
    sent = []
    planned = []
    read = []
    plan = ReadAhead.plan
    monkeypatch.setattr(ReadAhead, "on_read", lambda _, header, spans: read.append((header, list(spans))))
    for replacement in (plan, lambda _, header, spans: planned.append((header, list(spans)))):
        monkeypatch.setattr(ReadAhead, "plan", replacement)
        read.clear()
        new_node()
        with running_hub(folder, tmp_path / f"home{len(sent)}", monkeypatch) as hub:
            assert rank_hash(REPOSITORY, layout) == expected
            sent.append(hub.weight_bytes_sent)
    assert planned == [
        (header, spans) for header, spans in read if header.dtype == "packed" or (header, spans) in planned
    ]
    assert sent[0] < min(1.02 * sent[1], 0.8 * weight_bytes(folder))


def test_a_rank_outlasts_broken_replies_and_an_expired_address(checkpoint, hub, monkeypatch):
    monkeypatch.setattr(hub_ranges, "_RETRY_DELAYS_SECONDS", (0.0,) * 5)
    shard = next(head_reads(REPOSITORY).folder.glob("*.partial")).with_suffix("")
    file = partial_file.PartialFile.find(shard)
    hub.failures_left = 3
    file.fetch(range(100_000))
    hub.failures_left = 5
    with pytest.raises(StartupError, match=f"fetching {shard.name} of {REPOSITORY} from Hugging Face failed"):
        file.fetch_all()
    file.fetch(range(200_000))
    hub.signature = "second"
    assert file.fetch_all().read_bytes() == (checkpoint / shard.name).read_bytes()


def test_a_hub_that_sends_no_ranges_sends_whole_files(checkpoint, hub):
    hub.takes_ranges = False
    assert rank_hash(REPOSITORY) == rank_hash(checkpoint)


def test_a_gated_model_needs_its_token_and_no_file_gets_it(checkpoint, hub, tmp_path, monkeypatch):
    hub.token = TOKEN
    with pytest.raises(StartupError, match="is gated"):
        head_reads(REPOSITORY)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert rank_hash(REPOSITORY) == rank_hash(checkpoint)
    assert not files_with(TOKEN, tmp_path)


def test_a_saved_login_goes_to_the_fleet_only_for_a_gated_model(hub, tmp_path, monkeypatch):
    (tmp_path / "token").write_text(TOKEN)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.delenv("HF_TOKEN", raising=False)
    settings = Settings(models=(ModelSettings(model=REPOSITORY),))
    assert find_hub_token(settings) is None
    hub.token = TOKEN
    assert find_hub_token(settings) == TOKEN


def test_a_mirror_outlives_the_hubs_own_cache(checkpoint, hub):
    hf_hub_download(REPOSITORY, min(checkpoint.glob("*.safetensors")).name)
    head_reads(REPOSITORY)
    shutil.rmtree(constants.HF_HUB_CACHE)
    assert rank_hash(REPOSITORY) == rank_hash(checkpoint)


def test_an_index_that_is_left_over_is_passed_over(tiny_copy, tmp_path, monkeypatch):
    (tiny_copy / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "gone.safetensors"}}))
    with running_hub(tiny_copy, tmp_path / "home", monkeypatch):
        assert rank_hash(REPOSITORY) == rank_hash(tiny_copy)


def test_nodes_share_no_partial_files_over_a_network(new_node, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert checkpoint_cache().is_relative_to(constants.HF_ASSETS_CACHE)
    mounts = [*psutil.disk_partitions(all=True), SimpleNamespace(mountpoint=constants.HF_ASSETS_CACHE, fstype="nfs4")]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    assert checkpoint_cache().parent == tmp_path


def test_a_remote_shard_that_is_torn_or_outside_the_model_is_refused(checkpoint, tmp_path, monkeypatch):
    folder = shutil.copytree(checkpoint, tmp_path / "model")
    shard = min(folder.glob("*.safetensors"))
    os.truncate(shard, 100_000)
    with (
        running_hub(folder, tmp_path / "home", monkeypatch),
        pytest.raises(StartupError, match=f"{shard.name} is torn"),
    ):
        head_reads(REPOSITORY)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "../a.safetensors"}}))
    with running_hub(folder, tmp_path / "next", monkeypatch), pytest.raises(StartupError, match=r"has no \.\./a"):
        head_reads(REPOSITORY)


@async_test
async def test_a_model_in_s3_loads_and_takes_updates(checkpoint, s3, new_node, tmp_path):
    url = s3.upload(checkpoint)
    head_reads(url)
    assert s3.proxy.bytes_sent < 0.01 * weight_bytes(checkpoint)
    assert behaviour(url + "/") == behaviour(checkpoint)
    assert s3.proxy.bytes_sent < 1.05 * weight_bytes(checkpoint)

    async with WeightUpdateHarness(checkpoint, tmp_path / "local") as local:
        await local.push(NEW_NORM)
    async with WeightUpdateHarness(url, tmp_path / "remote") as remote:
        # The head's store takes the checkpoint from a replica, which itself has only its address and version.
        source = await serve_checkpoint(remote.engine.runner.model_config.folder, "127.0.0.1")
        new_node()
        elsewhere = replace(source, folder=str(tmp_path / "absent"))
        config, _ = await fetch_checkpoint(remote.config, [elsewhere], tmp_path / "copies")
        assert Path(config.model).parent == tmp_path / "copies"
    async with WeightUpdateHarness(config.model, tmp_path / "relayed") as relayed:
        await relayed.push(NEW_NORM)
        assert (relayed.answer(), relayed.engine.runner.model_hash) == (local.answer(), local.engine.runner.model_hash)


def test_weights_that_change_in_s3_are_never_mixed_with_the_old(checkpoint, s3, new_node, tmp_path):
    url = s3.upload(checkpoint)
    folder = head_reads(url).folder
    shard = min(checkpoint.glob("*.safetensors"))
    s3.client.put(f"{url.rpartition('/')[2]}/{shard.name}", shard.read_bytes()[:-4] + bytes(4))
    with pytest.raises(StartupError, match=f"{shard.name} has changed"):
        behaviour(url, revision=folder.name)
    new_node()
    with pytest.raises(StartupError, match="has changed since the fleet started"):
        head_reads(url, folder.name)
    fingerprints = CheckpointFingerprints(tmp_path)
    moved = head_reads(s3.upload(checkpoint)).folder
    assert fingerprints.compute(moved) == fingerprints.compute(folder) != fingerprints.compute(head_reads(url).folder)


def test_what_s3_cannot_give_is_refused_in_one_line(checkpoint, s3, monkeypatch):
    url = s3.upload(checkpoint)
    with pytest.raises(StartupError, match=r"has no config\.json"):
        head_reads(url + "-misspelt")
    with pytest.raises(StartupError, match="--revision is for hub models"):
        head_reads(url, "main")
    with pytest.raises(StartupError, match="must begin with s3:// or gs://"):
        head_reads("ftp://127.0.0.1/model")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(StartupError, match=r"cannot read s3://.*403.*AWS_\* variables") as caught:
        head_reads(s3.upload(checkpoint))
    assert "\n" not in str(caught.value)


def test_a_model_in_gcs_loads(checkpoint, new_node, monkeypatch):
    """A handler stands in for GCS's XML API."""
    prefix = "llama"
    for name in [name for name in os.environ if name.startswith("GOOGLE_")]:
        monkeypatch.delenv(name)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            assert self.headers["Authorization"] == "Bearer test"
            headers = {"Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT", "ETag": '"1"'}
            if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
                data = (checkpoint / unquote(self.path).rpartition("/")[2]).read_bytes()
                headers["Content-Range"] = f"bytes {span[1]}-{span[2]}/{len(data)}"
                body = data[int(span[1]) : int(span[2]) + 1]
            else:
                entry = (
                    '<Key>{}/{}</Key><Size>{}</Size><ETag>"1"</ETag><LastModified>2024-01-01T00:00:00Z</LastModified>'
                )
                entries = (entry.format(prefix, path.name, path.stat().st_size) for path in checkpoint.iterdir())
                contents = "".join(f"<Contents>{entry}</Contents>" for entry in entries)
                body = f"<ListBucketResult>{contents}</ListBucketResult>".encode()
            self.send_response(206 if span else 200)
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key, str(value))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        monkeypatch.setenv("GOOGLE_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("GOOGLE_BEARER_TOKEN", "test")
        for name in ("GCE_METADATA_HOST", "GCE_METADATA_IP"):  # in case the token were ever passed over
            monkeypatch.setenv(name, f"127.0.0.1:{server.server_port}")
        try:
            assert behaviour(f"gs://models/{prefix}") == behaviour(checkpoint)
        finally:
            server.shutdown()


def files_with(secret, *folders):
    def has_secret(path):
        with contextlib.suppress(OSError):
            return path.is_file() and secret.encode() in path.read_bytes()

    return [path for folder in folders for path in folder.rglob("*") if has_secret(path)]


@pytest.mark.long
def test_a_fleet_serves_from_s3_and_a_gated_hub_with_a_token_that_only_the_launcher_has(checkpoint, s3, hub, tmp_path):
    hub.token = TOKEN
    small = {"max-model-len": 64, "max-num-seqs": 4, "kv-cache-memory-bytes": "2MiB"}
    models = [
        {"model": s3.upload(checkpoint), "served-model-name": "s3"} | small,
        {"model": REPOSITORY, "served-model-name": "gated", "tensor-parallel-size": 2} | small,
    ]
    (tmp_path / "fleet.yaml").write_text(json.dumps({"state-dir": str(tmp_path / "state"), "models": models}))
    (tmp_path / "plugin").mkdir()

    def complete(server, model):
        body = {"model": model, "prompt": "abc", "max_tokens": 4, "temperature": 0, "logprobs": 0}
        return server.call("/v1/completions", body).json["choices"][0]["logprobs"]["token_logprobs"]

    with ray_nodes(tmp_path / "plugin") as nodes:
        launcher_caches = hub.environment(tmp_path / "launcher")  # so that the workers must ask the hub themselves
        environment = nodes._environment | launcher_caches | {"HF_TOKEN": TOKEN}
        with serving("--config", tmp_path / "fleet.yaml", "--ray-address", nodes.address, env=environment) as server:
            before = complete(server, "s3")
            assert complete(server, "gated") == pytest.approx(before, abs=1e-4)
            assert hub.weight_bytes_sent < 1.1 * weight_bytes(checkpoint)
            nodes.kill_controller()
            for model in ("s3", "gated"):
                path = f"/update_weights_from_tensor?model={model}"
                wait_for(lambda path=path: server.call(path, safetensors.torch.save(NEW_NORM)).status == 200)
            assert complete(server, "gated") == pytest.approx(complete(server, "s3"), abs=1e-4)
            assert complete(server, "s3") != pytest.approx(before, abs=1e-4)
            ray_folder = Path(environment["RAY_TMPDIR"])
            assert list(ray_folder.rglob("runtime_env_agent.log"))
            for secret in (TOKEN, s3.secret):
                assert not files_with(secret, tmp_path, ray_folder)
                assert secret not in server.log.read_text() + server.call("/admin/status").data.decode()
