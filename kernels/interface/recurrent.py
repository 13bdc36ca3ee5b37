"""Recurrent layers: Mamba-2 and the gated delta rule. `RecurrentLayerShape` gives their formulas."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from shoal.kernels.batch import Batch
from shoal.kernels.interface.device import DeviceOps
from shoal.kernels.interface.shapes import RecurrentLayerShape


@dataclass(frozen=True)
class RecurrentWeights:
    """A recurrent layer's weights other than its projections, all in float32."""

    taps: Tensor  # [taps, conv channels]: the convolution's weights, with the earliest token's first
    tap_bias: Tensor  # [conv channels]
    rates: Tensor  # [heads]: the state's decay rate, which is Mamba's -A
    step_bias: Tensor  # [heads]: Mamba's dt_bias
    skips: Tensor  # [heads]: Mamba's D
    gains: Tensor  # [heads * value size]: the weight of the output norm


class KimiDeltaInputs(NamedTuple):
    """The results of `linear` that Kimi delta attention reads."""

    qkv: Tensor  # [tokens, conv channels]
    steps: Tensor  # [tokens, heads * key size]
    strengths: Tensor  # [tokens, heads]


class RecurrentOps(DeviceOps):
    """Allocates and advances recurrent states. The batch must come from `Batch.for_hybrid_cache`."""

    @abstractmethod
    def new_states(self, pages: int, rule: RecurrentLayerShape) -> Tensor:
        """Allocates one layer's states, float32 [pages, state size]. A page holds one state of one sequence."""

    @abstractmethod
    def recur(
        self, product: Tensor, own: RecurrentWeights, rule: RecurrentLayerShape, states: Tensor, batch: Batch[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Runs the convolution and the scan over `product`, a result of `linear` [tokens, rule.input_size].

        `own` is the layer's weights. Both results are float32. The first is the heads' outputs times their gains,
        [tokens, heads * value size]. The second is each head's sum of squares for the norm, [tokens,
        rule.num_square_sum_columns], with zeros for other ranks' heads, so that the ranks can add theirs together.
        """

    def kimi_delta_attention(
        self,
        inputs: KimiDeltaInputs,
        own: RecurrentWeights,
        rule: RecurrentLayerShape,
        states: Tensor,
        batch: Batch[Tensor],
    ) -> Tensor:
        """Runs the delta rule as `recur` does, but with a decay for each key channel. It needs `FEATURE_KIMI_DELTA`.

        A token decays each row of a head's state by exp(min_log_decay * sigmoid(rate * (step + step_bias))), so
        `own.step_bias` is [heads * key size]. Each head is a group, and there is no skip and no gate. The result is an
        activation [tokens, heads * value size]: each head's RMS norm, whose weight `own.gains` is [value size].
        """
        raise NotImplementedError

    @abstractmethod
    def normalize_heads(self, x: Tensor, squares: Tensor, rule: RecurrentLayerShape) -> Tensor:
        """RMS-normalizes the heads in `x` [tokens, heads * value size], given their sums of squares from `recur`.

        The result is an activation of the same shape.
        """
