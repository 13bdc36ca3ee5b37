"""Runs a rank's experts as two grouped products, with the tiles that the tuner admits. `moe.py` defines the terms."""

import math
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch
import triton
from torch import Tensor

from shoal.kernels.cuda import moe
from shoal.kernels.cuda.gemm import grouped
from shoal.kernels.cuda.gemm.grouped import GroupedLaunch
from shoal.kernels.cuda.gemm.matmul import REFERENCE_TILES, MatmulTiles
from shoal.kernels.cuda.lora import LoraItems, apply_lora, moe_lora_keys_kernel
from shoal.kernels.cuda.quantized import w8a8, weight_only
from shoal.kernels.cuda.quantized.activations import ActivationQuantizer, LiveRows
from shoal.kernels.cuda.quantized.layout import PlanarLayout
from shoal.kernels.cuda.quantized.tile_configs import expert_tile_variants
from shoal.kernels.cuda.runtime.launch import KernelLauncher
from shoal.kernels.cuda.runtime.target import GpuTarget
from shoal.kernels.cuda.runtime.tuning import KernelTuner, KernelVariants, VariantTrial, seeded_normal
from shoal.kernels.interface.dense import Matrix
from shoal.kernels.interface.lora import MoELoraBatch
from shoal.kernels.interface.moe import ExpertPool

# The fastest 16-bit tiles on an H200, by the largest mean number of pairs in a slot that each serves.
_TILES = {
    4: MatmulTiles(16, 64, 256, 4),
    24: MatmulTiles(32, 128, 256, 3),
    64: MatmulTiles(64, 128, 128, 3),
    math.inf: MatmulTiles(128, 256, 128, 4, warps=8),
}

# A tile unpacks its weights again for each 128 pairs, so from this many pairs in a slot it may pay to do that once.
_MIN_PAIRS_TO_UNPACK = 512
_MAX_UNPACKED_BYTES = 2 << 30


@dataclass(frozen=True)
class UnpackOnce:
    """The method that unpacks weight-only experts for the 16-bit product with these tiles."""

    tiles: MatmulTiles


ExpertsMethod: TypeAlias = MatmulTiles | UnpackOnce


class ExpertsRunner:
    """Implements `Backend.adapted_experts` for quantized and unquantized pools."""

    def __init__(
        self,
        launch: KernelLauncher,
        target: GpuTarget,
        tuner: KernelTuner,
        layout: PlanarLayout,
        quantizer: ActivationQuantizer,
    ) -> None:
        self._launch = launch
        self._target = target
        self._tuner = tuner
        self._layout = layout
        self._quantizer = quantizer

    def run(
        self,
        x: Tensor,
        slots: Tensor,
        pool: ExpertPool,
        matrices: tuple[Matrix, Matrix],
        cells: Tensor,
        first: int,
        out: Tensor,
        updates: MoELoraBatch | None,
    ) -> None:
        """Writes the results to `out` [tokens, top_k * hidden_size]. `matrices` are those of the pool's first cell."""
        method = self._choose_method(pool, matrices, slots, len(cells))
        self._run(method, x, slots, pool, matrices, cells, first, out, updates)

    def _choose_method(
        self, pool: ExpertPool, matrices: tuple[Matrix, Matrix], slots: Tensor, num_slots: int
    ) -> ExpertsMethod:
        """Returns the method for a step whose pairs go to `slots` [tokens, top_k], on a rank with `num_slots` slots."""
        num_tokens, top_k = slots.shape
        dtype = pool.data.dtype
        max_pairs = next(limit for limit in _TILES if num_tokens * top_k <= limit * num_slots)
        unpacked_bytes = num_slots * pool.up_outputs * pool.width * dtype.itemsize
        may_unpack = num_tokens * top_k >= _MIN_PAIRS_TO_UNPACK * num_slots and unpacked_bytes <= _MAX_UNPACKED_BYTES
        tiles = self._unquantized_tiles(dtype, max_pairs)
        variants = KernelVariants[ExpertsMethod](tiles.reference, tiles.known_fastest, tiles.candidates)
        if pool.codings:
            planes = [self._layout.planes(matrix) for matrix in matrices]
            quantized = expert_tile_variants(self._target, planes, dtype, _TILES[max_pairs].rows)
            variants = KernelVariants(quantized.reference, None, quantized.candidates)  # none was measured on experts
            if may_unpack and not any(each.activation_format for each in planes):
                unpack_once = UnpackOnce(tiles.known_fastest or tiles.candidates[0])
                variants = replace(variants, candidates=[unpack_once, *quantized.candidates])

        def new_trial() -> VariantTrial[ExpertsMethod]:
            """Sends random rows to the first layer's experts, evenly."""
            x = seeded_normal(slots.device)(max(num_tokens, 16), pool.width, dtype=dtype)
            cells = torch.arange(min(num_slots, len(pool.data)), dtype=torch.int32, device=x.device)
            even_slots = torch.arange(len(x) * top_k, dtype=torch.int32, device=x.device).view(-1, top_k) % len(cells)

            def run(method: ExpertsMethod) -> Tensor:
                out = x.new_empty(len(x), top_k * pool.width)
                self._run(method, x, even_slots, pool, matrices, cells, 0, out, None)
                return out

            return run

        problem = (
            "experts",
            max_pairs,
            may_unpack,
            num_slots,
            pool.width,
            pool.inner,
            pool.up_outputs,
            pool.biased,
            pool.codings,
            dtype,
        )
        return self._tuner.choose(problem, variants, new_trial)

    def _unquantized_tiles(self, dtype: torch.dtype, max_pairs: float) -> KernelVariants[MatmulTiles]:
        if dtype.itemsize != 2:  # it takes more registers
            return KernelVariants(REFERENCE_TILES, _TILES[min(max_pairs, 64)])
        if self._target.has_tuned_tiles:
            return KernelVariants(REFERENCE_TILES, _TILES[max_pairs])
        likeliest_first = dict.fromkeys([_TILES[max_pairs], *_TILES.values()])
        return KernelVariants(REFERENCE_TILES, None, [tiles for tiles in likeliest_first if tiles.fits(self._target)])

    def _run(
        self,
        method: ExpertsMethod,
        x: Tensor,
        slots: Tensor,
        pool: ExpertPool,
        matrices: tuple[Matrix, Matrix],
        cells: Tensor,
        first: int,
        out: Tensor,
        updates: MoELoraBatch | None,
    ) -> None:
        launch = self._launch
        num_pairs = slots.numel()
        top_k = slots.shape[1]
        pairs = torch.empty(num_pairs, dtype=torch.int32, device=x.device)
        spans = torch.empty(2 * len(cells), dtype=torch.int32, device=x.device)
        if updates:
            pairs.fill_(-1)
        launch(moe.sort_kernel, (len(cells),), slots, cells, pairs, spans, num_pairs, first, BLOCK=moe.BLOCK)
        tiles = method.tiles if isinstance(method, UnpackOnce) else method
        experts = GroupedLaunch(launch, tiles, cells, pairs, spans, pool.data.stride(0) * pool.data.itemsize)
        if updates:
            keys = torch.empty_like(pairs)
            key_inputs = (pairs, slots, cells, updates.experts, updates.down.rows)
            grid = (triton.cdiv(num_pairs, moe.BLOCK),)
            launch(moe_lora_keys_kernel, grid, *key_inputs, keys, num_pairs, first, TOP_K=top_k, BLOCK=moe.BLOCK)

        gate_up, down = matrices
        results = out.view(-1, pool.width)[:num_pairs]
        if pool.codings:  # the gate is a kernel of its own, since a token's scale depends on its whole row
            product = x.new_empty(num_pairs, gate_up.outputs)
            self._multiply_quantized(method, experts, x, gate_up, product)
            if updates:
                apply_lora(launch, product, x, updates.gate_up, LoraItems(keys, pairs, top_k), x.dtype)
            own_pairs = LiveRows(slots, first, first + len(cells))
            intermediate = self._quantizer.gate(
                product, pool.gate, self._layout.planes(down).activation_format, own_pairs
            )
            self._multiply_quantized(method, experts, intermediate, down, results)
        else:
            lora_updates = None
            if updates:
                lora_updates = x.new_zeros(num_pairs, gate_up.outputs, dtype=torch.float32)
                apply_lora(launch, lora_updates, x, updates.gate_up, LoraItems(keys, pairs, top_k), x.dtype)
            intermediate = x.new_empty(num_pairs, pool.inner)
            grouped.multiply(experts, x, gate_up, intermediate, pool.gate, lora_updates, relu=not pool.gate)
            grouped.multiply(experts, intermediate, down, results)
        if updates:
            apply_lora(launch, out, intermediate, updates.down, LoraItems(keys, pairs), x.dtype)

    def _multiply_quantized(
        self, method: ExpertsMethod, experts: GroupedLaunch, x: Tensor, matrix: Matrix, out: Tensor
    ) -> None:
        planes = self._layout.planes(matrix)
        if planes.activation_format:
            quantized = self._quantizer.quantize(x, planes.activation_format)
            w8a8.multiply_experts(experts, quantized, planes, matrix.bias, out)
        elif isinstance(method, UnpackOnce):
            unpacked_experts, unpacked = weight_only.unpack_experts(experts, matrix, planes, x.dtype)
            grouped.multiply(unpacked_experts, x, unpacked, out)
        else:
            weight_only.multiply_experts(experts, x, planes, matrix.bias, out)
