"""A trainer's view of two replicas behind two gateways."""

import asyncio
import contextlib
import io
import json
import math
import os
import pickle
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import safetensors.torch
import torch

import shoal
from tests.support.harness.rank_processes import RankProcesses
from tests.support.models.checkpoints import TINY_VOCAB, edit_json, oracle_logprobs
from tests.support.services.server import wait_for
from tests.support.training.weight_versions import (
    PROMPT,
    generate_body,
    make_engine_request,
    output_token_logprobs,
    reply_token_logprobs,
    weight_versions,
)

SUPPORT = Path(__file__).parents[2] / "support"
NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def checkpoints_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints_dir")


@pytest.fixture(scope="module")
def new(checkpoints_dir):
    return weight_versions(checkpoints_dir, tie_word_embeddings=True).__next__


@pytest.fixture(scope="module")
def first(new):
    return new()


@pytest.fixture(scope="module")
def running(nodes, checkpoints_dir, first):
    start = shutil.copytree(first.folder, checkpoints_dir / "start")
    with nodes.serving(
        start, "--replicas", 2, "--gateways", 2, "--routing", "round-robin", "--allow-path", checkpoints_dir
    ) as server:
        yield server
    assert server.process.wait() == 0 and nodes.ask("actors") == []


@pytest.fixture
def fleet(running):
    settle(running, 2)
    yield running
    assert not model(running)["paused"]
    running.wait_until_idle()


@pytest.fixture
def client(fleet):
    with shoal.Client(url(fleet)) as client:
        yield client


@pytest.fixture
def old(client, new):
    client.update_weights((weights := new()).model, "old")
    return weights


@pytest.fixture
def slowly(nodes):
    @contextlib.contextmanager
    def while_slow():
        (slow := nodes.plugin / "slow").touch()
        try:
            yield
        finally:
            slow.unlink()

    return while_slow


@pytest.fixture
def pool():
    with ThreadPoolExecutor(16) as pool:
        yield pool


def url(server):
    return f"http://127.0.0.1:{server.port}"


def model(server):
    return server.call("/admin/status").json["models"][0]


def answers(server):
    with contextlib.suppress(OSError):
        return server.call("/admin/status").status == 200


def ray_processes():
    holder = next(p for p in psutil.Process().children() if "tests.support.services.ray_nodes" in p.cmdline())
    return [p for p in holder.children(recursive=True) if p.status() != psutil.STATUS_ZOMBIE]


def model_events(server):
    return server.call("/admin/status").json["events"]


def settle(server, replicas, **settings):
    assert server.call("/admin/configure", {"settings": {"replicas": replicas} | settings}).status == 200
    wait_for(lambda: [(r["state"], r["outdated"]) for r in server.replicas()] == [("ready", False)] * replicas)


def assert_serves(server, expected, version):
    """Calls take turns among the replicas, whichever gateway they come to."""
    for _ in range(4):
        result = server.call("/generate", generate_body()).json
        assert (reply_token_logprobs(result), result["meta_info"]["weight_version"]) == (expected, version)
    assert {model(server)["weight_version"], *(r["weight_version"] for r in server.replicas())} == {version}


def assert_kept_its_kv(result, old, new):
    made = result["meta_info"]["weight_versions"][0]["end"]
    ids = torch.tensor([PROMPT + result["output_ids"]])
    cut = len(PROMPT) + made - 1
    with torch.no_grad():
        kept = old.model(ids[:, :cut]).past_key_values
        logits = new.model(ids[:, cut:-1], cache=kept).logits[0, :, :TINY_VOCAB]
    expected = logits.log_softmax(-1).gather(1, ids[0, cut + 1 :, None])[:, 0]
    assert [logprob for _, logprob in reply_token_logprobs(result)[made:]] == pytest.approx(expected.tolist(), abs=3e-4)


def post_tensors(server, tensors, query=""):
    return server.call(f"/update_weights_from_tensor?{query}", safetensors.torch.save(tensors))


def begun(server, tokens=200, count=4):
    """Streams that have each had a token. The result waits for their last chunks."""
    replies = [
        server.send("/generate", generate_body(tokens=tokens, seed=i, stream=True)).getresponse() for i in range(count)
    ]
    firsts = [reply.readline() for reply in replies]
    return lambda: [json.loads((a + b.read()).split(b"\n\n")[-3][6:]) for a, b in zip(firsts, replies, strict=True)]


def train(style, server, weights, tmp_path, *fate):
    torch.save(dict(weights.model.named_parameters()) | dict(weights.model.named_buffers()), tmp_path / "weights.pt")
    line = [sys.executable, "-I", SUPPORT / "training/trainers.py", style, url(server), tmp_path / "weights.pt", *fate]
    return json.loads(subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout or "null")


def test_the_first_weights_can_be_had_back_after_their_checkpoint_was_replaced(
    fleet, client, first, new, checkpoints_dir
):
    with pytest.raises(shoal.ClientError, match="no earlier weights"):
        client.rollback()
    shutil.rmtree(checkpoints_dir / "start")
    shutil.copytree((weights := new()).folder, checkpoints_dir / "start")
    assert client.update_weights(checkpoints_dir / "start").version == "1"
    assert_serves(fleet, weights.fresh(), "1")
    assert client.rollback() == "default" and model(fleet)["previous_weight_version"] == "1"
    assert_serves(fleet, first.fresh(), "default")
    assert client.update_weights(first.model).version == "2"


@pytest.mark.parametrize("transport", ["shared_memory", "http", "gloo", "disk"])
def test_each_transport_gives_the_bits_of_a_fresh_start_and_no_stale_hit(fleet, client, old, new, transport):
    assert_serves(fleet, old.fresh(), "old")
    assert max(fleet.call("/generate", generate_body()).json["meta_info"]["cached_tokens"] for _ in range(3)) >= 32
    weights = new()
    if transport == "disk":
        update = client.update_weights(weights.folder, "new")
    else:
        update = client.update_weights(weights.model, "new", transport=transport, bucket_bytes=100_000)
        assert update.tensor_bytes == sum(tensor.nbytes for tensor in weights.model.parameters())
    assert (update.version, update.transport, client.weight_version()) == ("new", transport, "new")
    assert fleet.call("/generate", generate_body()).json["meta_info"]["cached_tokens"] == 0
    assert_serves(fleet, weights.fresh(), "new")


def test_a_subset_and_deltas_change_what_they_name(fleet, client, new):
    weights = new()
    whole = client.update_weights(weights.model, 1, delta=True)
    with torch.no_grad():
        for tensor in weights.model.parameters():
            tensor.view(-1)[::50] *= 1.5
        small = client.update_weights(weights.model, delta=True)
        norm = weights.model.get_parameter(NORM).mul_(0.5)
        assert post_tensors(fleet, {NORM: norm}).json["weight_version"] == "3"
        unaware = client.update_weights(weights.model, delta=True)
        client.update_weights(iter([(f"module._orig_mod.{NORM}", norm.mul_(3))]))
    assert small.bytes_sent < whole.bytes_sent / 8 < unaware.bytes_sent / 7
    weights.model.save_pretrained(weights.folder)
    assert_serves(fleet, weights.fresh(), "5")


@pytest.mark.long
def test_each_process_of_an_fsdp_trainer_sends_its_own_shards(fleet, new, tmp_path):
    arguments = (url(fleet), (weights := new()).folder, tmp_path / "meeting")
    lines = ([sys.executable, "-m", "tests.support.training.fsdp_trainer", str(rank), *arguments] for rank in (0, 1))
    for process in [subprocess.Popen(line, stdout=subprocess.PIPE, cwd=SUPPORT.parents[1]) for line in lines]:
        negated, sharded, again, refusal = json.loads(process.communicate()[0])
        assert sharded["tensor_bytes"] == sum(tensor.nbytes for tensor in weights.model.parameters())
        assert negated["version"] == "negated" and again["bytes_sent"] < sharded["bytes_sent"] / 10
        assert "NaN or infinity" in refusal
    assert_serves(fleet, weights.fresh(), "again")


@pytest.mark.parametrize(("style", "version"), [("slime", "slime-1"), ("areal", "1"), ("flattened", "flat-1")])
def test_the_calls_of_other_trainers_commit_once_at_their_end(fleet, old, new, tmp_path, style, version):
    seen = train(style, fleet, weights := new(), tmp_path)
    assert len(seen["buckets"]) > 3 and all(bucket == [True, "old"] for bucket in seen["buckets"])
    assert seen["end"]["weight_version"] == version
    assert_serves(fleet, weights.fresh(), version)
    if style == "areal":
        meta = seen["held"]["meta_info"]
        assert meta["finish_reason"]["type"] != "abort" and meta["weight_versions"][0]["version"] == version


def test_the_client_broadcasts_over_a_group_that_blocks_as_nccl_does_and_outlives_refusals(fleet, old, new):
    weights = new()
    line = [sys.executable, "-m", "tests.support.training.blocking_trainer", url(fleet), weights.folder]
    trainer = subprocess.run(line, stdout=subprocess.PIPE, cwd=SUPPORT.parents[1], check=True, timeout=200)
    seen = json.loads(trainer.stdout)

    assert "over the budget" in seen["too large"]["error"] and seen["too large"]["broadcasts"] == 0
    assert "there is no group" in seen["group gone"]["error"] and seen["group gone"]["broadcasts"] == 0
    assert "model.no_such" in seen["bad name"]["error"] and seen["bad name"]["broadcasts"] == 1
    assert "has ended" in seen["member lost"]["error"] and seen["member lost"]["stuck"] == 1
    assert seen["whole"]["version"] == "whole" and seen["whole"]["broadcasts"] > 1
    assert_serves(fleet, weights.fresh(), "whole")


def test_a_trainer_that_dies_between_buckets_leaves_the_old_version_serving(fleet, client, old, new, tmp_path):
    train("slime", fleet, weights := new(), tmp_path, "dies")
    assert_serves(fleet, old.fresh(), "old")
    assert "was lost" in fleet.call("/continue_generation", {}).error
    client.update_weights(weights.model, "next")
    assert_serves(fleet, weights.fresh(), "next")


def test_a_nan_in_one_bucket_fails_the_commit(fleet, old, new, tmp_path):
    seen = train("slime", fleet, new(), tmp_path, "diverges")
    assert [accepted for accepted, _ in seen["buckets"]][:3] == [True, False, False]
    assert seen["end"]["status"] == 400 and "NaN" in seen["end"]["message"]
    assert_serves(fleet, old.fresh(), "old")


def test_an_abandoned_pause_ends_and_its_update_cannot_be_finished_by_halves(fleet, old):
    fleet.call("/pause_generation", {})
    assert post_tensors(fleet, {NORM: torch.ones(96)}, "weight_version=9").status == 200
    settle(fleet, 2, pause_timeout=1)
    assert_serves(fleet, old.fresh(), "old")
    settle(fleet, 2, pause_timeout=None)
    assert "silent for 1 s" in post_tensors(fleet, {NORM: torch.ones(96)}, "weight_version=9").error
    assert post_tensors(fleet, {NORM: torch.ones(96)}, "weight_version=10").json["weight_version"] == "10"
    assert fleet.call("/continue_generation", {}).status == 200


def test_a_bad_bucket_is_refused_with_its_cause_and_spoils_its_whole_update(fleet, old):
    good = safetensors.torch.save({NORM: torch.ones(96)})
    pickled = io.BytesIO()
    torch.save({NORM: torch.ones(96)}, pickled)
    bodies = {
        "torn": good[:-5],
        "has shape [95]": safetensors.torch.save({NORM: torch.ones(95)}),
        "NaN": safetensors.torch.save({NORM: torch.full([96], math.nan)}),
        "did you mean model.norm.weight": safetensors.torch.save({"model.nrom.weight": torch.ones(96)}),
        "no pickle": pickle.dumps({}),
        "torch.save": pickled.getvalue(),
        "serialized_named_tensors": json.dumps({"serialized_named_tensors": ["gASV"]}).encode(),
        "must be a safetensors file": b"",
    }
    for cause, body in bodies.items():
        assert fleet.call("/begin_weight_update", {}).json["success"]
        assert fleet.call("/update_weights_from_tensor", good).status == 200
        for reply in (fleet.call("/update_weights_from_tensor", body), fleet.call("/end_weight_update", {})):
            assert (reply.status, reply.json["success"]) == (400, False)
            assert cause in reply.json["message"]
    assert "never begun" in fleet.call("/end_weight_update", {}).error
    assert_serves(fleet, old.fresh(), "old")


def test_a_pause_waits_for_a_bucket_that_is_on_its_way_and_is_spoilt_by_one_that_is_not_understood(fleet, old, pool):
    fleet.call("/pause_generation", {})
    assert post_tensors(fleet, {NORM: torch.ones(96)}).status == 200
    assert post_tensors(fleet, {NORM: torch.ones(96)}, "in_flight=maybe").status == 400
    assert "in_flight" in fleet.call("/continue_generation", {}).error

    fleet.call("/pause_generation", {})
    assert post_tensors(fleet, {NORM: torch.ones(96)}, "weight_version=1").status == 200
    cut = fleet.send("/update_weights_from_tensor?weight_version=2", b"half", {"Content-Length": "8"})
    wait_for(lambda: "taken its place" in model_events(fleet)[-1])
    continuing = pool.submit(fleet.call, "/continue_generation", {})
    cut.close()
    assert "cut short" in continuing.result().error
    assert_serves(fleet, old.fresh(), "old")


def test_a_bad_folder_is_refused_with_its_cause(fleet, client, old, new, tiny_folder):
    def last(folder):
        return max(folder.glob("*.safetensors"))

    def link_out(folder):
        last(folder).unlink()
        (folder / "model.safetensors").symlink_to(tiny_folder / "model.safetensors")

    def keep_part(folder):
        (folder / "model.safetensors").write_bytes(last(folder).read_bytes())

    spoilers = {
        "torn": lambda folder: os.truncate(last(folder), last(folder).stat().st_size - 1),
        "has no model-": lambda folder: last(folder).unlink(),
        "lacks .* tensors": keep_part,
        "norm_eps differs": lambda folder: edit_json(folder / "config.json", rms_norm_eps=0.1),
        "wrong kind": lambda folder: edit_json(folder / "config.json", rope_parameters=5),
        "--allow-path": link_out,
        "has no folder": shutil.rmtree,
    }
    for cause, spoil in spoilers.items():
        spoil(folder := new().folder)
        with pytest.raises(shoal.ClientError, match=cause):
            client.update_weights(folder)
    assert "--allow-path" in fleet.call("/update_weights_from_disk", {"model_path": f"{old.folder}/../.."}).error
    assert_serves(fleet, old.fresh(), "old")


def test_shared_memory_opens_no_other_file_of_a_process(fleet, old, tmp_path):
    (path := tmp_path / "bucket").write_bytes(data := safetensors.torch.save({NORM: torch.ones(96)}))
    with path.open("rb") as file:
        named = {"name": f"shoal-{'0' * 32}:{os.getpid()}:{file.fileno()}", "size": len(data)}
        assert "none of that name" in fleet.call("/update_weights_from_shared_memory", named).error
    assert_serves(fleet, old.fresh(), "old")


def test_two_updates_never_mix(fleet, client, old, new):
    mine = fleet.call("/begin_weight_update", {"exclusive": True}).json["transaction"]
    assert post_tensors(fleet, {NORM: torch.ones(96)}, f"transaction={mine}").status == 200
    client.update_weights((weights := new()).model, "other")
    assert "taken its place" in post_tensors(fleet, {NORM: torch.ones(96)}, f"transaction={mine}").error
    assert fleet.call("/end_weight_update", {"transaction": mine}).status == 400
    assert_serves(fleet, weights.fresh(), "other")


@pytest.mark.parametrize("in_flight", ["recompute", "keep", "finish", "abort"])
def test_an_update_in_mid_generation(fleet, client, old, new, slowly, pool, in_flight):
    weights = new()
    with slowly():
        finish = begun(fleet)
        updating = pool.submit(client.update_weights, weights.model, "new", in_flight=in_flight)
        if in_flight == "finish":
            wait_for(
                lambda: any(fleet.call("/generate", generate_body(tokens=1, timeout=1)).status == 504 for _ in range(2))
            )
            assert not updating.done()
        else:
            updating.result()
    for seed, result in enumerate(finish()):
        spans = result["meta_info"]["weight_versions"]
        tokens = reply_token_logprobs(result)
        assert spans[0]["version"] == "old" and spans[-1]["end"] == len(tokens)
        before = tokens[: spans[0]["end"]]
        after = tokens[spans[0]["end"] :]
        assert before == old.fresh(tokens=200, seed=seed)[: len(before)]
        assert result["meta_info"]["finish_reason"]["type"] == ("abort" if in_flight == "abort" else "length")
        assert [span["version"] for span in spans[1:]] == (["new"] if in_flight in ("recompute", "keep") else [])
        if in_flight == "recompute":
            assert after == weights.fresh(tokens=200, seed=seed, output=result["output_ids"][: len(before)])
        if in_flight == "keep":
            assert_kept_its_kv(result, old, weights)
    updating.result()
    assert_serves(fleet, weights.fresh(), "new")


def test_kv_that_was_kept_moves_with_its_request(fleet, client, old, new, slowly):
    migrated = fleet.metric("shoal_requests_moved_total", how="migrated")
    with slowly():
        finish = begun(fleet)
        client.update_weights((weights := new()).model, "new", in_flight="keep")
        wait_for(lambda: all(replica["running"] for replica in fleet.replicas()))
        settle(fleet, 1)
    for result in finish():
        assert_kept_its_kv(result, old, weights)
    wait_for(lambda: fleet.metric("shoal_requests_moved_total", how="migrated") > migrated)


@pytest.mark.parametrize("mode", ["retract", "in_place"])
def test_a_pause_stops_the_tokens_and_changes_none(fleet, client, old, slowly, mode):
    with slowly():
        finish = begun(fleet)
        client.pause(mode)
    assert fleet.call("/flush_cache").status == 200 and fleet.call("/health_generate").status == 200
    assert fleet.call("/generate", generate_body(timeout=1)).status == 504
    assert fleet.call("/v1/loads").json["loads"][0]["num_running_reqs"] == 4
    wait_for(lambda: any(replica["kv_usage"] for replica in fleet.replicas()) == (mode == "in_place"))
    client.resume()
    assert [reply_token_logprobs(result) for result in finish()] == [
        old.fresh(tokens=200, seed=seed) for seed in range(4)
    ]


def test_updates_that_race_with_continue_leave_one_whole_version(fleet, client, old, new, pool):
    for _ in range(5):
        weights = new()
        tensors = {name: tensor.detach() for name, tensor in weights.model.named_parameters()}
        client.pause("retract")
        racing = [
            pool.submit(post_tensors, fleet, tensors, "weight_version=raced"),
            pool.submit(fleet.call, "/flush_cache"),
        ]
        client.resume()
        assert [call.result().status for call in racing] == [200, 200]
        assert_serves(fleet, weights.fresh(), "raced")


def test_an_abort_reaches_every_gateway_and_gives_what_there_is(fleet, client, old, slowly, pool):
    def running():
        return fleet.call("/v1/loads").json["loads"][0]["num_running_reqs"]

    with slowly():
        calls = {
            rid: pool.submit(fleet.call, "/generate", generate_body(tokens=900, rid=rid)) for rid in ("r1", "r10", "r2")
        }
        chat = fleet.send("/v1/completions", {"prompt": "a", "max_tokens": 900, "ignore_eos": True, "stream": True})
        chat.getresponse().readline()
        wait_for(lambda: running() == 4)
        client.abort("r1")
        assert calls["r1"].result().json["meta_info"]["id"] == "r1" and running() == 3
        client.pause("abort")
    assert running() == 0
    queued = pool.submit(fleet.call, "/v1/completions", {"prompt": "abc", "echo": True, "logprobs": 1})
    wait_for(lambda: fleet.call("/v1/loads").json["loads"][0]["num_waiting_reqs"])
    client.abort()
    client.resume()
    assert queued.result().json["choices"][0]["finish_reason"] == "abort"
    for call in calls.values():
        result = call.result().json
        assert result["meta_info"]["finish_reason"]["type"] == "abort"
        assert reply_token_logprobs(result) == old.fresh(tokens=900)[: len(result["output_ids"])]


def test_calls_wait_through_a_sleep_and_wake_on_weights_that_came_meanwhile(fleet, client, old, new, pool):
    client.sleep()
    assert model(fleet)["asleep"] == ["cuda_graph", "kv_cache", "weights"]
    waiting = pool.submit(fleet.call, "/generate", generate_body())
    client.update_weights((weights := new()).model, "dreamt")
    client.wake("weights")
    assert fleet.call("/generate", generate_body(timeout=1)).status == 504 and not waiting.done()
    client.wake(["kv_cache", "cuda_graph"])
    assert reply_token_logprobs(waiting.result().json) == weights.fresh()
    client.sleep("weights")
    client.wake()
    assert_serves(fleet, weights.fresh(), "dreamt")


def test_the_weights_can_be_read_checked_and_relabelled(fleet, client, old):
    def check(action):
        return fleet.call("/weights_checker", {"action": action}).json

    head = fleet.call("/get_weights_by_name", {"name": "lm_head.weight", "truncate_size": 2}).json
    assert head == old.model.lm_head.weight[:2].tolist()
    assert check("snapshot")["success"] and check("reset_tensors")["success"]
    assert "not been sent" in check("compare")["message"]
    client.update_weights(old.model)
    assert check("compare")["success"]
    before = check("checksum")["per_engine_checksum"]
    client.update_weights({NORM: torch.ones(96)})
    assert NORM in check("compare")["message"] and check("checksum")["per_engine_checksum"] != before
    client.rollback()
    assert fleet.call("/update_weight_version", {"new_version": "renamed"}).json["new_version"] == "renamed"
    assert_serves(fleet, old.fresh(), "renamed")
    assert fleet.call("/v1/completions", {"prompt": "a", "max_tokens": 2, "ignore_eos": True}).json["choices"][0][
        "weight_versions"
    ] == [{"version": "renamed", "start": 0, "end": 2}]


def test_rollouts_from_the_async_client(fleet, old):
    async def main():
        async with shoal.AsyncClient(url(fleet)) as client:
            await client.update_weights(old.model, "async")
            return await client.generate([PROMPT, PROMPT[:9]], n=2, max_tokens=9, seed=7, ignore_eos=True)

    rollouts = asyncio.run(main())
    assert list(zip(rollouts[0].token_ids, rollouts[0].logprobs, strict=True)) == old.fresh(tokens=9)
    assert [len(r.prompt_token_ids) for r in rollouts] == [40, 40, 9, 9]
    for rollout in rollouts:
        expected = oracle_logprobs(old.model, rollout.prompt_token_ids + rollout.token_ids, TINY_VOCAB)[-9:]
        assert rollout.logprobs == pytest.approx(expected.tolist(), abs=3e-4) and rollout.versions == ["async"] * 9


@pytest.mark.parametrize("victim", ["replica", "controller"])
def test_a_death_in_mid_commit_leaves_the_new_version_everywhere(fleet, client, old, new, slowly, pool, victim):
    """A replica is frozen after it has prepared, so the commit is under way until that one wakes or dies."""
    weights = new()
    before = old.fresh(tokens=200, seed=0)  # now, since a frozen replica is soon killed
    after = weights.fresh()
    fleet.wait_until_quiet()
    with slowly():
        finish = begun(fleet, count=1)
        wait_for(fleet.load)
        (idle,) = [replica for replica in fleet.replicas() if not replica["running"] + replica["waiting"]]
        updating = pool.submit(client.update_weights, weights.folder, "new", in_flight="finish")
        wait_for(lambda: fleet.call("/generate", generate_body(tokens=1, timeout=3)).status == 504)
        (frozen := psutil.Process(idle["pids"][0])).send_signal(signal.SIGSTOP)
    assert reply_token_logprobs(finish()[0]) == before
    wait_for(lambda: model(fleet)["weight_version"] == "new")
    assert not updating.done()
    shutil.rmtree(weights.folder)
    if victim == "replica":
        frozen.kill()
        assert updating.result().version == "new"
    else:
        next(p for p in ray_processes() if "ray::Controller" in str(p.cmdline())[:20]).kill()
        frozen.resume()
        assert isinstance(updating.exception(), shoal.ClientError)
        wait_for(lambda: fleet.call("/flush_cache").status == 200)
    wait_for(lambda: [replica["state"] for replica in fleet.replicas()] == ["ready"] * 2)
    assert_serves(fleet, after, "new")


@pytest.mark.long
def test_a_fleet_at_zero_takes_an_update_and_a_parallel_group_takes_every_transport(
    fleet, client, new, checkpoints_dir
):
    def fresh(weights):
        with RankProcesses(weights.folder, tensor_parallel_size=2) as ranks:
            return output_token_logprobs(ranks.run(make_engine_request())["r"])

    settle(fleet, 0)
    client.update_weights((weights := new()).model, "unseen")
    shutil.rmtree(checkpoints_dir / "start")
    for gateway in (gateways := [p for p in ray_processes() if ":Gateway" in " ".join(p.cmdline())]):
        gateway.kill()
    assert len(gateways) == 2 and not psutil.wait_procs(gateways, 30)[1]
    wait_for(lambda: answers(fleet))
    settle(fleet, 1, tensor_parallel_size=2)
    assert_serves(fleet, fresh(weights), "unseen")
    for transport in ("shared_memory", "http", "gloo", "auto"):
        weights = new()
        client.update_weights(weights.folder if transport == "auto" else weights.model, transport, transport=transport)
        assert_serves(fleet, fresh(weights), transport)
