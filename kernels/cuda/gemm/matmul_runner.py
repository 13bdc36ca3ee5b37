"""Chooses how each product with unquantized weights runs: with which Triton tiles, or through cuBLAS.

Up to 64 tokens take a Triton kernel with the bias, gate or residual fused. In deterministic mode, more take cuBLASLt
without split-K inside a graph, and Triton outside one. float32 takes Triton at any size.
"""

from dataclasses import replace
from typing import Literal, TypeAlias

import torch
import triton
from torch import Tensor

from shoal.kernels.cuda.gemm import cublas, matmul
from shoal.kernels.cuda.gemm.matmul import REFERENCE_TILES, MatmulTiles
from shoal.kernels.cuda.runtime.launch import KernelLauncher
from shoal.kernels.cuda.runtime.target import GpuTarget
from shoal.kernels.cuda.runtime.tuning import KernelTuner, KernelVariants, VariantTrial, seeded_normal
from shoal.kernels.interface.dense import Matrix

MatmulMethod: TypeAlias = MatmulTiles | Literal["cublas"]

# Beyond this, Triton is up to 1.6 times slower than cuBLAS. At 16 rows, cuBLAS with no split can be ten times slower.
MAX_TRITON_ROWS = 64

# The fastest tiles on an H200 for Llama 8B's 16-bit matrices, by (outputs, inputs, gated) and then by the most rows.
# Those for the gate and the LM head were timed in whole steps, and were within 3% of tiles tuned in place.
_FOR_MANY_OUTPUTS = {rows: MatmulTiles(rows, 128, 256, 3, swapped=True) for rows in (16, 32, 64)}
_MEASURED = {
    (6144, 4096, False): {
        16: MatmulTiles(16, 64, 256, 5, swapped=True),
        32: MatmulTiles(32, 64, 512, 4, swapped=True),
        64: MatmulTiles(64, 64, 256, 6),
    },
    (4096, 4096, False): {
        16: MatmulTiles(16, 16, 1024, 4, warps=2),
        32: MatmulTiles(16, 64, 512, 5, swapped=True),
        64: MatmulTiles(64, 32, 512, 4),
    },
    (28672, 4096, False): {
        16: MatmulTiles(16, 64, 256, 5, swapped=True),
        32: MatmulTiles(32, 128, 256, 4, swapped=True),
        64: MatmulTiles(64, 128, 128, 4),
    },
    (4096, 14336, False): {
        16: MatmulTiles(16, 32, 1024, 4),
        32: MatmulTiles(16, 64, 512, 5, swapped=True),
        64: MatmulTiles(64, 32, 256, 8),
    },
    (28672, 4096, True): _FOR_MANY_OUTPUTS,
    (128256, 4096, False): _FOR_MANY_OUTPUTS,
}

# The candidates for other shapes and GPUs, by the most rows. With few rows a product is a read of the weights, so
# narrow matrices need narrow tiles to occupy every multiprocessor.
_STREAMING = MatmulTiles(16, 32, 512, 4)
_NARROW = MatmulTiles(16, 16, 1024, 4, warps=2)
_FOR_FEW_ROWS = {
    16: [_FOR_MANY_OUTPUTS[16], MatmulTiles(16, 64, 256, 5, swapped=True), _STREAMING, _NARROW],
    32: [_FOR_MANY_OUTPUTS[32], MatmulTiles(32, 64, 512, 4, swapped=True), MatmulTiles(32, 32, 256, 4), _NARROW],
    64: [
        MatmulTiles(64, 128, 128, 4),
        MatmulTiles(64, 64, 256, 6),
        MatmulTiles(64, 32, 256, 8),
        MatmulTiles(64, 32, 256, 4),
        _NARROW,
    ],
}
_FOR_MANY_ROWS = [MatmulTiles(128, 128, 128, 3, warps=8)]


class MatmulRunner:
    """Runs each product with the fastest method that the tuner admits for its shape."""

    def __init__(self, launch: KernelLauncher, target: GpuTarget, tuner: KernelTuner, invariant: bool) -> None:
        self._launch = launch
        self._target = target
        self._tuner = tuner
        self._invariant = invariant

    def multiply(self, x: Tensor, matrix: Matrix, out: Tensor, *, add: bool, in_graph: bool) -> None:
        """Writes the finished product to `out`, or adds it. `out` and each row of `x` are contiguous."""
        rows = len(x)
        if rows == 0:
            return
        suits_cublas = rows > MAX_TRITON_ROWS and x.itemsize == 2 and self.has_cublas(x)
        if suits_cublas and not self._invariant:
            cublas.multiply(self._launch, x, matrix, out, add=add)
            return
        # cuBLAS picks its kernel by the exact row count, so it serves only the graphs' counts, which are all checked.
        # That also keeps torch's settings from changing once other threads are at work.
        with_cublas = suits_cublas and in_graph
        max_rows = rows if with_cublas else max(16, triton.next_power_of_2(rows))
        form = (matrix.gated, add, matrix.bias is not None, x.dtype, out.dtype)
        problem = ("product", max_rows, matrix.outputs, matrix.inputs, with_cublas, form)
        variants = self._variants(x, matrix, max_rows, with_cublas)
        method = self._tuner.choose(problem, variants, lambda: self._new_trial(x, matrix, out, add))
        self._run(method, x, matrix, out, add)

    def has_cublas(self, x: Tensor) -> bool:
        """Returns whether cuBLAS can multiply `x`, which it cannot in the interpreter."""
        return x.is_cuda

    def _variants(self, x: Tensor, matrix: Matrix, max_rows: int, with_cublas: bool) -> KernelVariants[MatmulMethod]:
        """Returns the methods that the tuner may choose among for this product."""
        if x.itemsize != 2:
            return KernelVariants(REFERENCE_TILES, _STREAMING if max_rows == 16 else None)
        candidates: list[MatmulMethod] = [
            tiles for tiles in _FOR_FEW_ROWS.get(max_rows, _FOR_MANY_ROWS) if tiles.fits(self._target)
        ]
        if not self._target.has_tuned_tiles:
            return KernelVariants(REFERENCE_TILES, None, ["cublas", *candidates] if with_cublas else candidates)
        if with_cublas:
            return KernelVariants(REFERENCE_TILES, "cublas", candidates)
        measured = _MEASURED.get((matrix.outputs, matrix.inputs, matrix.gated), {})
        return KernelVariants(REFERENCE_TILES, measured.get(max_rows), candidates)

    def _run(self, method: MatmulMethod, x: Tensor, matrix: Matrix, out: Tensor, add: bool) -> None:
        if isinstance(method, MatmulTiles):
            matmul.multiply(self._launch, method, x, matrix, out, add=add)
        else:
            with cublas.without_split_k():
                cublas.multiply(self._launch, x, matrix, out, add=add)

    def _new_trial(self, x: Tensor, matrix: Matrix, out: Tensor, add: bool) -> VariantTrial[MatmulMethod]:
        x, weights, initial_out = cancelling_operands(x, matrix, out)
        matrix = replace(matrix, data=weights)

        def run(method: MatmulMethod) -> Tensor:
            result = initial_out.clone()
            self._run(method, x, matrix, result, add)
            return result

        return run


def cancelling_operands(x: Tensor, matrix: Matrix, out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns an input, unquantized weights and an output like those, for a trial that shows the order of addition.

    In every other row, the second half of the terms cancels the first. All that is left there is the rounding error,
    which depends wholly on the order, and still does once it is rounded to 16 bits.
    """
    normal = seeded_normal(x.device)
    rows = max(16, len(x))
    half = matrix.inputs // 2
    if matrix.coding and matrix.coding.group <= half:  # so that both halves are quantized alike
        half -= half % matrix.coding.group
    x = normal(rows, matrix.inputs, dtype=x.dtype) * matrix.inputs**-0.5
    # These scales make that error about 0.1, so that even a gate's result stays within float16's range.
    scale = 4096 / matrix.inputs
    weights = normal(matrix.outputs, matrix.inputs, dtype=x.dtype).mul_(scale)
    torch.neg(weights[:, :half], out=weights[:, -half:])
    x /= scale
    large = 4096 * normal(len(x[::2]), half, dtype=x.dtype)
    x[::2, :half] = large
    x[::2, -half:] = large
    return x, weights, normal(rows, out.shape[1], dtype=out.dtype)
