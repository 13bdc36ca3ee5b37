"""The grouped product of a MoE layer's experts: what its kernels share, and the kernel for unquantized weights.

`moe.py` defines pairs, slots and cells. Each slot's pairs are cut into tiles, and the tiles of all slots are numbered
consecutively along the grid's first dimension.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.cuda.activations import apply_gate, squared_relu
from shoal.kernels.cuda.gemm.matmul import MatmulTiles, dot_tiles
from shoal.kernels.cuda.runtime.launch import KernelLauncher
from shoal.kernels.cuda.runtime.pdl import pdl_prologue
from shoal.kernels.interface.dense import Matrix
from shoal.kernels.interface.shapes import GatedActivation


@dataclass(frozen=True)
class GroupedLaunch:
    """Launches grouped products over one step's pairs, which `sort_kernel` has sorted by slot."""

    launch: KernelLauncher
    tiles: MatmulTiles
    cells: Tensor  # int32 [slots]
    pairs: Tensor  # int32 [pairs]
    spans: Tensor  # int32 [slots, 2]: where each slot's pairs start in `pairs`, and how many there are
    cell_bytes: int

    def launch_product(
        self, kernel: Any, operands: tuple[object, ...], x_rows: int, out: Tensor, options: dict[str, Any]
    ) -> None:
        """Launches a kernel that writes `out` [pairs, width]. Its input has a row for each token or for each pair."""
        num_pairs, width = out.shape
        num_slots = len(self.cells)
        max_tiles = min(num_pairs, num_pairs // self.tiles.rows + num_slots)
        self.launch(
            kernel, (max_tiles, triton.cdiv(width, options["COLUMNS"])),
            *operands, out, width, self.cells, self.pairs, self.spans, self.cell_bytes,
            SLOTS=num_slots, PADDED_SLOTS=triton.next_power_of_2(num_slots), PAIRS_PER_ROW=num_pairs // x_rows,
            **self.tiles.launch_options, **options,
        )  # fmt: skip


@triton.jit
def find_expert_tile(spans, SLOTS: tl.constexpr, PADDED_SLOTS: tl.constexpr, ROWS: tl.constexpr):
    """Returns this program's slot, which is at least SLOTS if it has no work, and its first pair among the slot's."""
    all_slots = tl.arange(0, PADDED_SLOTS)
    tile = tl.program_id(0)
    tiles = tl.cdiv(tl.load(spans + 2 * all_slots + 1, mask=all_slots < SLOTS, other=0), ROWS)
    is_earlier = tl.cumsum(tiles, 0) <= tile
    return tl.sum(is_earlier.to(tl.int32), 0), (tile - tl.sum(tl.where(is_earlier, tiles, 0), 0)) * ROWS


@triton.jit
def load_tile_pairs(pairs, spans, slot, first_pair, ROWS: tl.constexpr):
    """Returns the pairs [ROWS] of a tile, and which of them exist."""
    index = first_pair + tl.arange(0, ROWS)
    live = index < tl.load(spans + 2 * slot + 1)
    return tl.load(pairs + tl.load(spans + 2 * slot) + index, mask=live, other=0), live


@triton.jit
def in_cell(pointer, cell):
    """Moves a pointer into the pool's first cell to the same place in the cell that starts `cell` bytes later."""
    return (pointer.to(tl.pointer_type(tl.uint8)) + cell).to(pointer.dtype)


@triton.jit
def store_expert_tile(sums, biases, cell, out, pair, live, first_output, width, COLUMNS: tl.constexpr):
    """Adds the cell's biases, if any, to a tile [ROWS, COLUMNS], and stores it in `out` [pairs, width]."""
    column = first_output + tl.arange(0, COLUMNS)[None, :]
    if biases is not None:
        sums += tl.load(in_cell(biases, cell) + column, mask=column < width, other=0.0).to(tl.float32)
    targets = out + pair.to(tl.int64)[:, None] * width + column
    tl.store(targets, sums.to(out.dtype.element_ty), mask=live[:, None] & (column < width))


@triton.jit(do_not_specialize_on_alignment=["cells"])
def grouped_gemm_kernel(
    x, inputs, weights, biases, lora_updates, linear, cubic, limit, shift, out, width, cells, pairs, spans, cell_bytes,
    SLOTS: tl.constexpr, PADDED_SLOTS: tl.constexpr, PAIRS_PER_ROW: tl.constexpr, GATE: tl.constexpr,
    SQUARED_RELU: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    USE_PDL: tl.constexpr = False,
):  # fmt: skip
    """Multiplies one tile of one slot's pairs by that slot's weights.

    `lora_updates`, if given, is added to the gates and values before the activation.
    """
    pdl_prologue(USE_PDL)
    slot, first_pair = find_expert_tile(spans, SLOTS, PADDED_SLOTS, ROWS)
    if slot < SLOTS:
        pair, live = load_tile_pairs(pairs, spans, slot, first_pair, ROWS)
        pair = pair.to(tl.int64)[:, None]
        live = live[:, None]
        column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
        cell = tl.load(cells + slot).to(tl.int64) * cell_bytes
        rows = x + pair // PAIRS_PER_ROW * inputs
        first, second = dot_tiles(rows, live, in_cell(weights, cell), column, width, inputs, GATE, ROWS, COLUMNS, DEPTH)
        mask = live & (column < width)
        if biases is not None:
            bias = in_cell(biases, cell) + column
            first += tl.load(bias, mask=column < width, other=0.0).to(tl.float32)
            if GATE:
                second += tl.load(bias + width, mask=column < width, other=0.0).to(tl.float32)
        if lora_updates is not None:
            updates = lora_updates + pair * (2 * width if GATE else width) + column
            first += tl.load(updates, mask=mask, other=0.0)
            if GATE:
                second += tl.load(updates + width, mask=mask, other=0.0)
        if GATE:
            first = apply_gate(first, second, linear, cubic, limit, shift)
        if SQUARED_RELU:
            first = squared_relu(first)
        tl.store(out + pair * width + column, first.to(out.dtype.element_ty), mask=mask)


def multiply(
    experts: GroupedLaunch,
    x: Tensor,
    matrix: Matrix,
    out: Tensor,
    gate: GatedActivation | None = None,
    lora_updates: Tensor | None = None,
    relu: bool = False,
) -> None:
    """Writes each pair's product to `out`, through the `gate` if given, or with `relu` through the square of ReLU.

    `matrix` is that of the pool's first cell.
    """
    gated = gate is not None
    operands = (x, matrix.inputs, matrix.data, matrix.bias, lora_updates, *(gate or GatedActivation()))
    options = {"GATE": gated, "COLUMNS": experts.tiles.columns(gated), "DEPTH": experts.tiles.k_bytes // x.itemsize}
    experts.launch_product(grouped_gemm_kernel, operands, len(x), out, options | {"SQUARED_RELU": relu})
