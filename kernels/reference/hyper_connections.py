"""Hyper-connections in plain torch."""

import torch
from torch import Tensor

from shoal.kernels.interface.hyper_connections import HyperConnectionOps, HyperWeights


def _sinkhorn(logits: Tensor, iterations: int, eps: float) -> Tensor:
    """Returns nearly doubly stochastic matrices, from `logits` [tokens, n, n]. The softmax is the first row step."""
    matrix = logits.softmax(2) + eps
    for iteration in range(iterations):
        if iteration:
            matrix = matrix / (matrix.sum(2, keepdim=True) + eps)
        matrix = matrix / (matrix.sum(1, keepdim=True) + eps)
    return matrix


class ReferenceHyperConnectionOps(HyperConnectionOps):
    """The specification of the other backends' kernels."""

    def repeat_streams(self, hidden: Tensor, num_streams: int) -> Tensor:
        return hidden.repeat(1, num_streams)

    def mean_of_streams(self, streams: Tensor, num_streams: int) -> Tensor:
        return torch.unflatten(streams, 1, (num_streams, -1)).mean(1)

    def read_streams(self, streams: Tensor, weights: HyperWeights) -> tuple[Tensor, Tensor | None]:
        n = weights.num_streams
        products = streams @ weights.matrix.T * torch.rsqrt(streams.square().mean(1, keepdim=True) + weights.norm_eps)

        def logits(part: int, columns: slice) -> Tensor:
            return products[:, columns] * weights.scale[part] + weights.bias[columns]

        pre = logits(0, slice(n)).sigmoid() + weights.eps
        x = (pre[:, :, None] * streams.unflatten(1, (n, -1))).sum(1)
        if not weights.num_gates:
            return x, None
        post = 2 * logits(1, slice(n, 2 * n)).sigmoid()
        comb = _sinkhorn(logits(2, slice(2 * n, None)).unflatten(1, (n, n)), weights.sinkhorn_iters, weights.eps)
        return x, torch.cat([post, comb.flatten(1)], 1)

    def write_streams(self, streams: Tensor, result: Tensor, gates: Tensor) -> None:
        n = streams.shape[1] // result.shape[1]
        post = gates[:, :n, None]
        comb = gates[:, n:].unflatten(1, (n, n))
        streams.copy_((comb.mT @ streams.unflatten(1, (n, -1)) + post * result[:, None]).flatten(1))
