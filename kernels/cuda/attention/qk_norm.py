"""RMS norms across all of a token's query heads and across all its key heads. They have not run on a GPU.

A program takes one token, and its block sizes come from the model alone, so the kernels are batch-invariant.
"""

import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.cuda.runtime.launch import KernelLauncher
from shoal.kernels.interface.attention import HeadNorms
from shoal.kernels.interface.shapes import PAD_MULTIPLE, Heads

_BLOCK = 1024  # channels that a program takes at a time


@triton.jit
def _sum_of_squares(source, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    squares = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, WIDTH, BLOCK):
        column = first + tl.arange(0, BLOCK)
        x = tl.load(source + column, column < WIDTH, 0.0)
        squares += x * x
    return tl.sum(squares, 0)


@triton.jit
def qk_mean_squares_kernel(
    qkv, out, query_factor, key_factor,
    Q: tl.constexpr, K: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Writes one token's scaled sums of squares over its Q query channels and its K key channels, and then zeros."""
    row = tl.program_id(0).to(tl.int64)
    source = qkv + row * (Q + 2 * K)
    queries = _sum_of_squares(source, Q, BLOCK) * query_factor
    keys = _sum_of_squares(source + Q, K, BLOCK) * key_factor
    column = tl.arange(0, COLUMNS)
    tl.store(out + row * COLUMNS + column, tl.where(column == 0, queries, tl.where(column == 1, keys, 0.0)))


@triton.jit
def normalize_qk_kernel(
    qkv, mean_squares, q_norm, k_norm, eps,
    Q: tl.constexpr, K: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Normalizes in place BLOCK of one token's query and key channels."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < Q + K
    is_query = column < Q
    weight = tl.load(q_norm + column, is_query, 0.0) + tl.load(k_norm + column - Q, inside & (column >= Q), 0.0)
    means = mean_squares + row * COLUMNS
    scale = tl.where(is_query, tl.rsqrt(tl.load(means) + eps), tl.rsqrt(tl.load(means + 1) + eps))
    pointers = qkv + row * (Q + 2 * K) + column
    tl.store(pointers, tl.load(pointers, inside, 0.0) * scale * weight, inside)


def qk_mean_squares(
    launch: KernelLauncher, qkv: Tensor, heads: Heads, query_factor: float, key_factor: float
) -> Tensor:
    """Implements `Backend.qk_mean_squares`."""
    out = qkv.new_empty(len(qkv), PAD_MULTIPLE)
    if len(qkv):
        launch(
            qk_mean_squares_kernel, (len(qkv),), qkv, out, query_factor, key_factor,
            Q=heads.queries * heads.size, K=heads.kv * heads.size, COLUMNS=PAD_MULTIPLE, BLOCK=_BLOCK,
        )  # fmt: skip
    return out


def normalize_qk(launch: KernelLauncher, qkv: Tensor, mean_squares: Tensor, norms: HeadNorms) -> None:
    """Implements `Backend.normalize_qk`."""
    if len(qkv):
        launch(
            normalize_qk_kernel, (len(qkv), triton.cdiv(len(norms.query) + len(norms.key), _BLOCK)),
            qkv, mean_squares, norms.query, norms.key, norms.eps,
            Q=len(norms.query), K=len(norms.key), COLUMNS=PAD_MULTIPLE, BLOCK=_BLOCK,
        )  # fmt: skip
