"""Runs real KV store servers on loopback."""

import contextlib
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.services.server import wait_for


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class DaemonProcess:
    """A context manager that starts a server process, waits until it listens, and kills it on exit."""

    def __init__(self, port, *command):
        self.port = port
        self._command = list(map(str, command))

    def __enter__(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        wait_for(self._listens, 30)
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def _listens(self):
        assert self.process.poll() is None
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True


def redis_server(*options):
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    if not program:
        pytest.skip("it needs redis-server")
    port = free_port()
    limits = ["--maxmemory", "64mb", "--maxmemory-policy", "allkeys-lru"]
    return DaemonProcess(port, program, "--bind", "127.0.0.1", "--port", port, "--save", "", *limits, *options)


def require_mooncake():
    pytest.importorskip("mooncake.store", reason="it needs libibverbs", exc_type=ImportError)


def mooncake_master():
    require_mooncake()
    port = free_port()
    program = Path(sys.executable).with_name("mooncake_master")
    metrics = ["--metrics_host=127.0.0.1", f"--metrics_port={free_port()}"]
    return DaemonProcess(port, program, "--rpc_address=127.0.0.1", f"--rpc_port={port}", *metrics)


def mooncake_client(master):
    """Returns a Mooncake client process, with the flags that the docs give."""
    port = free_port()
    program = Path(sys.executable).with_name("mooncake_client")
    place = ["--host=127.0.0.1", f"--port={port}", f"--master_server_address=127.0.0.1:{master.port}"]
    return DaemonProcess(port, program, *place, "--metadata_server=P2PHANDSHAKE", "--global_segment_size=64MB")


@contextlib.contextmanager
def running_store(kind, folder):
    """Yields a store's URL, to which options can be appended, and its server process if it has one."""
    if kind in ("memory", "file"):
        yield ("memory://?" if kind == "memory" else f"file://{folder}?") + "timeout=20", None
    else:
        with redis_server() if kind == "redis" else mooncake_master() as server:
            size_option = "&size=64MiB" if kind == "mooncake" else ""
            yield f"{kind}://127.0.0.1:{server.port}?timeout=20{size_option}", server
