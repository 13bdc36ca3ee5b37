"""Each native operation against the reference, on every instruction set that this machine runs."""

import itertools
import os

import pytest
import torch

from shoal.configs.errors import StartupError
from shoal.kernels.batch import empty_batch
from shoal.kernels.check.case import CaseSizes
from shoal.kernels.check.cases.long_context import long_context_cases
from shoal.kernels.check.run_on_gpu import compare_with_reference
from shoal.kernels.cpu.backend import CpuBackend
from shoal.kernels.interface.attention import HeadNorms
from shoal.kernels.interface.latent_attention import LatentNorm
from shoal.kernels.interface.lora import LoraBatch
from shoal.kernels.interface.recurrent import RecurrentWeights
from shoal.kernels.interface.shapes import GatedActivation, Heads, RecurrentLayerShape, Routing
from shoal.kernels.reference.backend import ReferenceBackend


def assert_close(cpu, actual, expected):
    tolerance = 2e-5 if cpu.dtype == torch.float32 else 2e-2
    torch.testing.assert_close(actual.float(), expected, atol=tolerance, rtol=tolerance)


def filled(backend, weight, bias=None, gated=False):
    matrix = backend.new_matrix(*weight.shape, bias=bias is not None, gated=gated)
    backend.fill(matrix, weight, bias)
    return matrix


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 16, 32), (7, 576, 96), (33, 2320, 160), (300, 80, 352)])
@pytest.mark.parametrize("biased", [False, True])
def test_products(cpu, rows, inputs, outputs, biased):
    reference = ReferenceBackend(cpu.dtype)
    x = torch.randn(rows, inputs).to(cpu.activation_dtype)
    weight = torch.randn(outputs, inputs) / inputs**0.5
    bias = torch.randn(outputs) if biased else None
    on_cpu, on_reference = (filled(backend, weight, bias) for backend in (cpu, reference))
    torch.testing.assert_close(cpu.linear(x, on_cpu), reference.linear(x, on_reference), atol=2e-5, rtol=2e-5)

    hidden = torch.randn(rows, outputs)
    expected = hidden + reference.linear(x, on_reference)
    cpu.linear_add(x, on_cpu, hidden)
    assert_close(cpu, hidden, expected)

    on_cpu, on_reference = (filled(backend, weight, bias, gated=True) for backend in (cpu, reference))
    assert_close(cpu, cpu.gated_linear(x, on_cpu), reference.gated_linear(x, on_reference))


def test_a_row_of_a_product_has_the_same_bits_in_any_batch(cpu):
    x, matrix = torch.randn(140, 2320).to(cpu.activation_dtype), filled(cpu, torch.randn(75, 2320))
    whole = cpu.linear(x, matrix)
    for rows in [*range(1, 18), 129]:
        assert torch.equal(cpu.linear(x[3 : 3 + rows], matrix), whole[3 : 3 + rows])


def test_a_task_that_another_thread_takes_over_counts_once():
    """With far more threads than cores, some lose on_reference in the middle of a task."""
    x, weight = torch.randn(256, 2048), torch.randn(512, 2048)

    def summed(threads):
        backend, hidden = CpuBackend(torch.float32, threads=threads), torch.zeros(256, 512)
        matrix = filled(backend, weight)
        backend.record(lambda: [backend.linear_add(x, matrix, hidden) for _ in range(40)])()
        return hidden

    assert torch.equal(summed(1), summed(min(4 * os.cpu_count(), 256)))


@pytest.mark.parametrize("width", [4, 10, 21])
def test_a_lora_update_writes_only_to_its_part(cpu, width):
    """Another thread may be adding to the next. The padding of B is not zero here, so that a stray write shows."""
    x, a, b = (torch.randn(*shape).to(cpu.dtype) / 4 for shape in ((5, 64), (16, 64), (32, 16)))
    block = torch.cat([cpu.arrange_factor(a), cpu.arrange_factor(b)])
    table, address = torch.tensor([[0, 16, 0, 0, 0, 0, 0, 0]]), torch.tensor([block.data_ptr()])
    updates = LoraBatch(torch.zeros(5, dtype=torch.int32), table, address, [block], 64, (width, 4))
    out = torch.zeros(5, 48)
    cpu.add_updates(out, cpu.activation(x), updates)
    assert_close(cpu, out[:, :width], x.float() @ a.float().T @ b.float().T[:, :width])
    assert not out[:, width:].any()


def test_the_gate_survives_extreme_values(cpu):
    gates = torch.tensor([-1e30, -200.0, -90.0, 0.0, 90.0, 200.0, 1e4, 1.0]).repeat(2)
    matrix = filled(cpu, torch.zeros(32, 16), torch.cat([gates, torch.ones(16)]), gated=True)
    out = cpu.gated_linear(torch.zeros(1, 16, dtype=cpu.activation_dtype), matrix)
    assert_close(cpu, out[0], torch.nn.functional.silu(gates))


@pytest.mark.parametrize(
    "gate", [GatedActivation(), GatedActivation(1.6, 0.07), GatedActivation(1.7, limit=7.0, shift=1.0)], ids=str
)
def test_gates_and_caps_survive_extreme_values_and_hide_no_nan(cpu, gate):
    reference, values = ReferenceBackend(cpu.dtype), torch.tensor([-1e12, -200, -3, 0, 0.01, 8, 1e4, torch.nan])
    product = torch.cat([values.repeat_interleave(8), values.repeat(8)])[None]

    def results(backend):
        capped = product.clone()
        backend.soft_cap(capped, 30.0)
        scaled = torch.ones(8, 16)
        backend.scale_by_sigmoid(scaled, values[:, None])
        hidden = backend.zeros(scaled)
        backend.add_normed(hidden, torch.arange(128.0).view(8, 16), torch.arange(16.0), 0.1)
        return backend.gate(product, gate).float(), capped, scaled, hidden

    tolerance = 2e-5 if cpu.activation_dtype == torch.float32 else 1e-2
    torch.testing.assert_close(results(cpu), results(reference), atol=tolerance, rtol=tolerance, equal_nan=True)


def test_embed_norm_and_select(cpu):
    table, tokens = torch.randn(75, 48), torch.tensor([0, 74, 31, 32, 74], dtype=torch.int32)
    hidden = cpu.embed(tokens, filled(cpu, table))
    assert torch.equal(hidden, table.to(cpu.dtype)[tokens].float())
    weight, rows = torch.randn(48), torch.tensor([4, 0], dtype=torch.int32)
    normed = cpu.rms_norm(hidden, weight, 1e-2)
    assert_close(cpu, normed, ReferenceBackend(cpu.dtype).rms_norm(hidden, weight, 1e-2))
    assert torch.equal(cpu.select_rows(normed, rows), normed[rows])


def attend(backend, heads, cache, inputs, chunks, sinks=None):
    """`chunks` are (page table, positions); `inputs` gives each (page, position) its own projection."""
    qkv, rotations, norms = inputs
    batch = empty_batch()
    for table, positions in chunks:
        batch.positions.extend(positions)
        batch.slots.extend(table[p // 16] * 16 + p % 16 for p in positions)
        batch.pages.extend(table[: positions[-1] // 16 + 1])
        batch.query_starts.append(len(batch.positions))
        batch.page_starts.append(len(batch.pages))
    batch = batch.map(lambda values: torch.tensor(values, dtype=torch.int32))
    if heads.latent:
        q, kv = (part.contiguous() for part in qkv[batch.slots].tensor_split([-heads.size], dim=1))
        return backend.latent_attention(
            *backend.latent_store(q, kv, rotations, norms, heads, cache, batch), heads, cache, batch
        )
    queries = backend.rope_store(qkv[batch.slots], rotations, norms, heads, cache, batch)
    if sinks is not None:
        return backend.attention_with_sinks(queries, heads, cache, batch, sinks)
    return backend.attention(queries, heads, cache, batch)


def attention_inputs(heads, normed):
    angles = torch.rand(700, (heads.size - heads.latent) // 2) * 6
    norms = HeadNorms(torch.rand(heads.size) + 0.5, torch.rand(heads.size) + 0.5, 1e-5) if normed else None
    norms = LatentNorm(torch.rand(heads.latent) + 0.5, 1e-5) if heads.latent else norms
    qkv = torch.randn(100 * 16, (heads.queries + (1 if heads.latent else 2 * heads.kv)) * heads.size)
    return qkv, torch.cat([angles.cos(), angles.sin()], 1), norms


HEADS = [
    Heads(5, 1, 48, latent=32),
    Heads(9, 3, 64),
    Heads(2, 2, 16, soft_cap=1.5),
    Heads(7, 1, 80, window=5),
    Heads(4, 1, 128, window=300),
    Heads(20, 1, 256),
    Heads(3, 1, 576, latent=512),
]


@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_attention_over_scattered_pages_that_held_nan(cpu, heads):
    inputs, pages = attention_inputs(heads, normed=heads.size == 128), torch.randperm(100).tolist()
    a, b, c = pages[:40], pages[40:60], pages[60:]
    steps = [
        [(a, range(255)), (b, range(1)), (c, range(17))],
        [(b, range(1, 2)), (a, range(255, 530)), (c, range(17, 256))],
        [(a, range(530, 531)), (b, range(2, 3)), (c, range(256, 257))],
    ]
    reference = ReferenceBackend(cpu.dtype)
    on_cpu, on_reference = (backend.new_cache(100, heads).fill_(torch.nan) for backend in (cpu, reference))
    for chunks in steps:
        assert_close(
            cpu, attend(cpu, heads, on_cpu, inputs, chunks), attend(reference, heads, on_reference, inputs, chunks)
        )


def test_sinks_from_negligible_to_overwhelming(cpu):
    heads, sinks, chunks = Heads(6, 2, 16), torch.tensor([-1e4, -3, 0, 4, 9, 1e4]), [(list(range(40)), range(300))]
    inputs, backends = attention_inputs(heads, normed=False), (cpu, ReferenceBackend(cpu.dtype))
    assert_close(
        cpu, *(attend(backend, heads, backend.new_cache(40, heads), inputs, chunks, sinks) for backend in backends)
    )


@pytest.mark.parametrize("heads", HEADS[:5], ids=str)
def test_attention_has_the_same_bits_in_prefill_in_decode_and_on_a_shared_prefix(cpu, heads):
    inputs, cache = attention_inputs(heads, normed=False), cpu.new_cache(100, heads)
    tables = [[*range(33), *range(40 + 5 * i, 45 + 5 * i)] for i in range(5)]
    prefills = [attend(cpu, heads, cache, inputs, [(table, range(600))]) for table in tables]

    positions = [599, 528, 560, 543, 599]
    decodes = [(table, range(p, p + 1)) for table, p in zip(tables, positions, strict=True)]
    expected = torch.stack([rows[p] for rows, p in zip(prefills, positions, strict=True)])
    for threads in (1, 8):  # with many threads, the splits become tasks of their own
        backend = CpuBackend(cpu.dtype, cpu.isa, threads)
        assert torch.equal(attend(backend, heads, cache, inputs, decodes), expected)
        assert torch.equal(attend(backend, heads, cache, inputs, decodes[:1]), expected[:1])


def test_the_indexer_chooses_as_the_reference_does_among_many_ties(cpu):
    """Its numbers are whole, so that nothing is rounded."""
    q, k, weights, rotations = (torch.randn(70, width).round() for width in (19 * 32, 32, 19, 16))
    host = empty_batch()
    host.positions.extend(range(70))
    host.pages.extend([3, 0, 4, 1, 2])
    host.slots.extend(host.pages[p // 16] * 16 + p % 16 for p in range(70))
    host.query_starts.append(70)
    host.page_starts.append(5)
    batch = host.map(lambda values: torch.tensor(values, dtype=torch.int32))
    k[::2] = k[0]
    on_cpu, on_reference = (
        backend.choose_keys(q, k, weights, rotations, 21, backend.new_cache(5, Heads(19, 1, 32, latent=32)), batch)
        for backend in (cpu, ReferenceBackend(torch.float32))
    )
    assert torch.equal(on_cpu, on_reference)


def recur(backend, shape, product, cuts):
    """Runs one sequence in chunks that end at `cuts`. Each leaves its state in a page that held NaN."""
    torch.manual_seed(1)
    shapes = shape.weight_shapes
    weights = RecurrentWeights(*map(torch.rand, shapes))
    states = backend.new_states(2, shape).fill_(torch.nan)
    results = []
    for nth, (start, stop) in enumerate(itertools.pairwise([0, *cuts])):
        host = empty_batch()
        host.positions.extend(range(start, stop))
        host.slots.extend([-1] * (stop - start - 1) + [nth // 2 % 2])
        host.query_starts.append(stop - start)
        host.page_starts.append(1)
        host.pages.append((nth - 1) // 2 % 2)
        batch = host.map(lambda values: torch.tensor(values, dtype=torch.int32))
        results.append(
            backend.normalize_heads(*backend.recur(product[start:stop], weights, shape, states, batch), shape).float()
        )
    return torch.cat(results)


@pytest.mark.parametrize("delta", [False, True])
def test_a_recurrence_has_the_same_bits_in_any_chunks_and_survives_extreme_steps(cpu, delta):
    shape = RecurrentLayerShape(4, 2, 48, 80, taps=4, delta=delta, together=2 - delta, gate_first=not delta)
    product = torch.randn(40, shape.input_size)
    product[5:8, shape.conv_channels + shape.intermediate_size :] = torch.tensor([[200.0], [-200], [-12]])
    whole = recur(cpu, shape, product, [40])
    assert_close(cpu, whole, recur(ReferenceBackend(torch.float32), shape, product, [40]))
    assert torch.equal(whole, recur(cpu, shape, product, [1, 2, 4, 17, 18, 19, 40]))


def test_shapes_that_the_kernels_cannot_take_are_refused():
    cpu = CpuBackend(torch.float32)
    with pytest.raises(StartupError, match="multiples of 16, not 100"):
        cpu.new_matrix(32, 100)
    with pytest.raises(StartupError, match="head size"):
        cpu.new_cache(1, Heads(2, 1, 100))


@pytest.mark.parametrize(
    "routing",
    [Routing(8), Routing(3, normalize=False), Routing(5, sigmoid=True, groups=4, top_groups=2, scale=2.5)],
    ids=["softmax", "unnormalized", "grouped sigmoid"],
)
def test_routing(cpu, routing):
    logits = (4 * torch.randn(40, 32)).round()[:, :20] / 2
    bias = torch.randn(20) / 4 if routing.sigmoid else None
    logits[-1] = torch.nan
    expected = ReferenceBackend(cpu.dtype).route(logits, bias, routing)
    torch.testing.assert_close(cpu.route(logits, bias, routing), expected, equal_nan=True)


def test_an_experts_copies_are_used_in_rotation(cpu):
    ids, real = torch.rand(30, 6).argsort(1)[:, :3].int(), torch.tensor([25], dtype=torch.int32)
    copies = torch.tensor([[1 + e % 3, e, 10 + e, 20 + e] for e in range(6)], dtype=torch.int32)
    on_cpu, on_reference = torch.arange(6), torch.arange(6)
    expected = ReferenceBackend(cpu.dtype).place(ids, real, copies, on_reference, (1, 2))
    assert torch.equal(cpu.place(ids, real, copies, on_cpu, (1, 2)), expected) and torch.equal(on_cpu, on_reference)


@pytest.mark.parametrize(("rows", "width", "inner"), [(1, 64, 32), (9, 2320, 48), (700, 80, 16)])
def test_experts(cpu, rows, width, inner):
    x, weights = torch.randn(rows, width).to(cpu.activation_dtype), torch.rand(rows, 3)
    slots, cells = torch.rand(rows, 8).argsort(1)[:, :3].int(), torch.tensor([3, -1, 0, 1, 2], dtype=torch.int32)
    here = torch.where(torch.isin(slots, torch.tensor([2, 4, 5, 6])), slots, -1)
    experts = [(torch.randn(2 * inner, width) / width**0.5, torch.randn(width, inner) / inner**0.5) for _ in range(4)]

    def run_moe(backend, rows=slice(None)):
        pool = backend.new_experts(4, width, inner)
        for cell, matrices in enumerate(experts):
            backend.fill_expert(pool, cell, *matrices)
        return backend.combine(backend.experts(x[rows], slots[rows], pool, cells, 2), here[rows], weights[rows])

    assert_close(cpu, run_moe(cpu), run_moe(ReferenceBackend(cpu.dtype)))
    assert torch.equal(run_moe(CpuBackend(cpu.dtype, cpu.isa, threads=1), slice(-1, None)), run_moe(cpu)[-1:])


LONG_SIZES = CaseSizes(
    0,
    0,
    0,
    Heads(6, 2, 48),
    num_prefill_tokens=70,
    num_decode_seqs=0,
    context_len=700,
    num_experts=0,
    moe_intermediate_size=0,
)


@pytest.mark.parametrize("case", [*long_context_cases(LONG_SIZES)], ids=lambda case: case.name)
def test_the_long_context_operations(cpu, case):
    compare_with_reference(case, cpu)
