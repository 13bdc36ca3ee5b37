"""A layer's mixture of experts."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from shoal.kernels.dispatch import Tokens
from shoal.kernels.updates import ExpertUpdates
from shoal.models.adapter_bank import Site
from shoal.models.checkpoint import Checkpoint, Cut
from shoal.models.expert_store import Expert, ExpertStore
from shoal.models.layers import Linear, Mlp, Parts, Rig, Vector, Weighted, gate_and_up, read_stacked
from shoal.models.quantized.plan import Holding
from shoal.models.quantized.reading import read_lines
from shoal.models.spec import MixtureSpec


class Mixture(Weighted):
    chosen: Tensor | None = None  # where each pass leaves its rows' experts

    def __init__(self, rig: Rig, name: str, spec: MixtureSpec, store: ExpertStore, layer: int) -> None:
        """`layer` is its number in the store."""
        super().__init__()
        self.rig, self.name, self.spec, self.store, self.layer = rig, name, spec, store, layer
        self.width = Cut.whole(rig.shard.spec.width)
        self.inner = inner = Cut(spec.inner, rig.shard.expert_inner)
        every = Cut.whole(spec.experts)
        self.router = Linear(rig, self.width, [(f"{name}.{spec.router}", every)], bias=spec.woven, role="exact")
        self.bias = Vector(rig.ops, f"{name}.{spec.choice_bias}", every) if spec.choice_bias else None
        self.shared, self.shared_gate = None, None
        if spec.shared_inner and spec.shared_names:
            self.shared = Mlp(rig, name, spec.shared_names, spec.shared_inner)
        if spec.shared_gate:
            self.shared_gate = Linear(rig, self.width, [(f"{name}.{spec.shared_gate}", Cut.whole(1))], role="exact")
        # A rank has an adapter's factors for every expert, so that experts can move without them.
        stack = f"{name}.experts"
        gate_up = Site(self.width, [(f"{stack}.gate", inner), (f"{stack}.up", inner)], spec.experts)
        down = Site(inner, [(f"{stack}.down", self.width)], spec.experts)
        self.sites = rig.adapters.add_site(gate_up), rig.adapters.add_site(down)

        # A lane's parts all have the same rows. If the experts are spread, they take turns to own one.
        layout, batches = rig.shard.layout, len(rig.dispatchers)
        part, parts = (rig.shard.seat.part, layout.parts) if layout.expert_parallel else (0, 1)
        self.shares = [(batch * parts + part, batches * parts) for batch in range(batches)]

    def sources(self) -> Iterable[str]:
        names, ends = self.spec.names, ("", "_bias", ".weight")
        matrices = (name.format(e) for e in range(self.spec.experts) for name in (names.gate, names.up, names.down))
        return (f"{self.name}.{matrix}{end}" for matrix in matrices for end in ends)

    def load(self, checkpoint: Checkpoint) -> None:
        read = self._read_woven if self.spec.woven else self._read
        for slot, expert in enumerate(self.store.held(self.layer)):
            self.store.fill(self.layer, slot, read(checkpoint, expert))

    def _read(self, checkpoint: Checkpoint, expert: int) -> Expert:
        names = self.spec.names
        outer = [] if "{}" in names.gate else [Cut(self.spec.experts, range(expert, expert + 1))]
        up = [(name.format(expert), cut) for name, cut in gate_and_up(self.name, names, self.inner)]
        down = [(f"{self.name}.{names.down.format(expert)}", self.width)]
        if self.spec.transposed:
            gate_up = torch.cat([checkpoint.read(name, *outer, self.width, cut)[0] for name, cut in up], 1)
            return Expert(gate_up.T, checkpoint.read(down[0][0], *outer, self.inner, self.width)[0].T)
        end = "" if self.spec.bare else ".weight"

        def read(parts: Parts, inputs: Cut, holding: Holding) -> Tensor:
            lines = read_lines(checkpoint, holding, [(name + end, (*outer, own, inputs)) for name, own in parts])
            return lines[0] if lines else read_stacked(checkpoint, parts, end, inputs, outer=outer)

        return Expert(read(up, self.width, self.store.holdings[0]), read(down, self.inner, self.store.holdings[1]))

    def _read_woven(self, checkpoint: Checkpoint, expert: int) -> Expert:
        outer = Cut(self.spec.experts, range(expert, expert + 1))

        def read(name: str, *cuts: Cut) -> Tensor:
            return checkpoint.read(f"{self.name}.{name}", outer, *cuts)[0]

        def matrix(name: str, holding: Holding, *cuts: Cut) -> Tensor:
            lines = read_lines(checkpoint, holding, [(f"{self.name}.{name}", (outer, *cuts))])
            return lines[0] if lines else read(name, *cuts).T

        names, own = self.spec.names, self.inner.own
        apart = (*range(0, 2 * len(own), 2), *range(1, 2 * len(own), 2))
        both = Cut(2 * self.inner.size, range(2 * own.start, 2 * own.stop), apart)
        # Of the ranks that share an expert, only the first adds its last bias.
        biases = read(f"{names.gate}_bias", both), read(f"{names.down}_bias", self.width) * (own.start == 0)
        up, down = self.store.holdings
        return Expert(
            matrix(names.gate, up, self.width, both), matrix(names.down, down, self.inner, self.width), biases
        )

    def add_to(self, hidden: Tensor, x: Tensor, real: Tensor, adapters: Tensor | None) -> None:
        """While one micro-batch travels the other is computed, and the shared expert fills both gaps."""
        ops, store = self.rig.ops, self.store
        ids, weights = ops.route(self.router(x, adapters), self.bias.weight if self.bias else None, self.spec.routing)
        if self.chosen is not None:
            ops.copy(ids, self.chosen)
        trips = []
        for dispatcher, share in zip(self.rig.dispatchers, self.shares, strict=True):
            slots = ops.place(ids, real, store.copies[self.layer], store.counts[self.layer], share)
            tokens = Tokens(x, slots, weights, math.ceil(len(x) / share[1]), adapters)
            trips.append(dispatcher.trip(tokens, self._compute))
            next(trips[-1])
        inner = self.shared.inner(x, adapters) if self.shared else None
        for trip in trips:
            next(trip)
        shared = self.shared.down(inner, adapters) if self.shared else None
        if self.shared_gate and shared is not None:
            ops.scale_by_sigmoid(shared, self.shared_gate(x, adapters))

        # Each row is zero in all but its owner's sums, so who owned it changes no bit.
        routed, *others = (sums for trip in trips for sums in trip if sums is not None)
        for other in others:
            ops.add(routed, other)
        self.rig.sum_into(hidden, routed, rounded=True)
        if shared is not None:
            self.rig.sum_into(hidden, shared, rounded=True)

    def _compute(self, x: Tensor, slots: Tensor, out: Tensor | None = None, adapters: Tensor | None = None) -> Tensor:
        updates = None
        if adapters is not None:
            gate_up, down = (self.rig.adapters.updates(site, adapters) for site in self.sites)
            updates = ExpertUpdates(gate_up, down, self.store.experts[self.layer])
        return self.store.compute(self.layer, x, slots, out, updates)
