"""Nemotron 3's ungated and latent experts, beyond what `test_families.py` checks of the seeded Super."""

import random

import pytest

from shoal.configs.errors import StartupError
from shoal.configs.layout import ParallelLayout
from shoal.engine.request import Request, SamplingParams
from shoal.models.families import read_spec
from shoal.models.shard import ModelShard
from tests.support.harness.engines import new_engine, run_requests
from tests.support.harness.rank_processes import RankProcesses
from tests.support.harness.weight_updates import SMALL_SETTINGS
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
