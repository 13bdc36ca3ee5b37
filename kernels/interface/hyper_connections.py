"""The operations on several residual streams, and manifold-constrained hyper-connections (mHC) between them.

`streams` is float32 [tokens, number of streams * hidden_size], with a token's streams side by side. Everything here is
computed in float32, weights included.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class HyperWeights:
    """The weights that turn a token's n streams into the logits of its gates.

    The logits are `scale * (matrix · rms_norm(streams)) + bias`, where the norm spans all streams and has no weight.
    There are n for `pre`, n for `post` and n * n for `comb`, in that order. The hyper head has only those for `pre`.
    """

    num_streams: int
    matrix: Tensor  # float32 [logits, n * hidden_size]
    bias: Tensor  # float32 [logits]
    scale: Tensor  # float32 [3], for `pre`, `post` and `comb`; or [1] in the hyper head
    norm_eps: float
    eps: float  # added to `pre`, to `comb` and to Sinkhorn's divisors
    sinkhorn_iters: int

    @property
    def num_gates(self) -> int:
        """Returns how many numbers `post` and `comb` have together, which is 0 in the hyper head."""
        return len(self.bias) - self.num_streams


class HyperConnectionOps(ABC):
    """Makes, reads and updates residual streams. `Backend.hyper_connection_ops` returns a backend's implementation."""

    @abstractmethod
    def repeat_streams(self, hidden: Tensor, num_streams: int) -> Tensor:
        """Returns streams that are each a copy of float32 `hidden` [tokens, hidden_size]."""

    @abstractmethod
    def mean_of_streams(self, streams: Tensor, num_streams: int) -> Tensor:
        """Returns the mean of each token's streams, as float32 [tokens, hidden_size]."""

    @abstractmethod
    def read_streams(self, streams: Tensor, weights: HyperWeights) -> tuple[Tensor, Tensor | None]:
        """Returns a sublayer's input, float32 [tokens, hidden_size], and its gates, which the hyper head lacks.

        The input is the sum of the streams, weighted by `pre` = sigmoid(logits) + eps. The gates are float32 [tokens,
        n + n * n]: `post` = 2 * sigmoid(logits), and then `comb` [from stream, to stream], which the Sinkhorn-Knopp
        iteration has made nearly doubly stochastic.
        """

    @abstractmethod
    def write_streams(self, streams: Tensor, result: Tensor, gates: Tensor) -> None:
        """Replaces `streams` with combᵀ · streams + post ⊗ result, for a float32 `result` [tokens, hidden_size]."""
