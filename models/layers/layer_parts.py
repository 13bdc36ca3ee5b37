"""Chooses and builds the mixers, the MLP and the input norms that a layer's `LayerSpec` calls for."""

from torch import nn

from shoal.models.layers.attention import SelfAttention
from shoal.models.layers.block_attention import BlockSparseAttention
from shoal.models.layers.context import LayerContext
from shoal.models.layers.deepseek_v4.attention import CompressedAttention
from shoal.models.layers.deepseek_v4.hash_routing import HashMoELayer
from shoal.models.layers.embedding import encoder_norm_name
from shoal.models.layers.expert_store import ExpertStore
from shoal.models.layers.gemma4.branched_moe import BranchedMoELayer
from shoal.models.layers.mla import MLAAttention
from shoal.models.layers.mlp import GatedMLP, UngatedMLP, new_mlp
from shoal.models.layers.moe import InputWeightedMoELayer, LatentMoELayer, MoELayer
from shoal.models.layers.norm import LayerNorm, RMSNorm
from shoal.models.layers.recurrent.kimi_delta import KimiDeltaMixer
from shoal.models.layers.recurrent.mixer import RecurrentMixer
from shoal.models.spec import LayerSpec, MoESpec

# A mixer is the part of a layer through which a sequence's tokens affect each other.
TokenMixer = SelfAttention | MLAAttention | CompressedAttention | RecurrentMixer | KimiDeltaMixer

FeedForward = MoELayer | GatedMLP | UngatedMLP


class LayerPartsBuilder:
    """Builds the parts of the layer at `index`. With `streams_include_norms`, they need no input norms of their own."""

    def __init__(self, ctx: LayerContext, index: int, streams_include_norms: bool) -> None:
        self._ctx = ctx
        self._index = index
        self._streams_include_norms = streams_include_norms
        self._spec = ctx.shard.spec
        self._layer = self._spec.layers[index]
        self._name = self._spec.layer_name(index)

    def new_mixers(
        self, attention_norm: nn.Module | None, attention_input_size: int
    ) -> list[tuple[nn.Module, TokenMixer]]:
        """Returns the layer's attention, its recurrence, both or neither, each after the norm of its input."""
        spec = self._spec
        mixers: list[tuple[nn.Module, TokenMixer]] = []
        if self._layer.has_attention:
            attention = self._new_attention(attention_input_size or spec.hidden_size)
            mixers.append((attention_norm or self._new_mixer_norm(spec.scales.before_attention), attention))
        if self._layer.has_recurrence and spec.recurrent:
            norm = self._new_mixer_norm(spec.recurrent.input_gain)
            mixer_class = KimiDeltaMixer if spec.recurrent.is_kimi_delta else RecurrentMixer
            mixers.append((norm, mixer_class(self._ctx, self._name, spec.recurrent)))
        for norm, mixer in mixers:
            _quantize_for(norm, mixer)
        return mixers

    def new_mlp(self, experts: ExpertStore | None) -> tuple[nn.Module, FeedForward | None]:
        """Returns the norm of the MLP's input, and the MLP, which is None in a layer that has none."""
        if not self._layer.has_mlp:
            return nn.Identity(), None
        norm = self._new_mlp_norm()
        mlp = self._new_feed_forward(experts)
        _quantize_for(norm, mlp)
        return norm, mlp

    def _new_attention(self, input_size: int) -> TokenMixer:
        spec = self._spec
        if spec.mla:
            return MLAAttention(self._ctx, self._name, self._layer, spec.mla)
        if spec.compressed_attention:
            return CompressedAttention(self._ctx, self._name, self._layer, spec.compressed_attention)
        if self._layer.has_block_indexer and spec.block_indexer:
            return BlockSparseAttention(self._ctx, self._name, self._layer, spec.block_indexer)
        return SelfAttention(self._ctx, self._name, self._layer, input_size)

    def _new_feed_forward(self, experts: ExpertStore | None) -> FeedForward:
        ctx = self._ctx
        spec = self._spec
        layer = self._layer
        if spec.encoder:
            return UngatedMLP(ctx, self._name, (spec.encoder.up, spec.encoder.down), True, ctx.backend.gelu)
        if layer.is_moe and spec.moe and experts:
            store_layer = ctx.shard.moe_layers.index(spec.moe_layers.index(self._index))
            return _moe_class(layer, spec.moe)(ctx, self._name, spec.moe, experts, store_layer)
        intermediate_size = layer.intermediate_size or spec.intermediate_size
        return new_mlp(ctx, self._name, spec.block.mlp, intermediate_size, layer.mlp_bias)

    def _new_mixer_norm(self, factor: float) -> nn.Module:
        spec = self._spec
        if self._streams_include_norms:
            return nn.Identity()
        if spec.encoder:
            return LayerNorm(self._ctx, encoder_norm_name(spec, spec.encoder, self._index))
        return RMSNorm(self._ctx, f"{self._name}.{spec.block.input_norm}", factor)

    def _new_mlp_norm(self) -> nn.Module:
        spec = self._spec
        if self._streams_include_norms:
            return nn.Identity()
        if spec.encoder:
            return LayerNorm(self._ctx, f"{self._name}.{spec.encoder.attention_norm}")
        if self._layer.is_moe and spec.moe and spec.moe.has_branch_norms:
            return nn.Identity()  # each branch has its own
        return RMSNorm(self._ctx, f"{self._name}.{spec.block.mlp_norm}")


def _moe_class(layer: LayerSpec, moe: MoESpec) -> type[MoELayer]:
    if layer.routes_by_token:
        return HashMoELayer
    if moe.has_branch_norms:
        return BranchedMoELayer
    if moe.latent_size:
        return LatentMoELayer
    return InputWeightedMoELayer if moe.weighs_inputs else MoELayer


def _quantize_for(norm: nn.Module, reader: TokenMixer | FeedForward) -> None:
    """Has a norm that can do so quantize its output for the matrix product after it."""
    if isinstance(norm, RMSNorm):
        norm.quantize_as = reader.input_format
