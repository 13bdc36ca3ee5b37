"""The modules before a model's first layer and after its last, on the pipeline stages that hold them."""

from pathlib import Path

from torch import Tensor, nn

from shoal.kernels.batch import Batch
from shoal.models.layers.context import LayerContext
from shoal.models.layers.linear import Linear
from shoal.models.layers.norm import LayerNorm, RMSNorm
from shoal.models.layers.pooler import Pooler
from shoal.models.layers.residual import residual_streams_for
from shoal.models.loading.checkpoint import WeightSlice
from shoal.models.lora.bank import LoraSite
from shoal.models.shard import split_range
from shoal.models.spec import DecoderSpec, EncoderSpec


def encoder_norm_name(spec: DecoderSpec, encoder: EncoderSpec, index: int) -> str:
    """Returns the name of the norm before an encoder's layer `index`.

    An encoder normalizes after each sum, so this is the last norm of the layer before.
    """
    return f"{spec.layer_name(index - 1)}.{encoder.mlp_norm}" if index else f"{spec.prefix}embeddings.LayerNorm"


class EmbeddingAndHead(nn.Module):
    """The token embedding, the final norm, and the LM head or pooler. Both tables are sharded by vocabulary."""

    def __init__(self, ctx: LayerContext, folder: Path) -> None:
        super().__init__()
        self.ctx = ctx
        self.streams = residual_streams_for(ctx)
        shard = ctx.shard
        spec = ctx.shard.spec
        hidden_slice = WeightSlice.full(spec.hidden_size)
        vocab = WeightSlice(spec.vocab_size, shard.vocab)
        self._scale = spec.scales.embedding / spec.scales.residual  # see RMSNorm
        table = spec.embedding_name.removesuffix(".weight")
        ties_head = shard.is_last_stage and spec.has_tied_embeddings and not spec.pooler
        if shard.is_first_stage or ties_head:
            # An adapter changes the head apart from the embedding, even if the two are tied.
            self.embedding = Linear(
                ctx,
                hidden_slice,
                [(table, vocab)],
                adapted_as=[("lm_head", vocab)] if ties_head else [],
                role="embedding_or_head",
            )
        if shard.is_first_stage:
            site = LoraSite(vocab, [(table, hidden_slice)], gain=self._scale, full_lora_rank=spec.hidden_size)
            self._site = ctx.lora_bank.add_site(site)
        encoder = spec.encoder
        if shard.is_first_stage and encoder:
            sizes = {"position": spec.max_positions + encoder.position_offset, "token_type": encoder.num_token_types}
            self.added_embeddings = nn.ModuleList()
            for kind, size in sizes.items():
                if size:
                    part = (f"{spec.prefix}embeddings.{kind}_embeddings", WeightSlice.full(size))
                    self.added_embeddings.append(Linear(ctx, hidden_slice, [part], adapted_as=[], role="exact"))
        if not shard.is_last_stage:
            return
        self.connection = self.streams.new_head_connection()
        self.norm: nn.Module
        if self.streams.includes_norms:
            self.norm = nn.Identity()
        elif spec.encoder:
            self.norm = LayerNorm(ctx, encoder_norm_name(spec, spec.encoder, len(spec.layers)))
        else:
            self.norm = RMSNorm(ctx, spec.prefix + spec.names.norm, 1.0 if spec.pooler else spec.scales.logits)
        if spec.pooler:
            self.pooler = Pooler(spec.pooler, spec, folder)
        else:
            self.lm_head = (
                self.embedding
                if ties_head
                else Linear(ctx, hidden_slice, [("lm_head", vocab)], role="embedding_or_head")
            )

    def embed(self, tokens: Tensor, batch: Batch[Tensor], lora_slots: Tensor | None) -> Tensor:
        """Returns the tokens' embeddings, float32 [tokens, hidden_size]. An encoder adds position and token type."""
        backend = self.ctx.backend
        shard = self.ctx.shard
        table = self.embedding.matrix
        if self.ctx.tp_collective or self._scale != 1 or shard.spec.vision:
            hidden = partial = backend.embed_shard(tokens, table, shard.vocab.start, self._scale)
        else:
            hidden = partial = backend.embed(tokens, table)
        if lora_slots is not None:
            backend.add_token_updates(
                partial, tokens, shard.vocab.start, self.ctx.lora_bank.lora_batch(self._site, lora_slots)
            )
        if self.ctx.tp_collective:
            hidden = backend.zeros(partial)
            self.ctx.sum_into(hidden, partial)
        encoder = shard.spec.encoder
        if encoder:
            lookups = ((batch.positions, -encoder.position_offset), (batch.segments, 0))
            for embedding, (ids, first) in zip(self.added_embeddings, lookups, strict=False):
                assert isinstance(embedding, Linear)
                backend.add_partials(hidden, backend.embed_shard(ids, embedding.matrix, first, 1.0))
        return hidden

    def compute_outputs(self, hidden: Tensor, batch: Batch[Tensor], lora_slots: Tensor | None) -> Tensor:
        """Returns a row for each of the batch's outputs: its logits, or the input of the `Pooler`."""
        spec = self.ctx.shard.spec
        x, _ = self.connection.read(hidden)
        normed = self.norm(x)
        if spec.pooler:
            return self.ctx.backend.pool(normed, batch) if spec.needs_whole_prompt else normed
        logits: Tensor = self.lm_head(normed, lora_slots)
        cap = spec.scales.logits_soft_cap
        if cap:
            self.ctx.backend.soft_cap(logits, cap)
        if not self.ctx.tp_collective:
            return logits
        tp_size = self.ctx.shard.layout.tp_size
        shard_sizes = [len(split_range(spec.vocab_size, tp_size, rank)) for rank in range(tp_size)]
        return self.ctx.tp_collective.gather_columns(logits, shard_sizes)
