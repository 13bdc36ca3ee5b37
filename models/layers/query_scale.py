"""The scale that Llama 4 introduced to keep attention sharp in long contexts, which it calls temperature tuning."""

import numpy as np
from torch import Tensor

from shoal.models.layers.context import LayerContext
from shoal.models.spec import QueryScaleSpec


class QueryScale:
    """Multiplies each token's queries by the scale of its position. It has no weights."""

    def __init__(self, ctx: LayerContext, spec: QueryScaleSpec, num_columns: int) -> None:
        """`num_columns` is how many of the leading columns of a projection's result are queries."""
        self._backend = ctx.backend
        self._spec = spec
        self._num_columns = num_columns
        _, longest_context = ctx.shard.spec.context_limits()
        steps = np.arange((longest_context + spec.offset) // spec.period + 1)
        self._scales = ctx.backend.upload((1 + spec.beta * np.log1p(steps)).astype(np.float32))

    def apply(self, projected: Tensor, positions: Tensor) -> None:
        """Scales the queries in place. It may come before RoPE, which is linear, but not before a norm."""
        spec = self._spec
        self._backend.scale_by_position(projected, self._num_columns, positions, self._scales, spec.period, spec.offset)
