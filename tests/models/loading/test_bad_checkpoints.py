"""A checkpoint that cannot be served is refused in one line that names the cause."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from shoal.configs.errors import StartupError
from tests.support.harness.engines import new_engine
from tests.support.models.checkpoints import edit_json, tiny_checkpoint


def refusal(folder, **settings):
    with pytest.raises(StartupError) as caught:
        new_engine(folder, **settings)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json", "generation_config.json"])
@pytest.mark.parametrize("kept", [0, 0.5, 0.99])
def test_a_torn_file(tiny_copy, name, kept):
    data = (tiny_copy / name).read_bytes().strip()
    (tiny_copy / name).write_bytes(data[: int(len(data) * kept)])
    assert name in refusal(tiny_copy)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_missing_file(tiny_copy, name):
    (tiny_copy / name).unlink()
    assert f"has no {name}" in refusal(tiny_copy)


def test_a_missing_shard(tmp_path):
    tiny_checkpoint(tmp_path, shard="200KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    shard.unlink()
    assert shard.name in refusal(tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2"}, "'gpt2' cannot be served"),
        ({"hidden_act": "gelu"}, "'gelu' is not supported"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantized with 'hqq'"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "'spiral' is not supported"),
        ({"rope_parameters": {"rope_type": "linear"}}, "lacks 'factor'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"intermediate_size": 192}, "config.json implies [192, 96]"),
        ({"num_hidden_layers": 4}, "no tensor model.layers.3"),
        ({"num_hidden_layers": 2}, "such as model.layers.2"),
    ],
)
def test_a_config_that_is_unsupported_or_is_another_models(tiny_copy, changes, cause):
    edit_json(tiny_copy / "config.json", **changes)
    assert cause in refusal(tiny_copy)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"n_group": 5}, "do not make 5 equal groups"),
        ({"num_experts_per_tok": 7}, "more than it may choose from"),
        ({"routed_scaling_factor": "large"}, "routed_scaling_factor"),
        ({"n_routed_experts": 8}, "config.json implies"),
    ],
)
def test_an_moe_model_that_cannot_be(seeded, tmp_path, changes, cause):
    folder = shutil.copytree(seeded("dots1")[0], tmp_path / "model")
    edit_json(folder / "config.json", **changes)
    assert cause in refusal(folder)


def test_integer_weights(tiny_copy):
    weights = load_file(tiny_copy / "model.safetensors")
    weights = {name: weight.to(torch.int8) for name, weight in weights.items()}
    save_file(weights, tiny_copy / "model.safetensors")
    assert "type I8" in refusal(tiny_copy)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"max_model_len": 1025}, "beyond the model's limit of 1024"),
        ({"kv_cache_memory_bytes": 1000}, "too little memory: one full context"),
        ({"kv_cache_memory_bytes": 2**50}, "too little memory: the KV pool"),
        ({"dtype": "float16"}, "use --dtype bfloat16"),
        ({"device": "abacus"}, "no device 'abacus'"),
        ({"device": "cuda"}, "--device cuda cannot be used"),
        ({"attention_backend": "triton"}, "--attention-backend is for --device cuda"),
        ({"device": "cuda", "cpu_threads": 2}, "--cpu-threads is for --device cpu"),
        ({"revision": "main"}, "is a folder"),
        ({"cpu_offload_gb": 1}, "in host memory already"),
        ({"tensor_parallel_size": 2}, "needs `shoal serve`"),
        ({"enable_expert_parallel": True}, "this model is dense"),
    ],
)
def test_settings_that_cannot_work(tiny_folder, settings, cause):
    assert cause in refusal(tiny_folder, **settings)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("phi3", {"sliding_window": 4.5}, "sliding_window, not 4.5"),
        ("phi3", {"rope_scaling": "su"}, "wrong kind"),
        ("glm", {"rope_parameters": {"partial_rotary_factor": 0.1}}, "no whole pairs"),
        ("gemma2", {"layer_types": ["chunked_attention"] * 3}, "'chunked_attention' is not supported"),
        ("gemma3_text", {"rope_parameters": {"rope_type": "linear"}}, "for full_attention"),
        ("gemma3_text", {"rope_parameters": None, "rope_local_base_freq": 0}, "rope_theta, not 0"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func 'softmax'"),
    ],
)
def test_a_value_that_a_family_cannot_take(seeded, tmp_path, family, changes, cause):
    folder = shutil.copytree(seeded(family)[0], tmp_path / "model")
    edit_json(folder / "config.json", **changes)
    assert cause in refusal(folder)
