"""How sublayers read from and add to the residual stream. A new kind is one module here and one line in the table."""

from types import NoneType

from shoal.models.layers.context import LayerContext
from shoal.models.layers.residual.connection import ResidualStreams
from shoal.models.layers.residual.gated import GatedStreams
from shoal.models.layers.residual.hyper_connections import HyperStreams
from shoal.models.spec import GatedResidualSpec, HyperConnectionSpec

# By the type of `DecoderSpec.residual_streams`.
_KINDS: dict[type, type[ResidualStreams]] = {
    NoneType: ResidualStreams,
    HyperConnectionSpec: HyperStreams,
    GatedResidualSpec: GatedStreams,
}


def residual_streams_for(ctx: LayerContext) -> ResidualStreams:
    """Returns the kind of residual streams that the model's spec calls for."""
    return _KINDS[type(ctx.shard.spec.residual_streams)](ctx)
