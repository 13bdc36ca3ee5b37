"""A fleet on three Ray nodes, with two gateways: whatever happens to it, each of 32 streams equals its quiet run."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support.services.server import SHOAL, wait_for
from tests.support.services.streams import streaming

STREAMS = 32
TOKENS = 500
STREAM_SECONDS = 180  # while slowed: longer than a test waits for the fleet to settle
TENANTS = [{"name": "team", "key": "team-key", "tokens-per-minute": 60}]


@pytest.fixture(scope="module")
def checkpoint(tiny_folder, tmp_path_factory):
    return shutil.copytree(tiny_folder, tmp_path_factory.mktemp("fleet") / "model")


@pytest.fixture(scope="module")
def running(nodes, checkpoint):
    flags = ["--replicas", 2, "--gateways", 2, "--admin-key", "root", "--tenants", json.dumps(TENANTS)]
    with nodes.serving(checkpoint, *flags, key="root") as server:
        yield server
    assert server.process.wait() == 0 and nodes.ask("actors") == [], "the cluster is left as it was found"


@pytest.fixture
def fleet(running):
    change(running, replicas=2)
    settle(running, 2)
    yield running
    running.wait_until_idle()


@pytest.fixture(scope="module")
def quiet(running):
    with streaming(running, STREAMS, TOKENS) as results:
        pass
    return results


@pytest.fixture
def upset(fleet, nodes, quiet):
    """Steps are slow for as long as its body runs, so that the streams outlast that."""

    @contextlib.contextmanager
    def around(expected=quiet, resume_seconds=30):
        (slow := nodes.plugin / "slow").write_text(str(STREAM_SECONDS / TOKENS))
        with streaming(fleet, STREAMS, TOKENS) as results:
            try:
                wait_for(lambda: fleet.load() == STREAMS)
                yield max(fleet.replicas(), key=lambda replica: replica["running"])
                wait_for(lambda: fleet.load() == STREAMS, resume_seconds)
            except AssertionError:
                print(fleet.log.read_text())
                raise
            finally:
                slow.unlink()
        assert results == expected or expected is None

    return around


def model(server):
    return server.call("/admin/status").json["models"][0]


def change(server, **settings):
    reply = server.call("/admin/configure", {"settings": settings})
    assert reply.status == 200, reply.error


def settle(server, replicas):
    def settled():
        now = model(server)
        return [replica["state"] for replica in now["replicas"]] == ["ready"] * replicas and not now["changing"]

    wait_for(settled)


def gone(server, replica):
    wait_for(lambda: replica["id"] not in [other["id"] for other in server.replicas()])


def shoal(server, *arguments):
    command = [*SHOAL, *map(str, arguments), "--url", f"127.0.0.1:{server.port}", "--admin-key", "root"]
    return subprocess.run(command, capture_output=True, text=True)


@contextlib.contextmanager
def migrating(server):
    """The body must move streams with their pages, and recompute none."""

    def counts():
        moved = [server.metric("shoal_requests_moved_total", how=how) for how in ("migrated", "recomputed")]
        return [*moved, server.metric("shoal_kv_transfer_bytes_total")]

    def grown():
        return [now > then for now, then in zip(counts(), before, strict=True)]

    before = counts()
    yield
    with contextlib.suppress(AssertionError):  # the counts lag, and the check below says more
        wait_for(lambda: grown() == [True, False, True], 10)
    assert grown() == [True, False, True], server.log.read_text()


def test_scaling_down_migrates_and_scaling_up_takes_the_weights_from_a_replica(fleet, upset, checkpoint):
    with upset():
        with migrating(fleet):
            assert "1 of 1 replicas ready" in shoal(fleet, "scale", 1, "--wait").stdout
        checkpoint.rename(aside := checkpoint.with_name("aside"))
        try:
            assert fleet.call("/admin/scale", {"replicas": 2}).json["models"][0]["desired_replicas"] == 2
            settle(fleet, 2)
        finally:
            aside.rename(checkpoint)
    assert [replica["weights_from"] for replica in fleet.replicas()] == [None, "127.0.0.1"]


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_lost_replica_is_replaced(fleet, upset, blow):
    with upset() as victim:
        os.kill(victim["pids"][0], blow)
        gone(fleet, victim)
    wait_for(lambda: not psutil.pid_exists(victim["pids"][0]))


def test_the_loss_of_a_node(fleet, upset, nodes):
    """It may have held both replicas, and then the streams wait for another to start."""
    with contextlib.ExitStack() as afterwards, upset(resume_seconds=120) as victim:
        nodes.ask("kill", victim["ranks"][0]["node_id"])
        afterwards.callback(nodes.ask, "add")  # later tests need its room, even if this one fails
        gone(fleet, victim)


@pytest.mark.long
def test_streams_resume_on_a_quarantined_node_when_the_last_open_one_is_lost(fleet, upset, nodes):
    def quarantined():
        return "replicas keep failing there" in shoal(fleet, "status").stdout

    for _ in range(5):  # of which one of the two nodes gets three
        if not quarantined():
            victim = min(fleet.replicas(), key=lambda replica: replica["ranks"][0]["node_id"])
            os.kill(victim["pids"][0], signal.SIGKILL)
            gone(fleet, victim)
            settle(fleet, 2)
    assert quarantined()
    wait_for(lambda: len({replica["ranks"][0]["node_id"] for replica in fleet.replicas() if replica["ranks"]}) == 1)
    settle(fleet, 2)
    with contextlib.ExitStack() as afterwards, upset(resume_seconds=120) as victim:
        nodes.ask("kill", victim["ranks"][0]["node_id"])
        afterwards.callback(nodes.ask, "add")
        wait_for(lambda: not quarantined())
        gone(fleet, victim)


@pytest.mark.long
def test_a_drained_node_is_emptied_and_stays_so(fleet, upset):
    def on(node):
        return [replica for replica in fleet.replicas() if replica["ranks"][0]["node_id"] == node]

    with upset() as victim, migrating(fleet):
        node = victim["ranks"][0]["node_id"]
        assert fleet.call("/admin/drain", {"node": node}).status == 200
        wait_for(lambda: not on(node))
    settle(fleet, 2)
    assert "too little memory" in fleet.call("/admin/scale", {"replicas": 3}).json["models"][0]["shortage"]
    assert f"({node}): drained" in shoal(fleet, "status").stdout
    assert fleet.call("/v1/completions", {"prompt": "a"}).status == 200 and not on(node)
    fleet.call("/admin/undrain", {"node": node})
    wait_for(lambda: on(node))


def test_the_controller_restarts_from_its_saved_state(nodes, fleet, upset):
    with upset():
        change(fleet, replicas=1)
        settle(fleet, 1)
        (before,) = fleet.replicas()
        nodes.kill_controller()
        assert fleet.call("/v1/completions", {"prompt": "a", "max_tokens": 2}).status == 200
        wait_for(lambda: fleet.call("/admin/status").status == 200 and fleet.replicas())
    assert (model(fleet)["desired_replicas"], [replica["id"] for replica in fleet.replicas()]) == (1, [before["id"]])


@pytest.mark.long
def test_streams_are_held_at_zero_and_a_burst_scales_to_three_and_back(fleet, upset):
    with upset():
        change(fleet, replicas=0)
        settle(fleet, 0)
        assert fleet.call("/health").status == 503
        wait_for(lambda: fleet.metric("vllm:num_requests_waiting") == STREAMS)
        change(fleet, min_replicas=0, max_replicas=3, scale_down_delay=1, target_queued_tokens=300)
        settle(fleet, 3)
    settle(fleet, 0)
    assert fleet.call("/health").status == 200
    assert fleet.call("/v1/completions", {"prompt": "Wake up"}).status == 200
    assert "between min_replicas (0) and max_replicas (3)" in fleet.call("/admin/scale", {"replicas": 4}).error
    change(fleet, min_replicas=None, max_replicas=None)


def test_settings_that_cannot_start_are_rolled_back(fleet, upset):
    before = [replica["id"] for replica in fleet.replicas()]
    with upset():
        change(fleet, deterministic=True, attention_backend="triton")
        wait_for(lambda: re.search("rolled back to the settings before: .*--attention-backend", fleet.log.read_text()))
        status = fleet.call("/admin/status").json
        assert status["models"][0]["name"] in [decision["rolled_back"] for decision in status["decisions"]]
    settle(fleet, 2)
    assert [replica["id"] for replica in fleet.replicas()] == before


@pytest.mark.long
def test_a_new_layout_replaces_replicas_new_first_and_on_a_full_cluster_old_first(fleet, upset):
    wait_for(lambda: all(f"{replica['id']} is ready" in fleet.log.read_text() for replica in fleet.replicas()))
    said = len(fleet.log.read_text())
    with upset(), migrating(fleet):  # stages change no bit, so the pages of one rank go to two
        change(fleet, pipeline_parallel_size=2)
        settle(fleet, 2)
    events = [word for word in fleet.log.read_text()[said:].split() if word in ("ready", "draining")]
    assert events == ["ready", "draining", "draining", "ready"]


@pytest.mark.long
def test_resharding_fails_no_stream_and_groups_migrate_rank_to_rank(fleet, upset):
    with upset(expected=None):
        change(fleet, replicas=1, pipeline_parallel_size=1, tensor_parallel_size=2)
        settle(fleet, 1)
    (replica,) = fleet.replicas()
    assert len(replica["pids"]) == 2 and replica["numerics"].endswith("/tp2")
    assert all(b"MALLOC_ARENA_MAX=1" in Path(f"/proc/{pid}/environ").read_bytes() for pid in replica["pids"])

    with streaming(fleet, STREAMS, TOKENS) as resharded:
        pass
    with upset(resharded), migrating(fleet):
        change(fleet, max_num_seqs=64)
        settle(fleet, 1)


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("scale", {"replicas": -1}, "replicas"),
        ("scale", {"replicas": "many"}, "replicas"),
        ("scale", {"size": 1}, "size"),
        ("scale", {"tensor_parallel_size": 8}, "6 attention heads"),
        ("scale", {"tensor_parallel_size": 6}, "too little memory"),
        ("configure", {"settings": {"max-model-len": 64}}, "cannot change"),
        ("configure", {"settings": {"device": "abacus"}}, "no device 'abacus'"),
        ("drain", {"node": "192.0.2.1"}, "no such node"),
        ("rebalance", {}, "--enable-expert-parallel"),
    ],
    ids=str,
)
def test_a_bad_order_changes_nothing(running, route, body, cause):
    before = model(running)
    reply = running.call(f"/admin/{route}", body)
    assert reply.status == 400 and cause in reply.error
    assert all(model(running)[key] == before[key] for key in ("desired_replicas", "tensor_parallel_size", "changing"))


def test_a_quota_and_the_counters_hold_across_gateways(running):
    team = {"Authorization": "Bearer team-key"}
    ask = {"prompt": [1] * 900, "max_tokens": 1}
    assert running.call("/admin/status", headers=team).status == 401
    assert running.call("/v1/completions", ask, team).status == 200
    wait_for(lambda: running.metric("shoal_tenant_tokens_total", tenant="team", default=0) == 901)
    for _ in range(20):  # each scrape makes a gateway send a heartbeat, and learn of the other
        running.call("/metrics")
    assert [running.call("/v1/completions", ask, team).status for _ in range(20)] == [429] * 20
    assert int(running.call("/v1/completions", ask, team).headers["Retry-After"]) > 600


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_ends_at_its_deadline(running, nodes, stream):
    (slow := nodes.plugin / "slow").touch()
    ask = {"prompt": "a", "max_tokens": 900, "ignore_eos": True, "timeout": 2, "stream": stream}
    reply = running.call("/v1/completions", ask)
    slow.unlink()
    assert (reply.chunks[-1] if stream else reply.json)["error"]["code"] == "deadline_exceeded"
    assert reply.status == (200 if stream else 504)
    running.wait_until_idle()
