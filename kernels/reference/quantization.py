"""Quantizes weights and activations in plain torch, on any device. `interface/quantization.py` has the formats."""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from shoal.kernels.interface.dense import Matrix, QuantizedWeight
from shoal.kernels.interface.quantization import FP4_LEVELS, FP4_ZERO, FP8_MAX, MIN_QUANT_RANGE, QuantFormat

# The fractions of a group's range that int4 tries to cover. The fraction with the least squared error wins.
INT4_RANGE_FRACTIONS = (1.04, 1.0, 0.96, 0.93, 0.9, 0.87, 0.84, 0.8)

_FP4_BORDERS = (0.5, 1.5, 2.5, 3.5, 5.0, 7.0, 10.0)  # the midpoints between the magnitudes of fp4's levels
_QUANTIZE_CHUNK_NUMEL = 1 << 24  # bounds the temporary memory that `quantize` takes


def pack_weight(quant_format: QuantFormat, weight: QuantizedWeight) -> Tensor:
    """Packs a published weight into uint8 [outputs, line bytes], which rounds its scales to scale words."""
    scales = weight.scales * weight.output_scales[:, None]
    if quant_format.kind == "fp4":
        scales = scales / 2  # a level is twice its code's value
    return pack_rows(quant_format, weight.codes, scales, weight.zeros)


def pack_rows(quant_format: QuantFormat, codes: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    """Packs a quantized weight into uint8 [outputs, line bytes].

    `codes` is uint8 [outputs, inputs]. The float32 `scales` and the `zeros` are [outputs, groups].
    """
    scale_bits = _round_scales(quant_format, scales).view(torch.int32) >> _scale_shift(quant_format)
    words = scale_bits | (zeros.int() & quant_format.zero_mask)
    scale_bytes = words.to(torch.int16 if quant_format.narrow else torch.int32).contiguous().view(torch.uint8)
    if quant_format.is_4bit:
        low, high = codes.unflatten(1, (-1, 2, 4)).unbind(2)
        codes = (low | high << 4).flatten(1)
    return torch.cat([functional.pad(scale_bytes, (0, -scale_bytes.shape[1] % 4)), codes], 1)


def dequantize(quant_format: QuantFormat, lines: Tensor, inputs: int) -> Tensor:
    """Unpacks uint8 `lines` [outputs, line bytes] to the float32 weight [outputs, inputs]."""
    scale_bytes, codes = lines.tensor_split([quant_format.scale_bytes(inputs)], dim=1)
    word_dtype = torch.uint16 if quant_format.narrow else torch.int32
    words = scale_bytes.contiguous().view(word_dtype)[:, : inputs // quant_format.group].int()
    scales = ((words & ~quant_format.zero_mask) << _scale_shift(quant_format)).view(torch.float32)
    zeros = words & quant_format.zero_mask
    if quant_format.is_4bit:
        codes = torch.stack([(codes & 15).unflatten(1, (-1, 4)), (codes >> 4).unflatten(1, (-1, 4))], 2)
    groups = codes.reshape(*scales.shape, quant_format.group)
    return dequantize_groups(quant_format.kind, groups, scales, zeros).flatten(1)


def dequantize_groups(kind: str, codes: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    """Returns the float32 values of `codes` [..., group size], given each group's scale and zero point [...]."""
    if kind == "fp8":
        return codes.view(torch.float8_e4m3fn).float() * scales[..., None]
    if kind == "fp4":
        return (_fp4_levels(codes.device)[codes.int()] - FP4_ZERO) * scales[..., None]
    return (codes.float() - zeros[..., None]) * scales[..., None]


@functools.cache
def _fp4_levels(device: torch.device) -> Tensor:
    """Returns fp4's levels on `device`. It is cached, since a graph capture allows no copy to the device."""
    return torch.tensor(FP4_LEVELS, device=device)


def quantize(quant_format: QuantFormat, weight: Tensor) -> Tensor:
    """Quantizes `weight` [outputs, inputs], and packs it into uint8 [outputs, line bytes]."""
    is_integer = quant_format.kind.startswith("int")
    quantize_groups = _quantize_to_integers if is_integer else _quantize_to_floats
    rows_per_chunk = max(1, _QUANTIZE_CHUNK_NUMEL // weight.shape[1])
    packed = []
    for rows in weight.split(rows_per_chunk):
        codes, scales, zeros = quantize_groups(quant_format, rows.float().unflatten(1, (-1, quant_format.group)))
        packed.append(pack_rows(quant_format, codes.flatten(1), scales[..., 0], zeros[..., 0]))
    return torch.cat(packed)


def quantized_linear(x: Tensor, lines: Tensor, quant_format: QuantFormat, bias: Tensor | None = None) -> Tensor:
    """Returns x·Wᵀ + b in float32 for a packed weight, after rounding `x` to int8 if the format calls for that."""
    x = x.float()
    if quant_format.quantizes_activations:
        groups = x.unflatten(1, (-1, quant_format.activation_group_size))
        pair_sums = groups.unflatten(2, (-1, 2)).sum(3)
        peaks = torch.maximum(groups.abs().amax(2), pair_sums.abs().amax(2))[..., None].clamp(min=MIN_QUANT_RANGE)
        x = ((groups * (torch.full_like(peaks, 127) / peaks)).round() * (peaks / 127)).flatten(1)
    return functional.linear(x, dequantize(quant_format, lines, x.shape[1]), bias)


def permute_and_scale_inputs(x: Tensor, matrix: Matrix) -> Tensor:
    """Returns `x` [tokens, inputs] in float32, with `Matrix.order` and then `Matrix.gains` applied."""
    x = x.float() if matrix.order is None else x.float()[:, matrix.order]
    return x if matrix.gains is None else x * matrix.gains


def _scale_shift(quant_format: QuantFormat) -> int:
    """Returns how many bits a float32 scale is shifted right to make its scale word."""
    return 15 if quant_format.narrow else 0


def _round_scales(quant_format: QuantFormat, scales: Tensor) -> Tensor:
    """Rounds float32 scales to the nearest values that a scale word can hold."""
    lost_bits = ((quant_format.zero_mask + 1) << _scale_shift(quant_format)) - 1
    bits = scales.contiguous().view(torch.int32)
    return ((bits + (lost_bits + 1) // 2) & ~lost_bits).view(torch.float32)


def _quantize_to_floats(quant_format: QuantFormat, groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Quantizes `groups` [outputs, groups, group size] to fp8 or fp4. Returns codes, scales and zero points."""
    peaks = groups.abs().amax(2, keepdim=True).clamp(min=MIN_QUANT_RANGE)
    scales = _round_scales(quant_format, peaks * (1 / (FP8_MAX if quant_format.kind == "fp8" else FP4_ZERO)))
    levels = groups * scales.reciprocal()
    if quant_format.kind == "fp8":
        return fp8_codes(levels), scales, torch.zeros_like(scales)
    magnitudes = torch.bucketize(levels.abs(), torch.tensor(_FP4_BORDERS, device=groups.device))
    return (magnitudes + 8 * (levels < 0)).byte(), scales, torch.zeros_like(scales)


def _quantize_to_integers(quant_format: QuantFormat, groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Quantizes `groups` [outputs, groups, group size] to int8 or int4. Returns codes, scales and zero points."""
    max_level = 15 if quant_format.is_4bit else 255
    fractions = INT4_RANGE_FRACTIONS if quant_format.is_4bit else (1.0,)
    low = groups.amin(2, keepdim=True).clamp(max=0)
    high = groups.amax(2, keepdim=True).clamp(min=0)
    best: list[Tensor] = []  # each group's error, levels, scale and zero point, for its best fraction so far
    for fraction in fractions:
        scales = _round_scales(quant_format, (high - low).clamp(min=MIN_QUANT_RANGE) * (fraction / max_level))
        zeros = ((max_level - (high + low) * scales.reciprocal()) / 2).round().clamp(0, max_level)
        levels = ((groups * scales.reciprocal()).round() + zeros).clamp(0, max_level)
        errors = ((levels - zeros) * scales - groups).square().sum(2, keepdim=True)
        candidate = [errors, levels, scales, zeros]
        if best:
            is_better = errors < best[0]
            best = [torch.where(is_better, new, old) for new, old in zip(candidate, best, strict=True)]
        else:
            best = candidate
    _, levels, scales, zeros = best
    return levels.byte(), scales, zeros


def fp8_codes(levels: Tensor) -> Tensor:
    """Rounds float32 to E4M3, saturating at 448, and returns the codes as uint8."""
    return levels.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).view(torch.uint8)
