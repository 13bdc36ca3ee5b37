"""Runs a real S3 server, SeaweedFS, on loopback. Every client gets its endpoint and credentials explicitly."""

import contextlib
import json
import secrets
import shutil
import socket
import socketserver
import threading

import pytest
from obstore.exceptions import BaseError
from obstore.store import S3Store

from tests.support.services.kv_stores import DaemonProcess, free_port
from tests.support.services.server import wait_for

BUCKET = "models"
ACCESS_KEY = "shoal-test"


class CountingProxy(socketserver.ThreadingTCPServer):
    """Passes connections on to a port of this machine, and counts the bytes that come back."""

    daemon_threads = True

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), None)
        self.target_port = target_port
        self.bytes_sent = 0
        self._lock = threading.Lock()

    def finish_request(self, client, _):
        with socket.create_connection(("127.0.0.1", self.target_port)) as server:
            threading.Thread(target=self._pump, args=(client, server, False), daemon=True).start()
            self._pump(server, client, True)

    def _pump(self, source, sink, counted):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 20):
                with self._lock:
                    self.bytes_sent += counted * len(data)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)


class S3Server:
    """A server with one bucket. The product reaches it through `proxy`, with the variables of `environment`."""

    def __init__(self, port, proxy, secret):
        self.proxy = proxy
        self.secret = secret
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{proxy.server_address[1]}",
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": secret,
            "AWS_REGION": "us-east-1",
        }
        self.client = S3Store(
            BUCKET,
            endpoint=f"http://127.0.0.1:{port}",
            access_key_id=ACCESS_KEY,
            secret_access_key=secret,
            region="us-east-1",
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )

    def upload(self, folder):
        """Copies a folder to a new place, and returns its URL."""
        prefix = secrets.token_hex(4)
        for path in folder.rglob("*"):
            if path.is_file():
                self.client.put(f"{prefix}/{path.relative_to(folder).as_posix()}", path)
        return f"s3://{BUCKET}/{prefix}"

    def takes_writes(self):
        with contextlib.suppress(BaseError, OSError):
            return self.client.put("ready", bytes(1 << 16))


@contextlib.contextmanager
def running_s3(folder):
    """Yields an `S3Server` that keeps its data in `folder`."""
    program = shutil.which("weed")
    if not program:
        pytest.skip("it needs SeaweedFS's weed")
    secret = secrets.token_hex(16)
    credentials = [{"accessKey": ACCESS_KEY, "secretKey": secret}]
    identity = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = set()
    while len(ports) < 8:
        ports.add(free_port())
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    options = dict(zip(names, ports, strict=True)) | {
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "dir": folder,
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 256,
        "master.raftHashicorp": "true",  # which elects its one member at once
        "master.electionTimeout": "500ms",
        "master.heartbeatInterval": "100ms",
        "volume.max": 32,
        "volume.minFreeSpace": "100MiB",
        "filer.localSocket": folder / "filer.sock",
        "s3": "true",
        "s3.config": folder / "s3.json",
        "s3.localSocket": folder / "s3.sock",
        "s3.port.iceberg": 0,
    }
    port = options["s3.port"]
    flags = [f"-{name}={value}" for name, value in options.items()]
    with DaemonProcess(port, program, "server", *flags), CountingProxy(port) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            server = S3Server(port, proxy, secret)
            wait_for(server.takes_writes, 60)  # the first write makes the bucket
            yield server
        finally:
            proxy.shutdown()
