"""Tests the calls to flash-linear-attention. Each binds to the real signature, and runs the library's plain torch."""

import inspect
import warnings
from types import SimpleNamespace

import pytest
import torch

from shoal.engine.request import Request, SamplingParams
from shoal.kernels.cuda.backend import TritonBackend
from shoal.kernels.cuda.recurrent import flash_linear_attention
from tests.support.harness.engines import new_engine, run_requests
from tests.support.models.checkpoints import assert_logprobs_match, tiny_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def fake_library(calls):
    with warnings.catch_warnings(action="ignore"):  # that there is no GPU
        real = flash_linear_attention.import_fla_ops()
        from fla.ops.gated_delta_rule.naive import naive_recurrent_gated_delta_rule
        from fla.ops.simple_gla.naive import naive_recurrent_simple_gla

    def stand_in(function, plain):
        def call(*arguments, **options):
            given = inspect.signature(function).bind(*arguments, **options).arguments
            if given.pop("use_qk_l2norm_in_kernel", False):
                given |= {name: given[name] * (given[name].square().sum(3, True) + 1e-6).rsqrt() for name in "qk"}
            calls.append(given["q"].shape[1])
            return plain(**given)

        return call

    return SimpleNamespace(
        chunk_gated_delta_rule=stand_in(real.chunk_gated_delta_rule, naive_recurrent_gated_delta_rule),
        chunk_simple_gla=stand_in(real.chunk_simple_gla, naive_recurrent_simple_gla),
    )


@pytest.mark.parametrize(("family", "layers"), [("qwen3_5_text", 2), ("falcon_h1", 1)])
def test_long_chunks_go_through_it_and_the_scan_takes_over_their_states(tmp_path, monkeypatch, family, layers):
    monkeypatch.setattr(flash_linear_attention, "MIN_CHUNK_TOKENS", 12)
    oracle = tiny_checkpoint(tmp_path, family, num_hidden_layers=layers)
    backend = TritonBackend(torch.float32, "cpu")
    calls = []
    backend.chunked_scan = flash_linear_attention.FlaChunkedScan(fake_library(calls), backend.dtype)
    engine = new_engine(tmp_path, backend, kv_cache_memory_bytes=4 << 20, max_num_seqs=40, max_num_batched_tokens=22)
    requests = [Request(str(n), [*range(n, 2 * n)], SamplingParams(2, logprobs=0, prompt_logprobs=0)) for n in (3, 38)]
    outputs = run_requests(engine, *requests)
    assert calls == [16, 3, 13, 6]
    for request in requests:
        assert_logprobs_match(oracle, request.prompt, outputs[request.id])


def test_a_drafters_batch_can_be_planned_too(seeded, tiny_folder, monkeypatch):
    monkeypatch.setattr(flash_linear_attention, "MIN_CHUNK_TOKENS", 12)
    drafting = {"speculative": str(tiny_folder), "speculative_length": "fixed"}
    engine = new_engine(seeded("qwen3_5_text")[0], kv_cache_memory_bytes=8 << 20, max_num_seqs=4, **drafting)
    drafter = engine.runner.drafter
    planner = flash_linear_attention.FlaChunkedScan(None, torch.float32)
    batch_sizes = []
    forward = drafter._forward

    def planned(batch, following):
        planner.plan(batch)
        batch_sizes.append(len(batch.tokens))
        return forward(batch, following)

    drafter._forward = planned
    run_requests(engine, Request("r", [*range(40)], SamplingParams(4)))
    assert max(batch_sizes) > 12
