"""Qwen 4's n-gram embedding, which adds to the residual streams a vector that the latest few tokens look up.

`Backend.ngram_ops` returns a device's operations. They keep a state for each sequence, from `Backend.new_states`, so
their batch must come from `Batch.for_hybrid_cache`. `NgramShape` gives a state's layout.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from shoal.kernels.batch import Batch
from shoal.kernels.interface.shapes import NgramShape


@dataclass(frozen=True)
class NgramTable:
    """One rank's rows of the embedding, and the hash that leads to them.

    A token's n-gram is itself and the n - 1 tokens before it. The EOS token stands in for those before the start, and
    for those before an EOS token other than itself. The hash is the exclusive or of each token times its multiplier.
    A head's row is its offset plus the hash modulo its size. The first heads take 2-grams, the next 3-grams, and so on.
    """

    rows: Tensor  # [this rank's rows, head size], in the model's dtype or as the uint8 bits of FP8 numbers
    scales: Tensor | None  # float32 [this rank's rows], with FP8
    first_row: int
    multipliers: Tensor  # int64 [n-gram size], with the latest token's first. No product overflows
    head_sizes: Tensor  # int64 [heads]
    head_offsets: Tensor  # int64 [heads]
    eos_token: int
    image_token: int  # what `IMAGE_PLACEHOLDER_TOKEN` is hashed as


@dataclass(frozen=True)
class NgramWeights:
    """The weights that take an n-gram's key and value into the streams, all in float32."""

    key_norm: Tensor  # [n * hidden_size], for n streams. Each stream is normalized by itself
    query_norm: Tensor
    conv_norm: Tensor
    taps: Tensor  # [taps, n * hidden_size], with the earliest token's first
    eps: float


class NgramOps(ABC):
    """Looks up n-grams, and adds their values to the residual streams."""

    @abstractmethod
    def lookup_ngrams(self, table: NgramTable, shape: NgramShape, states: Tensor, batch: Batch[Tensor]) -> Tensor:
        """Returns the rows for `batch.tokens`, as float32 [tokens, heads * head size], and saves the latest tokens.

        A row that another rank holds is zeros.
        """

    @abstractmethod
    def as_activation(self, x: Tensor) -> Tensor:
        """Converts float32 `x` to an activation. Unlike `Backend.activation`, it is always captured."""

    @abstractmethod
    def add_ngram_values(
        self,
        streams: Tensor,
        product: Tensor,
        weights: NgramWeights,
        shape: NgramShape,
        states: Tensor,
        batch: Batch[Tensor],
    ) -> None:
        """Adds to each stream g + silu(convolution(norm(g))), and saves the convolution's latest inputs.

        `product` is a result of `linear`, with a key for each stream and then one value. A stream's g is the value
        times sigmoid(sign(s) * sqrt(|s|)), where s = norm(key) · norm(stream) / sqrt(hidden_size).
        """
