"""`shoal check`, on whole checkpoints and on folders that hold only a config."""

import json
import subprocess
import sys

import pytest

from shoal.models.families import FAMILIES
from shoal.ops.cli.main import main
from tests.support.harness.engines import new_engine
from tests.support.models.checkpoints import edit_json

GIB = 2**30
LLAMA_70B = {"model_type": "llama", "vocab_size": 128256, "hidden_size": 8192, "intermediate_size": 28672}
LLAMA_70B |= {"num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8}
LLAMA_70B |= {"max_position_embeddings": 131072, "torch_dtype": "bfloat16"}
DEEPSEEK = {"model_type": "deepseek_v3", "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432}
DEEPSEEK |= {"num_hidden_layers": 61, "num_attention_heads": 128, "max_position_embeddings": 163840}
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


@pytest.fixture
def check(tmp_path, capsys):
    """Gives a function that checks a folder or a config, and returns the verdict."""

    def run(model, *flags):
        if isinstance(model, dict):
            (tmp_path / "config.json").write_text(json.dumps(model))
            model = tmp_path
        capsys.readouterr()
        status = main(["check", str(model), *flags, "--json"])
        output = capsys.readouterr()
        verdict = json.loads(output.out)
        assert status == (0 if verdict["servable"] else 1)
        assert verdict["servable"] or verdict["error"] in output.err
        return verdict

    return run


def test_a_config_alone_gives_the_sizes_and_the_smallest_layout(check):
    verdict = check(LLAMA_70B)
    assert verdict["native"] is True and verdict["config_only"]
    assert verdict["parameters"] == pytest.approx(70.55e9, rel=1e-3)
    assert verdict["weight_bytes"] == 2 * verdict["parameters"]
    assert verdict["kv_bytes_per_token"] == 80 * 8 * 128 * 2 * 2
    assert [layout["flags"] for layout in verdict["layouts"]] == ["--tensor-parallel-size 4"]


@pytest.mark.parametrize(
    ("flags", "gpus"),
    [
        ("--max-model-len 4096", 2),
        ("--gpu h200", 2),
        ("--gpu 24GiB", 16),
        ("--gpu rtx-4090", 16),
        ("--gpu 80GB", 4),
        ("--quantization int4 --max-model-len 32768", 1),
        ("--quantization int4", 2),
        ("--quantization int4 --kv-cache-dtype fp8", 1),
        ("--gpu-memory-utilization 0.5", 8),
    ],
)
def test_the_layout_follows_the_flags(check, flags, gpus):
    assert check(LLAMA_70B, *flags.split())["layouts"][0]["gpus"] == gpus


def test_a_quantized_mixture_gets_an_expert_parallel_layout_too(check):
    verdict = check(DEEPSEEK | FP8, "--gpu", "H200")
    assert verdict["weight_bytes"] == pytest.approx(673e9, rel=0.01)
    flags = ["--tensor-parallel-size 8", "--data-parallel-size 8 --enable-expert-parallel"]
    assert [layout["flags"] for layout in verdict["layouts"]] == flags


def test_a_given_layout_must_fit_only_a_gpu_that_is_named(check):
    assert not check(LLAMA_70B, "--tensor-parallel-size", "2")["given_layout"]["fits"]
    error = check(LLAMA_70B, "--tensor-parallel-size", "2", "--gpu", "H100")["error"]
    assert "too little memory on H100" in error and "this fits: --tensor-parallel-size 4" in error


@pytest.mark.parametrize(
    ("changes", "flags", "native", "cause"),
    [
        ({"model_type": "unheard_of"}, "", False, "does not know it"),
        ({"model_type": "t5"}, "", False, "no causal language model"),
        ({"hidden_act": "relu"}, "", False, "hidden_act 'relu' is not supported"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "", True, "'bitsandbytes' are not supported"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "", True, "bits 3 are not supported"),
        ({"quantization": {"group_size": 64, "bits": 4}}, "", True, "MLX"),
        ({}, "--tensor-parallel-size 128", True, "more than the 64 attention heads"),
        ({}, "--max-model-len 999999", True, "beyond the model's limit"),
        ({}, "--speculative mtp", True, "no multi-token head"),
        ({}, "--tool-call-parser unheard_of", True, "tool-call-parser cannot be"),
        ({}, "--gpu 2GiB", True, "fits no layout"),
        ({}, "--max-num-seqs 0", False, "max-num-seqs"),
    ],
)
def test_a_refusal_names_its_cause(check, changes, flags, native, cause):
    verdict = check(LLAMA_70B | changes, *flags.split())
    assert cause in verdict["error"]
    assert verdict["native"] is native


def test_another_architecture_is_sized_by_transformers(check, seeded):
    folder, oracle = seeded("olmoe")
    for model in (folder, json.loads((folder / "config.json").read_text())):
        verdict = check(model)
        assert verdict["servable"] and verdict["native"] is False
        assert verdict["parameters"] == oracle.num_parameters()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_familys_sizes_are_those_of_its_checkpoint_and_its_cache(check, seeded, family):
    folder, oracle = seeded(family)
    verdict = check(json.loads((folder / "config.json").read_text()))
    assert verdict["parameters"] == pytest.approx(oracle.num_parameters(), rel=0.03)
    whole = check(folder)
    assert not whole["config_only"] and whole["weight_bytes"] == verdict["weight_bytes"]
    new_engine(folder, kv_cache_memory_bytes=verdict["kv_bytes_per_context"])  # raises if one context does not fit


def test_a_whole_checkpoint_gets_the_checks_of_start_up(check, tiny_copy):
    edit_json(tiny_copy / "generation_config.json", temperature=-1)
    assert "generation_config.json" in check(tiny_copy)["error"]


def test_parsers_come_from_the_template_or_else_from_the_family(check, real_folder):
    assert check(real_folder)["tool_call_parser"] == "hermes"
    assert check(DEEPSEEK)["tool_call_parser"].startswith("deepseek")
    assert check(DEEPSEEK, "--reasoning-parser", "none")["reasoning_parser"] is None


def test_the_command_prints_text_and_imports_neither_ray_nor_torch(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    program = "import runpy, sys; sys.modules.update(ray=None, torch=None); runpy.run_module('shoal', {}, '__main__')"
    output = subprocess.check_output([sys.executable, "-c", program, "check", tmp_path], text=True)
    assert "llama would be served natively" in output and "131.4 GiB" in output


def test_it_names_what_is_missing_for_a_model_that_is_not_native(check):
    served = check(LLAMA_70B | {"model_type": "olmo2", "num_hidden_layers": 2})
    assert served["servable"] and served["missing"] == "Shoal has no native family for 'olmo2'"
    assert "which needs attention residuals" in check({"model_type": "kimi_k3"})["error"]
    assert "'conv' layers keep a state" in check({"model_type": "lfm2", "full_attn_idxs": [2]})["error"]


def test_weights_without_a_tokenizer_are_refused_as_at_start_up(check, tiny_copy):
    (tiny_copy / "tokenizer.json").unlink()
    assert "tokenizer" in check(tiny_copy)["error"]


def test_torchs_weights_are_not_read(check, tiny_copy):
    (tiny_copy / "model.safetensors").rename(tiny_copy / "pytorch_model.bin")  # reading this as a pickle would fail
    verdict = check(tiny_copy, "--speculative", "a/drafter")
    assert verdict["servable"] and verdict["config_only"] and verdict["unchecked_flags"] == ["--speculative"]
