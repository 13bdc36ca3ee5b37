"""DeepSeek-V4's multi-token head, whose feature is all of a token's residual streams, before the hyper head."""

from collections.abc import Mapping

from torch import Tensor

from shoal.models.layers.context import LayerContext
from shoal.models.layers.linear import Linear
from shoal.models.layers.norm import RMSNorm
from shoal.models.layers.residual.hyper_connections import HyperConnection
from shoal.models.loading.headers import TensorHeader
from shoal.models.speculation.heads import EagleHead


class HyperConnectedMTPHead(EagleHead):
    """Projects each stream by itself, adds the projected token to each, and has a hyper head of its own."""

    def project_hidden_states(self, aux_hidden_states: Tensor) -> Tensor:
        """Returns the target's streams as they are."""
        return aux_hidden_states

    def _build(self, ctx: LayerContext, headers: Mapping[str, TensorHeader]) -> None:
        self.token_norm = RMSNorm(ctx, "token_norm")
        self.feature_norm = RMSNorm(ctx, "feature_norm")
        self.token_proj = Linear(ctx, self.hidden_slice, [("token_proj", self.hidden_slice)])
        self.feature_proj = Linear(ctx, self.hidden_slice, [("feature_proj", self.hidden_slice)])
        self.hyper_head = HyperConnection(ctx, "hyper_head", is_head=True)
        self.norm = RMSNorm(ctx, "norm")

    def _combine_inputs(self, embedded: Tensor, features: Tensor) -> Tensor:
        token: Tensor = self.token_proj(self.token_norm(embedded), None)
        streams: Tensor = self.feature_proj(self.feature_norm(features.view(-1, embedded.shape[1])), None)
        return (streams.reshape(len(token), -1, token.shape[1]) + token[:, None]).flatten(1)

    def _compute_outputs(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        collapsed, _ = self.hyper_head.read(hidden)
        return hidden, self.tables.embedding_and_head[1](self.norm(collapsed), None)
