"""The head of a pooling model, which turns a sequence's hidden states into an embedding or into scores."""

from collections.abc import Callable, Iterable
from math import erf
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from torch import nn

from shoal.kernels.interface.shapes import POOLING_OUTPUTS
from shoal.models.families.pooling import dense_headers
from shoal.models.layers.loadable import LoadableModule
from shoal.models.loading.checkpoint import Checkpoint, WeightSlice
from shoal.models.spec import DecoderSpec, LogitScoreSpec, PoolerDenseSpec, PoolerSpec

Floats = NDArray[np.float32]

_ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "GELU": lambda x: x * (1 + np.vectorize(erf, [np.float32])(x * 0.5**0.5)) / 2,
}


class _PoolerDenseLayer(LoadableModule):
    """A dense layer of a pooler, in NumPy. Its weights are in the checkpoint or in a file of their own."""

    def __init__(self, dense: PoolerDenseSpec, folder: Path) -> None:
        super().__init__()
        self._dense = dense
        self._folder = folder

    def tensor_names(self) -> Iterable[str]:
        return [] if self._dense.file else [f"{self._dense.name}.weight", f"{self._dense.name}.bias"]

    def load(self, checkpoint: Checkpoint) -> None:
        if self._dense.file:
            checkpoint = Checkpoint(dense_headers(self._dense, self._folder, {}))
        shape = checkpoint.headers[f"{self._dense.name}.weight"].shape
        weight = checkpoint.read(f"{self._dense.name}.weight", *map(WeightSlice.full, shape))
        self._weight = weight.float().numpy().copy()
        self._bias = np.zeros(shape[0], np.float32)
        bias = f"{self._dense.name}.bias"
        if bias in checkpoint.headers:
            self._bias[:] = checkpoint.read(bias, WeightSlice.full(shape[0])).float().numpy()

    def forward(self, x: Floats) -> Floats:
        # einsum avoids BLAS, whose sums depend on its number of threads.
        return _ACTIVATIONS[self._dense.activation](np.einsum("oi,i->o", self._weight, x) + self._bias)


class _LogitScoreLayer(LoadableModule):
    """Scores a text by one or two rows of the LM head, in NumPy."""

    def __init__(self, score: LogitScoreSpec, spec: DecoderSpec) -> None:
        super().__init__()
        self._score = score
        self._rows = [WeightSlice(spec.vocab_size, range(token, token + 1)) for token in score.token_ids]
        self._columns = WeightSlice.full(spec.hidden_size)

    def tensor_names(self) -> Iterable[str]:
        return [self._score.head]

    def load(self, checkpoint: Checkpoint) -> None:
        rows = (checkpoint.read(self._score.head, row, self._columns) for row in self._rows)
        self._weight = np.concatenate([row.float().numpy() for row in rows])

    def forward(self, x: Floats) -> Floats:
        logits = np.einsum("oi,i->o", self._weight, x) * self._score.scale
        cap = self._score.soft_cap
        if cap:
            logits = cap * np.tanh(logits / cap)
        score: Floats = logits[:1] - logits[1:].sum()
        return score


class Pooler(nn.Module):
    """Finishes a pooling model's output. It runs on the host, one sequence at a time."""

    def __init__(self, pooler: PoolerSpec, spec: DecoderSpec, folder: Path) -> None:
        super().__init__()
        self._modes = pooler.modes
        self._parts = POOLING_OUTPUTS if spec.needs_whole_prompt else ("last",)
        self._steps: list[nn.Module | None] = [
            _PoolerDenseLayer(step, folder) if step else None for step in pooler.steps
        ]
        if pooler.logit_score:
            self._steps.append(_LogitScoreLayer(pooler.logit_score, spec))
        self.layers = nn.ModuleList(filter(None, self._steps))

    def forward(self, row: Floats, length: int) -> Floats:
        """Returns the vector of a sequence of `length` tokens, from the row that `compute_outputs` gave for it."""
        parts = dict(zip(self._parts, row.reshape(len(self._parts), -1), strict=True))
        # For each pooling mode, the reduction that it reads and the divisor.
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
