"""Per-layer embeddings, by which Gemma 4 E2B and E4B give each layer an input of its own for each token."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from shoal.kernels.batch import IMAGE_PLACEHOLDER_TOKEN
from shoal.models.layers.context import LayerContext
from shoal.models.layers.linear import Linear
from shoal.models.layers.loadable import VectorWeight
from shoal.models.layers.norm import RMSNorm
from shoal.models.loading.checkpoint import WeightSlice
from shoal.models.spec import PerLayerInputSpec

_MIX_GAIN = 0.5**0.5  # of the sum of an input's two parts


class EmbeddedTokens(NamedTuple):
    """What every layer's input is made from in one forward pass."""

    ids: Tensor  # int32 [tokens]
    embeddings: Tensor  # an activation [tokens, hidden_size], with the features of any images
    scratch: Tensor  # float32 [max tokens, 2 * the input's size], at a fixed address


class PerLayerInput(nn.Module):
    """Computes `h += norm(output(activation(gate(h)) * input))`. Every tensor-parallel rank has all of it.

    A token's input is its row of a table, plus a norm of a projection of its embedding. The checkpoint has one table
    and one projection for all layers, of which this holds one layer's channels.
    """

    def __init__(self, ctx: LayerContext, index: int, input_spec: PerLayerInputSpec) -> None:
        super().__init__()
        self.backend = ctx.backend
        spec = ctx.shard.spec
        name = spec.layer_name(index)
        size = input_spec.size
        self.size = size
        self.activation = spec.block.activation
        self.image_token_row = input_spec.image_token_row
        hidden_slice = WeightSlice.full(spec.hidden_size)
        input_slice = WeightSlice.full(size)
        channels = WeightSlice(len(spec.layers) * size, range(index * size, (index + 1) * size))

        table_parts = [(f"{spec.prefix}embed_tokens_per_layer", WeightSlice.full(spec.vocab_size))]
        self.table = Linear(ctx, channels, table_parts, adapted_as=[], role="embedding_or_head")
        self.table_gain = size**0.5 * _MIX_GAIN
        self.projection = Linear(ctx, hidden_slice, [(f"{spec.prefix}per_layer_model_projection", channels)])
        norm_name = f"{spec.prefix}per_layer_projection_norm.weight"
        self.projection_norm = VectorWeight(ctx.backend, norm_name, input_slice, _MIX_GAIN)
        # The model divides the projection by the root of the hidden size, which only the norm's epsilon notices.
        self.projection_eps = spec.norm_eps * spec.hidden_size
        self.gate = Linear(ctx, hidden_slice, [(f"{name}.per_layer_input_gate", input_slice)])
        self.output = Linear(ctx, input_slice, [(f"{name}.per_layer_projection", hidden_slice)])
        self.output_norm = RMSNorm(ctx, f"{name}.post_per_layer_input_norm")

    def add_to(self, hidden: Tensor, inputs: Tensor, scratch: Tensor, lora_slots: Tensor | None) -> None:
        """Adds the gated `inputs`, which are `forward`'s rows for the tokens of `hidden`, to `hidden`."""
        backend = self.backend
        gates, values = scratch.split(self.size, 1)  # side by side, as `Backend.gate` takes them
        backend.copy_to_buffer(self.gate(backend.activation(hidden), lora_slots), gates)
        backend.copy_to_buffer(inputs, values)
        gated = backend.gate(backend.copy_from_buffer(scratch, hidden), self.activation)
        self.output_norm.add_to(hidden, self.output(gated, lora_slots))

    def forward(self, tokens: EmbeddedTokens, lora_slots: Tensor | None) -> Tensor:
        """Returns the tokens' inputs to this layer, float32 [tokens, size]."""
        backend = self.backend
        inputs = backend.embed_shard(tokens.ids, self.table.matrix, 0, self.table_gain)
        if self.image_token_row is not None:  # a second lookup, in which only the tokens of images find a row
            first_id = IMAGE_PLACEHOLDER_TOKEN - self.image_token_row
            backend.add_partials(inputs, backend.embed_shard(tokens.ids, self.table.matrix, first_id, self.table_gain))
        projected = self.projection(tokens.embeddings, lora_slots)
        backend.add_normed(inputs, projected, self.projection_norm.weight, self.projection_eps)
        return inputs


class EmbeddedTokensSource:
    """Makes each forward pass's `EmbeddedTokens`."""

    def __init__(self, ctx: LayerContext, input_spec: PerLayerInputSpec, max_tokens: int) -> None:
        self._backend = ctx.backend
        self._scratch = torch.zeros(max_tokens, 2 * input_spec.size, device=ctx.backend.device)

    def __call__(self, ids: Tensor, hidden: Tensor) -> EmbeddedTokens:
        """`hidden` is the residual stream before the first layer."""
        copy = self._backend.zeros(hidden)  # in float32, `activation` may return its argument, which layers overwrite
        self._backend.add_partials(copy, hidden)
        return EmbeddedTokens(ids, self._backend.activation(copy), self._scratch)
