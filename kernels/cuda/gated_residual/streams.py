"""The gated residual's Triton kernels. Each program takes a part of one token, so they are batch-invariant."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.cuda.activations import times_sigmoid
from shoal.kernels.cuda.rowwise import rms_norm_launch_options, rms_norm_row
from shoal.kernels.cuda.runtime.launch import KernelLauncher
from shoal.kernels.interface.gated_residual import GatedResidualOps

_COLUMNS = 512  # for each program of the elementwise kernels


@triton.jit
def normalize_streams_kernel(streams, weight, out, size, eps, BLOCK: tl.constexpr):
    """Writes the RMS norm of one stream of one token."""
    stream = tl.program_id(1)
    column = tl.arange(0, BLOCK)
    offsets = (tl.program_id(0).to(tl.int64) * tl.num_programs(1) + stream) * size + column
    normed = rms_norm_row(streams + offsets, weight + stream * size, size, eps, BLOCK)
    tl.store(out + offsets, normed.to(out.dtype.element_ty), column < size)


@triton.jit
def low_rank_silu_kernel(product, out, product_width, rank, STREAMS: tl.constexpr, BLOCK: tl.constexpr):
    """Writes BLOCK columns of one token's low-rank activation."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(product + row * product_width + column, column < rank, 0.0) / STREAMS
    tl.store(out + row * rank + column, times_sigmoid(x, x).to(out.dtype.element_ty), column < rank)


@triton.jit
def mix_streams_kernel(normed, logits, out, size, STREAMS: tl.constexpr, BLOCK: tl.constexpr):
    """Writes BLOCK columns of the gated mean of one token's streams."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for stream in tl.static_range(STREAMS):
        offsets = (row * STREAMS + stream) * size + column
        x = tl.load(normed + offsets, column < size, 0.0).to(tl.float32)
        total += times_sigmoid(x, tl.load(logits + offsets, column < size, 0.0))
    tl.store(out + row * size + column, (total / STREAMS).to(out.dtype.element_ty), column < size)


@triton.jit
def add_to_streams_kernel(streams, result, product, product_width, size, STREAMS: tl.constexpr, BLOCK: tl.constexpr):
    """Adds BLOCK columns of a sublayer's result to each of one token's streams."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    doubled = 2 * tl.load(result + row * size + column, column < size, 0.0)
    for stream in tl.static_range(STREAMS):
        logit = tl.load(product + (row + 1) * product_width - STREAMS + stream) / STREAMS
        pointers = streams + (row * STREAMS + stream) * size + column
        tl.store(pointers, tl.load(pointers, column < size, 0.0) + times_sigmoid(doubled, logit), column < size)


class TritonGatedResidualOps(GatedResidualOps):
    """Launches the kernels above. Activations have `dtype`."""

    def __init__(self, launch: KernelLauncher, dtype: torch.dtype) -> None:
        self._launch = launch
        self._dtype = dtype

    def normalize_streams(self, streams: Tensor, weight: Tensor, eps: float, num_streams: int) -> Tensor:
        out = torch.empty_like(streams, dtype=self._dtype)
        size = streams.shape[1] // num_streams
        if len(streams):
            grid = (len(streams), num_streams)
            self._launch(
                normalize_streams_kernel, grid, streams, weight, out, size, eps, **rms_norm_launch_options(size)
            )
        return out

    def low_rank_silu(self, product: Tensor, rank: int, num_streams: int) -> Tensor:
        out = product.new_empty(len(product), rank, dtype=self._dtype)
        self._launch_by_columns(low_rank_silu_kernel, rank, num_streams, product, out, product.shape[1])
        return out

    def mix_streams(self, normed: Tensor, logits: Tensor, num_streams: int) -> Tensor:
        out = normed.new_empty(len(normed), normed.shape[1] // num_streams)
        self._launch_by_columns(mix_streams_kernel, out.shape[1], num_streams, normed, logits, out)
        return out

    def add_to_streams(self, streams: Tensor, result: Tensor, product: Tensor) -> None:
        size = result.shape[1]
        num_streams = streams.shape[1] // size
        self._launch_by_columns(add_to_streams_kernel, size, num_streams, streams, result, product, product.shape[1])

    def _launch_by_columns(self, kernel: object, width: int, num_streams: int, first: Tensor, *rest: object) -> None:
        """Launches a kernel over `width` columns of each row of `first`. The width is its last run-time argument."""
        if len(first):
            grid = (len(first), triton.cdiv(width, _COLUMNS))
            self._launch(kernel, grid, first, *rest, width, STREAMS=num_streams, BLOCK=_COLUMNS)
