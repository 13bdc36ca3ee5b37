"""Requests that have broken other servers. The `server` fixture checks for leaks after each."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.models.checkpoints import BOS, TINY_EMBEDDING_ROWS, TINY_VOCAB
from tests.support.services.server import wait_for

COUNT = {"model": "smol", "prompt": "Monday, Tuesday, Wednesday,", "temperature": 0, "max_tokens": 8}
HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"model": "smol", "prompt": "Once", "max_tokens": 8000, "ignore_eos": True}


def complete(server, body):
    """The reply's first choice, having checked that the joined stream says the same."""
    choice = server.call("/v1/completions", body).json["choices"][0]
    pieces = [chunk["choices"][0] for chunk in server.call("/v1/completions", body | {"stream": True}).chunks]
    assert "".join(piece["text"] for piece in pieces) == choice["text"]
    assert [piece["finish_reason"] for piece in pieces] == [None] * (len(pieces) - 1) + [choice["finish_reason"]]
    return choice


def prompt_of(server, model, messages):
    reply = server.call(
        "/v1/chat/completions", {"model": model, "messages": messages, "max_tokens": 1, "return_token_ids": True}
    )
    assert reply.status == 200
    return reply.json["prompt_token_ids"]


def test_a_stop_string_that_starts_and_ends_inside_tokens(server):
    assert complete(server, COUNT)["text"].startswith(" Thursday, Friday")
    choice = complete(server, COUNT | {"stop": ["never", "sday, Fri"]})
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == (" Thur", "stop", "sday, Fri")


def test_text_held_for_a_stop_is_flushed_at_length(server):
    choice = complete(server, COUNT | {"stop": "sday, Fri", "max_tokens": 2})
    assert (choice["text"], choice["finish_reason"]) == (" Thursday,", "length")


@pytest.mark.parametrize("byte", [0xE4, 0x80], ids=["cut character", "stray continuation"])
def test_bytes_that_are_no_character(server, byte):
    ask = {"model": "tiny", "max_tokens": 3, "logit_bias": {byte: 100}}
    assert complete(server, ask | {"prompt": "a", "logprobs": 2})["text"] == "\ufffd" * 3
    (choice,) = server.call("/v1/chat/completions", ask | {"messages": HELLO, "logprobs": True}).json["choices"]
    assert [entry["bytes"] for entry in choice["logprobs"]["content"]] == [[byte]] * 3


def test_four_seeded_choices_streamed(server):
    def choices():
        texts, finishes = [""] * 4, []
        ask = {"model": "smol", "messages": [{"role": "user", "content": "Tell me a story."}], "max_tokens": 20}
        for chunk in server.call("/v1/chat/completions", ask | {"n": 4, "seed": 1, "stream": True}).chunks:
            (choice,) = chunk["choices"]
            texts[choice["index"]] += choice["delta"]["content"]
            finishes += [choice["index"]] * bool(choice["finish_reason"])
        assert sorted(finishes) == [0, 1, 2, 3]
        return texts

    first = choices()
    assert len(set(first)) == 4
    assert choices() == first


def test_echo_with_logprobs_and_top_k_1_is_finite(server):
    logprobs = complete(server, COUNT | {"echo": True, "logprobs": 5, "top_k": 1, "temperature": 1})["logprobs"]
    numbers = logprobs["token_logprobs"][1:] + [n for top in logprobs["top_logprobs"][1:] for n in top.values()]
    assert len(numbers) >= 6 * 13
    assert all(math.isfinite(number) and -9999 <= number <= 0 for number in numbers)


@pytest.mark.parametrize("max_tokens", [0, 1])
@pytest.mark.parametrize("as_ids", [False, True])
def test_echo_scores_the_whole_prompt_even_when_it_is_cached(server, max_tokens, as_ids):
    text = f"{max_tokens} {as_ids}: " + "the quick brown fox jumps over the lazy dog, " * 5
    ids = server.call("/tokenize", {"model": "smol", "prompt": text}).json["tokens"]
    ask = COUNT | {"prompt": ids if as_ids else text, "echo": True, "logprobs": 1, "max_tokens": max_tokens}
    first, second = complete(server, ask), complete(server, ask)
    assert first == second
    scores, tokens = first["logprobs"]["token_logprobs"], first["logprobs"]["tokens"]
    assert [score is None for score in scores] == [True] + [False] * (len(ids) - 1 + max_tokens)
    assert first["text"] == "".join(tokens) and first["text"].startswith(text)
    assert first["logprobs"]["text_offset"] == [len("".join(tokens[:i])) for i in range(len(tokens))]


@pytest.mark.parametrize("token", [-1, TINY_VOCAB, TINY_EMBEDDING_ROWS, 2**31, 2**63])
def test_a_token_id_outside_the_vocabulary(server, token):
    spoilt = [
        {"prompt": [1, token]},
        {"prompt": [[1], [token]], "echo": True},
        {"logit_bias": {token: 1}},
        {"stop_token_ids": [token]},
    ]
    for fields in spoilt:
        reply = server.call("/v1/completions", {"model": "tiny", "prompt": "a", "stream": True} | fields)
        assert reply.status == 400 and f"token id {token}" in reply.error
    assert server.call("/detokenize", {"model": "tiny", "tokens": [token]}).status == 400


def test_padding_ids_are_never_sampled(server):
    ask = {"model": "tiny", "prompt": "a", "n": 20, "max_tokens": 100, "temperature": 50, "seed": 0}
    choices = server.call("/v1/completions", ask | {"ignore_eos": True, "return_token_ids": True}).json["choices"]
    assert max(token for choice in choices for token in choice["token_ids"]) == TINY_VOCAB - 1


@pytest.mark.parametrize("prompt", ["", [""], [], [[]], ["a", ""]])
@pytest.mark.parametrize("model", ["smol", "tiny"])
def test_an_empty_prompt(server, model, prompt):
    reply = server.call("/v1/completions", {"model": model, "prompt": prompt})
    assert (reply.status, reply.error) == (400, "the prompt is empty")


@pytest.mark.parametrize("number", ["NaN", "Infinity", "-Infinity", "1e999", '"nan"', '"inf"'])
@pytest.mark.parametrize("field", ['"temperature": %s', '"logit_bias": {"1": %s}', '"seed": %s'])
def test_nan_or_infinity(server, number, field):
    reply = server.call("/v1/completions", '{"model": "tiny", "prompt": "a", %s}' % (field % number))
    assert (reply.status, reply.json["error"]["type"]) == (400, "invalid_request_error")


@pytest.mark.parametrize("limit", [{}, {"max_tokens": 1}, {"max_tokens": 10**6}], ids=str)
def test_prompts_around_the_context_length(server, limit):
    def ask(length):
        body = {"model": "tiny", "prompt": [9] * length, "ignore_eos": True, "return_token_ids": True, "stream": True}
        return server.call("/v1/completions", body | limit)

    ((choice,),) = (chunk["choices"] for chunk in ask(199).chunks)
    assert (len(choice["token_ids"]), choice["finish_reason"]) == (1, "length")
    for reply in (ask(200), ask(201)):
        assert reply.status == 400 and "context length is 200" in reply.error


def test_content_parts_in_every_role_and_tool_calls_with_no_content(server):
    def parts(role):
        return {"role": role, "content": [{"type": "text", "text": f"{role}-{i}"} for i in "AB"]}

    roles = ["system", "developer", "user", "assistant", "tool"]
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [
        *map(parts, roles),
        {"role": "assistant", "tool_calls": [call]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]
    text = server.call("/detokenize", {"model": "smol", "tokens": prompt_of(server, "smol", messages)}).json["prompt"]
    assert all(f"{role}-A\n{role}-B" in text for role in roles)
    assert text.count("weather") == text.count("Oslo") == 2


def test_exactly_one_bos(server):
    assert prompt_of(server, "tiny", HELLO) == [BOS, *b"user: Hello\n"]
    for text in ("hi", "<s>hi"):
        assert server.call("/tokenize", {"model": "tiny", "prompt": text}).json["tokens"] == [BOS, *b"hi"]


@pytest.mark.parametrize("stream", [True, False], ids=["streaming", "waiting for the whole"])
def test_a_client_that_leaves_aborts_its_request(server, stream):
    connection = server.send("/v1/completions", ENDLESS | {"n": 2, "stream": stream})
    wait_for(lambda: server.load() == 2)
    connection.close()
    wait_for(lambda: server.load() == 0, seconds=20)


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_while_queued_aborts_only_its_request(server, stream):
    def counts():
        return tuple(server.metric(f"vllm:num_requests_{state}", model_name="smol") for state in ("running", "waiting"))

    filler = server.send("/v1/completions", ENDLESS | {"n": 8})
    wait_for(lambda: counts() == (8, 0))
    queued = server.send("/v1/completions", ENDLESS | {"stream": stream})
    wait_for(lambda: counts() == (8, 1))
    assert 0 < server.metric("vllm:kv_cache_usage_perc", model_name="smol") < 1
    queued.close()
    wait_for(lambda: counts() == (8, 0), seconds=20)
    filler.close()


def test_two_requests_with_one_request_id(server):
    def ask(length):
        reply = server.call("/v1/completions", ENDLESS | {"max_tokens": length}, {"X-Request-Id": "same"})
        return reply.json["usage"]["completion_tokens"]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(ask, [40, 50])) == [40, 50]


@pytest.mark.parametrize(
    ("path", "ask"), [("completions", {"prompt": "Hello"}), ("chat/completions", {"messages": HELLO})]
)
def test_include_usage(server, path, ask):
    def chunks(**options):
        body = ask | {"model": "smol", "max_tokens": 5, "ignore_eos": True, "return_token_ids": True, "stream": True}
        return server.call(f"/v1/{path}", body | {"stream_options": options or None}).chunks

    *tokens, last = chunks(include_usage=True)
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 5)
    assert all(chunk["usage"] is None and chunk["choices"] for chunk in tokens)
    assert all("usage" not in chunk and chunk["choices"][0]["token_ids"] for chunk in chunks())
    made = 0
    for chunk in chunks(include_usage=True, continuous_usage_stats=True)[:-1]:
        made += len(chunk["choices"][0]["token_ids"])
        assert chunk["usage"]["completion_tokens"] == made
