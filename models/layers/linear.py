"""A linear layer: one rank's slice of one or more checkpoint matrices, with their quantization and LoRA updates."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from shoal.kernels.interface.dense import Matrix
from shoal.kernels.interface.quantization import QuantFormat
from shoal.models.layers.context import LayerContext
from shoal.models.layers.loadable import LoadableModule, WeightParts
from shoal.models.loading.checkpoint import Checkpoint, PlannedRead, WeightSlice
from shoal.models.lora.bank import LoraSite
from shoal.models.quantization.plan import MatrixRole
from shoal.models.quantization.reading import load_matrix, read_input_order, read_matrix, smooth_quant


class Linear(LoadableModule):
    """A matrix product, which is column-parallel if `parts` are sliced and row-parallel if `inputs` are.

    `parts` names the checkpoint matrices that are stacked in this one, each with this rank's slice of its outputs.
    `inputs` is this rank's slice of the input channels. With sliced inputs the result is one rank's share of a sum, and
    only the first rank adds the bias. In every method, `lora_slots` has each token's adapter slot, or is None in a step
    without adapters.
    """

    def __init__(
        self,
        ctx: LayerContext,
        inputs: WeightSlice,
        parts: WeightParts,
        *,
        bias: bool = False,
        gated: bool = False,
        adapted_as: WeightParts | None = None,
        gains: float | list[float] = 1.0,
        role: MatrixRole = "layer",
    ) -> None:
        """Allocates the matrix, which `load` fills.

        A `gated` layer has gate and up projections as its parts, and applies SwiGLU. `adapted_as` replaces `parts` as
        the names under which an adapter's file refers to this layer. `gains` multiply the outputs. They are not folded
        into the weights, where they would be rounded and would not apply to LoRA updates.
        """
        super().__init__()
        self.ctx = ctx
        self.inputs = inputs
        self.parts = parts
        self.role = role
        outputs = sum(len(weight_slice) for _, weight_slice in parts)
        names = [f"{name}.weight" for name, _ in parts]
        has_all_inputs = len(inputs) == inputs.full_size
        rows = [weight_slice.positions() for _, weight_slice in parts]
        self._layer_quant = ctx.quant_plan.layer_quant(
            ctx.backend.quant_format_for, names, inputs.span, role, may_order=has_all_inputs, outputs=rows
        )
        # Each input channel's largest activation, for SmoothQuant. It stays None where SmoothQuant is not applied.
        self._activation_peaks = None
        if role == "layer" and not self._layer_quant.uses_checkpoint_codes:
            self._activation_peaks = ctx.quant_plan.activation_peaks.get(names[0])
        self.matrix = self._new_matrix(outputs, bias and inputs.span.start == 0, gated)
        full_lora_rank = inputs.full_size if role == "embedding_or_head" else 0
        site = LoraSite(inputs, parts if adapted_as is None else adapted_as, full_lora_rank=full_lora_rank)
        self.lora_site = ctx.lora_bank.add_site(site)
        scales = gains if isinstance(gains, list) else [gains] * outputs
        self.output_scales = torch.tensor(scales, device=ctx.backend.device) if set(scales) != {1} else None

    @property
    def input_format(self) -> QuantFormat | None:
        """Returns the quantized format that the norm or gate before this layer may write its input in, if any."""
        # A matrix with an input order, or with SmoothQuant's scales on its inputs, must see them unquantized.
        is_read_as_is = self.matrix.order is None and self.matrix.gains is None
        return self.matrix.coding if is_read_as_is else None

    def tensor_names(self) -> Iterable[str]:
        return (f"{name}.{kind}" for name, _ in self.parts for kind in ("weight", "bias"))

    def planned_reads(self) -> list[PlannedRead]:
        return [(f"{name}.weight", (outputs, self.inputs)) for name, outputs in self.parts]

    def load(self, checkpoint: Checkpoint) -> None:
        bias = None
        if self.matrix.bias is not None:
            bias = torch.cat([checkpoint.read(f"{name}.bias", outputs) for name, outputs in self.parts])
        span = self.inputs.span
        matrix = self.matrix
        stored = self.planned_reads()
        backend = self.ctx.backend
        if matrix.order is not None:
            matrix.order.copy_(read_input_order(checkpoint, self._layer_quant, stored))
        if matrix.gains is not None and self._activation_peaks is not None:
            peaks = self._activation_peaks[span.start : span.stop]
            weight = read_matrix(checkpoint, backend, self._layer_quant, stored)
            weight, gains = smooth_quant(weight.to(backend.dtype), peaks)
            matrix.gains.copy_(gains)
            backend.fill(matrix, weight, bias)
        else:
            load_matrix(checkpoint, backend, self._layer_quant, stored, matrix, bias)

    def forward(self, x: Tensor, lora_slots: Tensor | None) -> Tensor:
        """Returns the product of `x`, [tokens, inputs], with the matrix, plus any LoRA updates."""
        backend = self.ctx.backend
        product = self._add_lora(backend.linear(x, self.matrix), x, lora_slots)
        if self.output_scales is not None:
            backend.scale_columns(product, self.output_scales)
        return product

    def gated_product(self, x: Tensor, lora_slots: Tensor | None, quantize_as: QuantFormat | None) -> Tensor:
        """Takes the place of `forward` in a gated layer. A matrix of `quantize_as` reads the result."""
        backend = self.ctx.backend
        if lora_slots is None:
            return backend.gated_linear_for(x, self.matrix, quantize_as)
        return backend.adapted_gated_linear(x, self.matrix, self.ctx.lora_bank.lora_batch(self.lora_site, lora_slots))

    def add_to(self, hidden: Tensor, x: Tensor, lora_slots: Tensor | None) -> None:
        """Adds the product, summed over the tensor-parallel ranks, to `hidden`."""
        if self.ctx.tp_collective or self.output_scales is not None:
            self.ctx.sum_into(hidden, self(x, lora_slots), rounded=True)
        else:
            self.ctx.backend.linear_add(x, self.matrix, hidden)
            self._add_lora(hidden, x, lora_slots)

    def _new_matrix(self, outputs: int, bias: bool, gated: bool) -> Matrix:
        backend = self.ctx.backend
        inputs = len(self.inputs.span)
        quant_format, ordered, _ = self._layer_quant
        if not quant_format:
            return backend.new_matrix(outputs, inputs, bias=bias, gated=gated)
        return replace(
            backend.new_coded_matrix(outputs, inputs, quant_format, bias=bias, gated=gated),  # "coded" is quantized
            order=torch.zeros(inputs, dtype=torch.int32, device=backend.device) if ordered else None,
            gains=None if self._activation_peaks is None else torch.ones(inputs, device=backend.device),
        )

    def _add_lora(self, out: Tensor, x: Tensor, lora_slots: Tensor | None) -> Tensor:
        if lora_slots is not None:
            self.ctx.backend.add_updates(out, x, self.ctx.lora_bank.lora_batch(self.lora_site, lora_slots))
        return out
