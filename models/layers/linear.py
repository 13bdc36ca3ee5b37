"""The modules that hold weights. Each knows which slices of which checkpoint tensors it is made of."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from shoal.kernels.backend import Backend, Matrix
from shoal.kernels.distributed.collective import Collective
from shoal.kernels.distributed.token_dispatcher import TokenDispatcher
from shoal.kernels.interface.shapes import SILU
from shoal.models.loading.checkpoint import Checkpoint, WeightSlice
from shoal.models.lora.bank import LoraBank, LoraSite
from shoal.models.quantization.plan import MatrixRole, QuantPlan
from shoal.models.quantization.reading import read_quantized_rows, smooth_quant
from shoal.models.shard import ModelShard
from shoal.models.spec import MLPNames

WeightParts = Sequence[
    tuple[str, WeightSlice]
]  # checkpoint matrices with the same input, and the outputs wanted of each


@dataclass(frozen=True)
class LayerContext:
    """What one rank builds its part of the model on."""

    backend: Backend
    shard: ModelShard
    tp_collective: Collective | None  # None for a rank that has whole layers
    dispatchers: Sequence[TokenDispatcher]  # one for each micro-batch
    lora_bank: LoraBank
    quant_plan: QuantPlan = field(default_factory=QuantPlan)
    allows_hybrid_cache: bool = True  # windowed layers may keep their pages in the annex

    def sum_into(self, hidden: Tensor, partial: Tensor, rounded: bool = False) -> None:
        """Adds every rank's `partial` to `hidden`, as `Collective.sum_into` does."""
        if self.tp_collective:
            self.tp_collective.all_reduce_add(hidden, partial, rounded)
        else:
            self.backend.add_partials(hidden, partial)


def read_stacked(
    checkpoint: Checkpoint, parts: WeightParts, end: str, *inputs: WeightSlice, outer: Sequence[WeightSlice] = ()
) -> Tensor:
    pieces = [checkpoint.read(name + end, *outer, outputs, *inputs) for name, outputs in parts]
    return (torch.cat(pieces, len(outer)) if len(pieces) > 1 else pieces[0]).flatten(0, len(outer))


def gate_up_parts(layer: str, names: MLPNames, inner: WeightSlice) -> WeightParts:
    gate, up = f"{layer}.{names.gate}", f"{layer}.{names.up}"
    if gate != up:
        return [(gate, inner), (up, inner)]
    second = range(inner.full_size + inner.span.start, inner.full_size + inner.span.stop)
    return [(gate, WeightSlice(2 * inner.full_size, inner.span)), (up, WeightSlice(2 * inner.full_size, second))]


class LoadableModule(nn.Module):
    def tensor_names(self) -> Iterable[str]:
        """The checkpoint's tensors that `load` may read."""
        raise NotImplementedError

    def load(self, checkpoint: Checkpoint) -> None:
        """Writes in place, so it can be called again for new weights."""
        raise NotImplementedError


class Linear(LoadableModule):
    """If its inputs are cut, its result is one rank's share of a sum, and only the first rank adds the bias.

    `adapters` is the slot of each row's adapter, or None in a step that has none.
    """

    def __init__(
        self,
        rig: LayerContext,
        inputs: WeightSlice,
        parts: WeightParts,
        *,
        bias: bool = False,
        gated: bool = False,
        adapted_as: WeightParts | None = None,
        gains: float | list[float] = 1.0,
        role: MatrixRole = "layer",
    ) -> None:
        """`gains` scale its outputs. In the weights, they would be rounded, and adapters would miss them."""
        super().__init__()
        self.ctx, self.inputs, self.parts, self.role = rig, inputs, parts, role
        outputs = sum(len(cut) for _, cut in parts)
        names = [f"{name}.weight" for name, _ in parts]
        self._holding = rig.quant_plan.layer_quant(names, inputs.span, role, may_order=len(inputs) == inputs.full_size)
        self._peaks = (
            rig.quant_plan.activation_peaks.get(names[0])
            if role == "layer" and not self._holding.uses_checkpoint_codes
            else None
        )
        self.matrix = self._new_matrix(outputs, bias and inputs.span.start == 0, gated)
        self.lora_site = rig.lora_bank.add_site(LoraSite(inputs, parts if adapted_as is None else adapted_as))
        each = gains if isinstance(gains, list) else [gains] * outputs
        self.output_scales = torch.tensor(each, device=rig.backend.device) if set(each) != {1} else None

    def tensor_names(self) -> Iterable[str]:
        return (f"{name}.{kind}" for name, _ in self.parts for kind in ("weight", "bias"))

    def load(self, checkpoint: Checkpoint) -> None:
        bias = None if self.matrix.bias is None else read_stacked(checkpoint, self.parts, ".bias")
        own, matrix = self.inputs.span, self.matrix
        stored = [(f"{name}.weight", (outputs, self.inputs)) for name, outputs in self.parts]
        as_published = read_quantized_rows(checkpoint, self._holding, stored)
        weight, order = as_published or (read_stacked(checkpoint, self.parts, ".weight", self.inputs), None)
        if matrix.order is not None:
            matrix.order.copy_(torch.arange(len(own)) if order is None else order)
        if matrix.gains is not None and self._peaks is not None:
            weight, gains = smooth_quant(weight.to(self.ctx.backend.dtype), self._peaks[own.start : own.stop])
            matrix.gains.copy_(gains)
        self.ctx.backend.fill(matrix, weight, bias)

    def forward(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        ops = self.ctx.backend
        if not self.matrix.gated:
            product = self._adapt(ops.linear(x, self.matrix), x, adapters)
            if self.output_scales is not None:
                ops.scale_columns(product, self.output_scales)
            return product
        if adapters is None:
            return ops.gated_linear(x, self.matrix)
        return ops.adapted_gated_linear(x, self.matrix, self.ctx.lora_bank.lora_batch(self.lora_site, adapters))

    def add_to(self, hidden: Tensor, x: Tensor, adapters: Tensor | None) -> None:
        if self.ctx.tp_collective or self.output_scales is not None:
            self.ctx.sum_into(hidden, self(x, adapters), rounded=True)
        else:
            self.ctx.backend.linear_add(x, self.matrix, hidden)
            self._adapt(hidden, x, adapters)

    def _new_matrix(self, outputs: int, bias: bool, gated: bool) -> Matrix:
        ops, inputs, (coding, ordered, _) = self.ctx.backend, len(self.inputs.span), self._holding
        if not coding:
            return ops.new_matrix(outputs, inputs, bias=bias, gated=gated)
        return replace(
            ops.new_coded_matrix(outputs, inputs, coding, bias=bias, gated=gated),
            order=torch.zeros(inputs, dtype=torch.int32, device=ops.device) if ordered else None,
            gains=None if self._peaks is None else torch.ones(inputs, device=ops.device),
        )

    def _adapt(self, out: Tensor, x: Tensor, adapters: Tensor | None) -> Tensor:
        if adapters is not None:
            self.ctx.backend.add_updates(out, x, self.ctx.lora_bank.lora_batch(self.lora_site, adapters))
        return out


class VectorWeight(LoadableModule):
    def __init__(self, ops: Backend, name: str, cut: WeightSlice, factor: float = 1.0, offset: float = 0.0) -> None:
        super().__init__()
        self.name, self.weight_slice, self.factor, self.offset = name, cut, factor, offset
        self.weight = torch.empty(len(cut), dtype=torch.float32, device=ops.device)

    def tensor_names(self) -> Iterable[str]:
        return [self.name]

    def load(self, checkpoint: Checkpoint) -> None:
        self.weight.copy_(checkpoint.read(self.name, self.weight_slice)).add_(self.offset).mul_(self.factor)


class RMSNorm(VectorWeight):
    """Of the residual stream.

    Where a model scales all that its layers add to the stream, we keep the stream divided by that scale
    instead. A norm cannot tell, but for its epsilon.
    """

    def __init__(self, rig: LayerContext, name: str, factor: float = 1.0) -> None:
        spec = rig.shard.spec
        super().__init__(
            rig.backend, f"{name}.weight", WeightSlice.full(spec.hidden_size), factor, spec.block.norm_offset
        )
        self.backend, self.eps = rig.backend, spec.norm_eps / spec.scales.residual**2

    def forward(self, hidden: Tensor) -> Tensor:
        return self.backend.rms_norm(hidden, self.weight, self.eps)

    def add_to(self, hidden: Tensor, x: Tensor) -> None:
        self.backend.add_normed(hidden, x, self.weight, self.eps)


class LayerNorm(nn.Module):
    """Unlike `RmsNorm`, it changes the residual stream."""

    def __init__(self, rig: LayerContext, name: str) -> None:
        super().__init__()
        self.backend, spec = rig.backend, rig.shard.spec
        self.gain, self.bias = (
            VectorWeight(rig.backend, f"{name}.{kind}", WeightSlice.full(spec.hidden_size))
            for kind in ("weight", "bias")
        )
        self.eps = spec.norm_eps

    def forward(self, hidden: Tensor) -> Tensor:
        return self.backend.layer_norm(hidden, self.gain.weight, self.bias.weight, self.eps)


class UngatedMLP(nn.Module):
    def __init__(
        self, rig: LayerContext, layer: str, ends: tuple[str, str], bias: bool, act: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__()
        self.act, spec, (up, down) = act, rig.shard.spec, (f"{layer}.{end}" for end in ends)
        width, own = (
            WeightSlice.full(spec.hidden_size),
            WeightSlice(spec.intermediate_size, rig.shard.mlp_channels(spec.intermediate_size)),
        )
        self.up, self.down = Linear(rig, width, [(up, own)], bias=bias), Linear(rig, own, [(down, width)], bias=bias)

    def add_to(self, hidden: Tensor, x: Tensor, real: Tensor, adapters: Tensor | None) -> None:
        self.down.add_to(hidden, self.act(self.up(x, adapters)), adapters)


class GatedMLP(nn.Module):
    def __init__(self, rig: LayerContext, layer: str, names: MLPNames, inner: int, bias: bool = False) -> None:
        super().__init__()
        width, own = WeightSlice.full(rig.shard.spec.hidden_size), WeightSlice(inner, rig.shard.mlp_channels(inner))
        self.backend, self.gate, scales = rig.backend, rig.shard.spec.block.activation, rig.shard.spec.scales
        gains, fused = [scales.gate] * len(own) + [1.0] * len(own), self.gate == SILU and scales.gate == 1
        self.gate_up = Linear(rig, width, gate_up_parts(layer, names, own), bias=bias, gated=fused, gains=gains)
        self.down = Linear(rig, own, [(f"{layer}.{names.down}", width)], bias=bias, gains=scales.after_mlp)

    def add_to(self, hidden: Tensor, x: Tensor, real: Tensor, adapters: Tensor | None) -> None:
        self.down.add_to(hidden, self.intermediate(x, adapters), adapters)

    def intermediate(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        product: Tensor = self.gate_up(x, adapters)
        return product if self.gate_up.matrix.gated else self.backend.gate(product, self.gate)


def load_weights(model: nn.Module, checkpoint: Checkpoint) -> None:
    for module in model.modules():
        if isinstance(module, LoadableModule):
            module.load(checkpoint)
