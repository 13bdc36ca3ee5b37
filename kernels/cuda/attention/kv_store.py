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
from shoal.kernels.cuda.attention.kv_quantization import quantize_kv_kernel
from shoal.kernels.cuda.runtime.launch import KernelLauncher
from shoal.kernels.cuda.runtime.pdl import pdl_prologue
from shoal.kernels.interface.attention import HeadNorms
from shoal.kernels.interface.latent_attention import LatentNorm
from shoal.kernels.interface.shapes import Heads

MAX_HEAD_SIZE = 256
MAX_LATENT_SIZE = 512


def check_cache_shape(heads: Heads) -> None:
    """Raises `StartupError` if the kernels cannot serve a cache for these heads."""
    for name, size, limit in (
        ("head size", heads.size - heads.latent, MAX_HEAD_SIZE),
        ("latent", heads.latent, MAX_LATENT_SIZE),
    ):
        if size % 2 or size > limit:
            raise StartupError(f"the CUDA kernels need an even {name} up to {limit}, not {size}")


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
    q_norm, k_norm, eps = (norms.query, norms.key, norms.eps) if norms else (None, None, 0.0)
    destination = cache
    slots = batch.slots
    page_size = backend.page_size
    if heads.coded:  # each token's KV is first written unquantized, to a temporary one-token page
        destination = qkv.new_empty(len(qkv), 2, heads.kv, heads.size)
        page_size = 1
        slots = torch.arange(len(qkv), dtype=torch.int32, device=backend.device)
    shape = {"KV": heads.kv, "SIZE": heads.size, "KV_BLOCK": padded(heads.kv)}
    launch(
        rope_store_kernel, (len(qkv),),
        qkv, batch.positions, slots, rotations, q_norm, k_norm, destination, out, eps,
        Q=heads.queries, PAGE=page_size, Q_BLOCK=padded(heads.queries), HALF=padded(heads.size // 2), **shape,
    )  # fmt: skip
    if heads.coded:
        launch(
            quantize_kv_kernel, (len(qkv), 2), destination, batch.slots, cache,
            PAGE=backend.page_size, KIND=heads.kv_quant_id, WIDTH=padded(heads.size), **shape,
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
        HALF_ROPE=padded(rope_size // 2),
    )  # fmt: skip
    return q_nope, q_pe


@triton.jit
def _rotate(
    source, target, angles, norm, eps, HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, HALF: tl.constexpr
):
    """Copies HEADS heads, applying the RMS `norm` and then RoPE, each unless its argument is None.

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
    tl.store(target + offsets, low.to(target.dtype.element_ty), mask=mask)
    tl.store(target + offsets + SIZE // 2, high.to(target.dtype.element_ty), mask=mask)


@triton.jit
def rope_store_kernel(
    qkv, positions, slots, rotations, q_norm, k_norm, cache, queries, eps,
    Q: tl.constexpr, KV: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    Q_BLOCK: tl.constexpr, KV_BLOCK: tl.constexpr, HALF: tl.constexpr, USE_PDL: tl.constexpr = False,
):  # fmt: skip
    """Applies RoPE to one token's queries and keys, and stores its keys and values unless its slot is -1.

    `cache` is [pages, 2, PAGE, KV, SIZE], with the keys before the values.
    """
    pdl_prologue(USE_PDL)
    row = tl.program_id(0).to(tl.int64)
    source = qkv + row * (Q + 2 * KV) * SIZE
    angles = rotations + tl.load(positions + row).to(tl.int64) * SIZE
    _rotate(source, queries + row * Q * SIZE, angles, q_norm, eps, Q, SIZE, Q_BLOCK, HALF)

    slot = tl.load(slots + row).to(tl.int64)
    if slot >= 0:
        keys = cache + (slot // PAGE * 2 * PAGE + slot % PAGE) * KV * SIZE
        _rotate(source + Q * SIZE, keys, angles, k_norm, eps, KV, SIZE, KV_BLOCK, HALF)
        _rotate(source + (Q + KV) * SIZE, keys + PAGE * KV * SIZE, None, None, eps, KV, SIZE, KV_BLOCK, HALF)


@triton.jit
def latent_store_kernel(
    q, kv, positions, slots, rotations, norm, cache, q_nope, q_pe, eps,
    Q: tl.constexpr, NOPE: tl.constexpr, LATENT: tl.constexpr, ROPE: tl.constexpr,
    Q_BLOCK: tl.constexpr, HALF_NOPE: tl.constexpr, HALF_LATENT: tl.constexpr, HALF_ROPE: tl.constexpr,
):  # fmt: skip
    """Splits one token's MLA queries into `q_nope` and `q_pe`, and stores its normalized latent and rotary key.

    `cache` is [slots, LATENT + ROPE].
    """
    row = tl.program_id(0).to(tl.int64)
    angles = rotations + tl.load(positions + row).to(tl.int64) * ROPE
    query = q + row * Q * (NOPE + ROPE)
    _rotate(query, q_nope + row * Q * NOPE, None, None, eps, Q, NOPE, Q_BLOCK, HALF_NOPE)
    _rotate(query + Q * NOPE, q_pe + row * Q * ROPE, angles, None, eps, Q, ROPE, Q_BLOCK, HALF_ROPE)

    slot = tl.load(slots + row).to(tl.int64)
    if slot >= 0:
        source = kv + row * (LATENT + ROPE)
        key = cache + slot * (LATENT + ROPE)
        _rotate(source, key, None, norm, eps, 1, LATENT, 1, HALF_LATENT)
        _rotate(source + LATENT, key + LATENT, angles, None, eps, 1, ROPE, 1, HALF_ROPE)
