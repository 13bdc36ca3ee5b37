"""The modules that hold weights. Each knows which checkpoint tensors it is made of."""

import torch
from torch import Tensor, nn

from shoal.kernels.backend import Backend
from shoal.models.checkpoint import Checkpoint


class Linear(nn.Module):
    """One or more checkpoint matrices with the same input, stacked. `parts` maps names to outputs."""

    def __init__(
        self, ops: Backend, inputs: int, parts: dict[str, int], *, bias: bool = False, gated: bool = False
    ) -> None:
        super().__init__()
        self.ops, self.parts = ops, parts
        self.matrix = ops.new_matrix(sum(parts.values()), inputs, bias=bias, gated=gated)

    def load(self, checkpoint: Checkpoint) -> None:
        def stacked(kind: str, *rest: int) -> Tensor:
            parts = [checkpoint.read(f"{name}.{kind}", outputs, *rest) for name, outputs in self.parts.items()]
            return torch.cat(parts) if len(parts) > 1 else parts[0]

        bias = None if self.matrix.bias is None else stacked("bias")
        self.ops.fill(self.matrix, stacked("weight", self.matrix.inputs), bias)

    def forward(self, x: Tensor) -> Tensor:
        return (self.ops.gated_linear if self.matrix.gated else self.ops.linear)(x, self.matrix)

    def add_to(self, hidden: Tensor, x: Tensor) -> None:
        self.ops.linear_add(x, self.matrix, hidden)


class RmsNorm(nn.Module):
    def __init__(self, ops: Backend, name: str, width: int, eps: float) -> None:
        super().__init__()
        self.ops, self.name, self.eps = ops, name, eps
        self.weight = torch.empty(width, dtype=torch.float32, device=ops.device)

    def load(self, checkpoint: Checkpoint) -> None:
        self.weight.copy_(checkpoint.read(f"{self.name}.weight", len(self.weight)))

    def forward(self, hidden: Tensor) -> Tensor:
        return self.ops.rms_norm(hidden, self.weight, self.eps)


def load_weights(model: nn.Module, checkpoint: Checkpoint) -> None:
    for module in model.modules():
        if isinstance(module, Linear | RmsNorm):
            module.load(checkpoint)
