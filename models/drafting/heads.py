"""A head takes the target's *feature* at a position and the token after it, and guesses the next of both."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from shoal.configs.errors import StartupError
from shoal.kernels.batch import Batch
from shoal.models.checkpoint import Cut
from shoal.models.decoder import Block
from shoal.models.drafting.card import LAYER, DraftCard
from shoal.models.ends import Ends
from shoal.models.expert_store import ExpertStore
from shoal.models.headers import Header, Mapped
from shoal.models.layers import Linear, Rig, RmsNorm, Vector
from shoal.models.model import Caches
from shoal.models.rope import Turning
from shoal.models.spec import DecoderSpec


class Tables(nn.Module):
    """The target's embedding and output head: the very ones, if this rank has them whole."""

    def __init__(self, rig: Rig, target: DecoderSpec, whole: Ends | None, scores: bool) -> None:
        super().__init__()
        width, vocab = Cut.whole(target.width), Cut.whole(target.vocab_size)

        def table(name: str) -> Linear:
            return Linear(rig, width, [(f"target.{name}", vocab)], role="end")

        embedding = whole.embedding if whole else table("embedding")
        head = whole.head if whole else embedding if target.tied or not scores else table("head")
        self.both = embedding, head
        self.own = nn.ModuleList(() if whole else self.both)  # the others are loaded with the target


class Head(nn.Module):
    """EAGLE's first kind, which the others vary."""

    def __init__(
        self, rig: Rig, card: DraftCard, target: DecoderSpec, ends: Ends | None, headers: Mapping[str, Header]
    ):
        super().__init__()
        self.ops, self.target, self.width = rig.ops, target, Cut.whole(card.spec.width)
        self.tables = Tables(rig, target, ends, scores="lm_head.weight" not in headers)
        self.tokens: Tensor | None = None  # that its logits are for, unless those are the target's
        experts = ExpertStore(rig.ops, rig.shard, rig.plan) if rig.shard.sparse else None
        entrance = self._build(rig, headers)
        first = Block(rig, 0, experts, entrance, entrance.width if entrance else 0)
        self.layers = [first, *(Block(rig, index, experts) for index in rig.shard.layers[1:])]
        self.parts = nn.ModuleList(self.layers)

    def features(self, tapped: Tensor) -> Tensor:
        """From the target's stream, in float32."""
        return self.ops.rms_norm(tapped, self.target_norm.weight, self.target.norm_eps)

    def forward(
        self, features: Tensor, turning: Turning, caches: Caches, batch: Batch[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """For each output: its feature, and its logits."""
        hidden = self._enter(self.ops.embed(batch.tokens, self.tables.both[0].matrix), features)
        for block in self.layers:
            hidden = block(hidden, turning, caches, batch, False)
        return self._leave(hidden)

    def _build(self, rig: Rig, headers: Mapping[str, Header]) -> "Entrance | None":
        self.target_norm = Vector(rig.ops, "target.norm.weight", self.width, offset=self.target.block.norm_offset)
        self.fc = Linear(rig, Cut.whole(2 * self.width.size), [("fc", self.width)], bias="fc.bias" in headers)
        return Entrance(rig)

    def _enter(self, embedded: Tensor, features: Tensor) -> Tensor:
        hidden: Tensor = self.fc(self.ops.activation(torch.cat([embedded, features], 1)), None)
        return hidden

    def _leave(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return hidden, self.tables.both[1](self.ops.activation(hidden), None)


class Entrance(nn.Module):
    """In place of the norm before a head's first attention."""

    def __init__(self, rig: Rig) -> None:
        super().__init__()
        self.ops, self.width = rig.ops, rig.shard.spec.width

    def forward(self, hidden: Tensor) -> Tensor:
        return self.ops.activation(hidden)


class OwnHead(Head):
    """As DeepSeek, GLM and Qwen train one with their models."""

    def _build(self, rig: Rig, headers: Mapping[str, Header]) -> None:
        super()._build(rig, headers)
        self.token_norm, self.feature_norm, self.norm = (RmsNorm(rig, f"{n}norm") for n in ("token_", "feature_", ""))

    def _enter(self, embedded: Tensor, features: Tensor) -> Tensor:
        return super()._enter(self.token_norm(embedded), self.feature_norm(features))

    def _leave(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return super()._leave(self.norm(hidden))


class _Beside(Entrance):
    embedded: Tensor  # for the pass under way

    def __init__(self, rig: Rig) -> None:
        super().__init__(rig)
        self.width *= 2
        self.token_norm, self.feature_norm = (RmsNorm(rig, f"{LAYER}.{n}") for n in ("input_layernorm", "hidden_norm"))

    def forward(self, hidden: Tensor) -> Tensor:
        return torch.cat([self.token_norm(self.embedded), self.feature_norm(hidden)], 1)


class Eagle3(Head):
    """Its feature is made of three layers' streams, the token reaches only its attention, and it may know fewer."""

    def features(self, tapped: Tensor) -> Tensor:
        joined: Tensor = self.fc(self.ops.activation(tapped), None)
        return joined

    def _build(self, rig: Rig, headers: Mapping[str, Header]) -> Entrance:
        self.fc = Linear(rig, Cut.whole(3 * self.width.size), [("fc", self.width)])
        self.norm, self.head, self.entrance = RmsNorm(rig, "norm"), None, _Beside(rig)
        if head := headers.get("lm_head.weight"):
            self.head = Linear(rig, self.width, [("lm_head", Cut.whole(head.shape[0]))], role="end")
        if steps := headers.get("d2t"):
            if not head or steps.dtype not in ("I32", "I64") or steps.shape != head.shape[:1]:
                raise StartupError("d2t must have an integer for each row of lm_head")
            tokens = np.arange(steps.count) + Mapped().bits(steps).view(f"i{steps.size // steps.count}")
            if not 0 <= tokens.min() <= tokens.max() < self.target.vocab_size:
                raise StartupError("d2t leads to tokens that the model lacks")
            self.tokens = self.ops.upload(tokens)
        return self.entrance

    def _enter(self, embedded: Tensor, features: Tensor) -> Tensor:
        self.entrance.embedded = embedded
        return features

    def _leave(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return hidden, (self.head or self.tables.both[1])(self.norm(hidden), None)


HEADS: dict[str, type[Head]] = {"eagle": Head, "eagle3": Eagle3, "mtp": OwnHead}
