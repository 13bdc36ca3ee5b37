"""A hosted model's matrices in the backend's layout, cut among the ranks by transformers' own plan."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from shoal.configs.errors import StartupError
from shoal.kernels.interface.shapes import PAD_MULTIPLE
from shoal.models.layers.linear import LayerContext
from shoal.models.quantization.plan import MatrixRole
from shoal.models.shard import split_range
from shoal.models.transformers.modes import WeightLocation, WeightUse, WeightUseKind

COLWISE_STYLES, ROWWISE_STYLES = ("colwise", "colwise_gather_output"), ("rowwise", "rowwise_split_input")

_KEPT_EXACT = re.compile(r"(\bgate|router(\.\w+)?|wpe|positions?(_embeddings)?)\.weight$")  # routers and positions
_WIDEST_JOIN = 16  # in widths of the model, each of which takes a collective. So the head stays whole


def tp_plan_key(name: str) -> str:
    """As plans name a module, and alike for the same one in every layer and expert."""
    return re.sub(r"\b\d+\b", "*", name.removesuffix(".weight"))


class ShardedWeight:
    """One weight, or a stack of them. Every rank has it whole, unless the plan cuts it in one of those four ways."""

    def __init__(
        self, rig: LayerContext, name: str, shape: torch.Size, ways: set[WeightUseKind], plan: Mapping[str, str]
    ) -> None:
        if "transposed" in ways and len(ways) > 1:
            raise StartupError(f"it uses {name} both as it is and transposed")
        self._rig, self._transposed, parts = rig, "transposed" in ways, rig.shard.layout.tp_size
        self._sizes = outputs, inputs = shape[-2:][:: -1 if self._transposed else 1]
        style = plan.get(tp_plan_key(name)) if parts > 1 and "lookup" not in ways and len(shape) == 2 else None
        self._style = (
            None if style == COLWISE_STYLES[1] and outputs > _WIDEST_JOIN * rig.shard.spec.hidden_size else style
        )

        def own(size: int, styles: tuple[str, str]) -> range:
            if self._style == styles[0] and size % parts:
                raise StartupError(f"--tensor-parallel-size {parts} does not divide the {size} channels of {name}")
            return split_range(size, parts, rig.shard.coords.tp_rank) if self._style in styles else range(size)

        rows, columns = own(outputs, COLWISE_STYLES), own(inputs, ROWWISE_STYLES)
        self._outputs, self._inputs = slice(rows.start, rows.stop), slice(columns.start, columns.stop)
        self._width, self._padding = len(columns), -len(columns) % PAD_MULTIPLE
        self.matrices = [
            rig.backend.new_matrix(len(rows), self._width + self._padding) for _ in range(shape[:-2].numel())
        ]

    def quantize(self, name: str) -> None:
        """As the plan says. They are empty again."""
        ops, outputs, inputs = self._rig.backend, self.matrices[0].outputs, self.matrices[0].inputs
        role: MatrixRole = "end" if self._rig.shard.spec.vocab_size in self._sizes else "layer"
        if _KEPT_EXACT.search(name):
            role = "exact"
        if coding := self._rig.quant_plan.layer_quant([name], range(inputs), role).quant_format:
            ops.release([matrix.data for matrix in self.matrices])
            self.matrices = [
                ops.new_coded_matrix(outputs, inputs, coding, bias=False, gated=False) for _ in self.matrices
            ]

    def fill(self, weight: Tensor) -> None:
        for matrix, own in zip(self.matrices, weight.reshape(-1, *weight.shape[-2:]), strict=True):
            self._rig.backend.fill(
                matrix, self._padded((own.T if self._transposed else own)[self._outputs, self._inputs])
            )

    def apply(self, place: WeightLocation, use: WeightUse) -> Tensor:
        ops, matrix = self._rig.backend, self.matrices[place.expert]
        if use.kind == "lookup":
            rows = ops.embed(use.x.flatten().int().contiguous(), matrix)[:, : self._width]
            return rows.contiguous().view(*use.x.shape, self._width)
        x = use.x[..., self._inputs] if self._style == ROWWISE_STYLES[1] else use.x
        if x.shape[-1] != self._width:
            raise StartupError(f"its plan for tensor parallelism does not fit {place.name}")
        product = ops.linear(ops.activation(self._padded(x.reshape(-1, self._width))), matrix)
        if self._style in ROWWISE_STYLES:
            product = self._summed(product)
        elif self._style == COLWISE_STYLES[1]:
            product = self._summed(functional.pad(product, (self._outputs.start, self._sizes[0] - self._outputs.stop)))
        if use.bias is not None:
            product = product + (use.bias[self._outputs] if self._style == COLWISE_STYLES[0] else use.bias)
        return product.contiguous().view(*x.shape[:-1], product.shape[1])

    def _padded(self, x: Tensor) -> Tensor:
        return functional.pad(x, (0, self._padding)) if self._padding else x

    def _summed(self, partial: Tensor) -> Tensor:
        """Over the ranks, in pieces that the collective has room for."""
        whole = functional.pad(partial, (0, -partial.shape[1] % PAD_MULTIPLE))
        pieces = [
            piece.contiguous()
            for piece in whole.split(self._rig.shard.spec.hidden_size // PAD_MULTIPLE * PAD_MULTIPLE, 1)
        ]
        totals = [torch.zeros_like(piece) for piece in pieces]
        for total, piece in zip(totals, pieces, strict=True):
            self._rig.sum_into(total, piece)
        return torch.cat(totals, 1)[:, : partial.shape[1]]
