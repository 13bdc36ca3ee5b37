"""Hyper-connections in Triton. This has not run on a GPU.

The projection has few outputs and many inputs, so it is split at fixed columns to keep the device busy in a decode. The
splits are summed in order, which makes it batch-invariant.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.cuda.runtime.launch import KernelLauncher
from shoal.kernels.interface.hyper_connections import HyperWeights
from shoal.kernels.reference.hyper_connections import ReferenceHyperConnectionOps

_TILE_TOKENS = 16
_SPLIT_COLUMNS = 512
_BLOCK = 1024  # the channels of each stream that one program reads or writes


@triton.jit
def project_streams_kernel(
    streams, matrix, partials, num_tokens, width,
    LOGITS: tl.constexpr, PADDED: tl.constexpr, TOKENS: tl.constexpr, SPLIT: tl.constexpr,
):  # fmt: skip
    """Writes one split of a tile of tokens' products to `partials` [tokens, splits, LOGITS + 1], squares last."""
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)
    logit = tl.arange(0, PADDED)
    is_token = token < num_tokens
    products = tl.zeros((TOKENS, PADDED), tl.float32)
    squares = tl.zeros((TOKENS, 64), tl.float32)
    for first in range(0, SPLIT, 64):
        column = tl.program_id(1) * SPLIT + first + tl.arange(0, 64)
        x = tl.load(streams + token[:, None] * width + column, mask=is_token[:, None] & (column < width), other=0.0)
        mask = (column[:, None] < width) & (logit < LOGITS)
        weights = tl.load(matrix + logit * width + column[:, None], mask=mask, other=0.0)
        products = tl.dot(x, weights, products, input_precision="ieee")
        squares += x * x
    target = partials + (token * tl.num_programs(1) + tl.program_id(1)) * (LOGITS + 1)
    tl.store(target[:, None] + logit, products, mask=is_token[:, None] & (logit < LOGITS))
    tl.store(target + LOGITS, tl.sum(squares, 1), mask=is_token)


@triton.jit
def _sum_splits(partials, columns, mask, SPLITS: tl.constexpr, LOGITS: tl.constexpr):
    """Returns the sum over the splits, in order, of those columns of one token's `partials`."""
    total = tl.load(partials + columns, mask=mask, other=0.0)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(partials + split * (LOGITS + 1) + columns, mask=mask, other=0.0)
    return total


@triton.jit
def _logits(partials, norm, scale, bias, columns, mask, SPLITS: tl.constexpr, LOGITS: tl.constexpr):
    """Returns those of one token's logits."""
    products = _sum_splits(partials, columns, mask, SPLITS, LOGITS)
    return products * norm * tl.load(scale) + tl.load(bias + columns, mask=mask, other=0.0)


@triton.jit
def read_streams_kernel(
    streams, partials, bias, scale, x, gates, width, norm_eps, eps, sinkhorn_iters,
    N: tl.constexpr, PADDED: tl.constexpr, SPLITS: tl.constexpr, LOGITS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Writes BLOCK channels of one token's weighted sum of streams. The token's first program also writes its gates."""
    token = tl.program_id(0).to(tl.int64)
    stream = tl.arange(0, PADDED)
    is_stream = stream < N
    partials += token * SPLITS * (LOGITS + 1)
    norm = tl.rsqrt(_sum_splits(partials, LOGITS, True, SPLITS, LOGITS) / (N * width) + norm_eps)

    pre = tl.sigmoid(_logits(partials, norm, scale, bias, stream, is_stream, SPLITS, LOGITS)) + eps
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offsets = (token * N + stream[:, None]) * width + column
    values = tl.load(streams + offsets, mask=is_stream[:, None] & (column < width), other=0.0)
    tl.store(x + token * width + column, tl.sum(pre[:, None] * values, 0), mask=column < width)

    if gates is not None:  # noqa: SIM102 (Triton decides this one as it compiles)
        if tl.program_id(1) == 0:
            target = gates + token * (N + N * N)
            post = 2 * tl.sigmoid(_logits(partials, norm, scale + 1, bias, N + stream, is_stream, SPLITS, LOGITS))
            tl.store(target + stream, post, mask=is_stream)
            entry = stream[:, None] * N + stream
            is_entry = is_stream[:, None] & is_stream
            comb = _logits(partials, norm, scale + 2, bias, 2 * N + entry, is_entry, SPLITS, LOGITS)
            comb = tl.where(is_stream, comb, -float("inf"))
            comb = tl.exp(comb - tl.max(comb, 1)[:, None])
            comb = tl.where(is_entry, comb / tl.sum(comb, 1)[:, None] + eps, 0.0)
            for iteration in range(sinkhorn_iters):
                if iteration > 0:
                    comb = tl.where(is_entry, comb / (tl.sum(comb, 1)[:, None] + eps), 0.0)
                comb = tl.where(is_entry, comb / (tl.sum(comb, 0) + eps), 0.0)
            tl.store(target + N + entry, comb, mask=is_entry)


@triton.jit
def write_streams_kernel(streams, result, gates, width, N: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr):
    """Mixes BLOCK channels of one token's streams in place, and adds the sublayer's result to each."""
    token = tl.program_id(0).to(tl.int64)
    stream = tl.arange(0, PADDED)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    streams += token * N * width
    gates += token * (N + N * N)
    post = tl.load(gates + stream, mask=stream < N, other=0.0)
    mixed = post * tl.load(result + token * width + column, mask=column < width, other=0.0)
    for source in tl.static_range(N):
        comb = tl.load(gates + N + source * N + stream, mask=stream < N, other=0.0)
        mixed += comb * tl.load(streams + source * width + column, mask=column < width, other=0.0)
    tl.debug_barrier()  # a thread may write a stream that another one reads
    tl.store(streams + stream * width + column, mixed, mask=(stream < N) & (column < width))


class TritonHyperConnectionOps(ReferenceHyperConnectionOps):
    """Launches the kernels above. Repeating the streams is one torch copy, which a graph captures."""

    def __init__(self, launch: KernelLauncher) -> None:
        self._launch = launch

    def mean_of_streams(self, streams: Tensor, num_streams: int) -> Tensor:
        total, *others = streams.chunk(num_streams, 1)
        for stream in others:  # one by one, since torch's reductions choose their order by the shape
            total = total + stream
        return total / num_streams

    def read_streams(self, streams: Tensor, weights: HyperWeights) -> tuple[Tensor, Tensor | None]:
        num_tokens, all_channels = streams.shape
        n = weights.num_streams
        width = all_channels // n
        x = streams.new_empty(num_tokens, width)
        gates = streams.new_empty(num_tokens, weights.num_gates) if weights.num_gates else None
        if not num_tokens:
            return x, gates
        num_logits = len(weights.bias)
        num_splits = triton.cdiv(all_channels, _SPLIT_COLUMNS)
        partials = torch.empty(num_tokens, num_splits, num_logits + 1, device=streams.device)
        self._launch(
            project_streams_kernel, (triton.cdiv(num_tokens, _TILE_TOKENS), num_splits),
            streams, weights.matrix, partials, num_tokens, all_channels, LOGITS=num_logits,
            PADDED=max(16, triton.next_power_of_2(num_logits)), TOKENS=_TILE_TOKENS, SPLIT=_SPLIT_COLUMNS,
        )  # fmt: skip
        self._launch(
            read_streams_kernel, (num_tokens, triton.cdiv(width, _BLOCK)),
            streams, partials, weights.bias, weights.scale, x, gates, width,
            weights.norm_eps, weights.eps, weights.sinkhorn_iters,
            N=n, PADDED=triton.next_power_of_2(n), SPLITS=num_splits, LOGITS=num_logits, BLOCK=_BLOCK,
        )  # fmt: skip
        return x, gates

    def write_streams(self, streams: Tensor, result: Tensor, gates: Tensor) -> None:
        num_tokens, width = result.shape
        n = streams.shape[1] // width
        if num_tokens:
            self._launch(
                write_streams_kernel, (num_tokens, triton.cdiv(width, _BLOCK)), streams, result, gates, width,
                N=n, PADDED=triton.next_power_of_2(n), BLOCK=_BLOCK,
            )  # fmt: skip
