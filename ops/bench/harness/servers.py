"""Starts a server from its command line, and measures the memory, disk and CPU that it uses."""

import contextlib
import shlex
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass

import psutil

from shoal.client.http_client import CONNECTION_ERRORS, open_response

_START_SECONDS = 900
_IDLE_SECONDS = 3


@dataclass(frozen=True)
class BenchServer:
    """A running server. Its measurements cover its whole process tree."""

    url: str
    process: psutil.Process
    start_seconds: float

    def memory_bytes(self) -> int:
        """Returns the memory in use, with shared pages counted once."""
        return sum(process.memory_full_info().pss for process in self._tree())

    def private_memory_bytes(self) -> int:
        """Returns the resident memory, without the files that the processes map."""
        total = 0
        for process in self._tree():
            with contextlib.suppress(psutil.Error):
                memory = process.memory_info()
                total += memory.rss - memory.shared
        return total

    def disk_read_bytes(self) -> int:
        """Returns the bytes read so far that did not come from the page cache."""
        return sum(process.io_counters().read_bytes for process in self._tree())

    def measure_idle_cores(self) -> float:
        """Waits a few seconds, and returns the mean number of cores that the server used meanwhile."""
        before = self._cpu_seconds()
        time.sleep(_IDLE_SECONDS)
        return (self._cpu_seconds() - before) / _IDLE_SECONDS

    def _cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self._tree())

    def _tree(self) -> list[psutil.Process]:
        tree = [self.process, *self.process.children(recursive=True)]
        return [process for process in tree if process.status() != psutil.STATUS_ZOMBIE]


@contextlib.contextmanager
def run_server(command: str) -> Iterator[BenchServer]:
    """Runs a server during the block.

    `{port}` in the command is filled in. The server is ready when its /health gives 200.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryFile() as log:
        began = time.monotonic()
        arguments = shlex.split(command.replace("{port}", str(port)))
        process = psutil.Popen(arguments, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            while not _healthy(port):
                if process.poll() is not None or time.monotonic() - began > _START_SECONDS:
                    log.seek(0)
                    raise RuntimeError(f"`{command}` did not come up:\n{log.read()[-2000:].decode(errors='replace')}")
                time.sleep(0.1)
            yield BenchServer(f"http://127.0.0.1:{port}", process, time.monotonic() - began)
        finally:
            _stop(process)


def _healthy(port: int) -> bool:
    try:
        with open_response(f"http://127.0.0.1:{port}/health", None, None, timeout=5) as reply:
            return reply.status_code == 200
    except CONNECTION_ERRORS:
        return False


def _stop(process: psutil.Process) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        tree = [process, *process.children(recursive=True)]
        process.terminate()
        for survivor in psutil.wait_procs(tree, timeout=20)[1]:
            with contextlib.suppress(psutil.NoSuchProcess):
                survivor.kill()
