"""A learned number by which a layer multiplies the whole residual stream."""

from collections.abc import Iterable

import torch
from torch import Tensor

from shoal.models.layers.context import LayerContext
from shoal.models.layers.loadable import LoadableModule
from shoal.models.loading.checkpoint import Checkpoint, WeightSlice


class LayerScalar(LoadableModule):
    """Holds a checkpoint's tensor of shape [1], repeated for each channel as `Backend.scale_columns` takes it."""

    def __init__(self, ctx: LayerContext, name: str) -> None:
        super().__init__()
        self.backend = ctx.backend
        self.name = name
        self.gains = torch.empty(ctx.shard.spec.hidden_size, dtype=torch.float32, device=ctx.backend.device)

    def tensor_names(self) -> Iterable[str]:
        return [self.name]

    def load(self, checkpoint: Checkpoint) -> None:
        self.gains.copy_(checkpoint.read(self.name, WeightSlice.full(1)))

    def forward(self, hidden: Tensor) -> None:
        """Scales `hidden` in place."""
        self.backend.scale_columns(hidden, self.gains)
