"""A stand-in for the Hugging Face hub on loopback, which serves one folder as one repository."""

import contextlib
import hashlib
import json
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

from huggingface_hub import constants, file_download

REPOSITORY = "some/model"


class HubServer(ThreadingHTTPServer):
    """Like the hub, it redirects a weight file to a signed address, and with a `token` it is gated."""

    daemon_threads = True

    def __init__(self, folder, token=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        self.files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        self.commit = hashlib.sha1(b"".join(self.files.values())).hexdigest()
        self.token = token
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.bytes_sent = Counter()  # by file
        self.signature = "first"  # a signed address works until this changes
        self.failures_left = 0  # of the next reads of weights, this many are cut short
        self.takes_ranges = True

    @property
    def weight_bytes_sent(self):
        return sum(count for name, count in self.bytes_sent.items() if _is_large(name))

    def environment(self, home):
        """Returns the variables that point a new process at this server, with `home` for its caches."""
        folders = {"HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub"), "HF_ASSETS_CACHE": str(home / "assets")}
        return folders | {"HF_ENDPOINT": self.url, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}


def _is_large(name):
    return name.endswith((".safetensors", ".bin", ".gguf"))


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub = self.server
        address = urlsplit(self.path)
        path = unquote(address.path)
        if re.fullmatch(rf"/api/models/{REPOSITORY}(/revision/\w+)?", path):
            self._reply(200, json.dumps({"id": REPOSITORY, "sha": hub.commit}).encode())
        elif path == f"/api/models/{REPOSITORY}/auth-check":
            is_refused = hub.token and self.headers["Authorization"] != f"Bearer {hub.token}"
            self._reply(401, headers={"X-Error-Code": "GatedRepo"}) if is_refused else self._reply(200)
        elif re.fullmatch(rf"/api/models/{REPOSITORY}/tree/(main|{hub.commit})", path):
            self._reply(200, json.dumps([self._describe(name) for name in hub.files]).encode())
        elif match := re.fullmatch(rf"/{REPOSITORY}/resolve/\w+/(.+)", path):
            self._resolve(match[1])
        elif path.startswith("/signed/") and address.query == hub.signature:
            self._send_file(path.removeprefix("/signed/"), {})
        else:
            self._reply(403 if path.startswith("/signed/") else 404)

    do_HEAD = do_GET

    def _describe(self, name):
        data = self.server.files[name]
        entry = {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
        if _is_large(name):
            entry["lfs"] = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 134}
        return entry

    def _resolve(self, name):
        hub = self.server
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self._reply(401, headers={"X-Error-Code": "GatedRepo"})
        elif name not in hub.files:
            self._reply(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": hub.commit})
        elif _is_large(name):
            large = self._describe(name)["lfs"]
            # Another name for the same server, so that clients take it for another host.
            location = f"http://localhost:{hub.server_port}/signed/{quote(name)}?{hub.signature}"
            linked = {"X-Linked-Etag": f'"{large["oid"]}"', "X-Linked-Size": large["size"]}
            self._reply(302, headers={"X-Repo-Commit": hub.commit, "Location": location} | linked)
        else:
            self._send_file(name, {"X-Repo-Commit": hub.commit, "ETag": f'"{self._describe(name)["oid"]}"'})

    def _send_file(self, name, headers):
        hub = self.server
        if _is_large(name) and self.headers["Authorization"]:
            self._reply(400)  # the token is for the hub alone
            return
        data = hub.files[name]
        status = 200
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        if span and hub.takes_ranges:
            start = int(span[1])
            stop = min(int(span[2] or len(data)) + 1, len(data))
            headers = headers | {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"}
            data = data[start:stop]
            status = 206
        length = len(data)
        if self.command == "GET":
            if _is_large(name) and hub.failures_left:
                hub.failures_left -= 1
                data = data[: length // 2]
            hub.bytes_sent[name] += len(data)
        self._reply(status, data, headers | {"Content-Length": length})

    def _reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for key, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body)


@contextlib.contextmanager
def running_hub(folder, home, monkeypatch, token=None):
    """Yields a `HubServer`, at which this process and its children are pointed, with empty caches under `home`."""
    with HubServer(folder, token) as hub, monkeypatch.context() as patch:
        for name, value in hub.environment(home).items():
            patch.setenv(name, value)
        patch.delenv("HF_TOKEN", raising=False)
        patch.setattr(constants, "ENDPOINT", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        for module in (constants, file_download):  # older releases read the second's copy
            patch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        patch.setattr(constants, "HF_HUB_CACHE", str(home / "hub"))
        patch.setattr(constants, "HF_ASSETS_CACHE", str(home / "assets"))
        patch.setattr(constants, "HF_TOKEN_PATH", str(home / "token"))
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
