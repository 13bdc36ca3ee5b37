"""Quantized checkpoints and sharded experts on the transformers backend."""

import pytest
import torch
from safetensors.torch import load_file

from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.configs.layout import ParallelLayout
from shoal.engine.request import Request, SamplingParams
from shoal.kernels.cuda.backend import TritonBackend
from shoal.models.config import read_model_config
from shoal.models.loading.checkpoint import Checkpoint
from shoal.models.shard import ModelShard
from tests.support.harness.engines import new_engine, run_requests
from tests.support.harness.local_fleet import async_test
from tests.support.harness.rank_processes import RankProcesses
from tests.support.harness.weight_updates import SMALL_SETTINGS, WeightUpdateHarness
from tests.support.models.checkpoints import TINY_VOCAB, oracle_logprobs, tiny_checkpoint
from tests.support.models.quantized import quantized_checkpoint

SCORED = Request("r", [*range(40)], SamplingParams(0, prompt_logprobs=0))


def error_of(oracle, outputs):
    actual = torch.tensor([score.logprob for score in outputs["r"][0].prefill.prompt_logprobs])
    return (actual - oracle_logprobs(oracle, SCORED.prompt, TINY_VOCAB)).abs().median()


@pytest.mark.parametrize(
    ("family", "scheme", "kind"),
    [("olmoe", "fp8 16", "fp8"), ("olmoe", "NVFP4A16", "fp4"), ("olmo2", "gptq 4 gptq", "int4")],
)
def test_a_quantized_checkpoint_keeps_its_codes(tmp_path, monkeypatch, family, scheme, kind):
    folder, oracle = quantized_checkpoint(tmp_path, scheme, family)
    dequantized = []
    read = Checkpoint.read

    def record(checkpoint, name, *slices, **options):
        dequantized.append(name)
        return read(checkpoint, name, *slices, **options)

    monkeypatch.setattr(Checkpoint, "read", record)
    engine = new_engine(folder)
    model = engine.runner.model
    formats = [matrix.coding for weight in model._matrices.values() for matrix in weight.matrices]
    formats += model.expert_store.pool.codings if family == "olmoe" else ()
    assert {each.kind for each in formats if each} == {kind}
    assert dequantized and not any(".experts." in name for name in dequantized)
    assert error_of(oracle, run_requests(engine, SCORED)) < 0.03


def test_two_ranks_divide_quantized_experts(tmp_path):
    folder, oracle = quantized_checkpoint(tmp_path, "W4A16", "olmoe")
    with RankProcesses(folder, tensor_parallel_size=2, enable_expert_parallel=True) as ranks:
        assert error_of(oracle, ranks.run(SCORED)) < 0.03


def test_experts_that_the_kernels_do_not_take_still_run_undivided(tmp_path):
    oracle = tiny_checkpoint(tmp_path, "olmoe", intermediate_size=40)
    assert error_of(oracle, run_requests(new_engine(tmp_path), SCORED)) < 1e-4
    with pytest.raises(StartupError, match="finds no experts to divide"):
        read_model_config(EngineConfig(model=str(tmp_path), tensor_parallel_size=2, enable_expert_parallel=True))


def test_a_rank_holds_only_its_share_of_the_experts(seeded):
    folder, oracle = seeded("olmoe")
    spec = read_model_config(EngineConfig(model=str(folder))).spec
    whole = ModelShard(spec, ParallelLayout(), 0)
    half = ModelShard(spec, ParallelLayout(tp_size=2, expert_parallel=True), 1)
    assert whole.num_params == oracle.num_parameters()
    assert 2 * half.num_expert_slots == whole.num_expert_slots == oracle.config.num_experts
    model = new_engine(folder).runner.model
    assert not [name for name, _ in model._module.named_parameters() if ".experts." in name]


@async_test
async def test_an_update_is_quantized_as_the_checkpoint_was(tmp_path):
    folder, _ = quantized_checkpoint(tmp_path / "old", "fp8 16", "olmoe")
    oracle = tiny_checkpoint(tmp_path / "new", "olmoe", seed=1, intermediate_size=192)
    async with WeightUpdateHarness(folder, tmp_path) as bench:
        before = error_of(oracle, run_requests(bench.engine, SCORED))
        await bench.push(load_file(tmp_path / "new/model.safetensors"))
        assert 1e-4 < error_of(oracle, run_requests(bench.engine, SCORED)) < before / 5


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_quantized_experts_on_the_triton_kernels(tmp_path):
    folder, oracle = quantized_checkpoint(tmp_path, "W4A16", "olmoe", num_hidden_layers=1)
    engine = new_engine(folder, TritonBackend(torch.float16, "cpu"), **SMALL_SETTINGS)
    assert error_of(oracle, run_requests(engine, SCORED)) < 0.03
