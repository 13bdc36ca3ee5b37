"""Each setting against transformers' logits, edited by hand."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from shoal.engine.request import Request, SamplingParams
from tests.support.harness.engines import new_engine, run_requests
from tests.support.models.checkpoints import TINY_VOCAB

PROMPT = list(b"one fish, two fish")


@pytest.fixture(scope="module")
def engine(tiny_folder):
    return new_engine(tiny_folder)


@pytest.fixture(scope="module")
def generate(engine, tiny_folder):
    """Gives the outputs, and the oracle's logits before each."""
    oracle = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder)

    def generate(**settings):
        outputs = run_requests(engine, Request("r", PROMPT, SamplingParams(**{"max_tokens": 60} | settings)))["r"]
        with torch.no_grad():
            logits = oracle(torch.tensor([PROMPT + [output.token for output in outputs]])).logits
        return outputs, logits[0, len(PROMPT) - 1 : -1, :TINY_VOCAB]

    return generate


@pytest.mark.parametrize(
    "settings",
    [
        {"frequency_penalty": 0.7},
        {"presence_penalty": -1.5},
        {"repetition_penalty": 1.6},
        {"logit_bias": {5: 3.0, 77: 2.5}, "repetition_penalty": 1.2, "frequency_penalty": 0.1, "presence_penalty": 0.3},
    ],
    ids=str,
)
def test_penalties_and_bias(generate, settings):
    outputs, logits = generate(temperature=0, **settings)
    params, tokens = SamplingParams(**settings), [output.token for output in outputs]
    assert tokens != [output.token for output in generate(temperature=0)[0]]
    for i, row in enumerate(logits):
        for token, amount in params.logit_bias.items():
            row[token] += amount
        repetition = transformers.RepetitionPenaltyLogitsProcessor(params.repetition_penalty)
        row = repetition(torch.tensor([PROMPT + tokens[:i]]), row[None])[0]
        for token, count in Counter(tokens[:i]).items():
            row[token] -= count * params.frequency_penalty + params.presence_penalty
        assert tokens[i] == row.argmax()


@pytest.mark.parametrize(
    ("settings", "warper"),
    [
        ({"top_k": 4}, transformers.TopKLogitsWarper(4)),
        ({"top_p": 0.2}, transformers.TopPLogitsWarper(0.2)),
        ({"min_p": 0.5}, transformers.MinPLogitsWarper(0.5)),
    ],
    ids=["top_k", "top_p", "min_p"],
)
def test_filters_keep_what_transformers_keeps(generate, settings, warper):
    outputs, logits = generate(temperature=1.5, logprobs=0, **settings)
    allowed = warper(None, logits / 1.5).isfinite()
    assert all(allowed[i, output.token] for i, output in enumerate(outputs))
    assert sum(output.logprob.rank > 1 for output in outputs) > 10


def test_logprobs_are_the_models_own_whatever_the_settings(generate):
    outputs, logits = generate(temperature=0.5, top_k=3, logit_bias={9: 4.0}, logprobs=5)
    for output, row in zip(outputs, logits.log_softmax(-1), strict=True):
        assert output.logprob.logprob == pytest.approx(row[output.token].item(), abs=1e-4)
        surely, maybe = ((row > row[output.token] + margin).sum() for margin in (1e-4, -1e-4))
        assert surely < output.logprob.rank <= maybe
        assert [token for token, _ in output.logprob.top_logprobs] == row.topk(5).indices.tolist()


def test_a_stop_token_ends_the_request_but_not_before_min_tokens(generate):
    eager = {"logit_bias": {7: 100.0}, "stop_token_ids": frozenset({7})}
    assert [(output.token, output.finish_reason) for output in generate(**eager)[0]] == [(7, "stop")]
    assert [output.token == 7 for output in generate(**eager, min_tokens=4)[0]] == [False] * 4 + [True]


def test_seeds_and_choices_give_different_draws(engine):
    first = Request("a", PROMPT, SamplingParams(max_tokens=20, seed=1))
    others = [replace(first, id="b", choice=1), replace(first, id="c", sampling=replace(first.sampling, seed=2))]
    assert len({tuple(o.token for o in outputs) for outputs in run_requests(engine, first, *others).values()}) == 3


def test_a_request_that_meets_nan_fails_alone_and_spoils_no_page(tiny_copy):
    weights = {name: weight.clone() for name, weight in load_file(tiny_copy / "model.safetensors").items()}
    weights["model.embed_tokens.weight"][200] = torch.nan
    save_file(weights, tiny_copy / "model.safetensors")
    engine = new_engine(tiny_copy, dtype="bfloat16")
    sampling = SamplingParams(max_tokens=8, logit_bias={200: -100.0})
    together = run_requests(engine, Request("bad", [200] * 14, sampling), Request("good", [1, 2, 3], sampling))
    assert [(output.token, output.finish_reason) for output in together["bad"]] == [(None, "error")]
    after = run_requests(engine, Request("x", [1, 2, 3], sampling), Request("y", [1, 2, 3], sampling))
    assert [o.token for o in after["x"]] == [o.token for o in after["y"]] == [o.token for o in together["good"]]
    assert together["good"][-1].finish_reason == "length"
