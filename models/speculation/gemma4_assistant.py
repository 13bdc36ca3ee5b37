"""Gemma 4's assistant, a head whose narrow layers have no keys or values, and attend to the target's."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from shoal.configs.errors import StartupError
from shoal.models.layers.context import LayerContext
from shoal.models.layers.linear import Linear
from shoal.models.layers.loadable import VectorWeight
from shoal.models.layers.norm import RMSNorm
from shoal.models.loading.checkpoint import WeightSlice
from shoal.models.loading.headers import MappedFiles, TensorHeader
from shoal.models.speculation.heads import EagleHead

TOKEN_ORDERING = "masked_embedding.token_ordering"  # the vocabulary's ids, cluster after cluster


class Gemma4AssistantHead(EagleHead):
    """Projects the token and the feature down to its own width, and its result back up. It has its own LM head."""

    def _build(self, ctx: LayerContext, headers: Mapping[str, TensorHeader]) -> None:
        feature = WeightSlice.full(self.target.hidden_size)
        vocab = WeightSlice.full(self.target.vocab_size)
        self.target_norm = VectorWeight(ctx.backend, "target.norm.weight", feature)
        self.fc = Linear(ctx, WeightSlice.full(2 * feature.full_size), [("pre_projection", self.hidden_slice)])
        self.norm = RMSNorm(ctx, "norm")
        self.feature_proj = Linear(ctx, self.hidden_slice, [("post_projection", feature)])
        head_name = "lm_head" if "lm_head.weight" in headers else "embed_tokens"
        self.head = Linear(ctx, self.hidden_slice, [(head_name, vocab)], role="embedding_or_head")
        self.centroids = None
        clusters = self.draft_config.token_clusters
        if clusters:
            parts = [("masked_embedding.centroids", WeightSlice.full(clusters.count))]
            self.centroids = Linear(ctx, self.hidden_slice, parts, role="embedding_or_head")
            self.num_chosen_clusters = clusters.num_chosen
            places = _places_in_ordering(headers.get(TOKEN_ORDERING), vocab.full_size)
            self.cluster_of_token = self.backend.upload(places // (vocab.full_size // clusters.count))

    def _combine_inputs(self, embedded: Tensor, features: Tensor) -> Tensor:
        return super()._combine_inputs(embedded * self.target.scales.embedding, features)

    def _compute_outputs(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        normed = self.norm(hidden)
        logits: Tensor = self.head(normed, None)
        if self.centroids:  # only the tokens of the best clusters may be drafted
            scores: Tensor = self.centroids(normed, None)
            chosen = scores.topk(self.num_chosen_clusters).indices
            penalties = torch.full_like(scores, -torch.inf).scatter_(1, chosen, 0.0)
            logits = logits + penalties[:, self.cluster_of_token]
        return self.feature_proj(normed, None), logits


def _places_in_ordering(header: TensorHeader | None, vocab_size: int) -> np.ndarray:
    """Returns each token's index in the stored ordering."""
    if header and header.dtype in ("I32", "I64") and header.numel == vocab_size:
        ordering = MappedFiles().raw_bits(header).view(f"i{header.nbytes // header.numel}").ravel()
        places: np.ndarray = np.argsort(ordering)
        if np.array_equal(ordering[places], np.arange(vocab_size)):
            return places
    raise StartupError(f"{TOKEN_ORDERING} must list each token's id once")
