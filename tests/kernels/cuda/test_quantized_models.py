"""Quantized models through the whole engine on the CUDA kernels, with every step replayed from a graph."""

import random
from dataclasses import replace

import pytest
import torch

from shoal.engine.engine import Engine
from shoal.engine.request import Request, SamplingParams
from shoal.kernels.cuda.runtime.target import INTERPRETER
from shoal.models.layers.linear import Linear
from tests.support.fakes.fake_cuda_graphs import FakeGraphBackend
from tests.support.fakes.gpu_rounding import GpuRoundingBackend
from tests.support.harness.engines import new_engine, output_bits, run_requests
from tests.support.harness.local_fleet import async_test
from tests.support.harness.weight_updates import WeightUpdateHarness
from tests.support.marks import exhaustive, long
from tests.support.models.adapters import load_adapters, make_peft_model, store_adapter
from tests.support.models.checkpoints import TINY_VOCAB, logprobs_of, oracle_logprobs, tiny_checkpoint
from tests.support.models.quantized import quant_formats, quantized_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy, about masked elements

SMALL = {"max_num_seqs": 2, "max_num_batched_tokens": 32, "max_model_len": 96, "kv_cache_memory_bytes": 4 << 20}
SAMPLING = SamplingParams(max_tokens=3, logprobs=0, prompt_logprobs=0, seed=0)
SCORED = Request("scored", random.Random(0).choices(range(256), k=22), SAMPLING)
ONE_LAYER = {"num_hidden_layers": 1}
EXPERTS = ONE_LAYER | {"moe_intermediate_size": 96}
WHOLE_BLOCKS = ONE_LAYER | {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128, "head_dim": 64}

# The published scheme, the family, its shape, and the most that a logprob's median error may be. Weight-only formats
# differ from their dequantized models only by float16's rounding. W8A8 formats also round the activations.
PUBLISHED = [
    ("awq", "llama", {}, 0.003),
    ("FP8_DYNAMIC", "llama", ONE_LAYER, 0.1),
    long("gptq", "llama", {}, 0.003),
    exhaustive("gptq 2 gptq", "llama", ONE_LAYER, 0.003),
    exhaustive("gptq 8 gptq", "llama", ONE_LAYER, 0.003),
    exhaustive("W4A16_ASYM", "qwen3_moe", EXPERTS, 0.003),
    exhaustive("W8A16", "llama", ONE_LAYER, 0.003),
    long("W8A8", "qwen3_moe", EXPERTS, 0.02),
    exhaustive("modelopt FP8", "llama", ONE_LAYER, 0.1),
    long("fp8 128", "qwen3_moe", WHOLE_BLOCKS, 0.1),
    exhaustive("FP8_BLOCK", "deepseek_v3", {"num_hidden_layers": 2}, 0.1),
    long("mxfp4", "gpt_oss", ONE_LAYER, 0.003),
    exhaustive("MXFP4A16", "llama", ONE_LAYER, 0.003),
    exhaustive("modelopt", "llama", {}, 0.01),  # the libraries round their dequantized NVFP4 to bfloat16
    long("NVFP4A16", "qwen3_moe", EXPERTS, 0.01),
]


def median_error(engine, oracle, request=SCORED):
    outputs = run_requests(engine, request)[request.id]
    expected = oracle_logprobs(oracle, request.prompt + [output.token for output in outputs], TINY_VOCAB)
    return (logprobs_of(outputs) - expected).abs().median(), outputs


def assert_same_bits_in_a_crowd_and_resumed(engine, alone, request=SCORED):
    """The prompt is then cut into other chunks, and decoded tokens go through a prompt's kernels."""
    again = replace(request, sampling=replace(SAMPLING, prompt_logprobs=None), cache_salt="crowd")
    other = Request("other", list(range(20)), replace(again.sampling, max_tokens=2))
    assert output_bits(run_requests(engine, other, again)[request.id]) == output_bits(alone)
    resumed = replace(again, output=[output.token for output in alone[:2]], cache_salt="resumed")
    assert output_bits(run_requests(engine, resumed)[request.id]) == output_bits(alone)[2:]


@pytest.mark.parametrize(("scheme", "family", "shape", "bound"), PUBLISHED)
def test_a_published_format_gives_its_dequantized_model_and_keeps_its_bits(tmp_path, scheme, family, shape, bound):
    folder, oracle = quantized_checkpoint(tmp_path, scheme, family, **shape)
    engine = new_engine(folder, FakeGraphBackend(torch.float16), max_loras=0, **SMALL)
    formats = quant_formats(engine.runner.model)
    assert formats and {quant_format.w8a8 for quant_format in formats} == {bound > 0.01}
    assert any(quant_format.square_blocks for quant_format in formats) == (scheme == "fp8 128")
    error, alone = median_error(engine, oracle)
    print(f"{scheme}: {error:.4f}")
    assert error < bound
    assert_same_bits_in_a_crowd_and_resumed(engine, alone)


@pytest.mark.long
@pytest.mark.parametrize("scheme", ["awq", "FP8_DYNAMIC"])
def test_a_step_too_large_for_the_few_row_kernels_gives_the_same_bits(tmp_path, scheme):
    folder, _ = quantized_checkpoint(tmp_path, scheme, **ONE_LAYER)
    request = replace(SCORED, prompt=3 * SCORED.prompt)
    outputs = []
    for budget in (32, 96):
        settings = SMALL | {"max_num_batched_tokens": budget, "max_loras": 0}
        outputs += run_requests(new_engine(folder, FakeGraphBackend(torch.float16), **settings), request).values()
    assert torch.equal(*map(logprobs_of, outputs))


@pytest.mark.long
def test_a_chip_without_fp8_units_widens_the_weights(tmp_path):
    folder, oracle = quantized_checkpoint(tmp_path, "fp8 128", "qwen3_moe", **WHOLE_BLOCKS)
    ampere = FakeGraphBackend(torch.float16, replace(INTERPRETER, capability=80))
    engine = new_engine(folder, ampere, max_loras=0, **SMALL)
    error, alone = median_error(engine, oracle)
    assert error < 0.003
    assert_same_bits_in_a_crowd_and_resumed(engine, alone)


@pytest.mark.long
@pytest.mark.exhaustive
@pytest.mark.parametrize(("kind", "bound"), [("fp8", 0.15), ("int4", 0.3)])
@async_test
async def test_weights_quantized_at_load_take_an_update_and_an_adapter(tmp_path, kind, bound):
    shape = {"num_hidden_layers": 2, "moe_intermediate_size": 64, "mlp_only_layers": [0], "num_experts": 4}
    shape |= {"num_experts_per_tok": 2}
    tiny_checkpoint(tmp_path / "old", "qwen3_moe", **shape)
    new = tiny_checkpoint(tmp_path / "new", "qwen3_moe", seed=1, **shape)
    settings = SMALL | {"quantization": kind}
    async with WeightUpdateHarness(tmp_path / "old", tmp_path, FakeGraphBackend(torch.float16), **settings) as bench:
        assert {quant_format.kind for quant_format in quant_formats(bench.engine.runner.model)} == {kind}
        await bench.push(new)
        error, updated = median_error(bench.engine, new)
        print(f"{kind}: {error:.4f}")
        assert error < bound
        restarted = Engine(bench.weight_store.config_for_current(bench.config), FakeGraphBackend(torch.float16))
        assert output_bits(run_requests(restarted, SCORED)[SCORED.id]) == output_bits(updated)

    plain = oracle_logprobs(new, SCORED.prompt, TINY_VOCAB)
    tuned = make_peft_model(new, tmp_path / "adapter", target_modules=["q_proj", "o_proj", "layers.0.mlp.up_proj"])
    assert (oracle_logprobs(tuned, SCORED.prompt, TINY_VOCAB) - plain).abs().median() > 1.5 * bound
    (adapter,) = load_adapters(restarted, store_adapter(tmp_path / "adapter", tmp_path / "new"))
    adapted = replace(SCORED, id="adapted", adapter=adapter)
    error, alone = median_error(restarted, tuned, adapted)
    assert error < bound
    together = run_requests(restarted, *(replace(request, cache_salt="crowd") for request in (SCORED, adapted)))
    assert output_bits(together[adapted.id]) == output_bits(alone)
    assert output_bits(together[SCORED.id]) == output_bits(updated)


@pytest.mark.parametrize(("hidden_size", "num_unquantized"), [(64, 6), (4096, 0)])
def test_fp8_leaves_out_attention_and_the_last_layer_only_in_a_narrow_model(tmp_path, hidden_size, num_unquantized):
    tiny_checkpoint(
        tmp_path,
        "llama",
        num_hidden_layers=2,
        hidden_size=hidden_size,
        intermediate_size=32,
        head_dim=16,
        num_attention_heads=4,
    )
    engine = new_engine(tmp_path, GpuRoundingBackend(torch.float16), quantization="fp8", **SMALL)
    linears = [module for module in engine.runner.model.loadable_modules() if isinstance(module, Linear)]
    assert not any(linear.matrix.coding for linear in linears if linear.role == "embedding_or_head")
    assert sum(not linear.matrix.coding for linear in linears if linear.role == "layer") == num_unquantized
