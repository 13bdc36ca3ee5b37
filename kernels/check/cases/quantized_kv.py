"""Lists the checks of attention over a quantized KV cache, and builds their inputs.

The keys get no RoPE and the latents' norm is exact, so that every backend rounds the same numbers to codes.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from shoal.kernels.backend import Backend
from shoal.kernels.batch import Batch
from shoal.kernels.check.case import CaseSizes, CaseWorkload, KernelCase, SpeedRequirement, new_batch, random_normal
from shoal.kernels.interface.latent_attention import LatentNorm
from shoal.kernels.interface.shapes import Heads
from shoal.kernels.reference.backend import ReferenceBackend
from shoal.kernels.reference.kv_quantization import dequantize_kv_pages, dequantize_latent_keys

_Chunks = list[tuple[int, int]]  # (new tokens, total length) for each sequence of a step


def quantized_kv_cases(sizes: CaseSizes, steps: dict[str, _Chunks]) -> Iterator[KernelCase]:
    """Yields the cases, for the steps that unquantized attention is checked on."""
    int8 = replace(sizes.heads, coded="int8")
    fp8 = replace(sizes.heads, coded="fp8")
    # Prefill with heads of 128 or more spills up to 32 bytes on sm_90, so it cannot yet be held to a requirement.
    speeds: dict[str, SpeedRequirement] = {"decode 1": "wgmma", f"decode {sizes.num_decode_seqs}": "streaming"}
    for heads in (int8, fp8):
        for step, chunks in steps.items():
            setup = partial(_attention, chunks=chunks, heads=heads)
            yield KernelCase(f"attention {step}, {heads.coded} cache", setup, speed=speeds.get(step))
    samples = [(1, sizes.context_len - i % 7) for i in range(24)]
    shared = partial(_attention, chunks=samples, heads=fp8, common_keys=sizes.context_len - 7)
    yield KernelCase("attention decode 24, with a shared prefix, fp8 cache", shared, speed="wgmma")
    widest = replace(fp8, size=256, window=sizes.context_len // 3, soft_cap=5.0)
    for label, heads in (("wide, windowed, capped", widest), ("narrow", Heads(9, 3, 64, coded="int8"))):
        setup = partial(_attention, chunks=steps["prefill"], heads=heads)
        yield KernelCase(
            f"attention prefill, {label}, {heads.coded} cache", setup, speed=None if heads is widest else "wgmma"
        )

    latent = 4 * sizes.heads.size  # DeepSeek's proportions
    for heads, step in ((fp8, "decode 1"), (int8, "prefill")):
        heads = replace(heads, kv=1, size=latent + sizes.heads.size // 2, latent=latent)
        setup = partial(_latent_attention, chunks=steps[step], heads=heads)
        yield KernelCase(f"latent attention {step}, {heads.coded} cache", setup, speed="streaming")
    chosen = partial(_latent_attention, chunks=steps["decode 1"], heads=heads, top=sizes.context_len // 2)
    yield KernelCase(f"latent attention decode 1, chosen keys, {heads.coded} cache", chosen, speed="streaming")


def _no_rotation(backend: Backend, size: int, positions: int) -> Tensor:
    """Returns a RoPE table [positions, size] that rotates nothing."""
    rotations = torch.zeros(positions, size, device=backend.device)
    rotations[:, : size // 2] = 1
    return rotations


def _every_slot(backend: Backend, batch: Batch[Tensor], cache: Tensor) -> Batch[Tensor]:
    """Returns a batch that stores a token in each slot of the cache."""
    slots = torch.arange(len(cache) * backend.page_size, dtype=torch.int32, device=backend.device)
    return replace(batch, positions=torch.zeros_like(slots), slots=slots)


def _filler(backend: Backend) -> Backend:
    """Returns the backend that fills a cache before a case. The reference cannot index tensors with no values."""
    return backend if backend.device.type == "meta" else ReferenceBackend(backend.dtype, str(backend.device))


def _uneven_rows(backend: Backend, rows: int, width: int) -> Tensor:
    """Returns random rows of different magnitudes, so that a scale taken from the wrong token shows."""
    return random_normal(backend, rows, width) * random_normal(backend, rows, 1).sigmoid()


def _attention(backend: Backend, chunks: _Chunks, heads: Heads, common_keys: int = 0) -> CaseWorkload:
    """Returns a step that stores its keys and values in a full cache, and attends over it."""
    host, batch = new_batch(backend, chunks, common_keys // backend.page_size)
    cache = backend.new_cache(len(host.pages), heads)
    rotations = _no_rotation(backend, heads.size, max(host.positions) + 1)
    past = _every_slot(backend, batch, cache)
    past_qkv = _uneven_rows(backend, len(past.slots), (heads.queries + 2 * heads.kv) * heads.size)
    _filler(backend).rope_store(past_qkv, rotations, None, heads, cache, past)
    qkv = _uneven_rows(backend, len(host.positions), past_qkv.shape[1])
    backend.rope_store(qkv, rotations, None, heads, cache, batch)
    queries = 3 * random_normal(backend, len(host.positions), heads.queries * heads.size, dtype=backend.dtype)
    backend.prepare(host, batch, None)
    written = batch.slots[-64:].clamp(min=0) // backend.page_size
    stored = dequantize_kv_pages(heads.coded or "", cache[written], backend.page_size)

    window = heads.window or len(past.slots)
    keys_read = sum(min(length, window + height) for height, length in chunks)
    return CaseWorkload(
        lambda: (backend.attention(queries, heads, cache, batch), stored),
        bytes_moved=keys_read * cache[0].nbytes // backend.page_size,
        flops=sum(min(p + 1, window) for p in host.positions) * 4 * heads.queries * heads.size,
    )


def _latent_attention(backend: Backend, chunks: _Chunks, heads: Heads, top: int = 0) -> CaseWorkload:
    """Returns the same for MLA. With `top`, each token attends to that many slots, as if an indexer had chosen them."""
    host, batch = new_batch(backend, chunks)
    num_tokens = len(host.positions)
    rope_size = heads.size - heads.latent
    cache = backend.new_cache(len(host.pages), heads)
    rotations = _no_rotation(backend, rope_size, max(host.positions) + 1)

    def store(writer: Backend, tokens: Batch[Tensor]) -> Tensor:
        # The mean square is 1, and each scale is as large as the greatest weight that meets a channel of 2.
        rows = len(tokens.slots)
        is_large = random_normal(backend, rows, heads.latent).argsort(1) < heads.latent // 4
        latents = 2 * is_large * random_normal(backend, rows, heads.latent).sign()
        kv = torch.cat([latents, random_normal(backend, rows, rope_size)], 1)
        q = 2 * random_normal(backend, rows, heads.queries * (2 + rope_size))
        norm = LatentNorm(random_normal(backend, heads.latent), 0.0)
        return writer.latent_store(q, kv, rotations, norm, heads, cache, tokens)[1].to(backend.dtype)

    store(_filler(backend), _every_slot(backend, batch, cache))
    q_pe = store(backend, batch)
    queries = 2 * random_normal(backend, num_tokens, heads.queries * heads.latent, dtype=backend.dtype)
    rows = cache.view(len(cache) * backend.page_size, -1)
    stored = dequantize_latent_keys(rows[batch.slots.clamp(min=0)], heads, backend.dtype)
    backend.prepare(host, batch, None)
    attend = partial(backend.latent_attention, queries, q_pe, heads, cache, batch)
    if top:
        chosen = random_normal(backend, num_tokens, len(rows)).argsort(1)[:, :top].int()
        attend = partial(backend.chosen_attention, queries, q_pe, chosen, heads, cache, batch)

    keys_seen = sum(top or p + 1 for p in host.positions)
    bytes_moved = keys_seen * rows[0].nbytes if top else cache.nbytes
    return CaseWorkload(
        lambda: (attend(), stored), bytes_moved, keys_seen * 2 * heads.queries * (heads.size + heads.latent)
    )
