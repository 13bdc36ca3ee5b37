"""What each rank does and asserts in the tests of collectives and dispatchers."""

import contextlib
import functools
from unittest import mock

import numpy as np
import torch
from torch import distributed as dist

from shoal.kernels.distributed.collective import TorchCollective, sum_parts
from shoal.kernels.distributed.token_dispatcher import AllToAllDispatcher, LocalDispatcher, RoutedTokens
from shoal.kernels.interface.shapes import DispatchShape
from shoal.kernels.reference.backend import ReferenceBackend
from tests.support.fakes.fake_accelerator import FakeAccelerator
from tests.support.fakes.fake_symmetric_memory import FakeSymmetricMemory


def reference_backend(dtype, invariant=True):
    backend = ReferenceBackend(dtype)
    backend.invariant = invariant
    return backend


def cuda_collective(peers, dtype, rows, width, memory=None, invariant=True):
    from shoal.kernels.cuda.distributed.collective import new_collective
    from shoal.kernels.cuda.runtime.launch import launch

    return new_collective(reference_backend(dtype, invariant), launch, peers, rows, width, memory)


def make_partials(ranks, rows, width, seed=0):
    """Returns every rank's partial. They differ in size and cancel, so that the order of a sum shows in its bits."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(ranks, rows, width, generator=generator)
    if ranks > 2:
        large = torch.randn(rows, width, generator=generator) * 10.0 ** torch.randint(6, (width,), generator=generator)
        values[0] += large
        values[2] = -values[0] + values[2] * (torch.rand(rows, width, generator=generator) < 0.5)
    return values


def reference_sum(values, dtype):
    """Returns one plus the sum in the order of the first dimension, worked out apart from the code under test."""
    unit = 16 if dtype == torch.float16 else 1
    transferred = (values / unit).to(dtype).float().numpy()
    total = torch.from_numpy(functools.reduce(np.add, transferred))
    return 1 + total.to(dtype).float() * unit


def run_sum(collective, partial, rounded=True):
    hidden = torch.ones_like(partial)
    collective.all_reduce_add(hidden, partial, rounded)
    return hidden


@contextlib.contextmanager
def counting_bytes():
    """Returns a list of the bytes that each collective delivers to this rank, its own share included.

    It counts at the process group, which every function of torch.distributed calls.
    """
    received = []
    names = [
        name for name in dir(dist.ProcessGroup) if name.lstrip("_").startswith(("all", "gather", "reduce", "broad"))
    ]

    def size(tensors):
        return tensors.nbytes if isinstance(tensors, torch.Tensor) else sum(map(size, tensors))

    def counted(original):
        def call(group, outputs, *arguments, **options):
            received.append(size(outputs))
            return original(group, outputs, *arguments, **options)

        return call

    with contextlib.ExitStack() as stack:
        for name in names:
            stack.enter_context(mock.patch.object(dist.ProcessGroup, name, counted(getattr(dist.ProcessGroup, name))))
        yield received


def sum_and_count(peers, dtype, max_share):
    values = make_partials(peers.world_size, 96, 576)
    partial = values[peers.rank_in_group]
    with counting_bytes() as gathering:
        dist.all_gather(list(torch.empty_like(values)), partial, peers.group)
    with counting_bytes() as summing:
        total = run_sum(TorchCollective(reference_backend(dtype), peers, dtype), partial)
    assert torch.equal(total, reference_sum(values, dtype))
    assert peers.world_size == 2 or not torch.equal(total, reference_sum(values.flip(0), dtype))
    assert 0 < sum(summing) <= max_share * sum(gathering)


def sum_any_rows(peers, dtype):
    collective = TorchCollective(reference_backend(dtype), peers, dtype)
    values = make_partials(peers.world_size, 700, 50)
    for rounded in (True, False):
        expected = reference_sum(values, dtype if rounded else torch.float32)
        for rows in (slice(0, 0), slice(5, 6), slice(3, 10), slice(0, 700)):
            assert torch.equal(run_sum(collective, values[peers.rank_in_group, rows], rounded), expected[rows])


def sum_beyond_float16(peers):
    partial = torch.tensor([[200_000.0, 3e-4]])
    total = torch.zeros_like(partial)
    TorchCollective(reference_backend(torch.float16), peers, torch.float16).all_reduce_add(total, partial, rounded=True)
    torch.testing.assert_close(total, peers.world_size * partial, rtol=2e-3, atol=0)


def sum_in_any_order(peers):
    values = torch.randn(peers.world_size, 5, 64, generator=torch.Generator().manual_seed(0))
    collective = TorchCollective(reference_backend(torch.float16, invariant=False), peers, torch.float16)
    torch.testing.assert_close(run_sum(collective, values[peers.rank_in_group]), 1 + values.sum(0), atol=2e-2, rtol=0)
    torch.testing.assert_close(run_sum(collective, values[peers.rank_in_group], rounded=False), 1 + values.sum(0))


def sum_on_cpus(peers):
    from shoal.kernels.cpu.backend import CpuBackend

    values = make_partials(peers.world_size, 600, 64)
    collective = CpuBackend(torch.bfloat16, threads=1).new_collective(peers, 600, 64, (1, 64))
    assert collective.uses_torch_ops != peers.is_single_host
    for rows in (1, 600):
        expected = reference_sum(values[:, :rows], torch.float32)
        assert torch.equal(run_sum(collective, values[peers.rank_in_group, :rows]), expected)


def gather_columns(peers):
    widths = [7, 7, 6, 5]
    whole = torch.arange(3 * 25.0).view(3, 25)
    with counting_bytes() as received:
        joined = TorchCollective(reference_backend(torch.float32), peers).gather_columns(
            whole.split(widths, 1)[peers.rank_in_group], widths
        )
    assert received == [0 if peers.rank_in_group else whole.nbytes]
    assert peers.rank_in_group or torch.equal(joined, whole)


def sum_through_symmetric_memory(peers, dtype):
    from shoal.kernels.cuda.distributed import collective as module

    memory = FakeSymmetricMemory(peers)
    with mock.patch.object(module, "MAX_SYMMETRIC_READ_BYTES", (peers.world_size - 1) * 8 * 80 * 4):
        collective = cuda_collective(peers, dtype, 40, 80, memory)
    for seed, (rows, is_small) in enumerate([(1, True), (8, True), (40, False), (3, True)] * 3):
        values = make_partials(peers.world_size, rows, 80, seed)
        for rounded in (True, False):
            with counting_bytes() as received:
                total = run_sum(collective, values[peers.rank_in_group], rounded)
            assert torch.equal(total, reference_sum(values, dtype if rounded else torch.float32))
            assert (not received) == is_small


def fall_back(peers, fault):
    from shoal.kernels.cuda.distributed import collective as module

    memory = FakeSymmetricMemory(peers, fault) if fault else None
    with mock.patch.object(module, "RENDEZVOUS_SECONDS", 1 if fault == "rendezvous" else 100):
        collective = cuda_collective(peers, torch.float16, 4, 80, memory)
    assert isinstance(collective, TorchCollective)
    values = make_partials(peers.world_size, 4, 80)
    assert torch.equal(run_sum(collective, values[peers.rank_in_group]), reference_sum(values, torch.float16))


def dispatch(peers, slots_per_rank, rows, share, skewed):
    """Checks that the all-to-all gives a single rank's bits. This rank dispatches one token in every `share`.

    With `skewed`, all tokens choose their experts from as few ranks as they can.
    """
    top_k = 4
    width = 16
    backend = reference_backend(torch.float32)
    generator = torch.Generator().manual_seed(peers.rank_in_group)
    choosable = max(top_k, slots_per_rank) if skewed else peers.world_size * slots_per_rank
    slots = torch.rand(rows, choosable, generator=generator).argsort(1)[:, :top_k].int()
    slots[torch.arange(rows) % share != peers.rank_in_group % share] = -1
    if not skewed:
        slots[rows - peers.rank_in_group :] = -1  # padding
    x = torch.randn(rows, width, generator=generator)
    weights = torch.rand(rows, top_k, generator=generator)
    adapters = torch.randint(3, (rows,), generator=generator).int()
    tokens = RoutedTokens(x, slots, weights, -(-rows // share), adapters)

    def experts(held, x, slots, out, adapters):
        assert all(slot in held for slot in slots[slots >= 0].tolist())
        results = x[:, None] * (slots[:, :, None] + 1) + adapters[:, None, None]
        return torch.where(slots[:, :, None] >= 0, results, torch.nan).flatten(1)

    def sums(dispatcher, held):
        return list(dispatcher.dispatch_and_combine(tokens, functools.partial(experts, held)))[-1]

    expected = sums(LocalDispatcher(backend), range(peers.world_size * slots_per_rank))
    held = range(peers.rank_in_group * slots_per_rank, (peers.rank_in_group + 1) * slots_per_rank)
    dispatcher = AllToAllDispatcher(backend, peers, DispatchShape(rows, width, top_k, slots_per_rank))
    assert torch.equal(sums(dispatcher, held), expected)
    backend.in_graph = True
    with counting_bytes() as received:
        assert torch.equal(sums(dispatcher, held), expected)
    # Each token arrives once, whatever its choices.
    assert received[0] == peers.world_size * tokens.max_num_tokens * width * x.itemsize


class RoundingAccelerator(FakeAccelerator):
    """Computes in float32, but lets sums round to float16, and keeps the dtypes of their transfers."""

    invariant = True

    def new_collective(self, peers, rows, width, logits):
        self.transfer_dtypes = []

        def sum_fn(parts, out, add):
            if add:
                self.transfer_dtypes.append(parts[0].dtype)
            sum_parts(parts, out, add)

        return TorchCollective(self, peers, torch.float16, sum_fn)


def transferred_dtypes(runner):
    return runner.backend.transfer_dtypes
