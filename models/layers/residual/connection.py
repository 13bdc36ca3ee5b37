"""The interface between a sublayer and the residual stream, and its plain implementation: h += sublayer(h).

A model may have several residual streams. `hidden` then holds them side by side, as float32 [tokens, `stream_size`].
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from torch import Tensor, nn

from shoal.models.layers.context import LayerContext

Sublayer = Literal["mixer", "mlp"]


class ResidualConnection(nn.Module):
    """How one sublayer, or the LM head, reads the residual stream and adds to it."""

    def read(self, hidden: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Returns the input of the sublayer's norm, float32 [tokens, hidden_size], and the gates that `update` needs.

        Each gate has a row for each token.
        """
        return hidden, []

    @contextmanager
    def update(self, hidden: Tensor, gates: list[Tensor]) -> Iterator[Tensor]:
        """Yields float32 [tokens, hidden_size] for the sublayer to add its result to, and then updates `hidden`."""
        yield hidden


class ResidualStreams:
    """Makes a model's connections. This class is the usual single stream, and each subclass is a kind with several."""

    # Whether `read` also normalizes, and returns an activation. The sublayers and the LM head then have no norms.
    includes_norms = False

    def __init__(self, ctx: LayerContext) -> None:
        self.ctx = ctx

    def expand(self, embedded: Tensor) -> Tensor:
        """Returns the `hidden` that enters the first layer, from the tokens' embeddings [tokens, hidden_size]."""
        num_streams = self.ctx.shard.spec.num_residual_streams
        if num_streams == 1:
            return embedded
        return self.ctx.backend.hyper_connection_ops().repeat_streams(embedded, num_streams)

    def new_connection(self, layer: str, sublayer: Sublayer) -> ResidualConnection:
        """Returns the connection of a sublayer. `layer` is the prefix of its layer's tensor names."""
        return ResidualConnection()

    def new_head_connection(self) -> ResidualConnection:
        """Returns the connection that the final norm reads through. Its `update` is never called."""
        return ResidualConnection()
