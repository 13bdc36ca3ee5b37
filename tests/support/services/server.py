"""A real `shoal serve` process, and plain HTTP calls to it."""

import contextlib
import http.client
import json
import re
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

SHOAL = [sys.executable, "-m", "shoal"]
STATUS_LAG_SECONDS = 2  # twice what the docs give, for a busy machine


def wait_for(condition, seconds=120):
    """Polls a condition until it returns a true value, and returns that value."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


def strict_json(data):
    """Parses JSON, and rejects NaN and Infinity."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(data.decode(), parse_constant=refuse)


@dataclass
class HttpTestReply:
    """A complete HTTP response."""

    status: int
    headers: http.client.HTTPMessage
    data: bytes

    @property
    def json(self):
        return strict_json(self.data)

    @property
    def error(self):
        return self.json["error"]["message"]

    @property
    def chunks(self):
        """The parsed events of a stream, which must hold only data events and end with [DONE]."""
        *events, done, nothing = self.data.split(b"\n\n")
        assert (self.status, done, nothing) == (200, b"data: [DONE]", b"")
        assert all(event.startswith(b"data: {") for event in events)
        return [strict_json(event[6:]) for event in events]


@dataclass
class HttpTestClient:
    """Makes plain HTTP calls to a server, each on a new connection."""

    port: int
    key: str | None
    host: str = "127.0.0.1"

    def send(self, path, body=None, headers=None, method=None):
        """Returns the open connection, with the reply unread."""
        connection = http.client.HTTPConnection(self.host, self.port, timeout=200)
        headers = ({"Authorization": f"Bearer {self.key}"} if self.key else {}) | (headers or {})
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        return connection

    def call(self, path, body=None, headers=None, method=None):
        with contextlib.closing(self.send(path, body, headers, method)) as connection:
            reply = connection.getresponse()
            return HttpTestReply(reply.status, reply.headers, reply.read())

    @contextlib.contextmanager
    def pestered(self, body):
        """Repeats a completion request in the background. Yields the list that collects the statuses."""
        statuses = []
        done = threading.Event()

        def repeat():
            while not done.is_set():
                statuses.append(self.call("/v1/completions", body).status)

        with ThreadPoolExecutor() as pool:
            repeating = pool.submit(repeat)
            try:
                yield statuses
            finally:
                done.set()
            repeating.result()

    def client(self):
        return openai.OpenAI(base_url=f"http://127.0.0.1:{self.port}/v1", api_key=self.key or "none", max_retries=0)

    def replicas(self, model=None):
        models = self.call("/admin/status").json["models"]
        return [replica for entry in models if model in (None, entry["name"]) for replica in entry["replicas"]]

    def load(self, model=None):
        return sum(replica["running"] + replica["waiting"] for replica in self.replicas(model))

    def wait_until_idle(self):
        def busy():
            loads = {r["id"]: (r["running"], r["waiting"], r["kv_usage"]) for r in self.replicas()}
            return {replica: load for replica, load in loads.items() if any(load)}

        try:
            wait_for(lambda: not busy(), 20)
        except AssertionError:
            raise AssertionError(f"never idle: {busy()}") from None

    def wait_until_quiet(self):
        """Waits until the status has caught up. It is sampled, so it can read idle and then show ended calls."""

        def steps():
            self.wait_until_idle()
            return {replica["id"]: replica["work"]["steps"] for replica in self.replicas()}

        def unchanged():
            before = steps()
            time.sleep(STATUS_LAG_SECONDS)
            return steps() == before

        wait_for(unchanged)

    def metric(self, name, default=None, **labels):
        """Returns the value of the one sample that has this name and these labels."""
        samples = (s for f in text_string_to_metric_families(self.call("/metrics").data.decode()) for s in f.samples)
        (value,) = [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()] or [default]
        assert value is not None
        return value


@dataclass(kw_only=True)
class ServerProcess(HttpTestClient):
    """A client of a `shoal serve` process, together with that process and its log."""

    process: psutil.Popen
    log: Path


@contextlib.contextmanager
def serving(*arguments, key=None, command=SHOAL, **options):
    """Runs `shoal serve` on a free port, and yields its `ServerProcess` once it is ready."""
    with tempfile.NamedTemporaryFile() as file:
        log = Path(file.name)
        line = [*command, "serve", *map(str, arguments), "--port", "0"]
        process = psutil.Popen(line, stdout=file, stderr=file, **options)

        def announced():
            assert process.poll() is None, log.read_text()
            return re.search(r"ready in .* at http://.*:(\d+)/v1", log.read_text())

        try:
            yield ServerProcess(int(wait_for(announced, 250)[1]), key, process=process, log=log)
        finally:
            if process.poll() is None:
                process.terminate()
                try:
                    process.wait(60)
                except (psutil.TimeoutExpired, subprocess.TimeoutExpired):
                    process.kill()
            print(log.read_text())
