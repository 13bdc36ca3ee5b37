"""Products of fp8 or int8 weights with activations of the same kind, on 8-bit tensor cores.

The weights are the left operand, so that a few rows use the same instruction as many, and so get the same bits. A
product is rounded to the activations' dtype before its bias, since that is what `torch._scaled_mm` returns.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.cuda.gemm.grouped import GroupedLaunch, find_expert_tile, in_cell, load_tile_pairs, store_expert_tile
from shoal.kernels.cuda.gemm.matmul import MatmulTiles, apply_epilogue, epilogue_tile
from shoal.kernels.cuda.quantized.activations import QuantizedActivation
from shoal.kernels.cuda.quantized.layout import WeightPlanes
from shoal.kernels.cuda.runtime.launch import KernelLauncher, triton_dtype
from shoal.kernels.cuda.runtime.pdl import pdl_launch_dependents, pdl_prologue, pdl_wait
from shoal.kernels.cuda.runtime.target import GpuTarget
from shoal.kernels.interface.quantization import SCALE_BLOCK_SIZE

_BLOCK_SIDE = tl.constexpr(SCALE_BLOCK_SIZE)


@triton.jit
def _w8a8_tile(
    x, x_scales, row, live, x_rows, codes, scales, first_output, padded_outputs, inputs,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr,
    GROUPED: tl.constexpr, SQUARE: tl.constexpr,
):  # fmt: skip
    """Returns the float32 tile [ROWS, COLUMNS] of the product for the rows `row` of `x`, of which `live` exist.

    With GROUPED, each DEPTH inputs have their own scales. With SQUARE too, the tile's outputs share them.
    """
    output = first_output + tl.arange(0, COLUMNS)
    k = tl.arange(0, DEPTH)[None, :]
    weights = codes + output.to(tl.int64)[:, None] * inputs + k
    activations = x + row.to(tl.int64)[:, None] * inputs + k
    SUM: tl.constexpr = tl.int32 if codes.dtype.element_ty == tl.int8 else tl.float32
    if GROUPED:
        sums = tl.zeros((COLUMNS, ROWS), tl.float32)
        # `tl.range` also pipelines the loads of the scales, which made a narrow layer three times as fast on an H200.
        for group in tl.range(inputs // DEPTH, num_stages=STAGES):
            left = tl.load(weights + group * DEPTH)
            right = tl.load(activations + group * DEPTH, mask=live[:, None], other=0.0)
            scale = tl.load(x_scales + group * x_rows + row, mask=live, other=0.0)[None, :]
            if SQUARE:  # one number, loaded as a vector since only those are pipelined
                scale *= tl.load(scales + first_output // _BLOCK_SIDE * (inputs // DEPTH) + group + 0 * row)[None, :]
            else:
                scale *= tl.load(scales + group * padded_outputs + output)[:, None]
            sums = tl.fma(tl.dot(left, tl.trans(right), out_dtype=SUM).to(tl.float32), scale, sums)
    else:
        dots = tl.zeros((COLUMNS, ROWS), SUM)
        for start in range(0, inputs, DEPTH):
            inside = start + k < inputs
            left = tl.load(weights + start, mask=inside, other=0.0)
            right = tl.load(activations + start, mask=live[:, None] & inside, other=0.0)
            dots = tl.dot(left, tl.trans(right), dots, out_dtype=SUM)
        sums = dots.to(tl.float32) * tl.load(scales + output)[:, None]
        sums *= tl.load(x_scales + row, mask=live, other=0.0)[None, :]
    return tl.trans(sums)


@triton.jit(do_not_specialize=["rows"])
def w8a8_matmul_kernel(
    x, x_scales, codes, scales, bias, out, rows, width, padded_outputs, inputs,
    DTYPE: tl.constexpr, ADD: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr,
    GROUPED: tl.constexpr, SQUARE: tl.constexpr, USE_PDL: tl.constexpr = False,
):  # fmt: skip
    """Computes one tile of a dense layer's product, with its bias and residual add, into `out` [rows, width]."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    first_output = tl.program_id(1) * COLUMNS
    pdl_wait(USE_PDL)
    sums = _w8a8_tile(
        x, x_scales, row, row < rows, rows, codes, scales, first_output, padded_outputs, inputs,
        ROWS, COLUMNS, DEPTH, STAGES, GROUPED, SQUARE,
    )  # fmt: skip
    pdl_launch_dependents(USE_PDL)
    sums = sums.to(DTYPE).to(tl.float32)
    column = first_output + tl.arange(0, COLUMNS)[None, :]
    mask = (row < rows)[:, None] & (column < width)
    epilogue_tile(sums, sums, bias, out + row.to(tl.int64)[:, None] * width + column, column, mask, width, False, ADD)


@triton.jit(do_not_specialize=["x_rows"], do_not_specialize_on_alignment=["cells"])
def w8a8_experts_kernel(
    x, x_scales, x_rows, codes, scales, padded_outputs, inputs, biases, out, width, cells, pairs, spans, cell_bytes,
    SLOTS: tl.constexpr, PADDED_SLOTS: tl.constexpr, PAIRS_PER_ROW: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr,
    GROUPED: tl.constexpr, SQUARE: tl.constexpr, USE_PDL: tl.constexpr = False,
):  # fmt: skip
    """Multiplies one tile of one slot's pairs by that slot's weights, into `out` [pairs, width]."""
    pdl_prologue(USE_PDL)
    slot, first_pair = find_expert_tile(spans, SLOTS, PADDED_SLOTS, ROWS)
    if slot < SLOTS:
        pair, live = load_tile_pairs(pairs, spans, slot, first_pair, ROWS)
        cell = tl.load(cells + slot).to(tl.int64) * cell_bytes
        first_output = tl.program_id(1) * COLUMNS
        sums = _w8a8_tile(
            x, x_scales, pair // PAIRS_PER_ROW, live, x_rows, codes + cell, in_cell(scales, cell), first_output,
            padded_outputs, inputs, ROWS, COLUMNS, DEPTH, STAGES, GROUPED, SQUARE,
        )  # fmt: skip
        sums = sums.to(out.dtype.element_ty).to(tl.float32)
        store_expert_tile(sums, biases, cell, out, pair, live, first_output, width, COLUMNS)


def _tile_options(tiles: MatmulTiles, planes: WeightPlanes, x: QuantizedActivation) -> dict[str, int]:
    group = x.activation_format.group
    return {
        "COLUMNS": tiles.outputs,
        "DEPTH": group or tiles.k_bytes,
        "STAGES": tiles.stages,
        "GROUPED": group > 0,
        "SQUARE": planes.square_blocks,
    }


def multiply(
    launch: KernelLauncher,
    tiles: MatmulTiles,
    x: QuantizedActivation,
    planes: WeightPlanes,
    bias: Tensor | None,
    out: Tensor,
    dtype: torch.dtype,
    add: bool,
) -> None:
    """Writes the product, rounded to `dtype`, plus its bias to `out` [rows, outputs], or adds them."""
    rows, width = out.shape
    launch(
        w8a8_matmul_kernel, (triton.cdiv(rows, tiles.rows), triton.cdiv(width, tiles.outputs)),
        x.codes, x.scales, planes.codes, planes.scales, bias, out, rows, width, *planes.codes.shape,
        DTYPE=triton_dtype(dtype), ADD=add, **tiles.launch_options, **_tile_options(tiles, planes, x),
    )  # fmt: skip


def multiply_experts(
    experts: GroupedLaunch, x: QuantizedActivation, planes: WeightPlanes, biases: Tensor | None, out: Tensor
) -> None:
    """Writes each pair's product to `out` [pairs, outputs]. `planes` and `biases` are in the pool's first cell."""
    options = _tile_options(experts.tiles, planes, x)
    operands = (x.codes, x.scales, len(x.codes), planes.codes, planes.scales, *planes.codes.shape, biases)
    experts.launch_product(w8a8_experts_kernel, operands, len(x.codes), out, options)


def supports_scaled_mm(target: GpuTarget, planes: WeightPlanes, out: Tensor, dtype: torch.dtype) -> bool:
    """Returns whether `torch._scaled_mm` takes this product. It takes blocks only on Hopper."""
    rows, outputs = out.shape
    inputs = planes.codes.shape[1]
    if planes.kind != "fp8" or dtype != torch.bfloat16 or outputs % 16:
        return False
    if planes.activation_format and not planes.activation_format.group:
        return True
    has_whole_blocks = planes.group == SCALE_BLOCK_SIZE and (planes.square_blocks or outputs == len(planes.codes))
    is_aligned = rows % 4 == 0 and inputs % (4 * SCALE_BLOCK_SIZE) == 0  # cuBLAS reads scales four at a time
    return target.capability == 90 and has_whole_blocks and is_aligned


def multiply_in_torch(
    launch: KernelLauncher, x: QuantizedActivation, planes: WeightPlanes, bias: Tensor | None, out: Tensor, add: bool
) -> None:
    """Does what `multiply` does for bfloat16, with a second kernel unless `out` is just the product."""
    outputs = out.shape[1]
    per_token = not x.activation_format.group
    x_scales = x.scales.view(-1, 1) if per_token else x.scales.T
    weight_scales = planes.scales.T if planes.square_blocks else planes.scales[:, :outputs, 0]
    is_final = out.dtype == torch.bfloat16 and bias is None and not add
    product = out if is_final else torch.empty_like(out, dtype=torch.bfloat16)
    # With fast accumulation the tensor cores keep the running sum, as they do in Triton's kernel.
    operands = (x.codes, planes.codes[:outputs].T, x_scales, weight_scales)
    torch._scaled_mm(*operands, out_dtype=torch.bfloat16, use_fast_accum=per_token, out=product)
    if not is_final:
        apply_epilogue(launch, product, bias, out, gate=False, add=add)
