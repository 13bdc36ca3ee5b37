"""The Triton kernels in the interpreter, which cannot multiply bfloat16."""

import random
import re
from dataclasses import replace

import pytest
import torch
from torch.utils._pytree import tree_leaves

from shoal.engine.request import Request, SamplingParams
from shoal.kernels.check.case import CaseSizes
from shoal.kernels.check.cases import all_cases
from shoal.kernels.check.roofline import GpuRoofline
from shoal.kernels.check.run_on_gpu import compare_with_reference, time_workload
from shoal.kernels.cuda.backend import TritonBackend
from shoal.kernels.interface.shapes import Heads, Routing
from shoal.kernels.reference.backend import ReferenceBackend
from tests.support.fakes.fake_cuda_graphs import FakeGraphBackend
from tests.support.harness.engines import new_engine, run_requests
from tests.support.marks import exhaustive, long
from tests.support.models.checkpoints import TINY_VOCAB, oracle_logprobs, tiny_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy, about masked elements

# Nothing here is a whole number of tiles.
SMALL = CaseSizes(
    hidden_size=200,
    intermediate_size=72,
    vocab_size=4500,
    heads=Heads(6, 2, 24),
    num_prefill_tokens=70,
    num_decode_seqs=5,
    context_len=530,
    num_experts=12,
    moe_intermediate_size=40,
)
# A graph only lets a product use cuBLAS, which the interpreter lacks.
CASES = [case for case in all_cases(SMALL) if not (case.flashinfer or case.name.endswith("in a graph"))]
SLOW = re.compile("8 cache|indexer|adapters 70|sparse|ReRoPE")  # in the interpreter


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(
    "case", [long(case) if SLOW.search(case.name) else case for case in CASES], ids=lambda case: case.name
)
def test_against_the_reference(case, dtype):
    workload, _ = compare_with_reference(case, TritonBackend(dtype, "cpu", case.invariant))
    if workload.torch_baseline:
        # It is only timed, and may have other inputs and no epilogue, so its values cannot match the kernel's.
        results = tree_leaves(workload.torch_baseline())
        assert results and all(result.numel() and result.isfinite().all() for result in results)


def test_the_comparison_can_fail_and_timings_are_set_against_the_tighter_limit():
    class Skewed(TritonBackend):
        def rms_norm(self, hidden, weight, eps):
            return super().rms_norm(hidden, weight, eps) * 1.01

    case = next(case for case in CASES if case.name.startswith("rms_norm"))
    with pytest.raises(AssertionError):
        compare_with_reference(case, Skewed(torch.float32, "cpu"))
    work = replace(compare_with_reference(case, TritonBackend(torch.float32, "cpu"))[0], bytes_moved=3000, flops=5000)
    assert time_workload(work, work, GpuRoofline(1e9, 1e9), lambda _: 1e-5).endswith("limit 5.0 us (50%)")


SAMPLING = SamplingParams(max_tokens=5, top_k=30, top_p=0.9, presence_penalty=0.5, logprobs=2)


def ragged(lengths):
    rng = random.Random(0)
    prompts = (rng.choices(range(256), k=length) for length in lengths)
    return [Request(str(i), p, replace(SAMPLING, seed=i, max_tokens=3 + i % 3)) for i, p in enumerate(prompts)]


@pytest.mark.parametrize("attention", ["triton", long("torch")])
def test_a_model_generates_through_the_whole_engine_as_the_reference_does(tmp_path, attention):
    windowed = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1, "attention_bias": True}
    tiny_checkpoint(tmp_path, "qwen3", num_hidden_layers=2, **windowed)
    backend = TritonBackend(torch.float32, "cpu")
    settings = {"kv_cache_memory_bytes": 2 << 20, "max_num_seqs": 8}
    if attention == "torch":
        backend.attention_impl = None
    requests = ragged([1, 15, 16, 31, 510])  # their outputs cross pages, and the last one a split
    requests.append(replace(requests[-1], id="twin", sampling=replace(SAMPLING, prompt_logprobs=0), prompt=[9] * 12))
    requests.append(replace(requests[2], id="cached", choice=1))
    actual = run_requests(new_engine(tmp_path, backend, max_num_batched_tokens=300, **settings), *requests)
    expected = run_requests(new_engine(tmp_path, ReferenceBackend(torch.float32), **settings), *requests)

    def logprobs(outputs):
        return [
            score.logprob for score in [*outputs[0].prefill.prompt_logprobs, *(output.logprob for output in outputs)]
        ]

    for request in requests:
        got = actual[request.id]
        wanted = expected[request.id]
        assert [(o.token, o.finish_reason) for o in got] == [(o.token, o.finish_reason) for o in wanted]
        assert logprobs(got) == pytest.approx(logprobs(wanted), abs=2e-4)


@pytest.mark.parametrize(
    "family",
    ["dots1", "gpt_oss", *map(exhaustive, ("gemma2", "deepseek_v3", "deepseek_v32", "qwen3_next", "falcon_h1"))],
)
def test_a_model_with_offloaded_weights_generates_as_transformers_does(seeded, family):
    folder, oracle = seeded(family)
    settings = {"max_num_seqs": 2, "kv_cache_memory_bytes": 4 << 20, "cpu_offload_gb": 3e-4}
    engine = new_engine(folder, FakeGraphBackend(torch.float32), **settings)
    (request,) = ragged([9])
    outputs = run_requests(engine, request)[request.id]
    expected = oracle_logprobs(oracle, request.prompt + [output.token for output in outputs], TINY_VOCAB)[-3:]
    assert [output.logprob.logprob for output in outputs] == pytest.approx(expected.tolist(), abs=3e-4)


def test_a_row_of_nan_is_routed_to_real_experts():
    logits = torch.full((1, 12), torch.nan)
    routing = Routing(3, sigmoid=True, groups=4, top_groups=2)
    assert TritonBackend(torch.float32, "cpu").route(logits, None, routing)[0].tolist() == [[0, 1, 2]]
