"""Products of quantized weights with unquantized activations, for 4-bit formats and for 8-bit ones that are not W8A8.

For few rows the product's kernel unpacks the weights in registers. For many, `unpack` does it once for an ordinary
16-bit product. Both ways add the same terms in the same order, and so give the same bits.

A matrix with few outputs has too few tiles to occupy a GPU, so its inputs are cut into a fixed number of *parts*. Their
products are added in order, whatever the number of rows.
"""

import math
from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.cuda.gemm.grouped import GroupedLaunch, find_expert_tile, in_cell, load_tile_pairs, store_expert_tile
from shoal.kernels.cuda.gemm.matmul import MatmulTiles, epilogue_tile
from shoal.kernels.cuda.quantized.dequantize import HALF, STEP, dequantize_step, format_options, weight_operands
from shoal.kernels.cuda.quantized.layout import WeightPlanes
from shoal.kernels.cuda.runtime.launch import KernelLauncher
from shoal.kernels.cuda.runtime.pdl import pdl_launch_dependents, pdl_prologue, pdl_wait
from shoal.kernels.interface.dense import Matrix
from shoal.kernels.interface.quantization import SCALE_BLOCK_SIZE

_SUM_BLOCK = 1024
_UNPACK_COLUMNS = 64

# On an H200, four parts took int4 at 4,096 by 14,336 from 88 µs to 27.
_MAX_PARTS = 4
_MAX_NARROW_OUTPUTS = 8192
_MIN_PART_INPUTS = 512


def num_parts(matrix: Matrix) -> int:
    """Returns how many parts a dense matrix's inputs are cut into. It follows from the shape alone."""
    if matrix.outputs > _MAX_NARROW_OUTPUTS or matrix.inputs % SCALE_BLOCK_SIZE:
        return 1
    parts = math.gcd(matrix.inputs // SCALE_BLOCK_SIZE, _MAX_PARTS)
    while parts > 1 and matrix.inputs // parts < _MIN_PART_INPUTS:
        parts //= 2
    return parts


@triton.jit
def _weight_only_tile(
    x, row, live, inputs, first_step, num_steps, codes, scales, zeros, output_scales, first_output, padded_outputs,
    row_bytes, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    KIND: tl.constexpr, GROUP: tl.constexpr, SCALE: tl.constexpr, SPREAD: tl.constexpr, PTX: tl.constexpr,
):  # fmt: skip
    """Returns the float32 tile [ROWS, COLUMNS] of the product over some steps, for the rows `row` of `x`."""
    output = first_output + tl.arange(0, COLUMNS)
    k = tl.arange(0, HALF)[None, :]
    activations = x + row.to(tl.int64)[:, None] * inputs + k
    sums = tl.zeros((COLUMNS, ROWS), tl.float32)
    # This must stay a plain `range`. With `tl.range` and seven stages, an H200 once gave a wrong result.
    for step in range(first_step, first_step + num_steps):
        low, high = dequantize_step(
            codes, scales, zeros, output_scales, padded_outputs, row_bytes, output, step,
            x.dtype.element_ty, COLUMNS, KIND, GROUP, SCALE, SPREAD, PTX,
        )  # fmt: skip
        start = step * STEP
        x_low = tl.load(activations + start, mask=live[:, None] & (start + k < inputs), other=0.0)
        sums = tl.dot(low, tl.trans(x_low), sums, input_precision="ieee")
        x_high = tl.load(activations + start + HALF, mask=live[:, None] & (start + HALF + k < inputs), other=0.0)
        sums = tl.dot(high, tl.trans(x_high), sums, input_precision="ieee")
    return tl.trans(sums)


@triton.jit(do_not_specialize=["rows"])
def weight_only_matmul_kernel(
    x, inputs, codes, scales, zeros, output_scales, padded_outputs, row_bytes, bias, out, rows, width,
    ADD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    KIND: tl.constexpr, GROUP: tl.constexpr, SCALE: tl.constexpr, SPREAD: tl.constexpr, PTX: tl.constexpr,
    USE_PDL: tl.constexpr = False,
):  # fmt: skip
    """Computes one tile of one part of a dense layer's product, with its epilogue, into `out` [parts, rows, width]."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    first_output = tl.program_id(1) * COLUMNS
    part = tl.program_id(2)
    num_steps = tl.cdiv(inputs, STEP) // tl.num_programs(2)
    pdl_wait(USE_PDL)
    sums = _weight_only_tile(
        x, row, row < rows, inputs, part * num_steps, num_steps, codes, scales, zeros, output_scales, first_output,
        padded_outputs, row_bytes, ROWS, COLUMNS, KIND, GROUP, SCALE, SPREAD, PTX,
    )  # fmt: skip
    pdl_launch_dependents(USE_PDL)
    column = first_output + tl.arange(0, COLUMNS)[None, :]
    mask = (row < rows)[:, None] & (column < width)
    targets = out + (part * rows + row).to(tl.int64)[:, None] * width + column
    epilogue_tile(sums, sums, bias, targets, column, mask, width, False, ADD)


@triton.jit
def sum_parts_kernel(
    partials, bias, out, width, PARTS: tl.constexpr, ADD: tl.constexpr, BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr = False,
):  # fmt: skip
    """Sums BLOCK columns of one row of `partials` [PARTS, rows, width]. The bias and the residual follow the first."""
    pdl_prologue(USE_PDL)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = column < width
    offsets = tl.program_id(0).to(tl.int64) * width + column
    total = tl.load(partials + offsets, mask=mask, other=0.0)
    if bias is not None:
        total += tl.load(bias + column, mask=mask, other=0.0)
    if ADD:
        total += tl.load(out + offsets, mask=mask, other=0.0)
    for part in tl.static_range(1, PARTS):
        total += tl.load(partials + part * tl.num_programs(0).to(tl.int64) * width + offsets, mask=mask, other=0.0)
    tl.store(out + offsets, total.to(out.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize_on_alignment=["cells"])
def weight_only_experts_kernel(
    x, inputs, codes, scales, zeros, output_scales, padded_outputs, row_bytes, biases,
    out, width, cells, pairs, spans, cell_bytes,
    SLOTS: tl.constexpr, PADDED_SLOTS: tl.constexpr, PAIRS_PER_ROW: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    KIND: tl.constexpr, GROUP: tl.constexpr, SCALE: tl.constexpr, SPREAD: tl.constexpr, PTX: tl.constexpr,
    USE_PDL: tl.constexpr = False,
):  # fmt: skip
    """Multiplies one tile of one slot's pairs by that slot's weights, into `out` [pairs, width]."""
    pdl_prologue(USE_PDL)
    slot, first_pair = find_expert_tile(spans, SLOTS, PADDED_SLOTS, ROWS)
    if slot < SLOTS:
        pair, live = load_tile_pairs(pairs, spans, slot, first_pair, ROWS)
        cell = tl.load(cells + slot).to(tl.int64) * cell_bytes
        first_output = tl.program_id(1) * COLUMNS
        sums = _weight_only_tile(
            x, pair // PAIRS_PER_ROW, live, inputs, 0, tl.cdiv(inputs, STEP), codes + cell, in_cell(scales, cell),
            None if zeros is None else in_cell(zeros, cell),
            None if output_scales is None else in_cell(output_scales, cell),
            first_output, padded_outputs, row_bytes, ROWS, COLUMNS, KIND, GROUP, SCALE, SPREAD, PTX,
        )  # fmt: skip
        store_expert_tile(sums, biases, cell, out, pair, live, first_output, width, COLUMNS)


@triton.jit
def _unpack_step(
    codes, scales, zeros, output_scales, padded_outputs, row_bytes, step, out, outputs, inputs, COLUMNS: tl.constexpr,
    KIND: tl.constexpr, GROUP: tl.constexpr, SCALE: tl.constexpr, SPREAD: tl.constexpr, PTX: tl.constexpr,
):  # fmt: skip
    """Unpacks `step` into this program's tile of `out` [outputs, inputs]. The grid is steps by tiles of outputs."""
    output = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    low, high = dequantize_step(
        codes, scales, zeros, output_scales, padded_outputs, row_bytes, output, step,
        out.dtype.element_ty, COLUMNS, KIND, GROUP, SCALE, SPREAD, PTX,
    )  # fmt: skip
    k = tl.program_id(0) * STEP + tl.arange(0, HALF)[None, :]
    targets = out + output.to(tl.int64)[:, None] * inputs + k
    exists = (output < outputs)[:, None]
    tl.store(targets, low, mask=exists & (k < inputs))
    tl.store(targets + HALF, high, mask=exists & (k + HALF < inputs))


@triton.jit
def unpack_kernel(
    codes, scales, zeros, output_scales, padded_outputs, row_bytes, out, outputs, part_inputs, COLUMNS: tl.constexpr,
    KIND: tl.constexpr, GROUP: tl.constexpr, SCALE: tl.constexpr, SPREAD: tl.constexpr, PTX: tl.constexpr,
    USE_PDL: tl.constexpr = False,
):  # fmt: skip
    """Unpacks one tile of one part of a dense matrix into `out` [parts, outputs, part_inputs]."""
    pdl_prologue(USE_PDL)
    part = tl.program_id(2)
    step = part * tl.num_programs(0) + tl.program_id(0)
    _unpack_step(
        codes, scales, zeros, output_scales, padded_outputs, row_bytes, step,
        out + part.to(tl.int64) * outputs * part_inputs, outputs, part_inputs, COLUMNS, KIND, GROUP, SCALE, SPREAD, PTX,
    )  # fmt: skip


@triton.jit(do_not_specialize_on_alignment=["cells"])
def unpack_experts_kernel(
    codes, scales, zeros, output_scales, padded_outputs, row_bytes, biases, cells, spans, cell_bytes,
    out, outputs, inputs, COLUMNS: tl.constexpr,
    KIND: tl.constexpr, GROUP: tl.constexpr, SCALE: tl.constexpr, SPREAD: tl.constexpr, PTX: tl.constexpr,
    USE_PDL: tl.constexpr = False,
):  # fmt: skip
    """Unpacks one tile of a slot that has pairs. That slot's row of `out` gets its weights and then its biases."""
    pdl_prologue(USE_PDL)
    slot = tl.program_id(2)
    if tl.load(spans + 2 * slot + 1) > 0:
        cell = tl.load(cells + slot).to(tl.int64) * cell_bytes
        weights = out + slot.to(tl.int64) * outputs * (inputs + 1)
        _unpack_step(
            codes + cell, in_cell(scales, cell), None if zeros is None else in_cell(zeros, cell),
            None if output_scales is None else in_cell(output_scales, cell), padded_outputs, row_bytes,
            tl.program_id(0), weights, outputs, inputs, COLUMNS, KIND, GROUP, SCALE, SPREAD, PTX,
        )  # fmt: skip
        if biases is not None:
            output = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
            mask = (output < outputs) & (tl.program_id(0) == 0)
            tl.store(weights + outputs * inputs + output, tl.load(in_cell(biases, cell) + output, mask), mask)


def multiply(
    launch: KernelLauncher, tiles: MatmulTiles, x: Tensor, matrix: Matrix, planes: WeightPlanes, out: Tensor, add: bool
) -> None:
    """Writes the product plus its bias to `out` [rows, outputs], or adds them. It unpacks the weights in registers."""
    rows, width = out.shape
    parts = num_parts(matrix)
    grid = (triton.cdiv(rows, tiles.rows), triton.cdiv(width, tiles.outputs), parts)
    operands = (x, matrix.inputs, *weight_operands(planes))
    options = {"COLUMNS": tiles.outputs, **tiles.launch_options, **format_options(planes, x.dtype, tiles.inline_ptx)}
    if parts == 1:
        launch(weight_only_matmul_kernel, grid, *operands, matrix.bias, out, rows, width, ADD=add, **options)
        return
    partials = out.new_empty(parts, rows, width, dtype=torch.float32)
    launch(weight_only_matmul_kernel, grid, *operands, None, partials, rows, width, ADD=False, **options)
    sum_grid = (rows, triton.cdiv(width, _SUM_BLOCK))
    launch(sum_parts_kernel, sum_grid, partials, matrix.bias, out, width, PARTS=parts, ADD=add, BLOCK=_SUM_BLOCK)


def multiply_experts(
    experts: GroupedLaunch, x: Tensor, planes: WeightPlanes, biases: Tensor | None, out: Tensor
) -> None:
    """Writes each pair's product to `out` [pairs, outputs]. `planes` and `biases` are in the pool's first cell."""
    operands = (x, x.shape[1], *weight_operands(planes), biases)
    options = {"COLUMNS": experts.tiles.outputs, **format_options(planes, x.dtype, experts.tiles.inline_ptx)}
    experts.launch_product(weight_only_experts_kernel, operands, len(x), out, options)


def unpack(launch: KernelLauncher, matrix: Matrix, planes: WeightPlanes, dtype: torch.dtype) -> list[Matrix]:
    """Returns an unquantized matrix for each part of the inputs. The first has the bias."""
    parts = num_parts(matrix)
    part_inputs = matrix.inputs // parts
    weights = matrix.data.new_empty(parts, matrix.outputs, part_inputs, dtype=dtype)
    grid = (triton.cdiv(part_inputs, SCALE_BLOCK_SIZE), triton.cdiv(matrix.outputs, _UNPACK_COLUMNS), parts)
    launch(
        unpack_kernel, grid, *weight_operands(planes), weights, matrix.outputs, part_inputs,
        COLUMNS=_UNPACK_COLUMNS, **format_options(planes, dtype, fast=False),
    )  # fmt: skip
    biases = [matrix.bias] + [None] * (parts - 1)
    return [
        Matrix(weight, bias, matrix.outputs, part_inputs, gated=False)
        for weight, bias in zip(weights, biases, strict=True)
    ]


def unpack_experts(
    experts: GroupedLaunch, matrix: Matrix, planes: WeightPlanes, dtype: torch.dtype
) -> tuple[GroupedLaunch, Matrix]:
    """Unpacks that matrix of every slot into a temporary pool. Returns the launcher for it, and its first matrix."""
    num_slots = len(experts.cells)
    outputs = matrix.outputs
    inputs = matrix.inputs
    pool = matrix.data.new_empty(num_slots, outputs * (inputs + 1), dtype=dtype)
    grid = (triton.cdiv(inputs, SCALE_BLOCK_SIZE), triton.cdiv(outputs, _UNPACK_COLUMNS), num_slots)
    experts.launch(
        unpack_experts_kernel, grid, *weight_operands(planes), matrix.bias, experts.cells, experts.spans,
        experts.cell_bytes, pool, outputs, inputs, COLUMNS=_UNPACK_COLUMNS, **format_options(planes, dtype, fast=False),
    )  # fmt: skip
    weights, bias = pool[0].split([outputs * inputs, outputs])
    cells = torch.arange(num_slots, dtype=torch.int32, device=pool.device)
    first = Matrix(weights.view(outputs, inputs), None if matrix.bias is None else bias, outputs, inputs, gated=False)
    return replace(experts, cells=cells, cell_bytes=pool[0].nbytes), first
