"""The calls that are checked. Each builds the same seeded inputs on whatever backend it is given."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shoal.kernels.backend import Backend, Coefficients, HeadNorms, LatentNorm
from shoal.kernels.batch import empty_batch
from shoal.kernels.check.collective_cases import collective_cases
from shoal.kernels.check.experts_cases import GATE, experts_work, seeded_choices, seeded_updates
from shoal.kernels.check.long_cases import long_cases
from shoal.kernels.check.work import Case, Sizes, Speed, Work, new_batch, normal
from shoal.kernels.coding import KINDS, Coding, Kind
from shoal.kernels.reference.coding import decode_pages
from shoal.kernels.shapes import Heads, Recurrence, Routing


def cases(s: Sizes) -> Iterator[Case]:
    yield Case("feed", partial(_feed, rows=s.batch))
    for rows in (1, s.prompt):
        yield Case(f"rms_norm {rows} rows", partial(_norm, rows=rows, width=s.width), speed="streaming")
    for rows, normed in ((1, False), (s.prompt, True)):
        yield Case(
            f"rope_store {rows} rows", partial(_rope, rows=rows, heads=s.heads, normed=normed), speed="streaming"
        )

    qkv = (s.heads.queries + 2 * s.heads.kv) * s.heads.size
    shapes = {"linear": (qkv, s.width), "gated_linear": (2 * s.mlp, s.width), "linear_add": (s.width, s.mlp)}
    for op, (outputs, inputs) in shapes.items():
        product = partial(_product, op=op, outputs=outputs, inputs=inputs, bias=op == "linear")
        for rows in (1, 32, 64, s.prompt):
            # With few outputs, a few rows take tiles that are too narrow for wgmma.
            speed: Speed = "streaming" if op == "linear_add" and rows == 1 else "wgmma"
            yield Case(f"{op} {rows} rows", partial(product, rows=rows), speed=speed)
        yield Case(f"{op} {s.prompt} rows, in a graph", partial(product, rows=s.prompt, in_graph=True))
        yield Case(f"{op} {s.prompt} rows, not deterministic", partial(product, rows=s.prompt), invariant=False)
    logits = partial(_product, op="linear", rows=1, outputs=s.vocab, inputs=s.width, bias=False)
    yield Case("linear, logits", logits, speed="wgmma")

    steps = {
        "decode 1": [(1, s.context)],
        f"decode {s.batch}": [(1, s.context - 7 * i % s.context) for i in range(s.batch)],
        "prefill": [(s.prompt, s.prompt), (1, 17), (33, s.context)],
    }
    for step, chunks in steps.items():
        plain = partial(_attention, chunks=chunks, heads=s.heads)
        yield Case(f"attention {step}", plain, speed="streaming" if step == f"decode {s.batch}" else "wgmma")
        yield Case(f"attention {step}, FlashInfer", plain, flashinfer=True)
    samples = [(1, s.context - i % 7) for i in range(24)]
    shared = partial(_attention, chunks=samples, heads=s.heads, common_keys=s.context - 7)
    yield Case("attention decode 24, with a shared prefix", shared, speed="wgmma")
    # The other ends of what is served: the widest head with every option, and a narrow one with an odd group.
    widest = replace(s.heads, size=256, window=s.context // 3, soft_cap=5.0)
    for label, heads in (("wide, windowed, capped", widest), ("narrow", Heads(9, 3, 64))):
        for step in ("decode 1", "prefill"):
            unusual = partial(_attention, chunks=steps[step], heads=heads)
            yield Case(f"attention {step}, {label}", unusual, speed="wgmma" if step == "prefill" else "streaming")
            yield Case(f"attention {step}, {label}, FlashInfer", unusual, flashinfer=True)

    for step in ("decode 1", "prefill"):
        sunk = partial(_attention, chunks=steps[step], heads=replace(s.heads, window=s.context // 2), sunk=True)
        yield Case(f"attention {step}, with sinks", sunk)
        yield Case(f"latent attention {step}", partial(_latent, chunks=steps[step], s=s), speed="streaming")
        yield Case(f"latent attention {step}, with an indexer", partial(_latent, chunks=steps[step], s=s, indexed=True))
    delta = Recurrence(s.heads.queries, s.heads.kv, s.heads.size, s.heads.size, taps=4, delta=True, together=1)
    mamba = replace(delta, delta=False, together=s.heads.group, gate_first=True, step_limits=(0.1, 2.0), taps=3)
    for label, rule in (("delta rule", delta), ("Mamba-2", mamba)):
        for step, chunks in (("decode", [(1, 9)] * s.batch), ("prefill", [(s.prompt // 4,) * 2, (1, 1), (2, 17)])):
            yield Case(f"{label} {step}", partial(_recurrence, chunks=chunks, rule=rule))
    yield Case("gates, caps and add_normed", partial(_elementwise, rows=s.batch, width=s.width))

    whole = [(s.prompt // 4, s.prompt // 4), (1, 1), (33, 33)]
    yield Case("attention, encoder", partial(_attention, chunks=whole, heads=Heads(12, 12, 32, causal=False)))
    yield Case("layer_norm, gelu and pool", partial(_encoding, chunks=whole, width=s.width))

    grouped = Routing(6, sigmoid=True, groups=4, top_groups=2, normalize=False, scale=2.5)
    by_best = Routing(4, groups=4, top_groups=2, best_alone=True)
    for label, routing in (("softmax", Routing(8)), ("sigmoid, grouped", grouped), ("softmax, grouped", by_best)):
        yield Case(f"route {label}", partial(_route, rows=s.batch, experts=s.experts, routing=routing))
    yield Case("place", partial(_place, rows=s.batch, experts=s.experts))
    for rows in (1, s.batch, s.prompt // 8, s.prompt):
        speed = "wgmma" if rows > s.batch else "streaming"
        yield Case(f"experts {rows} rows", partial(experts_work, rows=rows, s=s), speed=speed)
    yield Case("experts with biases", partial(experts_work, rows=s.batch, s=s, biased=True))
    for rows in (s.batch, s.prompt):
        yield Case(f"adapters {rows} rows", partial(_adapters, rows=rows, s=s))
    yield Case("adapters, gated", partial(_adapted_gate, rows=s.batch, s=s))
    yield Case("adapters, embedding", partial(_adapted_embedding, rows=s.batch, s=s))
    yield Case("adapters, experts", partial(experts_work, rows=s.batch, s=s, adapted=True))
    yield from _quantized_cases(s, steps)
    yield from long_cases(s)
    yield from collective_cases(s)
    yield Case("fetch", partial(_fetch, size=3 * s.width * s.inner))

    for label, settings in {"greedy": (0, 0, 1, 0), "plain": (1, 0, 1, 0), "filtered": (0.7, 20, 0.8, 0.01)}.items():
        yield Case(
            f"sample {label}", partial(_sample, rows=s.batch, vocab=s.vocab, settings=settings), speed="streaming"
        )
    yield Case("score", partial(_score, rows=s.batch, vocab=s.vocab))


def _quantized_cases(s: Sizes, steps: dict[str, list[tuple[int, int]]]) -> Iterator[Case]:
    s = replace(s, width=s.width + -s.width % 64, inner=s.inner + -s.inner % 16)
    usual = [Coding.usual(kind, s.width) for kind in KINDS]
    for nth, coding in enumerate([*usual, Coding("int4", 64), Coding("fp4", 16, narrow=True)]):
        for op, rows in (("gated_linear", 1), ("linear_add", s.prompt))[: 2 - nth // len(usual)]:
            product = partial(_product, op=op, rows=rows, outputs=2 * s.mlp, inputs=s.width, bias=True, coding=coding)
            yield Case(f"{op} {rows} rows, {coding.kind} in groups of {coding.group}", product)
    kind: Kind
    for kind in ("int4", "fp8"):
        yield Case(f"experts, {kind}", partial(experts_work, rows=s.batch, s=s, biased=kind == "int4", kind=kind))
    for kind, step in (("int8", "decode 1"), ("fp8", "prefill")):
        heads = replace(s.heads, coded=kind)
        yield Case(f"attention {step}, {kind} cache", partial(_coded_attention, chunks=steps[step], heads=heads))


def _feed(ops: Backend, rows: int) -> Work:
    tokens, sampled = (ops.upload(np.arange(first, first + rows, dtype=np.int32)) for first in (-rows // 2, -1))
    return Work(lambda: ops.feed(tokens, sampled), 3 * tokens.nbytes)


def _norm(ops: Backend, rows: int, width: int) -> Work:
    x, weight = normal(ops, rows, width), normal(ops, width)
    moved = x.numel() * (4 + ops.dtype.itemsize)
    return Work(lambda: ops.rms_norm(x, weight, 1e-5), moved, 0, lambda: functional.rms_norm(x, [width], weight, 1e-5))


def _product(
    ops: Backend,
    op: str,
    rows: int,
    outputs: int,
    inputs: int,
    bias: bool,
    coding: Coding | None = None,
    in_graph: bool = False,
) -> Work:
    ops.in_graph = in_graph  # only there does a deterministic backend use cuBLAS
    x, weight = normal(ops, rows, inputs, dtype=ops.dtype), (normal(ops, outputs, inputs) / inputs**0.5).to(ops.dtype)
    new_matrix = partial(ops.new_coded_matrix, coding=coding) if coding else ops.new_matrix
    matrix = new_matrix(outputs, inputs, bias=bias, gated=op == "gated_linear")
    if coding and coding.kind == "int4" and not coding.narrow:
        order = ops.upload(np.random.default_rng(0).permutation(inputs).astype(np.int32))
        matrix = replace(matrix, order=order, gains=normal(ops, inputs))
    ops.fill(matrix, weight, normal(ops, outputs))
    hidden = normal(ops, rows, outputs)

    def run() -> Tensor:
        if op != "linear_add":
            return (ops.gated_linear if matrix.gated else ops.linear)(x, matrix)
        ops.linear_add(x, matrix, hidden)
        return hidden

    return Work(run, matrix.data.nbytes + x.nbytes, 2 * rows * outputs * inputs, lambda: functional.linear(x, weight))


def _rope(ops: Backend, rows: int, heads: Heads, normed: bool) -> Work:
    host, batch = new_batch(ops, [(rows, rows + 3)])
    qkv, angles = (
        normal(ops, rows, (heads.queries + 2 * heads.kv) * heads.size),
        normal(ops, rows + 3, heads.size // 2),
    )
    rotations, cache = torch.cat([angles.cos(), angles.sin()], 1), ops.new_cache(len(host.pages), heads).zero_()
    norms = HeadNorms(normal(ops, heads.size), normal(ops, heads.size), 1e-5) if normed else None
    moved = qkv.numel() * (4 + ops.dtype.itemsize)
    return Work(lambda: (ops.rope_store(qkv, rotations, norms, heads, cache, batch), cache), moved)


def _attention(
    ops: Backend, chunks: list[tuple[int, int]], heads: Heads, sunk: bool = False, common_keys: int = 0
) -> Work:
    host, batch = new_batch(ops, chunks, common_keys // ops.page_size)
    cache = ops.new_cache(len(host.pages), heads)
    cache.copy_(normal(ops, *cache.shape))
    queries = 3 * normal(
        ops, len(host.positions), heads.queries * heads.size, dtype=ops.dtype
    )  # so that few keys matter
    ops.prepare(host, batch, None)
    attend = partial(ops.attention_with_sinks, sinks=8 + 3 * normal(ops, heads.queries)) if sunk else ops.attention

    # torch has no paged attention. It gets the first chunk's shape, once for each chunk of that height.
    (rows, length), window = chunks[0], heads.window or math.inf
    count = sum(height == rows for height, _ in chunks)
    q = normal(ops, count, heads.queries, rows, heads.size, dtype=ops.dtype)
    k, v = (normal(ops, count, heads.kv, length, heads.size, dtype=ops.dtype) for _ in "kv")
    return Work(
        lambda: attend(queries, heads, cache, batch),
        bytes=int(sum(min(n, window + height) for height, n in chunks)) * 2 * heads.kv * heads.size * cache.itemsize,
        flops=int(sum(min(p + 1, window) for p in host.positions)) * 4 * heads.queries * heads.size,
        torch_own=lambda: functional.scaled_dot_product_attention(q, k, v, is_causal=rows > 1, enable_gqa=True),
    )


def _coded_attention(ops: Backend, chunks: list[tuple[int, int]], heads: Heads) -> Work:
    """The keys are not turned, so that every backend rounds the same numbers."""
    (host, batch), (whole_host, whole) = (
        new_batch(ops, chunks),
        new_batch(ops, [(length, length) for _, length in chunks]),
    )
    cache, turn = (
        ops.new_cache(len(host.pages), heads).zero_(),
        functional.pad(normal(ops, 1, heads.size // 2) * 0 + 1, (0, heads.size // 2)),
    )
    qkv = normal(ops, len(whole_host.positions), (heads.queries + 2 * heads.kv) * heads.size)
    ops.rope_store(qkv, turn, None, heads, cache, replace(whole, positions=0 * whole.positions))
    queries = 3 * normal(ops, len(host.positions), heads.queries * heads.size, dtype=ops.dtype)
    ops.prepare(host, batch, None)

    def run() -> tuple[Tensor, ...]:
        return ops.attention(queries, heads, cache, batch), decode_pages(heads.coded or "", cache[:2], ops.page_size)

    return Work(run, cache.nbytes, sum(p + 1 for p in host.positions) * 4 * heads.queries * heads.size)


def _latent(ops: Backend, chunks: list[tuple[int, int]], s: Sizes, indexed: bool = False) -> Work:
    """In DeepSeek's proportions."""
    (host, batch), count, size = new_batch(ops, chunks), s.heads.queries, s.heads.size
    rows, latent, turning = len(host.positions), 4 * size, size // 2
    heads = Heads(count, 1, latent + turning, latent=latent)
    cache = ops.new_cache(len(host.pages), heads)
    cache.copy_(normal(ops, *cache.shape))
    q, kv = 2 * normal(ops, rows, count * (size + turning)), normal(ops, rows, heads.size)
    angles, norm = normal(ops, max(host.positions) + 1, turning // 2), LatentNorm(normal(ops, latent).tanh(), 1e-5)
    rotations, absorb = torch.cat([angles.cos(), angles.sin()], 1), ops.new_matrix(count * latent, size)
    ops.fill(absorb, normal(ops, count * latent, size) / size**0.5)
    # The indexer's numbers are small and whole, its rotations too, so that no rounding can change its choice.
    keys = ops.new_cache(len(host.pages), Heads(count, 1, size, latent=size))
    keys.copy_(normal(ops, *keys.shape).round())
    index = [normal(ops, rows, width).round() for width in (count * size, size, count)]
    index.append(rotations.round().sign())
    ops.prepare(host, batch, None)

    def run() -> tuple[Tensor, ...]:
        plain, turned = (x.to(ops.dtype) for x in ops.latent_store(q, kv, rotations, norm, heads, cache, batch))
        queries = ops.linear_by_head(plain, absorb).to(ops.dtype)
        if indexed:
            chosen = ops.choose_keys(index[0], index[1], index[2], index[3], s.context // 2, keys, batch)
            return keys, chosen, ops.chosen_attention(queries, turned, chosen, heads, cache, batch)
        return cache, queries, ops.latent_attention(queries, turned, heads, cache, batch)

    flops = sum(p + 1 for p in host.positions) * 2 * count * (heads.size + latent)
    return Work(run, cache.nbytes + absorb.data.nbytes, flops)


def _recurrence(ops: Backend, chunks: list[tuple[int, int]], rule: Recurrence) -> Work:
    """Each sequence leaves its last state where it found its first. A long one leaves another after its first row."""
    host = empty_batch()
    for page, (rows, length) in enumerate(chunks):
        host.positions.extend(range(length - rows, length))
        host.slots.extend([*[len(chunks) + page, *[-1] * rows][: rows - 1], page])
        host.query_starts.append(len(host.positions))
        host.page_starts.append(page + 1)
        host.pages.append(page)
    batch, states = host.map(lambda values: ops.upload(np.asarray(values))), ops.new_states(2 * len(chunks), rule)
    states.copy_(normal(ops, *states.shape))
    shapes = rule.coefficient_shapes
    own, product = Coefficients(*(normal(ops, *n) / 2 for n in shapes)), normal(ops, len(host.slots), rule.columns)
    own.rates.abs_()

    def run() -> tuple[Tensor, ...]:
        return ops.normalize_heads(*ops.recur(product, own, rule, states, batch), rule), states

    return Work(run, states.nbytes + product.nbytes, len(product) * rule.inner * rule.key * (5 + 2 * rule.delta))


def _elementwise(ops: Backend, rows: int, width: int) -> Work:
    x, hidden, weight = 2 * normal(ops, rows, width), normal(ops, rows, width), normal(ops, width)
    logits = normal(ops, rows, 1)

    def run() -> tuple[Tensor, ...]:
        ops.add_normed(hidden, x, weight, 1e-5)
        ops.scale_by_sigmoid(scaled := x.clone(), logits)
        ops.soft_cap(capped := x.clone(), 1.5)
        ops.sigmoid_gate(gated := ops.squared_relu(x), x)
        return ops.gate(x, GATE), hidden, scaled, capped, gated

    return Work(run, 8 * x.nbytes)


def _encoding(ops: Backend, chunks: list[tuple[int, int]], width: int) -> Work:
    host, batch = new_batch(ops, chunks)
    x, weight, bias = normal(ops, len(host.positions), width) + 1, normal(ops, width), normal(ops, width)
    rounded = (x / len(x)).to(ops.dtype)

    def run() -> tuple[Tensor, ...]:
        return ops.layer_norm(hidden := x.clone(), weight, bias, 1e-5), hidden, ops.gelu(x), ops.pool(rounded, batch)

    return Work(run, 6 * x.nbytes)


def _route(ops: Backend, rows: int, experts: int, routing: Routing) -> Work:
    logits = (4 * normal(ops, rows, experts)).round() / 2  # with ties
    bias = normal(ops, experts) / 4 if routing.sigmoid else None
    return Work(lambda: ops.route(logits, bias, routing), logits.nbytes)


def _place(ops: Backend, rows: int, experts: int) -> Work:
    ids, real = seeded_choices(ops, rows, experts), ops.upload(np.array([rows - 1], np.int32))
    copies = ops.upload(np.array([[1 + e % 2, 2 * e, 2 * e + 1] for e in range(experts)], np.int32))
    counts = ops.upload(np.arange(experts) // 2)

    def run() -> tuple[Tensor, ...]:
        slots = ops.place(ids, real, copies, counts, (1, 2))
        return slots // 2, slots.flatten().sort().values, counts  # which row gets which copy is left open

    return Work(run, 2 * ids.nbytes)


def _adapters(ops: Backend, rows: int, s: Sizes) -> Work:
    widths = (*(count * s.heads.size for count in (s.heads.queries, s.heads.kv, s.heads.kv)), s.heads.queries)
    x, out = normal(ops, rows, s.width, dtype=ops.dtype), normal(ops, rows, sum(widths))
    updates = seeded_updates(ops, rows, s.width, widths)

    def run() -> Tensor:
        ops.add_updates(out, x, updates)
        return out

    return Work(run, x.nbytes + 2 * out.nbytes)


def _adapted_gate(ops: Backend, rows: int, s: Sizes) -> Work:
    x = normal(ops, rows, s.width, dtype=ops.dtype)
    matrix = ops.new_matrix(2 * s.mlp, s.width, gated=True)
    ops.fill(matrix, normal(ops, 2 * s.mlp, s.width) / s.width**0.5)
    updates = seeded_updates(ops, rows, s.width, (s.mlp, s.mlp))
    return Work(lambda: ops.adapted_gated_linear(x, matrix, updates), matrix.data.nbytes, 4 * rows * s.mlp * s.width)


def _adapted_embedding(ops: Backend, rows: int, s: Sizes) -> Work:
    """Some tokens are another rank's."""
    tokens, hidden = ops.upload(np.linspace(s.vocab, 0, rows, dtype=np.int32)), normal(ops, rows, s.width)
    updates = seeded_updates(ops, rows, s.vocab // 2, (s.width,))

    def run() -> Tensor:
        hidden.zero_()
        ops.add_token_updates(hidden, tokens, s.vocab // 5, updates)
        return hidden * math.sqrt(s.vocab)

    return Work(run, 2 * hidden.nbytes)


def _fetch(ops: Backend, size: int) -> Work:
    out, chosen = normal(ops, 3, size, dtype=ops.dtype), ops.upload(np.array([2, -1, 0], np.int32))
    source = ops.host_like(out, 4)
    if not out.is_meta:  # which has no values to copy
        source.copy_(normal(ops, 4, size))

    def run() -> Tensor:
        ops.aside(lambda: ops.fetch(source, chosen, out))()
        return out

    return Work(run, 2 * out[0].nbytes)


def _sample(ops: Backend, rows: int, vocab: int, settings: tuple[float, ...]) -> Work:
    logits, each = 3 * normal(ops, rows, vocab), ops.upload(np.array([settings] * rows, np.float32))
    keys = ops.upload(np.random.default_rng(0).integers(-(2**63), 2**63 - 1, rows))
    own = (lambda: torch.multinomial(logits.softmax(1), 1)) if settings[0] else (lambda: logits.argmax(1))
    return Work(lambda: ops.sample(logits, each, keys), logits.nbytes, 0, own)


def _score(ops: Backend, rows: int, vocab: int) -> Work:
    logits, tokens = (
        (6 * normal(ops, rows, vocab)).round() / 2,
        ops.upload(np.arange(rows, dtype=np.int32)),
    )  # with ties
    return Work(lambda: ops.score(logits, tokens, 5), logits.nbytes, 0, lambda: logits.log_softmax(1).topk(5))
