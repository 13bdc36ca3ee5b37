"""Modules that load their own weights. Each knows which slices of which checkpoint tensors it is made of."""

from collections.abc import Iterable, Sequence

import torch
from torch import nn

from shoal.kernels.backend import Backend
from shoal.models.loading.checkpoint import Checkpoint, PlannedRead, WeightSlice

# Checkpoint matrices that share an input, each by its module's name, with the slice of its outputs to load.
WeightParts = Sequence[tuple[str, WeightSlice]]


class LoadableModule(nn.Module):
    """A module that reads its weights from a checkpoint."""

    def tensor_names(self) -> Iterable[str]:
        """Returns the names of the checkpoint's tensors that `load` may read."""
        raise NotImplementedError

    def planned_reads(self) -> Iterable[PlannedRead]:
        """Returns the large slices that `load` will read, in order, so that other threads can read them ahead."""
        return ()

    def load(self, checkpoint: Checkpoint) -> None:
        """Reads the weights and writes them in place, so it can be called again for a weight update."""
        raise NotImplementedError


class VectorWeight(LoadableModule):
    """A float32 vector, such as a norm's weight or a bias, held as `(stored + offset) * factor`."""

    def __init__(
        self, backend: Backend, name: str, weight_slice: WeightSlice, factor: float = 1.0, offset: float = 0.0
    ) -> None:
        super().__init__()
        self.name = name
        self.weight_slice = weight_slice
        self.factor = factor
        self.offset = offset
        self.weight = torch.empty(len(weight_slice), dtype=torch.float32, device=backend.device)

    def tensor_names(self) -> Iterable[str]:
        return [self.name]

    def load(self, checkpoint: Checkpoint) -> None:
        self.weight.copy_(checkpoint.read(self.name, self.weight_slice)).add_(self.offset).mul_(self.factor)


def plan_reads(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Tells the checkpoint what `load_weights` will read for `model`."""
    for module in model.modules():
        if isinstance(module, LoadableModule):
            checkpoint.plan_reads(module.planned_reads())


def load_weights(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Loads every `LoadableModule` in `model`."""
    for module in model.modules():
        if isinstance(module, LoadableModule):
            module.load(checkpoint)
