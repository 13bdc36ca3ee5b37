"""The compressor, which turns groups of tokens into cached entries, and the indexer, which chooses among entries."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from shoal.kernels.batch import Batch
from shoal.kernels.interface.compressed_attention import CompressorWeights
from shoal.kernels.interface.latent_attention import LatentNorm
from shoal.models.layers.context import LayerContext
from shoal.models.layers.linear import Linear
from shoal.models.layers.loadable import LoadableModule, VectorWeight, WeightParts
from shoal.models.loading.checkpoint import Checkpoint, WeightSlice
from shoal.models.spec import CompressedAttentionSpec, KeyCompression


class Compressor(LoadableModule):
    """Writes entries of `size` channels. Its owner runs its `input_parts`, and caches their result for each token."""

    def __init__(self, ctx: LayerContext, name: str, size: int, compression: KeyCompression) -> None:
        super().__init__()
        self.ops = ctx.backend.compressed_attention_ops()
        self.name = name
        self.size = size
        channels = WeightSlice.full(compression.groups_per_entry * size)
        self.input_parts: WeightParts = [(f"{name}.kv_proj", channels), (f"{name}.gate_proj", channels)]
        self.input_size = 2 * len(channels)
        self.norm = VectorWeight(ctx.backend, f"{name}.kv_norm.weight", WeightSlice.full(size))
        position_bias = torch.empty(compression.rate, len(channels), device=ctx.backend.device)
        self.weights = CompressorWeights(position_bias, LatentNorm(self.norm.weight, ctx.shard.spec.norm_eps))

    def tensor_names(self) -> Iterable[str]:
        return [f"{self.name}.position_bias"]

    def load(self, checkpoint: Checkpoint) -> None:
        bias = self.weights.position_bias
        bias.copy_(checkpoint.read(f"{self.name}.position_bias", *map(WeightSlice.full, bias.shape)))

    def forward(
        self, inputs: Tensor, token_batch: Batch[Tensor], rotations: Tensor, entries: Tensor, batch: Batch[Tensor]
    ) -> None:
        """Writes the entries that this step completes. `inputs` and `entries` are its columns of the two caches."""
        self.ops.compress(inputs, token_batch, self.weights, rotations, entries, batch)


class EntryIndexer(nn.Module):
    """Chooses the entries that each token attends to, by narrower entries of its own. Every rank holds all of it.

    It computes in the model's dtype, as transformers does. Its constant scales are left out, since they are positive
    and so change no choice.
    """

    def __init__(self, ctx: LayerContext, name: str, spec: CompressedAttentionSpec, rate: int) -> None:
        super().__init__()
        self.ops = ctx.backend.compressed_attention_ops()
        self.spec = spec
        self.rate = rate
        queries = WeightSlice.full(spec.num_index_heads * spec.index_head_size)
        self.q = Linear(ctx, WeightSlice.full(spec.q_lora_rank), [(f"{name}.q_b_proj", queries)])
        heads = (f"{name}.scorer.weights_proj", WeightSlice.full(spec.num_index_heads))
        self.head_weights = Linear(ctx, WeightSlice.full(ctx.shard.spec.hidden_size), [heads], role="exact")

    def forward(
        self,
        x: Tensor,
        q_latent: Tensor,
        rotations: Tensor,
        entries: Tensor,
        batch: Batch[Tensor],
        lora_slots: Tensor | None,
    ) -> Tensor:
        """Returns each token's choice, as `VisibleEntries.chosen`. `entries` are the indexer's columns of the cache."""
        q = self.q(q_latent, lora_slots)
        queries = self.ops.rotate_queries(q, self.spec.index_head_size, None, rotations, batch)
        head_weights = self.head_weights(x, lora_slots)
        return self.ops.choose_entries(queries, head_weights, entries, self.rate, self.spec.index_top_k, batch)
