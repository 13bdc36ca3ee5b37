"""Each family and RoPE scaling against transformers, on seeded checkpoints."""

import json
import random

import pytest
import torch

from shoal.configs.engine import EngineConfig
from shoal.engine.engine import Engine
from shoal.engine.request import Request, SamplingParams
from shoal.kernels.reference.backend import ReferenceBackend
from tests.support.checkpoints import MIXTURES, TINY_VOCAB, oracle_logprobs, tiny_checkpoint
from tests.support.engines import new_engine, run

PROMPT = random.Random(0).choices(range(256), k=300)


def scaled(rope_type, **parameters):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 5000.0, **parameters}}


TRAINED = {"original_max_position_embeddings": 128}
CASES = {
    "llama": ("llama", {}),
    "llama, tied, with biases": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama, sharded": ("llama", {"shard": "200KB"}),
    "llama, one KV head per query head": ("llama", {"num_key_value_heads": 6, "head_dim": 16}),
    "mistral": ("mistral", {"sliding_window": None}),
    "mistral, windowed": ("mistral", {"sliding_window": 45}),
    "qwen2": ("qwen2", {}),
    "qwen2, upper layers windowed": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 45, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {"tie_word_embeddings": True}),
    "qwen3, with biases": ("qwen3", {"attention_bias": True}),
    **{family: (family, {}) for family in MIXTURES},
    "qwen3_moe, normalized, every other layer": (
        "qwen3_moe",
        {"norm_topk_prob": True, "decoder_sparse_step": 2, "mlp_only_layers": []},
    ),
    "dots1, one group": ("dots1", {"n_group": 1, "topk_group": 1, "norm_topk_prob": False}),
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
    outputs = run(engine, Request("r", PROMPT, sampling))["r"]
    ours = [score.logprob for score in [*outputs[0].start.prompt_scores, *(output.score for output in outputs)]]
    expected = oracle_logprobs(oracle, PROMPT + [output.token for output in outputs], TINY_VOCAB)
    torch.testing.assert_close(torch.tensor(ours), expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_matches_transformers(tmp_path, case):
    family, overrides = CASES[case]
    oracle = tiny_checkpoint(tmp_path, family, **overrides)
    assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == ("shard" in overrides)
    assert_matches(new_engine(tmp_path, max_num_batched_tokens=70), oracle)


def test_dynamic_scaling_is_fixed_at_the_served_context(tmp_path):
    oracle = tiny_checkpoint(tmp_path, max_position_embeddings=128, **scaled("dynamic", factor=4.0))
    assert_matches(new_engine(tmp_path, max_model_len=len(PROMPT) + 20), oracle)


@pytest.mark.parametrize("case", ["linear", "llama3", "qwen2, upper layers windowed"])
def test_a_config_as_transformers_4_wrote_it(tmp_path, case):
    family, overrides = CASES[case]
    oracle = tiny_checkpoint(tmp_path, family, **overrides)
    config = json.loads((tmp_path / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config.pop("layer_types", None)
    config |= {"rope_theta": rope.pop("rope_theta"), "torch_dtype": config.pop("dtype")}
    config["rope_scaling"] = {"type": rope.pop("rope_type"), **rope}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    assert_matches(new_engine(tmp_path), oracle)


@pytest.mark.parametrize("family", ["qwen3", "granitemoeshared", "dots1"])
def test_the_reference_backend_runs_the_same_model(tmp_path, family):
    oracle = tiny_checkpoint(tmp_path, family)
    config = EngineConfig(model=str(tmp_path), kv_cache_memory_bytes=4 << 20)
    assert_matches(Engine(config, ReferenceBackend(torch.float32)), oracle)
