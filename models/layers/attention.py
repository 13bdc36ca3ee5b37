"""Multi-head and grouped-query attention over the paged KV cache, for one rank's heads."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from shoal.kernels.batch import Batch
from shoal.kernels.interface.attention import HeadNorms
from shoal.kernels.interface.shapes import Heads
from shoal.models.layers.caches import LayerCacheSpecs
from shoal.models.layers.context import LayerContext
from shoal.models.layers.linear import Linear
from shoal.models.layers.loadable import VectorWeight
from shoal.models.layers.qk_norm import QKNormAcrossHeads
from shoal.models.layers.query_scale import QueryScale
from shoal.models.layers.rope import RopeTables, narrow_rope_table, no_rotation, rope_channel_order
from shoal.models.loading.checkpoint import WeightSlice
from shoal.models.spec import LayerSpec

# Replaces dense attention. It takes the layer, the result of `project`, the queries after RoPE, the cache with this
# step's tokens stored, and the batch.
AttentionOverride = Callable[["SelfAttention", Tensor, Tensor, Tensor, Batch[Tensor]], Tensor]


def head_channels(heads: range, num_heads: int, head_size: int, first_head: int = 0) -> WeightSlice:
    """Returns the channels of `heads`, within a weight's dimension that has `num_heads` heads in all.

    `first_head` is added to each head's index. A fused QKV matrix needs that, since its keys follow its queries.
    """
    return WeightSlice(
        num_heads * head_size, range((first_head + heads.start) * head_size, (first_head + heads.stop) * head_size)
    )


class SelfAttention(nn.Module):
    """One rank's heads of an attention layer. `forward` stops before `o_proj`, which `DecoderLayer` applies."""

    def __init__(self, ctx: LayerContext, name: str, layer: LayerSpec, input_size: int) -> None:
        super().__init__()
        self.backend = ctx.backend
        shard = ctx.shard.with_heads_of(layer)
        spec = shard.spec
        self.attention_spec = Heads(
            len(shard.query_heads),
            len(shard.kv_heads),
            spec.head_size,
            layer.sliding_window,
            spec.scales.attention_soft_cap,
            spec.scales.attention,
            causal=not spec.encoder,
            # A layer that `sheds` keeps its KV in the hybrid cache, which frees pages as they leave the window.
            sheds=spec.uses_window_cache(layer) and ctx.backend.sheds and ctx.allows_hybrid_cache,
            coded=ctx.quant_plan.kv_cache_kind,  # the KV cache's quantization, or None if it is not quantized
            chunked=layer.is_chunked,
        )
        self.cache_specs: LayerCacheSpecs = (self.attention_spec,)
        # A layer that reads another's cache projects only queries, and so stores nothing.
        self.projected_heads = replace(self.attention_spec, kv=0) if layer.kv_layers_back else self.attention_spec
        self.rope_index = 1 if spec.sliding_window_rope and layer.sliding_window else 0  # into `RopeTables.tables`
        self.no_rotation = no_rotation(spec.head_size).to(ctx.backend.device) if layer.omits_rope else None
        self.attention_override: AttentionOverride | None = None
        self.lookahead: Tensor | None = None  # the decoder's buffer, if an image's tokens attend both ways here

        self._build_projections(ctx, name, layer, input_size)
        self.input_format = self.qkv_proj.input_format
        num_query_columns = len(shard.query_heads) * spec.head_size
        self.query_scale = QueryScale(ctx, layer.query_scale, num_query_columns) if layer.query_scale else None
        self.qk_norms = None
        self.sinks = None
        if layer.qk_norm:
            head = WeightSlice(spec.head_size, range(spec.head_size), rope_channel_order(spec))
            offset = spec.block.norm_offset
            self.q_norm = VectorWeight(ctx.backend, f"{name}.self_attn.q_norm.weight", head, offset=offset)
            self.k_norm = self.q_norm
            if self.projected_heads.kv:
                self.k_norm = VectorWeight(ctx.backend, f"{name}.self_attn.k_norm.weight", head, offset=offset)
            v_norm = torch.ones_like(self.k_norm.weight) if spec.block.value_norm else None
            self.qk_norms = HeadNorms(self.q_norm.weight, self.k_norm.weight, spec.norm_eps, v_norm)
        if layer.weightless_qk_norm:
            ones = torch.ones(spec.head_size, device=ctx.backend.device)
            self.qk_norms = HeadNorms(ones, ones, spec.norm_eps)
        self.norm_across_heads = None
        if layer.qk_norm_across_heads:
            (_, queries), (_, keys), _ = self.qkv_proj.parts
            self.norm_across_heads = QKNormAcrossHeads(ctx, f"{name}.self_attn", queries, keys, self.attention_spec)
        if spec.block.has_sinks:
            self.sinks = VectorWeight(
                ctx.backend, f"{name}.self_attn.sinks", WeightSlice(spec.num_query_heads, shard.query_heads)
            )

    def _build_projections(self, ctx: LayerContext, name: str, layer: LayerSpec, input_size: int) -> None:
        """Creates `qkv_proj`, `o_proj` and, for gated attention, `gate_proj`."""
        shard = ctx.shard.with_heads_of(layer)
        spec = shard.spec
        size = spec.head_size
        hidden_slice = WeightSlice.full(spec.hidden_size)
        order = rope_channel_order(spec)
        if spec.encoder:
            suffixes = list(spec.encoder.attention)
        else:
            suffixes = [f"{spec.block.attention}.{letter}_proj" for letter in "qkvo"]
        *qkv_names, output_name = (f"{name}.{suffix}" for suffix in suffixes)
        if layer.keys_as_values:  # a second copy of the key matrix gives them
            qkv_names[2] = qkv_names[1]

        attended = q = head_channels(shard.query_heads, spec.num_query_heads, size)
        k = v = head_channels(shard.kv_heads, spec.num_kv_heads, size)
        if spec.block.fused_qkv:
            qkv_names = [f"{name}.{spec.block.fused_qkv}"] * 3
            num_heads = spec.num_query_heads + 2 * spec.num_kv_heads
            q = head_channels(shard.query_heads, num_heads, size)
            k = head_channels(shard.kv_heads, num_heads, size, spec.num_query_heads)
            v = head_channels(shard.kv_heads, num_heads, size, spec.num_query_heads + spec.num_kv_heads)
        q = replace(q, permutation=order)
        k = replace(k, permutation=order)

        self.gate_proj = None
        if spec.block.gated_attention:  # in the query matrix, each head's queries are followed by its gates
            query_indices = [2 * head * size + i for head in shard.query_heads for i in order or range(size)]
            gate_indices = [(2 * head + 1) * size + i for head in shard.query_heads for i in range(size)]
            gates = WeightSlice.from_indices(2 * q.full_size, gate_indices)
            q = WeightSlice.from_indices(2 * q.full_size, query_indices)
            self.gate_proj = Linear(ctx, hidden_slice, [(qkv_names[0], gates)], bias=layer.qkv_bias)
        qkv_parts = list(zip(qkv_names, (q, k, v), strict=True))[: 1 if layer.kv_layers_back else 3]
        self.qkv_proj = Linear(ctx, WeightSlice.full(input_size), qkv_parts, bias=layer.qkv_bias)
        output_parts = [(output_name, hidden_slice)]
        self.o_proj = Linear(ctx, attended, output_parts, bias=layer.output_bias, gains=spec.scales.after_attention)

    @property
    def sink_logits(self) -> Tensor | None:
        """Returns each query head's attention-sink logit, if the model has sinks."""
        return self.sinks.weight if self.sinks else None

    def forward(
        self, x: Tensor, rope: RopeTables, caches: list[Tensor], batch: Batch[Tensor], lora_slots: Tensor | None
    ) -> Tensor:
        """Stores the tokens' keys and values, and returns their attention, [tokens, query heads * head size]."""
        qkv = self.project(x, lora_slots)
        if self.query_scale:
            self.query_scale.apply(qkv, batch.positions)
        table = narrow_rope_table(rope.tables[self.rope_index], self.attention_spec.size)
        if self.no_rotation is not None:
            table = self.no_rotation.expand_as(table)
        (cache,) = caches
        # A layer that `sheds` has its KV in the hybrid cache, which has slots and page tables of its own.
        batch = batch.for_hybrid_cache() if self.attention_spec.sheds else batch
        queries = self.backend.rope_store(
            qkv, table, self.qk_norms, self.projected_heads, cache, replace(batch, positions=rope.indices)
        )
        if self.attention_override:
            attended = self.attention_override(self, qkv, queries, cache, batch)
        else:
            attended = self.dense_attention(queries, cache, batch)
        if self.gate_proj:
            self.backend.sigmoid_gate(attended, self.gate_proj(x, lora_slots))
        return attended

    def project(self, x: Tensor, lora_slots: Tensor | None) -> Tensor:
        """Returns the tokens' queries, keys and values, as `Backend.rope_store` takes them."""
        qkv: Tensor = self.qkv_proj(x, lora_slots)
        if self.norm_across_heads:
            self.norm_across_heads(qkv)
        return qkv

    def dense_attention(self, queries: Tensor, cache: Tensor, batch: Batch[Tensor]) -> Tensor:
        """Returns the attention of `queries` to all the keys that they may see in `cache`."""
        if self.lookahead is not None:
            return self.backend.attention_with_lookahead(queries, self.attention_spec, cache, batch, self.lookahead)
        if self.sinks:
            return self.backend.attention_with_sinks(queries, self.attention_spec, cache, batch, self.sinks.weight)
        return self.backend.attention(queries, self.attention_spec, cache, batch)
