"""Quantizing in plain torch, on any device: weights, activations, and the rows of a KV cache."""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from shoal.kernels.backend import Matrix
from shoal.kernels.interface.quantization import FP4_LEVELS, FP4_ZERO, FP8_MAX, MIN_QUANT_RANGE, QuantFormat

# Of a group's range, the shares that int4 tries to cover. The one with the least squared error wins.
INT4_RANGE_FRACTIONS = (1.04, 1.0, 0.96, 0.93, 0.9, 0.87, 0.84, 0.8)

_FP4_BORDERS = (0.5, 1.5, 2.5, 3.5, 5.0, 7.0, 10.0)  # between the magnitudes of its levels
_NUMBERS_AT_ONCE = 1 << 24


def pack_rows(coding: QuantFormat, codes: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    """From uint8 [outputs, inputs], and the float32 scale and the zero of each group."""
    words = _storable(coding, scales).view(torch.int32) >> 15 * coding.narrow | zeros.int() & coding.zero_mask
    head = words.to(torch.int16 if coding.narrow else torch.int32).contiguous().view(torch.uint8)
    if coding.is_4bit:
        low, high = codes.unflatten(1, (-1, 2, 4)).unbind(2)
        codes = (low | high << 4).flatten(1)
    return torch.cat([functional.pad(head, (0, -head.shape[1] % 4)), codes], 1)


def dequantize(coding: QuantFormat, lines: Tensor, inputs: int) -> Tensor:
    head, codes = lines.tensor_split([coding.scale_bytes(inputs)], dim=1)
    words = head.contiguous().view(torch.uint16 if coding.narrow else torch.int32)[:, : inputs // coding.group].int()
    scales = ((words & ~coding.zero_mask) << 15 * coding.narrow).view(torch.float32)
    if coding.is_4bit:
        codes = torch.stack([(codes & 15).unflatten(1, (-1, 4)), (codes >> 4).unflatten(1, (-1, 4))], 2)
    return dequantize_groups(
        coding.kind, codes.reshape(*scales.shape, coding.group), scales, words & coding.zero_mask
    ).flatten(1)


def dequantize_groups(kind: str, codes: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    """The last dimension of `codes` is a group."""
    if kind == "fp8":
        return codes.view(torch.float8_e4m3fn).float() * scales[..., None]
    if kind == "fp4":
        return (_fp4_levels(codes.device)[codes.int()] - FP4_ZERO) * scales[..., None]
    return (codes.float() - zeros[..., None]) * scales[..., None]


@functools.cache
def _fp4_levels(device: torch.device) -> Tensor:
    """Made once, since nothing may be copied to a device while a graph is captured."""
    return torch.tensor(FP4_LEVELS, device=device)


def quantize(coding: QuantFormat, weight: Tensor) -> Tensor:
    def lines(rows: Tensor) -> Tensor:
        groups = rows.float().unflatten(1, (-1, coding.group))
        codes, scales, zeros = (_as_integers if coding.kind.startswith("int") else _as_floats)(coding, groups)
        return pack_rows(coding, codes.flatten(1), scales[..., 0], zeros[..., 0])

    return torch.cat([lines(rows) for rows in weight.split(max(1, _NUMBERS_AT_ONCE // weight.shape[1]))])


def quantized_linear(x: Tensor, lines: Tensor, coding: QuantFormat, bias: Tensor | None = None) -> Tensor:
    x = x.float()
    if coding.quantizes_activations:
        steps = x.unflatten(1, (-1, coding.activation_group_size))
        peaks = torch.maximum(steps.abs().amax(2), steps.unflatten(2, (-1, 2)).sum(3).abs().amax(2))[..., None]
        peaks = peaks.clamp(min=MIN_QUANT_RANGE)
        x = ((steps * (torch.full_like(peaks, 127) / peaks)).round() * (peaks / 127)).flatten(1)
    return functional.linear(x, dequantize(coding, lines, x.shape[1]), bias)


def permute_and_scale_inputs(x: Tensor, matrix: Matrix) -> Tensor:
    x = x.float() if matrix.order is None else x.float()[:, matrix.order]
    return x if matrix.gains is None else x * matrix.gains


def _storable(coding: QuantFormat, scales: Tensor) -> Tensor:
    lost = ((coding.zero_mask + 1) << 15 * coding.narrow) - 1
    return (scales.contiguous().view(torch.int32) + (lost + 1) // 2 & ~lost).view(torch.float32)


def _as_floats(coding: QuantFormat, groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    peaks = groups.abs().amax(2, keepdim=True).clamp(min=MIN_QUANT_RANGE)
    scales = _storable(coding, peaks * (1 / (FP8_MAX if coding.kind == "fp8" else FP4_ZERO)))
    levels = groups * scales.reciprocal()
    if coding.kind == "fp8":
        return _fp8(levels), scales, torch.zeros_like(scales)
    magnitudes = torch.bucketize(levels.abs(), torch.tensor(_FP4_BORDERS, device=groups.device))
    return (magnitudes + 8 * (levels < 0)).byte(), scales, torch.zeros_like(scales)


def _as_integers(coding: QuantFormat, groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    top = 15 if coding.is_4bit else 255
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    best: list[Tensor] = []
    for share in INT4_RANGE_FRACTIONS if coding.is_4bit else (1.0,):
        scales = _storable(coding, (high - low).clamp(min=MIN_QUANT_RANGE) * (share / top))
        zeros = ((top - (high + low) * scales.reciprocal()) / 2).round().clamp(0, top)
        levels = ((groups * scales.reciprocal()).round() + zeros).clamp(0, top)
        tried = [((levels - zeros) * scales - groups).square().sum(2, keepdim=True), levels, scales, zeros]
        best = [torch.where(tried[0] < best[0], *pair) for pair in zip(tried, best, strict=True)] if best else tried
    return best[1].byte(), best[2], best[3]


def _fp8(levels: Tensor) -> Tensor:
    return levels.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).view(torch.uint8)


# A coded page has, for each KV head, a float32 scale for each key and then each value, and then their bytes likewise.


def split_scales_and_codes(pages: Tensor, page_size: int) -> tuple[Tensor, Tensor]:
    """Views [pages, keys or values, token, KV head], and the same with the head's channels."""
    scales, codes = pages.tensor_split([8 * page_size], dim=2)
    scales = scales.view(torch.float32).unflatten(2, (2, page_size))
    return scales.movedim(1, 3), codes.unflatten(2, (2, page_size, -1)).movedim(1, 3)


def quantize_kv(kind: str, rows: Tensor) -> tuple[Tensor, Tensor]:
    peaks = rows.abs().amax(-1, keepdim=True).clamp(min=MIN_QUANT_RANGE)
    most = torch.full_like(peaks, FP8_MAX if kind == "fp8" else 127)
    levels = rows * (most / peaks)
    return (peaks / most)[..., 0], _fp8(levels) if kind == "fp8" else levels.round().char().view(torch.uint8)


def dequantize_kv_pages(kind: str, pages: Tensor, page_size: int) -> Tensor:
    scales, codes = split_scales_and_codes(pages, page_size)
    return codes.view(torch.float8_e4m3fn if kind == "fp8" else torch.int8).float() * scales[..., None]
