"""What comes before a model's layers and after them, where the rank's stage has it."""

from collections.abc import Callable, Iterable
from math import erf
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from shoal.kernels.batch import Batch
from shoal.kernels.shapes import POOLED
from shoal.models.adapter_bank import Site
from shoal.models.checkpoint import Checkpoint, Cut
from shoal.models.layers import LayerNorm, Linear, Rig, RmsNorm, Weighted
from shoal.models.pooler import dense_headers
from shoal.models.shard import cut
from shoal.models.spec import DecoderSpec, Dense, EncoderSpec, PoolerSpec

Floats = NDArray[np.float32]

_ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "GELU": lambda x: x * (1 + np.vectorize(erf, [np.float32])(x * 0.5**0.5)) / 2,
}


def norm_before(spec: DecoderSpec, encoder: EncoderSpec, index: int) -> str:
    """An encoder's norms follow its sums, which is to say that each precedes the next layer."""
    return f"{spec.layer_name(index - 1)}.{encoder.mlp_norm}" if index else f"{spec.prefix}embeddings.LayerNorm"


class Ends(nn.Module):
    """The embedding and the output head are each cut along the vocabulary."""

    def __init__(self, rig: Rig, folder: Path) -> None:
        super().__init__()
        self.rig, shard, spec = rig, rig.shard, rig.shard.spec
        width, vocab = Cut.whole(spec.width), Cut(spec.vocab_size, shard.vocab)
        self._scale = spec.scales.embedding / spec.scales.residual  # see RmsNorm
        table = spec.embedding.removesuffix(".weight")
        ties = shard.last and spec.tied and not spec.pooler
        if shard.first or ties:
            # An adapter changes the head apart from the embedding, though the two be tied.
            self.embedding = Linear(
                rig, width, [(table, vocab)], adapted_as=[("lm_head", vocab)] if ties else [], role="end"
            )
        if shard.first:
            self._site = rig.adapters.add_site(Site(vocab, [(table, width)], gain=self._scale))
        if shard.first and (encoder := spec.encoder):
            sizes = {"position": spec.max_positions + encoder.first_position, "token_type": encoder.segments}
            tables = ((f"{spec.prefix}embeddings.{kind}_embeddings", Cut.whole(n)) for kind, n in sizes.items() if n)
            self.added = nn.ModuleList(Linear(rig, width, [part], adapted_as=[], role="exact") for part in tables)
        if not shard.last:
            return
        self.norm: nn.Module
        if spec.encoder:
            self.norm = LayerNorm(rig, norm_before(spec, spec.encoder, len(spec.layers)))
        else:
            self.norm = RmsNorm(rig, spec.prefix + spec.names.norm, 1.0 if spec.pooler else spec.scales.logits)
        if spec.pooler:
            self.pooler = Pooler(spec.pooler, spec.whole, folder)
        else:
            self.head = self.embedding if ties else Linear(rig, width, [("lm_head", vocab)], role="end")

    def embed(self, tokens: Tensor, batch: Batch[Tensor], adapters: Tensor | None) -> Tensor:
        ops, shard, table = self.rig.ops, self.rig.shard, self.embedding.matrix
        if self.rig.tensor or self._scale != 1 or shard.spec.vision:
            hidden = own = ops.embed_part(tokens, table, shard.vocab.start, self._scale)
        else:
            hidden = own = ops.embed(tokens, table)
        if adapters is not None:
            ops.add_token_updates(own, tokens, shard.vocab.start, self.rig.adapters.updates(self._site, adapters))
        if self.rig.tensor:
            self.rig.sum_into(hidden := ops.zeros(own), own)
        if encoder := shard.spec.encoder:
            lookups = ((batch.positions, -encoder.first_position), (batch.segments, 0))
            for added, (ids, first) in zip(self.added, lookups, strict=False):
                assert isinstance(added, Linear)
                ops.add(hidden, ops.embed_part(ids, added.matrix, first, 1.0))
        return hidden

    def finish(self, hidden: Tensor, batch: Batch[Tensor], adapters: Tensor | None) -> Tensor:
        """For each output: its logits, or what the `Pooler` takes."""
        spec, normed = self.rig.shard.spec, self.norm(hidden)
        if spec.pooler:
            return self.rig.ops.pool(normed, batch) if spec.whole else normed
        logits: Tensor = self.head(normed, adapters)
        if cap := spec.scales.logits_cap:
            self.rig.ops.soft_cap(logits, cap)
        if not self.rig.tensor:
            return logits
        size, parts = spec.vocab_size, self.rig.shard.layout.parts
        return self.rig.tensor.join_columns(logits, [len(cut(size, parts, part)) for part in range(parts)])


class _HostDense(Weighted):
    def __init__(self, dense: Dense, folder: Path) -> None:
        super().__init__()
        self._dense, self._folder = dense, folder

    def sources(self) -> Iterable[str]:
        return [] if self._dense.file else [f"{self._dense.name}.weight", f"{self._dense.name}.bias"]

    def load(self, checkpoint: Checkpoint) -> None:
        if self._dense.file:
            checkpoint = Checkpoint(dense_headers(self._dense, self._folder, {}))
        shape = checkpoint.headers[f"{self._dense.name}.weight"].shape
        self._weight = checkpoint.read(f"{self._dense.name}.weight", *map(Cut.whole, shape)).float().numpy().copy()
        self._bias = np.zeros(shape[0], np.float32)
        if (bias := f"{self._dense.name}.bias") in checkpoint.headers:
            self._bias[:] = checkpoint.read(bias, Cut.whole(shape[0])).float().numpy()

    def forward(self, x: Floats) -> Floats:
        # Not by BLAS, whose sums depend on its threads.
        return _ACTIVATIONS[self._dense.activation](np.einsum("oi,i->o", self._weight, x) + self._bias)


class Pooler(nn.Module):
    """It runs on the host, one sequence at a time."""

    def __init__(self, spec: PoolerSpec, whole: bool, folder: Path) -> None:
        super().__init__()
        self._modes, self._parts = spec.modes, POOLED if whole else ("last",)
        self._steps = [_HostDense(step, folder) if step else None for step in spec.steps]
        self.layers = nn.ModuleList(filter(None, self._steps))

    def forward(self, row: Floats, length: int) -> Floats:
        parts = dict(zip(self._parts, row.reshape(len(self._parts), -1), strict=True))
        rules = {
            "cls": ("first", 1),
            "lasttoken": ("last", 1),
            "max": ("max", 1),
            "mean": ("sum", length),
            "mean_sqrt_len_tokens": ("sum", length**0.5),
            "weightedmean": ("weighted", length * (length + 1) / 2),
        }
        vector: Floats = np.concatenate([parts[rules[mode][0]] / rules[mode][1] for mode in self._modes])
        for step in self._steps:
            vector = step(vector) if step else vector / max(float(np.sqrt(np.square(vector).sum())), 1e-12)
        return vector
