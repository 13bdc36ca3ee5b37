"""The modules that hold weights. Each knows which slices of which checkpoint tensors it is made of."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from shoal.kernels.backend import Backend, Matrix
from shoal.kernels.collective import Collective
from shoal.kernels.dispatch import Dispatcher
from shoal.kernels.shapes import SILU
from shoal.models.adapter_bank import AdapterBank, Site
from shoal.models.checkpoint import Checkpoint, Cut
from shoal.models.quantized.plan import Plan, Role
from shoal.models.quantized.reading import read_lines, smooth
from shoal.models.shard import Shard
from shoal.models.spec import MlpNames

Parts = Sequence[tuple[str, Cut]]  # checkpoint matrices with the same input, and the outputs wanted of each


@dataclass(frozen=True)
class Rig:
    """What one rank builds its part of the model on."""

    ops: Backend
    shard: Shard
    tensor: Collective | None  # None for a rank that has whole layers
    dispatchers: Sequence[Dispatcher]  # one for each micro-batch
    adapters: AdapterBank
    plan: Plan = field(default_factory=Plan)
    sheds: bool = True  # windowed layers may keep their pages in the annex

    def sum_into(self, hidden: Tensor, partial: Tensor, rounded: bool = False) -> None:
        """Adds every rank's `partial` to `hidden`, as `Collective.sum_into` does."""
        if self.tensor:
            self.tensor.sum_into(hidden, partial, rounded)
        else:
            self.ops.add(hidden, partial)


def read_stacked(checkpoint: Checkpoint, parts: Parts, end: str, *inputs: Cut, outer: Sequence[Cut] = ()) -> Tensor:
    pieces = [checkpoint.read(name + end, *outer, outputs, *inputs) for name, outputs in parts]
    return (torch.cat(pieces, len(outer)) if len(pieces) > 1 else pieces[0]).flatten(0, len(outer))


def gate_and_up(layer: str, names: MlpNames, inner: Cut) -> Parts:
    gate, up = f"{layer}.{names.gate}", f"{layer}.{names.up}"
    if gate != up:
        return [(gate, inner), (up, inner)]
    second = range(inner.size + inner.own.start, inner.size + inner.own.stop)
    return [(gate, Cut(2 * inner.size, inner.own)), (up, Cut(2 * inner.size, second))]


class Weighted(nn.Module):
    def sources(self) -> Iterable[str]:
        """The checkpoint's tensors that `load` may read."""
        raise NotImplementedError

    def load(self, checkpoint: Checkpoint) -> None:
        """Writes in place, so it can be called again for new weights."""
        raise NotImplementedError


class Linear(Weighted):
    """If its inputs are cut, its result is one rank's share of a sum, and only the first rank adds the bias.

    `adapters` is the slot of each row's adapter, or None in a step that has none.
    """

    def __init__(
        self,
        rig: Rig,
        inputs: Cut,
        parts: Parts,
        *,
        bias: bool = False,
        gated: bool = False,
        adapted_as: Parts | None = None,
        gains: float | list[float] = 1.0,
        role: Role = "layer",
    ) -> None:
        """`gains` scale its outputs. In the weights, they would be rounded, and adapters would miss them."""
        super().__init__()
        self.rig, self.inputs, self.parts, self.role = rig, inputs, parts, role
        outputs = sum(len(cut) for _, cut in parts)
        names = [f"{name}.weight" for name, _ in parts]
        self._holding = rig.plan.hold(names, inputs.own, role, may_order=len(inputs) == inputs.size)
        self._peaks = rig.plan.peaks.get(names[0]) if role == "layer" and not self._holding.published else None
        self.matrix = self._new_matrix(outputs, bias and inputs.own.start == 0, gated)
        self.site = rig.adapters.add_site(Site(inputs, parts if adapted_as is None else adapted_as))
        each = gains if isinstance(gains, list) else [gains] * outputs
        self.gains = torch.tensor(each, device=rig.ops.device) if set(each) != {1} else None

    def sources(self) -> Iterable[str]:
        return (f"{name}.{kind}" for name, _ in self.parts for kind in ("weight", "bias"))

    def load(self, checkpoint: Checkpoint) -> None:
        bias = None if self.matrix.bias is None else read_stacked(checkpoint, self.parts, ".bias")
        own, matrix = self.inputs.own, self.matrix
        stored = [(f"{name}.weight", (outputs, self.inputs)) for name, outputs in self.parts]
        as_published = read_lines(checkpoint, self._holding, stored)
        weight, order = as_published or (read_stacked(checkpoint, self.parts, ".weight", self.inputs), None)
        if matrix.order is not None:
            matrix.order.copy_(torch.arange(len(own)) if order is None else order)
        if matrix.gains is not None and self._peaks is not None:
            weight, gains = smooth(weight.to(self.rig.ops.dtype), self._peaks[own.start : own.stop])
            matrix.gains.copy_(gains)
        self.rig.ops.fill(matrix, weight, bias)

    def forward(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        ops = self.rig.ops
        if not self.matrix.gated:
            product = self._adapt(ops.linear(x, self.matrix), x, adapters)
            if self.gains is not None:
                ops.scale_columns(product, self.gains)
            return product
        if adapters is None:
            return ops.gated_linear(x, self.matrix)
        return ops.adapted_gated_linear(x, self.matrix, self.rig.adapters.updates(self.site, adapters))

    def add_to(self, hidden: Tensor, x: Tensor, adapters: Tensor | None) -> None:
        if self.rig.tensor or self.gains is not None:
            self.rig.sum_into(hidden, self(x, adapters), rounded=True)
        else:
            self.rig.ops.linear_add(x, self.matrix, hidden)
            self._adapt(hidden, x, adapters)

    def _new_matrix(self, outputs: int, bias: bool, gated: bool) -> Matrix:
        ops, inputs, (coding, ordered, _) = self.rig.ops, len(self.inputs.own), self._holding
        if not coding:
            return ops.new_matrix(outputs, inputs, bias=bias, gated=gated)
        return replace(
            ops.new_coded_matrix(outputs, inputs, coding, bias=bias, gated=gated),
            order=torch.zeros(inputs, dtype=torch.int32, device=ops.device) if ordered else None,
            gains=None if self._peaks is None else torch.ones(inputs, device=ops.device),
        )

    def _adapt(self, out: Tensor, x: Tensor, adapters: Tensor | None) -> Tensor:
        if adapters is not None:
            self.rig.ops.add_updates(out, x, self.rig.adapters.updates(self.site, adapters))
        return out


class Vector(Weighted):
    def __init__(self, ops: Backend, name: str, cut: Cut, factor: float = 1.0, offset: float = 0.0) -> None:
        super().__init__()
        self.name, self.cut, self.factor, self.offset = name, cut, factor, offset
        self.weight = torch.empty(len(cut), dtype=torch.float32, device=ops.device)

    def sources(self) -> Iterable[str]:
        return [self.name]

    def load(self, checkpoint: Checkpoint) -> None:
        self.weight.copy_(checkpoint.read(self.name, self.cut)).add_(self.offset).mul_(self.factor)


class RmsNorm(Vector):
    """Of the residual stream.

    Where a model scales all that its layers add to the stream, we keep the stream divided by that scale
    instead. A norm cannot tell, but for its epsilon.
    """

    def __init__(self, rig: Rig, name: str, factor: float = 1.0) -> None:
        spec = rig.shard.spec
        super().__init__(rig.ops, f"{name}.weight", Cut.whole(spec.width), factor, spec.block.norm_offset)
        self.ops, self.eps = rig.ops, spec.norm_eps / spec.scales.residual**2

    def forward(self, hidden: Tensor) -> Tensor:
        return self.ops.rms_norm(hidden, self.weight, self.eps)

    def add_to(self, hidden: Tensor, x: Tensor) -> None:
        self.ops.add_normed(hidden, x, self.weight, self.eps)


class LayerNorm(nn.Module):
    """Unlike `RmsNorm`, it changes the residual stream."""

    def __init__(self, rig: Rig, name: str) -> None:
        super().__init__()
        self.ops, spec = rig.ops, rig.shard.spec
        self.gain, self.bias = (Vector(rig.ops, f"{name}.{kind}", Cut.whole(spec.width)) for kind in ("weight", "bias"))
        self.eps = spec.norm_eps

    def forward(self, hidden: Tensor) -> Tensor:
        return self.ops.layer_norm(hidden, self.gain.weight, self.bias.weight, self.eps)


class UngatedMlp(nn.Module):
    def __init__(
        self, rig: Rig, layer: str, ends: tuple[str, str], bias: bool, act: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__()
        self.act, spec, (up, down) = act, rig.shard.spec, (f"{layer}.{end}" for end in ends)
        width, own = Cut.whole(spec.width), Cut(spec.mlp_width, rig.shard.mlp(spec.mlp_width))
        self.up, self.down = Linear(rig, width, [(up, own)], bias=bias), Linear(rig, own, [(down, width)], bias=bias)

    def add_to(self, hidden: Tensor, x: Tensor, real: Tensor, adapters: Tensor | None) -> None:
        self.down.add_to(hidden, self.act(self.up(x, adapters)), adapters)


class Mlp(nn.Module):
    def __init__(self, rig: Rig, layer: str, names: MlpNames, inner: int, bias: bool = False) -> None:
        super().__init__()
        width, own = Cut.whole(rig.shard.spec.width), Cut(inner, rig.shard.mlp(inner))
        self.ops, self.gate, scales = rig.ops, rig.shard.spec.block.gate, rig.shard.spec.scales
        gains, fused = [scales.gate] * len(own) + [1.0] * len(own), self.gate == SILU and scales.gate == 1
        self.gate_up = Linear(rig, width, gate_and_up(layer, names, own), bias=bias, gated=fused, gains=gains)
        self.down = Linear(rig, own, [(f"{layer}.{names.down}", width)], bias=bias, gains=scales.after_mlp)

    def add_to(self, hidden: Tensor, x: Tensor, real: Tensor, adapters: Tensor | None) -> None:
        self.down.add_to(hidden, self.inner(x, adapters), adapters)

    def inner(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        product: Tensor = self.gate_up(x, adapters)
        return product if self.gate_up.matrix.gated else self.ops.gate(product, self.gate)


def load_weights(model: nn.Module, checkpoint: Checkpoint) -> None:
    for module in model.modules():
        if isinstance(module, Weighted):
            module.load(checkpoint)
