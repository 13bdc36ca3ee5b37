"""The norms of the residual stream."""

from torch import Tensor, nn

from shoal.kernels.interface.quantization import QuantFormat
from shoal.models.layers.context import LayerContext
from shoal.models.layers.loadable import VectorWeight
from shoal.models.loading.checkpoint import WeightSlice


class RMSNorm(VectorWeight):
    """RMS normalization of the residual stream.

    Where a model scales all that its layers add to the stream, Shoal keeps the stream divided by that scale instead.
    That changes a norm's result only through its epsilon, which is scaled to match.
    """

    def __init__(self, ctx: LayerContext, name: str, factor: float = 1.0) -> None:
        spec = ctx.shard.spec
        super().__init__(
            ctx.backend, f"{name}.weight", WeightSlice.full(spec.hidden_size), factor, spec.block.norm_offset
        )
        self.backend = ctx.backend
        self.eps = spec.norm_eps / spec.scales.residual**2
        self.quantize_as: QuantFormat | None = None  # of the quantized matrix that reads the result, if one does

    def forward(self, hidden: Tensor) -> Tensor:
        """Returns the normalized stream, and leaves `hidden` as it is."""
        return self.backend.rms_norm_for(hidden, self.weight, self.eps, self.quantize_as)

    def add_to(self, hidden: Tensor, x: Tensor) -> None:
        """Adds the normalized `x` to `hidden`."""
        self.backend.add_normed(hidden, x, self.weight, self.eps)


class LayerNorm(nn.Module):
    """An encoder's layer normalization. Unlike `RMSNorm`, it also normalizes the residual stream itself, in place."""

    def __init__(self, ctx: LayerContext, name: str) -> None:
        super().__init__()
        self.backend = ctx.backend
        spec = ctx.shard.spec
        self.gain, self.bias = (
            VectorWeight(ctx.backend, f"{name}.{kind}", WeightSlice.full(spec.hidden_size))
            for kind in ("weight", "bias")
        )
        self.eps = spec.norm_eps

    def forward(self, hidden: Tensor) -> Tensor:
        """Normalizes `hidden` in place, and returns the result as the next product's input."""
        return self.backend.layer_norm(hidden, self.gain.weight, self.bias.weight, self.eps)
