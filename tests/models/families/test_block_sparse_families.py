"""What MiniMax M3 and Qwen 4 have beyond the suite of test_families.py: published forms, n-grams and refusals."""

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
from shoal.configs.layout import ParallelLayout
from shoal.engine.request import Request, SamplingParams
from shoal.models.config import read_model_config
from shoal.models.families import read_spec
from shoal.models.shard import ModelShard
from shoal.ops.seeded.qwen4_head import add_qwen4_mtp_head
from tests.support.harness.engines import PaddedCpuBackend, new_engine, output_bits, run_requests
from tests.support.harness.rank_processes import RankProcesses
from tests.support.marks import long
from tests.support.models.adapters import load_adapters, make_peft_model, store_adapter
from tests.support.models.checkpoints import EOS, TINY_VOCAB, assert_logprobs_match, edit_json, tiny_checkpoint

# Both indexers skip blocks by its end. An EOS token cuts the n-grams after it, also at the end of a chunk.
PROMPT = [
    EOS if index in (0, 20, 21, 49, 99) else token
    for index, token in enumerate(random.Random(0).choices(range(256), k=170))
]
SCORED = Request("r", PROMPT, SamplingParams(4, seed=1, logprobs=1, prompt_logprobs=0))
SETTINGS = {"max_num_batched_tokens": 50, "max_num_seqs": 8, "max_model_len": 256, "kv_cache_memory_bytes": 16 << 20}


def assert_matches(folder, oracle):
    assert_logprobs_match(oracle, PROMPT, run_requests(new_engine(folder, **SETTINGS), SCORED)["r"], TINY_VOCAB)


def edited_copy(folder, tmp_path, change_tensors):
    """Returns a copy of a checkpoint, after `change_tensors` has edited its tensors in place."""
    copy = shutil.copytree(folder, tmp_path / "copy")
    tensors = load_file(copy / "model.safetensors")
    change_tensors(tensors)
    save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    return copy


def test_an_eos_token_cuts_the_ngrams(seeded):
    assert_matches(*seeded("qwen4_moe_text"))


def test_the_checkpoints_own_hash_counts_and_not_the_configs(seeded, tmp_path):
    folder, oracle = seeded("qwen4_exp_text")
    copy = shutil.copytree(folder, tmp_path / "copy")
    edit_json(copy / "config.json", seed=5)
    assert_matches(copy, oracle)


def test_without_its_buffers_the_hash_follows_from_the_config(seeded, tmp_path):
    def drop_buffers(tensors):
        for name in [name for name, tensor in tensors.items() if tensor.dtype == torch.int64]:
            del tensors[name]

    folder, oracle = seeded("qwen4_moe_text")
    assert_matches(edited_copy(folder, tmp_path, drop_buffers), oracle)


def test_an_fp8_table_with_one_scale_keeps_its_codes(tmp_path):
    oracle = tiny_checkpoint(tmp_path / "plain", "qwen4_exp_text").requires_grad_(False)
    scale = torch.tensor([0.003], dtype=torch.bfloat16)

    def codes(table):
        return (table / scale.float()).to(torch.float8_e4m3fn)

    def quantize(tensors):
        for name in [name for name in tensors if ".shard_" in name]:
            tensors[name] = codes(tensors[name])
            tensors[name.partition("shard_")[0] + "weight_scale"] = scale

    copy = edited_copy(tmp_path / "plain", tmp_path, quantize)
    edit_json(copy / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    table = oracle.model.layers[0].ple.ple_embedding.ngram_embedding.weight
    table.copy_(codes(table).float() * scale.float())
    assert_matches(copy, oracle)
    held = new_engine(copy, **SETTINGS).runner.model.layers[0].ngram_embedding.rows.table.rows
    assert torch.equal(held, codes(table).view(torch.uint8))


@pytest.mark.parametrize("family", ["minimax_m3", "qwen4_moe_text"])
def test_the_sizes_that_a_shard_reports(seeded, family):
    folder, oracle = seeded(family)
    shard = ModelShard(read_model_config(EngineConfig(model=str(folder))).spec, ParallelLayout(), 0)
    matrices = [weight for name, weight in oracle.named_parameters() if weight.dim() > 1 and "conv1d" not in name]
    assert shard.num_params == pytest.approx(sum(weight.numel() for weight in matrices), rel=0.01)
    main_pool, hybrid_pool = new_engine(folder, **SETTINGS).runner.kv_memory.pools
    assert main_pool.page_bytes == 16 * 4 * shard.kv_elements_per_token(False)
    assert hybrid_pool.page_bytes == 4 * shard.num_state_elements


def test_qwen4s_head_drafts_as_its_definition_does_and_changes_no_output(tmp_path, monkeypatch):
    definition = add_qwen4_mtp_head(tiny_checkpoint(tmp_path, "qwen4_moe_text").requires_grad_(False), tmp_path)
    narrow = Request("r", PROMPT[:75], SamplingParams(16, seed=2, logprobs=0, logit_bias={7: 30, 9: 30}))
    quiet = output_bits(run_requests(new_engine(tmp_path, **SETTINGS), narrow)["r"])
    drafting = SETTINGS | {"speculative": "mtp", "speculative_length": "fixed", "num_speculative_tokens": 3}
    padded = new_engine(tmp_path, PaddedCpuBackend(torch.float32), **drafting)
    assert output_bits(run_requests(padded, narrow)["r"]) == quiet

    engine = new_engine(tmp_path, **drafting)
    sample = engine.runner.drafter._sample
    seen = []

    def spy(tips, logits):
        (tip,) = tips
        seen.append((tip.tokens.tolist(), len((tip.draft.parent or tip).tokens), logits[0].clone()))
        return sample(tips, logits)

    monkeypatch.setattr(engine.runner.drafter, "_sample", spy)
    assert output_bits(run_requests(engine, narrow)["r"]) == quiet
    assert 0 < engine.stats().drafts.num_accepted_tokens < engine.stats().drafts.num_draft_tokens
    for tokens, num_real, logits in seen[-6:]:
        expected = definition(tokens[:num_real], tokens[num_real:])[:TINY_VOCAB]
        torch.testing.assert_close(logits, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("family", "modules"),
    [
        ("minimax_m3", r".*(q_proj|k_proj|(mlp|shared_experts)\.gate_up_proj)"),
        ("qwen4_exp_text", ["q_proj", "index_qk_proj", "key_proj", "value_proj"]),
    ],
)
def test_an_adapter_matches_peft(seeded, tmp_path, family, modules):
    folder, base = seeded(family)
    oracle = make_peft_model(base, tmp_path, target_modules=modules)
    engine = new_engine(folder, max_loras=1, **SETTINGS)
    (adapter,) = load_adapters(engine, store_adapter(tmp_path, folder))
    assert_logprobs_match(oracle, PROMPT, run_requests(engine, replace(SCORED, adapter=adapter))["r"], TINY_VOCAB)


def test_the_gated_residual_cannot_be_adapted(seeded, tmp_path):
    folder, base = seeded("qwen4_exp_text")
    make_peft_model(base, tmp_path, target_modules=["input_mix_weight_up"])
    with pytest.raises(StartupError, match=r"gated residual .* cannot be adapted"):
        store_adapter(tmp_path, folder)


@long
def test_qwen4_on_two_pipeline_stages(seeded):
    folder, oracle = seeded("qwen4_moe_text")
    with RankProcesses(folder, pipeline_parallel_size=2, **SETTINGS) as ranks:
        assert_logprobs_match(oracle, PROMPT, ranks.run(SCORED)["r"], TINY_VOCAB)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("minimax_m3", {"attention_output_gate": True}, "attention_output_gate"),
        ("minimax_m3", {"sparse_attention_config": {"sparse_init_block": 1}}, "sparse_init_block"),
        ("minimax_m3_vl_text", {"index_n_heads": 1}, "an index head for each KV head"),
        ("minimax_m3_vl_text", {"index_block_size": 256}, "up to 128 keys"),
        ("qwen4_moe_text", {"indexer_compress_ratio": 11}, "must divide a page"),
        ("qwen4_moe_text", {"ple_layer_ids": [2]}, "no layer of linear attention"),
        ("qwen4_moe_text", {"eos_token_id": None}, "eos_token_id"),
        ("qwen4_moe_text", {"output_gate_type": "tanh"}, "output_gate_type"),
    ],
)
def test_a_config_of_another_model_is_refused(seeded, family, changes, cause):
    config = json.loads((seeded(family)[0] / "config.json").read_text())
    with pytest.raises(StartupError, match=cause):
        read_spec(config | changes)


@pytest.mark.parametrize("model_type", ["minimax_m3_vl_text", "qwen4_text", "qwen4_moe_text"])
def test_the_defaults_are_transformers(model_type):
    spelled_out, left_out = (
        read_spec(config)
        for config in (transformers.AutoConfig.for_model(model_type).to_dict(), {"model_type": model_type})
    )
    assert spelled_out == left_out
