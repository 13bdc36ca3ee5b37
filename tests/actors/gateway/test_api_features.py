"""Tools, schemas, Responses, sessions, vectors and gRPC, by the official clients, on one fleet with two gateways."""

import base64
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import grpc
import numpy as np
import openai
import pydantic
import pytest
import torch
from safetensors.torch import save

import shoal.api.rpc
from shoal.api.rpc.messages import pb
from tests.support.models.checkpoints import TINY_TEMPLATE, TINY_VOCAB, tiny_checkpoint
from tests.support.models.real import REAL_EMBEDDER, REAL_MOE, REAL_RERANKER
from tests.support.services.server import HttpTestClient, serving, wait_for

CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "The city"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city", "parameters": CITY}
NESTED = {
    "properties": {
        "at": {
            "properties": {"x": {"enum": [1, 2]}},
            "required": ["x"],
            "additionalProperties": False,
            "type": "object",
        }
    },
    "required": ["at"],
}
TOOLS = [{"type": "function", "function": f} for f in ({"name": "now"}, {"name": "go", "parameters": NESTED})]
HELLO = [{"role": "user", "content": "Hello"}]
ANSWER = {"model": "granite", "temperature": 0}
# The small model's reasoning is spelled out, and so never ends by chance.
NO_THOUGHT = {"model": "tiny", "reasoning_effort": "none", "seed": 1}
DOCUMENTS = ["Bananas are yellow.", "Paris is the capital of France.", "France borders Spain."]
QUERY = "What is the capital of France?"


class Capital(pydantic.BaseModel):
    city: str
    on_a_river: bool


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    oracle = tiny_checkpoint(folder := tmp_path_factory.mktemp("thinker"))
    ending = "{{ '<think></think>' if enable_thinking is false else '<think>' }}"
    (folder / "chat_template.jinja").write_text(TINY_TEMPLATE + ending)
    return folder, oracle


@pytest.fixture(scope="module")
def api(tiny, tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    names = {"granite": REAL_MOE, "tiny": str(tiny[0]), "embed": REAL_EMBEDDER, "rerank": REAL_RERANKER}
    models = [{"model": model, "served-model-name": name} for name, model in names.items()]
    models[0]["max-model-len"] = 1024
    models[0] |= {"quantization": "int8", "speculative": "ngram"}
    fleet = {"api-key": "secret", "admin-key": "admin", "tenants": [{"name": "other", "key": "other"}], "gateways": 2}
    fleet |= {"grpc-port": port, "kv-cache-memory-bytes": "128MiB", "rank-timeout": 60, "models": models}
    (config := tmp_path_factory.mktemp("config") / "fleet.yaml").write_text(json.dumps(fleet))
    with serving("--config", config, key="secret") as server:
        server.grpc_port = port
        yield server
        HttpTestClient(server.port, "admin").wait_until_idle()


@pytest.fixture
def client(api):
    with api.client() as own:
        yield own


def test_parse_with_a_pydantic_model(client):
    reply = client.chat.completions.parse(
        **ANSWER, messages=[{"role": "user", "content": QUERY}], response_format=Capital
    )
    assert reply.choices[0].message.parsed.city == "Paris"
    assert client.responses.parse(**ANSWER, input=QUERY, text_format=Capital).output_parsed.city == "Paris"


def test_a_quantized_mixture_guesses_and_both_show(api, client):
    prompt = "one two three four five six " * 6
    assert prompt[:-1].startswith(
        client.completions.create(model="granite", prompt=prompt[:-1], max_tokens=12, temperature=0)
        .choices[0]
        .text.strip()
    )
    admin = HttpTestClient(api.port, "admin")
    wait_for(lambda: admin.metric("vllm:spec_decode_num_accepted_tokens_total", 0, model_name="granite"), 20)
    assert "/int8-" in admin.replicas("granite")[0]["numerics"]


def test_a_tool_round_trip_in_chat_and_in_responses(client):
    question = "What is the weather in Oslo right now?"
    result = '{"temperature": "-17 C"}'
    messages = [{"role": "user", "content": question}]
    tools = [{"type": "function", "function": WEATHER}]
    (choice,) = client.chat.completions.create(**ANSWER, messages=messages, tools=tools, max_tokens=60).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    strict = [{"type": "function", "function": WEATHER | {"strict": True}}]
    (enforced,) = client.chat.completions.parse(**ANSWER, messages=messages, tools=strict, max_tokens=60).choices
    assert enforced.message.tool_calls[0].function.parsed_arguments == {"city": "Oslo"}
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": result}]
    answer = client.chat.completions.create(**ANSWER, messages=messages, tools=tools, max_tokens=30).choices[0].message
    assert "17" in answer.content and not answer.tool_calls

    ask = ANSWER | {"tools": [{"type": "function"} | WEATHER], "max_output_tokens": 30}
    (item,) = (first := client.responses.create(**ask | {"max_output_tokens": 60}, input=question)).output
    given = [{"type": "function_call_output", "call_id": item.call_id, "output": result}]
    second = client.responses.create(**ask, input=given, previous_response_id=first.id)
    assert second.output_text == answer.content and second.usage.input_tokens_details.cached_tokens


@pytest.mark.parametrize(("name", "arguments"), [("now", ["{}"]), ("go", ['{"at":{"x":1}}', '{"at":{"x":2}}'])])
def test_a_streamed_call_begins_with_its_id_and_name_and_adds_up_to_the_whole(api, name, arguments):
    ask = NO_THOUGHT | {
        "messages": HELLO,
        "tools": TOOLS,
        "tool_choice": {"type": "function", "function": {"name": name}},
    }
    ask["logit_bias"] = dict.fromkeys(b" \n", -100)
    (whole,) = api.call("/v1/chat/completions", ask).json["choices"][0]["message"]["tool_calls"]
    choices = [chunk["choices"][0] for chunk in api.call("/v1/chat/completions", ask | {"stream": True}).chunks]
    first, *rest = parts = [part for choice in choices for part in choice["delta"].get("tool_calls", ())]
    assert (first["index"], first["type"], first["function"]["name"], bool(first["id"])) == (0, "function", name, True)
    assert all(part.keys() == {"index", "function"} for part in rest) and choices[-1]["finish_reason"] == "tool_calls"
    assert "".join(part["function"]["arguments"] for part in parts) == whole["function"]["arguments"] in arguments


def test_required_gives_real_calls_to_hello_and_several_only_if_parallel(client):
    ask = NO_THOUGHT | {"messages": HELLO, "tools": TOOLS, "tool_choice": "required", "n": 8}

    def counts(**more):
        choices = client.chat.completions.create(**ask | more).choices
        assert all(
            json.loads(call.function.arguments) is not None
            for c in choices
            if c.finish_reason != "length"
            for call in c.message.tool_calls
        )
        return {len(choice.message.tool_calls) for choice in choices}

    assert max(counts()) > 1 and counts(parallel_tool_calls=False) == {1}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[:1]}}
    with client.chat.completions.stream(**ask | {"tool_choice": allowed, "parallel_tool_calls": False}) as stream:
        choices = stream.get_final_completion().choices
    assert {call.function.name for choice in choices for call in choice.message.tool_calls} == {"now"}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tool_choice": "none"}, None),
        ({"tools": []}, None),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "not among the tools"),
        ({"tools": TOOLS * 2}, "two tools are named"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "not-a-type"}}}}, "not-a-type"),
        ({"guided_json": {"$ref": "#"}}, "schema or grammar cannot be used: "),
        ({"response_format": {"type": "structural_tag"}}, "response_format.type"),
        ({"model": "embed"}, "does not generate text"),
    ],
)
def test_the_edges_of_tools_and_schemas(api, fields, cause):
    reply = api.call(
        "/v1/chat/completions", {"model": "tiny", "messages": HELLO, "max_tokens": 2, "stream": True} | fields
    )
    assert (reply.status == 400 and cause in reply.error) if cause else reply.chunks


def spelling(text):
    """Under which the small model says that text and no more."""
    return {"structured_outputs": {"choice": [text]}}


def test_reasoning_is_split_off_and_is_free_of_the_schema(api, client):
    bias = {"logit_bias": dict.fromkeys(b"abc", 100), "seed": 0}
    ask = {"model": "tiny", "messages": HELLO, "max_tokens": 12} | bias
    message = api.call("/v1/chat/completions", ask | spelling("yes")).json["choices"][0]["message"]
    assert len(message["reasoning_content"]) == 12 and (message["content"], message["reasoning"]) == (
        "",
        message["reasoning_content"],
    )
    chunks = api.call("/v1/chat/completions", ask | {"stream": True}).chunks
    assert "".join(chunk["choices"][0]["delta"].get("reasoning", "") for chunk in chunks) == message["reasoning"]
    response = client.responses.create(model="tiny", input="Hello", max_output_tokens=12, extra_body=bias)
    assert response.output[0].content[0].text == message["reasoning"] and response.status == "incomplete"
    assert response.usage.output_tokens_details.reasoning_tokens == 12
    closed = api.call("/v1/chat/completions", ask | NO_THOUGHT | spelling("yes")).json["choices"][0]["message"]
    assert closed == {"role": "assistant", "content": "yes"}


def respond(client, text="ok", **fields):
    return client.responses.create(model="tiny", reasoning={"effort": "none"}, extra_body=spelling(text), **fields)


def test_response_events_build_the_response(api, client):
    ask = {"model": "tiny", "input": "Hello", "reasoning": {"effort": "none"}}
    with client.responses.stream(**ask, top_logprobs=1, extra_body=spelling("a b")) as stream:
        events = list(stream)
        final = stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    kinds = "created in_progress output_item.added content_part.added output_text.delta output_text.done"
    kinds += " content_part.done output_item.done completed"
    assert list(dict.fromkeys(event.type.removeprefix("response.") for event in events)) == kinds.split()
    assert final.output_text == client.responses.retrieve(final.id).output_text == "a b"
    assert [entry.token for entry in final.output[0].content[0].logprobs] == list("a b")
    openai.types.responses.Response.model_validate(api.call(f"/v1/responses/{final.id}").json)

    tools = [{"type": "function"} | tool["function"] for tool in TOOLS]
    with client.responses.stream(**ask, tools=tools, tool_choice={"type": "function", "name": "go"}) as stream:
        pieces = [event.delta for event in stream if event.type == "response.function_call_arguments.delta"]
        assert stream.get_final_response().output[0].arguments == "".join(pieces)


def test_stored_responses_reach_every_gateway_and_only_their_tenant(api, client):
    first = respond(client, "one", input="A", instructions="Be brief")
    second = respond(
        client,
        "two",
        input=[{"type": "item_reference", "id": first.output[0].id}, HELLO[0]],
        previous_response_id=first.id,
    )
    assert second.usage.input_tokens == len("_user: A\nassistant: one\nassistant: one\nuser: Hello\n<think></think>")
    client.responses.delete(first.id)
    listed = client.responses.input_items.list(second.id, order="asc", limit=3)
    assert [item.content[0].text for item in listed.data] == ["A", "one", "one"] and listed.has_more
    assert {api.call(f"/v1/responses/{second.id}").status for _ in range(16)} == {200}  # each on a new connection
    assert HttpTestClient(api.port, "other").call(f"/v1/responses/{second.id}").status == 404
    for gone in (first.id, respond(client, input="A", store=False).id):
        with pytest.raises(openai.NotFoundError):
            respond(client, input="B", previous_response_id=gone)
    with pytest.raises(openai.BadRequestError, match="only functions"):
        respond(client, input="B", tools=[{"type": "web_search"}])


def find_actor_process(api, title):
    (process,) = [p for p in api.process.children(recursive=True) if "".join(p.cmdline()).startswith(title)]
    return process


def test_stored_responses_need_no_controller_and_outlive_their_own_actor(api, client):
    first = respond(client, input="A")
    controller = find_actor_process(api, "ray::Controller")
    store = find_actor_process(api, "ray::ConversationActor")
    os.kill(controller.pid, signal.SIGSTOP)
    try:
        assert client.with_options(timeout=5).responses.retrieve(first.id).id == first.id
    finally:
        os.kill(controller.pid, signal.SIGKILL)
    assert respond(client, input="B", previous_response_id=first.id).store
    os.kill(store.pid, signal.SIGKILL)
    assert respond(client, input="C", previous_response_id=first.id).store
    wait_for(lambda: HttpTestClient(api.port, "admin").call("/admin/status").status == 200)


def test_a_session_goes_on_from_an_earlier_turn(api):
    def turn(session, text, **params):
        sampling = {"max_new_tokens": 20, "temperature": 0, "ignore_eos": True}
        ask = {"model": "tiny", "text": text, "sampling_params": sampling, "return_prompt_token_ids": True}
        return api.call("/generate", ask | {"session_params": {"id": session} | params})

    session = api.call("/open_session", {"capacity_of_str_len": 1000}).json
    assert api.call("/open_session", {"session_id": session}).status == 400
    first = turn(session, "The first turn").json
    prompt = first["prompt_token_ids"]
    rid = first["meta_info"]["id"]
    second = turn(session, "!", rid=rid).json
    assert (
        second["prompt_token_ids"] == prompt + first["output_ids"] + [33] and second["meta_info"]["cached_tokens"] == 32
    )
    assert turn(session, "!", rid=rid, drop_previous_output=True).json["prompt_token_ids"] == [*prompt, 33]
    assert turn(session, "!", rid=rid, offset=3).json["prompt_token_ids"] == [*prompt[:3], 33]
    assert "no finished turn" in turn(session, "!", rid="unknown").error
    assert api.call("/close_session", {"session_id": session}).status == 200
    assert "is not open" in turn(session, "!", rid=rid).error

    api.call("/open_session", {"session_id": "s", "streaming": True})
    assert [turn("s", "ab").json["meta_info"]["prompt_tokens"] for _ in range(2)] == [3, 25]
    api.call("/open_session", {"session_id": "brief", "timeout": 1e-9})
    assert turn("brief", "a").status == 400


def test_embeddings(api, client):
    reply = client.embeddings.create(model="embed", input=DOCUMENTS * 200)  # as base64, and in several parts
    rows = np.array([entry.embedding for entry in reply.data], np.float32)
    assert rows.shape == (600, 384) and np.array_equal(rows[:3], rows[-3:]) and np.allclose((rows**2).sum(1), 1)
    tokens = api.call("/tokenize", {"model": "embed", "prompt": DOCUMENTS[0]}).json["tokens"]
    assert (
        client.embeddings.create(model="embed", input=tokens, encoding_format="float").data[0].embedding
        == rows[0].tolist()
    )
    short = api.call(
        "/v1/embeddings", {"model": "embed", "input": DOCUMENTS[0], "dimensions": 32, "encoding_format": "base64"}
    )
    cut = np.frombuffer(base64.b64decode(short.json["data"][0]["embedding"]), "<f4")
    assert np.allclose(cut, rows[0, :32] / np.linalg.norm(rows[0, :32])) and short.json["usage"][
        "prompt_tokens"
    ] == len(tokens)
    assert api.call("/encode", {"model": "embed", "text": DOCUMENTS[0]}).json["embedding"] == rows[0].tolist()
    for fields, cause in [
        ({"dimensions": 385}, "384"),
        ({"input": ["a", ""]}, "input 1 is empty"),
        ({"input": [10**6]}, "token id"),
        ({"model": "rerank"}, "classifier"),
        ({"model": "tiny"}, "--convert embed"),
    ]:
        assert cause in api.call("/v1/embeddings", {"model": "embed", "input": "a"} | fields).error


@pytest.mark.parametrize("model", ["rerank", "embed"])
def test_rerank_and_score(api, model):
    results = api.call("/v1/rerank", {"model": model, "query": QUERY, "documents": DOCUMENTS, "top_n": 2}).json[
        "results"
    ]
    assert [(one["index"], one["document"]["text"]) for one in results] == [(1, DOCUMENTS[1]), (2, DOCUMENTS[2])]
    scores = api.call("/v1/score", {"model": model, "text_1": QUERY, "text_2": DOCUMENTS}).json["data"]
    assert [one["score"] for one in scores[1:]] == [one["relevance_score"] for one in results]


def test_a_heads_numbers_and_a_generative_models_labels(api, tiny):
    (reward,) = api.call("/pooling", {"model": "rerank", "input": QUERY}).json["data"]
    (entry,) = api.call("/classify", {"model": "rerank", "input": QUERY}).json["data"]
    assert (entry["label"], entry["probs"]) == ("LABEL_0", reward["data"])
    ask = {"model": "tiny", "query": [1, 2], "items": [[3], [4, 5]], "label_token_ids": [7, 8]}
    with torch.no_grad():
        expected = [
            tiny[1](torch.tensor([[1, 2, *item]])).logits[0, -1, :TINY_VOCAB].softmax(0)[7:9] for item in ask["items"]
        ]
    np.testing.assert_allclose(api.call("/v1/score", ask).json["scores"], expected, rtol=1e-3)


def test_an_embedder_takes_new_weights_and_wakes_with_them(api, client):
    def vector():
        return client.embeddings.create(model="embed", input=QUERY).data[0].embedding

    before = vector()
    admin = HttpTestClient(api.port, "admin")
    name = "embeddings.LayerNorm.bias"
    assert admin.call("/update_weights_from_tensor?model=embed", save({name: torch.ones(384)})).json["success"]
    assert (after := vector()) != before
    for route in ("/release_memory_occupation", "/resume_memory_occupation"):
        assert admin.call(route, {"model": "embed"}).status == 200
    assert vector() == after and api.call("/encode", {"model": "embed", "input_ids": []}).status == 400


@contextlib.contextmanager
def failing(code):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert caught.value.code() == code


def test_grpc(api, client):
    key = [("authorization", "Bearer secret")]
    with grpc.insecure_channel(f"127.0.0.1:{api.grpc_port}") as channel:

        def call(name, metadata=key, **fields):
            make = channel.unary_stream if name == "Generate" else channel.unary_unary
            asked = getattr(pb, f"{name}Request")
            answer = getattr(pb, f"{name}Response")
            return make(f"/shoal.v1.Shoal/{name}", asked.SerializeToString, answer.FromString)(
                asked(**fields), metadata=metadata
            )

        call("Health", [])
        ask = {"model": "tiny", "prompt": "a", "max_tokens": 30, "seed": 5}
        parts = list(call("Generate", **ask, logprobs=True))
        same = client.completions.create(**ask, logprobs=0).choices[0]
        assert ("".join(part.text for part in parts), parts[-1].finish_reason) == (same.text, same.finish_reason)
        assert [value for part in parts for value in part.logprobs] == same.logprobs.token_logprobs
        extra = json.dumps(NO_THOUGHT | {"tools": TOOLS[:1], "tool_choice": "required"})
        assert (
            next(c for part in call("Generate", messages=HELLO, extra_json=extra) for c in part.tool_calls).name
            == "now"
        )
        (vector,) = call("Embed", model="embed", input=["a"]).embeddings
        assert list(vector.values) == client.embeddings.create(model="embed", input="a").data[0].embedding

        long = {"model": "granite", "prompt": "a", "max_tokens": 1000, "ignore_eos": True}
        next(stream := call("Generate", **long, request_id="mine"))
        call("Abort", [("authorization", "Bearer other")], model="granite", request_id="mine")
        assert (
            HttpTestClient(api.port, "admin").call("/v1/loads?model=granite").json["loads"][0]["num_running_reqs"] == 1
        )
        call("Abort", model="granite", request_id="mine")
        assert list(stream)[-1].finish_reason == "abort"

        with failing(grpc.StatusCode.UNAUTHENTICATED):
            list(call("Generate", [], **ask))
        with failing(grpc.StatusCode.INVALID_ARGUMENT):
            list(call("Generate", **ask, regex="("))
        with failing(grpc.StatusCode.INVALID_ARGUMENT):
            channel.unary_unary("/shoal.v1.Shoal/Embed")(b"\xff", metadata=key)
        with failing(grpc.StatusCode.NOT_FOUND):
            call("Embed", model="none", input=["a"])

        large = {"request_id": "a" * (2 << 20)}  # the proxy has a gateway check such a message first
        assert "".join(part.text for part in call("Generate", **ask, **large)) == same.text
        with failing(grpc.StatusCode.NOT_FOUND):
            call("Embed", model="none", input=["a" * (2 << 20)])
        with failing(grpc.StatusCode.UNAUTHENTICATED):
            list(call("Generate", [], **ask, **large))
        with failing(grpc.StatusCode.RESOURCE_EXHAUSTED):
            call("Embed", model="embed", input=["a" * (33 << 20)])


@pytest.mark.parametrize("window", [1, 1 << 20], ids=["while the proxy writes", "while it waits for a token"])
def test_a_cancelled_grpc_stream_stops(api, window):
    admin = HttpTestClient(api.port, "admin")
    options = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", window)]

    def made():
        return admin.metric("vllm:generation_tokens_total", 0, model_name="granite")

    admin.wait_until_quiet()
    with grpc.insecure_channel(f"127.0.0.1:{api.grpc_port}", options) as channel:
        generate = channel.unary_stream("/shoal.v1.Shoal/Generate")
        before = made()
        ask = pb.GenerateRequest(model="granite", prompt="a", max_tokens=1000, ignore_eos=True)
        stream = generate(ask.SerializeToString(), metadata=[("authorization", "Bearer secret")])
        wait_for(lambda: made() > before + 10)
        stream.cancel()
        admin.wait_until_quiet()
    assert made() < before + 1000


def test_the_generated_messages_are_those_of_the_published_proto(tmp_path):
    root = Path(shoal.api.rpc.__file__).parent
    command = [
        "-m",
        "grpc_tools.protoc",
        f"-Ishoal/api/rpc={root}",
        f"--python_out={tmp_path}",
        "shoal/api/rpc/shoal.proto",
    ]
    subprocess.run([sys.executable, *command], check=True)
    exec(
        (tmp_path / "shoal/api/rpc/shoal_pb2.py").read_text(), fresh := {}
    )  # a second, different definition would raise
    assert fresh["DESCRIPTOR"].serialized_pb == pb.DESCRIPTOR.serialized_pb


def test_schemathesis_finds_no_server_error(api, tmp_path):
    """The hook names a model that suits each route, or few calls would get past that."""
    (tmp_path / "hooks.py").write_text(HOOKS)
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"http://127.0.0.1:{api.port}/openapi.json"]
    command += ["--checks=not_a_server_error", "--header=Authorization: Bearer secret", "--seed=0", "--phases=fuzzing"]
    command += [f"--max-examples={os.environ.get('SHOAL_FUZZ_EXAMPLES', 12)}", "--suppress-health-check=all"]
    done = subprocess.run(
        command,
        cwd=tmp_path,
        env=os.environ | {"SCHEMATHESIS_HOOKS": "hooks", "PYTHONPATH": "."},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-6000:]


HOOKS = """
import schemathesis

RERANK = dict.fromkeys(["rank", "score", "class"], "rerank")

@schemathesis.hook
def before_call(context, case, kwargs):
    if isinstance(case.body, dict) and "session" not in case.path:
        vectors = dict.fromkeys(["embed", "pool", "encode"], "embed") | RERANK
        case.body["model"] = next((model for word, model in vectors.items() if word in case.path), "tiny")
"""
