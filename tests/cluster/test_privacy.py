"""What a fleet writes is its owner's alone, it shows no password, and it says when its port is open."""

import base64
import contextlib
import http.server
import os
import re
import socket
import stat
import threading
from pathlib import Path

import pytest

from shoal.actors.gateway.telemetry.context import track_request
from shoal.actors.gateway.telemetry.tracing import RequestTracer
from shoal.configs.credentials import redact_credentials
from shoal.configs.settings import build_settings
from shoal.ops.cli.main import main
from tests.support.services.server import serving, wait_for

SECRET = "hunter2"


def open_to_others(folder):
    found = []
    for path in [folder, *folder.rglob("*")]:
        with contextlib.suppress(FileNotFoundError):
            found += [str(path)] if not path.is_symlink() and path.stat().st_mode & 0o077 else []
    return found


def has_acls(folder):
    return "system.posix_acl_default" in os.listxattr(folder)


def test_a_fleet_under_no_umask_keeps_its_files_and_passwords_to_itself(tiny_folder, tmp_path):
    (own := tmp_path / "own").mkdir(0o700)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"user:{SECRET}@127.0.0.1:{unused.getsockname()[1]}"
        flags = ["--kv-store", f"file://{own}/kv/pages", "--kv-store", f"redis://{address}", "--allow-path", own]
        flags += ["--request-log", own / "requests", "--otlp-traces-endpoint", f"http://{address}"]
        with serving(tiny_folder, *flags, umask=0) as server:
            assert server.call("/start_profile", {"output_dir": str(own / "profiles")}).status == 200
            assert server.call("/v1/completions", {"prompt": list(range(5, 60)), "max_tokens": 2}).status == 200
            assert server.call("/stop_profile", {}).status == 200
            wait_for(
                lambda: len(list(own.glob("kv/pages/*/*"))) > 1 and "redis store is down" in server.log.read_text()
            )
            assert list(own.glob("profiles/*.json")) and not open_to_others(own)

            logs = Path(re.search("logs are in (.*)", server.log.read_text())[1])
            home = next(folder for folder in logs.parents if folder.name.startswith("shoal-"))
            assert stat.S_IMODE(home.stat().st_mode) == 0o700
            assert not has_acls(home) or not [path for path in open_to_others(home) if not Path(path).is_dir()]

            shown = [server.call(path).data for path in ("/admin/status", "/metrics", "/server_info")]
            shown += [file.read_bytes() for file in (server.log, *logs.rglob("*")) if file.is_file()]
            assert not [text for text in shown if SECRET.encode() in text]
            assert "anyone" not in server.log.read_text()


@pytest.mark.parametrize(
    "flags",
    [
        ["--kv-store", f"redis://host?password={SECRET}"],
        ["--kv-store", f"redis://:{SECRET}"],
        ["--kv-store", f"redis:/:{SECRET}@host"],
        ["--kv-store", f"user:{SECRET}@host"],
        ["--kv-store", f"redis://:a'b {SECRET}/@host"],
        ["--kv-stroe", f"redis://:{SECRET}@host"],
        ["--otlp-traces-endpoint", f"htp://user:{SECRET}@host"],
        ["--apikey", SECRET],
        [f"--apikey={SECRET}"],
        ["--tenants", f'[{{"name": "a", "key": "{SECRET}"}},]'],
        f"api-key: *{SECRET}",
        f"api-key: !{SECRET}",
        f"api-key: !!int {SECRET}",
        f"api-key {SECRET}: 1",
        f"kv-store: [[redis://u:{SECRET}@host]]",
    ],
    ids=str,
)
def test_a_mistake_does_not_show_a_secret(flags, tmp_path, capsys):
    if isinstance(flags, str):
        (tmp_path / "fleet.yaml").write_text(flags)
        flags = ["--config", str(tmp_path / "fleet.yaml")]
    with contextlib.suppress(SystemExit):
        main(["serve", "model", *flags])
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("shoal: error: ") and SECRET not in line


def test_a_password_with_a_quote_in_it_is_redacted():
    assert redact_credentials("no answer from 'redis://u:pa'ss@host'") == "no answer from 'redis://***@host'"


def test_the_repr_of_settings_has_no_secret():
    url = f"u:{SECRET}@host:1"
    values = {"api-key": f"{SECRET}a", "admin-key": f"{SECRET}b", "tenants": [{"name": "t", "key": SECRET}]}
    values |= {"model": "m", "kv-store": f"redis://{url}", "otlp-traces-endpoint": f"http://{url}"}
    shown = repr(build_settings(values, {}))
    assert SECRET not in shown and "redis://***@host:1" in shown


def test_a_collectors_password_is_sent_but_not_logged(caplog):
    seen = []

    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            seen.append(self.headers["Authorization"])
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_error(403)

    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as collector:
        threading.Thread(target=collector.handle_request, daemon=True).start()
        tracing = RequestTracer(f"http://user:{SECRET}%2F@127.0.0.1:{collector.server_port}")
        with caplog.at_level("DEBUG"):
            with track_request([tracing], "GET /a", {}):
                pass
            tracing.close()
    assert seen == [f"Basic {base64.b64encode(f'user:{SECRET}/'.encode()).decode()}"]
    assert "403" in caplog.text and SECRET not in caplog.text


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, []),
        ({"host": "localhost"}, []),
        ({"host": "0.0.0.0", "api-key": "k"}, []),
        ({"host": "0.0.0.0"}, ["of 0.0.0.0 can call the models, since"]),
        ({"host": "0.0.0.0", "admin-key": "k", "trust-network": True}, ["can call the models, since"]),
        ({"host": "0.0.0.0", "trust-network": True}, ["control the fleet"]),
        ({"grpc-port": 50999, "trust-network": True, "ray-address": "auto"}, ["gRPC port 50999"]),
    ],
    ids=str,
)
def test_a_port_that_needs_no_key_is_said_to_be_open(tiny_folder, values, expected):
    from shoal.cluster.preflight import preflight

    said = []
    with preflight(build_settings({"model": str(tiny_folder), "port": 0} | values, {}), said.append):
        warnings = [line for line in said if line.startswith("warning: anyone who can reach")]
    assert len(warnings) == len(expected) and all(part in line for part, line in zip(expected, warnings, strict=True))


@pytest.mark.parametrize("keys", [{}, {"api-key": "k"}], ids=str)
def test_so_is_serves_proxy(keys, caplog):
    from shoal import build_app

    build_app({"model": "m"} | keys)
    assert ("anyone who can reach Serve's proxy" in caplog.text) == (not keys)
