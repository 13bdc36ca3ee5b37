"""A mixture-of-experts (MoE) layer: its router, its shared expert, and the loading and dispatch of routed experts."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from shoal.kernels.distributed.token_dispatcher import RoutedTokens
from shoal.kernels.interface.lora import MoELoraBatch
from shoal.models.layers.context import LayerContext
from shoal.models.layers.expert_store import ExpertStore, ExpertWeights
from shoal.models.layers.linear import Linear
from shoal.models.layers.loadable import LoadableModule, WeightParts
from shoal.models.layers.mlp import MLPTokens, gate_up_parts, new_mlp
from shoal.models.layers.router import ExpertChoice, TopKRouter
from shoal.models.loading.checkpoint import Checkpoint, PlannedRead, WeightSlice
from shoal.models.lora.bank import LoraSite
from shoal.models.quantization.plan import LayerQuant
from shoal.models.quantization.reading import MatrixParts, read_matrix
from shoal.models.quantization.tensors import QuantizedHeader
from shoal.models.quantization.unpacking import CPU
from shoal.models.spec import MoESpec


def _expert_gate_up_parts(layer: str, spec: MoESpec, channels: WeightSlice) -> WeightParts:
    """Does what `gate_up_parts` does, for a routed expert. Gate and up channels that alternate are read gates first."""
    if not spec.interleaved:
        return gate_up_parts(layer, spec.names, channels)
    span = range(2 * channels.span.start, 2 * channels.span.stop)
    gates_first = (*range(0, len(span), 2), *range(1, len(span), 2))
    return [(f"{layer}.{spec.names.gate}", WeightSlice(2 * channels.full_size, span, gates_first))]


class MoELayer(LoadableModule):
    """Takes the place of a layer's MLP. The routed experts' weights are in the rank's `ExpertStore`."""

    routed_experts: Tensor | None = None  # [max tokens, top_k]: where each pass records its tokens' experts

    def __init__(
        self,
        ctx: LayerContext,
        name: str,
        spec: MoESpec,
        store: ExpertStore,
        layer: int,
        router: nn.Module | None = None,
    ) -> None:
        """Builds the router and the shared expert. `layer` is this layer's index in `store`.

        A family may pass its own `router`, which returns an `ExpertChoice`. `add_to` calls it as it does `TopKRouter`.
        If it needs other inputs than the experts', override `add_to`, and pass its result to `add_chosen`.
        """
        super().__init__()
        self.ctx = ctx
        self.name = name
        self.spec = spec
        self.store = store
        self.layer = layer
        self.input_format = store.layer_quants[0].quant_format
        self.hidden_slice = WeightSlice.full(ctx.shard.spec.hidden_size)
        self.expert_slice = WeightSlice.full(ctx.shard.spec.expert_width)  # of a routed expert's inputs and results
        channels = WeightSlice(spec.intermediate_size, ctx.shard.expert_channels)
        self.channels = channels
        self._gate_up_parts = _expert_gate_up_parts(name, spec, channels)
        self.router = router or TopKRouter(ctx, name, spec)
        self.shared = None
        self.shared_gate = None
        if spec.shared_intermediate_size and spec.shared_names:
            self.shared = new_mlp(ctx, name, spec.shared_names, spec.shared_intermediate_size)
        if spec.shared_gate:
            self.shared_gate = Linear(
                ctx, self.hidden_slice, [(f"{name}.{spec.shared_gate}", WeightSlice.full(1))], role="exact"
            )

        # A rank has an adapter's factors for every expert, so that experts can move without them.
        stack = f"{name}.experts"
        up_parts = [(f"{stack}.{part}", channels) for part in spec.names.by_part if part != "down"]
        gate_up = LoraSite(self.expert_slice, up_parts, spec.num_experts)
        down = LoraSite(channels, [(f"{stack}.down", self.expert_slice)], spec.num_experts)
        self.lora_sites = ctx.lora_bank.add_site(gate_up), ctx.lora_bank.add_site(down)

        # An engine's tensor-parallel ranks all have the same tokens. Under expert parallelism they divide them
        # round-robin, as do the micro-batches. A share is (its index, the number of shares).
        layout = ctx.shard.layout
        num_micro_batches = len(ctx.dispatchers)
        part = ctx.shard.coords.tp_rank if layout.expert_parallel else 0
        parts = layout.tp_size if layout.expert_parallel else 1
        self.token_shares = [
            (micro_batch * parts + part, num_micro_batches * parts) for micro_batch in range(num_micro_batches)
        ]

    def tensor_names(self) -> Iterable[str]:
        names = self.spec.names
        suffixes = ("", "_bias", ".weight")
        matrices = (name.format(e) for e in range(self.spec.num_experts) for name in names.by_part.values())
        return (f"{self.name}.{matrix}{suffix}" for matrix in matrices for suffix in suffixes)

    def planned_reads(self) -> Iterable[PlannedRead]:
        for expert in self.store.local_experts(self.layer):
            for parts in self._expert_reads(expert):
                yield from parts

    def load(self, checkpoint: Checkpoint) -> None:
        for slot, expert in enumerate(self.store.local_experts(self.layer)):
            self.store.load_expert(self.layer, slot, self._read_expert(checkpoint, expert))

    def _expert_reads(self, expert: int) -> tuple[MatrixParts, MatrixParts]:
        """Returns the slices that hold this rank's channels of one expert: its gate and up matrix, and its down matrix.

        They are of the expert's own tensors, or of the stacks of all experts.
        """
        spec = self.spec
        outer = [] if "{}" in spec.names.up else [WeightSlice(spec.num_experts, range(expert, expert + 1))]

        def part(name: str, inputs: WeightSlice, outputs: WeightSlice) -> PlannedRead:
            if spec.stores_inputs_first:
                return name.format(expert), (*outer, inputs, outputs)
            suffix = "" if spec.omits_weight_suffix else ".weight"
            return name.format(expert) + suffix, (*outer, outputs, inputs)

        gate_up = [part(name, self.expert_slice, outputs) for name, outputs in self._gate_up_parts]
        return gate_up, [part(f"{self.name}.{spec.names.down}", self.channels, self.expert_slice)]

    def _read_expert(self, checkpoint: Checkpoint, expert: int) -> ExpertWeights:
        """Reads this rank's channels of one expert."""

        def read(parts: MatrixParts, layer_quant: LayerQuant) -> Tensor:
            if self.spec.stores_inputs_first:
                return self._read_transposed(checkpoint, layer_quant, parts)
            return read_matrix(checkpoint, self.ctx.backend, layer_quant, parts)

        def read_bias(parts: MatrixParts) -> Tensor:
            ((name, (outer, _, outputs)),) = parts
            return checkpoint.read(f"{name}_bias", outer, outputs)[0]

        gate_up, down = self._expert_reads(expert)
        up_quant, down_quant = self.store.layer_quants
        matrices = read(gate_up, up_quant), read(down, down_quant)
        if not self.spec.has_biases:
            return ExpertWeights(*matrices)
        # Of the ranks that share an expert, only the first adds its last bias.
        return ExpertWeights(*matrices, (read_bias(gate_up), read_bias(down) * (self.channels.span.start == 0)))

    def _read_transposed(self, checkpoint: Checkpoint, layer_quant: LayerQuant, parts: MatrixParts) -> Tensor:
        """Does what `read_matrix` does, for `parts` of one matrix of a stack [experts, inputs, outputs]."""
        stack = parts[0][0]
        header = checkpoint.headers.get(stack)
        if layer_quant.uses_checkpoint_codes and isinstance(header, QuantizedHeader) and header.is_transposed:
            return read_matrix(checkpoint, self.ctx.backend, layer_quant, parts)
        device = self.ctx.backend.device if checkpoint.is_quantized(stack) else CPU
        return torch.cat([checkpoint.read(name, *slices, device=device)[0].T for name, slices in parts])

    def add_to(self, hidden: Tensor, x: Tensor, tokens: MLPTokens) -> None:
        """Routes the tokens `x`, runs their experts, and adds the weighted results to `hidden`."""
        self.add_chosen(hidden, x, self.router(x, tokens.lora_slots), tokens.num_real, tokens.lora_slots)

    def add_chosen(
        self, hidden: Tensor, x: Tensor, choice: ExpertChoice, num_real_tokens: Tensor, lora_slots: Tensor | None
    ) -> None:
        """Runs the tokens `x` through the experts of `choice` and the shared one, and adds the results to `hidden`.

        Each exchange is a generator that dispatches, then computes and sends back, then gives the sums. So one
        micro-batch is computed while the other travels, and the shared expert fills both waits.
        """
        backend = self.ctx.backend
        store = self.store
        ids = choice.ids
        expert_inputs, weights = self._expert_inputs(x, choice.weights, lora_slots)
        if self.routed_experts is not None:
            backend.copy_to_buffer(ids, self.routed_experts)

        exchanges = []
        for dispatcher, share in zip(self.ctx.dispatchers, self.token_shares, strict=True):
            slots = backend.place(
                ids, num_real_tokens, store.copy_table[self.layer], store.token_counts[self.layer], share
            )
            tokens = RoutedTokens(expert_inputs, slots, weights, math.ceil(len(x) / share[1]), lora_slots)
            exchanges.append(dispatcher.dispatch_and_combine(tokens, self._compute))
            next(exchanges[-1])
        shared_intermediate = self.shared.intermediate(x, lora_slots) if self.shared else None
        for exchange in exchanges:
            next(exchange)
        shared = self.shared.down(shared_intermediate, lora_slots) if self.shared else None
        if self.shared_gate and shared is not None:
            backend.scale_by_sigmoid(shared, self.shared_gate(x, lora_slots))

        # A token's row is zero in every share but one, so which share it fell in changes no bit.
        routed, *others = (sums for exchange in exchanges for sums in exchange if sums is not None)
        for other in others:
            backend.add_partials(routed, other)
        self._add_routed(hidden, routed, lora_slots)
        if shared is not None:
            self.ctx.sum_into(hidden, shared, rounded=True)

    def _expert_inputs(self, x: Tensor, weights: Tensor, lora_slots: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the activation that the routed experts read, and the weights by which their results are summed."""
        return x, weights

    def _add_routed(self, hidden: Tensor, routed: Tensor, lora_slots: Tensor | None) -> None:
        """Adds the sum over the ranks of `routed`, this rank's part of the experts' weighted results, to `hidden`."""
        self.ctx.sum_into(hidden, routed, rounded=True)

    def _compute(self, x: Tensor, slots: Tensor, out: Tensor | None = None, adapters: Tensor | None = None) -> Tensor:
        """Runs this rank's experts on the tokens that the dispatcher delivered. It is an `ExpertFn`."""
        lora = None
        if adapters is not None:
            gate_up, down = (self.ctx.lora_bank.lora_batch(site, adapters) for site in self.lora_sites)
            lora = MoELoraBatch(gate_up, down, self.store.slot_experts[self.layer])
        return self.store.compute(self.layer, x, slots, out, lora)


class LatentMoELayer(MoELayer):
    """Nemotron 3's latent MoE: the routed experts work on a narrow projection of each token, which is all that travels.

    The router and the shared expert read the token itself. Every rank has the whole of both projections.
    """

    def __init__(self, ctx: LayerContext, name: str, spec: MoESpec, store: ExpertStore, layer: int) -> None:
        super().__init__(ctx, name, spec, store, layer)
        assert spec.latent_names
        self.to_latent = Linear(ctx, self.hidden_slice, [(f"{name}.{spec.latent_names.down}", self.expert_slice)])
        self.from_latent = Linear(ctx, self.expert_slice, [(f"{name}.{spec.latent_names.up}", self.hidden_slice)])
        self.input_format = self.to_latent.input_format

    def _expert_inputs(self, x: Tensor, weights: Tensor, lora_slots: Tensor | None) -> tuple[Tensor, Tensor]:
        return self.ctx.backend.activation(self.to_latent(x, lora_slots)), weights

    def _add_routed(self, hidden: Tensor, routed: Tensor, lora_slots: Tensor | None) -> None:
        # The projection is linear, so each rank applies it to its own part of the sum.
        self.from_latent.add_to(hidden, self.ctx.backend.activation(routed), lora_slots)


class InputWeightedMoELayer(MoELayer):
    """Llama 4's MoE, in which a token has one expert, and the routing weight scales that expert's input."""

    def _expert_inputs(self, x: Tensor, weights: Tensor, lora_slots: Tensor | None) -> tuple[Tensor, Tensor]:
        return self.ctx.backend.weigh_inputs(x, weights)
