"""Attention through FlashInfer. Our cache is its "NHD" layout, and our page tables are its ragged ones."""

import importlib
import importlib.util
import itertools
import os
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from shoal.kernels.backend import Backend
from shoal.kernels.batch import Batch, Capacity, HostBatch, is_decode
from shoal.kernels.interface.shapes import Heads

FLASHINFER_HEAD_SIZES = (64, 128, 256)
_WORKSPACE_BYTES = 384 << 20  # for the partial results of split keys


def why_flashinfer_unavailable() -> str | None:
    if importlib.util.find_spec("flashinfer") is None:
        return "it is not installed; install Shoal with its `cuda` extra"
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    compiler = (
        shutil.which(f"{home}/bin/nvcc") if home else shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    )
    if not (compiler or importlib.util.find_spec("flashinfer_jit_cache")):
        return "it needs nvcc, from the CUDA toolkit, or the flashinfer-jit-cache package"
    try:
        importlib.import_module("flashinfer")
    except Exception as error:  # it loads many native libraries
        return f"it does not import: {error!r}"
    return None


class CudaEventLike(Protocol):
    """As `torch.cuda.Event`."""

    def record(self) -> None: ...

    def synchronize(self) -> None: ...


@dataclass
class _FlashInferWrapper:
    inner: Any
    planned: CudaEventLike


class FlashInferAttention:
    """A wrapper holds one plan, so each kind of layer has its own, and so does each graph."""

    name = "flashinfer"

    def __init__(self, ops: Backend, library: Any, new_fence: Callable[[], CudaEventLike]) -> None:
        self._ops, self._library, self._new_fence = ops, library, new_fence
        self._workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=ops.device)
        self._graph_pages: dict[bool, Tensor] = {}  # for each pool; shared by the graphs, of which one runs at a time
        self._wrappers: dict[tuple[Heads, bool, int], _FlashInferWrapper] = {}
        self._current: dict[Heads, Any] = {}

    def plan(self, kinds: list[Heads], host: HostBatch, batch: Batch[Tensor], static: Capacity | None) -> None:
        """Lengths go from the host and page numbers from the device: the other way round, either would wait."""
        page_size, sequences = self._ops.page_size, len(host.query_starts) - 1
        decoding = is_decode(host)
        last_rows = itertools.islice(host.query_starts, 1, None)
        in_last_page = self._on_host(host.positions[stop - 1] % page_size + 1 for stop in last_rows)
        for heads in kinds:
            starts = host.annex_starts if heads.sheds else host.page_starts
            tables = (self._on_host(s - starts[0] for s in starts), batch.pages[starts[0] : starts[-1]], in_last_page)
            key = (heads, decoding, sequences if static else 0)
            if key not in self._wrappers:
                self._wrappers[key] = _FlashInferWrapper(self._new_wrapper(*key, static), self._new_fence())
            wrapper, shape = self._wrappers[key], (heads.queries, heads.kv, heads.size, page_size)
            options = {
                "sm_scale": heads.scale,
                "window_left": heads.window - 1 if heads.window else -1,  # keys before the query's own
                "logits_soft_cap": heads.soft_cap,
                "q_data_type": self._ops.dtype,
                "kv_data_type": self._ops.dtype,
            }
            # A plan is staged in one pinned buffer, which the last plan's copy must have left. That
            # copy comes before its step's kernels, so this does not wait for the step.
            wrapper.planned.synchronize()
            if decoding:
                wrapper.inner.plan(*tables, *shape, **options)
            else:
                wrapper.inner.plan(self._on_host(host.query_starts), *tables, *shape, causal=True, **options)
            wrapper.planned.record()
            self._current[heads] = wrapper.inner

    def run(self, queries: Tensor, heads: Heads, cache: Tensor, batch: Batch[Tensor]) -> Tensor:
        out: Tensor = self._current[heads].run(queries.view(-1, heads.queries, heads.size), cache)
        return out.flatten(1)

    def _new_wrapper(self, heads: Heads, decoding: bool, sequences: int, static: Capacity | None) -> Any:
        # Left to choose, FlashInfer changes backend with the batch's shape, and would build the new
        # one in mid-service. fa2 also launches the same grid whatever the lengths, as a graph needs.
        fixed = {"kv_layout": "NHD", "backend": "fa2"}
        if not decoding:
            return self._library.BatchPrefillWithPagedKVCacheWrapper(self._workspace, **fixed)
        buffers: dict[str, Any] = {}
        if static:
            if heads.sheds not in self._graph_pages:
                self._graph_pages[heads.sheds] = self._on_device(static.sequences * static.table)
            buffers = {
                "use_cuda_graph": True,
                "paged_kv_indptr_buffer": self._on_device(sequences + 1),
                "paged_kv_indices_buffer": self._graph_pages[heads.sheds],
                "paged_kv_last_page_len_buffer": self._on_device(sequences),
            }
        return self._library.BatchDecodeWithPagedKVCacheWrapper(
            self._workspace, use_tensor_cores=True, **fixed, **buffers
        )

    def _on_host(self, values: Iterable[int]) -> Tensor:
        return torch.tensor(list(values), dtype=torch.int32, pin_memory=self._ops.device.type == "cuda")

    def _on_device(self, length: int) -> Tensor:
        return torch.zeros(length, dtype=torch.int32, device=self._ops.device)
