"""Lists the cases for the layers of `glm5_next`: Kimi delta attention, and latent attention over chosen pools."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from shoal.kernels.backend import Backend
from shoal.kernels.check.case import CaseSizes, CaseWorkload, KernelCase, new_batch, new_state_batch, random_normal
from shoal.kernels.interface.latent_attention import LatentNorm
from shoal.kernels.interface.recurrent import KimiDeltaInputs, RecurrentWeights
from shoal.kernels.interface.shapes import Heads, RecurrentLayerShape

_Chunks = list[tuple[int, int]]  # (new tokens, total length) for each sequence of a step

_POOL_SIZE = 4


def glm_cases(sizes: CaseSizes) -> Iterator[KernelCase]:
    """Yields the cases at the given sizes."""
    num_heads = sizes.heads.queries
    size = sizes.heads.size
    rule = RecurrentLayerShape(num_heads, num_heads, size, size, taps=4, delta=True, together=1, min_log_decay=-5.0)
    chunks = [(sizes.num_prefill_tokens // 8,) * 2, (1, 1), (2, 17)]
    yield KernelCase("Kimi delta attention", partial(kimi_delta_workload, chunks=chunks, rule=rule))
    chunks = [(3, 3), (5, sizes.context_len // 2)]
    top = sizes.context_len // 16 * _POOL_SIZE
    pooled = partial(pooled_attention_workload, chunks=chunks, num_heads=num_heads, size=size, top=top)
    yield KernelCase("latent attention without RoPE, over chosen pools", pooled)


def kimi_delta_workload(backend: Backend, chunks: _Chunks, rule: RecurrentLayerShape) -> CaseWorkload:
    """Returns a scan. The numbers of each head's final state are sorted, since backends lay them out differently."""
    _, batch = new_state_batch(backend, chunks)
    states = backend.new_states(2 * len(chunks), rule)
    # Each head's state is one number throughout, so it is the same in any backend's layout.
    matrices, conv_inputs = states.tensor_split([rule.intermediate_size * rule.key], dim=1)
    matrices.copy_(random_normal(backend, len(states), rule.heads).repeat_interleave(rule.key * rule.value, 1))
    conv_inputs.copy_(random_normal(backend, *conv_inputs.shape))
    weights = RecurrentWeights(*(random_normal(backend, *shape) / 2 for shape in rule.weight_shapes))
    num_tokens = len(batch.positions)
    widths = (rule.conv_channels, rule.heads * rule.key, rule.heads)
    inputs = KimiDeltaInputs(*(random_normal(backend, num_tokens, width) for width in widths))

    def run() -> tuple[Tensor, ...]:
        outputs = backend.kimi_delta_attention(inputs, weights, rule, states, batch)
        return outputs, matrices.unflatten(1, (rule.heads, -1)).sort().values, conv_inputs

    flops = 7 * num_tokens * rule.intermediate_size * rule.key
    return CaseWorkload(run, states.nbytes + inputs.qkv.nbytes + inputs.steps.nbytes, flops)


def pooled_attention_workload(backend: Backend, chunks: _Chunks, num_heads: int, size: int, top: int) -> CaseWorkload:
    """Returns MLA with no rotary channels, over the `top` keys of the best pools."""
    host, batch = new_batch(backend, chunks)
    num_tokens = len(host.positions)
    heads = Heads(num_heads, 1, 4 * size, latent=4 * size)
    cache = backend.new_cache(len(host.pages), heads)
    cache.copy_(random_normal(backend, cache.numel()).view(cache.shape))
    q = random_normal(backend, num_tokens, num_heads * heads.latent)
    kv = random_normal(backend, num_tokens, heads.latent)
    norm = LatentNorm(random_normal(backend, heads.latent).tanh(), 1e-5)
    no_rotation = torch.zeros(max(host.positions) + 1, 0, device=backend.device)

    # The indexer's keys are small and whole, and a pool's key is a mean of four, so no rounding can change its choice.
    index_cache = backend.new_cache(len(host.pages), Heads(num_heads, 1, 2 * size, latent=2 * size))
    index_rows = index_cache.zero_().view(-1, 2 * size)
    index_rows[:, :size] = random_normal(backend, len(index_rows), size).round()
    index_q, k, head_weights = (
        random_normal(backend, num_tokens, width).round() for width in (num_heads * size, size, num_heads)
    )
    no_bias = torch.zeros(_POOL_SIZE, size, device=backend.device)
    # The softmax over a pool is checked on a cache that no choice depends on.
    gated_cache = index_cache.clone()
    gates = random_normal(backend, num_tokens, size)
    bias = random_normal(backend, _POOL_SIZE, size)
    backend.prepare(host, batch, None)

    def run() -> tuple[Tensor, ...]:
        backend.pool_keys(k, gates, bias, gated_cache, batch)
        backend.pool_keys(k, torch.zeros_like(k), no_bias, index_cache, batch)
        chosen = backend.choose_pools(backend.activation(index_q), head_weights, top, _POOL_SIZE, index_cache, batch)
        queries, q_pe = backend.latent_store(q, kv, no_rotation, norm, heads, cache, batch)
        attended = backend.chosen_attention(
            backend.activation(queries), q_pe, chosen.slots, heads, cache, chosen.attention_batch(batch)
        )
        return gated_cache.flatten(1), *chosen, attended

    flops = sum(min(p + 1, top) for p in host.positions) * 4 * num_heads * heads.latent
    return CaseWorkload(run, cache.nbytes + index_cache.nbytes, flops)
