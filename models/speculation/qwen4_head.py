"""Qwen 4's multi-token head, whose feature is all of the target's residual streams."""

from collections.abc import Mapping

from torch import Tensor

from shoal.models.layers.context import LayerContext
from shoal.models.layers.linear import Linear
from shoal.models.layers.loadable import VectorWeight
from shoal.models.layers.norm import RMSNorm
from shoal.models.layers.residual.gated import GatedResidual
from shoal.models.loading.checkpoint import WeightSlice
from shoal.models.loading.headers import TensorHeader
from shoal.models.speculation.heads import EagleHead


class GatedStreamsHead(EagleHead):
    """A head in which one matrix projects each stream, and the next token's projection is added to each."""

    def project_hidden_states(self, aux_hidden_states: Tensor) -> Tensor:
        """Returns the streams as they left the target's last layer."""
        return aux_hidden_states

    def _build(self, ctx: LayerContext, headers: Mapping[str, TensorHeader]) -> None:
        streams = WeightSlice.full(self.target.stream_size)
        self.token_norm = RMSNorm(ctx, "token_norm")
        # Unlike the other norms of the streams, this one spans them all.
        self.feature_norm = VectorWeight(
            ctx.backend, "feature_norm.weight", streams, offset=self.target.block.norm_offset
        )
        self.token_proj = Linear(ctx, self.hidden_slice, [("token_proj", self.hidden_slice)])
        self.feature_proj = Linear(ctx, self.hidden_slice, [("feature_proj", self.hidden_slice)])
        self.connection = GatedResidual(ctx, "connection", is_head=True)

    def _combine_inputs(self, embedded: Tensor, features: Tensor) -> Tensor:
        hidden_size = self.target.hidden_size
        normed = self.backend.rms_norm(features, self.feature_norm.weight, self.target.norm_eps)
        streams: Tensor = self.feature_proj(normed.reshape(-1, hidden_size), None).reshape(
            len(features), -1, hidden_size
        )
        token: Tensor = self.token_proj(self.token_norm(embedded), None)
        return (streams + token[:, None]).flatten(1)

    def _compute_outputs(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        mixed, _ = self.connection.read(hidden)
        return hidden, self.tables.embedding_and_head[1](mixed, None)
