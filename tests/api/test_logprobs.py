"""`--max-logprobs`, `--logprobs-mode` and the logprobs of named ids, from a body through an engine to its reply."""

import functools

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from shoal.api.errors import ApiError
from shoal.api.frontend import Frontend
from shoal.api.outputs.replies import create_chat_reply, create_completion_reply
from shoal.api.sglang_generate import GenerateReply
from shoal.configs.settings import build_model_settings
from shoal.models.config import read_model_config
from tests.support.harness.engines import new_engine, run_requests
from tests.support.models.checkpoints import TINY_VOCAB

PROMPT = list(range(60, 90))
NAMED = [101, 97, 122]
COMPLETION = {"prompt": PROMPT, "max_tokens": 4, "seed": 1, "ignore_eos": True, "return_token_ids": True}
CHAT = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 4, "seed": 1, "return_token_ids": True}
GENERATE = {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 4, "sampling_seed": 1}, "return_logprob": True}


@pytest.fixture(scope="module")
def call(seeded):
    folder, _ = seeded("llama")
    engine = new_engine(folder, max_num_seqs=8, max_model_len=256, kv_cache_memory_bytes=4 << 20)

    @functools.cache
    def frontend(**values):
        settings = build_model_settings({"model": str(folder)} | values)
        return Frontend(settings, read_model_config(settings))

    def run(create_reply, body, **values):
        reply = create_reply(frontend(**values), body)
        for outputs in run_requests(engine, *reply.output_processor.requests()).values():
            reply.output_processor.process_outputs(outputs)
        return reply.build_materialized_body()

    return run


@pytest.fixture(scope="module")
def oracle(seeded):
    """Gives transformers' logits for each token but the first."""
    _, model = seeded("llama")
    return torch.no_grad()(lambda tokens: model(torch.tensor([tokens])).logits[0, :-1, :TINY_VOCAB])


def assert_close(actual, expected):
    torch.testing.assert_close(torch.tensor(actual), expected.clamp(min=-9999), atol=1e-3, rtol=0)


def chat_alternatives(reply):
    return [[top["logprob"] for top in entry["top_logprobs"]] for entry in reply["choices"][0]["logprobs"]["content"]]


@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"])
def test_each_mode_reports_what_transformers_computes(call, oracle, mode):
    filters = {"temperature": 0.5, "top_k": 30, "top_p": 0.9, "logit_bias": {"97": 2}}
    body = CHAT | filters | {"logprobs": True, "top_logprobs": 256, "prompt_logprobs": -1}
    reply = call(create_chat_reply, body, logprobs_mode=mode, max_logprobs=-1)
    prompt = reply["prompt_token_ids"]
    (choice,) = reply["choices"]
    raw = oracle(prompt + choice["token_ids"])
    expected = raw[len(prompt) - 1 :].clone()
    if mode.startswith("processed"):
        expected[:, 97] += 2
        for warp in (TemperatureLogitsWarper(0.5), TopKLogitsWarper(30), TopPLogitsWarper(0.9)):
            expected = warp(None, expected)
    if mode.endswith("logprobs"):
        raw = raw.log_softmax(1)
        expected = expected.log_softmax(1)
    assert_close(chat_alternatives(reply), expected.topk(256).values)
    own = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    assert_close(own, expected[range(len(own)), choice["token_ids"]])
    whole = [[entry[str(token)]["logprob"] for token in range(TINY_VOCAB)] for entry in reply["prompt_logprobs"][1:]]
    assert_close(whole, raw[: len(prompt) - 1])


def test_the_mode_leaves_sglangs_route_alone(call):
    body = GENERATE | {"rid": "a", "sampling_params": GENERATE["sampling_params"] | {"top_k": 3}}
    usual, other = (call(GenerateReply, body, logprobs_mode=mode) for mode in ("raw_logprobs", "processed_logits"))
    assert usual["meta_info"]["output_token_logprobs"] == other["meta_info"]["output_token_logprobs"]


def test_named_ids_take_the_place_of_the_most_likely_on_openais_routes(call, oracle):
    reply = call(create_chat_reply, CHAT | {"logprobs": True, "top_logprobs": 5, "logprob_token_ids": NAMED})
    prompt = reply["prompt_token_ids"]
    expected = oracle(prompt + reply["choices"][0]["token_ids"]).log_softmax(1)
    assert_close(chat_alternatives(reply), expected[len(prompt) - 1 :, NAMED])

    body = COMPLETION | {"logprobs": 1, "logprob_token_ids": NAMED, "echo": True, "n": 2}
    for choice in call(create_completion_reply, body)["choices"]:
        listed = [[top[chr(token)] for token in NAMED] for top in choice["logprobs"]["top_logprobs"][1:]]
        assert_close(listed, oracle(PROMPT + choice["token_ids"]).log_softmax(1)[:, NAMED])


def test_generate_scores_named_ids_for_each_prompt_or_each_position(call, oracle):
    rows = [[position, 200 - position][: 1 + position % 2] for position in range(len(PROMPT) - 6)]
    body = GENERATE | {"input_ids": [PROMPT] * 2, "logprob_start_len": 5, "top_logprobs_num": 2}
    body |= {"token_ids_logprob": [NAMED, [7]], "prompt_logprob_token_ids": [[], rows]}
    for result, named, prompt_rows in zip(call(GenerateReply, body), (NAMED, [7]), ([NAMED] * 24, rows), strict=True):
        meta = result["meta_info"]
        expected = oracle(PROMPT + result["output_ids"]).log_softmax(1)[5:]
        first, *scored = meta["input_token_ids_logprobs"] + meta["output_token_ids_logprobs"]
        assert first is None and len(meta["output_top_logprobs"][0]) == 2
        for entries, ids, logprobs in zip(scored, prompt_rows + [named] * 4, expected, strict=True):
            assert [token for _, token, _ in entries] == ids
            assert_close([logprob for logprob, *_ in entries], logprobs[ids])


@pytest.mark.parametrize(
    ("create_reply", "body", "cause"),
    [
        (create_completion_reply, COMPLETION | {"logprobs": 21}, "limit is 20; raise --max-logprobs"),
        (create_completion_reply, COMPLETION | {"prompt_logprobs": -1}, "limit is 20"),
        (create_completion_reply, COMPLETION | {"logprob_token_ids": [1]}, "needs logprobs"),
        (create_completion_reply, COMPLETION | {"logprobs": 0, "logprob_token_ids": [-1]}, "token id -1"),
        (create_chat_reply, CHAT | {"logprobs": True, "top_logprobs": 21}, "limit is 20"),
        (create_chat_reply, CHAT | {"logprob_token_ids": [1]}, "needs logprobs"),
        (GenerateReply, GENERATE | {"top_logprobs_num": 21}, "limit is 20"),
        (GenerateReply, GENERATE | {"token_ids_logprob": [1] * 257}, "limit is 256"),
        (GenerateReply, GENERATE | {"token_ids_logprob": [[1]]}, "token_ids_logprob"),
        (GenerateReply, GENERATE | {"prompt_logprob_token_ids": [[1]]}, "needs return_logprob and logprob_start_len"),
        (GenerateReply, GENERATE | {"prompt_logprob_token_ids": [[1]] * 2, "logprob_start_len": 0}, "29 prompt tokens"),
        (GenerateReply, GENERATE | {"prompt_logprob_token_ids": [[9999]], "logprob_start_len": 0}, "token id 9999"),
    ],
)
def test_a_bad_body(call, create_reply, body, cause):
    with pytest.raises(ApiError, match=cause):
        call(create_reply, body)
