"""Bad and excessive requests get a clear refusal, and the server goes on."""

import pytest

from tests.support.services.server import wait_for

HELLO = [{"role": "user", "content": "Hello"}]
TOOL = {"type": "function", "function": {"name": "f"}}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"n": 0}, "n: "),
        ({"n": 257}, "256"),
        ({"prompt": ["a"] * 9, "n": 256}, "the limit is 2048"),
        ({"model": "smol", "n": 13}, "queues at most 12"),
        ({"stop": ["a"] * 257}, "256"),
        ({"stop": "a" * 1025}, "1024"),
        ({"logprobs": 21}, "20"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"seed": 2**64}, "seed"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"min_tokens": 9, "max_tokens": 8}, "min_tokens"),
        ({"logit_bias": {"cat": 1}}, "logit_bias"),
        ({"prompt": [1.5]}, "prompt"),
        ({"prompt": [True]}, "prompt"),
        ({"prompt": None}, "prompt"),
        ({"prompt": "a" * 1_100_000}, "over the limit of 1048576"),
        ({"prompt": [[1] * 199] * 8, "n": 256, "prompt_logprobs": 20}, "4194304 prompt logprobs"),
        ({"user": "[" * 1_000_000}, "1000000 opening brackets"),
        ({"logit_bias": dict.fromkeys(range(16_385))}, "16384 keys"),
        ({"prompt": "\ud800"}, "not valid JSON"),
        ({"best_of": 3}, "best_of"),
        ({"suffix": "end"}, "suffix"),
        ({"temprature": 1}, "did you mean 'temperature'"),
        ({"model": None}, "smol, tiny"),
        ({"model": ["tiny"]}, "smol, tiny"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_completion(shared_server, fields, cause):
    reply = shared_server.call("/v1/completions", {"model": "tiny", "prompt": "a", "stream": True} | fields)
    assert reply.status == 400 and cause in reply.error


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{}] * 300_000}, "messages"),
        ({"messages": [{"role": "user"}]}, "needs content"),
        ({"messages": [{"role": "wizard", "content": "a"}]}, "role"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "'input_audio' is not supported"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "needs an object with a url"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": "data:"}]}]}, "no images"),
        ({"tools": [TOOL, TOOL]}, "two tools are named"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"response_format": {"type": "json_schema"}}, "needs a json_schema"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"chat_template": "{{ 1 }}"}, "'chat_template' is not supported"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_chat(shared_server, fields, cause):
    reply = shared_server.call("/v1/chat/completions", {"model": "tiny", "messages": HELLO} | fields)
    assert reply.status == 400 and cause in reply.error


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": []},
        {"tool_choice": "none"},
        {"seed": 2**64 - 1, "top_k": 2**62, "priority": -(2**63), "temperature": 1e-40},
    ],
    ids=str,
)
def test_odd_but_good_requests(server, fields):
    assert server.call("/v1/chat/completions", {"model": "tiny", "messages": HELLO} | fields).status == 200


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b'"a"', b'{"prompt": "\xff"}'])
def test_a_body_that_is_no_json_object(shared_server, body):
    reply = shared_server.call("/v1/completions", body)
    assert reply.status == 400 and "JSON" in reply.error


def test_a_body_saved_with_a_bom_and_crlf(server):
    assert server.call("/v1/completions", b'\xef\xbb\xbf{\r\n"model": "tiny",\r\n"prompt": "a"}\r\n\r\n').status == 200


@pytest.mark.parametrize("depth", [64, 500_000])
def test_deep_nesting(server, depth):
    reply = server.call("/v1/completions", '{"prompt": ' + "[" * depth + "]" * depth + "}")
    assert reply.status == 400 and "64 levels" in reply.error


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_over_the_limit(server, chunked):
    body = b" " * (3 << 20)
    reply = server.call("/v1/completions", iter([body]) if chunked else body)
    assert reply.status == 413 and str(2 << 20) in reply.error


def test_a_full_queue_gives_429_until_there_is_room(server):
    ask = {"model": "smol", "prompt": "Once", "max_tokens": 1}
    filler = server.send("/v1/completions", ask | {"n": 12, "max_tokens": 8000, "ignore_eos": True})
    wait_for(lambda: server.load() == 12)
    reply = server.call("/v1/completions", ask | {"stream": True})
    assert (reply.status, reply.headers["Retry-After"], reply.json["error"]["type"]) == (429, "1", "rate_limit_error")
    filler.close()
    wait_for(lambda: server.call("/v1/completions", ask).status == 200)


def test_unknown_routes_and_methods_get_openais_error_body(server):
    replies = [server.call("/v1/nothing"), server.call("/v1/completions")]
    assert [(reply.status, reply.json["error"]["type"]) for reply in replies] == [
        (404, "invalid_request_error"),
        (405, "invalid_request_error"),
    ]
