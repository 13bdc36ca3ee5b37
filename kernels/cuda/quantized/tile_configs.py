"""The tiles that quantized products may use, by the most rows that each serves. The weights are always on the left."""

import math
from dataclasses import replace

import torch

from shoal.kernels.cuda.gemm.matmul import MatmulTiles
from shoal.kernels.cuda.quantized.layout import WeightPlanes
from shoal.kernels.cuda.runtime.target import INTERPRETER, GpuTarget
from shoal.kernels.cuda.runtime.tuning import KernelVariants

_TileTable = dict[float, list[MatmulTiles]]

_W8A8_REFERENCE = MatmulTiles(64, 64, 128, 4)
_WEIGHT_ONLY_REFERENCE = MatmulTiles(64, 64, 256, 3)
_FLOAT32_REFERENCE = MatmulTiles(16, 32, 512, 2)  # float32 uses no tensor cores

# Up to 256 rows, the first of each list was the fastest for fp8 on an H200. Above, a tile of 256 rows was, but it
# spills registers once it also adds the residual.
_W8A8_BY_CHANNEL: _TileTable = {
    16: [MatmulTiles(16, 64, 256, 6), MatmulTiles(16, 64, 256, 4)],
    256: [MatmulTiles(64, 64, 128, 6), MatmulTiles(128, 128, 128, 3, warps=8)],
    math.inf: [MatmulTiles(128, 128, 128, 3, warps=8), MatmulTiles(128, 128, 128, 5, warps=8)],
}
# Only the first tile for 16 rows was measured. Each group's sum takes a second set of registers, so tiles are smaller.
_W8A8_BY_GROUP: _TileTable = {
    16: [MatmulTiles(16, 64, 128, 8)],
    64: [MatmulTiles(64, 64, 128, 6), MatmulTiles(32, 64, 128, 6)],
    math.inf: [MatmulTiles(64, 128, 128, 4), MatmulTiles(64, 128, 128, 4, warps=8)],
}
_WEIGHT_ONLY: _TileTable = {
    16: [MatmulTiles(16, 64, 256, 4), MatmulTiles(16, 128, 256, 3), MatmulTiles(16, 128, 256, 3, warps=8)],
    32: [MatmulTiles(32, 64, 256, 4), MatmulTiles(32, 128, 256, 3, warps=8)],
    64: [MatmulTiles(64, 128, 256, 3, warps=8)],
    math.inf: [MatmulTiles(128, 128, 256, 3, warps=8)],
}


def tile_variants(
    target: GpuTarget, planes: WeightPlanes, dtype: torch.dtype, rows: float
) -> KernelVariants[MatmulTiles]:
    """Returns the tiles that the tuner may choose among, for a product with that many rows."""
    activation_format = planes.activation_format
    if activation_format:
        reference = _W8A8_REFERENCE
        table = _W8A8_BY_GROUP if activation_format.group else _W8A8_BY_CHANNEL
    elif dtype == torch.float32:
        return KernelVariants(_FLOAT32_REFERENCE)
    else:
        reference = _WEIGHT_ONLY_REFERENCE
        table = _WEIGHT_ONLY
    listed = next(tiles for max_rows, tiles in table.items() if rows <= max_rows)
    candidates = [tiles for tiles in listed if tiles.fits(target)]
    if table is _WEIGHT_ONLY and target.name != INTERPRETER.name:
        candidates = [replace(tiles, inline_ptx=True) for tiles in candidates]
    is_measured = target.has_tuned_tiles and table is _W8A8_BY_CHANNEL and rows <= 256
    return KernelVariants(reference, candidates[0] if is_measured else None, candidates)


def expert_tile_variants(
    target: GpuTarget, planes: list[WeightPlanes], dtype: torch.dtype, rows: int
) -> KernelVariants[MatmulTiles]:
    """Returns the tiles for an expert's two products, which share them. Those of the more demanding one suit both."""
    return tile_variants(target, max(planes, key=_register_demand), dtype, rows)


def _register_demand(planes: WeightPlanes) -> int:
    """Ranks the kinds of product by the registers that a tile takes: by channel, by group, and then weight-only."""
    if not planes.activation_format:
        return 2
    return 1 if planes.activation_format.group else 0
