import pytest
import torch
import transformers

import shoal
from shoal.engine.request import Request, SamplingParams
from shoal.kernels.cpu.native import supported_isas
from shoal.models.loading.hub import download_model
from tests.support.fakes.gpu_rounding import GpuRoundingBackend
from tests.support.harness.engines import new_engine, run_requests
from tests.support.harness.rank_processes import RankProcesses, weight_bytes
from tests.support.marks import long
from tests.support.models.adapters import (
    ATTENTION_MODULES,
    EMBEDDING_MODULES,
    MLP_MODULES,
    load_adapters,
    make_peft_model,
    store_adapter,
)
from tests.support.models.checkpoints import PROSE, oracle_logprobs
from tests.support.models.quantized import quant_formats
from tests.support.models.real import REAL_MOE


@pytest.fixture(scope="module")
def oracle(real_folder):
    tokens = transformers.AutoTokenizer.from_pretrained(real_folder)(PROSE).input_ids[:1501]
    assert len(tokens) == 1501
    model = transformers.AutoModelForCausalLM.from_pretrained(real_folder, dtype=torch.float32)
    return tokens, oracle_logprobs(model, tokens)


@pytest.mark.parametrize("isa", [long(isa) if isa == "portable" else isa for isa in supported_isas()])
@pytest.mark.parametrize(("dtype", "bound"), [("bfloat16", 0.06), ("float32", 0.001)])
def test_logprobs_on_prose_are_close_to_float32_transformers(real_folder, oracle, isa, dtype, bound):
    count = 300 if isa == "portable" else 1500  # it is slow
    tokens = oracle[0][: count + 1]
    expected = oracle[1][:count]
    (scored,) = shoal.LLM(real_folder, dtype=dtype, cpu_isa=isa).generate(tokens, max_tokens=0, prompt_logprobs=0)
    distance = (torch.tensor(scored.prompt_logprobs) - expected).abs().mean()
    print(f"{isa} {dtype}: {distance:.6f}")
    assert distance < bound


@pytest.mark.parametrize(("kind", "bound"), [("int8", 0.1), ("int4", 0.5)])
def test_and_so_are_those_of_quantized_weights(real_folder, oracle, kind, bound):
    (scored,) = shoal.LLM(real_folder, quantization=kind).generate(oracle[0], max_tokens=0, prompt_logprobs=0)
    distance = (torch.tensor(scored.prompt_logprobs) - oracle[1]).abs().mean()
    print(f"{kind}: {distance:.3f}")
    assert distance < bound


@pytest.mark.parametrize(("kind", "bound"), [("fp8", 0.1), long("int8", 0.1), long("int4", 0.5)])
def test_and_those_of_quantized_weights_with_a_gpus_rounding(real_folder, oracle, kind, bound):
    settings = {"quantization": kind, "max_model_len": 2048, "kv_cache_memory_bytes": 256 << 20}
    engine = new_engine(real_folder, GpuRoundingBackend(torch.bfloat16), max_num_batched_tokens=2048, **settings)
    assert {quant_format.kind for quant_format in quant_formats(engine.runner.model)} == {kind}
    outputs = run_requests(engine, Request("r", oracle[0], SamplingParams(max_tokens=0, prompt_logprobs=0)))["r"]
    scores = torch.tensor([score.logprob for score in outputs[0].prefill.prompt_logprobs])
    distance = (scores - oracle[1]).abs().mean()
    print(f"{kind}: {distance:.3f}")
    assert distance < bound


def distance_on_ranks(folder, tokens, expected, adapter=None, **settings):
    """And the most that a rank holds, as a share of the checkpoint."""
    with RankProcesses(folder, max_model_len=2048, kv_cache_memory_bytes=256 << 20, **settings) as ranks:
        name = load_adapters(ranks, adapter)[0] if adapter else ""
        (output,) = ranks.run(Request("r", tokens, SamplingParams(max_tokens=0, prompt_logprobs=0), adapter=name))["r"]
        share = max(ranks.call("ask", weight_bytes)) / (folder / "model.safetensors").stat().st_size
    distance = (torch.tensor([score.logprob for score in output.prefill.prompt_logprobs]) - expected).abs().mean()
    print(f"{settings}: {distance:.6f}, holding {share:.1%}")
    return distance, share


@pytest.mark.parametrize("layout", ["tensor_parallel_size", "pipeline_parallel_size"])
@pytest.mark.long
def test_on_two_ranks(real_folder, oracle, layout):
    distance, share = distance_on_ranks(real_folder, *oracle, **{layout: 2})
    assert distance < 0.06 and share < 0.75


@pytest.mark.long
def test_an_adapter_is_as_close_to_peft_as_the_base_is_to_transformers(real_folder, oracle, tmp_path):
    tokens = oracle[0][:401]
    plain = oracle[1][:400]
    base = transformers.AutoModelForCausalLM.from_pretrained(real_folder, dtype=torch.float32)
    tuned = make_peft_model(
        base,
        tmp_path,
        spread=0.02,
        r=16,
        lora_alpha=32,
        target_modules=ATTENTION_MODULES + MLP_MODULES + EMBEDDING_MODULES,
    )
    expected = oracle_logprobs(tuned, tokens)
    stored = store_adapter(tmp_path, real_folder)
    moved = (expected - plain).abs().mean()
    print(f"the adapter moves a logprob by {moved:.3f}")
    usual = distance_on_ranks(real_folder, tokens, plain)[0]
    for ranks in (1, 2):
        assert distance_on_ranks(real_folder, tokens, expected, stored, tensor_parallel_size=ranks)[0] < 1.5 * usual
    assert moved > 10 * usual


@pytest.fixture(scope="module")
def granite():
    folder = download_model(REAL_MOE)
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(PROSE).input_ids[:301]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return folder, tokens, oracle_logprobs(model, tokens)


@pytest.mark.parametrize(("ranks", "whole_experts"), [(1, False), long(2, False), long(2, True)])
def test_a_real_moe_model_is_close_to_float32_transformers(granite, ranks, whole_experts):
    distance, share = distance_on_ranks(*granite, tensor_parallel_size=ranks, enable_expert_parallel=whole_experts)
    assert distance < 0.08 and share < 1.2 / ranks
