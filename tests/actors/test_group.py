"""One replica of four ranks on two Ray nodes: two lanes of two parts, sharing their experts."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.checkpoints import TINY_VOCAB, oracle_logprobs
from tests.support.server import serving, wait_for

# A node has memory for two ranks and no more.
TWO_NODES = """
import json, os, sys, tempfile, pathlib
from shoal.cluster.embedded import private_environment
with tempfile.TemporaryDirectory(dir="/tmp") as folder:
    os.environ.update(private_environment(pathlib.Path(folder)), RAY_TMPDIR=folder)
    from ray.cluster_utils import Cluster
    node = dict(num_cpus=0, memory=1000 << 20, object_store_memory=80 << 20, resources={"TPU": 0})
    cluster = Cluster(initialize_head=True, head_node_args=node | dict(include_dashboard=False))
    cluster.add_node(**node)
    print(json.dumps([cluster.address, dict(os.environ)]), flush=True)
    sys.stdin.readline()
    cluster.shutdown()
"""
LAYOUT = ["--tensor-parallel-size", 2, "--data-parallel-size", 2, "--enable-expert-parallel", "--redundant-experts", 4]
STREAMS, TOKENS = 4, 100

# The CPU, but one rank's thread hangs when a file appears.
STICKY_DEVICE = """
import contextlib, pathlib, threading, shoal

def open_sticky(config, model):
    from shoal.kernels.cpu.backend import CpuBackend

    class Sticky(CpuBackend):
        def sample(self, *arguments):
            with contextlib.suppress(FileNotFoundError):
                pathlib.Path(__file__).with_name("hang").unlink()
                threading.Event().wait()
            return super().sample(*arguments)

    return Sticky(model.dtype)

DEVICE = shoal.Device(open_sticky)
"""


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    (folder / "sticky.py").write_text(STICKY_DEVICE)
    (metadata := folder / "sticky-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: sticky\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[shoal.devices]\nsticky = sticky:DEVICE\n")
    return folder


@pytest.fixture(scope="module")
def group(seeded, plugin):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | {"PYTHONPATH": str(plugin)}
    flags = [*LAYOUT, "--kv-cache-memory-bytes", "8MiB", "--rebalance", "manual", "--device", "sticky"]
    with subprocess.Popen([sys.executable, "-c", TWO_NODES], env=environment, **pipes) as cluster:
        address, environment = json.loads(cluster.stdout.readline())
        with serving(
            seeded("dots1")[0], *flags, "--rank-timeout", 5, "--ray-address", address, env=environment
        ) as server:
            yield server


@pytest.fixture(scope="module")
def quiet(group):
    with streaming(group) as results:
        pass
    return results


@contextlib.contextmanager
def streaming(server, tokens=TOKENS):
    """The body runs once every stream has begun. Afterwards the list holds each one's tokens and logprobs."""
    ask = {"max_tokens": tokens, "logprobs": 0, "stream": True, "ignore_eos": True, "return_token_ids": True}
    calls = [server.send("/v1/completions", ask | {"prompt": [i + 1] * 5, "seed": i}) for i in range(STREAMS)]
    replies, results = [call.getresponse() for call in calls], []
    firsts = [reply.readline() for reply in replies]
    yield results
    for first, reply in zip(firsts, replies, strict=True):
        *events, done = [line.removeprefix(b"data: ") for line in (first + reply.read()).splitlines() if line]
        choices = [json.loads(event)["choices"][0] for event in events]
        pairs = (zip(c["token_ids"], c["logprobs"]["token_logprobs"], strict=True) for c in choices if c["logprobs"])
        results.append([pair for chunk in pairs for pair in chunk])
        assert done == b"[DONE]" and len(results[-1]) == tokens


def test_the_ranks_span_both_nodes_and_match_transformers(group, quiet, seeded):
    (replica,) = group.replicas()
    nodes = [rank["node_id"] for rank in replica["ranks"]]
    assert len(set(replica["pids"])) == 4 and len(replica["nodes"]) == 2
    assert nodes[0] == nodes[1] != nodes[2] == nodes[3] and replica["numerics"].endswith("/tp2-ep")
    for i, stream in enumerate(quiet):
        tokens, logprobs = zip(*stream, strict=True)
        expected = oracle_logprobs(seeded("dots1")[1], [i + 1] * 5 + list(tokens), TINY_VOCAB)[4:]
        assert logprobs == pytest.approx(expected.tolist(), abs=3e-4)


def test_rebalancing_under_load_changes_no_bit_and_shows_in_status_and_metrics(group, quiet):
    with ThreadPoolExecutor() as pool:
        rebalancing = pool.submit(group.call, "/admin/rebalance", {})
        while not rebalancing.done():
            with streaming(group) as results:
                pass
            assert results == quiet
    outcome = rebalancing.result().json
    assert outcome["moved"] > 0 and outcome["imbalance_after"] - 1 < (outcome["imbalance_before"] - 1) / 2

    with streaming(group) as results:
        pass
    assert results == quiet
    group.wait_until_idle()
    experts = group.replicas()[0]["experts"]
    assert experts["moved"] == outcome["moved"] == group.metric("shoal_experts_moved_total")
    assert experts["imbalance"] == group.metric("shoal_expert_imbalance") < outcome["imbalance_before"]
    assert (
        0
        < max(experts["load"][1])
        < sum(group.metric("shoal_expert_tokens_total", layer="1", expert=str(e)) for e in range(12))
    )


@pytest.mark.parametrize(
    ("blow", "rank", "notice"),
    [
        pytest.param(signal.SIGKILL, 2, "crashed", id="a leader killed"),
        pytest.param(signal.SIGSTOP, 3, "crashed: rank 3 has not answered", id="a follower frozen"),
        pytest.param(signal.SIGSTOP, 0, "fell silent", id="the first rank frozen"),
        pytest.param(None, None, "crashed: no rank has made headway", id="a thread hung"),
    ],
)
def test_a_lost_rank_ends_its_whole_group_and_the_streams_go_on_in_the_next(group, plugin, quiet, blow, rank, notice):
    (victim,) = group.replicas()
    with streaming(group) as results:
        os.kill(victim["pids"][rank], blow) if blow else (plugin / "hang").touch()
    assert results == quiet
    assert f"{victim['id']} {notice}" in group.log.read_text()
    wait_for(lambda: not any(map(psutil.pid_exists, victim["pids"])))
    assert [replica["state"] for replica in group.replicas()] == ["ready"]
