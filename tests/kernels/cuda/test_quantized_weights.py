"""The GPU's layout of quantized weights, and the ways to multiply by them, in the interpreter."""

import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from triton.runtime import interpreter

from shoal.kernels.cuda.backend import TritonBackend
from shoal.kernels.cuda.gemm.matmul_runner import MatmulRunner
from shoal.kernels.cuda.quantized import w8a8
from shoal.kernels.cuda.quantized.dequantize import spread_ptx
from shoal.kernels.cuda.quantized.layout import PlanarLayout
from shoal.kernels.cuda.runtime.launch import launch
from shoal.kernels.cuda.runtime.target import H200, INTERPRETER
from shoal.kernels.cuda.runtime.tuning import CheckingTuner, FirstChoiceTuner
from shoal.kernels.interface.dense import Matrix, QuantizedWeight
from shoal.kernels.interface.quantization import QuantFormat
from shoal.kernels.interface.shapes import SILU
from shoal.kernels.reference.rounding import dequantize_weight, round_to_scale_dtype

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy, about masked elements

INPUTS = 384
FP8_BY_CHANNEL = QuantFormat("fp8", INPUTS, w8a8=True)
FP8_IN_BLOCKS = QuantFormat("fp8", 128, w8a8=True, square_blocks=True)
INT4 = QuantFormat("int4", 128, scale_dtype="float16")
FORMATS = [
    FP8_BY_CHANNEL,
    FP8_IN_BLOCKS,
    QuantFormat("fp8", 32, w8a8=True, scale_dtype="e8m0"),
    QuantFormat("fp8", 16, w8a8=True),
    QuantFormat("int8", INPUTS, w8a8=True, scale_dtype="bfloat16"),
    QuantFormat("int8", 192, w8a8=True),
    QuantFormat("int8", INPUTS),
    INT4,
    QuantFormat("int4", 48, scale_dtype="bfloat16"),
    QuantFormat("fp4", 32, scale_dtype="e8m0"),
    QuantFormat("fp4", 16, scale_dtype="e4m3"),
]


def published(quant_format, outputs=150):
    """Random codes and scales, with all the bits that the format allows."""
    torch.manual_seed(0)
    levels = 16 if quant_format.is_4bit else 256
    codes = torch.randint(levels, (outputs, INPUTS), dtype=torch.uint8)
    codes[(codes % 128 == 127) & (quant_format.kind == "fp8")] = 0  # NaN
    scales = round_to_scale_dtype(quant_format.scale_dtype, torch.rand(outputs, INPUTS // quant_format.group) + 0.1)
    if quant_format.square_blocks:
        scales = scales[torch.arange(outputs) // 128]
    zeros = torch.randint(levels, scales.shape, dtype=torch.uint8)
    if quant_format.w8a8:
        zeros.fill_(128)
    output_scales = torch.rand(outputs) if quant_format.scale_dtype == "e4m3" else torch.ones(outputs)
    return QuantizedWeight(codes, scales, zeros, output_scales)


def held_values(layout, quant_format, data, outputs):
    return layout.dequantize_rows(Matrix(data, None, outputs, INPUTS, False, quant_format), torch.arange(outputs))


@pytest.mark.parametrize("has_fp8", [True, False])
@pytest.mark.parametrize("quant_format", FORMATS, ids=str)
def test_published_codes_and_scales_are_held_exactly(quant_format, has_fp8):
    layout = PlanarLayout(torch.bfloat16, has_fp8)
    weight = published(quant_format)
    held = held_values(layout, quant_format, layout.pack(quant_format, weight), len(weight.codes))
    assert torch.equal(held, dequantize_weight(quant_format.kind, weight))


@pytest.mark.parametrize("quant_format", FORMATS, ids=str)
def test_a_kernel_reads_every_weight_exactly(quant_format):
    """On a chip without FP8 units, and in float32. A one-hot row stays one-hot in int8."""
    backend = TritonBackend(torch.float32, "cpu", target=replace(INTERPRETER, capability=80))
    weight = published(quant_format)
    matrix = backend.new_coded_matrix(len(weight.codes), INPUTS, quant_format, bias=False, gated=False)
    backend.fill(matrix, backend.pack_quantized(quant_format, weight))
    columns = torch.arange(0, INPUTS, 25)
    product = backend.linear(torch.eye(INPUTS)[columns], matrix)
    expected = dequantize_weight(quant_format.kind, weight).T[columns]
    is_int8_product = quant_format.w8a8 and quant_format.kind == "int8"  # whose scale of 1 / 127 is rounded
    torch.testing.assert_close(product, expected, atol=0, rtol=3e-7 if is_int8_product else 0)


@pytest.mark.parametrize("quant_format", FORMATS, ids=str)
def test_a_pushed_weight_is_rounded_to_the_format(quant_format):
    layout = PlanarLayout(torch.bfloat16)
    weight = torch.randn(150, INPUTS, generator=torch.Generator().manual_seed(0)) * torch.logspace(-3, 0, 150)[:, None]
    weight[5] = 0
    held = held_values(layout, quant_format, layout.quantize(quant_format, weight), len(weight))
    bound = {"int8": 0.01, "fp8": 0.035, "int4": 0.13, "fp4": 0.15}[quant_format.kind]
    assert ((held - weight).norm(dim=1) <= bound * weight.norm(dim=1) + 1e-6).all()


def new_matrix(backend, quant_format, outputs, inputs, gated=False, bias=True):
    normal = torch.Generator().manual_seed(1)
    matrix = backend.new_coded_matrix(outputs, inputs, quant_format, bias=bias, gated=gated)
    backend.fill(matrix, torch.randn(outputs, inputs, generator=normal) / 30, torch.randn(outputs, generator=normal))
    return matrix


def product(backend, operation, x, matrix):
    if operation != "linear_add":
        return getattr(backend, operation)(x, matrix)
    backend.linear_add(x, matrix, hidden := torch.full((len(x), matrix.outputs), 0.3))
    return hidden


def recording_backend(dtype, **options):
    def record(kernel, *arguments, **launch_options):
        backend.launched.append(kernel.__name__)
        launch(kernel, *arguments, **launch_options)

    backend = TritonBackend(dtype, "cpu", launch=record, **options)
    backend.launched = []
    return backend


@pytest.mark.parametrize("operation", ["linear", "linear_add", "gated_linear"])
@pytest.mark.parametrize(("inputs", "parts"), [(192, 1), (1024, 2)])
def test_unpacking_once_gives_the_bits_of_unpacking_in_the_kernel(operation, inputs, parts):
    backend = recording_backend(torch.float16, tuner=FirstChoiceTuner())
    matrix = new_matrix(backend, replace(INT4, group=64), 48, inputs, gated=operation == "gated_linear")
    x = torch.randn(70, inputs, generator=torch.Generator().manual_seed(0)).half()
    whole = product(backend, operation, x, matrix)
    assert backend.launched[: 1 + parts] == ["unpack_kernel"] + ["matmul_kernel"] * parts
    backend.launched.clear()
    for rows in (1, 64):
        assert torch.equal(product(backend, operation, x[:rows], matrix), whole[:rows])
    assert "unpack_kernel" not in backend.launched and ("sum_parts_kernel" in backend.launched) == (parts > 1)


@pytest.mark.parametrize("quant_format", [FP8_BY_CHANNEL, FP8_IN_BLOCKS, INT4], ids=str)
def test_every_tile_that_may_be_timed_has_the_references_bits(quant_format, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))  # or an earlier run's choices would spare the timings
    timed = []
    tuner = CheckingTuner("chip", lambda work: timed.append(work) or 1.0)
    backend = TritonBackend(torch.float16, "cpu", target=replace(INTERPRETER, num_sms=78), tuner=tuner)
    matrix = new_matrix(backend, quant_format, 40, INPUTS)
    for rows in (1, 32, 64, 300):
        backend.linear(torch.ones(rows, INPUTS).half(), matrix)
    assert len(timed) > 8 and tuner.rejected == []


@pytest.mark.parametrize("by_channel", [True, False])
def test_the_norm_and_the_gate_quantize_for_the_next_product_with_the_same_bits(by_channel):
    backend = recording_backend(torch.float16, tuner=FirstChoiceTuner())
    quant_format = FP8_BY_CHANNEL if by_channel else FP8_IN_BLOCKS
    gate_up = new_matrix(backend, quant_format, 2 * INPUTS, INPUTS, gated=True)
    down = new_matrix(backend, quant_format, 16, INPUTS)
    hidden = torch.randn(3, INPUTS, generator=torch.Generator().manual_seed(0))
    hidden[2, 7] = torch.nan

    def mlp(quantize_as):
        backend.launched.clear()
        normed = backend.rms_norm_for(hidden, torch.ones(INPUTS), 1e-5, quantize_as)
        return backend.linear(backend.gated_linear_for(normed, gate_up, quantize_as), down)

    apart = mlp(None)
    assert backend.launched.count("quantize_kernel") == 2
    torch.testing.assert_close(mlp(quant_format), apart, atol=0, rtol=0, equal_nan=True)
    assert "quantize_kernel" not in backend.launched
    assert apart[:2].isfinite().all() and apart[2].isnan().all()


@pytest.mark.parametrize(
    ("quant_format", "outputs"),
    [(QuantFormat("fp8", 512, w8a8=True), 144), (FP8_IN_BLOCKS, 144), (QuantFormat("fp8", 128, w8a8=True), 256)],
    ids=str,
)
def test_scaled_mm_gets_operands_that_mean_the_same_product(monkeypatch, quant_format, outputs):
    """The stand-in demands the shapes and strides that torch's CUDA code does."""
    layout = PlanarLayout(torch.bfloat16)
    weight = torch.randn(outputs, 512, generator=torch.Generator().manual_seed(0))
    matrix = Matrix(layout.quantize(quant_format, weight), None, outputs, 512, False, quant_format)
    planes = layout.planes(matrix)
    x = torch.randn(68, 512, generator=torch.Generator().manual_seed(1)).bfloat16()

    def scaled_mm(a, b, scale_a, scale_b, *, out, out_dtype, use_fast_accum):
        meta = [
            torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta") for t in (a, b, scale_a, scale_b)
        ]
        assert real_scaled_mm(*meta, out_dtype=out_dtype).shape == out.shape
        assert use_fast_accum == (quant_format.group == 512)
        if not use_fast_accum:
            assert scale_a.stride() == (1, len(a))
            assert scale_b.stride() == ((1, 4) if quant_format.square_blocks else (outputs, 1))
        if quant_format.square_blocks:
            scale_b = scale_b.repeat_interleave(128, 1)[:, :outputs]
        left = a.float() * scale_a.repeat_interleave(quant_format.group, 1)
        out.copy_(left @ (b.float() * scale_b.repeat_interleave(quant_format.group, 0)))

    real_scaled_mm = torch._scaled_mm
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    quantized = TritonBackend(torch.float32, "cpu")._quantizer.quantize(x.float(), planes.activation_format)
    out = torch.empty(68, outputs, dtype=torch.bfloat16)
    assert w8a8.supports_scaled_mm(H200, planes, out, torch.bfloat16)
    w8a8.multiply_in_torch(launch, quantized, planes, None, out, add=False)
    torch.testing.assert_close(out.float(), layout.product(x, matrix), atol=1e-3, rtol=1e-2)


@pytest.fixture
def library(monkeypatch):
    """Stands for `_scaled_mm`. If it `splits`, it sums each 256 inputs apart. It notes its row counts."""
    in_order = interpreter.InterpreterBuilder.create_dot
    state = SimpleNamespace(splits=False, calls=[])

    def in_halves(self, a, b, sums, *rest):
        zeros = replace(sums, data=0 * sums.data)
        return replace(sums, data=sums.data + in_order(self, a, b, zeros, *rest).data)

    def multiply(launch, x, planes, bias, out, add):
        state.calls.append(len(out))
        with monkeypatch.context() as patch:
            patch.setattr(interpreter.InterpreterBuilder, "create_dot", in_halves if state.splits else in_order)
            w8a8.multiply(launch, w8a8.MatmulTiles(128, 64, 256, 1), x, planes, bias, out, torch.float16, add)

    monkeypatch.setattr(MatmulRunner, "has_cublas", lambda self, x: True)
    monkeypatch.setattr(w8a8, "supports_scaled_mm", lambda *_: True)
    monkeypatch.setattr(w8a8, "multiply_in_torch", multiply)
    return state


@pytest.mark.parametrize("splits", [False, True])
def test_scaled_mm_serves_many_rows_only_if_it_adds_in_the_kernels_order(library, splits):
    library.splits = splits
    backend = TritonBackend(torch.float16, "cpu")
    backend.in_graph = True
    matrix = new_matrix(backend, QuantFormat("fp8", 512, w8a8=True), 16, 512, bias=False)
    x = torch.randn(80, 512, generator=torch.Generator().manual_seed(0)).half()
    assert torch.equal(backend.linear(x, matrix)[:64], backend.linear(x[:64], matrix))
    assert library.calls == [80] * (1 if splits else 2)  # the trial, and then the product unless the library differed


@pytest.mark.parametrize("invariant", [True, False])
def test_outside_a_graph_only_a_backend_that_is_not_deterministic_uses_scaled_mm(library, invariant):
    backend = TritonBackend(torch.float16, "cpu", invariant)
    backend.linear(torch.ones(70, INPUTS).half(), new_matrix(backend, FP8_BY_CHANNEL, 16, INPUTS))
    assert library.calls == ([] if invariant else [70])


def test_unpacking_experts_once_gives_the_bits_of_unpacking_in_the_kernel():
    torch.manual_seed(0)
    backend = recording_backend(torch.float16)
    formats = (QuantFormat("fp4", 16, scale_dtype="e4m3"), replace(INT4, group=16))
    pool = backend.new_coded_experts(3, 144, 48, formats, SILU, biased=True)
    for cell in range(3):
        backend.fill_expert(pool, cell, torch.randn(96, 144) / 12, torch.randn(144, 48) / 7)
        backend.fill_biases(pool, cell, torch.randn(96), torch.randn(144))
    cells = torch.tensor([2, 0], dtype=torch.int32)
    x = torch.randn(512, 144).half()
    slots = torch.full((512, 2), -1, dtype=torch.int32)  # most pairs are another rank's, which keeps this quick
    slots[:9] = torch.tensor([1, 0])
    backend.tuner.choose = FirstChoiceTuner().choose
    whole = backend.experts(x, slots, pool, cells, 0)[:9]
    assert backend.launched.count("unpack_experts_kernel") == 2
    assert torch.equal(backend.experts(x[:9], slots[:9], pool, cells, 0), whole)
    assert backend.launched.count("weight_only_experts_kernel") == 2


def run_ptx(ptx, word):
    """Evaluates the few integer instructions that spread nibbles."""
    registers = {"$4": word}
    operations = {
        "prmt": lambda a, b, picks: sum((((a | b << 32) >> 8 * (picks >> 4 * i & 7)) & 255) << 8 * i for i in range(4)),
        "shr": lambda a, bits: a >> bits,
        "shl": lambda a, bits: a << bits & 0xFFFFFFFF,
        "and": lambda a, b: a & b,
        "lop3": lambda a, b, c, table: {0xEA: a & b | c}[table],
    }
    for name, operands in re.findall(r"(\w+)\.[bu]32 ([^;]+);", ptx):
        target, *sources = operands.split(", ")
        registers[target] = operations[name](*(registers[s] if s in registers else int(s, 0) for s in sources))
    return [registers[f"${index}"] for index in range(4)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["int4", "fp4"])
def test_the_ptx_spreads_every_code_to_its_value(kind, dtype):
    packed = np.random.default_rng(0).permutation(256).astype(np.uint8).reshape(-1, 4)
    words = [run_ptx(spread_ptx(kind, dtype == torch.bfloat16), int(word)) for word in packed.view(np.uint32)[:, 0]]
    values = torch.from_numpy(np.array(words, np.uint32)).view(dtype).double()
    if kind == "int4":
        values -= 128 if dtype == torch.bfloat16 else 1024
    else:
        values *= 2.0**126 if dtype == torch.bfloat16 else 2.0**14
    codes = torch.from_numpy(np.concatenate([packed & 15, packed >> 4], 1))
    ones = torch.ones(len(codes), 1)
    assert torch.equal(values.float(), dequantize_weight(kind, QuantizedWeight(codes, ones, 0 * ones, ones[:, 0])))
