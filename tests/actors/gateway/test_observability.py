"""A fleet of two replicas as its operator sees it: the page, Prometheus, traces, the log and profiles."""

import contextlib
import json
import math
import os
import random
import secrets
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.support.models.adapters import make_peft_model
from tests.support.services.monitoring import (
    MONITORING,
    browser,
    collecting_traces,
    prometheus,
    require_program,
    span_attributes,
)
from tests.support.services.server import HttpTestClient, serving, wait_for

pytestmark = pytest.mark.long

HOSTILE = '<img src=x onerror="window.hit=1">\\"}</script>'
SECRET = "swordfish"


@pytest.fixture(scope="module")
def watched(seeded, tmp_path_factory):
    folder = tmp_path_factory.mktemp("watched")
    (model, oracle) = seeded("granitemoe")
    make_peft_model(oracle, folder / "adapter")
    flags = ["--served-model-name", "tiny", "--replicas", 2, "--kv-cache-memory-bytes", "32MiB", "--allow-path", folder]
    flags += ["--kv-store", "memory://?size=32MiB", "--speculative", "ngram", "--speculative-length", "fixed"]
    flags += ["--admin-key", "admin", "--tenants", '[{"name": "team", "key": "user"}]']
    with (
        collecting_traces() as collector,
        serving(model, *flags, "--otlp-traces-endpoint", collector.url, "--request-log", "-", key="admin") as server,
    ):
        adapter = {"lora_name": HOSTILE, "lora_path": str(folder / "adapter")}
        assert server.call("/v1/load_lora_adapter", adapter).status == 200
        yield SimpleNamespace(
            server=server, user=HttpTestClient(server.port, "user"), collector=collector, folder=folder
        )


@contextlib.contextmanager
def traffic(user):
    done = threading.Event()

    def ask(chance):
        while not done.wait(0.1):
            body = {"prompt": [chance.randrange(4)] * 40 + chance.choices(range(9), k=40), "max_tokens": 20}
            assert user.call("/v1/completions", body | {"model": chance.choice(["tiny", HOSTILE])}).status == 200

    with ThreadPoolExecutor() as pool:
        asking = [pool.submit(ask, random.Random(seed)) for seed in range(2)]
        try:
            yield
        finally:
            done.set()
        for future in asking:
            future.result()


def logged(server, request_id):
    def find():
        entries = (json.loads(line) for line in server.log.read_text().splitlines() if line.startswith("{"))
        return next((entry for entry in entries if entry["request_id"] == request_id), None)

    return wait_for(find, 30)


def test_the_page_asks_for_the_key_shows_the_fleet_and_keeps_a_hostile_name_as_text(watched):
    server = watched.server
    assert [HttpTestClient(server.port, key).call("/admin/ui").status for key in (None, "user", "admin")] == [
        401,
        401,
        200,
    ]
    with browser() as page, traffic(watched.user):

        def texts(selector):
            return page.execute_script(
                "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector
            )

        page.get(f"http://127.0.0.1:{server.port}/admin/ui")
        for notice, key in (("This fleet needs its admin key", "user"), ("That key was refused", "admin")):
            wait_for(lambda: texts("#link") == [notice])  # noqa: B023
            assert not texts("section")
            page.find_element("id", "key").send_keys(key + "\n")
        wait_for(lambda: len(figures := texts(".tile b")) == 6 and "–" not in figures and figures[0] != "0")  # noqa: RUF001
        wait_for(lambda: HOSTILE in texts("td .chip"))
        assert texts(".adapters .chip") == [HOSTILE] and texts("h2") == ["tiny", "Recent decisions"]
        assert {replica["id"] for replica in server.replicas()} <= set(texts("td"))
        assert texts("tr.node")[0].startswith("Node 127.0.0.1") and "weights default" in texts(".title .chip")
        assert {"memory", "up"} <= set(texts(".tiers td"))
        heat = "const c = document.querySelector('.heat'); return [c.width, c.height, "
        heat += "new Set(new Uint32Array(c.getContext('2d').getImageData(0, 0, c.width, c.height).data.buffer)).size]"
        experts, layers, colours = page.execute_script(heat)
        assert (experts, layers) == (10, 3) and colours > 5

        assert server.call("/update_weight_version", {"new_version": HOSTILE}).status == 200
        for size in (3, 2):
            server.call("/admin/scale", {"replicas": size})
        wait_for(lambda: any("scaling to 2, as it was asked to" in line for line in texts(".decisions li")))
        wait_for(lambda: f"weights {HOSTILE}" in texts(".title .chip"))
        assert not texts("img, main script") and page.execute_script("return window.hit") is None
        fetched = page.execute_script("return performance.getEntriesByType('resource').map(e => e.name)")
        assert {url.partition(str(server.port))[2] for url in fetched} == {"/admin/status", "/metrics"}
        assert not [entry for entry in page.get_log("browser") if "401" not in entry["message"]]
    wait_for(lambda: [replica["state"] for replica in server.replicas()] == ["ready"] * 2)


def test_prometheus_has_data_for_every_panel_and_every_rule(watched, tmp_path):
    dashboard = json.loads((MONITORING / "dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", ())]
    queries = [query.replace("$model", "tiny").replace("$__rate_interval", "1m") for query in queries]
    with prometheus(tmp_path, f"127.0.0.1:{watched.server.port}", "admin") as ask, traffic(watched.user):

        def values(query):
            return [float(series["value"][1]) for series in ask("query", query=query)["result"]]

        with contextlib.suppress(AssertionError):
            wait_for(lambda: all(any(map(math.isfinite, values(query))) for query in queries), 90)
        assert len(queries) > 20 and [query for query in queries if not any(map(math.isfinite, values(query)))] == []
        assert values('shoal_replicas{state="ready"}') == values("shoal_replicas_desired") == [2]
        rules = wait_for(lambda: [r for g in ask("rules")["groups"] for r in g["rules"] if r["health"] != "unknown"])
        assert all(rule["health"] == "ok" for rule in rules)
        names = set(ask("label/__name__/values"))
        for rule in rules:
            words = rule["query"].translate(str.maketrans("(){}[]", " " * 6)).split()
            assert {word for word in words if word.startswith(("shoal_", "vllm:"))} <= names
    page = watched.server.call("/metrics").data
    linted = subprocess.run([require_program("promtool"), "check", "metrics"], input=page, capture_output=True)
    assert linted.returncode in (0, 3), linted.stderr  # 3 is advice on style, such as on vLLM's colons


def test_the_log_has_every_call_under_its_id_and_no_text(watched):
    server = watched.server
    user = watched.user
    ask = {"model": HOSTILE, "messages": [{"role": "user", "content": SECRET}], "max_tokens": 5, "ignore_eos": True}
    reply = user.call("/v1/chat/completions", ask, {"X-Request-Id": 'mine"1'})
    entry = logged(server, reply.headers["x-request-id"])
    assert (entry["request_id"], entry["response_id"]) == ('mine"1', reply.json["id"])
    assert (entry["status"], entry["tenant"], entry["model"], entry["finish_reasons"]) == (
        200,
        "team",
        "tiny",
        ["length"],
    )
    assert (entry["prompt_tokens"], entry["completion_tokens"]) == (reply.json["usage"]["prompt_tokens"], 5)
    assert entry["adapter_ids"] == [user.call("/v1/models").json["data"][1]["adapter_id"]]

    for endpoint, body, status in (
        (user, ask | {"model": SECRET}, 404),
        (HttpTestClient(server.port, SECRET), ask, 401),
    ):
        refusal = endpoint.call("/v1/chat/completions", body, {"X-Request-Id": f"{SECRET} is no id"})
        assert refusal.status == logged(server, refusal.headers["x-request-id"])["status"] == status
    late = user.call("/v1/completions", {"model": "tiny", "prompt": SECRET, "n": 64, "max_tokens": 900} | LATE)
    assert logged(server, late.headers["x-request-id"])["error_code"] == "deadline_exceeded"
    with contextlib.closing(user.send("/v1/chat/completions", ask | ENDLESS, {"X-Request-Id": "left"})) as connection:
        connection.getresponse().readline()
    assert logged(server, "left")["status"] == 499
    wait_for(lambda: watched.collector.trace(logged(server, "left")["trace_id"]))
    assert SECRET not in server.log.read_text() + str(watched.collector.spans)


LATE = {"stream": True, "ignore_eos": True, "timeout": 0.5}
ENDLESS = {"stream": True, "n": 16, "max_tokens": 900}


def test_a_profile_has_each_replicas_steps_and_disturbs_no_call(watched):
    server = watched.server
    folder = watched.folder / "profiles"
    assert watched.user.call("/start_profile", {}).status == 401
    assert "no profile" in server.call("/stop_profile", {}).error
    assert "--allow-path" in server.call("/start_profile", {"output_dir": "/elsewhere"}).error
    assert "no such replica" in server.call("/start_profile", {"replica": "none"}).error
    with traffic(watched.user):
        for body, count in (
            ({"output_dir": str(folder)}, 2),
            ({"replica": server.replicas()[0]["id"], "with_stack": True}, 1),
        ):
            started = server.call("/start_profile", body | {"num_steps": 5}).json["replicas"]
            assert "already" in server.call("/start_profile", b"").error
            before = {replica["id"]: replica["work"]["steps"] for replica in server.replicas()}
            wait_for(lambda: all(r["work"]["steps"] > before[r["id"]] + 50 for r in server.replicas()))  # noqa: B023
            files = server.call("/stop_profile", b"").json["files"]
            assert len(started) == count and [file["replica"] for file in files] == started
            for file in files:
                with open(file["path"]) as trace:
                    names = [event["name"] for event in json.load(trace)["traceEvents"]]
                assert {"step", "schedule", "forward", "sample", "accept"} <= set(names) and names.count("step") < 50
                assert any("scheduler.py" in name for name in names) == ("with_stack" in body)
    assert len(list(folder.iterdir())) == 2


def test_one_trace_spans_a_failover(watched):
    server = watched.server
    trace_id = secrets.token_hex(16)
    parent = secrets.token_hex(8)
    server.wait_until_quiet()
    ask = {"model": "tiny", "prompt": "a", "ignore_eos": True} | ENDLESS
    headers = {"traceparent": f"00-{trace_id}-{parent}-01", "X-Request-Id": "traced"}
    with contextlib.closing(watched.user.send("/v1/completions", ask, headers)) as connection:
        (reply := connection.getresponse()).readline()
        victim = wait_for(lambda: next((replica for replica in server.replicas() if replica["running"]), None))
        os.kill(victim["pids"][0], signal.SIGKILL)
        assert reply.read().endswith(b"[DONE]\n\n")
    wait_for(lambda: any(span.parent_span_id.hex() == parent for span in watched.collector.trace(trace_id)))
    root, *spans = watched.collector.trace(trace_id)
    assert (root.name, root.parent_span_id.hex(), root.status.code) == ("POST /v1/completions", parent, 0)
    assert span_attributes(root)["gen_ai.usage.output_tokens"] == 16 * 900
    lost, resumed = attempts = [span for span in spans if span.name == "replica"]
    assert span_attributes(lost)["shoal.replica"] == victim["id"] != span_attributes(resumed)["shoal.replica"]
    assert [(span_attributes(attempt)["shoal.outcome"], attempt.status.code) for attempt in attempts] == [
        ("lost", 2),
        ("finished", 0),
    ]
    assert sum(span_attributes(attempt)["shoal.tokens"] for attempt in attempts) == 16 * 900
    assert root.start_time_unix_nano < lost.end_time_unix_nano <= resumed.start_time_unix_nano
    for attempt in attempts:
        within = [span for span in spans if span.parent_span_id == attempt.span_id]
        assert [span.name for span in within] == ["engine.queue", "engine.prefill", "engine.decode"]
        assert attempt.parent_span_id == root.span_id and within[-1].end_time_unix_nano <= root.end_time_unix_nano
    entry = logged(server, "traced")
    assert entry["trace_id"] == trace_id and [attempt["outcome"] for attempt in entry["replicas"]] == [
        "lost",
        "finished",
    ]
