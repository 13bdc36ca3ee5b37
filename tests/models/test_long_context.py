"""Sparse attention, Blend and ReRoPE through the whole engine, against plain versions over transformers."""

import copy
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.engine.cache.keys import page_keys
from shoal.engine.request import Request, SamplingParams
from shoal.kernels.cpu.native import supported_isas
from shoal.models.config import read_model_config
from shoal.models.long_context.channels import read_top_channels, write_channel_importance
from shoal.models.long_context.policies import SPARSE_POLICIES
from tests.support.fakes.fake_accelerator import FakeAccelerator
from tests.support.fakes.fake_cuda_graphs import FakeGraphBackend
from tests.support.harness.engines import new_engine, output_bits, run_requests
from tests.support.harness.rank_processes import RankProcesses
from tests.support.marks import long
from tests.support.models import long_context_oracles as plain
from tests.support.models.adapters import load_adapters, make_peft_model, store_adapter
from tests.support.models.checkpoints import logprobs_of

SMALL = {"max_num_seqs": 8, "max_num_batched_tokens": 100, "kv_cache_memory_bytes": 16 << 20, "max_model_len": 600}
SAMPLING = SamplingParams(max_tokens=22, logprobs=1)
PROMPT = random.Random(0).choices(range(256), k=530)
LONG = Request("long", PROMPT[:395], SAMPLING, sparse_from=395)
SHORT = Request("short", PROMPT[100:130], SAMPLING, sparse_from=128)
BLENDED = Request("blended", PROMPT[:250], replace(SAMPLING, max_tokens=4), documents=((7, 90), (91, 99), (103, 249)))

DEVICES = [supported_isas()[0], *map(long, supported_isas()[1:]), "torch", long("triton")]


def on(device, folder, **settings):
    backend = {"torch": FakeAccelerator(late=True), "triton": FakeGraphBackend(torch.float32)}.get(device)
    return new_engine(folder, backend, **SMALL | settings, **{} if backend else {"cpu_isa": device})


@pytest.fixture(scope="module")
def policy_settings(tmp_path_factory):
    def make(policy, folder, **more):
        spec = read_model_config(EngineConfig(model=str(folder))).spec
        path = tmp_path_factory.mktemp("sway") / "file"
        write_channel_importance(
            path, np.random.default_rng(0).random((len(spec.layers), spec.num_kv_heads, spec.head_size), np.float32)
        )
        settings = {"sparse_attention": policy, "sparse_min_tokens": 128, "sparse_budget": 0.4} | more
        return settings | ({"sparse_calibration": str(path)} if policy == "double" else {})

    return make


def assert_as(model, attend, request, outputs):
    actual = logprobs_of(outputs)
    tokens = request.prompt + [output.token for output in outputs]
    torch.testing.assert_close(
        actual, plain.logprobs_with_attention(model, tokens, attend)[-len(actual) :], atol=3e-4, rtol=0
    )


def assert_sparse(engine, model, settings, request):
    """The others come first, so that its line is not the first."""
    outputs = run_requests(engine, SHORT, request)
    channels = engine.model_config.long_context.sparse_attention.channels
    channels = np.zeros((3, 2)) if channels is None else channels
    rule = (settings["sparse_attention"], request.sparse_from, 0.4, channels, settings.get("sparse_refresh", 1))
    assert_as(model, plain.sparse_oracle(*rule), request, outputs[request.id])
    assert_as(model, lambda layer, q, k, v: (plain.attention_scores(q, k), v), SHORT, outputs["short"])
    with pytest.raises(AssertionError):
        assert_as(model, lambda layer, q, k, v: (plain.attention_scores(q, k), v), request, outputs[request.id])


@pytest.mark.parametrize("policy", SPARSE_POLICIES)
@pytest.mark.parametrize("device", DEVICES[:-1])
def test_each_policy_keeps_the_pages_that_its_plain_rule_does(seeded, policy_settings, policy, device):
    folder, model = seeded("llama")
    settings = policy_settings(policy, folder)
    assert_sparse(on(device, folder, **settings), model, settings, LONG)


@pytest.mark.parametrize(("policy", "refresh"), [("esa", 5), ("kvstar", 8)])
def test_a_choice_lasts_until_its_refresh(seeded, policy_settings, policy, refresh):
    folder, model = seeded("llama")
    settings = policy_settings(policy, folder, sparse_refresh=refresh)
    assert_sparse(on(DEVICES[0], folder, **settings), model, settings, LONG)


@pytest.mark.parametrize("device", DEVICES[-2:])
def test_offload_with_prefetch_as_on_a_gpu(seeded, policy_settings, device):
    folder, model = seeded("llama")
    settings = policy_settings("gsa", folder, sparse_offload_bytes=1 << 20, kv_cache_memory_bytes=800_000)
    engine = on(device, folder, **settings, max_num_batched_tokens=400)
    assert_sparse(engine, model, settings, replace(LONG, sampling=replace(SAMPLING, max_tokens=7)))
    listed, copied = engine.runner.model.sparse_attention.transfer_counts()
    assert engine.runner.kv_memory.num_device_cache_pages < len(LONG.prompt) // 16 and 0 < copied < listed


@pytest.mark.parametrize("policy", SPARSE_POLICIES)
@pytest.mark.parametrize("family", ["llama", *map(long, ("gpt_oss", "gemma2", "qwen3_5_text"))])
def test_a_full_budget_gives_the_bits_of_dense_attention(seeded, policy_settings, policy, family):
    folder = seeded(family)[0]
    requests = (LONG, SHORT)
    dense = run_requests(new_engine(folder, **SMALL, dtype="bfloat16"), *requests)
    sparse = run_requests(
        new_engine(folder, **SMALL | policy_settings(policy, folder, sparse_budget=1), dtype="bfloat16"), *requests
    )
    assert [output_bits(sparse[request.id]) for request in requests] == [
        output_bits(dense[request.id]) for request in requests
    ]


@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_offload_changes_no_bit_however_few_copies_fit(seeded, policy_settings, cache):
    folder = seeded("llama")[0]
    settings = SMALL | policy_settings("esa", folder, dtype="bfloat16", kv_cache_dtype=cache)
    expected = run_requests(new_engine(folder, **settings), LONG, SHORT)
    shares = []
    for memory in (450_000, 700_000, 16 << 20):
        engine = new_engine(folder, **settings | {"sparse_offload_bytes": 500_000, "kv_cache_memory_bytes": memory})
        assert {name: output_bits(outputs) for name, outputs in run_requests(engine, LONG, SHORT).items()} == {
            name: output_bits(outputs) for name, outputs in expected.items()
        }
        listed, copied = engine.runner.model.sparse_attention.transfer_counts()
        shares.append(copied / listed)
    assert shares[0] > shares[-1] < 0.3


def test_sparse_and_blended_pages_never_serve_an_exact_request(seeded, policy_settings):
    folder = seeded("llama")[0]
    engine = new_engine(folder, **SMALL | policy_settings("hash", folder), blend=True)
    dense = new_engine(folder, **SMALL)
    made = run_requests(engine, LONG)["long"]
    following = Request("next", LONG.prompt + [output.token for output in made], replace(SAMPLING, max_tokens=1))
    (output,) = run_requests(engine, following)["next"]
    assert output.prefill.cached_tokens == 384 and output_bits([output]) == output_bits(
        run_requests(dense, following)["next"]
    )

    run_requests(engine, replace(BLENDED, cache_salt="apart"))
    exact = replace(BLENDED, cache_salt="apart", documents=())
    outputs = run_requests(engine, exact)["blended"]
    assert outputs[0].prefill.cached_tokens == 0 and output_bits(outputs) == output_bits(
        run_requests(dense, exact)["blended"]
    )
    assert (
        engine.runner.model_hash != dense.runner.model_hash == new_engine(folder, **SMALL, blend=True).runner.model_hash
    )


def test_summaries_and_copies_follow_pages_that_come_from_outside(seeded, policy_settings):
    folder = seeded("llama")[0]
    settings = SMALL | policy_settings("esa", folder, sparse_offload_bytes=2 << 20)
    source = new_engine(folder, **settings)
    target = new_engine(folder, **settings)
    other = PROMPT[::-1][:395]
    expected = run_requests(source, LONG)["long"]
    run_requests(target, replace(LONG, prompt=other))  # so that the same page numbers have summaries and copies
    keys = page_keys(source.runner.model_hash, LONG, 16)
    target.cache.flush(target.runner.model_hash)
    blank = target.cache.allocate_for_transfer(24)
    target.runner.kv_memory.pools[0].write_pages(
        blank,
        source.runner.kv_memory.pools[0].read_pages(source.cache.pin_prefix(keys)),
    )
    target.cache.unpin(blank, zip(keys, blank, strict=True))
    actual = run_requests(target, LONG)["long"]
    assert actual[0].prefill.cached_tokens == 384 and output_bits(actual) == output_bits(expected)


@pytest.mark.parametrize("device", DEVICES)
def test_blend_runs_the_rows_that_its_plain_version_does(seeded, device):
    folder, model = seeded("llama", num_hidden_layers=4)
    engine = on(device, folder, blend=True)
    for share in (0.2, 0)[: 2 - (device == "triton")]:
        outputs = run_requests(engine, replace(BLENDED, recompute_ratio=share))["blended"]
        assert_as(model, plain.blend_oracle(model, BLENDED.prompt, BLENDED.documents, share), BLENDED, outputs)
        assert outputs[0].prefill.cached_tokens == (0 if share else 79 + 137)


def test_blend_with_full_recompute_gives_the_bits_of_a_plain_prefill(seeded):
    engine = new_engine(seeded("llama", num_hidden_layers=4)[0], **SMALL, blend=True, dtype="bfloat16")
    blended, exact, reused = (
        output_bits(run_requests(engine, replace(BLENDED, **fields))["blended"])
        for fields in ({"recompute_ratio": 1.0}, {"documents": ()}, {})
    )
    assert blended == exact != reused


def test_documents_are_hits_in_any_order_and_that_changes_no_bit(seeded):
    folder = seeded("llama", num_hidden_layers=4)[0]
    first = PROMPT[:95]
    second = PROMPT[200:263]
    warm, cold = (new_engine(folder, **SMALL, blend=True, dtype="bfloat16") for _ in range(2))
    run_requests(warm, replace(BLENDED, prompt=[1, 2, *first, 3, *second, 4], documents=((2, 97), (98, 161))))
    request = replace(BLENDED, prompt=[9, *second, 6, *first, 5], documents=((1, 64), (65, 160)), recompute_ratio=0.25)
    outputs = run_requests(warm, request)["blended"]
    assert outputs[0].prefill.cached_tokens == 158 - round(158 / 4)
    assert output_bits(outputs) == output_bits(run_requests(cold, request)["blended"])
    assert run_requests(warm, replace(request, cache_salt="other"))["blended"][0].prefill.cached_tokens == 0


def test_a_prompt_that_was_blended_is_not_blended_again(seeded):
    engine = new_engine(seeded("llama", num_hidden_layers=4)[0], **SMALL, blend=True)
    first = output_bits(run_requests(engine, BLENDED)["blended"])
    rows = engine.stats().work.rows
    assert output_bits(run_requests(engine, BLENDED)["blended"]) == first and engine.stats().work.rows - rows == 10 + 3


def test_a_document_in_the_prompts_last_page_leaves_each_sample_its_own_pages(seeded):
    engine = new_engine(seeded("llama")[0], **SMALL, blend=True)
    for seed in (1, 2):
        request = Request("a", PROMPT[:42], replace(SAMPLING, seed=seed), documents=((34, 39),))
        assert output_bits(run_requests(engine, request)["a"]) == output_bits(
            run_requests(engine, replace(request, cache_salt=str(seed)))["a"]
        )


def test_a_request_does_not_wait_for_a_starved_one_that_blends_the_same_prompt(seeded):
    engine = new_engine(seeded("llama")[0], **SMALL | {"max_num_seqs": 2}, blend=True)
    engine.add_request(replace(BLENDED, id="low", priority=5))
    engine.step()
    for name in "ab":
        engine.add_request(Request(name, [1], SamplingParams(max_tokens=200)))
    engine.add_request(replace(BLENDED, id="high", priority=-5))
    assert "high" in [output.id for _ in range(15) for output in engine.step()]


@pytest.mark.parametrize("device", [DEVICES[0], "torch"])
def test_all_of_it_sleeps_and_wakes(seeded, policy_settings, device):
    folder = seeded("llama")[0]
    requests = (LONG, replace(BLENDED, sparse_from=250))
    engine = on(device, folder, **policy_settings("gsa", folder, blend=True, sparse_offload_bytes=2 << 20))
    before = run_requests(engine, *requests)
    engine.runner.set_asleep({"kv_cache"})
    engine.runner.set_asleep(set())
    engine.invalidate_kv_cache(keep=False)
    assert {name: output_bits(outputs) for name, outputs in run_requests(engine, *requests).items()} == {
        n: output_bits(o) for n, o in before.items()
    }


def test_with_an_adapter_and_int8_weights_the_bits_are_those_of_a_request_alone(seeded, policy_settings, tmp_path):
    folder, base = seeded("llama", num_hidden_layers=4)
    make_peft_model(base, tmp_path)
    stored = store_adapter(tmp_path, folder)
    settings = SMALL | policy_settings("kvstar", folder, blend=True, quantization="int8")
    crowded = new_engine(folder, **settings)
    quiet = new_engine(folder, **settings | {"max_num_batched_tokens": 7})
    (adapter,) = load_adapters(crowded, stored)
    _ = load_adapters(quiet, stored)
    plain = [LONG, replace(BLENDED, recompute_ratio=0.2, sparse_from=250)]
    requests = plain + [replace(request, id=f"adapted {request.id}", adapter=adapter) for request in plain]
    together = run_requests(crowded, *requests)
    assert output_bits(together["long"]) != output_bits(together["adapted long"])
    for request in requests:
        resumed = replace(request, output=[together[request.id][0].token])
        assert output_bits(run_requests(quiet, resumed)[request.id]) == output_bits(together[request.id][1:])


def test_blend_uses_the_requests_adapter(seeded, tmp_path):
    folder, base = seeded("llama", num_hidden_layers=4)
    model = make_peft_model(base, tmp_path)
    engine = new_engine(folder, **SMALL, blend=True)
    (adapter,) = load_adapters(engine, store_adapter(tmp_path, folder))
    model = copy.deepcopy(model).merge_and_unload()
    run_requests(engine, BLENDED)
    outputs = run_requests(engine, replace(BLENDED, adapter=adapter, recompute_ratio=0.2))["blended"]
    assert_as(model, plain.blend_oracle(model, BLENDED.prompt, BLENDED.documents, 0.2), BLENDED, outputs)


def test_the_warmup_of_an_accelerator_covers_them(seeded, policy_settings):
    class WarmingUp(FakeAccelerator):
        def kv_room(self, warm_up):
            warm_up()
            return super().kv_room(warm_up)

    folder = seeded("llama")[0]
    request = replace(BLENDED, sparse_from=250)
    settings = SMALL | policy_settings("gsa", folder, blend=True, sparse_offload_bytes=2 << 20)
    actual, expected = (
        run_requests(new_engine(folder, backend, **settings), request)["blended"] for backend in (WarmingUp(), None)
    )
    torch.testing.assert_close(logprobs_of(actual), logprobs_of(expected), atol=3e-4, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_rerope_runs_past_the_trained_length_as_its_plain_version_does(seeded, device):
    folder, model = seeded("llama", max_position_embeddings=200)
    length = 270 if device == "triton" else 530
    request = Request("a", PROMPT[:length], replace(SAMPLING, max_tokens=3, prompt_logprobs=0))
    assert_as(
        model, plain.rerope_oracle(model, 70), request, run_requests(on(device, folder, rerope_window=70), request)["a"]
    )


def test_within_its_window_rerope_gives_the_plain_bits(seeded):
    folder = seeded("llama")[0]
    rerope, plain = (new_engine(folder, **SMALL, dtype="bfloat16", rerope_window=window) for window in (420, None))
    assert output_bits(run_requests(rerope, LONG)["long"]) == output_bits(run_requests(plain, LONG)["long"])


@pytest.mark.parametrize("layout", ["tensor_parallel_size", long("pipeline_parallel_size")])
def test_a_group_of_ranks_blends_and_attends_sparsely_as_one_does(seeded, policy_settings, layout):
    folder = seeded("llama", num_hidden_layers=4)[0]
    settings = SMALL | policy_settings("double", folder, blend=True, sparse_offload_bytes=4 << 20, sparse_refresh=3)
    requests = [LONG, replace(BLENDED, recompute_ratio=0.2, sparse_from=250)]
    expected = run_requests(new_engine(folder, **settings), *requests)
    with RankProcesses(folder, **settings, **{layout: 2 if "tensor" in layout else 3}) as ranks:
        for name, outputs in ranks.run(*requests).items():
            torch.testing.assert_close(logprobs_of(outputs), logprobs_of(expected[name]), atol=3e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", {"sparse_budget": 0.5}, "--sparse-budget needs --sparse-attention"),
        ("llama", {"sparse_attention": "double"}, "shoal calibrate --sparse-attention double"),
        ("llama", {"sparse_attention": "double", "sparse_calibration": "/none"}, "there is no file"),
        ("llama", {"sparse_attention": "esa", "rerope_window": 64}, "loses the distances"),
        ("llama", {"sparse_attention": "esa", "sparse_offload_bytes": 9999}, "raise --sparse-offload-bytes"),
        ("llama", {"sparse_attention": "esa", "sparse_offload_bytes": 1 << 30}, "raise --kv-cache-memory-bytes"),
        ("llama", {"blend": True, "kv_cache_memory_bytes": 1 << 20}, "one full context needs"),
        ("llama", {"blend": True, "data_parallel_size": 2}, "engines step together"),
        ("llama", {"rerope_window": 1024}, "below the trained length of 1024"),
        ("llama", {"rerope_window": 64, "max_model_len": 20000}, "limit of 16384"),
        ("deepseek_v3", {"sparse_attention": "esa"}, "keeps latents"),
        ("mistral", {"sparse_attention": "esa"}, "no layer of this model attends to its whole past"),
        ("gemma2", {"blend": True}, "keep no whole document"),
        ("gemma2", {"rerope_window": 64}, "sliding windows"),
    ],
)
def test_what_cannot_work_is_refused_at_start_up(seeded, family, settings, message):
    with pytest.raises(StartupError, match=message):
        new_engine(seeded(family)[0], **SMALL | settings)


def test_a_calibration_file_of_the_first_format_opens_and_others_are_refused(seeded, tmp_path):
    spec = read_model_config(EngineConfig(model=str(seeded("llama")[0]))).spec
    stored = Path(__file__).parents[1] / "data/sway-1"
    assert read_top_channels(stored, spec, 3)[2, 1].tolist() == [29, 30, 31]
    with pytest.raises(StartupError, match="for another model"):
        read_top_channels(stored, replace(spec, num_kv_heads=3), 3)
    later = tmp_path / "later"
    later.write_bytes(stored.read_bytes().replace(b'calibration":"1"', b'calibration":"2"'))
    with pytest.raises(StartupError, match="format version 2"):
        read_top_channels(later, spec, 3)
    with pytest.raises(StartupError, match="was not written by"):
        read_top_channels(stored.with_name("calibration-1"), spec, 3)
