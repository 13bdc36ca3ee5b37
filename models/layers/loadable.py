"""Modules that load their own weights. Each knows which slices of which checkpoint tensors it is made of."""

from collections.abc import Iterable, Iterator, Sequence, Set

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


def reads_for_reload(modules: Iterable[LoadableModule], changed: Set[str]) -> Iterator[PlannedRead]:
    """Yields all that the modules with a `changed` tensor may read. A tensor with no slices stands for all of it."""
    for module in modules:
        if not changed.isdisjoint(module.tensor_names()):
            planned = list(module.planned_reads())
            yield from planned
            # A module that has a plan leaves only its biases out of it.
            yield from ((name, ()) for name in module.tensor_names() if not planned or name.endswith("bias"))


def load_weights(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Loads every `LoadableModule` in `model`."""
    for module in model.modules():
        if isinstance(module, LoadableModule):
            module.load(checkpoint)
