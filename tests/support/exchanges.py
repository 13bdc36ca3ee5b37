"""What each rank does and asserts in the tests of collectives and dispatchers."""

import contextlib
import functools
from unittest import mock

import numpy as np
import torch
from torch import distributed as dist

from shoal.kernels.collective import TorchCollective, sum_parts
from shoal.kernels.dispatch import AllToAllDispatcher, LocalDispatcher, Tokens
from shoal.kernels.reference.backend import ReferenceBackend
from shoal.kernels.shapes import Traffic
from tests.support.accelerator import PaperAccelerator
from tests.support.paper_symmetric import PaperSymmetricMemory


def backend(dtype, invariant=True):
    ops = ReferenceBackend(dtype)
    ops.invariant = invariant
    return ops


def cuda_collective(peers, dtype, rows, width, memory=None, invariant=True):
    from shoal.kernels.cuda.collective import new_collective
    from shoal.kernels.cuda.launch import launch

    return new_collective(backend(dtype, invariant), launch, peers, rows, width, memory)


def partials(ranks, rows, width, seed=0):
    """Gives every rank's partial. They differ in size and cancel, so that the order of a sum shows in its bits."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(ranks, rows, width, generator=generator)
    if ranks > 2:
        large = torch.randn(rows, width, generator=generator) * 10.0 ** torch.randint(6, (width,), generator=generator)
        values[0] += large
        values[2] = -values[0] + values[2] * (torch.rand(rows, width, generator=generator) < 0.5)
    return values


def by_the_formula(values, dtype):
    """Gives one plus the sum in the order of the first dimension, worked out apart from the code under test."""
    unit = 16 if dtype == torch.float16 else 1
    travelling = (values / unit).to(dtype).float().numpy()
    total = torch.from_numpy(functools.reduce(np.add, travelling))
    return 1 + total.to(dtype).float() * unit


def summed(collective, partial, rounded=True):
    hidden = torch.ones_like(partial)
    collective.sum_into(hidden, partial, rounded)
    return hidden


@contextlib.contextmanager
def counting_bytes():
    """Gives a list of the bytes that each collective lands on this rank, its own share included.

    It counts at the process group, which every function of torch.distributed calls.
    """
    landed = []
    names = [
        name for name in dir(dist.ProcessGroup) if name.lstrip("_").startswith(("all", "gather", "reduce", "broad"))
    ]

    def size(tensors):
        return tensors.nbytes if isinstance(tensors, torch.Tensor) else sum(map(size, tensors))

    def counted(original):
        def call(group, outputs, *arguments, **options):
            landed.append(size(outputs))
            return original(group, outputs, *arguments, **options)

        return call

    with contextlib.ExitStack() as stack:
        for name in names:
            stack.enter_context(mock.patch.object(dist.ProcessGroup, name, counted(getattr(dist.ProcessGroup, name))))
        yield landed


def sum_and_count(peers, dtype, most_share):
    values = partials(peers.size, 96, 576)
    own = values[peers.index]
    with counting_bytes() as gathering:
        dist.all_gather(list(torch.empty_like(values)), own, peers.group)
    with counting_bytes() as summing:
        total = summed(TorchCollective(backend(dtype), peers, dtype), own)
    assert torch.equal(total, by_the_formula(values, dtype))
    assert peers.size == 2 or not torch.equal(total, by_the_formula(values.flip(0), dtype))
    assert 0 < sum(summing) <= most_share * sum(gathering)


def sum_any_rows(peers, dtype):
    collective = TorchCollective(backend(dtype), peers, dtype)
    values = partials(peers.size, 700, 50)
    for rounded in (True, False):
        expected = by_the_formula(values, dtype if rounded else torch.float32)
        for rows in (slice(0, 0), slice(5, 6), slice(3, 10), slice(0, 700)):
            assert torch.equal(summed(collective, values[peers.index, rows], rounded), expected[rows])


def sum_beyond_float16(peers):
    partial = torch.tensor([[200_000.0, 3e-4]])
    total = torch.zeros_like(partial)
    TorchCollective(backend(torch.float16), peers, torch.float16).sum_into(total, partial, rounded=True)
    torch.testing.assert_close(total, peers.size * partial, rtol=2e-3, atol=0)


def sum_in_any_order(peers):
    values = torch.randn(peers.size, 5, 64, generator=torch.Generator().manual_seed(0))
    collective = TorchCollective(backend(torch.float16, invariant=False), peers, torch.float16)
    torch.testing.assert_close(summed(collective, values[peers.index]), 1 + values.sum(0), atol=2e-2, rtol=0)
    torch.testing.assert_close(summed(collective, values[peers.index], rounded=False), 1 + values.sum(0))


def sum_on_cpus(peers):
    from shoal.kernels.cpu.backend import CpuBackend

    values = partials(peers.size, 600, 64)
    collective = CpuBackend(torch.bfloat16, threads=1).new_collective(peers, 600, 64, (1, 64))
    assert collective.by_torch != peers.one_host
    for rows in (1, 600):
        expected = by_the_formula(values[:, :rows], torch.float32)
        assert torch.equal(summed(collective, values[peers.index, :rows]), expected)


def join_columns(peers):
    widths = [7, 7, 6, 5]
    whole = torch.arange(3 * 25.0).view(3, 25)
    with counting_bytes() as landed:
        joined = TorchCollective(backend(torch.float32), peers).join_columns(
            whole.split(widths, 1)[peers.index], widths
        )
    assert landed == [0 if peers.index else whole.nbytes]
    assert peers.index or torch.equal(joined, whole)


def sum_through_symmetric_memory(peers, dtype):
    from shoal.kernels.cuda import collective as module

    memory = PaperSymmetricMemory(peers)
    with mock.patch.object(module, "MOST_READ_BYTES", (peers.size - 1) * 8 * 80 * 4):
        collective = cuda_collective(peers, dtype, 40, 80, memory)
    for seed, (rows, is_small) in enumerate([(1, True), (8, True), (40, False), (3, True)] * 3):
        values = partials(peers.size, rows, 80, seed)
        for rounded in (True, False):
            with counting_bytes() as landed:
                total = summed(collective, values[peers.index], rounded)
            assert torch.equal(total, by_the_formula(values, dtype if rounded else torch.float32))
            assert (not landed) == is_small


def fall_back(peers, fault):
    from shoal.kernels.cuda import collective as module

    memory = PaperSymmetricMemory(peers, fault) if fault else None
    with mock.patch.object(module, "RENDEZVOUS_SECONDS", 1 if fault == "rendezvous" else 100):
        collective = cuda_collective(peers, torch.float16, 4, 80, memory)
    assert isinstance(collective, TorchCollective)
    values = partials(peers.size, 4, 80)
    assert torch.equal(summed(collective, values[peers.index]), by_the_formula(values, torch.float16))


def dispatch(peers, slots_of_a_rank, rows, share, crowded):
    """`share` is one in how many rows are this rank's. With `crowded`, all choose as they can from the first ranks."""
    top_k = 4
    width = 16
    ops = backend(torch.float32)
    generator = torch.Generator().manual_seed(peers.index)
    choosable = max(top_k, slots_of_a_rank) if crowded else peers.size * slots_of_a_rank
    slots = torch.rand(rows, choosable, generator=generator).argsort(1)[:, :top_k].int()
    slots[torch.arange(rows) % share != peers.index % share] = -1
    if not crowded:
        slots[rows - peers.index :] = -1  # padding
    x = torch.randn(rows, width, generator=generator)
    weights = torch.rand(rows, top_k, generator=generator)
    adapters = torch.randint(3, (rows,), generator=generator).int()
    tokens = Tokens(x, slots, weights, -(-rows // share), adapters)

    def experts(held, x, slots, out, adapters):
        assert all(slot in held for slot in slots[slots >= 0].tolist())
        results = x[:, None] * (slots[:, :, None] + 1) + adapters[:, None, None]
        return torch.where(slots[:, :, None] >= 0, results, torch.nan).flatten(1)

    def sums(dispatcher, held):
        return list(dispatcher.trip(tokens, functools.partial(experts, held)))[-1]

    expected = sums(LocalDispatcher(ops), range(peers.size * slots_of_a_rank))
    held = range(peers.index * slots_of_a_rank, (peers.index + 1) * slots_of_a_rank)
    dispatcher = AllToAllDispatcher(ops, peers, Traffic(rows, width, top_k, slots_of_a_rank))
    assert torch.equal(sums(dispatcher, held), expected)
    ops.in_graph = True
    with counting_bytes() as landed:
        assert torch.equal(sums(dispatcher, held), expected)
    assert landed[0] == peers.size * tokens.most * width * x.itemsize  # each token once, whatever its choices


class RoundingAccelerator(PaperAccelerator):
    """Computes in float32, but lets sums round to float16, and keeps the dtypes that they travelled in."""

    invariant = True

    def new_collective(self, peers, rows, width, logits):
        self.travelled = []

        def summer(parts, out, add):
            if add:
                self.travelled.append(parts[0].dtype)
            sum_parts(parts, out, add)

        return TorchCollective(self, peers, torch.float16, summer)


def dtypes_travelled(runner):
    return runner.ops.travelled
