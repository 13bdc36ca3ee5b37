"""`/generate`, from its body through a real engine to its reply."""

import base64
import functools
import subprocess
import sys
from collections import defaultdict

import numpy as np
import pytest
import torch

from shoal.api.errors import ApiError
from shoal.api.frontend import Frontend
from shoal.api.sglang_generate import GenerateReply
from shoal.configs.engine import EngineConfig
from shoal.configs.settings import build_model_settings
from shoal.engine.request import TokenOutput
from shoal.models.config import read_model_config
from shoal.models.loading.checkpoint import Checkpoint
from tests.support.fakes.fake_accelerator import FakeAccelerator
from tests.support.harness.engines import new_engine, run_requests
from tests.support.harness.rank_processes import RankProcesses
from tests.support.models.checkpoints import EOS, TINY_VOCAB, oracle_logprobs

PROMPT = list(range(60, 110))
SMALL = {"max_num_seqs": 8, "max_num_batched_tokens": 24, "max_model_len": 256, "kv_cache_memory_bytes": 4 << 20}


@functools.cache
def frontend(folder):
    return Frontend(settings := build_model_settings({"model": str(folder)}), read_model_config(settings))


@functools.cache
def engine(folder):
    return new_engine(folder, **SMALL)


def generate(folder, sampling=None, through=None, **fields):
    sampling = {"max_new_tokens": 6, "sampling_seed": 3, "ignore_eos": True} | (sampling or {})
    reply = GenerateReply(frontend(folder), {"input_ids": PROMPT, "sampling_params": sampling} | fields)
    for outputs in (through or functools.partial(run_requests, engine(folder)))(
        *reply.output_processor.requests()
    ).values():
        reply.output_processor.process_outputs(outputs)
    return reply.build_materialized_body()


def ints(text):
    return np.frombuffer(base64.b64decode(text), np.int32)


def logits_of(model, result):
    with torch.no_grad():
        return model(torch.tensor([PROMPT + result["output_ids"]])).logits[0, len(PROMPT) - 1 : -1, :TINY_VOCAB]


def test_output_logprobs_are_after_temperature_and_the_prompts_are_not(seeded):
    folder, model = seeded("llama")
    for _ in range(2):
        result = generate(folder, {"temperature": 0.5}, return_logprob=True, logprob_start_len=40, top_logprobs_num=2)
    meta, expected = result["meta_info"], (logits_of(model, result) / 0.5).log_softmax(-1)
    logprobs, tokens, texts = zip(*meta["output_token_logprobs"], strict=True)
    assert (list(tokens), set(texts), meta["cached_tokens"]) == (result["output_ids"], {None}, 40)
    assert logprobs == pytest.approx(expected[range(6), tokens].tolist(), abs=3e-4)
    assert [[token for _, token, _ in top] for top in meta["output_top_logprobs"]] == expected.topk(2).indices.tolist()
    logprobs, tokens, _ = zip(*meta["input_token_logprobs"], strict=True)
    assert (logprobs[0], list(tokens)) == (None, PROMPT[40:])
    assert logprobs[1:] == pytest.approx(oracle_logprobs(model, PROMPT, TINY_VOCAB)[40:].tolist(), abs=3e-4)


def test_a_teacher_scores_with_no_new_token(tiny_folder):
    result = generate(tiny_folder, {"max_new_tokens": 0}, return_logprob=True, logprob_start_len=0)
    assert (result["output_ids"], len(result["meta_info"]["input_token_logprobs"])) == ([], len(PROMPT))
    assert result["meta_info"]["finish_reason"] == {"type": "length", "length": 0}


@pytest.mark.parametrize("filters", [{"top_p": 0.6}, {"top_p": 0.9, "top_k": 20}, {"min_p": 0.3}, {"temperature": 0}])
def test_the_allowed_tokens_are_reported_and_the_logprobs_sum_to_one_over_them(seeded, filters):
    folder, model = seeded("llama")
    result = generate(folder, filters | {"custom_params": {"return_top_p_token_ids": True}}, return_logprob=True)
    meta = result["meta_info"]
    assert result["output_ids"] == generate(folder, filters)["output_ids"]
    sets = np.split(ints(meta["top_p_token_ids"]), ints(meta["top_p_token_offsets"])[1:-1])
    for logits, allowed, (logprob, token, _) in zip(
        logits_of(model, result), sets, meta["output_token_logprobs"], strict=True
    ):
        ranked, ids = logits.topk(1 if "temperature" in filters else filters.get("top_k", TINY_VOCAB))
        chances = ranked.softmax(0)
        kept = (chances.cumsum(0) - chances < filters.get("top_p", 2)) & (
            chances >= filters.get("min_p", 0) * chances[0]
        )
        assert allowed.tolist() == sorted(ids[kept].tolist())
        assert logprob == pytest.approx(float(logits[token] - ranked[kept].logsumexp(0)), abs=3e-4)


def experts_of(model, tokens):
    """transformers' choices, as a set for each token and layer."""
    chosen = defaultdict(lambda: [[0] * model.config.num_experts_per_tok] * len(tokens))
    hooks = [
        layer.mlp.experts.register_forward_pre_hook(lambda _, given, i=i: chosen.update({i: given[1].tolist()}))
        for i, layer in enumerate(model.model.layers)
        if hasattr(layer.mlp, "experts")
    ]
    with torch.no_grad():
        model(torch.tensor([tokens]))
    for hook in hooks:
        hook.remove()
    return np.sort(np.stack([chosen[i] for i in range(3)], 1))


@pytest.mark.parametrize("family", ["qwen3_moe", "dots1"])
def test_routed_experts_are_those_of_transformers_for_every_token_but_the_last(seeded, family):
    folder, model = seeded(family)
    generate(folder)  # so that the prompt is cached
    first, second = generate(folder, {"n": 2}, return_routed_experts=True)
    for result in (first, second):
        routed = ints(result["meta_info"]["routed_experts"]).reshape(len(PROMPT) + 5, 3, 3)
        assert np.array_equal(np.sort(routed), experts_of(model, PROMPT + result["output_ids"][:-1]))
    whole = ints(first["meta_info"]["routed_experts"])
    for start in (40, 52):
        later = generate(folder, return_routed_experts=True, routed_experts_start_len=start)
        assert np.array_equal(ints(later["meta_info"]["routed_experts"]), whole[9 * start :])
    overlapped = functools.partial(run_requests, new_engine(folder, FakeAccelerator(), **SMALL))
    with RankProcesses(folder, pipeline_parallel_size=2, **SMALL) as ranks:
        for through in (ranks.run, overlapped):
            result = generate(folder, through=through, return_routed_experts=True)
            assert np.array_equal(ints(result["meta_info"]["routed_experts"]), whole)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_next"])
def test_routed_experts_use_the_prefix_cache_and_are_the_same_on_a_hit_or_a_miss(seeded, family):
    folder, _ = seeded(family)
    cached = new_engine(folder, **SMALL, async_scheduling=True)

    def ask(through_engine, prompt, **fields):
        run = functools.partial(run_requests, through_engine)
        result = generate(folder, through=run, input_ids=prompt, rid="a", return_routed_experts=True, **fields)
        return result, result["meta_info"].pop("cached_tokens")

    def assert_hits(num_tokens, prompt, **fields):
        engine(folder).cache.flush(engine(folder).runner.model_hash)
        result, num_cached = ask(cached, prompt, **fields)
        assert (result, 0) == ask(engine(folder), prompt, **fields)
        assert num_tokens // 16 * 16 <= num_cached <= num_tokens
        return result

    generate(folder, through=functools.partial(run_requests, cached))  # caches the KV, but not the experts
    prompt = [*PROMPT, *range(10)]
    first = assert_hits(0, prompt)
    assert_hits(48, prompt)
    assert_hits(64, [*prompt, *first["output_ids"], 1, 2, 3])  # a next turn
    if family == "qwen3_moe":  # a recurrent state is not kept at every page
        assert_hits(32, prompt, return_logprob=True, logprob_start_len=32, routed_experts_start_len=7)
        assert_hits(16, [*prompt[:20], 0, *prompt[21:]])


def test_experts_that_came_from_kept_kv_are_not_cached(seeded):
    folder, _ = seeded("qwen3_moe")
    other_weights = Checkpoint(read_model_config(EngineConfig(model=str(seeded("qwen3_moe", seed=1)[0]))).headers)
    updated = new_engine(folder, **SMALL)

    def update_midway(request):
        updated.add_request(request)
        updated.step()
        updated.runner.prepare_reload(other_weights, set(updated.model_config.headers))()
        updated.invalidate_kv_cache(keep=True)
        return run_requests(updated)

    def experts(through):
        return generate(folder, through=through, return_routed_experts=True, routed_experts_start_len=24)["meta_info"][
            "routed_experts"
        ]

    mixed = experts(update_midway)
    after = experts(functools.partial(run_requests, updated))
    updated.invalidate_kv_cache(keep=False)
    assert mixed != after == experts(functools.partial(run_requests, updated))


def test_a_batch_has_settings_and_a_name_for_each_prompt(tiny_folder):
    forced = {"logit_bias": {"97": 100}, "max_new_tokens": 9}
    samplings = [forced | {"stop": "aa"}, forced | {"stop": "aa", "no_stop_trim": True}, {"logit_bias": {EOS: 100}}]
    results = generate(tiny_folder, input_ids=None, text=["x", "y", "z"], sampling_params=samplings, rid="job")
    assert [(r["text"], r["output_ids"], r["meta_info"]["id"], r["meta_info"]["finish_reason"]) for r in results] == [
        ("", [97, 97], "job_0", {"type": "stop", "matched": "aa"}),
        ("aa", [97, 97], "job_1", {"type": "stop", "matched": "aa"}),
        ("", [EOS], "job_2", {"type": "stop", "matched": EOS}),
    ]
    assert len(generate(tiny_folder, sampling_params={"ignore_eos": True})["output_ids"]) == 128


def test_an_abort_before_the_first_token_still_answers(seeded):
    def abort(request):
        return {request.id: [TokenOutput(request.id, None, finish_reason="abort", weight_version="5")]}

    meta = generate(seeded("dots1")[0], through=abort, return_logprob=True, return_routed_experts=True)["meta_info"]
    assert meta["finish_reason"] == {"type": "abort", "message": "Abort before prefill"}
    assert (meta["output_token_logprobs"], meta["weight_version"], "routed_experts" in meta) == ([], "5", False)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"text": "a"}, "either text or input_ids"),
        ({"input_ids": []}, "empty"),
        ({"input_ids": [[1], []]}, "empty"),
        ({"input_ids": [1, "a"]}, "input_ids"),
        ({"input_ids": [[[1], [2]]]}, "input_ids"),
        ({"input_ids": [9999]}, "token id 9999"),
        ({"input_ids": [[1], [2]], "rid": ["one"]}, "rid must have one value"),
        ({"input_ids": [[1]] * 9, "sampling_params": {"n": 256}}, "over the limit"),
        ({"sampling_params": {"max_new_tokens": -1}}, "^max_new_tokens"),
        ({"sampling_params": {"structural_tag": "{}"}}, "'structural_tag' is not supported"),
        ({"sampling_params": {"custom_params": {"other": 1}}}, "'other' is not supported"),
        ({"image_data": ["data:"]}, "takes no images"),
        ({"lora_path": ["a", "b"]}, "lora_path"),
        ({"return_routed_experts": True}, "dense"),
        ({"token_ids_logprob": [1]}, "needs return_logprob"),
    ],
    ids=str,
)
def test_a_bad_body(tiny_folder, fields, cause):
    with pytest.raises(ApiError, match=cause):
        generate(tiny_folder, **fields)


def test_the_client_is_light_to_import():
    heavy = "{'torch', 'ray', 'pydantic', 'numpy'} & sys.modules.keys()"
    subprocess.run(
        [sys.executable, "-c", f"import shoal, sys; shoal.Client(); shoal.AsyncClient(); assert not {heavy}"],
        check=True,
    )
