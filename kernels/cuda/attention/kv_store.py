"""Applies RoPE to a step's queries and keys, and stores its keys and values in the KV cache.

A program takes one token, and its block sizes come from the model alone, so the kernels are batch-invariant.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.configs.errors import StartupError
from shoal.kernels.backend import Backend
from shoal.kernels.batch import Batch
from shoal.kernels.cuda.attention.kv_quantization import locate_quantized_kv, locate_quantized_latents, store_quantized
from shoal.kernels.cuda.runtime.launch import KernelLauncher
from shoal.kernels.cuda.runtime.pdl import pdl_prologue
from shoal.kernels.interface.attention import HeadNorms
from shoal.kernels.interface.latent_attention import LatentNorm
from shoal.kernels.interface.shapes import Heads

MAX_HEAD_SIZE = 512
MAX_ROPE_SIZE = 256  # of a key's rotary channels beside a latent
MAX_LATENT_SIZE = 512


def check_cache_shape(heads: Heads) -> None:
    """Raises `StartupError` if the kernels cannot serve a cache for these heads."""
    for name, size, limit in (
        ("head size", heads.size - heads.latent, MAX_ROPE_SIZE if heads.latent else MAX_HEAD_SIZE),
        ("latent", heads.latent, MAX_LATENT_SIZE),
    ):
        if size % 2 or size > limit:
            raise StartupError(f"the CUDA kernels need an even {name} up to {limit}, not {size}")


def latent_row_option(heads: Heads, dtype: torch.dtype) -> tuple[int, ...] | None:
    """Returns the kernels' LATENT_ROW: the `QuantizedLatentRow` of a quantized latent cache, and None for any other."""
    return tuple(heads.quantized_latent_row(dtype.itemsize)) if heads.latent and heads.coded else None


def rope_store(
    backend: Backend,
    launch: KernelLauncher,
    qkv: Tensor,
    rotations: Tensor,
    norms: HeadNorms | None,
    heads: Heads,
    cache: Tensor,
    batch: Batch[Tensor],
) -> Tensor:
    """Implements `Backend.rope_store`."""
    out = qkv.new_empty(len(qkv), heads.queries * heads.size, dtype=backend.dtype)
    if not len(qkv):
        return out
    padded = triton.next_power_of_2
    norm_weights = (norms.query, norms.key, norms.value) if norms else (None, None, None)
    eps = norms.eps if norms else 0.0
    slots = batch.slots if heads.kv else None
    launch(
        rope_store_kernel, (len(qkv),), qkv, batch.positions, slots, rotations, *norm_weights, cache, out, eps,
        Q=heads.queries, KV=heads.kv, SIZE=heads.size, PAGE=backend.page_size, KV_QUANT=heads.kv_quant_id,
        Q_BLOCK=padded(heads.queries), KV_BLOCK=padded(heads.kv), HALF=padded(heads.size // 2),
        ROTATIONS_STRIDE=rotations.stride(0),
    )  # fmt: skip
    return out


def latent_store(
    backend: Backend,
    launch: KernelLauncher,
    q: Tensor,
    kv: Tensor,
    rotations: Tensor,
    norm: LatentNorm,
    heads: Heads,
    cache: Tensor,
    batch: Batch[Tensor],
) -> tuple[Tensor, Tensor]:
    """Implements `Backend.latent_store`."""
    rope_size = rotations.shape[1]
    padded = triton.next_power_of_2
    nope_size = q.shape[1] // heads.queries - rope_size
    if nope_size % 2:
        raise StartupError(f"the CUDA kernels need an even qk_nope_head_dim, not {nope_size}")
    q_nope = q.new_empty(len(q), heads.queries * nope_size, dtype=backend.dtype)
    q_pe = q.new_empty(len(q), heads.queries * rope_size, dtype=backend.dtype)
    if not len(q):
        return q_nope, q_pe
    launch(
        latent_store_kernel, (len(q),),
        q, kv, batch.positions, batch.slots, rotations, norm.weight, cache,
        q_nope, q_pe, norm.eps, Q=heads.queries, NOPE=nope_size, LATENT=heads.latent, ROPE=rope_size,
        Q_BLOCK=padded(heads.queries), HALF_NOPE=padded(nope_size // 2), HALF_LATENT=padded(heads.latent // 2),
        HALF_ROPE=padded(max(rope_size // 2, 1)), KV_QUANT=heads.kv_quant_id,
        LATENT_ROW=latent_row_option(heads, backend.dtype),
    )  # fmt: skip
    return q_nope, q_pe


@triton.jit
def _load_rotated(
    source, angles, norm, eps, HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, HALF: tl.constexpr
):
    """Returns the halves [BLOCK, HALF] of HEADS heads, after the RMS `norm` and then RoPE, each unless it is None.

    Element i rotates with element i + SIZE / 2. `angles` points at the cosines, which the sines follow.
    """
    head = tl.arange(0, BLOCK)[:, None]
    i = tl.arange(0, HALF)[None, :]
    offsets = head * SIZE + i
    inside = i < SIZE // 2
    mask = (head < HEADS) & inside
    low = tl.load(source + offsets, mask=mask, other=0.0)
    high = tl.load(source + offsets + SIZE // 2, mask=mask, other=0.0)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / SIZE + eps)[:, None]
        low = low * scale * tl.load(norm + i, mask=inside, other=0.0)
        high = high * scale * tl.load(norm + SIZE // 2 + i, mask=inside, other=0.0)
    if angles is not None:
        cos = tl.load(angles + i, mask=inside, other=0.0)
        sin = tl.load(angles + SIZE // 2 + i, mask=inside, other=0.0)
        low, high = low * cos - high * sin, high * cos + low * sin
    return low, high


@triton.jit
def _rotate(
    source, target, angles, norm, eps, HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, HALF: tl.constexpr
):
    """Copies HEADS heads to `target`, as `_load_rotated` gives them."""
    low, high = _load_rotated(source, angles, norm, eps, HEADS, SIZE, BLOCK, HALF)
    head = tl.arange(0, BLOCK)[:, None]
    i = tl.arange(0, HALF)[None, :]
    offsets = head * SIZE + i
    mask = (head < HEADS) & (i < SIZE // 2)
    tl.store(target + offsets, low.to(target.dtype.element_ty), mask=mask)
    tl.store(target + offsets + SIZE // 2, high.to(target.dtype.element_ty), mask=mask)


@triton.jit
def rope_store_kernel(
    qkv, positions, slots, rotations, q_norm, k_norm, v_norm, cache, queries, eps,
    Q: tl.constexpr, KV: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, KV_QUANT: tl.constexpr,
    Q_BLOCK: tl.constexpr, KV_BLOCK: tl.constexpr, HALF: tl.constexpr, ROTATIONS_STRIDE: tl.constexpr,
    USE_PDL: tl.constexpr = False,
):  # fmt: skip
    """Applies RoPE to one token's queries and keys, and stores its keys and values unless its slot is -1.

    Unless it is quantized, `cache` is [pages, 2, PAGE, KV, SIZE], with the keys before the values.
    """
    pdl_prologue(USE_PDL)
    row = tl.program_id(0).to(tl.int64)
    source = qkv + row * (Q + 2 * KV) * SIZE
    angles = rotations + tl.load(positions + row).to(tl.int64) * ROTATIONS_STRIDE
    _rotate(source, queries + row * Q * SIZE, angles, q_norm, eps, Q, SIZE, Q_BLOCK, HALF)

    if slots is not None:  # without them there are only queries
        slot = tl.load(slots + row).to(tl.int64)
        if slot >= 0:
            k = source + Q * SIZE
            v = k + KV * SIZE
            if KV_QUANT:
                head = tl.arange(0, KV_BLOCK)[:, None]
                scales, codes = locate_quantized_kv(cache, slot // PAGE, head, slot % PAGE, KV, SIZE, PAGE)
                low, high = _load_rotated(k, angles, k_norm, eps, KV, SIZE, KV_BLOCK, HALF)
                store_quantized(scales, codes, low, high, head < KV, SIZE, KV_QUANT)
                low, high = _load_rotated(v, None, v_norm, eps, KV, SIZE, KV_BLOCK, HALF)
                store_quantized(scales + PAGE, codes + PAGE * SIZE, low, high, head < KV, SIZE, KV_QUANT)
            else:
                keys = cache + (slot // PAGE * 2 * PAGE + slot % PAGE) * KV * SIZE
                _rotate(k, keys, angles, k_norm, eps, KV, SIZE, KV_BLOCK, HALF)
                _rotate(v, keys + PAGE * KV * SIZE, None, v_norm, eps, KV, SIZE, KV_BLOCK, HALF)


@triton.jit
def latent_store_kernel(
    q, kv, positions, slots, rotations, norm, cache, q_nope, q_pe, eps,
    Q: tl.constexpr, NOPE: tl.constexpr, LATENT: tl.constexpr, ROPE: tl.constexpr,
    Q_BLOCK: tl.constexpr, HALF_NOPE: tl.constexpr, HALF_LATENT: tl.constexpr, HALF_ROPE: tl.constexpr,
    KV_QUANT: tl.constexpr, LATENT_ROW: tl.constexpr,
):  # fmt: skip
    """Splits one token's MLA queries into `q_nope` and `q_pe`, and stores its normalized latent and rotary key.

    Unless it is quantized, `cache` is [slots, LATENT + ROPE].
    """
    row = tl.program_id(0).to(tl.int64)
    angles = rotations + tl.load(positions + row).to(tl.int64) * ROPE
    query = q + row * Q * (NOPE + ROPE)
    _rotate(query, q_nope + row * Q * NOPE, None, None, eps, Q, NOPE, Q_BLOCK, HALF_NOPE)
    _rotate(query + Q * NOPE, q_pe + row * Q * ROPE, angles, None, eps, Q, ROPE, Q_BLOCK, HALF_ROPE)

    slot = tl.load(slots + row).to(tl.int64)
    if slot >= 0:
        source = kv + row * (LATENT + ROPE)
        if KV_QUANT:
            only_row = tl.zeros((1, 1), tl.int64)
            scale, codes, rope = locate_quantized_latents(cache, slot, q_pe.dtype.element_ty, LATENT_ROW)
            low, high = _load_rotated(source, None, norm, eps, 1, LATENT, 1, HALF_LATENT)
            store_quantized(scale + only_row, codes + only_row, low, high, only_row == 0, LATENT, KV_QUANT)
        else:
            key = cache + slot * (LATENT + ROPE)
            rope = key + LATENT
            _rotate(source, key, None, norm, eps, 1, LATENT, 1, HALF_LATENT)
        _rotate(source + LATENT, rope, angles, None, eps, 1, ROPE, 1, HALF_ROPE)
