"""Converts a checkpoint's tensors to the quantized or smoothed form that `Backend.fill` takes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from shoal.kernels.reference.quantization import pack_rows
from shoal.models.loading.checkpoint import Checkpoint, WeightSlice
from shoal.models.quantization.plan import LayerQuant
from shoal.models.quantization.tensors import Floats, QuantizedHeader

_MAX_GAIN = 2.0**5  # gains are clipped between this and its inverse


def read_quantized_rows(
    checkpoint: Checkpoint, layer_quant: LayerQuant, parts: Sequence[tuple[str, Sequence[WeightSlice]]]
) -> tuple[Tensor, Tensor] | None:
    """Returns the packed rows of those tensors' slices, one after another, and their `Matrix.order`.

    Returns None if they must be quantized anew, as after a weight update.
    """
    if not (layer_quant.uses_checkpoint_codes and layer_quant.quant_format):
        return None
    if not all(isinstance(checkpoint.headers.get(name), QuantizedHeader) for name, _ in parts):
        return None
    rows = []
    order = np.empty(0, np.int64)
    for name, slices in parts:
        matrix = checkpoint.read_quantized(name, *slices)
        order = np.argsort(matrix.groups, kind="stable")
        groups = matrix.groups[order][:: layer_quant.quant_format.group]
        codes = matrix.codes[:, order] if layer_quant.reorders_inputs else matrix.codes
        arrays = (np.ascontiguousarray(array) for array in (codes, matrix.scales[:, groups], matrix.zeros[:, groups]))
        rows.append(pack_rows(layer_quant.quant_format, *map(torch.from_numpy, arrays)))
    return torch.cat(rows), torch.from_numpy(order)


def smooth_quant(weight: Tensor, peaks: Floats) -> tuple[Tensor, Tensor]:
    """Applies SmoothQuant, and returns the new weights and their `Matrix.gains`.

    Each input is scaled by the square root of its weights' peak over its own peak, and the weights take the inverse.
    """
    ratios = weight.abs().amax(0).float().numpy().clip(1e-8) / peaks.clip(1e-8)
    gains = torch.from_numpy(np.sqrt(ratios / np.median(ratios)).clip(1 / _MAX_GAIN, _MAX_GAIN))
    return weight / gains, gains
