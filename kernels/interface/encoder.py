"""The operations that encoders such as BERT add, and the pooling that embedding models and rerankers use."""

from abc import abstractmethod

from torch import Tensor

from shoal.kernels.batch import Batch
from shoal.kernels.interface.device import DeviceOps


class EncoderOps(DeviceOps):
    """Layer norm, GELU and pooling."""

    @abstractmethod
    def layer_norm(self, hidden: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        """Normalizes `hidden` [tokens, size] in place, and also returns it as an activation.

        `weight` and `bias` are float32 [size].
        """

    @abstractmethod
    def gelu(self, product: Tensor) -> Tensor:
        """Returns the exact GELU of a result of `linear` [tokens, features], as an activation."""

    @abstractmethod
    def pool(self, x: Tensor, batch: Batch[Tensor]) -> Tensor:
        """Pools each sequence's rows of the activation `x` [tokens, size] into float32 [sequences, 5 * size].

        The five parts are the first row, the last row, the maximum, the sum, and the sum with weights 1, 2, 3 and so
        on. `batch.outputs` must have one entry for each sequence.
        """
