"""Mixture-of-experts (MoE) layers: routing, and the experts' MLPs.

An expert has three kinds of number. Its *id* is the router's. A *slot* is a place for an expert in a layer, numbered
across all ranks; a busy expert may be copied to several. A *cell* is the row of a rank's `ExpertPool` with its weights.
In the signatures, `width` is the size of an expert's input and result, and `inner` is its intermediate size.
"""

from abc import abstractmethod
from dataclasses import dataclass

from torch import Tensor

from shoal.kernels.interface.device import DeviceOps
from shoal.kernels.interface.quantization import QuantFormat
from shoal.kernels.interface.shapes import SILU, GatedActivation, Routing


@dataclass(frozen=True)
class ExpertPool:
    """Storage for experts' weights.

    Each row of `data` is a cell that holds one expert in the backend's layout: the gate and up projections
    [up_outputs, width], then the down projection [width, inner]. Copying a row copies its expert.
    """

    data: Tensor
    width: int  # the hidden size, or a latent MoE's latent size
    inner: int  # the intermediate size
    gate: GatedActivation | None = SILU  # with None there is no gate projection, and the activation is relu(x)²
    biased: bool = False  # a cell ends with the biases of both matrices
    codings: tuple[QuantFormat, QuantFormat] | None = None  # the quantization formats of the two matrices

    @property
    def up_outputs(self) -> int:
        """Returns the outputs of an expert's first matrix: its gates, if it has any, and then its values."""
        return 2 * self.inner if self.gate else self.inner

    def row_sizes(self) -> tuple[int, int]:
        """Returns the size of one row of each of the two matrices, in elements of the pool's dtype."""
        if not self.codings:
            return self.width, self.inner
        gate_up_format, down_format = self.codings
        itemsize = self.data.itemsize
        return gate_up_format.line_bytes(self.width) // itemsize, down_format.line_bytes(self.inner) // itemsize


class MoEOps(DeviceOps):
    """Stores experts, and runs a MoE layer in four steps: `route`, `place`, `experts` and `combine`."""

    @abstractmethod
    def new_experts(self, cells: int, width: int, inner: int) -> ExpertPool:
        """Allocates a pool of `cells` SiLU experts without biases."""

    @abstractmethod
    def new_biased_experts(self, cells: int, width: int, inner: int, gate: GatedActivation) -> ExpertPool:
        """Allocates a pool of `cells` experts with biases and the given activation function."""

    @abstractmethod
    def new_coded_experts(
        self,
        cells: int,
        width: int,
        inner: int,
        codings: tuple[QuantFormat, QuantFormat] | None,
        gate: GatedActivation | None,
        biased: bool,
    ) -> ExpertPool:
        """Allocates a pool of `cells` quantized experts. `codings` has the formats of gate_up and of down.

        With `FEATURE_EXPERT_ACTIVATIONS`, `codings` may be None for unquantized experts, and `gate` None for ungated
        ones, which have no biases.
        """

    @abstractmethod
    def fill_expert(self, pool: ExpertPool, cell: int, gate_up: Tensor, down: Tensor) -> None:
        """Writes an expert's weights, `gate_up` [up_outputs, width] and `down` [width, inner], as `fill` does."""

    @abstractmethod
    def fill_biases(self, pool: ExpertPool, cell: int, gate_up: Tensor, down: Tensor) -> None:
        """Writes an expert's biases, `gate_up` [2 * inner] and `down` [width]."""

    @abstractmethod
    def route(self, logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
        """Returns each token's int32 expert ids and float32 weights, both [tokens, top_k].

        `logits` is float32 [tokens, experts]. `bias` [experts] affects the choice but not the weights. The best expert
        comes first, and the lower id wins a tie.
        """

    def weigh_experts(self, logits: Tensor, ids: Tensor, routing: Routing) -> Tensor:
        """Returns the weights that `route` would give the experts `ids`, had it chosen them.

        Only a backend with `FEATURE_SQRT_SOFTPLUS` needs this.
        """
        raise NotImplementedError

    def scale_by_expert(self, weights: Tensor, ids: Tensor, scales: Tensor) -> None:
        """Multiplies `route`'s weights in place by their experts' `scales`, which is float32 [experts].

        Only a backend with `FEATURE_EXPERT_SCALES` needs this.
        """
        raise NotImplementedError

    def weigh_inputs(self, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Moves routing `weights` [tokens, 1] from the experts' results to their input, the activation `x`.

        It returns the activation `x * weights`, and ones for `combine`. It needs `FEATURE_EXPERT_INPUTS`.
        """
        raise NotImplementedError

    @abstractmethod
    def place(self, ids: Tensor, real: Tensor, copies: Tensor, counts: Tensor, share: tuple[int, int]) -> Tensor:
        """Returns a slot for each of the expert `ids` [tokens, top_k], as int32 of the same shape.

        It places token t only if t < `real[0]` and t % share[1] == share[0]; the others get -1. A row of `copies`
        [experts, 1 + max copies] is an expert's number of slots, then those slots. They are used in rotation according
        to int64 `counts` [experts], which grows by the number of tokens placed on each expert.
        """

    @abstractmethod
    def experts(
        self, x: Tensor, slots: Tensor, pool: ExpertPool, cells: Tensor, first: int, out: Tensor | None = None
    ) -> Tensor:
        """Runs this rank's experts on `x` [tokens, width], and returns an activation [tokens, top_k * width].

        Slot `first + i` has its weights in `cells[i]`, and is skipped if that is negative. Only the entries of `slots`
        [tokens, top_k] that name one of these slots get a result. The rest of the output is not written.
        """

    @abstractmethod
    def combine(self, results: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
        """Returns each token's weighted sum of `results` [tokens, top_k * width], as float32 [tokens, width].

        `slots` and `weights` are [tokens, top_k]. Results are added in order, leaving out those whose slot is -1.
        """
