"""Rounds weights and activations to codes and scales in plain torch, on any device and in no backend's layout."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from shoal.kernels.interface.dense import QuantizedWeight
from shoal.kernels.interface.quantization import (
    FP4_LEVELS,
    FP4_ZERO,
    FP8_MAX,
    MIN_QUANT_RANGE,
    SCALE_BLOCK_SIZE,
    QuantFormat,
    ScaleDtype,
)

# Takes float32 scales, and returns the nearest that a layout can hold.
ScaleRounding = Callable[[Tensor], Tensor]

# The fractions of a group's range that int4 tries to cover. The fraction with the least squared error wins.
INT4_RANGE_FRACTIONS = (1.04, 1.0, 0.96, 0.93, 0.9, 0.87, 0.84, 0.8)

SCALE_DTYPES: dict[ScaleDtype, torch.dtype] = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "e4m3": torch.float8_e4m3fn,
    "e8m0": torch.float8_e8m0fnu,
}

_FP4_MAX = 6.0
_FP4_BORDERS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)  # the midpoints between the magnitudes of E2M1's values
_CHUNK_NUMEL = 1 << 24  # bounds the temporary memory that rounding a weight takes


def dequantize_weight(kind: str, weight: QuantizedWeight) -> Tensor:
    """Returns the float32 values [outputs, inputs] that `weight` stands for."""
    codes = weight.codes.unflatten(1, (weight.scales.shape[1], -1))
    if kind == "fp8":
        values = codes.view(torch.float8_e4m3fn).float()
    elif kind == "fp4":
        values = _fp4_values(codes.device)[codes.int()]
    else:
        values = codes.float() - weight.zeros[..., None]
    scales = weight.scales * weight.output_scales[:, None]
    return torch.flatten(values * scales[..., None], 1)


@functools.cache
def _fp4_values(device: torch.device) -> Tensor:
    """Returns E2M1's values on `device`. It is cached, since a graph capture allows no copy to the device."""
    return (torch.tensor(FP4_LEVELS, device=device) - FP4_ZERO) / 2


def quantize_symmetric(kind: str, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Rounds each of the float32 `rows` [..., size] to fp8 or signed int8. Returns scales [...] and uint8 codes."""
    peaks = rows.abs().amax(-1, keepdim=True).clamp(min=MIN_QUANT_RANGE)
    max_level = torch.full_like(peaks, FP8_MAX if kind == "fp8" else 127)
    levels = rows * (max_level / peaks)
    codes = _fp8_codes(levels) if kind == "fp8" else levels.round().char().view(torch.uint8)
    return (peaks / max_level)[..., 0], codes


def _fp8_codes(levels: Tensor) -> Tensor:
    """Returns the nearest E4M3 codes as uint8, saturating at FP8_MAX."""
    return levels.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).view(torch.uint8)


def round_to_scale_dtype(scale_dtype: ScaleDtype, scales: Tensor) -> Tensor:
    """Rounds float32 scales to positive values of `scale_dtype`. Powers of two round up, so that no weight clips."""
    if scale_dtype == "e8m0":
        return ((scales.contiguous().view(torch.int32) + 0x7FFFFF) & -0x800000).view(torch.float32)
    limits = torch.finfo(SCALE_DTYPES[scale_dtype])
    return scales.clamp(limits.tiny * limits.eps, limits.max).to(SCALE_DTYPES[scale_dtype]).float()


def quantize_weight(quant_format: QuantFormat, weight: Tensor, round_scales: ScaleRounding) -> QuantizedWeight:
    """Rounds a floating-point `weight` [outputs, inputs] to `quant_format`, on the device that it is on."""
    rows_per_chunk = SCALE_BLOCK_SIZE * max(1, _CHUNK_NUMEL // weight.shape[1] // SCALE_BLOCK_SIZE)
    chunks = [_quantize_rows(quant_format, rows.float(), round_scales) for rows in weight.split(rows_per_chunk)]
    return QuantizedWeight(*(torch.cat(tensors) for tensors in zip(*chunks, strict=True)))


def _quantize_rows(quant_format: QuantFormat, rows: Tensor, round_scales: ScaleRounding) -> QuantizedWeight:
    output_scales = rows.new_ones(len(rows))
    if quant_format.scale_dtype == "e4m3":  # this brings each output's largest scale to the top of E4M3's range
        output_scales = rows.abs().amax(1).clamp(min=MIN_QUANT_RANGE) / (_FP4_MAX * FP8_MAX)
        rows = rows / output_scales[:, None]
    has_zero_points = quant_format.kind.startswith("int") and not quant_format.w8a8
    quantize_groups = _quantize_with_zero_points if has_zero_points else _quantize_around_zero
    codes, scales, zeros = quantize_groups(quant_format, rows.unflatten(1, (-1, quant_format.group)), round_scales)
    return QuantizedWeight(codes.flatten(1), scales[..., 0], zeros[..., 0].byte(), output_scales)


def _quantize_around_zero(
    quant_format: QuantFormat, groups: Tensor, round_scales: ScaleRounding
) -> tuple[Tensor, Tensor, Tensor]:
    """Quantizes `groups` [outputs, groups, group size] by their peaks. Returns codes, scales and zero points."""
    peaks = groups.abs().amax(2, keepdim=True).clamp(min=MIN_QUANT_RANGE)
    if quant_format.square_blocks:
        blocks = functional.pad(peaks, (0, 0, 0, 0, 0, -len(peaks) % SCALE_BLOCK_SIZE))
        block_peaks = blocks.unflatten(0, (-1, SCALE_BLOCK_SIZE)).amax(1)
        peaks = block_peaks.repeat_interleave(SCALE_BLOCK_SIZE, 0)[: len(groups)]
    max_value = {"fp8": FP8_MAX, "fp4": _FP4_MAX, "int8": 127}[quant_format.kind]
    scales = round_scales(peaks * (1 / max_value))
    values = groups * scales.reciprocal()
    if quant_format.kind == "int8":
        return (values.round().clamp(-127, 127) + 128).byte(), scales, torch.full_like(scales, 128)
    if quant_format.kind == "fp8":
        return _fp8_codes(values), scales, torch.zeros_like(scales)
    magnitudes = torch.bucketize(values.abs(), torch.tensor(_FP4_BORDERS, device=groups.device))
    return (magnitudes + 8 * (values < 0)).byte(), scales, torch.zeros_like(scales)


def _quantize_with_zero_points(
    quant_format: QuantFormat, groups: Tensor, round_scales: ScaleRounding
) -> tuple[Tensor, Tensor, Tensor]:
    """Quantizes `groups` [outputs, groups, group size] by their ranges. Returns codes, scales and zero points."""
    max_level = 15 if quant_format.is_4bit else 255
    fractions = INT4_RANGE_FRACTIONS if quant_format.is_4bit else (1.0,)
    low = groups.amin(2, keepdim=True).clamp(max=0)
    high = groups.amax(2, keepdim=True).clamp(min=0)
    best: list[Tensor] = []  # each group's error, levels, scale and zero point, for its best fraction so far
    for fraction in fractions:
        scales = round_scales((high - low).clamp(min=MIN_QUANT_RANGE) * (fraction / max_level))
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
