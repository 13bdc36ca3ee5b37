"""The CUDA kernels' reading of a quantized KV cache, in the interpreter."""

from dataclasses import replace

import pytest
import torch

from shoal.kernels.check.case import new_batch
from shoal.kernels.cuda.backend import TritonBackend
from shoal.kernels.cuda.runtime.launch import launch
from shoal.kernels.cuda.runtime.target import INTERPRETER
from shoal.kernels.interface.shapes import Heads
from shoal.kernels.reference.backend import ReferenceBackend
from shoal.kernels.reference.kv_quantization import dequantize_kv_pages, split_scales_and_codes

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy, about masked elements


@pytest.mark.parametrize(("kind", "capability"), [("int8", 90), ("fp8", 90), ("fp8", 80)])
def test_every_code_is_widened_exactly(kind, capability):
    backend = TritonBackend(torch.float32, "cpu", target=replace(INTERPRETER, capability=capability))
    heads = Heads(1, 1, 256, coded=kind)
    cache = backend.new_cache(1, heads)
    scales, codes = split_scales_and_codes(cache, backend.page_size)
    scales[:] = 1
    codes[:] = torch.arange(256)
    if kind == "fp8":
        codes[..., 127::128] = 0  # these two are NaN, and are never stored
    host, batch = new_batch(backend, [(1, 1)])
    backend.prepare(host, batch, None)
    only_value = dequantize_kv_pages(kind, cache, backend.page_size)[0, 1, 0]
    assert torch.equal(backend.attention(torch.zeros(1, 256), heads, cache, batch), only_value)


@pytest.mark.parametrize("kind", ["int8", "fp8"])
@pytest.mark.parametrize("magnitude", [1e-3, 1e4])
def test_float16_keeps_its_precision_with_small_and_large_values(kind, magnitude):
    torch.manual_seed(0)
    backend = TritonBackend(torch.float16, "cpu")
    reference = ReferenceBackend(torch.float16)
    heads = Heads(2, 1, 16, coded=kind)
    host, batch = new_batch(backend, [(200, 200)])
    cache = backend.new_cache(len(host.pages), heads)
    qkv = torch.randn(200, 64)
    qkv[:, 48:] *= magnitude
    queries = reference.rope_store(qkv, torch.randn(200, 16), None, heads, cache, batch).half()
    backend.prepare(host, batch, None)
    actual = backend.attention(queries, heads, cache, batch).float() / magnitude
    expected = reference.attention(queries, heads, cache, batch) / magnitude
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("kind", ["int8", "fp8"])
@pytest.mark.parametrize("reordered", [False, True])
def test_the_trial_rejects_a_tile_only_if_it_adds_in_another_order(kind, reordered):
    def launch_with_other_blocks(kernel, grid, *arguments, **options):
        if reordered and options.get("QUERIES") == 16:
            options["KEYS"] = 16
        launch(kernel, grid, *arguments, **options)

    backend = TritonBackend(torch.float16, "cpu", launch=launch_with_other_blocks)
    backend.new_cache(1, Heads(2, 1, 16, coded=kind))
    backend.prepare(*new_batch(backend, [(1, 1)]), None)
    assert [rejected.cause for rejected in backend.tuner.rejected] == ["its bits differ"] * reordered
