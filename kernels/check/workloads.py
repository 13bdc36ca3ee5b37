"""Builds the kernel calls that `cases.py` lists. Each builds the same seeded inputs on whatever backend it is given."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shoal.kernels.backend import Backend
from shoal.kernels.check.case import CaseSizes, CaseWorkload, new_batch, new_state_batch, random_normal
from shoal.kernels.check.cases.moe import SAMPLE_ACTIVATION, seeded_expert_ids, seeded_lora_batch
from shoal.kernels.interface.attention import HeadNorms
from shoal.kernels.interface.latent_attention import LatentNorm
from shoal.kernels.interface.quantization import QuantFormat
from shoal.kernels.interface.recurrent import RecurrentWeights
from shoal.kernels.interface.shapes import Heads, RecurrentLayerShape, Routing


def pending_tokens_workload(backend: Backend, num_tokens: int) -> CaseWorkload:
    tokens, sampled = (
        backend.upload(np.arange(first, first + num_tokens, dtype=np.int32)) for first in (-num_tokens // 2, -1)
    )
    return CaseWorkload(lambda: backend.resolve_pending_tokens(tokens, sampled), 3 * tokens.nbytes)


def norm_workload(backend: Backend, num_tokens: int, width: int) -> CaseWorkload:
    x = random_normal(backend, num_tokens, width)
    weight = random_normal(backend, width)
    moved = x.numel() * (4 + backend.dtype.itemsize)
    return CaseWorkload(
        lambda: backend.rms_norm(x, weight, 1e-5),
        moved,
        torch_baseline=lambda: functional.rms_norm(x, [width], weight, 1e-5),
    )


def product_workload(
    backend: Backend,
    op: str,
    num_tokens: int,
    outputs: int,
    inputs: int,
    bias: bool,
    quant_format: QuantFormat | None = None,
    in_graph: bool = False,
) -> CaseWorkload:
    """Returns a product with weights. `op` names the method: "linear", "gated_linear" or "linear_add"."""
    backend.in_graph = in_graph  # only there does a deterministic backend use cuBLAS
    x = random_normal(backend, num_tokens, inputs, dtype=backend.dtype)
    weight = (random_normal(backend, outputs, inputs) / inputs**0.5).to(backend.dtype)
    new_matrix = partial(backend.new_coded_matrix, coding=quant_format) if quant_format else backend.new_matrix
    matrix = new_matrix(outputs, inputs, bias=bias, gated=op == "gated_linear")
    if quant_format and quant_format.kind == "int4" and not quant_format.narrow:
        order = backend.upload(np.random.default_rng(0).permutation(inputs).astype(np.int32))
        matrix = replace(matrix, order=order, gains=random_normal(backend, inputs))
    backend.fill(matrix, weight, random_normal(backend, outputs))
    hidden = random_normal(backend, num_tokens, outputs)

    def run() -> Tensor:
        if op != "linear_add":
            return (backend.gated_linear if matrix.gated else backend.linear)(x, matrix)
        backend.linear_add(x, matrix, hidden)
        return hidden

    return CaseWorkload(
        run, matrix.data.nbytes + x.nbytes, 2 * num_tokens * outputs * inputs, lambda: functional.linear(x, weight)
    )


def rope_workload(backend: Backend, num_tokens: int, heads: Heads, normed: bool) -> CaseWorkload:
    host, batch = new_batch(backend, [(num_tokens, num_tokens + 3)])
    qkv = random_normal(backend, num_tokens, (heads.queries + 2 * heads.kv) * heads.size)
    angles = random_normal(backend, num_tokens + 3, heads.size // 2)
    rotations = torch.cat([angles.cos(), angles.sin()], 1)
    cache = backend.new_cache(len(host.pages), heads).zero_()
    norms = HeadNorms(random_normal(backend, heads.size), random_normal(backend, heads.size), 1e-5) if normed else None
    moved = qkv.numel() * (4 + backend.dtype.itemsize)
    return CaseWorkload(lambda: (backend.rope_store(qkv, rotations, norms, heads, cache, batch), cache), moved)


def qk_norm_workload(backend: Backend, num_tokens: int, heads: Heads) -> CaseWorkload:
    """Returns norms across all the query heads and all the key heads, on a rank that has half of each."""
    query_width = heads.queries * heads.size
    key_width = heads.kv * heads.size
    qkv = random_normal(backend, num_tokens, query_width + 2 * key_width)
    qkv[:, :query_width] *= 3
    norms = HeadNorms(random_normal(backend, query_width), random_normal(backend, key_width), 1e-5)

    def run() -> tuple[Tensor, ...]:
        normed = qkv.clone()
        mean_squares = backend.qk_mean_squares(normed, heads, 0.5 / query_width, 0.5 / key_width)
        backend.normalize_qk(normed, mean_squares, norms)
        return mean_squares, normed

    return CaseWorkload(run, 3 * qkv.nbytes)


def attention_workload(
    backend: Backend, chunks: list[tuple[int, int]], heads: Heads, with_sinks: bool = False, common_keys: int = 0
) -> CaseWorkload:
    host, batch = new_batch(backend, chunks, common_keys // backend.page_size)
    cache = backend.new_cache(len(host.pages), heads)
    cache.copy_(random_normal(backend, *cache.shape))
    # Large queries make a few keys dominate each softmax.
    queries = 3 * random_normal(backend, len(host.positions), heads.queries * heads.size, dtype=backend.dtype)
    backend.prepare(host, batch, None)
    attend = partial(backend.attention)
    if with_sinks:
        attend = partial(backend.attention_with_sinks, sinks=8 + 3 * random_normal(backend, heads.queries))

    # torch has no paged attention. It gets the first chunk's shape, once for each chunk of that height.
    num_tokens, length = chunks[0]
    window = heads.window or math.inf
    count = sum(height == num_tokens for height, _ in chunks)
    q = random_normal(backend, count, heads.queries, num_tokens, heads.size, dtype=backend.dtype)
    k, v = (random_normal(backend, count, heads.kv, length, heads.size, dtype=backend.dtype) for _ in "kv")
    keys_read = int(sum(min(n, window + height) for height, n in chunks))
    return CaseWorkload(
        lambda: attend(queries, heads, cache, batch),
        bytes_moved=keys_read * 2 * heads.kv * heads.size * cache.itemsize,
        flops=int(sum(min(p + 1, window) for p in host.positions)) * 4 * heads.queries * heads.size,
        torch_baseline=lambda: functional.scaled_dot_product_attention(
            q, k, v, is_causal=num_tokens > 1, enable_gqa=True
        ),
    )


def mla_workload(
    backend: Backend, chunks: list[tuple[int, int]], sizes: CaseSizes, indexed: bool = False
) -> CaseWorkload:
    """Returns MLA in DeepSeek's proportions, with or without its indexer."""
    host, batch = new_batch(backend, chunks)
    num_heads = sizes.heads.queries
    size = sizes.heads.size
    num_tokens = len(host.positions)
    latent = 4 * size
    rope_size = size // 2
    heads = Heads(num_heads, 1, latent + rope_size, latent=latent)
    cache = backend.new_cache(len(host.pages), heads)
    cache.copy_(random_normal(backend, *cache.shape))
    q = 2 * random_normal(backend, num_tokens, num_heads * (size + rope_size))
    kv = random_normal(backend, num_tokens, heads.size)
    angles = random_normal(backend, max(host.positions) + 1, rope_size // 2)
    norm = LatentNorm(random_normal(backend, latent).tanh(), 1e-5)
    rotations = torch.cat([angles.cos(), angles.sin()], 1)
    absorb = backend.new_matrix(num_heads * latent, size)
    backend.fill(absorb, random_normal(backend, num_heads * latent, size) / size**0.5)
    # The indexer's numbers are small and whole, its rotations too, so that no rounding can change its choice.
    keys = backend.new_cache(len(host.pages), Heads(num_heads, 1, size, latent=size))
    keys.copy_(random_normal(backend, *keys.shape).round())
    indexer_inputs = [
        random_normal(backend, num_tokens, width).round() for width in (num_heads * size, size, num_heads)
    ]
    indexer_inputs.append(rotations.round().sign())
    backend.prepare(host, batch, None)

    def run() -> tuple[Tensor, ...]:
        q_nope, q_pe = (x.to(backend.dtype) for x in backend.latent_store(q, kv, rotations, norm, heads, cache, batch))
        queries = backend.linear_by_head(q_nope, absorb).to(backend.dtype)
        if indexed:
            chosen = backend.choose_keys(
                indexer_inputs[0],
                indexer_inputs[1],
                indexer_inputs[2],
                indexer_inputs[3],
                sizes.context_len // 2,
                keys,
                batch,
            )
            return keys, chosen, backend.chosen_attention(queries, q_pe, chosen, heads, cache, batch)
        return cache, queries, backend.latent_attention(queries, q_pe, heads, cache, batch)

    flops = sum(p + 1 for p in host.positions) * 2 * num_heads * (heads.size + latent)
    return CaseWorkload(run, cache.nbytes + absorb.data.nbytes, flops)


def recurrence_workload(backend: Backend, chunks: list[tuple[int, int]], rule: RecurrentLayerShape) -> CaseWorkload:
    """Returns a recurrent layer's scan."""
    host, batch = new_state_batch(backend, chunks)
    states = backend.new_states(2 * len(chunks), rule)
    states.copy_(random_normal(backend, *states.shape))
    shapes = rule.weight_shapes
    weights = RecurrentWeights(*(random_normal(backend, *n) / 2 for n in shapes))
    product = random_normal(backend, len(host.slots), rule.input_size)
    weights.rates.abs_()

    def run() -> tuple[Tensor, ...]:
        return backend.normalize_heads(*backend.recur(product, weights, rule, states, batch), rule), states

    flops_per_state_element = 7 if rule.delta else 5
    flops = len(product) * rule.intermediate_size * rule.key * flops_per_state_element
    return CaseWorkload(run, states.nbytes + product.nbytes, flops)


def elementwise_workload(backend: Backend, num_tokens: int, width: int) -> CaseWorkload:
    x = 2 * random_normal(backend, num_tokens, width)
    hidden = random_normal(backend, num_tokens, width)
    weight = random_normal(backend, width)
    logits = random_normal(backend, num_tokens, 1)

    def run() -> tuple[Tensor, ...]:
        backend.add_normed(hidden, x, weight, 1e-5)
        scaled = x.clone()
        backend.scale_by_sigmoid(scaled, logits)
        capped = x.clone()
        backend.soft_cap(capped, 1.5)
        gated = backend.squared_relu(x)
        backend.sigmoid_gate(gated, x)
        return backend.gate(x, SAMPLE_ACTIVATION), hidden, scaled, capped, gated

    return CaseWorkload(run, 8 * x.nbytes)


def encoder_layers_workload(backend: Backend, chunks: list[tuple[int, int]], width: int) -> CaseWorkload:
    host, batch = new_batch(backend, chunks)
    x = random_normal(backend, len(host.positions), width) + 1
    weight = random_normal(backend, width)
    bias = random_normal(backend, width)
    rounded = (x / len(x)).to(backend.dtype)

    def run() -> tuple[Tensor, ...]:
        hidden = x.clone()
        return backend.layer_norm(hidden, weight, bias, 1e-5), hidden, backend.gelu(x), backend.pool(rounded, batch)

    return CaseWorkload(run, 6 * x.nbytes)


def route_workload(backend: Backend, num_tokens: int, experts: int, routing: Routing) -> CaseWorkload:
    logits = (4 * random_normal(backend, num_tokens, experts)).round() / 2  # with ties
    bias = random_normal(backend, experts) / 4 if routing.sigmoid else None
    return CaseWorkload(lambda: backend.route(logits, bias, routing), logits.nbytes)


def place_workload(backend: Backend, num_tokens: int, experts: int) -> CaseWorkload:
    ids = seeded_expert_ids(backend, num_tokens, experts)
    real = backend.upload(np.array([num_tokens - 1], np.int32))
    copies = backend.upload(np.array([[1 + e % 2, 2 * e, 2 * e + 1] for e in range(experts)], np.int32))
    counts = backend.upload(np.arange(experts) // 2)

    def run() -> tuple[Tensor, ...]:
        slots = backend.place(ids, real, copies, counts, (1, 2))
        return slots // 2, slots.flatten().sort().values, counts  # which row gets which copy is left open

    return CaseWorkload(run, 2 * ids.nbytes)


def lora_workload(backend: Backend, num_tokens: int, sizes: CaseSizes) -> CaseWorkload:
    widths = (
        *(count * sizes.heads.size for count in (sizes.heads.queries, sizes.heads.kv, sizes.heads.kv)),
        sizes.heads.queries,
    )
    x = random_normal(backend, num_tokens, sizes.hidden_size, dtype=backend.dtype)
    out = random_normal(backend, num_tokens, sum(widths))
    updates = seeded_lora_batch(backend, num_tokens, sizes.hidden_size, widths)

    def run() -> Tensor:
        backend.add_updates(out, x, updates)
        return out

    return CaseWorkload(run, x.nbytes + 2 * out.nbytes)


def lora_gated_workload(backend: Backend, num_tokens: int, sizes: CaseSizes) -> CaseWorkload:
    x = random_normal(backend, num_tokens, sizes.hidden_size, dtype=backend.dtype)
    matrix = backend.new_matrix(2 * sizes.intermediate_size, sizes.hidden_size, gated=True)
    backend.fill(
        matrix, random_normal(backend, 2 * sizes.intermediate_size, sizes.hidden_size) / sizes.hidden_size**0.5
    )
    updates = seeded_lora_batch(
        backend, num_tokens, sizes.hidden_size, (sizes.intermediate_size, sizes.intermediate_size)
    )
    return CaseWorkload(
        lambda: backend.adapted_gated_linear(x, matrix, updates),
        matrix.data.nbytes,
        4 * num_tokens * sizes.intermediate_size * sizes.hidden_size,
    )


def lora_embedding_workload(backend: Backend, num_tokens: int, sizes: CaseSizes) -> CaseWorkload:
    """Returns LoRA on an embedding, with some tokens that belong to another rank's part of the vocabulary."""
    tokens = backend.upload(np.linspace(sizes.vocab_size, 0, num_tokens, dtype=np.int32))
    hidden = random_normal(backend, num_tokens, sizes.hidden_size)
    updates = seeded_lora_batch(backend, num_tokens, sizes.vocab_size // 2, (sizes.hidden_size,))

    def run() -> Tensor:
        hidden.zero_()
        backend.add_token_updates(hidden, tokens, sizes.vocab_size // 5, updates)
        return hidden * math.sqrt(sizes.vocab_size)

    return CaseWorkload(run, 2 * hidden.nbytes)


def fetch_workload(backend: Backend, size: int) -> CaseWorkload:
    out = random_normal(backend, 3, size, dtype=backend.dtype)
    chosen = backend.upload(np.array([2, -1, 0], np.int32))
    source = backend.host_like(out, 4)
    if not out.is_meta:  # a meta tensor has no values to copy
        source.copy_(random_normal(backend, 4, size))

    def run() -> Tensor:
        backend.aside(lambda: backend.fetch(source, chosen, out))()
        return out

    return CaseWorkload(run, 2 * out[0].nbytes)


def sample_workload(backend: Backend, num_tokens: int, vocab: int, settings: tuple[float, ...]) -> CaseWorkload:
    logits = 3 * random_normal(backend, num_tokens, vocab)
    settings_by_row = backend.upload(np.array([settings] * num_tokens, np.float32))
    keys = backend.upload(np.random.default_rng(0).integers(-(2**63), 2**63 - 1, num_tokens))
    temperature = settings[0]

    def baseline() -> Tensor:
        return torch.multinomial(logits.softmax(1), 1) if temperature else logits.argmax(1)

    return CaseWorkload(lambda: backend.sample(logits, settings_by_row, keys), logits.nbytes, torch_baseline=baseline)


def logprobs_workload(backend: Backend, num_tokens: int, vocab: int) -> CaseWorkload:
    logits = (6 * random_normal(backend, num_tokens, vocab)).round() / 2  # with ties
    tokens = backend.upload(np.arange(num_tokens, dtype=np.int32))
    return CaseWorkload(
        lambda: backend.compute_logprobs(logits, tokens, 5),
        logits.nbytes,
        torch_baseline=lambda: logits.log_softmax(1).topk(5),
    )


def log_normalizers_workload(backend: Backend, num_tokens: int, vocab: int) -> CaseWorkload:
    logits = 3 * random_normal(backend, num_tokens, vocab)
    return CaseWorkload(
        lambda: backend.log_normalizers(logits), logits.nbytes, torch_baseline=lambda: logits.logsumexp(1)
    )
