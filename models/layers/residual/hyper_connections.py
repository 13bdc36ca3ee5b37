"""Manifold-constrained hyper-connections (mHC), as in DeepSeek-V4 and `glm5_next`.

A sublayer reads a weighted sum of the streams. Its result is added to each stream, as the streams are mixed with each
other. All those weights depend on the token's streams. Every tensor-parallel rank computes them alike.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from shoal.kernels.interface.hyper_connections import HyperWeights
from shoal.models.layers.context import LayerContext
from shoal.models.layers.loadable import LoadableModule
from shoal.models.layers.residual.connection import ResidualConnection, ResidualStreams, Sublayer
from shoal.models.loading.checkpoint import Checkpoint, WeightSlice
from shoal.models.spec import HyperConnectionSpec

_SUBLAYER_NAMES = {"mixer": "hc_attn", "mlp": "hc_ffn"}


def _hyper_spec(ctx: LayerContext) -> HyperConnectionSpec:
    spec = ctx.shard.spec.residual_streams
    assert isinstance(spec, HyperConnectionSpec)
    return spec


class HyperConnection(ResidualConnection, LoadableModule):
    """One sublayer's hyper-connection, or with `is_head` the hyper head, which only reads."""

    def __init__(self, ctx: LayerContext, name: str, is_head: bool = False) -> None:
        super().__init__()
        self.backend = ctx.backend
        self.ops = ctx.backend.hyper_connection_ops()
        spec = ctx.shard.spec
        hyper = _hyper_spec(ctx)
        self.hidden_size = spec.hidden_size
        num_logits = hyper.num_streams if is_head else hyper.num_logits
        matrix = torch.empty(num_logits, spec.stream_size, device=ctx.backend.device)
        bias = matrix.new_empty(num_logits)
        scale = matrix.new_empty(1 if is_head else 3)
        self._tensors = {f"{name}_fn": matrix, f"{name}_base": bias, f"{name}_scale": scale}
        self.weights = HyperWeights(
            hyper.num_streams, matrix, bias, scale, spec.norm_eps, hyper.eps, hyper.sinkhorn_iters
        )

    def tensor_names(self) -> Iterable[str]:
        return self._tensors.keys()

    def load(self, checkpoint: Checkpoint) -> None:
        for name, tensor in self._tensors.items():
            tensor.copy_(checkpoint.read(name, *map(WeightSlice.full, tensor.shape)))

    def read(self, hidden: Tensor) -> tuple[Tensor, list[Tensor]]:
        x, gates = self.ops.read_streams(hidden, self.weights)
        return x, [] if gates is None else [gates]

    @contextmanager
    def update(self, hidden: Tensor, gates: list[Tensor]) -> Iterator[Tensor]:
        result = self.backend.zeros(hidden[:, : self.hidden_size])
        yield result
        self.ops.write_streams(hidden, result, *gates)


class MeanHead(ResidualConnection):
    """A hyper head without weights, which reads the mean of the streams."""

    def __init__(self, ctx: LayerContext) -> None:
        super().__init__()
        self.ops = ctx.backend.hyper_connection_ops()
        self.num_streams = ctx.shard.spec.num_residual_streams

    def read(self, hidden: Tensor) -> tuple[Tensor, list[Tensor]]:
        return self.ops.mean_of_streams(hidden, self.num_streams), []


class HyperStreams(ResidualStreams):
    """The streams of a model with a `HyperConnectionSpec`."""

    def new_connection(self, layer: str, sublayer: Sublayer) -> ResidualConnection:
        return HyperConnection(self.ctx, f"{layer}.{_SUBLAYER_NAMES[sublayer]}")

    def new_head_connection(self) -> ResidualConnection:
        if not _hyper_spec(self.ctx).has_learned_head:
            return MeanHead(self.ctx)
        return HyperConnection(self.ctx, f"{self.ctx.shard.spec.prefix}hc_head", is_head=True)
