"""DeepEP 2.5's `EPBuffer` as its documentation describes it, over gloo, with the arguments that we use."""

import sys
from types import SimpleNamespace

import torch
from torch import distributed as dist

from shoal.kernels.cuda.distributed.deep_ep import DeepEpDispatcher
from tests.support.fakes.fake_accelerator import FakeAccelerator

topk_idx_t = torch.int64


def _later(*pairs):
    """Returns a fake event whose wait copies each pair's values to its target, which holds rubbish until then."""
    return SimpleNamespace(current_stream_wait=lambda: [to[: len(values)].copy_(values) for to, values in pairs])


class EPBuffer:
    def __init__(self, group, *, num_max_tokens_per_rank, hidden, num_topk, num_cpu_timeout_secs):
        self._group = group
        self._max_tokens = num_max_tokens_per_rank
        self._shape = (hidden, num_topk)

    def dispatch(
        self, x, *, topk_idx, topk_weights, num_experts, num_max_tokens_per_rank, do_cpu_sync, async_with_compute_stream
    ):
        assert (x.shape[1], topk_idx.shape[1]) == self._shape and topk_idx.dtype == topk_idx_t
        assert x.is_contiguous() and topk_idx.is_contiguous() and topk_weights.is_contiguous()
        assert len(x) <= num_max_tokens_per_rank <= self._max_tokens and num_experts % self._group.size() == 0
        *parts, limits = zip(*self._gather((x, topk_idx, topk_weights, num_max_tokens_per_rank)), strict=True)
        assert len(set(limits)) == 1
        all_x, ids, weights = map(torch.cat, parts)
        experts_per_rank = num_experts // self._group.size()
        local_ids = torch.where(ids // experts_per_rank == self._group.rank(), ids % experts_per_rank, -1)
        rows = (local_ids >= 0).any(1).nonzero()[:, 0]
        capacity = len(rows) if do_cpu_sync else self._group.size() * num_max_tokens_per_rank
        values = (all_x[rows], local_ids[rows], weights[rows])
        results = [part.new_full((capacity, part.shape[1]), 1 if part is values[1] else torch.nan) for part in values]
        handle = SimpleNamespace(
            psum_num_recv_tokens_per_scaleup_rank=torch.tensor([len(rows)]),
            rows=rows,
            sizes=list(map(len, parts[0])),
            topk_idx=topk_idx,
            topk_idx_as_sent=topk_idx.clone(),
        )
        return *results, handle, _later(*zip(results, values, strict=True))

    def combine(self, x, *, handle, async_with_compute_stream):
        assert torch.equal(handle.topk_idx, handle.topk_idx_as_sent), "the handle keeps it by reference"
        sums = x.new_zeros(sum(handle.sizes), x.shape[1]).index_copy(0, handle.rows, x[: len(handle.rows)])
        local_sums = sum(self._gather(sums)).split(handle.sizes)[self._group.rank()]
        result = torch.full_like(local_sums, torch.nan)
        return result, None, _later((result, local_sums))

    def _gather(self, value):
        values = [None] * self._group.size()
        dist.all_gather_object(values, value, self._group)
        return values


class FakeDeepEpAccelerator(FakeAccelerator):
    def new_dispatcher(self, peers, traffic):
        return DeepEpDispatcher(self, peers, traffic, sys.modules[__name__])
