"""The calls that are checked. Each builds the same seeded inputs on whatever backend it is given."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shoal.kernels.backend import Backend, HeadNorms, LatentNorm, RecurrentWeights
from shoal.kernels.batch import empty_batch
from shoal.kernels.check.case import CaseSizes, CaseWorkload, KernelCase, SpeedRequirement, new_batch, random_normal
from shoal.kernels.check.collective_cases import collective_cases
from shoal.kernels.check.long_context_cases import long_context_cases
from shoal.kernels.check.moe_cases import SAMPLE_ACTIVATION, moe_workload, seeded_expert_ids, seeded_lora_batch
from shoal.kernels.interface.quantization import QUANT_KINDS, QuantFormat, QuantKind
from shoal.kernels.interface.shapes import Heads, RecurrentLayerShape, Routing
from shoal.kernels.reference.quantization import dequantize_kv_pages


def all_cases(s: CaseSizes) -> Iterator[KernelCase]:
    yield KernelCase("feed", partial(_feed, rows=s.num_decode_seqs))
    for rows in (1, s.num_prefill_tokens):
        yield KernelCase(f"rms_norm {rows} rows", partial(_norm, rows=rows, width=s.hidden_size), speed="streaming")
    for rows, normed in ((1, False), (s.num_prefill_tokens, True)):
        yield KernelCase(
            f"rope_store {rows} rows", partial(_rope, rows=rows, heads=s.heads, normed=normed), speed="streaming"
        )

    qkv = (s.heads.queries + 2 * s.heads.kv) * s.heads.size
    shapes = {
        "linear": (qkv, s.hidden_size),
        "gated_linear": (2 * s.intermediate_size, s.hidden_size),
        "linear_add": (s.hidden_size, s.intermediate_size),
    }
    for op, (outputs, inputs) in shapes.items():
        product = partial(_product, op=op, outputs=outputs, inputs=inputs, bias=op == "linear")
        for rows in (1, 32, 64, s.num_prefill_tokens):
            # With few outputs, a few rows take tiles that are too narrow for wgmma.
            speed: SpeedRequirement = "streaming" if op == "linear_add" and rows == 1 else "wgmma"
            yield KernelCase(f"{op} {rows} rows", partial(product, rows=rows), speed=speed)
        yield KernelCase(
            f"{op} {s.num_prefill_tokens} rows, in a graph", partial(product, rows=s.num_prefill_tokens, in_graph=True)
        )
        yield KernelCase(
            f"{op} {s.num_prefill_tokens} rows, not deterministic",
            partial(product, rows=s.num_prefill_tokens),
            invariant=False,
        )
    logits = partial(_product, op="linear", rows=1, outputs=s.vocab_size, inputs=s.hidden_size, bias=False)
    yield KernelCase("linear, logits", logits, speed="wgmma")

    steps = {
        "decode 1": [(1, s.context_len)],
        f"decode {s.num_decode_seqs}": [(1, s.context_len - 7 * i % s.context_len) for i in range(s.num_decode_seqs)],
        "prefill": [(s.num_prefill_tokens, s.num_prefill_tokens), (1, 17), (33, s.context_len)],
    }
    for step, chunks in steps.items():
        plain = partial(_attention, chunks=chunks, heads=s.heads)
        yield KernelCase(
            f"attention {step}", plain, speed="streaming" if step == f"decode {s.num_decode_seqs}" else "wgmma"
        )
        yield KernelCase(f"attention {step}, FlashInfer", plain, flashinfer=True)
    samples = [(1, s.context_len - i % 7) for i in range(24)]
    shared = partial(_attention, chunks=samples, heads=s.heads, common_keys=s.context_len - 7)
    yield KernelCase("attention decode 24, with a shared prefix", shared, speed="wgmma")
    # The other ends of what is served: the widest head with every option, and a narrow one with an odd group.
    widest = replace(s.heads, size=256, window=s.context_len // 3, soft_cap=5.0)
    for label, heads in (("wide, windowed, capped", widest), ("narrow", Heads(9, 3, 64))):
        for step in ("decode 1", "prefill"):
            unusual = partial(_attention, chunks=steps[step], heads=heads)
            yield KernelCase(f"attention {step}, {label}", unusual, speed="wgmma" if step == "prefill" else "streaming")
            yield KernelCase(f"attention {step}, {label}, FlashInfer", unusual, flashinfer=True)

    for step in ("decode 1", "prefill"):
        sunk = partial(_attention, chunks=steps[step], heads=replace(s.heads, window=s.context_len // 2), sunk=True)
        yield KernelCase(f"attention {step}, with sinks", sunk)
        yield KernelCase(f"latent attention {step}", partial(_latent, chunks=steps[step], s=s), speed="streaming")
        yield KernelCase(
            f"latent attention {step}, with an indexer", partial(_latent, chunks=steps[step], s=s, indexed=True)
        )
    delta = RecurrentLayerShape(s.heads.queries, s.heads.kv, s.heads.size, s.heads.size, taps=4, delta=True, together=1)
    mamba = replace(delta, delta=False, together=s.heads.group, gate_first=True, step_limits=(0.1, 2.0), taps=3)
    for label, rule in (("delta rule", delta), ("Mamba-2", mamba)):
        for step, chunks in (
            ("decode", [(1, 9)] * s.num_decode_seqs),
            ("prefill", [(s.num_prefill_tokens // 4,) * 2, (1, 1), (2, 17)]),
        ):
            yield KernelCase(f"{label} {step}", partial(_recurrence, chunks=chunks, rule=rule))
    yield KernelCase("gates, caps and add_normed", partial(_elementwise, rows=s.num_decode_seqs, width=s.hidden_size))

    whole = [(s.num_prefill_tokens // 4, s.num_prefill_tokens // 4), (1, 1), (33, 33)]
    yield KernelCase("attention, encoder", partial(_attention, chunks=whole, heads=Heads(12, 12, 32, causal=False)))
    yield KernelCase("layer_norm, gelu and pool", partial(_encoding, chunks=whole, width=s.hidden_size))

    grouped = Routing(6, sigmoid=True, groups=4, top_groups=2, normalize=False, scale=2.5)
    by_best = Routing(4, groups=4, top_groups=2, best_alone=True)
    for label, routing in (("softmax", Routing(8)), ("sigmoid, grouped", grouped), ("softmax, grouped", by_best)):
        yield KernelCase(
            f"route {label}", partial(_route, rows=s.num_decode_seqs, experts=s.num_experts, routing=routing)
        )
    yield KernelCase("place", partial(_place, rows=s.num_decode_seqs, experts=s.num_experts))
    for rows in (1, s.num_decode_seqs, s.num_prefill_tokens // 8, s.num_prefill_tokens):
        speed = "wgmma" if rows > s.num_decode_seqs else "streaming"
        yield KernelCase(f"experts {rows} rows", partial(moe_workload, rows=rows, s=s), speed=speed)
    yield KernelCase("experts with biases", partial(moe_workload, rows=s.num_decode_seqs, s=s, biased=True))
    for rows in (s.num_decode_seqs, s.num_prefill_tokens):
        yield KernelCase(f"adapters {rows} rows", partial(_adapters, rows=rows, s=s))
    yield KernelCase("adapters, gated", partial(_adapted_gate, rows=s.num_decode_seqs, s=s))
    yield KernelCase("adapters, embedding", partial(_adapted_embedding, rows=s.num_decode_seqs, s=s))
    yield KernelCase("adapters, experts", partial(moe_workload, rows=s.num_decode_seqs, s=s, adapted=True))
    yield from _quantized_cases(s, steps)
    yield from long_context_cases(s)
    yield from collective_cases(s)
    yield KernelCase("fetch", partial(_fetch, size=3 * s.hidden_size * s.moe_intermediate_size))

    for label, settings in {"greedy": (0, 0, 1, 0), "plain": (1, 0, 1, 0), "filtered": (0.7, 20, 0.8, 0.01)}.items():
        yield KernelCase(
            f"sample {label}",
            partial(_sample, rows=s.num_decode_seqs, vocab=s.vocab_size, settings=settings),
            speed="streaming",
        )
    yield KernelCase("score", partial(_score, rows=s.num_decode_seqs, vocab=s.vocab_size))


def _quantized_cases(s: CaseSizes, steps: dict[str, list[tuple[int, int]]]) -> Iterator[KernelCase]:
    s = replace(
        s,
        hidden_size=s.hidden_size + -s.hidden_size % 64,
        moe_intermediate_size=s.moe_intermediate_size + -s.moe_intermediate_size % 16,
    )
    usual = [QuantFormat.default_for(kind, s.hidden_size) for kind in QUANT_KINDS]
    for nth, coding in enumerate([*usual, QuantFormat("int4", 64), QuantFormat("fp4", 16, narrow=True)]):
        for op, rows in (("gated_linear", 1), ("linear_add", s.num_prefill_tokens))[: 2 - nth // len(usual)]:
            product = partial(
                _product,
                op=op,
                rows=rows,
                outputs=2 * s.intermediate_size,
                inputs=s.hidden_size,
                bias=True,
                coding=coding,
            )
            yield KernelCase(f"{op} {rows} rows, {coding.kind} in groups of {coding.group}", product)
    kind: QuantKind
    for kind in ("int4", "fp8"):
        yield KernelCase(
            f"experts, {kind}", partial(moe_workload, rows=s.num_decode_seqs, s=s, biased=kind == "int4", kind=kind)
        )
    for kind, step in (("int8", "decode 1"), ("fp8", "prefill")):
        heads = replace(s.heads, coded=kind)
        yield KernelCase(f"attention {step}, {kind} cache", partial(_coded_attention, chunks=steps[step], heads=heads))


def _feed(ops: Backend, rows: int) -> CaseWorkload:
    tokens, sampled = (ops.upload(np.arange(first, first + rows, dtype=np.int32)) for first in (-rows // 2, -1))
    return CaseWorkload(lambda: ops.feed(tokens, sampled), 3 * tokens.nbytes)


def _norm(ops: Backend, rows: int, width: int) -> CaseWorkload:
    x, weight = random_normal(ops, rows, width), random_normal(ops, width)
    moved = x.numel() * (4 + ops.dtype.itemsize)
    return CaseWorkload(
        lambda: ops.rms_norm(x, weight, 1e-5), moved, 0, lambda: functional.rms_norm(x, [width], weight, 1e-5)
    )


def _product(
    ops: Backend,
    op: str,
    rows: int,
    outputs: int,
    inputs: int,
    bias: bool,
    coding: QuantFormat | None = None,
    in_graph: bool = False,
) -> CaseWorkload:
    ops.in_graph = in_graph  # only there does a deterministic backend use cuBLAS
    x, weight = (
        random_normal(ops, rows, inputs, dtype=ops.dtype),
        (random_normal(ops, outputs, inputs) / inputs**0.5).to(ops.dtype),
    )
    new_matrix = partial(ops.new_coded_matrix, coding=coding) if coding else ops.new_matrix
    matrix = new_matrix(outputs, inputs, bias=bias, gated=op == "gated_linear")
    if coding and coding.kind == "int4" and not coding.narrow:
        order = ops.upload(np.random.default_rng(0).permutation(inputs).astype(np.int32))
        matrix = replace(matrix, order=order, gains=random_normal(ops, inputs))
    ops.fill(matrix, weight, random_normal(ops, outputs))
    hidden = random_normal(ops, rows, outputs)

    def run() -> Tensor:
        if op != "linear_add":
            return (ops.gated_linear if matrix.gated else ops.linear)(x, matrix)
        ops.linear_add(x, matrix, hidden)
        return hidden

    return CaseWorkload(
        run, matrix.data.nbytes + x.nbytes, 2 * rows * outputs * inputs, lambda: functional.linear(x, weight)
    )


def _rope(ops: Backend, rows: int, heads: Heads, normed: bool) -> CaseWorkload:
    host, batch = new_batch(ops, [(rows, rows + 3)])
    qkv, angles = (
        random_normal(ops, rows, (heads.queries + 2 * heads.kv) * heads.size),
        random_normal(ops, rows + 3, heads.size // 2),
    )
    rotations, cache = torch.cat([angles.cos(), angles.sin()], 1), ops.new_cache(len(host.pages), heads).zero_()
    norms = HeadNorms(random_normal(ops, heads.size), random_normal(ops, heads.size), 1e-5) if normed else None
    moved = qkv.numel() * (4 + ops.dtype.itemsize)
    return CaseWorkload(lambda: (ops.rope_store(qkv, rotations, norms, heads, cache, batch), cache), moved)


def _attention(
    ops: Backend, chunks: list[tuple[int, int]], heads: Heads, sunk: bool = False, common_keys: int = 0
) -> CaseWorkload:
    host, batch = new_batch(ops, chunks, common_keys // ops.page_size)
    cache = ops.new_cache(len(host.pages), heads)
    cache.copy_(random_normal(ops, *cache.shape))
    queries = 3 * random_normal(
        ops, len(host.positions), heads.queries * heads.size, dtype=ops.dtype
    )  # so that few keys matter
    ops.prepare(host, batch, None)
    attend = (
        partial(ops.attention_with_sinks, sinks=8 + 3 * random_normal(ops, heads.queries)) if sunk else ops.attention
    )

    # torch has no paged attention. It gets the first chunk's shape, once for each chunk of that height.
    (rows, length), window = chunks[0], heads.window or math.inf
    count = sum(height == rows for height, _ in chunks)
    q = random_normal(ops, count, heads.queries, rows, heads.size, dtype=ops.dtype)
    k, v = (random_normal(ops, count, heads.kv, length, heads.size, dtype=ops.dtype) for _ in "kv")
    return CaseWorkload(
        lambda: attend(queries, heads, cache, batch),
        bytes_moved=int(sum(min(n, window + height) for height, n in chunks))
        * 2
        * heads.kv
        * heads.size
        * cache.itemsize,
        flops=int(sum(min(p + 1, window) for p in host.positions)) * 4 * heads.queries * heads.size,
        torch_baseline=lambda: functional.scaled_dot_product_attention(q, k, v, is_causal=rows > 1, enable_gqa=True),
    )


def _coded_attention(ops: Backend, chunks: list[tuple[int, int]], heads: Heads) -> CaseWorkload:
    """The keys are not turned, so that every backend rounds the same numbers."""
    (host, batch), (whole_host, whole) = (
        new_batch(ops, chunks),
        new_batch(ops, [(length, length) for _, length in chunks]),
    )
    cache, turn = (
        ops.new_cache(len(host.pages), heads).zero_(),
        functional.pad(random_normal(ops, 1, heads.size // 2) * 0 + 1, (0, heads.size // 2)),
    )
    qkv = random_normal(ops, len(whole_host.positions), (heads.queries + 2 * heads.kv) * heads.size)
    ops.rope_store(qkv, turn, None, heads, cache, replace(whole, positions=0 * whole.positions))
    queries = 3 * random_normal(ops, len(host.positions), heads.queries * heads.size, dtype=ops.dtype)
    ops.prepare(host, batch, None)

    def run() -> tuple[Tensor, ...]:
        return ops.attention(queries, heads, cache, batch), dequantize_kv_pages(
            heads.coded or "", cache[:2], ops.page_size
        )

    return CaseWorkload(run, cache.nbytes, sum(p + 1 for p in host.positions) * 4 * heads.queries * heads.size)


def _latent(ops: Backend, chunks: list[tuple[int, int]], s: CaseSizes, indexed: bool = False) -> CaseWorkload:
    """In DeepSeek's proportions."""
    (host, batch), count, size = new_batch(ops, chunks), s.heads.queries, s.heads.size
    rows, latent, turning = len(host.positions), 4 * size, size // 2
    heads = Heads(count, 1, latent + turning, latent=latent)
    cache = ops.new_cache(len(host.pages), heads)
    cache.copy_(random_normal(ops, *cache.shape))
    q, kv = 2 * random_normal(ops, rows, count * (size + turning)), random_normal(ops, rows, heads.size)
    angles, norm = (
        random_normal(ops, max(host.positions) + 1, turning // 2),
        LatentNorm(random_normal(ops, latent).tanh(), 1e-5),
    )
    rotations, absorb = torch.cat([angles.cos(), angles.sin()], 1), ops.new_matrix(count * latent, size)
    ops.fill(absorb, random_normal(ops, count * latent, size) / size**0.5)
    # The indexer's numbers are small and whole, its rotations too, so that no rounding can change its choice.
    keys = ops.new_cache(len(host.pages), Heads(count, 1, size, latent=size))
    keys.copy_(random_normal(ops, *keys.shape).round())
    index = [random_normal(ops, rows, width).round() for width in (count * size, size, count)]
    index.append(rotations.round().sign())
    ops.prepare(host, batch, None)

    def run() -> tuple[Tensor, ...]:
        plain, turned = (x.to(ops.dtype) for x in ops.latent_store(q, kv, rotations, norm, heads, cache, batch))
        queries = ops.linear_by_head(plain, absorb).to(ops.dtype)
        if indexed:
            chosen = ops.choose_keys(index[0], index[1], index[2], index[3], s.context_len // 2, keys, batch)
            return keys, chosen, ops.chosen_attention(queries, turned, chosen, heads, cache, batch)
        return cache, queries, ops.latent_attention(queries, turned, heads, cache, batch)

    flops = sum(p + 1 for p in host.positions) * 2 * count * (heads.size + latent)
    return CaseWorkload(run, cache.nbytes + absorb.data.nbytes, flops)


def _recurrence(ops: Backend, chunks: list[tuple[int, int]], rule: RecurrentLayerShape) -> CaseWorkload:
    """Each sequence leaves its last state where it found its first. A long one leaves another after its first row."""
    host = empty_batch()
    for page, (rows, length) in enumerate(chunks):
        host.positions.extend(range(length - rows, length))
        host.slots.extend([*[len(chunks) + page, *[-1] * rows][: rows - 1], page])
        host.query_starts.append(len(host.positions))
        host.page_starts.append(page + 1)
        host.pages.append(page)
    batch, states = host.map(lambda values: ops.upload(np.asarray(values))), ops.new_states(2 * len(chunks), rule)
    states.copy_(random_normal(ops, *states.shape))
    shapes = rule.weight_shapes
    own, product = (
        RecurrentWeights(*(random_normal(ops, *n) / 2 for n in shapes)),
        random_normal(ops, len(host.slots), rule.input_size),
    )
    own.rates.abs_()

    def run() -> tuple[Tensor, ...]:
        return ops.normalize_heads(*ops.recur(product, own, rule, states, batch), rule), states

    return CaseWorkload(
        run, states.nbytes + product.nbytes, len(product) * rule.intermediate_size * rule.key * (5 + 2 * rule.delta)
    )


def _elementwise(ops: Backend, rows: int, width: int) -> CaseWorkload:
    x, hidden, weight = 2 * random_normal(ops, rows, width), random_normal(ops, rows, width), random_normal(ops, width)
    logits = random_normal(ops, rows, 1)

    def run() -> tuple[Tensor, ...]:
        ops.add_normed(hidden, x, weight, 1e-5)
        ops.scale_by_sigmoid(scaled := x.clone(), logits)
        ops.soft_cap(capped := x.clone(), 1.5)
        ops.sigmoid_gate(gated := ops.squared_relu(x), x)
        return ops.gate(x, SAMPLE_ACTIVATION), hidden, scaled, capped, gated

    return CaseWorkload(run, 8 * x.nbytes)


def _encoding(ops: Backend, chunks: list[tuple[int, int]], width: int) -> CaseWorkload:
    host, batch = new_batch(ops, chunks)
    x, weight, bias = (
        random_normal(ops, len(host.positions), width) + 1,
        random_normal(ops, width),
        random_normal(ops, width),
    )
    rounded = (x / len(x)).to(ops.dtype)

    def run() -> tuple[Tensor, ...]:
        return ops.layer_norm(hidden := x.clone(), weight, bias, 1e-5), hidden, ops.gelu(x), ops.pool(rounded, batch)

    return CaseWorkload(run, 6 * x.nbytes)


def _route(ops: Backend, rows: int, experts: int, routing: Routing) -> CaseWorkload:
    logits = (4 * random_normal(ops, rows, experts)).round() / 2  # with ties
    bias = random_normal(ops, experts) / 4 if routing.sigmoid else None
    return CaseWorkload(lambda: ops.route(logits, bias, routing), logits.nbytes)


def _place(ops: Backend, rows: int, experts: int) -> CaseWorkload:
    ids, real = seeded_expert_ids(ops, rows, experts), ops.upload(np.array([rows - 1], np.int32))
    copies = ops.upload(np.array([[1 + e % 2, 2 * e, 2 * e + 1] for e in range(experts)], np.int32))
    counts = ops.upload(np.arange(experts) // 2)

    def run() -> tuple[Tensor, ...]:
        slots = ops.place(ids, real, copies, counts, (1, 2))
        return slots // 2, slots.flatten().sort().values, counts  # which row gets which copy is left open

    return CaseWorkload(run, 2 * ids.nbytes)


def _adapters(ops: Backend, rows: int, s: CaseSizes) -> CaseWorkload:
    widths = (*(count * s.heads.size for count in (s.heads.queries, s.heads.kv, s.heads.kv)), s.heads.queries)
    x, out = random_normal(ops, rows, s.hidden_size, dtype=ops.dtype), random_normal(ops, rows, sum(widths))
    updates = seeded_lora_batch(ops, rows, s.hidden_size, widths)

    def run() -> Tensor:
        ops.add_updates(out, x, updates)
        return out

    return CaseWorkload(run, x.nbytes + 2 * out.nbytes)


def _adapted_gate(ops: Backend, rows: int, s: CaseSizes) -> CaseWorkload:
    x = random_normal(ops, rows, s.hidden_size, dtype=ops.dtype)
    matrix = ops.new_matrix(2 * s.intermediate_size, s.hidden_size, gated=True)
    ops.fill(matrix, random_normal(ops, 2 * s.intermediate_size, s.hidden_size) / s.hidden_size**0.5)
    updates = seeded_lora_batch(ops, rows, s.hidden_size, (s.intermediate_size, s.intermediate_size))
    return CaseWorkload(
        lambda: ops.adapted_gated_linear(x, matrix, updates),
        matrix.data.nbytes,
        4 * rows * s.intermediate_size * s.hidden_size,
    )


def _adapted_embedding(ops: Backend, rows: int, s: CaseSizes) -> CaseWorkload:
    """Some tokens are another rank's."""
    tokens, hidden = (
        ops.upload(np.linspace(s.vocab_size, 0, rows, dtype=np.int32)),
        random_normal(ops, rows, s.hidden_size),
    )
    updates = seeded_lora_batch(ops, rows, s.vocab_size // 2, (s.hidden_size,))

    def run() -> Tensor:
        hidden.zero_()
        ops.add_token_updates(hidden, tokens, s.vocab_size // 5, updates)
        return hidden * math.sqrt(s.vocab_size)

    return CaseWorkload(run, 2 * hidden.nbytes)


def _fetch(ops: Backend, size: int) -> CaseWorkload:
    out, chosen = random_normal(ops, 3, size, dtype=ops.dtype), ops.upload(np.array([2, -1, 0], np.int32))
    source = ops.host_like(out, 4)
    if not out.is_meta:  # which has no values to copy
        source.copy_(random_normal(ops, 4, size))

    def run() -> Tensor:
        ops.aside(lambda: ops.fetch(source, chosen, out))()
        return out

    return CaseWorkload(run, 2 * out[0].nbytes)


def _sample(ops: Backend, rows: int, vocab: int, settings: tuple[float, ...]) -> CaseWorkload:
    logits, each = 3 * random_normal(ops, rows, vocab), ops.upload(np.array([settings] * rows, np.float32))
    keys = ops.upload(np.random.default_rng(0).integers(-(2**63), 2**63 - 1, rows))
    own = (lambda: torch.multinomial(logits.softmax(1), 1)) if settings[0] else (lambda: logits.argmax(1))
    return CaseWorkload(lambda: ops.sample(logits, each, keys), logits.nbytes, 0, own)


def _score(ops: Backend, rows: int, vocab: int) -> CaseWorkload:
    logits, tokens = (
        (6 * random_normal(ops, rows, vocab)).round() / 2,
        ops.upload(np.arange(rows, dtype=np.int32)),
    )  # with ties
    return CaseWorkload(
        lambda: ops.compute_logprobs(logits, tokens, 5), logits.nbytes, 0, lambda: logits.log_softmax(1).topk(5)
    )
