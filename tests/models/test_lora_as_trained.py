"""Adapters as trainers save and merge them, against PEFT."""

import copy

import peft
import pytest
import safetensors.torch
import torch

from shoal.client.lora import _extract_active_adapter
from shoal.models.lora.peft import PEFT_WEIGHTS_FILE
from tests.models.test_lora import SMALL, assert_matches, mixed
from tests.support.fakes.fake_cuda_graphs import FakeGraphBackend
from tests.support.harness.engines import new_engine, run_requests
from tests.support.harness.local_fleet import async_test
from tests.support.harness.rank_processes import RankProcesses
from tests.support.harness.weight_updates import SMALL_SETTINGS, WeightUpdateHarness, sample_output
from tests.support.models.adapters import EMBEDDING_MODULES, load_adapters, make_peft_model, store_adapter

WIDE = {"hidden_size": 528, "num_hidden_layers": 1, "initializer_range": 0.02}  # above the usual limit on ranks


@pytest.mark.parametrize(
    ("family", "shape", "config"),
    [
        ("llama", {}, {"modules_to_save": ["lm_head"]}),
        ("llama", WIDE, {"modules_to_save": EMBEDDING_MODULES}),
        ("llama", {}, {"modules_to_save": ["lm_head"], "target_modules": ["q_proj", "embed_tokens"]}),
        ("gemma2", {}, {"modules_to_save": ["lm_head"]}),  # which is tied, and scales its embedding
        ("gemma2", {}, {"modules_to_save": ["embed_tokens"]}),
        ("gemma2", {}, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    ],
)
def test_an_embedding_or_a_head_that_was_trained_whole(seeded, tmp_path, family, shape, config):
    folder, base = seeded(family, **shape)
    oracle = make_peft_model(base, tmp_path, **config)
    engine = new_engine(folder, **SMALL)
    saved = store_adapter(tmp_path, folder)
    requests = mixed(load_adapters(engine, saved), lengths=(20, 9))
    assert_matches(run_requests(engine, *requests), requests, [oracle, base], tolerance=2e-3)

    in_memory = {name: tensor.clone() for name, tensor in _extract_active_adapter(oracle, None)[0].items()}
    safetensors.torch.save_file(in_memory, tmp_path / PEFT_WEIGHTS_FILE)
    assert store_adapter(tmp_path, folder) == saved


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_whole_head_on_two_ranks_and_in_triton(seeded, tmp_path):
    folder, base = seeded("llama", **WIDE)
    oracle = make_peft_model(base, tmp_path, modules_to_save=EMBEDDING_MODULES)
    stored = store_adapter(tmp_path, folder)
    with RankProcesses(folder, tensor_parallel_size=2, **SMALL) as ranks:
        requests = mixed(load_adapters(ranks, stored), lengths=(3, 2))
        assert_matches(ranks.run(*requests), requests, [oracle, base], tolerance=2e-3)
    engine = new_engine(folder, FakeGraphBackend(torch.float32), **SMALL)
    load_adapters(engine, stored)
    assert_matches(run_requests(engine, *requests), requests, [oracle, base], tolerance=2e-3)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["lm_head", "norm"]}),
        ("qwen3_moe", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*already merged")
@async_test
async def test_a_peft_model_is_pushed_once_it_is_merged(seeded, tmp_path, family, config):
    folder, base = seeded(family)
    model = make_peft_model(copy.deepcopy(base), **config)
    if family == "llama":
        model.add_adapter("unused", peft.LoraConfig(target_modules=["k_proj"], modules_to_save=["lm_head"]))
    async with WeightUpdateHarness(folder, tmp_path) as bench:
        before = bench.answer()
        with pytest.raises(ValueError, match="not merged"):
            await bench.push(model)
        model.merge_adapter()
        with pytest.raises(ValueError, match="pass the model itself"):
            await bench.push(model.state_dict())
        await bench.push(model)
        model.merge_and_unload().save_pretrained(tmp_path / "merged")
        for name in ("tokenizer.json", "tokenizer_config.json"):
            (tmp_path / "merged" / name).write_bytes((folder / name).read_bytes())
        assert before != bench.answer() == sample_output(new_engine(tmp_path / "merged", **SMALL_SETTINGS))
