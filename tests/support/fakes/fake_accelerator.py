"""Plain torch, run the way that a GPU runs it, so that the paths which only a GPU takes can be tested."""

import functools

import torch

from shoal.kernels.reference.backend import ReferenceBackend
from shoal.kernels.replay import BucketedReplay


class FakeAccelerator(ReferenceBackend):
    """Decode is padded to fixed sizes, and steps overlap. Copies on the side are made either as early or as
    late as they could be, so a missing wait gives wrong results."""

    asynchronous = True
    captures_torch = True

    def __init__(self, dtype=torch.float32, late=False):
        super().__init__(dtype)
        self._late = late
        self.fetched = 0
        self.pairs = 0

    def capture(self, forward, capacity):
        def record(work):
            work()  # as a capture does, with all its collectives
            return work

        return BucketedReplay(self, forward, capacity, record)

    def experts(self, x, slots, pool, cells, first, out=None):
        self.pairs += sum(int((slots == first + i).sum()) for i, cell in enumerate(cells) if cell >= 0)
        return super().experts(x, slots, pool, cells, first, out)

    def aside(self, work):
        return functools.cache(work) if self._late else super().aside(work)

    def fetch(self, source, chosen, out):
        self.fetched += int((chosen >= 0).sum())
        out.fill_(torch.nan)
        super().fetch(source, chosen, out)
