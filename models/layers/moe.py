"""A layer's mixture of experts."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from shoal.kernels.distributed.token_dispatcher import RoutedTokens
from shoal.kernels.interface.lora import MoELoraBatch
from shoal.models.layers.expert_store import ExpertStore, ExpertWeights
from shoal.models.layers.linear import (
    GatedMLP,
    LayerContext,
    Linear,
    LoadableModule,
    VectorWeight,
    WeightParts,
    gate_up_parts,
    read_stacked,
)
from shoal.models.loading.checkpoint import Checkpoint, WeightSlice
from shoal.models.lora.bank import LoraSite
from shoal.models.quantization.plan import LayerQuant
from shoal.models.quantization.reading import read_quantized_rows
from shoal.models.spec import MoESpec


class MoELayer(LoadableModule):
    routed_experts: Tensor | None = None  # where each pass leaves its rows' experts

    def __init__(self, rig: LayerContext, name: str, spec: MoESpec, store: ExpertStore, layer: int) -> None:
        """`layer` is its number in the store."""
        super().__init__()
        self.ctx, self.name, self.spec, self.store, self.layer = rig, name, spec, store, layer
        self.width = WeightSlice.full(rig.shard.spec.hidden_size)
        self.inner = inner = WeightSlice(spec.intermediate_size, rig.shard.expert_channels)
        every = WeightSlice.full(spec.num_experts)
        self.router = Linear(rig, self.width, [(f"{name}.{spec.router}", every)], bias=spec.interleaved, role="exact")
        self.bias = VectorWeight(rig.backend, f"{name}.{spec.correction_bias}", every) if spec.correction_bias else None
        self.shared, self.shared_gate = None, None
        if spec.shared_intermediate_size and spec.shared_names:
            self.shared = GatedMLP(rig, name, spec.shared_names, spec.shared_intermediate_size)
        if spec.shared_gate:
            self.shared_gate = Linear(
                rig, self.width, [(f"{name}.{spec.shared_gate}", WeightSlice.full(1))], role="exact"
            )
        # A rank has an adapter's factors for every expert, so that experts can move without them.
        stack = f"{name}.experts"
        gate_up = LoraSite(self.width, [(f"{stack}.gate", inner), (f"{stack}.up", inner)], spec.num_experts)
        down = LoraSite(inner, [(f"{stack}.down", self.width)], spec.num_experts)
        self.sites = rig.lora_bank.add_site(gate_up), rig.lora_bank.add_site(down)

        # A lane's parts all have the same rows. If the experts are spread, they take turns to own one.
        layout, batches = rig.shard.layout, len(rig.dispatchers)
        part, parts = (rig.shard.coords.tp_rank, layout.tp_size) if layout.expert_parallel else (0, 1)
        self.shares = [(batch * parts + part, batches * parts) for batch in range(batches)]

    def tensor_names(self) -> Iterable[str]:
        names, ends = self.spec.names, ("", "_bias", ".weight")
        matrices = (name.format(e) for e in range(self.spec.num_experts) for name in (names.gate, names.up, names.down))
        return (f"{self.name}.{matrix}{end}" for matrix in matrices for end in ends)

    def load(self, checkpoint: Checkpoint) -> None:
        read = self._read_woven if self.spec.interleaved else self._read
        for slot, expert in enumerate(self.store.local_experts(self.layer)):
            self.store.load_expert(self.layer, slot, read(checkpoint, expert))

    def _read(self, checkpoint: Checkpoint, expert: int) -> ExpertWeights:
        names = self.spec.names
        outer = [] if "{}" in names.gate else [WeightSlice(self.spec.num_experts, range(expert, expert + 1))]
        up = [(name.format(expert), cut) for name, cut in gate_up_parts(self.name, names, self.inner)]
        down = [(f"{self.name}.{names.down.format(expert)}", self.width)]
        if self.spec.transposed:
            gate_up = torch.cat([checkpoint.read(name, *outer, self.width, cut)[0] for name, cut in up], 1)
            return ExpertWeights(gate_up.T, checkpoint.read(down[0][0], *outer, self.inner, self.width)[0].T)
        end = "" if self.spec.omits_weight_suffix else ".weight"

        def read(parts: WeightParts, inputs: WeightSlice, holding: LayerQuant) -> Tensor:
            lines = read_quantized_rows(
                checkpoint, holding, [(name + end, (*outer, own, inputs)) for name, own in parts]
            )
            return lines[0] if lines else read_stacked(checkpoint, parts, end, inputs, outer=outer)

        return ExpertWeights(
            read(up, self.width, self.store.layer_quants[0]), read(down, self.inner, self.store.layer_quants[1])
        )

    def _read_woven(self, checkpoint: Checkpoint, expert: int) -> ExpertWeights:
        outer = WeightSlice(self.spec.num_experts, range(expert, expert + 1))

        def read(name: str, *cuts: WeightSlice) -> Tensor:
            return checkpoint.read(f"{self.name}.{name}", outer, *cuts)[0]

        def matrix(name: str, holding: LayerQuant, *cuts: WeightSlice) -> Tensor:
            lines = read_quantized_rows(checkpoint, holding, [(f"{self.name}.{name}", (outer, *cuts))])
            return lines[0] if lines else read(name, *cuts).T

        names, own = self.spec.names, self.inner.span
        apart = (*range(0, 2 * len(own), 2), *range(1, 2 * len(own), 2))
        both = WeightSlice(2 * self.inner.full_size, range(2 * own.start, 2 * own.stop), apart)
        # Of the ranks that share an expert, only the first adds its last bias.
        biases = read(f"{names.gate}_bias", both), read(f"{names.down}_bias", self.width) * (own.start == 0)
        up, down = self.store.layer_quants
        return ExpertWeights(
            matrix(names.gate, up, self.width, both), matrix(names.down, down, self.inner, self.width), biases
        )

    def add_to(self, hidden: Tensor, x: Tensor, real: Tensor, adapters: Tensor | None) -> None:
        """While one micro-batch travels the other is computed, and the shared expert fills both gaps."""
        ops, store = self.ctx.backend, self.store
        ids, weights = ops.route(self.router(x, adapters), self.bias.weight if self.bias else None, self.spec.routing)
        if self.routed_experts is not None:
            ops.copy_to_buffer(ids, self.routed_experts)
        trips = []
        for dispatcher, share in zip(self.ctx.dispatchers, self.shares, strict=True):
            slots = ops.place(ids, real, store.copy_table[self.layer], store.token_counts[self.layer], share)
            tokens = RoutedTokens(x, slots, weights, math.ceil(len(x) / share[1]), adapters)
            trips.append(dispatcher.dispatch_and_combine(tokens, self._compute))
            next(trips[-1])
        inner = self.shared.intermediate(x, adapters) if self.shared else None
        for trip in trips:
            next(trip)
        shared = self.shared.down(inner, adapters) if self.shared else None
        if self.shared_gate and shared is not None:
            ops.scale_by_sigmoid(shared, self.shared_gate(x, adapters))

        # Each row is zero in all but its owner's sums, so who owned it changes no bit.
        routed, *others = (sums for trip in trips for sums in trip if sums is not None)
        for other in others:
            ops.add_partials(routed, other)
        self.ctx.sum_into(hidden, routed, rounded=True)
        if shared is not None:
            self.ctx.sum_into(hidden, shared, rounded=True)

    def _compute(self, x: Tensor, slots: Tensor, out: Tensor | None = None, adapters: Tensor | None = None) -> Tensor:
        updates = None
        if adapters is not None:
            gate_up, down = (self.ctx.lora_bank.lora_batch(site, adapters) for site in self.sites)
            updates = MoELoraBatch(gate_up, down, self.store.slot_experts[self.layer])
        return self.store.compute(self.layer, x, slots, out, updates)
