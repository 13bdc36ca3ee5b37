"""FlashInfer's two paged wrappers as its documentation describes them, in plain torch.

Each call is bound against the installed package's own signature, and takes its defaults from there.
Nothing of Shoal is used, so the page tables are read as FlashInfer would read them.
"""

import inspect
import warnings
from types import SimpleNamespace

import torch

with warnings.catch_warnings(record=True):  # its own dependencies' deprecations
    import flashinfer

DECODE = flashinfer.BatchDecodeWithPagedKVCacheWrapper
PREFILL = flashinfer.BatchPrefillWithPagedKVCacheWrapper


def bind_arguments(function, arguments, options):
    call = inspect.signature(function).bind(None, *arguments, **options)
    call.apply_defaults()
    assert not call.arguments.get("args") and not call.arguments.get("deprecated_positional_args")
    return SimpleNamespace(**{name: value for name, value in call.arguments.items() if name != "self"})


class FakeCudaEvent:
    """Stands for the CUDA event that must lie between two plans."""

    current = None

    def synchronize(self):
        FakeCudaEvent.current = self

    def record(self):
        assert FakeCudaEvent.current is self
        FakeCudaEvent.current = None


class _FakePagedWrapper:
    real = None

    def __init__(self, *arguments, **options):
        self.made = bind_arguments(self.real.__init__, arguments, options)
        assert self.made.backend != "auto"  # which may change, and build anew, from one plan to the next
        assert self.made.float_workspace_buffer.dtype == torch.uint8 and not self.made.float_workspace_buffer.any()

    def _keep(self, plan, qo_indptr, indptr, indices, last_page_len, head_dim, causal):
        assert all(table.dtype == torch.int32 for table in (qo_indptr, indptr, indices, last_page_len))
        assert len(qo_indptr) == len(indptr) == len(last_page_len) + 1
        assert (indptr[0], indptr[-1], qo_indptr[0]) == (0, len(indices), 0)
        assert last_page_len.min() >= 1 and last_page_len.max() <= plan.page_size
        assert plan.pos_encoding_mode == "NONE"
        self.last_plan = plan
        self.head_dim = head_dim
        self.causal = causal
        self.tables = qo_indptr.tolist(), indptr.tolist(), indices.clone(), last_page_len.tolist()

    def run(self, *arguments, **options):
        call = bind_arguments(self.real.run, arguments, options)
        plan = self.last_plan
        q = call.q
        cache = call.paged_kv_cache
        qo_indptr, indptr, indices, last_page_len = self.tables
        assert str(q.dtype).endswith(str(plan.q_data_type)) and cache.dtype == (plan.kv_data_type or q.dtype)
        assert q.shape == (qo_indptr[-1], plan.num_qo_heads, self.head_dim)
        if self.made.kv_layout == "HND":
            cache = cache.transpose(2, 3)
        assert cache.shape[1:] == (2, plan.page_size, plan.num_kv_heads, self.head_dim)

        out = torch.empty_like(q)
        for i, last in enumerate(last_page_len):
            length = (indptr[i + 1] - indptr[i] - 1) * plan.page_size + last
            k, v = (
                torch.cat([cache[page, half] for page in indices[indptr[i] : indptr[i + 1]]])[:length]
                for half in (0, 1)
            )
            for row in range(qo_indptr[i], qo_indptr[i + 1]):
                position = length - (qo_indptr[i + 1] - row)  # queries line up with the last keys
                first = 0 if plan.window_left < 0 else max(0, position - plan.window_left)
                seen = slice(first, position + 1 if self.causal else length)
                out[row] = self._attend(q[row].float(), k[seen].float(), v[seen].float())
        return out

    def _attend(self, q, k, v):
        plan = self.last_plan
        grouped = q.view(plan.num_kv_heads, -1, self.head_dim)
        logits = torch.einsum("hgd,khd->hgk", grouped, k) * (plan.sm_scale or self.head_dim**-0.5)
        if plan.logits_soft_cap:
            logits = plan.logits_soft_cap * torch.tanh(logits / plan.logits_soft_cap)
        return torch.einsum("hgk,khd->hgd", logits.softmax(-1), v).flatten(0, 1)


class BatchPrefillWithPagedKVCacheWrapper(_FakePagedWrapper):
    real = PREFILL

    def plan(self, *arguments, **options):
        plan = bind_arguments(PREFILL.plan, arguments, options)
        tables = plan.qo_indptr, plan.paged_kv_indptr, plan.paged_kv_indices, plan.paged_kv_last_page_len
        self._keep(plan, *tables, plan.head_dim_qk, plan.causal)


class BatchDecodeWithPagedKVCacheWrapper(_FakePagedWrapper):
    real = DECODE

    def plan(self, *arguments, **options):
        bind_arguments(DECODE.plan, arguments, options)
        plan = bind_arguments(DECODE._plan_impl, arguments, options)  # `plan` passes its keywords on unread
        made = self.made
        size = len(plan.last_page_len)
        assert made.use_tensor_cores and FakeCudaEvent.current
        if made.use_cuda_graph:
            assert (len(made.paged_kv_indptr_buffer), len(made.paged_kv_last_page_len_buffer)) == (size + 1, size)
            assert len(made.paged_kv_indices_buffer) >= len(plan.indices)
        rows = torch.arange(size + 1, dtype=torch.int32)
        self._keep(plan, rows, plan.indptr, plan.indices, plan.last_page_len, plan.head_dim, causal=False)
