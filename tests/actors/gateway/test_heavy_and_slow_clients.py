"""A real gateway with little memory and little patience, and clients that are heavy, slow or silent."""

import base64
import contextlib
import io
import json
import re
import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from PIL import Image

from shoal.configs.settings import Settings
from tests.support.models.images import VISION_SHAPES
from tests.support.services.gateways import gateway_processes
from tests.support.services.server import serving, wait_for

TIMEOUT = 2
SMALL = {"prompt": [1, 2, 3], "max_tokens": 1}
SCORED = {"prompt": list(range(150)), "n": 16, "max_tokens": 1, "prompt_logprobs": 20, "seed": 1}


@pytest.fixture(scope="module")
def gateway(tiny_folder):
    with serving(tiny_folder, "--client-timeout", TIMEOUT, "--gateway-memory-bytes", "64MiB") as server:
        yield server
        assert "Traceback" not in server.log.read_text()


def head(length):
    return b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n" % length


def whole(fields):
    body = json.dumps(fields).encode()
    return head(len(body)) + body


def connect(gateway, data=b""):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    client.settimeout(100)
    client.connect((gateway.host, gateway.port))
    client.sendall(data)
    return client


def is_closed(client):
    poll = select.poll()
    poll.register(client, select.POLLRDHUP)
    return bool(poll.poll(0))


def test_a_client_that_sends_nothing_half_or_a_trickle_is_dropped_and_an_idle_one_is_not(gateway):
    with contextlib.ExitStack() as stack:
        idle = stack.enter_context(connect(gateway, b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n"))
        starts = [b"", head(9)[:30], head(9) + b'{"a', whole(SMALL) + head(9)[:30]]
        silent = [stack.enter_context(connect(gateway, start)) for start in starts]
        trickling = [stack.enter_context(connect(gateway, start)) for start in (head(9)[:-2] + b"x: ", head(1 << 20))]

        def all_dropped():
            for client in trickling:
                with contextlib.suppress(OSError):
                    client.send(b" ")
            return all(map(is_closed, silent + trickling))

        wait_for(all_dropped, 10 * TIMEOUT)
        assert not is_closed(idle)


def test_a_client_that_waits_for_its_answer_is_not_silent(gateway):
    assert gateway.call("/pause_generation", {"mode": "in_place"}).status == 200
    with contextlib.closing(gateway.send("/v1/completions", SMALL)) as waiting:
        time.sleep(1.5 * TIMEOUT)
        assert gateway.call("/continue_generation", {}).status == 200
        assert waiting.getresponse().status == 200


def test_a_client_that_stops_reading_is_dropped(gateway):
    with connect(gateway, whole(SCORED | {"n": 256})) as client:
        client.recv(1)

        def was_dropped():
            with contextlib.suppress(OSError):
                client.send(b"\r\n")  # a closed socket answers with a reset, which does not wait behind its data
            return is_closed(client)

        wait_for(was_dropped, 20 * TIMEOUT)


def test_endless_headers_are_refused(gateway):
    with connect(gateway, head(9)[:-2]) as client, pytest.raises(ConnectionError):
        for _ in range(1024):
            client.sendall(b"x: " + b"y" * (1 << 16) + b"\r\n")


def test_a_large_body_waits_while_another_has_the_memory_and_small_calls_pass_both(gateway):
    padded = json.dumps(SMALL).encode() + b" " * (12 << 20)
    with ThreadPoolExecutor() as pool, connect(gateway, head(30 << 20) + b" " * (16 << 20)) as slow:
        second = pool.submit(gateway.call, "/v1/completions", padded)
        small = pool.submit(lambda: [gateway.call("/v1/completions", SMALL).status, gateway.call("/health").status])
        until = time.monotonic() + 1.5 * TIMEOUT  # which shows too that a body that is kept waiting is not silent
        while time.monotonic() < until or not small.done():
            slow.sendall(b" " * (1 << 14))
            time.sleep(0.1)
        assert small.result() == [200, 200]
        assert not second.done()
        slow.close()
        assert second.result().status == 200


def test_calls_that_each_need_more_than_all_the_memory_are_served_in_turn(gateway):
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda _: gateway.call("/tokenize", {"prompt": "a" * 300_000}), range(4)))
    assert [reply.json["tokens"].count(ord("a")) for reply in replies] == [300_000] * 4


@pytest.mark.parametrize("stream", [False, True])
def test_a_large_reply_comes_in_pieces_and_is_whole(gateway, stream):
    with connect(gateway, whole(SCORED | {"stream": stream})) as client, client.makefile("rb") as file:
        assert b"transfer-encoding: chunked\r\n" in list(iter(file.readline, b"\r\n"))
        chunks = []
        while size := int(file.readline(), 16):
            chunks.append(file.read(size + 2)[:-2])
    assert max(map(len, chunks)) < sum(map(len, chunks)) / 6
    data = b"".join(chunks)
    events = [event.removeprefix(b"data: ") for event in data.split(b"\n\n")[:-2]] if stream else [data]
    choices = [choice for event in events for choice in json.loads(event)["choices"]]
    assert [choice["index"] for choice in choices] == list(range(16))
    short = gateway.call("/v1/completions", SCORED | {"n": 1, "prompt": SCORED["prompt"][:10]}).json["choices"][0]
    for choice in choices:
        assert len(choice["prompt_logprobs"]) == 150
        assert choice["prompt_logprobs"][:10] == short["prompt_logprobs"]


def test_a_timeout_ends_a_call_that_is_still_being_prepared(gateway):
    """Its last prompt is bad, so a preparation that ran to its end would give 400."""
    body = {"prompt": [[5] * 200] * 2047 + [[10**6]], "echo": True, "timeout": 0.02}
    reply = gateway.call("/v1/completions", body)
    assert (reply.status, reply.json["error"]["code"]) == (504, "deadline_exceeded")


def test_a_timeout_counts_from_the_arrival(gateway):
    request = whole(SMALL | {"timeout": 0.5})
    with connect(gateway, request[:-1]) as client:
        gateway.call("/health")
        time.sleep(1)
        client.sendall(request[-1:])
        assert client.recv(12) == b"HTTP/1.1 504"


def test_a_burst_that_arrives_and_leaves_at_once_leaves_nothing_behind(gateway):
    request = whole({"prompt": [1], "ignore_eos": True, "max_tokens": 10**6, "stream": True})
    with contextlib.ExitStack() as stack:
        first, *_ = [stack.enter_context(connect(gateway, request)) for _ in range(400)]
        assert first.recv(12) == b"HTTP/1.1 200"
    gateway.wait_until_idle()
    assert gateway.call("/v1/completions", SMALL).status == 200


@pytest.mark.long
def test_huge_pictures_in_small_files_do_not_take_the_gateway_past_its_budget(seeded):
    file = io.BytesIO()
    Image.new("RGBA", (7000, 7000), (10, 20, 30, 40)).save(file, "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    ask = {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}
    with serving(seeded(next(iter(VISION_SHAPES)))[0]) as server, ThreadPoolExecutor(8) as pool:
        (process,) = gateway_processes(server.process)
        idle = process.memory_info().rss
        replies = list(pool.map(lambda _: server.call("/tokenize", ask), range(8)))
        peak_kib = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]
    assert [reply.status for reply in replies] == [200] * 8
    assert (int(peak_kib) << 10) - idle < Settings.gateway_memory_bytes
