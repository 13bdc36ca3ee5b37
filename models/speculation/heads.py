"""Draft heads.

A head takes the target's *feature*, a hidden state, and the token after it, and predicts the next of both.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from shoal.configs.errors import StartupError
from shoal.kernels.batch import Batch
from shoal.models.layers.caches import LayerCaches
from shoal.models.layers.context import LayerContext
from shoal.models.layers.decoder_layer import DecoderLayer
from shoal.models.layers.embedding import EmbeddingAndHead
from shoal.models.layers.expert_store import ExpertStore
from shoal.models.layers.linear import Linear
from shoal.models.layers.loadable import VectorWeight
from shoal.models.layers.norm import RMSNorm
from shoal.models.layers.rope import RopeTables
from shoal.models.loading.checkpoint import WeightSlice
from shoal.models.loading.headers import MappedFiles, TensorHeader
from shoal.models.spec import DecoderSpec
from shoal.models.speculation.config import DRAFT_LAYER_PREFIX, DraftConfig


class TargetEmbeddings(nn.Module):
    """The target's embedding and LM head.

    They are `shared` if this rank holds them whole, and loaded again otherwise.
    """

    def __init__(
        self, ctx: LayerContext, target: DecoderSpec, shared: EmbeddingAndHead | None, needs_head: bool
    ) -> None:
        super().__init__()
        hidden_slice = WeightSlice.full(target.hidden_size)
        vocab = WeightSlice.full(target.vocab_size)

        def table(name: str) -> Linear:
            return Linear(ctx, hidden_slice, [(f"target.{name}", vocab)], role="embedding_or_head")

        self.owned_modules = nn.ModuleList()  # those that are loaded with the draft head
        if shared:
            embedding = shared.embedding
            head = shared.lm_head
        else:
            embedding = table("embedding")
            head = table("head") if needs_head and not target.has_tied_embeddings else embedding
            self.owned_modules.extend([embedding, head])
        # A tuple hides them from `modules()`, so that loading the draft head leaves shared ones alone.
        self.embedding_and_head = (embedding, head)


class EagleHead(nn.Module):
    """The original EAGLE head: a linear layer joins the token and the feature, and decoder layers follow.

    The other heads override `_build`, `_combine_inputs` and `_compute_outputs`.
    """

    def __init__(
        self,
        ctx: LayerContext,
        draft_config: DraftConfig,
        target: DecoderSpec,
        shared: EmbeddingAndHead | None,
        headers: Mapping[str, TensorHeader],
    ):
        super().__init__()
        self.backend = ctx.backend
        self.draft_config = draft_config
        self.target = target
        self.joins_feature_first = bool(draft_config.mtp_layout and draft_config.mtp_layout.joins_feature_first)
        self.hidden_slice = WeightSlice.full(draft_config.spec.hidden_size)
        self.tables = TargetEmbeddings(ctx, target, shared, needs_head="lm_head.weight" not in headers)
        self.draft_to_target_ids: Tensor | None = None  # the target's id for each logit, if its vocabulary differs
        experts = ExpertStore(ctx.backend, ctx.shard, ctx.quant_plan) if ctx.shard.moe_layers else None
        attention_norm = self._build(ctx, headers)
        first = DecoderLayer(ctx, 0, experts, attention_norm, attention_norm.output_size if attention_norm else 0)
        self.layers = [first, *(DecoderLayer(ctx, index, experts) for index in ctx.shard.layers[1:])]
        self.layer_modules = nn.ModuleList(self.layers)

    def project_hidden_states(self, aux_hidden_states: Tensor) -> Tensor:
        """Returns the head's features, from the target's float32 hidden states at its `aux_layers`."""
        return self.backend.rms_norm(aux_hidden_states, self.target_norm.weight, self.target.norm_eps)

    def forward(
        self, features: Tensor, rope: RopeTables, caches: LayerCaches, batch: Batch[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Returns the predicted feature and the logits for each of the batch's outputs."""
        hidden = self._combine_inputs(
            self.backend.embed(batch.tokens, self.tables.embedding_and_head[0].matrix), features
        )
        for layer in self.layers:
            hidden = layer(hidden, layer.bind(rope, caches, batch, uses_lora=False))
        return self._compute_outputs(hidden)

    def _build(self, ctx: LayerContext, headers: Mapping[str, TensorHeader]) -> "DraftInputNorm | None":
        """Creates the modules around the layers, and returns any replacement for the first attention's norm."""
        self.target_norm = VectorWeight(
            ctx.backend, "target.norm.weight", self.hidden_slice, offset=self.target.block.norm_offset
        )
        self.fc = Linear(
            ctx,
            WeightSlice.full(2 * self.hidden_slice.full_size),
            [("fc", self.hidden_slice)],
            bias="fc.bias" in headers,
        )
        return DraftInputNorm(ctx)

    def _combine_inputs(self, embedded: Tensor, features: Tensor) -> Tensor:
        """Returns the residual stream that enters the first layer."""
        joined = torch.cat([features, embedded] if self.joins_feature_first else [embedded, features], 1)
        hidden: Tensor = self.fc(self.backend.activation(joined), None)
        return hidden

    def _compute_outputs(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the features and the logits, from the stream that leaves the last layer."""
        return hidden, self.tables.embedding_and_head[1](self.backend.activation(hidden), None)


class DraftInputNorm(nn.Module):
    """Replaces the norm before a head's first attention. EAGLE has none, so this only converts to an activation."""

    def __init__(self, ctx: LayerContext) -> None:
        super().__init__()
        self.backend = ctx.backend
        self.output_size = ctx.shard.spec.hidden_size

    def forward(self, hidden: Tensor) -> Tensor:
        return self.backend.activation(hidden)


class MTPHead(EagleHead):
    """A multi-token prediction head, as DeepSeek, GLM and Qwen train with their models."""

    def _build(self, ctx: LayerContext, headers: Mapping[str, TensorHeader]) -> None:
        super()._build(ctx, headers)
        self.token_norm = RMSNorm(ctx, "token_norm")
        self.feature_norm = RMSNorm(ctx, "feature_norm")
        self.norm = RMSNorm(ctx, "norm")

    def project_hidden_states(self, aux_hidden_states: Tensor) -> Tensor:
        """Returns the target's final hidden states. Of several residual streams it takes the mean."""
        if self.target.residual_streams:
            ops = self.backend.hyper_connection_ops()
            aux_hidden_states = ops.mean_of_streams(aux_hidden_states, self.target.num_residual_streams)
        return super().project_hidden_states(aux_hidden_states)

    def _combine_inputs(self, embedded: Tensor, features: Tensor) -> Tensor:
        return super()._combine_inputs(self.token_norm(embedded), self.feature_norm(features))

    def _compute_outputs(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return super()._compute_outputs(self.norm(hidden))


class _Eagle3InputNorm(DraftInputNorm):
    """Normalizes the token's embedding and the feature, and joins them as the input of attention."""

    embedded: Tensor  # for the pass under way

    def __init__(self, ctx: LayerContext) -> None:
        super().__init__(ctx)
        self.output_size *= 2
        self.token_norm = RMSNorm(ctx, f"{DRAFT_LAYER_PREFIX}.input_layernorm")
        self.feature_norm = RMSNorm(ctx, f"{DRAFT_LAYER_PREFIX}.hidden_norm")

    def forward(self, hidden: Tensor) -> Tensor:
        return torch.cat([self.token_norm(self.embedded), self.feature_norm(hidden)], 1)


class Eagle3Head(EagleHead):
    """An EAGLE-3 head.

    Its feature is made of three layers' hidden states, the token reaches only its attention, and its vocabulary may be
    smaller than the target's.
    """

    def project_hidden_states(self, aux_hidden_states: Tensor) -> Tensor:
        """Returns the head's features, from three of the target's hidden states side by side."""
        joined: Tensor = self.fc(self.backend.activation(aux_hidden_states), None)
        return joined

    def _build(self, ctx: LayerContext, headers: Mapping[str, TensorHeader]) -> DraftInputNorm:
        self.fc = Linear(ctx, WeightSlice.full(3 * self.hidden_slice.full_size), [("fc", self.hidden_slice)])
        self.norm = RMSNorm(ctx, "norm")
        self.head = None
        self.attention_norm = _Eagle3InputNorm(ctx)
        head = headers.get("lm_head.weight")
        if head:
            self.head = Linear(
                ctx, self.hidden_slice, [("lm_head", WeightSlice.full(head.shape[0]))], role="embedding_or_head"
            )
        offsets = headers.get("d2t")
        if offsets:
            if not head or offsets.dtype not in ("I32", "I64") or offsets.shape != head.shape[:1]:
                raise StartupError("d2t must have an integer for each row of lm_head")
            tokens = np.arange(offsets.numel) + MappedFiles().raw_bits(offsets).view(
                f"i{offsets.nbytes // offsets.numel}"
            )
            if not 0 <= tokens.min() <= tokens.max() < self.target.vocab_size:
                raise StartupError("d2t leads to tokens that the model lacks")
            self.draft_to_target_ids = self.backend.upload(tokens)
        return self.attention_norm

    def _combine_inputs(self, embedded: Tensor, features: Tensor) -> Tensor:
        self.attention_norm.embedded = embedded
        return features

    def _compute_outputs(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return hidden, (self.head or self.tables.embedding_and_head[1])(self.norm(hidden), None)
