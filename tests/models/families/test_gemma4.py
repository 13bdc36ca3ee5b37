"""Gemma 4's variants, its published forms, and the features that its two kinds of head could break."""

import json
import random
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.configs.layout import ParallelLayout, read_parallel_layout
from shoal.configs.settings import ModelSettings
from shoal.engine.request import Request, SamplingParams
from shoal.kernels.reference.backend import ReferenceBackend
from shoal.models.config import read_model_config
from shoal.models.families import read_spec
from shoal.models.shard import ModelShard
from shoal.ops.seeded.shapes import GEMMA4_E2B
from tests.support.fakes.fake_accelerator import FakeAccelerator
from tests.support.harness.engines import PaddedCpuBackend, new_engine, output_bits, run_requests
from tests.support.harness.local_fleet import async_test
from tests.support.harness.rank_processes import RankProcesses
from tests.support.harness.weight_updates import SMALL_SETTINGS, WeightUpdateHarness, sample_output
from tests.support.marks import long
from tests.support.models.adapters import load_adapters, make_peft_model, store_adapter
from tests.support.models.checkpoints import (
    TINY_VOCAB,
    assert_logprobs_match,
    logprobs_of,
    oracle_logprobs,
    tiny_checkpoint,
)
from tests.support.models.published_formats import unstack_experts
from tests.support.models.quantized import quantize_checkpoint

SAMPLING = SamplingParams(6, seed=1, logprobs=1, prompt_logprobs=0)
SCORED = Request("r", random.Random(0).choices(range(256), k=100), SAMPLING)
SETTINGS = {"max_num_batched_tokens": 40, "max_num_seqs": 32, "max_model_len": 128, "kv_cache_memory_bytes": 8 << 20}
VARIANTS = {
    "moe": {},
    "dense": {"enable_moe_block": False, "global_head_dim": 512, "attention_bias": True},
    "e2b": GEMMA4_E2B,
}
# The sizes of Gemma 4 26B-A4B and E2B, under the keys that they are published with.
A4B = {"model_type": "gemma4_text", "hidden_size": 2816, "intermediate_size": 2112, "num_attention_heads": 16}
A4B |= {"num_key_value_heads": 8, "num_global_key_value_heads": 2, "attention_k_eq_v": True}
A4B |= {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
A4B |= {"hidden_size_per_layer_input": 0}
E2B = {"model_type": "gemma4_text", "hidden_size": 1536, "intermediate_size": 6144, "num_key_value_heads": 1}
E2B |= {"num_hidden_layers": 35, "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7}
E2B |= {"num_kv_shared_layers": 20, "use_double_wide_mlp": True}


def variant(seeded, name):
    return seeded("gemma4_text", **VARIANTS[name])


@pytest.mark.parametrize("name", ["dense", "e2b"])
def test_a_variant_matches_transformers_and_keeps_its_bits(seeded, name):
    folder, oracle = variant(seeded, name)
    engine = new_engine(folder, **SETTINGS)
    cold = run_requests(engine, SCORED)["r"]
    assert_logprobs_match(oracle, SCORED.prompt, cold)
    warm = run_requests(engine, replace(SCORED, sampling=replace(SAMPLING, prompt_logprobs=None)))["r"]
    assert warm[0].prefill.cached_tokens == 96
    padded = new_engine(folder, PaddedCpuBackend(torch.float32), **SETTINGS | {"max_num_batched_tokens": 27})
    crowded = run_requests(padded, replace(SCORED, id="other", prompt=[9] * 17), SCORED)["r"]
    assert output_bits(cold) == output_bits(warm) == output_bits(crowded)


@pytest.mark.parametrize("name", ["moe", "e2b"])
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_an_adapter_on_every_matrix_matches_peft(seeded, tmp_path, name, backend):
    folder, base = variant(seeded, name)
    stacks = ["experts.gate_up_proj", "experts.down_proj"] if name == "moe" else None
    oracle = make_peft_model(base, tmp_path, spread=0.03, target_modules="all-linear", target_parameters=stacks)
    engine = new_engine(folder, ReferenceBackend(torch.float32) if backend == "reference" else None, **SETTINGS)
    (adapter,) = load_adapters(engine, store_adapter(tmp_path, folder))
    assert_logprobs_match(oracle, SCORED.prompt, run_requests(engine, replace(SCORED, adapter=adapter))["r"])


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        long("moe", {"pipeline_parallel_size": 2}),
        long("moe", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        long("e2b", {"tensor_parallel_size": 2}),
    ],
)
def test_on_two_ranks(seeded, name, layout):
    folder, oracle = variant(seeded, name)
    with RankProcesses(folder, **layout | SETTINGS) as ranks:
        assert_logprobs_match(oracle, SCORED.prompt, ranks.run(SCORED)["r"])


@pytest.mark.parametrize("name", ["moe", "e2b"])
def test_offloaded_weights_give_the_same_answer(seeded, name):
    folder, oracle = variant(seeded, name)
    engine = new_engine(folder, FakeAccelerator(torch.float32), cpu_offload_gb=0.004, **SETTINGS)
    assert_logprobs_match(oracle, SCORED.prompt, run_requests(engine, SCORED)["r"])


@pytest.mark.parametrize("name", ["dense", "e2b"])
def test_quantized_weights_and_kv_stay_close(seeded, name):
    folder, oracle = variant(seeded, name)
    outputs = run_requests(new_engine(folder, kv_cache_dtype="int8", quantization="int8", **SETTINGS), SCORED)["r"]
    expected = oracle_logprobs(oracle, SCORED.prompt + [output.token for output in outputs], TINY_VOCAB)
    assert 0 < (logprobs_of(outputs) - expected).abs().median() < 0.15


def test_ranks_that_share_a_full_attention_head_keep_their_pages_apart(seeded):
    spec = read_model_config(EngineConfig(model=str(variant(seeded, "moe")[0]))).spec
    first, second = (ModelShard(spec, ParallelLayout(tp_size=2), rank) for rank in range(2))
    assert first.kv_heads == second.kv_heads
    assert first.kv_page_heads != second.kv_page_heads


def test_experts_in_nvfp4_give_the_dequantized_model(tmp_path):
    plain = tmp_path / "plain"
    oracle = tiny_checkpoint(plain, "gemma4_text", moe_intermediate_size=96)
    unstack_experts(plain)
    dequantized = quantize_checkpoint(plain, tmp_path / "packed", "NVFP4A16")
    for name, weight in oracle.named_parameters():
        module, _, stack = name.rpartition(".")
        if module.endswith(".experts"):
            parts = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
            matrices = [dequantized[f"{module}.{expert}.{part}.weight"] for expert in range(12) for part in parts]
            weight.data = torch.cat(matrices).view_as(weight)
        else:
            weight.data = dequantized[name]
    engine = new_engine(tmp_path / "packed", **SETTINGS)
    assert {quant_format.kind for quant_format in engine.runner.model.expert_store.pool.codings} == {"fp4"}
    outputs = run_requests(engine, SCORED)["r"]
    expected = oracle_logprobs(oracle, SCORED.prompt + [output.token for output in outputs], TINY_VOCAB)
    assert (logprobs_of(outputs) - expected).abs().median() < 0.1


@async_test
async def test_stacked_experts_can_be_pushed_to_a_checkpoint_that_has_them_one_by_one(seeded, tmp_path):
    folder = shutil.copytree(variant(seeded, "moe")[0], tmp_path / "old")
    unstack_experts(folder)
    async with WeightUpdateHarness(folder, tmp_path) as bench:
        await bench.push(tiny_checkpoint(tmp_path / "new", "gemma4_text", seed=1))
        assert bench.answer() == sample_output(new_engine(tmp_path / "new", **SMALL_SETTINGS))


def test_the_unused_keys_and_values_of_layers_that_share_kv_are_ignored(seeded, tmp_path):
    original, oracle = variant(seeded, "e2b")
    folder = shutil.copytree(original, tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    for module in ("k_proj", "v_proj", "k_norm"):
        tensors[f"model.layers.2.self_attn.{module}.weight"] = -tensors[f"model.layers.0.self_attn.{module}.weight"]
    save_file(tensors, folder / "model.safetensors")
    assert_logprobs_match(oracle, SCORED.prompt, run_requests(new_engine(folder, **SETTINGS), SCORED)["r"])


@pytest.mark.parametrize(("published", "kv_elements"), [(A4B, [10240, 102400]), (E2B, [3072, 6144])])
def test_the_published_keys_mean_what_they_do_to_transformers(published, kv_elements):
    config = transformers.AutoConfig.for_model(**published)
    spec = read_spec(published)
    assert spec == read_spec(json.loads(config.to_json_string()))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    matrices = {name: weight.numel() for name, weight in model.named_parameters() if weight.dim() > 1}
    key_copies = [
        matrices[f"model.layers.{index}.self_attn.k_proj.weight"]
        for index, layer in enumerate(spec.layers)
        if layer.keys_as_values
    ]
    shard = ModelShard(spec, ParallelLayout(), 0)
    assert shard.num_params == sum(matrices.values()) + sum(key_copies)
    assert [shard.kv_elements_per_token(windowed) for windowed in (False, True)] == kv_elements


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_bidirectional_attention": "all"}, "looks both ways"),
        ({"per_layer_config": {"5": {"head_dim": 512}}}, "the same heads"),
        ({"per_layer_config": {"5": {"sliding_window": 9}}}, "sliding_window in config.json's per_layer_config"),
        ({"global_head_dim": 128}, "no wider"),
        ({"num_kv_shared_layers": 27}, "no full_attention layer with its own KV"),
        ({"num_kv_shared_layers": 6, "use_double_wide_mlp": True}, "use_double_wide_mlp"),
        ({"rope_parameters": {"rope_theta": 1e4}}, "need a rope_theta"),
    ],
)
def test_a_config_that_would_run_wrongly_is_refused(changes, cause):
    with pytest.raises(StartupError, match=cause):
        read_spec(A4B | changes)


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("moe", {"sparse_attention": "esa"}, "heads of one size"),
        ("moe", {"prefill_replicas": 1, "prefill_tensor_parallel_size": 2}, "KV heads differ"),
        ("e2b", {"pipeline_parallel_size": 2}, "per-layer inputs"),
    ],
)
def test_a_setting_that_would_run_wrongly_is_refused(seeded, name, settings, cause):
    with pytest.raises(StartupError, match=cause):
        config = ModelSettings(model=str(variant(seeded, name)[0]), **settings)
        ModelShard(read_model_config(config).spec, read_parallel_layout(config), 0)
