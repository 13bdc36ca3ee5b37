"""The Triton kernels for products with unquantized weights, and for a product's bias, residual add or gate.

Tensor cores add a row's inputs in order, 16 at a time, whatever the tile or the order of the operands. No kernel here
splits the inputs between programs, so all tiles give the same bits. `matmul_runner.py` chooses among them.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.cuda.runtime.launch import KernelLauncher
from shoal.kernels.cuda.runtime.pdl import pdl_launch_dependents, pdl_prologue, pdl_wait
from shoal.kernels.cuda.runtime.target import GpuTarget
from shoal.kernels.interface.dense import Matrix

_EPILOGUE_BLOCK = 1024


@dataclass(frozen=True)
class MatmulTiles:
    """The part of a product that one program computes, and how it is launched."""

    rows: int
    outputs: int  # a gated product takes half of these from its gates and half from its values
    k_bytes: int  # bytes of each row that one iteration of the loop reads
    stages: int
    warps: int = 4
    swapped: bool = False  # the weights are the left operand, so that few rows can use Hopper's 64-row instruction
    inline_ptx: bool = False  # 4-bit weights are unpacked the fast way; see `quantized/dequantize.py`

    @property
    def launch_options(self) -> dict[str, int]:
        """Returns the options that every product's kernel takes in the same way."""
        return {"ROWS": self.rows, "num_stages": self.stages, "num_warps": self.warps}

    def fits(self, target: GpuTarget) -> bool:
        """Estimates whether the buffers of these tiles' pipeline fit in the GPU's shared memory."""
        buffers = self.stages if target.capability >= 90 else self.stages - 1
        return buffers * (self.rows + self.outputs) * self.k_bytes <= target.shared_memory_bytes

    def columns(self, gated: bool) -> int:
        """Returns how many columns of the result a program writes."""
        return max(16, self.outputs // 2) if gated else self.outputs


REFERENCE_TILES = MatmulTiles(rows=64, outputs=64, k_bytes=128, stages=4)


@triton.jit
def epilogue_tile(first, second, bias, out, column, mask, width, GATE: tl.constexpr, ADD: tl.constexpr):
    """Applies the bias, the SiLU gate and the residual add to a tile, and stores it at the pointers `out`.

    With GATE, `first` holds the gates and `second` the values that they scale.
    """
    if bias is not None:
        first += tl.load(bias + column, mask=column < width, other=0.0)
        if GATE:
            second += tl.load(bias + width + column, mask=column < width, other=0.0)
    if GATE:
        # cuBLAS hands over both halves in 16 bits, so every path rounds them here.
        first = first.to(out.dtype.element_ty).to(tl.float32)
        second = second.to(out.dtype.element_ty).to(tl.float32)
        first = first / (1 + tl.exp(-tl.maximum(first, -80.0))) * second
    if ADD:
        first += tl.load(out, mask=mask, other=0.0)
    tl.store(out, first.to(out.dtype.element_ty), mask=mask)


@triton.jit
def _dot(x, weights, sums, SWAPPED: tl.constexpr):
    if SWAPPED:
        sums = tl.dot(weights, tl.trans(x), sums, input_precision="ieee")
    else:
        sums = tl.dot(x, tl.trans(weights), sums, input_precision="ieee")
    return sums


@triton.jit
def dot_tiles(
    rows, live, weight, column, width, inputs,
    GATE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SWAPPED: tl.constexpr = False,
):  # fmt: skip
    """Returns a float32 tile [ROWS, COLUMNS] of the product, and with GATE the matching tile of the gate's values.

    `rows` has a pointer to each input row, and `live` marks the rows that exist.
    """
    first = tl.zeros((COLUMNS, ROWS) if SWAPPED else (ROWS, COLUMNS), tl.float32)
    second = tl.zeros_like(first)
    output = tl.reshape(column, (COLUMNS, 1))
    for start in range(0, inputs, DEPTH):
        k = start + tl.arange(0, DEPTH)[None, :]
        x = tl.load(rows + k, mask=live & (k < inputs), other=0.0)
        inside = (output < width) & (k < inputs)
        first = _dot(x, tl.load(weight + output * inputs + k, mask=inside, other=0.0), first, SWAPPED)
        if GATE:
            second = _dot(x, tl.load(weight + (width + output) * inputs + k, mask=inside, other=0.0), second, SWAPPED)
    if SWAPPED:
        first = tl.trans(first)
        second = tl.trans(second)
    return first, second


@triton.jit(do_not_specialize=["rows"])
def matmul_kernel(
    x, weight, bias, out, rows, width, inputs, x_stride,
    GATE: tl.constexpr, ADD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    SWAPPED: tl.constexpr, USE_PDL: tl.constexpr = False,
):  # fmt: skip
    """Computes one tile of x [rows, inputs] times the weights, with its epilogue, into `out` [rows, width]."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    left = x + row * x_stride
    live = row < rows
    pdl_wait(USE_PDL)
    first, second = dot_tiles(left, live, weight, column, width, inputs, GATE, ROWS, COLUMNS, DEPTH, SWAPPED)
    pdl_launch_dependents(USE_PDL)
    mask = live & (column < width)
    epilogue_tile(first, second, bias, out + row * width + column, column, mask, width, GATE, ADD)


@triton.jit(do_not_specialize=["rows"])
def by_head_kernel(x, weight, out, rows, width, inputs, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    """Multiplies each head of `x` by that head's weights.

    The grid's last dimension is the head. `width` and `inputs` are the sizes of one head's output and input.
    """
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    head_row = row * tl.num_programs(2) + tl.program_id(2)
    head_weight = weight + tl.program_id(2) * width * inputs
    sums, _ = dot_tiles(
        x + head_row * inputs, row < rows, head_weight, column, width, inputs, False, ROWS, COLUMNS, DEPTH
    )
    tl.store(out + head_row * width + column, sums.to(out.dtype.element_ty), mask=(row < rows) & (column < width))


@triton.jit
def epilogue_kernel(
    product, bias, out, width, GATE: tl.constexpr, ADD: tl.constexpr, BLOCK: tl.constexpr, USE_PDL: tl.constexpr = False
):
    """Applies `epilogue_tile` to BLOCK columns of one row of a product that is already computed."""
    pdl_prologue(USE_PDL)
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = column < width
    if GATE:
        first = tl.load(product + row * 2 * width + column, mask=mask, other=0.0).to(tl.float32)
        second = tl.load(product + (row * 2 + 1) * width + column, mask=mask, other=0.0).to(tl.float32)
    else:
        first = tl.load(product + row * width + column, mask=mask, other=0.0).to(tl.float32)
        second = first
    epilogue_tile(first, second, bias, out + row * width + column, column, mask, width, GATE, ADD)


def apply_epilogue(
    launch: KernelLauncher, product: Tensor, bias: Tensor | None, out: Tensor, *, gate: bool, add: bool
) -> None:
    """Adds the bias to `product`, applies the gate if `gate`, and writes the result to `out`, or adds it."""
    if len(out):
        grid = (len(out), triton.cdiv(out.shape[1], _EPILOGUE_BLOCK))
        launch(epilogue_kernel, grid, product, bias, out, out.shape[1], GATE=gate, ADD=add, BLOCK=_EPILOGUE_BLOCK)


def multiply(launch: KernelLauncher, tiles: MatmulTiles, x: Tensor, matrix: Matrix, out: Tensor, *, add: bool) -> None:
    """Writes the finished product to `out`, or adds it. `out` and each row of `x` are contiguous."""
    rows, width = out.shape
    columns = tiles.columns(matrix.gated)
    launch(
        matmul_kernel, (triton.cdiv(rows, tiles.rows), triton.cdiv(width, columns)),
        x, matrix.data, matrix.bias, out, rows, width, matrix.inputs, x.stride(0),
        GATE=matrix.gated, ADD=add, SWAPPED=tiles.swapped,
        COLUMNS=columns, DEPTH=tiles.k_bytes // x.itemsize, **tiles.launch_options,
    )  # fmt: skip


def multiply_by_head(launch: KernelLauncher, x: Tensor, matrix: Matrix, out: Tensor) -> None:
    """Implements `Backend.linear_by_head`, writing to `out`."""
    rows = len(x)
    num_heads = x.shape[1] // matrix.inputs
    tiles = REFERENCE_TILES
    width = matrix.outputs // num_heads
    if rows:
        launch(
            by_head_kernel, (triton.cdiv(rows, tiles.rows), triton.cdiv(width, tiles.outputs), num_heads),
            x, matrix.data, out, rows, width, matrix.inputs,
            ROWS=tiles.rows, COLUMNS=tiles.outputs, DEPTH=tiles.k_bytes // x.itemsize, num_stages=tiles.stages,
        )  # fmt: skip
