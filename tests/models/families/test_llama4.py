"""Llama 4's decoder, beyond what `test_families.py` checks of the seeded one."""

import random

import pytest
import torch
from safetensors.torch import load_file, save_file

from shoal.configs.errors import StartupError
from shoal.engine.request import Request, SamplingParams
from shoal.kernels.reference.backend import ReferenceBackend
from shoal.models.families import read_spec
from shoal.models.layers import rope
from tests.support.fakes.fake_cuda_graphs import FakeGraphBackend
from tests.support.harness.engines import new_engine, run_requests
from tests.support.harness.local_fleet import async_test
from tests.support.harness.rank_processes import RankProcesses
from tests.support.harness.weight_updates import SMALL_SETTINGS, WeightUpdateHarness, sample_output
from tests.support.models.checkpoints import assert_logprobs_match, tiny_checkpoint

SCORED = Request("r", random.Random(0).choices(range(256), k=60), SamplingParams(2, logprobs=0, prompt_logprobs=0))
SCOUT_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 16.0, "original_max_position_embeddings": 128}
SCOUT_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 1.0}
VARIANTS = {
    "Scout": {"interleave_moe_layer_step": 1, "rope_parameters": SCOUT_ROPE},
    "Maverick": {"use_qk_norm": False},
    "no chunks": {"attention_chunk_size": None, "attn_temperature_tuning": False, "attention_bias": True},
    "listed layers": {"no_rope_layers": [0, 1, 1, 1], "moe_layers": [0, 2]},
}


def store_experts_one_by_one(folder):
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        module, _, stack = name.rpartition(".")
        parts = stack.split("_")[:-1]
        for expert, matrix in enumerate(tensors.pop(name)):
            for part, weight in zip(parts, matrix.T.chunk(len(parts)), strict=True):
                tensors[f"{module}.{expert}.{part}_proj.weight"] = weight.contiguous()
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_reference_backend_matches_transformers(tmp_path, variant):
    oracle = tiny_checkpoint(tmp_path, "llama4_text", **VARIANTS[variant])
    engine = new_engine(tmp_path, ReferenceBackend(torch.float32), **SMALL_SETTINGS)
    assert_logprobs_match(oracle, SCORED.prompt, run_requests(engine, SCORED)["r"])


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy, about masked elements
def test_the_triton_kernels_match_transformers(seeded):
    folder, oracle = seeded("llama4_text", num_hidden_layers=2, attention_chunk_size=5, floor_scale=3)
    engine = new_engine(folder, FakeGraphBackend(torch.float32), max_num_seqs=2, kv_cache_memory_bytes=4 << 20)
    request = Request("r", SCORED.prompt[:9], SamplingParams(3, logprobs=0, prompt_logprobs=0))
    assert_logprobs_match(oracle, request.prompt, run_requests(engine, request)["r"])


@pytest.mark.long
def test_experts_one_by_one_as_mavericks_fp8_has_them_on_expert_parallel_ranks(tmp_path):
    oracle = tiny_checkpoint(tmp_path, "llama4_text")
    store_experts_one_by_one(tmp_path)
    with RankProcesses(tmp_path, tensor_parallel_size=2, enable_expert_parallel=True) as ranks:
        assert_logprobs_match(oracle, SCORED.prompt, ranks.run(SCORED)["r"])


@async_test
async def test_experts_stored_one_by_one_take_a_trainers_stacks_whole_and_as_deltas(tmp_path):
    tiny_checkpoint(tmp_path / "old", "llama4_text")
    store_experts_one_by_one(tmp_path / "old")
    sent = {}
    async with WeightUpdateHarness(tmp_path / "old", tmp_path) as bench:
        trained = tiny_checkpoint(tmp_path / "new", "llama4_text", seed=1)
        await bench.push(trained, sent=sent)
        assert bench.answer() == sample_output(new_engine(tmp_path / "new", **SMALL_SETTINGS))
        for name, weight in trained.state_dict().items():
            if ".experts." in name:
                weight[:, 1, 2] += 1
        trained.save_pretrained(tmp_path / "new")
        await bench.push(trained, sent=sent)
        assert bench.answer() == sample_output(new_engine(tmp_path / "new", **SMALL_SETTINGS))


def test_scouts_whole_context_must_be_asked_for_and_its_table_is_filled_in_chunks(monkeypatch):
    spec = read_spec({"model_type": "llama4_text", "max_position_embeddings": 10 << 20, "rope_scaling": SCOUT_ROPE})
    assert spec.context_limits() == (1 << 20, 10 << 20)
    at_once = rope.build_rope_tables(spec, 1000)
    monkeypatch.setattr(rope, "_CHUNK_ROWS", 7)
    assert torch.equal(rope.build_rope_tables(spec, 1000), at_once)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_experts_per_tok": 2}, "one expert for each token"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2.0}}, "with use_qk_norm"),
    ],
)
def test_what_would_be_wrong_is_refused(changes, cause):
    with pytest.raises(StartupError, match=cause):
        read_spec({"model_type": "llama4_text"} | changes)


@pytest.mark.parametrize("method", [{"blend": True}, {"rerope_window": 64}])
def test_methods_that_rotate_keys_again_are_refused(seeded, method):
    with pytest.raises(StartupError, match="layers have no RoPE"):
        new_engine(seeded("llama4_text")[0], **method)
