"""Chooses how each dense product with quantized weights runs.

Up to 64 tokens take a Triton kernel. For more, the tuner also tries `torch._scaled_mm` for fp8, and for a weight-only
matrix unpacking it once for the 16-bit product. In deterministic mode it admits either only if it gives the Triton
kernel's bits.
"""

from dataclasses import replace
from typing import Literal, TypeAlias

import torch
import triton
from torch import Tensor

from shoal.kernels.cuda.gemm.matmul import MatmulTiles
from shoal.kernels.cuda.gemm.matmul_runner import MAX_TRITON_ROWS, MatmulRunner, cancelling_operands
from shoal.kernels.cuda.quantized import w8a8, weight_only
from shoal.kernels.cuda.quantized.activations import ActivationQuantizer
from shoal.kernels.cuda.quantized.layout import PlanarLayout, WeightPlanes
from shoal.kernels.cuda.quantized.tile_configs import tile_variants
from shoal.kernels.cuda.runtime.launch import KernelLauncher
from shoal.kernels.cuda.runtime.target import GpuTarget
from shoal.kernels.cuda.runtime.tuning import KernelTuner, KernelVariants, VariantTrial
from shoal.kernels.interface.dense import Matrix
from shoal.kernels.reference.quantization import permute_and_scale_inputs

QuantizedMethod: TypeAlias = MatmulTiles | Literal["scaled_mm", "unpack once"]


class QuantizedMatmulRunner:
    """Runs each quantized product with the fastest method that the tuner admits for its shape."""

    def __init__(
        self,
        launch: KernelLauncher,
        target: GpuTarget,
        tuner: KernelTuner,
        layout: PlanarLayout,
        quantizer: ActivationQuantizer,
        unquantized_runner: MatmulRunner,
        invariant: bool,
    ) -> None:
        self._launch = launch
        self._target = target
        self._tuner = tuner
        self._layout = layout
        self._quantizer = quantizer
        self._unquantized_runner = unquantized_runner
        self._invariant = invariant

    def multiply(self, x: Tensor, matrix: Matrix, out: Tensor, *, add: bool, in_graph: bool) -> None:
        """Writes x·Wᵀ + b to `out` [rows, outputs], or adds it. A gate is left to the caller."""
        rows = len(x)
        if rows == 0:
            return
        x = permute_and_scale_inputs(x, matrix)
        planes = self._layout.planes(matrix)
        library_method = self._library_method(x, planes, out)
        if library_method and not self._invariant:
            self._run(library_method, x, matrix, planes, out, add, in_graph)
            return
        # A library picks its kernel by the exact row count, so it serves only the graphs' counts, each checked.
        with_library = library_method is not None and in_graph
        max_rows = rows if with_library else max(16, triton.next_power_of_2(rows))
        form = (add, matrix.bias is not None, matrix.coding, x.dtype, out.dtype)
        problem = ("quantized product", max_rows, matrix.outputs, matrix.inputs, with_library, form)
        variants = self._variants(x, planes, max_rows, with_library)
        method = self._tuner.choose(problem, variants, lambda: self._new_trial(x, matrix, out, add, in_graph))
        self._run(method, x, matrix, planes, out, add, in_graph)

    def _library_method(self, x: Tensor, planes: WeightPlanes, out: Tensor) -> QuantizedMethod | None:
        """Returns the method that hands this product to torch, if it has enough rows and torch takes it."""
        if len(x) <= MAX_TRITON_ROWS or not self._unquantized_runner.has_cublas(x):
            return None
        if not planes.activation_format:
            return "unpack once"
        return "scaled_mm" if w8a8.supports_scaled_mm(self._target, planes, out, x.dtype) else None

    def _variants(
        self, x: Tensor, planes: WeightPlanes, max_rows: int, with_library: bool
    ) -> KernelVariants[QuantizedMethod]:
        """Returns the methods that the tuner may choose among for this product."""
        tiles = tile_variants(self._target, planes, x.dtype, max_rows)
        variants = KernelVariants[QuantizedMethod](tiles.reference, tiles.known_fastest, tiles.candidates)
        if not planes.activation_format and max_rows > MAX_TRITON_ROWS:
            return replace(variants, candidates=["unpack once", *tiles.candidates])
        if with_library:
            if self._target.has_tuned_tiles:
                return replace(variants, known_fastest="scaled_mm")
            return replace(variants, candidates=["scaled_mm", *tiles.candidates])
        return variants

    def _run(
        self,
        method: QuantizedMethod,
        x: Tensor,
        matrix: Matrix,
        planes: WeightPlanes,
        out: Tensor,
        add: bool,
        in_graph: bool,
    ) -> None:
        if planes.activation_format:
            quantized = self._quantizer.quantize(x, planes.activation_format)
            if isinstance(method, MatmulTiles):
                w8a8.multiply(self._launch, method, quantized, planes, matrix.bias, out, x.dtype, add)
            else:
                w8a8.multiply_in_torch(self._launch, quantized, planes, matrix.bias, out, add)
        elif isinstance(method, MatmulTiles):
            weight_only.multiply(self._launch, method, x, matrix, planes, out, add)
        else:
            self._multiply_unpacked(x, weight_only.unpack(self._launch, matrix, planes, x.dtype), out, add, in_graph)

    def _multiply_unpacked(self, x: Tensor, parts: list[Matrix], out: Tensor, add: bool, in_graph: bool) -> None:
        """Adds up the products of the unpacked `parts` in order, in float32."""
        total = out if len(parts) == 1 or out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
        for index, (inputs, part) in enumerate(zip(x.chunk(len(parts), 1), parts, strict=True)):
            self._unquantized_runner.multiply(inputs, part, total, add=add or index > 0, in_graph=in_graph)
        if total is not out:
            out.copy_(total)

    def _new_trial(
        self, x: Tensor, matrix: Matrix, out: Tensor, add: bool, in_graph: bool
    ) -> VariantTrial[QuantizedMethod]:
        assert matrix.coding
        x, weights, initial_out = cancelling_operands(x, matrix, out)
        # Zero points or blocks that round the two halves differently leave large sums, which must fit float16.
        matrix = replace(matrix, data=self._layout.quantize(matrix.coding, weights / 64))
        planes = self._layout.planes(matrix)

        def run(method: QuantizedMethod) -> Tensor:
            result = initial_out.clone()
            self._run(method, x, matrix, planes, result, add, in_graph)
            return result

        return run
