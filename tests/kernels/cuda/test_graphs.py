"""The whole engine on the CUDA kernels, with the default settings and every step replayed from a graph."""

import functools
import random
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
import torch

from shoal.engine.request import PoolingParams, Request, SamplingParams
from shoal.kernels.cuda.attention import triton_attention
from shoal.kernels.cuda.attention.job_planner import AttentionJobList
from shoal.models.families import FAMILIES
from shoal.models.families.encoders import ENCODERS
from tests.support.fakes.fake_cuda_graphs import FakeGraphBackend, graph_launch_stats
from tests.support.harness.engines import new_engine, output_bits, run_requests
from tests.support.harness.rank_processes import RankProcesses
from tests.support.marks import exhaustive, long
from tests.support.models import draft_heads
from tests.support.models.adapters import load_adapters, make_peft_model, store_adapter
from tests.support.models.checkpoints import (
    TINY_VOCAB,
    assert_logprobs_match,
    logprobs_of,
    oracle_logprobs,
    tiny_checkpoint,
)
from tests.support.models.images import VISION_SHAPES, image_request, noise_image

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy, about masked elements

SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 64, "max_model_len": 128, "kv_cache_memory_bytes": 8 << 20}
DRAFTING = {"speculative_length": "fixed", "num_speculative_tokens": 2}
SAMPLING_KERNELS = {
    "feed_kernel",
    "sample_summary_kernel",
    "sample_kernel",
    "logprobs_summary_kernel",
    "logprobs_kernel",
}
# Among two tokens, a drafter is often right and often wrong.
NARROW = SamplingParams(max_tokens=5, logprobs=2, logit_bias={7: 30, 9: 30})


def two_layers(family):
    """Shortens a family's shape, unless that lists its layers."""
    lists_layers = family.startswith(("nemotron_h", "gemma4_text", "minimax_m3", "qwen4_moe"))
    return {} if lists_layers else {"num_hidden_layers": 2}


def request(name, length, seed=0, sampling=NARROW):
    prompt = random.Random(length).choices(range(256), k=length)
    return Request(name, [*prompt, 7, 7, 9, 9, 7, 7], replace(sampling, seed=seed), cache_salt=name)


def run_arriving(engine, requests, rng):
    """The requests arrive a random number of steps apart, so that prompts join steps that decode."""
    outputs = defaultdict(list)
    for arriving in requests:
        engine.add_request(arriving)
        for _ in range(rng.randrange(3)):
            for output in engine.step():
                outputs[output.id].append(output)
    for name, rest in run_requests(engine).items():
        outputs[name] += rest
    return outputs


def assert_only_sampling_was_launched(engine):
    """Sampling follows the graph, since each request's processors may edit the logits first."""
    replays, kernels = graph_launch_stats(engine.runner)
    assert kernels <= SAMPLING_KERNELS
    assert replays >= engine.stats().work.steps > 0


# DeepSeek-V4's attention has a program for each token, so a whole model of it takes minutes in the interpreter.
INTERPRETED_FAMILIES = [name for name, family in FAMILIES.items() if not family.compressed_attention]
QUICKEST_FAMILIES = ("gpt_oss", "qwen3_vl", "gemma3")


def by_cost(families):
    return [name if name == "llama" else (long if name in QUICKEST_FAMILIES else exhaustive)(name) for name in families]


@pytest.mark.timeout(900)
@pytest.mark.parametrize("family", by_cost(INTERPRETED_FAMILIES))
def test_a_family_matches_transformers_and_keeps_its_bits_in_random_traffic(seeded, family, tmp_path):
    folder, oracle = seeded(family, **two_layers(family))
    scored = request("scored", 44, sampling=SamplingParams(max_tokens=2, logprobs=0, prompt_logprobs=0))
    exact = new_engine(folder, FakeGraphBackend(torch.float32), **SMALL | {"max_num_seqs": 32, "max_loras": 0})
    assert_logprobs_match(oracle, scored.prompt, run_requests(exact, scored)["scored"])

    tuned = make_peft_model(oracle, tmp_path, target_modules=["o_proj"])
    stored = store_adapter(tmp_path, folder)
    plain = request("plain", 42)
    with_adapter = replace(request("adapted", 5), adapter=stored[0])
    quiet = new_engine(folder, FakeGraphBackend(torch.float16), **SMALL)
    load_adapters(quiet, stored)
    alone = {}
    for sent, model in ((plain, oracle), (with_adapter, tuned)):
        outputs = run_requests(quiet, sent)[sent.id]
        expected = oracle_logprobs(model, sent.prompt + [output.token for output in outputs], TINY_VOCAB)
        # Against float32, float16 may give a token another expert.
        assert (logprobs_of(outputs) - expected[-len(outputs) :]).abs().median() < 0.02
        alone[sent.id] = output_bits(outputs)

    # In a crowd, in other chunks, with drafts, and resumed, which puts decoded tokens through a prompt's kernels.
    rng = random.Random(family)
    drafter = rng.choice(["ngram", str(seeded("llama", num_hidden_layers=1)[0])])
    # Drafts take only the token and sequence budgets that a step has left.
    room = {"max_num_batched_tokens": rng.randrange(17, 33), "max_num_seqs": 8}
    busy = new_engine(folder, FakeGraphBackend(torch.float16), speculative=drafter, **SMALL | DRAFTING | room)
    load_adapters(busy, stored)
    resumed = replace(plain, id="resumed", cache_salt="resumed", output=[token for token, _, _ in alone["plain"][:2]])
    last = request("last", rng.randrange(8), seed=1, sampling=replace(NARROW, max_tokens=8))  # it outlasts the prompts
    outputs = run_arriving(busy, [*rng.sample([plain, with_adapter, resumed], 3), last], rng)
    assert {name: output_bits(outputs[name]) for name in alone} == alone
    assert output_bits(outputs["resumed"]) == alone["plain"][2:]
    assert busy.stats().drafts.num_draft_tokens > 0
    for engine in (exact, quiet, busy):
        assert_only_sampling_was_launched(engine)


@pytest.mark.parametrize("drafter", ["eagle", long("model"), *map(exhaustive, ("eagle3", "mtp deepseek", "mtp qwen"))])
def test_a_learned_drafter_runs_in_graphs_and_drafts_as_it_does_without_them(drafter, tmp_path):
    family = {"mtp deepseek": "deepseek_v3", "mtp qwen": "qwen3_next"}.get(drafter, "llama")
    folder = tmp_path / "target"
    target = tiny_checkpoint(folder, family, num_hidden_layers=8 if drafter == "eagle3" else 2).requires_grad_(False)
    flag = str(folder)
    if drafter.startswith("mtp"):
        draft_heads.add_mtp_head(target, folder)
        flag = "mtp"
    elif drafter != "model":
        save = draft_heads.save_eagle if drafter == "eagle" else draft_heads.save_eagle3_with_reference
        save(target, tmp_path / "head")
        flag = str(tmp_path / "head")
    traffic = [request(str(length), length, sampling=replace(NARROW, max_tokens=6)) for length in (14, 0)]
    make_peft_model(target, tmp_path / "adapter", target_modules=["o_proj"])
    stored = store_adapter(tmp_path / "adapter", folder)
    traffic[1] = replace(traffic[1], adapter=stored[0])

    def serve(backend, **settings):
        engine = new_engine(folder, backend, speculative=flag, **SMALL | DRAFTING | settings)
        load_adapters(engine, stored)
        drafter = engine.runner.drafter
        sample = drafter._sample
        seen = []

        def recording_sample(tips, logits):
            seen.append(logits.clone())
            return sample(tips, logits)

        drafter._sample = recording_sample
        outputs = run_arriving(engine, traffic, random.Random(0))
        return engine, {name: output_bits(generated) for name, generated in outputs.items()}, torch.cat(seen)

    engine, outputs, logits = serve(FakeGraphBackend(torch.float16))
    _, expected_outputs, expected_logits = serve(FakeGraphBackend(torch.float16), enforce_eager=True)
    assert outputs == expected_outputs
    assert torch.equal(logits, expected_logits)
    assert engine.stats().drafts.num_draft_tokens > 0
    assert_only_sampling_was_launched(engine)


@pytest.mark.parametrize("family", by_cost(VISION_SHAPES))
def test_images_enter_a_graph(seeded, family):
    folder = seeded(family)[0]
    chat = image_request(folder, "a", noise_image(60, 40))
    seeing = replace(chat, sampling=replace(chat.sampling, max_tokens=2))
    settings = SMALL | {"max_model_len": 336, "max_loras": 0}
    expected = run_requests(new_engine(folder, **settings), seeing)[seeing.id]
    engine = new_engine(folder, FakeGraphBackend(torch.float32), **settings)
    outputs = run_requests(engine, seeing)[seeing.id]
    torch.testing.assert_close(logprobs_of(outputs), logprobs_of(expected), atol=3e-4, rtol=0)
    text = request("text", 3, sampling=replace(NARROW, max_tokens=2))
    assert output_bits(run_requests(engine, text, replace(seeing, cache_salt="crowd"))[seeing.id]) == output_bits(
        outputs
    )
    assert_only_sampling_was_launched(engine)


@pytest.mark.parametrize("family", ENCODERS)
def test_an_encoder_matches_transformers_and_keeps_its_bits_in_a_crowd(seeded, family):
    shape = {"hidden_dim": 176} if family == "distilbert" else {}
    folder, oracle = seeded(family, kind="AutoModelForSequenceClassification", num_labels=3, **shape)
    engine = new_engine(folder, FakeGraphBackend(torch.float32), **SMALL | {"max_model_len": 64, "max_loras": 0})
    crowd = [Request(str(length), list(range(5, 5 + length)), pooling=PoolingParams()) for length in (1, 12)]
    together = run_requests(engine, *crowd)
    vector = run_requests(engine, crowd[1])["12"][0].pooled
    assert vector == together["12"][0].pooled
    expected = oracle(torch.tensor([crowd[1].prompt])).logits[0].detach()
    np.testing.assert_allclose(np.frombuffer(vector, np.float32), expected, atol=2e-4)
    assert_only_sampling_was_launched(engine)


@pytest.mark.long
@pytest.mark.parametrize(
    "layout",
    [
        {"tensor_parallel_size": 2},
        {"pipeline_parallel_size": 2},
        {"data_parallel_size": 2, "enable_expert_parallel": True},
    ],
    ids=["tensor-parallel", "pipeline-parallel", "data-parallel"],
)
def test_several_ranks_replay_every_step_and_keep_their_bits(seeded, layout):
    """With two engines, one decodes or idles while the other has a prompt, and both must replay the same bucket."""
    folder, oracle = seeded("qwen3_moe", num_hidden_layers=2)
    crowd = [request("short", 0), request("long", 70, sampling=replace(NARROW, max_tokens=3))]
    with RankProcesses(
        folder, make_backend=functools.partial(FakeGraphBackend, torch.float16), **SMALL | layout
    ) as ranks:
        together = ranks.run(*crowd)
        for sent in crowd:
            outputs = ranks.run(replace(sent, cache_salt="alone"))[sent.id]
            assert output_bits(outputs) == output_bits(together[sent.id])
            expected = oracle_logprobs(oracle, sent.prompt + [output.token for output in outputs], TINY_VOCAB)
            assert (logprobs_of(outputs) - expected[-len(outputs) :]).abs().mean() < 0.02
        for replays, kernels in ranks.call("ask", graph_launch_stats):
            assert replays > 10
            assert kernels <= SAMPLING_KERNELS


def test_samples_of_a_long_prompt_share_its_splits_and_keep_their_bits(seeded, monkeypatch):
    """Among them are narrow and wide shared jobs, and sequences for whose partial results there is no room."""
    folder = seeded("llama", num_hidden_layers=1, num_attention_heads=4, num_key_value_heads=1)[0]
    sampling = SamplingParams(max_tokens=2, logprobs=1)
    samples = [
        replace(request(f"{length}/{seed}", length, seed, sampling), cache_salt="")
        for length, count in ((520, 7), (530, 3))
        for seed in range(count)
    ]
    settings = {"max_num_seqs": 10, "max_num_batched_tokens": 1280, "max_loras": 0, "kv_cache_memory_bytes": 4 << 20}
    plans = []
    plan_jobs = triton_attention.plan_jobs
    monkeypatch.setattr(triton_attention, "plan_jobs", lambda *given: plans.append(plan_jobs(*given)) or plans[-1])

    engine = new_engine(folder, FakeGraphBackend(torch.float16), **settings)
    together = {name: output_bits(outputs) for name, outputs in run_requests(engine, *samples).items()}
    assert (0, 11, 1) in [plan.job_counts for plan in plans]  # ten unshared splits, one shared by 3, one by 7
    for sample in (samples[6], samples[9]):
        assert output_bits(run_requests(engine, sample)[sample.id]) == together[sample.id]

    monkeypatch.setattr(triton_attention, "PARTIAL_BYTES", 5 * 4 * 4 * (32 + 4))
    cramped = new_engine(folder, FakeGraphBackend(torch.float16), **settings)
    assert {name: output_bits(outputs) for name, outputs in run_requests(cramped, *samples).items()} == together
    assert plans[-1].job_counts[AttentionJobList.TILES] > 0
    assert_only_sampling_was_launched(cramped)
