"""ModelOpt's mixed precision and stacked experts, and FBGEMM's FP8, all packed by their specifications."""

import json

import pytest

from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.models.config import read_model_config
from shoal.models.layers.linear import Linear
from tests.support.harness.engines import new_engine
from tests.support.harness.weight_updates import SMALL_SETTINGS
from tests.support.models.checkpoints import edit_json, tiny_checkpoint
from tests.support.models.modelopt import median_error, quantize_as_modelopt
from tests.support.models.published_formats import in_fbgemm_fp8
from tests.support.models.quantized import quant_formats


def mixed_algorithm(module):
    """As in NVIDIA's Qwen3.6."""
    if ".mlp." in module or module == "lm_head":
        return "W4A16_NVFP4"
    return "FP8" if module.endswith(("_proj", "in_proj_qkv", "in_proj_z")) else None


def test_each_layer_keeps_its_own_format(tmp_path):
    tiny_checkpoint(tmp_path, "qwen3_5_text", num_hidden_layers=2)
    dequantized = quantize_as_modelopt(tmp_path, mixed_algorithm)
    engine = new_engine(tmp_path, **SMALL_SETTINGS)
    linears = [module for module in engine.runner.model.loadable_modules() if isinstance(module, Linear)]
    formats = {linear.parts[0][0].rpartition(".")[2]: linear.matrix.coding for linear in linears}
    assert [formats[name].kind for name in ("q_proj", "out_proj", "down_proj", "lm_head")] == ["fp8"] * 2 + ["fp4"] * 2
    assert formats["q_proj"].w8a8 and not formats["down_proj"].w8a8
    assert median_error(engine, dequantized) < 0.15  # the CPU rounds activations, which the delta rule feels most


@pytest.mark.parametrize("method", [{}, {"quant_method": "modelopt"}, {"quant_method": "modelopt_mixed"}])
def test_config_json_may_list_the_layers_and_an_unknown_algorithm_is_refused(tiny_copy, method):
    quantize_as_modelopt(tiny_copy, mixed_algorithm)
    expected = read_model_config(EngineConfig(model=str(tiny_copy))).quant_plan
    scheme = json.loads((tiny_copy / "hf_quant_config.json").read_text())["quantization"] | method
    (tiny_copy / "hf_quant_config.json").unlink()
    edit_json(tiny_copy / "config.json", quantization_config=scheme)
    assert read_model_config(EngineConfig(model=str(tiny_copy))).quant_plan == expected
    scheme["quantized_layers"]["lm_head"]["quant_algo"] = "NVFP4_AWQ"
    edit_json(tiny_copy / "config.json", quantization_config=scheme)
    with pytest.raises(StartupError, match="quant_algo 'nvfp4_awq'"):
        read_model_config(EngineConfig(model=str(tiny_copy)))


@pytest.mark.parametrize(("algorithm", "kind"), [("NVFP4", "fp4"), ("FP8", "int8")])
def test_llama_4s_stacks_have_their_inputs_first(tmp_path, algorithm, kind):
    tiny_checkpoint(tmp_path, "llama4_text", num_hidden_layers=2)
    dequantized = quantize_as_modelopt(tmp_path, lambda module: ".experts." in module and algorithm)
    engine = new_engine(tmp_path, **SMALL_SETTINGS)
    assert {quant_format.kind for quant_format in quant_formats(engine.runner.model)} == {kind}
    assert median_error(engine, dequantized) < 0.01


@pytest.mark.parametrize(("family", "kinds"), [("llama", {"fp8"}), ("llama4_text", {"fp8", "int8"})])
def test_fbgemm_fp8_is_weight_only(tmp_path, family, kinds):
    tiny_checkpoint(tmp_path, family, num_hidden_layers=2)
    dequantized = in_fbgemm_fp8(tmp_path, ".*_proj")
    engine = new_engine(tmp_path, **SMALL_SETTINGS)
    formats = quant_formats(engine.runner.model)
    assert {quant_format.kind for quant_format in formats} == kinds
    assert not any(quant_format.w8a8 for quant_format in formats if quant_format.kind == "fp8")
    assert median_error(engine, dequantized) < 0.01
