"""Small operations that only some model families need. A *product* is a float32 result of `linear`."""

from abc import abstractmethod

from torch import Tensor

from shoal.kernels.interface.device import DeviceOps
from shoal.kernels.interface.quantization import QuantFormat
from shoal.kernels.interface.shapes import GatedActivation


class ElementwiseOps(DeviceOps):
    """Activation functions, gates and scalings, each of which treats every token separately."""

    @abstractmethod
    def activation(self, x: Tensor) -> Tensor:
        """Converts float32 `x` [tokens, features] to an activation.

        A backend without `captures_torch` must capture it only for `FEATURE_PER_LAYER_INPUTS`,
        `FEATURE_EXPERT_INPUTS`, `FEATURE_KIMI_DELTA` or `FEATURE_POOLED_INDEXER`.
        """

    @abstractmethod
    def zeros(self, like: Tensor) -> Tensor:
        """Returns float32 zeros in the shape of `like`, which is `hidden` [tokens, hidden_size]."""

    @abstractmethod
    def concatenate(self, left: Tensor, right: Tensor) -> Tensor:
        """Returns two products [tokens, any size] side by side, as one."""

    @abstractmethod
    def gate(self, product: Tensor, gate: GatedActivation) -> Tensor:
        """Returns the gated activation [tokens, size] of a product [tokens, 2 * size] whose first half is the gates."""

    def gate_for(self, product: Tensor, gate: GatedActivation, quantize_as: QuantFormat | None) -> Tensor:
        """Returns `gate`, for a matrix in the format `quantize_as` to read. See `rms_norm_for`."""
        return self.gate(product, gate)

    @abstractmethod
    def squared_relu(self, product: Tensor) -> Tensor:
        """Returns the activation relu(product)², in the product's shape [tokens, features]."""

    @abstractmethod
    def add_normed(self, hidden: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
        """Adds the RMS norm of `x` to `hidden`. Both are float32 [tokens, size], and `weight` is float32 [size]."""

    @abstractmethod
    def scale_by_sigmoid(self, x: Tensor, logits: Tensor) -> None:
        """Multiplies the product `x` [tokens, features] in place by the sigmoid of the product `logits` [tokens, 1]."""

    @abstractmethod
    def sigmoid_gate(self, x: Tensor, logits: Tensor) -> None:
        """Multiplies the activation `x` in place by the sigmoid of the product `logits`, both [tokens, features]."""

    def scale_by_position(
        self, x: Tensor, num_columns: int, positions: Tensor, scales: Tensor, period: int, offset: int
    ) -> None:
        """Multiplies the first `num_columns` of each row of the product `x` in place by its token's scale.

        That is float32 scales[(position + offset) // period]. Only a backend with `FEATURE_QUERY_SCALES` needs this.
        """
        raise NotImplementedError

    @abstractmethod
    def soft_cap(self, x: Tensor, cap: float) -> None:
        """Replaces the product `x` [tokens, features] in place with cap * tanh(x / cap)."""

    @abstractmethod
    def scale_columns(self, x: Tensor, gains: Tensor) -> None:
        """Multiplies the product `x` [tokens, features] in place by float32 `gains` [features]."""
