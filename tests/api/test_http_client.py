"""The HTTP client that trainers and the command line share, against a small local server."""

import asyncio
import contextlib
import json
import threading
import tracemalloc
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import shoal
from shoal.client.http_client import ClientError, FleetHttpClient
from shoal.configs.errors import StartupError
from shoal.ops.http_client import http_request

LARGE_BYTES = 64 << 20


class Handler(BaseHTTPRequestHandler):
    """Refuses, stalls or streams, as the path says. Any other request is described in its reply."""

    def do_POST(self):
        if self.path.startswith("/refuse"):
            self.reply(413, {"error": {"message": "it is too large"}})
            return
        size = int(self.headers.get("Content-Length", 0))
        received = 0
        while chunk := self.rfile.read(min(size - received, 1 << 16)):
            received += len(chunk)
        if self.path.startswith("/stall"):
            self.rfile.read(1)  # returns when the client closes
        elif self.path == "/stream":
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"first\n")
            self.server.first_line_read.wait(30)
            self.wfile.write(b"second\n")
        else:
            key = self.headers["Authorization"]
            self.reply(200, {"method": self.command, "path": self.path, "key": key, "size": received})

    def do_GET(self):
        self.do_POST()

    def reply(self, status, content):
        data = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def run_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.first_line_read = threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def server(monkeypatch):
    for name in ("http_proxy", "no_proxy", "all_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    with run_server() as running:
        yield running


def test_a_large_upload_is_not_copied_whole(server):
    http = FleetHttpClient(server.url, "m", "secret", None)
    data = memoryview(bytes(LARGE_BYTES))
    http.get("/")  # the first call imports modules
    tracemalloc.start()
    try:
        reply = http.upload("/up", data, tenants=["a", "b"])
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    path = "/up?tenants=a&tenants=b&model=m"
    assert reply == {"method": "POST", "path": path, "key": "Bearer secret", "size": LARGE_BYTES}
    assert peak_bytes < LARGE_BYTES // 16


def test_an_early_refusal_of_an_upload_is_reported_by_its_message(server):
    with pytest.raises(ClientError, match="it is too large") as caught:
        FleetHttpClient(server.url, None, None, None).upload("/refuse", memoryview(bytes(LARGE_BYTES)))
    assert caught.value.status == 413


def test_both_clients_report_a_timeout_as_no_answer(server):
    url = f"{server.url}/stall"
    with pytest.raises(ClientError, match="no answer from"):
        shoal.Client(url, timeout=0.05).generate("a")
    with pytest.raises(ClientError, match="no answer from"):
        asyncio.run(shoal.AsyncClient(url, timeout=0.05).generate("a"))


def test_only_commands_use_the_environments_proxy(server, monkeypatch):
    with run_server() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        assert FleetHttpClient(server.url, None, None, None).post("/a")["path"] == "/a"
        with http_request(f"{server.url}/a", None) as reply:
            assert json.load(reply)["path"] == f"{server.url}/a"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        with http_request(f"{server.url}/a", None) as reply:
            assert json.load(reply)["path"] == "/a"


def test_a_command_reads_lines_as_they_arrive(server):
    with http_request(f"{server.url}/stream", None) as reply:
        assert reply.readline() == b"first\n"
        server.first_line_read.set()
        assert list(reply) == [b"second\n"]


def test_a_command_posts_an_empty_body_and_reports_a_refusal(server):
    with http_request(server.url, None, {}) as reply:
        assert json.load(reply)["method"] == "POST"
    with pytest.raises(StartupError, match="answered 413: it is too large"), http_request(f"{server.url}/refuse", None):
        pass
