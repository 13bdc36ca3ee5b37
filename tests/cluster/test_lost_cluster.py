"""A launcher whose cluster dies or freezes under it ends soon, says why in one line, and leaves only logs."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.marks import long
from tests.support.services.ray_nodes import ray_nodes
from tests.support.services.server import SHOAL, HttpTestClient, serving, wait_for

SOON = 60  # seconds. Without a supervisor, a launcher waits for ever, or for the minutes that Ray retries
KILL_SERVE = """
import ray, sys
ray.init(sys.argv[1], log_to_driver=False)
ray.kill(ray.get_actor("SERVE_CONTROLLER_ACTOR", "serve"))
"""


def alive(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] if process.status() != psutil.STATUS_ZOMBIE else []
    return found


def descendants(parent, title):
    found = []
    for process in parent.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] if title in "".join(process.cmdline()[:1]) else []
    return found


def last_line(process, log):
    assert process.wait(SOON) == 1
    *progress, last = log.read_text().splitlines()
    assert all(line.startswith("shoal: ") and "error" not in line for line in progress), progress
    assert last.startswith("shoal: error: ")
    return last


def assert_only_logs_are_left(line, family):
    logs = Path(re.search("logs are kept in (.*)", line)[1])
    assert (logs / "gcs_server.out").exists() and not logs.with_name("shoal").exists()
    assert not alive(family)
    shutil.rmtree(logs.parents[1])


def hold_a_call(server):
    """Returns the connection of a call that stays open, so that a drain does not end."""
    assert server.call("/pause_generation", {}).status == 200
    connection = server.send("/v1/completions", {"prompt": "Once"})
    wait_for(lambda: server.call("/admin/status").json["models"][0]["queued"])
    return connection


@contextlib.contextmanager
def running(log, *arguments, **options):
    with log.open("w") as file:
        process = psutil.Popen([*SHOAL, *map(str, arguments)], stdout=file, stderr=file, **options)
    try:
        yield process
    finally:
        for own in alive([process]) and [*process.children(recursive=True), process]:
            own.kill()
        print(log.read_text())


@pytest.mark.parametrize(
    ("daemon", "name", "draining"), [("raylet", "raylet", False), long("gcs_server", "GCS", True)], ids=str
)
def test_the_death_of_a_daemon_ends_a_running_fleet(tiny_folder, daemon, name, draining):
    with serving(tiny_folder, "--shutdown-timeout", 200) as server, contextlib.closing(hold_a_call(server)):
        family = server.process.children(recursive=True)
        if draining:
            server.process.terminate()
            wait_for(lambda: "draining" in server.log.read_text())
        descendants(server.process, daemon)[0].kill()
        line = last_line(server.process, server.log)
        assert f"Ray's {name} died" in line
        assert_only_logs_are_left(line, family)


@pytest.mark.long
def test_the_death_of_the_raylet_ends_start_up(tiny_folder, tmp_path):
    with running(tmp_path / "log", "serve", tiny_folder, "--port", 0) as process:
        (raylet, *_) = wait_for(lambda: descendants(process, "raylet"))
        family = process.children(recursive=True)
        raylet.kill()
        line = last_line(process, tmp_path / "log")
        assert "Ray's raylet died" in line
        assert_only_logs_are_left(line, family)


@pytest.mark.long
def test_one_signal_ends_a_launcher_that_is_blocked_in_ray(tiny_folder):
    with serving(tiny_folder) as server:
        family = server.process.children(recursive=True)
        descendants(server.process, "ray::ServeController")[0].send_signal(signal.SIGSTOP)
        server.process.terminate()
        line = last_line(server.process, server.log)
        assert "Ray did not answer" in line
        assert_only_logs_are_left(line, family)


@pytest.mark.long
@pytest.mark.parametrize("victim", ["Serve's controller", "raylet", "GCS"])
def test_a_launcher_on_a_joined_cluster(tiny_folder, tmp_path, victim):
    with ray_nodes(tmp_path) as nodes, nodes.serving(tiny_folder) as server:
        holder = psutil.Process(nodes._holder.pid)
        family = holder.children(recursive=True)
        fleet = descendants(holder, "ray::ServeReplica")
        if victim == "Serve's controller":
            subprocess.run([sys.executable, "-c", KILL_SERVE, nodes.address], env=nodes._environment, check=True)
        else:
            daemons = descendants(holder, "raylet" if victim == "raylet" else "gcs_server")
            min(daemons, key=psutil.Process.create_time).kill()  # the head's
        try:
            assert victim in last_line(server.process, server.log)
            if victim != "GCS":  # without which Ray ends them, after a minute
                wait_for(lambda: len(fleet) == 2 and not alive(fleet), SOON)
        finally:
            for process in alive([*family, holder]) if victim != "Serve's controller" else ():
                process.kill()
            if victim != "Serve's controller":
                shutil.rmtree(nodes._environment["RAY_TMPDIR"], ignore_errors=True)


@pytest.mark.long
def test_a_new_key_holds_once_detach_returns_and_stop_obeys_a_signal(tiny_folder, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    with ray_nodes(tmp_path) as nodes:
        holder = psutil.Process(nodes._holder.pid)
        where = ["--ray-address", nodes.address, "--port", port]
        flags = [tiny_folder, *where, "--detach", "--kv-cache-memory-bytes", "48MiB", "--shutdown-timeout", 1]

        def deploy(key):
            with running(tmp_path / "log", "serve", *flags, "--api-key", key, env=nodes._environment) as process:
                assert process.wait(200) == 0

        def gateways():
            return [p for p in descendants(holder, "ray::ServeReplica") if "Gateway" in p.cmdline()[0]]

        deploy("first")
        for old, new, frozen in (("first", "second", False), ("second", "third", True)):
            (gateway,) = gateways()
            kept_alive = HttpTestClient(port, old).send("/v1/models")
            assert kept_alive.getresponse().read()
            if frozen:
                gateway.send_signal(signal.SIGSTOP)
            deploy(new)
            assert not alive([gateway])
            with pytest.raises(ConnectionError), contextlib.closing(kept_alive):
                kept_alive.request("GET", "/v1/models", headers={"Authorization": f"Bearer {old}"})
                kept_alive.getresponse()
            assert [HttpTestClient(port, key).call("/v1/models").status for key in (old, new)] == [401, 200]

        (serve_controller,) = descendants(holder, "ray::ServeController")
        serve_controller.send_signal(signal.SIGSTOP)
        with running(tmp_path / "log", "stop", *where, env=nodes._environment) as process:
            wait_for(lambda: "draining" in (tmp_path / "log").read_text())
            os.kill(process.pid, signal.SIGTERM)
            assert process.wait(SOON) == 130
        serve_controller.send_signal(signal.SIGCONT)
        with running(tmp_path / "log", "stop", *where, env=nodes._environment) as process:
            assert process.wait(200) == 0
        assert not alive(descendants(holder, "ray::ServeReplica"))
