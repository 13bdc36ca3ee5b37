"""Dense MLPs, with their intermediate channels sharded among the tensor-parallel ranks."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from shoal.kernels.interface.shapes import SILU
from shoal.models.layers.context import LayerContext
from shoal.models.layers.linear import Linear
from shoal.models.layers.loadable import WeightParts
from shoal.models.loading.checkpoint import WeightSlice
from shoal.models.spec import MLPNames


class MLPTokens(NamedTuple):
    """What any MLP or MoE layer may need to know of the tokens that it is given, besides their activations."""

    batch_ids: Tensor  # the ids of all the batch's tokens
    rows: Tensor | None  # which of those the MLP is given, or None for all
    num_real: Tensor  # its first element is the number of tokens given, without padding
    lora_slots: Tensor | None  # each given token's adapter slot, or None in a step without adapters


def gate_up_parts(layer: str, names: MLPNames, channels: WeightSlice) -> WeightParts:
    """Returns the parts that hold these `channels` of an MLP's gate and up projections, which may be one matrix.

    An ungated MLP has only the latter.
    """
    gate = f"{layer}.{names.gate}"
    up = f"{layer}.{names.up}"
    if not names.gate:
        return [(up, channels)]
    if gate != up:
        return [(gate, channels), (up, channels)]
    up_span = range(channels.full_size + channels.span.start, channels.full_size + channels.span.stop)
    return [
        (gate, WeightSlice(2 * channels.full_size, channels.span)),
        (up, WeightSlice(2 * channels.full_size, up_span)),
    ]


class UngatedMLP(nn.Module):
    """An MLP that computes `down(activation(up(x)))`."""

    def __init__(
        self,
        ctx: LayerContext,
        layer: str,
        suffixes: tuple[str, str],
        bias: bool,
        activation: Callable[[Tensor], Tensor],
        intermediate_size: int = 0,
    ) -> None:
        """The `intermediate_size` defaults to the model's."""
        super().__init__()
        self.activation = activation
        spec = ctx.shard.spec
        up, down = (f"{layer}.{suffix}" for suffix in suffixes)
        hidden_slice = WeightSlice.full(spec.hidden_size)
        intermediate_size = intermediate_size or spec.intermediate_size
        channels = WeightSlice(intermediate_size, ctx.shard.mlp_channels(intermediate_size))
        self.up = Linear(ctx, hidden_slice, [(up, channels)], bias=bias)
        self.down = Linear(ctx, channels, [(down, hidden_slice)], bias=bias)
        self.input_format = self.up.input_format

    def add_to(self, hidden: Tensor, x: Tensor, tokens: MLPTokens) -> None:
        """Adds the MLP of `x` to `hidden`."""
        self.down.add_to(hidden, self.intermediate(x, tokens.lora_slots), tokens.lora_slots)

    def intermediate(self, x: Tensor, lora_slots: Tensor | None) -> Tensor:
        """Returns the input of the down projection, [tokens, this rank's intermediate channels]."""
        return self.activation(self.up(x, lora_slots))


class GatedMLP(nn.Module):
    """An MLP that computes `down(activation(gate(x)) * up(x))`."""

    def __init__(
        self, ctx: LayerContext, layer: str, names: MLPNames, intermediate_size: int, bias: bool = False
    ) -> None:
        super().__init__()
        hidden_slice = WeightSlice.full(ctx.shard.spec.hidden_size)
        channels = WeightSlice(intermediate_size, ctx.shard.mlp_channels(intermediate_size))
        self.backend = ctx.backend
        self.gate = ctx.shard.spec.block.activation
        scales = ctx.shard.spec.scales
        gains = [scales.gate] * len(channels) + [1.0] * len(channels)
        fused = self.gate == SILU and scales.gate == 1
        self.gate_up = Linear(
            ctx, hidden_slice, gate_up_parts(layer, names, channels), bias=bias, gated=fused, gains=gains
        )
        self.down = Linear(ctx, channels, [(f"{layer}.{names.down}", hidden_slice)], bias=bias, gains=scales.after_mlp)
        self.input_format = self.gate_up.input_format

    def add_to(self, hidden: Tensor, x: Tensor, tokens: MLPTokens) -> None:
        """Adds the MLP of `x` to `hidden`."""
        self.down.add_to(hidden, self.intermediate(x, tokens.lora_slots), tokens.lora_slots)

    def intermediate(self, x: Tensor, lora_slots: Tensor | None) -> Tensor:
        """Returns the input of the down projection, [tokens, this rank's intermediate channels]."""
        quantize_as = self.down.input_format
        if self.gate_up.matrix.gated:
            return self.gate_up.gated_product(x, lora_slots, quantize_as)
        product = self.gate_up(x, lora_slots)
        return self.backend.gate_for(product, self.gate, quantize_as)


def new_mlp(
    ctx: LayerContext, layer: str, names: MLPNames, intermediate_size: int, bias: bool = False
) -> GatedMLP | UngatedMLP:
    """Builds a decoder's MLP. If `names` has no gate, its activation is the square of ReLU."""
    if names.gate:
        return GatedMLP(ctx, layer, names, intermediate_size, bias)
    return UngatedMLP(ctx, layer, (names.up, names.down), bias, ctx.backend.squared_relu, intermediate_size)
