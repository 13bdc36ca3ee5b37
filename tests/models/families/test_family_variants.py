"""Families' options and RoPE scalings against transformers, on seeded checkpoints."""

import json
import random
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from shoal.actors.weights.checkpoint_folders import list_checkpoint_files
from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.engine.engine import Engine
from shoal.engine.request import Request, SamplingParams
from shoal.kernels.reference.backend import ReferenceBackend
from shoal.models.families import FAMILIES, read_spec
from shoal.models.layers.rope import build_rope_tables
from shoal.ops.seeded.shapes import FAMILY_SHAPES, ORACLE_FAMILIES
from tests.support.harness.engines import new_engine, run_requests
from tests.support.harness.local_fleet import async_test
from tests.support.harness.weight_updates import SMALL_SETTINGS, WeightUpdateHarness, sample_output
from tests.support.models.checkpoints import (
    HYBRID_SHAPES,
    MOE_SHAPES,
    assert_logprobs_match,
    edit_json,
    tiny_checkpoint,
)

PROMPT = random.Random(0).choices(range(256), k=300)


def scaled(rope_type, **parameters):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 5000.0, **parameters}}


TRAINED = {"original_max_position_embeddings": 128}
CASES = {
    "llama, tied, with biases": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama, sharded": ("llama", {"shard": "200KB"}),
    "llama, one KV head per query head": ("llama", {"num_key_value_heads": 6, "head_dim": 16}),
    "mistral, with no window": ("mistral", {"sliding_window": None}),
    "qwen2, upper layers windowed": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 45, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {"tie_word_embeddings": True}),
    "qwen3, with biases": ("qwen3", {"attention_bias": True}),
    "glm, whole heads turn": ("glm", {"attention_bias": False} | scaled("default", partial_rotary_factor=1.0)),
    "glm4_moe, with yarn": ("glm4_moe", scaled("yarn", factor=8.0, partial_rotary_factor=0.5, **TRAINED)),
    "gemma2, with no caps": ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
    "deepseek_v2, with no groups": ("deepseek_v2", {"topk_method": "greedy", "q_lora_rank": 48}),
    "deepseek_v3, not interleaved": ("deepseek_v3", {"rope_interleave": False}),
    "deepseek_v32, choosing past a split": ("deepseek_v32", {"index_topk": 270}),
    "llama, with GELU": ("llama", {"hidden_act": "gelu_pytorch_tanh", "mlp_bias": True}),
    "qwen3_moe, normalized, every other layer": (
        "qwen3_moe",
        {"norm_topk_prob": True, "decoder_sparse_step": 2, "mlp_only_layers": []},
    ),
    "qwen2_moe, with GELU": ("qwen2_moe", {"hidden_act": "gelu_pytorch_tanh"}),
    "dots1, one group": ("dots1", {"n_group": 1, "topk_group": 1, "norm_topk_prob": False}),
    "falcon_h1, with no norm": ("falcon_h1", {"mamba_rms_norm": False, "mamba_conv_bias": False, "mamba_d_conv": 2}),
    "falcon_h1, norm first": ("falcon_h1", {"mamba_norm_before_gate": True, "mamba_n_groups": 3, "mlp_bias": True}),
    "nemotron_h, no attention": ("nemotron_h", {"hybrid_override_pattern": "MM-", "time_step_limit": [0.5, 0.9]}),
    "linear": ("llama", scaled("linear", factor=4.0)),
    "llama3": ("llama", scaled("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **TRAINED)),
    "yarn": ("qwen3", scaled("yarn", factor=8.0, **TRAINED)),
    "yarn, tuned": (
        "qwen2",
        scaled(
            "yarn", factor=8.0, beta_fast=8.0, beta_slow=2.0, mscale=1.0, mscale_all_dim=0.5, truncate=False, **TRAINED
        ),
    ),
    "longrope": (
        "llama",
        scaled("longrope", short_factor=[1.0] * 16, long_factor=[1 + i / 2 for i in range(16)], **TRAINED),
    ),
}


def assert_matches(engine, oracle, generate=20):
    sampling = SamplingParams(max_tokens=generate, seed=1, logprobs=0, prompt_logprobs=0)
    assert_logprobs_match(oracle, PROMPT, run_requests(engine, Request("r", PROMPT, sampling))["r"])


@pytest.mark.parametrize("case", CASES)
def test_matches_transformers(tmp_path, case):
    family, overrides = CASES[case]
    oracle = tiny_checkpoint(tmp_path, family, **overrides)
    assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == ("shard" in overrides)
    assert_matches(new_engine(tmp_path, max_num_batched_tokens=70), oracle)


def test_dynamic_scaling_is_fixed_at_the_served_context(tmp_path):
    oracle = tiny_checkpoint(tmp_path, max_position_embeddings=128, **scaled("dynamic", factor=4.0))
    assert_matches(new_engine(tmp_path, max_model_len=len(PROMPT) + 20), oracle)


@pytest.mark.parametrize("case", ["linear", "llama3", "qwen2, upper layers windowed", "glm4_moe, with yarn"])
def test_a_config_as_transformers_4_wrote_it(tmp_path, case):
    family, overrides = CASES[case]
    oracle = tiny_checkpoint(tmp_path, family, **overrides)
    config = json.loads((tmp_path / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config.pop("layer_types", None)
    config |= {"rope_theta": rope.pop("rope_theta"), "torch_dtype": config.pop("dtype")}
    config["partial_rotary_factor"] = rope.pop("partial_rotary_factor", None)
    config["rope_scaling"] = {"type": rope.pop("rope_type"), **rope}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    assert_matches(new_engine(tmp_path), oracle)


@pytest.mark.parametrize(("trained", "asked"), [(512, None), (128, 1024)])
def test_phi_3_has_its_long_factors_only_if_a_long_context_is_asked_for(tmp_path, trained, asked):
    rope = scaled("longrope", partial_rotary_factor=0.75, short_factor=[1.0] * 6, long_factor=[1.0, 2, 3, 4, 5, 6])
    oracle = tiny_checkpoint(tmp_path, "phi3", head_dim=16, original_max_position_embeddings=trained, **rope)
    engine = new_engine(tmp_path, max_model_len=asked)
    assert_matches(engine, oracle)
    assert engine.runner.model_config.max_model_len == (asked or trained)


def test_gemma_3_as_it_is_published(tmp_path):
    local = {"rope_type": "default", "rope_theta": 300.0}
    scaling = {"rope_type": "linear", "factor": 8.0}
    ropes = {"sliding_attention": local, "full_attention": scaling | {"rope_theta": 1e6}}
    oracle = tiny_checkpoint(tmp_path, "gemma3_text", rope_parameters=ropes)
    assert_matches(new_engine(tmp_path), oracle)
    old = {"rope_scaling": scaling, "rope_local_base_freq": 300.0, "sliding_window_pattern": 2}
    edit_json(tmp_path / "config.json", rope_parameters=None, layer_types=None, **old)
    assert_matches(new_engine(tmp_path), oracle)


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "minicpm"])
def test_keys_that_a_config_leaves_out_mean_what_transformers_takes_them_to(family):
    """No family has usable defaults for its sizes, and dots1 has none for its experts."""
    given = {"vocab_size": 300, "hidden_size": 6144, "intermediate_size": 64, "num_hidden_layers": 12}
    given |= {"num_attention_heads": 96} | (MOE_SHAPES[family] if family == "dots1" else {})
    given |= {"num_key_value_heads": 8} if family in ("qwen2", "mimo", "qwen3", "dots1") else {}
    given |= {"num_key_value_heads": 96} if family == "glm5_next_text" else {}
    given |= {"shared_intermediate_size": 64} if family == "granitemoeshared" else {}
    given |= {"num_experts_per_tok": 6, "moe_intermediate_size": 64} if family == "deepseek_v2" else {}
    given |= {"hybrid_override_pattern": "M-*" * 4} if family == "nemotron_h" else {}
    given |= {"vocab_size_per_layer_input": 300} if family.startswith("gemma4") else {}
    if family == "qwen4_exp_text":  # nor has its indexer
        given |= {key: value for key, value in FAMILY_SHAPES[family].items() if key.startswith("indexer_")}
        given["indexer_head_dim"] = 256
    actual = read_spec(given | {"model_type": family})
    expected = read_spec(
        AutoConfig.for_model(ORACLE_FAMILIES.get(family, family), **given).to_dict() | {"model_type": family}
    )
    assert torch.equal(build_rope_tables(actual, 50), build_rope_tables(expected, 50))
    assert replace(actual, rope=expected.rope) == expected


def test_experts_that_are_stored_stacked(tmp_path):
    oracle = tiny_checkpoint(tmp_path, "qwen3_5_moe_text")
    save_file(oracle.state_dict() | {"mtp.norm.weight": torch.ones(96)}, tmp_path / "model.safetensors")
    assert_matches(new_engine(tmp_path, kv_cache_memory_bytes=8 << 20), oracle)


@async_test
async def test_layers_for_drafting_are_passed_over_and_need_not_come_with_an_update(tmp_path):
    folder = tmp_path / "model"
    tiny_checkpoint(folder, "glm4_moe", num_hidden_layers=4)
    edit_json(folder / "config.json", num_hidden_layers=3, num_nextn_predict_layers=1)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.3.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].bfloat16()  # so it is listed later
    save_file(tensors, folder / "model.safetensors")
    async with WeightUpdateHarness(folder, tmp_path) as bench:
        await bench.push(tiny_checkpoint(tmp_path / "new", "glm4_moe", seed=1))
        assert bench.answer() == sample_output(new_engine(tmp_path / "new", **SMALL_SETTINGS))
        assert list_checkpoint_files(bench.model_config, str(tmp_path / "new"), [str(tmp_path)])
    edit_json(folder / "config.json", num_nextn_predict_layers=0)
    with pytest.raises(StartupError, match=r"such as model\.layers\.3"):
        new_engine(folder)


@pytest.mark.parametrize(
    "family",
    [
        "qwen3",
        "granitemoeshared",
        "dots1",
        "gemma2",
        "qwen2_moe",
        "gpt_oss",
        "deepseek_v2",
        "deepseek_v32",
        *HYBRID_SHAPES,
    ],
)
def test_the_reference_backend_runs_the_same_model(tmp_path, family):
    oracle = tiny_checkpoint(tmp_path, family)
    config = EngineConfig(model=str(tmp_path), kv_cache_memory_bytes=4 << 20)
    assert_matches(Engine(config, ReferenceBackend(torch.float32)), oracle)
