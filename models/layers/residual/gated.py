"""Qwen 4's gated residual.

A sublayer reads the mean of the normalized streams, each channel of which has a gate of low rank. Its result is added
to each stream with one more gate. Every tensor-parallel rank computes the gates alike, and never quantizes them.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from shoal.models.layers.context import LayerContext
from shoal.models.layers.linear import Linear
from shoal.models.layers.loadable import VectorWeight
from shoal.models.layers.residual.connection import ResidualConnection, ResidualStreams, Sublayer
from shoal.models.loading.checkpoint import WeightSlice
from shoal.models.spec import GatedResidualSpec

_SUBLAYER_NAMES = {"mixer": "attn_hyper_connection", "mlp": "mlp_hyper_connection"}


class GatedResidual(ResidualConnection):
    """One sublayer's connection, or with `is_head` the LM head's, which only reads."""

    def __init__(self, ctx: LayerContext, name: str, is_head: bool = False) -> None:
        super().__init__()
        self.backend = ctx.backend
        self.ops = ctx.backend.gated_residual_ops()
        self.spec = spec = ctx.shard.spec
        assert isinstance(spec.residual_streams, GatedResidualSpec)
        self.rank = spec.residual_streams.rank
        streams = WeightSlice.full(spec.stream_size)
        low_rank = WeightSlice.full(self.rank)
        self.norm = VectorWeight(ctx.backend, f"{name}.hc_norm.weight", streams, offset=spec.block.norm_offset)
        # One product gives both the low-rank input of the reading gates and the logits of the writing gates.
        down_parts = [(f"{name}.input_mix_weight_down", low_rank)]
        if not is_head:
            down_parts.append((f"{name}.block_inject_weight", WeightSlice.full(spec.num_residual_streams)))
        self.down = Linear(ctx, streams, down_parts, adapted_as=[], role="exact")
        self.up = Linear(ctx, low_rank, [(f"{name}.input_mix_weight_up", streams)], adapted_as=[], role="exact")

    def read(self, hidden: Tensor) -> tuple[Tensor, list[Tensor]]:
        num_streams = self.spec.num_residual_streams
        normed = self.ops.normalize_streams(hidden, self.norm.weight, self.spec.norm_eps, num_streams)
        product = self.down(normed, None)
        logits = self.up(self.ops.low_rank_silu(product, self.rank, num_streams), None)
        return self.ops.mix_streams(normed, logits, num_streams), [product]

    @contextmanager
    def update(self, hidden: Tensor, gates: list[Tensor]) -> Iterator[Tensor]:
        result = self.backend.zeros(hidden[:, : self.spec.hidden_size])
        yield result
        self.ops.add_to_streams(hidden, result, *gates)


class GatedStreams(ResidualStreams):
    """The streams of a model with a `GatedResidualSpec`."""

    includes_norms = True

    def new_connection(self, layer: str, sublayer: Sublayer) -> ResidualConnection:
        return GatedResidual(self.ctx, f"{layer}.{_SUBLAYER_NAMES[sublayer]}")

    def new_head_connection(self) -> ResidualConnection:
        return GatedResidual(self.ctx, f"{self.ctx.shard.spec.prefix}hyper_connection_mixer", is_head=True)
