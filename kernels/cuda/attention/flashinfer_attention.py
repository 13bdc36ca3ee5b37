"""Runs attention through FlashInfer. Shoal's KV cache is its "NHD" layout, and Shoal's page tables its ragged ones."""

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
    """Returns why FlashInfer cannot be used on this machine, or None if it can."""
    if importlib.util.find_spec("flashinfer") is None:
        return "it is not installed; install Shoal with its `cuda` extra"
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    if home:
        compiler = shutil.which(f"{home}/bin/nvcc")
    else:
        compiler = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    if not (compiler or importlib.util.find_spec("flashinfer_jit_cache")):
        return "it needs nvcc, from the CUDA toolkit, or the flashinfer-jit-cache package"
    try:
        importlib.import_module("flashinfer")
    except Exception as error:  # it loads many native libraries
        return f"it does not import: {error!r}"
    return None


class CudaEventLike(Protocol):
    """The methods of `torch.cuda.Event` that planning uses."""

    def record(self) -> None: ...

    def synchronize(self) -> None: ...


@dataclass
class _FlashInferWrapper:
    """A FlashInfer wrapper, with the event that follows the upload of its latest plan."""

    inner: Any
    planned: CudaEventLike


class FlashInferAttention:
    """The `AttentionImpl` that uses FlashInfer.

    A FlashInfer wrapper holds one plan, so there is a wrapper for each kind of layer and for each graph.
    """

    name = "flashinfer"

    def __init__(self, backend: Backend, library: Any, new_event: Callable[[], CudaEventLike]) -> None:
        self._backend = backend
        self._library = library
        self._new_event = new_event
        self._workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=backend.device)
        # A page-table buffer for each KV pool. The graphs share it, since only one runs at a time.
        self._graph_pages: dict[bool, Tensor] = {}
        self._wrappers: dict[tuple[Heads, bool, int], _FlashInferWrapper] = {}
        self._current: dict[Heads, Any] = {}

    def plan(self, specs: list[Heads], host: HostBatch, batch: Batch[Tensor], static: Capacity | None) -> None:
        """Plans the step's attention for each kind of layer.

        Lengths are passed from the host and page numbers from the device. The other way round, either would wait.
        """
        page_size = self._backend.page_size
        num_seqs = len(host.query_starts) - 1
        decoding = is_decode(host)
        query_ends = itertools.islice(host.query_starts, 1, None)
        last_page_lens = self._on_host(host.positions[stop - 1] % page_size + 1 for stop in query_ends)
        for heads in specs:
            starts = host.annex_starts if heads.sheds else host.page_starts
            page_offsets = self._on_host(start - starts[0] for start in starts)
            tables = (page_offsets, batch.pages[starts[0] : starts[-1]], last_page_lens)
            key = (heads, decoding, num_seqs if static else 0)
            if key not in self._wrappers:
                self._wrappers[key] = _FlashInferWrapper(self._new_wrapper(*key, static), self._new_event())
            wrapper = self._wrappers[key]
            shape = (heads.queries, heads.kv, heads.size, page_size)
            options = {
                "sm_scale": heads.scale,
                "window_left": heads.window - 1 if heads.window else -1,  # excludes the query's position
                "logits_soft_cap": heads.soft_cap,
                "q_data_type": self._backend.dtype,
                "kv_data_type": self._backend.dtype,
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

    def _new_wrapper(self, heads: Heads, decoding: bool, num_seqs: int, static: Capacity | None) -> Any:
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
                "paged_kv_indptr_buffer": self._on_device(num_seqs + 1),
                "paged_kv_indices_buffer": self._graph_pages[heads.sheds],
                "paged_kv_last_page_len_buffer": self._on_device(num_seqs),
            }
        return self._library.BatchDecodeWithPagedKVCacheWrapper(
            self._workspace, use_tensor_cores=True, **fixed, **buffers
        )

    def _on_host(self, values: Iterable[int]) -> Tensor:
        return torch.tensor(list(values), dtype=torch.int32, pin_memory=self._backend.device.type == "cuda")

    def _on_device(self, length: int) -> Tensor:
        return torch.zeros(length, dtype=torch.int32, device=self._backend.device)
