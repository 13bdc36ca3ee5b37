"""The native kernels for quantized weights and KV, against the reference."""

from dataclasses import replace

import pytest
import torch

from shoal.kernels.interface.quantization import QUANT_KINDS, QuantFormat
from shoal.kernels.interface.shapes import Heads
from shoal.kernels.reference import quantization
from shoal.kernels.reference.backend import ReferenceBackend
from tests.kernels.cpu.test_ops import assert_close, attend, attention_inputs

FORMATS = [
    *(QuantFormat.default_for(kind, 128) for kind in QUANT_KINDS),
    *(QuantFormat.default_for(kind, 16) for kind in QUANT_KINDS),
    QuantFormat("int4", 96),
]


def filled(backend, quant_format, weight, bias=None, gated=False, inputs=None):
    matrix = backend.new_coded_matrix(
        len(weight), inputs or weight.shape[1], quant_format, bias=bias is not None, gated=gated
    )
    backend.fill(matrix, weight, bias)
    return matrix


def weights(backend, matrix):
    return backend.embed(torch.arange(matrix.outputs, dtype=torch.int32), matrix)


@pytest.mark.parametrize("quant_format", FORMATS, ids=str)
def test_quantizing_is_as_good_as_the_references(cpu, quant_format):
    weight = (torch.randn(75, 384) * torch.logspace(-6, 2, 75)[:, None]).to(cpu.dtype).float()
    weight[3] = 0
    weight[4] = weight[4].abs()
    weight[5, ::2] *= 1e-5
    on_cpu, on_reference = (
        weights(backend, filled(backend, quant_format, weight)) for backend in (cpu, ReferenceBackend(cpu.dtype))
    )
    assert (on_cpu != on_reference).float().mean() < (
        0.02 if quant_format.kind == "int4" else 1e-9
    )  # where two ranges tie
    misses = (on_cpu - weight).norm(dim=1)
    assert (
        misses <= {"int8": 0.01, "int4": 0.12, "fp4": 0.15, "fp8": 0.04}[quant_format.kind] * weight.norm(dim=1)
    ).all()


@pytest.mark.parametrize("quant_format", FORMATS, ids=str)
@pytest.mark.parametrize(("rows", "inputs"), [(1, 384), (23, 384), (9, 8448)])
def test_products_match_and_a_row_has_the_same_bits_in_any_batch(cpu, quant_format, rows, inputs):
    reference, x = ReferenceBackend(cpu.dtype), torch.randn(rows, inputs).to(cpu.activation_dtype)
    lines, bias = quantization.quantize(quant_format, torch.randn(96, inputs) / inputs**0.5), torch.randn(96)
    sorted_and_smoothed = {"order": torch.randperm(inputs).int(), "gains": torch.rand(inputs)} if rows == 23 else {}

    def new_matrix(backend, gated=False):
        matrix = filled(backend, quant_format, lines, bias, gated, inputs)
        return replace(matrix, **sorted_and_smoothed if quant_format.quantizes_activations else {})

    matrix = new_matrix(cpu)
    whole = cpu.linear(x, matrix)
    tolerance = 1e-4 if quant_format.quantizes_activations or x.dtype == torch.float32 else 2e-2
    torch.testing.assert_close(whole, reference.linear(x, new_matrix(reference)), atol=tolerance, rtol=tolerance)
    for count in range(1, min(rows, 10)):
        assert torch.equal(cpu.linear(x[1 : 1 + count], matrix), whole[1 : 1 + count])
    gated = cpu.gated_linear(x, new_matrix(cpu, True)).float()
    torch.testing.assert_close(gated, reference.gated_linear(x, new_matrix(reference, True)), atol=3e-2, rtol=3e-2)


@pytest.mark.parametrize(("kind", "byte"), [("int8", 0xFF), ("int4", 0xFF), ("fp4", 0x77)])
def test_the_largest_levels_do_not_saturate_and_a_nan_is_not_hidden(cpu, kind, byte):
    quant_format = QuantFormat.default_for(kind, 64)
    lines = quantization.quantize(quant_format, torch.randn(32, 64))
    lines[:, quant_format.scale_bytes(64) :] = byte
    x = torch.tensor([[1.0, 1], [-1, -1], [1, -1], [1, 0.004], [0, 0], [1, torch.nan], [1, torch.inf]]).repeat(1, 32)
    x = x.to(cpu.activation_dtype)
    on_cpu, on_reference = (
        backend.linear(x, filled(backend, quant_format, lines, inputs=64))
        for backend in (cpu, ReferenceBackend(cpu.dtype))
    )
    torch.testing.assert_close(on_cpu, on_reference, atol=1e-3, rtol=1e-4, equal_nan=True)
    assert on_cpu[5:].isnan().all()


@pytest.mark.parametrize("kind", ["int8", "fp8"])
@pytest.mark.parametrize("heads", [Heads(9, 3, 64), Heads(7, 1, 80, window=5), Heads(2, 1, 256)], ids=str)
def test_attention_over_a_quantized_cache_that_held_nan(cpu, heads, kind):
    heads, pages = replace(heads, coded=kind), torch.randperm(100).tolist()
    qkv, rotations, _ = attention_inputs(heads, normed=False)
    inputs = qkv, rotations.round(), None  # so that both round the same numbers
    steps = [
        [(pages[:40], range(255)), (pages[40:], range(1))],
        [(pages[40:], range(1, 2)), (pages[:40], range(255, 530))],
    ]
    reference = ReferenceBackend(cpu.dtype)
    on_cpu, on_reference = (backend.new_cache(100, heads) for backend in (cpu, reference))
    on_cpu.view(torch.uint8).fill_(255)
    for chunks in steps:
        prefill = attend(cpu, heads, on_cpu, inputs, chunks)
        assert_close(cpu, prefill, attend(reference, heads, on_reference, inputs, chunks))
    for position in (255, 256, 301, 529):
        decode = attend(cpu, heads, on_cpu, inputs, [(pages[:40], range(position, position + 1))])
        assert torch.equal(decode[0], prefill[1 + position - 255])
