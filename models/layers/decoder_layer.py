"""One block of the native decoder, made of the modules that `layer_parts` chooses for it."""

import itertools
from typing import NamedTuple

from torch import Tensor, nn

from shoal.kernels.batch import Batch
from shoal.kernels.interface.shapes import CacheShape
from shoal.models.layers.caches import HYBRID_POOL, LayerCaches, cache_keys, pool_of
from shoal.models.layers.context import LayerContext
from shoal.models.layers.expert_store import ExpertStore
from shoal.models.layers.gemma4.layer_scalar import LayerScalar
from shoal.models.layers.gemma4.per_layer_input import EmbeddedTokens, PerLayerInput
from shoal.models.layers.layer_parts import LayerPartsBuilder
from shoal.models.layers.mlp import MLPTokens
from shoal.models.layers.norm import RMSNorm
from shoal.models.layers.residual import residual_streams_for
from shoal.models.layers.residual.ngram_embedding import NgramEmbedding
from shoal.models.layers.rope import RopeTables


class LayerInputs(NamedTuple):
    """All that one layer reads in one forward pass, besides the residual stream. `DecoderLayer.bind` makes it.

    The tensors are the pools' and the batch's own, or views of them, so a captured graph sees fixed addresses.
    """

    rope: RopeTables
    batch: Batch[Tensor]
    caches: list[list[Tensor]]  # for each of the layer's mixers
    ngram_states: Tensor | None  # if the layer has an n-gram embedding
    lora_slots: Tensor | None  # each token's adapter slot, or None in a step without adapters
    kept: MLPTokens  # the tokens that go on to the output projection and the MLP
    tokens: EmbeddedTokens | None  # for a model with per-layer inputs


class DecoderLayer(nn.Module):
    """One transformer block: attention, a recurrence or both, and then an MLP, each added to the residual stream."""

    def __init__(
        self,
        ctx: LayerContext,
        index: int,
        experts: ExpertStore | None,
        attention_norm: nn.Module | None = None,
        attention_input_size: int = 0,
    ) -> None:
        """A draft head passes its own `attention_norm`, whose result has `attention_input_size` channels."""
        super().__init__()
        self.backend = ctx.backend
        self.index = index
        spec = ctx.shard.spec
        name = spec.layer_name(index)
        layer = spec.layers[index]
        # Once the last layer has stored every token's KV, only the tokens in `batch.outputs` are still needed.
        self.keeps_only_outputs = index == len(spec.layers) - 1 and not spec.needs_whole_prompt

        self.streams = residual_streams_for(ctx)
        self.mixer_connection = self.streams.new_connection(name, "mixer")
        self.mlp_connection = self.streams.new_connection(name, "mlp")

        parts = LayerPartsBuilder(ctx, index, self.streams.includes_norms)
        self.mixers = parts.new_mixers(attention_norm, attention_input_size)  # each after the norm of its input
        self.mixer_modules = nn.ModuleList(itertools.chain(*self.mixers))  # so that `modules()` finds them

        # Pairs of cache key and spec. Attention and a recurrence have the same key, in different pools.
        self.cache_specs: list[tuple[int, CacheShape]] = []
        self._cache_locations: list[list[tuple[int, int]]] = []  # the pool and key of each cache of each mixer
        for _, mixer in self.mixers:
            specs = list(zip(cache_keys(index - layer.kv_layers_back), mixer.cache_specs, strict=False))
            self.cache_specs += specs
            self._cache_locations.append([(pool_of(cache_spec), key) for key, cache_spec in specs])

        self.ngram_embedding = None
        if layer.ngram_embedding:  # its states are the layer's second cache, since a recurrence has only one
            self.ngram_embedding = NgramEmbedding(ctx, name, layer.ngram_embedding)
            self.cache_specs.append((cache_keys(index)[1], self.ngram_embedding.shape.state))

        post_norms = spec.block.post_norms
        self.post_mixer_norm = RMSNorm(ctx, f"{name}.{post_norms[0]}") if post_norms else None
        self.post_mlp_norm = RMSNorm(ctx, f"{name}.{post_norms[1]}") if post_norms else None
        self.per_layer_input = PerLayerInput(ctx, index, spec.per_layer_input) if spec.per_layer_input else None
        self.scale = LayerScalar(ctx, f"{name}.{spec.block.layer_scalar}") if spec.block.layer_scalar else None
        self.mlp_norm, self.mlp = parts.new_mlp(experts)

    def forward(self, hidden: Tensor, inputs: LayerInputs) -> Tensor:
        """Returns the residual stream, float32 [tokens, stream_size], after this layer. `hidden` is overwritten."""
        if self.ngram_embedding and inputs.ngram_states is not None:
            self.ngram_embedding.add_to(hidden, inputs.ngram_states, inputs.batch, inputs.lora_slots)
        # With one residual stream, as most models have, `x` and `target` are `hidden`, and `gates` is empty.
        x, gates = self.mixer_connection.read(hidden)
        mixed = self._mix(x, inputs)  # a = attention(norm(h))
        if self.keeps_only_outputs:
            hidden, *mixed = (self.backend.select_rows(x, inputs.batch.outputs) for x in (hidden, *mixed))
            gates = [self.backend.select_rows(gate, inputs.batch.outputs) for gate in gates]
        with self.mixer_connection.update(hidden, gates) as target:
            self._add_mixed(target, mixed, inputs)  # h += o_proj(a)
        x, gates = self.mlp_connection.read(hidden)
        with self.mlp_connection.update(hidden, gates) as target:
            self._add_mlp(target, x, inputs)  # h += mlp(norm(h))
        self._add_per_layer_input(hidden, inputs)  # h += norm(project(gelu(gate(h)) * input))
        if self.scale:
            self.scale(hidden)  # h *= s
        return hidden

    def bind(
        self,
        rope: RopeTables,
        pools: LayerCaches,
        batch: Batch[Tensor],
        uses_lora: bool,
        tokens: EmbeddedTokens | None = None,
    ) -> LayerInputs:
        """Picks this layer's caches and other inputs out of those of the whole forward pass. It runs no kernel."""
        caches = [[pools[pool][key] for pool, key in locations] for locations in self._cache_locations]
        ngram_states = pools[HYBRID_POOL][cache_keys(self.index)[1]] if self.ngram_embedding else None
        lora_slots = batch.adapters if uses_lora else None
        # `batch.real` holds two counts that leave out padding: of the tokens, and then of the outputs.
        if self.keeps_only_outputs:
            kept = MLPTokens(batch.tokens, batch.outputs, batch.real[1:], batch.output_adapters if uses_lora else None)
        else:
            kept = MLPTokens(batch.tokens, None, batch.real, lora_slots)
        return LayerInputs(rope, batch, caches, ngram_states, lora_slots, kept, tokens)

    def _mix(self, hidden: Tensor, inputs: LayerInputs) -> list[Tensor]:
        """Returns each mixer's result, before its output projection. All the mixers read the same stream."""
        return [
            mixer(norm(hidden), inputs.rope, caches, inputs.batch, inputs.lora_slots)
            for (norm, mixer), caches in zip(self.mixers, inputs.caches, strict=True)
        ]

    def _add_mixed(self, hidden: Tensor, mixed: list[Tensor], inputs: LayerInputs) -> None:
        """Adds the mixers' projected results to `hidden`, through the post-norm if the model has one."""
        total = self.backend.zeros(hidden) if self.post_mixer_norm else hidden
        for (_, mixer), x in zip(self.mixers, mixed, strict=True):
            mixer.o_proj.add_to(total, x, inputs.kept.lora_slots)
        if self.post_mixer_norm:
            self.post_mixer_norm.add_to(hidden, total)

    def _add_mlp(self, hidden: Tensor, x: Tensor, inputs: LayerInputs) -> None:
        """Adds the MLP of `x`, if the layer has one, to `hidden`, through the post-norm if the model has one."""
        if not self.mlp:
            return
        total = self.backend.zeros(hidden) if self.post_mlp_norm else hidden
        self.mlp.add_to(total, self.mlp_norm(x), inputs.kept)
        if self.post_mlp_norm:
            self.post_mlp_norm.add_to(hidden, total)

    def _add_per_layer_input(self, hidden: Tensor, inputs: LayerInputs) -> None:
        """Adds this layer's own input for each token, if the model has such, to `hidden`."""
        if not (self.per_layer_input and inputs.tokens):
            return
        x = self.per_layer_input(inputs.tokens, inputs.lora_slots)
        if self.keeps_only_outputs:
            x = self.backend.select_rows(x, inputs.batch.outputs)
        self.per_layer_input.add_to(hidden, x, inputs.tokens.scratch, inputs.kept.lora_slots)
