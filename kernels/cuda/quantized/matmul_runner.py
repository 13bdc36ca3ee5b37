"""Chooses how each dense product with quantized weights runs.

Up to 64 tokens take a Triton kernel. For more, the tuner also tries `torch._scaled_mm` for fp8, and for a weight-only
matrix unpacking it once for the 16-bit product. It admits either only if it gives the Triton kernel's bits.
"""

from dataclasses import replace
from typing import Literal, TypeAlias

import torch
import triton
from torch import Tensor

from shoal.kernels.cuda.gemm.matmul import MatmulTiles
from shoal.kernels.cuda.gemm.matmul_runner import MAX_TRITON_ROWS, MatmulRunner
from shoal.kernels.cuda.quantized import w8a8, weight_only
from shoal.kernels.cuda.quantized.activations import ActivationQuantizer
from shoal.kernels.cuda.quantized.layout import PlanarLayout, WeightPlanes
from shoal.kernels.cuda.quantized.tile_configs import tile_variants
from shoal.kernels.cuda.runtime.launch import KernelLauncher
from shoal.kernels.cuda.runtime.target import GpuTarget
from shoal.kernels.cuda.runtime.tuning import KernelTuner, KernelVariants, VariantTrial, seeded_normal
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
    ) -> None:
        self._launch = launch
        self._target = target
        self._tuner = tuner
        self._layout = layout
        self._quantizer = quantizer
        self._unquantized_runner = unquantized_runner

    def multiply(self, x: Tensor, matrix: Matrix, out: Tensor, *, add: bool, in_graph: bool) -> None:
        """Writes x·Wᵀ + b to `out` [rows, outputs], or adds it. A gate is left to the caller."""
        rows = len(x)
        if rows == 0:
            return
        x = permute_and_scale_inputs(x, matrix)
        planes = self._layout.planes(matrix)
        # A library picks its kernel by the exact row count, so it serves only the graphs' counts, each checked.
        with_library = rows > MAX_TRITON_ROWS and in_graph and self._unquantized_runner.has_cublas(x)
        max_rows = rows if with_library else max(16, triton.next_power_of_2(rows))
        form = (add, matrix.bias is not None, matrix.coding, x.dtype, out.dtype)
        problem = ("quantized product", max_rows, matrix.outputs, matrix.inputs, with_library, form)
        variants = self._variants(x, planes, out, max_rows, with_library)
        method = self._tuner.choose(problem, variants, lambda: self._new_trial(x, matrix, planes, out, add, in_graph))
        self._run(method, x, matrix, planes, out, add, in_graph)

    def _variants(
        self, x: Tensor, planes: WeightPlanes, out: Tensor, max_rows: int, with_library: bool
    ) -> KernelVariants[QuantizedMethod]:
        """Returns the methods that the tuner may choose among for this product."""
        tiles = tile_variants(self._target, planes, x.dtype, max_rows)
        variants = KernelVariants[QuantizedMethod](tiles.reference, tiles.known_fastest, tiles.candidates)
        if not planes.activation_format and max_rows > MAX_TRITON_ROWS:
            return replace(variants, candidates=["unpack once", *tiles.candidates])
        if with_library and w8a8.suits_torch(self._target, planes, out, x.dtype):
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
        self, x: Tensor, matrix: Matrix, planes: WeightPlanes, out: Tensor, add: bool, in_graph: bool
    ) -> VariantTrial[QuantizedMethod]:
        """Makes a product of the matrix's own weights with random rows."""
        normal = seeded_normal(x.device)
        rows = max(16, len(x))
        x = normal(rows, matrix.inputs, dtype=x.dtype)
        initial_out = normal(rows, out.shape[1], dtype=out.dtype)

        def run(method: QuantizedMethod) -> Tensor:
            result = initial_out.clone()
            self._run(method, x, matrix, planes, result, add, in_graph)
            return result

        return run
