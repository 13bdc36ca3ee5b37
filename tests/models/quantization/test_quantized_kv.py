"""A quantized KV cache through the whole engine: latent attention on the CPU, and the CUDA kernels."""

import random
from dataclasses import replace

import pytest
import torch

from shoal.configs.errors import StartupError
from shoal.engine.request import Request, SamplingParams
from shoal.engine.worker.kv_pool import KVPool
from shoal.kernels.cpu.backend import CpuBackend
from shoal.kernels.interface.shapes import Heads
from shoal.kernels.reference.backend import ReferenceBackend
from tests.support.fakes.fake_cuda_graphs import FakeGraphBackend
from tests.support.harness.engines import PaddedCpuBackend, new_engine, output_bits, run_requests
from tests.support.harness.local_fleet import LocalFleet, async_test
from tests.support.models.checkpoints import TINY_VOCAB, logprobs_of, oracle_logprobs

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy, about masked elements

PROBE = Request("r", random.Random(0).choices(range(256), k=300), SamplingParams(4, seed=1, logprobs=1))
SETTINGS = {"max_num_batched_tokens": 70, "max_num_seqs": 4, "max_model_len": 336, "kv_cache_memory_bytes": 8 << 20}


def prompt_logprobs(engine, request):
    scored = replace(request, cache_salt="scored", sampling=SamplingParams(1, logprobs=0, prompt_logprobs=0))
    return logprobs_of(run_requests(engine, scored)[request.id])[:-1]


def assert_keeps_its_bits(quiet, busy, request):
    """Compares the request alone with itself in a crowd and resumed, on another engine."""
    alone = output_bits(run_requests(quiet, request)[request.id])
    other = replace(request, id="other", prompt=request.prompt[3:8])
    resumed = replace(request, id="resumed", cache_salt="resumed", output=[token for token, _, _ in alone[:2]])
    outputs = run_requests(busy, other, request, resumed)
    assert output_bits(outputs[request.id]) == alone
    assert output_bits(outputs["resumed"]) == alone[2:]


@pytest.mark.parametrize(("kind", "bound"), [("int8", 0.06), ("fp8", 0.15)])
@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32"])
def test_latents_on_the_cpu_are_close_take_less_memory_and_keep_their_bits(seeded, family, kind, bound):
    folder, oracle = seeded(family)
    settings = SETTINGS | {"kv_cache_dtype": kind}
    engine = new_engine(folder, **settings)
    plain = new_engine(folder, **SETTINGS).runner
    assert engine.runner.kv_compat_hash != plain.kv_compat_hash
    assert engine.runner.kv_memory.pools[0].page_bytes < 0.8 * plain.kv_memory.pools[0].page_bytes

    actual = prompt_logprobs(engine, PROBE)
    error = (actual - oracle_logprobs(oracle, PROBE.prompt, TINY_VOCAB)).abs().median()
    assert 1e-4 < error < bound
    expected = prompt_logprobs(new_engine(folder, ReferenceBackend(torch.float32), **settings), PROBE)
    assert (actual - expected).abs().median() < error / 4
    busy = new_engine(folder, PaddedCpuBackend(torch.float32), **settings | {"max_num_batched_tokens": 37})
    assert_keeps_its_bits(engine, busy, PROBE)


@pytest.mark.parametrize(
    ("family", "kind"),
    [("llama", "fp8"), ("deepseek_v3", "int8")]
    + [
        pytest.param(*pair, marks=pytest.mark.long)
        for pair in (("llama", "int8"), ("deepseek_v3", "fp8"), ("deepseek_v32", "fp8"))
    ],
)
def test_the_cuda_kernels_are_close_to_the_reference_and_keep_their_bits(seeded, family, kind):
    folder = seeded(family, num_hidden_layers=1)[0]
    settings = SETTINGS | {"kv_cache_dtype": kind, "max_loras": 0, "max_model_len": 64}
    request = replace(PROBE, prompt=PROBE.prompt[:18])
    quiet = new_engine(folder, FakeGraphBackend(torch.float16), **settings)
    expected = prompt_logprobs(new_engine(folder, ReferenceBackend(torch.float16), **settings), request)
    assert (prompt_logprobs(quiet, request) - expected).abs().median() < 0.02
    busy = new_engine(folder, FakeGraphBackend(torch.float16), **settings | {"max_num_batched_tokens": 16})
    assert_keeps_its_bits(quiet, busy, request)


@async_test
async def test_quantized_latents_return_from_a_store(seeded, tmp_path, patience):
    folder = seeded("deepseek_v32")[0]
    settings = SETTINGS | {"kv_cache_dtype": "fp8", "dtype": "bfloat16"}
    alone = output_bits(run_requests(new_engine(folder, **settings), PROBE)["r"])
    async with LocalFleet(folder, kv_store=f"file://{tmp_path}?timeout=20", **settings) as site:
        await site.add("first")
        await site.ask(PROBE)
        await site.retire("first")
        await site.add("second")
        assert await site.ask(PROBE) == (alone, 288)


@pytest.mark.parametrize("new_backend", [CpuBackend, ReferenceBackend])
def test_a_latent_page_is_withheld_for_a_nan_in_a_scale_or_a_rotary_key_but_not_for_its_codes(new_backend):
    heads = Heads(4, 1, 48, latent=32, coded="int8")
    row = heads.quantized_latent_row(2)
    pool = KVPool(new_backend(torch.bfloat16), 3, {0: heads})
    tokens = pool.caches[0].view(torch.uint8).view(3, 16, row.size).zero_()
    tokens[0, :, row.codes_start :] = 255
    tokens[1, 5, :4] = 255
    tokens[2, 15, row.codes_start - 2 : row.codes_start] = 255
    assert [page is None for page in pool.read_pages([0, 1, 2])] == [False, True, True]


def test_a_plugin_must_name_quantized_latents_itself(seeded):
    class Plugin(ReferenceBackend):
        extras = ReferenceBackend.ALL_EXTRAS

    folder = seeded("deepseek_v3")[0]
    settings = SETTINGS | {"kv_cache_dtype": "int8"}
    with pytest.raises(StartupError, match="a quantized latent KV cache, which this device lacks"):
        new_engine(folder, Plugin(torch.float32), **settings)
    Plugin.extras |= {"a quantized latent KV cache"}
    actual = prompt_logprobs(new_engine(folder, Plugin(torch.float32), **settings), PROBE)
    assert torch.equal(actual, prompt_logprobs(new_engine(folder, ReferenceBackend(torch.float32), **settings), PROBE))
