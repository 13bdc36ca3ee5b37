"""The matrices of a transformers model in the backend's layout, sharded by transformers' own tensor-parallel plan."""

import re
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from shoal.configs.errors import StartupError
from shoal.kernels.interface.dense import Matrix
from shoal.kernels.interface.quantization import QuantFormat
from shoal.kernels.interface.shapes import PAD_MULTIPLE
from shoal.models.layers.context import LayerContext
from shoal.models.loading.checkpoint import WeightSlice
from shoal.models.quantization.plan import LayerQuant, MatrixRole, QuantPlan
from shoal.models.quantization.reading import read_input_order, read_matrix
from shoal.models.shard import split_range
from shoal.models.transformers.modes import WeightLocation, WeightUse, WeightUseKind
from shoal.models.transformers.pretrained import LoadedWeights
from shoal.models.transformers.sources import WeightSources

_COLWISE = "colwise"
_COLWISE_GATHER = "colwise_gather_output"
_ROWWISE_SPLIT = "rowwise_split_input"
COLWISE_STYLES = (_COLWISE, _COLWISE_GATHER)
ROWWISE_STYLES = ("rowwise", _ROWWISE_SPLIT)

_KEPT_EXACT = re.compile(r"(\bgate|router(\.\w+)?|wpe|positions?(_embeddings)?)\.weight$")  # routers and positions
_MAX_GATHER_SIZE = 16  # in hidden sizes, each of which takes a collective; so the LM head stays whole


def tp_plan_key(name: str) -> str:
    """Returns a weight's name as plans spell it, which is the same in every layer and expert."""
    return re.sub(r"\b\d+\b", "*", name.removesuffix(".weight"))


class ShardedWeight:
    """One weight, or a stack of them. Every rank has it whole, unless the plan gives it a colwise or rowwise style."""

    def __init__(
        self,
        ctx: LayerContext,
        name: str,
        shape: torch.Size,
        use_kinds: set[WeightUseKind],
        plan: Mapping[str, str],
        sources: WeightSources,
    ) -> None:
        """Works out this rank's slice. Call `allocate` and then `fill`."""
        if "transposed" in use_kinds and len(use_kinds) > 1:
            raise StartupError(f"it uses {name} both as it is and transposed")
        self._ctx = ctx
        self._name = name
        self._is_table = "lookup" in use_kinds
        self._transposed = "transposed" in use_kinds
        tp_size = ctx.shard.layout.tp_size
        outputs, inputs = reversed(shape[-2:]) if self._transposed else shape[-2:]
        self._sizes = (outputs, inputs)
        self._style = (
            plan.get(tp_plan_key(name)) if tp_size > 1 and "lookup" not in use_kinds and len(shape) == 2 else None
        )
        if self._style == _COLWISE_GATHER and outputs > _MAX_GATHER_SIZE * ctx.shard.spec.hidden_size:
            self._style = None

        def local_range(size: int, styles: tuple[str, str]) -> range:
            if self._style == styles[0] and size % tp_size:
                raise StartupError(f"--tensor-parallel-size {tp_size} does not divide the {size} channels of {name}")
            return split_range(size, tp_size, ctx.shard.coords.tp_rank) if self._style in styles else range(size)

        rows = local_range(outputs, COLWISE_STYLES)
        columns = local_range(inputs, ROWWISE_STYLES)
        self._outputs = slice(rows.start, rows.stop)
        self._inputs = slice(columns.start, columns.stop)
        self._num_inputs = len(columns)
        self._padding = -len(columns) % PAD_MULTIPLE
        self._slices = (WeightSlice(outputs, rows), WeightSlice(inputs, columns))
        self._num_matrices = shape[:-2].numel()
        self._stored_names = sources.parts_of.get(name, [name])
        # Published codes can be kept only for a matrix that is one stored tensor, [outputs, inputs].
        is_aligned = not (self._padding or columns.start % PAD_MULTIPLE)
        is_as_stored = bool(sources.whole_tensor_of(name)) and len(shape) == 2 and not self._transposed
        self._can_keep_codes = is_aligned and is_as_stored
        self._layer_quant = LayerQuant()
        self.matrices: list[Matrix] = []

    def allocate(self, quant_plan: QuantPlan) -> None:
        """Makes empty matrices in the format that the plan gives them, unless they have it already."""
        backend = self._ctx.backend
        layer_quant = self._choose_quant(quant_plan)
        if self.matrices and layer_quant == self._layer_quant:
            return
        if self.matrices:
            backend.release([matrix.data for matrix in self.matrices])
        self._layer_quant = layer_quant
        self.matrices = [self._new_matrix() for _ in range(self._num_matrices)]

    def fill(self, weights: LoadedWeights) -> None:
        """Writes this rank's slice of the weight into the matrices."""
        backend = self._ctx.backend
        if self._layer_quant.uses_checkpoint_codes:
            (matrix,) = self.matrices
            parts = [(self._stored_names[0], self._slices)]
            if matrix.order is not None:
                matrix.order.copy_(read_input_order(weights.checkpoint, self._layer_quant, parts))
            backend.fill(matrix, read_matrix(weights.checkpoint, backend, self._layer_quant, parts))
            return
        weight = weights[self._name]
        for matrix, source in zip(self.matrices, weight.reshape(-1, *weight.shape[-2:]), strict=True):
            backend.fill(matrix, self._padded((source.T if self._transposed else source)[self._outputs, self._inputs]))

    def _choose_quant(self, quant_plan: QuantPlan) -> LayerQuant:
        """Returns how to hold the matrices. Published codes that cannot be kept become int8, as in native layers."""
        choose_format = self._ctx.backend.quant_format_for
        outputs, inputs = self._slices
        role: MatrixRole = "embedding_or_head" if self._ctx.shard.spec.vocab_size in self._sizes else "layer"
        if _KEPT_EXACT.search(self._name):
            role = "exact"
        if self._can_keep_codes:
            may_order = len(inputs) == inputs.full_size and not self._is_table
            rows = [outputs.positions()]
            return quant_plan.layer_quant(choose_format, self._stored_names, inputs.span, role, may_order, rows)
        padded = range(self._num_inputs + self._padding)
        if quant_plan.weight_kind:
            return replace(quant_plan, quant_forms={}).layer_quant(choose_format, [self._name], padded, role)
        is_quantized = role != "exact" and any(name in quant_plan.quant_forms for name in self._stored_names)
        return LayerQuant(QuantFormat.default_for("int8", len(padded)) if is_quantized else None)

    def _new_matrix(self) -> Matrix:
        backend = self._ctx.backend
        outputs = len(self._slices[0])
        inputs = self._num_inputs + self._padding
        quant_format = self._layer_quant.quant_format
        if not quant_format:
            return backend.new_matrix(outputs, inputs)
        matrix = backend.new_coded_matrix(outputs, inputs, quant_format, bias=False, gated=False)
        if self._layer_quant.reorders_inputs:
            return replace(matrix, order=torch.zeros(inputs, dtype=torch.int32, device=backend.device))
        return matrix

    def apply(self, location: WeightLocation, use: WeightUse) -> Tensor:
        """Carries out one product or lookup on the backend, with any collective that its style needs."""
        backend = self._ctx.backend
        matrix = self.matrices[location.expert]
        if use.kind == "lookup":
            rows = backend.embed(use.x.flatten().int().contiguous(), matrix)[:, : self._num_inputs]
            return rows.contiguous().view(*use.x.shape, self._num_inputs)
        x = use.x[..., self._inputs] if self._style == _ROWWISE_SPLIT else use.x
        if x.shape[-1] != self._num_inputs:
            raise StartupError(f"its plan for tensor parallelism does not fit {location.name}")
        product = backend.linear(backend.activation(self._padded(x.reshape(-1, self._num_inputs))), matrix)
        if self._style in ROWWISE_STYLES:
            product = self._all_reduce(product)
        elif self._style == _COLWISE_GATHER:
            product = self._all_reduce(
                functional.pad(product, (self._outputs.start, self._sizes[0] - self._outputs.stop))
            )
        if use.bias is not None:
            product = product + (use.bias[self._outputs] if self._style == _COLWISE else use.bias)
        return product.contiguous().view(*x.shape[:-1], product.shape[1])

    def _padded(self, x: Tensor) -> Tensor:
        return functional.pad(x, (0, self._padding)) if self._padding else x

    def _all_reduce(self, partial: Tensor) -> Tensor:
        """Returns the sum over the tensor-parallel ranks, in pieces that the collective has room for."""
        whole = functional.pad(partial, (0, -partial.shape[1] % PAD_MULTIPLE))
        pieces = [
            piece.contiguous()
            for piece in whole.split(self._ctx.shard.spec.hidden_size // PAD_MULTIPLE * PAD_MULTIPLE, 1)
        ]
        totals = [torch.zeros_like(piece) for piece in pieces]
        for total, piece in zip(totals, pieces, strict=True):
            self._ctx.sum_into(total, piece)
        return torch.cat(totals, 1)[:, : partial.shape[1]]
