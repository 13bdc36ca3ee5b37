"""What is special to GLM-5, Kimi K2 and MiniMax M2, beyond what `test_families.py` asks of every family."""

import json
import random

import pytest
import torch
from transformers import AutoConfig

from shoal.configs.errors import StartupError
from shoal.configs.layout import ParallelLayout
from shoal.engine.request import Request, SamplingParams
from shoal.kernels.interface.quantization import QuantFormat
from shoal.kernels.reference.backend import ReferenceBackend
from shoal.models.families import read_spec
from shoal.models.layers.linear import Linear
from shoal.models.shard import ModelShard
from shoal.ops.seeded.shapes import FAMILY_SHAPES
from tests.support.harness.engines import new_engine, run_requests
from tests.support.harness.rank_processes import RankProcesses
from tests.support.models.checkpoints import TINY_SHAPE, assert_logprobs_match, tiny_checkpoint
from tests.support.models.quantized import quant_formats, quantize_checkpoint

SCORED = Request("r", random.Random(0).choices(range(256), k=70), SamplingParams(4, logprobs=0, prompt_logprobs=0))
SMALL = {"max_num_batched_tokens": 50, "max_num_seqs": 2, "max_model_len": 96}


def shrunk_config(family, **changes):
    return TINY_SHAPE | FAMILY_SHAPES[family] | {"model_type": family} | changes


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"index_topk_freq": 4, "index_skip_topk_offset": 3},
        {"index_topk_freq": 3},
        {"index_topk_freq": 3, "index_topk_pattern": "FSSFFSFS"},
        {"index_topk_pattern": "FSSFFSFS", "indexer_types": ["full", "shared"] * 4},
    ],
)
def test_the_layers_that_share_an_indexer_are_those_of_transformers(keys):
    given = TINY_SHAPE | {"num_hidden_layers": 8} | keys
    layers = read_spec(given | {"model_type": "glm_moe_dsa"}).layers
    expected = AutoConfig.for_model("glm_moe_dsa", **given).indexer_types
    assert [layer.reuses_chosen_keys for layer in layers] == [kind == "shared" for kind in expected]


def test_a_pipeline_stage_begins_only_at_a_layer_with_an_indexer():
    spec = read_spec(shrunk_config("glm_moe_dsa", num_hidden_layers=8, index_topk_pattern="FSSSSSFF"))
    for stages, starts in ((2, [0, 6]), (3, [0, 6, 7])):
        shards = [ModelShard(spec, ParallelLayout(pp_size=stages), rank) for rank in range(stages)]
        assert sorted(shard.layers.start for shard in shards) == starts
    with pytest.raises(StartupError, match="at most 3, since layers that share an indexer"):
        ModelShard(spec, ParallelLayout(pp_size=4), 0)


@pytest.mark.parametrize("family", ["glm_moe_dsa", "minimax_m2"])
def test_the_estimated_sizes_are_those_that_are_loaded(seeded, family):
    model = new_engine(seeded(family)[0], ReferenceBackend(torch.float32), **SMALL).runner.model
    shard = model.shard
    matrices = [module.matrix.data for module in model.loadable_modules() if isinstance(module, Linear)]
    loaded = sum(matrix.numel() for matrix in matrices) + model.expert_store.pool.data.numel()
    assert shard.num_params == pytest.approx(loaded, rel=0.003)
    caches = model.cache_specs[0].values()
    assert shard.kv_elements_per_token(False) == sum(c.size * (1 if c.latent else 2 * c.kv) for c in caches)


@pytest.mark.parametrize("family", ["glm_moe_dsa", "kimi_k2", "minimax_m2"])
def test_in_the_published_block_fp8(tmp_path, monkeypatch, family):
    oracle = tiny_checkpoint(tmp_path / "plain", family, intermediate_size=96, moe_intermediate_size=96)
    dequantized = quantize_checkpoint(tmp_path / "plain", tmp_path / "packed", "fp8")
    oracle = type(oracle).from_pretrained(None, config=oracle.config, state_dict=dequantized, dtype=torch.float32)
    monkeypatch.setattr(QuantFormat, "quantizes_activations", False)
    engine = new_engine(tmp_path / "packed", ReferenceBackend(torch.float32), **SMALL)
    assert {quant_format.kind for quant_format in quant_formats(engine.runner.model)} == {"fp8"}
    assert_logprobs_match(oracle, SCORED.prompt, run_requests(engine, SCORED)["r"])


def test_minimax_as_it_is_published_counts_a_key_head_once_though_several_ranks_hold_it(tmp_path):
    oracle = tiny_checkpoint(tmp_path, "minimax_m2")
    config = json.loads((tmp_path / "config.json").read_text())
    config.pop("partial_rotary_factor", None)
    config |= {"rope_theta": config.pop("rope_parameters")["rope_theta"], "rotary_dim": 16, "qk_norm_type": "per_layer"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with RankProcesses(tmp_path, tensor_parallel_size=3, **SMALL) as ranks:
        assert_logprobs_match(oracle, SCORED.prompt, ranks.run(SCORED)["r"])


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("glm_moe_dsa", {"index_topk_pattern": "SFF"}, "no layer before it has one"),
        ("glm_moe_dsa", {"index_topk_pattern": "FS"}, "only 2 layers"),
        ("glm_moe_dsa", {"indexer_types": ["full", "half", "full"]}, "indexer type 'half'"),
        ("kimi_k2", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type"),
        ("minimax_m2", {"attn_type_list": [1, 0, 1]}, "full attention"),
        ("minimax_m2", {"scoring_func": "softmax"}, "scoring_func"),
    ],
)
def test_a_variant_that_would_change_the_answer_is_refused(family, changes, cause):
    with pytest.raises(StartupError, match=cause):
        read_spec(shrunk_config(family, **changes))
