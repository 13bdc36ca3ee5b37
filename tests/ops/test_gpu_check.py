"""The engine half of `make gpu-check`, with the CPU standing where the GPU would."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from shoal.configs.engine import EngineConfig
from shoal.ops import gpu_check
from tests.support.marks import long

SMALL = gpu_check.LLAMA_8B | {
    "vocab_size": 500,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
}


@pytest.mark.parametrize("spoilt", [False, True])
def test_it_passes_the_same_model_and_fails_another(tmp_path, capsys, spoilt):
    oracle = gpu_check.seeded_checkpoint(tmp_path, SMALL, "cpu")
    if spoilt:
        with torch.no_grad():
            oracle.model.layers[1].self_attn.k_proj.weight.neg_()
    config = EngineConfig(model=str(tmp_path), deterministic=True)
    assert gpu_check.check(config, oracle, 30e9, contextlib.nullcontext) != spoilt
    printed = capsys.readouterr().out
    assert "resumed: True" in printed and "of 30 GB/s" in printed


@pytest.mark.parametrize("varied", ["not", long("int8"), long("drafting")])
def test_it_takes_a_mixture(tmp_path, varied):
    shape = gpu_check.MIXTURE | SMALL | {"head_dim": 32, "moe_intermediate_size": 32, "num_experts": 16}
    oracle = gpu_check.seeded_checkpoint(tmp_path, shape, "cpu")
    settings = {
        "int8": {"quantization": "int8", "kv_cache_dtype": "int8"},
        "drafting": {"speculative": str(tmp_path), "speculative_length": "fixed"},
    }
    config = EngineConfig(model=str(tmp_path), deterministic=True, **settings.get(varied, {}))
    assert gpu_check.check(config, oracle, 30e9, contextlib.nullcontext)


def test_it_starts_from_a_plain_checkout_with_no_build_ray_or_pydantic():
    """`-S` hides the installed Shoal, and with it the compiled CPU kernels."""
    root, packages = Path(__file__).parents[2], Path(torch.__file__).parents[1]
    program = (
        "import runpy, sys; sys.modules.update(ray=None, pydantic=None, msgspec=None)\n"
        "import shoal.kernels.cuda.gpu, shoal.kernels.cuda.device, shoal.kernels.check.running\n"
        "runpy.run_module('shoal.ops.gpu_check', run_name='__main__')"
    )
    environment = os.environ | {"PYTHONPATH": f"{root / 'src'}:{packages}"}
    done = subprocess.run([sys.executable, "-S", "-c", program], env=environment, capture_output=True, text=True)
    assert done.stderr.strip().endswith("torch finds no GPU")
