"""Converts a checkpoint's tensors to the packed or smoothed form that `Backend.fill` takes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from shoal.kernels.interface.dense import DenseOps, Matrix, QuantizedWeight
from shoal.models.loading.checkpoint import Checkpoint, WeightSlice
from shoal.models.loading.pinned import join_for
from shoal.models.quantization.plan import LayerQuant
from shoal.models.quantization.slicing import input_order
from shoal.models.quantization.tensors import Floats, QuantizedHeader
from shoal.models.quantization.unpacking import CPU, fold_output_scales, unpack_weight

# The tensors that are stacked in one matrix, each with a slice for every dimension.
MatrixParts = Sequence[tuple[str, Sequence[WeightSlice]]]

_MAX_GAIN = 2.0**5  # gains are clipped between this and its inverse


def read_matrix(checkpoint: Checkpoint, backend: DenseOps, layer_quant: LayerQuant, parts: MatrixParts) -> Tensor:
    """Returns the `parts`, joined along their outputs, as `Backend.fill` takes them.

    Published codes that the matrix keeps are packed by the backend. Anything else, such as a tensor of a weight update,
    is floating-point [outputs, inputs]. Either is on the backend's device if there were codes to unpack.
    """
    quant_format = layer_quant.quant_format
    if not (quant_format and _keeps_codes(checkpoint, layer_quant, parts)):
        return join_for(backend.device, _read_floats(checkpoint, backend, parts))
    pieces = [
        unpack_weight(checkpoint.read_packed(name, *slices, group=quant_format.group), backend.device)
        for name, slices in parts
    ]
    weight = QuantizedWeight(*(join_for(backend.device, fields) for fields in zip(*pieces, strict=True)))
    if quant_format.kind == "fp4" and quant_format.scale_dtype != "e4m3":
        weight = fold_output_scales(weight)
    return backend.pack_quantized(quant_format, weight)


def load_matrix(
    checkpoint: Checkpoint,
    backend: DenseOps,
    layer_quant: LayerQuant,
    parts: MatrixParts,
    matrix: Matrix,
    bias: Tensor | None,
) -> None:
    """Fills a matrix with the result of `read_matrix`. In host memory, that takes no joined copy of the parts."""
    if backend.device == CPU and not _keeps_codes(checkpoint, layer_quant, parts):
        backend.fill_parts(matrix, _read_floats(checkpoint, backend, parts), bias)
    else:
        backend.fill(matrix, read_matrix(checkpoint, backend, layer_quant, parts), bias)


def _read_floats(checkpoint: Checkpoint, backend: DenseOps, parts: MatrixParts) -> list[Tensor]:
    device = backend.device if any(checkpoint.is_quantized(name) for name, _ in parts) else CPU
    return [checkpoint.read(name, *slices, device=device).flatten(0, -2) for name, slices in parts]


def read_input_order(checkpoint: Checkpoint, layer_quant: LayerQuant, parts: MatrixParts) -> Tensor:
    """Returns the `Matrix.order` that goes with the result of `read_matrix`, for a matrix that has all its inputs."""
    name, slices = parts[0]
    header = checkpoint.headers[name]
    if isinstance(header, QuantizedHeader) and _keeps_codes(checkpoint, layer_quant, parts):
        return torch.from_numpy(input_order(checkpoint.files, header))
    return torch.arange(len(slices[-1]))


def _keeps_codes(checkpoint: Checkpoint, layer_quant: LayerQuant, parts: MatrixParts) -> bool:
    return layer_quant.uses_checkpoint_codes and all(checkpoint.is_quantized(name) for name, _ in parts)


def smooth_quant(weight: Tensor, peaks: Floats) -> tuple[Tensor, Tensor]:
    """Applies SmoothQuant, and returns the new weights and their `Matrix.gains`.

    Each input is scaled by the square root of its weights' peak over its own peak, and the weights take the inverse.
    """
    ratios = weight.abs().amax(0).float().numpy().clip(1e-8) / peaks.clip(1e-8)
    gains = torch.from_numpy(np.sqrt(ratios / np.median(ratios)).clip(1 / _MAX_GAIN, _MAX_GAIN))
    return weight / gains, gains
