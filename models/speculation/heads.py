"""A head takes the target's *feature* at a position and the token after it, and guesses the next of both."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from shoal.configs.errors import StartupError
from shoal.kernels.batch import Batch
from shoal.models.decoder import DecoderLayer
from shoal.models.layers.embedding import EmbeddingAndHead
from shoal.models.layers.expert_store import ExpertStore
from shoal.models.layers.linear import LayerContext, Linear, RMSNorm, VectorWeight
from shoal.models.layers.rope import RopeTables
from shoal.models.loading.checkpoint import WeightSlice
from shoal.models.loading.headers import MappedFiles, TensorHeader
from shoal.models.model import LayerCaches
from shoal.models.spec import DecoderSpec
from shoal.models.speculation.config import DRAFT_LAYER_PREFIX, DraftConfig


class TargetEmbeddings(nn.Module):
    """The target's embedding and output head: the very ones, if this rank has them whole."""

    def __init__(self, rig: LayerContext, target: DecoderSpec, whole: EmbeddingAndHead | None, scores: bool) -> None:
        super().__init__()
        width, vocab = WeightSlice.full(target.hidden_size), WeightSlice.full(target.vocab_size)

        def table(name: str) -> Linear:
            return Linear(rig, width, [(f"target.{name}", vocab)], role="end")

        embedding = whole.embedding if whole else table("embedding")
        head = whole.lm_head if whole else embedding if target.has_tied_embeddings or not scores else table("head")
        self.embedding_and_head = embedding, head
        self.owned_modules = nn.ModuleList(
            () if whole else self.embedding_and_head
        )  # the others are loaded with the target


class EagleHead(nn.Module):
    """EAGLE's first kind, which the others vary."""

    def __init__(
        self,
        rig: LayerContext,
        card: DraftConfig,
        target: DecoderSpec,
        ends: EmbeddingAndHead | None,
        headers: Mapping[str, TensorHeader],
    ):
        super().__init__()
        self.backend, self.target, self.width = rig.backend, target, WeightSlice.full(card.spec.hidden_size)
        self.tables = TargetEmbeddings(rig, target, ends, scores="lm_head.weight" not in headers)
        self.draft_to_target_ids: Tensor | None = None  # that its logits are for, unless those are the target's
        experts = ExpertStore(rig.backend, rig.shard, rig.quant_plan) if rig.shard.moe_layers else None
        entrance = self._build(rig, headers)
        first = DecoderLayer(rig, 0, experts, entrance, entrance.output_size if entrance else 0)
        self.layers = [first, *(DecoderLayer(rig, index, experts) for index in rig.shard.layers[1:])]
        self.parts = nn.ModuleList(self.layers)

    def project_hidden_states(self, tapped: Tensor) -> Tensor:
        """From the target's stream, in float32."""
        return self.backend.rms_norm(tapped, self.target_norm.weight, self.target.norm_eps)

    def forward(
        self, features: Tensor, turning: RopeTables, caches: LayerCaches, batch: Batch[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """For each output: its feature, and its logits."""
        hidden = self._enter(self.backend.embed(batch.tokens, self.tables.embedding_and_head[0].matrix), features)
        for block in self.layers:
            hidden = block(hidden, turning, caches, batch, False)
        return self._leave(hidden)

    def _build(self, rig: LayerContext, headers: Mapping[str, TensorHeader]) -> "DraftInputNorm | None":
        self.target_norm = VectorWeight(
            rig.backend, "target.norm.weight", self.width, offset=self.target.block.norm_offset
        )
        self.fc = Linear(
            rig, WeightSlice.full(2 * self.width.full_size), [("fc", self.width)], bias="fc.bias" in headers
        )
        return DraftInputNorm(rig)

    def _enter(self, embedded: Tensor, features: Tensor) -> Tensor:
        hidden: Tensor = self.fc(self.backend.activation(torch.cat([embedded, features], 1)), None)
        return hidden

    def _leave(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return hidden, self.tables.embedding_and_head[1](self.backend.activation(hidden), None)


class DraftInputNorm(nn.Module):
    """In place of the norm before a head's first attention."""

    def __init__(self, rig: LayerContext) -> None:
        super().__init__()
        self.backend, self.output_size = rig.backend, rig.shard.spec.hidden_size

    def forward(self, hidden: Tensor) -> Tensor:
        return self.backend.activation(hidden)


class MTPHead(EagleHead):
    """As DeepSeek, GLM and Qwen train one with their models."""

    def _build(self, rig: LayerContext, headers: Mapping[str, TensorHeader]) -> None:
        super()._build(rig, headers)
        self.token_norm, self.feature_norm, self.norm = (RMSNorm(rig, f"{n}norm") for n in ("token_", "feature_", ""))

    def _enter(self, embedded: Tensor, features: Tensor) -> Tensor:
        return super()._enter(self.token_norm(embedded), self.feature_norm(features))

    def _leave(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return super()._leave(self.norm(hidden))


class _Eagle3InputNorm(DraftInputNorm):
    embedded: Tensor  # for the pass under way

    def __init__(self, rig: LayerContext) -> None:
        super().__init__(rig)
        self.output_size *= 2
        self.token_norm, self.feature_norm = (
            RMSNorm(rig, f"{DRAFT_LAYER_PREFIX}.{n}") for n in ("input_layernorm", "hidden_norm")
        )

    def forward(self, hidden: Tensor) -> Tensor:
        return torch.cat([self.token_norm(self.embedded), self.feature_norm(hidden)], 1)


class Eagle3Head(EagleHead):
    """Its feature is made of three layers' streams, the token reaches only its attention, and it may know fewer."""

    def project_hidden_states(self, tapped: Tensor) -> Tensor:
        joined: Tensor = self.fc(self.backend.activation(tapped), None)
        return joined

    def _build(self, rig: LayerContext, headers: Mapping[str, TensorHeader]) -> DraftInputNorm:
        self.fc = Linear(rig, WeightSlice.full(3 * self.width.full_size), [("fc", self.width)])
        self.norm, self.head, self.entrance = RMSNorm(rig, "norm"), None, _Eagle3InputNorm(rig)
        if head := headers.get("lm_head.weight"):
            self.head = Linear(rig, self.width, [("lm_head", WeightSlice.full(head.shape[0]))], role="end")
        if steps := headers.get("d2t"):
            if not head or steps.dtype not in ("I32", "I64") or steps.shape != head.shape[:1]:
                raise StartupError("d2t must have an integer for each row of lm_head")
            tokens = np.arange(steps.numel) + MappedFiles().raw_bits(steps).view(f"i{steps.nbytes // steps.numel}")
            if not 0 <= tokens.min() <= tokens.max() < self.target.vocab_size:
                raise StartupError("d2t leads to tokens that the model lacks")
            self.draft_to_target_ids = self.backend.upload(tokens)
        return self.entrance

    def _enter(self, embedded: Tensor, features: Tensor) -> Tensor:
        self.entrance.embedded = embedded
        return features

    def _leave(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return hidden, (self.head or self.tables.embedding_and_head[1])(self.norm(hidden), None)


DRAFT_HEADS: dict[str, type[EagleHead]] = {"eagle": EagleHead, "eagle3": Eagle3Head, "mtp": MTPHead}
