"""The routes, through the official client where it has a call for them."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import shoal
from tests.support.models.checkpoints import PROSE
from tests.support.services.server import SHOAL

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def test_chat_streamed_and_not(server):
    ask = {"model": "smol", "messages": QUESTION, "temperature": 0, "logprobs": True, "top_logprobs": 3}
    whole = server.client().chat.completions.create(**ask)
    with server.client().chat.completions.stream(**ask) as stream:
        joined = stream.get_final_completion().choices[0]
    (choice,) = whole.choices
    assert "Paris" in choice.message.content
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    assert (joined.message.content, joined.logprobs, joined.finish_reason) == (
        choice.message.content,
        choice.logprobs,
        "stop",
    )
    assert len(choice.logprobs.content) == whole.usage.completion_tokens
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content[:-1]).decode() == choice.message.content
    assert all(len(e.top_logprobs) == 3 and e.top_logprobs[0].token == e.token for e in choice.logprobs.content)


def test_a_batch_of_completions_streamed_and_not(server):
    ask = {
        "model": "smol",
        "prompt": ["One, two,", "The sky is"],
        "n": 2,
        "seed": 5,
        "extra_body": {"ignore_eos": True},
    }
    whole = server.client().completions.create(**ask)
    texts = [""] * 4
    for chunk in server.client().completions.create(**ask, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert [choice.text for choice in whole.choices] == texts
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (4 + 3, 4 * 16)
    second = server.client().completions.create(**ask | {"prompt": "The sky is"})
    assert [choice.text for choice in second.choices] == texts[2:]


def test_the_server_under_load_gives_the_librarys_bits(server, real_folder):
    options = {"max_tokens": 24, "seed": 3, "logprobs": 0}
    prompts = [PROSE[i * 50 : i * 90 + 20] for i in range(10)]
    with ThreadPoolExecutor(10) as pool:
        replies = pool.map(lambda p: server.client().completions.create(model="smol", prompt=p, **options), prompts)
        served = [(reply.choices[0].text, reply.choices[0].logprobs.token_logprobs) for reply in replies]
    assert served == [(output.text, output.logprobs) for output in shoal.LLM(real_folder).generate(prompts, **options)]


def test_cached_tokens_and_the_salt(server):
    def cached(salt, n=1):
        body = {"model": "tiny", "prompt": [5] * 70, "max_tokens": 1, "n": n, "cache_salt": salt}
        return server.call("/v1/completions", body).json["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached("a", n=3), cached("a"), cached("b")] == [0, 64, 0]


def test_the_choices_of_a_prompt_share_one_scoring_of_it(server):
    ask = {"model": "tiny", "prompt": [6] * 161, "n": 3, "max_tokens": 1, "echo": True, "logprobs": 0}
    hits = server.metric("vllm:prefix_cache_hits_total", model_name="tiny")
    choices = [chunk["choices"][0] for chunk in server.call("/v1/completions", ask | {"stream": True}).chunks]
    first, second, third = (choice["logprobs"]["token_logprobs"][:161] for choice in choices)
    assert first == second == third and None not in first[1:]
    assert server.metric("vllm:prefix_cache_hits_total", model_name="tiny") == hits + 2 * 160


def test_vllms_extra_fields(server):
    ask = {"model": "tiny", "prompt": [1, 2], "return_token_ids": True, "prompt_logprobs": 2, "min_tokens": 2}
    ask |= {"stop_token_ids": [ord("!")], "logit_bias": {ord("!"): 100, ord("a"): 50}}
    (choice,) = server.call("/v1/completions", ask).json["choices"]
    assert (choice["text"], choice["token_ids"], choice["prompt_token_ids"]) == ("aa", list(b"aa!"), [1, 2])
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", ord("!"))
    first, second = choice["prompt_logprobs"]
    assert first is None and "2" in second and {1, 2} <= {entry["rank"] for entry in second.values()}
    kept = server.call("/v1/completions", ask | {"include_stop_str_in_output": True}).json
    assert kept["choices"][0]["text"] == "aa!"


def test_models(server):
    assert [(model.id, model.max_model_len) for model in server.client().models.list()] == [
        ("smol", 8192),
        ("tiny", 200),
    ]
    assert server.client().models.retrieve("tiny").id == "tiny"
    with pytest.raises(openai.NotFoundError, match="this server has: smol, tiny"):
        server.client().completions.create(model="gpt-5", prompt="a")


def test_tokenize_and_detokenize(server):
    text = "Grüße,\r\n 世界 <|im_end|>"
    tokenized = server.call("/tokenize", {"model": "smol", "prompt": text}).json
    assert (tokenized["count"], tokenized["max_model_len"]) == (len(tokenized["tokens"]), 8192)
    assert server.call("/detokenize", {"model": "smol", "tokens": tokenized["tokens"]}).json == {"prompt": text}
    chat = server.client().chat.completions.create(model="smol", messages=QUESTION, max_completion_tokens=1)
    assert server.call("/tokenize", {"model": "smol", "messages": QUESTION}).json["count"] == chat.usage.prompt_tokens


def test_metrics(server):
    added = {
        "vllm:prompt_tokens_total": 6,
        "vllm:generation_tokens_total": 10,
        "vllm:time_to_first_token_seconds_count": 2,
        "vllm:request_queue_time_seconds_count": 2,
        "vllm:inter_token_latency_seconds_count": 8,
        "vllm:e2e_request_latency_seconds_count": 2,
    }
    before = {name: server.metric(name, model_name="tiny") for name in added}
    successes = server.metric("vllm:request_success_total", model_name="tiny", finished_reason="length")
    server.call("/v1/completions", {"model": "tiny", "prompt": [1, 2, 3], "n": 2, "max_tokens": 5, "ignore_eos": True})
    assert {name: server.metric(name, model_name="tiny") - before[name] for name in added} == added
    assert server.metric("vllm:request_success_total", model_name="tiny", finished_reason="length") == successes + 2
    assert server.metric("vllm:cache_config_info", model_name="smol", block_size="16") == 1


def test_status(server):
    smol, tiny = server.call("/admin/status").json["models"]
    assert (smol["name"], tiny["name"], smol["adapters"]) == ("smol", "tiny", [])
    (replica,) = smol["replicas"]
    assert (replica["state"], replica["role"], replica["nodes"]) == ("ready", "both", ["127.0.0.1"])
    assert replica["weight_version"] == smol["weight_version"]
    assert replica["pids"][0] in [process.pid for process in server.process.children(recursive=True)]


def test_shoal_chat_keeps_the_conversation(server):
    command = [*SHOAL, "chat", "--url", f"127.0.0.1:{server.port}", "--temperature", "0", "--max-tokens", "30"]
    said = "What is the capital of France?\r\n\r\nAnd that of Italy?\n"
    talk = subprocess.run([*command, "--api-key", "secret"], input=said, capture_output=True, text=True, check=True)
    assert "Paris" in talk.stdout and "Rome" in talk.stdout
    refused = subprocess.run([*command, "Hi"], capture_output=True, text=True)
    assert refused.returncode == 1 and "401" in refused.stderr and refused.stderr.count("\n") == 1
