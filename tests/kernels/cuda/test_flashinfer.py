import random
from dataclasses import replace

import pytest
import torch

from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.engine.request import Request, SamplingParams
from shoal.kernels.backend import ModelTraits
from shoal.kernels.check.case import CaseSizes
from shoal.kernels.check.cases import all_cases
from shoal.kernels.check.run_on_gpu import compare_with_reference
from shoal.kernels.cuda.attention.flashinfer_attention import FlashInferAttention, why_flashinfer_unavailable
from shoal.kernels.cuda.device import choose_attention, why_not_invariant
from shoal.kernels.interface.shapes import FEATURE_ATTENTION_SINKS, FEATURE_TRANSFORMERS_BACKEND, Heads
from shoal.kernels.reference.backend import ReferenceBackend
from shoal.kernels.replay import BucketedReplay
from tests.support.fakes import fake_flashinfer
from tests.support.harness.engines import new_engine, run_requests
from tests.support.models.checkpoints import tiny_checkpoint

SMALL = CaseSizes(
    hidden_size=16,
    intermediate_size=16,
    vocab_size=16,
    heads=Heads(4, 2, 64),
    num_prefill_tokens=48,
    num_decode_seqs=18,
    context_len=96,
    num_experts=8,
    moe_intermediate_size=16,
)


class FakeFlashInferBackend(ReferenceBackend):
    """The reference for all but attention. Like a graph, a replay keeps the wrappers that it was recorded with."""

    asynchronous = sheds = True

    def __init__(self, dtype):
        super().__init__(dtype)
        self.attention_impl = FlashInferAttention(self, fake_flashinfer, fake_flashinfer.FakeCudaEvent)
        self.kinds = []
        self.replays = 0

    def new_cache(self, pages, heads):
        self.kinds = list({*self.kinds, heads})
        return super().new_cache(pages, heads).zero_()

    def prepare(self, host, batch, static):
        self.attention_impl.plan(self.kinds, host, batch, static)

    def attention(self, queries, heads, cache, batch):
        return self.attention_impl.run(queries.to(self.dtype), heads, cache, batch)

    def capture(self, forward, capacity):
        def record(work):
            wrappers = dict(self.attention_impl._current)
            assert all(wrapper.made.use_cuda_graph for wrapper in wrappers.values())

            def replay():
                assert self.attention_impl._current == wrappers
                self.replays += 1
                return work()

            return replay

        return BucketedReplay(self, forward, capacity, record)


@pytest.mark.parametrize("case", [case for case in all_cases(SMALL) if case.flashinfer], ids=lambda case: case.name)
def test_what_we_hand_over_means_what_the_reference_computes(case):
    compare_with_reference(case, FakeFlashInferBackend(torch.bfloat16))


@pytest.mark.parametrize("eager", [False, True])
def test_the_engines_page_tables_through_prefill_padded_decode_and_two_kinds_of_layer(tmp_path, eager):
    tiny_checkpoint(tmp_path, "qwen2", use_sliding_window=True, sliding_window=20, max_window_layers=1)
    rng = random.Random(0)
    sampling = SamplingParams(max_tokens=20, logprobs=0)
    requests = [Request(str(n), rng.choices(range(256), k=n), sampling) for n in (1, 15, 16, 17, 64)]
    requests.append(replace(requests[-1], id="cached", choice=1, sampling=replace(sampling, max_tokens=7)))
    settings = {"kv_cache_memory_bytes": 4 << 20, "max_num_seqs": 8, "max_num_batched_tokens": 40}
    backend = FakeFlashInferBackend(torch.float32)
    actual = run_requests(new_engine(tmp_path, backend, enforce_eager=eager, **settings), *requests)
    expected = run_requests(new_engine(tmp_path, ReferenceBackend(torch.float32), **settings), *requests)
    assert (backend.replays > 10) != eager
    for name, outputs in expected.items():
        assert [o.token for o in actual[name]] == [o.token for o in outputs]
        assert [o.logprob.logprob for o in actual[name]] == pytest.approx(
            [o.logprob.logprob for o in outputs], abs=1e-4
        )


def test_a_keyword_that_flashinfer_lacks_would_be_caught():
    wrapper = fake_flashinfer.BatchDecodeWithPagedKVCacheWrapper(torch.zeros(1, dtype=torch.uint8), backend="fa2")
    with pytest.raises(TypeError, match="soft_cap"):
        wrapper.plan(*[None] * 7, soft_cap=1.0)


USUAL = ModelTraits(torch.bfloat16, 128)


@pytest.mark.parametrize(
    ("model", "obstacle", "cause"),
    [
        (USUAL, "it is not installed", "not installed"),
        (replace(USUAL, dtype=torch.float32), None, "float32"),
        (replace(USUAL, head_size=80), None, "not 80"),
        (replace(USUAL, extras=frozenset([FEATURE_ATTENTION_SINKS])), None, "sinks"),
    ],
)
def test_flashinfer_is_taken_only_when_asked_for_and_is_refused_where_it_does_not_fit(model, obstacle, cause):
    asking = EngineConfig(model="m", attention_backend="flashinfer")
    assert choose_attention(asking, USUAL, lambda: None) == "flashinfer"
    assert choose_attention(EngineConfig(model="m", deterministic=False), USUAL, lambda: None) == "triton"
    with pytest.raises(StartupError, match=cause):
        choose_attention(asking, model, lambda: obstacle)


@pytest.mark.parametrize(
    ("settings", "model", "cause"),
    [
        ({"attention_backend": "flashinfer"}, USUAL, "flashinfer is not batch-invariant"),
        ({"attention_backend": "torch"}, USUAL, "torch is not batch-invariant"),
        ({"all2all_backend": "deepep"}, USUAL, "DeepEP's sums"),
        ({}, replace(USUAL, extras=frozenset([FEATURE_TRANSFORMERS_BACKEND])), "transformers runs this model"),
    ],
)
def test_determinism_is_the_default_and_what_loses_it_is_named_or_refused(settings, model, cause):
    for deterministic in (None, True):
        assert why_not_invariant(EngineConfig(model="m", deterministic=deterministic), USUAL) is None
    assert cause in why_not_invariant(EngineConfig(model="m", **settings), model)
    assert "--no-deterministic" in why_not_invariant(EngineConfig(model="m", deterministic=False, **settings), model)
    with pytest.raises(StartupError, match=f"--deterministic cannot be had: .*{cause}"):
        why_not_invariant(EngineConfig(model="m", deterministic=True, **settings), model)


def test_flashinfer_is_unavailable_until_there_is_a_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert "needs nvcc" in why_flashinfer_unavailable()
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").touch(0o755)
    assert why_flashinfer_unavailable() is None
