"""What comes before a model's layers and after them, where the rank's stage has it."""

from collections.abc import Callable, Iterable
from math import erf
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from shoal.kernels.batch import Batch
from shoal.kernels.interface.shapes import POOLING_OUTPUTS
from shoal.models.families.pooling import dense_headers
from shoal.models.layers.linear import LayerContext, LayerNorm, Linear, LoadableModule, RMSNorm
from shoal.models.loading.checkpoint import Checkpoint, WeightSlice
from shoal.models.lora.bank import LoraSite
from shoal.models.shard import split_range
from shoal.models.spec import DecoderSpec, EncoderSpec, PoolerDenseSpec, PoolerSpec

Floats = NDArray[np.float32]

_ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "GELU": lambda x: x * (1 + np.vectorize(erf, [np.float32])(x * 0.5**0.5)) / 2,
}


def encoder_norm_name(spec: DecoderSpec, encoder: EncoderSpec, index: int) -> str:
    """An encoder's norms follow its sums, which is to say that each precedes the next layer."""
    return f"{spec.layer_name(index - 1)}.{encoder.mlp_norm}" if index else f"{spec.prefix}embeddings.LayerNorm"


class EmbeddingAndHead(nn.Module):
    """The embedding and the output head are each cut along the vocabulary."""

    def __init__(self, rig: LayerContext, folder: Path) -> None:
        super().__init__()
        self.ctx, shard, spec = rig, rig.shard, rig.shard.spec
        width, vocab = WeightSlice.full(spec.hidden_size), WeightSlice(spec.vocab_size, shard.vocab)
        self._scale = spec.scales.embedding / spec.scales.residual  # see RmsNorm
        table = spec.embedding_name.removesuffix(".weight")
        ties = shard.is_last_stage and spec.has_tied_embeddings and not spec.pooler
        if shard.is_first_stage or ties:
            # An adapter changes the head apart from the embedding, though the two be tied.
            self.embedding = Linear(
                rig, width, [(table, vocab)], adapted_as=[("lm_head", vocab)] if ties else [], role="end"
            )
        if shard.is_first_stage:
            self._site = rig.lora_bank.add_site(LoraSite(vocab, [(table, width)], gain=self._scale))
        if shard.is_first_stage and (encoder := spec.encoder):
            sizes = {"position": spec.max_positions + encoder.position_offset, "token_type": encoder.num_token_types}
            tables = (
                (f"{spec.prefix}embeddings.{kind}_embeddings", WeightSlice.full(n)) for kind, n in sizes.items() if n
            )
            self.added = nn.ModuleList(Linear(rig, width, [part], adapted_as=[], role="exact") for part in tables)
        if not shard.is_last_stage:
            return
        self.norm: nn.Module
        if spec.encoder:
            self.norm = LayerNorm(rig, encoder_norm_name(spec, spec.encoder, len(spec.layers)))
        else:
            self.norm = RMSNorm(rig, spec.prefix + spec.names.norm, 1.0 if spec.pooler else spec.scales.logits)
        if spec.pooler:
            self.pooler = Pooler(spec.pooler, spec.needs_whole_prompt, folder)
        else:
            self.lm_head = self.embedding if ties else Linear(rig, width, [("lm_head", vocab)], role="end")

    def embed(self, tokens: Tensor, batch: Batch[Tensor], adapters: Tensor | None) -> Tensor:
        ops, shard, table = self.ctx.backend, self.ctx.shard, self.embedding.matrix
        if self.ctx.tp_collective or self._scale != 1 or shard.spec.vision:
            hidden = own = ops.embed_shard(tokens, table, shard.vocab.start, self._scale)
        else:
            hidden = own = ops.embed(tokens, table)
        if adapters is not None:
            ops.add_token_updates(own, tokens, shard.vocab.start, self.ctx.lora_bank.lora_batch(self._site, adapters))
        if self.ctx.tp_collective:
            self.ctx.sum_into(hidden := ops.zeros(own), own)
        if encoder := shard.spec.encoder:
            lookups = ((batch.positions, -encoder.position_offset), (batch.segments, 0))
            for added, (ids, first) in zip(self.added, lookups, strict=False):
                assert isinstance(added, Linear)
                ops.add_partials(hidden, ops.embed_shard(ids, added.matrix, first, 1.0))
        return hidden

    def compute_outputs(self, hidden: Tensor, batch: Batch[Tensor], adapters: Tensor | None) -> Tensor:
        """For each output: its logits, or what the `Pooler` takes."""
        spec, normed = self.ctx.shard.spec, self.norm(hidden)
        if spec.pooler:
            return self.ctx.backend.pool(normed, batch) if spec.needs_whole_prompt else normed
        logits: Tensor = self.lm_head(normed, adapters)
        if cap := spec.scales.logits_soft_cap:
            self.ctx.backend.soft_cap(logits, cap)
        if not self.ctx.tp_collective:
            return logits
        size, parts = spec.vocab_size, self.ctx.shard.layout.tp_size
        return self.ctx.tp_collective.gather_columns(
            logits, [len(split_range(size, parts, part)) for part in range(parts)]
        )


class _PoolerDenseLayer(LoadableModule):
    def __init__(self, dense: PoolerDenseSpec, folder: Path) -> None:
        super().__init__()
        self._dense, self._folder = dense, folder

    def tensor_names(self) -> Iterable[str]:
        return [] if self._dense.file else [f"{self._dense.name}.weight", f"{self._dense.name}.bias"]

    def load(self, checkpoint: Checkpoint) -> None:
        if self._dense.file:
            checkpoint = Checkpoint(dense_headers(self._dense, self._folder, {}))
        shape = checkpoint.headers[f"{self._dense.name}.weight"].shape
        self._weight = (
            checkpoint.read(f"{self._dense.name}.weight", *map(WeightSlice.full, shape)).float().numpy().copy()
        )
        self._bias = np.zeros(shape[0], np.float32)
        if (bias := f"{self._dense.name}.bias") in checkpoint.headers:
            self._bias[:] = checkpoint.read(bias, WeightSlice.full(shape[0])).float().numpy()

    def forward(self, x: Floats) -> Floats:
        # Not by BLAS, whose sums depend on its threads.
        return _ACTIVATIONS[self._dense.activation](np.einsum("oi,i->o", self._weight, x) + self._bias)


class Pooler(nn.Module):
    """It runs on the host, one sequence at a time."""

    def __init__(self, spec: PoolerSpec, whole: bool, folder: Path) -> None:
        super().__init__()
        self._modes, self._parts = spec.modes, POOLING_OUTPUTS if whole else ("last",)
        self._steps = [_PoolerDenseLayer(step, folder) if step else None for step in spec.steps]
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
