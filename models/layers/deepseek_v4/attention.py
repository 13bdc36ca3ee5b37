"""DeepSeek-V4's attention: a sliding window, compressed entries for the whole past, and a grouped output projection.

Only the entries are in the main pool. A recent token's key, and what it will add to an entry, are in the hybrid cache.
They are kept for each token, and not as running sums, so a sequence can drop draft tokens or resume after any page.
"""

from torch import Tensor, nn

from shoal.kernels.batch import Batch
from shoal.kernels.interface.compressed_attention import VisibleEntries
from shoal.kernels.interface.latent_attention import LatentNorm
from shoal.kernels.interface.shapes import RowCacheShape
from shoal.models.layers.attention import head_channels
from shoal.models.layers.caches import LayerCacheSpecs
from shoal.models.layers.context import LayerContext
from shoal.models.layers.deepseek_v4.compressor import Compressor, EntryIndexer
from shoal.models.layers.linear import Linear
from shoal.models.layers.loadable import VectorWeight
from shoal.models.layers.rope import RopeTables
from shoal.models.loading.checkpoint import WeightSlice
from shoal.models.spec import CompressedAttentionSpec, KeyCompression, LayerSpec


class GroupedOutputProjection(nn.Module):
    """Takes each group of heads through a matrix of its own, and then all groups through a second one.

    Where ranks share a group, each has that group's columns of the second matrix, and their results add up.
    """

    def __init__(self, ctx: LayerContext, name: str, spec: CompressedAttentionSpec) -> None:
        super().__init__()
        self.backend = ctx.backend
        shard = ctx.shard
        group_size = shard.spec.num_query_heads // spec.num_output_groups
        first_head = shard.query_heads.start % group_size
        heads_in_group = range(first_head, min(group_size, first_head + len(shard.query_heads)))
        inputs = head_channels(heads_in_group, group_size, spec.head_size)
        ranks = head_channels(shard.output_groups, spec.num_output_groups, spec.o_lora_rank)
        self.by_group = Linear(ctx, inputs, [(f"{name}.o_a_proj", ranks)], adapted_as=[], role="exact")
        self.joined = Linear(ctx, ranks, [(f"{name}.o_b_proj", WeightSlice.full(shard.spec.hidden_size))])

    def add_to(self, hidden: Tensor, x: Tensor, lora_slots: Tensor | None) -> None:
        """Adds the projection of the heads `x`, summed over the tensor-parallel ranks, to `hidden`."""
        self.joined.add_to(hidden, self.backend.linear_by_head(x, self.by_group.matrix), lora_slots)


class CompressedAttention(nn.Module):
    """One rank's heads of such a layer. Every rank computes and caches all the keys and entries."""

    def __init__(self, ctx: LayerContext, name: str, layer: LayerSpec, spec: CompressedAttentionSpec) -> None:
        super().__init__()
        self.backend = ctx.backend
        self.ops = ctx.backend.compressed_attention_ops()
        self.spec = spec
        shard = ctx.shard
        name = f"{name}.self_attn"
        self.eps = shard.spec.norm_eps
        self.rope_index = 0 if layer.compression else 1  # into `RopeTables.tables`
        hidden_slice = WeightSlice.full(shard.spec.hidden_size)
        q_latent = WeightSlice.full(spec.q_lora_rank)
        key = WeightSlice.full(spec.head_size)
        queries = head_channels(shard.query_heads, shard.spec.num_query_heads, spec.head_size)
        self.q_down = Linear(ctx, hidden_slice, [(f"{name}.q_a_proj", q_latent)])
        self.q_norm = VectorWeight(ctx.backend, f"{name}.q_a_norm.weight", q_latent)
        self.q = Linear(ctx, q_latent, [(f"{name}.q_b_proj", queries)])
        self.kv = Linear(ctx, hidden_slice, [(f"{name}.kv_proj", key)])
        self.kv_norm = VectorWeight(ctx.backend, f"{name}.kv_norm.weight", key)
        heads = WeightSlice(shard.spec.num_query_heads, shard.query_heads)
        self.sinks = VectorWeight(ctx.backend, f"{name}.sinks", heads)
        self.o_proj = GroupedOutputProjection(ctx, name, spec)
        self.input_format = self.kv.input_format

        page_size = ctx.backend.page_size
        self.sheds = shard.spec.uses_window_cache(layer) and ctx.backend.sheds and ctx.allows_hybrid_cache
        self.cache_specs: LayerCacheSpecs = (RowCacheShape(page_size, spec.token_size(layer.compression), self.sheds),)
        self.past = None
        if layer.compression:
            self.past = CompressedPast(ctx, f"{name}.compressor", spec, layer.compression)
            num_entries = layer.compression.entries_per_page(page_size)
            self.cache_specs += (RowCacheShape(num_entries, spec.entry_size(layer.compression)),)

    def forward(
        self, x: Tensor, rope: RopeTables, caches: list[Tensor], batch: Batch[Tensor], lora_slots: Tensor | None
    ) -> Tensor:
        """Stores the tokens and the entries that they complete, and returns their attention, [tokens, heads * size]."""
        size = self.spec.head_size
        rotations = rope.tables[self.rope_index]
        token_batch = batch.for_hybrid_cache() if self.sheds else batch
        q_down = self.q_down(x, lora_slots)
        q_latent = self.backend.rms_norm_for(q_down, self.q_norm.weight, self.eps, self.q.input_format)
        queries = self.ops.rotate_queries(self.q(q_latent, lora_slots), size, self.eps, rotations, batch)

        norm = LatentNorm(self.kv_norm.weight, self.eps)
        compressor_inputs = self.past.inputs(x, lora_slots) if self.past else None
        self.ops.store_tokens(self.kv(x, lora_slots), norm, rotations, compressor_inputs, caches[0], token_batch)
        keys, stored_inputs = caches[0].tensor_split([size], 2)
        entries = None
        if self.past:
            self.past.compress(stored_inputs, token_batch, rotations, caches[1], batch)
            entries = self.past.visible_entries(x, q_latent, rotations, caches[1], batch, lora_slots)
        window = self.spec.window
        return self.ops.attend(queries, self.sinks.weight, rotations, keys, window, token_batch, entries, batch)


class CompressedPast(nn.Module):
    """A layer's compressors and its indexer. In both caches, the indexer's columns follow attention's."""

    def __init__(
        self, ctx: LayerContext, name: str, spec: CompressedAttentionSpec, compression: KeyCompression
    ) -> None:
        super().__init__()
        self.rate = compression.rate
        self.head_size = spec.head_size
        self.compressors = [Compressor(ctx, name, spec.head_size, compression)]
        self.indexer = None
        if compression.is_sparse:
            self.compressors.append(Compressor(ctx, f"{name}.indexer", spec.index_head_size, compression))
            self.indexer = EntryIndexer(ctx, f"{name}.indexer", spec, compression.rate)
        self.compressor_modules = nn.ModuleList(self.compressors)  # so that `modules()` finds them
        parts = [part for compressor in self.compressors for part in compressor.input_parts]
        self.inputs = Linear(ctx, WeightSlice.full(ctx.shard.spec.hidden_size), parts, role="exact")

    def compress(
        self, inputs: Tensor, token_batch: Batch[Tensor], rotations: Tensor, cache: Tensor, batch: Batch[Tensor]
    ) -> None:
        """Writes the entries that this step completes to `cache`, from the tokens' cached `inputs`."""
        all_inputs = inputs.split([compressor.input_size for compressor in self.compressors], 2)
        all_entries = cache.split([compressor.size for compressor in self.compressors], 2)
        for compressor, own_inputs, entries in zip(self.compressors, all_inputs, all_entries, strict=True):
            compressor(own_inputs, token_batch, rotations, entries, batch)

    def visible_entries(
        self,
        x: Tensor,
        q_latent: Tensor,
        rotations: Tensor,
        cache: Tensor,
        batch: Batch[Tensor],
        lora_slots: Tensor | None,
    ) -> VisibleEntries:
        """Returns the entries of `cache` that the step's tokens attend to."""
        entries, index_entries = cache.tensor_split([self.head_size], 2)
        chosen = self.indexer(x, q_latent, rotations, index_entries, batch, lora_slots) if self.indexer else None
        return VisibleEntries(entries, self.rate, chosen)
