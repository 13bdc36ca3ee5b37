"""Quantizes the KV cache in plain torch, on any device.

In a quantized KV page, each KV head has a float32 scale for each key and then for each value, followed by the codes of
the keys and then of the values. A quantized latent page is a `QuantizedLatentRow` for each token.
"""

import torch
from torch import Tensor

from shoal.kernels.interface.shapes import Heads
from shoal.kernels.reference.rounding import quantize_symmetric


def split_scales_and_codes(pages: Tensor, page_size: int) -> tuple[Tensor, Tensor]:
    """Returns views of quantized pages' scales [pages, keys or values, tokens, KV heads] and codes [..., size]."""
    scales, codes = pages.tensor_split([8 * page_size], dim=2)
    scales = scales.view(torch.float32).unflatten(2, (2, page_size))
    return scales.movedim(1, 3), codes.unflatten(2, (2, page_size, -1)).movedim(1, 3)


def dequantize_kv_pages(kind: str, pages: Tensor, page_size: int) -> Tensor:
    """Returns quantized pages as float32 [pages, keys or values, tokens, KV heads, head size]."""
    return _dequantize(kind, *split_scales_and_codes(pages, page_size))


def quantize_latent_keys(keys: Tensor, heads: Heads, dtype: torch.dtype) -> Tensor:
    """Returns float32 keys [tokens, latent size + rope size] as the uint8 rows of a quantized latent cache."""
    assert heads.coded
    rows = keys.new_zeros(len(keys), heads.quantized_latent_row(dtype.itemsize).size, dtype=torch.uint8)
    scales, codes, rope = _split_latent_rows(rows, heads, dtype)
    scales[:], codes[:] = quantize_symmetric(heads.coded, keys[:, : heads.latent])
    rope[:] = keys[:, heads.latent :]
    return rows


def dequantize_latent_keys(rows: Tensor, heads: Heads, dtype: torch.dtype) -> Tensor:
    """Returns rows of a quantized latent cache as float32 keys [tokens, latent size + rope size]."""
    assert heads.coded
    scales, codes, rope = _split_latent_rows(rows, heads, dtype)
    return torch.cat([_dequantize(heads.coded, scales, codes), rope.float()], 1)


def _split_latent_rows(rows: Tensor, heads: Heads, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Returns views of the rows' scales [tokens], codes [tokens, latent size] and rotary keys [tokens, rope size]."""
    layout = heads.quantized_latent_row(dtype.itemsize)
    scales = rows.view(torch.float32)[:, 0]
    codes = rows[:, layout.codes_start : layout.codes_start + heads.latent]
    return scales, codes, rows[:, layout.rope_start : layout.codes_start].view(dtype)


def _dequantize(kind: str, scales: Tensor, codes: Tensor) -> Tensor:
    return codes.view(torch.float8_e4m3fn if kind == "fp8" else torch.int8).float() * scales[..., None]
