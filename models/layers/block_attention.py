"""Grouped-query attention over the blocks of keys that a learned indexer chooses, as in MiniMax M3 and Qwen 4."""

from dataclasses import replace

from torch import Tensor, nn

from shoal.kernels.batch import Batch
from shoal.kernels.interface.attention import HeadNorms
from shoal.kernels.interface.shapes import RowCacheShape
from shoal.models.layers.attention import SelfAttention, head_channels
from shoal.models.layers.context import LayerContext
from shoal.models.layers.linear import Linear
from shoal.models.layers.loadable import VectorWeight
from shoal.models.layers.rope import RopeTables
from shoal.models.loading.checkpoint import WeightSlice
from shoal.models.spec import BlockIndexerSpec, LayerSpec


class BlockIndexer(nn.Module):
    """Chooses the blocks of keys that each token attends to. Every rank caches the one index key of each token.

    Its matrix is never quantized, since a small error may change a choice.
    """

    def __init__(self, ctx: LayerContext, layer: str, indexer: BlockIndexerSpec) -> None:
        super().__init__()
        self.backend = ctx.backend
        spec = ctx.shard.spec
        self.selection = spec.block_selection(len(ctx.shard.kv_heads))
        self.cache_spec = RowCacheShape(ctx.backend.page_size, self.selection.row_size)

        key = WeightSlice.full(indexer.head_size)
        if indexer.query == indexer.key:
            parts = [(f"{layer}.{indexer.query}", WeightSlice.full((indexer.num_heads + 1) * indexer.head_size))]
        else:
            heads = range(indexer.num_heads) if indexer.pools_keys else ctx.shard.kv_heads
            queries = head_channels(heads, indexer.num_heads, indexer.head_size)
            parts = [(f"{layer}.{indexer.query}", queries), (f"{layer}.{indexer.key}", key)]
        self.qk_proj = Linear(ctx, WeightSlice.full(spec.hidden_size), parts, role="exact")
        offset = spec.block.norm_offset
        self.q_norm = VectorWeight(ctx.backend, f"{layer}.{indexer.query_norm}.weight", key, offset=offset)
        self.k_norm = VectorWeight(ctx.backend, f"{layer}.{indexer.key_norm}.weight", key, offset=offset)
        self.norms = HeadNorms(self.q_norm.weight, self.k_norm.weight, spec.norm_eps)

    def forward(
        self, x: Tensor, rope: RopeTables, cache: Tensor, batch: Batch[Tensor], lora_slots: Tensor | None
    ) -> Tensor:
        """Stores the tokens' index keys, and returns their blocks as `BlockAttentionOps.choose_blocks` does."""
        ops = self.backend.block_attention_ops()
        qk = self.qk_proj(x, lora_slots)
        rope_batch = replace(batch, positions=rope.indices)
        queries = ops.store_index_keys(qk, rope.tables[0], self.norms, self.selection, cache, rope_batch)
        return ops.choose_blocks(queries, self.selection, cache, batch)


class BlockSparseAttention(SelfAttention):
    """One rank's heads of an attention layer in which a token sees only its chosen blocks and its latest keys."""

    def __init__(self, ctx: LayerContext, name: str, layer: LayerSpec, indexer: BlockIndexerSpec) -> None:
        super().__init__(ctx, name, layer, ctx.shard.spec.hidden_size)
        self.indexer = BlockIndexer(ctx, name, indexer)
        self.cache_specs += (self.indexer.cache_spec,)

    def forward(
        self, x: Tensor, rope: RopeTables, caches: list[Tensor], batch: Batch[Tensor], lora_slots: Tensor | None
    ) -> Tensor:
        """Stores the tokens' keys, values and index keys, and returns their attention, [tokens, heads * head size]."""
        backend = self.backend
        heads = self.attention_spec
        kv_cache, index_cache = caches
        qkv = self.qkv_proj(x, lora_slots)
        rope_batch = replace(batch, positions=rope.indices)
        queries = backend.rope_store(qkv, rope.tables[0], self.qk_norms, heads, kv_cache, rope_batch)
        blocks = self.indexer(x, rope, index_cache, batch, lora_slots)
        selection = self.indexer.selection
        attended = backend.block_attention_ops().block_attention(queries, blocks, selection, heads, kv_cache, batch)
        if self.gate_proj:
            backend.sigmoid_gate(attended, self.gate_proj(x, lora_slots))
        return attended
