"""From a checkpoint's tensors to what `Backend.fill` takes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from shoal.kernels.reference.quantization import pack_rows
from shoal.models.loading.checkpoint import Checkpoint, WeightSlice
from shoal.models.quantization.plan import LayerQuant
from shoal.models.quantization.tensors import Floats, QuantizedHeader

_MOST_GAIN = 2.0**5  # either way


def read_quantized_rows(
    checkpoint: Checkpoint, holding: LayerQuant, parts: Sequence[tuple[str, Sequence[WeightSlice]]]
) -> tuple[Tensor, Tensor] | None:
    """The lines of those tensors' cuts, one after another, and `Matrix.order`. None if they must be quantized anew,
    as after an update."""
    if not (holding.uses_checkpoint_codes and holding.quant_format):
        return None
    if not all(isinstance(checkpoint.headers.get(name), QuantizedHeader) for name, _ in parts):
        return None
    lines, order = [], np.empty(0, np.int64)
    for name, cuts in parts:
        own = checkpoint.read_quantized(name, *cuts)
        order = np.argsort(own.groups, kind="stable")
        groups, codes = (
            own.groups[order][:: holding.quant_format.group],
            own.codes[:, order] if holding.reorders_inputs else own.codes,
        )
        arrays = (np.ascontiguousarray(array) for array in (codes, own.scales[:, groups], own.zeros[:, groups]))
        lines.append(pack_rows(holding.quant_format, *map(torch.from_numpy, arrays)))
    return torch.cat(lines), torch.from_numpy(order)


def smooth_quant(weight: Tensor, peaks: Floats) -> tuple[Tensor, Tensor]:
    """SmoothQuant's trade: each input is scaled by the square root of its weights' peak over its own, and the weights
    take the inverse. Gives those weights, and `Matrix.gains`."""
    ratios = weight.abs().amax(0).float().numpy().clip(1e-8) / peaks.clip(1e-8)
    gains = torch.from_numpy(np.sqrt(ratios / np.median(ratios)).clip(1 / _MOST_GAIN, _MOST_GAIN))
    return weight / gains, gains
