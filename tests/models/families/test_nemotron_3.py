"""Nemotron 3's ungated and latent experts, beyond what `test_families.py` checks of the seeded Super."""

import random

import pytest
import torch

from shoal.configs.errors import StartupError
from shoal.configs.layout import ParallelLayout
from shoal.engine.request import Request, SamplingParams
from shoal.kernels.reference.backend import ReferenceBackend
from shoal.models.families import read_spec
from shoal.models.shard import ModelShard
from shoal.ops.seeded.checkpoints import edit_json
from tests.support.harness.engines import new_engine, run_requests
from tests.support.harness.local_fleet import async_test
from tests.support.harness.rank_processes import RankProcesses
from tests.support.harness.weight_updates import SMALL_SETTINGS, WeightUpdateHarness, sample_output
from tests.support.models.checkpoints import assert_logprobs_match, tiny_checkpoint
from tests.support.models.modelopt import median_error, quantize_as_modelopt
from tests.support.models.quantized import quant_formats

SCORED = Request("r", random.Random(0).choices(range(256), k=60), SamplingParams(2, logprobs=0, prompt_logprobs=0))


def test_nano_which_has_no_latent(tmp_path):
    oracle = tiny_checkpoint(tmp_path, "nemotron_3", moe_latent_size=None, n_group=2, topk_group=1)
    assert_logprobs_match(oracle, SCORED.prompt, run_requests(new_engine(tmp_path, **SMALL_SETTINGS), SCORED)["r"])


@pytest.mark.long
def test_latents_travel_between_expert_parallel_ranks(seeded):
    folder, oracle = seeded("nemotron_3")
    with RankProcesses(folder, tensor_parallel_size=2, enable_expert_parallel=True, enable_dbo=True) as ranks:
        assert_logprobs_match(oracle, SCORED.prompt, ranks.run(SCORED)["r"])


def test_the_count_of_parameters_is_the_checkpoints_and_the_pool_has_no_room_for_gates(seeded):
    folder, oracle = seeded("nemotron_3", moe_intermediate_size=64, moe_latent_size=32)
    model = new_engine(folder, **SMALL_SETTINGS).runner.model
    sizes = {name: weight.numel() for name, weight in oracle.named_parameters() if weight.ndim > 1}
    assert model.shard.num_params == sum(size for name, size in sizes.items() if "conv1d" not in name)
    assert model.expert_store.pool.data.numel() == sum(size for name, size in sizes.items() if ".experts." in name)


def test_a_time_step_limit_beyond_float32_as_ultra_has_is_no_limit(tmp_path):
    oracle = tiny_checkpoint(tmp_path, "nemotron_3")
    edit_json(tmp_path / "config.json", time_step_limit=[0.0, 1e308])
    engine = new_engine(tmp_path, ReferenceBackend(torch.float32), **SMALL_SETTINGS)
    assert_logprobs_match(oracle, SCORED.prompt, run_requests(engine, SCORED)["r"])


def with_routers_that_differ_below_bfloat16(folder):
    """Saves a model whose routers' rows all round to the same bfloat16, so that only the lost bits choose experts."""
    model = tiny_checkpoint(folder, "nemotron_3")
    for name, weight in model.state_dict().items():
        if name.endswith(".gate.weight"):
            weight.copy_(weight[0].bfloat16().float() * (1 + (torch.rand_like(weight) - 0.5) / 512))
        elif name.endswith("e_score_correction_bias"):
            weight.zero_()
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("backend", [None, ReferenceBackend], ids=["native", "reference"])
def test_a_float32_router_chooses_as_in_float32_under_bfloat16(tmp_path, backend):
    oracle = with_routers_that_differ_below_bfloat16(tmp_path)
    engine = new_engine(tmp_path, backend and backend(torch.bfloat16), **SMALL_SETTINGS | {"dtype": "bfloat16"})
    layer = next(layer for layer in engine.runner.model.layers if hasattr(layer.mlp, "router"))
    weight = oracle.state_dict()[f"model.layers.{layer.index}.mixer.gate.weight"]
    x = torch.randn(64, weight.shape[1], generator=torch.Generator().manual_seed(0)).bfloat16().float()
    chosen = layer.mlp.router(engine.backend.activation(x), None).ids
    expected = (x.double() @ weight.double().T).topk(chosen.shape[1]).indices
    assert (chosen.sort().values == expected.sort().values).all(1).sum() >= 60


@async_test
async def test_a_pushed_float32_router_gives_a_fresh_starts_bits_under_bfloat16(seeded, tmp_path):
    settings = SMALL_SETTINGS | {"dtype": "bfloat16"}
    async with WeightUpdateHarness(seeded("nemotron_3")[0], tmp_path, **settings) as bench:
        await bench.push(with_routers_that_differ_below_bfloat16(tmp_path / "new"))
        assert bench.answer() == sample_output(new_engine(tmp_path / "new", **settings))


def test_nvfp4_keeps_its_codes(tmp_path):
    tiny_checkpoint(tmp_path, "nemotron_3")
    dequantized = quantize_as_modelopt(tmp_path, lambda module: "experts." in module and "NVFP4")
    engine = new_engine(tmp_path, **SMALL_SETTINGS)
    assert {quant_format.kind for quant_format in quant_formats(engine.runner.model)} == {"fp4"}
    assert median_error(engine, dequantized) < 0.05


def test_the_layers_may_be_listed_by_their_older_names_and_biases_are_refused():
    config = {"model_type": "nemotron_h", "vocab_size": 320, "hidden_size": 64, "num_attention_heads": 8}
    config |= {"num_nextn_predict_layers": 1}
    listed = {"layers_block_type": ["mamba", "moe", "attention"], "mtp_layers_block_type": ["attention", "moe"]}
    spec = read_spec(config | listed)
    assert spec == read_spec(config | {"hybrid_override_pattern": "ME*", "mtp_hybrid_override_pattern": "*E"})
    assert spec.moe_layers == [1] and [layer.is_moe for layer in spec.mtp_block] == [False, True]
    assert ModelShard(spec, ParallelLayout(), 0).kv_elements_per_token(windowed=False) == 2 * 8 * 128
    with pytest.raises(StartupError, match="mlp_bias is not supported"):
        read_spec(config | listed | {"mlp_bias": True})
