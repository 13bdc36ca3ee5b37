"""Quantized checkpoints and sharded experts on the transformers backend."""

import pytest
import torch

from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.engine.request import Request, SamplingParams
from shoal.models.config import read_model_config
from shoal.models.loading.checkpoint import Checkpoint
from tests.support.harness.engines import new_engine, run_requests
from tests.support.harness.rank_processes import RankProcesses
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
