"""Runs the tools that monitor a fleet, each on loopback: a trace collector, Prometheus and a browser."""

import contextlib
import http.server
import json
import os
import shutil
import threading
import urllib.error
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
import yaml
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from tests.support.services.kv_stores import DaemonProcess, free_port

MONITORING = Path(__file__).parents[3] / "ops/monitoring"


def require_program(name):
    return shutil.which(name) or pytest.skip(f"it needs {name}")


class TraceCollector(otlp_grpc.TraceServiceServicer):
    """An OTLP collector that keeps the spans in memory."""

    def __init__(self):
        self.spans = []
        self.url = None

    def Export(self, request, context=None):
        self.spans += [
            span for resource in request.resource_spans for scope in resource.scope_spans for span in scope.spans
        ]
        return otlp.ExportTraceServiceResponse()

    def trace(self, trace_id):
        """Returns one trace's spans, oldest first."""
        spans = [span for span in self.spans if span.trace_id.hex() == trace_id]
        return sorted(spans, key=lambda span: span.start_time_unix_nano)


def span_attributes(span):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in span.attributes}


@contextlib.contextmanager
def collecting_traces(scheme="http"):
    collector = TraceCollector()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            collector.Export(
                otlp.ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            )
            self.send_response_only(200)
            self.end_headers()

    with contextlib.ExitStack() as stack:
        if scheme == "grpc":
            server = grpc.server(ThreadPoolExecutor(1))
            otlp_grpc.add_TraceServiceServicer_to_server(collector, server)
            collector.url = f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
            server.start()
            stack.callback(server.stop, 0)
        else:
            server = stack.enter_context(http.server.HTTPServer(("127.0.0.1", 0), Handler))
            collector.url = f"http://127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, daemon=True).start()
            stack.callback(server.shutdown)
        yield collector


@contextlib.contextmanager
def prometheus(folder, target, admin_key):
    """Runs Prometheus with the project's config and rules, at short intervals. Yields a function that calls its API."""
    config = yaml.safe_load((MONITORING / "prometheus.yaml").read_text())
    config |= {"global": {"scrape_interval": "2s", "evaluation_interval": "1s"}}
    config["rule_files"] = [str(MONITORING / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"][0]["targets"] = [target]
    (folder / "admin-key").write_text(admin_key)
    config["scrape_configs"][0]["authorization"] = {"credentials_file": str(folder / "admin-key")}
    (folder / "prometheus.yaml").write_text(json.dumps(config))
    flags = [f"--config.file={folder}/prometheus.yaml", f"--storage.tsdb.path={folder}/data"]

    port = free_port()

    def call_api(path, **query):
        try:
            with urllib.request.urlopen(
                f"http://127.0.0.1:{port}/api/v1/{path}?{urllib.parse.urlencode(query)}"
            ) as reply:
                return json.load(reply)["data"]
        except urllib.error.HTTPError as error:
            assert error.code == 503, (query, error.read())  # it is still starting
            return {"result": []}

    with DaemonProcess(port, require_program("prometheus"), *flags, f"--web.listen-address=127.0.0.1:{port}"):
        yield call_api


@contextlib.contextmanager
def browser():
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = require_program("chromium")
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-background-networking", "disable-sync"]
    flags += ["disable-component-update", "disable-dev-shm-usage", "window-size=1280,1000"]
    flags += ["host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    if os.geteuid() == 0:
        flags.append("no-sandbox")
    for flag in flags:
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
    with webdriver.Chrome(options, webdriver.ChromeService(require_program("chromedriver"))) as driver:
        yield driver
