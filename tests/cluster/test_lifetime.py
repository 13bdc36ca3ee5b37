"""`shoal serve` from its first line to its last."""

import os
import re
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

from shoal.kernels.cpu.host import free_memory
from tests.support.marks import long
from tests.support.models.checkpoints import edit_json
from tests.support.models.real import chat_model
from tests.support.services.server import SHOAL, serving, wait_for

LONG = {"prompt": "Once", "max_tokens": 400, "ignore_eos": True}


def failure(*arguments, **options):
    """The one line that a failed start ends with. All before it is progress."""
    done = subprocess.run([*SHOAL, "serve", *map(str, arguments)], capture_output=True, text=True, **options)
    *progress, last = (done.stdout + done.stderr).splitlines()
    assert done.returncode != 0 and last.startswith("shoal: error: ")
    assert all(line.startswith("shoal: ") and "error" not in line for line in progress)
    if kept := re.search("logs are kept in (.*)", last):
        shutil.rmtree(Path(kept[1]).parents[1])
    return last


def ray_folder(server):
    return Path(re.search("logs are in (.*)", server.log.read_text())[1]).parents[1]


def running(processes):
    return [process for process in processes if process.is_running() and process.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize("name", ["nobody/no-such-model", "./no/such/folder"])
def test_a_wrong_model_name(name):
    assert name in failure(name, "--port", 0, env=os.environ | {"HF_HUB_OFFLINE": "1"})


def test_a_torn_checkpoint(tiny_copy):
    os.truncate(tiny_copy / "model.safetensors", 100_000)
    assert "model.safetensors is torn" in failure(tiny_copy, "--port", 0)


def test_a_busy_port(tiny_folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Address already in use" in failure(tiny_folder, "--port", taken.getsockname()[1])


def test_a_misspelt_key_or_flag(tmp_path):
    (tmp_path / "fleet.yaml").write_text("model: m\nreplcias: 2\n")
    assert "did you mean 'replicas'" in failure("--config", tmp_path / "fleet.yaml")
    assert "--replcias" in failure("m", "--replcias", 2)


def test_too_little_memory_for_the_replicas_together(tiny_folder):
    pool = int(free_memory() * 0.6)
    assert "too little memory" in failure(tiny_folder, "--port", 0, "--replicas", 2, "--kv-cache-memory-bytes", pool)


def test_a_layout_that_the_model_cannot_take(tiny_folder):
    assert "more than the 6 attention heads" in failure(tiny_folder, "--port", 0, "--tensor-parallel-size", 8)


@pytest.mark.long
def test_a_failure_that_only_a_rank_can_find(tiny_copy):
    edit_json(tiny_copy / "config.json", num_hidden_layers=8)
    assert "no tensor model.layers." in failure(tiny_copy, "--port", 0, "--pipeline-parallel-size", 2)


def test_a_ray_address_where_nothing_listens(tiny_folder):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        assert f"cannot join Ray at {address}" in failure(tiny_folder, "--port", 0, "--ray-address", address)


@pytest.mark.parametrize("from_terminal", [False, long(True)], ids=["SIGTERM", "Ctrl-C"])
def test_a_signal_drains_and_leaves_nothing_behind(from_terminal):
    layout = "--pipeline-parallel-size" if from_terminal else "--tensor-parallel-size"
    with serving(chat_model(), layout, 2, "--shutdown-timeout", 200, start_new_session=True) as server:
        family = server.process.children(recursive=True)
        connection = server.send("/v1/completions", LONG)
        wait_for(server.load)
        if from_terminal:
            os.killpg(server.process.pid, signal.SIGINT)
        else:
            server.process.terminate()
        assert b'"completion_tokens":400' in connection.getresponse().read()
        assert server.process.wait() == 0
        assert len(family) > 5 and not running(family)
        assert not ray_folder(server).exists()
        assert all(line.startswith("shoal: ") for line in server.log.read_text().splitlines())


@pytest.mark.long
def test_a_call_that_outlasts_the_drain_is_told_why(tiny_folder):
    with serving(tiny_folder, "--shutdown-timeout", 1) as server:
        assert server.call("/pause_generation", {}).status == 200
        connection = server.send("/v1/completions", {"prompt": "Once"})
        wait_for(lambda: server.call("/admin/status").json["models"][0]["queued"])
        server.process.terminate()
        reply = connection.getresponse()
        assert reply.status == 503 and b"the gateway is stopping" in reply.read()
        assert server.process.wait() == 0


@pytest.mark.long
def test_even_a_kill_ends_the_gateway_and_the_replica(tiny_folder):
    with serving(tiny_folder) as server:
        family = server.process.children(recursive=True)
        agents = [process for process in family if "Agent" in process.cmdline()[0]]  # Ray's; they take a minute
        server.process.kill()
        wait_for(lambda: set(running(family)) <= set(agents))
        for agent in running(agents):
            agent.kill()
        shutil.rmtree(ray_folder(server))


def test_the_embedded_cluster_talks_only_to_loopback(shared_server):
    for process in running([shared_server.process, *shared_server.process.children(recursive=True)]):
        for connection in process.net_connections():
            address = (connection.raddr or connection.laddr).ip.removeprefix("::ffff:")
            # Serve gives each of its replicas one listener on all interfaces, behind Ray's token.
            serves_own = not connection.raddr and process.cmdline()[0].startswith("ray::ServeReplica")
            assert address in ("127.0.0.1", "::1") or serves_own, (process.cmdline(), connection)
