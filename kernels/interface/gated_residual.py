"""Qwen 4's gated residual, through which a sublayer reads several residual streams and adds to them.

`streams` is float32 [tokens, n * hidden_size], with a token's n streams side by side. `Backend.gated_residual_ops`
returns a device's operations. Between them come two matrix products, which are the backend's ordinary ones.
"""

from abc import ABC, abstractmethod

from torch import Tensor


class GatedResidualOps(ABC):
    """The steps of the gated residual, each of which treats every token separately."""

    @abstractmethod
    def normalize_streams(self, streams: Tensor, weight: Tensor, eps: float, num_streams: int) -> Tensor:
        """Returns each stream's own RMS norm, as an activation. `weight` is float32 [n * hidden_size]."""

    @abstractmethod
    def low_rank_silu(self, product: Tensor, rank: int, num_streams: int) -> Tensor:
        """Returns the activation silu(x / n) of the first `rank` columns of a result of `linear`."""

    @abstractmethod
    def mix_streams(self, normed: Tensor, logits: Tensor, num_streams: int) -> Tensor:
        """Returns the mean over the streams of `normed` * sigmoid(`logits`), as an activation [tokens, hidden_size].

        `normed` is from `normalize_streams`, and `logits` is a result of `linear` of the same shape.
        """

    @abstractmethod
    def add_to_streams(self, streams: Tensor, result: Tensor, product: Tensor) -> None:
        """Adds float32 `result` [tokens, hidden_size] to each stream, times 2 * sigmoid(that stream's logit / n).

        The logits are the last n columns of `product`, a result of `linear`.
        """
