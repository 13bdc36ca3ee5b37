"""Lists the cases for quantized weights: each kind of product, dense and in experts, and the fused quantizers."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from shoal.kernels.backend import Backend
from shoal.kernels.check.case import CaseSizes, CaseWorkload, KernelCase, SpeedRequirement, random_normal
from shoal.kernels.check.cases.moe import moe_workload
from shoal.kernels.check.workloads import product_workload
from shoal.kernels.interface.quantization import SCALE_BLOCK_SIZE, QuantFormat

_FormatOfWidth = Callable[[int], QuantFormat]

# Each format's name, the format for a number of inputs, and the instruction that it must use on sm_90.
_FORMATS: dict[str, tuple[_FormatOfWidth, SpeedRequirement]] = {
    "fp8 by channel": (lambda inputs: QuantFormat("fp8", inputs, w8a8=True), "wgmma.e4m3"),
    "fp8 in blocks": (lambda _: QuantFormat("fp8", SCALE_BLOCK_SIZE, w8a8=True, square_blocks=True), "wgmma.e4m3"),
    "int8 in groups": (lambda _: QuantFormat("int8", 128, w8a8=True), "wgmma.s8"),
    "int4": (lambda _: QuantFormat("int4", 32, narrow=True, scale_dtype="bfloat16"), "wgmma"),
    "MXFP4": (lambda _: QuantFormat("fp4", 32, narrow=True, scale_dtype="e8m0"), "wgmma"),
    "NVFP4": (lambda _: QuantFormat("fp4", 16, narrow=True, scale_dtype="e4m3"), "wgmma"),
    "fp8 in groups": (lambda _: QuantFormat("fp8", 128, w8a8=True), "wgmma.e4m3"),
    "int8 by channel": (lambda inputs: QuantFormat("int8", inputs, w8a8=True), "wgmma.s8"),
    "int4 in activation order": (lambda _: QuantFormat("int4", 128, scale_dtype="float16"), "wgmma"),
    "weight-only int8": (lambda _: QuantFormat("int8", 64), "wgmma"),
    "weight-only fp8": (lambda inputs: QuantFormat("fp8", inputs), "wgmma"),
}
_COMMON_FORMATS = ("fp8 by channel", "fp8 in blocks", "int8 in groups", "int4")  # these are checked at every size


def quantized_weight_cases(sizes: CaseSizes) -> Iterator[KernelCase]:
    """Yields the cases, with the widths rounded up to whole blocks."""
    sizes = replace(
        sizes,
        hidden_size=sizes.hidden_size + -sizes.hidden_size % SCALE_BLOCK_SIZE,
        moe_intermediate_size=sizes.moe_intermediate_size + -sizes.moe_intermediate_size % SCALE_BLOCK_SIZE,
    )
    inputs = max(sizes.hidden_size, 2048)  # enough for a weight-only product to be cut into parts
    for name, (format_of, speed) in _FORMATS.items():
        product = partial(
            _product_workload,
            op="linear_add",
            outputs=sizes.hidden_size // 2,
            inputs=inputs,
            quant_format=format_of(inputs),
        )
        yield KernelCase(f"linear_add 1 rows, {name}", partial(product, num_tokens=1), speed=speed)
        if name not in _COMMON_FORMATS:
            continue
        yield KernelCase(f"linear_add 64 rows, {name}", partial(product, num_tokens=64), speed=speed)
        many = partial(product, num_tokens=sizes.num_prefill_tokens)
        yield KernelCase(f"linear_add {sizes.num_prefill_tokens} rows, {name}", many, speed=speed)
        yield KernelCase(
            f"linear_add {sizes.num_prefill_tokens} rows, {name}, in a graph", partial(many, in_graph=True)
        )

    for name in ("fp8 by channel", "fp8 in blocks", "int8 by channel"):
        format_of, speed = _FORMATS[name]
        yield KernelCase(f"norm and MLP, {name}", partial(_mlp_workload, sizes=sizes, format_of=format_of), speed=speed)

    wide = replace(sizes, intermediate_size=2 * sizes.intermediate_size)  # as in Llama 70B
    by_channel, speed = _FORMATS["fp8 by channel"]
    yield KernelCase("norm and wide MLP, fp8", partial(_mlp_workload, sizes=wide, format_of=by_channel), speed=speed)

    few = sizes.num_decode_seqs
    many_tokens = sizes.num_prefill_tokens
    for name, num_tokens in [
        ("fp8 by channel", few),
        ("fp8 in blocks", few),
        ("fp8 in blocks", many_tokens),
        ("int8 in groups", few),
        ("int4", few),
        ("MXFP4", many_tokens),
        ("NVFP4", few),
    ]:
        format_of, speed = _FORMATS[name]
        formats = (format_of(sizes.hidden_size), format_of(sizes.moe_intermediate_size))
        experts = partial(
            moe_workload,
            num_tokens=num_tokens,
            sizes=sizes,
            formats=formats,
            biased=name == "MXFP4",
            adapted=name == "int4",
            gated=name != "int8 in groups",
        )
        yield KernelCase(f"experts {num_tokens} rows, {name}", experts, speed=None if name == "int4" else speed)
    mxfp4 = _FORMATS["MXFP4"][0](sizes.hidden_size)
    busy = partial(moe_workload, num_tokens=many_tokens, sizes=replace(sizes, num_experts=4), biased=True)
    yield KernelCase(f"4 experts {many_tokens} rows, MXFP4", partial(busy, formats=(mxfp4, mxfp4)), speed="wgmma")


def _product_workload(
    backend: Backend,
    op: str,
    num_tokens: int,
    outputs: int,
    inputs: int,
    quant_format: QuantFormat,
    in_graph: bool = False,
) -> CaseWorkload:
    """Returns a product with a bias. Hopper keeps a running sum of FP8 products in only about 14 bits."""
    workload = product_workload(backend, op, num_tokens, outputs, inputs, True, quant_format, in_graph)
    return replace(workload, tolerance=0.02 if quant_format.kind == "fp8" and backend.device.type == "cuda" else 0)


def _mlp_workload(backend: Backend, sizes: CaseSizes, format_of: _FormatOfWidth) -> CaseWorkload:
    """Returns a norm and a gated MLP, whose norm and gate each quantize the input of the next product."""
    width = sizes.hidden_size
    inner = sizes.intermediate_size + -sizes.intermediate_size % SCALE_BLOCK_SIZE
    gate_up = backend.new_coded_matrix(2 * inner, width, format_of(width), bias=False, gated=True)
    down = backend.new_coded_matrix(width, inner, format_of(inner), bias=False, gated=False)
    for matrix in (gate_up, down):
        backend.fill(matrix, random_normal(backend, matrix.outputs, matrix.inputs) / matrix.inputs**0.5)
    hidden = random_normal(backend, sizes.num_decode_seqs, width)
    gains = torch.ones_like(hidden[0])

    def run() -> Tensor:
        normed = backend.rms_norm_for(hidden, gains, 1e-5, gate_up.coding)
        return backend.linear(backend.gated_linear_for(normed, gate_up, down.coding), down)

    # A last bit of the norm or the gate may change an 8-bit code.
    return CaseWorkload(run, gate_up.data.nbytes + down.data.nbytes, 6 * len(hidden) * width * inner, tolerance=0.05)
