"""The HTTP server by which a trainer sends buckets straight to a node, rather than through a gateway.

Each open update has a key of its own, which only the trainer that began it is told. `GET /` returns the update's
`nonce`, by which the trainer knows that it has reached the right machine. `POST /` stores a bucket and returns its
`name`. The bucket joins the update when the trainer gives that name to /update_weights_from_node.
"""

import hmac
import json
import secrets
import socket
import socketserver
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any, NamedTuple

from shoal.actors.storage.files import create_file
from shoal.api.errors import ApiError, quote_for_error, to_api_error
from shoal.configs import private_files
from shoal.configs.errors import RefusedError, make_fleet_error

_CHUNK_BYTES = 1 << 20  # small enough to stay in the processor's cache between the socket and the file
_STALL_SECONDS = 60  # how long a sender may stall


class UploadEndpoint(NamedTuple):
    """What a trainer needs in order to send one update's buckets to one node."""

    url: str
    key: str
    nonce: str


@dataclass
class _Grant:
    """One update's permission to upload."""

    endpoint: UploadEndpoint
    new_path: Callable[[], Path]
    remaining_bytes: int
    num_untaken: int = 0  # the buckets that were begun and have not been taken, whether they arrived or not
    received: dict[str, Path] = field(default_factory=dict)  # the buckets that have not been taken, by name


class UploadServer(socketserver.ThreadingTCPServer):
    """Writes the buckets of the open updates to files, with a thread for each connection."""

    daemon_threads = True
    request_queue_size = socket.SOMAXCONN  # every process of a trainer connects at once

    def __init__(self, host: str) -> None:
        is_ipv6 = ":" in host
        self.address_family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
        super().__init__((host, 0), _UploadHandler)
        self._url = f"http://{f'[{host}]' if is_ipv6 else host}:{self.server_address[1]}"
        self._grants: dict[str, _Grant] = {}  # by the update's stamp
        self._lock = threading.Lock()
        threading.Thread(target=self.serve_forever, name="shoal-uploads", daemon=True).start()

    def close(self) -> None:
        """Stops listening."""
        self.shutdown()
        self.server_close()

    def grant(self, stamp: str, new_path: Callable[[], Path], budget_bytes: int) -> UploadEndpoint:
        """Accepts up to `budget_bytes` for an update, and writes each bucket to a path from `new_path`."""
        endpoint = UploadEndpoint(self._url, secrets.token_hex(32), secrets.token_hex(16))
        self._grants[stamp] = _Grant(endpoint, new_path, budget_bytes)
        return endpoint

    def revoke(self, stamp: str) -> None:
        """Accepts nothing more for an update."""
        self._grants.pop(stamp, None)

    def take(self, stamp: str, name: str) -> Path:
        """Returns the file of a bucket that has arrived whole. Each can be taken once."""
        grant = self._grants.get(stamp)
        if not (grant and name in grant.received):
            raise RefusedError(f"the node has received no bucket {quote_for_error(name)}")
        with self._lock:
            grant.num_untaken -= 1
        return grant.received.pop(name)

    def check_all_taken(self, stamp: str) -> None:
        """Raises RefusedError if a bucket was sent that has not joined its update, which would then be incomplete."""
        if stamp in self._grants and self._grants[stamp].num_untaken:
            raise RefusedError("a bucket that was sent to a node failed, or was not given to /update_weights_from_node")

    def authorize(self, authorization: str) -> _Grant:
        """Returns the grant whose key is in that header. Raises ApiError if there is none."""
        for grant in list(self._grants.values()):
            if hmac.compare_digest(authorization.encode(), f"Bearer {grant.endpoint.key}".encode()):
                return grant
        raise ApiError("no such update is open on this node: it has ended, or another has taken its place")

    def spend(self, grant: _Grant, size_bytes: int) -> None:
        """Counts a bucket against its update's budget. Raises ApiError if that is used up."""
        with self._lock:
            grant.num_untaken += 1
            if size_bytes > grant.remaining_bytes:
                raise ApiError("the update is over its budget")
            grant.remaining_bytes -= size_bytes

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Ignores a connection that has failed. Its sender gets the error."""


class _UploadHandler(BaseHTTPRequestHandler):
    server: UploadServer
    timeout = _STALL_SECONDS

    def do_GET(self) -> None:
        self._answer(lambda grant: {"nonce": grant.endpoint.nonce})

    def do_POST(self) -> None:
        self._answer(self._store_bucket)

    def log_message(self, *_: Any) -> None:
        """Logs nothing. The controller reports what becomes of an update."""

    def _answer(self, handle: Callable[[_Grant], dict[str, str]]) -> None:
        body: object
        try:
            body = handle(self.server.authorize(self.headers.get("Authorization", "")))
            self.send_response(HTTPStatus.OK)
        except ApiError as error:
            body = error.body()
            self.send_response(error.status)
        data = json.dumps(body).encode()
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def _store_bucket(self, grant: _Grant) -> dict[str, str]:
        length = self.headers.get("Content-Length", "")
        if not length.isdecimal():
            raise ApiError("a bucket needs a Content-Length")
        size_bytes = int(length)
        self.server.spend(grant, size_bytes)
        path = grant.new_path()
        chunk = memoryview(bytearray(_CHUNK_BYTES))
        try:
            with create_file(path, size_bytes) as file:
                while missing := size_bytes - file.tell():
                    count = self.rfile.readinto(chunk[:missing])
                    if not count:
                        raise ConnectionError("it was cut short")
                    file.write(chunk[:count])
        except OSError as error:
            private_files.remove_quietly(path)
            raise to_api_error(make_fleet_error(f"the body could not be stored: {error}", error)) from None
        grant.received[path.name] = path
        return {"name": path.name}
